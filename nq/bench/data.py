"""Seeded inputs that resemble a language model's, and the error metric of benchmarks and tests."""

from __future__ import annotations

import numpy as np

import nq

DISTINCT_ROW_COUNT = 61


def generate_weights(row_count: int, column_count: int, seed: int = 0) -> np.ndarray:
    """Sample float32 weights from a logistic distribution, whose tails resemble trained ones."""
    values = np.random.default_rng(seed).logistic(size=(row_count, column_count))
    return (values * 0.01).astype(np.float32)


def generate_activations(token_count: int, column_count: int, seed: int = 1) -> np.ndarray:
    """Sample float32 activations with log-normal column scales that do not depend on `seed`.

    One column in 200 is an outlier, with 20 times the scale.
    """
    column_rng = np.random.default_rng(column_count)
    scales = np.exp(0.5 * column_rng.standard_normal(column_count))
    scales *= np.where(column_rng.random(column_count) < 0.005, 20, 1)
    values = np.random.default_rng(seed).standard_normal((token_count, column_count))
    return (values * scales).astype(np.float32)


def generate_imatrix(column_count: int) -> np.ndarray:
    """Return the mean square of each column of a batch from `generate_activations`."""
    return np.square(generate_activations(64, column_count, seed=2)).mean(0)


def generate_qarray(format: nq.Format, row_count: int, column_count: int) -> nq.QArray:
    """Build a quantized matrix of any size quickly, by repeating `DISTINCT_ROW_COUNT` rows."""
    weight = generate_weights(min(row_count, DISTINCT_ROW_COUNT), column_count)
    blocks = get_block_bytes(nq.quantize(weight, format))
    repeated = np.resize(blocks, (row_count, blocks.shape[1]))
    return nq.QArray.frombuffer(repeated, format, (row_count, column_count))


def compute_reference_product(format: nq.Format, row_count: int, x: np.ndarray) -> np.ndarray:
    """Compute `x @ generate_qarray(...).T` in float64, decoding only the distinct rows."""
    distinct = nq.dequantize(generate_qarray(format, DISTINCT_ROW_COUNT, x.shape[1]), np.float64)
    return (x @ distinct.T)[:, np.arange(row_count) % DISTINCT_ROW_COUNT]


def get_block_bytes(array: nq.QArray) -> np.ndarray:
    """Return the ggml encoding of `array` as uint8, with the bytes of a row on the last axis."""
    return np.frombuffer(array.tobytes(), np.uint8).reshape(*array.shape[:-1], -1)


def compute_relative_error(
    values: np.ndarray, reference: np.ndarray, column_weights: np.ndarray | None = None
) -> float:
    """Return RMS(values - reference) / RMS(reference), with squares times `column_weights`."""
    reference = reference.astype(np.float64)
    weights = 1.0 if column_weights is None else column_weights
    squared_error = (np.square(values - reference) * weights).sum()
    return float(np.sqrt(squared_error / (np.square(reference) * weights).sum()))
