"""Blocked, in-place Cholesky factorization and solves for positive definite float32 matrices.

For a wide layer, NumPy's own routines spend most of their time and memory on transposed copies.
"""

from __future__ import annotations

import numpy as np

from nq.cpu.gemm import compute_gemm, multiply_matrices
from nq.cpu.packing import ROWS_PER_TASK

STRIP_WIDTH = ROWS_PER_TASK


def compute_cholesky(matrix: np.ndarray) -> np.ndarray:
    """Overwrite `matrix` with the lower triangular `L` with `L @ L.T == matrix`, and return it."""
    for start in range(0, len(matrix), STRIP_WIDTH):
        strip, below = slice(start, start + STRIP_WIDTH), slice(start + STRIP_WIDTH, None)
        compute_gemm(matrix[start:, :start], matrix[strip, :start], matrix[start:, strip], add=-1)
        matrix[strip, strip] = np.linalg.cholesky(matrix[strip, strip])
        inverse = np.linalg.inv(matrix[strip, strip])
        matrix[below, strip] = multiply_matrices(matrix[below, strip], inverse.T)
        matrix[strip, below] = 0
    return matrix


def solve_positive_definite(matrix: np.ndarray, right_sides: np.ndarray) -> np.ndarray:
    """Return `right_sides @ inv(matrix)`. Both arguments are overwritten."""
    factor, x = compute_cholesky(matrix), right_sides
    strips = [slice(start, start + STRIP_WIDTH) for start in range(0, len(factor), STRIP_WIDTH)]
    inverses = [np.linalg.inv(factor[strip, strip]) for strip in strips]
    for strip, inverse in zip(strips, inverses, strict=True):  # forward substitution
        compute_gemm(x[:, : strip.start], factor[strip, : strip.start], x[:, strip], add=-1)
        x[:, strip] = multiply_matrices(x[:, strip], inverse.T)
    for strip, inverse in zip(strips[::-1], inverses[::-1], strict=True):  # back substitution
        compute_gemm(x[:, strip.stop :], factor[strip.stop :, strip].T, x[:, strip], add=-1)
        x[:, strip] = multiply_matrices(x[:, strip], inverse)
    return x


def compute_upper_cholesky(matrix: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Return the upper triangular `U` with `U @ U.T == matrix[np.ix_(order, order)]`."""
    reversed_order, permuted = order[::-1].copy(), np.empty_like(matrix)
    for row, source_row in zip(permuted, reversed_order, strict=True):  # far faster than np.ix_
        matrix[source_row].take(reversed_order, out=row, mode="clip")
    return compute_cholesky(permuted)[::-1, ::-1]
