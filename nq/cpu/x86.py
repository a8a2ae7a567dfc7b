"""The x86 targets: AVX2, and the extensions that VNNI, AVX-512 and VBMI add to it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
from llvmlite import ir

from nq.blocks.codes import Grid, Trits
from nq.blocks.format import K_TILE, Format
from nq.cpu.generic import Cpu, TileShapes
from nq.kernels.lanes import F32, I8, I16, I32, I64, Value, make_constant, where
from nq.kernels.memory import Local, embed_table
from nq.kernels.staging import call_function, get_builder
from nq.kernels.target import BYTE_ONES, Dot, Target, extract_modifier_bits


class BFloat(ir.HalfType):
    """LLVM's `bfloat` type, which llvmlite lacks."""

    def __new__(cls) -> BFloat:
        return object.__new__(cls)

    def __str__(self) -> str:
        return "bfloat"


def _call_x86(name: str, like: Value, *args: Value) -> Value:
    """Call the x86 intrinsic `name`, whose result has the type of `like`."""
    return Value(call_function(f"llvm.x86.{name}", like.ir.type, *(arg.ir for arg in args)))


def _prevent_reassociation(value: Value) -> Value:
    """Pass `value` through an empty `asm`, or LLVM would reorder sums and spill their terms."""
    signature = ir.FunctionType(value.ir.type, [value.ir.type])
    return Value(get_builder().asm(signature, "", "=x,0", [value.ir], side_effect=True))


def _select_by_bits(options: list[Value], test_bit: Callable[[int], Value]) -> Value:
    """Return `options[index]` in each lane, where `test_bit(i)` is bit `i` of the lane's index."""
    for bit in range(len(options).bit_length() - 1):
        is_set = test_bit(bit)
        options = [
            where(is_set, odd, even) for even, odd in zip(options[::2], options[1::2], strict=True)
        ]
    return options[0]


class PairDot(Dot):
    """AVX2's dot product. It sums pairs of products in int16, and widens before they overflow."""

    def __init__(self, start: Value, max_code: int) -> None:
        super().__init__(start, max_code)
        self._max_pair_count = 32767 // (2 * 127 * (self.get_bias(max_code) or max_code))
        self._pair_sums: list[Value] = []
        self.multiplier = make_constant(1, I16, 2 * start.count)  # applied to sums when widening

    @staticmethod
    def get_bias(max_code: int) -> int:
        return 128 if max_code > 128 else 0

    def add(self, codes: Value, activations: Value) -> None:
        unsigned, signed = codes.view(I8), activations.view(I8)
        if self.get_bias(self.max_code):
            # One pair could saturate: center the codes, and move their signs to the activations.
            centered = unsigned ^ 0x80
            unsigned = _call_x86("avx2.psign.b", signed, centered, centered)
            signed = _call_x86("avx2.psign.b", signed, signed, centered)
        pair = _call_x86("avx2.pmadd.ub.sw", codes.view(I16), unsigned, signed)
        sums = self._pair_sums
        sums.append(_prevent_reassociation(sums[-1] + pair) if sums else pair)
        if len(sums) == self._max_pair_count:
            self.get_total()

    def get_total(self) -> Value:
        if self._pair_sums:
            widened = _call_x86("avx2.pmadd.wd", self._sum, self._pair_sums[-1], self.multiplier)
            self._sum = _prevent_reassociation(self._sum + widened)
            self._pair_sums.clear()
        return self._sum


class VnniDot(Dot):
    """One `vpdpbusd` instruction for each quad."""

    def add(self, codes: Value, activations: Value) -> None:
        operands = self._sum, codes.view(I8), activations.view(I8)
        self._sum = _call_x86(f"avx512.vpdpbusd.{32 * codes.count}", self._sum, *operands)


