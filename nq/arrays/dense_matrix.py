"""Dense matrices: weights stored as one float or int8 code per element, as `nq.backend` defines.

The host's implementation is here, above `nq.cpu`, so that wrapping an array does not import Numba.
"""

from __future__ import annotations

from typing import Literal

import numpy as np

from nq.backend import DenseArray, DenseMatrix
from nq.blocks.int8 import UNSCALED, Int8
from nq.core.devices import get_cpu_backend, get_cuda_backend
from nq.core.row_chunks import (
    VIEW_ELEMENTS,
    has_contiguous_axis,
    is_contiguous,
    iterate_row_chunks,
)


class HostDenseMatrix:
    """Implements `nq.backend.CpuDenseMatrix` over `values`, without a copy."""

    device = "cpu"
    is_on_host: Literal[True] = True
    has_blocks: Literal[False] = False

    def __init__(self, values: np.ndarray, format: Int8 = UNSCALED) -> None:
        self.values = values.view()  # because the caller may reshape `values` in place
        self.format = format
        self.row_count, self.column_count = (0, 0, *values.shape)[-2:]

    def read_encoded(self) -> np.ndarray:
        return self.values

    def dequantize(
        self, shape: tuple[int, ...], dtype: np.dtype, out: np.ndarray | None, stream: None
    ) -> np.ndarray:
        if out is not None and out.flags.c_contiguous and not np.may_share_memory(self.values, out):
            result = out
        else:
            result = np.empty(shape, dtype)
        for first_row, chunk in iterate_row_chunks(self.values, is_contiguous):
            result_rows = np.asarray(result).reshape(-1, chunk.shape[1])
            get_cpu_backend().convert_elements(chunk, result_rows[first_row:], self.format)
        if out is not None and out is not result:
            out[...] = result
        return result

    def multiply(
        self, x: np.ndarray, out: np.ndarray, token_count: int, float_activations: bool
    ) -> None:
        out, multiply = (
            np.asarray(out).reshape(-1, self.row_count),
            get_cpu_backend().multiply_dense,
        )
        if x.dtype == np.float32 and self._is_single_chunk:  # chunking costs microseconds
            multiply(self.values, self.format, x.reshape(token_count, -1), out, float_activations)
            return
        for first_token, chunk in iterate_row_chunks(x, lambda a: a.dtype == np.float32):
            activations = chunk.astype(np.float32, copy=False)
            for first_row, weights in iterate_row_chunks(self.values, has_contiguous_axis):
                out_chunk = out[first_token:, first_row:]
                multiply(weights, self.format, activations, out_chunk, float_activations)

    def multiply_expert(
        self,
        expert: int,
        x: np.ndarray,
        source_rows: np.ndarray,
        out: np.ndarray,
        slots: np.ndarray,
        float_activations: bool,
    ) -> None:
        expert_outputs = np.empty((len(slots), self.row_count), np.float32)
        HostDenseMatrix(self.values[expert], self.format).multiply(
            x[source_rows], expert_outputs, len(slots), float_activations
        )
        out[slots] = expert_outputs

    @property
    def _is_single_chunk(self) -> bool:
        """Whether one kernel call can read all of `values` in place."""
        values = self.values
        return (
            values.size <= VIEW_ELEMENTS and values.dtype.isnative and has_contiguous_axis(values)
        )


def wrap_dense_matrix(values: DenseArray, format: Int8 = UNSCALED) -> DenseMatrix:
    """Wrap `values` on their own device, without a copy."""
    if isinstance(values, np.ndarray):
        return HostDenseMatrix(values, format)
    return get_cuda_backend().wrap_dense_matrix(values, format)


def create_int8_matrix(device: str, format: Int8, codes: np.ndarray) -> DenseMatrix:
    """Store `codes` on `device`. The CPU keeps a read-only view of them."""
    if device == "cpu":
        matrix = HostDenseMatrix(codes, format)
        matrix.values.flags.writeable = False
        return matrix
    return wrap_dense_matrix(get_cuda_backend().upload_array(device, codes), format)
