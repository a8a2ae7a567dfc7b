"""The portable CPU target: generic vector operations, and tiles that fit 16 vector registers."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

from nq.blocks.arithmetic import divide_up
from nq.blocks.format import Format
from nq.kernels.lanes import I8, I32, Value
from nq.kernels.target import BYTE_ONES, Target

TileShapes = tuple[tuple[int, int], ...]


def choose_tile_shape(shapes: TileShapes, token_count: int) -> tuple[int, int]:
    """Return the one of `shapes` with the lowest estimated cost for `token_count` tokens.

    A pass over the weights costs its tile's token count, padding included, plus 0.7 for the loads.
    """
    return min(shapes, key=lambda shape: divide_up(token_count, shape[1]) * (shape[1] + 0.7))


class Cpu(Target):
    """The base class of CPU instruction sets, which override what they do faster."""

    # Tile shapes as (vector count, token count). Each keeps its accumulators in registers.
    fused_tiles: TileShapes = ((1, 1), (1, 2), (1, 4))  # packed panels, int8 activations
    unpacked_tile = (1, 4)  # unpacked panels, int8 activations
    float_tiles: TileShapes = ((2, 1), (2, 4))  # packed panels, float32 activations
    dense_tiles: TileShapes = ((4, 1), (3, 3))  # dense weights
    min_unpack_token_count = 9  # the smallest batch that amortizes unpacking a panel

    has_bfloat16_dot = False

    def list_fused_tiles(self, format: Format) -> TileShapes:
        """Return the tiles that multiply packed panels of `format` by int8 activations."""
        return self.fused_tiles

    def add_bfloat16_dot(self, a: Value, b: Value, total: Value) -> Value:
        """Add to each float32 lane of `total` the dot product of its bfloat16 pairs in `a`, `b`."""
        raise NotImplementedError

    def bind_trit_decoder(self, quad: Value) -> Callable[[int], Value]:
        """Decode in 8-bit lanes. Tripling preserves the offset of 128 for signed comparisons."""

        @cache
        def get_fraction(position: int) -> Value:
            if position:
                return get_fraction(position - 1) * 3
            return (quad ^ 0x80 * BYTE_ONES).view(I8)

        def decode_digit(position: int) -> Value:
            # Each mask is -1 where the fraction exceeds that third of 256.
            masks = ((get_fraction(position) > limit - 128).to(I8) for limit in (85, 170))
            return (-next(masks) - next(masks)).view(I32)

        return decode_digit

    def align_stack(self) -> None:
        """Align the current function's spill slots to whole vectors, where the ABI does not."""

    def emit_pause(self) -> None:
        """Emit the processor's hint for a spin-wait loop."""
