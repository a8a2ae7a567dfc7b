"""Multithreaded addition of a bias to each row of a batch."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from nq.blocks.arithmetic import divide_up
from nq.cpu.isa import get_host_isa
from nq.cpu.jit import kernel, staged
from nq.cpu.pool import pool
from nq.cpu.vectors import iterate_vectors
from nq.kernels.lanes import F32, Value, where
from nq.kernels.memory import Pointer, load_row_index

ELEMENTS_PER_TASK = 1 << 16


@kernel
def _compile_add_bias() -> Callable[..., None]:
    lane_count = get_host_isa().lane_count

    @staged
    def add_row(y: Value, biases: Value, row_indices: Value, row: Value, width: Value) -> None:
        out = Pointer(y) + 4 * row * width
        bias_row = where(row_indices > 0, load_row_index(row_indices, row), 0)
        bias = Pointer(biases) + 4 * bias_row * width
        for column, valid_count in iterate_vectors(width):
            a, b = (
                (start + 4 * column).load(F32, lane_count, valid_count) for start in (out, bias)
            )
            (out + 4 * column).store(a + b, valid_count)

    def add_bias(
        task_index: int,
        _: int,
        rows_per_task: int,
        row_count: int,
        width: int,
        y: int,
        biases: int,
        row_indices: int,
    ) -> None:
        first_row = task_index * rows_per_task
        for row in range(first_row, min(row_count, first_row + rows_per_task)):
            add_row(y, biases, row_indices, row, width)

    return add_bias


def add_rows(y: np.ndarray, biases: np.ndarray, row_indices: np.ndarray | None) -> None:
    """Compute `y += biases[row_indices]`, or `y += biases` if `row_indices` is None.

    `biases` is contiguous float32.
    """
    if y.size <= ELEMENTS_PER_TASK or not y.flags.c_contiguous:
        y += biases if row_indices is None else biases[row_indices]
        return
    width = y.shape[-1]
    row_count, rows_per_task = y.size // width, divide_up(ELEMENTS_PER_TASK, width)
    indices = 0 if row_indices is None else np.ascontiguousarray(row_indices, np.int64)
    job = rows_per_task, row_count, width, y, biases, indices
    pool.run(_compile_add_bias(), divide_up(row_count, rows_per_task), *job)
