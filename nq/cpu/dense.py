"""Matrix multiplication by a dense weight of floats or per-tensor int8 codes.

Small batches read the weight in place. Large batches amortize packing, and use `nq.cpu.gemm`.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from itertools import product
from operator import add
from typing import NamedTuple

import numpy as np

from nq.blocks.arithmetic import divide_up
from nq.blocks.int8 import Int8
from nq.cpu.elementwise import convert_elements
from nq.cpu.gemm import compute_gemm, supports_bfloat16_dot
from nq.cpu.generic import choose_tile_shape
from nq.cpu.isa import get_host_isa
from nq.cpu.jit import kernel, staged
from nq.cpu.pool import OUTPUT_COST, pool
from nq.cpu.vectors import iterate_vectors, reduce_lanes
from nq.kernels.dense import as_scale, decode_unscaled
from nq.kernels.floats import get_storage_type
from nq.kernels.lanes import F32, I16, Value, loop, minimum, multiply_add, when
from nq.kernels.memory import Local, Pointer

BYTES_PER_TASK = 1 << 18  # weight bytes, which fit in a core's private cache
TOKENS_PER_TASK = 192
MIN_BFLOAT16_DOT_TOKEN_COUNT = 2  # one token is memory-bound, so rounding it gains nothing
MIN_GEMM_TOKEN_COUNTS = (80, 24)  # for a row-major and for a column-major matrix
PREFETCH_BYTES = 2048


class DenseTile(NamedTuple):
    """The operands of one tile. The counts run to the matrix's end, and may exceed the tile."""

    matrix: Pointer
    stride: Value
    row_count: Value
    column_count: Value
    zero_point: Value
    inputs: list[Pointer]  # each token's activations


def _accumulate_row_major(
    dtype: np.dtype, use_bfloat16_dot: bool, totals: Local, tile: DenseTile
) -> None:
    """Each of `totals` holds partial sums of one row by one token, in all its lanes."""
    isa, vector_count = get_host_isa(), len(totals) // len(tile.inputs)
    elements_per_lane, x_type, x_itemsize = (2, I16, 2) if use_bfloat16_dot else (1, F32, 4)
    width = isa.lane_count * elements_per_lane
    rows = [tile.matrix + minimum(tile.row_count - 1, v) * tile.stride for v in range(vector_count)]
    add_product = isa.add_bfloat16_dot if use_bfloat16_dot else multiply_add
    for column, valid_count in iterate_vectors(tile.column_count, elements_per_lane):
        weights = []
        for pointer in (row + column * dtype.itemsize for row in rows):
            (pointer + PREFETCH_BYTES).prefetch()
            stored = pointer.load(get_storage_type(dtype), width, valid_count)
            weights.append(
                stored if use_bfloat16_dot else decode_unscaled(stored, dtype, tile.zero_point)
            )
        for t, x in enumerate(tile.inputs):
            activations = (x + x_itemsize * column).load(x_type, width, valid_count)
            for i, weight in enumerate(weights, t * vector_count):
                totals[i] = add_product(weight, activations, totals[i])


def _accumulate_column_major(dtype: np.dtype, totals: Local, tile: DenseTile) -> None:
    """Each lane of `totals` holds the sum of one row by one token."""
    lane_count, vector_count = get_host_isa().lane_count, len(totals) // len(tile.inputs)
    for column in loop(tile.column_count):
        for v in range(vector_count):
            pointer = tile.matrix + column * tile.stride + v * lane_count * dtype.itemsize
            (pointer + 16 * tile.stride).prefetch()
            valid_count = tile.row_count - v * lane_count
            stored = pointer.load(get_storage_type(dtype), lane_count, valid_count)
            weight = decode_unscaled(stored, dtype, tile.zero_point)
            for t, x in enumerate(tile.inputs):
                i = t * vector_count + v
                totals[i] = multiply_add(weight, (x + 4 * column).load(F32), totals[i])


