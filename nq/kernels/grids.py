"""Vector quantization of a group: every 4 or 8 weights take the nearest entry of a codebook.

The search is exhaustive. An entry's cost is a sum over its positions, and entries with a common
suffix share their partial sums and minima, so it takes about one instruction per entry.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from operator import or_, xor

import numpy as np

from nq.blocks.codes import Grid
from nq.blocks.format import Format
from nq.kernels.fitting import Fit, invert_scale
from nq.kernels.lanes import (
    F32,
    I32,
    Value,
    clip,
    fma,
    loop,
    maximum,
    minimum,
    reduce_pairwise,
    where,
)
from nq.kernels.memory import Local, Pointer, call_outlined
from nq.kernels.search import Group, WordWriter
from nq.kernels.target import get_target

WEIGHTS_PER_SIGN_BYTE = 8
# Each cost is stored above a tag. The sum of an entry's tags encodes its digits, and identifies it.
TAG_BITS, COST_BITS = 13, 18
INDEX_BITS = 16


def _compute_min_cost(grid: Grid, costs: Local) -> Value:
    """Return, per lane, the minimum over entries of the sum of `costs[position, digit]`."""

    @cache
    def minimize_over_suffixes(suffixes: frozenset[tuple[int, ...]]) -> Value:
        position = grid.entry_size - len(min(suffixes))
        totals = []
        for digit in sorted({suffix[0] for suffix in suffixes}):
            remainders = frozenset(suffix[1:] for suffix in suffixes if suffix[0] == digit)
            cost = costs[position * len(grid.values) + digit]
            totals.append(
                cost + minimize_over_suffixes(remainders)
                if position < grid.entry_size - 1
                else cost
            )
        return reduce_pairwise(minimum, totals)

    return minimize_over_suffixes(frozenset(map(tuple, grid.digits.tolist())))


@cache
def _build_entry_table(grid: Grid) -> np.ndarray:
    """Return a table from an entry's tag to its index, with its digits above the low INDEX_BITS."""
    positions, entries = np.arange(grid.entry_size), np.zeros(1 << TAG_BITS, np.uint32)
    digits = (grid.digits << positions * (16 // grid.entry_size)).sum(1)
    entries[grid.digits @ len(grid.values) ** positions] = (
        np.arange(len(digits)) | digits << INDEX_BITS
    )
    return entries.view(np.int32)


class GridGroup(Group):
    """A group whose levels are the entries of a `Grid` codebook, with signs or shifts."""

    def __init__(self, format: Format, x: Local, first: Value, importance: Pointer | None) -> None:
        super().__init__(format, x, first, importance)
        assert isinstance(format.codes, Grid)
        self._grid, self._entry_size = format.codes, format.codes.entry_size
        self._joint_code_size = format.joint_code_size
        # One half for each of the two shifts; the better result is copied to the first half.
        self._levels, self._indices = (
            Local(2 * format.group_size),
            Local(2 * format.group_size, I32),
        )
        self._modifiers = Local(format.group_size // self._joint_code_size, I32)

    def bind_levels(self, fit: Fit) -> Callable[[Value], Value]:
        inverse = invert_scale(fit.scale, self.format.scale)
        for start in loop(self.format.group_size, step=self._joint_code_size):
            self._choose_joint_code(start, inverse)
        return self._levels.__getitem__

    def bind_joint_levels(self, fit: Fit) -> Callable[[Value], list[Value]]:
        inverse = invert_scale(fit.scale, self.format.scale)

        def choose_levels(start: Value) -> list[Value]:
            self._choose_joint_code(start, inverse)
            return [self._levels[start + i] for i in range(self._joint_code_size)]

        return choose_levels

    def _choose_joint_code(self, start: Value, inverse: Value) -> None:
        choose = self._choose_signs if self._grid.signs else self._choose_shift
        self._modifiers[start // self._joint_code_size] = choose(start, inverse)

    def store_codes(self, fit: Fit, store: WordWriter) -> None:
        self.bind_levels(fit)
        for entry in range(self.format.group_size // self._entry_size):
            store(self._grid, entry, self._indices[entry * self._entry_size])
        for index, modifier in enumerate(self._modifiers):
            store(self._grid.modifier, index, modifier)

    def bind_stored_levels(self, fit: Fit) -> Callable[[Value], Value]:
        return self._levels.__getitem__

    def _choose_signs(self, start: Value, inverse: Value) -> Value:
        positions = [self.get_weight(start + i) * inverse for i in range(WEIGHTS_PER_SIGN_BYTE)]
        negative = [position < 0 for position in positions]
        if self._grid.modifier.width < WEIGHTS_PER_SIGN_BYTE:
            flips = self._choose_sign_flips(start, positions, reduce_pairwise(xor, negative))
            negative = list(map(xor, negative, flips))
        magnitudes = [
            where(sign, -position, position)
            for sign, position in zip(negative, positions, strict=True)
        ]
        for i in range(0, WEIGHTS_PER_SIGN_BYTE, self._entry_size):
            values, self._indices[start + i] = self._find_nearest_entry(
                start + i, magnitudes[i : i + self._entry_size]
            )
            for index, value in enumerate(values, i):
                self._levels[start + index] = where(negative[index], -value, value)
        return reduce_pairwise(
            or_, [sign.to(I32, signed=False) << i for i, sign in enumerate(negative)]
        )

    def _choose_sign_flips(
        self, start: Value, positions: list[Value], has_odd_parity: Value
    ) -> list[Value]:
        """Return a mask per weight: where parity is odd, the one whose sign costs least to flip."""
        keys = []
        for i, magnitude in enumerate(map(abs, positions)):
            error_unflipped, error_flipped = (
                reduce_pairwise(minimum, [abs(magnitude - v) for v in self._grid.values]),
                magnitude + self._grid.values[0],
            )
            loss = self.get_importance(start + i) * fma(
                error_flipped, error_flipped, -(error_unflipped * error_unflipped)
            )
            keys.append(abs(loss).view(I32) & -WEIGHTS_PER_SIGN_BYTE | i)
        min_key = reduce_pairwise(minimum, keys)
        return [has_odd_parity & key.equals(min_key) for key in keys]

    def _choose_shift(self, start: Value, inverse: Value) -> Value:
        errors, group_size = Local(2), self.format.group_size
        for option in loop(2):
            shift, errors[option] = (1 - 2 * option).to(F32), 0
            for first in loop(start + self._joint_code_size, start, WEIGHTS_PER_SIGN_BYTE):
                positions = [
                    fma(self.get_weight(first + i), inverse, -shift)
                    for i in range(WEIGHTS_PER_SIGN_BYTE)
                ]
                values, self._indices[option * group_size + first] = self._find_nearest_entry(
                    first, positions
                )
                for i, (position, value) in enumerate(zip(positions, values, strict=True)):
                    error = position - value
                    errors[option] = fma(
                        self.get_importance(first + i) * error, error, errors[option]
                    )
                    self._levels[option * group_size + first + i] = value + shift
        is_shifted_down = errors[1] < errors[0]
        for array, step in (self._levels, 1), (self._indices, WEIGHTS_PER_SIGN_BYTE):
            for index in loop(start + self._joint_code_size, start, step):
                array[index] = where(is_shifted_down, array[group_size + index], array[index])
        return is_shifted_down.to(I32, signed=False)

    def _find_nearest_entry(
        self, first: Value, positions: list[Value]
    ) -> tuple[list[Value], Value]:
        """Return the values and the index of the codebook entry nearest to `positions`."""
        values, entry_size = self._grid.values, self._entry_size
        importance = [self.get_importance(first + i) for i in range(entry_size)]
        # Costs are relative to each position's nearest value, and saturate at max_cost.
        max_cost = 2**COST_BITS // entry_size - 1
        cost_scale = max_cost / (
            reduce_pairwise(maximum, importance)
            * float((values[1] - values[0]) ** 2 * 2 * len(values))
        )
        costs = Local(entry_size * len(values), I32)
        for i, position in enumerate(positions):
            cost_factor, clipped = (
                importance[i] * cost_scale,
                clip(position, -4 * values[-1], 4 * values[-1]),
            )
            distances = [fma(clipped, -2 * value, value * value) for value in values]
            min_distance = reduce_pairwise(minimum, distances)
            for digit, value in enumerate(distances):
                cost = minimum((value - min_distance) * cost_factor, max_cost).to(I32)
                costs[i * len(values) + digit] = cost << TAG_BITS | digit * len(values) ** i
        total = call_outlined(
            f"nq_nearest_{self._grid.codebook}", partial(_compute_min_cost, self._grid), costs
        )
        entry = get_target().lookup(_build_entry_table(self._grid), total)
        values_by_digit = np.resize(np.array(values, np.float32), 4 if entry_size == 8 else 8)
        entry_values = [
            get_target().lookup(values_by_digit, entry >> INDEX_BITS + i * (16 // entry_size))
            for i in range(entry_size)
        ]
        return entry_values, entry & 2**INDEX_BITS - 1
