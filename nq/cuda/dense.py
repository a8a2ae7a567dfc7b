"""Elementwise kernels on dense device arrays: extremes, int8 conversion, and adding biases."""

from __future__ import annotations

import numpy as np

from nq.blocks.arithmetic import divide_up
from nq.blocks.int8 import Int8
from nq.cuda.array import DeviceArray
from nq.cuda.convert import locate_element
from nq.cuda.device import Queue
from nq.cuda.intrinsics import SIMULATED
from nq.cuda.jit import Kernel, cache_kernel, define_block_kernel, define_parallel_kernel
from nq.cuda.thread_block import ThreadBlock
from nq.kernels import dense
from nq.kernels.floats import get_storage_type, widen
from nq.kernels.lanes import F32, I64, Value, loop, when
from nq.kernels.memory import Pointer, load_row_index

MAX_REDUCTION_THREADS, MIN_ELEMENTS_PER_THREAD = 1 << 15, 16
THREAD_COUNT = 32 if SIMULATED else 128


@cache_kernel
def build_extremes_kernel(dtype: np.dtype) -> Kernel:
    """Each thread stores the minimum and maximum of every `thread_count`-th element."""

    def reduce_extremes(
        thread: Value,
        thread_count: Value,
        size: Value,
        out: Value,
        column_count: Value,
        source: Value,
        row_stride: Value,
        column_stride: Value,
    ) -> None:
        extremes = dense.RangeAccumulator()
        for index in loop(size, thread, thread_count):
            element = locate_element(index, column_count, source, row_stride, column_stride)
            extremes.add(widen(element.load(get_storage_type(dtype)), dtype))
        for i, value in enumerate(extremes.get_range()):
            (Pointer(out) + 8 * thread + 4 * i).store(value)

    return define_parallel_kernel(reduce_extremes)


def find_extremes(source: DeviceArray) -> np.ndarray:
    """Return float32 values that include the minimum and maximum of the matrix `source`."""
    thread_count = min(MAX_REDUCTION_THREADS, divide_up(source.size, MIN_ELEMENTS_PER_THREAD))
    extremes, kernel = np.empty((thread_count, 2), np.float32), build_extremes_kernel(source.dtype)
    with source.open_blocking_queue() as queue:
        out = queue.allocate_memory(extremes.nbytes)
        arguments = source.size, out.address, source.shape[1], *source.kernel_arguments
        queue.parallel_for(kernel, thread_count, thread_count, *arguments)
        return queue.download_array(out.address, extremes)


@cache_kernel
def build_convert_kernel(source_dtype: np.dtype, out_dtype: np.dtype) -> Kernel:
    def convert_element(
        index: Value,
        out: Value,
        scale: Value,
        zero_point: Value,
        min_code: Value,
        column_count: Value,
        source: Value,
        row_stride: Value,
        column_stride: Value,
    ) -> None:
        element = locate_element(index, column_count, source, row_stride, column_stride)
        stored = element.load(get_storage_type(source_dtype))
        value = dense.convert(stored, source_dtype, out_dtype, scale, zero_point, min_code)
        (Pointer(out) + index * out_dtype.itemsize).store(value)

    return define_parallel_kernel(convert_element)


def convert_elements(
    queue: Queue, source: DeviceArray, out: int, dtype: np.dtype, scheme: Int8
) -> None:
    """Convert between floats and `scheme`'s codes, into the contiguous array at address `out`."""
    kernel = build_convert_kernel(source.dtype, dtype)
    for first_row, part in source.iterate_matrices():
        start = out + first_row * part.shape[1] * dtype.itemsize
        arguments = *scheme.kernel_arguments, part.shape[1], *part.kernel_arguments
        queue.parallel_for(kernel, part.size, start, *arguments)


@cache_kernel
def build_add_rows_kernel() -> Kernel:
    """A block kernel, so that its launch overlaps the product that precedes it."""

    @define_block_kernel(THREAD_COUNT)
    def add_to_rows(
        block: ThreadBlock,
        element_count: Value,
        rows: Value,
        row_indices: Value,
        rows_stride: Value,
        column_count: Value,
        y: Value,
        row_stride: Value,
        column_stride: Value,
    ) -> None:
        index = block.index * THREAD_COUNT + block.thread.to(I64)
        block.allow_next_kernel()
        block.wait_for_previous_kernel()
        with when(index < element_count):
            row = Pointer(rows) + load_row_index(row_indices, index // column_count) * rows_stride
            element = locate_element(index, column_count, y, row_stride, column_stride)
            element.store(element.load(F32) + (row + 4 * (index % column_count)).load(F32))

    return add_to_rows


def add_rows(
    y: DeviceArray, rows: DeviceArray, row_indices: np.ndarray | None, stream: object
) -> None:
    """Compute `y += rows[row_indices]`, for contiguous float32 `rows`.

    If `row_indices` is None, compute `y += rows`; `rows` is then a vector or has the shape of `y`.
    """
    assert rows.gpu
    stride, kernel = 4 * rows.shape[-1] * (rows.ndim > 1), build_add_rows_kernel()
    with Queue(rows.gpu, stream, [y.stream, rows.stream]) as queue:
        indices = None if row_indices is None else queue.upload_array(row_indices.astype(np.int64))
        for first_row, part in y.iterate_matrices():
            if indices:
                source = rows.address, indices.address + 8 * first_row
            else:
                source = rows.address + first_row * stride, 0
            arguments = *source, stride, part.shape[1], *part.kernel_arguments
            queue.parallel_for(kernel, part.size, *arguments)
