"""The search for storable scales and offsets that match the fits of a block's groups.

It is the second step of `nq.cpu.scale_recovery`, in scalar float64 code. Fits are rounded to their
float fields, or factored into a block's scale and integer sub-scales by a branch-and-bound search.
`out` has four rows, by group: scales, offsets, sub-scales and sub-offsets.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from nq.blocks.format import Format
from nq.cpu.group_fits import (
    EXACT_TOLERANCE,
    scalar_function,
)

SCALE_TOLERANCE = 2.0**-13  # the error that rounding a scale to float16 adds to the largest weight
# Trials for one block. They bound the time for blocks that have no factorization.
EXACT_BUDGET, ROUNDED_BUDGET, APPROXIMATE_BUDGET = 1 << 18, 1 << 12, 1 << 9
FACTOR = np.dtype(  # the scale or the offset: its float field, then its integer sub-field
    [
        (name, np.float64)
        for name in ("precision", "min_positive", "minimum", "maximum", "zero", "step")
    ]
    + [("code_count", np.int64)]
)
SEARCH_STATE = np.dtype(
    [(name, np.float64) for name in ("scale", "offset", "error", "target_error", "group_size")]
    + [(name, np.int64) for name in ("budget", "scale_pivot", "offset_pivot")]
)


@cache
def build_factors(format: Format) -> np.ndarray:
    """Return a `FACTOR` record for the scale of `format`, and one for its offset."""
    factors = np.zeros(2, FACTOR)
    pairs = (format.scale, format.subscales), (format.offset, format.suboffsets)
    for index, (field, subfield) in enumerate(pairs):
        if field:
            limits = field.min_positive, -field.max_value * field.has_sign, field.max_value
            codes = (subfield.zero, subfield.step, 2**subfield.width) if subfield else (0, 1, 0)
            factors[index] = 2.0**field.significand_bits, *limits, *codes
    return factors


@scalar_function
def _round_to_precision(value: float, precision: float) -> float:
    """Return the nearest number whose significand is below `precision` (Veltkamp's splitting)."""
    scaled = value * (2.0**53 / precision + 1)
    return scaled - (scaled - value)


@scalar_function
def _round_to_field(factor: Any, value: float) -> float:
    if abs(value) < factor.min_positive * factor.precision:
        value = np.rint(value / factor.min_positive) * factor.min_positive
    else:
        value = _round_to_precision(value, factor.precision)
    return min(max(value, factor.minimum), factor.maximum)


@scalar_function
def _round_to_multiple(factor: Any, value: float, unit: float) -> float:
    """Return the value of the sub-field that, times `unit`, is nearest to `value`."""
    code = np.rint(value / (unit * factor.step) + factor.zero) if unit else 0.0
    return (min(max(code, 0.0), factor.code_count - 1.0) - factor.zero) * factor.step


@scalar_function
def _get_multiple(factor: Any, rank: int) -> float:
    """Return the value of the sub-field that has `rank` in order of descending magnitude."""
    code = factor.code_count - 1 - rank
    if factor.zero > 0:
        code = factor.code_count - 1 - rank // 2 if rank % 2 else rank // 2
    return (code - factor.zero) * factor.step


@scalar_function
def _compute_scale_error(fit: Any, scale: float) -> float:
    """Return the group's squared error with `scale` and its least-squares offset."""
    return fit.residual + fit.variance * (scale - fit.scale) * (scale - fit.scale)


@scalar_function
def _compute_best_offset(fit: Any, scale: float, shift: int) -> float:
    """Return the least-squares offset for `scale`, with the levels raised by `shift`."""
    return fit.offset - fit.mean * (scale - fit.scale) - shift * scale


@scalar_function
def round_group_scales(factors: Any, fits: Any, fit_counts: Any, state: Any, out: Any) -> None:
    """Write each group's best storable scale and offset, for formats without sub-scales."""
    total = 0.0
    for group in range(len(fit_counts)):
        min_error = np.inf
        for index in range(fit_counts[group]):
            fit = fits[group, index]
            scale = _round_to_field(factors[0], fit.scale)
            scale_error = _compute_scale_error(fit, scale)
            for shift in range(fit.shift_count):
                if scale_error >= min_error:
                    break
                best_offset = _compute_best_offset(fit, scale, shift)
                offset = _round_to_field(factors[1], best_offset) if best_offset else 0.0
                error = scale_error + state.group_size * (offset - best_offset) ** 2
                if error < min_error:
                    min_error, out[0, group], out[1, group] = error, scale, offset
        total += min_error
    state.error = min(state.error, total)


@scalar_function
def _choose_multiples(
    factors: Any, fits: Any, fit_counts: Any, state: Any, scale: float, offset: float, out: Any
) -> float:
    """Write each group's best multiples of `scale` and `offset`, and return the squared error.

    It stops once that exceeds `state.error`. With a NaN `offset`, the result is a lower bound.
    """
    total, sufficient_error = 0.0, state.target_error / len(fit_counts)
    for group in range(len(fit_counts)):
        # In a constant group with an offset, any sub-scale may fit: enumerate those, not fits.
        min_error, is_constant = np.inf, fits[group, 0].variance == 0
        trial_count = fit_counts[group]
        if is_constant:
            trial_count = factors[0].code_count if scale else 1
        for trial in range(trial_count):
            state.budget -= 1
            fit = fits[group, 0 if is_constant else trial]
            subscale = _round_to_multiple(factors[0], fit.scale, scale)
            if is_constant:
                subscale = _get_multiple(factors[0], trial_count - 1 - trial)
            scale_error = _compute_scale_error(fit, scale * subscale)
            for shift in range(fit.shift_count):
                if scale_error >= min_error or (shift and not scale * subscale):
                    break
                error, suboffset = scale_error, 0.0
                if not np.isnan(offset):
                    state.budget -= 1
                    best_offset = _compute_best_offset(fit, scale * subscale, shift)
                    suboffset = _round_to_multiple(factors[1], best_offset, offset)
                    error += state.group_size * (offset * suboffset - best_offset) ** 2
                if error < min_error:
                    min_error, out[2, group], out[3, group] = error, subscale, suboffset
            if min_error <= sufficient_error:
                break
        total += min_error
        if total > state.error:
            break
    return total


@scalar_function
def _try_units(
    factors: Any, fits: Any, fit_counts: Any, state: Any, scale: float, offset: float, out: Any
) -> None:
    error = _choose_multiples(factors, fits, fit_counts, state, scale, offset, out)
    if error < state.error:
        state.error, state.scale, state.offset = error, scale, offset


@scalar_function
def _is_finished(state: Any) -> bool:
    return state.error <= state.target_error or state.budget <= 0


@scalar_function
def _search_offsets(
    factors: Any, fits: Any, fit_counts: Any, state: Any, scale: float, out: Any
) -> None:
    """Try each block offset of which some group's offset is a multiple, the pivot's first."""
    for step in range(len(fit_counts)):
        group = (state.offset_pivot + step) % len(fit_counts)
        for index in range(fit_counts[group]):
            fit = fits[group, index]
            group_scale = scale * _round_to_multiple(factors[0], fit.scale, scale)
            scale_error = _compute_scale_error(fit, group_scale)
            if scale_error >= state.error:
                continue
            shift_count = fit.shift_count if group_scale else 1
            for trial in range(shift_count * factors[1].code_count):
                state.budget -= 1
                shift, rank = divmod(trial, factors[1].code_count)
                best_offset = _compute_best_offset(fit, group_scale, shift)
                multiple = _get_multiple(factors[1], rank)
                offset = _round_to_field(factors[1], best_offset / multiple) if multiple else 0.0
                offset_error = state.group_size * (offset * multiple - best_offset) ** 2
                if scale_error + offset_error < state.error:
                    _try_units(factors, fits, fit_counts, state, scale, offset, out)
                if _is_finished(state):
                    return
            if fit.variance == 0:  # a constant group's other fits only propose block scales
                break


@scalar_function
def _search_scales(factors: Any, fits: Any, fit_counts: Any, state: Any, out: Any) -> None:
    """Try each block scale of which the pivot group's scale is a multiple."""
    product_precision = factors[0].precision * factors[0].code_count * 2
    for index in range(fit_counts[state.scale_pivot]):
        fit = fits[state.scale_pivot, index]
        nearest_product = _round_to_precision(fit.scale, product_precision)
        if _compute_scale_error(fit, nearest_product) > state.error:
            continue
        for rank in range(factors[0].code_count):
            state.budget -= 1
            multiple = _get_multiple(factors[0], rank)
            scale = _round_to_field(factors[0], fit.scale / multiple) if multiple else 0.0
            if _compute_scale_error(fit, scale * multiple) < state.error:
                if not factors[1].code_count:
                    _try_units(factors, fits, fit_counts, state, scale, 0.0, out)
                elif (
                    _choose_multiples(factors, fits, fit_counts, state, scale, np.nan, out)
                    < state.error
                ):
                    _search_offsets(factors, fits, fit_counts, state, scale, out)
            if _is_finished(state):
                return


@scalar_function
def factor_scales(
    factors: Any, fits: Any, fit_counts: Any, state: Any, square_sum: float, out: Any
) -> None:
    """Factor the groups' fits into a block scale and sub-scales, and likewise for offsets.

    `square_sum` is the sum over weights of their group's largest square. The first pass accepts
    only errors as small as the weights' own rounding errors, which prunes most trials. The second
    accepts any improvement on `state.error`.
    """
    max_error, exact_error, residual = state.error, square_sum * EXACT_TOLERANCE**2, 0.0
    for group in range(len(fit_counts)):
        min_residual = np.inf
        for index in range(fit_counts[group]):
            min_residual = min(min_residual, fits[group, index].residual)
        residual += min_residual
    bound, target_error, budget = exact_error, exact_error, EXACT_BUDGET
    if residual > exact_error:
        target_error = 1.5 * residual + square_sum * SCALE_TOLERANCE**2
        bound, budget = 4 * target_error, ROUNDED_BUDGET
    elif fits[state.scale_pivot, 0].variance == 0:  # a constant pivot prunes nothing
        budget = ROUNDED_BUDGET
    state.scale = np.nan
    for _ in range(2):
        state.error, state.budget = min(bound, max_error), budget
        state.target_error = 0.99 * min(target_error, max_error)
        _search_scales(factors, fits, fit_counts, state, out)
        if not np.isnan(state.scale) or bound >= max_error:
            break
        bound, target_error, budget = max_error, max_error / 4, APPROXIMATE_BUDGET
    if np.isnan(state.scale):
        return
    if state.error > exact_error:  # each unit came from one group: refine it over all groups
        for step in (4, -4, 2, -2, 1, -1):
            scale = _round_to_field(factors[0], state.scale * (1 + step / factors[0].precision))
            _try_units(factors, fits, fit_counts, state, scale, state.offset, out)
            if state.offset:
                offset = state.offset * (1 + step / factors[1].precision)
                offset = _round_to_field(factors[1], offset)
                _try_units(factors, fits, fit_counts, state, state.scale, offset, out)
    _choose_multiples(factors, fits, fit_counts, state, state.scale, state.offset, out)
    out[0, 0], out[1, 0] = state.scale, state.offset
