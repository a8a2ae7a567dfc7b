"""`Format`, the description of a block format from which all of its kernels are generated."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nq.blocks.codes import Codes, Grid, Table, count_weights
from nq.blocks.fields import Description, Field, Float, Integer

K_TILE = 32  # consecutive weights of a row that kernels decode together; divides every block size


@dataclass(frozen=True)
class Search:
    """The initial candidates of the quantizer's scale search; each is refitted, then compared.

    An item of `starts` is the level to which a group's largest magnitude maps or, in a format with
    offsets, the levels of its minimum and maximum. The first should give round-to-nearest. Each of
    `subscale_deltas` is added to the best candidate's sub-scale (and sub-offset) code.
    """

    starts: tuple[tuple[float, ...], ...]
    unweighted_start_count: int | None = None  # how many to try without an imatrix; None for all
    subscale_deltas: tuple[tuple[float, ...], ...] = ((0, 0),)
    limits: tuple[int, int] | None = None  # the minimum and maximum level, if not all are usable


@dataclass(frozen=True, eq=False, repr=False)
class Format(Description):
    """A block format: `weight = scale * subscale * level + offset * suboffset`.

    A weight's level is the small integer that its code in `codes` represents. Absent `subscales`
    and `suboffsets` are 1, and an absent `offset` is 0. The fields must cover each bit of a block
    exactly once. `ggml_id` is the type's number in GGUF files, and `search` configures the
    quantizer. `nq.formats` maps names to the built-in formats.
    """

    name: str
    ggml_id: int
    codes: Codes
    scale: Float
    search: Search
    subscales: Integer | None = None
    offset: Float | None = None
    suboffsets: Integer | None = None
    sums: Field | None = None  # partial sums of weights (Float) or levels (Integer); write-only

    def __post_init__(self) -> None:
        bit_positions = np.sort(np.concatenate([field.bits.ravel() for field in self.fields]))
        if self.block_size % K_TILE or (self.group_size != 16 and self.group_size % K_TILE):
            raise ValueError(
                f"{self.name} has block_size={self.block_size} and group_size={self.group_size}; "
                f"both must be multiples of {K_TILE}, except that group_size may be 16"
            )
        codes = self.codes
        max_width = {Integer: 8, Table: 4}.get(type(codes), codes.width)
        if codes.width > max_width or getattr(codes, "step", 1) != 1:
            raise ValueError(
                f"the codes of {self.name} must have width <= {max_width} and step=1; "
                f"got width={codes.width} and step={getattr(codes, 'step', 1)}"
            )
        if isinstance(codes, Table) and len(codes.levels) != 2**codes.width:
            raise ValueError(
                f"the table of {self.name} needs {2**codes.width} levels, one per code; "
                f"got {len(codes.levels)}"
            )
        if any(level % 1 for level in codes.levels) or self.max_code > 255:
            raise ValueError(f"the levels of {self.name} must be integers that fit a byte")
        if not np.array_equal(bit_positions, np.arange(8 * self.block_bytes)):
            raise ValueError(f"the fields of {self.name} must cover each bit of a block once")

    def __repr__(self) -> str:
        return f"Format({self.name}, {self.block_size} weights in {self.block_bytes} bytes)"

    @cached_property
    def fields(self) -> tuple[Field, ...]:
        modifier = self.codes.modifier if isinstance(self.codes, Grid) else None
        scales = self.subscales, self.suboffsets, self.scale, self.offset
        return tuple(field for field in (self.codes, modifier, *scales, self.sums) if field)

    @cached_property
    def block_size(self) -> int:
        """The number of weights in a block."""
        return count_weights(self.codes)

    @cached_property
    def block_bytes(self) -> int:
        return sum(field.bits.size for field in self.fields) // 8

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.block_bytes / self.block_size

    @property
    def group_count(self) -> int:
        """The number of groups in a block. A group is consecutive weights that share a scale."""
        return (self.subscales or self.scale).count

    @property
    def group_size(self) -> int:
        return self.block_size // self.group_count

    @property
    def scale_stride(self) -> int:
        """The number of consecutive weights of a K tile that share a scale."""
        return min(K_TILE, self.group_size)

    @property
    def activation_block_size(self) -> int:
        """The number of activations that share a scale in ggml's matrix products."""
        return 256 if self.block_size == 256 else K_TILE

    @property
    def joint_code_size(self) -> int:
        """The number of weights coded together: 1 or, in a grid, those that share a modifier."""
        return self.block_size // self.codes.modifier.count if isinstance(self.codes, Grid) else 1

    @cached_property
    def zero(self) -> int:
        """The power of two, or zero, that is added to every level to make it unsigned."""
        min_level = int(min(self.codes.levels))
        return 1 << (-min_level - 1).bit_length() if min_level < 0 else 0

    @cached_property
    def max_code(self) -> int:
        """The maximum level plus `zero`."""
        return int(max(self.codes.levels)) + self.zero
