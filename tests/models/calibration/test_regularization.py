"""Diagonal loading, shrinkage correction and the ridge penalty, measured on held-out inputs."""

import numpy as np
import pytest

import nq
from nq.arrays.error_feedback import quantize_with_feedback
from nq.models.calibration.reconstruction import Regression
from nq.models.calibration.regularization import FeedbackPlanner, add_diagonal_loading
from tests.support import generate_normal


def generate_correlated(row_count, seed, column_count=256):
    mixing = generate_normal(16, column_count, seed=99, scale=0.25)
    signal = generate_normal(row_count, 16, seed=seed, scale=1) @ mixing
    return signal + generate_normal(row_count, column_count, seed=seed + 50, scale=1)


@pytest.mark.parametrize(("name", "max_slope"), [("q2_k", 0.97), ("q4_0", 0.998)])
def test_unbiased_plans_preserve_output_magnitude(name, max_slope):
    weight, x = generate_normal(128, 2048), generate_correlated(1000, 2, 2048)
    format = nq.formats[name]
    inputs, expected = nq.Covariance(2048).update(generate_correlated(8000, 1, 2048)), x @ weight.T

    def measure_slope_and_error(quantized):
        y = x @ nq.dequantize(quantized).T
        return np.sum(y * expected) / np.sum(expected**2), np.sum((y - expected) ** 2)

    standard = measure_slope_and_error(nq.quantize(weight, name, covariance=inputs))
    unbiased = measure_slope_and_error(
        quantize_with_feedback(weight, format, FeedbackPlanner(inputs).get_plans(format))
    )
    assert standard[0] < max_slope
    assert abs(unbiased[0] - 1) < (1 - standard[0]) / 3
    assert unbiased[1] < 1.12 * standard[1]


def test_diagonal_loading_reduces_error_on_inactive_channels():
    is_inactive = np.arange(256) % 4 == 0
    weight = generate_normal(256, 256)
    calibration = generate_correlated(1000, 1) * np.where(is_inactive, 0.03, 1)

    def measure_errors(inputs):
        error = nq.dequantize(nq.quantize(weight, "q4_0", covariance=inputs)) - weight
        held_out = generate_correlated(1000, 2)
        return np.array([np.sum((x @ error.T) ** 2) for x in (held_out * ~is_inactive, held_out)])

    unloaded_errors = measure_errors(nq.Covariance(256).update(calibration))
    in_domain_ratio, out_of_domain_ratio = (
        measure_errors(add_diagonal_loading(nq.Covariance(256).update(calibration)))
        / unloaded_errors
    )
    assert in_domain_ratio < 1.1
    assert out_of_domain_ratio < 0.5


def test_regression_does_not_overfit_noise():
    """As in a wide layer, there are only three rows for each column."""
    regression = Regression([x := generate_correlated(768, 1)], 64, 256)
    regression.inputs.append(x)
    regression.residuals.append(generate_normal(768, 64, seed=3, scale=1))
    correction, _ = regression.correct_for_output_error(nq.Linear(np.zeros((64, 256), np.float32)))
    assert 0 < np.mean((generate_correlated(2000, 2) @ correction.T) ** 2) < 0.02
