"""Lane-wise conversion between float32 and the bits of a block's scale and offset fields."""

from __future__ import annotations

from nq.blocks.fields import Field, Float, Half, Integer, Minifloat, PowerOfTwo, Single
from nq.kernels.fitting import MIN_SCALE
from nq.kernels.lanes import F32, I32, Value, clip, maximum, minimum, where
from nq.kernels.target import get_target

MINIFLOAT_OVERFLOW = 232.0  # smaller values round to a finite Minifloat
COARSE_MULTIPLES = 16  # below this many minimum scales, rounding a scale down clips weights


def decode_field(field: Field, code: Value) -> Value:
    """Return, per lane, the float32 value of the int32 `code` of `field`."""
    match field:
        case Half():
            return get_target().from_half(code)
        case Integer():
            value = code.to(F32) - field.zero
            return value if field.step == 1 else value * field.step
        case PowerOfTwo():
            return where(code < 2, code + 1 << 21, code - 1 << 23).view(F32)
        case Minifloat():
            magnitude_bits = code & 0x7F
            value = where(
                magnitude_bits < 8,
                magnitude_bits.to(F32) * 2.0**-10,
                ((magnitude_bits << 20) + (119 << 23)).view(F32),
            )
            return where(code.equals(0x7F), 0, value)
    return code.view(F32)


def encode_field(field: Field, value: Value) -> Value:
    """Return, per lane, the int32 code of the value of `field` nearest to the float32 `value`."""
    match field:
        case Half():
            return get_target().to_half(value)
        case Integer():
            code = clip(value * (1 / field.step) + field.zero, 0, 2**field.width - 1)
            return get_target().round(code).to(I32)
        case PowerOfTwo():
            normal = minimum((value.view(I32) + (3 << 22)) >> 23, 254)
            subnormal = (value >= 1.5 * field.min_positive).to(I32, signed=False)
            return where(value >= 3 * field.min_positive, normal, subnormal)
        case Minifloat():
            value = clip(value, 0, MINIFLOAT_OVERFLOW)
            normal = (maximum(value.view(I32), 119 << 23) - (119 << 23) + (1 << 19)) >> 20
            return where(
                value < 2.0**-7, get_target().round(value * 2.0**10).to(I32), minimum(normal, 0x7E)
            )
    assert isinstance(field, Single)
    return avoid_underflow(field, value, round_up=0).view(I32)


def round_to_field(field: Field, value: Value) -> Value:
    """Round each lane to the nearest value of `field`. Half and Minifloat overflow to infinity."""
    rounded = decode_field(field, encode_field(field, value))
    if isinstance(field, Minifloat):
        return where(value < MINIFLOAT_OVERFLOW, rounded, float("inf"))
    return rounded


def avoid_underflow(field: Float, scale: Value, round_up: Value | float) -> Value:
    """Return `scale`, with nonzero lanes enlarged so that they do not round to zero in `field`.

    In lanes where `round_up` is 1 rather than 0, float16 scales below COARSE_MULTIPLES times the
    minimum then round away from zero.
    """
    magnitude, min_scale = abs(scale), max(field.min_positive, MIN_SCALE)
    if isinstance(field, Half):
        rounded_up = magnitude + round_up * (0.49 * min_scale)
        magnitude = where(magnitude < COARSE_MULTIPLES * min_scale, rounded_up, magnitude)
    sign = scale.view(I32) & -(1 << 31)
    return where(abs(scale) > 0, (maximum(magnitude, min_scale).view(I32) | sign).view(F32), scale)
