"""Scalar quantization of a group: each weight is rounded to its nearest level independently."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import numpy as np

from nq.blocks.codes import Codes
from nq.kernels.fitting import Fit, invert_scale
from nq.kernels.lanes import F32, I32, Value, clip, fma, make_constant, pack_quad, where
from nq.kernels.search import Group, WordWriter
from nq.kernels.target import get_target

ROUNDING_BIAS = 1.5 * 2**23  # adding it to a float puts the nearest integer in the low bits


class UniformGroup(Group):
    """A group whose levels are consecutive integers."""

    def bind_positions(self, fit: Fit) -> Callable[[Value], Value]:
        """Return a function from a weight's index to `(weight - offset) / scale`."""
        inverse = invert_scale(fit.scale, self.format.scale)
        if fit.offset is None:
            return lambda index: self.get_weight(index) * inverse
        shift = -(fit.offset * inverse)
        return lambda index: fma(self.get_weight(index), inverse, shift)

    def round_to_level(self, position: Value) -> Value:
        levels = self.format.search.limits or self.format.codes.levels
        return get_target().round(clip(position, min(levels), max(levels)))

    def round_to_code(self, position: Value) -> Value:
        return self.round_to_level(position).to(I32) - int(min(self.format.codes.levels))

    def bind_levels(self, fit: Fit) -> Callable[[Value], Value]:
        get_position = self.bind_positions(fit)
        return lambda index: self.round_to_level(get_position(index))

    def store_codes(self, fit: Fit, store: WordWriter) -> None:
        get_position = self.bind_positions(fit)
        for indices in self.loop_over_indices():
            for i in range(0, len(indices), 4):
                quad = pack_quad(
                    [self.round_to_code(get_position(index)) for index in indices[i : i + 4]]
                )
                store(self.format.codes, indices[i] // 4, quad)


class TableGroup(UniformGroup):
    """A group whose levels are those of a lookup `Table`."""

    def round_to_level(self, position: Value) -> Value:
        return self._lookup_nearest(position, np.array(self.format.codes.levels, np.float32))

    def round_to_code(self, position: Value) -> Value:
        return self._lookup_nearest(
            position, np.arange(len(self.format.codes.levels), dtype=np.int32)
        )

    def _lookup_nearest(self, position: Value, values_by_code: np.ndarray) -> Value:
        """Return `values_by_code[code]` per lane, for the level nearest to `position`."""
        width, centres, thresholds, codes = _build_bins(self.format.codes)
        if len(values_by_code) == 2:
            low, high = (
                make_constant(
                    values_by_code[code], F32 if values_by_code.dtype.kind == "f" else I32
                )
                for code in codes[:2]
            )
            return where(position > thresholds[0], high, low)
        clipped = clip(position, centres[0], centres[-1])
        bin_index = fma(clipped, 1 / width, ROUNDING_BIAS - round(centres[0] / width)).view(I32)
        bin_index = where(
            position > get_target().lookup(thresholds, bin_index), bin_index + 1, bin_index
        )
        return get_target().lookup(values_by_code[codes], bin_index)


@cache
def _build_bins(table: Codes) -> tuple[float, np.ndarray, np.ndarray, np.ndarray]:
    """Build uniform bins that each contain at most one decision threshold between adjacent levels.

    Returns the bin width, and for each bin its centre, its threshold and the code of the level
    below that threshold. The code of the level above it is the next bin's.
    """
    levels, codes = np.unique(table.levels, return_index=True)
    thresholds = (levels[1:] + levels[:-1]) / 2
    width = 2.0 ** np.floor(np.log2(np.diff(thresholds).min(initial=256)))
    threshold_bins = np.floor(thresholds / width + 0.5).astype(int)
    bin_count = threshold_bins[-1] - threshold_bins[0] + 1
    bin_thresholds = np.full(1 << int(bin_count).bit_length(), np.inf, np.float32)
    bin_thresholds[threshold_bins - threshold_bins[0]] = thresholds
    lower_codes = codes[
        np.searchsorted(threshold_bins - threshold_bins[0], np.arange(len(bin_thresholds)))
    ]
    return (
        float(width),
        (threshold_bins[0] + np.arange(bin_count)) * width,
        bin_thresholds,
        lower_codes,
    )
