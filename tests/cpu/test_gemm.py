"""The packed GEMM kernel, through large dense products and covariances."""

import numpy as np
import pytest

import nq
from nq.cpu import gemm
from tests.support import generate_normal


@pytest.mark.every_isa
@pytest.mark.parametrize(("dtype", "order"), [("float32", "C"), ("bfloat16", "F")])
def test_large_batch_matches_reference_with_partial_tiles(dtype, order, monkeypatch):
    monkeypatch.setattr(gemm, "MAX_PACKED_ROW_COUNT", 96)
    shapes = (80, 1, 1), (81, 49, 33), (203, 193, 1025), (97, 400, 512)
    for token_count, row_count, column_count in shapes:
        weight = generate_normal(row_count, column_count).astype(dtype, order=order)
        x = generate_normal(1, token_count, column_count, seed=1).astype(dtype).astype(np.float32)
        padded_out = np.full((3, token_count, row_count), np.nan, np.float32)
        nq.matmul(x, weight.T, out=padded_out[1:2])
        np.testing.assert_allclose(padded_out[1], x[0] @ weight.astype(float).T, rtol=0, atol=1e-7)
        assert np.isnan(padded_out[[0, 2]]).all()


def test_large_batch_applies_int8_zero_point():
    w, x = (
        nq.quantize(generate_normal(50, 70) + 0.02, nq.Int8(symmetric=False)),
        generate_normal(170, 70, seed=1),
    )
    dense = nq.dequantize(w, np.float64)
    np.testing.assert_allclose(x @ w.T, x @ dense.T, rtol=0, atol=1e-7)
    np.testing.assert_allclose(x[:, :50] @ w, x[:, :50] @ dense, rtol=0, atol=1e-7)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_covariance_is_symmetric_for_any_thread_count(dtype, monkeypatch, set_threads):
    monkeypatch.setattr(gemm, "MAX_PACKED_ROW_COUNT", 160)
    x, results = generate_normal(1100, 450).astype(dtype), []
    for thread_count in (1, 3):
        set_threads(thread_count)
        results.append(nq.Covariance(450).update(x).sums)
    np.testing.assert_allclose(
        results[0], x.T.astype(float) @ x.astype(float), rtol=1e-5, atol=1e-7
    )
    np.testing.assert_array_equal(results[0], results[1].T)
