"""The compiled side of the thread pool: the workers' loop, and the work-stealing `parallel_for`.

Numba's `prange` is not used: depending on the threading layer it aborts when two threads enter
it or kills a forked child. Here a call runs serially if the pool is busy, a caller never waits
for a worker that has not started, and a thread that finishes early steals tasks from the others.

Workers are started and synchronized only in compiled code, where no Python signal handler runs
and which gevent cannot patch. They spin briefly after a job, then sleep on a lock.
"""

from __future__ import annotations

from collections.abc import Callable

from llvmlite import ir
from numba.extending import register_jitable

from nq.cpu.jit import kernel, staged
from nq.cpu.synchronization import (
    acquire_lock,
    allocate_held_lock,
    compare_exchange,
    exchange,
    fetch_add,
    free_lock,
    load_acquire,
    pause_core,
    release_lock,
    start_thread,
    store_release,
)
from nq.kernels.lanes import I64, Value
from nq.kernels.memory import Pointer
from nq.kernels.staging import get_builder

JOB_WORD_COUNT = 14  # the maximum argument count of a task, after its index and scratch
MAX_SPIN_COUNT = 8192  # about 0.15 ms: longer than the gap between a model's layers

# The control block is shared memory: a line of settings, a line for the job, then a slot for each
# thread. Slot 0 is the caller's. These are byte offsets of int64 fields.
LINE_BYTES = 128
BUSY, STOP, WORKER_ENTRY = 0, 8, 16
TASK, WORKER_COUNT, JOB = LINE_BYTES, LINE_BYTES + 8, LINE_BYTES + 16
SLOTS = 2 * LINE_BYTES
STATE, NEXT_TASK, STOP_TASK, SCRATCH, WAKEUP_LOCK, WORKER_INDEX = range(0, 48, 8)
IDLE, PENDING, RUNNING, SLEEPING = range(4)


def _call_task(task: Value, *args: Value) -> None:
    """Call the address `task`. The C calling convention lets it ignore undeclared arguments."""
    signature = ir.FunctionType(ir.VoidType(), [I64] * len(args))
    get_builder().call(Pointer(task).as_typed(signature), [arg.ir for arg in args])


run_task = staged(_call_task)


@staged
def _run_posted_task(control: Value, index: Value, scratch: Value) -> None:
    job = ((Pointer(control) + (JOB + 8 * word)).load(I64) for word in range(JOB_WORD_COUNT))
    _call_task((Pointer(control) + TASK).load(I64), index, scratch, *job)


@register_jitable
def _run_tasks(control: int, worker: int) -> None:
    """Run the tasks in slot `worker`, then steal those that remain in the other slots."""
    worker_count = load_acquire(control + WORKER_COUNT)
    scratch = load_acquire(control + SLOTS + worker * LINE_BYTES + SCRATCH)
    for other in range(worker, worker + worker_count):
        slot = control + SLOTS + other % worker_count * LINE_BYTES
        while load_acquire(slot + NEXT_TASK) < load_acquire(slot + STOP_TASK):
            index = fetch_add(slot + NEXT_TASK, 1)
            if index < load_acquire(slot + STOP_TASK):
                _run_posted_task(control, index, scratch)


@kernel
def compile_worker() -> Callable[..., None]:
    """Compile the entry point of worker threads, whose argument is the address of their slot."""

    def run_worker(slot: int) -> None:
        worker = load_acquire(slot + WORKER_INDEX)
        control = slot - SLOTS - worker * LINE_BYTES
        spin_count = 0
        while not load_acquire(control + STOP):
            spin_count += 1
            pause_core()
            is_pending = load_acquire(slot + STATE) == PENDING
            if is_pending and compare_exchange(slot + STATE, PENDING, RUNNING):
                _run_tasks(control, worker)
                store_release(slot + STATE, IDLE)
                spin_count = 0
            elif spin_count > MAX_SPIN_COUNT and compare_exchange(slot + STATE, IDLE, SLEEPING):
                acquire_lock(load_acquire(slot + WAKEUP_LOCK), -1)
                spin_count = 0
        store_release(slot + WAKEUP_LOCK, 0)

    return run_worker


@register_jitable
def _start_worker(control: int, worker: int) -> None:
    """Create the slot's lock and thread. If that fails, other workers steal its tasks."""
    slot, lock = control + SLOTS + worker * LINE_BYTES, allocate_held_lock()
    store_release(slot + WORKER_INDEX, worker)
    store_release(slot + WAKEUP_LOCK, lock)
    if worker and not start_thread(load_acquire(control + WORKER_ENTRY), slot):
        store_release(slot + WAKEUP_LOCK, 0)
        free_lock(lock)


@register_jitable
def _join_worker(control: int, slot: int) -> None:
    """Cancel the job if it is still PENDING, or wait for the worker's last task."""
    compare_exchange(slot + STATE, PENDING, IDLE)
    spin_count = 0
    while load_acquire(slot + STATE) == RUNNING:
        spin_count += 1
        pause_core()
        if spin_count > MAX_SPIN_COUNT:  # the worker may be descheduled: yield this core for 20 us
            acquire_lock(load_acquire(control + SLOTS + WAKEUP_LOCK), 20)


@register_jitable
def parallel_for(
    control: int,
    thread_count: int,
    scratch: int,
    scratch_stride: int,
    task: int,
    start: int,
    stop: int,
    job: tuple[int, ...],
) -> None:
    """Call `task(index, worker_scratch, *job)` for each index from `start` to `stop`.

    `scratch` holds `thread_count` buffers, `scratch_stride` bytes apart.
    """
    task_count = stop - start
    worker_count = min(thread_count, task_count)
    if (
        worker_count < 2
        or load_acquire(control + STOP)
        or not compare_exchange(control + BUSY, 0, 1)
    ):
        for index in range(start, stop):
            run_task(task, index, scratch, *job)
        return
    store_release(control + TASK, task)
    store_release(control + WORKER_COUNT, worker_count)
    for word in range(len(job)):
        store_release(control + JOB + 8 * word, job[word])
    for worker in range(worker_count):
        slot = control + SLOTS + worker * LINE_BYTES
        store_release(slot + NEXT_TASK, start + task_count * worker // worker_count)
        store_release(slot + STOP_TASK, start + task_count * (worker + 1) // worker_count)
        store_release(slot + SCRATCH, scratch + worker * scratch_stride)
        if not load_acquire(slot + WAKEUP_LOCK):
            _start_worker(control, worker)
    for worker in range(1, worker_count):
        slot = control + SLOTS + worker * LINE_BYTES
        if exchange(slot + STATE, PENDING) == SLEEPING:
            release_lock(load_acquire(slot + WAKEUP_LOCK))
    _run_tasks(control, 0)
    for worker in range(1, worker_count):
        _join_worker(control, control + SLOTS + worker * LINE_BYTES)
    store_release(control + BUSY, 0)
