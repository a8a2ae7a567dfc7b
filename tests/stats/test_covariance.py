"""`Covariance`, and quantization with error feedback."""

import pickle

import numpy as np
import pytest

import nq
from nq.bench import data
from nq.cpu.cholesky import compute_cholesky, solve_positive_definite
from nq.stats.covariance import add_to_diagonal
from tests.support import generate_normal


def generate_correlated(row_count, column_count, seed=0):
    """Sample activations from a factor model whose loadings and scales do not depend on `seed`."""
    loadings = generate_normal(24, column_count, seed=99, scale=0.4)
    signal = generate_normal(row_count, 24, seed=seed, scale=1) @ loadings
    column_scales = np.exp(generate_normal(column_count, seed=98, scale=0.7))
    noise = generate_normal(row_count, column_count, seed=seed + 50, scale=0.5)
    return (signal + noise) * column_scales


def compute_output_error(w, weight, x):
    return np.square(x @ (nq.dequantize(w, np.float64) - weight).T).sum()


def compute_error_ratio(weight, format, x, test_x):
    """Divide the error on `test_x` with the covariance of `x` by that with its imatrix."""
    stats = nq.Covariance(x.shape[-1]).update(x)
    results = (
        nq.quantize(weight, format, covariance=stats),
        nq.quantize(weight, format, stats.imatrix()),
    )
    return np.divide(*(compute_output_error(w, weight, test_x) for w in results))


def test_sums_are_products_of_columns():
    x, other_x = generate_normal(2, 50, 7), generate_normal(7, 9, seed=1).T.astype(np.float16)
    stats = pickle.loads(pickle.dumps(nq.Covariance(7).update(x)))
    stats.merge(nq.Covariance(7).update(other_x))
    rows = np.concatenate([x.reshape(-1, 7), other_x], dtype=np.float64)
    np.testing.assert_allclose(stats.sums, rows.T @ rows, atol=1e-8)
    np.testing.assert_allclose(stats.values(), rows.T @ rows / 109, atol=1e-10)
    np.testing.assert_allclose(stats.imatrix().sums, np.square(rows).sum(0), rtol=1e-6)
    assert repr(stats) == "Covariance(7 columns, 109 rows, 2 calls)"


def test_wide_covariance_round_trips_through_from_sums():
    x = generate_normal(40, 600)
    stats = nq.Covariance(600).update(x)
    np.testing.assert_allclose(stats.sums, x.T.astype(float) @ x, atol=1e-7)
    restored = nq.Covariance.from_sums(stats.sums, stats.rows)
    np.testing.assert_array_equal(restored.values(), stats.values())
    for sums in (-stats.sums, stats.sums[1:], np.array([[1, -np.inf], [0, 1]])):
        with pytest.raises(ValueError, match="sums"):
            nq.Covariance.from_sums(sums, 40)


def test_add_to_diagonal_changes_only_the_diagonal():
    stats = nq.Covariance(7).update(generate_normal(20, 7))
    expected = stats.sums + 0.5 * np.eye(7)
    add_to_diagonal(stats, 0.5)
    np.testing.assert_array_equal(stats.sums, expected)


def test_blocked_cholesky_matches_numpy():
    x, right_sides = generate_correlated(900, 600).astype(float), generate_normal(600, 3)
    matrix = (x.T @ x).astype(np.float32)
    factor = compute_cholesky(matrix.copy()).astype(float)
    scales = np.sqrt(matrix.diagonal())
    assert abs((factor @ factor.T - matrix) / scales / scales[:, None]).max() < 2e-6
    assert not np.triu(factor, 1).any()
    expected = np.linalg.solve(matrix.astype(float), right_sides).T
    actual = solve_positive_definite(matrix, right_sides.T.copy())
    np.testing.assert_allclose(actual, expected, atol=1e-4 * abs(expected).max())


def test_each_expert_uses_its_own_covariance():
    x, indices = generate_correlated(600, 64), np.random.default_rng(0).choice([0, 2], (600, 2))
    stats, weight = nq.Covariance(64, experts=3).update(x, indices), generate_normal(3, 5, 64)
    w = nq.quantize(weight, "q4_0", covariance=stats)
    for expert in range(3):
        expected = nq.Covariance(64).update(x[np.nonzero(indices == expert)[0]])
        np.testing.assert_array_equal(stats.sums[expert], expected.sums)
        assert (
            w[expert].tobytes()
            == nq.quantize(weight[expert], "q4_0", covariance=expected).tobytes()
        )
    assert w[1].tobytes() == nq.quantize(weight[1], "q4_0").tobytes()


@pytest.mark.parametrize(
    "name",
    [
        "q4_0",
        "q5_1",
        "q8_0",
        "q2_k",
        "q3_k",
        "iq4_xs",
        "iq3_s",
        "iq2_xs",
        "iq1_s",
        "tq1_0",
        "nvfp4",
    ],
)
def test_feedback_reduces_held_out_error(name):
    x, held_out = generate_correlated(4096, 512), generate_correlated(512, 512, 1)
    assert compute_error_ratio(data.generate_weights(19, 512), name, x, held_out) < 0.6


