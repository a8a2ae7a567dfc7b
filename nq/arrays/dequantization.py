"""`dequantize`: decode a quantized array to floats, and handle overflow of 16-bit dtypes."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from nq.arrays.matmul import Transposed
from nq.arrays.qarray import QArray
from nq.backend import CpuBlockMatrix, CpuDenseMatrix, Feedback, Stream
from nq.blocks.fields import MAX_16_BIT_FLOATS, MAX_OVERSHOOT
from nq.core.operands import LazyOperand, as_dense, check_devices, check_out, reject_eager_options
from nq.core.row_chunks import COPY_ELEMENTS, split_array
from nq.core.validation import as_float_dtype


def dequantize(
    array: QArray | Transposed | LazyOperand,
    dtype: DTypeLike | None = None,
    out: Any = None,
    *,
    stream: Stream = None,
) -> Any:
    """Decode `array` as ggml does, to a dense array of the same shape on the same device.

    `dtype` is float64, float32, float16 or bfloat16; the default is `out.dtype`, or else float32.
    If `out` is given, it is written and returned. `stream` is the CUDA stream for an array on a
    GPU. A lazy `array` gives a lazy result.

    A weight that quantization rounded up to 25% past the maximum of `dtype` saturates. On the CPU,
    a larger one raises `ValueError`.
    """
    if isinstance(array, LazyOperand):
        reject_eager_options(out, stream)
        return array.dequantize(dtype)
    if not isinstance(array, QArray | Transposed):
        raise TypeError(f"dequantize needs a QArray, not {type(array).__name__}")
    if dtype is None:
        dtype = np.float32 if out is None else as_dense(out).dtype
    dtype = as_float_dtype(dtype)
    target = None if out is None else check_out(out, array.shape, dtype)
    if isinstance(array, Transposed):
        result = dequantize(array.T, dtype, None if target is None else target.T, stream=stream).T
        return result if out is None else out
    matrix = array.storage
    check_devices(matrix.device, stream, out=target)
    if matrix.is_on_host:
        result = matrix.dequantize(array.shape, dtype, out, None)
        if dtype.itemsize == 2 and _may_overflow(matrix, dtype):
            _saturate_or_raise(array, result if out is None else out)
    else:
        result = matrix.dequantize(array.shape, dtype, target, stream)
    return result if out is None else out


def _may_overflow(matrix: CpuBlockMatrix[Feedback] | CpuDenseMatrix, dtype: np.dtype) -> bool:
    if matrix.has_blocks:
        return matrix.may_overflow
    return 255 * (matrix.format.scale or 0) > MAX_16_BIT_FLOATS[dtype.name]


def _saturate_or_raise(array: QArray, result: np.ndarray) -> None:
    """Clamp finite weights within MAX_OVERSHOOT of the range of `result`; raise for larger ones."""
    maximum, offset = MAX_16_BIT_FLOATS[result.dtype.name], 0
    for chunk in split_array(array.reshape(1) if array.ndim == 0 else array, COPY_ELEMENTS):
        values = dequantize(chunk).ravel()
        indices = np.flatnonzero(np.isfinite(values) & (np.abs(values) > maximum))
        if (too_large := indices[np.abs(values[indices]) / MAX_OVERSHOOT > maximum]).size:
            row, column = divmod(offset + int(too_large[0]), (1, *array.shape)[-1])
            raise ValueError(
                f"weight {values[too_large[0]]:g} at row {row}, column {column} overflows "
                f"{result.dtype}, whose maximum is {maximum:g}; dequantize to float32"
            )
        result.flat[offset + indices] = np.copysign(maximum, values[indices])
        offset += values.size


def to_float32(weight: Any) -> np.ndarray:
    """Return the float32 values of a dense or quantized `weight` on the host."""
    return dequantize(weight) if isinstance(weight, QArray) else np.asarray(weight, np.float32)
