"""Lane-wise conversions between float32 and the dense dtypes: float16, bfloat16 and float64."""

from __future__ import annotations

import numpy as np
from llvmlite import ir

from nq.blocks.fields import MAX_16_BIT_FLOATS, MAX_OVERSHOOT
from nq.kernels.lanes import F32, F64, I8, I16, I32, Value, clip, where
from nq.kernels.target import get_target


def get_storage_type(dtype: np.dtype) -> ir.Type:
    """Return the LLVM type in which `dtype` is loaded and stored; 16-bit floats use int16."""
    return {1: I8, 2: I16, 4: F32, 8: F64}[dtype.itemsize]


def widen(stored: Value, dtype: np.dtype, element: ir.Type = F32) -> Value:
    """Convert each lane of `stored`, a float `dtype` in its storage type, to `element`."""
    if stored.is_float:
        return stored.to(element)
    bits = stored.to(I32, signed=False)
    return (get_target().from_half(bits) if dtype == np.float16 else (bits << 16).view(F32)).to(
        element
    )


def narrow(value: Value, dtype: np.dtype) -> Value:
    """Round each float32 lane to `dtype`, ties to even, and return it in the storage type."""
    if dtype.itemsize > 2:
        return value.to(get_storage_type(dtype))
    return get_target().to_half(value).to(I16) if dtype == np.float16 else to_bfloat16(value)


def narrow_saturating(value: Value, dtype: np.dtype) -> Value:
    """`narrow`, but magnitudes up to MAX_OVERSHOOT times a 16-bit `dtype`'s maximum saturate."""
    if maximum := MAX_16_BIT_FLOATS.get(dtype.name):
        is_near = abs(value) * (1 / MAX_OVERSHOOT) <= maximum
        value = where(is_near, clip(value, -maximum, maximum), value)
    return narrow(value, dtype)


def to_bfloat16(value: Value) -> Value:
    """Round each float32 lane to bfloat16, ties to even, as int16 bits. NaN stays NaN."""
    bits = value.view(I32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return where(value.equals(value), rounded, bits >> 16 | 0x40).to(I16)


def is_finite(value: Value) -> Value:
    return abs(value) < float("inf")
