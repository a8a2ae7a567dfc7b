"""`Lazy` and `lazy`: record array operations as a graph, and evaluate it on `result()`.

An operation on a pending dequantization is rewritten to read the quantized source, so that the
dense intermediate is never materialized.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any, cast

import numpy as np

from nq.arrays.block_indexing import SELECTORS, BlockLayout, ShapeOperations
from nq.arrays.dequantization import dequantize
from nq.arrays.matmul import FLOAT32, OpaqueOperand, Transposed, matmul, uses_float_activations
from nq.arrays.qarray import QArray
from nq.arrays.quantization import quantize
from nq.blocks.format import Format
from nq.core.argument_guards import copy_argument, guard_array
from nq.core.devices import normalize_device_name
from nq.core.lazy_node import Thunk
from nq.core.operands import LazyOperand, as_floats, to_device, to_host
from nq.core.validation import as_float_dtype, as_format, check_block_alignment
from nq.deferred.fused_operations import (
    fake_quantize,
    multiply_untransposed,
    split_row_and_column_keys,
    take_columns,
)
from nq.stats.column_weights import check_imatrix
from nq.stats.covariance import check_covariance


class Lazy(ShapeOperations, OpaqueOperand, LazyOperand):
    """A deferred array, created by `nq.lazy` and computed by `result()`.

    `shape`, `dtype`, `format` and `device` are known without computing it. `format` is None for a
    dense value. For a quantized value, `dtype` is the dtype that it decodes to.
    """

    DENSE_CONVERSION = "its result()"

    def __init__(
        self, template: Any, evaluate: Any, inputs: tuple[Lazy, ...] = (), **overrides: Any
    ) -> None:
        """Defer `evaluate(*inputs)`. Attributes come from `overrides`, or else `template`."""
        super().__init__(Thunk(evaluate, inputs))
        self.shape = overrides.get("shape", template.shape)
        self.device = overrides.get("device", template.device)
        self.dtype = overrides.get("dtype", getattr(template, "dtype", FLOAT32))
        self.format = overrides.get("format", getattr(template, "format", None))
        self._is_transposed = overrides.get(
            "is_transposed", getattr(template, "_is_transposed", False)
        )

    def __repr__(self) -> str:
        type_name = self.format.name if self.format else self.dtype
        state = "pending" if self.thunk else "done"
        return f"Lazy({self.shape}, {type_name}, {self.device}, {state})"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def _get_quantized_source(self) -> Lazy | None:
        """Return the quantized input if this value is a pending dequantization, or else None."""
        thunk = self.thunk
        return thunk.inputs[0] if thunk and thunk.is_call_of(dequantize) else None

    def _get_lossless_source(self) -> Lazy | None:
        """Like `_get_quantized_source`, but None if `dtype` would round the decoded weights."""
        return self._get_quantized_source() if self.dtype.itemsize >= 4 else None

    def select_thunk(self) -> Thunk | None:
        """Fuse a dequantization with a pending quantization, unless that uses error feedback."""
        source = self._get_quantized_source()
        source_thunk = source.thunk if source and self.device == "cpu" else None
        if source_thunk and source_thunk.is_call_of(quantize):
            options = dict(cast(partial, source_thunk.evaluate).keywords)
            if options.pop("covariance") is None:
                evaluate = partial(fake_quantize, dtype=self.dtype, **options)
                return Thunk(evaluate, source_thunk.inputs)
        return self.thunk

    @property
    def T(self) -> Lazy:  # noqa: N802
        if source := self._get_quantized_source():
            return source.T.dequantize(self.dtype)
        is_transposed = isinstance(self.format, Format) and not self._is_transposed
        evaluate = operator.attrgetter("T")
        return Lazy(self, evaluate, (self,), shape=self.shape[::-1], is_transposed=is_transposed)

    def apply_shape_operation(
        self, operation: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Lazy:
        if self._is_transposed:
            raise ValueError("a transposed block array can only be multiplied by, or dequantized")
        args, kwargs = copy_argument((args, kwargs))
        if isinstance(self.format, Format):
            layout = BlockLayout(self.shape, self.format.name, self.format.block_size)
            shape = SELECTORS[operation](layout, *args, **kwargs).shape
        else:
            placeholder = np.empty(self.shape, [])  # has a shape, but takes no memory
            shape = np.shape(operation(placeholder, *args, **kwargs))
        if (source := self._get_quantized_source()) and (
            fused := self._fuse_shape_operation(source, operation, args, kwargs)
        ):
            return fused

        def apply_operation(value: Any, device: str = self.device) -> Any:
            if isinstance(value, QArray):
                return operation(value, *args, **kwargs)
            return to_device(np.asarray(operation(to_host(value), *args, **kwargs)), device)

        return Lazy(self, apply_operation, (self,), shape=shape)

    def _fuse_shape_operation(
        self, source: Lazy, operation: Any, args: Any, kwargs: Any
    ) -> Lazy | None:
        """Fuse `operation` with this dequantization of `source`, or return None if unsupported."""
        with contextlib.suppress(ValueError, TypeError):  # split blocks, or unsupported kwargs
            return source.apply_shape_operation(operation, *args, **kwargs).dequantize(self.dtype)
        if operation in (np.transpose, np.swapaxes) and self.ndim == 2:
            swaps_axes = operation(np.empty((1, 2)), *args, **kwargs).shape == (2, 1)
            return self.T if swaps_axes else self
        if source._is_transposed or not (
            keys := split_row_and_column_keys(self.shape, operation, args, kwargs)
        ):
            return None
        rows, columns = source[(*keys[0], slice(None))], keys[1]
        evaluate = partial(take_columns, columns=columns, dtype=self.dtype)
        return Lazy(self, evaluate, (rows,), shape=(*rows.shape[:-1], *columns.shape))

    def to_device(self, device: str) -> Lazy:
        """Record a copy to `device`. A pending dequantization moves its quantized source."""
        if (device := normalize_device_name(device)) == self.device:
            return self
        if self._is_transposed:
            return self.T.to_device(device).T
        if source := self._get_quantized_source():
            return source.to_device(device).dequantize(self.dtype)
        copy_to_device = QArray.to_device if self.format else to_device
        return Lazy(self, partial(copy_to_device, device=device), (self,), device=device)

    def quantize(
        self, format: Any, imatrix: Any = None, covariance: Any = None, name: str = ""
    ) -> Lazy:
        """Record `nq.quantize` of this value. `imatrix` and `covariance` are copied."""
        if self._is_transposed:
            raise TypeError(
                "a transposed block array cannot be quantized: call nq.dequantize first"
            )
        format, source = as_format(format), self._get_lossless_source()
        if isinstance(format, Format):
            check_block_alignment(self.shape, format)
            imatrix = None if imatrix is None else check_imatrix(imatrix, self.shape)
        if covariance is not None:
            check_covariance(covariance, self.shape)
            covariance = deepcopy(covariance)
        weight = source if source and not source._is_transposed else self
        evaluate = partial(
            quantize, format=format, imatrix=imatrix, covariance=covariance, name=name
        )
        return Lazy(self, evaluate, (weight,), format=format, dtype=FLOAT32, is_transposed=False)

    def dequantize(self, dtype: Any = None) -> Lazy:
        """Record `nq.dequantize` of this value."""
        if self.format is None:
            raise TypeError("dequantize needs a quantized value, but this one is dense")
        dtype = as_float_dtype(FLOAT32 if dtype is None else dtype)
        evaluate = partial(dequantize, dtype=dtype)
        return Lazy(self, evaluate, (self,), format=None, dtype=dtype, is_transposed=False)

    @staticmethod
    def matmul(a: Any, b: Any, act: str = "int8") -> Lazy:
        """Record `nq.matmul(a, b, act=act)`."""
        uses_float_activations(act)  # validates `act`
        a, b = lazy(a), lazy(b)
        is_on_right = _is_weight(b, is_on_right=True) and not a.format
        if not is_on_right and (b.format or not _is_weight(a, is_on_right=False)):
            raise ValueError(
                f"cannot multiply {a!r} by {b!r}: write x @ w.T or w @ v, for a weight (out, in)"
            )
        if not a.shape or not b.shape or a.shape[-1] != b.shape[-2:][0]:
            raise ValueError(f"cannot multiply shapes {a.shape} and {b.shape}")
        if not (a.format or b.format) and (fused := _fuse_product(a, b)):
            return fused
        shape = (*b.shape[:-2], *a.shape[:-1], *b.shape[1:][-1:])
        x = a if is_on_right else b
        return Lazy(x, partial(matmul, act=act), (a, b), shape=shape, dtype=FLOAT32)


def _is_weight(value: Lazy, is_on_right: bool) -> bool:
    """Whether `value` can be the weight of a product, as its right or its left operand."""
    return value.ndim == 2 and (
        value._is_transposed == is_on_right or not isinstance(value.format, Format)
    )


def _fuse_product(a: Lazy, b: Lazy) -> Lazy | None:
    """Fuse `a @ b` with a pending dequantization of either operand, or return None."""
    left, right = (side._get_lossless_source() if side.ndim == 2 else None for side in (a, b))
    if right and _is_weight(right, is_on_right=True):
        return Lazy.matmul(a, right, "float32")
    if left and _is_weight(left, is_on_right=False):
        return Lazy.matmul(left, b, "float32")
    if not a.device == b.device == "cpu":
        return None
    if right:
        shape = *a.shape[:-1], b.shape[1]
        return Lazy(a, multiply_untransposed, (a, right), shape=shape, dtype=FLOAT32)
    if left and b.ndim == 1:
        return Lazy.matmul(b, a.T)
    return Lazy.matmul(b.swapaxes(-1, -2), a.T).swapaxes(-1, -2) if left else None


def lazy(value: Any) -> Lazy:
    """Wrap a dense array or a `QArray`, so that operations on it are deferred until `result()`.

    `quantize`, `dequantize`, `matmul`, `to_device` and shape operations then return a `Lazy`.
    A host array of up to 64 KiB is copied. If a larger array is modified before it is used,
    `result()` raises `ValueError`.
    """
    if isinstance(value, Lazy):
        return value
    if isinstance(value, Transposed):
        return lazy(value.T).T
    guard = None
    if not isinstance(value, QArray):
        value, guard = guard_array(as_floats(value, "a lazy value"), "the source of a lazy value")
    source = Lazy(value, None)
    source.set_source(value, guard)
    return source