class Avx2(Cpu):
    name = "avx2"
    lane_count = 8
    has_fma = has_half = has_rounding = True
    Dot: type[Dot] = PairDot
    unpacked_tile = (2, 4)
    float_tiles: TileShapes = ((2, 1), (2, 5))
    byte_shuffle_intrinsic = "avx2.pshuf.b"

    def list_fused_tiles(self, format: Format) -> TileShapes:
        """Two panels share each broadcast of activations, if decoding leaves enough registers."""
        if self.Dot is not PairDot or isinstance(format.codes, Grid | Trits):
            return self.fused_tiles
        # `MultiplierActivationBlock` needs one more broadcast.
        has_multiplier = format.activation_block_size > K_TILE
        return (2 if has_multiplier else 1, 1), (2, 2), (2, 4)

    def align_stack(self) -> None:
        """LLVM realigns it only for a live vector variable. A spill across two pages is slow."""
        signature = ir.FunctionType(ir.VoidType(), [I64])
        get_builder().asm(signature, "", "r", [Local(1).address.ir], side_effect=True)

    def emit_pause(self) -> None:
        call_function("llvm.x86.sse2.pause", ir.VoidType())

    def lookup(self, values: np.ndarray, index: Value) -> Value:
        element = F32 if values.dtype == np.float32 else I32
        if len(values) > 32:
            return self._gather_words(values, index & len(values) - 1).view(element)
        words = np.resize(values.view(np.int32), max(len(values), self.lane_count))
        parts = [
            make_constant(part, I32, self.lane_count) for part in words.reshape(-1, self.lane_count)
        ]
        return self._permute_words(parts, index).view(element)

    def _permute_words(self, parts: list[Value], index: Value) -> Value:
        """Look up `index` in a table that is held in the vector registers `parts`."""
        permuted = [_call_x86("avx2.permd", index, part, index) for part in parts]
        return _select_by_bits(permuted, lambda bit: index << 28 - bit < 0)

    def _gather_words(self, values: np.ndarray, index: Value) -> Value:
        zero, table = make_constant(0, I32, self.lane_count), Value(embed_table(values).ir)
        operands = zero, table, index, ~zero, make_constant(4, I8)
        return _call_x86("avx2.gather.d.d.256", index, *operands)

    def lookup_bytes(self, values: Sequence[int], quad: Value) -> Value:
        byte_count = 4 * self.lane_count
        repeated = make_constant(np.resize(np.resize(values, 16), byte_count), I8, byte_count)
        return _call_x86(self.byte_shuffle_intrinsic, repeated, repeated, quad.view(I8)).view(I32)

    def bind_grid_lookup(
        self, grid: Grid, zero: int, indices: list[tuple[Value, Value]], modifiers: Value
    ) -> Callable[[int], Value]:
        """Gathers are slow, so one gather loads all eight digits of an entry, as nibbles."""
        if grid.entry_size == 4:
            return super().bind_grid_lookup(grid, zero, indices, modifiers)
        nibbles = grid.digits[:, :4] | grid.digits[:, 4:] << 4
        packed = nibbles.astype(np.uint8).view(np.int32).ravel()
        get_entry = cache(lambda entry: self.lookup_grid_entry(packed, indices, entry))
        levels = (np.reshape(grid.levels, (2, -1))[:, [0, 1, 2, 2]] + zero).ravel().tolist()

        def decode_quad(index: int) -> Value:
            digits = get_entry(index // 2) >> 4 * (index % 2) & 3 * BYTE_ONES
            modifier_bits = extract_modifier_bits(grid, modifiers, index)
            return self.lookup_bytes(levels, digits | modifier_bits << 2)

        return decode_quad


class AvxVnni(Avx2):
    name = "avx-vnni"
    Dot = VnniDot
    unpacked_tile = (2, 5)


class Avx512Vnni(AvxVnni):
    name = "avx512-vnni"
    lane_count = 16
    fused_tiles = ((1, 1), (2, 2), (2, 3), (2, 4), (2, 6), (1, 8))
    unpacked_tile = (2, 6)
    float_tiles = ((2, 1), (2, 4), (2, 12))
    dense_tiles = ((4, 1), (4, 2), (6, 4), (4, 6))
    min_unpack_token_count = 96
    byte_shuffle_intrinsic = "avx512.pshuf.b.512"
    # `Cpu`'s decoder compares bytes, which is slower here because it uses mask registers.
    bind_trit_decoder = Target.bind_trit_decoder

    def add_bfloat16_dot(self, a: Value, b: Value, total: Value) -> Value:
        builder = get_builder()
        pairs = (Value(builder.bitcast(v.ir, ir.VectorType(BFloat(), v.count))) for v in (a, b))
        return _call_x86("avx512bf16.dpbf16ps.512", total, total, *pairs)

    def _permute_words(self, parts: list[Value], index: Value) -> Value:
        return _call_x86("avx512.vpermi2var.d.512", index, parts[0], index, parts[-1])

    def _gather_words(self, values: np.ndarray, index: Value) -> Value:
        zero, table = make_constant(0, I32, self.lane_count), Value(embed_table(values).ir)
        operands = zero, table, index, zero.equals(0), make_constant(4, I32)
        return _call_x86("avx512.mask.gather.dpi.512", index, *operands)


class Avx512Vbmi(Avx512Vnni):
    name = "avx512-vbmi"

    def bind_grid_lookup(
        self, grid: Grid, zero: int, indices: list[tuple[Value, Value]], modifiers: Value
    ) -> Callable[[int], Value]:
        """Avoid gathers: pack an entry's digits in 16 bits, and look them up with byte permutes."""
        digit_width = 16 // grid.entry_size
        packed = (grid.digits << digit_width * np.arange(grid.entry_size)).sum(1)
        value_bits = (len(grid.values) - 1).bit_length()
        padded = np.reshape(grid.levels, (2, -1))[:, np.arange(1 << value_bits) % len(grid.values)]
        levels = (padded + zero).ravel().tolist()  # indexed by `digit | modifier << value_bits`

        @cache
        def lookup_entry_bytes(word: int) -> list[Value]:
            """Return the low and the high bytes of the four entries in `indices[word]`."""
            return [_lookup_byte_table(packed >> shift & 0xFF, *indices[word]) for shift in (0, 8)]

        def decode_quad(index: int) -> Value:
            weight_indices = np.arange(4)
            if grid.entry_size == 8:
                source, first_bit = lookup_entry_bytes(0)[index % 2], index // 2 * 8
            else:  # interleave the bytes, so that each entry has 16 consecutive bits
                low, high = lookup_entry_bytes(index // 4)
                even, odd = (low, high << 8) if index % 2 == 0 else (low >> 8, high)
                source, first_bit = even & 0x00FF00FF | odd & 0xFF00FF00, index % 4 // 2 * 16
            fields = _extract_bit_fields(source, first_bit + digit_width * weight_indices)
            digits = fields & (2**value_bits - 1) * BYTE_ONES
            bits = 4 * index + weight_indices if grid.signs else np.full(4, index // 2 * 8)
            modifier = _extract_bit_fields(modifiers, bits - value_bits) & BYTE_ONES << value_bits
            return self.lookup_bytes(levels, digits | modifier)

        return decode_quad


def _lookup_byte_table(values: np.ndarray, low: Value, high: Value) -> Value:
    """Return `values[low | high << 8]` for each byte of the quads `low` and `high`."""
    low, high, table = low.view(I8), high.view(I8), embed_table(values.astype(np.uint8))
    parts = [(table + offset).load(I8, 64) for offset in range(0, len(values), 64)]
    pairs = zip(parts[::2], parts[1::2], strict=True)
    permuted = [_call_x86("avx512.vpermi2var.qi.512", low, a, low, b) for a, b in pairs]
    result = _select_by_bits(
        permuted, lambda bit: ~(high & 1 << bit - 1).equals(0) if bit else low < 0
    )
    return result.view(I32)


def _extract_bit_fields(words: Value, start_bits: np.ndarray) -> Value:
    """Return quads whose byte `i` holds the 8 bits of each word from `start_bits[i]` on."""
    shifts = np.resize(np.concatenate([start_bits, start_bits + 32]) % 64, 64)
    control = make_constant(shifts, I8, 64)
    return _call_x86("avx512.pmultishift.qb.512", control, control, words.view(I8)).view(I32)
