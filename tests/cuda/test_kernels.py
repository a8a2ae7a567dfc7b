"""Every GPU kernel against the CPU, on small odd shapes."""

import numpy as np
import pytest

import nq
from nq.bench import data
from tests.blocks.test_toy_format import TOY
from tests.cuda.support import ForeignArray, assert_close_product, assert_same_product
from tests.support import DTYPES, assert_same_bits, generate_normal, generate_random_qarray

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("format", [*nq.formats.values(), TOY], ids=lambda format: format.name)
def test_each_format_matches_the_cpu(format):
    weight, imatrix = data.generate_weights(19, 512), data.generate_imatrix(512)
    weight[3], weight[4] = 0, weight[4] * 1e-9
    expected = nq.quantize(weight, format, imatrix)
    w = nq.quantize(ForeignArray(weight), format, imatrix)
    assert (w.device, w.flushed_blocks) == ("cuda:0", expected.flushed_blocks)
    assert w.tobytes() == expected.tobytes()

    host = generate_random_qarray(format, 19, 768)
    w = host.to_device("cuda")
    assert w.tobytes() == host.tobytes()
    assert_same_bits(nq.dequantize(w).copy_to_host(), nq.dequantize(host))
    x = data.generate_activations(1, 768)
    assert_same_product(nq.matmul(x, w.T, act="float32"), nq.matmul(x, host.T, act="float32"))
    x = data.generate_activations(2, 768)  # on tensor cores
    assert_close_product(x @ w.T, x, nq.dequantize(host))


VIEWS = {
    "transposed": lambda a: a[0].T,
    "reversed": lambda a: a[0, ::-7, ::-1],
    "uneven rows": lambda a: a[:, 1:4],
    "vector": lambda a: a[1, :, 5],
    "empty": lambda a: a[0, :0],
}


@pytest.mark.parametrize(
    ("dtype", "view"), [*zip(DTYPES, VIEWS, strict=False), (np.float32, "empty")]
)
def test_any_dtype_and_strides_match_the_cpu(dtype, view):
    array = ForeignArray(generate_normal(2, 32, 32).astype(dtype), VIEWS[view])
    assert nq.quantize(array, "q8_0").tobytes() == nq.quantize(array.host, "q8_0").tobytes()
    np.testing.assert_allclose(
        *(nq.Imatrix(32).update(x).sums for x in (array, array.host)), rtol=1e-14
    )
    host = nq.quantize(generate_normal(3, 32), "q8_0")
    w = host.to_device("cuda")
    if array.host.ndim == 1:  # one token is rounded to 8 bits, as on the CPU
        assert_same_product((array @ w.T).copy_to_host(), array.host @ host.T)
    else:
        assert_close_product((array @ w.T).copy_to_host(), array.host, nq.dequantize(host))
    assert_same_bits(nq.dequantize(w, dtype).copy_to_host(), nq.dequantize(host, dtype))


def test_imatrix_matches_the_cpu_with_and_without_experts():
    x, indices = generate_normal(200, 40), np.random.default_rng(0).choice([0, 1, 3], (200, 2))
    np.testing.assert_allclose(
        *(nq.Imatrix(40).update(a).sums for a in (ForeignArray(x), x)), rtol=1e-14
    )
    actual = nq.Imatrix(40, 4).update(ForeignArray(x), ForeignArray(indices))
    expected = nq.Imatrix(40, 4).update(x, indices)
    np.testing.assert_allclose(actual.sums, expected.sums, rtol=1e-14)
    np.testing.assert_array_equal(actual.rows, expected.rows)


def test_experts_use_their_own_imatrix():
    weight, imatrix = generate_normal(3, 7, 64), np.exp(generate_normal(3, 64, scale=2))
    actual = nq.quantize(ForeignArray(weight), "q4_0", ForeignArray(imatrix))
    assert actual.tobytes() == nq.quantize(weight, "q4_0", imatrix).tobytes()


def test_non_finite_values_are_rejected_or_propagated():
    values = generate_normal(2, 9, 256)
    values[1, 4, 200] = np.nan
    with pytest.raises(ValueError, match="row 13, column 200 is not finite"):
        nq.quantize(ForeignArray(values), "q4_0")
    with pytest.raises(ValueError, match="row 13, column 200 is not finite"):
        nq.Imatrix(256).update(ForeignArray(values))
    y = values[1, 3:5] @ nq.quantize(generate_normal(3, 256), "q4_k").to_device("cuda").T
    assert np.isnan(y).tolist() == [[False] * 3, [True] * 3]


def test_chunked_transfers_preserve_bytes(monkeypatch):
    monkeypatch.setattr("nq.cuda.storage.STAGING_BYTES", 100)
    host = generate_random_qarray(nq.formats["q4_0"], 53, 64)
    assert host.to_device("cuda").to_device("cpu").tobytes() == host.tobytes()


@pytest.mark.parametrize(
    "scheme", [nq.Int8(), nq.Int8(symmetric=False)], ids=["symmetric", "affine"]
)
def test_int8_matches_the_cpu(scheme):
    array = ForeignArray(generate_normal(2, 5, 7) + 0.01, lambda a: a[:, 1:4])
    w, host = nq.quantize(array, scheme), nq.quantize(array.host, scheme)
    assert (w.device, w.format, w.tobytes()) == ("cuda:0", host.format, host.tobytes())
    assert_same_bits(nq.dequantize(w.T).copy_to_host(), nq.dequantize(host.T))
    assert_same_product(generate_normal(5, 7) @ w[1].T, generate_normal(5, 7) @ host[1].T)
    with pytest.raises(ValueError, match="not finite"):
        nq.quantize(ForeignArray(np.array([1, np.inf])), scheme)


def test_dense_weights_match_the_cpu():
    weight, x = ForeignArray(generate_normal(70, 3).astype(np.float16)), generate_normal(70)
    assert_same_product(
        nq.matmul(ForeignArray(x), weight).copy_to_host(), nq.matmul(x, weight.host)
    )


def test_shape_operations_and_requantizing_stay_on_the_device():
    host = nq.quantize(generate_normal(19, 64), "q5_0")
    w = host.to_device("cuda")
    for operation in (
        lambda a: a[np.array([18, 0, 0, 7])],
        lambda a: a[3:5, 32:],
        lambda a: nq.concatenate([a, a[:2]]),
        lambda a: nq.quantize(a, "q4_0"),
    ):
        result = operation(w)
        assert (result.device, result.tobytes()) == ("cuda:0", operation(host).tobytes())
