"""`Target`: the lane operations that depend on the instruction set, in portable generic forms.

Each backend subclasses it. A quad is a 32-bit lane that holds four bytes, one per weight or
activation, and a K tile has eight quads. Methods run at compile time (see `staging`).
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from nq.blocks.codes import Grid
from nq.kernels.lanes import (
    F16,
    F32,
    I16,
    I32,
    Value,
    fma,
    from_lanes,
    get_lane_target,
    minimum,
    pack_quad,
    to_lanes,
    where,
)
from nq.kernels.memory import embed_table
from nq.kernels.staging import get_builder

BYTE_ONES = 0x01010101  # multiplying a byte by this replicates it across a 32-bit word


def extract_modifier_bits(grid: Grid, modifiers: Value, quad: int) -> Value:
    """Return a quad whose byte i is the sign or shift bit of weight `4 * quad + i` of a K tile."""
    if grid.shifts:
        return (modifiers >> 8 * (quad // 2) & 1) * BYTE_ONES
    return (modifiers >> 4 * quad & 0xF) * 0x00204081 & BYTE_ONES


class Dot:
    """An int32 accumulator, per lane, of products of weight codes and int8 activations.

    Weight codes are unsigned, and at most `max_code`. The sum is held in a Python attribute, so a
    `Dot` cannot accumulate across the iterations of a `loop`.
    """

    def __init__(self, initial_sum: Value, max_code: int) -> None:
        self._sum, self.max_code = initial_sum, max_code

    @staticmethod
    def get_bias(max_code: int) -> int:
        """Return the constant that `add` subtracts from each code before multiplying."""
        return 0

    def add(self, codes: Value, activations: Value) -> None:
        """Add the dot product of the quads `codes` and `activations`, per lane."""
        for byte in range(4):
            activation = (activations >> 8 * byte & 0xFF ^ 0x80) - 0x80
            self._sum += (codes >> 8 * byte & 0xFF) * activation

    def get_total(self) -> Value:
        return self._sum


class Target:
    """An instruction set. Subclasses override the operations for which it has faster forms."""

    name = "generic"
    lane_count = 4
    address_space = 0
    activation_alignment = 4
    has_fma = False
    has_half = False
    has_rounding = False
    Dot = Dot

    def get_alignment(self, size: int) -> int:
        """Return the address alignment, in bytes, that an access of `size` bytes may assume."""
        return 1

    def multiply(self, a: Value, b: Value) -> Value:
        """Return the float product `a * b` per lane, never contracted with a later addition."""
        return Value(get_builder().fmul(a.ir, b.ir))

    def multiply_add(self, a: Value, b: Value, c: Value) -> Value:
        """Return `a * b + c` per lane, fused if the target has FMA instructions."""
        return fma(a, b, c) if self.has_fma else a * b + c

    def round(self, value: Value) -> Value:
        """Round each float32 lane to an integral float, ties to even. Requires |value| < 2**22."""
        if self.has_rounding:
            return value.apply_intrinsic("rint")
        return value + 1.5 * 2**23 - 1.5 * 2**23

    def lookup(self, values: np.ndarray, index: Value) -> Value:
        """Return `values[index % len(values)]` per lane.

        `values` is a compile-time int32 or float32 array, whose length is a power of two.
        """
        start, element = embed_table(values), F32 if values.dtype == np.float32 else I32
        return from_lanes(
            [(start + 4 * i).load(element) for i in to_lanes(index & len(values) - 1)]
        )

    def lookup_bytes(self, values: Sequence[int], quad: Value) -> Value:
        """Replace each byte of `quad` by `values[byte]`. `values` holds at most 16 bytes."""
        words = np.resize(np.array(values, np.int32), 16)
        return pack_quad([self.lookup(words, quad >> 8 * byte) for byte in range(4)])

    def bind_table_lookup(
        self, values: Sequence[int], get_codes: Callable[[int], Value]
    ) -> Callable[[int], Value]:
        """Return a function from a quad's index in a K tile to `lookup_bytes` of its codes."""
        if len(values) == 2 and not values[0]:
            return lambda index: get_codes(index) * values[1]
        return lambda index: self.lookup_bytes(values, get_codes(index))

    def bind_trit_decoder(self, quad: Value) -> Callable[[int], Value]:
        """Return a function from n to the quad of the nth base-3 digits of each `byte / 256`."""

        @cache
        def compute_fractions(digit_index: int) -> list[Value]:
            """Return the even and odd bytes in 16-bit fields, with their digits in bits 8-9."""
            fractions = compute_fractions(digit_index - 1) if digit_index else [quad, quad >> 8]
            return [(fraction & 0x00FF00FF) * 3 for fraction in fractions]

        return lambda digit_index: (
            compute_fractions(digit_index)[0] >> 8 & 0x00030003
            | compute_fractions(digit_index)[1] & 0x03000300
        )

    def compute_parity(self, quad: Value) -> Value:
        """Return a quad with 0x80 where `quad`'s byte has an odd number of set bits, else 0."""
        nibble_parities = [nibble.bit_count() % 2 << 7 for nibble in range(16)]
        return self.lookup_bytes(nibble_parities, (quad ^ quad >> 4) & 15 * BYTE_ONES)

    def bind_grid_lookup(
        self, grid: Grid, zero: int, indices: list[tuple[Value, Value]], modifiers: Value
    ) -> Callable[[int], Value]:
        """Return a function from a quad's index in a K tile to its four levels plus `zero`.

        Each of `indices` is two quads: the low bytes and the high bits of four codebook indices.
        Each byte of `modifiers` holds the signs of eight weights, or their shift in its lowest bit.
        """
        unmodified = np.array(grid.levels)[grid.digits] + zero
        words = unmodified.astype(np.uint8).view(np.int32).T.copy()

        def get_quad(index: int) -> Value:
            entry, part = divmod(index, len(words))
            levels = self.lookup_grid_entry(words[part], indices, entry)
            modifier_bits = extract_modifier_bits(grid, modifiers, index)
            if grid.shifts:
                return levels - 2 * modifier_bits
            return (levels ^ modifier_bits * (2 * zero - 1)) + modifier_bits

        return get_quad

    def lookup_grid_entry(
        self, words: np.ndarray, indices: list[tuple[Value, Value]], entry: int
    ) -> Value:
        """Return `words[index]` per lane, for codebook index number `entry` of the K tile."""
        low, high = (bits >> 8 * (entry % 4) & 0xFF for bits in indices[entry // 4])
        return self.lookup(words, low | high << 8)

    def from_half(self, bits: Value) -> Value:
        """Convert the float16 in the low 16 bits of each int32 lane to float32, exactly."""
        if self.has_half:
            return bits.to(I16).view(F16).to(F32)
        magnitude_bits = bits & 0x7FFF
        exponent_shift = where(
            magnitude_bits >= 0x7C00, magnitude_bits * 0 + (224 << 23), 112 << 23
        )
        subnormal = (magnitude_bits.to(F32) * 2.0**-24).view(I32)
        result_bits = where(
            magnitude_bits < 0x400, subnormal, (magnitude_bits << 13) + exponent_shift
        )
        return (result_bits | (bits & 0x8000) << 16).view(F32)

    def to_half(self, value: Value) -> Value:
        """Return the bits of each float32 lane's nearest float16, ties to even, in int32 lanes."""
        if self.has_half:
            return value.to(F16).view(I16).to(I32, signed=False)
        magnitude_bits = abs(value).view(I32)
        subnormal = (abs(value) + 0.5).view(I32) - 0x3F000000
        normal = (magnitude_bits - (112 << 23) + 0xFFF + (magnitude_bits >> 13 & 1)) >> 13
        result_bits = where(magnitude_bits < 113 << 23, subnormal, minimum(normal, 0x7C00))
        result_bits = where(magnitude_bits > 0x7F800000, 0x7E00, result_bits)
        return result_bits | value.view(I32) >> 16 & 0x8000


def get_target() -> Target:
    """Return the target of the kernel being compiled. Only staged code may call this."""
    target = get_lane_target()
    assert isinstance(target, Target)
    return target
