"""Error feedback between a weight's rows: later rows compensate for the errors of earlier ones.

This is GPTQ's update applied along the output axis, with the covariance of the gradients at the
layer's outputs as the Hessian. Feedback passes only between panels of rows, so that the rows
of one panel are still quantized in parallel.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from nq.arrays.dequantization import dequantize
from nq.arrays.error_feedback import FeedbackPlan, quantize_with_feedback
from nq.arrays.qarray import QArray, concatenate
from nq.blocks.arithmetic import divide_up
from nq.blocks.format import Format
from nq.core.devices import get_cpu_backend
from nq.core.row_chunks import PANEL_ROWS
from nq.models.calibration.activation_buffer import to_bfloat16
from nq.stats.covariance import Covariance, factorize_covariance

MAX_PANEL_COUNT = 16


def _split_panels(row_count: int) -> list[slice]:
    step = divide_up(row_count, MAX_PANEL_COUNT * PANEL_ROWS) * PANEL_ROWS
    return [slice(start, start + step) for start in range(0, row_count, step)]


class RowFeedback(NamedTuple):
    """In `order`, `coefficients[i, j]` times the error of row j is added to the target of row i."""

    order: np.ndarray  # row indices, by decreasing sum of squared gradients
    coefficients: np.ndarray

    def scale_rows(self, scales: np.ndarray) -> RowFeedback:
        """Return the equivalent feedback for a weight whose rows are multiplied by `scales`."""
        scales = scales[self.order]
        coefficients = to_bfloat16(self.coefficients * (scales[:, None] / scales))
        return self._replace(coefficients=coefficients)

    def quantize(
        self, weight: np.ndarray, format: Format, column_plans: list[FeedbackPlan]
    ) -> QArray:
        """Quantize `weight` by panels, each with the feedback between columns in `column_plans`."""
        errors, parts = weight[self.order], []
        for panel in _split_panels(len(weight)):
            target = errors[panel].copy()
            if start := panel.start:
                target += get_cpu_backend().multiply_matrices(
                    self.coefficients[panel, :start], errors[:start]
                )
            parts.append(quantize_with_feedback(target, format, column_plans))
            errors[panel] -= dequantize(parts[-1])
        result = concatenate(parts)[self.order.argsort()]
        result.flushed_blocks = sum(part.flushed_blocks for part in parts)
        return result


def plan_row_feedback(gradient_covariance: Covariance) -> tuple[RowFeedback, np.ndarray]:
    """Return the feedback, and the fraction of each row's loss that remains after compensation."""
    row_count = gradient_covariance.columns
    coefficients = np.zeros((row_count, row_count), np.float32)
    loss_fractions = np.ones(row_count)
    if not (cholesky := factorize_covariance(gradient_covariance)):
        return RowFeedback(np.arange(row_count), to_bfloat16(coefficients)), loss_fractions
    for panel in _split_panels(row_count):
        diagonal_block = cholesky.factor[panel, panel]
        upper_block = cholesky.factor[: panel.start, panel]
        coefficients[panel, : panel.start] = np.linalg.inv(diagonal_block).T @ upper_block.T
        square_sums = np.vecdot(diagonal_block, diagonal_block)
        loss_fractions[cholesky.order[panel]] = cholesky.compute_residual_fraction(
            panel, square_sums
        )
    return RowFeedback(cholesky.order, to_bfloat16(coefficients)), loss_fractions
