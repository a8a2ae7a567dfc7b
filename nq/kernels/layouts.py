"""Layouts, which assign a format's fields to bits of 32-bit words, and conversion between them.

The ggml layout is the one in files, the fast layout is what matrix products read, and the unpacked
layout is what the quantizer writes. Bit positions are resolved at compile time.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from math import gcd
from operator import or_

import numpy as np

from nq.blocks.arithmetic import divide_up
from nq.blocks.codes import Grid
from nq.blocks.fields import Bits, Field, Integer
from nq.blocks.format import K_TILE, Format
from nq.kernels.lanes import I32, Value, reduce_pairwise, zeros

WordReader = Callable[[int], Value]
"""Returns the 32-bit word at an index of a block, with one block in each lane."""


@dataclass(frozen=True)
class Layout:
    """The position of each bit of each field in a block."""

    bit_positions: Mapping[Field, Bits]
    inverted: frozenset[int] = frozenset()  # bits that are stored complemented

    def read(self, read_word: WordReader, positions: Bits) -> Value:
        """Return, per lane, the word whose bit i is block bit `positions[i]`, or 0 if that is -1.

        Bits with the same source word and shift distance share one shift and one mask.
        """
        masks: dict[tuple[int, int], int] = defaultdict(int)
        inversion_mask = 0
        for bit, position in enumerate(positions.tolist()):
            if position >= 0:
                masks[position // 32, position % 32 - bit] |= 1 << bit
                inversion_mask |= (position in self.inverted) << bit
        parts = [
            _shift_right(read_word(word), distance) & mask
            for (word, distance), mask in masks.items()
        ]
        value = reduce_pairwise(or_, parts) if parts else zeros(I32)
        return value ^ inversion_mask if inversion_mask else value

    def convert(self, read_word: WordReader, destination: Layout) -> list[Value]:
        """Return the words of the same block in the layout `destination`."""
        bit_count = sum(bits.size for bits in destination.bit_positions.values())
        sources = np.full(divide_up(bit_count, 32) * 32, -1)
        for field, bits in destination.bit_positions.items():
            sources[bits] = self.bit_positions[field]
        converted = [self.read(read_word, row) for row in sources.reshape(-1, 32)]
        for position in destination.inverted:
            converted[position // 32] ^= 1 << position % 32
        return converted


def split_into_powers_of_two(total: int, max_length: int) -> Iterator[tuple[int, int]]:
    """Partition `range(total)` greedily into (start, length) with power-of-two lengths.

    `max_length` must be a power of two.
    """
    start = 0
    while start < total:
        length = min(max_length, 1 << (total - start).bit_length() - 1)
        yield start, length
        start += length


def _shift_right(word: Value, distance: int) -> Value:
    return word if distance == 0 else word >> distance if distance > 0 else word << -distance


@cache
def get_ggml_layout(format: Format) -> Layout:
    signed = [field for field in format.fields if isinstance(field, Integer) and field.signed]
    inverted = frozenset(bit for field in signed for bit in field.bits[:, -1].tolist())
    return Layout({field: field.bits for field in format.fields}, inverted)


@cache
def get_fast_layout(format: Format) -> Layout:
    """Return a layout of the same size in which most quads of codes need one shift and one mask."""
    bit_positions = {field: np.empty_like(field.bits) for field in format.fields}
    code_fields = format.fields[: 2 if isinstance(format.codes, Grid) else 1]
    end = 0
    for field in format.fields:
        if field in code_fields and field.count % K_TILE == 0:
            for part in (bit_positions[field][:, :8], bit_positions[field][:, 8:]):
                if part.size:
                    part[:] = end + _compute_quad_positions(*part.shape)
                    end += part.size
        else:
            bit_positions[field][:] = end + np.arange(field.bits.size).reshape(field.bits.shape)
            end += field.bits.size
    return Layout(bit_positions)


def _compute_quad_positions(count: int, width: int) -> Bits:
    """Return positions in which four consecutive values use the same bits of a word's four bytes.

    The pattern repeats every `word_count` words. Each word holds as many unsplit quads as fit, and
    the last quads of the cycle use the remaining bits.
    """
    word_count = width // gcd(width, 8)
    bits = 32 * np.arange(word_count)[:, None] + np.arange(8)
    unsplit_bits = 8 // width * width
    cycle = np.concatenate([bits[:, :unsplit_bits], bits[:, unsplit_bits:]], axis=None).reshape(
        -1, 1, width
    )
    cycles = np.arange(count // 4 // len(cycle)).reshape(-1, 1, 1, 1)
    return (32 * word_count * cycles + cycle + 8 * np.arange(4)[:, None]).reshape(count, width)


@cache
def get_unpacked_layout(format: Format) -> Layout:
    """Return the quantizer's layout: a byte per code, but a word per grid index or other value."""
    bit_positions: dict[Field, Bits] = {}
    end = 0
    for field in format.fields:
        stride = 8 if field is format.codes and not isinstance(field, Grid) else 32
        bit_positions[field] = np.add.outer(
            end + stride * np.arange(field.count), np.arange(field.width)
        )
        end += stride * field.count
    return Layout(bit_positions)


def as_quad(values: Bits) -> Bits:
    """Return the `positions` with which `Layout.read` puts four `values` in a word's four bytes."""
    positions = np.full((4, 8), -1)
    positions[:, : values.shape[1]] = values
    return positions.ravel()
