"""Storing activations as bfloat16, which halves their memory and speeds up matrix products."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from nq.blocks.int8 import UNSCALED
from nq.core.devices import get_cpu_backend


def to_bfloat16(x: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    out = np.empty(x.shape, ml_dtypes.bfloat16) if out is None else out
    get_cpu_backend().convert_elements(np.ascontiguousarray(x, np.float32), out, UNSCALED)
    return out


class ActivationBuffer:
    """A preallocated bfloat16 matrix, to which up to `max_row_count` rows are appended."""

    def __init__(self, max_row_count: int, column_count: int) -> None:
        self._storage = np.empty((max_row_count, column_count), ml_dtypes.bfloat16)
        self._row_count = 0

    @property
    def values(self) -> np.ndarray:
        """A view of the rows appended so far."""
        return self._storage[: self._row_count]

    def append(self, x: np.ndarray) -> np.ndarray:
        """Append the rows of `x`, and return a view of the stored copy, in the shape of `x`."""
        end = self._row_count + x.size // x.shape[-1]
        destination = self._storage[self._row_count : end].reshape(x.shape)
        self._row_count = end
        return to_bfloat16(x, destination)
