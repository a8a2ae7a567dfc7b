"""The small kernels around a tensor-core product: preparing operands, and adding partial sums.

Packed activations are ordered by token tile, K tile, term, group of 8 tokens, pair of the K tile,
token and `lane_in_row` (see `nq.cuda.fragments`). So each pair of a group is one 8 x 8 matrix, and
the matrices are in the order of use. The positions of absent tokens are left uninitialized.
"""

from __future__ import annotations

import numpy as np

from nq.blocks.arithmetic import divide_up
from nq.blocks.format import K_TILE, Format
from nq.cuda.fragments import (
    K_TILE_COLUMNS,
    LANES_PER_ROW,
    compute_normalizer,
    invert_power_of_two,
    split_pair,
)
from nq.cuda.intrinsics import SIMULATED, WARP
from nq.cuda.jit import Kernel, cache_kernel, define_block_kernel, define_parallel_kernel
from nq.cuda.panels import PanelBlock
from nq.cuda.routing import TokenTile
from nq.cuda.thread_block import MATRIX_BYTES, ThreadBlock
from nq.kernels.activations import compute_absmax_bits
from nq.kernels.floats import get_storage_type, widen
from nq.kernels.lanes import F32, I32, I64, Value, from_lanes, loop, maximum, minimum, when, where
from nq.kernels.memory import Local, Pointer

GROUP_TOKENS = 8
K_TILE_PAIRS = K_TILE // 2
GROUP_BYTES = K_TILE_PAIRS * MATRIX_BYTES  # one K tile of a group of tokens
THREAD_COUNT = 64 if SIMULATED else 256
PAIRS_IN_FLIGHT = 4  # pairs that a thread loads per lane of a row before using any


