"""The matrix product's micro-kernel: a few rows of one block times a few tokens, in registers.

`totals[r * token_count + t]` accumulates weight fragment r, with one row in each lane, times the
activations of token t, which are broadcast to all lanes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

from nq.blocks.format import K_TILE, Format
from nq.kernels.activations import ActivationBlock, ActivationReader
from nq.kernels.decode import WeightFragment, decode_weights
from nq.kernels.lanes import F32, I32, broadcast, multiply_add, to_lanes
from nq.kernels.memory import Local, Pointer
from nq.kernels.target import get_target


def make_activation_reader(address: Pointer) -> ActivationReader:
    """Return a reader of the activation block at `address`, with 16-byte loads if it is aligned."""
    if get_target().activation_alignment < 16:
        return lambda offset, element: (address + offset).load(element)
    load_vector = cache(lambda index: to_lanes((address + 16 * index).load(I32, 4)))
    return lambda offset, element: load_vector(offset // 16)[offset % 16 // 4].view(element)


class TileOperands(NamedTuple):
    """A tile's inputs for one block. The functions take an item of `k_tiles`."""

    k_tiles: Iterable[Any]  # a `range`, which is unrolled, or a run-time `loop`
    get_fragments: Callable[[Any], Sequence[WeightFragment]]
    get_readers: Callable[[Any], Sequence[ActivationReader]]
    first_k_tile: Any = 0


def add_int8_block(
    totals: Local,
    format: Format,
    operands: TileOperands,
    activation_block: ActivationBlock | None = None,
) -> None:
    """Add the products of one block of weights and int8 activations to `totals`."""
    activation_block = activation_block or ActivationBlock.from_format(format, get_target())
    partial_sums = Local(len(totals), fill=-0.0)  # LLVM eliminates an addition of -0.0

    def apply_activation_scales(readers: Sequence[ActivationReader]) -> None:
        for sum_index in range(len(totals)):
            scale = readers[sum_index % len(readers)](activation_block.scale_offset, F32)
            totals[sum_index] = multiply_add(partial_sums[sum_index], scale, totals[sum_index])
            partial_sums[sum_index] = -0.0

    for k_tile in operands.k_tiles:
        fragments, readers = operands.get_fragments(k_tile), operands.get_readers(k_tile)
        # A small tile is limited by add latency, so each K tile gets its own accumulators.
        sums = Local(len(totals), fill=-0.0) if len(totals) < 4 else partial_sums
        for start in range(0, K_TILE, activation_block.scale_stride):
            _add_int8_scale_stride(sums, activation_block, fragments, readers, start)
        for sum_index in range(len(totals)) if sums is not partial_sums else ():
            partial_sums[sum_index] += sums[sum_index]
        if activation_block.size == K_TILE:
            apply_activation_scales(readers)
    if activation_block.size > K_TILE:
        apply_activation_scales(operands.get_readers(operands.first_k_tile))


def _add_int8_scale_stride(
    partial_sums: Local,
    activation_block: ActivationBlock,
    fragments: Sequence[WeightFragment],
    readers: Sequence[ActivationReader],
    start: int,
) -> None:
    target, max_code = get_target(), fragments[0].format.max_code
    dots = [
        [activation_block.start_dot(read_field, start, max_code) for read_field in readers]
        for _ in fragments
    ]
    for index in range(start, start + activation_block.scale_stride, 4):
        quads = [fragment.get_quad(index) for fragment in fragments]
        for t, read_field in enumerate(readers):
            activations = broadcast(read_field(index, I32), target.lane_count)
            for r, quad in enumerate(quads):
                dots[r][t].add(quad, activations)
    for r, fragment in enumerate(fragments):
        scale, offset = (
            fragment.get_scale(start),
            fragment.get_offset(start) if activation_block.has_offsets else None,
        )
        for t, read_field in enumerate(readers):
            sum_index = r * len(readers) + t
            value = multiply_add(
                activation_block.finish_dot(read_field, dots[r][t]), scale, partial_sums[sum_index]
            )
            if offset is not None:
                value = multiply_add(
                    offset, read_field(activation_block.get_sum_offset(start), F32), value
                )
            partial_sums[sum_index] = value


def add_float_block(totals: Local, format: Format, operands: TileOperands) -> None:
    """Add the products of one block of weights and float32 activations to `totals`."""
    for k_tile in operands.k_tiles:
        fragments, readers = operands.get_fragments(k_tile), operands.get_readers(k_tile)
        for column, values in enumerate(zip(*map(decode_weights, fragments), strict=True)):
            for t, read_field in enumerate(readers):
                activation = broadcast(read_field(4 * column, F32), get_target().lane_count)
                for r, weight in enumerate(values):
                    sum_index = r * len(readers) + t
                    totals[sum_index] = multiply_add(weight, activation, totals[sum_index])
