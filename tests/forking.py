"""Helpers for tests that evaluate a predicate in a forked child process."""

import os
import signal

import pytest


def requires_fork(test):
    test = pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")(test)
    return pytest.mark.skipif(not hasattr(os, "fork"), reason="needs os.fork")(test)


def run_in_forked_child(predicate):
    """Return the exit code: 0 if `predicate()` is true, 2 if it raises, negative on timeout."""
    if not (child_pid := os.fork()):
        try:
            signal.alarm(120)
            os._exit(0 if predicate() else 1)
        finally:
            os._exit(2)
    return os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])
