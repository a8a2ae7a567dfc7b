"""Elementwise kernels: the range of an array, and conversion between floats and int8 codes."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from nq.blocks.arithmetic import divide_up
from nq.blocks.int8 import Int8
from nq.cpu.isa import get_host_isa
from nq.cpu.jit import kernel, staged
from nq.cpu.pool import pool
from nq.cpu.vectors import iterate_vectors
from nq.kernels import dense
from nq.kernels.floats import get_storage_type, widen
from nq.kernels.lanes import Value
from nq.kernels.memory import Pointer

ELEMENTS_PER_TASK = 1 << 16


@kernel
def _compile_find_extremes(dtype: np.dtype) -> Callable[..., None]:
    lane_count, itemsize = get_host_isa().lane_count, dtype.itemsize

    @staged
    def scan_elements(source: Value, count: Value, out: Value) -> None:
        accumulator = dense.RangeAccumulator()
        for index, valid_count in iterate_vectors(count):
            pointer = Pointer(source) + index * itemsize
            stored = pointer.load(get_storage_type(dtype), lane_count, valid_count)
            accumulator.add(widen(stored, dtype))
        for i, extremes in enumerate(accumulator.get_range()):
            (Pointer(out) + 4 * lane_count * i).store(extremes)

    def find_chunk_extremes(
        task_index: int, _: int, element_count: int, source: int, out: int
    ) -> None:
        first = task_index * ELEMENTS_PER_TASK
        count = min(ELEMENTS_PER_TASK, element_count - first)
        scan_elements(source + first * itemsize, count, out + 8 * lane_count * task_index)

    return find_chunk_extremes


@kernel
def _compile_convert(source_dtype: np.dtype, out_dtype: np.dtype) -> Callable[..., None]:
    lane_count = get_host_isa().lane_count

    @staged
    def convert_range(
        first: Value, count: Value, source: Value, out: Value, *int8_arguments: Value
    ) -> None:
        for index, valid_count in iterate_vectors(count):
            source_pointer = Pointer(source) + (first + index) * source_dtype.itemsize
            stored = source_pointer.load(get_storage_type(source_dtype), lane_count, valid_count)
            out_pointer = Pointer(out) + (first + index) * out_dtype.itemsize
            converted = dense.convert(stored, source_dtype, out_dtype, *int8_arguments)
            out_pointer.store(converted, valid_count)

    def convert_chunk(
        task_index: int,
        _: int,
        element_count: int,
        source: int,
        out: int,
        scale: int,
        zero_point: int,
        min_code: int,
    ) -> None:
        first = task_index * ELEMENTS_PER_TASK
        count = min(ELEMENTS_PER_TASK, element_count - first)
        convert_range(first, count, source, out, scale, zero_point, min_code)

    return convert_chunk


def find_extremes(source: np.ndarray) -> np.ndarray:
    """Return float32 values that include the minimum and maximum of the contiguous `source`."""
    task_count = divide_up(source.size, ELEMENTS_PER_TASK)
    extremes = np.empty((task_count, 2 * get_host_isa().lane_count), np.float32)
    pool.run(_compile_find_extremes(source.dtype), task_count, source.size, source, extremes)
    return extremes


def convert_elements(source: np.ndarray, out: np.ndarray, format: Int8) -> None:
    """Convert `source` into `out`. Each is a contiguous array of floats or of `format`'s codes."""
    task_count = divide_up(source.size, ELEMENTS_PER_TASK)
    job = source.size, source, out, *format.kernel_arguments
    pool.run(_compile_convert(source.dtype, out.dtype), task_count, *job)
