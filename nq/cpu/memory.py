"""Allocation of host buffers that are aligned to a cache line."""

from __future__ import annotations

import numpy as np

ALIGNMENT = 128


def allocate_aligned_bytes(byte_count: int) -> np.ndarray:
    """Return an uninitialized uint8 vector whose address is a multiple of `ALIGNMENT`."""
    padded = np.empty(byte_count + ALIGNMENT, np.uint8)
    return padded[-padded.ctypes.data % ALIGNMENT :][:byte_count]
