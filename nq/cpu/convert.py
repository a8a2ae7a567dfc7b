"""Kernels that convert a matrix between dense rows, ggml's quantized rows and panels.

Each task converts consecutive panels. A panel has the same size as its rows in ggml's layout, so a
row's byte offset is the same in both.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
from numba.extending import register_jitable

from nq.blocks.arithmetic import divide_up
from nq.blocks.fields import MAX_16_BIT_FLOATS
from nq.blocks.format import Format
from nq.cpu.isa import get_host_isa
from nq.cpu.jit import kernel, staged
from nq.cpu.panels import BlockAccessor, GatheredRows, GgmlRows
from nq.cpu.strips import CHUNK_SIZE, Strip
from nq.cpu.vectors import StridedRows
from nq.kernels.encode import Encoder
from nq.kernels.floats import get_storage_type, narrow, widen
from nq.kernels.lanes import F32, I8, I64, Value, loop, make_constant, minimum, when, where
from nq.kernels.masks import when_any
from nq.kernels.memory import Local, Pointer
from nq.kernels.staging import get_builder

Task = Callable[..., None]
AccessorType = Callable[[Format, Value, Value, Value], BlockAccessor]  # `GgmlRows` or `Panel`
PREFETCH_BYTES = 256


@register_jitable
def _get_panel_starts(
    task_index: int, rows_per_task: int, row_count: int, lane_count: int
) -> range:
    """Return the first row of each of a task's panels."""
    stop = min(row_count, (task_index + 1) * rows_per_task)
    return range(task_index * rows_per_task, stop, lane_count)


def load_dense_block(
    x: Local,
    source: Value,
    stride: Value,
    row_count: Value,
    block: Value,
    dtype: np.dtype,
    transposed: bool = False,
) -> None:
    """Load the weights of `block` into `x`, as float32, with one row of `source` in each lane.

    `stride` is the bytes between rows, or between columns if `source` is `transposed`.
    """
    rows, element = StridedRows(source, stride, row_count), get_storage_type(dtype)
    for first in loop(len(x), step=16):
        column = block * len(x) + first
        if transposed:
            starts = [Pointer(source) + (column + i) * stride for i in range(16)]
            columns = [
                start.load(element, get_host_isa().lane_count, row_count) for start in starts
            ]
        else:
            rows.prefetch(column * dtype.itemsize + PREFETCH_BYTES)
            columns = rows.load(column * dtype.itemsize, element, 16)
        for i, stored in enumerate(columns):
            x[first + i] = widen(stored, dtype)


def accumulate_statuses(status_sum: Value, statuses: Value, row_count: Value) -> None:
    """Add the first `row_count` lanes of `statuses` to the int64 at address `status_sum`."""
    lanes = make_constant(range(statuses.count), I64, statuses.count)
    masked = where(lanes < row_count, statuses, 0)
    Pointer(status_sum).store(Pointer(status_sum).load(I64) + masked.reduce("add"))


def _load_column(rows: StridedRows, index: Value) -> Value:
    return rows.load(4 * index, F32, 1)[0]


@kernel
def compile_quantize(
    format: Format, dtype: np.dtype, transposed: bool, is_weighted: bool, has_scales: bool
) -> Task:
    """Compile the task that quantizes dense rows to ggml's layout.

    `residuals` is zeroed float32 (panels, blocks, lanes), and receives `EncodedBlock.residual`.
    `status_sums` holds an int64 for each task, then a flag that is set if any residual is positive.
    With `has_scales`, each row is one block, encoded with its row of `scales` instead of a search.
    """
    lane_count, itemsize, block_bytes = (
        get_host_isa().lane_count,
        dtype.itemsize,
        format.block_bytes,
    )
    scales_stride = 4 * 4 * format.group_count

    @staged
    def encode_panel(
        source: Value,
        stride: Value,
        out: Value,
        block_count: Value,
        row_count: Value,
        column_weights: Value,
        status_sum: Value,
        residuals: Value,
        residual_flag: Value,
        scales: Value,
    ) -> None:
        out_rows, x = GgmlRows(format, out, block_count, row_count), Local(format.block_size)
        statuses = Local(1, I64, fill=0)
        for block in loop(block_count):
            load_dense_block(x, source, stride, row_count, block, dtype, transposed)
            block_column_weights = Pointer(column_weights) + block * (4 * format.block_size)
            encoder = Encoder(format, x, block_column_weights if is_weighted else None)
            if has_scales:
                scale_rows = StridedRows(scales, make_constant(scales_stride, I64), row_count)
                encoder.set_scales(partial(_load_column, scale_rows))
            else:
                encoder.search_scales()
            encoded = encoder.pack(out_rows.layout)
            with when_any(encoded.residual > 0):
                (Pointer(residuals) + 4 * lane_count * block).store(encoded.residual)
                Pointer(residual_flag).store(make_constant(1, I64))
            out_rows.write_block(block, encoded.words)
            statuses[0] += encoded.status
        accumulate_statuses(status_sum, statuses[0], row_count)

    def quantize_rows(
        task_index: int,
        _: int,
        rows_per_task: int,
        row_count: int,
        block_count: int,
        source: int,
        stride: int,
        out: int,
        column_weights: int,
        status_sums: int,
        residuals: int,
        scales: int,
    ) -> None:
        residual_flag = status_sums + 8 * divide_up(row_count, rows_per_task)
        for row in _get_panel_starts(task_index, rows_per_task, row_count, lane_count):
            encode_panel(
                source + row * (itemsize if transposed else stride),
                stride,
                out + row * block_count * block_bytes,
                block_count,
                row_count - row,
                column_weights,
                status_sums + 8 * task_index,
                residuals + 4 * row * block_count,
                residual_flag,
                scales + row * scales_stride,
            )

    return quantize_rows


