"""Quantization with error feedback, as in GPTQ: the loop over a row's blocks.

Before a block is encoded, its target is adjusted to compensate the errors of all earlier blocks.
`nq.kernels.feedback` compensates errors within the block, and `nq.cpu.factoring` computes the
coefficients of both. A task quantizes a few panels, through all their blocks in activation order.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nq.blocks.arithmetic import divide_up
from nq.blocks.format import Format
from nq.cpu.convert import accumulate_statuses, load_dense_block
from nq.cpu.isa import get_host_isa
from nq.cpu.jit import kernel, staged
from nq.cpu.memory import allocate_aligned_bytes
from nq.cpu.panels import GgmlRows
from nq.cpu.pool import pool
from nq.kernels.feedback import FeedbackEncoder, get_plan_pointers
from nq.kernels.grid_detection import may_be_on_grid
from nq.kernels.lanes import F32, I8, I64, Value, fma, loop
from nq.kernels.masks import when_any
from nq.kernels.memory import Local, Pointer

STRIP_WIDTH = 8  # columns whose corrections are accumulated in registers
ROWS_PER_TASK = 64  # these rows reuse a block's coefficients while they are in cache
MAX_ERROR_BYTES = 64 << 20  # size of the error buffer, unless the threads need more rows


class Feedback(NamedTuple):
    """The kernel's form of a covariance. Blocks are listed in the order of quantization."""

    order: np.ndarray  # int64: each block's index in the row
    plans: np.ndarray  # a record of `get_plan_dtype` for each block
    coefficients: np.ndarray  # for each block, float32 (strips, earlier columns, STRIP_WIDTH)


@kernel
def _compile_quantize(format: Format, dtype: np.dtype) -> Callable[..., None]:
    lane_count = get_host_isa().lane_count
    block_size, block_bytes = format.block_size, format.block_bytes

    @staged
    def encode_block(
        source: Value,
        stride: Value,
        out: Value,
        block_count: Value,
        row_count: Value,
        errors: Value,
        status_sum: Value,
        on_grid_flags: Value,
        rank: Value,
        order: Value,
        plans: Value,
        coefficients: Value,
    ) -> None:
        """Encode block `order[rank]` of one panel, and append its errors to `errors`."""
        block, earlier_count = (Pointer(order) + 8 * rank).load(I64), rank * block_size
        weights, target = Local(block_size), Local(block_size)
        plan = get_plan_pointers(format, Pointer(plans), rank)
        gain = plan["gain"].load(F32)
        load_dense_block(weights, source, stride, row_count, block, dtype)
        is_candidate = Pointer(on_grid_flags).load(I8, lane_count) > 0
        with when_any(is_candidate):
            flags = Pointer(on_grid_flags)
            flags.store(may_be_on_grid(format, weights, is_candidate).to(I8, signed=False))
        for first in loop(block_size, step=STRIP_WIDTH):
            strip = Pointer(coefficients) + 4 * earlier_count * (
                (rank - 1) * (block_size // 2) + first
            )
            corrections = Local(STRIP_WIDTH, fill=0)
            for column in loop(earlier_count):
                error = (Pointer(errors) + 4 * lane_count * column).load(F32, lane_count)
                for i in range(STRIP_WIDTH):
                    coefficient = (strip + 4 * (STRIP_WIDTH * column + i)).load(F32)
                    corrections[i] = fma(coefficient, error, corrections[i])
            for i in range(STRIP_WIDTH):
                target[first + i] = (weights[first + i] + corrections[i]) * gain
        out_rows = GgmlRows(format, out, block_count, row_count)
        encoder = FeedbackEncoder(format, target, plan)
        encoded = encoder.encode(out_rows.layout)
        out_rows.write_block(block, encoded.words)
        accumulate_statuses(status_sum, encoded.status, row_count)
        for column in loop(block_size):
            error = weights[column] - target[column] + encoder.errors[column]
            (Pointer(errors) + 4 * lane_count * (earlier_count + column)).store(error)

    def quantize_rows_with_feedback(
        task_index: int,
        _: int,
        row_count: int,
        block_count: int,
        source: int,
        stride: int,
        out: int,
        errors: int,
        status_sums: int,
        on_grid_flags: int,
        order: int,
        plans: int,
        coefficients: int,
    ) -> None:
        first_row = task_index * ROWS_PER_TASK
        for rank in range(block_count):
            for row in range(first_row, min(row_count, first_row + ROWS_PER_TASK), lane_count):
                encode_block(
                    source + row * stride,
                    stride,
                    out + row * block_count * block_bytes,
                    block_count,
                    row_count - row,
                    errors + 4 * row * block_count * block_size,
                    status_sums + 8 * task_index,
                    on_grid_flags + row,
                    rank,
                    order,
                    plans,
                    coefficients,
                )

    return quantize_rows_with_feedback


def quantize_with_feedback(
    format: Format, source: np.ndarray, out: np.ndarray, feedback: Feedback
) -> tuple[int, np.ndarray]:
    """Quantize the contiguous rows of `source` to ggml's layout in `out`.

    Return the sum of the blocks' statuses, and the indices of rows that may be on the grid.
    """
    row_count, column_count = source.shape
    on_grid_flags = np.ones(row_count + get_host_isa().lane_count, np.bool_)
    task_error_bytes = 4 * ROWS_PER_TASK * column_count
    step = ROWS_PER_TASK * max(MAX_ERROR_BYTES // task_error_bytes, pool.thread_count)
    errors = allocate_aligned_bytes(4 * column_count * min(step, row_count + ROWS_PER_TASK))
    status_sum = 0
    for first in range(0, row_count, step):
        batch = source[first : first + step]
        status_sums = np.zeros(divide_up(len(batch), ROWS_PER_TASK), np.int64)
        pool.run(
            _compile_quantize(format, source.dtype),
            len(status_sums),
            *(len(batch), len(feedback.order), batch, batch.strides[0], out[first:]),
            *(errors, status_sums, on_grid_flags[first:], *feedback),
        )
        status_sum += int(status_sums.sum())
    return status_sum, np.flatnonzero(on_grid_flags[:row_count])
