"""Grouping tokens by expert on the device, for `gather_matmul`.

A slot is an index into the flattened expert indices. Product kernels take tokens a tile at a time,
so each expert's slots are padded to whole tiles. The route table is int32: each tile is its expert
followed by its slots, with -1 for an unused tile or position.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from llvmlite import ir

from nq.blocks.arithmetic import divide_up
from nq.cuda.intrinsics import SIMULATED
from nq.cuda.jit import Kernel, cache_kernel, define_block_kernel
from nq.cuda.thread_block import ThreadBlock
from nq.kernels.lanes import F32, I32, I64, Value, loop, make_constant, minimum, when, where
from nq.kernels.memory import Local, Pointer
from nq.kernels.staging import get_builder

THREAD_COUNT = 32 if SIMULATED else 512


def count_tiles(slot_count: int, expert_count: int, tokens_per_tile: int) -> int:
    """Return the maximum number of tiles over all routings of `slot_count` slots."""
    used_count = min(slot_count, expert_count)
    return used_count + (slot_count - used_count) // tokens_per_tile


def count_table_bytes(slot_count: int, expert_count: int, tokens_per_tile: int) -> int:
    """Return the size of the route table and of the scratch space that follows it."""
    table_size = count_tiles(slot_count, expert_count, tokens_per_tile) * (1 + tokens_per_tile)
    return 4 * (table_size + slot_count + expert_count + THREAD_COUNT)


class TokenTile:
    """A tile's expert and slots; with no route table, expert 0 and consecutive tokens."""

    def __init__(self, routes: Value, tile: Value, tokens_per_tile: int, slot_count: Value) -> None:
        self._routes, self._slot_count = routes, slot_count
        self._entries = Pointer(routes) + 4 * (1 + tokens_per_tile) * tile
        self._first_slot = tile * tokens_per_tile

    def load_expert(self) -> Value:
        """Return the tile's expert, or -1 if the tile is unused."""
        expert = Local(1, I64, fill=0)
        with when(self._routes > 0):
            expert[0] = self._entries.load(I32).to(I64)
        return expert[0]

    def load_slots(self, first: Value, offsets: Sequence[int]) -> list[Value]:
        """Return the slot at position `first` plus each of `offsets`, or -1 if it is unused."""
        slots, first_slot = Local(len(offsets), I64), self._first_slot + first
        remaining = minimum(self._slot_count - first_slot, 1 << 30).to(I32)
        slots.assign(where(remaining > offset, first_slot + offset, -1) for offset in offsets)
        with when(self._routes > 0):
            entries = self._entries + 4 * first
            slots.assign((entries + 4 * (1 + offset)).load(I32).to(I64) for offset in offsets)
        return list(slots)

    def load_slot(self, position: Value | int) -> Value:
        return self.load_slots(make_constant(0, I64) + position, [0])[0]


@cache_kernel
def build_routing_kernel(index_dtype: np.dtype, tokens_per_tile: int) -> Kernel:
    """Launch it as one block. The order of an expert's slots varies, but no result depends on it.

    A slot whose index is out of range gets a row of NaN in `out`, and sets the int64 at `error`.
    """

    @define_block_kernel(THREAD_COUNT, max_registers=128)
    def build_route_table(
        block: ThreadBlock,
        indices: Value,
        routes: Value,
        out: Value,
        error: Value,
        slot_count: Value,
        expert_count: Value,
        tile_count: Value,
        row_count: Value,
    ) -> None:
        thread, table_size = block.thread.to(I64), tile_count * (1 + tokens_per_tile)
        ranks = Pointer(routes) + 4 * table_size  # each slot's rank within its expert
        counts = ranks + 4 * slot_count  # each expert's slot count; later, its first tile
        thread_totals = counts + 4 * expert_count

        def load_expert(slot: Value) -> tuple[Value, Value]:
            index = (Pointer(indices) + slot * index_dtype.itemsize).load(
                ir.IntType(8 * index_dtype.itemsize)
            )
            expert = index.to(I64, signed=index_dtype.kind == "i")
            return expert, (expert >= 0) & (expert < expert_count)

        def count_expert_tiles(expert: Value) -> Value:
            return divide_up((counts + 4 * expert).load(I32), tokens_per_tile)

        block.wait_for_previous_kernel()
        block.allow_next_kernel()
        for index in loop(table_size + slot_count + expert_count, thread, THREAD_COUNT):
            (Pointer(routes) + 4 * index).store(
                where(index < table_size, make_constant(-1, I32), 0)
            )
        block.synchronize_threads()

        for slot in loop(slot_count, thread, THREAD_COUNT):
            expert, is_valid = load_expert(slot)
            with when(is_valid):
                counter = (counts + 4 * expert).as_typed(I32)
                (ranks + 4 * slot).store(
                    Value(get_builder().atomic_rmw("add", counter, I32(1), "monotonic"))
                )
            with when(~is_valid):
                Pointer(error).store(make_constant(1, I64))
                for row in loop(row_count):
                    (Pointer(out) + 4 * (slot * row_count + row)).store(make_constant(np.nan, F32))
        block.synchronize_threads()

        # A prefix sum, in which each thread takes a range of experts.
        experts_per_thread = divide_up(expert_count, THREAD_COUNT)
        start, stop = (minimum(i * experts_per_thread, expert_count) for i in (thread, thread + 1))
        total = Local(1, I32, fill=0)
        for expert in loop(stop, start):
            total[0] += count_expert_tiles(expert)
        (thread_totals + 4 * thread).store(total[0])
        block.synchronize_threads()
        total[0] = 0
        for earlier_thread in loop(where(start < stop, thread, 0)):
            total[0] += (thread_totals + 4 * earlier_thread).load(I32)
        for expert in loop(stop, start):
            expert_tile_count = count_expert_tiles(expert)
            (counts + 4 * expert).store(total[0])
            total[0] += expert_tile_count
        block.synchronize_threads()

        for slot in loop(slot_count, thread, THREAD_COUNT):
            expert, is_valid = load_expert(slot)
            with when(is_valid):
                rank = (ranks + 4 * slot).load(I32)
                tile = ((counts + 4 * expert).load(I32) + rank // tokens_per_tile).to(I64)
                entries = Pointer(routes) + 4 * (1 + tokens_per_tile) * tile
                entries.store(expert.to(I32))
                (entries + 4 * (1 + rank % tokens_per_tile)).store(slot.to(I32))

    return build_route_table
