"""Strided dense arrays in GPU memory: views of other libraries' arrays, and nq's own results."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from nq.cuda import convert, dlpack
from nq.cuda.device import LEGACY_STREAM, Device, Memory, Queue, find_device, get_device

MAX_CACHED_LAYOUTS = 1024
ALIGNMENT_ERROR = "a device array must be aligned and in native byte order"

_torch_layouts: dict[Any, tuple[tuple[int, ...], tuple[int, ...], np.dtype]] = {}


class StridedMatrix(NamedTuple):
    """The kernel arguments that describe a matrix. Strides are in bytes."""

    address: int
    row_stride: int
    column_stride: int


@lru_cache(MAX_CACHED_LAYOUTS)
def _compute_contiguous_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@lru_cache(MAX_CACHED_LAYOUTS)
def _parse_layout(
    shape: tuple[int, ...], strides: tuple[int, ...] | None, dtype: Any
) -> tuple[tuple[int, ...], tuple[int, ...], np.dtype]:
    dtype, shape = np.dtype(dtype), tuple(map(int, shape))
    strides = tuple(map(int, strides or _compute_contiguous_strides(shape, dtype.itemsize)))
    if not dtype.isnative or math.gcd(*strides) % dtype.itemsize:
        raise ValueError(f"{ALIGNMENT_ERROR}; got dtype {dtype.str} and strides {strides}")
    return shape, strides, dtype


@lru_cache(MAX_CACHED_LAYOUTS)
def find_row_layout(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...] | None:
    """Return (row count, row stride, column stride), or None if the row stride is not constant."""
    axes = [axis for axis in zip(shape[:-1], strides, strict=False) if axis[0] != 1]
    if any(outer != length * inner for (_, outer), (length, inner) in itertools.pairwise(axes)):
        return None
    return math.prod(shape[:-1]), axes[-1][1] if axes else 0, (0, *strides)[-1]


@lru_cache(MAX_CACHED_LAYOUTS)
def _compute_byte_bounds(
    shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int
) -> tuple[int, int]:
    """Return the (start, stop) offsets of an array's elements, relative to its address."""
    extents = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    return sum(min(n, 0) for n in extents), sum(max(n, 0) for n in extents) + itemsize


