"""Enumeration of the scales and offsets that put a group's weights on levels, within a tolerance.

It is the first step of `nq.cpu.scale_recovery`. This is scalar float64 code that reads the format
from tables, so one kernel serves all formats.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
from numba.extending import register_jitable

from nq.blocks.codes import Grid
from nq.blocks.format import Format
from nq.kernels.grid_detection import (
    FLOAT32_TOLERANCE,
    ROUNDING_TOLERANCE,
    get_level_spacing,
    get_usable_levels,
)

# Arrays here are views of memory that the caller owns, so they need no reference counting.
scalar_function = register_jitable(error_model="numpy", _nrt=False, no_cfunc_wrapper=True)

EXACT_TOLERANCE = 2.0**-23  # float32 rounding of decoded weights, relative to the group's largest
MAX_LEVEL = 255
LEVEL_TABLE = np.dtype(
    [
        ("has_offset", np.bool_),
        ("is_uniform", np.bool_),  # whether the levels are consecutive integers
        ("min_level", np.float64),
        ("max_level", np.float64),
        ("tolerance", np.float64),  # relative to the group's largest magnitude
        ("level_count", np.int64),
        ("levels", np.float64, MAX_LEVEL + 1),  # by ascending magnitude
        ("nearest_level", np.float64, 2 * MAX_LEVEL + 1),  # indexed by an integer + MAX_LEVEL
        ("entry_size", np.int64),  # 0 where there is no codebook
        ("digits", np.int64, 2 * MAX_LEVEL + 1),  # indexed by a level + MAX_LEVEL
        ("digit_base", np.int64),
        ("is_entry", np.uint8, 1 << 13),  # indexed by an entry's digits, in `digit_base`
    ],
    align=True,
)
# With scale s and offset o instead, the levels' squared error is `residual + variance * (s -
# scale)**2 + group_size * (o - offset + mean * (s - scale))**2`. Without offsets, `mean` is 0.
# With them, the levels may also be raised by any integer below `shift_count`.
GROUP_FIT = np.dtype(
    [(name, np.float64) for name in ("scale", "offset", "residual", "variance", "mean")]
    + [("shift_count", np.int64)]
)


@cache
def build_level_table(format: Format) -> np.ndarray:
    levels, table = get_usable_levels(format), np.zeros(1, LEVEL_TABLE)
    allows_rounding = get_level_spacing(format).allows_rounding
    table["tolerance"] = ROUNDING_TOLERANCE if allows_rounding else FLOAT32_TOLERANCE
    table["is_uniform"], table["min_level"], table["max_level"] = (
        (np.diff(levels) == 1).all(),
        *levels[[0, -1]],
    )
    table["has_offset"], table["level_count"] = bool(format.offset), len(levels)
    order = np.argsort(np.abs(levels - 0.25))  # the positive one of a pair first
    table["levels"][0, : len(levels)] = levels[order]
    integers = np.arange(-MAX_LEVEL, MAX_LEVEL + 1)
    table["nearest_level"] = levels[np.abs(integers[:, None] - levels).argmin(1)]
    if isinstance(grid := format.codes, Grid):
        base = len(grid.values)
        table["entry_size"], table["digit_base"] = grid.entry_size, base
        table["digits"][0, np.add(grid.levels, MAX_LEVEL)] = np.arange(2 * base) % base
        table["is_entry"][0, grid.digits @ base ** np.arange(grid.entry_size)[::-1]] = True
    return table


@cache
def get_max_fit_count(format: Format) -> int:
    # Each level range and subdivision with both signs, and one fit that is used as scratch.
    return 4 * len(get_usable_levels(format)) + 1


@scalar_function
def find_group_fits(table: Any, x: Any, low: float, high: float, fits: Any) -> int:
    """Write the fits of weights `x`, from `low` to `high`, coarsest first; return their count."""
    signed_absmax = low if -low > high else high
    tolerance, count = abs(signed_absmax) * table.tolerance, 0
    if table.has_offset and low == high:
        for index in range(table.level_count):
            level = table.levels[index]
            scale = low / level if level else 0.0
            _set_fit(fits[index], scale, low, 0.0, 0.0, 0.0, table.level_count)
        return table.level_count
    if signed_absmax == 0:
        _set_fit(fits[0], 0.0, 0.0, 0.0, float(len(x)), 0.0, 1)
        return 1
    if table.is_uniform:
        return _find_uniform_fits(table, x, low, high, tolerance, fits)
    for index in range(table.level_count):
        scale = signed_absmax / table.levels[index]
        if table.levels[index] and _fit_levels(table, x, scale, 0.0, tolerance, fits[count]):
            count += _is_in_codebook(table, x, scale)
    return count


@scalar_function
def _find_uniform_fits(
    table: Any, x: Any, low: float, high: float, tolerance: float, fits: Any
) -> int:
    """`find_group_fits` for consecutive integer levels, whose scales may be divided or negated."""
    extent, origin = (high - low, low) if table.has_offset else (max(-low, high), 0.0)
    max_level_range = (
        table.level_count - 1 if table.has_offset else int(max(-table.min_level, table.max_level))
    )
    count, base = 0, fits[len(fits) - 1]
    for level_range in range(1, max_level_range + 1):
        if not _fit_levels(table, x, extent / level_range, origin, tolerance, base):
            continue
        # If `base` is exact, every other fit is `base.scale` divided by an integer.
        is_exact = base.residual <= len(x) * (max(-low, high) * EXACT_TOLERANCE) ** 2
        for division in range(1, (max_level_range // level_range if is_exact else 1) + 1):
            variance = base.variance * division * division
            for factor in (division, -division):
                scale = base.scale / factor
                first, last = np.rint((low - origin) / scale), np.rint((high - origin) / scale)
                first, last = min(first, last), max(first, last)
                if table.has_offset:  # shifted so that the lowest weight is at `min_level`
                    shift = table.min_level - first
                    offset, mean = base.offset - shift * scale, base.mean * factor + shift
                    shift_count = max_level_range - level_range * division + 1
                    _set_fit(fits[count], scale, offset, base.residual, variance, mean, shift_count)
                    count += 1
                elif table.min_level <= first and last <= table.max_level:
                    _set_fit(fits[count], scale, 0.0, base.residual, variance, 0.0, 1)
                    count += 1
        if is_exact:
            break
    return count


@scalar_function
def _set_fit(
    fit: Any,
    scale: float,
    offset: float,
    residual: float,
    variance: float,
    mean: float,
    shift_count: int,
) -> None:
    fit.scale, fit.offset, fit.residual = scale, offset, residual
    fit.variance, fit.mean, fit.shift_count = variance, mean, shift_count


@scalar_function
def _round_to_level(table: Any, position: float) -> float:
    if table.is_uniform:
        return np.rint(position)
    return table.nearest_level[int(min(max(position + (MAX_LEVEL + 0.5), 0.0), 2.0 * MAX_LEVEL))]


@scalar_function
def _fit_levels(
    table: Any, x: Any, scale: float, offset: float, tolerance: float, fit: Any
) -> bool:
    """Return whether all of `x` is within `tolerance` of levels; if so, write their best `fit`."""
    inverse, q, qq, e, eq, ee = 1 / scale, 0.0, 0.0, 0.0, 0.0, 0.0  # sums over levels and errors
    for index in range(len(x)):
        level = _round_to_level(table, (x[index] - offset) * inverse)
        error = x[index] - offset - scale * level
        if abs(error) > tolerance:
            return False
        q, qq = q + level, qq + level * level
        e, eq, ee = e + error, eq + error * level, ee + error * error
    mean, mean_error = (q / len(x), e / len(x)) if table.has_offset else (0.0, 0.0)
    variance, covariance = qq - mean * q, eq - mean * e
    step = covariance / variance
    residual = max(ee - mean_error * e - step * covariance, 0.0)
    _set_fit(fit, scale + step, offset + mean_error - step * mean, residual, variance, mean, 1)
    return True


@scalar_function
def _is_in_codebook(table: Any, x: Any, scale: float) -> bool:
    if not table.entry_size:
        return True
    for entry in range(len(x) // table.entry_size):
        entry_key = 0
        for index in range(entry * table.entry_size, (entry + 1) * table.entry_size):
            level = _round_to_level(table, x[index] / scale)
            entry_key = entry_key * table.digit_base + table.digits[int(level) + MAX_LEVEL]
        if not table.is_entry[entry_key]:
            return False
    return True
