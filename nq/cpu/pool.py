"""The thread pool as Python uses it: `pool.run` executes a kernel's tasks on every thread.

`nq.cpu.workers` holds the threads' compiled code. A task never sees a worker index, only the
address of its worker's scratch, so no buffer can be sized for one thread count and indexed with
another.
"""

from __future__ import annotations

import atexit
import operator
import os
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from nq.blocks.arithmetic import divide_up
from nq.cpu.cpu_quota import get_default_thread_count
from nq.cpu.jit import ADDRESS, JOB_PARAMETERS
from nq.cpu.memory import ALIGNMENT, allocate_aligned_bytes
from nq.cpu.workers import (
    BUSY,
    JOB_WORD_COUNT,
    LINE_BYTES,
    SLEEPING,
    SLOTS,
    STATE,
    STOP,
    WAKEUP_LOCK,
    WORKER_ENTRY,
    compile_worker,
    parallel_for,
)
from nq.kernels.cache import build_once, compile_cached

MAX_THREAD_COUNT = 256
# Multiply-adds in one compiled call, for up to four threads. Python handles signals between calls.
MAX_CALL_COST = 1 << 32
OUTPUT_COST = 64  # cost of storing one result, with page faults, in multiply-adds
# Total size of the rows that one call writes, whose pages it may fault in.
MAX_OUTPUT_BYTES = 1 << 29
MIN_TASKS_PER_CALL = 4  # per thread, however costly they are
# By argument count: the zeros that extend a job to `JOB_WORD_COUNT` words.
_JOB_PADDING = [(0,) * (JOB_WORD_COUNT - count) for count in range(JOB_WORD_COUNT + 1)]


def dispatch_job(
    control: int,
    thread_count: int,
    scratch: int,
    scratch_stride: int,
    task: int,
    start: int,
    stop: int,
    job: tuple[int, ...],
) -> None:
    parallel_for(control, thread_count, np.int64(scratch), scratch_stride, task, start, stop, job)


@build_once
def _compile_dispatch() -> Callable[..., None]:
    job_type = types.UniTuple(ADDRESS, JOB_WORD_COUNT)
    signature = types.void(*[types.int64] * 2, ADDRESS, *[types.int64] * 4, job_type)
    return pool.compile_caller(dispatch_job, signature)


class Pool:
    """The thread count, and the control block through which callers reach the workers."""

    def __init__(self) -> None:
        self.thread_count = min(get_default_thread_count(), MAX_THREAD_COUNT)
        self._words = allocate_aligned_bytes(SLOTS + MAX_THREAD_COUNT * LINE_BYTES).view(np.int64)
        self._words[:] = 0
        self._slots = self._words[SLOTS // 8 :].reshape(MAX_THREAD_COUNT, -1)
        self.control_block: int = self._words.ctypes.data

    def set_thread_count(self, thread_count: int) -> None:
        """Affect later calls. A call in progress keeps the thread count that it read."""
        self.thread_count = thread_count

    def compile_caller(self, function: Callable[..., None], signature: Any) -> Callable[..., None]:
        """Compile a function that calls `parallel_for`, and the workers that it may start."""
        self._words[WORKER_ENTRY // 8] = compile_worker()
        return compile_cached(function, signature).entry_point

    def allocate_scratch(self, byte_count: int) -> np.ndarray:
        """Return a `scratch` for `run`: an aligned row of `byte_count` bytes for each thread."""
        shape = self.thread_count, divide_up(byte_count, ALIGNMENT) * ALIGNMENT
        return allocate_aligned_bytes(shape[0] * shape[1]).reshape(shape)

    def run(
        self,
        task: int,
        task_count: int,
        *job: int | np.ndarray,
        task_cost: int = 0,
        scratch: np.ndarray | None = None,
    ) -> None:
        """Call `task(index, worker_scratch, *job)` for each index below `task_count`.

        `job` has one integer or ndarray for each of the task's other parameters, or else TypeError
        is raised and no task runs. Arrays reach the tasks as addresses.
        `task_cost` is one task's work in multiply-adds, by which a long job is split into calls.
        With `scratch`, one thread runs for each of its rows, even if the thread count has changed.
        """
        parameters = JOB_PARAMETERS.get(task)
        if parameters is None:
            raise TypeError(f"task must be the address of a compiled kernel; got {task!r}")
        if len(job) != len(parameters):
            raise TypeError(f"task takes the arguments {parameters}; got {len(job)} arguments")
        call, task_count = _compile_dispatch(), operator.index(task_count)
        job += _JOB_PADDING[len(job)]
        control, buffers = self.control_block, 0 if scratch is None else scratch
        if scratch is None:
            thread_count, stride = self.thread_count, 0
        else:
            thread_count, stride = len(scratch), scratch.strides[0]
        if task_count * task_cost <= MAX_CALL_COST:
            call(control, thread_count, buffers, stride, task, 0, task_count, job)
            return
        max_cost = MAX_CALL_COST * max(1, thread_count // 4)
        step = max(max_cost // task_cost, MIN_TASKS_PER_CALL * thread_count)
        for start in range(0, task_count, step):
            stop = min(task_count, start + step)
            call(control, thread_count, buffers, stride, task, start, stop, job)

    def _reset_after_fork(self) -> None:
        """Clear the slots: a forked child has no workers, and no call in progress."""
        self._words[BUSY // 8] = self._slots[:] = 0

    def _stop_workers(self) -> None:
        """Wait until each worker sleeps or ends, as the interpreter is about to free its code."""
        self._words[STOP // 8] = 1
        for slot in self._slots[1:]:
            while slot[WAKEUP_LOCK // 8] and slot[STATE // 8] != SLEEPING:
                time.sleep(0.001)


pool = Pool()
atexit.register(pool._stop_workers)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pool._reset_after_fork)
