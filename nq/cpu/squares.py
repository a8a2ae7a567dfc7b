"""Column sums of squared activations, for the imatrix.

Rows are summed in bands whose height depends only on the shape. A task takes one strip of a band's
columns, so the sums do not depend on the thread count.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from nq.blocks.arithmetic import divide_up
from nq.cpu.isa import get_host_isa
from nq.cpu.jit import kernel, staged
from nq.cpu.pool import pool
from nq.cpu.vectors import iterate_vectors
from nq.kernels.floats import get_storage_type, widen
from nq.kernels.lanes import F64, I64, Value, multiply_add
from nq.kernels.memory import Pointer

UNROLLED_ROW_COUNT = 4
MIN_BAND_HEIGHT, MIN_BAND_ELEMENTS = 256, 1 << 19
MIN_TASK_ELEMENTS = 1 << 14
PREFETCH_BYTES = 2048


@kernel
def _compile_sum_squares(dtype: np.dtype) -> Callable[..., None]:
    lane_count, itemsize = get_host_isa().lane_count, dtype.itemsize

    def add_rows(row_count: int, x: Value, stride: Value, sums: Value, width: Value) -> None:
        for column, valid_count in iterate_vectors(width):
            sum_pointer = Pointer(sums) + 8 * column
            total = sum_pointer.load(F64, lane_count, valid_count)
            for row in range(row_count):
                pointer = Pointer(x) + row * stride + column * itemsize
                (pointer + PREFETCH_BYTES).prefetch()
                stored = pointer.load(get_storage_type(dtype), lane_count, valid_count)
                value = widen(stored, dtype, F64)
                # Squares of narrower floats are exact in float64, so fusing does not change them.
                total = (
                    total + value * value if itemsize == 8 else multiply_add(value, value, total)
                )
            sum_pointer.store(total, valid_count)

    add_one_row = staged(lambda *args: add_rows(1, *args))
    add_unrolled_rows = staged(lambda *args: add_rows(UNROLLED_ROW_COUNT, *args))
    load_target = staged(lambda targets, slot: (Pointer(targets) + 8 * slot).load(I64))

    def sum_squares(
        task_index: int,
        _: int,
        band_height: int,
        strip_width: int,
        row_count: int,
        column_count: int,
        x: int,
        stride: int,
        sums: int,
        targets: int,
        slots_per_row: int,
    ) -> None:
        band, strip = divmod(task_index, divide_up(column_count, strip_width))
        first_row, first_column = band * band_height, strip * strip_width
        x += first_row * stride + first_column * itemsize
        sums += 8 * (band * column_count + first_column)
        height = min(band_height, row_count - first_row)
        width = min(strip_width, column_count - first_column)
        unrolled_height = 0 if targets else height - height % UNROLLED_ROW_COUNT
        for row in range(0, unrolled_height, UNROLLED_ROW_COUNT):
            add_unrolled_rows(x + row * stride, stride, sums, width)
        for slot in range(unrolled_height * slots_per_row, height * slots_per_row):
            row, expert = slot // slots_per_row, load_target(targets, slot) if targets else 0
            add_one_row(x + row * stride, stride, sums + 8 * expert * column_count, width)

    return sum_squares


def add_squares(x: np.ndarray, sums: np.ndarray, targets: np.ndarray | None) -> None:
    """Add each row's squares to `sums[0]`, or to the rows of `sums` that `targets[row]` lists."""
    row_count, column_count = x.shape
    if targets is None:
        band_height = max(MIN_BAND_HEIGHT, MIN_BAND_ELEMENTS // column_count)
    else:
        band_height = row_count
    band_count = divide_up(row_count, band_height)
    strip_count = max(1, min(pool.thread_count // band_count, x.size // MIN_TASK_ELEMENTS))
    strip_width = divide_up(column_count, 16 * strip_count) * 16
    band_sums = sums if band_count == 1 else np.zeros((band_count, column_count))
    routing = (0, 1) if targets is None else (targets, targets.shape[1])
    job = band_height, strip_width, row_count, column_count, x, x.strides[0], band_sums, *routing
    pool.run(_compile_sum_squares(x.dtype), band_count * divide_up(column_count, strip_width), *job)
    if band_count > 1:
        sums += band_sums.sum(0)