@kernel
def compile_dequantize(
    format: Format, accessor_type: AccessorType, dtype: np.dtype, nontemporal: bool
) -> Task:
    """Compile the task that decodes ggml's rows or panels to dense rows of `dtype`.

    With `nontemporal`, whole cache lines bypass the cache, and `out` must be aligned to `dtype`.
    The byte at `overflow_flag` is set if the scales allow a weight that overflows a 16-bit `dtype`.
    """
    lane_count, block_bytes, itemsize = (
        get_host_isa().lane_count,
        format.block_bytes,
        dtype.itemsize,
    )

    @staged
    def decode_panel(
        source: Value,
        out: Value,
        stride: Value,
        block_count: Value,
        row_count: Value,
        overflow_flag: Value,
    ) -> None:
        source_rows, strip = accessor_type(format, source, block_count, row_count), Strip(format)
        # Non-temporal stores must be aligned, so they start `shift` weights before each chunk.
        shift = out // itemsize % CHUNK_SIZE if nontemporal else 0

        for first in loop(block_count, step=strip.block_count):
            strip_block_count = minimum(block_count - first, strip.block_count)
            strip.load_blocks(source_rows, first, strip_block_count)
            if max_value := MAX_16_BIT_FLOATS.get(dtype.name):
                with when_any(strip.bound_magnitudes(strip_block_count) > max_value):
                    Pointer(overflow_flag).store(make_constant(1, I8))
            width = strip_block_count * format.block_size
            first_shifted_column = where(first > 0, first * 0, CHUNK_SIZE)
            for row in loop(minimum(row_count, lane_count)):
                start = Pointer(out) + row * stride + first * (format.block_size * itemsize)
                for column in loop(width, first_shifted_column if nontemporal else 0, CHUNK_SIZE):
                    pointer = start + (column - shift) * itemsize
                    store = pointer.store_nontemporal if nontemporal else pointer.store
                    store(narrow(strip.decode_chunk(row, column, shift), dtype))
                # Shifted stores omit both ends of a row, which take ordinary stores.
                row_ends = (
                    (first.equals(0), width * 0),
                    ((first + strip_block_count).equals(block_count), width - CHUNK_SIZE),
                )
                for is_row_end, column in row_ends if nontemporal else ():
                    with when(is_row_end):
                        pointer = start + column * itemsize
                        pointer.store(narrow(strip.decode_chunk(row, column, 0), dtype))
        if nontemporal:
            get_builder().fence("seq_cst")  # non-temporal stores are weakly ordered

    def dequantize_rows(
        task_index: int,
        _: int,
        rows_per_task: int,
        row_count: int,
        block_count: int,
        source: int,
        out: int,
        stride: int,
        overflow_flag: int,
    ) -> None:
        for row in _get_panel_starts(task_index, rows_per_task, row_count, lane_count):
            panel, out_row = source + row * block_count * block_bytes, out + row * stride
            decode_panel(panel, out_row, stride, block_count, row_count - row, overflow_flag)

    return dequantize_rows


def _copy_blocks(source: BlockAccessor, out: BlockAccessor, block_count: Value) -> None:
    for block in loop(block_count):
        words = source.read_block(block)
        out.write_block(block, source.layout.convert(words.__getitem__, out.layout))


@kernel
def compile_relayout(format: Format, source_type: AccessorType, out_type: AccessorType) -> Task:
    """Compile the task that copies ggml's rows to panels, or panels to ggml's rows."""
    lane_count, block_bytes = get_host_isa().lane_count, format.block_bytes

    @staged
    def copy_panel(source: Value, out: Value, block_count: Value, row_count: Value) -> None:
        source_rows = source_type(format, source, block_count, row_count)
        _copy_blocks(source_rows, out_type(format, out, block_count, row_count), block_count)

    def relayout_rows(
        task_index: int,
        _: int,
        rows_per_task: int,
        row_count: int,
        block_count: int,
        source: int,
        out: int,
    ) -> None:
        for row in _get_panel_starts(task_index, rows_per_task, row_count, lane_count):
            offset = row * block_count * block_bytes
            copy_panel(source + offset, out + offset, block_count, row_count - row)

    return relayout_rows


@kernel
def compile_gather(format: Format) -> Task:
    """Compile the task that copies the rows of panels at `row_indices` to ggml's layout."""
    lane_count, block_bytes = get_host_isa().lane_count, format.block_bytes

    @staged
    def gather_panel(
        matrix: Value, row_indices: Value, out: Value, block_count: Value, row_count: Value
    ) -> None:
        source_rows = GatheredRows(format, matrix, block_count, row_count, row_indices)
        _copy_blocks(source_rows, GgmlRows(format, out, block_count, row_count), block_count)

    def gather_rows(
        task_index: int,
        _: int,
        rows_per_task: int,
        row_count: int,
        block_count: int,
        matrix: int,
        row_indices: int,
        out: int,
    ) -> None:
        for row in _get_panel_starts(task_index, rows_per_task, row_count, lane_count):
            out_row = out + row * block_count * block_bytes
            gather_panel(matrix, row_indices + 8 * row, out_row, block_count, row_count - row)

    return gather_rows
