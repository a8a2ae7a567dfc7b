"""The uncentered covariance of a layer's input (GPTQ's Hessian), its damping and factorization."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from nq.backend import DenseArray, Feedback, GpuSums
from nq.blocks.format import Format
from nq.core.devices import get_cpu_backend, get_cuda_backend
from nq.core.row_chunks import iterate_row_chunks
from nq.stats.imatrix import Imatrix
from nq.stats.moments import MAX_SUM, Moments

# GPTQ adds only a fraction of the diagonal's mean to the diagonal, as MEAN_DAMPING does, which
# bounds the corrections to low-variance columns. nq also adds a fraction of each entry itself:
# BASE_DAMPING + SAMPLE_DAMPING * columns / rows, as correlations from few rows are unreliable.
BASE_DAMPING, SAMPLE_DAMPING, MEAN_DAMPING = 0.1, 2.0, 1e-3
MIN_MEAN_SQUARE = 1e-32  # below this, too many float32 products have underflowed
MIN_RESIDUAL_FRACTION = 0.05  # lower bound on the fraction of a column's loss left after feedback

type DeviceSumsByKey = Mapping[tuple[int, str], GpuSums]  # by (expert, device)


class Covariance(Moments):
    """The float64 sum of `x[:, None] * x` over rows `x` of activations, and the row count.

    The mean is not subtracted. `columns` is the layer's input size. With `experts`, each expert
    has its own sums and count. `name` labels errors. Add activations with `update`, preferably
    several times as many rows as `columns`, and pass the result to `nq.quantize` as `covariance`.
    """

    _SUM_NDIM = 2
    # Rows from GPUs are summed on their GPU, and are not included in `_sums`.
    # This mapping and its values are replaced, never modified.
    _device_sums: DeviceSumsByKey = MappingProxyType({})
    _has_host_sums = True  # False while `_sums` is known to be zero

    def imatrix(self) -> Imatrix:
        """Return the `Imatrix` of the same rows, whose sums are this covariance's diagonal."""
        with self._lock:
            sums = self._sum_diagonals(self._device_sums)
            row_counts, call_count = +self._row_counts, self.calls
        key = slice(None) if self.experts else 0
        return Imatrix.from_sums(sums[key], row_counts[key], call_count, name=self.name)

    def reset(self) -> None:
        with self._lock:
            super().reset()
            self._device_sums, self._has_host_sums = {}, False

    def _accumulate_rows(self, x: Any, sums: np.ndarray, targets: np.ndarray | None) -> None:
        for index, expert_sums in enumerate(sums):
            expert_rows = x if targets is None else x[_select_rows(len(x), targets, 0, index)]
            get_cpu_backend().add_outer_products(expert_rows, expert_sums)

    def _add_sums(
        self, expert_indices: Any, sums: np.ndarray, row_counts: Any, call_count: int
    ) -> bool:
        with self._lock:
            self._move_to_host()
            return super()._add_sums(expert_indices, sums, row_counts, call_count)

    def _add_batch(
        self, x: DenseArray, expert_indices: Any, targets: np.ndarray | None, row_counts: Any
    ) -> bool:
        if isinstance(x, np.ndarray):
            return super()._add_batch(x, expert_indices, targets, row_counts)
        chunks = list(iterate_row_chunks(x))
        active_experts = np.arange(len(self._row_counts))[expert_indices]
        keys = [(expert, x.device) for expert in active_experts if chunks]
        while True:  # compute without the lock, and retry if another update commits first
            previous = self._device_sums
            totals = dict(previous)
            for index, key in enumerate(keys):
                selections = (
                    (chunk, _select_rows(len(chunk), targets, first_row, index))
                    for first_row, chunk in chunks
                )
                totals[key] = get_cuda_backend().add_outer_products(
                    x, selections, previous.get(key)
                )
            with self._lock:
                is_finite = self._sum_diagonals(totals).max() <= MAX_SUM
                if self._device_sums is previous:
                    if is_finite:
                        self._device_sums = totals
                        self._row_counts[expert_indices] += row_counts
                        self.calls += 1
                    return is_finite

    def _take_snapshot(self) -> tuple[np.ndarray, np.ndarray, int]:
        with self._lock:
            device_sums = self._device_sums
            sums, row_counts, call_count = super()._take_snapshot()
        for (expert, _), partial_sums in device_sums.items():
            sums[expert] += partial_sums.copy_to_host()
        return sums, row_counts, call_count

    def _sum_diagonals(self, device_sums: DeviceSumsByKey) -> np.ndarray:
        """Return the diagonals of `_sums` plus `device_sums`, as (experts, columns)."""
        host_diagonals = self._get_squares(self._sums)
        diagonals = +host_diagonals if self._has_host_sums else np.zeros(host_diagonals.shape)
        for (expert, _), partial_sums in device_sums.items():
            diagonals[expert] += partial_sums.diagonal
        return diagonals

    def _move_to_host(self) -> None:
        """Add the sums on GPUs to `_sums`, and free them. The caller holds the lock."""
        self._has_host_sums = True
        if self._device_sums:
            self._sums, self._device_sums = self._take_snapshot()[0], {}

    def _load_device_sums(self, expert: int, device: str) -> GpuSums:
        """Return the total sums of `expert` on the GPU `device`. The caller holds the lock."""
        keys = [key for key in self._device_sums if key[0] == expert]
        if keys == [(expert, device)] and not self._has_host_sums:
            return self._device_sums[expert, device]
        self._move_to_host()
        return get_cuda_backend().upload_sums(device, self._sums[expert])


