"""The product kernels that need no tensor cores: `dp4a`, and float32 arithmetic.

They run for single tokens, for `act="float32"`, before sm_80, and in `nq.cuda.verification`.
Thread blocks are numbered by rows, then by tile of tokens.
"""

from __future__ import annotations

from functools import cache, partial
from operator import add, or_
from typing import NamedTuple

import numpy as np

from nq.blocks.arithmetic import divide_up
from nq.blocks.format import K_TILE, Format
from nq.cuda.activations import count_token_bytes
from nq.cuda.intrinsics import ISA, SIMULATED, WARP
from nq.cuda.jit import Kernel, cache_kernel, define_block_kernel
from nq.cuda.panels import PANEL_ROWS, PanelBlock
from nq.cuda.routing import TokenTile
from nq.cuda.thread_block import ThreadBlock
from nq.kernels import dense
from nq.kernels.activations import ActivationBlock, get_activation_block_bytes
from nq.kernels.floats import get_storage_type, widen
from nq.kernels.lanes import (
    F32,
    I64,
    Value,
    fma,
    loop,
    maximum,
    minimum,
    reduce_pairwise,
    when,
    where,
)
from nq.kernels.memory import Local, Pointer
from nq.kernels.tile import TileOperands, add_float_block, add_int8_block, make_activation_reader

WARP_COUNT = 2 if SIMULATED else 8  # the simulator starts a Python thread for each CUDA thread
THREAD_COUNT = WARP_COUNT * WARP
SLICE_COUNT = THREAD_COUNT // PANEL_ROWS
BYTES_IN_FLIGHT = 64  # the minimum that a thread loads before it uses any


class RowSlice(NamedTuple):
    """One thread's part of a row: every `SLICE_COUNT`-th block, from `first_block`."""

    format: Format
    matrix: Value
    block_count: Value
    row: Value
    first_block: Value

    def multiply_tokens(
        self, activation_block: ActivationBlock | None, tokens: list[Pointer]
    ) -> Local:
        """Return the dot product with each of `tokens`: float32 if `activation_block` is None."""
        format, block_count, totals = self.format, self.block_count, Local(len(tokens), fill=0)
        add_block = add_int8_block if activation_block else add_float_block
        load_operands = partial(self._load_operands, activation_block, tokens)
        unroll_count = divide_up(BYTES_IN_FLIGHT, format.block_bytes) if activation_block else 1
        unrolled_stop = block_count - block_count % (unroll_count * SLICE_COUNT) * (
            unroll_count > 1
        )
        for index in loop(unrolled_stop, self.first_block, unroll_count * SLICE_COUNT):
            for operands in [load_operands(index + i * SLICE_COUNT) for i in range(unroll_count)]:
                add_block(totals, format, operands)
        if unroll_count > 1:
            for index in loop(block_count, unrolled_stop + self.first_block, SLICE_COUNT):
                add_block(totals, format, load_operands(index))
        return totals

    def add_residuals(
        self, activation_block: ActivationBlock, tokens: list[Pointer], totals: Local
    ) -> None:
        """Multiply the blocks in which a token has an outlier again, by its residuals."""
        size = get_activation_block_bytes(activation_block)
        block_bytes = self.format.block_size // K_TILE * size
        residuals = [token + self.block_count * block_bytes for token in tokens]
        thresholds = [(start + self.block_count * block_bytes).load(F32) for start in residuals]
        with when(reduce_pairwise(minimum, thresholds) < np.inf):
            for index in loop(self.block_count, self.first_block, SLICE_COUNT):
                has_outliers = []
                for token, threshold in zip(tokens, thresholds, strict=True):
                    start = token + index * block_bytes + activation_block.scale_offset
                    scales = [(start + offset).load(F32) for offset in range(0, block_bytes, size)]
                    has_outliers.append(reduce_pairwise(maximum, scales) >= threshold)
                with when(reduce_pairwise(or_, has_outliers)):
                    products = Local(len(tokens), fill=0)
                    operands = self._load_operands(activation_block, residuals, index)
                    add_int8_block(products, self.format, operands)
                    for position, has_outlier in enumerate(has_outliers):
                        totals[position] += where(has_outlier, products[position], 0)

    def _load_operands(
        self, activation_block: ActivationBlock | None, tokens: list[Pointer], index: Value
    ) -> TileOperands:
        k_tile_count = self.format.block_size // K_TILE
        size = get_activation_block_bytes(activation_block)
        block = PanelBlock(self.format, self.matrix, self.block_count, self.row, index)
        decoder, starts = block.load_decoder(), [t + index * (k_tile_count * size) for t in tokens]
        return TileOperands(
            range(k_tile_count),
            lambda k_tile: [decoder.get_fragment(k_tile)],
            cache(lambda k_tile: [make_activation_reader(s + k_tile * size) for s in starts]),
        )


