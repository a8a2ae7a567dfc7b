"""Quantizing activations to int8 blocks, with the partial sums that a weight format needs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from operator import add

from llvmlite import ir

from nq.blocks.arithmetic import divide_up
from nq.blocks.format import K_TILE, Format
from nq.kernels.lanes import (
    F32,
    I32,
    Value,
    broadcast,
    make_constant,
    maximum,
    reduce_pairwise,
    shuffle,
)
from nq.kernels.memory import Pointer
from nq.kernels.target import Dot, Target, get_target

# The bits of 1.5 * 2**23. Adding an integer below 2**22 to them adds it to the float as well.
FLOAT_BIAS_BITS = 0x4B400000

ActivationReader = Callable[[int, ir.Type], Value]
"""Loads a field of one token's activation block, given its byte offset and element type."""


@dataclass(frozen=True)
class ActivationBlock:
    """The memory layout of one token's quantized activations for one K tile.

    K_TILE int8 codes come first, then their float32 scale. Two arrays follow, with an element for
    every `scale_stride` codes: if `zero` is nonzero, their sum times `-zero` as int32; and if the
    weights have offsets, their sum as float32.
    """

    size: int  # activations that share the stored scale
    scale_stride: int
    zero: int
    has_offsets: bool
    alignment: int

    @staticmethod
    @cache
    def from_format(format: Format, target: Target) -> ActivationBlock:
        zero = format.zero - target.Dot.get_bias(format.max_code)
        return ActivationBlock(
            K_TILE, format.scale_stride, zero, bool(format.offset), target.activation_alignment
        )

    scale_offset, corrections_offset = K_TILE, K_TILE + 4

    def get_correction_offset(self, start: int) -> int:
        """Return the byte offset of the zero-point correction for the codes from index `start`."""
        return self.corrections_offset + 4 * (start // self.scale_stride)

    def get_sum_offset(self, start: int) -> int:
        """Return the byte offset of the float32 sum of the codes from index `start`."""
        return self.get_correction_offset(start + K_TILE * bool(self.zero))

    def quantize(self, values: list[Value], absmax_bits: Value, out: Pointer) -> list[Value]:
        """Return the int32 codes of `values`, and store every other field at `out`.

        `values` is one vector or K_TILE scalars, and the codes have the same form. `absmax_bits`
        comes from `compute_absmax_bits`.
        """
        # The lower bound keeps 1 / scale finite.
        scale = maximum(absmax_bits, 8 << 23).view(F32) * (1 / 127)
        (out + self.scale_offset).store(scale)
        codes = round_codes(values, 1 / scale)
        self.store_sums(codes, out, lambda total: (total * -self.zero, total.to(F32)))
        return codes

    def store_sums(
        self, codes: list[Value], out: Pointer, encode: Callable[[Value], tuple[Value, Value]]
    ) -> None:
        """Store the sum of every `scale_stride` codes; `encode` maps it to (int32, float32)."""
        for start in range(0, K_TILE, self.scale_stride):
            if len(codes) == 1:
                lanes = range(start, start + self.scale_stride)
                total = shuffle(codes[0], codes[0], lanes).reduce("add")
            else:
                total = reduce_pairwise(add, codes[start : start + self.scale_stride])
            correction, float_sum = encode(total)
            if self.zero:
                (out + self.get_correction_offset(start)).store(correction)
            if self.has_offsets:
                (out + self.get_sum_offset(start)).store(float_sum)

    def start_dot(self, read_field: ActivationReader, start: int, max_code: int) -> Dot:
        """Return an accumulator for the codes from `start`, initialized with their correction."""
        initial_sum = (
            read_field(self.get_correction_offset(start), I32)
            if self.zero
            else make_constant(0, I32)
        )
        return get_target().Dot(broadcast(initial_sum, get_target().lane_count), max_code)

    def finish_dot(self, read_field: ActivationReader, dot: Dot) -> Value:
        """Return the total of `dot` as a float32 multiple of the stored scale."""
        return dot.get_total().to(F32)


def round_codes(values: list[Value], inverse_scale: Value) -> list[Value]:
    """Return each `value * inverse_scale` as the nearest int32. Requires magnitudes below 2**22."""
    return [(value * inverse_scale + 1.5 * 2**23).view(I32) - FLOAT_BIAS_BITS for value in values]


def get_activation_block_bytes(activation_block: ActivationBlock | None) -> int:
    """Return the padded size of one K tile's activations, which are float32 if given None."""
    if activation_block is None:
        return 4 * K_TILE
    unpadded_bytes = activation_block.get_sum_offset(K_TILE * activation_block.has_offsets)
    return divide_up(unpadded_bytes, activation_block.alignment) * activation_block.alignment


def compute_absmax_bits(values: list[Value]) -> Value:
    """Return the float32 bits of the largest magnitude in any lane of `values`, as a scalar.

    Magnitudes are compared as integers, so that NaN and infinity propagate.
    """
    return reduce_pairwise(maximum, [abs(value).view(I32) for value in values]).reduce("umax")
