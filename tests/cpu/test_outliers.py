"""Rounding activations to int8 when a few of them are far larger than the rest."""

import numpy as np
import pytest

import nq
from nq.bench import data
from nq.bench.data import compute_relative_error
from tests.guard_pages import EDGES, guard_allocations
from tests.support import assert_same_bits, generate_normal

COLUMN_COUNT, OUTLIER_COLUMNS = 768, [0, 138, 447, 767]


def round_in_blocks_of_32(x):
    blocks = x.astype(np.float64).reshape(len(x), -1, 32)
    scales = np.abs(blocks).max(-1, keepdims=True) / 127
    return (np.rint(blocks / scales) * scales).reshape(x.shape)


def generate_heavy_tailed(token_count, seed=0):
    """Return Student's t activations, so that each token has different outliers."""
    rng = np.random.default_rng(seed)
    return rng.standard_t(1.5, (token_count, COLUMN_COUNT)).astype(np.float32)


@pytest.mark.every_isa
@pytest.mark.parametrize("token_count", [1, 131])
def test_outlier_channels_do_not_increase_error_of_other_channels(format, token_count):
    """The error equals that of the same input without outliers, plus float32 rounding."""
    weight, x = (
        nq.quantize(generate_normal(96, COLUMN_COUNT), format),
        generate_normal(token_count, COLUMN_COUNT),
    )
    dense = nq.dequantize(weight, np.float64)
    x[:, OUTLIER_COLUMNS] = 0
    baseline_error = np.linalg.norm(x @ weight.T - x @ dense.T)
    x[:, OUTLIER_COLUMNS] = [20, -5, 100, 50]  # up to 5,000 standard deviations
    assert np.linalg.norm(x @ weight.T - x @ dense.T) < 1.05 * baseline_error


@pytest.mark.every_isa
@pytest.mark.parametrize("format_name", ["q4_0", "q4_k", "q6_k"])
@pytest.mark.parametrize("factor", [1, 4, 10, 20, 50])
def test_moderate_outliers_have_error_comparable_to_blocks_of_32(format_name, factor):
    """Blocks of 256, as in ggml, have 1.3 times this error without outliers, and up to 2.8."""
    weight, x = (
        nq.quantize(generate_normal(96, COLUMN_COUNT), format_name),
        generate_normal(131, COLUMN_COUNT, seed=1),
    )
    x[:, OUTLIER_COLUMNS] *= factor
    dense = nq.dequantize(weight, np.float64)
    expected = compute_relative_error(round_in_blocks_of_32(x) @ dense.T, x @ dense.T)
    tolerance = 1.001 if format_name == "q4_0" else 1.3
    assert compute_relative_error(x @ weight.T, x @ dense.T) < tolerance * expected


@pytest.mark.every_isa
@pytest.mark.parametrize("format_name", ["q4_0", "q4_k"])
@pytest.mark.parametrize("token_count", [3, 17, 131])
def test_result_is_independent_of_other_tokens_and_threads(format_name, token_count, set_threads):
    weight, x = (
        nq.quantize(data.generate_weights(200, COLUMN_COUNT), format_name),
        generate_heavy_tailed(token_count),
    )
    x[1] = generate_normal(COLUMN_COUNT)
    set_threads(1)
    expected = x @ weight.T
    set_threads(3)
    assert_same_bits(x[::-1] @ weight.T, expected[::-1])
    for token in range(3):
        for batch in (
            np.zeros_like(x),
            np.full_like(x, np.nan),
            generate_heavy_tailed(len(x), seed=1),
        ):
            batch[token] = x[token]
            assert_same_bits((batch @ weight.T)[token], expected[token])


def test_experts_separate_outliers():
    experts = nq.quantize(generate_normal(3, 20, COLUMN_COUNT), "q4_k")
    x, indices = generate_normal(17, COLUMN_COUNT), np.random.default_rng(0).integers(0, 3, (17, 2))
    dense = nq.dequantize(experts, np.float64)[indices]
    inliers = np.einsum("tsoi,ti->tso", dense, x)
    x[np.arange(17), 45 * np.arange(17)] = 100
    error = nq.gather_matmul(x, experts, indices) - np.einsum("tsoi,ti->tso", dense, x)
    assert np.linalg.norm(error) < 0.01 * np.linalg.norm(inliers)


@pytest.mark.parametrize("edge", EDGES)
@pytest.mark.parametrize("format_name", ["q4_0", "q4_k"])
def test_outliers_in_every_k_tile_stay_within_the_buffer(format_name, edge, monkeypatch):
    monkeypatch.setattr("nq.cpu.matmul_plan.MAX_CALL_COST", 0)  # so that NumPy allocates the buffer
    weight, x = (
        nq.quantize(generate_normal(33, COLUMN_COUNT), format_name),
        generate_normal(131, COLUMN_COUNT),
    )
    x[::2, ::64] = x[1::2, 32::64] = 100
    dense = nq.dequantize(weight, np.float64)
    expected = x @ weight.T
    assert np.abs(expected - x @ dense.T).max() < 1e-3
    with guard_allocations(edge):
        assert_same_bits(x @ weight.T, expected)
