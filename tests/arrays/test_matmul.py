"""`nq.matmul` and the `@` operator on the CPU, for quantized and dense weights."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nq
from nq.bench import data
from nq.bench.data import compute_relative_error
from nq.blocks.fields import Half, Minifloat, PowerOfTwo, Single
from tests.support import DTYPES, generate_normal, generate_random_qarray, set_field

UNIT_SCALE_BITS = {Half: 0x3C00, Single: 0x3F800000, PowerOfTwo: 128, Minifloat: 0x40}
TOLERANCE = {"int8": 0.015, "float32": 2e-6}


def assert_close_to_dense(y, x, w, act="int8"):
    """Bound each element's error relative to the norms of its activation and weight rows."""
    x, dense = x.astype(np.float64), nq.dequantize(w, np.float64)
    norm_products = np.linalg.norm(x, axis=-1)[..., None] * np.linalg.norm(dense, axis=-1)
    assert y.dtype == np.float32
    assert y.shape == norm_products.shape
    assert (
        np.abs(y - x @ dense.T) <= 5 * TOLERANCE[act] * norm_products / np.sqrt(x.shape[-1])
    ).all()


@pytest.mark.parametrize("act", TOLERANCE)
def test_every_element_is_written_at_any_size(format, act):
    for row_count in (1, 4, 33, 96):
        w = generate_random_qarray(format, row_count, 768, seed=row_count)
        for token_count in (0, 1, 3, 17, 131):
            x = generate_normal(token_count, 768, seed=token_count)
            padded_out = np.full((token_count + 2, row_count), np.nan, np.float32)
            assert_close_to_dense(nq.matmul(x, w.T, act=act, out=padded_out[1:-1]), x, w, act)
            assert np.isnan(padded_out[[0, -1]]).all()


@pytest.mark.every_isa
@pytest.mark.parametrize("act", TOLERANCE)
@given(
    st.sampled_from(["q4_0", "q4_k"]), st.integers(1, 200), st.integers(1, 3), st.integers(1, 140)
)
def test_any_shape_matches_dense_product(act, name, row_count, block_count, token_count):
    column_count = block_count * nq.formats[name].block_size
    w = generate_random_qarray(nq.formats[name], row_count, column_count)
    x = generate_normal(token_count, column_count)
    assert_close_to_dense(nq.matmul(x, w.T, act=act), x, w, act)


