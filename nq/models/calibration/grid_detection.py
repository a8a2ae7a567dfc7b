"""Detecting weights that already lie on or near a format's grid, as after QAT or dequantization.

Smoothing, reconstruction and error feedback would all move such weights off the grid.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from nq.arrays.dequantization import dequantize, to_float32
from nq.arrays.quantization import quantize
from nq.arrays.quantization_errors import UnrepresentableWeightError, ZeroedTensorError
from nq.blocks.format import Format
from nq.io.tensors import TensorSource

SAMPLE_ROW_COUNT, SAMPLE_COLUMN_COUNT = 32, 256
JITTER = 0.25  # the largest relative change in a weight; it erases a grid but keeps outliers
MAX_ERROR_RATIO = 0.5  # ratio of squared errors; about what error feedback gains off the grid


def is_on_grid(matrix: TensorSource, format: Format) -> bool:
    """Whether a sample of `matrix` quantizes far more accurately than a jittered copy does."""
    row_indices = np.linspace(0, matrix.shape[0] - 1, SAMPLE_ROW_COUNT, dtype=int)
    sample = read_rows(matrix, row_indices)[:, :SAMPLE_COLUMN_COUNT]
    jitter = np.random.default_rng(0).uniform(1 - JITTER, 1 + JITTER, sample.shape)
    try:
        error = _measure_relative_error(sample, format)
        jittered_error = _measure_relative_error(sample * jitter, format)
    except (UnrepresentableWeightError, ZeroedTensorError):
        return False
    return error <= MAX_ERROR_RATIO * jittered_error


def read_rows(matrix: TensorSource, row_indices: Iterable[int]) -> np.ndarray:
    """Return the float32 values at `row_indices`, without reading the rest of `matrix`."""
    return np.concatenate([to_float32(matrix.read_rows(i, i + 1)) for i in map(int, row_indices)])


def _measure_relative_error(rows: np.ndarray, format: Format) -> float:
    """Return the sum over `rows` of the relative squared quantization error."""
    rows = rows.astype(np.float32)
    errors = np.square(dequantize(quantize(rows, format)) - rows, dtype=float).sum(1)
    squares = np.square(rows, dtype=float).sum(1)
    return float(np.sum(errors[squares > 0] / squares[squares > 0]))