@cache_kernel
def build_block_product_kernel(
    format: Format, tokens_per_tile: int, float_activations: bool
) -> Kernel:
    """A thread block takes 16 rows; its threads are those rows by several slices of the columns."""
    activation_block = None if float_activations else ActivationBlock.from_format(format, ISA)
    token_sum_bytes = 4 * WARP_COUNT * PANEL_ROWS

    @define_block_kernel(THREAD_COUNT, tokens_per_tile * token_sum_bytes)
    def multiply_panels(
        block: ThreadBlock,
        prepared: Value,
        routes: Value,
        out: Value,
        matrix: Value,
        slot_count: Value,
        tile_count: Value,
        row_count: Value,
        block_count: Value,
        prefetch_bytes: Value,  # bytes to prefetch per panel
    ) -> None:
        thread, tile_index = block.thread.to(I64), block.index % tile_count
        first_row, slice_index = block.index // tile_count * PANEL_ROWS, thread // PANEL_ROWS
        with when(thread.equals(0) & (prefetch_bytes > 0)):
            panel = Pointer(matrix) + first_row * block_count * format.block_bytes
            block.prefetch_to_l2(panel, prefetch_bytes)
        block.cache_codebook(format)
        block.wait_for_previous_kernel()
        block.allow_next_kernel()
        tile = TokenTile(routes, tile_index, tokens_per_tile, slot_count)
        with when((expert := tile.load_expert()) >= 0):
            token_bytes = count_token_bytes(
                activation_block, block_count * (format.block_size // K_TILE)
            )
            first_token = Pointer(prepared) + tile_index * tokens_per_tile * token_bytes
            tokens = [first_token] + [
                first_token + where(tile.load_slot(position) >= 0, position * token_bytes, 0)
                for position in range(1, tokens_per_tile)
            ]
            row = first_row + thread % PANEL_ROWS
            stored_row = expert * row_count + minimum(row, row_count - 1)
            row_slice = RowSlice(format, matrix, block_count, stored_row, slice_index)
            totals = row_slice.multiply_tokens(activation_block, tokens)
            if activation_block:
                row_slice.add_residuals(activation_block, tokens, totals)

            sums = block.shared + 4 * (block.thread % PANEL_ROWS)
            for position, total in enumerate(totals):
                warp_sum = sums + 4 * PANEL_ROWS * block.warp + position * token_sum_bytes
                warp_sum.store(total + block.shuffle_xor(total, PANEL_ROWS))
            block.synchronize_threads()
            for index in loop(tokens_per_tile, slice_index, SLICE_COUNT):
                with when(((slot := tile.load_slot(index)) >= 0) & (row < row_count)):
                    start = sums + index * token_sum_bytes
                    parts = [
                        (start + 4 * PANEL_ROWS * warp).load(F32) for warp in range(WARP_COUNT)
                    ]
                    (Pointer(out) + 4 * (slot * row_count + row)).store(reduce_pairwise(add, parts))

    return multiply_panels


@cache_kernel
def build_dense_product_kernel(dtype: np.dtype, x_dtype: np.dtype, tokens_per_tile: int) -> Kernel:
    """A warp takes one row of dense or int8 weights, with any strides."""

    @define_block_kernel(THREAD_COUNT)
    def multiply_rows(
        block: ThreadBlock,
        x: Value,
        routes: Value,
        out: Value,
        matrix: Value,
        scale: Value,
        zero_point: Value,
        slot_count: Value,
        tile_count: Value,
        row_count: Value,
        column_count: Value,
        expert_stride: Value,
        row_stride: Value,
        column_stride: Value,
        x_row_stride: Value,
        x_column_stride: Value,
        slots_per_row: Value,
    ) -> None:
        row = block.index // tile_count * WARP_COUNT + block.warp.to(I64)
        block.wait_for_previous_kernel()
        block.allow_next_kernel()
        tile = TokenTile(routes, block.index % tile_count, tokens_per_tile, slot_count)
        with when(((expert := tile.load_expert()) >= 0) & (row < row_count)):
            weights = Pointer(matrix) + expert * expert_stride + row * row_stride
            slots = [tile.load_slot(position) for position in range(tokens_per_tile)]
            tokens = [
                Pointer(x) + maximum(slot, 0) // slots_per_row * x_row_stride for slot in slots
            ]
            totals = Local(tokens_per_tile, fill=0)
            for column in loop(column_count, block.lane.to(I64), WARP):
                stored = (weights + column * column_stride).load(get_storage_type(dtype))
                weight = dense.decode_unscaled(stored, dtype, zero_point)
                for position, token in enumerate(tokens):
                    activation = (token + column * x_column_stride).load(get_storage_type(x_dtype))
                    totals[position] = fma(weight, widen(activation, x_dtype), totals[position])
            for slot, total in zip(slots, totals, strict=True):
                total = block.reduce_in_warp(add, total * dense.as_scale(scale))
                with when(block.lane.equals(0) & (slot >= 0)):
                    (Pointer(out) + 4 * (slot * row_count + row)).store(total)

    return multiply_rows
