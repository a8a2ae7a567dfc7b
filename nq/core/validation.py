"""Argument validation for the public operations. Kernels do not validate their arguments."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from nq.blocks.catalog import FORMATS
from nq.blocks.format import Format
from nq.blocks.int8 import Int8

# Names, not dtypes, because importing ml_dtypes for bfloat16 takes longer than importing nq.
FLOAT_DTYPE_NAMES = frozenset({"float64", "float32", "float16", "bfloat16"})
FLOAT_DTYPE_CHOICES = "float64, float32, float16 or bfloat16"  # for error messages


def check_integer(value: Any, name: str, minimum: int, maximum: int | None = None) -> int:
    """Return `value` as an int from `minimum` to `maximum`, inclusive. A bool is rejected."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    number = operator.index(value)
    if number < minimum or (maximum is not None and number > maximum):
        limits = f"at least {minimum}" if maximum is None else f"from {minimum} to {maximum}"
        raise ValueError(f"{name} must be {limits}, not {number}")
    return number


def as_format(format: str | Format | Int8) -> Format | Int8:
    """Look up a format name, in any letter case. A `Format` or `Int8` is returned unchanged."""
    if isinstance(format, Format | Int8):
        return format
    if not isinstance(format, str):
        raise TypeError(f"format must be a name, a Format or an Int8, not {type(format).__name__}")
    if format.lower() not in FORMATS:
        raise ValueError(f"unknown format {format!r}; choose from {', '.join(FORMATS)}")
    return FORMATS[format.lower()]


def check_block_alignment(shape: tuple[int, ...], format: Format) -> None:
    """Raise unless `shape[-1]` is a positive multiple of `format.block_size`."""
    if not shape or not shape[-1] or shape[-1] % format.block_size:
        raise ValueError(
            f"{format.name} needs a last axis that is a positive multiple of its block size, "
            f"{format.block_size}, but the shape is {shape}"
        )


def as_float_dtype(dtype: DTypeLike) -> np.dtype:
    if np.dtype(dtype).name not in FLOAT_DTYPE_NAMES or not np.dtype(dtype).isnative:
        raise TypeError(f"dtype must be {FLOAT_DTYPE_CHOICES}, not {np.dtype(dtype)}")
    return np.dtype(dtype)


def as_indices(array: np.ndarray, count: int, item_name: str) -> np.ndarray:
    """Return `array` as contiguous int64 indices in `range(count)`.

    The result is a copy, so that the caller cannot modify it between validation and use.
    """
    if array.dtype.kind not in "iu" and array.size:
        raise TypeError(f"{item_name} indices must be integers, not {array.dtype}")
    indices = array.astype(np.int64, order="C")
    # As uint64, negative indices also exceed `count`.
    if indices.view(np.uint64).max(initial=0) >= count and array.size:
        invalid_index = array.min() if array.min() < 0 else array.max()
        raise ValueError(
            f"{item_name} index {invalid_index} is out of range: there are {count} {item_name}s"
        )
    return indices
