"""Lane operations on arrays with one element per weight: unquantized floats and per-tensor int8."""

from __future__ import annotations

import numpy as np

from nq.kernels.floats import narrow, narrow_saturating, widen
from nq.kernels.lanes import F32, I8, I32, Value, clip, maximum, minimum, where
from nq.kernels.memory import Local

BELOW_HALF = float(np.nextafter(np.float32(0.5), 0))


def as_scale(bits: Value) -> Value:
    """Return the float32 whose bits are in the integer kernel argument `bits`."""
    return bits.to(I32).view(F32)


def decode_unscaled(stored: Value, dtype: np.dtype, zero_point: Value) -> Value:
    """Return `stored` as float32 per lane; int8 gives `code - zero_point`, without the scale."""
    return (
        (stored.to(I32) - zero_point.to(I32)).to(F32) if dtype == np.int8 else widen(stored, dtype)
    )


def convert(
    stored: Value,
    source_dtype: np.dtype,
    target_dtype: np.dtype,
    scale: Value,
    zero_point: Value,
    min_code: Value,
) -> Value:
    """Quantize float lanes to int8, with ties away from zero, or decode to a float `target_dtype`.

    `scale`, `zero_point` and `min_code` are `Int8.kernel_arguments`.
    """
    if target_dtype != np.int8:
        weight = decode_unscaled(stored, source_dtype, zero_point) * as_scale(scale)
        return (
            narrow_saturating(weight, target_dtype)
            if source_dtype == np.int8
            else narrow(weight, target_dtype)
        )
    position = clip(
        widen(stored, source_dtype) / as_scale(scale) + zero_point.to(F32), min_code.to(F32), 127
    )
    return where(position < 0, position - BELOW_HALF, position + BELOW_HALF).to(I32).to(I8)


class RangeAccumulator:
    """The minimum and maximum, per lane, of zero and the values added; NaN if any is not finite."""

    def __init__(self) -> None:
        self._state = Local(3, fill=0)

    def add(self, value: Value) -> None:
        low, high, nan_flag = self._state
        self._state[0], self._state[1] = minimum(value, low), maximum(value, high)
        self._state[2] = nan_flag + value * 0

    def get_range(self) -> list[Value]:
        low, high, nan_flag = self._state
        return [low + nan_flag, high + nan_flag]
