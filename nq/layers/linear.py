"""`Linear`, which computes `x @ weight.T + bias`, and its shards for tensor parallelism."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import numpy as np

from nq.arrays.gather_matmul import as_expert_indices, multiply_experts
from nq.arrays.matmul import apply_linear
from nq.arrays.qarray import QArray
from nq.backend import Matrix, Stream
from nq.core.operands import as_floats, to_device, to_host
from nq.io.weights import Weights
from nq.layers.layer import Layer
from nq.stats.covariance import Covariance
from nq.stats.imatrix import Imatrix
from nq.stats.moments import Moments


class Linear(Layer):
    """A layer that computes `x @ weight.T + bias`.

    `weight` is dense or quantized, of shape (out, in) or (experts, out, in). `bias` is None, or of
    shape (out,) or (experts, out).
    """

    _ALLOWED_NDIMS, _OUTPUT_AXIS = (2, 3), -2
    distributed: str | None = None  # the `kind` that `shard` was called with

    def _set_parameters(self, weight: Any, bias: Any) -> None:
        super()._set_parameters(weight, bias)
        self._trackers: list[Moments] = []  # append and remove are atomic, so it needs no lock

    @classmethod
    def from_weights(
        cls, weights: Weights, inputs: int | None = None, outputs: int | None = None
    ) -> Self:
        """Load `weight` and any `bias` from a scope, and check any sizes that are given."""
        return cls._load_from_scope(weights, outputs, inputs)

    def __call__(
        self,
        x: Any,
        indices: Any = None,
        *,
        act: str = "int8",
        out: Any = None,
        stream: Stream = None,
    ) -> Any:
        """Return the float32 output for `x`. `indices` selects experts, as in `gather_matmul`.

        `act`, `out` and `stream` are as in `matmul`.
        """
        if (indices is None) != (len(self._shape) == 2):
            requirement = "needs" if indices is None else "takes no"
            raise ValueError(f"{self!r} {requirement} expert indices")
        if indices is not None:
            has_expert_biases = self._bias is not None and self._bias.ndim == 2
            if has_expert_biases or self._trackers or self.distributed == "row":
                indices = to_host(indices)  # these cases read the indices on the host
            indices = as_expert_indices(indices, x, self._matrix, self._shape[0])
        return self._add_bias(self._compute_product(x, indices, act, out, stream), indices, stream)

    def _compute_product(self, x: Any, indices: Any, act: str, out: Any, stream: Stream) -> Any:
        if self._trackers:
            x = as_floats(x, "activations")
            for stats in dict.fromkeys(self._trackers):  # once, even with nested `track` blocks
                stats.update(x, indices if stats.experts else None)
        if self._delta_matrix is None:
            return self._multiply_matrix(self._matrix, x, indices, act, out, stream)
        # The correction is computed first, because `out` may overlap `x`.
        correction = self._multiply_matrix(self._delta_matrix, x, indices, act, None, stream)
        y = self._multiply_matrix(self._matrix, x, indices, act, out, stream)
        return self._add_correction(y, correction, stream)

    def _multiply_matrix(
        self, matrix: Matrix, x: Any, indices: Any, act: str, out: Any, stream: Stream
    ) -> Any:
        if indices is None:
            return apply_linear(x, matrix, act, out, stream)
        return multiply_experts(x, matrix, self._shape, indices, act, out, stream)

    @contextmanager
    def track(
        self, stats: Moments | type[Moments] | str = Imatrix, name: str = ""
    ) -> Iterator[Any]:
        """Add the input of every call, in any thread, to `stats` until the block ends.

        `stats` is an `Imatrix` or a `Covariance`, which experts may share. Given either class, or
        only a name, it yields a new instance of the layer's size.
        """
        tracker = self._make_tracker(stats, name)
        self._trackers.append(tracker)
        try:
            yield tracker
        finally:
            self._trackers.remove(tracker)

    def _make_tracker(self, stats: object, name: str) -> Moments:
        expert_count = self.shape[0] if len(self.shape) == 3 else None
        if isinstance(stats, str) and not name:
            return self._make_tracker(Imatrix, stats)
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, not {type(name).__name__}")
        if isinstance(stats, type) and issubclass(stats, Imatrix | Covariance):
            return stats(self.shape[-1], expert_count, name=name)
        if not isinstance(stats, Moments):
            raise TypeError(f"stats must be an Imatrix or a Covariance, not {type(stats).__name__}")
        if name:
            raise TypeError(f"name {name!r} is only for new statistics, but {stats!r} was given")
        stats.check_weight_shape(self.shape)
        return stats

    def shard(self, comm: Any, kind: str) -> Linear:
        """Return this rank's shard, for tensor parallelism over an mpi4py communicator.

        "column" holds a slice of the outputs. "row" holds a slice of the inputs, and its results
        are summed over the ranks. "replicated" holds everything.
        """
        if kind not in ("column", "row", "replicated"):
            raise ValueError(f"kind must be 'column', 'row' or 'replicated', not {kind!r}")
        if self.distributed:
            raise ValueError(f"this layer is a {self.distributed} shard already")
        weight, delta, bias, imatrix = self._weight, self._delta, self._bias, self._imatrix
        if kind == "column":
            rank_slice = self._compute_rank_slice(comm, -2, 1)
            key = ..., rank_slice, slice(None)
            weight, delta = _copy_slice(weight, key), _copy_slice(delta, key)
            bias = None if bias is None else bias[..., rank_slice]
        elif kind == "row":
            block_size = self.format.block_size if self.format else 1
            rank_slice = self._compute_rank_slice(comm, -1, block_size)
            weight, delta = (_copy_slice(array, (..., rank_slice)) for array in (weight, delta))
            if imatrix is not None:
                imatrix = imatrix.reshape(-1, self.shape[-1])[:, rank_slice].ravel()
        layer = RowShard(weight, bias, comm) if kind == "row" else Linear(weight, bias)
        layer.distributed, layer._imatrix = kind, imatrix
        layer._set_delta(delta)
        return layer

    def _compute_rank_slice(self, comm: Any, axis: int, block_size: int) -> slice:
        size, remainder = divmod(self.shape[axis], comm.size)
        if remainder or size % block_size:
            raise ValueError(
                f"{self!r} cannot be split over {comm.size} ranks: "
                f"{self.shape[axis]} is not a multiple of {comm.size * block_size}"
            )
        return slice(comm.rank * size, (comm.rank + 1) * size)


def _copy_slice(array: Any, key: tuple[Any, ...]) -> Any:
    """Copy `array[key]`, for a quantized or dense array on any device. None passes through."""
    if array is None:
        return None
    if isinstance(array, QArray):
        return array[key]
    return to_device(to_host(array)[key].copy(), array.device)


class RowShard(Linear):
    """A row-parallel shard, whose output is summed over the ranks before the bias is added.

    The input is either this rank's slice or the whole input.
    """

    def __init__(self, weight: Any, bias: Any, comm: Any) -> None:
        super().__init__(weight, bias)
        self._comm = comm

    def _compute_product(self, x: Any, indices: Any, act: str, out: Any, stream: Stream) -> Any:
        x, comm, column_count = as_floats(x, "activations"), self._comm, self.shape[-1]
        if out is not None:
            raise TypeError("a row shard takes no out=, since its result comes from all the ranks")
        inputs = x
        if x.shape[-1:] == (column_count * comm.size,):
            inputs = to_host(x)[..., comm.rank * column_count : (comm.rank + 1) * column_count]
        partial_sum = to_host(super()._compute_product(inputs, indices, act, None, stream))
        total = np.empty_like(partial_sum)
        comm.Allreduce(partial_sum, total)
        return to_device(total, x.device)
