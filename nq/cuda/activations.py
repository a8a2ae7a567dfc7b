"""Converting activations to int8 activation blocks, or to float32, for `nq.cuda.tiles`.

An outlier raises its block's scale, so the other values in that block lose precision. A token's
blocks are therefore followed by blocks of their rounding residuals, and then by a threshold: the
blocks whose scale reaches it have an outlier, and need those. It is infinite if none does.
"""

from __future__ import annotations

from operator import add

import numpy as np

from nq.blocks.format import K_TILE
from nq.cuda.intrinsics import SIMULATED, WARP
from nq.cuda.jit import Kernel, cache_kernel, define_block_kernel
from nq.cuda.routing import TokenTile
from nq.cuda.thread_block import ThreadBlock
from nq.kernels.activations import ActivationBlock, compute_absmax_bits, get_activation_block_bytes
from nq.kernels.floats import get_storage_type, widen
from nq.kernels.lanes import (
    F32,
    I32,
    I64,
    Value,
    fma,
    from_lanes,
    loop,
    maximum,
    pack_quad,
    where,
)
from nq.kernels.memory import Local, Pointer

THREAD_COUNT = 32 if SIMULATED else 256
OUTLIER_EXPONENT = 4  # log2 of an outlier's ratio to the geometric mean of the blocks' maxima
THRESHOLD_BYTES = 16


def count_token_bytes[Number: (int, Value)](
    activation_block: ActivationBlock | None, k_tile_count: Number
) -> Number:
    size = k_tile_count * get_activation_block_bytes(activation_block)
    return size if activation_block is None else 2 * size + THRESHOLD_BYTES


def _store_words(out: Pointer, words: list[Value]) -> None:
    for index in range(0, len(words), 4):
        (out + 4 * index).store(from_lanes(words[index : index + 4]))


def _store_activation_block(
    activation_block: ActivationBlock, values: list[Value], out: Pointer
) -> list[Value]:
    """Quantize `values` into the block at `out`, and return their residuals."""
    codes = activation_block.quantize(values, compute_absmax_bits(values), out)
    _store_words(
        out, [pack_quad([c & 0xFF for c in codes[i : i + 4]]) for i in range(0, K_TILE, 4)]
    )
    scale = -(out + activation_block.scale_offset).load(F32)
    return [fma(code.to(F32), scale, value) for code, value in zip(codes, values, strict=True)]


@cache_kernel
def build_prepare_kernel(
    activation_block: ActivationBlock | None, dtype: np.dtype, tokens_per_tile: int
) -> Kernel:
    """A thread block takes one position of a tile of tokens, and a thread one K tile at a time."""
    size = get_activation_block_bytes(activation_block)

    @define_block_kernel(THREAD_COUNT, 3 * 4 * THREAD_COUNT // WARP)
    def prepare_tokens(
        block: ThreadBlock,
        x: Value,
        prepared: Value,
        routes: Value,
        row_stride: Value,
        column_stride: Value,
        k_tile_count: Value,
        slot_count: Value,
        slots_per_row: Value,
    ) -> None:
        tile = TokenTile(routes, block.index // tokens_per_tile, tokens_per_tile, slot_count)
        out = Pointer(prepared) + block.index * count_token_bytes(activation_block, k_tile_count)
        block.allow_next_kernel()
        block.wait_for_previous_kernel()
        slot = tile.load_slot(block.index % tokens_per_tile)
        row = Pointer(x) + slot // slots_per_row * row_stride
        exponent_statistics = Local(3, I32, fill=0)  # sum, count and maximum, over nonzero blocks
        for k_tile in loop(where(slot >= 0, k_tile_count, 0), block.thread.to(I64), THREAD_COUNT):
            starts = (row + (k_tile * K_TILE + i) * column_stride for i in range(K_TILE))
            values = [widen(start.load(get_storage_type(dtype)), dtype) for start in starts]
            if activation_block is None:
                _store_words(out + k_tile * size, values)
                continue
            residual = _store_activation_block(activation_block, values, out + k_tile * size)
            _store_activation_block(
                activation_block, residual, out + (k_tile_count + k_tile) * size
            )
            exponent = compute_absmax_bits(values) >> 21  # in quarters
            total, count, max_exponent = exponent_statistics
            is_nonzero = (exponent > 0).to(I32, signed=False)
            exponent_statistics.assign(
                [total + exponent, count + is_nonzero, maximum(max_exponent, exponent)]
            )
        if activation_block:
            total, count, max_exponent = block.reduce_in_block(
                (add, add, maximum), list(exponent_statistics)
            )
            min_outlier_exponent = total // maximum(count, 1) + (4 * OUTLIER_EXPONENT + 1)
            threshold = (min_outlier_exponent << 21).view(F32) * (1 / 127)
            has_outlier = max_exponent >= min_outlier_exponent
            (out + 2 * k_tile_count * size).store(where(has_outlier, threshold, np.inf))

    return prepare_tokens
