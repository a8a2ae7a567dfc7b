"""Layers with a delta on a GPU, against the CPU."""

import numpy as np
import pytest

import nq
from tests.cuda.support import ForeignArray
from tests.support import generate_normal

pytestmark = pytest.mark.gpu


def test_delta_is_applied_on_device():
    x, indices = generate_normal(2, 32, scale=1), np.array([[1], [0]])
    for layer_class, shape, inputs in (
        (nq.Embedding, (3, 32), (indices,)),
        (nq.Linear, (2, 3, 32), (x, indices)),
        (nq.Linear, (3, 32), (x,)),
    ):
        host = (
            layer_class(generate_normal(*shape))
            .quantize("q8_0")
            .add_delta(generate_normal(*shape, scale=1e-4))
        )
        options = {"act": "float32"} if layer_class is nq.Linear else {}
        layer, expected = host.to_device("cuda"), host(*inputs, **options)
        assert layer.delta.device == "cuda:0"
        actual = layer(*map(ForeignArray, inputs), **options).copy_to_host()
        np.testing.assert_allclose(actual, expected, atol=1e-6)
    np.testing.assert_allclose(layer(x, **options), expected, atol=1e-6)
    layer(x, out=(out := ForeignArray(np.zeros((2, 3), np.float32))), **options)
    np.testing.assert_allclose(out.base.copy_to_host(), expected, atol=1e-6)
    np.testing.assert_array_equal(layer.to_device("cpu").dequantize(), host.dequantize())
