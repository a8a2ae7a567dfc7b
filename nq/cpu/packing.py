"""Packing of a dense matrix into panels, the operand layout of `nq.cpu.gemm`.

A panel interleaves as many rows as a vector has lanes. It stores one 32-bit word of each row before
the next word. A word is one float32, or two bfloat16 for the bfloat16 dot product.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from nq.blocks.arithmetic import divide_up
from nq.cpu.isa import get_host_isa
from nq.cpu.jit import kernel, staged
from nq.cpu.vectors import CACHE_LINE, transpose_lanes
from nq.kernels.dense import decode_unscaled
from nq.kernels.floats import get_storage_type, to_bfloat16
from nq.kernels.lanes import I32, Value, when, where
from nq.kernels.memory import Pointer

PANEL_DEPTH = 512  # words of each row in a panel
ROWS_PER_TASK = 192  # the panels of these rows fit in a core's private cache


def get_panel_bytes() -> int:
    """Return the stride between panels. Its extra cache line spreads them over cache sets."""
    return 4 * get_host_isa().lane_count * PANEL_DEPTH + CACHE_LINE


@kernel
def _compile_pack(dtype: np.dtype, transposed: bool, use_bfloat16_dot: bool) -> Callable[..., None]:
    lane_count, itemsize, panel_bytes = get_host_isa().lane_count, dtype.itemsize, get_panel_bytes()
    tile_width = (1 + use_bfloat16_dot) * lane_count  # columns in `lane_count` words

    def load_tile(start: Pointer, stride: Value, zero_point: Value, *limits: Value) -> list[Value]:
        """Load `lane_count` words of a panel. At an edge, `limits` is (row count, column count)."""

        def load_vector(index: int, count: int) -> Value:
            valid_count = None
            if limits:
                valid_count = where(limits[transposed] > index, limits[not transposed], 0)
            (start + index * stride + 4 * CACHE_LINE).prefetch()
            stored = (start + index * stride).load(get_storage_type(dtype), count, valid_count)
            if use_bfloat16_dot and dtype.name == "bfloat16":
                return stored
            values = decode_unscaled(stored, dtype, zero_point)
            return to_bfloat16(values) if use_bfloat16_dot else values

        if not transposed:
            rows = [load_vector(row, tile_width).view(I32) for row in range(lane_count)]
            return transpose_lanes(rows)
        columns = [load_vector(column, lane_count) for column in range(tile_width)]
        if not use_bfloat16_dot:
            return columns
        halves = [column.to(I32, signed=False) for column in columns]
        return [low | high << 16 for low, high in zip(halves[::2], halves[1::2], strict=True)]

    @staged
    def pack_tile(
        start: Value,
        stride: Value,
        zero_point: Value,
        row_count: Value,
        column_count: Value,
        out: Value,
    ) -> None:
        is_full = (row_count >= lane_count) & (column_count >= tile_width)
        for condition, limits in (is_full, ()), (~is_full, (row_count, column_count)):
            with when(condition):
                vectors = load_tile(Pointer(start), stride, zero_point, *limits)
                for index, words in enumerate(vectors):
                    (Pointer(out) + 4 * lane_count * index).store(words)

    def pack_panels(
        task_index: int,
        _: int,
        row_count: int,
        column_count: int,
        matrix: int,
        stride: int,
        zero_point: int,
        out: int,
    ) -> None:
        first_row = task_index * ROWS_PER_TASK
        panel_count = divide_up(min(ROWS_PER_TASK, row_count - first_row), lane_count)
        tile_count = divide_up(column_count, tile_width)
        row_stride, column_stride = (itemsize, stride) if transposed else (stride, itemsize)
        for step in range(panel_count * tile_count):  # in the matrix's memory order
            outer, inner = divmod(step, panel_count if transposed else tile_count)
            panel, tile = (inner, outer) if transposed else (outer, inner)
            row, column = first_row + panel * lane_count, tile * tile_width
            source = matrix + row * row_stride + column * column_stride
            target = out + row // lane_count * panel_bytes + 4 * lane_count * lane_count * tile
            pack_tile(source, stride, zero_point, row_count - row, column_count - column, target)

    return pack_panels


def get_pack_task(matrix: np.ndarray, use_bfloat16_dot: bool) -> tuple[int, int]:
    """Return the task that packs `ROWS_PER_TASK` rows of `matrix`, and its `stride` argument."""
    transposed = matrix.strides[1] != matrix.itemsize
    return _compile_pack(matrix.dtype, transposed, use_bfloat16_dot), matrix.strides[transposed]
