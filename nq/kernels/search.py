"""The scale search for one group of weights, in staged code, with one group in each lane.

For each initial candidate it chooses the nearest levels and refits the scale and offset by weighted
least squares; the fit with the lowest error is selected.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from operator import add

import numpy as np

from nq.blocks.fields import Field
from nq.blocks.format import K_TILE, Format
from nq.kernels.fitting import AffineSums, Fit, RoundingFunction, Sums, SymmetricSums, make_sums
from nq.kernels.lanes import (
    F32,
    I32,
    Value,
    fma,
    loop,
    make_constant,
    maximum,
    minimum,
    reduce_pairwise,
    where,
)
from nq.kernels.memory import Local, Pointer, embed_table
from nq.kernels.staging import get_builder

ACCUMULATOR_COUNT = 2  # independent partial sums, which hide the latency of FMA
WordWriter = Callable[[Field, Value | int, Value], None]
"""Stores a word of codes, given its field and its index among the group's words of that field."""


def loop_over_rows(rows: Sequence[Sequence[float]]) -> Iterator[list[Value]]:
    """Emit a run-time loop over the constant table `rows`, and yield a row as float32 scalars."""
    values = np.array(rows, np.float32)
    for row in loop(len(values)):
        start = embed_table(values) + row * values.strides[0]
        yield [(start + 4 * column).load(F32) for column in range(values.shape[1])]


def select_signed_absmax(low_value: Value, high_value: Value) -> Value:
    """Return, per lane, whichever end of a range has the larger magnitude, with its sign."""
    return where(-low_value > high_value, low_value, high_value)


def _maximum_unsigned(a: Value, b: Value) -> Value:
    return where(Value(get_builder().icmp_unsigned(">", a.ir, b.ir)), a, b)


