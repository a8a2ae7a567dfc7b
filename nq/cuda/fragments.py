"""Weights as the A operand of tensor cores: copying a panel to shared memory, and decoding it.

Lane `4 * group + lane_in_row` of a warp decodes rows `group` and `group + 8` of a panel, and every
fourth block of those rows, from block `lane_in_row`. So a lane runs the same decoders on whole
blocks as the other kernels do. That permutes the k index, and `nq.cuda.packing` permutes
activations to match. A K tile is 32 weights of each of a lane's rows, or 128 columns of the panel.

Tensor cores multiply 16-bit floats. A value that needs more precision is split into a sum of terms.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from nq.blocks.arithmetic import divide_up
from nq.blocks.format import K_TILE, Format
from nq.cuda.intrinsics import ISA, WARP
from nq.cuda.panels import PANEL_ROWS, PIECE_BYTES, load_words
from nq.cuda.thread_block import ThreadBlock
from nq.kernels.decode import BlockDecoder, WeightFragment, list_k_tile_bits
from nq.kernels.lanes import F32, I32, I64, Value, clip, make_constant, to_lanes, when
from nq.kernels.layouts import get_fast_layout, split_into_powers_of_two
from nq.kernels.memory import Pointer

LANES_PER_ROW = 4
K_TILE_COLUMNS = LANES_PER_ROW * K_TILE
BANK_BYTES = 128  # one word in each bank of shared memory
PAIR_ONES = 0x00010001  # multiplying by this repeats a 16-bit value in both halves of a word
HALF_1024 = 0x6400  # adding an integer n < 1024 gives the float16 bits of 1024 + n
NORMALIZED_EXPONENT = 14  # float16 overflows at 2 ** 16

PairDecoder = Callable[[int], list[Value]]
"""Returns the terms of weights `2 * index` and `2 * index + 1` of one row's K tile."""


def compute_normalizer(magnitude_bits: Value) -> Value:
    """Return the power of two that scales a float32 magnitude to just within float16's range."""
    exponent = clip(magnitude_bits >> 23, NORMALIZED_EXPONENT + 1, 254)
    return (254 + NORMALIZED_EXPONENT - exponent << 23).view(F32)


def invert_power_of_two(value: Value) -> Value:
    return ((254 << 23) - value.view(I32)).view(F32)


def split_pair(first: Value, second: Value, element: str, term_count: int) -> list[Value]:
    """Return `term_count` pairs of `element` that sum to the float32 values, largest first."""
    terms = [ISA.pack_pair(first, second, element == "bf16")]
    if term_count == 1:
        return terms
    first, second = (
        value - (ISA.from_half(bits) if element == "f16" else (bits << 16).view(F32))
        for value, bits in ((first, terms[0]), (second, terms[0] >> 16))
    )
    return terms + split_pair(first, second, element, term_count - 1)


def _convert_bytes(quad: Value, index: int, bias: Value, scale: Value, offset: Value) -> Value:
    """Return pair `index` of an unsigned quad as `(1024 + byte - bias) * scale + offset`."""
    exponents = make_constant(HALF_1024 * PAIR_ONES, I32)
    biased = ISA.permute_bytes(exponents, quad, 0x1716 if index % 2 else 0x1514)
    return ISA.scale_pair(biased, bias, scale, offset)


class WeightArguments(NamedTuple):
    """A product kernel's arguments that describe the weights."""

    address: Value
    row_stride: Value  # in bytes; of a block format, the size of a row
    expert_stride: Value  # in bytes; of a block format, in rows
    scales: Value  # the address of each row's normalizer; of dense weights, the scale's bits
    zero_point: Value
    row_count: Value  # rows per expert
    column_count: Value


