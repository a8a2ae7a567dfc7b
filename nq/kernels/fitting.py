"""Weighted least squares, in staged code, for the scale and offset of a group with fixed levels."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

from nq.blocks.fields import Float, Single
from nq.kernels.lanes import Value, clip, fma, minimum, where

MIN_SCALE = 2.0**-128  # its reciprocal is one unit in the last place above MAX_FLOAT32
MAX_FLOAT32 = Single.max_value
RoundingFunction = Callable[[Value], Value]
"""Rounds each lane to the nearest value that the block can store."""


def divide_or_zero(a: Value | float, b: Value) -> Value:
    """Return `a / b` per lane, or zero where |b| <= 1e-30."""
    return where(abs(b) > 1e-30, a / b, 0)


def invert_scale(scale: Value, field: Float) -> Value:
    """Return a finite `1 / scale` per lane, or zero where `scale` is too small to invert."""
    if field.min_positive > MIN_SCALE:
        return divide_or_zero(1, scale)
    return where(abs(scale) >= MIN_SCALE, clip(1 / scale, -MAX_FLOAT32, MAX_FLOAT32), 0)


class Fit(NamedTuple):
    """The model `weight ~ scale * level + offset`. Symmetric formats have no offset."""

    scale: Value
    offset: Value | None = None

    @property
    def parts(self) -> list[Value]:
        return [part for part in self if part is not None]


class SymmetricSums(NamedTuple):
    """The importance-weighted sums of `x * q` and `q * q`, over weights x and their levels q."""

    xq: Value
    qq: Value

    def solve(
        self, candidate: Fit, round_scale: RoundingFunction, round_offset: RoundingFunction
    ) -> Fit:
        """Return the least-squares fit, rounded to storable values."""
        return Fit(round_scale(divide_or_zero(self.xq, self.qq)))

    def compute_loss(self, fit: Fit) -> Value:
        """Return the weighted squared error of `fit`, minus the constant sum of `x * x`."""
        return fit.scale * fma(fit.scale, self.qq, self.xq * -2)

    def scale_levels(self, multiples: Fit) -> SymmetricSums:
        """Return this group's terms of the block's sums, given its sub-scale in `multiples`."""
        return SymmetricSums(multiples.scale * self.xq, multiples.scale * multiples.scale * self.qq)


class AffineSums(NamedTuple):
    """As `SymmetricSums`, for the model `scale * q + offset * c`, where c is 1 within a group."""

    xq: Value
    qq: Value
    qc: Value
    xc: Value
    cc: Value

    def solve(
        self, candidate: Fit, round_scale: RoundingFunction, round_offset: RoundingFunction
    ) -> Fit:
        # With nearly constant levels the system is singular, so the candidate's scale is kept.
        determinant = fma(self.qq, self.cc, -(self.qc * self.qc))
        optimal_scale = divide_or_zero(fma(self.xq, self.cc, -(self.xc * self.qc)), determinant)
        scale = where(determinant > self.qq * self.cc * 1e-4, optimal_scale, candidate.scale)
        offset = round_offset(divide_or_zero(fma(-round_scale(scale), self.qc, self.xc), self.cc))
        refitted = divide_or_zero(fma(-offset, self.qc, self.xq), self.qq)
        return Fit(round_scale(refitted), offset)

    def compute_loss(self, fit: Fit) -> Value:
        scale, offset = fit.parts
        linear_term = fma(offset, self.qc, -self.xq) * 2
        return fma(
            scale, fma(scale, self.qq, linear_term), offset * fma(offset, self.cc, self.xc * -2)
        )

    def scale_levels(self, multiples: Fit) -> AffineSums:
        s, o = multiples.parts
        return AffineSums(
            s * self.xq, s * s * self.qq, s * o * self.qc, o * self.xc, o * o * self.cc
        )


Sums = SymmetricSums | AffineSums


def make_sums(values: Iterable[Value]) -> Sums:
    items = list(values)
    return SymmetricSums(*items) if len(items) == 2 else AffineSums(*items)


def clamp_nonpositive(value: Value) -> Value:
    return minimum(value, 0)
