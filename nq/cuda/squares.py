"""Summing the squares of each column of activations on a GPU, for an imatrix."""

from __future__ import annotations

import numpy as np

from nq.blocks.arithmetic import divide_up
from nq.cuda.array import DeviceArray
from nq.cuda.jit import Kernel, cache_kernel, define_parallel_kernel
from nq.kernels.floats import get_storage_type, widen
from nq.kernels.lanes import F64, I64, Value, loop
from nq.kernels.memory import Local, Pointer

MIN_SEGMENT_ROWS, MAX_SEGMENT_COUNT = 64, 64


@cache_kernel
def build_squares_kernel(dtype: np.dtype) -> Kernel:
    """A thread sums one column of segment s: the rows `row_indices[bounds[s]:bounds[s + 1]]`."""

    def sum_column_squares(
        item: Value,
        column_count: Value,
        x: Value,
        row_stride: Value,
        column_stride: Value,
        row_indices: Value,
        bounds: Value,
        out: Value,
    ) -> None:
        column = Pointer(x) + item % column_count * column_stride
        start, stop = ((Pointer(bounds) + 8 * (item // column_count + i)).load(I64) for i in (0, 1))
        total = Local(1, F64, fill=0)
        for index in loop(stop, start):
            row = (Pointer(row_indices) + 8 * index).load(I64)
            value = widen((column + row * row_stride).load(get_storage_type(dtype)), dtype, F64)
            total[0] += value * value
        (Pointer(out) + 8 * item).store(total[0])

    return define_parallel_kernel(sum_column_squares)


def add_squares(x: DeviceArray, sums: np.ndarray, targets: np.ndarray | None) -> None:
    """Add each row's squares to `sums[0]`, or to the rows of `sums` that `targets[row]` lists."""
    row_count, column_count = x.shape
    if targets is None:
        segment_count = min(MAX_SEGMENT_COUNT, divide_up(row_count, MIN_SEGMENT_ROWS))
        row_indices = np.arange(row_count)
        bounds = np.arange(segment_count + 1) * row_count // segment_count
    else:  # one segment for each expert
        experts = targets[:row_count].ravel()
        slots = experts.argsort(kind="stable")
        row_indices = slots // max(targets.shape[1], 1)
        bounds = experts[slots].searchsorted(np.arange(len(sums) + 1))
    partial_sums = np.empty((len(bounds) - 1, column_count))
    with x.open_blocking_queue() as queue:
        segments = queue.upload_array(np.concatenate([row_indices, bounds]))
        out = queue.allocate_memory(partial_sums.nbytes)
        addresses = segments.address, segments.address + row_indices.nbytes, out.address
        arguments = column_count, *x.kernel_arguments, *addresses
        queue.parallel_for(build_squares_kernel(x.dtype), partial_sums.size, *arguments)
        queue.download_array(out.address, partial_sums)
    sums += partial_sums.sum(0) if targets is None else partial_sums
