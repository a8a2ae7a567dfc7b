"""Quantize under a `Covariance`, with GPTQ's error feedback.

Later weights of a row compensate the rounding errors of earlier ones. GPTQ reorders single columns
and rounds to fixed scales; nq orders whole blocks and groups, which keeps ggml's layout, and
searches each group's scale after compensation. This module drives the device kernels, one expert
at a time.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from nq.arrays.qarray import QArray
from nq.arrays.quantization_errors import make_unrepresentable_error
from nq.arrays.weight_chunks import iterate_expert_chunks
from nq.backend import Feedback
from nq.blocks.format import Format
from nq.core.devices import allocate_block_matrix, get_cpu_backend
from nq.core.operands import to_host
from nq.core.row_chunks import has_contiguous_rows
from nq.stats.column_weights import compute_column_weights
from nq.stats.covariance import Covariance, compute_device_feedback, damp_covariance

# One expert's feedback, which is None without usable statistics, and the column weights for rows
# that are quantized without feedback.
type FeedbackPlan = tuple[Feedback | None, np.ndarray | None]


def quantize_with_covariance(weight: Any, format: Format, covariance: Covariance) -> QArray:
    """Quantize on the device of `weight`, falling back to the CPU if a GPU rejects a block."""
    if weight.device != "cpu":
        result = _quantize_on_gpu(weight, format, covariance)
        if result is not None:
            return result
    plans = compute_feedback_plans(covariance, format)
    result = quantize_with_feedback(weight, format, plans, covariance.experts)
    return result.to_device(weight.device)


def compute_feedback_plans(
    covariance: Covariance, format: Format, gain: float = 1
) -> Iterator[FeedbackPlan]:
    """Yield each expert's plan for the CPU.

    Each block is fitted to `gain` times its weights, and later blocks compensate its error
    relative to the unscaled weights.
    """
    for expert, column_weights in enumerate(_compute_expert_column_weights(covariance, format)):
        damped = damp_covariance(covariance, expert)
        yield damped and get_cpu_backend().compute_feedback(damped[0], format, gain), column_weights


def quantize_with_feedback(
    weight: Any, format: Format, plans: Iterable[FeedbackPlan], expert_count: int | None = None
) -> QArray:
    """Quantize on the CPU. A chunk in which feedback overflows a scale is redone without it."""
    matrix = allocate_block_matrix("cpu", format, math.prod(weight.shape[:-1]), weight.shape[-1])
    assert matrix.is_on_host
    chunks = iterate_expert_chunks(weight, plans, expert_count, has_contiguous_rows)
    flushed_blocks = 0
    for first_row, chunk, (feedback, column_weights) in chunks:
        source, flushed_count = to_host(chunk), None
        if feedback is not None:
            flushed_count = matrix.quantize_rows_with_feedback(first_row, source, feedback)
        if flushed_count is None:
            flushed_count = matrix.quantize_rows(first_row, source, column_weights)
        if flushed_count is None:
            raise make_unrepresentable_error(source, format, first_row, column_weights)
        flushed_blocks += flushed_count
    return QArray(matrix, weight.shape, flushed_blocks)


def _quantize_on_gpu(weight: Any, format: Format, covariance: Covariance) -> QArray | None:
    """Return None if some block cannot be stored, or needs scale recovery."""
    row_count, flushed_blocks = math.prod(weight.shape[:-1]), 0
    matrix = allocate_block_matrix(weight.device, format, row_count, weight.shape[-1])
    plans = (
        (compute_device_feedback(covariance, expert, format, matrix.device), column_weights)
        for expert, column_weights in enumerate(_compute_expert_column_weights(covariance, format))
    )
    chunks = iterate_expert_chunks(weight, plans, covariance.experts, has_contiguous_rows)
    for first_row, chunk, (feedback, column_weights) in chunks:
        if feedback is None:
            flushed_count = matrix.quantize_rows(first_row, chunk, column_weights)
        else:
            flushed_count = matrix.quantize_rows_with_feedback(first_row, chunk, feedback)
        if flushed_count is None:
            return None
        flushed_blocks += flushed_count
    return QArray(matrix, weight.shape, flushed_blocks)


def _compute_expert_column_weights(
    covariance: Covariance, format: Format
) -> list[np.ndarray | None]:
    shape = covariance.experts or 1, 1, covariance.columns
    return compute_column_weights(covariance.imatrix(), shape, format)
