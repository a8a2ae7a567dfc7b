"""The calls that nq makes to the CUDA driver. `nq.cuda.simulator` implements the same interface.

They go through ctypes, because Numba's launches take longer than a small matvec.
"""

from __future__ import annotations

import ctypes
import struct
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import byref, c_int, c_uint64, c_void_p
from functools import cache
from typing import Any, NamedTuple, NoReturn

import numpy as np
from cuda.bindings import driver as cu

from nq.cuda.jit import Kernel
from nq.cuda.properties import Properties
from nq.kernels.cache import build_once

POOL_RELEASE_THRESHOLD = 256 << 20  # bytes of freed memory that the pool keeps for reuse
MAX_ARGUMENT_COUNT = 32
LAUNCH_CONFIG = struct.Struct("7I4xQQI4x")  # CUlaunchConfig
Result = c_uint64 * 1  # passed by reference; zero, so it also receives a 32-bit value
CaptureMode = c_int * 1  # passed by reference
RELAXED_CAPTURE_MODE = int(cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
DEVICE_ORDINAL = int(cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)

_allocate_lock = ctypes.PYFUNCTYPE(c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire_lock = ctypes.PYFUNCTYPE(c_int, c_void_p, c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)


@cache
def load_library() -> Any:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError as error:
        raise RuntimeError(str(error)) from None


@cache
def _bind_function(name: str, argument_count: int) -> Callable[..., int]:
    """Return the driver function `name`, taking 64-bit integers, handles or pointers."""
    function = load_library()[name]
    function.argtypes = [c_void_p] * argument_count
    return function


def _raise_error(name: str, status: int) -> NoReturn:
    if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError
    call_function("cuGetErrorName", status, byref(text := ctypes.c_char_p()))
    raise RuntimeError(f"the CUDA driver reports {(text.value or b'').decode()} from {name}")


def call_function(name: str, *arguments: Any) -> None:
    if status := _bind_function(name, len(arguments))(*arguments):
        _raise_error(name, status)


def query_value(name: str, *arguments: Any) -> int:
    """Call a function whose first parameter receives a handle or a non-negative integer."""
    if status := _bind_function(name, 1 + len(arguments))(result := Result(), *arguments):
        _raise_error(name, status)
    return result[0]


def count_devices() -> int:
    call_function("cuInit", 0)
    return query_value("cuDeviceGetCount")


@cache
def _bind_unconverted(name: str) -> Callable[..., int]:
    """Return the function `name` without `argtypes`, which is faster. It passes ints as 32 bits."""
    return load_library()[name]


def find_device(address: int) -> int | None:
    """Return the ordinal of the device whose memory holds `address`, or None."""
    get_attribute, ordinal = _bind_unconverted("cuPointerGetAttribute"), Result()
    return None if get_attribute(ordinal, DEVICE_ORDINAL, c_void_p(address)) else ordinal[0]


class _LaunchBuffer:
    """A CUlaunchConfig, the kernel's arguments, and the array of pointers to them."""

    def __init__(self) -> None:
        self.data = ctypes.create_string_buffer(LAUNCH_CONFIG.size + 8 * MAX_ARGUMENT_COUNT)
        first = ctypes.addressof(self.data) + LAUNCH_CONFIG.size
        self.pointers = (c_uint64 * MAX_ARGUMENT_COUNT)(
            *range(first, first + 8 * MAX_ARGUMENT_COUNT, 8)
        )


class _Function(NamedTuple):
    handle: c_void_p
    pack_into: Callable[..., None]
    attribute_count: int


class Driver:
    """One device, through its primary context, which CuPy, PyTorch and Numba share.

    Its methods need that context to be current: call them inside `with driver`.
    """

    def __init__(self, ordinal: int) -> None:
        device = query_value("cuDeviceGet", ordinal)

        def get_attribute(name: str) -> int:
            attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return query_value("cuDeviceGetAttribute", int(attribute), device)

        call_function(
            "cuDeviceGetName", name := ctypes.create_string_buffer(256), len(name), device
        )
        self.properties = Properties(
            f"{name.value.decode()}, CUDA {query_value('cuDriverGetVersion')}",
            (get_attribute("COMPUTE_CAPABILITY_MAJOR"), get_attribute("COMPUTE_CAPABILITY_MINOR")),
            get_attribute("MULTIPROCESSOR_COUNT"),
            get_attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        )
        self._context = c_void_p(query_value("cuDevicePrimaryCtxRetain", device))
        self._push = _bind_unconverted("cuCtxPushCurrent_v2")
        self._pop = _bind_unconverted("cuCtxPopCurrent_v2")
        self._launch = _bind_unconverted("cuLaunchKernelEx")
        self._get_capture_status = _bind_unconverted("cuStreamIsCapturing")
        self._exchange_capture_mode = _bind_unconverted("cuThreadExchangeStreamCaptureMode")
        self._allocate_async = _bind_unconverted("cuMemAllocFromPoolAsync")
        self._free_async = _bind_unconverted("cuMemFreeAsync")
        self._get_function, self._buffers = build_once(self._load_function), [_LaunchBuffer()]
        overlap = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        self._overlap = (c_int * 18)(overlap, 0, 1)  # a CUlaunchAttribute
        self._overlap_address = ctypes.addressof(self._overlap)
        with self, self.ignore_captures():
            has_pools = get_attribute("MEMORY_POOLS_SUPPORTED")
            self.memory_pool = c_void_p(_create_pool(ordinal)) if has_pools else None
            self.private_stream = query_value(
                "cuStreamCreate", cu.CUstream_flags.CU_STREAM_NON_BLOCKING
            )
            flags = cu.CU_MEMHOSTALLOC_PORTABLE | cu.CU_MEMHOSTALLOC_DEVICEMAP
            self.error_flag = ctypes.c_int64.from_address(query_value("cuMemHostAlloc", 8, flags))
            self.error_flag.value = 0

    def __enter__(self) -> None:
        if status := self._push(self._context):
            _raise_error("cuCtxPushCurrent", status)

    def __exit__(self, *_: object) -> None:
        self._pop(None)

    @contextmanager
    def ignore_captures(self) -> Iterator[None]:
        """Allow calls that would otherwise invalidate a graph capture in progress."""
        self._exchange_capture_mode(mode := CaptureMode(RELAXED_CAPTURE_MODE))
        try:
            yield
        finally:
            self._exchange_capture_mode(mode)

    def allocate_memory(self, size: int, stream: int | None) -> int:
        """Allocate `size` bytes in the order of `stream`, or if that is None, for any stream."""
        if stream and self.memory_pool:
            address = Result()
            if status := self._allocate_async(
                address, c_uint64(size), self.memory_pool, c_void_p(stream)
            ):
                _raise_error("cuMemAllocFromPoolAsync", status)
            return address[0]
        with self.ignore_captures():
            return query_value("cuMemAlloc_v2", size)

    def free_memory(self, address: int, stream: int | None) -> None:
        if stream and self.memory_pool:
            # `ignore_captures`, inlined for speed: another stream may be capturing.
            self._exchange_capture_mode(mode := CaptureMode(RELAXED_CAPTURE_MODE))
            status = self._free_async(c_void_p(address), c_void_p(stream))
            self._exchange_capture_mode(mode)
            if status:
                _raise_error("cuMemFreeAsync", status)
            return
        with self.ignore_captures():
            call_function("cuMemFree_v2", address)  # waits for the work that may use it

    def copy_to_device(self, address: int, host: np.ndarray, stream: int) -> None:
        call_function("cuMemcpyHtoDAsync_v2", address, host.ctypes.data, host.nbytes, stream)
        self.synchronize_stream(stream)  # a copy from pinned memory is asynchronous

    def copy_to_host(self, host: np.ndarray, address: int, stream: int) -> None:
        call_function("cuMemcpyDtoHAsync_v2", host.ctypes.data, address, host.nbytes, stream)
        self.synchronize_stream(stream)

    def copy_on_device(self, out: int, source: int, size: int, stream: int) -> None:
        call_function("cuMemcpyDtoDAsync_v2", out, source, size, stream)

    def synchronize_stream(self, stream: int) -> None:
        call_function("cuStreamSynchronize", stream)

    def synchronize_context(self) -> None:
        call_function("cuCtxSynchronize")

    def is_capturing(self, stream: int) -> bool:
        if status := self._get_capture_status(c_void_p(stream), capture_status := Result()):
            _raise_error("cuStreamIsCapturing", status)
        return capture_status[0] != 0

    def get_capture(self, stream: int) -> tuple[int, int]:
        """Return the unique id and the graph of the capture in progress on `stream`."""
        results = c_int(), c_uint64(), c_uint64()
        call_function("cuStreamGetCaptureInfo_v2", stream, *map(byref, results), None, None)
        return results[1].value, results[2].value

    def watch_graph(self, graph: int) -> Callable[[], bool]:
        """Return a function that returns True once, when `graph` and its instances are freed."""
        # The driver calls back on its own thread, perhaps during Python's shutdown, so the callback
        # is a C function that needs no interpreter: it releases a lock.
        lock = _allocate_lock()
        _acquire_lock(lock, 0)
        no_wait = cu.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
        watcher = query_value(
            "cuUserObjectCreate", lock, ctypes.pythonapi.PyThread_release_lock, 1, no_wait
        )
        move = cu.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE
        call_function("cuGraphRetainUserObject", graph, watcher, 1, move)
        return lambda: bool(_acquire_lock(lock, 0))

    def order_streams(self, first: int, second: int) -> None:
        """Make later work on `second` wait for the pending work on `first`, without blocking."""
        event = query_value("cuEventCreate", cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        call_function("cuEventRecord", event, first)
        call_function("cuStreamWaitEvent", second, event, 0)
        call_function("cuEventDestroy_v2", event)

    def launch_kernel(
        self, kernel: Kernel, block_count: int, stream: int, arguments: Sequence[int]
    ) -> None:
        handle, pack_into, attribute_count = self._get_function(kernel)
        try:
            buffer = self._buffers.pop()
        except IndexError:  # every buffer is in use by another thread
            buffer = _LaunchBuffer()
        pack_into(
            buffer.data, 0, block_count, 1, 1, kernel.thread_count, 1, 1, kernel.shared_bytes,
            stream, self._overlap_address, attribute_count, *arguments,
        )  # fmt: skip
        status = self._launch(buffer.data, handle, buffer.pointers, None)
        self._buffers.append(buffer)
        if status:
            _raise_error(f"the launch of {kernel.name}", status)

    def _load_function(self, kernel: Kernel) -> _Function:
        symbol, cubin = kernel.assemble_cubin(self.properties.capability)
        with self.ignore_captures():
            handle = query_value(
                "cuModuleGetFunction", query_value("cuModuleLoadData", cubin), symbol
            )
            size = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call_function("cuFuncSetAttribute", handle, size, kernel.shared_bytes)
        layout = struct.Struct(f"{LAUNCH_CONFIG.format}{kernel.argument_count}q")
        overlaps = kernel.is_block_kernel and self.properties.capability >= (9, 0)
        return _Function(c_void_p(handle), layout.pack_into, overlaps)


def _create_pool(ordinal: int) -> int:
    properties = cu.CUmemPoolProps()
    properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = ordinal
    pool = query_value("cuMemPoolCreate", properties.getPtr())
    threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
    call_function("cuMemPoolSetAttribute", pool, threshold, byref(c_uint64(POOL_RELEASE_THRESHOLD)))
    return pool
