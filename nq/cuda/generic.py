"""One CUDA thread's operations in portable LLVM IR.

These are the reference implementations that the simulator runs; `nq.cuda.intrinsics` overrides
them with PTX instructions.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from nq.blocks.codes import Grid
from nq.kernels.floats import to_bfloat16
from nq.kernels.lanes import I32, I64, Value, fma, make_constant, pack_quad, where
from nq.kernels.memory import Local, Pointer, call_outlined, embed_table
from nq.kernels.target import BYTE_ONES, Target


class GenericCudaTarget(Target):
    """A lane is one thread's scalar. A pair is two 16-bit floats in a word, the first lowest."""

    name = "cuda-simulator"
    lane_count = 1
    activation_alignment = 16

    def get_alignment(self, size: int) -> int:
        return size

    def multiply_add(self, a: Value, b: Value, c: Value) -> Value:
        return fma(a, b, c)

    def permute_bytes(self, low: Value, high: Value, selectors: Value | int) -> Value:
        """Result byte i is the byte of `low` and `high` that nibble i of `selectors` indexes.

        A nibble of 8 or more replicates the sign bit of that byte, as in PTX's `prmt`.
        """
        combined = low.to(I64, signed=False) | high.to(I64, signed=False) << 32

        def select_byte(nibble: Value | int) -> Value:
            if isinstance(nibble, int):
                byte = (combined >> 8 * (nibble & 7)).to(I32) & 0xFF
                return (byte >> 7) * 0xFF if nibble & 8 else byte
            byte = (combined >> (8 * (nibble & 7)).to(I64)).to(I32) & 0xFF
            return where(nibble & 8 > 0, (byte >> 7) * 0xFF, byte)

        return pack_quad([select_byte(selectors >> 4 * i) for i in range(4)])

    def pack_pair(self, first: Value, second: Value, is_bfloat16: bool = False) -> Value:
        """Round two float32 values to a pair of float16 or bfloat16 values."""
        low, high = (
            to_bfloat16(value).to(I32, signed=False) if is_bfloat16 else self.to_half(value)
            for value in (first, second)
        )
        return low | high << 16

    def scale_pair(self, pair: Value, bias: Value, scale: Value, offset: Value) -> Value:
        """`(pair - bias) * scale + offset` on float16 pairs; the subtraction must be exact."""

        def emit_body(operands: Local) -> Value:
            halves = ([self.from_half(word >> shift) for word in operands] for shift in (0, 16))
            first, second = (fma(x - b, s, o) for x, b, s, o in halves)
            return self.pack_pair(first, second)

        operands = Local(4, I32)
        for index, word in enumerate((pair, bias, scale, offset)):
            operands[index] = word
        return call_outlined("nq_scale_pair", emit_body, operands)

    def load_streaming(self, pointer: Pointer) -> Value:
        """Load four words that will not be read again soon."""
        return pointer.load(I32, 4)

    def get_codebook(self, words: np.ndarray) -> Pointer:
        """Return the address of `words`, in the fastest memory that holds a copy of them."""
        return embed_table(words)

    def bind_table_lookup(
        self, values: Sequence[int], codes: Callable[[int], Value]
    ) -> Callable[[int], Value]:
        """Look up two quads at a time, since `permute_bytes` takes its indices as nibbles."""
        if len(values) == 2 and not values[0]:
            return super().bind_table_lookup(values, codes)
        a, b, c, d = _pack_bytes(np.resize(values, 16))
        permute = self.permute_bytes

        @cache
        def look_up_interleaved(pair: int) -> list[Value]:
            nibbles = codes(2 * pair) | codes(2 * pair + 1) << 4
            indices, half_selectors = nibbles & 0x77777777, nibbles >> 1 & 0x44444444 | 0x32103210
            return [
                permute(
                    permute(a, b, indices >> shift),
                    permute(c, d, indices >> shift),
                    half_selectors >> shift,
                )
                for shift in (0, 16)
            ]

        def get_quad(index: int) -> Value:
            first, second = look_up_interleaved(index // 2)
            return permute(first, second, 0x7531 if index % 2 else 0x6420)

        return get_quad

    def compute_parity(self, quad: Value) -> Value:
        for distance in (4, 2, 1):
            quad ^= quad << distance
        return quad & 0x80 * BYTE_ONES

    def bind_grid_lookup(
        self, grid: Grid, zero: int, indices: list[tuple[Value, Value]], modifiers: Value
    ) -> Callable[[int], Value]:
        """A weight's digit and its modifier bit form a nibble, which selects the level."""
        codebook = self.get_codebook(pack_codebook(grid))
        clear, modified = _pack_bytes(
            np.resize(np.reshape(grid.levels, (2, -1)).T, (4, 2)).T + zero
        )

        @cache
        def load_entry(entry: int) -> Value:
            index = self.permute_bytes(*indices[entry // 4], 0xCC40 + 0x1111 * (entry % 4))
            return (codebook + 4 * index).load(I32)

        @cache
        def get_selectors(entry: int) -> Value:
            selectors = load_entry(entry)
            if grid.shifts:
                return selectors + (modifiers >> 8 * entry & 1) * 0x44444444
            for odd in (0, 1):  # separately, so that no carry of the product reaches a kept bit
                masked = modifiers & 0x55555555 << odd
                signs = self.permute_bytes(masked, make_constant(0, I32), 0x4440 + entry)
                selectors |= signs * (0x41041 << 2 + 3 * odd) & 0x04040404 << 4 * odd
            return selectors

        def get_quad(index: int) -> Value:
            if grid.entry_size == 4:  # the codebook holds magnitudes, and negation is arithmetic
                signs = (modifiers >> 4 * index & 0xF) * 0x00204081 & BYTE_ONES
                return (load_entry(index) + zero * BYTE_ONES ^ signs * (2 * zero - 1)) + signs
            return self.permute_bytes(clear, modified, get_selectors(index // 2) >> index % 2 * 16)

        return get_quad


def pack_codebook(grid: Grid) -> np.ndarray:
    """Return one word for each entry: four magnitudes as bytes, or eight digits as nibbles."""
    if grid.entry_size == 4:
        return np.array(grid.values, np.uint8)[grid.digits].view(np.int32).ravel()
    return (grid.digits << 4 * np.arange(8)).sum(1).astype(np.int32)


def _pack_bytes(values: np.ndarray) -> list[Value]:
    return [make_constant(word, I32) for word in values.astype(np.uint8).ravel().view(np.int32)]
