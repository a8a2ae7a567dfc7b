"""The kernel that prepares activations for the matmul: as int8 activation blocks, or as float32.

Tokens are grouped by matmul tile. Within a tile, all tokens' data for one K tile is adjacent, so
the matmul reads one sequential stream. A partial last tile repeats its last token.

An outlier would coarsen the scale of its whole K tile, so it is zero in that K tile's block and is
stored in a second one. LLM.int8() also separates outliers, but by column and in float16. A tile's
blocks are followed by a header with the number of K tiles that hold any token's outliers, and then
by an entry for each, in order: a header with the K tile's index, and every token's second block.
A token with no outlier there adds exactly zero, so its result does not depend on other tokens.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from nq.blocks.arithmetic import divide_up
from nq.blocks.format import K_TILE
from nq.cpu.activation_blocks import quantize_k_tiles
from nq.cpu.isa import get_host_isa
from nq.cpu.jit import kernel, staged
from nq.cpu.vectors import CACHE_LINE, iterate_vectors
from nq.kernels.activations import ActivationBlock, get_activation_block_bytes
from nq.kernels.floats import get_storage_type, widen
from nq.kernels.lanes import I32, I64, Value, loop, maximum, minimum, where
from nq.kernels.memory import Local, Pointer, load_row_index

# An outlier exceeds the geometric mean of its token's nonzero K tile maxima by this power of two.
# About 0.3% of K tiles hold one in language models, and an eighth of the inputs of GPT-2's head.
OUTLIER_EXPONENT = 4
LOGARITHM_FRACTION_BITS = 3
HEADER_BYTES = 16  # keeps activation blocks aligned


class Segment(NamedTuple):
    """A range of K tiles whose prepared activations are consecutive."""

    blocks: slice  # indices of weight blocks
    k_tiles: slice  # within each block
    origin: Pointer  # the address that the row's K tile 0 would have


def compute_token_bytes(block: ActivationBlock | None, k_tile_count: int) -> int:
    """Return the bytes per token of a tile's buffer, with an outlier entry for every K tile."""
    byte_count = k_tile_count * get_activation_block_bytes(block)
    return 2 * byte_count + (k_tile_count + 1) * HEADER_BYTES if block else byte_count


def compute_scratch_bytes(tokens_per_tile: int, k_tile_count: int) -> int:
    """Return the scratch that the `compile_prepare` task needs per thread, in whole cache lines."""
    return divide_up(4 * tokens_per_tile * (k_tile_count + 1), CACHE_LINE) * CACHE_LINE


def iterate_segments(
    activation_block: ActivationBlock | None,
    start: Pointer,
    tokens_per_tile: int,
    block_count: Value,
    k_tiles_per_block: int,
) -> Iterator[Segment]:
    """Yield the whole row, then each outlier entry, from a run-time loop that is emitted once.

    For one token the row is emitted separately, because constant bounds make a matvec faster.
    """
    is_row_separate = not activation_block or tokens_per_tile == 1
    if is_row_separate:
        yield Segment(slice(0, block_count), slice(0, k_tiles_per_block), start)
    if not activation_block:
        return
    stride = tokens_per_tile * get_activation_block_bytes(activation_block)
    header_offset = block_count * (k_tiles_per_block * stride)
    for index in loop((start + header_offset).load(I32).to(I64) + 1, int(is_row_separate)):
        is_entry = index > 0
        data_offset = header_offset + HEADER_BYTES + index * (HEADER_BYTES + stride) - stride
        k_tile = where(is_entry, (start + (data_offset - HEADER_BYTES)).load(I32).to(I64), 0)
        block, first = k_tile // k_tiles_per_block, k_tile % k_tiles_per_block
        yield Segment(
            slice(block, where(is_entry, block + 1, block_count)),
            slice(first, where(is_entry, first + 1, k_tiles_per_block)),
            start + where(is_entry, data_offset - k_tile * stride, 0),
        )


@staged
def _load_word(address: Value) -> Value:
    return Pointer(address).load(I32)


@staged
def _store_word(address: Value, value: Value) -> None:
    Pointer(address).store(value.to(I32))


@staged
def _store_threshold(maxima: Value, k_tile_count: Value) -> Value:
    """Append a token's outlier threshold to its `maxima`, and return whether any exceeds it."""
    statistics = Local(3, I32, fill=0)  # the sum of logarithms, nonzero count and maximum
    shift = 23 - LOGARITHM_FRACTION_BITS
    for k_tile, valid_count in iterate_vectors(k_tile_count):
        bits = (Pointer(maxima) + 4 * k_tile).load(I32, get_host_isa().lane_count, valid_count)
        statistics[0] += bits >> shift  # a float's bits approximate its logarithm
        statistics[1] += minimum(bits, 1)
        statistics[2] = maximum(statistics[2], bits)
    total, nonzero_count = statistics[0].reduce("add"), statistics[1].reduce("add")
    logarithm = total // maximum(nonzero_count, 1) + (OUTLIER_EXPONENT << LOGARITHM_FRACTION_BITS)
    threshold = minimum(logarithm, 255 << LOGARITHM_FRACTION_BITS) << shift
    (Pointer(maxima) + 4 * k_tile_count).store(threshold)
    return statistics[2].reduce("umax") > threshold


