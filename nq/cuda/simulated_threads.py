"""Running a simulated thread block: one Python thread for each CUDA thread, one at a time.

A thread runs until it reaches a collective instruction. Numba's simulator lets its threads contend
for the GIL, which is twenty times slower for kernels that have many such instructions.
"""

from __future__ import annotations

import threading
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any, ClassVar


class SimulatedThread:
    """A daemon thread that runs the CUDA thread `index` of one block after another."""

    def __init__(self, index: int) -> None:
        self.index, self.operands, self.wakeup_lock = index, None, threading.Lock()
        self.copy_groups: deque[list[tuple[int, ...]]] = deque()  # pending asynchronous copies
        self.wakeup_lock.acquire()
        threading.Thread(target=self._run_blocks, daemon=True).start()

    def _run_blocks(self) -> None:
        while self.wakeup_lock.acquire():
            self.copy_groups = deque([[]])
            BlockScheduler.active.run_current_thread()


class BlockScheduler:
    """Runs `body` on each thread of one block, cooperatively. `thread` is the running one."""

    active: ClassVar[BlockScheduler]
    thread: SimulatedThread
    _launch_lock = threading.Lock()
    _thread_pool: ClassVar[list[SimulatedThread]] = []

    def __init__(self, index: int, thread_count: int, body: Callable[[], object]) -> None:
        self.index, self._unfinished_count, self._body = index, thread_count, body
        self._ready: deque[SimulatedThread] = deque()
        self._waiting: dict[tuple[int, int], list[SimulatedThread]] = defaultdict(list)
        self._idle_event = threading.Event()

    def run_block(self) -> None:
        with self._launch_lock:
            BlockScheduler.active, pool = self, self._thread_pool
            pool.extend(map(SimulatedThread, range(len(pool), self._unfinished_count)))
            self._ready.extend(pool[: self._unfinished_count])
            self._resume_next_thread()
            self._idle_event.wait()
            if self._unfinished_count:
                pool.clear()  # some of its threads are blocked or have raised
                raise RuntimeError(
                    f"{self._unfinished_count} threads of block {self.index} did not finish"
                )

    def run_current_thread(self) -> None:
        try:
            self._body()
            self._unfinished_count -= 1
        finally:
            self._resume_next_thread()

    def wait_for_group(self, size: int, operands: Any) -> list[Any] | None:
        """Wait for the thread's group of `size`. The last to arrive gets all their operands."""
        thread, key = self.thread, (size, self.thread.index // size)
        thread.operands = operands
        self._waiting[key].append(thread)
        if len(self._waiting[key]) < size:
            self._resume_next_thread()
            thread.wakeup_lock.acquire()
            return None
        group = self._waiting.pop(key)
        self._ready.extendleft(group[:-1])  # resumed first, to maximize the skew between warps
        return [member.operands for member in sorted(group, key=lambda member: member.index)]

    def _resume_next_thread(self) -> None:
        if self._ready:
            self.thread = self._ready.popleft()
            self.thread.wakeup_lock.release()
        else:
            self._idle_event.set()