@dataclass(eq=False, repr=False, slots=True, weakref_slot=True)
class DeviceArray:
    """A dense array on a GPU, which exports `__cuda_array_interface__` and DLPack."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype
    gpu: Device | None  # None for another library's empty array, whose address is null
    stream: int | None  # where work that writes the array may be pending
    owner: Any  # keeps the memory alive
    writeable: bool = True

    __array_ufunc__ = None

    @classmethod
    def from_interface(cls, array: Any, interface: dict[str, Any]) -> DeviceArray:
        """Return a view of another library's `array`, given its `__cuda_array_interface__`."""
        if interface.get("mask") is not None:
            raise ValueError("masked device arrays are not supported")
        dtype, strides = interface["typestr"], interface.get("strides")
        if dtype[1:] == "V2" and "bfloat16" in str(array.dtype):  # bfloat16 has no typestr
            dtype = ml_dtypes.bfloat16
        shape, strides, dtype = _parse_layout(
            tuple(interface["shape"]), strides and tuple(strides), dtype
        )
        address, read_only = interface["data"]
        if address % dtype.itemsize:
            raise ValueError(f"{ALIGNMENT_ERROR}; got dtype {dtype} at address {address:#x}")
        gpu = None if 0 in shape else find_device(address)
        return cls(
            address, shape, strides, dtype, gpu, interface.get("stream"), array, not read_only
        )

    @classmethod
    def from_torch(cls, tensor: Any) -> DeviceArray:
        """Return a view of `tensor`. Layouts are cached, as PyTorch builds its interface slowly."""
        key = tensor.shape, tensor.stride(), tensor.dtype
        if (layout := _torch_layouts.get(key)) is None or tensor.requires_grad:
            view = cls.from_interface(tensor, tensor.__cuda_array_interface__)
            if len(_torch_layouts) >= MAX_CACHED_LAYOUTS:
                _torch_layouts.clear()
            if view.size:
                _torch_layouts[key] = view.shape, view.strides, view.dtype
            return view
        if (address := tensor.data_ptr()) % layout[2].itemsize:
            raise ValueError(f"{ALIGNMENT_ERROR}; got dtype {layout[2]} at address {address:#x}")
        return cls(address, *layout, get_device(tensor.get_device()), None, tensor)

    @classmethod
    def from_dlpack(cls, array: Any) -> DeviceArray:
        """Return a view of `array`. Its library makes the default stream wait for its values."""
        capsule = dlpack.request_capsule(array, LEGACY_STREAM)
        interface, dtype = dlpack.read_capsule(capsule)
        view = cls.from_interface(np.empty(0, dtype), interface | {"stream": LEGACY_STREAM})
        view.owner = capsule
        return view

    @classmethod
    def empty(
        cls, gpu: Device, shape: tuple[int, ...], dtype: np.dtype, queue: Queue | None = None
    ) -> DeviceArray:
        """Allocate a contiguous array in the stream order of `queue`, or else for any stream."""
        memory = Memory(gpu, math.prod(shape) * dtype.itemsize, queue)
        strides = _compute_contiguous_strides(shape, dtype.itemsize)
        stream = queue.handle if queue else None
        return cls(memory.address, shape, strides, dtype, gpu, stream, memory)

    @classmethod
    def from_host(cls, gpu: Device, host: np.ndarray, queue: Queue | None = None) -> DeviceArray:
        """Copy `host` to an array allocated as by `empty`, and wait for the copy."""
        host = np.asarray(host, host.dtype.newbyteorder("="), order="C")
        array = cls.empty(gpu, host.shape, host.dtype, queue)
        with gpu.driver:
            gpu.driver.copy_to_device(array.address, host, array.stream or LEGACY_STREAM)
        return array

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {
            "version": 3,
            "shape": self.shape,
            "strides": None if self.is_contiguous else self.strides,
            "typestr": self.dtype.str,
            "data": (self.address if self.size else 0, not self.writeable),
            "stream": self.stream,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA_DEVICE, self.gpu.ordinal if self.gpu else 0

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """The consumer's `stream` waits for the work that produces this array, unless it is -1."""
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError(
                f"{self!r} is exported only without a copy; got {copy=} and {dl_device=}"
            )
        consumer = stream or LEGACY_STREAM
        if self.gpu and self.stream not in (None, consumer) and consumer != -1:
            with self.gpu.driver:
                self.gpu.driver.order_streams(self.stream, consumer)
        return dlpack.build_capsule(self, max_version)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_array, (self.__dlpack_device__()[1], self.copy_to_host())

    def __repr__(self) -> str:
        return f"DeviceArray({self.shape}, {self.dtype}, {self.device})"

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray:
        raise TypeError(
            "a device array does not convert to an ndarray implicitly: call copy_to_host()"
        )

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: int | slice) -> DeviceArray:
        """Return a view along the first axis. For other indexing, use CuPy or PyTorch."""
        selection, shape, strides = range(len(self))[key], self.shape[1:], self.strides[1:]
        if isinstance(selection, range):
            shape, strides = (len(selection), *shape), (selection.step * self.strides[0], *strides)
            selection = selection.start
        return self._make_view(self.address + selection * self.strides[0], shape, strides)

    @property
    def device(self) -> str:
        return self.gpu.name if self.gpu else "cuda"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_contiguous(self) -> bool:
        contiguous = _compute_contiguous_strides(self.shape, self.dtype.itemsize)
        return self.strides == contiguous or all(
            length == 1 or stride == expected
            for length, stride, expected in zip(self.shape, self.strides, contiguous, strict=True)
        )

    @property
    def T(self) -> DeviceArray:  # noqa: N802
        return self._make_view(self.address, self.shape[::-1], self.strides[::-1])

    @property
    def mT(self) -> DeviceArray:  # noqa: N802
        shape, strides = ((*axes[:-2], axes[-1], axes[-2]) for axes in (self.shape, self.strides))
        return self._make_view(self.address, shape, strides)

    @property
    def kernel_arguments(self) -> StridedMatrix:
        return StridedMatrix(self.address, *self.strides)

    def iterate_matrices(self) -> Iterator[tuple[int, DeviceArray]]:
        """Yield (first row, 2-D view) for each range of rows with a constant stride."""
        if self.ndim == 2:
            yield 0, self
        elif layout := find_row_layout(self.shape, self.strides):
            yield 0, self._make_view(self.address, (layout[0], (1, *self.shape)[-1]), layout[1:])
        else:
            for index in range(len(self)):
                for first_row, matrix in self[index].iterate_matrices():
                    yield index * math.prod(self.shape[1:-1]) + first_row, matrix

    def may_share_memory(self, other: DeviceArray) -> bool:
        """Return whether the address ranges of this array and `other` intersect."""
        (start, stop), (other_start, other_stop) = (
            _compute_byte_bounds(array.shape, array.strides, array.dtype.itemsize)
            for array in (self, other)
        )
        distance = other.address - self.address
        return start < distance + other_stop and distance + other_start < stop

    def copy_from(self, queue: Queue, source: DeviceArray) -> None:
        """Copy the contiguous `source`, which has the same shape and dtype, into this array."""
        for first_row, part in self.iterate_matrices():
            rows = part._locate_contiguous_rows(source.address, first_row)
            part._copy_elements(queue, part.size, rows, part.kernel_arguments)

    def take_rows(self, queue: Queue, row_indices: np.ndarray, out: int) -> None:
        """Write `self[row_indices]` contiguously at the address `out`."""
        contiguous, indices = self.make_contiguous(queue), queue.upload_array(row_indices)
        source, target = (self._locate_contiguous_rows(a, 0) for a in (contiguous.address, out))
        element_count = len(row_indices) * self.shape[-1]
        self._copy_elements(queue, element_count, source, target, indices.address)

    def copy_to_host(self) -> np.ndarray:
        """Wait for the work that produces this array, and return a copy as an ndarray."""
        host = np.empty(self.shape, self.dtype)
        if self.gpu and self.size:
            with self.open_blocking_queue() as queue:
                contiguous = self.make_contiguous(queue)
                queue.download_array(contiguous.address, host)
            self.gpu.check_errors()
        return host

    def open_blocking_queue(self) -> Queue:
        """Return a queue on the default stream, ordered after the work that produces this array.

        If the array declares no stream, as PyTorch's do not, this blocks until all streams finish.
        """
        assert self.gpu
        if self.stream is None:
            with self.gpu.driver:
                self.gpu.driver.synchronize_context()
        return Queue(self.gpu, None, [self.stream])

    def make_contiguous(self, queue: Queue) -> DeviceArray:
        if self.is_contiguous:
            return self
        out = DeviceArray.empty(queue.device, self.shape, self.dtype, queue)
        for first_row, part in self.iterate_matrices():
            rows = part._locate_contiguous_rows(out.address, first_row)
            part._copy_elements(queue, part.size, part.kernel_arguments, rows)
        return out

    def _make_view(
        self, address: int, shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> DeviceArray:
        return DeviceArray(
            address, shape, strides, self.dtype, self.gpu, self.stream, self.owner, self.writeable
        )

    def _locate_contiguous_rows(self, address: int, first_row: int) -> StridedMatrix:
        """Return the rows from `first_row` on of a contiguous array like this one at `address`."""
        row_bytes = self.shape[-1] * self.dtype.itemsize
        return StridedMatrix(address + first_row * row_bytes, row_bytes, self.dtype.itemsize)

    def _copy_elements(
        self,
        queue: Queue,
        element_count: int,
        source: StridedMatrix,
        out: StridedMatrix,
        row_indices: int = 0,
    ) -> None:
        kernel = convert.build_copy_kernel(self.dtype.itemsize)
        queue.parallel_for(kernel, element_count, self.shape[-1], row_indices, *source, *out)


def _unpickle_array(ordinal: int, host: np.ndarray) -> DeviceArray:
    return DeviceArray.from_host(get_device(ordinal), host)
