"""Tensors with more than 2^31 elements. Run with `-m slow`; needs 3 GB of RAM and 5 GB of disk."""

import numpy as np
import pytest

import nq
from tests.support import generate_normal

pytestmark = pytest.mark.slow
SHAPE = 524289, 4096
ROW, X = generate_normal(1, 4096).astype(np.float16), generate_normal(4096, seed=1)


@pytest.fixture
def map_sparse_matrix(tmp_path):
    """A function that maps a sparse file whose rows are all zero except the last."""
    path = tmp_path / "sparse"

    def create_matrix(row):
        shape = SHAPE[0], row.size
        np.memmap(path, row.dtype, "w+", shape=shape)[-1] = row
        return np.memmap(path, row.dtype, "r", shape=shape)

    yield create_matrix
    path.unlink()


def assert_only_last_is_nonzero(y, expected):
    assert y[-1] == pytest.approx(expected[0], rel=1e-5)
    assert np.flatnonzero(y).tolist() == [len(y) - 1]


@pytest.mark.parametrize("format", ["q8_0", nq.Int8()], ids=str)
def test_quantize_reaches_last_row(format, map_sparse_matrix):
    w = nq.quantize(map_sparse_matrix(ROW), format)
    assert w[-1:].tobytes() == nq.quantize(ROW, format).tobytes()
    assert not nq.dequantize(w[-3:-1]).any()


def test_matmul_lookup_and_dequantize_reach_last_row(map_sparse_matrix, tmp_path):
    last_row = nq.quantize(ROW, "q8_0")
    w = nq.QArray.frombuffer(
        map_sparse_matrix(np.frombuffer(last_row.tobytes(), np.uint8)), "q8_0", SHAPE
    )
    assert_only_last_is_nonzero(w @ X, last_row @ X)
    assert w[-1:].tobytes() == last_row.tobytes()
    routed = nq.gather_matmul(X, w.reshape(3, -1, 4096), [2])
    assert_only_last_is_nonzero(routed[0], last_row @ X)
    out = nq.dequantize(w, out=np.memmap(tmp_path / "out", np.float16, "w+", shape=SHAPE))
    np.testing.assert_array_equal(out[-1:], nq.dequantize(last_row, np.float16))
    del out
    (tmp_path / "out").unlink()


def test_dense_weights_and_activations_reach_last_row(map_sparse_matrix):
    dense, w = map_sparse_matrix(ROW), nq.quantize(X[None], "q8_0")
    assert_only_last_is_nonzero(nq.matmul(dense, X), ROW.astype(float) @ X)
    assert_only_last_is_nonzero((dense @ w.T)[:, 0], ROW[0] @ w.T)
    np.testing.assert_array_equal(nq.Imatrix(4096).update(dense).sums, ROW[0].astype(float) ** 2)
