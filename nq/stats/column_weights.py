"""Validate an `imatrix` argument, and convert it to the scale search's per-column error weights."""

from __future__ import annotations

from typing import Any

import numpy as np

from nq.blocks.format import Format
from nq.core.operands import to_host
from nq.stats.imatrix import Imatrix

# Minimum column weights, relative to the maximum in the block and in the group. They make an
# all-zero group unweighted, and keep every column's term above the rounding error of float32 sums.
BLOCK_FLOOR, GROUP_FLOOR = 2.0**-40, 2.0**-20


def check_imatrix(imatrix: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Return a float64 copy of `imatrix`, validated for a weight of `shape`.

    For a stack of experts, it is one shared row or one row per expert, optionally flattened.
    """
    values = imatrix.values() if isinstance(imatrix, Imatrix) else to_host(imatrix)
    if not np.can_cast(values.dtype, np.float64, "same_kind"):
        raise TypeError(f"imatrix must be an Imatrix or numbers, not {values.dtype}")
    expert_shapes = [(shape[0], shape[-1]), (shape[0] * shape[-1],)] if len(shape) == 3 else []
    if values.shape not in (valid_shapes := [shape[-1:], *expert_shapes]):
        choices = " or ".join(map(str, valid_shapes))
        raise ValueError(
            f"a weight of shape {shape} needs an imatrix of shape {choices}, "
            f"one value for each column, not {values.shape}"
        )
    values = values.astype(np.float64, order="C")
    if not (is_valid := (values >= 0) & (values < np.inf)).all():
        invalid_index = int(is_valid.argmin())
        raise ValueError(
            f"imatrix values must be finite and not negative, "
            f"but column {invalid_index % shape[-1]} holds {values.flat[invalid_index]}"
        )
    return values


def compute_column_weights(
    imatrix: Any, shape: tuple[int, ...], format: Format
) -> list[np.ndarray | None]:
    """Return one float32 row of column weights, or one per expert. None means unweighted."""
    if imatrix is None:
        return [None]
    blocks = check_imatrix(imatrix, shape).reshape(-1, format.block_size)
    blocks /= np.maximum(blocks.max(1, keepdims=True), np.finfo(np.float64).tiny)
    groups = blocks.reshape(-1, format.group_size)
    floors = np.maximum(groups.max(1, keepdims=True) * GROUP_FLOOR, BLOCK_FLOOR)
    rows = np.maximum(groups, floors).astype(np.float32).reshape(-1, shape[-1])
    return [row if row.max() > BLOCK_FLOOR else None for row in rows]
