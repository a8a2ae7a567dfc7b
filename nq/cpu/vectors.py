"""Staged vector access to row-major memory: along a row, or transposed to one row per lane."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from llvmlite import ir

from nq.kernels.lanes import Value, get_bit_width, loop, minimum, reduce_pairwise, shuffle, when
from nq.kernels.layouts import split_into_powers_of_two
from nq.kernels.memory import Pointer
from nq.kernels.target import get_target

CACHE_LINE = 64


def iterate_vectors(
    element_count: Value, elements_per_lane: int = 1
) -> Iterator[tuple[Value, Value | None]]:
    """Emit a loop over `element_count` elements, and yield (first element, `valid_count`).

    The body is emitted twice: for whole vectors with `valid_count=None`, then for the remainder.
    """
    step = elements_per_lane * get_target().lane_count
    remainder = element_count % step
    for start in loop(element_count - remainder, step=step):
        yield start, None
    with when(remainder > 0):
        yield element_count - remainder, remainder


def reduce_lanes(combine: Callable[[Value, Value], Value], value: Value) -> Value:
    """Reduce the lanes of `value` to a scalar, by repeatedly combining its two halves."""
    while (half := value.count // 2) > 0:
        halves = (shuffle(value, value, range(first, first + half)) for first in (0, half))
        value = combine(*halves)
    return value


def transpose_lanes(vectors: list[Value]) -> list[Value]:
    """Transpose each square of `len(vectors)` lanes, a power of two. It is its own inverse."""
    lane_count, vectors = vectors[0].count, list(vectors)
    lanes = range(lane_count)
    for step in (1 << power for power in reversed(range(len(vectors).bit_length() - 1))):
        for i in (i for i in range(len(vectors)) if not i & step):
            a, b = vectors[i], vectors[i + step]
            vectors[i] = shuffle(a, b, (lane_count + n - step if n & step else n for n in lanes))
            vectors[i + step] = shuffle(
                a, b, (lane_count + n if n & step else n + step for n in lanes)
            )
    return vectors


class StridedRows:
    """Rows `stride` bytes apart, one for each lane. Lanes from `row_count` on repeat the last."""

    def __init__(self, start: Value, stride: Value, row_count: Value) -> None:
        self._row_pointers = [
            Pointer(start) + minimum(row_count - 1, lane) * stride
            for lane in range(get_target().lane_count)
        ]

    def load(self, offset: Value | int, element: ir.Type, column_count: int) -> list[Value]:
        """Load `column_count` columns, as one vector each, from byte `offset` of the rows."""
        columns: list[Value] = []
        for first, length in split_into_powers_of_two(column_count, get_target().lane_count):
            part_offset = offset + first * get_bit_width(element) // 8
            parts = [(row + part_offset).load(element, length) for row in self._row_pointers]
            columns += transpose_lanes(
                [reduce_pairwise(_concatenate_lanes, parts[i::length]) for i in range(length)]
            )
        return columns

    def store(self, offset: Value | int, columns: Sequence[Value]) -> None:
        """Store `columns`, one vector each, at byte `offset` of the rows."""
        squares = [
            (first, length, transpose_lanes(list(columns[first : first + length])))
            for first, length in split_into_powers_of_two(len(columns), get_target().lane_count)
        ]
        # In reverse, so that the last row's own lane overwrites the lanes that repeat it.
        for lane, row in reversed(list(enumerate(self._row_pointers))):
            for first, length, vectors in squares:
                vector, first_lane = vectors[lane % length], lane - lane % length
                pointer = row + offset + first * get_bit_width(vector.element) // 8
                pointer.store(shuffle(vector, vector, range(first_lane, first_lane + length)))

    def prefetch(self, offset: Value | int) -> None:
        for row in self._row_pointers:
            (row + offset).prefetch()


def _concatenate_lanes(a: Value, b: Value) -> Value:
    return shuffle(a, b, range(2 * a.count))
