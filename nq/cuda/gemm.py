"""Float32 products `a.T @ b` of row-major matrices, summed in an order that depends only on shapes.

A thread accumulates an 8 x 8 tile in registers. Both operands are contiguous across the tile, so
the threads of a block share their 16-byte loads through the L1 cache and need no barrier.
"""

from __future__ import annotations

from collections.abc import Iterator
from operator import add
from typing import NamedTuple

import numpy as np

from nq.blocks.arithmetic import divide_up
from nq.cuda.array import DeviceArray
from nq.cuda.device import Memory, Queue
from nq.cuda.intrinsics import WARP
from nq.cuda.jit import Kernel, cache_kernel, define_parallel_kernel
from nq.kernels.floats import get_storage_type, widen
from nq.kernels.lanes import (
    F32,
    Value,
    fma,
    from_lanes,
    loop,
    make_constant,
    reduce_pairwise,
    to_lanes,
    when,
)
from nq.kernels.memory import Local, Pointer, load_row_index

TILE_SIZE = 8  # every dimension is a multiple of this
WARP_ROWS, WARP_COLUMNS = 64, 32  # output tile of one warp
DEPTH_UNROLL = 4  # rows of each operand that are loaded together
VECTOR_LENGTH = 4
DOT_CHAINS = 8  # independent partial sums of a dot product


class FloatMatrix(NamedTuple):
    """A view of row-major float32 values, which keeps their `memory` alive."""

    memory: Memory
    address: int
    stride: int  # row stride, in bytes

    @classmethod
    def empty(cls, queue: Queue, row_count: int, column_count: int) -> FloatMatrix:
        memory = queue.allocate_memory(4 * row_count * column_count)
        return cls(memory, memory.address, 4 * column_count)

    def locate_submatrix(self, row: int = 0, column: int = 0) -> tuple[int, int]:
        """Return the kernel arguments (address, stride) of the submatrix at `row` and `column`."""
        return self.address + row * self.stride + 4 * column, self.stride


def pad_to_tile(size: int) -> int:
    return divide_up(size, TILE_SIZE) * TILE_SIZE


def get_element_pointer(matrix: Value, stride: Value, row: Value, column: Value) -> Pointer:
    return Pointer(matrix) + row * stride + 4 * column


def load_floats(start: Pointer, count: int) -> list[Value]:
    """Load `count` consecutive values; `start` is aligned to the vector that they fill."""
    length = min(count, VECTOR_LENGTH)
    vectors = [(start + 4 * i).load(F32, length) for i in range(0, count, length)]
    return [value for vector in vectors for value in to_lanes(vector)]


def compute_dot_product(start: Pointer, values: Local, first: Value | int, count: int) -> Value:
    """Return the dot product of `count` floats at `start` with `values` from `first` on."""
    sums = [make_constant(0, F32)] * min(DOT_CHAINS, count)
    for i, factor in enumerate(load_floats(start, count)):
        sums[i % DOT_CHAINS] = fma(factor, values[first + i], sums[i % DOT_CHAINS])
    return reduce_pairwise(add, sums)


def count_tile_items(row_count: int, column_count: int) -> int:
    """Return the number of items that `locate_tile` maps onto an output of this shape."""
    return divide_up(row_count, WARP_ROWS) * divide_up(column_count, WARP_COLUMNS) * WARP


def locate_tile(item: Value, column_count: Value) -> tuple[Value, Value]:
    """Return the first row and column of the tile of `item`, which may be outside the output."""
    column_warp_count = divide_up(column_count, WARP_COLUMNS)
    warp, lane, column_lane_count = item // WARP, item % WARP, WARP_COLUMNS // TILE_SIZE
    return (
        warp // column_warp_count * WARP_ROWS + lane // column_lane_count * TILE_SIZE,
        warp % column_warp_count * WARP_COLUMNS + lane % column_lane_count * TILE_SIZE,
    )