@kernel
def compile_prepare(block: ActivationBlock | None, dtype: np.dtype) -> Callable[..., None]:
    """Compile the task that converts `dtype` activations to `block`, or to float32 if it is None.

    `source_rows`, unless it is zero, points to each token's row index in `x`. For each token of a
    tile, the scratch holds each K tile's largest magnitude, then the outlier threshold, as the
    bits of float32.
    """
    out_bytes, input_bytes = get_activation_block_bytes(block), K_TILE * dtype.itemsize
    k_tiles_per_block, is_quantized = block.size // K_TILE if block else 1, block is not None

    def load_k_tiles(source: Value, count: int) -> list[Value]:
        starts = (Pointer(source) + k_tile * input_bytes for k_tile in range(count))
        return [widen(start.load(get_storage_type(dtype), K_TILE), dtype) for start in starts]

    def is_outlier(values: Value, threshold: Value) -> Value:
        return abs(values).view(I32) > threshold.to(I32)

    @staged
    def locate_token(x: Value, source_rows: Value, token: Value, k_tile_count: Value) -> Value:
        return x + load_row_index(source_rows, token) * k_tile_count * input_bytes

    @staged
    def write_block(source: Value, out: Value, stride: Value, maxima: Value) -> None:
        k_tiles = load_k_tiles(source, k_tiles_per_block)
        if block:
            Pointer(maxima).store(quantize_k_tiles(block, k_tiles, Pointer(out), stride))
        else:
            Pointer(out).store(k_tiles[0])

    @staged
    def write_inliers(source: Value, out: Value, stride: Value, threshold: Value) -> None:
        if block:
            k_tiles = load_k_tiles(source, k_tiles_per_block)
            inliers = [where(is_outlier(values, threshold), 0.0, values) for values in k_tiles]
            quantize_k_tiles(block, inliers, Pointer(out), stride)

    @staged
    def write_outliers(source: Value, out: Value, threshold: Value) -> None:
        if block:
            (values,) = load_k_tiles(source, 1)
            outliers = where(is_outlier(values, threshold), values, 0.0)
            quantize_k_tiles(block, [outliers], Pointer(out), 0)

    def prepare_tokens(
        task_index: int,
        scratch: int,
        tokens_per_task: int,
        tokens_per_tile: int,
        token_count: int,
        k_tile_count: int,
        x: int,
        source_rows: int,
        out: int,
        token_bytes: int,
    ) -> None:
        stride, scratch_stride = tokens_per_tile * out_bytes, 4 * (k_tile_count + 1)
        scratch_end, last_token = scratch + tokens_per_tile * scratch_stride, token_count - 1
        stop_token = min(token_count, (task_index + 1) * tokens_per_task)
        for first_token in range(task_index * tokens_per_task, stop_token, tokens_per_tile):
            tile_out, has_outliers = out + first_token * token_bytes, False
            for t in range(tokens_per_tile):
                token = min(first_token + t, last_token)
                source = locate_token(x, source_rows, token, k_tile_count)
                token_out, maxima = tile_out + t * out_bytes, scratch + t * scratch_stride
                for k in range(0, k_tile_count, k_tiles_per_block):
                    addresses = source + k * input_bytes, token_out + k * stride
                    write_block(*addresses, stride, maxima + 4 * k)
                if not is_quantized or not _store_threshold(maxima, k_tile_count):
                    continue
                has_outliers, threshold = True, _load_word(maxima + 4 * k_tile_count)
                next_block_start = 0
                for k in range(k_tile_count):
                    if _load_word(maxima + 4 * k) > threshold and k >= next_block_start:
                        start = k - k % k_tiles_per_block
                        addresses = source + start * input_bytes, token_out + start * stride
                        write_inliers(*addresses, stride, threshold)
                        next_block_start = start + k_tiles_per_block
            if not is_quantized:
                continue

            header, entry_count = tile_out + k_tile_count * stride, 0
            for k in range(k_tile_count if has_outliers else 0):
                needs_entry = False
                for maxima in range(scratch, scratch_end, scratch_stride):
                    threshold = _load_word(maxima + 4 * k_tile_count)
                    needs_entry |= _load_word(maxima + 4 * k) > threshold
                if not needs_entry:
                    continue
                entry = header + HEADER_BYTES + entry_count * (HEADER_BYTES + stride)
                entry_count += 1
                _store_word(entry, k)
                for t in range(tokens_per_tile):
                    token = min(first_token + t, last_token)
                    source = locate_token(x, source_rows, token, k_tile_count)
                    threshold = _load_word(scratch + t * scratch_stride + 4 * k_tile_count)
                    token_out = entry + HEADER_BYTES + t * out_bytes
                    write_outliers(source + k * input_bytes, token_out, threshold)
            _store_word(header, entry_count)

    return prepare_tokens