@pytest.mark.every_isa
@pytest.mark.parametrize("token_count", [1, 131])
def test_extreme_codes_do_not_saturate(format, token_count):
    """With unit scales and activations of +-127 every term is exact, and sums fit float32."""
    encoded_rows = []
    for codes in (0x00, 0xFF, 0x80, 0x7F):
        for subscale_bits in (0x00, 0xFF, 0x80, 0x7F):
            block = np.zeros(format.block_bytes, np.uint8)
            for field in format.fields:
                value = UNIT_SCALE_BITS.get(
                    type(field), codes if field is format.codes else subscale_bits
                )
                block = set_field(block, field, np.full(field.count, value))
            encoded_rows.append(np.tile(block, 256 // format.block_size))
    w = nq.QArray.frombuffer(np.array(encoded_rows), format, (16, 256))
    for sign in (127, -127):
        x = np.full((token_count, 256), sign, np.float32)
        np.testing.assert_allclose(x @ w.T, x @ nq.dequantize(w).astype(float).T, rtol=3e-7)


@pytest.mark.parametrize("token_count", [1, 17])
def test_ggml_multiplies_nq_blocks_with_similar_error(weight_format, token_count, ggml):
    w = nq.quantize(data.generate_weights(256, 1024), weight_format)
    x = data.generate_activations(token_count, 1024)
    reference = x @ nq.dequantize(w, np.float64).T
    for matmul in ggml.create_matmuls(
        data.get_block_bytes(w), weight_format.ggml_id, x, thread_count=1
    ):
        ggml_error = compute_relative_error(matmul.compute_output(), reference)
        assert ggml_error < 0.05
        assert compute_relative_error(x @ w.T, reference) <= 1.1 * ggml_error


def test_large_and_tiny_activations_do_not_overflow(format):
    w = nq.quantize(generate_normal(20, 256), format)
    x = np.stack([np.full(256, value, np.float32) for value in (2100, 1, 0, 1e-25, 1e30)])
    x[1, 5] = 1e7
    assert_close_to_dense(x @ w.T, x, w)


@pytest.mark.every_isa
@pytest.mark.parametrize("act", TOLERANCE)
def test_non_finite_activation_affects_only_its_row(act):
    w, x = nq.quantize(generate_normal(20, 512), "q4_k"), generate_normal(3, 512)
    x[0, 300], x[2, 7] = np.nan, np.inf
    y = nq.matmul(x, w.T, act=act)
    assert not np.isfinite(y[[0, 2]]).any()
    assert_close_to_dense(y[1], x[1], w, act)


@pytest.mark.parametrize("dtype", [*DTYPES, ">f4"])
@pytest.mark.parametrize("act", TOLERANCE)
def test_activations_may_have_any_dtype_and_strides(dtype, act):
    w, x = nq.quantize(generate_normal(20, 64), "q4_0"), generate_normal(3, 2, 128).astype(dtype)
    for view in (x[..., :64].copy(), x[..., ::2], x[::-1, :, 64:].swapaxes(0, 1), x[0, 0, :64]):
        expected = nq.matmul(np.array(view, np.float32, order="C"), w.T, act=act)
        np.testing.assert_array_equal(nq.matmul(view, w.T, act=act), expected)


@pytest.mark.every_isa
@given(
    st.sampled_from(DTYPES),
    st.sampled_from("CF"),
    st.integers(1, 120),
    st.integers(0, 70),
    st.integers(0, 9),
)
def test_dense_weights_of_any_shape_match_numpy(dtype, order, row_count, column_count, token_count):
    weight = generate_normal(row_count, column_count).astype(dtype, order=order)
    x = generate_normal(1, token_count, column_count, seed=1)
    reference = x @ weight.astype(np.float64).T
    np.testing.assert_allclose(nq.matmul(x, weight.T, act="float32"), reference, rtol=0, atol=1e-8)
    if weight.dtype.name == "bfloat16":  # the default `act` may round activations to bfloat16
        x = x.astype(dtype).astype(np.float32)
        reference = x @ weight.astype(np.float64).T
    np.testing.assert_allclose(nq.matmul(x, weight.T), reference, rtol=0, atol=1e-8)


@pytest.mark.parametrize("view", [lambda w: w, lambda w: w.T, lambda w: w[::-1, ::2]])
def test_large_dense_weight_may_be_either_operand(view):
    weight = view(generate_normal(701, 1900).astype(np.float16))
    x = generate_normal(200, weight.shape[1], seed=1)
    expected = x @ weight.astype(np.float64).T
    np.testing.assert_allclose(nq.matmul(x, weight.T), expected, rtol=0, atol=2e-7)
    np.testing.assert_allclose(nq.matmul(weight, x.T), expected.T, rtol=0, atol=2e-7)
    np.testing.assert_allclose(nq.matmul(weight, x[0]), expected[0], rtol=0, atol=2e-7)


@pytest.mark.parametrize(("act", "tolerance"), [("int8", 0.003), ("float32", 2e-6)])
def test_activations_are_rounded_to_bfloat16_only_if_act_allows(act, tolerance):
    weight, x = generate_normal(23, 301).astype("bfloat16"), generate_normal(19, 301, seed=1)
    assert (
        compute_relative_error(nq.matmul(x, weight.T, act=act), x @ weight.astype(np.float64).T)
        < tolerance
    )


def test_float32_weight_is_not_rounded_to_activation_dtype():
    weight, x = generate_normal(64, 512), generate_normal(80, 512).astype("bfloat16")
    for y in nq.matmul(x, weight.T), nq.matmul(x, weight.T.copy()):
        assert compute_relative_error(y, x.astype(np.float64) @ weight.T) < 2e-6


def test_zero_columns_produce_zero_output():
    out = np.full((1, 3, 5), 7, np.float32)
    assert not nq.matmul(np.zeros((1, 3, 0), ">f4"), generate_normal(0, 5), out=out).any()
    assert not nq.gather_matmul(
        generate_normal(1, 0), generate_normal(2, 5, 0), [[0, 1, 1]], out=out + 7
    ).any()


def test_weight_may_be_left_operand():
    w, v = nq.quantize(generate_normal(20, 64), "q8_0"), generate_normal(2, 64, 3)
    np.testing.assert_array_equal(w @ v[0, :, 0], v[0, :, 0] @ w.T)
    np.testing.assert_array_equal(w @ v, (v.swapaxes(1, 2) @ w.T).swapaxes(1, 2))
    out = np.empty((20, 3), np.float32)
    assert nq.matmul(w, v[1], out=out) is out
    np.testing.assert_array_equal(out, w @ v[1])


def test_out_may_overlap_batch_larger_than_scratch(set_threads):
    w, x = nq.quantize(generate_normal(256, 256), "q8_0"), generate_normal(20_000, 256)
    expected = x @ w.T
    assert_close_to_dense(expected, x, w)
    set_threads(3)
    np.testing.assert_array_equal(nq.matmul(x[:-7], w.T, out=x[7:]), expected[:-7])


def test_chunked_batch_matches_unchunked(monkeypatch):
    experts, x = nq.quantize(generate_normal(2, 19, 64), "q4_0"), generate_normal(301, 64)
    indices = np.random.default_rng(0).integers(0, 2, (301, 2))
    expected = x @ experts[0].T, nq.gather_matmul(x, experts, indices)
    for module in ("matmul", "gather_matmul"):
        monkeypatch.setattr(f"nq.arrays.{module}.PRODUCT_ELEMENTS", 50 * 64)
    np.testing.assert_array_equal(x @ experts[0].T, expected[0])
    np.testing.assert_array_equal(nq.gather_matmul(x, experts, indices), expected[1])


def test_weight_without_rows_produces_empty_output():
    assert (generate_normal(3, 32) @ nq.quantize(generate_normal(0, 32), "q8_0").T).shape == (3, 0)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda w: generate_normal(2, 32) @ w.T,
            ValueError,
            r"\(2, 32\) do not match .* 64 columns",
        ),
        (lambda w: w @ generate_normal(3, 64), ValueError, r"write x @ w\.T"),
        (lambda w: generate_normal(2, 4) @ w, ValueError, "last axis"),
        (lambda w: w.T @ generate_normal(4), ValueError, "last axis"),
        (lambda w: w @ w.T, TypeError, "nq.dequantize"),
        (lambda w: np.ones(64, int) @ w.T, TypeError, "not int64"),
        (lambda w: nq.matmul(generate_normal(64), w.T, act="int4"), ValueError, "act must be"),
        (
            lambda w: nq.matmul(generate_normal(64), w.T, out=np.empty(4)),
            TypeError,
            "out must be float32",
        ),
        (
            lambda w: nq.matmul(generate_normal(64), w.T, out=generate_normal(5)),
            ValueError,
            r"shape \(4,\)",
        ),
        (lambda w: nq.matmul(generate_normal(64), generate_normal(64)), ValueError, r"\(out, in\)"),
        (
            lambda w: generate_normal(32) @ nq.quantize(generate_normal(2, 3, 32), "q8_0").T,
            ValueError,
            r"\(out, in\)",
        ),
    ],
)
def test_invalid_arguments_raise_descriptive_errors(call, error, message):
    with pytest.raises(error, match=message):
        call(nq.quantize(generate_normal(4, 64), "q8_0"))