def _select_rows(
    row_count: int, targets: np.ndarray | None, first_row: int, target: int
) -> np.ndarray:
    """Return each `i` in `range(row_count)`, once per `target` in `targets[first_row + i]`."""
    if targets is None:
        return np.arange(row_count)
    return np.nonzero(targets[first_row : first_row + row_count] == target)[0]


def _damp_diagonal(diagonal: np.ndarray, row_count: int) -> tuple[np.ndarray, float] | None:
    """Return the damped float32 `diagonal / unit` and `unit`, the mean of its positive entries.

    Return None if there are no rows, or if the sums have underflowed.
    """
    positive = diagonal[diagonal > 0]
    if not (row_count and positive.size) or (unit := positive.mean()) < MIN_MEAN_SQUARE * row_count:
        return None
    damping = BASE_DAMPING + SAMPLE_DAMPING * positive.size / row_count
    normalized = (diagonal * (1 / unit)).astype(np.float32)
    return (normalized * (1 + damping) + MEAN_DAMPING).astype(np.float32), unit


def add_to_diagonal(covariance: Covariance, value: float) -> None:
    """Add `value` to each diagonal sum of `covariance`, in place, for every expert."""
    with covariance._lock:
        covariance._move_to_host()
        indices = np.arange(covariance.columns)
        covariance._sums[:, indices, indices] += value


def damp_covariance(covariance: Covariance, expert: int = 0) -> tuple[np.ndarray, float] | None:
    """Return the float32 `sums / unit` of `expert`, damped to be positive definite, and `unit`.

    Return None if there are no rows, or if the sums have underflowed.
    """
    with covariance._lock:
        covariance._move_to_host()
        sums = covariance._sums[expert]
        if not (damped := _damp_diagonal(sums.diagonal(), covariance._row_counts[expert])):
            return None
        diagonal, unit = damped
        matrix = np.multiply(sums, 1 / unit, np.empty(sums.shape, np.float32), casting="same_kind")
    np.fill_diagonal(matrix, diagonal)
    return matrix, unit


def compute_device_feedback(
    covariance: Covariance, expert: int, format: Format, device: str
) -> Feedback | None:
    """Return the feedback of `expert` on the GPU `device`, or None when `damp_covariance` does."""
    with covariance._lock:
        if not (row_count := covariance._row_counts[expert]):
            return None
        sums = covariance._load_device_sums(expert, device)
    damped = _damp_diagonal(sums.diagonal, row_count)
    return damped and get_cuda_backend().compute_feedback(sums, *damped, format)


class CholeskyFactor(NamedTuple):
    """A damped covariance as `factor @ factor.T`, with its columns in GPTQ's activation order."""

    order: np.ndarray  # column indices, by decreasing diagonal entry
    factor: np.ndarray  # upper triangular
    undamped_diagonal: np.ndarray
    damping: np.ndarray  # the amount added to each diagonal entry

    def compute_residual_fraction(self, positions: slice, squares: np.ndarray) -> np.ndarray:
        """Return the fraction of the loss of columns `order[positions]` left after feedback.

        `squares` is, for each, the sum of the squared entries of `factor` that are not compensated.
        """
        total = np.maximum(self.undamped_diagonal[positions], MIN_MEAN_SQUARE)
        return ((squares - self.damping[positions]) / total).clip(MIN_RESIDUAL_FRACTION, 1)


def factorize_covariance(covariance: Covariance) -> CholeskyFactor | None:
    """Damp and factorize a `covariance` without experts. Return None if its sums are unusable."""
    if not (damped := damp_covariance(covariance)):
        return None
    matrix, unit = damped
    order = matrix.diagonal().argsort()[::-1].copy()
    factor = get_cpu_backend().compute_upper_cholesky(matrix, order)
    diagonal = covariance.imatrix().sums[order] / unit
    return CholeskyFactor(order, factor, diagonal, matrix.diagonal()[order] - diagonal)


def check_covariance(covariance: Any, shape: tuple[int, ...]) -> None:
    """Raise unless `covariance` is a `Covariance` that matches a weight of `shape`."""
    if not isinstance(covariance, Covariance):
        raise TypeError(f"covariance must be a Covariance, not {type(covariance).__name__}")
    covariance.check_weight_shape(shape)
