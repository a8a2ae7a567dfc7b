"""A block-quantized matrix in host memory: quantizing, dequantizing and selecting its rows."""

from __future__ import annotations

from typing import Literal, Self

import numpy as np

from nq.blocks.arithmetic import divide_up
from nq.blocks.codes import Grid
from nq.blocks.format import Format
from nq.cpu.convert import (
    AccessorType,
    compile_dequantize,
    compile_gather,
    compile_quantize,
    compile_relayout,
)
from nq.cpu.feedback import Feedback, quantize_with_feedback
from nq.cpu.isa import get_host_isa
from nq.cpu.memory import allocate_aligned_bytes
from nq.cpu.panels import GgmlRows, Panel
from nq.cpu.pool import OUTPUT_COST, pool
from nq.cpu.scale_recovery import recover_scales
from nq.kernels.encode import FAILED

WEIGHTS_PER_TASK = 1 << 16
# An `out` of this size would not stay in cache, so it takes non-temporal stores. A new array does
# not: its pages are in cache right after the operating system zeroes them.
MIN_NONTEMPORAL_BYTES = 16 << 20
GRID_SEARCH_COST = 1024  # cost of quantizing one weight to a codebook, in multiply-adds
RECOVERY_BATCH_WEIGHTS = 1 << 19  # copied at a time for scale recovery
ON_GRID_ERROR = 0.0025  # relative; rounding grid values to bfloat16 adds about 0.0017
NEGLIGIBLE_PADDING_BYTES = 1 << 16


def _run_over_rows(
    task: int,
    format: Format,
    row_count: int,
    column_count: int,
    *job: int | np.ndarray,
    weight_cost: int = OUTPUT_COST,
) -> None:
    """Run a task of `nq.cpu.convert`, whose work for one weight is `weight_cost` multiply-adds."""
    rows_per_task = _compute_rows_per_task(column_count)
    sizes = rows_per_task, row_count, column_count // format.block_size
    task_cost = rows_per_task * column_count * weight_cost
    pool.run(task, divide_up(row_count, rows_per_task), *sizes, *job, task_cost=task_cost)


def _compute_rows_per_task(column_count: int) -> int:
    lane_count = get_host_isa().lane_count
    return divide_up(WEIGHTS_PER_TASK, column_count * lane_count) * lane_count


def _encode_rows(
    format: Format,
    source: np.ndarray,
    out: np.ndarray,
    column_weights: np.ndarray | None = None,
    scales: np.ndarray | None = None,
) -> tuple[int, np.ndarray | None]:
    """Return the sum of the blocks' statuses, and (rows, blocks) residuals, or None if all zero."""
    (row_count, column_count), lane_count = source.shape, get_host_isa().lane_count
    transposed = source.strides[1] != source.itemsize
    block_count = column_count // format.block_size
    task = compile_quantize(
        format, source.dtype, transposed, column_weights is not None, scales is not None
    )
    status_sums = np.zeros(divide_up(row_count, _compute_rows_per_task(column_count)) + 1, np.int64)
    residuals = np.zeros((divide_up(row_count, lane_count), block_count, lane_count), np.float32)
    _run_over_rows(
        task,
        format,
        row_count,
        column_count,
        source,
        source.strides[transposed],
        out,
        0 if column_weights is None else column_weights,
        status_sums,
        residuals,
        0 if scales is None else scales,
        weight_cost=GRID_SEARCH_COST if isinstance(format.codes, Grid) else OUTPUT_COST,
    )
    *task_statuses, has_residuals = status_sums.tolist()
    if not has_residuals:
        return sum(task_statuses), None
    return sum(task_statuses), residuals.swapaxes(1, 2).reshape(-1, block_count)[:row_count]


def _recover_blocks(
    format: Format, source: np.ndarray, out: np.ndarray, residuals: np.ndarray
) -> None:
    """Encode blocks that have `residuals` with recovered scales, where that lowers the error."""
    row_count, block_count = residuals.shape
    source_blocks = source.reshape(row_count, block_count, format.block_size)
    block_dtype = np.dtype((np.void, format.block_bytes))  # indexes faster than rows of bytes
    out_blocks = out[:row_count].reshape(-1).view(block_dtype)
    candidates, step = np.flatnonzero(residuals), RECOVERY_BATCH_WEIGHTS // format.block_size
    for start in range(0, len(candidates), step):
        indices = candidates[start : start + step]
        old_residuals = residuals.take(indices)
        blocks = np.ascontiguousarray(source_blocks[np.divmod(indices, block_count)], np.float32)
        recovered_indices, scales = recover_scales(format, blocks, old_residuals)
        if recovered_indices.size:
            encoded = np.empty((len(recovered_indices), format.block_bytes), np.uint8)
            recovered_blocks = blocks.take(recovered_indices, 0)
            _, new_residuals = _encode_rows(format, recovered_blocks, encoded, scales=scales)
            new_errors = 0 if new_residuals is None else new_residuals[:, 0]
            is_better = new_errors < old_residuals[recovered_indices]
            improved_indices = indices[recovered_indices[is_better]]
            out_blocks[improved_indices] = encoded.view(block_dtype)[is_better, 0]