class Group:
    """Weights that share a scale, one group in each lane. Subclasses choose the levels for a fit.

    The group starts at `x[first]`. `importance` points to the block's float32 column weights; None
    weights all columns equally.
    """

    def __init__(self, format: Format, x: Local, first: Value, importance: Pointer | None) -> None:
        self.format, self._x, self._first, self._importance = format, x, first, importance

    def get_weight(self, index: Value | int) -> Value:
        return self._x[self._first + index]

    def get_importance(self, index: Value | int) -> Value:
        if self._importance is None:
            return make_constant(1, F32)
        return (self._importance + 4 * (self._first + index)).load(F32)

    def loop_over_indices(self) -> Iterator[list[Value]]:
        """Emit a run-time loop over the group's K tiles, and yield the weight indices of one."""
        size = self.format.group_size
        for start in loop(size, step=K_TILE):
            yield [start + i for i in range(min(size, K_TILE))]

    def bind_levels(self, fit: Fit) -> Callable[[Value], Value]:
        """Return a function from a weight's index in the group to its best level under `fit`."""
        raise NotImplementedError

    def bind_joint_levels(self, fit: Fit) -> Callable[[Value], list[Value]]:
        """Return a function from a first index to the best `format.joint_code_size` levels."""
        get_level = self.bind_levels(fit)
        return lambda index: [get_level(index)]

    def store_codes(self, fit: Fit, store: WordWriter) -> None:
        """Choose the group's codes under `fit`, and pass each word of them to `store`."""
        raise NotImplementedError

    def bind_stored_levels(self, fit: Fit) -> Callable[[Value], Value]:
        """`bind_levels` for the codes that the preceding `store_codes(fit, ...)` chose."""
        return self.bind_levels(fit)

    def add_squared_error(self, fit: Fit, unit: Value, total: Local) -> None:
        """Add the squares of the stored weights' errors, each times `unit`, to `total[0]`."""
        get_level = self.bind_stored_levels(fit)
        for index in loop(self.format.group_size):
            level = get_level(index)
            decoded = level * fit.scale if fit.offset is None else fma(level, fit.scale, fit.offset)
            error = (self.get_weight(index) - decoded) * unit
            total[0] = fma(error, error, total[0])

    @cached_property
    def signed_absmax(self) -> Value:
        """The weight of largest magnitude, the positive one in a tie, or a NaN if there is any."""
        # As signed integers, positive floats rank highest; as unsigned ones, negative floats do.
        maxima = Local(2, I32, fill=0)
        for indices in self.loop_over_indices():
            bits = [self.get_weight(index).view(I32) for index in indices]
            maxima[0] = reduce_pairwise(maximum, [*bits, maxima[0]])
            maxima[1] = reduce_pairwise(_maximum_unsigned, [*bits, maxima[1]])
        positive, negative = maxima
        return where(negative & 0x7FFFFFFF > positive, negative, positive).view(F32)

    def generate_candidates(self) -> Iterator[Fit]:
        """Emit a run-time loop over `format.search.starts`, and yield the fit that one implies."""
        format, search = self.format, self.format.search
        starts = (
            search.starts if self._importance else search.starts[: search.unweighted_start_count]
        )
        if format.offset is None:
            levels = search.limits or format.codes.levels
            is_asymmetric = min(levels) != -max(levels)  # then the sign of the scale matters
            absmax = self.signed_absmax if is_asymmetric else abs(self.signed_absmax)
            for (inverse,) in loop_over_rows([(1 / level,) for (level,) in starts]):
                yield Fit(absmax * inverse)
            return
        extrema = Local(2)
        extrema[0] = extrema[1] = self.get_weight(0)
        for indices in self.loop_over_indices():
            x = list(map(self.get_weight, indices))
            extrema[0], extrema[1] = (
                reduce_pairwise(minimum, [*x, extrema[0]]),
                reduce_pairwise(maximum, [*x, extrema[1]]),
            )
        low_value, high_value = extrema
        if format.suboffsets:  # the group's offset cannot be positive
            low_value = minimum(low_value, 0)
        for low, inverse in loop_over_rows([(low, 1 / (high - low)) for low, high in starts]):
            scale = (high_value - low_value) * inverse
            yield Fit(scale, fma(-low, scale, low_value))

    def find_best_fit(
        self,
        candidates: Iterable[Fit],
        round_scale: RoundingFunction,
        round_offset: RoundingFunction,
    ) -> tuple[Fit, Sums]:
        """Refit each of `candidates`, and return the fit with the lowest error and its sums."""
        totals = self._compute_totals() if self.format.offset else []
        parameter_count, level_sum_count = (2, 3) if totals else (1, 2)
        min_loss = Local(1, fill=float("inf"))
        # If every candidate overflows, the scale stays infinite, which the encoder reports.
        best_values = Local(parameter_count + level_sum_count, fill=float("inf"))
        for candidate in candidates:
            candidate = Fit(round_scale(candidate.scale), candidate.offset)
            xq, qq, q = self._compute_level_sums(candidate)
            sums = AffineSums(xq, qq, q, *totals) if totals else SymmetricSums(xq, qq)
            fit = sums.solve(candidate, round_scale, round_offset)
            loss = fma(candidate.scale, 0, sums.compute_loss(fit))  # NaN if it overflowed
            is_better = loss < min_loss[0]
            min_loss[0] = where(is_better, loss, min_loss[0])
            for index, value in enumerate([*fit.parts, *sums[:level_sum_count]]):
                best_values[index] = where(is_better, value, best_values[index])
        values = list(best_values)
        return Fit(*values[:parameter_count]), make_sums([*values[parameter_count:], *totals])

    def _compute_totals(self) -> list[Value]:
        """Return the sums of `importance * x` and of `importance`, which no fit changes."""
        totals = Local(2, fill=0)
        for indices in self.loop_over_indices():
            totals[0] += reduce_pairwise(
                add, [self.get_importance(i) * self.get_weight(i) for i in indices]
            )
            totals[1] += reduce_pairwise(add, list(map(self.get_importance, indices)))
        return list(totals)

    def _compute_level_sums(self, fit: Fit) -> list[Value]:
        """Return the importance-weighted sums of `x * q`, `q * q` and `q`, for `fit`'s levels q."""
        get_level = self.bind_levels(fit)
        xq, qq, q = sums = [Local(ACCUMULATOR_COUNT, fill=0) for _ in range(3)]
        for indices in self.loop_over_indices():
            for position, index in enumerate(indices):
                level, accumulator = get_level(index), position % ACCUMULATOR_COUNT
                weighted = self.get_importance(index) * level if self._importance else level
                xq[accumulator] = fma(weighted, self.get_weight(index), xq[accumulator])
                qq[accumulator] = fma(weighted, level, qq[accumulator])
                q[accumulator] += weighted
        return [reduce_pairwise(add, list(accumulators)) for accumulators in sums]
