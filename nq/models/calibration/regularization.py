"""Regularization of GPTQ error feedback, for the layers of a whole model.

GPTQ minimizes one layer's output error on the calibration data. nq departs from it in two ways:
heavy diagonal loading, so that the result generalizes to other text, and a gain that cancels the
shrinkage of quantized weights, since that bias accumulates over layers.
"""

from __future__ import annotations

from functools import cache

import numpy as np

from nq.arrays.dequantization import dequantize
from nq.arrays.error_feedback import FeedbackPlan, compute_feedback_plans
from nq.arrays.quantization import quantize
from nq.blocks.format import Format
from nq.stats.covariance import Covariance, add_to_diagonal

# Added to the covariance diagonal, as a fraction of its median, so that error feedback
# does not move error onto input channels that are inactive in the calibration data.
DIAGONAL_LOADING = 0.5


def compute_diagonal_median(covariance: Covariance) -> float:
    """Return the median of the nonzero diagonal. A few outlier channels would dominate the mean."""
    sums = covariance.imatrix().sums
    return float(np.median(sums[sums > 0])) if sums.any() else 0


def add_diagonal_loading(covariance: Covariance) -> Covariance:
    """Modify `covariance` in place, and return it."""
    add_to_diagonal(covariance, DIAGONAL_LOADING * compute_diagonal_median(covariance))
    return covariance


class FeedbackPlanner:
    """Builds error feedback plans whose gain preserves the magnitude of a layer's outputs.

    Layers with the same input share a planner, so `covariance` is factorized once per format.
    """

    def __init__(self, covariance: Covariance) -> None:
        self.covariance = covariance
        self._plans: dict[Format, list[FeedbackPlan]] = {}

    def get_plans(self, format: Format) -> list[FeedbackPlan]:
        if format not in self._plans:
            gain = 1 / _measure_shrinkage(format)
            self._plans[format] = list(compute_feedback_plans(self.covariance, format, gain))
        return self._plans[format]


@cache
def _measure_shrinkage(format: Format) -> float:
    """Return the slope of dequantized on original Gaussian weights: 1 - relative squared error."""
    x = np.random.default_rng(0).standard_normal((64, 1024), np.float32)
    values = dequantize(quantize(x, format, np.ones(x.shape[1])))
    return float(np.sum(x * values, dtype=float) / np.sum(x * x, dtype=float))
