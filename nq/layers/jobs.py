"""`Job`: the state of one layer's background quantization, shared by the scheduler and waiters.

Its state changes only by atomic operations on lists and dicts. With no lock to hold, a thread
cannot deadlock with its own signal handler, or leave a lock held in a forked child.
"""

from __future__ import annotations

import contextlib
import os
import queue
from collections.abc import Callable, Hashable
from concurrent.futures import CancelledError, Future
from typing import Any, NamedTuple


class Work(NamedTuple):
    is_ready: Callable[[], bool]  # whether `prepare` would return without waiting
    prepare: Callable[[], Callable[[], Any]]  # returns the call to run, which can be pickled
    check_inputs: Callable[[], None]  # runs after that call, in this process


class JobResult(NamedTuple):
    value: Any = None
    error: BaseException | None = None


class Job:
    """A lock-free future. `size` is the bytes that it counts towards the scheduler's limit."""

    def __init__(self, name: str, size: int, work: Work) -> None:
        self.name, self.size = name, size
        self.work: Work | None = work  # `finish` clears it, which frees the input
        # The executor's future and its call. At most one item, so `pop` removes it atomically.
        self.submission: list[tuple[Future[Any], Callable[[], Any]]] = []
        self._owners: dict[int, Hashable] = {}  # by process id, so a fork resets the claim
        self._results: list[JobResult] = []  # only the first is used
        self._wakeup: queue.SimpleQueue[None] = queue.SimpleQueue()

    @property
    def result(self) -> JobResult | None:
        return self._results[0] if self._results else None

    def is_cancelled(self) -> bool:
        return self.result is not None and isinstance(self.result.error, CancelledError)

    def is_claimed(self) -> bool:
        return os.getpid() in self._owners

    def claim(self, owner: Hashable) -> bool:
        """Try to become the job's only owner, and return whether `owner` now owns it."""
        return self._owners.setdefault(os.getpid(), owner) == owner

    def release_claim(self) -> None:
        """Undo a claim, so that the job can start again."""
        self._owners.pop(os.getpid(), None)

    def finish(self, result: JobResult) -> bool:
        """Record `result` and wake the waiters. False if the job had already finished."""
        self._results.append(result)
        self.work = None
        self.submission.clear()
        self._wakeup.put(None)
        return self.result is result

    def wait(self, timeout: float) -> None:
        with contextlib.suppress(queue.Empty):
            self._wakeup.put(self._wakeup.get(timeout=timeout))  # put back for the next waiter
