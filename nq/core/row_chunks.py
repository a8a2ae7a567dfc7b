"""Split an array of any strides and byte order into chunks of rows that kernels can read."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, overload

import numpy as np

from nq.backend import DenseArray, GpuArray

# Maximum element counts of one chunk.
COPY_ELEMENTS = 1 << 20  # for a copy, which bounds temporary memory
VIEW_ELEMENTS = 1 << 26  # for a view, so that signal handlers run between kernel calls
PRODUCT_ELEMENTS = 1 << 23  # for a view of activations, which are multiplied by every weight row
PANEL_ROWS = 16  # chunks hold a multiple of this row count where possible

type LayoutPredicate = Callable[[np.ndarray], bool]  # whether a kernel can read a matrix in place


def has_contiguous_rows(array: np.ndarray) -> bool:
    return array.strides[-1] == array.itemsize


def has_contiguous_axis(matrix: np.ndarray) -> bool:
    return matrix.itemsize in matrix.strides


def is_contiguous(array: np.ndarray) -> bool:
    return array.flags.c_contiguous


@overload
def iterate_row_chunks(
    array: np.ndarray, is_readable: LayoutPredicate = ..., max_elements: int | None = None
) -> Iterator[tuple[int, np.ndarray]]: ...
@overload
def iterate_row_chunks(
    array: GpuArray, is_readable: LayoutPredicate = ..., max_elements: int | None = None
) -> Iterator[tuple[int, GpuArray]]: ...
def iterate_row_chunks(
    array: DenseArray,
    is_readable: LayoutPredicate = has_contiguous_rows,
    max_elements: int | None = None,
) -> Iterator[tuple[int, DenseArray]]:
    """Yield (first row, matrix) pairs that cover `array`, with its leading axes flattened.

    On the host, matrices are views of up to about `max_elements` if `is_readable` accepts the
    layout of `array`, and otherwise small contiguous copies in native byte order.
    """
    if not array.size:
        return
    if not isinstance(array, np.ndarray):  # GPU kernels read any strides
        for first_row, matrix in array.iterate_matrices():
            for chunk in split_array(matrix, VIEW_ELEMENTS):
                yield first_row, chunk
                first_row += len(chunk)
        return
    if array.ndim < 2 or array.flags.c_contiguous:
        array = array.reshape(-1, (1, *array.shape)[-1])
    use_views = array.ndim == 2 and array.dtype.isnative and is_readable(array)
    chunk_elements, first_row = (max_elements or VIEW_ELEMENTS) if use_views else COPY_ELEMENTS, 0
    for chunk in split_array(array, chunk_elements):
        if not use_views:
            native = np.ascontiguousarray(chunk, chunk.dtype.newbyteorder("="))
            chunk = native.reshape(-1, array.shape[-1])
        yield first_row, chunk
        first_row += len(chunk)


def split_array(array: Any, max_elements: int) -> Iterator[Any]:
    """Yield consecutive slices of a dense or quantized `array`, of up to about `max_elements`."""
    if not array.size:
        return
    step = max_elements * len(array) // array.size
    if array.ndim > 2 and not step:
        for subarray in array:
            yield from split_array(subarray, max_elements)
        return
    step = step - step % PANEL_ROWS or step or 1
    for start in range(0, len(array), step):
        yield array[start : start + step]


def find_largest_magnitude(array: np.ndarray) -> tuple[float, int, int]:
    """Return (value, row, column) of the first NaN, or else of the value of largest magnitude."""
    largest = 0.0, 0, 0
    for first_row, chunk in iterate_row_chunks(array, is_readable=lambda _: False):
        with np.errstate(invalid="ignore"):
            row, column = np.unravel_index(np.abs(chunk.astype(np.float64)).argmax(), chunk.shape)
        value = float(chunk[row, column])
        if not abs(value) <= abs(largest[0]):
            largest = value, first_row + int(row), int(column)
        if np.isnan(value):
            break
    return largest