class PanelReader:
    """One warp's access to a panel. `k_tile` is relative to a step: a few whole blocks."""

    first_row: Value  # within its expert; negative if the panel starts in the previous expert

    def __init__(self, layout: WeightLayout, block: ThreadBlock, matrix: WeightArguments) -> None:
        self.block, self.matrix = block, matrix
        self.group, self.lane_in_row = block.lane // LANES_PER_ROW, block.lane % LANES_PER_ROW

    def prefetch_to_l2(self, column: Value, size: Value) -> None:
        """Start to read at most `size` bytes of the panel, from `column`, into the L2 cache."""

    def copy_k_tile(self, region: Pointer, column: Value, k_tile: int, is_valid: Value) -> None:
        """Start copying the bytes that `k_tile` is the first to need; `column` starts its step."""
        raise NotImplementedError

    def decode_k_tile(self, region: Pointer, k_tile: int) -> list[PairDecoder]:
        """Return a decoder for each of the lane's two rows. Call it in the order of K tiles."""
        raise NotImplementedError

    def get_output_scales(self) -> list[Value]:
        """Return the factor by which the sums of each of the lane's two rows must be multiplied."""
        raise NotImplementedError


class WeightLayout:
    """The compile-time description of a tensor type, for the tensor-core kernel."""

    fingerprint: str
    format: Format | None = None
    block_size: int  # consecutive columns that one lane takes
    element = "f16"
    term_count = 1

    def count_region_bytes(self, k_tile: int) -> int:
        """Return the size of the shared-memory region for a panel's `k_tile`."""
        raise NotImplementedError

    def open_panel(
        self, block: ThreadBlock, matrix: WeightArguments, expert: Value, panel: Value
    ) -> PanelReader:
        raise NotImplementedError


