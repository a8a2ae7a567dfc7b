"""`quantize`: validate the arguments, and pass the weight by chunks to its device's kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, overload

import numpy as np

from nq.arrays.dense_matrix import create_int8_matrix
from nq.arrays.error_feedback import quantize_with_covariance
from nq.arrays.qarray import QArray
from nq.arrays.quantization_errors import (
    ZeroedTensorError,
    check_not_zeroed,
    check_survives_float32,
    make_unrepresentable_error,
    prefix_errors,
)
from nq.arrays.weight_chunks import iterate_dense_chunks, iterate_weighted_chunks
from nq.backend import DenseMatrix
from nq.blocks.format import Format
from nq.blocks.int8 import Int8
from nq.core.devices import allocate_block_matrix, get_backend, get_cpu_backend, get_cuda_backend
from nq.core.operands import LazyOperand, as_floats, to_host
from nq.core.row_chunks import has_contiguous_axis, is_contiguous
from nq.core.validation import as_format, check_block_alignment
from nq.stats.column_weights import compute_column_weights
from nq.stats.covariance import check_covariance


@overload
def quantize(
    weight: np.ndarray | QArray,
    format: str | Format | Int8,
    imatrix: Any = None,
    *,
    covariance: Any = None,
    name: str = "",
) -> QArray: ...
@overload
def quantize(
    weight: Any,
    format: str | Format | Int8,
    imatrix: Any = None,
    *,
    covariance: Any = None,
    name: str = "",
) -> Any: ...
def quantize(
    weight: Any,
    format: str | Format | Int8,
    imatrix: Any = None,
    *,
    covariance: Any = None,
    name: str = "",
) -> Any:
    """Quantize `weight` along its last axis, and return a `QArray` on the same device.

    `weight` is a float array on the host or a GPU, or a `QArray`; a lazy one gives a lazy result.
    `format` is a name in `nq.formats`, a `Format` or an `Int8`. For a block format, the last axis
    must be a multiple of the block size.

    The scales minimise the squared error, weighted for each column by `imatrix`: an `Imatrix`, or
    an array of shape (in,) or (experts, in). The bytes depend only on the values, never on the
    processor or the thread count. With a `Covariance` as `covariance` instead, error feedback
    (GPTQ) minimises the error of the layer's output.

    Raises `ValueError`, prefixed with `name`, if a weight is not finite or is too large for the
    format's scales, or if a nonzero tensor would become all zero.
    """
    with prefix_errors(name):
        format = as_format(format)
        if covariance is not None and (imatrix is not None or isinstance(format, Int8)):
            raise ValueError("a covariance needs a block format, and replaces the imatrix")
        if isinstance(weight, LazyOperand):
            return weight.quantize(format, imatrix, covariance, name)
        weight = weight if isinstance(weight, QArray) else as_floats(weight, "weight")
        if not isinstance(weight, QArray) and weight.dtype.itemsize == 8:
            check_survives_float32(weight)
        if isinstance(format, Int8):
            return quantize_rows(weight, calibrate_int8(weight, format, imatrix), [None])
        check_block_alignment(weight.shape, format)
        if covariance is not None:
            check_covariance(covariance, weight.shape)
            result = quantize_with_covariance(weight, format, covariance)
        else:
            column_weights = compute_column_weights(imatrix, weight.shape, format)
            result = quantize_rows(weight, format, column_weights)
        if result.flushed_blocks:
            (result,) = check_not_zeroed([result])
        return result


def calibrate_int8(weight: Any, format: Int8, imatrix: Any) -> Int8:
    """Return `format` with a scale and zero point for the range of `weight`, unless it has them."""
    if imatrix is not None:
        raise ValueError("Int8 takes its scale from the range alone, and cannot use an imatrix")
    minimum = maximum = 0.0
    for first_row, chunk in iterate_dense_chunks(weight, is_contiguous):
        extremes = get_backend(chunk).find_extremes(chunk)
        if np.isnan(extremes).any():
            raise make_unrepresentable_error(chunk, format, first_row)
        minimum, maximum = min(minimum, extremes.min()), max(maximum, extremes.max())
    if format.scale and 0 < (magnitude := float(max(-minimum, maximum))) < format.scale / 2:
        raise ZeroedTensorError(
            f"every weight would become 0: the largest magnitude, {magnitude:g}, is less than "
            f"half of scale={format.scale:g}; pass a smaller scale, or omit it"
        )
    return format.calibrate(minimum, maximum)


def quantize_rows(
    weight: Any,
    format: Format | Int8,
    column_weights: Sequence[np.ndarray | None],
    first_row: int = 0,
) -> QArray:
    """`quantize` for validated arguments. Error messages number the rows from `first_row`."""
    if isinstance(format, Int8):
        return QArray(_quantize_to_int8(weight, format), weight.shape)
    return _quantize_on_device(weight.device, weight, format, column_weights, first_row)


def _quantize_on_device(
    device: str,
    weight: Any,
    format: Format,
    column_weights: Sequence[np.ndarray | None],
    first_row: int,
) -> QArray:
    """A GPU falls back to the CPU, which recovers on-grid blocks and locates invalid weights."""
    matrix = allocate_block_matrix(device, format, math.prod(weight.shape[:-1]), weight.shape[-1])
    chunks, flushed_blocks = iterate_weighted_chunks(weight, column_weights, has_contiguous_axis), 0
    for chunk_row, chunk, chunk_weights in chunks:
        source: Any = to_host(chunk) if device == "cpu" else chunk
        if (flushed_count := matrix.quantize_rows(chunk_row, source, chunk_weights)) is not None:
            flushed_blocks += flushed_count
        elif device == "cpu":
            raise make_unrepresentable_error(source, format, first_row + chunk_row, chunk_weights)
        else:
            del matrix
            result = _quantize_on_device("cpu", weight, format, column_weights, first_row)
            return result.to_device(device)
    return QArray(matrix, weight.shape, flushed_blocks)


def _quantize_to_int8(weight: Any, format: Int8) -> DenseMatrix:
    chunks = iterate_dense_chunks(weight, is_contiguous)
    if weight.device != "cpu":
        return get_cuda_backend().quantize_to_int8(weight.device, format, weight.shape, chunks)
    codes = np.empty(weight.shape, np.int8)
    for first_row, chunk in chunks:
        code_rows = codes.reshape(-1, chunk.shape[1])
        get_cpu_backend().convert_elements(chunk, code_rows[first_row:], format)
    return create_int8_matrix("cpu", format, codes)