@cache_kernel
def build_pack_kernel(
    dtype: np.dtype, block_size: int, element: str, term_count: int, tokens_per_tile: int
) -> Kernel:
    """A thread block takes one token, normalizes it and stores the inverse factor in `scales`.

    With tiles of one token and blocks of two columns, the result is an ordinary matrix.
    """
    term_bytes = tokens_per_tile * 2 * K_TILE_COLUMNS
    pair_bytes = min(tokens_per_tile, GROUP_TOKENS) * 16
    chunk_pair_count = PAIRS_IN_FLIGHT * THREAD_COUNT

    @define_block_kernel(THREAD_COUNT, 4 * THREAD_COUNT // WARP, max_registers=64)
    def pack_tokens(
        block: ThreadBlock,
        x: Value,
        packed: Value,
        scales: Value,
        routes: Value,
        row_stride: Value,
        column_stride: Value,
        column_count: Value,
        k_tile_count: Value,
        slot_count: Value,
        slots_per_row: Value,
    ) -> None:
        def load_chunk(first_pair: Value) -> list[Value]:
            values = []
            for pair in range(0, chunk_pair_count, THREAD_COUNT):
                index = 2 * (first_pair + pair)
                first = index // block_size * (LANES_PER_ROW * block_size) + index % block_size
                for lane_in_row, half in np.ndindex(LANES_PER_ROW, 2):
                    column = first + (lane_in_row * block_size + half)
                    address = row + minimum(column, last_column) * column_stride
                    value = widen(address.load(get_storage_type(dtype)), dtype)
                    values.append(where(column <= last_column, value, 0))
            return values

        def store_chunk(first_pair: Value, values: list[Value]) -> None:
            normalized = iter([value * normalizer for value in values])
            for offset in range(0, chunk_pair_count, THREAD_COUNT):
                pair = first_pair + offset
                lane_terms = [
                    split_pair(next(normalized), next(normalized), element, term_count)
                    for _ in range(LANES_PER_ROW)
                ]
                with when(pair < pair_count):
                    k_tile_offset = pair // K_TILE_PAIRS * (term_count * term_bytes)
                    start = target + (k_tile_offset + pair % K_TILE_PAIRS * pair_bytes)
                    for term, words in enumerate(zip(*lane_terms, strict=True)):
                        (start + term * term_bytes).store(from_lanes(words))

        block.allow_next_kernel()
        tile, position = block.index // tokens_per_tile, block.index % tokens_per_tile
        thread, last_column = block.thread.to(I64), column_count - 1
        pair_count = k_tile_count * K_TILE_PAIRS
        target = Pointer(packed) + tile * k_tile_count * (term_count * term_bytes)
        target += position // GROUP_TOKENS * GROUP_BYTES + position % GROUP_TOKENS * 16
        block.wait_for_previous_kernel()
        slot = TokenTile(routes, tile, tokens_per_tile, slot_count).load_slot(position)
        with when(slot >= 0):
            row = Pointer(x) + slot // slots_per_row * row_stride
            first_chunk = load_chunk(thread)  # kept in registers; the only chunk at most widths
            absmax_bits = Local(1, I32, fill=compute_absmax_bits(first_chunk))
            for first_pair in loop(pair_count, thread + chunk_pair_count, chunk_pair_count):
                absmax_bits[0] = maximum(
                    absmax_bits[0], compute_absmax_bits(load_chunk(first_pair))
                )
            normalizer = compute_normalizer(*block.reduce_in_block([maximum], list(absmax_bits)))
            (Pointer(scales) + 4 * block.index).store(invert_power_of_two(normalizer))
            store_chunk(thread, first_chunk)
            for first_pair in loop(pair_count, thread + chunk_pair_count, chunk_pair_count):
                store_chunk(first_pair, load_chunk(first_pair))

    return pack_tokens


def count_k_tiles(column_count: int, k_tiles_per_step: int) -> int:
    """Return the K tiles in a packed token, which is padded with zeros to whole steps."""
    return divide_up(column_count, k_tiles_per_step * K_TILE_COLUMNS) * k_tiles_per_step


@cache_kernel
def build_partial_sums_kernel() -> Kernel:
    """Add the results of the splits of a product in a fixed order; a thread takes one sum."""

    @define_block_kernel(THREAD_COUNT)
    def add_splits(
        block: ThreadBlock, size: Value, partials: Value, out: Value, split_count: Value
    ) -> None:
        index = block.index * THREAD_COUNT + block.thread.to(I64)
        block.allow_next_kernel()
        block.wait_for_previous_kernel()
        with when(index < size):
            total = Local(1, fill=0)
            for split in loop(split_count):
                total[0] += (Pointer(partials) + 4 * (split * size + index)).load(F32)
            (Pointer(out) + 4 * index).store(total[0])

    return add_splits


@cache_kernel
def build_rescale_kernel() -> Kernel:
    """Undo the normalizers of rows and tokens in a product. A thread block takes one token."""

    @define_block_kernel(THREAD_COUNT)
    def scale_product(
        block: ThreadBlock, out: Value, row_count: Value, scales: Value, normalizers: Value
    ) -> None:
        block.wait_for_previous_kernel()
        block.allow_next_kernel()
        token_scale = (Pointer(scales) + 4 * block.index).load(F32)
        start = Pointer(out) + 4 * block.index * row_count
        for first in loop(row_count, block.thread.to(I64), 8 * THREAD_COUNT):
            rows = [first + i * THREAD_COUNT for i in range(8)]
            results = []
            for row in (minimum(row, row_count - 1) for row in rows):
                row_scale = invert_power_of_two((Pointer(normalizers) + 4 * row).load(F32))
                results.append((start + 4 * row).load(F32) * (token_scale * row_scale))
            for row, result in zip(rows, results, strict=True):
                with when(row < row_count):
                    (start + 4 * row).store(result)

    return scale_product


@cache_kernel
def build_normalizers_kernel(format: Format) -> Kernel:
    """A thread takes one row, and bounds its weights by their scales and offsets."""
    max_level = max(map(abs, format.codes.levels))

    def compute_row_normalizer(row: Value, matrix: Value, block_count: Value, out: Value) -> None:
        absmax_bits = Local(1, I32, fill=0)
        for index in loop(block_count):
            block = PanelBlock(format, matrix, block_count, row, index).load_decoder()
            bounds = [
                abs(block.get_scale(i)) * max_level
                + (abs(block.get_offset(i)) if format.offset else 0)
                for i in range(0, format.block_size, format.group_size)
            ]
            absmax_bits[0] = maximum(absmax_bits[0], compute_absmax_bits(bounds))
        (Pointer(out) + 4 * row).store(compute_normalizer(absmax_bits[0]))

    return define_parallel_kernel(compute_row_normalizer)
