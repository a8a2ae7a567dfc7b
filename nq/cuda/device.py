"""GPUs, their memory allocations, and the stream on which one call enqueues its work."""

from __future__ import annotations

import copy
import ctypes
import importlib
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np

from nq.blocks.arithmetic import divide_up
from nq.cuda.intrinsics import SIMULATED
from nq.cuda.jit import Kernel
from nq.cuda.properties import Properties
from nq.kernels.cache import build_once

LEGACY_STREAM = 1  # the default stream's handle in the CUDA array interface
PER_THREAD_STREAM = 2  # the handle of each host thread's own default stream
MAX_WORKSPACE_COUNT, MAX_WORKSPACE_BYTES = 32, 32 << 20  # limits for caching between calls
MAX_SPARE_COUNT, MAX_SPARE_BYTES = 0 if SIMULATED else 32, 1 << 20  # the simulator poisons frees


@cache
def _load_platform() -> Any:
    platform = importlib.import_module("nq.cuda.simulator" if SIMULATED else "nq.cuda.driver")
    try:
        platform.count_devices()
    except RuntimeError as error:
        raise RuntimeError(f"no NVIDIA GPU with a working driver was found: {error}") from None
    return platform


class GraphAllocation(NamedTuple):
    """Memory that is kept for as long as a captured graph exists."""

    is_graph_destroyed: Callable[[], bool]
    capture_id: int
    stream: int
    memory: Memory


