"""The base class of `Imatrix` and `Covariance`: running second moments of a layer's input."""

from __future__ import annotations

import os
import threading
from typing import Any, Self

import numpy as np

from nq.backend import DenseArray
from nq.core.expert_routing import count_slots_per_row
from nq.core.operands import as_floats, to_host
from nq.core.row_chunks import find_largest_magnitude, iterate_row_chunks
from nq.core.validation import as_indices, check_integer

MAX_SUM = float(np.finfo(np.float32).max)  # `values` and imatrix files are float32


class Moments:
    """Float64 sums of products of activations, and the number of rows summed.

    With `experts`, each expert has its own sums and count. `name` labels errors. Safe to share
    between threads, and to use in signal handlers and forked children.
    """

    _SUM_NDIM: int  # the number of axes of one expert's sums, each of length `columns`
    # One lock for all instances, so that a fork can acquire it. It is reentrant for signal
    # handlers. CPython runs handlers only at calls and loops, so code that reads or writes
    # `_sums`, `_row_counts` and `calls` together must contain neither.
    _lock = threading.RLock()
    has_exact_counts = True  # False if `rows` is a placeholder, from a file that does not store it

    def __init__(self, columns: int, experts: int | None = None, *, name: str = "") -> None:
        self.columns = check_integer(columns, "columns", 1)
        self.experts = None if experts is None else check_integer(experts, "experts", 1)
        self.name = name
        self.reset()

    @classmethod
    def from_sums(cls, sums: Any, rows: Any, calls: int = 1, *, name: str = "") -> Self:
        """Build statistics from known `sums` over `rows` rows, added in `calls` batches.

        For experts, `sums` has a leading expert axis and `rows` has one count per expert.
        """
        sums, rows = np.array(to_host(sums), np.float64), to_host(rows)
        if (
            rows.ndim > 1
            or not sums.ndim
            or sums.shape != rows.shape + sums.shape[-1:] * cls._SUM_NDIM
        ):
            raise ValueError(
                f"sums of shape {sums.shape} do not match counts of shape {rows.shape}"
            )
        stats = cls(sums.shape[-1], len(sums) if rows.ndim else None, name=name)
        calls, sums = check_integer(calls, "calls", 0), sums.reshape(stats._sums.shape)
        is_valid = (stats._get_squares(sums) >= 0).all()
        is_valid &= sums.min() >= -MAX_SUM and sums.max() <= MAX_SUM
        is_valid &= ((rows >= 0) & (rows < 2**62) & (rows == np.floor(rows))).all()
        if not (is_valid and stats._add_sums(slice(None), sums, rows.astype(np.int64), calls)):
            raise ValueError(
                "sums and counts must be finite in float32 and not negative, "
                "and counts must be integers"
            )
        return stats

    def __repr__(self) -> str:
        coverage = ""
        if self.experts:
            coverage = f", {np.count_nonzero(self._row_counts)} of {self.experts} experts seen"
        counts = f"{self._row_counts.sum()} rows, {self.calls} calls"
        if not self.has_exact_counts:
            counts = "row count unknown"
        return f"{type(self).__name__}({self.columns} columns{coverage}, {counts})"

    @property
    def sums(self) -> np.ndarray:
        """A float64 copy of the sums, with a leading expert axis if `experts` is set."""
        sums = self._take_snapshot()[0]
        return sums if self.experts else sums[0]

    @property
    def rows(self) -> Any:
        """The number of rows added: an int, or an array with one count per expert."""
        with self._lock:
            return self._row_counts.copy() if self.experts else int(self._row_counts[0])

    def values(self) -> np.ndarray:
        """Return `sums / rows` in float32, or zeros where the row count is zero."""
        sums, row_counts, _ = self._take_snapshot()
        divisors = np.maximum(row_counts, 1).reshape(-1, *[1] * self._SUM_NDIM)
        means = (sums / divisors).astype(np.float32)
        return means if self.experts else means[0]

    def update(self, x: Any, indices: Any = None) -> Self:
        """Add the rows of `x`, shaped (..., columns). A rejected batch changes nothing.

        With experts, `indices` is (..., k) and `x` is (..., columns) or (..., 1 or k, columns);
        each row is added once for each expert that it is routed to. Masked rows of a masked
        array are excluded, as are masked `indices`. Return `self`.
        """
        self._check_exact_counts()
        x, element_mask = _split_mask(x)
        indices, index_mask = (None, None) if indices is None else _split_mask(indices)
        x = as_floats(x, "activations")
        if x.shape[-1:] != (self.columns,):
            raise ValueError(
                self._prefix_name(
                    f"activations of shape {x.shape} do not have {self.columns} columns"
                )
            )
        if (indices is None) != (self.experts is None):
            requirement = "needs" if self.experts else "has no experts, so takes no"
            raise ValueError(
                self._prefix_name(f"this {type(self).__name__} {requirement} expert indices")
            )
        if element_mask is not None or index_mask is not None:
            x, indices = self._exclude_masked_rows(x, element_mask, indices, index_mask)
        active_experts: Any = slice(None)
        row_counts: Any = x.size // self.columns
        targets = None
        if indices is not None and self.experts:
            indices = as_indices(to_host(indices), self.experts, "expert")
            slot_count = count_slots_per_row(x.shape, indices.shape)
            active_experts, inverse, row_counts = np.unique(
                indices, return_inverse=True, return_counts=True
            )
            targets = inverse.reshape(x.size // self.columns, slot_count)
        if not self._add_batch(x, active_experts, targets, row_counts):
            raise ValueError(self._prefix_name(_describe_overflow(to_host(x))))
        return self

    def merge(self, other: Self) -> Self:
        """Add the sums and counts of `other`, which has the same shape. Return `self`."""
        if not isinstance(other, Moments) or other._SUM_NDIM != self._SUM_NDIM:
            raise TypeError(
                f"can only merge another {type(self).__name__}, not {type(other).__name__}"
            )
        self._check_exact_counts()
        other._check_exact_counts()
        if (other.columns, other.experts) != (self.columns, self.experts):
            raise ValueError(
                self._prefix_name(f"cannot merge {other!r} into {self!r}: their shapes differ")
            )
        if not self._add_sums(slice(None), *other._take_snapshot()):
            raise ValueError(self._prefix_name("the merged sums would exceed the range of float32"))
        return self

    def reset(self) -> None:
        """Set all sums and counts to zero."""
        sums, counts = self._allocate_sums(self.experts or 1), np.zeros(self.experts or 1, np.int64)
        with self._lock:
            self._sums, self._row_counts, self.calls, self.has_exact_counts = sums, counts, 0, True

    def check_weight_shape(self, shape: tuple[int, ...]) -> None:
        """Raise unless the statistics match a weight of `shape`, whose experts may share them."""
        expert_counts = (None, shape[0]) if len(shape) == 3 else (None,)
        if self.columns != shape[-1] or self.experts not in expert_counts:
            raise ValueError(f"{self!r} does not match a weight of shape {shape}")

    def _check_exact_counts(self) -> None:
        if not self.has_exact_counts:
            raise ValueError(
                self._prefix_name(
                    "the row count is unknown, because .dat and .cimatrix files do not store it, "
                    "so these means cannot be weighted against other rows; supply it with "
                    "Imatrix.from_sums(stats.values() * row_count, row_count)"
                )
            )

    def _exclude_masked_rows(
        self,
        x: DenseArray,
        element_mask: np.ndarray | None,
        indices: Any,
        index_mask: np.ndarray | None,
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the unmasked rows of `x` as a matrix, and their unmasked expert `indices`."""
        is_kept = np.ones(x.shape[:-1], bool) if element_mask is None else ~element_mask.all(-1)
        if element_mask is not None and (is_partial := is_kept & element_mask.any(-1)).any():
            raise ValueError(
                self._prefix_name(
                    f"row {is_partial.argmax()} of the activations is partly masked; "
                    "mask whole rows, or replace the masked elements with x.filled(0)"
                )
            )
        rows = to_host(x)[is_kept]
        if indices is None:
            return rows, None
        indices = to_host(indices)
        shape = *is_kept.shape, count_slots_per_row(x.shape, indices.shape)
        indices = indices.reshape(shape)[is_kept]
        if index_mask is None:
            return rows, indices
        is_routed = ~index_mask.reshape(shape)[is_kept]
        return rows[is_routed.nonzero()[0]], indices[is_routed][:, None]

    def _add_batch(
        self, x: DenseArray, expert_indices: Any, targets: np.ndarray | None, row_counts: Any
    ) -> bool:
        """Sum the rows of `x`, then `_add_sums`. `targets[row]` indexes `expert_indices`."""
        sums = self._allocate_sums(1 if targets is None else len(expert_indices))
        for first_row, chunk in iterate_row_chunks(x):
            self._accumulate_rows(chunk, sums, None if targets is None else targets[first_row:])
        return self._add_sums(expert_indices, sums, row_counts, 1)

    def _accumulate_rows(self, x: DenseArray, sums: np.ndarray, targets: np.ndarray | None) -> None:
        """Add each row's products to `sums[0]`, or to the entries of `sums` in `targets[row]`."""
        raise NotImplementedError

    def _allocate_sums(self, expert_count: int) -> np.ndarray:
        return np.zeros((expert_count, *[self.columns] * self._SUM_NDIM))

    def _get_squares(self, sums: np.ndarray) -> np.ndarray:
        """Return a view of the sums of squares, as (experts, columns). They bound all of `sums`."""
        return sums if self._SUM_NDIM == 1 else sums.diagonal(0, 1, 2)

    def _add_sums(
        self, expert_indices: Any, sums: np.ndarray, row_counts: Any, call_count: int
    ) -> bool:
        """Add `sums` and the counts, taking ownership of `sums`.

        Return False, with nothing added, if the totals would not be finite in float32.
        """
        with self._lock:
            # `expert_indices` are distinct and sorted, so a complete list is the identity.
            is_partial = len(sums) < len(self._row_counts)
            squares = self._get_squares(self._sums)
            squares = self._get_squares(sums) + (squares[expert_indices] if is_partial else squares)
            if not np.maximum.reduce(squares, None, initial=0) <= MAX_SUM:
                return False
            if is_partial:
                self._sums[expert_indices] += sums
                self._row_counts[expert_indices] += row_counts
            else:
                sums += self._sums
                self._sums = sums  # avoids a copy, which is slow for a wide layer
                self._row_counts += row_counts
            self.calls += call_count
        return True

    def _take_snapshot(self) -> tuple[np.ndarray, np.ndarray, int]:
        """Return consistent copies of the sums, the row counts and the call count."""
        with self._lock:  # unary plus copies without a function call
            return +self._sums, +self._row_counts, self.calls

    def _prefix_name(self, message: str) -> str:
        return f"{self.name}: {message}" if self.name else message

    def __getstate__(self) -> tuple[Any, ...]:
        return self.columns, self.experts, self.name, self._take_snapshot(), self.has_exact_counts

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.columns, self.experts, self.name = state[:3]
        self._sums, self._row_counts, self.calls = state[3]
        self.has_exact_counts = all(state[4:])  # absent from earlier pickles


if hasattr(os, "register_at_fork"):  # a child must not inherit another thread's partial update
    os.register_at_fork(
        before=Moments._lock.acquire,
        after_in_parent=Moments._lock.release,
        after_in_child=Moments._lock.release,
    )


def _split_mask(values: Any) -> tuple[Any, np.ndarray | None]:
    """Return the data and mask of `values`. The mask is None if no element is masked."""
    if type(values) is np.ndarray or not isinstance(values, np.ndarray):  # np.ma imports slowly
        return values, None
    return np.asarray(values), np.ma.getmaskarray(values) if np.ma.is_masked(values) else None


def _describe_overflow(x: np.ndarray) -> str:
    value, row, column = find_largest_magnitude(x)
    cause = (
        "is too large: sums of squares must fit float32" if np.isfinite(value) else "is not finite"
    )
    return f"activation {value:g} at row {row}, column {column} {cause}; the batch was not added"
