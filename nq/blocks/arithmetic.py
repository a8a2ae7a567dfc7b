"""Integer helpers for sizes and counts, importable without Numba."""

from __future__ import annotations

from typing import Any, Protocol, Self


class IntegerLike(Protocol):
    """A Python integer, or an integer `Value` of staged code."""

    def __add__(self, other: Any, /) -> Self: ...
    def __sub__(self, other: Any, /) -> Self: ...
    def __floordiv__(self, other: Any, /) -> Self: ...


def divide_up[Number: IntegerLike](dividend: Number, divisor: Number | int) -> Number:
    """Return `dividend / divisor` rounded up, for `dividend >= 0` and `divisor > 0`."""
    return (dividend + divisor - 1) // divisor
