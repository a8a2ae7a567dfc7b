"""`QArray`: an immutable quantized array, which is a shape over a device's stored matrix."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nq.arrays.block_indexing import ShapeOperations
from nq.arrays.dense_matrix import wrap_dense_matrix
from nq.arrays.matmul import OpaqueOperand, Transposed
from nq.arrays.shape_operations import concatenate_storage, create_storage, rearrange_storage
from nq.backend import DenseArray, Matrix
from nq.blocks.format import Format
from nq.blocks.int8 import Int8
from nq.core.devices import normalize_device_name
from nq.core.operands import as_floats
from nq.core.validation import as_format, check_block_alignment, check_integer


class QArray(ShapeOperations, OpaqueOperand):
    """An immutable quantized array, created by `nq.quantize` or `QArray.frombuffer`.

    Multiply by it with `x @ w.T` or `w @ v`, and decode it with `nq.dequantize`. Shape operations
    return a `QArray`. Int8 supports them on any axis. Block formats, whose blocks lie along the
    last axis, support them on the leading axes and on whole blocks.

    `flushed_blocks` counts the nonzero blocks that `nq.quantize` stored as zero, because they were
    too small for any scale. `storage` is the device's matrix, for use within nq.
    """

    __slots__ = ("__weakref__", "_shape", "flushed_blocks", "storage")

    def __init__(self, storage: Matrix, shape: tuple[int, ...], flushed_blocks: int = 0) -> None:
        self.storage, self._shape = storage, shape
        self.flushed_blocks = flushed_blocks

    @classmethod
    def frombuffer(
        cls, buffer: Any, format: str | Format | Int8, shape: Sequence[int] | int
    ) -> QArray:
        """Create an array of `format` and `shape` from a contiguous `buffer` in ggml's layout.

        A read-only `buffer` is not copied; a writable one is.
        """
        format = as_format(format)
        shape = tuple(
            check_integer(n, "each axis", 0) for n in (shape if np.iterable(shape) else [shape])
        )
        if isinstance(format, Format):
            check_block_alignment(shape, format)
        elif format.scale is None:
            raise ValueError("Int8 codes need their scale: pass Int8(scale=..., zero_point=...)")
        if not memoryview(buffer).c_contiguous:
            raise ValueError("the buffer must be contiguous")
        data = np.frombuffer(buffer, np.uint8)
        if data.size != (byte_count := math.prod(shape) // format.block_size * format.block_bytes):
            raise ValueError(
                f"{format.name} of shape {shape} takes {byte_count} bytes, "
                f"but the buffer holds {data.size}"
            )
        data = data.copy() if data.flags.writeable else data
        return cls(create_storage("cpu", format, data, shape), shape)

    def tobytes(self) -> bytes:
        """Return the bytes in ggml's exact layout, whatever layout the device uses."""
        return self.storage.read_encoded().tobytes()

    def to_device(self, device: str) -> QArray:
        """Copy to `device` ("cpu", "cuda" or "cuda:N"), or return `self` if already there."""
        if (device := normalize_device_name(device)) == self.device:
            return self
        matrix = create_storage(device, self.format, self.storage.read_encoded(), self._shape)
        return QArray(matrix, self._shape, self.flushed_blocks)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def format(self) -> Format | Int8:
        return self.storage.format

    @property
    def device(self) -> str:
        return self.storage.device

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def size(self) -> int:
        return math.prod(self._shape)

    @property
    def nbytes(self) -> int:
        return self.size // self.format.block_size * self.format.block_bytes

    @property
    def T(self) -> Transposed | QArray:  # noqa: N802
        return Transposed(self) if self.storage.has_blocks else self.transpose()

    def apply_shape_operation(
        self, operation: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> QArray:
        return QArray(*rearrange_storage(self.storage, self._shape, operation, *args, **kwargs))

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function is np.concatenate:
            return concatenate(*args, **kwargs)
        return super().__array_function__(function, types, args, kwargs)

    def __len__(self) -> int:
        if not self._shape:
            raise TypeError("an array with no axes has no length")
        return self._shape[0]

    def __repr__(self) -> str:
        bits = f"{self.format.bits_per_weight:g} bits/weight"
        return f"QArray({self._shape}, {self.format.name}, {bits}, {self.device})"

    def __reduce__(self) -> tuple[Any, ...]:
        attributes = self.format, self._shape, self.device, self.flushed_blocks
        return _restore_qarray, (self.tobytes(), *attributes)


def as_weight(weight: Any, name: str) -> tuple[QArray | DenseArray, Matrix]:
    """Return a validated quantized or dense `weight`, and its matrix. `name` labels errors."""
    if isinstance(weight, QArray):
        return weight, weight.storage
    weight = as_floats(weight, name)
    return weight, wrap_dense_matrix(weight)


def concatenate(arrays: Sequence[QArray], axis: int = 0) -> QArray:
    """Join `arrays`, which have one format and one device, along `axis` without requantizing."""
    arrays = list(arrays)
    if not arrays or not all(isinstance(array, QArray) for array in arrays):
        raise TypeError("concatenate needs one or more QArrays, and nothing else")
    return QArray(*concatenate_storage([(array.storage, array.shape) for array in arrays], axis))


def _restore_qarray(
    data: bytes, format: Format | Int8, shape: tuple[int, ...], device: str, flushed_blocks: int
) -> QArray:
    storage = create_storage(device, format, np.frombuffer(data, np.uint8), shape)
    return QArray(storage, shape, flushed_blocks)
