"""Weights on the grid, and weights at float16's maximum, against the CPU."""

import numpy as np
import pytest

import nq
from tests.cuda.support import ForeignArray
from tests.support import assert_same_bits, generate_normal

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", ["q4_0", "q8_0", "q4_k"])
def test_weights_on_the_grid_are_exact_and_match_cpu_bytes(name):
    weight, imatrix = generate_normal(3, 256), np.ones(256)
    weight[1] = np.random.default_rng(0).integers(-3, 6, 256) * 0.01171875
    quantized = nq.quantize(ForeignArray(weight), name, imatrix)
    assert quantized.device == "cuda:0"
    assert quantized.tobytes() == nq.quantize(weight, name, imatrix).tobytes()
    np.testing.assert_array_equal(nq.dequantize(quantized).copy_to_host()[1], weight[1])


def test_maximum_float16_weights_saturate_as_on_the_cpu():
    weight = generate_normal(2, 64, scale=1e4)
    weight[0, ::32], weight[1, ::32] = 65504, -65504
    quantized = nq.quantize(weight, "q8_0")
    assert np.abs(nq.dequantize(quantized)).max() > 65520  # rounds to infinity in float16
    actual = nq.dequantize(quantized.to_device("cuda"), np.float16).copy_to_host()
    assert_same_bits(actual, nq.dequantize(quantized, np.float16))
