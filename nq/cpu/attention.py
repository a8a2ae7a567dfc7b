"""Causal grouped-query attention with rotary position embeddings (RoPE), over a paged KV cache.

For each page of the cache, one small matrix product computes the scores, and another the weighted
sums of values. Online softmax combines the pages, so no scratch grows with the context length.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from itertools import product

import numpy as np

from nq.blocks.arithmetic import divide_up
from nq.cpu.isa import get_host_isa
from nq.cpu.jit import kernel, staged
from nq.cpu.memory import allocate_aligned_bytes
from nq.cpu.pages import (
    CACHE_DTYPE,
    PAGE_ROW_BYTES,
    PAGE_SIZE,
    VECTORS_PER_ROW,
    HeadLayout,
    SequenceHead,
    allocate_stack_floats,
    compile_store_keys_values,
)
from nq.cpu.pool import pool
from nq.cpu.rowwise import exp
from nq.cpu.vectors import CACHE_LINE, reduce_lanes
from nq.kernels.floats import widen
from nq.kernels.lanes import (
    F32,
    I16,
    I32,
    I64,
    Value,
    loop,
    make_constant,
    maximum,
    minimum,
    multiply_add,
    reduce_pairwise,
    where,
    zeros,
)
from nq.kernels.memory import Local, Pointer

PREFETCH_BYTES = 2048


def _add_page_product(
    rows: list[Pointer], page_rows: Pointer, depth: Value | int, out: list[Pointer]
) -> None:
    """Emit `out[i] += rows[i] @ page_rows[:depth]` for each `i`."""
    lane_count, totals = get_host_isa().lane_count, Local(len(rows) * VECTORS_PER_ROW)
    pointers = [start + 4 * lane_count * v for v, start in product(range(VECTORS_PER_ROW), out)]
    for i, pointer in enumerate(pointers):
        totals[i] = pointer.load(F32, lane_count)
    for k in loop(depth):
        page_row = page_rows + k * PAGE_ROW_BYTES
        factors = [(row + 4 * k).load(F32) for row in rows]
        for offset in range(PREFETCH_BYTES, PREFETCH_BYTES + PAGE_ROW_BYTES, CACHE_LINE):
            (page_row + offset).prefetch()
        for v in range(VECTORS_PER_ROW):
            cached = widen((page_row + 2 * lane_count * v).load(I16, lane_count), CACHE_DTYPE)
            for i, factor in enumerate(factors, v * len(rows)):
                totals[i] = multiply_add(cached, factor, totals[i])
    for pointer, total in zip(pointers, totals, strict=True):
        pointer.store(total)


def _update_softmax(
    scores: Pointer, visible_count: Value, running_max: Value
) -> tuple[Value, Value]:
    """Replace a page's `scores` by `exp(score - new_max)`, or by zero from `visible_count` on.

    Return the new running maximum, and per-lane sums of those weights.
    """
    lane_count = get_host_isa().lane_count
    lanes = make_constant(range(lane_count), I32, lane_count)
    pointers = [scores + 4 * lane_count * v for v in range(VECTORS_PER_ROW)]
    masked_scores = [
        where(
            lanes < (visible_count - lane_count * v).to(I32), pointer.load(F32, lane_count), -np.inf
        )
        for v, pointer in enumerate(pointers)
    ]
    new_max = maximum(running_max, reduce_lanes(maximum, reduce_pairwise(maximum, masked_scores)))
    weights = [exp(score - new_max) for score in masked_scores]
    for pointer, weight in zip(pointers, weights, strict=True):
        pointer.store(weight)
    return new_max, reduce_pairwise(operator.add, weights)


@kernel
def _compile_attention(layout: HeadLayout, tile_size: int) -> Callable[..., None]:
    """A task takes `tile_size` of the queries that share a key-value head, ordered by token."""
    lane_count, size, padded_size = get_host_isa().lane_count, layout.size, layout.padded_size

    @staged
    def attend_queries(
        index: Value,
        head_count: Value,
        group_size: Value,
        token_count: Value,
        rope_cos_sin: Value,
        q: Value,
        out: Value,
        *cache_arguments: Value,
    ) -> None:
        tile_count = divide_up(token_count * group_size, tile_size)
        kv_head = SequenceHead.from_index(index // tile_count, head_count, *cache_arguments)
        queries, scores, sums = (
            allocate_stack_floats(tile_size * width) for width in (size, PAGE_SIZE, padded_size)
        )
        running_max, denominators = Local(tile_size, fill=-np.inf), Local(tile_size, fill=0)
        stop_positions = allocate_stack_floats(2 * tile_size)  # an int64 for each query

        def locate_query(row: Value) -> tuple[Value, Value]:
            """Return a query's token and byte offset. A partial tile repeats its last query."""
            query = minimum(index % tile_count * tile_size + row, token_count * group_size - 1)
            batch_token = kv_head.sequence * token_count + query // group_size
            first_head = (batch_token * head_count + kv_head.head) * group_size
            return query // group_size, 4 * size * (first_head + query % group_size)

        def list_rows(start: Pointer, width: int) -> list[Pointer]:
            return [start + 4 * width * row for row in range(tile_size)]

        for row in loop(tile_size):
            token, offset = locate_query(row)
            cos_sin = Pointer(rope_cos_sin) + 4 * size * (kv_head.sequence * token_count + token)
            pointer = queries + 4 * size * row
            pointer.store(layout.apply_rope(Pointer(q) + offset, cos_sin) * size**-0.5)
            (sums + 4 * padded_size * row).store(make_constant(0, F32, padded_size))
            (stop_positions + 8 * row).store(kv_head.first_position + token + 1)
        stop_position = (stop_positions + 8 * (tile_size - 1)).load(I64)
        for first in loop(stop_position, step=PAGE_SIZE):
            page = kv_head.pages + first // PAGE_SIZE * layout.page_bytes
            for i in range(0, tile_size * PAGE_SIZE, lane_count):
                (scores + 4 * i).store(zeros())
            _add_page_product(list_rows(queries, size), page, size, list_rows(scores, PAGE_SIZE))
            for row in loop(tile_size):
                visible_count = (stop_positions + 8 * row).load(I64) - first
                row_scores = scores + 4 * PAGE_SIZE * row
                new_max, weight_sums = _update_softmax(row_scores, visible_count, running_max[row])
                rescale_factor = exp(running_max[row] - new_max)
                denominator = multiply_add(denominators[row], rescale_factor, weight_sums)
                running_max[row], denominators[row] = new_max, denominator
                for i in range(0, padded_size, lane_count):
                    pointer = sums + 4 * (padded_size * row + i)
                    pointer.store(pointer.load(F32, lane_count) * rescale_factor)
            for column in loop(padded_size, step=PAGE_SIZE):
                values = page + (size + column) * PAGE_ROW_BYTES
                depth = minimum(stop_position - first, PAGE_SIZE)
                weights = list_rows(scores, PAGE_SIZE)
                _add_page_product(weights, values, depth, list_rows(sums + 4 * column, padded_size))
        for row in loop(tile_size):
            scale = 1 / reduce_lanes(operator.add, denominators[row])
            pointer = Pointer(out) + locate_query(row)[1]
            pointer.store((sums + 4 * padded_size * row).load(F32, size) * scale)

    def attend_tile(
        task_index: int,
        _: int,
        head_count: int,
        group_size: int,
        token_count: int,
        rope_cos_sin: int,
        q: int,
        out: int,
        cache_positions: int,
        cache: int,
        head_stride: int,
    ) -> None:
        buffers = rope_cos_sin, q, out, cache_positions, cache, head_stride
        attend_queries(task_index, head_count, group_size, token_count, *buffers)

    return attend_tile


