"""A transformer's per-token operations between matrix products: RMS norm and the SiLU gate."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

import numpy as np

from nq.blocks.arithmetic import divide_up
from nq.cpu.isa import get_host_isa
from nq.cpu.jit import kernel, staged
from nq.cpu.pool import pool
from nq.cpu.vectors import iterate_vectors, reduce_lanes
from nq.kernels.lanes import F32, I32, Value, multiply_add, where
from nq.kernels.memory import Local, Pointer

ELEMENTS_PER_TASK = 1 << 13
# Adding this rounds a float32 to an integer, and leaves that integer plus 127 in the low bits.
ROUNDING_BIAS = 1.5 * 2**23 + 127
LN2_HIGH = 355 / 512  # the leading bits of ln(2), whose products with exponents are exact


def exp(x: Value) -> Value:
    """Return `e**x` with a relative error below 3e-7, by range reduction and a Taylor series.

    The result is zero for `x < -80`, so it is never subnormal, and `x` is clamped to 88.
    """
    x = where(x > 88, 88, x)
    biased_exponent = multiply_add(x, 1 / math.log(2), ROUNDING_BIAS)
    exponent = biased_exponent - ROUNDING_BIAS
    remainder = multiply_add(exponent, LN2_HIGH - math.log(2), multiply_add(exponent, -LN2_HIGH, x))
    series = multiply_add(remainder, 1 / math.factorial(6), 1 / math.factorial(5))
    for power in reversed(range(5)):
        series = multiply_add(series, remainder, 1 / math.factorial(power))
    return where(x < -80, 0, series * (biased_exponent.view(I32) << 23).view(F32))


def _load_floats(array: Value, index: Value, valid_count: Value | None) -> Value:
    return (Pointer(array) + 4 * index).load(F32, get_host_isa().lane_count, valid_count)


@kernel
def _compile_rms_norm(epsilon: float) -> Callable[..., None]:
    @staged
    def normalize_row(x: Value, weight: Value, out: Value, width: Value) -> None:
        squares = Local(1, fill=0)
        for column, valid_count in iterate_vectors(width):
            value = _load_floats(x, column, valid_count)
            squares[0] = multiply_add(value, value, squares[0])
        mean = reduce_lanes(operator.add, squares[0]) / width.to(F32)
        # If `mean` overflows, `mean * 0` makes the result NaN instead of a plausible zero.
        scale = 1 / (mean + epsilon).apply_intrinsic("sqrt") + mean * 0
        for column, valid_count in iterate_vectors(width):
            value, gain = (_load_floats(array, column, valid_count) for array in (x, weight))
            (Pointer(out) + 4 * column).store(value * scale * gain, valid_count)

    def normalize_rows(
        task_index: int,
        _: int,
        rows_per_task: int,
        row_count: int,
        width: int,
        x: int,
        weight: int,
        out: int,
    ) -> None:
        first_row = task_index * rows_per_task
        for row in range(first_row, min(row_count, first_row + rows_per_task)):
            normalize_row(x + 4 * row * width, weight, out + 4 * row * width, width)

    return normalize_rows


@kernel
def _compile_silu_gate() -> Callable[..., None]:
    @staged
    def gate_range(gates: Value, values: Value, count: Value) -> None:
        for index, valid_count in iterate_vectors(count):
            gate, value = (_load_floats(array, index, valid_count) for array in (gates, values))
            (Pointer(values) + 4 * index).store(gate / (1 + exp(-gate)) * value, valid_count)

    def gate_elements(task_index: int, _: int, element_count: int, gates: int, values: int) -> None:
        first = task_index * ELEMENTS_PER_TASK
        count = min(ELEMENTS_PER_TASK, element_count - first)
        gate_range(gates + 4 * first, values + 4 * first, count)

    return gate_elements


def apply_rms_norm(x: np.ndarray, weight: np.ndarray, epsilon: float) -> np.ndarray:
    """Return the RMS norm of each `len(weight)` consecutive values of `x`, times `weight`.

    Both arrays are contiguous float32.
    """
    out, width = np.empty(x.shape, np.float32), len(weight)
    row_count, rows_per_task = x.size // width, divide_up(ELEMENTS_PER_TASK, width)
    task, task_count = _compile_rms_norm(epsilon), divide_up(row_count, rows_per_task)
    pool.run(task, task_count, rows_per_task, row_count, width, x, weight, out)
    return out


def apply_silu_gate(gates: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Compute `values *= silu(gates)` for contiguous float32 of one size, and return `values`."""
    task_count = divide_up(values.size, ELEMENTS_PER_TASK)
    pool.run(_compile_silu_gate(), task_count, values.size, gates, values)
    return values
