"""Compute which rows and blocks a shape operation selects from an array in a block format.

Each function in `SELECTORS` mirrors NumPy's of the same name, but takes a `BlockLayout` instead of
the array and returns a `Selection`. No weights are read here.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

EMPTY_DTYPE = np.dtype([])  # itemsize 0, so that NumPy validates indices without allocating


class Selection(NamedTuple):
    """The shape of a result, and the source of each of its rows or blocks."""

    shape: tuple[int, ...]
    row_indices: np.ndarray | None = None  # None selects all the bytes, in order
    block_indices: np.ndarray | None = None  # broadcasts with `row_indices`; None for whole rows


class BlockLayout(NamedTuple):
    """The shape and block size of an array. Rows are numbered over all leading axes."""

    shape: tuple[int, ...]
    format_name: str
    block_size: int

    @property
    def last_axis(self) -> int:
        return len(self.shape) - 1

    def list_row_indices(self) -> np.ndarray:
        return np.arange(math.prod(self.shape[:-1])).reshape(self.shape[:-1])

    def select_row_indices(self, keys: tuple[Any, ...]) -> np.ndarray:
        """Return `list_row_indices()[keys]`, listing only rows that slices or one array select."""
        shape = self.shape[:-1]
        np.empty(shape, EMPTY_DTYPE)[keys]  # validates the arguments
        # Each axis shrinks to the indices that its key selects, and the key is renumbered to match.
        axis_indices: list[Any] = [None] * len(shape)
        renumbered_keys, axis, has_array = list(keys), 0, False
        for position, key in enumerate(keys):
            if isinstance(key, slice):
                axis_indices[axis] = np.arange(*key.indices(shape[axis]))
                renumbered_keys[position], axis = slice(None), axis + 1
            elif type(key) is int:
                axis_indices[axis] = np.array([key % shape[axis]])
                renumbered_keys[position], axis = 0, axis + 1
            elif (indices := np.asarray(key)).dtype.kind in "iu":
                # Index arrays broadcast together, so only one of them may shrink its axis.
                if indices.size < shape[axis] and not has_array:
                    axis_indices[axis] = indices.ravel().astype(np.int64) % shape[axis]
                    renumbered_keys[position] = np.arange(indices.size).reshape(indices.shape)
                    has_array = indices.size > 1
                axis += 1
            elif key is Ellipsis:
                axis += len(shape) - sum(map(_count_indexed_axes, keys))
            else:
                axis += _count_indexed_axes(key)
        rows = None
        for length, indices in zip(shape, axis_indices, strict=True):
            indices = np.arange(length) if indices is None else indices
            rows = indices if rows is None else (rows * length)[..., None] + indices
        return np.asarray((self.list_row_indices() if rows is None else rows)[*renumbered_keys])

    def raise_unsupported(self) -> NoReturn:
        raise ValueError(
            f"{self.format_name} requires the last axis to stay last, in whole blocks of "
            f"{self.block_size}; for other shape operations, call nq.dequantize first"
        )

    def select_rows(self, rows: np.ndarray) -> Selection:
        return Selection((*rows.shape, self.shape[-1]), rows)

    def split_into_blocks(self, values: np.ndarray) -> np.ndarray:
        """Reshape the last axis of `values` to (blocks, `block_size`)."""
        if not values.ndim or not values.shape[-1] or values.shape[-1] % self.block_size:
            self.raise_unsupported()
        return values.reshape(
            *values.shape[:-1], values.shape[-1] // self.block_size, self.block_size
        )

    def find_block_indices(self, columns: np.ndarray) -> np.ndarray:
        """Return the indices of the blocks that `columns` form; raise unless they are whole."""
        block_entries = self.split_into_blocks(columns)
        blocks = block_entries[..., 0] // self.block_size
        expected = blocks[..., None] * self.block_size + np.arange(self.block_size)
        if (block_entries != expected).any():
            self.raise_unsupported()
        return blocks

    def select_blocks(self, rows: np.ndarray, blocks: np.ndarray) -> Selection:
        *leading_shape, block_count = np.broadcast_shapes(rows.shape, blocks.shape)
        return Selection((*leading_shape, block_count * self.block_size), rows, blocks)

    def select_columns(self, rows: np.ndarray, columns: np.ndarray | range) -> Selection:
        if isinstance(columns, range):
            start, stop, size = columns.start, columns.stop, self.block_size
            if not columns or columns.step != 1 or start % size or stop % size:
                self.raise_unsupported()
            if len(columns) == self.shape[-1]:
                return self.select_rows(rows)
            return self.select_blocks(rows[..., None], np.arange(start // size, stop // size))
        if columns.ndim != 1:
            self.raise_unsupported()
        blocks = self.find_block_indices(columns)
        if len(columns) == self.shape[-1] and (np.diff(blocks) == 1).all():
            return self.select_rows(rows)
        return self.select_blocks(rows[..., None], blocks)


def resolve_key(length: int, key: Any) -> np.ndarray | range:
    """Return `np.arange(length)[key]` for a one-axis `key`, without allocating the range."""
    if isinstance(key, slice):
        return range(length)[key]
    np.empty(length, EMPTY_DTYPE)[key]  # validates the arguments
    if (indices := np.asarray(key)).dtype == bool:
        return np.flatnonzero(indices)
    return np.asarray(indices.astype(np.int64) % length)


def resolve_take(length: int, indices: Any) -> np.ndarray:
    """Return `np.arange(length).take(indices)`, without allocating the range."""
    np.empty(length, EMPTY_DTYPE).take(indices)  # validates the arguments
    return np.asarray(np.asarray(indices, np.int64) % length)


def reshape(layout: BlockLayout, shape: Any) -> Selection:
    shape = np.broadcast_to(False, layout.shape).reshape(shape).shape
    if not shape or not shape[-1] or shape[-1] % layout.block_size:
        layout.raise_unsupported()
    return Selection(shape)


def transpose(layout: BlockLayout, axes: Any = None) -> Selection:
    np.broadcast_to(False, layout.shape).transpose(axes)  # validates the arguments
    axes = (
        range(layout.last_axis, -1, -1)
        if axes is None
        else normalize_axis_tuple(axes, len(layout.shape))
    )
    if axes[-1] != layout.last_axis:
        layout.raise_unsupported()
    return layout.select_rows(layout.list_row_indices().transpose(axes[:-1]))


def swapaxes(layout: BlockLayout, axis1: int, axis2: int) -> Selection:
    axes = list(range(len(layout.shape)))
    axis1, axis2 = (normalize_axis_index(axis, len(axes)) for axis in (axis1, axis2))
    axes[axis1], axes[axis2] = axis2, axis1
    return transpose(layout, axes)


def flip(layout: BlockLayout, axis: Any = None) -> Selection:
    if axis is None or layout.last_axis in (axes := normalize_axis_tuple(axis, len(layout.shape))):
        layout.raise_unsupported()
    return layout.select_rows(np.flip(layout.list_row_indices(), axes))


def broadcast_to(layout: BlockLayout, shape: Any) -> Selection:
    shape = np.broadcast_to(np.broadcast_to(False, layout.shape), shape).shape
    return layout.select_rows(np.broadcast_to(layout.list_row_indices(), shape[:-1]))


def take(layout: BlockLayout, indices: Any, axis: int | None = None) -> Selection:
    if axis is None and layout.last_axis:
        layout.raise_unsupported()
    axis = normalize_axis_index(axis or 0, len(layout.shape))
    if axis == layout.last_axis:
        columns = resolve_take(layout.shape[-1], indices)
        return layout.select_columns(layout.list_row_indices(), columns)
    keys = *[slice(None)] * axis, resolve_take(layout.shape[axis], indices)
    return layout.select_rows(layout.select_row_indices(keys))


def take_along_axis(layout: BlockLayout, indices: Any, axis: int | None = -1) -> Selection:
    if axis is None:
        layout.raise_unsupported()
    indices, axis = np.asarray(indices), normalize_axis_index(axis, len(layout.shape))
    rows = layout.list_row_indices()[..., None]
    if axis == layout.last_axis:
        np.take_along_axis(np.empty(layout.shape, EMPTY_DTYPE), indices, axis)  # validation only
        columns = resolve_take(layout.shape[-1], indices)
        return layout.select_blocks(rows, layout.find_block_indices(columns))
    if indices.shape[-1:] == (1,):
        return layout.select_rows(np.take_along_axis(rows, indices, axis)[..., 0])
    block_entries = layout.split_into_blocks(indices)
    if (block_entries != block_entries[..., :1]).any():
        layout.raise_unsupported()
    if indices.shape[-1] != layout.shape[-1]:
        raise IndexError(f"indices of shape {indices.shape} do not match shape {layout.shape}")
    return layout.select_blocks(
        np.take_along_axis(rows, block_entries[..., 0], axis), np.arange(block_entries.shape[-2])
    )


def getitem(layout: BlockLayout, key: Any) -> Selection:
    keys = key if isinstance(key, tuple) else (key,)
    axis_counts = [_count_indexed_axes(part) for part in keys]
    has_ellipsis = any(part is Ellipsis for part in keys)
    if sum(axis_counts) <= layout.last_axis and not (has_ellipsis and keys[-1] is not Ellipsis):
        return layout.select_rows(layout.select_row_indices(keys))
    if sum(axis_counts) > len(layout.shape):
        raise IndexError(f"too many indices for an array of shape {layout.shape}")
    if keys[-1] is Ellipsis:
        return getitem(layout, keys[:-1])
    *leading_keys, column_key = keys
    # Index arrays for both rows and columns would broadcast together and select single elements.
    has_paired_arrays = not isinstance(column_key, slice) and any(
        not (part is None or part is Ellipsis or isinstance(part, slice)) for part in leading_keys
    )
    if axis_counts[-1] != 1 or has_paired_arrays:
        layout.raise_unsupported()
    columns = resolve_key(layout.shape[-1], column_key)
    return layout.select_columns(layout.select_row_indices(tuple(leading_keys)), columns)


def _count_indexed_axes(part: Any) -> int:
    """Return the number of axes that `part`, one item of an index tuple, consumes."""
    if part is None or part is Ellipsis:
        return 0
    index = np.asarray(part)
    return index.ndim if index.dtype == bool else 1


SELECTORS: dict[Callable[..., Any], Callable[..., Selection]] = {
    np.reshape: reshape,
    np.transpose: transpose,
    np.swapaxes: swapaxes,
    np.flip: flip,
    np.broadcast_to: broadcast_to,
    np.take: take,
    np.take_along_axis: take_along_axis,
    operator.getitem: getitem,
}


class ShapeOperations:
    """A mixin that offers NumPy's shape operations as methods, through `apply_shape_operation`."""

    __slots__ = ()

    def apply_shape_operation(
        self, operation: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        """Return `operation(self, *args, **kwargs)`, for an `operation` in `SELECTORS`."""
        raise NotImplementedError

    def __getitem__(self, key: Any) -> Self:
        return self.apply_shape_operation(operator.getitem, key)

    def reshape(self, *shape: Any) -> Self:
        return self.apply_shape_operation(np.reshape, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Self:
        return self.apply_shape_operation(np.transpose, axes[0] if len(axes) == 1 else axes or None)

    def swapaxes(self, axis1: int, axis2: int) -> Self:
        return self.apply_shape_operation(np.swapaxes, axis1, axis2)

    def flip(self, axis: int | Sequence[int] | None = None) -> Self:
        return self.apply_shape_operation(np.flip, axis)

    def take(self, indices: Any, axis: int | None = None) -> Self:
        return self.apply_shape_operation(np.take, indices, axis)

    def take_along_axis(self, indices: Any, axis: int | None = -1) -> Self:
        return self.apply_shape_operation(np.take_along_axis, indices, axis)

    def broadcast_to(self, shape: int | Sequence[int]) -> Self:
        return self.apply_shape_operation(np.broadcast_to, shape)
