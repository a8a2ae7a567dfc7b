"""The dequantization buffer, which transposes a panel into rows while codes are one byte each."""

from __future__ import annotations

from nq.blocks.format import K_TILE, Format
from nq.cpu.isa import get_host_isa
from nq.cpu.panels import BlockAccessor
from nq.cpu.vectors import StridedRows
from nq.kernels.decode import decode_weight
from nq.kernels.lanes import F32, I8, I32, I64, Value, loop, make_constant, maximum, where
from nq.kernels.memory import Local, Pointer

STRIP_WIDTH = 256  # columns; small, so that decoding one strip overlaps the previous strip's stores
CHUNK_SIZE = 16  # weights decoded at a time; it divides every format's group size


class Strip:
    """A range of a panel's columns, as rows of codes, with their scales and offsets.

    Each row is preceded by the last chunk of the previous strip, so a chunk may straddle strips.
    """

    def __init__(self, format: Format) -> None:
        self._format, self.block_count = format, max(STRIP_WIDTH // format.block_size, 1)
        self._row_stride = CHUNK_SIZE + self.block_count * format.block_size
        self._codes = Local(self._row_stride // 4, I32).address + CHUNK_SIZE
        self._factors = [  # the scales, then any offsets
            Local(1 + self.block_count * format.block_size // format.scale_stride)
            for _ in range(2 if format.offset else 1)
        ]

    def load_blocks(self, source: BlockAccessor, first_block: Value, block_count: Value) -> None:
        """Advance the strip to the `block_count` blocks of `source` from `first_block` on."""
        format, lane_count, row_stride = self._format, get_host_isa().lane_count, self._row_stride
        for row in range(lane_count):
            prefix = Pointer(self._codes) + (row * row_stride - CHUNK_SIZE)
            prefix.store((prefix + (row_stride - CHUNK_SIZE)).load(I8, CHUNK_SIZE))
        for factors in self._factors:
            factors[0] = factors[len(factors) - 1]
        rows = StridedRows(
            self._codes, make_constant(row_stride, I64), make_constant(lane_count, I64)
        )
        for block in loop(block_count):
            for start, fragment in source.iterate_fragments(first_block + block):
                column = block * format.block_size + start
                rows.store(column, [fragment.get_quad(i) for i in range(0, K_TILE, 4)])
                getters = fragment.get_scale, fragment.get_offset
                for factors, get_factor in zip(self._factors, getters, strict=False):
                    for i in range(0, K_TILE, format.scale_stride):
                        factors[1 + (column + i) // format.scale_stride] = get_factor(i)

    def bound_magnitudes(self, block_count: Value) -> Value:
        """Return, for each row, an upper bound on magnitudes in the first `block_count` blocks."""
        format, bound = self._format, Local(1, fill=0)
        for index in loop(block_count * (format.block_size // format.scale_stride)):
            scale, *offsets = (abs(factors[index + 1]) for factors in self._factors)
            bound[0] = maximum(sum(offsets, scale * max(map(abs, format.codes.levels))), bound[0])
        return bound[0]

    def decode_chunk(self, row: Value, column: Value, shift: Value | int) -> Value:
        """Return `CHUNK_SIZE` weights of `row`, starting at `column - shift`.

        `column` is a multiple of `CHUNK_SIZE`, and `shift` is less than `CHUNK_SIZE`.
        """
        scale_stride = self._format.scale_stride

        def load_factor(factors: Local, column: Value) -> Value:
            index = (column + scale_stride) // scale_stride * get_host_isa().lane_count + row
            return (Pointer(factors.address) + 4 * index).load(F32)

        is_before_column = make_constant(range(CHUNK_SIZE), I64, CHUNK_SIZE) < shift
        scale_and_offset = (
            where(
                is_before_column,
                load_factor(factors, column - CHUNK_SIZE),
                load_factor(factors, column),
            )
            for factors in self._factors
        )
        pointer = Pointer(self._codes) + row * self._row_stride + column + (0 - shift)
        codes = pointer.load(I8, CHUNK_SIZE).to(I32, signed=False)
        return decode_weight(self._format, codes, *scale_and_offset)
