"""The layout of a block-format matrix in GPU memory, and staged access to one of its blocks.

A panel holds 16 rows. Its blocks are consecutive, each split into pieces of 16 bytes and a few
shorter ones, and each piece is stored for every row before the next piece. Consecutive threads
access consecutive rows, so a warp's loads are coalesced.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from operator import or_

from llvmlite import ir

from nq.blocks.arithmetic import divide_up
from nq.blocks.format import Format
from nq.cuda.intrinsics import ISA
from nq.kernels.decode import BlockDecoder
from nq.kernels.lanes import I32, Value, from_lanes, reduce_pairwise, to_lanes
from nq.kernels.layouts import get_fast_layout, get_ggml_layout, split_into_powers_of_two
from nq.kernels.memory import Pointer

PANEL_ROWS = 16
PIECE_BYTES = 16

Piece = tuple[Pointer, int, int]  # its address, its offset in the block, and its size


def pad_to_panel(row_count: int) -> int:
    return divide_up(row_count, PANEL_ROWS) * PANEL_ROWS


def locate_block(item: Value, block_count: Value) -> tuple[Value, Value]:
    """Return the row and block index of `item` in storage order, with `block_count` per row."""
    panel_block = item // PANEL_ROWS
    return panel_block // block_count * PANEL_ROWS + item % PANEL_ROWS, panel_block % block_count


def load_words(pieces: Iterable[Piece], is_streamed: bool) -> dict[int, Value]:
    """Return the words that `pieces` hold, by their index in the block."""
    parts: dict[int, list[Value]] = defaultdict(list)
    for pointer, offset, size in pieces:
        if size < 4:
            part = pointer.load(ir.IntType(8 * size)).to(I32, signed=False)
            parts[offset // 4].append(part << 8 * (offset % 4))
            continue
        bypasses_l1 = is_streamed and size == PIECE_BYTES
        words = ISA.load_streaming(pointer) if bypasses_l1 else pointer.load(I32, size // 4)
        for index, word in enumerate(to_lanes(words), offset // 4):
            parts[index].append(word)
    return {index: reduce_pairwise(or_, word_parts) for index, word_parts in parts.items()}


class GgmlBlock:
    """Block `block` of `row` in ggml's row-major layout, which is aligned to at most two bytes."""

    def __init__(
        self, format: Format, matrix: Value, block_count: Value, row: Value, block: Value
    ) -> None:
        self.format, self.layout = format, get_ggml_layout(format)
        start = Pointer(matrix) + (row * block_count + block) * format.block_bytes
        pieces = split_into_powers_of_two(format.block_bytes, 2 - format.block_bytes % 2)
        self._pieces = [(start + offset, offset, size) for offset, size in pieces]

    def read_words(self) -> list[Value]:
        return list(load_words(self._pieces, is_streamed=True).values())

    def write_words(self, words: list[Value]) -> None:
        for pointer, offset, size in self._pieces:
            if size < 4:
                pointer.store((words[offset // 4] >> 8 * (offset % 4)).to(ir.IntType(8 * size)))
            else:
                pointer.store(from_lanes(words[offset // 4 : (offset + size) // 4]))

    def load_decoder(self) -> BlockDecoder:
        """Load the block's words, and return a decoder of them."""
        return BlockDecoder(self.format, self.layout, self.read_words().__getitem__)


class PanelBlock(GgmlBlock):
    """Block `block` of `row` in a matrix of panels."""

    def __init__(
        self, format: Format, matrix: Value, block_count: Value, row: Value, block: Value
    ) -> None:
        self.format, self.layout = format, get_fast_layout(format)
        panel_block = row // PANEL_ROWS * block_count + block
        start = Pointer(matrix) + panel_block * (PANEL_ROWS * format.block_bytes)
        self._pieces = [
            (start + row % PANEL_ROWS * size + offset * PANEL_ROWS, offset, size)
            for offset, size in split_into_powers_of_two(format.block_bytes, PIECE_BYTES)
        ]
