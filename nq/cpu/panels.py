"""Staged access to quantized blocks with one row in each lane, in ggml's rows or in panels.

A panel interleaves as many rows as a vector has lanes. Its blocks are consecutive, and within a
block each 32-bit word is stored for every row before the next word, so one load reads it for all.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from operator import or_

from llvmlite import ir

from nq.blocks.arithmetic import divide_up
from nq.blocks.format import K_TILE, Format
from nq.cpu.vectors import CACHE_LINE, StridedRows
from nq.kernels.decode import BlockDecoder, LoopedBlockDecoder, WeightFragment
from nq.kernels.lanes import (
    I32,
    I64,
    Value,
    from_lanes,
    get_bit_width,
    loop,
    minimum,
    reduce_pairwise,
)
from nq.kernels.layouts import Layout, get_fast_layout, get_ggml_layout, split_into_powers_of_two
from nq.kernels.memory import Pointer
from nq.kernels.target import get_target

PREFETCH_BYTES = 8192  # the distance ahead of the words being read


class BlockAccessor:
    """Reads and writes the blocks of one row per lane. Subclasses define the memory layout."""

    layout: Layout

    def __init__(self, format: Format) -> None:
        self.format = format
        self._full_word_count, tail_bytes = divmod(format.block_bytes, 4)
        # A partial last word is stored as a 2-byte part, a 1-byte part or both: (offset, type).
        self._tail_parts = [
            (4 * self._full_word_count + offset, ir.IntType(8 * size))
            for offset, size in split_into_powers_of_two(tail_bytes, 2)
        ]

    def _load_words(self, block: Value, offset: int, element: ir.Type, count: int) -> list[Value]:
        raise NotImplementedError

    def _store_words(self, block: Value, offset: int, words: list[Value]) -> None:
        raise NotImplementedError

    def _load_tail_word(self, block: Value) -> Value:
        parts = [
            self._load_words(block, offset, element, 1)[0].to(I32, signed=False) << 8 * (offset % 4)
            for offset, element in self._tail_parts
        ]
        return reduce_pairwise(or_, parts)

    def read_block(self, block: Value) -> list[Value]:
        """Return the 32-bit words of the block at index `block`, in `self.layout`."""
        words = self._load_words(block, 0, I32, self._full_word_count)
        return [*words, self._load_tail_word(block)] if self._tail_parts else words

    def write_block(self, block: Value, words: list[Value]) -> None:
        self._store_words(block, 0, words[: self._full_word_count])
        for offset, element in self._tail_parts:
            self._store_words(block, offset, [(words[-1] >> 8 * (offset % 4)).to(element)])

    def iterate_fragments(self, block: Value) -> Iterator[tuple[Value | int, WeightFragment]]:
        """Yield (index of the first weight, fragment) for each K tile of `block`."""
        decoder = BlockDecoder(self.format, self.layout, self.read_block(block).__getitem__)
        starts = range(0, self.format.block_size, K_TILE)
        return ((start, decoder.get_fragment(start // K_TILE)) for start in starts)


class GgmlRows(BlockAccessor):
    """Consecutive rows of `block_count` blocks, in ggml's layout."""

    def __init__(self, format: Format, start: Value, block_count: Value, row_count: Value) -> None:
        super().__init__(format)
        self.layout = get_ggml_layout(format)
        self._rows = StridedRows(start, block_count * format.block_bytes, row_count)

    def _load_words(self, block: Value, offset: int, element: ir.Type, count: int) -> list[Value]:
        return self._rows.load(block * self.format.block_bytes + offset, element, count)

    def _store_words(self, block: Value, offset: int, words: list[Value]) -> None:
        self._rows.store(block * self.format.block_bytes + offset, words)


class GatheredRows(BlockAccessor):
    """Read-only rows of a matrix of panels, selected by the int64 array at `row_indices`."""

    def __init__(
        self,
        format: Format,
        matrix: Value,
        block_count: Value,
        row_count: Value,
        row_indices: Value,
    ) -> None:
        super().__init__(format)
        self.layout, lane_count = get_fast_layout(format), get_target().lane_count
        rows = [
            (Pointer(row_indices) + 8 * minimum(row_count - 1, lane)).load(I64)
            for lane in range(lane_count)
        ]
        self._source_lanes = [row % lane_count for row in rows]
        self._source_panels = [
            Pointer(matrix) + (row - row % lane_count) * block_count * format.block_bytes
            for row in rows
        ]

    def _load_words(self, block: Value, offset: int, element: ir.Type, count: int) -> list[Value]:
        size, lane_count = get_bit_width(element) // 8, get_target().lane_count
        starts = [
            panel + lane * size + block * (self.format.block_bytes * lane_count)
            for panel, lane in zip(self._source_panels, self._source_lanes, strict=True)
        ]
        return [
            from_lanes([(start + (offset + 4 * i) * lane_count).load(element) for start in starts])
            for i in range(count)
        ]


class Panel(BlockAccessor):
    """The panel at address `start`. It is padded to all lanes, so it needs no row count."""

    def __init__(self, format: Format, start: Value, *_: Value) -> None:
        super().__init__(format)
        self.layout = get_fast_layout(format)
        self._start, self._lane_count = Pointer(start), get_target().lane_count

    def _get_pointer(self, block: Value, offset: int) -> Pointer:
        block_stride = self.format.block_bytes * self._lane_count
        return self._start + block * block_stride + offset * self._lane_count

    def _load_words(self, block: Value, offset: int, element: ir.Type, count: int) -> list[Value]:
        return [
            self._get_pointer(block, offset + 4 * i).load(element, self._lane_count)
            for i in range(count)
        ]

    def _store_words(self, block: Value, offset: int, words: list[Value]) -> None:
        for i, word in enumerate(words):
            self._get_pointer(block, offset + 4 * i).store(word)

    def _load_word(self, block: Value, base_index: Value | int, index: int) -> Value:
        if index == self._full_word_count:
            return self._load_tail_word(block)
        pointer = self._get_pointer(block, 4 * index) + base_index * (4 * self._lane_count)
        return pointer.load(I32, self._lane_count)

    def iterate_fragments(self, block: Value) -> Iterator[tuple[Value | int, WeightFragment]]:
        read_fragment = self.bind_fragment_reader(block)
        k_tiles = loop(self.format.block_size // K_TILE)
        return ((k_tile * K_TILE, read_fragment(k_tile)) for k_tile in k_tiles)

    def bind_fragment_reader(self, block: Value) -> Callable[[Value], WeightFragment]:
        """Return a function from the index of a K tile of `block` to its fragment.

        Each call prefetches one K tile's bytes, so prefetches advance evenly, in address order.
        """
        format = self.format
        decoder = LoopedBlockDecoder(format, partial(self._load_word, block))
        k_tile_bytes = divide_up(format.block_bytes * self._lane_count * K_TILE, format.block_size)

        def read_fragment(k_tile: Value) -> WeightFragment:
            for offset in range(PREFETCH_BYTES, PREFETCH_BYTES + k_tile_bytes, CACHE_LINE):
                (self._get_pointer(block, 0) + k_tile * k_tile_bytes + offset).prefetch()
            return decoder.get_fragment(k_tile)

        return read_fragment
