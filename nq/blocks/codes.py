"""Non-uniform encodings of a weight's integer level: lookup tables, base-3 digits and grids."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nq.blocks.fields import Field, Integer


@dataclass(frozen=True, eq=False)
class Table(Field):
    """Codes that index a lookup table of up to 16 `levels`."""

    levels: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Trits(Field):
    """Ternary levels, stored as the base-3 digits of `byte / 256`; a level is its digit minus one.

    Each of `sections` is (byte count, digits per byte). Its weights are the leading digit of every
    byte, then the second digit of every byte, and so on.
    """

    sections: tuple[tuple[int, int], ...]
    levels = (-1, 0, 1)

    @cached_property
    def quads(self) -> list[tuple[int, int]]:
        """For each four consecutive weights: their first byte's index and their digit index."""
        starts = np.cumsum([0, *(size for size, _ in self.sections)]).tolist()
        return [
            (start + byte, digit)
            for start, (size, digits) in zip(starts, self.sections, strict=False)
            for digit in range(digits)
            for byte in range(0, size, 4)
        ]


@dataclass(frozen=True, eq=False)
class Grid(Field):
    """Codes that index a codebook entry of 4 or 8 weights, each one of `values`.

    A set bit of `signs` negates its weight; with 7 bits for 8 weights, the eighth is their even
    parity. Alternatively, a bit of `shifts` adds -1 to its weights' levels if set, and +1 if clear.
    """

    codebook: str  # the name of its class in gguf.quants
    values: tuple[int, ...]
    signs: Field | None = None
    shifts: Field | None = None

    @property
    def modifier(self) -> Field:
        """The `signs` field or the `shifts` field, whichever this grid has."""
        modifier = self.signs or self.shifts
        assert modifier
        return modifier

    @property
    def entry_size(self) -> int:
        return 4 if len(self.values) > 4 else 8

    @property
    def levels(self) -> tuple[int, ...]:
        """The level of each of `values` with the modifier bit clear, then with it set."""
        if self.signs:
            return (*self.values, *(-value for value in self.values))
        return tuple(value + shift for shift in (1, -1) for value in self.values)

    @cached_property
    def digits(self) -> np.ndarray:
        """The codebook, as indices into `values` of shape (entry count, `entry_size`)."""
        from gguf import quants

        codec = getattr(quants, self.codebook)
        codec.init_grid()
        return np.unique(codec.grid, return_inverse=True)[1].reshape(-1, self.entry_size)


Codes = Integer | Table | Trits | Grid


def count_weights(codes: Codes) -> int:
    """Return the number of weights that `codes` encodes in one block."""
    if isinstance(codes, Trits):
        return 4 * len(codes.quads)
    return codes.count * (codes.entry_size if isinstance(codes, Grid) else 1)
