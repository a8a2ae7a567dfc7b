"""A fast test for blocks that may be on their format's grid, that is, exactly representable.

It checks a necessary condition, on windows of 8 weights of one group. On the grid, unequal weights
differ by a minimum fraction of the largest one, also after rounding to bfloat16. Where that
fraction is too small to reject ordinary weights, it tests instead for a common divisor, which
rounding does not preserve.
"""

from __future__ import annotations

from functools import cache, reduce
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from nq.blocks.codes import Integer
from nq.blocks.fields import Single
from nq.blocks.format import Format
from nq.kernels.lanes import F32, I32, Value, fma, maximum, minimum, reduce_pairwise, where
from nq.kernels.masks import loop_while_any
from nq.kernels.memory import Local
from nq.kernels.target import get_target

WINDOW_SIZE = 8
ROUNDING_TOLERANCE = 2.0**-7  # two bfloat16 rounding errors, relative to the largest weight
FLOAT32_TOLERANCE = 2.0**-20  # a few float32 rounding errors
# fmt: off
SORTING_NETWORK = (  # the index pairs of Batcher's odd-even merge sort of 8 values
    (0, 1), (2, 3), (4, 5), (6, 7), (0, 2), (1, 3), (4, 6), (5, 7), (1, 2), (5, 6),
    (0, 4), (1, 5), (2, 6), (3, 7), (2, 4), (3, 5), (1, 2), (3, 4), (5, 6),
)
# fmt: on


class LevelSpacing(NamedTuple):
    min_gap: float  # between levels, relative to the largest magnitude or, with offsets, the range
    uses_magnitudes: bool  # whether `min_gap` is between the levels' magnitudes
    allows_rounding: bool  # whether weights that were rounded to 16 bits are detected


def get_usable_levels(format: Format) -> np.ndarray:
    """Return the distinct levels within `format.search.limits`, in ascending order."""
    levels = np.unique(format.codes.levels)
    low, high = format.search.limits or (levels[0], levels[-1])
    return levels[(low <= levels) & (levels <= high)]


@cache
def get_level_spacing(format: Format) -> LevelSpacing:
    levels = get_usable_levels(format)
    extent = np.ptp(levels) if format.offset else np.abs(levels).max()
    signed_gap, magnitude_gap = (
        float(np.diff(np.unique(values)).min(initial=extent) / extent)
        for values in (levels, np.abs(levels))
    )
    uses_magnitudes = not format.offset and 2 * magnitude_gap > signed_gap
    min_gap = magnitude_gap if uses_magnitudes else signed_gap
    is_dense = isinstance(format.codes, Integer) and min_gap < max(2 / format.block_size, 1 / 64)
    return LevelSpacing(min_gap, uses_magnitudes, allows_rounding=not is_dense)


def check_window(
    format: Format, x: Local, first: Value | int = 0, stride: Value | int = 1
) -> Value:
    """Return a mask of the lanes whose 8 weights `x[first + i * stride]` may be on the grid."""
    spacing, values = get_level_spacing(format), [x[first + i * stride] for i in range(WINDOW_SIZE)]
    if not spacing.allows_rounding and not isinstance(format.scale, Single):
        values = [value - values[0] for value in values[1:]] if format.offset else values
        magnitudes = list(map(abs, values))
        step = reduce_pairwise(maximum, magnitudes) * spacing.min_gap
        return _has_common_divisor(magnitudes, step, step * 2.0**-5)
    if spacing.uses_magnitudes:  # non-negative floats sort faster as integers
        values = [abs(value).view(I32) for value in values]
    for i, j in SORTING_NETWORK:
        values[i], values[j] = minimum(values[i], values[j]), maximum(values[i], values[j])
    values = [value.view(F32) for value in values]
    extent = values[-1] - values[0] if format.offset else maximum(values[-1], -values[0])
    gaps = [high - low for low, high in pairwise(values)]
    if not spacing.allows_rounding:
        # Multiples of a float32 scale are rounded, and large quotients would amplify the errors.
        step = extent * spacing.min_gap
        return _has_common_divisor(gaps, step, step * 2.0**-3)
    threshold = extent * (spacing.min_gap - ROUNDING_TOLERANCE)
    # Subtracting 1 from the bits and clearing the sign ranks a gap of 0 highest.
    ranks = [gap.view(I32) - 1 & 0x7FFFFFFF for gap in gaps]
    return reduce_pairwise(minimum, ranks) >= threshold.view(I32) - 1


def _has_common_divisor(magnitudes: list[Value], min_step: Value, tolerance: Value) -> Value:
    """Apply a step of Euclid's algorithm per value, and test the divisor against `min_step`."""

    def reduce_divisor(divisor: Value, magnitude: Value) -> Value:
        remainder = abs(fma(-get_target().round(magnitude / divisor), divisor, magnitude))
        return where(remainder > tolerance, remainder, divisor)

    # Two independent chains halve the latency.
    start = maximum(reduce_pairwise(maximum, magnitudes), min_step)
    first, second = (reduce(reduce_divisor, magnitudes[i::2], start) for i in range(2))
    return reduce_divisor(minimum(first, second), maximum(first, second)) >= min_step - tolerance


def may_be_on_grid(format: Format, x: Local, candidates: Value | None = None) -> Value:
    """Return a mask of the lanes, among `candidates`, whose block `x` passes every window's test.

    Each group is covered twice: by consecutive weights, then by interleaved ones.
    """
    passed = Local(1, I32, fill=1 if candidates is None else candidates.to(I32, signed=False))
    window_count, windows_per_group = (
        format.block_size // WINDOW_SIZE,
        format.group_size // WINDOW_SIZE,
    )
    for index in loop_while_any(2 * window_count, lambda: passed[0] > 0):
        window, is_interleaved = index % window_count, index >= window_count
        group_start = window // windows_per_group * format.group_size
        first = where(
            is_interleaved, group_start + window % windows_per_group, window * WINDOW_SIZE
        )
        stride = 1 + is_interleaved.to(index.element, signed=False) * (windows_per_group - 1)
        passed[0] = where(check_window(format, x, first, stride), passed[0], 0)
    return passed[0] > 0
