"""The product kernel for tensor cores, from sm_80, for every tensor type.

A thread block multiplies some panels by one tile of tokens. Weights and packed activations pass
through a ring of shared-memory stages. Weights are decoded into registers as the A operand, and
tokens are the columns of B. The warps of a block, and the blocks of a grid, may also divide the
columns; their sums are added in a fixed order, so a product gives the same bits on every run.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import batched, product
from typing import NamedTuple

from nq.blocks.format import K_TILE
from nq.cuda.fragments import (
    K_TILE_COLUMNS,
    LANES_PER_ROW,
    PanelReader,
    WeightArguments,
    WeightLayout,
)
from nq.cuda.intrinsics import WARP
from nq.cuda.jit import Kernel, cache_kernel, define_block_kernel
from nq.cuda.packing import GROUP_BYTES, GROUP_TOKENS
from nq.cuda.panels import PANEL_ROWS
from nq.cuda.routing import TokenTile
from nq.cuda.thread_block import MATRIX_BYTES, ThreadBlock
from nq.kernels.lanes import F32, I32, I64, Value, from_lanes, loop, minimum, to_lanes, when, where
from nq.kernels.memory import Local, Pointer

K_TILE_SLICES = K_TILE_COLUMNS // 16  # an instruction multiplies a slice of 16 columns
SLICE_BYTES = 2 * MATRIX_BYTES
REGISTER_COUNT = 1 << 16  # registers per multiprocessor

Fragment = list[Value]  # a lane's four registers of A


class Tiling(NamedTuple):
    tokens_per_tile: int  # a multiple of 8
    panels_per_warp: int
    row_warp_count: int
    column_warp_count: int  # these warps take interleaved steps of the columns
    k_tiles_per_stage: int
    stage_count: int
    wgmma_slice_count: int = 0  # slices in each group of wgmma instructions; 0 for mma.sync
    max_registers: int = 255
    activation_term_count: int = 1

    @property
    def is_valid(self) -> bool:
        if self.wgmma_slice_count and (
            self.row_warp_count % 4 or self.wgmma_slice_count > K_TILE_SLICES
        ):
            return False
        accumulator_count = (
            self.panels_per_warp * self.tokens_per_tile // 2
        )  # accumulators per thread
        has_registers = accumulator_count <= min(128, REGISTER_COUNT // self.thread_count // 2)
        return self.tokens_per_tile >= GROUP_TOKENS and self.thread_count <= 1024 and has_registers

    @property
    def thread_count(self) -> int:
        return WARP * self.row_warp_count * self.column_warp_count

    @property
    def row_count(self) -> int:
        return PANEL_ROWS * self.panels_per_warp * self.row_warp_count


class Stages:
    """The layout of shared memory. A stage holds each warp's weights, then each step's tokens."""

    def __init__(self, layout: WeightLayout, tiling: Tiling) -> None:
        self.k_tiles_per_step = max(layout.block_size // K_TILE, tiling.k_tiles_per_stage)
        # The K tiles of each stage of a step.
        self.phases = [
            range(first, first + tiling.k_tiles_per_stage)
            for first in range(0, self.k_tiles_per_step, tiling.k_tiles_per_stage)
        ]
        self.panel_bytes = max(
            sum(map(layout.count_region_bytes, k_tiles)) for k_tiles in self.phases
        )
        weight_bytes = tiling.thread_count // WARP * tiling.panels_per_warp * self.panel_bytes
        self.token_offset = weight_bytes + -weight_bytes % MATRIX_BYTES
        self.term_bytes = tiling.tokens_per_tile // GROUP_TOKENS * GROUP_BYTES
        self.k_tile_bytes = tiling.activation_term_count * self.term_bytes
        self.token_bytes = tiling.k_tiles_per_stage * self.k_tile_bytes
        self.stage_bytes = self.token_offset + tiling.column_warp_count * self.token_bytes
        sum_bytes = 4 * tiling.row_count * tiling.tokens_per_tile * (tiling.column_warp_count - 1)
        self.total_bytes = max(tiling.stage_count * self.stage_bytes, sum_bytes)
        # A wgmma may still be reading the previous stage, which then cannot be refilled.
        self.lookahead = tiling.stage_count - 1 - bool(tiling.wgmma_slice_count)


class WarpProduct:
    """Emits one warp's copies, matrix instructions and stores."""

    def __init__(
        self, layout: WeightLayout, tiling: Tiling, block: ThreadBlock, stages: Stages
    ) -> None:
        self.layout, self.tiling, self.block, self.stages = layout, tiling, block, stages
        self.warp = block.broadcast_first_lane(block.warp) & 31
        self.row_warp = self.warp % tiling.row_warp_count
        self.column_warp = self.warp // tiling.row_warp_count
        self.sums = [
            Local(tiling.tokens_per_tile // 2, fill=0) for _ in range(tiling.panels_per_warp)
        ]
        self.readers: list[PanelReader] = []

    def iterate_regions(self, stage: Pointer, phase: int) -> Iterator[tuple[int, list[Pointer]]]:
        """Yield each K tile of a stage, with its region for each of the warp's panels."""
        panel_bytes, panels = self.stages.panel_bytes, range(self.tiling.panels_per_warp)
        start = stage + self.warp * (len(panels) * panel_bytes)
        for k_tile in self.stages.phases[phase]:
            yield k_tile, [start + panel * panel_bytes for panel in panels]
            start += self.layout.count_region_bytes(k_tile)

    def get_tokens(self, stage: Pointer) -> Pointer:
        return stage + self.column_warp * self.stages.token_bytes + self.stages.token_offset

    def copy_weights(self, stage: Pointer, step: Value, phase: int, is_valid: Value) -> None:
        column = step * (self.stages.k_tiles_per_step * K_TILE_COLUMNS)
        for k_tile, regions in self.iterate_regions(stage, phase):
            for reader, region in zip(self.readers, regions, strict=True):
                reader.copy_k_tile(region, column, k_tile, is_valid)

    def copy_tokens(
        self, stage: Pointer, packed: Pointer, step: Value, phase: int, is_valid: Value
    ) -> None:
        stages, stride = self.stages, 16 * WARP * self.tiling.row_warp_count
        offset = 16 * (self.row_warp * WARP + self.block.lane)
        source = packed + step * (stages.k_tiles_per_step * stages.k_tile_bytes) + offset
        destination = self.get_tokens(stage) + offset
        for start in range(0, stages.token_bytes, stride):
            with when(offset < stages.token_bytes - start):
                addresses = destination + start, source + (phase * stages.token_bytes + start)
                self.block.copy_async(*addresses, is_valid)

    def multiply_stage(self, stage: Pointer, phase: int) -> None:
        tokens, batch_size = self.get_tokens(stage), self.tiling.wgmma_slice_count or 2
        multiply = (
            self._multiply_in_warpgroup if self.tiling.wgmma_slice_count else self._multiply_in_warp
        )
        for k_tile, regions in self.iterate_regions(stage, phase):
            rows = [
                r.decode_k_tile(region, k_tile)
                for r, region in zip(self.readers, regions, strict=True)
            ]
            for first in range(0, K_TILE_SLICES, batch_size):
                fragments = {}
                for index, panel in product(range(batch_size), range(len(rows))):
                    pairs = (2 * (first + index) + half for half in range(2))
                    registers = [decode_pair(i) for i in pairs for decode_pair in rows[panel]]
                    for term, fragment in enumerate(zip(*registers, strict=True)):
                        fragments[index, panel, term] = list(fragment)
                multiply(fragments, tokens + first * SLICE_BYTES)
            tokens += self.stages.k_tile_bytes

    def _is_significant(self, weight_term: int, activation_term: int) -> bool:
        term_count = max(self.layout.term_count, self.tiling.activation_term_count)
        return weight_term + activation_term < term_count

    def _multiply_in_warp(
        self, fragments: dict[tuple[int, int, int], Fragment], tokens: Pointer
    ) -> None:
        """Multiply two slices. `fragments` is indexed by slice, panel and term."""
        groups = range(self.tiling.tokens_per_tile // GROUP_TOKENS)
        for term, group in product(range(self.tiling.activation_term_count), groups):
            start = term * self.stages.term_bytes + group * GROUP_BYTES
            b = self.block.load_matrices(tokens + 16 * self.block.lane + start)
            for (index, panel, weight_term), a in fragments.items():
                if self._is_significant(weight_term, term):
                    sums, indices = self.sums[panel], range(4 * group, 4 * group + 4)
                    results = self.block.multiply_in_warp(
                        a, b[2 * index :][:2], [sums[i] for i in indices], self.layout.element
                    )
                    sums.assign(results, 4 * group)

    def _multiply_in_warpgroup(
        self, fragments: dict[tuple[int, int, int], Fragment], tokens: Pointer
    ) -> None:
        """Issue one group of wgmma instructions, which runs while the next slices are decoded."""
        block, element = self.block, self.layout.element
        registers = iter(block.fence_wgmma([a for f in fragments.values() for a in f]))
        for index, panel, weight_term in fragments:
            a, sums = [next(registers) for _ in range(4)], self.sums[panel]
            for term in range(self.tiling.activation_term_count):
                if self._is_significant(weight_term, term):
                    b = tokens + (term * self.stages.term_bytes + index * SLICE_BYTES)
                    sums.assign(block.multiply_in_warpgroup(a, b, GROUP_BYTES, list(sums), element))
        block.commit_wgmma_group()
        block.wait_for_wgmma(1)

    def reduce_sums(self) -> None:
        """Reduce the block's sums into the warps whose `column_warp` is 0."""
        block, tiling = self.block, self.tiling
        for sums in self.sums if tiling.wgmma_slice_count else ():
            sums.assign(block.wait_for_wgmma(0, list(sums)))
        block.wait_for_copies(0)
        if tiling.column_warp_count == 1:
            return
        quads = list(product(self.sums, range(0, tiling.tokens_per_tile // 2, 4)))
        stride = 16 * WARP * tiling.row_warp_count
        start = block.shared + 16 * (self.row_warp * WARP + block.lane)
        block.synchronize_threads()
        with when(self.column_warp > 0):
            warp_start = start + (self.column_warp - 1) * (len(quads) * stride)
            for index, (sums, first) in enumerate(quads):
                (warp_start + index * stride).store(from_lanes([sums[first + i] for i in range(4)]))
        block.synchronize_threads()
        with when(self.column_warp.equals(0)):
            for index, (sums, first) in enumerate(quads * (tiling.column_warp_count - 1)):
                for i, addend in enumerate(to_lanes((start + index * stride).load(F32, 4)), first):
                    sums[i] += addend

    def store_sums(self, out: Pointer, row_count: Value, tile: TokenTile, scales: Pointer) -> None:
        first_row = self.readers[0].first_row + (self.block.lane // LANES_PER_ROW).to(I64)
        row_scales = [scale for reader in self.readers for scale in reader.get_output_scales()]
        rows = [first_row + 8 * index for index in range(len(row_scales))]
        row_exists = [(row >= 0) & (row < row_count) for row in rows]
        first_position = (2 * (self.block.lane % LANES_PER_ROW)).to(I64)
        positions = [n + odd for n in range(0, self.tiling.tokens_per_tile, 8) for odd in range(2)]
        for offsets in batched(positions, 16):  # limits the registers in use
            token_scales = [(scales + 4 * first_position + 4 * n).load(F32) for n in offsets]
            slots = tile.load_slots(first_position, offsets)
            for offset, slot, token_scale in zip(offsets, slots, token_scales, strict=True):
                start = out + 4 * first_row + slot * (4 * row_count)
                for index, row_scale in enumerate(row_scales):
                    total = self.sums[index // 2][offset // 8 * 4 + index % 2 * 2 + offset % 2]
                    with when((slot >= 0) & row_exists[index]):
                        (start + 32 * index).store(total * (token_scale * row_scale))


@cache_kernel
def build_tensor_core_kernel(layout: WeightLayout, tiling: Tiling) -> Kernel:
    """Blocks are numbered by split, then row tile, then token tile. Split s writes `out[s]`."""
    stages = Stages(layout, tiling)
    phase_count, ring_bytes = len(stages.phases), tiling.stage_count * stages.stage_bytes

    max_registers = min(tiling.max_registers, REGISTER_COUNT // tiling.thread_count)

    @define_block_kernel(tiling.thread_count, stages.total_bytes, max_registers)
    def multiply_tiles(
        block: ThreadBlock,
        packed: Value,
        token_scales: Value,
        routes: Value,
        out: Value,
        address: Value,
        scales: Value,
        zero_point: Value,
        slot_count: Value,
        token_tile_count: Value,
        row_tile_count: Value,
        step_count: Value,
        iteration_count: Value,  # steps that each warp takes
        prefetch_bytes: Value,  # bytes to prefetch per panel
        expert_stride: Value,
        row_stride: Value,
        row_count: Value,
        column_count: Value,
    ) -> None:
        matrix = WeightArguments(
            address, row_stride, expert_stride, scales, zero_point, row_count, column_count
        )
        index, token_tile_count, row_tile_count = (  # 32-bit division is faster
            value.to(I32) for value in (block.index, token_tile_count, row_tile_count)
        )
        token_tile = (index % token_tile_count).to(I64)
        row_tile = (index // token_tile_count % row_tile_count).to(I64)
        split = (index // token_tile_count // row_tile_count).to(I64)
        warp = WarpProduct(layout, tiling, block, stages)
        split_steps = iteration_count * tiling.column_warp_count
        first_step = split * split_steps + warp.column_warp.to(I64)
        step_stop = minimum(step_count, (split + 1) * split_steps)
        tokens = Pointer(packed) + token_tile * step_count * (
            stages.k_tiles_per_step * stages.k_tile_bytes
        )
        tile = TokenTile(routes, token_tile, tiling.tokens_per_tile, slot_count)

        def locate_stage(stage: int, iteration: Value | int = 0) -> tuple[Value, int, Value]:
            step = first_step + (iteration + stage // phase_count) * tiling.column_warp_count
            return step, stage % phase_count, step < step_stop

        if layout.format:  # immutable weights may be read before the previous kernel ends
            block.cache_codebook(layout.format)
        with when(routes > 0 if layout.format else routes >= 0):
            block.wait_for_previous_kernel()
        with when((expert := tile.load_expert()) >= 0):
            first_panel = (
                row_tile * tiling.row_warp_count + warp.row_warp.to(I64)
            ) * tiling.panels_per_warp
            for panel in range(tiling.panels_per_warp):
                warp.readers.append(layout.open_panel(block, matrix, expert, first_panel + panel))
            ring = [block.shared + i * stages.stage_bytes for i in range(stages.lookahead)]
            for stage, start in enumerate(ring):
                warp.copy_weights(start, *locate_stage(stage))
            with when(warp.column_warp.equals(0) & token_tile.equals(0)):
                for reader in warp.readers:
                    reader.prefetch_to_l2(
                        first_step * (stages.k_tiles_per_step * K_TILE_COLUMNS), prefetch_bytes
                    )
            block.wait_for_previous_kernel()
            block.allow_next_kernel()
            for stage, start in enumerate(ring):
                warp.copy_tokens(start, tokens, *locate_stage(stage))
                block.commit_copies()

            offsets = Local(2, I32)  # offsets of the stages to multiply and to fill
            offsets[0], offsets[1] = 0, stages.lookahead * stages.stage_bytes
            for iteration in loop(iteration_count):
                for phase in range(phase_count):
                    block.wait_for_copies(stages.lookahead - 1)
                    if tiling.wgmma_slice_count:
                        block.fence_async_proxy()
                    block.synchronize_threads()
                    read_stage, write_stage = (
                        block.shared + block.make_opaque(offset) for offset in offsets
                    )
                    lookahead_stage = locate_stage(phase + stages.lookahead, iteration)
                    warp.copy_weights(write_stage, *lookahead_stage)
                    warp.copy_tokens(write_stage, tokens, *lookahead_stage)
                    block.commit_copies()
                    warp.multiply_stage(read_stage, phase)
                    advanced = [offset + stages.stage_bytes for offset in offsets]
                    offsets.assign([where(offset < ring_bytes, offset, 0) for offset in advanced])

            warp.reduce_sums()
            with when(warp.column_warp.equals(0)):
                split_out = Pointer(out) + 4 * split * slot_count * row_count
                tile_scales = Pointer(token_scales) + 4 * tiling.tokens_per_tile * token_tile
                warp.store_sums(split_out, row_count, tile, tile_scales)

    return multiply_tiles
