"""The interface of `nq.cuda.driver` under NUMBA_ENABLE_CUDASIM=1: two devices in host memory."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import numpy as np

from nq.cuda.jit import Kernel
from nq.cuda.properties import Properties
from nq.cuda.simulated_block import shared_memory
from nq.cuda.simulated_threads import BlockScheduler

ALIGNMENT = 256
_allocations: dict[int, tuple[np.ndarray, int]] = {}  # address -> memory, device


def count_devices() -> int:
    return 2


def find_device(address: int) -> int | None:
    allocations = _allocations.items()
    return next(
        (device for start, (memory, device) in allocations if 0 <= address - start < memory.size),
        None,
    )


class Driver:
    """Every operation is synchronous, so streams need no ordering."""

    def __init__(self, ordinal: int) -> None:
        self._ordinal, self.private_stream, self.error_flag = ordinal, 3, ctypes.c_int64()
        self.properties, self.memory_pool = Properties(None, (8, 0), 1, 227 << 10), True

    def __enter__(self) -> None: ...

    def __exit__(self, *_: object) -> None: ...

    def ignore_captures(self) -> AbstractContextManager[None]:
        return nullcontext()

    def allocate_memory(self, size: int, stream: int | None) -> int:
        buffer = np.empty(size + ALIGNMENT, np.uint8)
        memory = buffer[-buffer.ctypes.data % ALIGNMENT :][:size]
        memory[:] = 0xFF  # NaN bit patterns, to expose reads of uninitialized memory
        _allocations[memory.ctypes.data] = memory, self._ordinal
        return memory.ctypes.data

    def free_memory(self, address: int, stream: int | None) -> None:
        _allocations.pop(address)[0][:] = 0xFF

    def copy_to_device(self, address: int, host: np.ndarray, stream: int) -> None:
        ctypes.memmove(address, host.ctypes.data, host.nbytes)

    def copy_to_host(self, host: np.ndarray, address: int, stream: int) -> None:
        ctypes.memmove(host.ctypes.data, address, host.nbytes)

    def copy_on_device(self, out: int, source: int, size: int, stream: int) -> None:
        ctypes.memmove(out, source, size)

    def synchronize_stream(self, stream: int) -> None: ...

    def synchronize_context(self) -> None: ...

    def is_capturing(self, stream: int) -> bool:
        return False

    def get_capture(self, stream: int) -> tuple[int, int]:
        return stream, stream

    def watch_graph(self, graph: int) -> Callable[[], bool]:
        return lambda: True

    def order_streams(self, first: int, second: int) -> None: ...

    def launch_kernel(
        self, kernel: Kernel, block_count: int, stream: int, arguments: Sequence[int]
    ) -> None:
        assert len(arguments) == kernel.argument_count
        assert kernel.shared_bytes <= self.properties.shared_bytes
        run_thread = partial(kernel.function.py_func, tuple(map(int, arguments)))
        if not kernel.is_block_kernel:
            run_thread()  # loops over all items
            return
        for index in range(block_count):
            shared_memory[: kernel.shared_bytes] = 0xFF
            BlockScheduler(index, kernel.thread_count, run_thread).run_block()
