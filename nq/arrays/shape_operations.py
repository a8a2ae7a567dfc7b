"""Apply NumPy's shape operations, and concatenation, to the stored matrix of a `QArray`.

Int8 codes are passed to NumPy. For block formats, `block_indexing` computes which rows and blocks
an operation selects, and this module copies them.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nq.arrays.block_indexing import SELECTORS, BlockLayout
from nq.arrays.dense_matrix import create_int8_matrix, wrap_dense_matrix
from nq.backend import BlockMatrix, GpuArray, Matrix, Shape
from nq.blocks.format import Format
from nq.blocks.int8 import Int8
from nq.core.devices import create_block_matrix
from nq.core.operands import find_device_array


def create_storage(device: str, format: Format | Int8, data: np.ndarray, shape: Shape) -> Matrix:
    """Store the encoded bytes `data` of an array of `shape` on `device`, copying only if needed."""
    if isinstance(format, Int8):
        return create_int8_matrix(device, format, data.view(np.int8).reshape(shape))
    row_bytes = shape[-1] // format.block_size * format.block_bytes
    return create_block_matrix(
        device, format, np.ascontiguousarray(data).reshape(math.prod(shape[:-1]), row_bytes)
    )


def _copy_indices_to_host(key: Any) -> Any:
    if isinstance(key, tuple):
        return tuple(map(_copy_indices_to_host, key))
    return key if (array := find_device_array(key)) is None else array.copy_to_host()


def _find_device_view(
    codes: GpuArray, operation: Callable[..., Any], *args: Any
) -> GpuArray | None:
    """Return `operation(codes, *args)` as a view, or None if it requires a copy on the host."""
    match args:
        case (None,) if operation is np.transpose:
            return codes.T
        case (key,) if operation is operator.getitem and codes.ndim and type(key) in (int, slice):
            return codes[key]
        case (tuple(shape),) if operation is np.reshape and shape == codes.shape:
            return codes
    return None


def _take_rows(matrix: BlockMatrix, row_indices: np.ndarray) -> BlockMatrix:
    """Return the immutable `matrix` itself if `row_indices` are all its rows in order."""
    if len(row_indices) == matrix.row_count and (np.diff(row_indices) == 1).all():
        return matrix
    return matrix.take_rows(row_indices)


def rearrange_storage(
    matrix: Matrix, shape: Shape, operation: Callable[..., Any], *args: Any, **kwargs: Any
) -> tuple[Matrix, Shape]:
    """Return the storage and shape that result from the NumPy shape function `operation`."""
    device, args = matrix.device, _copy_indices_to_host(args)
    if not matrix.has_blocks:
        view = None if matrix.is_on_host else _find_device_view(matrix.values, operation, *args)
        if view is not None:
            return wrap_dense_matrix(view, matrix.format), view.shape
        codes = np.asarray(operation(matrix.read_encoded(), *args, **kwargs))
        return create_int8_matrix(device, matrix.format, codes), codes.shape
    format = matrix.format
    shape, row_indices, block_indices = SELECTORS[operation](
        BlockLayout(shape, format.name, format.block_size), *args, **kwargs
    )
    if row_indices is None and shape[-1] == matrix.column_count:
        return matrix, shape
    if row_indices is None:
        return create_storage(device, format, matrix.read_encoded(), shape), shape
    if block_indices is None:
        return _take_rows(matrix, row_indices.ravel()), shape
    unique_rows, inverse = np.unique(row_indices, return_inverse=True)
    blocks_shape = len(unique_rows), matrix.column_count // format.block_size, format.block_bytes
    blocks = _take_rows(matrix, unique_rows).read_encoded().reshape(blocks_shape)
    selected_blocks = blocks[inverse.reshape(row_indices.shape), block_indices]
    return create_storage(device, format, selected_blocks, shape), shape


def concatenate_storage(parts: Sequence[tuple[Matrix, Shape]], axis: int) -> tuple[Matrix, Shape]:
    """Return the storage and shape of `parts` joined along `axis`."""
    format, device = parts[0][0].format, parts[0][0].device
    for matrix, _ in parts:
        if (matrix.format, matrix.device) != (format, device):
            raise ValueError(
                f"cannot concatenate {format} on {device} with {matrix.format} on {matrix.device}: "
                "requantize or move one of them first"
            )
    # NumPy validates the shapes and `axis`, on arrays whose elements take no memory.
    np.concatenate([np.empty(shape, []) for _, shape in parts], operator.index(axis))
    encoded_parts = [
        matrix.read_encoded().reshape(
            *shape[:-1], *(n // format.block_size * format.block_bytes for n in shape[-1:])
        )
        for matrix, shape in parts
    ]
    encoded = np.concatenate(encoded_parts, operator.index(axis))
    shape = *encoded.shape[:-1], encoded.shape[-1] // format.block_bytes * format.block_size
    return create_storage(device, format, encoded, shape), shape
