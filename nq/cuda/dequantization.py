"""The kernel that decodes a block format to a dense array. A thread takes one block."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import batched, chain

import numpy as np

from nq.blocks.format import K_TILE, Format
from nq.cuda.intrinsics import SIMULATED, WARP
from nq.cuda.jit import Kernel, cache_kernel, define_block_kernel
from nq.cuda.panels import PIECE_BYTES, PanelBlock, locate_block
from nq.cuda.thread_block import ThreadBlock
from nq.kernels.decode import decode_weights
from nq.kernels.floats import narrow_saturating
from nq.kernels.lanes import F32, I32, I64, Value, from_lanes, minimum, when, where
from nq.kernels.memory import Pointer

THREAD_COUNT = 32 if SIMULATED else 256
LINE_PIECES = 8  # in a cache line
# A thread's shared memory. The extra piece holds its address, and avoids bank conflicts.
SLOT_BYTES = PIECE_BYTES * (LINE_PIECES + 1)


def _store_coalesced(block: ThreadBlock, address: Value, pieces: list[Value]) -> None:
    """Store each thread's consecutive `pieces` at its `address`, unless that is 0.

    They pass through shared memory, so that neighbouring threads store neighbouring pieces.
    """
    piece_count, thread_slot = len(pieces), block.shared + block.thread * SLOT_BYTES
    for index, piece in enumerate([*pieces, address]):
        (thread_slot + PIECE_BYTES * index).store(piece)
    block.synchronize_warp()
    offset = PIECE_BYTES * (block.lane % piece_count)
    for iteration in range(piece_count):
        slot = (
            block.shared
            + (block.warp * WARP + (iteration * WARP + block.lane) // piece_count) * SLOT_BYTES
        )
        with when((out := (slot + PIECE_BYTES * piece_count).load(I64)) > 0):
            (Pointer(out) + offset).store((slot + offset).load(I32, 4))
    block.synchronize_warp()


@cache_kernel
def build_dequantize_kernel(format: Format, dtype: np.dtype, is_normalized: bool = False) -> Kernel:
    """`out` is contiguous and 16-byte aligned. `is_normalized` applies each row's normalizer."""

    @define_block_kernel(THREAD_COUNT, THREAD_COUNT * SLOT_BYTES)
    def dequantize_blocks(
        block: ThreadBlock,
        item_count: Value,  # unused: excess threads have `row >= row_count`
        row_count: Value,
        block_count: Value,
        matrix: Value,
        out: Value,
        normalizers: Value,
    ) -> None:
        row, index = locate_block(block.index * THREAD_COUNT + block.thread.to(I64), block_count)
        source_row = minimum(row, row_count - 1)
        block.cache_codebook(format)
        block.wait_for_previous_kernel()
        block.allow_next_kernel()
        stored = PanelBlock(format, matrix, block_count, source_row, index).load_decoder()
        values: Iterator[Value] = chain.from_iterable(
            decode_weights(stored.get_fragment(i)) for i in range(format.block_size // K_TILE)
        )
        if is_normalized:
            normalizer = (Pointer(normalizers) + 4 * source_row).load(F32)
            values = (value * normalizer for value in values)
        elements = (narrow_saturating(value, dtype) for value in values)
        pieces = map(from_lanes, batched(elements, PIECE_BYTES // dtype.itemsize))
        start = out + (row * block_count + index) * (format.block_size * dtype.itemsize)
        for line_index, line in enumerate(batched(pieces, LINE_PIECES)):
            address = start + line_index * LINE_PIECES * PIECE_BYTES
            _store_coalesced(block, where(row < row_count, address, 0), list(line))

    return dequantize_blocks
