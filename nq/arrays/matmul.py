"""`matmul` and the `@` operator: validate the operands, and dispatch to the weight's device."""

from __future__ import annotations

from typing import Any, NoReturn

import numpy as np

from nq.arrays.block_indexing import SELECTORS, ShapeOperations
from nq.arrays.dense_matrix import HostDenseMatrix, wrap_dense_matrix
from nq.backend import DenseArray, Matrix, Stream
from nq.core.operands import LazyOperand, as_floats, check_devices, check_out, reject_eager_options
from nq.core.row_chunks import PRODUCT_ELEMENTS, is_contiguous, iterate_row_chunks

FLOAT32 = np.dtype(np.float32)


class OpaqueOperand:
    """The base class of operands of `@` that NumPy must not convert to an ndarray implicitly."""

    __slots__ = ()
    __array_ufunc__ = None
    DENSE_CONVERSION = "nq.dequantize"  # the explicit conversion that error messages suggest

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            f"{self!r} does not convert to an ndarray implicitly: call {self.DENSE_CONVERSION}"
        )

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function in (np.shape, np.ndim) and not kwargs:
            return getattr(self, function.__name__)
        if isinstance(self, ShapeOperations) and function in SELECTORS and args and args[0] is self:
            return self.apply_shape_operation(function, *args[1:], **kwargs)
        raise TypeError(
            f"numpy.{function.__name__} does not take {self!r}: "
            f"use @ or nq.matmul for products, and {self.DENSE_CONVERSION} for anything else"
        )

    def __matmul__(self, other: Any) -> Any:
        return matmul(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return matmul(other, self)


class Transposed(OpaqueOperand):
    """The view `w.T` of a `QArray` in a block format. It supports `@`, `dequantize` and `.T`."""

    __slots__ = ("T",)

    def __init__(self, array: Any) -> None:
        self.T = array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.T.shape[::-1]

    @property
    def ndim(self) -> int:
        return self.T.ndim

    def __repr__(self) -> str:
        return f"{self.T!r}.T"


def matmul(a: Any, b: Any, *, act: str = "int8", out: Any = None, stream: Stream = None) -> Any:
    """Return `a @ b` in float32, for `x @ w.T` or `w @ v` with a weight `w` of shape (out, in).

    `w` is a `QArray`, or a dense array of any float dtype. `x` is (..., in), and `v` is (in,) or
    (..., in, n). A lazy operand gives a lazy result.

    `act="int8"` rounds the activations to 8 bits in small blocks, as ggml does; `"float32"` does
    not round them, and is slower. If `out` is given, it is written and returned; otherwise the
    result is on the activations' device. `stream` is the CUDA stream for a weight on a GPU.
    """
    if type(b) is Transposed and len(b.T._shape) == 2 and not isinstance(a, LazyOperand):
        return apply_linear(a, b.T.storage, act, out, stream)
    for operand in (a, b):
        if isinstance(operand, LazyOperand):
            reject_eager_options(out, stream)
            return operand.matmul(a, b, act)
    if not isinstance(a, OpaqueOperand) and not isinstance(b, OpaqueOperand):
        a, b = as_floats(a, "operands"), as_floats(b, "operands")
        is_on_right = _is_weight_on_right(a, b)
        if not is_on_right and b.ndim == 2:  # either matrix could be the weight, so round neither
            act = "float32" if act == "int8" else act
    else:
        is_on_right = isinstance(b, OpaqueOperand)
    weight = b if is_on_right else a
    if weight.ndim != 2:
        raise ValueError(
            f"products need a weight of shape (out, in), not {weight.shape}; "
            "for a stack of experts, use nq.gather_matmul"
        )
    if is_on_right:
        return apply_linear(a, _get_weight_matrix(weight, is_on_right), act, out, stream)
    return _multiply_columns(_get_weight_matrix(weight, is_on_right), b, act, out, stream)


def _is_weight_on_right(a: DenseArray, b: DenseArray) -> bool:
    """Choose the weight: the operand on a GPU, else a column-major `b`, else the larger matrix."""
    if (a.device == "cpu") != (b.device == "cpu"):
        return a.device == "cpu"
    return b.ndim == 2 and (
        a.ndim != 2 or b.strides[0] == b.dtype.itemsize < b.strides[1] or b.size >= a.size
    )


def _get_weight_matrix(weight: Any, is_on_right: bool) -> Matrix:
    """Return `weight` with one row per output. `matmul` handles a `Transposed` on the right."""
    if not isinstance(weight, OpaqueOperand):
        return wrap_dense_matrix(weight.T if is_on_right else weight)
    matrix: Matrix | None = getattr(weight, "storage", None)  # None for a `Transposed`
    if matrix is not None and not is_on_right:
        return matrix
    if matrix is not None and not matrix.has_blocks:
        return wrap_dense_matrix(matrix.values.T, matrix.format)
    raise ValueError(
        "a product must contract a quantized weight's last axis, which holds its blocks: "
        "write x @ w.T or w @ v, or quantize the transposed weight"
    )


def uses_float_activations(act: str) -> bool:
    """Validate `act`, and return whether it is "float32"."""
    if act not in ("int8", "float32"):
        raise ValueError(f"act must be 'int8' or 'float32', not {act!r}")
    return act == "float32"


def apply_linear(x: Any, matrix: Matrix, act: str, out: Any, stream: Stream) -> Any:
    """Return `x @ matrix.T`. Contiguous float32 `x` takes a fast path, for small calls."""
    if type(x) is not np.ndarray or x.dtype is not FLOAT32:
        x = as_floats(x, "activations")
    shape, float_activations = x.shape, uses_float_activations(act)
    if not shape or shape[-1] != matrix.column_count:
        raise ValueError(
            f"activations of shape {shape} do not match a weight with {matrix.column_count} columns"
        )
    shape = (*shape[:-1], matrix.row_count)
    target = None if out is None else check_out(out, shape, FLOAT32)
    if type(x) is not np.ndarray or out is not None or stream is not None:
        check_devices(matrix.device, stream, x=x, out=target)
    if not matrix.is_on_host:
        y = matrix.multiply(x, shape, float_activations, target, stream)
        return y if out is None else out

    result = (
        np.empty(shape, FLOAT32) if out is None else select_result_buffer(x, matrix, out, shape)
    )
    if not x.size or not result.size:
        result[...] = 0
    elif x.flags.c_contiguous and x.dtype.isnative and x.size <= PRODUCT_ELEMENTS:
        matrix.multiply(x, result, result.size // matrix.row_count, float_activations)
    else:
        result_rows = np.asarray(result).reshape(-1, matrix.row_count)
        for first_token, chunk in iterate_row_chunks(x, is_contiguous, PRODUCT_ELEMENTS):
            matrix.multiply(chunk, result_rows[first_token:], len(chunk), float_activations)
    return result if out is None else copy_to_out(result, out)


def select_result_buffer(
    x: np.ndarray, matrix: Matrix, out: np.ndarray | None, shape: tuple[int, ...]
) -> np.ndarray:
    """Return `out` if it is contiguous and overlaps no operand, or else a new array of `shape`."""
    if (
        out is not None
        and out.flags.c_contiguous
        and not np.may_share_memory(x, out)
        and not (isinstance(matrix, HostDenseMatrix) and np.may_share_memory(matrix.values, out))
    ):
        return out
    return np.empty(shape, FLOAT32)


def copy_to_out(result: np.ndarray, out: np.ndarray | None) -> np.ndarray:
    """Return `out` holding the values of `result`, or `result` if `out` is None."""
    if out is None or out is result:
        return result
    out[...] = result
    return out


def _multiply_columns(matrix: Matrix, v: Any, act: str, out: Any, stream: Stream) -> Any:
    """Return `matrix @ v`, where `v` is a vector or holds its vectors as columns."""
    v = as_floats(v, "activations")
    if v.ndim < 2:
        return apply_linear(v, matrix, act, out, stream)
    if v.shape[-2] != matrix.column_count:
        raise ValueError(
            f"cannot multiply a weight with {matrix.column_count} columns by shape {v.shape}; "
            "for activations in rows, write x @ w.T"
        )
    if out is None:
        return apply_linear(v.mT, matrix, act, None, stream).mT
    shape = *v.shape[:-2], matrix.row_count, v.shape[-1]
    apply_linear(v.mT, matrix, act, check_out(out, shape, FLOAT32).mT, stream)
    return out
