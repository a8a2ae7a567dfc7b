"""Per-tensor int8, as in Burn: `value = scale * (code - zero_point)`."""

from __future__ import annotations

import numbers
from dataclasses import dataclass
from functools import cached_property

import numpy as np

SCALE_FOR_ZEROS = 0.1
FLOAT32 = np.finfo(np.float32)


@dataclass(frozen=True)
class Int8:
    """Per-tensor int8 quantization: `value = scale * (code - zero_point)`, for any shape.

    Symmetric codes range from -127 to 127, with a `zero_point` of 0; affine codes range from -128
    to 127. `symmetric` defaults to True unless `zero_point` is given. If `scale` is omitted,
    `quantize` computes it and the zero point from the range of the array.
    """

    symmetric: bool | None = None
    scale: float | None = None
    zero_point: int | None = None

    name = "int8"
    block_size = block_bytes = 1
    bits_per_weight = 8.0

    def __post_init__(self) -> None:
        if not isinstance(self.symmetric, bool | np.bool_ | None):
            raise TypeError(f"symmetric must be True or False, not {self.symmetric!r}")
        symmetric = self.zero_point is None if self.symmetric is None else bool(self.symmetric)
        object.__setattr__(self, "symmetric", symmetric)
        if self.scale is None:
            if self.zero_point is not None:
                raise ValueError(f"zero_point={self.zero_point!r} needs a scale")
            return
        zero_point = 0 if symmetric and self.zero_point is None else self.zero_point
        if zero_point is None:
            raise ValueError("a scale with symmetric=False needs a zero_point")
        if not (isinstance(self.scale, numbers.Real) and isinstance(zero_point, numbers.Integral)):
            raise TypeError(
                "scale must be a real number, and zero_point an integer; "
                f"got scale={self.scale!r} and zero_point={self.zero_point!r}"
            )
        if not 1e-45 <= float(self.scale) <= float(FLOAT32.max):
            raise ValueError(f"scale must be positive and fit float32, not {self.scale}")
        if int(zero_point) not in ([0] if symmetric else range(-128, 128)):
            allowed = "0 in a symmetric scheme" if symmetric else "from -128 to 127"
            raise ValueError(f"zero_point must be {allowed}, not {zero_point}")
        object.__setattr__(self, "scale", float(np.float32(self.scale)))
        object.__setattr__(self, "zero_point", int(zero_point))

    def calibrate(self, minimum: float, maximum: float) -> Int8:
        """Return a scheme for values in [`minimum`, `maximum`], or `self` if it has a scale."""
        low, high = np.float32(min(minimum, 0)), np.float32(max(maximum, 0))
        if self.scale is not None:
            self._check_decodes_finite(self.scale, float(low), float(high))
            return self
        # Halving first avoids overflow, and does not change the rounding.
        scale = (
            max(-low, high) / 127 if self.symmetric else (high / 2 - low / 2) / np.float32(127.5)
        )
        if low == high:
            scale = np.float32(SCALE_FOR_ZEROS)
        elif scale < FLOAT32.smallest_normal:  # rounded down, a subnormal scale would clip
            extent = 2 * float(max(-low, high)) if self.symmetric else float(high) - float(low)
            min_subnormal = float(FLOAT32.smallest_subnormal)
            scale = np.float32(np.ceil(extent / 254 / min_subnormal) * min_subnormal)
        zero_point = 0 if self.symmetric else min(int(-128 - low / scale), 127)
        # The outermost code must decode to a finite float32.
        max_level = 127 if self.symmetric else max(127 - zero_point, zero_point + 128)
        scale = min(scale, np.nextafter(FLOAT32.max / np.float32(max_level), np.float32(0)))
        return Int8(self.symmetric, float(scale), zero_point)

    def _check_decodes_finite(self, scale: float, low: float, high: float) -> None:
        _, zero_point, min_code = self.kernel_arguments
        for value, max_level in (low, zero_point - min_code), (high, 127 - zero_point):
            if min(int(abs(value) / scale + 0.5), max_level) * scale > float(FLOAT32.max):
                raise ValueError(
                    f"weight {value:g} rounds to a multiple of scale={scale:g} "
                    "that overflows float32; pass a smaller scale, or omit it"
                )

    @cached_property
    def kernel_arguments(self) -> tuple[int, int, int]:
        """The float32 bits of `scale`, the zero point and the minimum code."""
        return (
            int(np.float32(self.scale).view(np.int32)),
            self.zero_point or 0,
            -127 if self.symmetric else -128,
        )


UNSCALED = Int8(scale=1.0)
"""The identity scheme, which kernels receive for unquantized weights."""
