"""`Embedding`: a table of vectors that decodes only the requested rows."""

from __future__ import annotations

from typing import Any, Self

import numpy as np

from nq.arrays.dequantization import dequantize
from nq.arrays.matmul import FLOAT32
from nq.backend import DenseArray, DenseMatrix
from nq.core.operands import as_dense, to_host
from nq.core.validation import as_indices
from nq.io.weights import Weights
from nq.layers.layer import Layer


class Embedding(Layer):
    """A lookup table. `weight` is (entries, width), dense or quantized, and `bias` is (width,)."""

    _ALLOWED_NDIMS, _OUTPUT_AXIS = (2,), -1

    @classmethod
    def from_weights(
        cls, weights: Weights, entries: int | None = None, width: int | None = None
    ) -> Self:
        """Load `weight` and any `bias` from a scope, and check any sizes that are given."""
        return cls._load_from_scope(weights, entries, width)

    def __call__(self, ids: Any) -> Any:
        """Return the rows `ids` as float32 (..., width), on the host if `ids` is."""
        ids = as_dense(ids)
        row_indices = as_indices(to_host(ids), self._shape[0], "row")
        vectors = self._gather_rows(row_indices)
        if self._delta_matrix is not None:
            self._add_correction(vectors, _gather_dense_rows(self._delta_matrix, row_indices))
        return self._add_bias(to_host(vectors) if isinstance(ids, np.ndarray) else vectors)

    def _gather_rows(self, row_indices: np.ndarray) -> DenseArray:
        """Return `weight[row_indices]` as a new float32 array on the weight's device."""
        matrix = self._matrix
        if matrix.has_blocks:  # bypasses `QArray` indexing, whose checks would double the time
            shape = *row_indices.shape, matrix.column_count
            return matrix.take_rows(row_indices.ravel()).dequantize(shape, FLOAT32, None, None)
        if self.format:
            return dequantize(self._weight[row_indices])
        return _gather_dense_rows(matrix, row_indices)


def _gather_dense_rows(matrix: DenseMatrix, row_indices: np.ndarray) -> DenseArray:
    """Return `matrix[row_indices]` as a new float32 array on the matrix's device."""
    if matrix.is_on_host:
        return matrix.values[row_indices[None]][0].astype(np.float32, copy=False)
    return matrix.gather_rows(row_indices)
