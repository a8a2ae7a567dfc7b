"""Microbenchmarks of the CPU's peak read, write and int8 dot-product throughput."""

from __future__ import annotations

from collections.abc import Callable
from operator import add

import numpy as np

from nq.cpu.isa import get_host_isa
from nq.cpu.jit import kernel, staged
from nq.cpu.memory import allocate_aligned_bytes
from nq.cpu.panels import PREFETCH_BYTES
from nq.cpu.pool import pool
from nq.cpu.vectors import CACHE_LINE
from nq.kernels.lanes import I32, Value, broadcast, loop, reduce_pairwise
from nq.kernels.memory import Local, Pointer

TASK_BYTES = 1 << 20
ACCUMULATOR_COUNT, DOT_ITERATION_COUNT = 12, 10_000


@kernel
def _compile_read() -> Callable[..., None]:
    @staged
    def read_chunk(start: Value, sink: Value) -> None:
        checksum = Local(1, I32, fill=0)
        for offset in loop(TASK_BYTES, step=CACHE_LINE):
            (Pointer(start) + offset + PREFETCH_BYTES).prefetch()
            checksum[0] ^= (Pointer(start) + offset).load(I32, get_host_isa().lane_count)
        Pointer(sink).store(checksum[0])

    def read_memory(index: int, sink: int, start: int) -> None:
        read_chunk(start + index * TASK_BYTES, sink)

    return read_memory


@kernel
def _compile_write() -> Callable[..., None]:
    @staged
    def write_chunk(start: Value) -> None:
        for offset in loop(TASK_BYTES, step=CACHE_LINE):
            (Pointer(start) + offset).store_nontemporal(broadcast(offset.to(I32), CACHE_LINE // 4))

    def write_memory(index: int, _: int, start: int) -> None:
        write_chunk(start + index * TASK_BYTES)

    return write_memory


@kernel
def _compile_dot() -> Callable[..., None]:
    @staged
    def accumulate_dots(sink: Value) -> None:
        operand, sums = (
            Pointer(sink).load(I32, get_host_isa().lane_count),
            Local(ACCUMULATOR_COUNT, I32),
        )
        for index in range(ACCUMULATOR_COUNT):
            sums[index] = operand + index
        for _ in loop(DOT_ITERATION_COUNT):
            for index in range(ACCUMULATOR_COUNT):
                dot = get_host_isa().Dot(sums[index], 15)
                dot.add(sums[index], operand)
                sums[index] = dot.get_total()
        Pointer(sink).store(reduce_pairwise(add, list(sums)))

    def run_dot_task(_: int, sink: int) -> None:
        accumulate_dots(sink)

    return run_dot_task


def make_dot_loop() -> tuple[float, Callable[[], None]]:
    """Return (operation count, call): the call runs int8 dot products in registers only."""
    sinks = pool.allocate_scratch(CACHE_LINE)
    sinks[:], task_count = 1, 8 * len(sinks)
    operation_count = (
        task_count * DOT_ITERATION_COUNT * ACCUMULATOR_COUNT * 8 * get_host_isa().lane_count
    )
    return operation_count, lambda: pool.run(_compile_dot(), task_count, scratch=sinks)


def make_read_loop(byte_count: int) -> Callable[[], None]:
    """Return a call that reads `byte_count` bytes, divided among all threads."""
    data, sinks = np.ones(byte_count, np.uint8), pool.allocate_scratch(CACHE_LINE)
    return lambda: pool.run(_compile_read(), byte_count // TASK_BYTES, data, scratch=sinks)


def make_write_loop(byte_count: int) -> Callable[[], None]:
    """Return a call that writes `byte_count` bytes with non-temporal stores, on all threads."""
    out = allocate_aligned_bytes(byte_count)
    return lambda: pool.run(_compile_write(), byte_count // TASK_BYTES, out)