@kernel
def _compile_multiply(
    dtype: np.dtype,
    transposed: bool,
    use_bfloat16_dot: bool,
    vectors_per_tile: int,
    tokens_per_tile: int,
) -> Callable[..., None]:
    """With `use_bfloat16_dot`, `x` is bfloat16 like the weights. Otherwise it is float32."""
    itemsize, x_itemsize = dtype.itemsize, 2 if use_bfloat16_dot else 4
    rows_per_vector = get_host_isa().lane_count if transposed else 1
    rows_per_tile = vectors_per_tile * rows_per_vector

    @staged
    def multiply_tile(
        matrix: Value,
        stride: Value,
        column_count: Value,
        x: Value,
        out: Value,
        out_token_stride: Value,
        out_row_stride: Value,
        row_count: Value,
        token_count: Value,
        scale: Value,
        zero_point: Value,
    ) -> None:
        totals = Local(vectors_per_tile * tokens_per_tile, fill=0)
        inputs = [
            Pointer(x) + minimum(token_count - 1, t) * x_itemsize * column_count
            for t in range(tokens_per_tile)
        ]
        tile = DenseTile(Pointer(matrix), stride, row_count, column_count, zero_point, inputs)
        if transposed:
            _accumulate_column_major(dtype, totals, tile)
        else:
            _accumulate_row_major(dtype, use_bfloat16_dot, totals, tile)
        positions = product(range(tokens_per_tile), range(0, rows_per_tile, rows_per_vector))
        for i, (t, row) in enumerate(positions):
            with when((token_count > t) & (row_count > row)):
                pointer = Pointer(out) + t * out_token_stride + row * out_row_stride
                total = totals[i] * as_scale(scale)
                if transposed:
                    pointer.store(total, row_count - row)
                else:
                    pointer.store(reduce_lanes(add, total))

    def multiply_dense_rows(
        task_index: int,
        _: int,
        tiles_per_task: int,
        row_count: int,
        column_count: int,
        token_count: int,
        matrix: int,
        stride: int,
        x: int,
        out: int,
        out_stride: int,
        scale: int,
        zero_point: int,
    ) -> None:
        tile_count = divide_up(row_count, rows_per_tile)
        # A row-major tile takes rows `tile_count` apart, so that consecutive tiles read each of
        # those memory streams sequentially.
        row_step, tile_step = (1, rows_per_tile) if transposed else (tile_count, 1)
        token_task, row_task = divmod(task_index, divide_up(tile_count, tiles_per_task))
        first_token, first_tile = token_task * TOKENS_PER_TASK, row_task * tiles_per_task
        stop_token = min(token_count, first_token + TOKENS_PER_TASK)
        for token in range(first_token, stop_token, tokens_per_tile):
            for tile in range(first_tile, min(tile_count, first_tile + tiles_per_task)):
                row = tile * tile_step
                multiply_tile(
                    matrix + row * (itemsize if transposed else stride),
                    stride * row_step,
                    column_count,
                    x + x_itemsize * token * column_count,
                    out + token * out_stride + 4 * row,
                    out_stride,
                    4 * row_step,
                    divide_up(row_count - row, row_step),
                    token_count - token,
                    scale,
                    zero_point,
                )

    return multiply_dense_rows


def multiply_dense(
    matrix: np.ndarray, format: Int8, x: np.ndarray, out: np.ndarray, float_activations: bool
) -> None:
    """Compute `out = x @ matrix.T` for contiguous float32 `x`. One axis of `matrix` is contiguous.

    Unless `float_activations` is set, `x` may be rounded to match a bfloat16 `matrix`.
    """
    (row_count, column_count), token_count = matrix.shape, len(x)
    transposed = matrix.strides[1] != matrix.itemsize
    use_bfloat16_dot = (
        token_count >= MIN_BFLOAT16_DOT_TOKEN_COUNT
        and not float_activations
        and supports_bfloat16_dot(matrix.dtype)
    )
    # Panels that are widened to float32 are larger, and need twice the tokens to amortize.
    is_widened = matrix.itemsize < 4 and not use_bfloat16_dot
    if token_count >= MIN_GEMM_TOKEN_COUNTS[transposed] << is_widened:
        out = out[:token_count, :row_count]
        compute_gemm(x, matrix, out, format, use_bfloat16_dot=use_bfloat16_dot)
        return
    vectors_per_tile, tokens_per_tile = _choose_tile(token_count)
    rows_per_tile = vectors_per_tile * get_host_isa().lane_count if transposed else vectors_per_tile
    tiles_per_task = divide_up(BYTES_PER_TASK, rows_per_tile * column_count * matrix.itemsize)
    rows_per_task = tiles_per_task * rows_per_tile
    if use_bfloat16_dot := use_bfloat16_dot and not transposed:
        convert_elements(x, x := np.empty(x.shape, matrix.dtype), format)
    pool.run(
        _compile_multiply(
            matrix.dtype, transposed, use_bfloat16_dot, vectors_per_tile, tokens_per_tile
        ),
        divide_up(row_count, rows_per_task) * divide_up(token_count, TOKENS_PER_TASK),
        tiles_per_task,
        row_count,
        column_count,
        token_count,
        matrix,
        matrix.strides[transposed],
        x,
        out,
        out.strides[0],
        *format.kernel_arguments[:2],
        task_cost=rows_per_task * (column_count + OUTPUT_COST) * token_count,
    )


@lru_cache
def _choose_tile(token_count: int) -> tuple[int, int]:
    return choose_tile_shape(get_host_isa().dense_tiles, token_count)
