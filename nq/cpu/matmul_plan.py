"""Planning and running a quantized matrix product: the choice of tile, and the split into tasks.

A product first prepares the activations (`nq.cpu.activations`), then multiplies (`nq.cpu.tiles`).
A short one does both in a single compiled call, `run_plan`, to minimize Python's overhead.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba import types
from numba.extending import register_jitable

from nq.blocks.arithmetic import divide_up
from nq.blocks.codes import Grid, Trits
from nq.blocks.format import K_TILE, Format
from nq.cpu.activations import compile_prepare, compute_scratch_bytes, compute_token_bytes
from nq.cpu.generic import choose_tile_shape
from nq.cpu.isa import get_host_isa
from nq.cpu.jit import ADDRESS, staged
from nq.cpu.memory import allocate_aligned_bytes
from nq.cpu.pool import MAX_CALL_COST, MAX_OUTPUT_BYTES, OUTPUT_COST, pool
from nq.cpu.tiles import Tile, UnpackedBlock, compile_multiply
from nq.cpu.workers import parallel_for
from nq.kernels.activations import get_activation_block_bytes
from nq.kernels.cache import build_once
from nq.kernels.lanes import I64, Value, to_lanes
from nq.kernels.memory import Pointer

MAX_ACTIVATION_BYTES = 4 << 20  # prepared at a time, so that they stay in the shared cache
MIN_TASK_COST = 1 << 17  # in multiply-adds: the least work that amortizes a handoff to a worker
MAX_TASK_COST = 1 << 22  # so that threads of unequal speed finish together
TASKS_PER_THREAD = 8
DECODE_COST = 16  # cost of decoding one weight, in multiply-adds


class Plan(NamedTuple):
    """The tasks and sizes that are the same for every product of one matrix with one tile."""

    prepare_task: int
    multiply_task: int
    rows_per_tile: int
    tokens_per_tile: int
    row_count: int
    column_count: int
    block_count: int
    input_bytes: int  # size of one token in `x`
    token_bytes: int  # size of one prepared token
    max_batch_size: int  # tokens prepared at a time
    scratch_bytes: int  # for each thread


# The compiled `run_plan`, its `Plan` as an int64 array, which is cheaper to pass, and the largest
# token count for one call of it.
CompiledPlan = tuple[Callable[..., None], np.ndarray, int]


def compile_plan(
    format: Format,
    column_count: int,
    row_count: int,
    token_count: int,
    dtype: np.dtype,
    float_activations: bool,
) -> CompiledPlan:
    """Compile the product of a matrix of `format` with `token_count` tokens of `dtype`."""
    tile = _choose_tile(format, token_count, float_activations)
    activation_block, k_tile_count = tile.get_activation_block(format), column_count // K_TILE
    unpacked_bytes = tile.panel_count * UnpackedBlock.compute_bytes(format, column_count)
    activation_bytes = k_tile_count * get_activation_block_bytes(activation_block)
    plan = Plan(
        prepare_task=compile_prepare(activation_block, dtype),
        multiply_task=compile_multiply(format, tile),
        rows_per_tile=tile.panel_count * get_host_isa().lane_count,
        tokens_per_tile=tile.token_count,
        row_count=row_count,
        column_count=column_count,
        block_count=column_count // format.block_size,
        input_bytes=column_count * dtype.itemsize,
        token_bytes=compute_token_bytes(activation_block, k_tile_count),
        max_batch_size=min(
            divide_up(MAX_ACTIVATION_BYTES, activation_bytes),
            divide_up(MAX_OUTPUT_BYTES, 4 * row_count),
        ),
        scratch_bytes=max(
            unpacked_bytes * tile.unpacks, compute_scratch_bytes(tile.token_count, k_tile_count)
        ),
    )
    max_token_count = MAX_CALL_COST // (row_count * (column_count + OUTPUT_COST)) - DECODE_COST
    return _compile_run_plan(), np.array(plan, np.int64), min(max_token_count, plan.max_batch_size)


def _choose_tile(format: Format, token_count: int, float_activations: bool) -> Tile:
    isa, min_unpack_token_count = get_host_isa(), get_host_isa().min_unpack_token_count
    if isinstance(format.codes, Grid | Trits):  # too slow to decode in more than one pass
        min_unpack_token_count = isa.fused_tiles[-1][1] + 1
    if token_count >= min_unpack_token_count and not float_activations:
        return Tile(*isa.unpacked_tile, unpacks=True, float_activations=False)
    shapes = isa.float_tiles if float_activations else isa.list_fused_tiles(format)
    shape = choose_tile_shape(shapes, token_count)
    return Tile(*shape, unpacks=False, float_activations=float_activations)


@register_jitable
def _make_prepare_job(
    plan: Plan, token_count: int, x: int, source_rows: int, prepared: int
) -> tuple[int, tuple[int, ...]]:
    """Return the task count and the arguments of `plan.prepare_task`."""
    tile_elements = plan.tokens_per_tile * plan.column_count
    tokens_per_task = divide_up(MIN_TASK_COST // 8, tile_elements) * plan.tokens_per_tile
    sizes = tokens_per_task, plan.tokens_per_tile, token_count, plan.column_count // K_TILE
    job = (*sizes, x, source_rows, prepared, plan.token_bytes)
    return divide_up(token_count, tokens_per_task), job


@register_jitable
def _make_multiply_job(
    plan: Plan, thread_count: int, token_count: int, matrix: int, x: int, out: int, slots: int
) -> tuple[int, tuple[int, ...]]:
    """Return the task count and the arguments of `plan.multiply_task`.

    Tasks split the rows, and also the tokens if there are too few rows for the threads.
    """
    tile_weight_count = plan.rows_per_tile * plan.column_count
    token_tile_count = divide_up(token_count, plan.tokens_per_tile)
    row_tile_count = divide_up(plan.row_count, plan.rows_per_tile)
    min_tile_count = divide_up(MIN_TASK_COST, tile_weight_count * plan.tokens_per_tile)
    max_tile_count = MAX_TASK_COST // (tile_weight_count * token_count)
    balanced_tile_count = row_tile_count // (thread_count * TASKS_PER_THREAD)
    rows_per_task = plan.rows_per_tile * max(
        min(balanced_tile_count, max_tile_count), divide_up(min_tile_count, token_tile_count)
    )
    row_task_count = divide_up(plan.row_count, rows_per_task)
    token_task_count = divide_up(2 * thread_count, row_task_count)
    tokens_per_task = plan.tokens_per_tile * max(
        divide_up(token_tile_count, token_task_count), min_tile_count
    )
    sizes = rows_per_task, tokens_per_task, plan.row_count, token_count, plan.block_count
    job = (*sizes, matrix, x, plan.token_bytes, out, slots)
    return row_task_count * divide_up(token_count, tokens_per_task), job


def _emit_load_plan(address: Value) -> list[Value]:
    return to_lanes(Pointer(address).load(I64, len(Plan._fields)))


_load_plan = staged(_emit_load_plan, types.UniTuple(types.int64, len(Plan._fields)))


def run_plan(
    control: int,
    thread_count: int,
    plan_address: int,
    matrix: int,
    x: int,
    out: int,
    token_count: int,
    source_rows: int,
    slots: int,
) -> None:
    """Compute `out[slots] = x[source_rows] @ matrix.T`. A zero address selects all rows."""
    plan = Plan(*_load_plan(plan_address))
    scratch_bytes = thread_count * plan.scratch_bytes
    padded_count = divide_up(token_count, plan.tokens_per_tile) * plan.tokens_per_tile
    memory = np.empty(scratch_bytes + padded_count * plan.token_bytes + 64, np.uint8)
    scratch = (np.int64(memory.ctypes.data) + 63) & -64
    prepared = scratch + scratch_bytes
    inputs = np.int64(x), np.int64(source_rows)
    task_count, job = _make_prepare_job(plan, token_count, *inputs, prepared)
    workers = control, thread_count, scratch, plan.scratch_bytes
    parallel_for(*workers, plan.prepare_task, 0, task_count, job)
    addresses = np.int64(matrix), prepared, np.int64(out), np.int64(slots)
    task_count, job = _make_multiply_job(plan, thread_count, token_count, *addresses)
    parallel_for(*workers, plan.multiply_task, 0, task_count, job)
    memory[0] = 0  # keeps it alive: Numba frees an array after its last use, ignoring its address


@build_once
def _compile_run_plan() -> Callable[..., None]:
    signature = types.void(*[types.int64] * 2, *[ADDRESS] * 4, types.int64, *[ADDRESS] * 2)
    return pool.compile_caller(run_plan, signature)


def run_plan_in_batches(
    _: int,
    thread_count: int,
    plan_words: np.ndarray,
    matrix: np.ndarray,
    x: np.ndarray,
    out: np.ndarray,
    token_count: int,
    source_rows: np.ndarray | int,
    slots: np.ndarray | int,
) -> None:
    """Like `run_plan`, but in bounded compiled calls, between which signal handlers can run."""
    plan = Plan(*plan_words.tolist())
    batch_count = divide_up(token_count, plan.max_batch_size)
    batch_size = divide_up(token_count, batch_count * plan.tokens_per_tile) * plan.tokens_per_tile
    scratch = pool.allocate_scratch(plan.scratch_bytes)
    buffer = allocate_aligned_bytes(batch_size * plan.token_bytes)
    for first in range(0, token_count, batch_size):
        count, prepared = min(batch_size, token_count - first), buffer.ctypes.data
        inputs = _skip_rows(x, plan.input_bytes, source_rows, first)
        task_count, job = _make_prepare_job(plan, count, *inputs, prepared)
        pool.run(plan.prepare_task, task_count, *job, scratch=scratch)
        addresses = matrix.ctypes.data, prepared, *_skip_rows(out, 4 * plan.row_count, slots, first)
        task_count, job = _make_multiply_job(plan, thread_count, count, *addresses)
        cost = plan.row_count * (plan.column_count + OUTPUT_COST) * (count + DECODE_COST)
        task_cost = cost // task_count
        pool.run(plan.multiply_task, task_count, *job, task_cost=task_cost, scratch=scratch)


def _skip_rows(
    array: np.ndarray, row_bytes: int, row_indices: np.ndarray | int, count: int
) -> tuple[int, int]:
    """Return the addresses of `array` and of any `row_indices`, without the first `count` rows."""
    if isinstance(row_indices, np.ndarray):
        return array.ctypes.data, row_indices[count:].ctypes.data
    return array.ctypes.data + count * row_bytes, 0