class BlockLayout(WeightLayout):
    """A block format. Each row is multiplied by a normalizer, so that float16 holds its weights."""

    format: Format

    def __init__(self, format: Format) -> None:
        self.format, self.fingerprint = format, format.fingerprint
        self.block_size, self.k_tile_count = format.block_size, format.block_size // K_TILE
        self._segments: dict[int, list[int]] = defaultdict(list)
        seen: set[int] = set()
        for k_tile in range(self.k_tile_count):
            needed = set((list_k_tile_bits(format, k_tile) // (8 * PIECE_BYTES)).tolist())
            self._segments[k_tile] = [PIECE_BYTES * index for index in sorted(needed - seen)]
            seen |= needed

    def list_segments(self, k_tile: int) -> list[tuple[int, int]]:
        """Return the (offset, size) of each piece of a block that `k_tile` is the first to read."""
        offsets = self._segments[k_tile % self.k_tile_count]
        return [
            (piece_offset, min(PIECE_BYTES, self.format.block_bytes - piece_offset))
            for piece_offset in offsets
        ]

    def get_lane_stride(self, k_tile: int) -> int:
        """Return the bytes between consecutive lanes' blocks, padded to avoid bank conflicts."""
        size = PANEL_ROWS * sum(size for _, size in self.list_segments(k_tile))
        return size and size + (BANK_BYTES // LANES_PER_ROW - size) % (
            2 * BANK_BYTES // LANES_PER_ROW
        )

    def count_region_bytes(self, k_tile: int) -> int:
        return LANES_PER_ROW * self.get_lane_stride(k_tile)

    def open_panel(
        self, block: ThreadBlock, matrix: WeightArguments, expert: Value, panel: Value
    ) -> PanelReader:
        return BlockReader(self, block, matrix, expert, panel)


class BlockReader(PanelReader):
    def __init__(
        self,
        layout: BlockLayout,
        block: ThreadBlock,
        matrix: WeightArguments,
        expert: Value,
        panel: Value,
    ) -> None:
        super().__init__(layout, block, matrix)
        self.layout, self.format = layout, layout.format
        expert_row = expert * matrix.expert_stride
        self.first_row = PANEL_ROWS * panel - expert_row % PANEL_ROWS
        self._exists = self.first_row < matrix.row_count
        stored_row = expert_row + self.first_row * self._exists.to(I64, signed=False)
        stored_row &= -PANEL_ROWS
        self._panel = Pointer(matrix.address) + stored_row * matrix.row_stride
        normalizers = Pointer(matrix.scales) + 4 * stored_row + 4 * self.group
        self._normalizers = [(normalizers + 32 * half).load(F32) for half in range(2)]

    def prefetch_to_l2(self, column: Value, size: Value) -> None:
        start = column // self.format.block_size * (PANEL_ROWS * self.format.block_bytes)
        size = clip(PANEL_ROWS * self.matrix.row_stride - start, 0, size)
        with when(self._exists & (size > 0) & self.block.lane.equals(0)):
            self.block.prefetch_to_l2(self._panel + start, size)

    def copy_k_tile(self, region: Pointer, column: Value, k_tile: int, is_valid: Value) -> None:
        """Eight lanes copy each of the four blocks, 128 bytes at a time."""
        format, lane = self.format, self.block.lane
        lane_in_row, chunk = lane // 8, lane % 8
        block = column // format.block_size + lane_in_row.to(I64)
        block_offset = k_tile // self.layout.k_tile_count * LANES_PER_ROW
        is_valid &= self._exists & (
            block + block_offset < self.matrix.column_count // format.block_size
        )
        block_bytes = PANEL_ROWS * format.block_bytes
        source = self._panel + block * block_bytes + 16 * chunk + block_offset * block_bytes
        destination = region + (lane_in_row * self.layout.get_lane_stride(k_tile) + 16 * chunk)
        for offset, size in self.layout.list_segments(k_tile):
            for first in range(0, size, 8):  # 16 rows of `size` bytes are `size` chunks
                with when(chunk < size - first):
                    addresses = destination + 16 * first, source + 16 * (offset + first)
                    self.block.copy_async(*addresses, is_valid)
            destination += PANEL_ROWS * size

    def decode_k_tile(self, region: Pointer, k_tile: int) -> list[PairDecoder]:
        if k_tile % self.layout.k_tile_count == 0:
            self._words: list[dict[int, Value]] = [{}, {}]
            layout = get_fast_layout(self.format)
            self._blocks = [
                BlockDecoder(self.format, layout, words.__getitem__) for words in self._words
            ]
        start = region + self.lane_in_row * self.layout.get_lane_stride(k_tile)
        for offset, size in self.layout.list_segments(k_tile):
            for row, words in zip((self.group, self.group + 8), self._words, strict=True):
                row_pieces = [
                    (
                        start + (PANEL_ROWS * piece_offset + row * length),
                        offset + piece_offset,
                        length,
                    )
                    for piece_offset, length in split_into_powers_of_two(size, PIECE_BYTES)
                ]
                words |= load_words(row_pieces, is_streamed=False)
            start += PANEL_ROWS * size
        fragments = (
            block.get_fragment(k_tile % self.layout.k_tile_count) for block in self._blocks
        )
        return list(map(self._bind_pair_decoder, fragments, self._normalizers))

    def _bind_pair_decoder(self, fragment: WeightFragment, normalizer: Value) -> PairDecoder:
        format, get_quad = self.format, cache(fragment.get_quad)
        bias = make_constant((HALF_1024 + format.zero) * PAIR_ONES, I32)

        @cache
        def get_factors(start: int) -> list[Value]:
            values = [
                fragment.get_scale(start),
                *([fragment.get_offset(start)] if format.offset else []),
            ]
            pairs = [ISA.pack_pair(scaled := value * normalizer, scaled) for value in values]
            return [*pairs, make_constant(0, I32)][:2]

        def decode_pair(index: int) -> list[Value]:
            factors = get_factors(2 * index // format.scale_stride * format.scale_stride)
            return [_convert_bytes(get_quad(index // 2 * 4), index, bias, *factors)]

        return decode_pair

    def get_output_scales(self) -> list[Value]:
        return [invert_power_of_two(normalizer) for normalizer in self._normalizers]


class DenseLayout(WeightLayout):
    """Floats or int8 codes in contiguous rows, which are aligned to 16 bytes, as is their size."""

    def __init__(self, dtype: np.dtype) -> None:
        self.dtype, self.fingerprint = dtype, dtype.name
        self.block_size = PIECE_BYTES // dtype.itemsize
        self.element = "f16" if dtype.name in ("float16", "int8") else "bf16"
        self.term_count = 3 if dtype == np.float32 else 1
        self.row_bytes = K_TILE_COLUMNS * dtype.itemsize
        self.row_stride = self.row_bytes + BANK_BYTES // 2  # padded against bank conflicts

    def count_region_bytes(self, k_tile: int) -> int:
        return PANEL_ROWS * self.row_stride

    def open_panel(
        self, block: ThreadBlock, matrix: WeightArguments, expert: Value, panel: Value
    ) -> PanelReader:
        return DenseReader(self, block, matrix, expert, panel)


class DenseReader(PanelReader):
    def __init__(
        self,
        layout: DenseLayout,
        block: ThreadBlock,
        matrix: WeightArguments,
        expert: Value,
        panel: Value,
    ) -> None:
        super().__init__(layout, block, matrix)
        self.layout, self.first_row = layout, PANEL_ROWS * panel
        self._weights = Pointer(matrix.address) + expert * matrix.expert_stride

    def copy_k_tile(self, region: Pointer, column: Value, k_tile: int, is_valid: Value) -> None:
        layout, matrix, lane = self.layout, self.matrix, self.block.lane
        chunks_per_row = layout.row_bytes // 16
        row, offset = lane // chunks_per_row, 16 * (lane % chunks_per_row)
        source_offset = (column + k_tile * K_TILE_COLUMNS) * layout.dtype.itemsize + offset.to(I64)
        is_valid &= source_offset < matrix.column_count * layout.dtype.itemsize
        for step in range(0, PANEL_ROWS, divide_up(WARP, chunks_per_row)):
            source_row = self.first_row + row.to(I64) + step
            self.block.copy_async(
                region + (row * layout.row_stride + offset) + step * layout.row_stride,
                self._weights + (source_row * matrix.row_stride + source_offset),
                is_valid & (source_row < matrix.row_count),
            )

    def decode_k_tile(self, region: Pointer, k_tile: int) -> list[PairDecoder]:
        start = region + (self.group * self.layout.row_stride + PIECE_BYTES * self.lane_in_row)
        return [self._bind_pair_decoder(start + row * self.layout.row_stride) for row in (0, 8)]

    def _bind_pair_decoder(self, row: Pointer) -> PairDecoder:
        layout = self.layout
        load_piece = cache(lambda i: to_lanes((row + i * LANES_PER_ROW * PIECE_BYTES).load(I32, 4)))

        def load_word(index: int) -> Value:
            return load_piece(index // 4)[index % 4]

        def decode_pair(index: int) -> list[Value]:
            if layout.dtype == np.int8:
                bias = (self.matrix.zero_point.to(I32) + (HALF_1024 + 128)) * PAIR_ONES
                one, zero = (make_constant(bits * PAIR_ONES, I32) for bits in (0x3C00, 0))
                return [_convert_bytes(load_word(index // 2) ^ 0x80808080, index, bias, one, zero)]
            if layout.dtype.itemsize == 2:
                return [load_word(index)]
            first, second = (load_word(2 * index + i).view(F32) for i in range(2))
            return split_pair(first, second, layout.element, layout.term_count)

        return decode_pair

    def get_output_scales(self) -> list[Value]:
        return [self.matrix.scales.to(I32).view(F32)] * 2


@cache
def get_weight_layout(tensor_type: Format | np.dtype) -> WeightLayout:
    return BlockLayout(tensor_type) if isinstance(tensor_type, Format) else DenseLayout(tensor_type)
