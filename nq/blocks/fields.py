"""The fields of a block: the bit positions of each stored value, and its numeric encoding."""

from __future__ import annotations

import dataclasses
import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

Bits = NDArray[np.int64]
"""Entry [i, j] is the position in the block of bit j of value i; bit 0 is byte 0's lowest."""

MAX_16_BIT_FLOATS = {"float16": 65504.0, "bfloat16": 255 * 2.0**120}
MAX_OVERSHOOT = 1.25
"""Quantization can round a dtype's largest weights past its maximum, by up to about this factor."""


def view(byte: int, width: int, *axes: tuple[int, int], count: int = 1, bit: int = 0) -> Bits:
    """Return the bit positions of `width`-bit values that start at bit `bit` of byte `byte`.

    Each of `axes` is (length, stride in bits), outermost first. Without `axes`, there are `count`
    contiguous values.
    """
    starts = np.array([8 * byte + bit])
    for length, stride in axes or [(count, width)]:
        starts = np.add.outer(starts, stride * np.arange(length)).ravel()
    return np.add.outer(starts, np.arange(width))


def view_planes(byte: int, width: int, *, plane_size: int, count: int) -> Bits:
    """Return the bit positions of `count` values of `width` bits in ggml's usual packing.

    The first `plane_size` values occupy the low bits of `plane_size` consecutive bytes, the next
    `plane_size` values the bits above them, and so on until those bytes are full.
    """
    values_per_byte = 8 // width
    return view(
        byte,
        width,
        (count // (plane_size * values_per_byte), 8 * plane_size),
        (values_per_byte, width),
        (plane_size, 8),
    )


def concatenate_bits(*parts: Bits) -> Bits:
    """Return values whose bits are those of each of `parts`, least significant part first."""
    return np.concatenate(parts, axis=1)


def concatenate_values(*parts: Bits) -> Bits:
    """Return the values of all `parts`, in order."""
    return np.concatenate(parts, axis=0)


@dataclass(frozen=True, eq=False)
class Description:
    """A frozen dataclass that is compared and hashed by content, identically in every process."""

    @cached_property
    def fingerprint(self) -> str:
        parts = [getattr(self, part.name) for part in dataclasses.fields(self)]
        serializable = [
            p.tolist() if isinstance(p, np.ndarray) else getattr(p, "fingerprint", p) for p in parts
        ]
        return hashlib.sha256(repr([type(self).__name__, serializable]).encode()).hexdigest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Description) and self.fingerprint == other.fingerprint

    def __hash__(self) -> int:
        return hash(self.fingerprint)


@dataclass(frozen=True, eq=False)
class Field(Description):
    """`count` values of `width` bits in a block. Each applies to an equal number of weights."""

    bits: Bits

    @property
    def count(self) -> int:
        return self.bits.shape[0]

    @property
    def width(self) -> int:
        return self.bits.shape[1]


@dataclass(frozen=True, eq=False)
class Float(Field):
    """A floating-point field, with magnitudes from `min_positive` to `max_value`."""

    significand_bits: ClassVar[int]
    min_positive: ClassVar[float]  # also the spacing of the subnormal numbers
    max_value: ClassVar[float]
    has_sign: ClassVar[bool] = True


@dataclass(frozen=True, eq=False)
class Half(Float):
    """IEEE float16."""

    significand_bits, min_positive, max_value = 11, 2.0**-24, 65504.0


@dataclass(frozen=True, eq=False)
class Single(Float):
    """IEEE float32."""

    significand_bits, min_positive, max_value = 24, 2.0**-149, float(np.finfo(np.float32).max)


@dataclass(frozen=True, eq=False)
class PowerOfTwo(Float):
    """E8M0, halved because the FP4 levels are doubled: `2 ** (code - 128)`."""

    significand_bits, min_positive, max_value, has_sign = 1, 2.0**-128, 2.0**126, False


@dataclass(frozen=True, eq=False)
class Minifloat(Float):
    """Unsigned E4M3, halved because the FP4 levels are doubled. Its NaN, 0x7F, decodes to zero."""

    significand_bits, min_positive, max_value, has_sign = 4, 2.0**-10, 224.0, False


@dataclass(frozen=True, eq=False)
class Integer(Field):
    """A field whose value is `(code - zero) * step`.

    A `signed` field is two's complement in ggml's bytes, which is `code` with its top bit inverted.
    """

    zero: float = 0
    step: float = 1
    signed: bool = False

    @property
    def levels(self) -> tuple[float, ...]:
        return tuple((code - self.zero) * self.step for code in range(2**self.width))


def as_twos_complement(bits: Bits) -> Integer:
    return Integer(bits, zero=2 ** (bits.shape[1] - 1), signed=True)