def multiply_tile(
    a: Pointer, a_stride: Value, b: Pointer, b_stride: Value, depth: Value | int
) -> list[list[Value]]:
    """Return the rows of `a[:depth, :8].T @ b[:depth, :8]`."""
    sums = [Local(TILE_SIZE, fill=0) for _ in range(TILE_SIZE)]
    for first in loop(depth, step=DEPTH_UNROLL):
        operands = [
            [
                load_floats(start + first * stride + k * stride, TILE_SIZE)
                for start, stride in ((a, a_stride), (b, b_stride))
            ]
            for k in range(DEPTH_UNROLL)
        ]
        for a_values, b_values in operands:
            for row_sums, a_value in zip(sums, a_values, strict=True):
                for j, b_value in enumerate(b_values):
                    row_sums[j] = fma(a_value, b_value, row_sums[j])
    return [list(row_sums) for row_sums in sums]


@cache_kernel
def build_update_kernel(sign: int, is_lower: bool) -> Kernel:
    """Compute `out += sign * a.T @ b`. With `is_lower`, tiles above the diagonal are skipped.

    That diagonal ends in the last row and column of `out`.
    """

    def update_tile(
        item: Value,
        row_count: Value,
        column_count: Value,
        depth: Value,
        a: Value,
        a_stride: Value,
        b: Value,
        b_stride: Value,
        out: Value,
        out_stride: Value,
    ) -> None:
        row, column = locate_tile(item, column_count)
        column_limit = column_count - row_count + row + 1 if is_lower else column_count
        with when((row < row_count) & (column < column_limit)):
            tile = multiply_tile(
                Pointer(a) + 4 * row, a_stride, Pointer(b) + 4 * column, b_stride, depth
            )
            starts = [
                get_element_pointer(out, out_stride, row + i, column) for i in range(TILE_SIZE)
            ]
            # All loads precede all stores, which the compiler must assume to alias them.
            previous = [load_floats(start, TILE_SIZE) for start in starts]
            for start, products, addends in zip(starts, tile, previous, strict=True):
                totals = [fma(p, sign, addend) for p, addend in zip(products, addends, strict=True)]
                for j in range(0, TILE_SIZE, VECTOR_LENGTH):
                    (start + 4 * j).store(from_lanes(totals[j : j + VECTOR_LENGTH]))

    return define_parallel_kernel(update_tile)


def schedule_updates(size: int, step: int) -> Iterator[tuple[int, int, int]]:
    """Yield (start, depth, width) for each step of a recursively blocked elimination.

    After the step at `start`, the last `depth` finished indices update the next `width`. Each index
    receives every earlier one once, and most of the work is in a few large products.
    """
    for step_number, start in enumerate(range(0, size, step), 1):
        depth = (step_number & -step_number) * step
        yield start, depth, min(depth, size - start - step)


@cache_kernel
def build_gather_kernel(dtype: np.dtype) -> Kernel:
    def gather_element(
        item: Value,
        row_count: Value,
        column_count: Value,
        padded_column_count: Value,
        row_indices: Value,
        source: Value,
        row_stride: Value,
        column_stride: Value,
        out: Value,
    ) -> None:
        row = item // padded_column_count
        column = item % padded_column_count
        value = Local(1, fill=0)
        with when((row < row_count) & (column < column_count)):
            element = Pointer(source) + load_row_index(row_indices, row) * row_stride
            value[0] = widen(
                (element + column * column_stride).load(get_storage_type(dtype)), dtype
            )
        (Pointer(out) + 4 * item).store(value[0])

    return define_parallel_kernel(gather_element)


def gather_rows(queue: Queue, source: DeviceArray, row_indices: np.ndarray) -> FloatMatrix:
    """Return `source[row_indices]` in float32, with both axes padded with zeros to whole tiles."""
    shape = len(row_indices), source.shape[1]
    padded_row_count, padded_column_count = map(pad_to_tile, shape)
    indices = queue.upload_array(row_indices.astype(np.int64))
    out = FloatMatrix.empty(queue, padded_row_count, padded_column_count)
    arguments = *shape, padded_column_count, indices.address, *source.kernel_arguments, out.address
    queue.parallel_for(
        build_gather_kernel(source.dtype), padded_row_count * padded_column_count, *arguments
    )
    return out
