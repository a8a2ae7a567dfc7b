"""Per-tensor `nq.Int8`: calibration, rounding, products and argument validation."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nq
from tests.support import DTYPES, assert_same_bits, generate_normal


def get_codes(w):
    return np.frombuffer(w.tobytes(), np.int8).reshape(w.shape)


@pytest.mark.parametrize(
    ("x", "symmetric", "scale", "zero_point", "expected"),
    [
        ([-1.8, -1, 0, 0.5], False, 0.009019608, 71, [-128, -40, 71, 126]),
        ([-1.8, -1, 0, 0.5], True, 0.014173228, 0, [-127, -71, 0, 35]),
        ([2.0, 1, 2, 3, 4, 5], False, 0.019607844, -128, [-26, -77, -26, 25, 76, 127]),
        ([0.0, 0], False, 0.1, -128, [-128, -128]),
        ([0.0, 0], True, 0.1, 0, [0, 0]),
    ],
)
def test_results_match_burn_reference_values(x, symmetric, scale, zero_point, expected):
    w = nq.quantize(np.array(x, np.float32), nq.Int8(symmetric=symmetric))
    assert (w.format.scale, w.format.zero_point) == (np.float32(scale), zero_point)
    assert get_codes(w).tolist() == expected


@pytest.mark.every_isa
def test_explicit_parameters_clamp_and_ties_round_away_from_zero():
    x = np.array([0.25, -0.25, 0.75, 1.25, 0.24999999, 99, -99], np.float32)
    assert get_codes(nq.quantize(x, nq.Int8(scale=0.5))).tolist() == [1, -1, 2, 3, 0, 127, -127]
    assert get_codes(nq.quantize(x, nq.Int8(scale=0.5, zero_point=-1)))[[0, 2, 6]].tolist() == [
        -1,
        1,
        -128,
    ]


@pytest.mark.every_isa
@given(
    st.sampled_from(DTYPES), st.lists(st.integers(0, 20), max_size=3), st.booleans(), st.booleans()
)
def test_any_shape_follows_the_formula(dtype, shape, symmetric, transposed):
    x = np.asarray(generate_normal(*shape) + 0.01).astype(dtype)
    x = x.T if transposed else x
    w = nq.quantize(x, nq.Int8(symmetric))
    scale, zero_point = np.float32(w.format.scale), np.float32(w.format.zero_point)
    positions = (x.astype(np.float32) / scale + zero_point).astype(np.float64)
    expected = np.clip(np.trunc(positions + np.copysign(0.5, positions)), -128 + symmetric, 127)
    np.testing.assert_array_equal(get_codes(w), expected)
    assert_same_bits(
        nq.dequantize(w, dtype), np.asarray((get_codes(w) - zero_point) * scale).astype(dtype)
    )


@pytest.mark.parametrize("magnitude", [1e-44, 3e38])
@pytest.mark.parametrize("symmetric", [True, False])
def test_extreme_ranges_stay_finite(magnitude, symmetric):
    x = np.array([-magnitude, 0, magnitude], np.float32)
    np.testing.assert_allclose(
        nq.dequantize(nq.quantize(x, nq.Int8(symmetric))), x, rtol=0.02, atol=1e-43
    )


@pytest.mark.parametrize("symmetric", [True, False])
def test_matmul_contracts_either_axis(symmetric):
    w = nq.quantize(generate_normal(37, 50) + 0.02, nq.Int8(symmetric))
    dense, x, y = nq.dequantize(w, np.float64), generate_normal(5, 50), generate_normal(2, 3, 37)
    for actual, expected in (
        (x @ w.T, x @ dense.T),
        (w @ x.T, dense @ x.T),
        (y @ w, y @ dense),
        (w.T @ y[0, 0], y[0, 0] @ dense),
    ):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-8)


def test_bytes_and_pickles_keep_the_parameters():
    w = nq.quantize(generate_normal(3, 5), nq.Int8(symmetric=False)).T
    assert repr(w) == "QArray((5, 3), int8, 8 bits/weight, cpu)"
    for restored in (
        pickle.loads(pickle.dumps(w)),
        nq.QArray.frombuffer(w.tobytes(), w.format, (5, 3)),
    ):
        assert_same_bits(nq.dequantize(restored), nq.dequantize(w))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nq.Int8(scale=0), "scale must be positive"),
        (lambda: nq.Int8(scale=float("nan")), "scale must be positive"),
        (lambda: nq.Int8(zero_point=3), "needs a scale"),
        (lambda: nq.Int8(symmetric=False, scale=1), "needs a zero_point"),
        (lambda: nq.Int8(symmetric=True, scale=1, zero_point=3), "0 in a symmetric scheme"),
        (lambda: nq.Int8(scale=1, zero_point=128), "from -128 to 127"),
        (
            lambda: nq.quantize([[1, 2], [3, np.nan]], nq.Int8(scale=1)),
            "row 1, column 1 is not finite",
        ),
        (lambda: nq.quantize(generate_normal(4), nq.Int8(), np.ones(4)), "cannot use an imatrix"),
        (lambda: nq.QArray.frombuffer(bytes(4), nq.Int8(), 4), "need their scale"),
    ],
)
def test_invalid_arguments_raise_descriptive_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call()