class Storage:
    """The blocks of a matrix, initially in ggml's layout. `nq.backend` documents the interface.

    The first product replaces ggml's rows by panels, so that only one copy is held.
    """

    device = "cpu"
    is_on_host: Literal[True] = True
    has_blocks: Literal[True] = True
    may_overflow = False  # set by `dequantize` if the scales allow overflow of a 16-bit dtype

    def __init__(self, format: Format, encoded: np.ndarray) -> None:
        self.format, self.row_count, self._row_bytes = format, *encoded.shape
        self.column_count = self._row_bytes // format.block_bytes * format.block_size
        # One attribute, so that other threads see the data and its layout change atomically.
        self._contents: tuple[np.ndarray, AccessorType] = encoded, GgmlRows

    def quantize_rows(
        self, first_row: int, source: np.ndarray, column_weights: np.ndarray | None
    ) -> int | None:
        """Quantize `source`, which is contiguous along either axis, into rows from `first_row` on.

        Return the number of blocks flushed to zero, or None if some block cannot be stored.
        """
        out = self._contents[0][first_row:]
        status_sum, residuals = _encode_rows(self.format, source, out, column_weights)
        if status_sum >= FAILED:
            return None
        if residuals is not None:
            _recover_blocks(self.format, source, out, residuals)
        return status_sum

    def quantize_rows_with_feedback(
        self, first_row: int, source: np.ndarray, feedback: Feedback
    ) -> int | None:
        """Like `quantize_rows`, with error feedback. The rows of `source` must be contiguous.

        Rows that lie on the format's grid are stored without feedback, which would add error.
        """
        out = self._contents[0][first_row:]
        status_sum, candidates = quantize_with_feedback(self.format, source, out, feedback)
        step = divide_up(RECOVERY_BATCH_WEIGHTS, self.column_count)
        for start in range(0, len(candidates), step):
            indices = candidates[start : start + step]
            weights = source[indices]
            direct = Storage(self.format, np.empty((len(indices), self._row_bytes), np.uint8))
            if direct.quantize_rows(0, weights, None) is not None:
                expected = weights.astype(np.float64)
                decoded = direct.dequantize(weights.shape, np.dtype(np.float32), None, None)
                errors = decoded - expected
                max_squared_errors = ON_GRID_ERROR**2 * np.vecdot(expected, expected)
                is_on_grid = np.vecdot(errors, errors) <= max_squared_errors
                out[indices[is_on_grid]] = direct.read_encoded()[is_on_grid]
        return status_sum if status_sum < FAILED else None

    def take_rows(self, row_indices: np.ndarray) -> Self:
        """Return those rows. Consecutive rows of a read-only buffer, such as a file, are a view."""
        (data, accessor_type), row_count = self._contents, len(row_indices)
        if accessor_type is GgmlRows:
            if not data.flags.writeable and row_count and (np.diff(row_indices) == 1).all():
                return type(self)(self.format, data[row_indices[0] : row_indices[-1] + 1])
            return type(self)(self.format, data[row_indices])
        out = np.empty((row_count, self._row_bytes), np.uint8)
        job = data, np.ascontiguousarray(row_indices, np.int64), out
        _run_over_rows(compile_gather(self.format), self.format, row_count, self.column_count, *job)
        return type(self)(self.format, out)

    def read_encoded(self) -> np.ndarray:
        """Return ggml's bytes, as (rows, row bytes). The caller must not modify them."""
        data, accessor_type = self._contents
        if accessor_type is GgmlRows:
            return data
        out = np.empty((self.row_count, self._row_bytes), np.uint8)
        return self._convert_layout(data, Panel, out, GgmlRows)

    def dequantize(
        self, shape: tuple[int, ...], dtype: np.dtype, out: np.ndarray | None, stream: None
    ) -> np.ndarray:
        data, accessor_type = self._contents
        if out is not None and out.flags.c_contiguous and not np.may_share_memory(data, out):
            result = out
        else:
            result = np.empty(shape, dtype)
        nontemporal = (
            result.nbytes >= MIN_NONTEMPORAL_BYTES
            and result.flags.aligned
            and result is out
            and dtype.itemsize > 2  # a chunk of 16-bit floats is less than a cache line
        )
        task = compile_dequantize(self.format, accessor_type, dtype, nontemporal)
        overflow_flag = np.zeros(1, np.bool_) if dtype.itemsize == 2 else 0
        job = data, result, self.column_count * dtype.itemsize, overflow_flag
        _run_over_rows(task, self.format, self.row_count, self.column_count, *job)
        if overflow_flag:
            self.may_overflow = True
        if out is not None and out is not result:
            out[...] = result
        return result

    def _get_panels(self) -> np.ndarray:
        """Return the matrix as panels. They replace ggml's rows, unless their padding is large."""
        data, accessor_type = self._contents
        if accessor_type is Panel:
            return data
        padding_bytes = -self.row_count % get_host_isa().lane_count * self._row_bytes
        panels = allocate_aligned_bytes(data.size + padding_bytes)
        self._convert_layout(data, GgmlRows, panels, Panel)
        if padding_bytes <= max(data.size // 10, NEGLIGIBLE_PADDING_BYTES):
            self._contents = panels, Panel
        return panels

    def _convert_layout(
        self, source: np.ndarray, source_type: AccessorType, out: np.ndarray, out_type: AccessorType
    ) -> np.ndarray:
        task = compile_relayout(self.format, source_type, out_type)
        _run_over_rows(task, self.format, self.row_count, self.column_count, source, out)
        return out