@pytest.mark.slow
def test_feedback_reduces_held_out_error_in_every_format(format):
    x, held_out = generate_correlated(4096, 512), generate_correlated(512, 512, 1)
    assert compute_error_ratio(data.generate_weights(19, 512), format, x, held_out) < 0.7


DEGENERATE_TRANSFORMS = {
    "one row": lambda x: x[:1],
    "few rows": lambda x: x[:20],
    "one row repeated": lambda x: x[[0] * 3000],
    "zero channels": lambda x: x * (np.arange(512) % 3 > 0) * (np.arange(512) > 70),
    "mostly small channels": lambda x: x * np.where(np.arange(512) % 5 > 1, 1e-3, 1),
    "very unequal channels": lambda x: x * np.exp(generate_normal(512, scale=3)),
    "duplicate channels": lambda x: x[:, np.arange(512) // 2],
    "one outlier channel": lambda x: x * np.where(np.arange(512) == 9, 300, 1),
    "independent": lambda x: generate_normal(*x.shape),
    "tiny": lambda x: x * 1e-15,
    "huge": lambda x: x * 1e14,
}


@pytest.mark.parametrize("name", ["q4_0", "q2_k", "iq2_xs"])
@pytest.mark.parametrize("case", DEGENERATE_TRANSFORMS)
def test_degenerate_covariance_does_not_increase_error(name, case):
    x = DEGENERATE_TRANSFORMS[case](generate_correlated(2048, 512))
    assert compute_error_ratio(data.generate_weights(32, 512), name, x, x) < 1


def test_underflowed_covariance_falls_back_to_imatrix():
    weight = data.generate_weights(8, 512)
    stats = nq.Covariance(512).update(generate_correlated(600, 512) * 3e-24)
    expected = nq.quantize(weight, "q4_0", stats.imatrix())
    assert nq.quantize(weight, "q4_0", covariance=stats).tobytes() == expected.tobytes()


def test_damping_prevents_overfitting_to_few_rows():
    x, held_out = generate_normal(8, 512), generate_normal(2000, 512, seed=1)
    assert compute_error_ratio(data.generate_weights(64, 512), "q4_0", x, held_out) < 1.02


@pytest.mark.every_isa
def test_bytes_are_independent_of_layout_and_thread_count(set_threads, monkeypatch):
    weight = data.generate_weights(150, 96).astype("f2")
    stats = nq.Covariance(96).update(generate_correlated(300, 96))
    weight[7] = 0
    w = nq.quantize(weight, "q4_0", covariance=stats)
    assert not nq.dequantize(w[7]).any()
    set_threads(1)
    monkeypatch.setattr("nq.cpu.feedback.MAX_ERROR_BYTES", 1)
    for equivalent in weight, np.asfortranarray(weight), weight[::-1].copy()[::-1]:
        assert nq.quantize(equivalent[3:], "q4_0", covariance=stats).tobytes() == w[3:].tobytes()


def test_layers_and_lazy_values_accept_covariance():
    weight, stats = generate_normal(5, 64), nq.Covariance(64).update(generate_correlated(300, 64))
    w = nq.quantize(weight, "q4_0", covariance=stats)
    assert nq.Linear(weight).quantize("q4_0", covariance=stats).weight.tobytes() == w.tobytes()
    lazy_value = nq.dequantize(nq.quantize(nq.lazy(weight), "q4_0", covariance=stats))
    stats.reset()
    np.testing.assert_array_equal(lazy_value.result(), nq.dequantize(w))


def test_invalid_input_raises_descriptive_error():
    weight = generate_normal(5, 64)
    stats = nq.Covariance(64, name="up").update(generate_correlated(300, 64))
    expected_sums = stats.sums
    with pytest.raises(ValueError, match="up: activation nan at row 0, column 0 is not finite"):
        stats.update(np.full(64, np.nan))
    np.testing.assert_array_equal(stats.sums, expected_sums)
    with pytest.raises(ValueError, match="does not match a weight of shape"):
        nq.quantize(weight[:, :32], "q4_0", covariance=stats)
    with pytest.raises(ValueError, match="replaces the imatrix"):
        nq.quantize(weight, "q4_0", stats.imatrix(), covariance=stats)
    with pytest.raises(TypeError, match="must be a Covariance"):
        nq.quantize(weight, "q4_0", covariance=stats.imatrix())
    with pytest.raises(TypeError, match="another Covariance"):
        stats.merge(stats.imatrix())
    weight[3, 40] = np.inf
    with pytest.raises(ValueError, match="row 3, column 40 is not finite"):
        nq.quantize(weight, "q4_0", covariance=stats)
