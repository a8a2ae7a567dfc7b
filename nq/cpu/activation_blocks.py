"""Activation blocks of 256 that give each K tile its own scale, with no extra multiplication.

The K tiles of such a block store one scale, which the matmul applies once per block. Each K tile is
quantized with that scale times `2**-shift`, the smallest that fits it, so a large value does not
coarsen the others. The power of two is folded into one of the dot product's existing instructions.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import astuple, replace
from functools import cache

from nq.blocks.format import K_TILE, Format
from nq.cpu.isa import get_host_isa
from nq.cpu.vectors import transpose_lanes
from nq.cpu.x86 import PairDot
from nq.kernels.activations import (
    FLOAT_BIAS_BITS,
    ActivationBlock,
    ActivationReader,
    compute_absmax_bits,
    round_codes,
)
from nq.kernels.lanes import (
    F32,
    I8,
    I16,
    I32,
    Value,
    broadcast,
    make_constant,
    maximum,
    minimum,
    reduce_pairwise,
    shuffle,
    to_lanes,
)
from nq.kernels.memory import Pointer
from nq.kernels.target import Dot

MAX_SHIFT = 11  # a K tile's dot product times 2**11 fits int32
MIN_ABSMAX_BITS = 8 + MAX_SHIFT << 23  # keeps every scale normal, and its inverse finite


class ShiftedActivationBlock(ActivationBlock, ABC):
    """A word after the scale holds the K tile's power of two, in a form that a subclass defines."""

    factor_offset, corrections_offset = K_TILE + 4, K_TILE + 8

    @abstractmethod
    def store_factors(self, codes: list[Value], scale: Value, shift: Value, out: Pointer) -> None:
        """Store all fields but `codes`, which are multiples of `scale * 2**-shift`."""


class BiasActivationBlock(ShiftedActivationBlock):
    """The factor is a float32 bias of `1.5 * 2**(23 - shift)`.

    The integer dot product starts from the bias's bits. Subtracting the bias then converts it to
    float32 and scales it, in place of the conversion instruction.
    """

    def store_factors(self, codes: list[Value], scale: Value, shift: Value, out: Pointer) -> None:
        bias = FLOAT_BIAS_BITS - (shift << 23)
        (out + self.scale_offset).store(scale)
        (out + self.factor_offset).store(bias)
        self.store_sums(
            codes,
            out,
            lambda total: (bias - total * self.zero, (bias + total).view(F32) - bias.view(F32)),
        )

    def start_dot(self, read_field: ActivationReader, start: int, max_code: int) -> Dot:
        offset = self.get_correction_offset(start) if self.zero else self.factor_offset
        isa = get_host_isa()
        return isa.Dot(broadcast(read_field(offset, I32), isa.lane_count), max_code)

    def finish_dot(self, read_field: ActivationReader, dot: Dot) -> Value:
        return dot.get_total().view(F32) - read_field(self.factor_offset, F32)


class MultiplierActivationBlock(ShiftedActivationBlock):
    """The factor is a pair of int16 `2**(MAX_SHIFT - shift)`, which AVX2 applies as it widens."""

    def store_factors(self, codes: list[Value], scale: Value, shift: Value, out: Pointer) -> None:
        exponent = MAX_SHIFT - shift
        (out + self.scale_offset).store(scale * 2.0**-MAX_SHIFT)
        (out + self.factor_offset).store(make_constant(0x00010001, I32) << exponent)
        self.store_sums(
            codes,
            out,
            lambda total: ((total << exponent) * -self.zero, (total << exponent).to(F32)),
        )

    def start_dot(self, read_field: ActivationReader, start: int, max_code: int) -> Dot:
        dot = super().start_dot(read_field, start, max_code)
        assert isinstance(dot, PairDot)
        factor = read_field(self.factor_offset, I32)
        dot.multiplier = broadcast(factor, get_host_isa().lane_count).view(I16)
        return dot


@cache
def choose_activation_block(format: Format) -> ActivationBlock:
    """Return the layout of int8 activations for products with `format` on this processor."""
    isa = get_host_isa()
    block = replace(ActivationBlock.from_format(format, isa), size=format.activation_block_size)
    if block.size == K_TILE:
        return block
    block_type = MultiplierActivationBlock if isa.Dot is PairDot else BiasActivationBlock
    return block_type(*astuple(block))


def quantize_k_tiles(
    block: ActivationBlock, k_tiles: list[Value], out: Pointer, stride: Value | int
) -> Value:
    """Quantize `k_tiles` with one stored scale, and write them `stride` bytes apart.

    Return the float32 bits of each one's largest magnitude, as lanes.
    """
    absmax_bits = _compute_k_tile_absmax_bits(k_tiles)
    if not isinstance(block, ShiftedActivationBlock):
        out.store(block.quantize(k_tiles, absmax_bits, out)[0].to(I8))
        return absmax_bits
    clamped_bits = maximum(absmax_bits, MIN_ABSMAX_BITS)
    max_bits = clamped_bits.reduce("umax")
    scale = max_bits.view(F32) * (1 / 127)
    shifts = minimum(max_bits - clamped_bits >> 23, MAX_SHIFT)
    inverse_scales = ((1 / scale).view(I32) + (shifts << 23)).view(F32)
    for index, (inverse_scale, shift) in enumerate(
        zip(to_lanes(inverse_scales), to_lanes(shifts), strict=True)
    ):
        codes, pointer = round_codes([k_tiles[index]], inverse_scale), out + index * stride
        block.store_factors(codes, scale, shift, pointer)
        pointer.store(codes[0].to(I8))
    return absmax_bits


def _compute_k_tile_absmax_bits(k_tiles: list[Value]) -> Value:
    """Return `compute_absmax_bits` of each K tile, as lanes. One transposition reduces them all."""
    if (count := len(k_tiles)) == 1:
        return compute_absmax_bits(k_tiles)
    partial_maxima = [
        reduce_pairwise(
            maximum, [shuffle(bits, bits, range(i, i + count)) for i in range(0, K_TILE, count)]
        )
        for bits in (abs(values).view(I32) for values in k_tiles)
    ]
    return reduce_pairwise(maximum, transpose_lanes(partial_maxima))
