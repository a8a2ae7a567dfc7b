"""The block quantizer, in staged code, with one block in each lane.

It searches each group's scale (see `search`), then chooses the sub-scales and the block's scale if
the format has both, and finally rounds the weights to codes and packs the fields.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from operator import add
from typing import NamedTuple

from nq.blocks.codes import Grid, Table, Trits
from nq.blocks.fields import Field, Float, Integer, PowerOfTwo
from nq.blocks.format import Format
from nq.kernels.fitting import (
    MIN_SCALE,
    Fit,
    RoundingFunction,
    Sums,
    clamp_nonpositive,
    divide_or_zero,
    invert_scale,
    make_sums,
)
from nq.kernels.floats import is_finite
from nq.kernels.grid_detection import check_window, may_be_on_grid
from nq.kernels.grids import GridGroup
from nq.kernels.lanes import (
    F32,
    I32,
    I64,
    Value,
    fma,
    loop,
    make_constant,
    maximum,
    minimum,
    pack_quad,
    reduce_pairwise,
    where,
)
from nq.kernels.layouts import Layout, get_unpacked_layout
from nq.kernels.masks import when_any
from nq.kernels.memory import Local, Pointer
from nq.kernels.rounding import TableGroup, UniformGroup
from nq.kernels.scales import (
    COARSE_MULTIPLES,
    avoid_underflow,
    decode_field,
    encode_field,
    round_to_field,
)
from nq.kernels.search import Group, loop_over_rows, select_signed_absmax

MAX_WEIGHT = 1e17  # sums of squares must fit float32
FAILED = 1 << 32  # a weight is not finite, or a scale is too large to store
GROUP_CLASSES: dict[type, type[Group]] = {Table: TableGroup, Grid: GridGroup}


class EncodedBlock(NamedTuple):
    words: list[Value]
    status: Value  # int64, summed over blocks: 0, 1 if the block was flushed to zero, or FAILED
    # Positive where the block may be on the grid but was not stored exactly: its squared error,
    # relative to its largest square. Zero elsewhere.
    residual: Value


def make_rounding_function(field: Field | None, unit: Value | None = None) -> RoundingFunction:
    """Return a function that rounds to `unit` times a value of `field`; the identity for None."""
    if field is None:
        return lambda value: value
    if unit is None:
        return partial(round_to_field, field)
    inverse = divide_or_zero(1, unit)
    return lambda value: unit * round_to_field(field, value * inverse)


class Encoder:
    """Quantizes the block `x` in each lane. `importance` points to its float32 column weights."""

    detects_grid = True

    def __init__(self, format: Format, x: Local, importance: Pointer | None) -> None:
        self.format, self._x, self._importance = format, x, importance
        self._unpacked_layout = get_unpacked_layout(format)
        self._words = Local(self._get_first_word(format.fields[-1]) + format.fields[-1].count, I32)
        self._trits = Local(format.block_size // 4, I32)
        self._max_stored_bits = Local(1, I32, fill=0)
        self._factors = [field for field in (format.scale, format.offset) if field]
        self._subfactors = [field for field in (format.subscales, format.suboffsets) if field]

    def encode(self, layout: Layout) -> EncodedBlock:
        self.search_scales()
        return self.pack(layout)

    def set_scales(self, load: Callable[[Value], Value]) -> None:
        """Use given scales instead of `search_scales`.

        `load` takes a flat index into (4, group_count) floats, whose rows start with the values of
        the scale, offset, subscales and suboffsets fields.
        """
        format = self.format
        fields = format.scale, format.offset, format.subscales, format.suboffsets
        for row, field in enumerate(fields):
            for entry in loop(field.count) if field else ():
                assert field
                self._store_field(field, entry, load(row * format.group_count + entry))

    def pack(self, layout: Layout) -> EncodedBlock:
        """Choose the codes for the stored scales, and return the block's words in `layout`."""
        format, absmax = self.format, self._compute_absmax()
        error, residual = Local(1, fill=0), Local(1, fill=0)
        is_candidate = check_window(format, self._x) if self.detects_grid else None
        for index, group in self._loop_over_groups():
            fit = self._load_fit(index)
            group.store_codes(fit, partial(self._store_code_word, index))
            if is_candidate is not None:
                with when_any(is_candidate):
                    group.add_squared_error(fit, invert_scale(absmax, format.scale), error)
        if is_candidate is not None:
            is_inexact = is_candidate & (error[0] > 0)
            with when_any(is_inexact):
                residual[0] = where(may_be_on_grid(format, self._x, is_inexact), error[0], 0)
        if isinstance(format.codes, Trits):
            self._pack_trits(format.codes)
        if format.sums:
            self._store_sums(format.sums)
        max_stored = self._max_stored_bits[0].view(F32)
        is_flushed = (self._decodes_to_zero(absmax) & (absmax > 0)).to(I64, signed=False)
        status = where(is_finite(max_stored) & (absmax < MAX_WEIGHT), is_flushed, FAILED)
        return EncodedBlock(
            self._unpacked_layout.convert(self._words.__getitem__, layout), status, residual[0]
        )

    def _decodes_to_zero(self, absmax: Value) -> Value:
        if isinstance(self.format.scale, PowerOfTwo):  # has no zero, so the levels must be zero
            return absmax <= self.format.scale.min_positive / 2
        factors = [
            abs(self._load_field(f, entry)) for f in self._factors for entry in range(f.count)
        ]
        return reduce_pairwise(maximum, factors).equals(0)

    def _compute_absmax(self) -> Value:
        """Return the largest magnitude in the block, or NaN if any weight is NaN."""
        absmax = Local(1, I32, fill=0)
        for _, group in self._loop_over_groups():
            absmax[0] = maximum(absmax[0], abs(group.signed_absmax).view(I32))
        return absmax[0].view(F32)

    def search_scales(self) -> None:
        """Search for the values of all scale and offset fields, and store them."""
        if not self.format.subscales:
            for index, group in self._loop_over_groups():
                self._fit_group_scale(index, group)
            return
        block_scales, unrounded = self._choose_block_scales()
        totals = Local(5 if self.format.offset else 2, fill=0)
        for index, group in self._loop_over_groups():
            sums = self._fit_subscales(
                index, group, [column[index] for column in unrounded], block_scales
            )
            for sum_index, value in enumerate(sums.scale_levels(self._load_subscales(index))):
                totals[sum_index] += value
        self._refit_block_scales(make_sums(totals), block_scales)

    def _fit_group_scale(self, index: Value, group: Group) -> None:
        """Search and store the scale and offset of a group in a format without sub-scales."""
        roundings = (
            make_rounding_function(self.format.scale),
            make_rounding_function(self.format.offset),
        )
        fit, _ = group.find_best_fit(self._generate_storable_candidates(group), *roundings)
        for field, value in zip(self._factors, fit.parts, strict=True):
            self._store_field(field, index, value)

    def _generate_storable_candidates(self, group: Group) -> Iterator[Fit]:
        """Yield the candidates with nonzero scales; every second one rounds a coarse scale up."""
        field, round_up = self.format.scale, Local(1, fill=0)
        for candidate in group.generate_candidates():
            scale = Local(1, fill=candidate.scale)
            with when_any(
                abs(candidate.scale) < COARSE_MULTIPLES * max(field.min_positive, MIN_SCALE)
            ):
                scale[0] = avoid_underflow(field, candidate.scale, round_up[0])
            yield Fit(scale[0], candidate.offset)
            round_up[0] = 1 - round_up[0]

    @staticmethod
    def _fit_unrounded(group: Group) -> list[Value]:
        candidates = group.generate_candidates()
        fit, _ = group.find_best_fit(candidates, make_rounding_function(None), clamp_nonpositive)
        return fit.parts

    def _choose_block_scales(self) -> tuple[Fit, list[Local]]:
        """Return the block's initial scale and offset, and the groups' unrounded fits."""
        unrounded = [Local(self.format.group_count) for _ in self._factors]
        for index, group in self._loop_over_groups():
            for column, value in zip(unrounded, self._fit_unrounded(group), strict=True):
                column[index] = value
        parts = map(self._choose_block_scale, self._factors, self._subfactors, unrounded)
        return Fit(*parts), unrounded

    def _fit_subscales(
        self, index: Value, group: Group, unrounded: list[Value], block_scales: Fit
    ) -> Sums:
        """Search and store a group's sub-scale and sub-offset, and return its levels' sums."""
        roundings = (
            make_rounding_function(self.format.subscales, block_scales.scale),
            make_rounding_function(self.format.suboffsets, block_scales.offset),
        )
        rounded = [
            round_value(value) for round_value, value in zip(roundings, unrounded, strict=False)
        ]
        fit, sums = group.find_best_fit(
            self._generate_subscale_candidates(rounded, block_scales), *roundings
        )
        for subfield, value, unit in zip(
            self._subfactors, fit.parts, block_scales.parts, strict=True
        ):
            self._store_field(subfield, index, divide_or_zero(value, unit))
        return sums

    def _load_subscales(self, group_index: Value) -> Fit:
        return Fit(*(self._load_field(subfield, group_index) for subfield in self._subfactors))

    def _refit_block_scales(self, sums: Sums, block_scales: Fit) -> None:
        """Store the least-squares fit of `sums`, or `block_scales` if their error is no higher."""
        refitted = sums.solve(
            block_scales,
            make_rounding_function(self.format.scale),
            make_rounding_function(self.format.offset),
        )
        # A loss of 0 is that of an all-zero block, which `refitted` stores with a scale of 0.
        is_better = sums.compute_loss(refitted) < sums.compute_loss(block_scales)
        is_better |= sums.compute_loss(block_scales).equals(0)
        for field, new, old in zip(self._factors, refitted.parts, block_scales.parts, strict=True):
            self._store_field(field, 0, where(is_better, new, old))

    @staticmethod
    def _choose_block_scale(field: Float, subfield: Integer, unrounded: Local) -> Value:
        """Return the `field` value that maps the extreme of `unrounded` to that of `subfield`."""
        absmax = select_signed_absmax(
            reduce_pairwise(minimum, list(unrounded)), reduce_pairwise(maximum, list(unrounded))
        )
        unit = absmax * (1 / max(subfield.levels, key=abs))
        return round_to_field(field, avoid_underflow(field, unit, round_up=1))

    def _generate_subscale_candidates(
        self, rounded: list[Value], block_scales: Fit
    ) -> Iterator[Fit]:
        for deltas in loop_over_rows(self.format.search.subscale_deltas):
            terms = zip(rounded, block_scales.parts, self._subfactors, deltas, strict=False)
            yield Fit(
                *(fma(delta, unit * field.step, value) for value, unit, field, delta in terms)
            )

    def _loop_over_groups(self) -> Iterator[tuple[Value, Group]]:
        if self.format.group_count == 1:
            return iter([self._only_group])
        return ((index, self._make_group(index)) for index in loop(self.format.group_count))

    @cached_property
    def _only_group(self) -> tuple[Value, Group]:
        """One object for all passes, so that they share its cached `signed_absmax`."""
        return make_constant(0, I64), self._make_group(make_constant(0, I64))

    def _make_group(self, index: Value) -> Group:
        group_class = GROUP_CLASSES.get(type(self.format.codes), UniformGroup)
        return group_class(self.format, self._x, index * self.format.group_size, self._importance)

    def _load_fit(self, group_index: Value) -> Fit:
        if not self._subfactors:
            return Fit(*(self._load_field(field, group_index) for field in self._factors))
        pairs = zip(self._factors, self._subfactors, strict=True)
        return Fit(
            *(
                self._load_field(field, 0) * self._load_field(subfield, group_index)
                for field, subfield in pairs
            )
        )

    def _store_code_word(
        self, group_index: Value, field: Field, word_index: Value | int, word: Value
    ) -> None:
        """Store one word of a group's codes: a grid's index or modifier, or otherwise a quad."""
        is_grid = isinstance(self.format.codes, Grid)
        word_index += group_index * (
            field.count // self.format.group_count if is_grid else self.format.group_size // 4
        )
        words = self._trits if isinstance(field, Trits) else self._words
        words[self._get_first_word(field) + word_index] = word

    def _pack_trits(self, codes: Trits) -> None:
        for word in range(codes.count // 4):
            digits = [
                (index, digit)
                for index, (byte, digit) in enumerate(codes.quads)
                if byte == 4 * word
            ]
            numbers = reduce_pairwise(
                add, [self._trits[index] * 3 ** (4 - digit) for index, digit in digits]
            )
            # Each byte becomes ceil(number * 256 / 243); the constants are exact below 243.
            self._words[word] = pack_quad(
                [((numbers >> 8 * i & 0xFF) * 69042 + 65274) >> 16 for i in range(4)]
            )

    def _store_sums(self, field: Field) -> None:
        weights_per_sum = self.format.block_size // field.count
        for entry in loop(field.count):
            quads = [
                self._words[entry * (weights_per_sum // 4) + i] for i in range(weights_per_sum // 4)
            ]
            pairs = reduce_pairwise(
                add, [quad >> shift & 0x00FF00FF for quad in quads for shift in (0, 8)]
            )
            total = ((pairs & 0xFFFF) + (pairs >> 16) - weights_per_sum * self.format.zero).to(F32)
            scaled = (
                total
                if isinstance(field, Integer)
                else round_to_field(field, total * self._load_field(self.format.scale, 0))
            )
            self._store_field(field, entry, scaled)

    def _get_first_word(self, field: Field) -> int:
        return int(self._unpacked_layout.bit_positions[field][0, 0]) // 32

    def _load_field(self, field: Field, entry: Value | int) -> Value:
        return decode_field(field, self._words[self._get_first_word(field) + entry])

    def _store_field(self, field: Field, entry: Value | int, value: Value) -> None:
        self._words[self._get_first_word(field) + entry] = encode_field(field, value)
        if not isinstance(field, Integer):
            self._max_stored_bits[0] = maximum(self._max_stored_bits[0], abs(value).view(I32))
