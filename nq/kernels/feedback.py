"""Error feedback within one block, in staged code, with one block in each lane.

As in GPTQ with activation order, weights are quantized in sequence, and each compensates for
earlier errors according to the inputs' covariance. Unlike GPTQ, the ordering keeps groups and
blocks together, the block's scale is refitted under the covariance, and one coordinate descent pass
then chooses every level again. Each backend propagates the errors between blocks.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache
from operator import add

import numpy as np

from nq.blocks.format import Format
from nq.kernels.encode import Encoder
from nq.kernels.fitting import Fit, make_sums
from nq.kernels.lanes import F32, I64, Value, fma, loop, reduce_pairwise
from nq.kernels.memory import Local, Pointer
from nq.kernels.search import Group

ACCUMULATOR_COUNT = 8


@cache
def get_plan_dtype(format: Format) -> np.dtype:
    """Return the layout of a block's plan: what the encoder needs of the factorized covariance.

    Row j of each `earlier_*` and `other_*` matrix holds the feedback coefficients from those
    weights' errors to weight j. A joint code is `format.joint_code_size` weights that are coded
    together.
    """
    size, matrix_shape = format.block_size, (format.block_size,) * 2
    return np.dtype(
        [
            # The first column of each joint code, in quantization order.
            ("order", np.int64, (size // format.joint_code_size,)),
            ("gain", np.float32),  # multiplies the block's target weights
            ("importance", np.float32, size),
            # The quadratic form of the block's errors, after later blocks have compensated.
            ("loss", np.float32, matrix_shape),
            ("earlier_groups", np.float32, matrix_shape),
            ("earlier_joint_codes", np.float32, matrix_shape),
            ("other_joint_codes", np.float32, matrix_shape),
        ],
        align=True,
    )


def get_plan_pointers(format: Format, plans: Pointer, index: Value) -> dict[str, Pointer]:
    """Return the address of each field of plan `index` in the array `plans`, by name."""
    plan = get_plan_dtype(format)
    assert plan.fields
    return {name: plans + index * plan.itemsize + field[1] for name, field in plan.fields.items()}


def compute_column_order(diagonal: np.ndarray, format: Format) -> np.ndarray:
    """Return the columns in activation order: by descending covariance `diagonal`.

    Joint codes stay contiguous within groups, and groups within blocks.
    """
    columns, keys = np.arange(len(diagonal)), []
    for size in (format.joint_code_size, format.group_size, format.block_size):
        keys += [columns // size, -diagonal.reshape(-1, size).max(1).repeat(size)]
    return np.lexsort(keys).astype(np.int64)


class FeedbackEncoder(Encoder):
    """An `Encoder` that quantizes one group at a time, compensating for the errors so far.

    After `search_scales`, `errors` holds `target` minus the decoded weights.
    """

    detects_grid = False  # compensated weights are off the grid

    def __init__(self, format: Format, target: Local, plan: dict[str, Pointer]) -> None:
        self._plan = plan
        super().__init__(format, Local(format.block_size), self._plan["importance"])
        self._target, self.errors = target, Local(format.block_size)
        self._levels = Local(format.block_size)
        for index in loop(format.block_size):
            self._x[index], self.errors[index] = target[index], 0

    def search_scales(self) -> None:
        format = self.format
        block_scales = self._choose_block_scales()[0] if format.subscales else None
        for field, unit in (
            zip(self._factors, block_scales.parts, strict=True) if block_scales else ()
        ):
            self._store_field(field, 0, unit)
        for rank, index, group in self._loop_over_ordered_groups():
            compute_correction = self.bind_group_rows("earlier_groups", index, self.errors)
            for column in loop((index + 1) * format.group_size, index * format.group_size):
                self._x[column] = self._target[column] + compute_correction(column)
            if block_scales:
                self._fit_subscales(index, group, self._fit_unrounded(group), block_scales)
            else:
                self._fit_group_scale(index, group)
            self._round_group(rank, index, group, "earlier_joint_codes")
        if format.scale.count == 1:
            self._refit_with_covariance()
        for rank, index, group in self._loop_over_ordered_groups():
            self._round_group(rank, index, group, "other_joint_codes")

    def _loop_over_ordered_groups(self) -> Iterator[tuple[Value, Value, Group]]:
        """Yield (its first joint code's rank in the order, its index, the group) for each group."""
        format = self.format
        for rank in loop(
            format.block_size // format.joint_code_size,
            step=format.group_size // format.joint_code_size,
        ):
            index = self._load_first_column(rank) // format.group_size
            yield rank, index, self._make_group(index)

    def _load_first_column(self, rank: Value) -> Value:
        return (self._plan["order"] + 8 * rank).load(I64)

    def _round_group(self, first_rank: Value, index: Value, group: Group, matrix: str) -> None:
        """Choose a group's levels under its stored scale, with feedback through `matrix`."""
        format, fit = self.format, self._load_fit(index)
        choose_levels = group.bind_joint_levels(fit)
        compute_correction = self.bind_group_rows(matrix, index, self.errors)
        for rank in loop(first_rank + format.group_size // format.joint_code_size, first_rank):
            start = self._load_first_column(rank)
            for column in loop(start + format.joint_code_size, start):
                self._x[column] = self._target[column] + compute_correction(column)
            for i, level in enumerate(choose_levels(start % format.group_size)):
                self._levels[start + i] = level
                self._update_error(start + i, fit)

    def bind_group_rows(self, matrix: str, index: Value, values: Local) -> Callable[[Value], Value]:
        """Return a function that multiplies a row of `matrix`, in group `index`, by `values`.

        Only that group's `values` change while it is in use, so a device may sum the others first.
        """
        return lambda row: self._multiply_row(matrix, row, values)

    def _update_error(self, column: Value, fit: Fit) -> None:
        centred = self._target[column] if fit.offset is None else self._target[column] - fit.offset
        self.errors[column] = fma(-fit.scale, self._levels[column], centred)

    def _multiply_row(self, matrix: str, row: Value, values: Local) -> Value:
        start, sums = self._plan[matrix] + row * (4 * len(values)), Local(ACCUMULATOR_COUNT, fill=0)
        for first in loop(len(values), step=ACCUMULATOR_COUNT):
            for i in range(ACCUMULATOR_COUNT):
                sums[i] = fma((start + 4 * (first + i)).load(F32), values[first + i], sums[i])
        return reduce_pairwise(add, list(sums))

    def _refit_with_covariance(self) -> None:
        """Refit the block's scale and offset by least squares under the plan's loss matrix."""
        size, group_size = self.format.block_size, self.format.group_size
        terms = [Local(size) for _ in self._factors]  # the regressors of the scale and offset
        for column in loop(size):
            multiples = (
                self._load_subscales(column // group_size).parts if self._subfactors else (1, 1)
            )
            terms[0][column] = self._levels[column] * multiples[0]
            if self.format.offset:
                terms[1][column] = multiples[1]
        totals = Local(5 if self.format.offset else 2, fill=0)
        for index in loop(self.format.group_count):
            multipliers = [self.bind_group_rows("loss", index, term) for term in terms]
            for column in loop((index + 1) * group_size, index * group_size):
                x, (q, *c) = self._target[column], (term[column] for term in terms)
                loss_q, *loss_c = (multiply(column) for multiply in multipliers)
                products = [(loss_q, x), (loss_q, q)]
                products += [(loss_q, c[0]), (loss_c[0], x), (loss_c[0], c[0])] if c else []
                for sum_index, (a, b) in enumerate(products):
                    totals[sum_index] = fma(a, b, totals[sum_index])
        self._refit_block_scales(
            make_sums(totals), Fit(*(self._load_field(field, 0) for field in self._factors))
        )
        for column in loop(size):
            self._update_error(column, self._load_fit(column // group_size))
