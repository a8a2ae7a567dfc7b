"""`guard_files`: report a mapped source file that is modified while a run reads it."""

from __future__ import annotations

import ctypes
import mmap
import signal
import sys
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import numpy as np

from nq.io.mapping import MappedFile
from nq.io.reading import FileFormatError

MAP_FIXED = 0x10  # on Linux, macOS and the BSDs; the mmap module does not export it
SIGACTION_BYTES = 256  # at least sizeof(struct sigaction)
POLL_INTERVAL_SECONDS = 1.0
_last_poll_time = ContextVar("last_poll_time", default=0.0)
_context_files: ContextVar[frozenset[MappedFile]] = ContextVar("files", default=frozenset())
# Shared by all threads, since any thread can fault.
_active_guards: list[frozenset[MappedFile]] = []
_installed_handlers: list[Any] = []  # all stay alive, even if two threads each install one


class SourceModifiedError(FileFormatError):
    """A file was written in place after it was mapped."""


@contextmanager
def guard_files(files: Iterable[MappedFile]) -> Iterator[None]:
    """Raise `SourceModifiedError` if one of `files` was modified at any time since it was mapped.

    The check runs on entry, on exit, in `check_guarded_files`, and before `write_file` renames its
    output. It replaces any error that the modified data caused. Reading a truncated file inside
    the block gives zeros, and not a crash.
    """
    files = frozenset(files)
    if files and sys.platform != "win32":  # Windows cannot truncate a mapped file
        _install_sigbus_handler()
    _check_files(files)
    token = _context_files.set(_context_files.get() | files)
    _active_guards.append(files)
    try:
        yield
    except Exception:
        _check_files(files)
        raise
    else:
        _check_files(files)
    finally:
        _active_guards.remove(files)
        _context_files.reset(token)


def check_guarded_files() -> None:
    """Check the files of the enclosing `guard_files` blocks."""
    _check_files(_context_files.get())


def poll_guarded_files() -> None:
    """Rate-limited `check_guarded_files`, for loops: a check makes system calls for each shard."""
    if (now := time.monotonic()) - _last_poll_time.get() >= POLL_INTERVAL_SECONDS:
        _last_poll_time.set(now)
        check_guarded_files()


def _check_files(files: Iterable[MappedFile]) -> None:
    for file in files:
        if file.is_modified():
            raise SourceModifiedError(
                f"{file.path} was modified after it was opened; open it again once it is complete"
            ) from None


@cache
def _install_sigbus_handler() -> None:
    """Make reads past the end of a truncated, guarded file return zeros.

    The `signal` module cannot do this: it defers handlers, so the read would fault forever. The
    fault is synchronous, in a kernel or a copy, so the handler can safely call into Python.
    """
    libc = ctypes.CDLL(None)
    libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long
    previous_action = ctypes.create_string_buffer(SIGACTION_BYTES)
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_FIXED
    # A thread cannot fault on a file that it has zeroed, so a later fault has another cause. This
    # is per thread, because other threads may have faulted on the file before it was zeroed.
    zeroed_files: defaultdict[int, weakref.WeakSet[MappedFile]] = defaultdict(weakref.WeakSet)

    @ctypes.CFUNCTYPE(None, ctypes.c_int)
    def handle_sigbus(signal_number: int) -> None:
        zeroed = zeroed_files[threading.get_ident()]
        guarded = frozenset[MappedFile]().union(*_active_guards)
        modified = [file for file in guarded if file not in zeroed and file.is_modified()]
        for file in modified:
            zeroed.add(file)
            file.is_zeroed = True
            address = np.frombuffer(file, np.uint8).ctypes.data
            libc.mmap(address, len(file), mmap.PROT_READ, flags, -1, 0)
        if not modified:  # the signal has another cause
            libc.sigaction(signal_number, previous_action, None)
            libc["raise"](signal_number)

    _installed_handlers.append(handle_sigbus)
    libc.sigaction(int(signal.SIGBUS), None, previous_action)
    libc.signal(int(signal.SIGBUS), handle_sigbus)
