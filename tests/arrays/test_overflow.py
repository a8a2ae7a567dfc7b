"""Decoded weights at the limits of the destination dtype, and `out` overlapping the source."""

import ml_dtypes
import numpy as np
import pytest

import nq
from tests.support import DTYPES, assert_same_bits, generate_normal


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("bounds", [(-1, 1), (-1, 0.3), (-0.01, 1), (0, 1), (-1, 0)])
def test_int8_decodes_the_largest_weights_of_a_dtype_to_finite_values(dtype, symmetric, bounds):
    maximum = float(ml_dtypes.finfo(dtype).max)
    weight = (np.array([bounds[0], 0, bounds[1]]) * maximum).astype(dtype)
    decoded = nq.dequantize(nq.quantize(weight, nq.Int8(symmetric)), dtype)
    np.testing.assert_allclose(decoded.astype(float), weight.astype(float), atol=maximum / 100)


def test_explicit_int8_scale_that_overflows_float32_is_rejected():
    with pytest.raises(ValueError, match=r"scale=2e\+38 that overflows float32"):
        nq.quantize(np.float32([-3.3e38]), nq.Int8(scale=2e38))


@pytest.mark.parametrize("format", ["q8_0", "q4_k", "q6_k"])
def test_maximum_float16_weights_decode_to_finite_float16(format):
    weight = generate_normal(40, 512, scale=1e4).astype(np.float16)
    weight[::2, ::40], weight[1::2, 3::40] = 65504, -65504
    quantized = nq.quantize(weight, format)
    exact = nq.dequantize(quantized)
    assert np.abs(exact).max() > 65520  # rounds to infinity in float16
    expected = exact.clip(-65504, 65504).astype(np.float16)
    assert_same_bits(nq.dequantize(quantized, np.float16), expected)
    assert_same_bits(nq.dequantize(quantized, out=np.empty((512, 40), np.float16).T), expected)


@pytest.mark.parametrize("format", ["q8_0", nq.Int8()], ids=str)
def test_float16_overflow_error_reports_row_and_column(format):
    weight = generate_normal(2, 20, 64)
    weight[1, 17, 40] = -1e5
    quantized = nq.quantize(weight, format)
    with pytest.raises(ValueError, match="at row 37, column 40 overflows float16"):
        nq.dequantize(quantized, np.float16)
    assert np.isfinite(nq.dequantize(quantized, ml_dtypes.bfloat16)).all()


@pytest.mark.parametrize("format", ["q8_0", nq.Int8(scale=1e-3)], ids=str)
def test_out_may_overlap_the_quantized_bytes(format):
    quantized, out = nq.quantize(generate_normal(64, 512), format), np.empty((64, 512), np.float32)
    buffer = memoryview(out).cast("B")[: quantized.nbytes]
    buffer[:] = quantized.tobytes()
    nq.dequantize(nq.QArray.frombuffer(buffer.toreadonly(), format, out.shape), out=out)
    assert_same_bits(out, nq.dequantize(quantized))