class Device:
    """One GPU: its driver, and the scratch memory that nq caches on it."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal, self.name = ordinal, f"cuda:{ordinal}"
        self.driver = _load_platform().Driver(ordinal)
        self.properties: Properties = self.driver.properties
        self.error_address = ctypes.addressof(self.driver.error_flag)
        self.workspaces: dict[Any, Memory] = {}  # by stream; absent while a call uses it
        # Freed memory of the default stream, by size. Reusing it saves six calls to the driver.
        self.spare_addresses: dict[int, int] = {}
        self.graph_allocations: list[GraphAllocation] = []

    def check_errors(self) -> None:
        """Raise `ValueError` and clear the error flag, if a finished kernel has set it."""
        if self.driver.error_flag.value:
            self.driver.error_flag.value = 0
            raise ValueError(
                f"an earlier gather_matmul on {self.name} had an expert index that is out of "
                "range; its results for that index are NaN"
            )

    def retain_for_graph(self, stream: int, memory: Memory) -> None:
        """Keep `memory` until the graph being captured on `stream` is destroyed.

        This also frees the memory of the graphs that have been destroyed so far.
        """
        for allocation in list(self.graph_allocations):
            if allocation.is_graph_destroyed():
                self.graph_allocations.remove(allocation)
        capture_id, graph = self.driver.get_capture(stream)
        is_destroyed = self.driver.watch_graph(graph)
        self.graph_allocations.append(GraphAllocation(is_destroyed, capture_id, stream, memory))

    @contextmanager
    def open_private_queue(self) -> Iterator[Queue]:
        """Yield a queue for one-time work, which no capture records, and synchronize it on exit."""
        driver = self.driver
        with driver, driver.ignore_captures(), Queue(self, driver.private_stream) as queue:
            yield queue
            queue.synchronize()


@build_once
def get_device(ordinal: int) -> Device:
    if ordinal >= (count := _load_platform().count_devices()):
        raise ValueError(f"there is no cuda:{ordinal}: this machine has {count} GPUs")
    return Device(ordinal)


def find_device(address: int) -> Device:
    if (ordinal := _load_platform().find_device(address)) is None:
        raise ValueError(f"the array's address, {address:#x}, is not in a GPU's memory")
    return get_device(ordinal)


class Memory:
    """Device memory, freed with this object. Without a `queue`, any stream may use it.

    A `queue` must have been entered.
    """

    __slots__ = ("_device", "_handle", "_is_graph_node", "_stream", "address", "size")

    def __init__(self, device: Device, size: int, queue: Queue | None = None) -> None:
        self.address, self.size, self._device = 0, size, device
        self._handle: int | None = queue.handle if queue else None
        self._stream: Any = queue and queue.stream  # keeps the stream alive until the free
        self._is_graph_node = False
        if self._handle == LEGACY_STREAM and (address := device.spare_addresses.pop(size, 0)):
            self.address = address
            return
        self._is_graph_node = self._is_stream_capturing() and bool(device.driver.memory_pool)
        try:
            if queue:
                self.address = device.driver.allocate_memory(size or 1, queue.handle)
            else:
                with device.driver:
                    self.address = device.driver.allocate_memory(size or 1, None)
        except MemoryError:
            raise MemoryError(
                f"{device.name} is out of memory: {size:,} bytes more are needed"
            ) from None

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not self.address or is_finalizing():
            return
        spares = self._device.spare_addresses
        is_reusable = self._handle == LEGACY_STREAM and self.size <= MAX_SPARE_BYTES
        has_capacity = is_reusable and len(spares) < MAX_SPARE_COUNT
        if has_capacity and spares.setdefault(self.size, self.address) == self.address:
            return
        with self._device.driver:
            if self._handle and not self._is_graph_node and self._is_stream_capturing():
                # A capture can free only its own allocations, and its kernels may read this one.
                successor = copy.copy(self)
                successor._handle, successor.size = None, 0  # size 0: never reused as a workspace
                self._device.retain_for_graph(self._handle, successor)
            else:
                self._device.driver.free_memory(self.address, self._handle)

    def _is_stream_capturing(self) -> bool:
        handle = self._handle
        return (
            handle is not None
            and handle != LEGACY_STREAM
            and self._device.driver.is_capturing(handle)
        )


def _get_stream_handle(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        stream = stream.__cuda_stream__()[1]
    if isinstance(stream, bool) or not isinstance(stream, int | np.integer) or stream < 0:
        raise TypeError(
            f"stream must be a handle or have __cuda_stream__, not {type(stream).__name__}"
        )
    return int(stream) or LEGACY_STREAM


class Queue:
    """A context manager for the stream of one call: `stream`, or else the default stream.

    Its work is ordered after the pending work of `operand_streams`, and before their later work.
    During a graph capture, which may not touch other streams, the caller must order them.
    """

    __slots__ = ("_operand_streams", "_workspace", "device", "handle", "stream")

    def __init__(
        self, device: Device, stream: Any = None, operand_streams: Iterable[int | None] = ()
    ) -> None:
        self.device, self.stream = device, stream
        if stream is None:
            self.handle = LEGACY_STREAM
        else:
            self.handle = (
                stream if type(stream) is int and stream > 0 else _get_stream_handle(stream)
            )
        self._operand_streams: tuple[int, ...] = ()
        self._workspace: tuple[Any, Memory] | None = None
        for other in operand_streams:
            if other and other != self.handle and other not in self._operand_streams:
                self._operand_streams += (other,)

    def __enter__(self) -> Self:
        driver = self.device.driver
        if self._operand_streams:
            with driver:
                if driver.is_capturing(self.handle):
                    self._operand_streams = ()
                for other in self._operand_streams:
                    driver.order_streams(other, self.handle)
        driver.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        device = self.device
        try:
            if self._workspace:
                key, memory = self._workspace
                self._workspace = None
                if (
                    memory.size <= MAX_WORKSPACE_BYTES
                    and len(device.workspaces) < MAX_WORKSPACE_COUNT
                ):
                    device.workspaces[key] = memory
            for other in self._operand_streams:
                device.driver.order_streams(self.handle, other)
        finally:
            device.driver.__exit__()

    def allocate_memory(self, size: int) -> Memory:
        return Memory(self.device, size, self)

    def reserve_workspace(self, size: int) -> int:
        """Return the address of scratch memory for the kernels that this queue launches next."""
        device, key = self.device, self.handle
        if key != LEGACY_STREAM and device.driver.is_capturing(key):
            return self._reserve_graph_workspace(size)
        if key == PER_THREAD_STREAM:
            key = -threading.get_ident()
        memory = self._workspace[1] if self._workspace else device.workspaces.pop(key, None)
        if memory is None or memory.size < size:
            memory = self.allocate_memory(size)
        self._workspace = key, memory
        return memory.address

    def _reserve_graph_workspace(self, size: int) -> int:
        """Each graph has its own workspace, since graphs may be replayed concurrently."""
        key = self.device.driver.get_capture(self.handle)[0], self.handle
        for _, capture_id, stream, memory in reversed(self.device.graph_allocations):
            if (capture_id, stream) == key and memory.size >= size:
                return memory.address
        memory = Memory(self.device, 1 << size.bit_length())
        self.device.retain_for_graph(self.handle, memory)
        return memory.address

    def upload_array(self, host: np.ndarray) -> Memory:
        memory = self.allocate_memory(host.nbytes)
        self.device.driver.copy_to_device(memory.address, np.ascontiguousarray(host), self.handle)
        return memory

    def download_array(self, address: int, host: np.ndarray) -> np.ndarray:
        """Wait for the enqueued work, then copy from `address` into the contiguous `host`."""
        self.device.driver.copy_to_host(host, address, self.handle)
        return host

    def synchronize(self) -> None:
        self.device.driver.synchronize_stream(self.handle)

    def launch_blocks(self, kernel: Kernel, block_count: int, *arguments: int) -> None:
        if block_count:
            self.device.driver.launch_kernel(kernel, block_count, self.handle, arguments)

    def parallel_for(self, kernel: Kernel, item_count: int, *arguments: int) -> None:
        """Launch at least `item_count` threads. The kernel's first argument is `item_count`."""
        block_count = divide_up(item_count, kernel.thread_count)
        self.launch_blocks(kernel, block_count, item_count, *arguments)
