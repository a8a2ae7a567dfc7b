"""Decoding quantized blocks in staged code, with one block in each lane.

A block is decoded one K tile (32 consecutive weights) at a time, into a `WeightFragment`: quads of
unsigned levels, with their scales and offsets.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from nq.blocks.arithmetic import divide_up
from nq.blocks.codes import Grid, Table, Trits
from nq.blocks.fields import Bits, Field, Integer
from nq.blocks.format import K_TILE, Format
from nq.kernels.lanes import F32, I32, Value, multiply_add
from nq.kernels.layouts import Layout, WordReader, as_quad, get_fast_layout
from nq.kernels.memory import Local
from nq.kernels.scales import decode_field
from nq.kernels.target import BYTE_ONES, get_target


class WeightFragment(NamedTuple):
    """One K tile of one row in each lane. Each function takes a weight's index in the K tile."""

    format: Format
    get_quad: Callable[[int], Value]  # four weights' levels plus `format.zero`, a byte each
    get_scale: Callable[[int], Value]
    get_offset: Callable[[int], Value]  # only in formats that have one


def _list_code_quad_positions(format: Format, layout: Layout, k_tile: int) -> list[Bits]:
    """Return the bit positions of the code quads that `_bind_level_decoder` reads for `k_tile`."""
    codes, bit_positions = format.codes, layout.bit_positions[format.codes]
    if isinstance(codes, Trits):
        return [
            as_quad(bit_positions[byte : byte + 4])
            for byte, _ in codes.quads[8 * k_tile : 8 * k_tile + 8]
        ]
    k_tile_count = format.block_size // K_TILE
    quads = bit_positions.reshape(k_tile_count, -1, 4, codes.width)[k_tile]
    if not isinstance(codes, Grid):
        return [as_quad(quad) for quad in quads]
    modifier_positions = layout.bit_positions[codes.modifier]
    modifiers = modifier_positions.reshape(k_tile_count, -1, codes.modifier.width)[k_tile]
    halves = [as_quad(half) for quad in quads for half in (quad[:, :8], quad[:, 8:])]
    return [*halves, as_quad(np.broadcast_to(modifiers, (4, codes.modifier.width)))]


