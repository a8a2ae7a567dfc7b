"""Guards for importing a backend and compiling a kernel. This module does not import Numba.

An exception from a signal handler breaks both: a partially imported Numba cannot be imported again,
and LLVM's callbacks and finalizers discard the exception. So handlers are deferred, for the second
or two that one kernel takes to compile.
"""

import logging  # noqa: F401 (so that fork acquires preparation_lock before logging's lock)
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType

type SignalHandler = Callable[[int, FrameType | None], object]

preparation_lock = threading.RLock()
_signals_during_fork: dict[int, SignalHandler] = {}


@contextmanager
def _record_signals(received: dict[int, SignalHandler]) -> Iterator[None]:
    """Add each signal that arrives to `received`, with its Python handler, which is not called."""
    handlers: dict[int, SignalHandler] = {}
    recording_pid: int | None = os.getpid()

    def record_signal(number: int, frame: FrameType | None) -> None:
        if recording_pid == os.getpid():
            received[number] = handlers[number]
        else:  # still installed in a forked child, or because restoring was interrupted
            handlers[number](number, frame)

    try:
        with suppress(ValueError):  # not the main thread, the only one that runs handlers
            for number in map(int, signal.valid_signals()):
                if callable(handler := signal.getsignal(number)):
                    handlers[number] = handler
                    signal.signal(number, record_signal)
        yield
    finally:
        recording_pid = None
        with suppress(ValueError):
            for number, handler in handlers.items():
                if signal.getsignal(number) is record_signal:
                    signal.signal(number, handler)


@contextmanager
def defer_signals() -> Iterator[None]:
    """Run the Python handler of each signal that arrives during the block once, at its end."""
    received: dict[int, SignalHandler] = {}
    try:
        with _record_signals(received):
            yield
    finally:
        with ExitStack() as calls:  # calls every handler, even if one raises
            for number, handler in reversed(received.items()):
                calls.callback(handler, number, None)


@contextmanager
def guard_preparation() -> Iterator[None]:
    """Hold `preparation_lock` with signals deferred. The wait for the lock can be interrupted."""
    # Handlers run after the lock is released, so they may block.
    with ExitStack() as deferral, preparation_lock:
        deferral.enter_context(defer_signals())
        yield


def _acquire_before_fork() -> None:
    """Wait for another thread's import or compilation, which a child could not finish."""
    if not preparation_lock.acquire(blocking=False):
        with _record_signals(_signals_during_fork):  # fork ignores exceptions from its hooks
            preparation_lock.acquire()


def _release_in_parent() -> None:
    while _signals_during_fork:
        number, _ = _signals_during_fork.popitem()
        # Delayed until fork has returned, because it discards exceptions from its hooks.
        threading.Timer(0.05, os.kill, (os.getpid(), number)).start()
    preparation_lock.release()


def _release_in_child() -> None:
    _signals_during_fork.clear()
    preparation_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_acquire_before_fork,
        after_in_parent=_release_in_parent,
        after_in_child=_release_in_child,
    )
