"""The quantized matmul's task: the loops over rows, tokens and blocks around the micro-kernel.

Small batches multiply packed panels directly. For large ones, a tile's panels are first unpacked
into scratch that stays in cache, and the same micro-kernel (`nq.kernels.tile`) reads that.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from nq.blocks.arithmetic import divide_up
from nq.blocks.format import K_TILE, Format
from nq.cpu.activation_blocks import choose_activation_block
from nq.cpu.activations import Segment, iterate_segments
from nq.cpu.isa import get_host_isa
from nq.cpu.jit import kernel, staged
from nq.cpu.panels import Panel
from nq.kernels.activations import ActivationBlock, ActivationReader, get_activation_block_bytes
from nq.kernels.decode import WeightFragment
from nq.kernels.lanes import F32, I32, Value, loop, when, where
from nq.kernels.memory import Local, Pointer, load_row_index
from nq.kernels.tile import TileOperands, add_float_block, add_int8_block, make_activation_reader


class Tile(NamedTuple):
    """The compile-time configuration of the micro-kernel."""

    panel_count: int
    token_count: int
    unpacks: bool
    float_activations: bool

    def get_activation_block(self, format: Format) -> ActivationBlock | None:
        return None if self.float_activations else choose_activation_block(format)


class UnpackedBlock:
    """A decoded block in scratch. Each K tile is vectors of its quads, scales and any offsets."""

    def __init__(self, format: Format, panel: Value, block: Value) -> None:
        self._format, self._scale_count = format, K_TILE // format.scale_stride
        self._start = Pointer(panel) + block * self.compute_bytes(format, format.block_size)

    @staticmethod
    def compute_bytes(format: Format, column_count: int) -> int:
        """Return the size of `column_count` columns of an unpacked panel."""
        factor_count = column_count // format.scale_stride * (2 if format.offset else 1)
        return 4 * get_host_isa().lane_count * (column_count // 4 + factor_count)

    def _get_pointer(self, k_tile: Value | int, vector_index: int) -> Pointer:
        k_tile_bytes = self.compute_bytes(self._format, K_TILE)
        return self._start + k_tile * k_tile_bytes + vector_index * 4 * get_host_isa().lane_count

    def get_fragment(self, k_tile: Value | int) -> WeightFragment:
        format, lane_count = self._format, get_host_isa().lane_count

        def load_factor(first_factor: int, index: int) -> Value:
            vector_index = K_TILE // 4 + first_factor + index // format.scale_stride
            return self._get_pointer(k_tile, vector_index).load(F32, lane_count)

        return WeightFragment(
            format,
            lambda index: self._get_pointer(k_tile, index // 4).load(I32, lane_count),
            lambda index: load_factor(0, index),
            lambda index: load_factor(self._scale_count, index),
        )

    def store_fragment(self, k_tile: Value | int, fragment: WeightFragment) -> None:
        starts = range(0, K_TILE, self._format.scale_stride)
        vectors = [*map(fragment.get_quad, range(0, K_TILE, 4)), *map(fragment.get_scale, starts)]
        if self._format.offset:
            vectors += map(fragment.get_offset, starts)
        for vector_index, vector in enumerate(vectors):
            self._get_pointer(k_tile, vector_index).store(vector)


def _make_operands(
    format: Format, tile: Tile, panels: list[Value], block: Value, segment: Segment
) -> TileOperands:
    k_tiles_per_block = format.block_size // K_TILE
    stride = get_activation_block_bytes(tile.get_activation_block(format))

    def get_activation_readers(k_tile: Value | int) -> list[ActivationReader]:
        start = segment.origin + (block * k_tiles_per_block + k_tile) * (tile.token_count * stride)
        return [make_activation_reader(start + t * stride) for t in range(tile.token_count)]

    fragment_readers = [
        UnpackedBlock(format, panel, block).get_fragment
        if tile.unpacks
        else Panel(format, panel).bind_fragment_reader(block)
        for panel in panels
    ]
    # A run-time loop, because an unrolled block would overflow the processor's micro-op cache.
    return TileOperands(
        loop(segment.k_tiles.stop, segment.k_tiles.start),
        lambda k_tile: [read_fragment(k_tile) for read_fragment in fragment_readers],
        get_activation_readers,
        segment.k_tiles.start,
    )


@kernel
def compile_multiply(format: Format, tile: Tile) -> Callable[..., None]:
    """Compile the task that multiplies panels of `format` by prepared activations.

    `slots`, unless it is zero, points to each token's row index in `out`.
    """
    lane_count, block_bytes = get_host_isa().lane_count, format.block_bytes
    panels_per_tile, tokens_per_tile, unpacks = tile.panel_count, tile.token_count, tile.unpacks
    rows_per_tile = panels_per_tile * lane_count
    unpacked_bytes = UnpackedBlock.compute_bytes(format, format.block_size)

    @staged
    def unpack_panel(source: Value, out: Value, block_count: Value) -> None:
        for block in loop(block_count if unpacks else 0):
            for start, fragment in Panel(format, source).iterate_fragments(block):
                UnpackedBlock(format, out, block).store_fragment(start // K_TILE, fragment)

    @staged
    def multiply_tile(
        source: Value,
        panel_stride: Value,
        row_step: Value,
        block_count: Value,
        x: Value,
        out: Value,
        out_stride: Value,
        row_count: Value,
        slots: Value,
        first_token: Value,
        token_count: Value,
    ) -> None:
        """The tile's panels are `panel_stride` bytes apart, and `row_step` rows of the matrix."""
        get_host_isa().align_stack()
        # Panels beyond the matrix's last row repeat the first panel.
        panels = [
            source + where(row_count > panel * row_step, panel * panel_stride, 0)
            for panel in range(panels_per_tile)
        ]
        totals = Local(panels_per_tile * tokens_per_tile, fill=0)
        activation_block = tile.get_activation_block(format)
        add_block = (
            partial(add_int8_block, activation_block=activation_block)
            if activation_block
            else add_float_block
        )
        for segment in iterate_segments(
            activation_block, Pointer(x), tokens_per_tile, block_count, format.block_size // K_TILE
        ):
            for block in loop(segment.blocks.stop, segment.blocks.start):
                add_block(totals, format, _make_operands(format, tile, panels, block, segment))
        for t in range(tokens_per_tile):
            with when(first_token + t < token_count):
                start = Pointer(out) + load_row_index(slots, first_token + t) * out_stride
                for panel in range(panels_per_tile):
                    total = totals[panel * tokens_per_tile + t]
                    (start + panel * 4 * row_step).store(total, row_count - panel * row_step)

    def multiply_rows(
        task_index: int,
        scratch: int,
        rows_per_task: int,
        tokens_per_task: int,
        row_count: int,
        token_count: int,
        block_count: int,
        matrix: int,
        x: int,
        token_bytes: int,
        out: int,
        slots: int,
    ) -> None:
        token_task, row_task = divmod(task_index, divide_up(row_count, rows_per_task))
        first_token, first_row = token_task * tokens_per_task, row_task * rows_per_task
        stop_token = min(token_count, first_token + tokens_per_task)
        # A tile's packed panels are far apart, so that consecutive tiles read each of those memory
        # streams sequentially.
        row_step = lane_count if unpacks else divide_up(row_count, rows_per_tile) * lane_count
        for tile_start in range(
            first_row, min(row_count, first_row + rows_per_task), rows_per_tile
        ):
            row = tile_start if unpacks else tile_start // panels_per_tile
            source = matrix + row * block_count * block_bytes
            panel_stride = row_step * block_count * block_bytes
            if unpacks:
                for panel in range(min(panels_per_tile, divide_up(row_count - row, lane_count))):
                    unpack_panel(
                        source + panel * panel_stride,
                        scratch + panel * block_count * unpacked_bytes,
                        block_count,
                    )
                source, panel_stride = scratch, block_count * unpacked_bytes
            for token in range(first_token, stop_token, tokens_per_tile):
                multiply_tile(
                    source,
                    panel_stride,
                    row_step,
                    block_count,
                    x + token * token_bytes,
                    out + 4 * row,
                    4 * row_count,
                    row_count - row,
                    slots,
                    token,
                    token_count,
                )

    return multiply_rows
