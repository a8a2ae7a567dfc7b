"""Kernels that quantize a matrix, change the layout of its blocks, or copy its elements.

In each, `row_indices` is the address of the int64 indices of the source rows, or 0 for all rows.
"""

from __future__ import annotations

import numpy as np
from llvmlite import ir

from nq.blocks.format import Format
from nq.cuda.jit import Kernel, cache_kernel, define_parallel_kernel
from nq.cuda.panels import GgmlBlock, PanelBlock, locate_block
from nq.kernels.encode import FAILED, Encoder
from nq.kernels.floats import get_storage_type, widen
from nq.kernels.lanes import I64, Value, loop, when, where
from nq.kernels.memory import Local, Pointer, load_row_index
from nq.kernels.staging import get_builder


def locate_element(
    index: Value, column_count: Value, matrix: Value, row_stride: Value, column_stride: Value
) -> Pointer:
    """Return the address of the element of a strided `matrix` at the row-major `index`."""
    row, column = index // column_count, index % column_count
    return Pointer(matrix) + row * row_stride + column * column_stride


def accumulate_status(status_sum: Value, status: Value) -> None:
    """Atomically add a block's nonzero `status` to the int64 at the address `status_sum`."""
    with when(status > 0):
        get_builder().atomic_rmw("add", Pointer(status_sum).as_typed(I64), status.ir, "monotonic")


@cache_kernel
def build_quantize_kernel(format: Format, dtype: np.dtype, is_weighted: bool) -> Kernel:
    """A thread encodes one block. Its status is FAILED if it needs the CPU's scale recovery."""

    def quantize_block(
        item: Value,
        row_count: Value,
        block_count: Value,
        source: Value,
        row_stride: Value,
        column_stride: Value,
        out: Value,
        first_row: Value,
        column_weights: Value,
        status_sum: Value,
    ) -> None:
        row, block = locate_block(item, block_count)
        with when(row < row_count):
            x, first_column = Local(format.block_size), block * format.block_size
            for start in loop(format.block_size, step=16):
                pointer = Pointer(source) + row * row_stride
                pointer += (first_column + start) * column_stride
                for i in range(16):
                    element = (pointer + i * column_stride).load(get_storage_type(dtype))
                    x[start + i] = widen(element, dtype)
            stored = PanelBlock(format, out, block_count, first_row + row, block)
            importance = Pointer(column_weights) + 4 * first_column if is_weighted else None
            result = Encoder(format, x, importance).encode(stored.layout)
            stored.write_words(result.words)
            accumulate_status(status_sum, where(result.residual > 0, FAILED, result.status))

    return define_parallel_kernel(quantize_block)


@cache_kernel
def build_relayout_kernel(
    format: Format, source_class: type[GgmlBlock], out_class: type[GgmlBlock]
) -> Kernel:
    """A thread copies one block from the layout of `source_class` to that of `out_class`."""

    def relayout_block(
        item: Value,
        row_count: Value,
        block_count: Value,
        source: Value,
        out: Value,
        row_indices: Value,
    ) -> None:
        row, block = locate_block(item, block_count)
        with when(row < row_count):
            old = source_class(format, source, block_count, load_row_index(row_indices, row), block)
            new = out_class(format, out, block_count, row, block)
            new.write_words(old.layout.convert(old.read_words().__getitem__, new.layout))

    return define_parallel_kernel(relayout_block)


@cache_kernel
def build_copy_kernel(itemsize: int) -> Kernel:
    def copy_element(
        item: Value,
        column_count: Value,
        row_indices: Value,
        source: Value,
        row_stride: Value,
        column_stride: Value,
        out: Value,
        out_row_stride: Value,
        out_column_stride: Value,
    ) -> None:
        row = Pointer(source) + load_row_index(row_indices, item // column_count) * row_stride
        value = (row + item % column_count * column_stride).load(ir.IntType(8 * itemsize))
        locate_element(item, column_count, out, out_row_stride, out_column_stride).store(value)

    return define_parallel_kernel(copy_element)