class KVCache:
    """The keys and values of one transformer block, for `slot_count` sequences."""

    def __init__(
        self, slot_count: int, head_count: int, head_size: int, rope_interleaved: bool
    ) -> None:
        self._layout, self._head_count = HeadLayout(head_size, rope_interleaved), head_count
        shape = slot_count, head_count, 0, self._layout.page_row_count, PAGE_SIZE
        self._pages: np.ndarray = np.zeros(shape, CACHE_DTYPE)

    def reserve_positions(self, position_count: int) -> None:
        """Grow the cache geometrically, to at least `position_count` positions per sequence."""
        slot_count, head_count, page_count, *page_shape = self._pages.shape
        if position_count > page_count * PAGE_SIZE:
            new_page_count = max(divide_up(position_count, PAGE_SIZE), page_count + page_count // 2)
            shape = slot_count, head_count, new_page_count, *page_shape
            pages = allocate_aligned_bytes(2 * math.prod(shape)).view(CACHE_DTYPE).reshape(shape)
            pages[:, :, :page_count], pages[:, :, page_count:] = self._pages, 0
            self._pages = pages

    def compute_attention(
        self,
        q: np.ndarray,
        k: np.ndarray,
        v: np.ndarray,
        cache_positions: np.ndarray,
        rope_cos_sin: np.ndarray,
    ) -> np.ndarray:
        """Store `k` and `v`, then return the attention of `q`. Each is (sequences, tokens, width).

        `cache_positions` is each sequence's slot and first position, and `rope_cos_sin` is
        (sequences, tokens, 2, pairs). All are contiguous, and the positions must be reserved.
        """
        sequence_count, token_count, width = q.shape
        head_count, layout = self._head_count, self._layout
        group_size, out = width // (head_count * layout.size), np.empty(q.shape, np.float32)
        tile_size = 1 if token_count * group_size == 1 else get_host_isa().dense_tiles[-1][1]
        pages = self._pages  # read once, as `reserve_positions` replaces it
        cache_arguments = cache_positions, pages, pages.strides[1]
        store_job = head_count, token_count, rope_cos_sin, k, v, *cache_arguments
        pool.run(compile_store_keys_values(layout), sequence_count * head_count, *store_job)
        task_count = sequence_count * head_count * divide_up(token_count * group_size, tile_size)
        job = head_count, group_size, token_count, rope_cos_sin, q, out, *cache_arguments
        task_cost = 2 * tile_size * layout.size * pages.shape[2] * PAGE_SIZE  # an upper bound
        pool.run(_compile_attention(layout, tile_size), task_count, *job, task_cost=task_cost)
        return out