def list_k_tile_bits(format: Format, k_tile: int) -> Bits:
    """Return the positions, in the fast layout, of all the bits that decoding `k_tile` reads."""
    layout, k_tile_count = get_fast_layout(format), format.block_size // K_TILE
    parts = _list_code_quad_positions(format, layout, k_tile)
    for field in (format.scale, format.subscales, format.offset, format.suboffsets):
        if field:
            stop = divide_up((k_tile + 1) * field.count, k_tile_count)
            parts.append(layout.bit_positions[field][k_tile * field.count // k_tile_count : stop])
    positions = np.concatenate(parts, axis=None)
    return positions[positions >= 0]


def _bind_level_decoder(
    format: Format, read_code_quad: Callable[[int], Value]
) -> Callable[[int], Value]:
    """Return `WeightFragment.get_quad` for the K tile whose codes `read_code_quad` reads."""
    codes = format.codes
    if isinstance(codes, Table):
        unsigned = [level + format.zero for level in codes.levels]
        lookup_quad = get_target().bind_table_lookup(unsigned, read_code_quad)
        return lambda index: lookup_quad(index // 4)
    if isinstance(codes, Grid):
        index_quad_count = K_TILE // codes.entry_size // 4
        indices = [
            (read_code_quad(2 * i), read_code_quad(2 * i + 1)) for i in range(index_quad_count)
        ]
        modifiers = read_code_quad(2 * index_quad_count)
        if codes.modifier.width == 7:
            modifiers |= get_target().compute_parity(modifiers)
        lookup_quad = get_target().bind_grid_lookup(codes, format.zero, indices, modifiers)
        return lambda index: lookup_quad(index // 4)
    zero_adjustment = (
        (format.zero - int(codes.zero)) * BYTE_ONES if isinstance(codes, Integer) else 0
    )
    return lambda index: read_code_quad(index // 4) + zero_adjustment


class BlockDecoder:
    """Decodes one block per lane, in any layout. All indices are compile-time constants.

    `get_scale` and `get_offset` take the index of a weight in the block.
    """

    def __init__(self, format: Format, layout: Layout, read_word: WordReader) -> None:
        self.format, self._layout, self._read_word = format, layout, cache(read_word)
        self._get_entry, self._get_trit_decoder = cache(self._read_entry), cache(self._read_trits)

    def read_code_quad(self, k_tile: int, index: int) -> Value:
        if isinstance(self.format.codes, Trits):  # the digit index differs between K tiles
            byte, digit = self.format.codes.quads[8 * k_tile + index]
            return self._get_trit_decoder(byte)(digit)
        return self._layout.read(
            self._read_word, _list_code_quad_positions(self.format, self._layout, k_tile)[index]
        )

    def get_scale(self, index: int) -> Value:
        return self._read_product(index, self.format.scale, self.format.subscales)

    def get_offset(self, index: int) -> Value:
        assert self.format.offset
        return self._read_product(index, self.format.offset, self.format.suboffsets)

    def get_fragment(self, k_tile: int) -> WeightFragment:
        return WeightFragment(
            self.format,
            _bind_level_decoder(self.format, partial(self.read_code_quad, k_tile)),
            lambda index: self.get_scale(k_tile * K_TILE + index),
            lambda index: self.get_offset(k_tile * K_TILE + index),
        )

    def _read_product(self, index: int, factor: Field, subfactor: Field | None) -> Value:
        def read_factor(field: Field) -> Value:
            return self._get_entry(field, index * field.count // self.format.block_size)

        return read_factor(factor) * read_factor(subfactor) if subfactor else read_factor(factor)

    def _read_entry(self, field: Field, entry: int) -> Value:
        return decode_field(
            field, self._layout.read(self._read_word, self._layout.bit_positions[field][entry])
        )

    def _read_trits(self, byte: int) -> Callable[[int], Value]:
        bit_positions = self._layout.bit_positions[self.format.codes][byte : byte + 4]
        return get_target().bind_trit_decoder(
            self._layout.read(self._read_word, as_quad(bit_positions))
        )


class LoopedBlockDecoder:
    """Decodes a block in the fast layout with a run-time K tile index, which keeps code small.

    Code quads at a constant word stride between K tiles are read on demand. The other quads, and
    the scales and offsets, are decoded into local arrays by the constructor.
    """

    def __init__(self, format: Format, read_word: Callable[[Value | int, int], Value]) -> None:
        self.format, self._read_word, self._layout = format, read_word, get_fast_layout(format)
        block, k_tiles = (
            BlockDecoder(format, self._layout, partial(read_word, 0)),
            range(format.block_size // K_TILE),
        )
        self._code_positions = np.array(
            [_list_code_quad_positions(format, self._layout, k_tile) for k_tile in k_tiles]
        )
        self._strides = [
            _find_word_stride(bit_positions)
            for bit_positions in self._code_positions.swapaxes(0, 1)
        ]
        if isinstance(format.codes, Trits):
            self._strides = [None] * len(self._strides)
        self._predecoded = {
            i: Local(len(k_tiles), I32) for i, stride in enumerate(self._strides) if stride is None
        }
        for k_tile, (index, predecoded) in itertools.product(k_tiles, self._predecoded.items()):
            predecoded[k_tile] = block.read_code_quad(k_tile, index)
        self._scales, self._offsets = (
            Local(format.block_size // format.scale_stride) for _ in range(2)
        )
        for scale_index, index in enumerate(range(0, format.block_size, format.scale_stride)):
            self._scales[scale_index] = block.get_scale(index)
            if format.offset:
                self._offsets[scale_index] = block.get_offset(index)

    def get_fragment(self, k_tile: Value) -> WeightFragment:
        format, scales_per_k_tile = self.format, K_TILE // self.format.scale_stride
        read_word = cache(lambda stride, index: self._read_word(k_tile * stride, index))

        def read_code_quad(index: int) -> Value:
            if index in self._predecoded:
                return self._predecoded[index][k_tile]
            return self._layout.read(
                partial(read_word, self._strides[index]), self._code_positions[0, index]
            )

        return WeightFragment(
            format,
            _bind_level_decoder(format, read_code_quad),
            lambda index: self._scales[k_tile * scales_per_k_tile + index // format.scale_stride],
            lambda index: self._offsets[k_tile * scales_per_k_tile + index // format.scale_stride],
        )


def _find_word_stride(bit_positions: Bits) -> int | None:
    """Return the distance in words between consecutive K tiles' bits, or None if not constant."""
    distances = np.unique(np.diff(bit_positions, axis=0)[:, bit_positions[0] >= 0]).tolist() or [0]
    return distances[0] // 32 if len(distances) == 1 and distances[0] % 32 == 0 else None


def decode_weight(format: Format, code: Value, scale: Value, offset: Value | None = None) -> Value:
    """Return the float32 weight per lane, bit-identical to ggml's: it is rounded at most once."""
    level = (code - format.zero).to(F32)
    return level * scale if offset is None else multiply_add(level, scale, offset)


def decode_weights(fragment: WeightFragment) -> Iterator[Value]:
    """Yield the K_TILE float32 weights of `fragment`, in order."""
    for index in range(0, K_TILE, 4):
        quad, scale = fragment.get_quad(index), fragment.get_scale(index)
        offset = fragment.get_offset(index) if fragment.format.offset else None
        for byte in range(4):
            yield decode_weight(fragment.format, quad >> 8 * byte & 0xFF, scale, offset)
