"""Fused pairs of operations for `nq.Lazy`.

Each processes a chunk of rows at a time, so that the intermediate array is never materialized.
"""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from nq.arrays.block_indexing import resolve_key, resolve_take
from nq.arrays.dequantization import dequantize
from nq.arrays.matmul import matmul
from nq.arrays.qarray import QArray
from nq.arrays.quantization import calibrate_int8, quantize_rows
from nq.arrays.quantization_errors import check_not_zeroed, prefix_errors
from nq.arrays.weight_chunks import iterate_dense_chunks, iterate_weighted_chunks
from nq.backend import DenseArray
from nq.blocks.format import Format
from nq.blocks.int8 import Int8
from nq.core.operands import to_device, to_host
from nq.core.row_chunks import COPY_ELEMENTS, split_array
from nq.stats.column_weights import compute_column_weights


def fake_quantize(
    weight: Any, format: Format | Int8, imatrix: Any, name: str, dtype: np.dtype
) -> np.ndarray:
    """Return `dequantize(quantize(weight, format, imatrix), dtype)` on the host."""
    result = np.empty(weight.shape, dtype)
    result_rows = result.reshape(math.prod(weight.shape[:-1]), (1, *weight.shape)[-1])
    with prefix_errors(name):
        weights_by_expert: list[np.ndarray | None] = [None]
        if isinstance(format, Int8):
            format = calibrate_int8(weight, format, imatrix)
        else:
            weights_by_expert = compute_column_weights(imatrix, weight.shape, format)
        chunks = iterate_weighted_chunks(weight, weights_by_expert, is_readable=lambda _: False)
        parts = (
            quantize_rows(x, format, [column_weights], first_row)
            for first_row, x, column_weights in chunks
        )
        start = 0
        for part in check_not_zeroed(parts):
            dequantize(part, out=result_rows[start : start + len(part)])
            start += len(part)
    return result


def multiply_untransposed(x: np.ndarray, weight: QArray) -> np.ndarray:
    """Return `x @ dequantize(weight)` on the host, which contracts the rows of `weight`."""
    result, first_row = np.zeros((*x.shape[:-1], weight.shape[1]), np.float32), 0
    # Parts have at least `result.size` elements, so that accumulation does not dominate the time.
    for part in split_array(weight, max(COPY_ELEMENTS, result.size)):
        result += matmul(x[..., first_row : first_row + len(part)], dequantize(part), act="float32")
        first_row += len(part)
    return result


def take_columns(array: QArray, columns: np.ndarray, dtype: np.dtype) -> DenseArray:
    """Return `dequantize(array, dtype).take(columns, -1)`."""
    result = np.empty((math.prod(array.shape[:-1]), *columns.shape), dtype)
    if array.shape[-1] > COPY_ELEMENTS and result.size:  # a chunk would be at least one whole row
        array, columns = _select_column_blocks(array, columns)
    for first_row, chunk in iterate_dense_chunks(array, is_readable=lambda _: False):
        result[first_row : first_row + len(chunk)] = to_host(chunk).take(columns, 1)
    return to_device(result.reshape((*array.shape[:-1], *columns.shape)), array.device)


def _select_column_blocks(array: QArray, columns: np.ndarray) -> tuple[QArray, np.ndarray]:
    """Return only the blocks of `array` that hold `columns`, and the new indices of `columns`."""
    block_size, leading_shape = array.format.block_size, array.shape[:-1]
    blocks, block_indices = np.unique(columns // block_size, return_inverse=True)
    blocked_array = array.reshape(*leading_shape, -1, block_size)
    return (
        blocked_array.take(blocks, -2).reshape(*leading_shape, -1),
        block_indices.reshape(columns.shape) * block_size + columns % block_size,
    )


def split_row_and_column_keys(
    shape: tuple[int, ...], operation: Any, args: Any, kwargs: Any
) -> tuple[tuple[Any, ...], np.ndarray] | None:
    """Split `operation` into keys for the leading axes and column indices, or return None."""
    if operation is np.take:
        arguments = dict(zip(("indices", "axis"), args, strict=False)) | kwargs
        last_axes = -1, len(shape) - 1, *([None] if len(shape) == 1 else [])
        if (
            arguments.keys() <= {"indices", "axis"}
            and len(args) < 3
            and arguments.get("axis") in last_axes
        ):
            return (...,), resolve_take(shape[-1], arguments["indices"])
    elif operation is operator.getitem and (keys := np.index_exp[args[0]]):
        *leading_keys, column_key = keys
        allowed_types = int | slice if isinstance(column_key, int | slice) else slice
        indexes_each_axis = len(leading_keys) == len(shape) - 1 and all(
            isinstance(key, allowed_types) and not isinstance(key, bool) for key in leading_keys
        )
        is_ellipsis = len(leading_keys) == 1 and leading_keys[0] is Ellipsis
        if (indexes_each_axis or is_ellipsis) and (
            isinstance(column_key, slice) or np.asarray(column_key).dtype.kind in "iu"
        ):
            columns = resolve_key(shape[-1], column_key)
            if isinstance(columns, range):
                columns = np.arange(columns.start, columns.stop, columns.step)
            return tuple(leading_keys), columns
    return None
