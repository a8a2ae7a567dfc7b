"""The coefficients of GPTQ-style error feedback, computed from a covariance (GPTQ's Hessian).

With the covariance as `C @ C.T`, C upper triangular, the loss of errors `e` is `|e @ C|^2`. Column
`j` of `e @ C` depends only on weights up to `j`, so the target of weight `j` is the value that
makes it zero. GPTQ factors the inverse Hessian instead; this form needs no full inverse.
"""

from __future__ import annotations

import numpy as np

from nq.blocks.format import Format
from nq.cpu.cholesky import compute_upper_cholesky
from nq.cpu.feedback import STRIP_WIDTH, Feedback
from nq.cpu.gemm import multiply_matrices
from nq.kernels.feedback import compute_column_order, get_plan_dtype


def compute_feedback(covariance: np.ndarray, format: Format, gain: float) -> Feedback:
    """Return the coefficients for a positive definite float32 `covariance`.

    Each block's target is multiplied by `gain`.
    """
    block_size, order = format.block_size, compute_column_order(covariance.diagonal(), format)
    factor = compute_upper_cholesky(covariance, order)
    block_ranks = order.reshape(-1, block_size).argsort(1)  # each column's rank within its block
    plans = np.zeros(len(block_ranks), get_plan_dtype(format))
    plans["gain"] = gain
    plans["order"] = order.reshape(-1, block_size)[:, :: format.joint_code_size] % block_size
    # The row of `factor` for each error, which the kernel stores by block rank and then by column.
    error_rows = (block_ranks + np.arange(0, len(order), block_size)[:, None]).ravel()
    coefficients = [np.empty(0, np.float32)]
    starts = range(0, len(order), block_size)
    for plan, ranks, start in zip(plans, block_ranks, starts, strict=True):
        block = slice(start, start + block_size)
        diagonal_block = factor[block, block].astype(np.float64)
        _fill_block_plan(plan, diagonal_block, ranks, format)
        earlier_rows = np.ascontiguousarray(factor[error_rows[:start], block])
        inverse = np.linalg.inv(diagonal_block).take(ranks, 1)
        block_coefficients = multiply_matrices(earlier_rows, inverse)
        strips = block_coefficients.reshape(start, block_size // STRIP_WIDTH, STRIP_WIDTH)
        coefficients.append(strips.swapaxes(0, 1).ravel())
    return Feedback(order[::block_size] // block_size, plans, np.concatenate(coefficients))


def _fill_block_plan(plan: np.void, factor: np.ndarray, ranks: np.ndarray, format: Format) -> None:
    """Write `plan`, in column order, from the block's diagonal `factor`, in quantization order."""
    loss = factor @ factor.T
    importance = np.square(_get_diagonal_blocks(factor, format.joint_code_size)).sum(2).ravel()
    plan["importance"] = (importance / importance.max())[ranks]
    plan["loss"] = (loss / importance.max())[np.ix_(ranks, ranks)]
    for name, matrix, size in (
        ("earlier_groups", factor, format.group_size),
        ("earlier_joint_codes", factor, format.joint_code_size),
        ("other_joint_codes", loss, format.joint_code_size),
    ):
        strips = matrix.reshape(len(matrix), -1, size).swapaxes(0, 1)
        coefficients = np.hstack(list(strips @ np.linalg.inv(_get_diagonal_blocks(matrix, size))))
        strip_indices = np.arange(len(matrix)) // size
        is_same_strip = strip_indices == strip_indices[:, None]
        plan[name] = np.where(is_same_strip, 0, coefficients)[np.ix_(ranks, ranks)].T


def _get_diagonal_blocks(matrix: np.ndarray, size: int) -> np.ndarray:
    """Return the `size` by `size` blocks on the diagonal of `matrix`, stacked."""
    count = len(matrix) // size
    return matrix.reshape(count, size, count, size)[range(count), :, range(count)]
