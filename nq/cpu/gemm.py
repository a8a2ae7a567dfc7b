"""General matrix multiplication (GEMM) of large dense matrices, with packed operands as in BLIS.

The order of summation depends only on the shapes, never on the thread count.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import cache

import numpy as np

from nq.blocks.arithmetic import divide_up
from nq.blocks.int8 import UNSCALED, Int8
from nq.cpu.isa import get_host_isa
from nq.cpu.jit import kernel, staged
from nq.cpu.memory import allocate_aligned_bytes
from nq.cpu.packing import PANEL_DEPTH, ROWS_PER_TASK, get_pack_task, get_panel_bytes
from nq.cpu.pool import MAX_OUTPUT_BYTES, OUTPUT_COST, pool
from nq.cpu.workers import run_task
from nq.kernels.dense import as_scale
from nq.kernels.floats import get_storage_type
from nq.kernels.lanes import F32, I16, Value, broadcast, loop, minimum, multiply_add, where
from nq.kernels.memory import Local, Pointer

PANELS_PER_TILE = 3
# Rows of `a` packed at a time, so that its panels fit in the shared cache.
MAX_PACKED_ROW_COUNT = 4096


@kernel
def _compile_multiply(dtype: np.dtype, use_bfloat16_dot: bool) -> Callable[..., None]:
    isa = get_host_isa()
    lane_count, itemsize, panel_bytes = isa.lane_count, dtype.itemsize, get_panel_bytes()
    tile_height, tile_width = max(4, lane_count // 2), PANELS_PER_TILE * lane_count
    positions = list(itertools.product(range(tile_height), range(0, tile_width, lane_count)))

    @staged
    def multiply_tile(
        a: Value,
        b: Value,
        word_count: Value,
        out: Value,
        stride: Value,
        row_count: Value,
        column_count: Value,
        scale: Value,
        accumulates: Value,
    ) -> None:
        totals = Local(len(positions), fill=0)
        for row, column in positions:
            (Pointer(out) + minimum(row_count - 1, row) * stride + itemsize * column).prefetch()
        for offset in loop(4 * lane_count * word_count, step=4 * lane_count):
            (Pointer(a) + offset + panel_bytes).prefetch()
            b_vectors = [
                (Pointer(b) + offset + panel * panel_bytes).load(F32, lane_count)
                for panel in range(PANELS_PER_TILE)
            ]
            for row in range(tile_height):
                a_vector = broadcast((Pointer(a) + offset + 4 * row).load(F32), lane_count)
                for i, b_vector in enumerate(b_vectors, row * PANELS_PER_TILE):
                    totals[i] = (
                        isa.add_bfloat16_dot(b_vector.view(I16), a_vector.view(I16), totals[i])
                        if use_bfloat16_dot
                        else multiply_add(b_vector, a_vector, totals[i])
                    )
        for (row, column), total in zip(positions, totals, strict=True):
            pointer = Pointer(out) + row * stride + itemsize * column
            valid_count = where(row_count > row, column_count - column, 0)
            previous = pointer.load(get_storage_type(dtype), lane_count, valid_count * accumulates)
            pointer.store(previous + (total * as_scale(scale)).to(previous.element), valid_count)

    def multiply_panels(
        task_index: int,
        scratch: int,
        rows_per_task: int,
        row_count: int,
        column_count: int,
        depth: int,
        a_panels: int,
        pack_task: int,
        b: int,
        b_stride: int,
        zero_point: int,
        out: int,
        stride: int,
        scale: int,
        accumulates: int,
        diagonal: int,
    ) -> None:
        """Pack rows of `b` into `scratch`, and multiply. Skip rows above `column - diagonal`."""
        column_task, row_task = divmod(task_index, divide_up(row_count, rows_per_task))
        first_column = column_task * ROWS_PER_TASK
        width = min(ROWS_PER_TASK, column_count - first_column)
        diagonal_row = (first_column - diagonal) // lane_count * lane_count
        start_row = max(row_task * rows_per_task, diagonal_row)
        stop_row = min(row_count, (row_task + 1) * rows_per_task)
        if start_row < stop_row:
            # The pack task addresses panels from row 0 of `b`, so this offset targets `scratch`.
            origin = scratch - first_column // lane_count * panel_bytes
            run_task(
                pack_task, column_task, 0, column_count, depth, b, b_stride, zero_point, origin
            )
        for row in range(start_row, stop_row, tile_height):
            for column in range(0, width, tile_width):
                multiply_tile(
                    a_panels + row // lane_count * panel_bytes + 4 * (row % lane_count),
                    scratch + column // lane_count * panel_bytes,
                    divide_up(depth, 1 + use_bfloat16_dot),
                    out + row * stride + itemsize * (first_column + column),
                    stride,
                    stop_row - row,
                    width - column,
                    scale,
                    accumulates,
                )

    return multiply_panels


@cache
def supports_bfloat16_dot(dtype: np.dtype) -> bool:
    """Return whether `dtype` is bfloat16 and the processor has a dot product for it."""
    return get_host_isa().has_bfloat16_dot and dtype.name == "bfloat16"


def compute_gemm(
    a: np.ndarray,
    b: np.ndarray,
    out: np.ndarray,
    b_format: Int8 = UNSCALED,
    *,
    use_bfloat16_dot: bool = False,
    add: int = 0,
    lower: bool = False,
) -> None:
    """Compute `out = a @ b.T`, or `out += add * a @ b.T` if `add` is 1 or -1.

    Either axis of each operand is contiguous, and so are the float32 or float64 rows of `out`.
    `use_bfloat16_dot` rounds the operands to bfloat16. `lower` skips blocks above the diagonal.
    """
    if not out.size:
        return
    lane_count, panel_bytes = get_host_isa().lane_count, get_panel_bytes()
    depth = PANEL_DEPTH * (1 + use_bfloat16_dot)
    scratch = pool.allocate_scratch(ROWS_PER_TASK // lane_count * panel_bytes)  # panels of `b`
    max_panel_count = divide_up(MAX_OUTPUT_BYTES, lane_count * max(out.strides[0], 1))
    row_step = min(MAX_PACKED_ROW_COUNT, max_panel_count * lane_count)
    a_panels = allocate_aligned_bytes(divide_up(min(len(a), row_step), lane_count) * panel_bytes)
    column_task_count = divide_up(len(b), ROWS_PER_TASK)
    pack_a, a_stride = get_pack_task(a, use_bfloat16_dot)
    pack_b, b_stride = get_pack_task(b, use_bfloat16_dot)
    scale, zero_point, _ = b_format.kernel_arguments
    scale |= (add < 0) << 31  # the float32 sign bit
    for row, column in itertools.product(range(0, len(a), row_step), range(0, a.shape[1], depth)):
        a_part, b_part = a[row : row + row_step, column : column + depth], b[:, column:]
        row_count, part_depth = a_part.shape
        pack_task_count = divide_up(row_count, ROWS_PER_TASK)
        pool.run(pack_a, pack_task_count, row_count, part_depth, a_part, a_stride, 0, a_panels)
        row_task_count = min(divide_up(4 * len(scratch), column_task_count), pack_task_count)
        rows_per_task = divide_up(row_count, row_task_count * lane_count) * lane_count
        accumulates, diagonal = int(bool(add or column)), row if lower else len(b)
        pool.run(
            _compile_multiply(out.dtype, use_bfloat16_dot),
            column_task_count * divide_up(row_count, rows_per_task),
            *(rows_per_task, row_count, len(b), part_depth, a_panels),
            *(pack_b, b_part, b_stride, zero_point),
            *(out[row:], out.strides[0], scale, accumulates, diagonal),
            task_cost=rows_per_task * ROWS_PER_TASK * (part_depth + OUTPUT_COST),
            scratch=scratch,
        )


def multiply_matrices(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return `a @ b` in float32. If `b` is bfloat16, `a` may be rounded to bfloat16."""
    out = np.empty((len(a), b.shape[1]), np.float32)
    compute_gemm(a, b.T, out, use_bfloat16_dot=supports_bfloat16_dot(b.dtype))
    return out


def add_outer_products(x: np.ndarray, sums: np.ndarray) -> None:
    """Compute `sums += x.T @ x` for symmetric `sums`: the lower triangle, then its transpose."""
    compute_gemm(x.T, x.T, sums, use_bfloat16_dot=supports_bfloat16_dot(x.dtype), add=1, lower=True)
    for start in range(0, len(sums), ROWS_PER_TASK):
        strip = slice(start, start + ROWS_PER_TASK)
        sums[:start, strip] = sums[strip, :start].T
