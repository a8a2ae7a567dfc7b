"""`Layer`: the base class of `Linear` and `Embedding`, which owns the weight, bias and delta."""

from __future__ import annotations

import copy
from contextlib import suppress
from typing import Any, Self, cast

import numpy as np

from nq.arrays.dequantization import dequantize
from nq.arrays.qarray import QArray, as_weight
from nq.arrays.quantization import ZeroedTensorError, quantize
from nq.backend import DenseArray, DenseMatrix, GpuArray, Stream
from nq.blocks.format import Format
from nq.blocks.int8 import Int8
from nq.core.devices import get_cpu_backend, get_cuda_backend
from nq.core.operands import as_floats, to_device, to_host
from nq.core.validation import as_format
from nq.io.weights import Weights
from nq.stats.imatrix import Imatrix

DELTA_NAME = "weight_delta"  # the tensor name, in the same scope as "weight"
# `add_delta` requantizes the weight only if that leaves at most this fraction of the delta's norm.
MAX_REMAINDER_RATIO = 0.25


class Layer:
    """An immutable layer: `quantize`, `add_delta` and `to_device` return new layers."""

    _ALLOWED_NDIMS: tuple[int, ...]  # the valid values of `weight.ndim`
    _OUTPUT_AXIS: int
    _delta: Any = None  # float32, on the weight's device; the layer applies `weight + delta`
    _delta_matrix: DenseMatrix | None
    _bias: np.ndarray | None
    _host_bias: np.ndarray | None  # float32
    _device_bias: DenseArray | None  # float32, on the weight's device

    def __init__(self, weight: Any, bias: Any = None) -> None:
        self._imatrix: np.ndarray | None = None  # the values used to quantize the weight
        self._set_parameters(weight, None if bias is None else as_floats(bias, "bias"))

    def _set_parameters(self, weight: Any, bias: Any) -> None:
        weight, matrix = as_weight(weight, "weight")
        if weight.ndim not in self._ALLOWED_NDIMS:
            ndims = " or ".join(map(str, self._ALLOWED_NDIMS))
            raise ValueError(
                f"the weight of {type(self).__name__} needs {ndims} axes, not shape {weight.shape}"
            )
        output_count = weight.shape[self._OUTPUT_AXIS]
        bias_shapes = (output_count,), (*weight.shape[:-2], output_count)
        if bias is not None and bias.shape not in bias_shapes:
            raise ValueError(
                f"a bias of shape {bias.shape} does not match a weight of shape {weight.shape}"
            )
        self._weight, self._matrix, self._shape = weight, matrix, weight.shape
        self._bias = self._host_bias = self._device_bias = None
        if bias is not None:
            self._bias = np.array(to_host(bias))
            self._bias.flags.writeable = False  # a write would not update the copies below
            self._host_bias = self._bias.astype(np.float32, order="C")
            self._device_bias = to_device(self._host_bias, weight.device)
        self._set_delta(self._delta)

    def _set_delta(self, delta: Any) -> None:
        """`delta` is None, or a float32 array of the weight's shape that nothing else writes."""
        if delta is None:
            self._delta = self._delta_matrix = None
            return
        self._delta, matrix = as_weight(to_device(delta, self.device), "delta")
        assert not matrix.has_blocks
        self._delta_matrix = matrix
        if isinstance(self._delta, np.ndarray):
            self._delta.flags.writeable = False

    @classmethod
    def _load_from_scope(
        cls, weights: Weights, row_count: int | None, column_count: int | None
    ) -> Self:
        if not isinstance(weights, Weights):
            raise TypeError(f"weights must be a result of nq.load, not {type(weights).__name__}")
        bias = weights.tensor("bias", dense=True) if "bias" in weights else None
        shape = (layer := cls(weights["weight"], bias)).shape
        weights.tensor("weight", (*shape[:-2], row_count or shape[-2], column_count or shape[-1]))
        if DELTA_NAME in weights:
            delta = as_floats(weights.tensor(DELTA_NAME, shape, dense=True), DELTA_NAME)
            layer._set_delta(to_host(delta).astype(np.float32, copy=False))
        return layer

    def _replace_weight(self, weight: Any, imatrix: np.ndarray | None) -> Self:
        layer = copy.copy(self)
        layer._imatrix = imatrix
        layer._set_parameters(weight, self._bias)
        return layer

    def _replace_weight_and_delta(self, weight: Any, delta: np.ndarray | None) -> Self:
        layer = self._replace_weight(weight, self._imatrix)
        layer._set_delta(delta if delta is not None and delta.any() else None)
        return layer

    def _add_correction(self, y: Any, correction: DenseArray, stream: Stream = None) -> Any:
        """Add `correction`, the delta's contiguous float32 output, to `y` in place."""
        if isinstance(y, np.ndarray):
            y += to_host(correction)
        elif correction.size:
            _add_rows_on_gpu(y, to_device(correction, self.device), None, stream)
        return y

    def _add_bias(
        self, y: Any, expert_indices: np.ndarray | None = None, stream: Stream = None
    ) -> Any:
        """Add the bias to `y` in place. With a bias per expert, `expert_indices` selects it."""
        if self._host_bias is None or self._device_bias is None:
            return y
        bias_indices = expert_indices if self._host_bias.ndim == 2 else None
        if isinstance(y, np.ndarray):
            get_cpu_backend().add_rows(y, self._host_bias, bias_indices)
        else:
            _add_rows_on_gpu(y, self._device_bias, bias_indices, stream)
        return y

    @property
    def weight(self) -> Any:
        return self._weight

    @property
    def delta(self) -> Any:
        """The float32 part of the added deltas that `weight` does not hold, or None."""
        return self._delta

    @property
    def bias(self) -> np.ndarray | None:
        return self._bias

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def format(self) -> Format | Int8 | None:
        """The quantized format, or None for a dense weight."""
        return getattr(self._weight, "format", None)

    @property
    def dtype(self) -> np.dtype:
        """A dense weight's dtype, or the dtype to which a quantized weight decodes."""
        return getattr(self._weight, "dtype", np.dtype(np.float32))

    @property
    def device(self) -> str:
        return self._weight.device

    def __repr__(self) -> str:
        type_name = self.format.name if self.format else self.dtype
        bias = "" if self._bias is None else ", bias"
        delta = "" if self._delta is None else " + float32 delta"
        return f"{type(self).__name__}({self.shape}, {type_name}{delta}{bias}, {self.device})"

    def dequantize(self) -> Any:
        """Return the dense weight plus any delta, without the bias."""
        if self._delta is None:
            return dequantize(self._weight) if self.format else self._weight
        return to_device(_decode_on_host(self._weight) + to_host(self._delta), self.device)

    def quantize(
        self,
        format: str | Format | Int8,
        imatrix: Any = None,
        *,
        covariance: Any = None,
        name: str = "",
    ) -> Self:
        """Return a layer with `weight` quantized as by `nq.quantize`, and the same `delta`."""
        if imatrix is not None:  # a snapshot, which `add_delta` reuses
            imatrix = (
                imatrix.values() if isinstance(imatrix, Imatrix) else np.array(to_host(imatrix))
            )
        elif covariance is None and as_format(format) == self.format:
            return self
        weight = quantize(self._weight, format, imatrix, covariance=covariance, name=name)
        return self._replace_weight(
            weight, imatrix if covariance is None else covariance.imatrix().values()
        )

    def add_delta(self, delta: Any) -> Self:
        """Return a layer that applies `weight + delta`, in the same format and with its imatrix.

        The part that the format cannot represent is kept in float32 as the layer's `delta`.
        """
        delta = to_host(as_floats(delta, "delta"))
        if delta.shape != self.shape:
            raise ValueError(
                f"a delta of shape {delta.shape} does not match a weight of shape {self.shape}"
            )
        if not delta.any():
            return self
        original = _decode_on_host(self._weight)
        # `_round_weight` reports non-finite values. A sum that rounds to zero keeps the old weight.
        with np.errstate(over="ignore", invalid="ignore"), suppress(ZeroedTensorError):
            delta = delta.astype(original.dtype, order="C")
            if self._delta is not None:
                delta += to_host(self._delta)
            weight = self._round_weight(original + delta)
            if self.format is None and self.dtype.itemsize >= 4:  # as precise as the output
                return self._replace_weight_and_delta(weight, None)
            remainder = original - _decode_on_host(weight) + delta
            if np.linalg.norm(remainder) <= MAX_REMAINDER_RATIO * np.linalg.norm(delta):
                return self._replace_weight_and_delta(weight, remainder)
        # A dense weight is copied, as it is above, so that later writes to it have no effect.
        weight = self._weight if self.format else self._round_weight(original)
        return self._replace_weight_and_delta(weight, delta)

    def merge_delta(self) -> Self:
        """Round `delta` into the weight's format and drop the remainder, which saves memory."""
        if self._delta is None:
            return self
        return self._replace_weight_and_delta(self._round_weight(to_host(self.dequantize())), None)

    def _round_weight(self, values: np.ndarray) -> Any:
        """Convert `values` to this layer's format or dtype, on its device."""
        if (format := self.format) is None:
            with np.errstate(over="ignore"):
                if not np.isfinite(values := values.astype(self.dtype, copy=False)).all():
                    raise ValueError(f"the weight plus the delta is not finite in {self.dtype}")
            return to_device(values, self.device)
        if isinstance(format, Int8):  # recalibrate the scale and zero point for the new range
            format = Int8(format.symmetric)
        return quantize(values, format, self._imatrix).to_device(self.device)

    def to_device(self, device: str) -> Self:
        """Return this layer on `device`: "cpu", "cuda" or "cuda:N"."""
        weight = self._weight.to_device(device) if self.format else to_device(self._weight, device)
        return self if weight is self._weight else self._replace_weight(weight, self._imatrix)

    def tensors(self, name: str = "") -> dict[str, Any]:
        """Return the tensors for `nq.save`, with the prefix `name`. `from_weights` loads them."""
        parameters = {"weight": self._weight, DELTA_NAME: self._delta, "bias": self._bias}
        return {
            f"{name}.{key}" if name else key: value
            for key, value in parameters.items()
            if value is not None
        }

    def __getstate__(self) -> dict[str, Any]:
        excluded = "_matrix", "_delta_matrix", "_shape", "_host_bias", "_device_bias", "_trackers"
        return {key: value for key, value in vars(self).items() if key not in excluded}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._set_parameters(self._weight, self._bias)


def _add_rows_on_gpu(
    y: Any, rows: DenseArray, row_indices: np.ndarray | None, stream: Stream
) -> None:
    """Compute `y += rows[row_indices]`. Both are on a GPU, and `y` may be of any array library."""
    y_view = cast(GpuArray, as_floats(y, "out"))
    get_cuda_backend().add_rows(y_view, cast(GpuArray, rows), row_indices, stream)


def _decode_on_host(weight: Any) -> np.ndarray:
    """Return a quantized or dense weight's values in float32, or in float64 if it is float64."""
    values = to_host(dequantize(weight) if isinstance(weight, QArray) else weight)
    return values.astype(np.promote_types(values.dtype, np.float32), copy=False)
