"""Match rows of activations to the experts that a mixture-of-experts router selected.

A slot is one (token, expert) selection, numbered by its position in the flattened expert indices.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np


def count_slots_per_row(x_shape: tuple[int, ...], indices_shape: tuple[int, ...]) -> int:
    """Return how many consecutive slots read each row of activations."""
    if indices_shape and x_shape[:-1] in (indices_shape[:-1], (*indices_shape[:-1], 1)):
        return indices_shape[-1]
    if x_shape[:-1] == indices_shape:
        return 1
    raise ValueError(
        f"activations of shape {x_shape} do not match expert indices of shape {indices_shape}: "
        "for indices (..., k) they must be (..., columns), (..., 1, columns) or (..., k, columns)"
    )


class ExpertRoutes(NamedTuple):
    """Slots sorted and grouped by expert."""

    slots: np.ndarray
    source_rows: np.ndarray  # the row of activations for each of `slots`
    groups: list[tuple[int, int, int]]  # (expert, start, stop), where the range indexes `slots`

    @staticmethod
    def from_indices(indices: np.ndarray, slots_per_row: int, max_group_size: int) -> ExpertRoutes:
        """An expert with more than `max_group_size` slots is split into several groups."""
        slots, groups, start = indices.ravel().argsort(kind="stable"), [], 0
        for expert, slot_count in enumerate(np.bincount(indices.ravel()).tolist()):
            while slot_count > max_group_size:
                groups.append((expert, start, start := start + max_group_size))
                slot_count -= max_group_size
            if slot_count:
                groups.append((expert, start, start := start + slot_count))
        return ExpertRoutes(slots, slots // max(slots_per_row, 1), groups)
