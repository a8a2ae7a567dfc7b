"""Imports and compilation under signals, forks and gevent."""

import ctypes
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from nq.core.optional_dependencies import require_extra
from nq.kernels.cache import build_once
from nq.kernels.startup import defer_signals, preparation_lock
from tests.support import run_script

needs_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and POSIX signals")


@pytest.fixture(autouse=True)
def restore_handlers():
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell may have ignored it
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)


def is_lock_free():
    def try_lock():
        return preparation_lock.acquire(timeout=60) and not preparation_lock.release()

    with ThreadPoolExecutor(1) as executor:
        return executor.submit(try_lock).result()


def test_interrupt_in_c_callback_is_raised_after_build_and_result_is_kept():
    """ctypes discards a callback's exception, and LLVM calls back while it compiles."""
    builds = []

    @build_once
    def build():
        ctypes.CFUNCTYPE(None)(lambda: signal.raise_signal(signal.SIGINT))()
        builds.append("complete")
        return "kernel"

    with pytest.raises(KeyboardInterrupt):
        build()
    assert (build(), builds) == ("kernel", ["complete"])
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_handlers_run_after_outermost_build_with_lock_released():
    events = []
    signal.signal(signal.SIGTERM, lambda *_: events.append(("handler", is_lock_free())))

    @build_once
    def build_inner():
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGTERM)

    @build_once
    def build_outer():
        build_inner()
        events.append("built")
        raise ValueError("a failed build must not hide the signals")

    with pytest.raises(KeyboardInterrupt):
        build_outer()
    assert events == ["built", ("handler", True)]


def test_import_of_extra_completes_before_interrupt():
    events = []
    with pytest.raises(KeyboardInterrupt), require_extra("models"):
        events.append(signal.raise_signal(signal.SIGINT))
    assert events == [None]


def test_ignored_signal_stays_ignored_and_new_handler_is_kept():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with defer_signals():
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_IGN
        signal.signal(signal.SIGINT, print)
    assert signal.getsignal(signal.SIGINT) is print


@needs_posix
def test_wait_for_another_threads_build_is_interruptible():
    started, finish = threading.Event(), threading.Event()
    main_thread = threading.get_ident()

    @build_once
    def build_with_delay():
        started.set()
        finish.wait(0.1)  # for the main thread to reach the lock
        signal.pthread_kill(main_thread, signal.SIGINT)
        return finish.wait(60)

    def build_on_both_threads():
        executor.submit(build_with_delay)
        started.wait()
        build_with_delay()

    with ThreadPoolExecutor(1) as executor:
        with pytest.raises(KeyboardInterrupt):
            build_on_both_threads()
        finish.set()
    assert build_with_delay()  # False if the interrupt had waited for the timeout


def test_first_call_succeeds_after_interrupts_in_imports_and_compilation(tmp_path):
    script = """
        import itertools, signal, sys, numpy as np, nq
        signal.signal(signal.SIGINT, signal.default_int_handler)
        event_counter, is_armed, interrupt_count = itertools.count(), True, 0
        def interrupt(event, _):
            if is_armed and event in ("import", "ctypes.cdata") and next(event_counter) % 50 == 20:
                signal.raise_signal(signal.SIGINT)
        nq.Imatrix(1), np.ones(1)
        sys.addaudithook(interrupt)
        for _ in range(50):
            try:
                sums = nq.Imatrix(1).update([2.0]).sums
                break
            except KeyboardInterrupt:
                interrupt_count += 1
        is_armed = False
        print(sums[0], interrupt_count >= 2)
    """
    assert run_script(script, NQ_CACHE_DIR=tmp_path, NUMBA_NUM_THREADS=1) == "4.0 True"


@needs_posix
def test_fork_interrupted_while_waiting_for_build():
    """The child gets a free lock and no interrupt; the parent gets its KeyboardInterrupt."""
    script = """
        import os, signal, sys, threading, time
        from nq.kernels.startup import guard_preparation
        signal.signal(signal.SIGINT, signal.default_int_handler)
        started, main_thread = threading.Event(), threading.get_ident()
        def build():
            with guard_preparation():
                started.set()
                while signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                    time.sleep(0.01)  # until fork waits for the lock
                signal.pthread_kill(main_thread, signal.SIGINT)
                time.sleep(0.1)
        signal.alarm(60)
        threading.Thread(target=build).start()
        started.wait()
        try:
            if not os.fork():
                signal.alarm(60)
                with guard_preparation():
                    os._exit(7)
            time.sleep(600)
        except KeyboardInterrupt:
            print("interrupted", os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert run_script(script) == "interrupted 7"


@needs_posix
@pytest.mark.parametrize("first_import", ["pass", "import nq"])
def test_greenlets_build_and_receive_interrupts(first_import):
    script = f"""
        {first_import}
        from gevent import monkey; monkey.patch_all()
        import gevent, signal
        from nq.kernels.startup import guard_preparation
        signal.alarm(60)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        events = []
        def build(duration, is_interrupted):
            try:
                with guard_preparation():
                    gevent.sleep(duration)
                    if is_interrupted:
                        signal.raise_signal(signal.SIGINT)
                    events.append("built")
            except KeyboardInterrupt:
                events.append("interrupted")
        gevent.joinall([gevent.spawn(build, 0.01, True), gevent.spawn(build, 0.02, False)])
        build(0, True)
        print(events.count("built"), events.count("interrupted"))
    """
    assert run_script(script) == "3 2"
