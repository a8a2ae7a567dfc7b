"""`HostMatrix`: a quantized matrix that caches the plans of its products."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from nq.blocks.format import Format
from nq.cpu.isa import get_host_isa
from nq.cpu.matmul_plan import CompiledPlan, compile_plan, run_plan_in_batches
from nq.cpu.pool import pool
from nq.cpu.storage import Storage

MAX_PLANNED_TOKEN_COUNT = 128  # every larger batch uses the plan for this one


class HostMatrix(Storage):
    """A block-quantized matrix in host memory, with its products. See `nq.backend`."""

    def __init__(self, format: Format, encoded: np.ndarray) -> None:
        super().__init__(format, encoded)
        self._plans: dict[tuple[int, int, np.dtype, bool], CompiledPlan] = {}

    def multiply(
        self, x: np.ndarray, out: np.ndarray, token_count: int, float_activations: bool
    ) -> None:
        """Compute `out = x @ self.T`. Both arrays are contiguous."""
        run, plan, panels = self._get_call(self.row_count, token_count, x.dtype, float_activations)
        run(pool.control_block, pool.thread_count, plan, panels, x, out, token_count, 0, 0)

    def multiply_expert(
        self,
        expert: int,
        x: np.ndarray,
        source_rows: np.ndarray,
        out: np.ndarray,
        slots: np.ndarray,
        float_activations: bool,
    ) -> None:
        """Compute `out[slots] = x[source_rows] @ self[expert].T`, with contiguous int64 indices."""
        first_row, token_count = expert * out.shape[1], len(slots)
        extra_row_count = first_row % get_host_isa().lane_count  # earlier rows in the first panel
        row_count = extra_row_count + out.shape[1]
        run, plan, panels = self._get_call(row_count, token_count, x.dtype, float_activations)
        panels = panels[(first_row - extra_row_count) * self._row_bytes :]
        arguments = pool.control_block, pool.thread_count, plan, panels, x
        if extra_row_count:
            padded_out = np.empty((token_count, row_count), np.float32)
            run(*arguments, padded_out, token_count, source_rows, 0)
            out[slots] = padded_out[:, extra_row_count:]
        else:
            run(*arguments, out, token_count, source_rows, slots)

    def _get_call(
        self, row_count: int, token_count: int, dtype: np.dtype, float_activations: bool
    ) -> tuple[Callable[..., None], np.ndarray, np.ndarray]:
        """Return a function with the signature of `run_plan`, and its plan and matrix arguments."""
        planned_count = (
            token_count if token_count < MAX_PLANNED_TOKEN_COUNT else MAX_PLANNED_TOKEN_COUNT
        )
        key = row_count, planned_count, dtype, float_activations
        run, plan, max_token_count = self._plans.get(key) or self._plans.setdefault(
            key, compile_plan(self.format, self.column_count, *key)
        )
        if token_count > max_token_count:
            run = run_plan_in_batches
        return run, plan, self._get_panels()
