"""llama.cpp's importance matrix: the mean squared activation of each input column of a layer."""

from __future__ import annotations

import numpy as np

from nq.backend import DenseArray
from nq.core.devices import get_backend
from nq.stats.moments import Moments


class Imatrix(Moments):
    """The float64 sum of each input column's squared activations, and the row count.

    `columns` is the layer's input size. With `experts`, each expert has its own sums and count.
    `name` labels errors. Add activations with `update`, and pass the result to `nq.quantize` as
    `imatrix`, which weights each column's error by `values()`, the mean squares.
    """

    _SUM_NDIM = 1

    def _accumulate_rows(self, x: DenseArray, sums: np.ndarray, targets: np.ndarray | None) -> None:
        get_backend(x).add_squares(x, sums, targets)
