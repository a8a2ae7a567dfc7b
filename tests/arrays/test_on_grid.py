"""Weights that a format can store exactly are stored exactly."""

import ml_dtypes
import numpy as np
import pytest

import nq
from nq.bench import data
from nq.bench.data import compute_relative_error
from nq.blocks.fields import Half, Integer, Single
from nq.cpu import storage
from tests.blocks.test_toy_format import TOY
from tests.support import fake_quantize, generate_normal, generate_random_blocks, set_field

IMATRIX = data.generate_imatrix(512)
INTEGER_FORMATS = [f for f in nq.formats.values() if isinstance(f.codes, Integer)]


def assert_exact_round_trip(weight, format):
    for imatrix in (None, IMATRIX):
        np.testing.assert_array_equal(fake_quantize(weight, format, imatrix), weight)


def make_integer_weights(low, high, dtype=np.float16, row_count=24):
    """Return integers from `low` to `high`, times a scale of `dtype` for each row."""
    rng = np.random.default_rng(0)
    scales = rng.uniform(0.002, 0.05, (row_count, 1)).astype(dtype).astype(np.float32)
    return rng.integers(low, high + 1, (row_count, 512)).astype(np.float32) * scales


def make_heavy_tailed_weights():
    """Return groups of very different magnitudes, so that some quantize to a constant or zero."""
    rng = np.random.default_rng(0)
    group_magnitudes = np.exp(1.5 * rng.standard_normal((16, 32))).repeat(16, 1)
    return (0.01 * rng.standard_t(2, (16, 512)) * group_magnitudes).clip(-50, 50).astype(np.float32)


def test_blocks_decoded_by_ggml_round_trip_exactly(weight_format, ggml):
    weight = np.vstack([data.generate_weights(16, 512), make_heavy_tailed_weights()])
    for imatrix in (None, IMATRIX):
        blocks = ggml.quantize(weight, weight_format, imatrix)
        assert_exact_round_trip(ggml.dequantize(blocks, weight_format), weight_format)


def test_requantizing_to_the_same_format_changes_no_value(format):
    for imatrix in (None, IMATRIX):
        assert_exact_round_trip(
            fake_quantize(data.generate_weights(19, 512), format, imatrix), format
        )


def test_arbitrary_codes_and_scales_of_either_sign_round_trip_exactly(format):
    rng, blocks = np.random.default_rng(0), generate_random_blocks(format, 19, 512)
    blocks = blocks.reshape(-1, format.block_bytes)
    for field in (format.scale, format.offset):
        if isinstance(field, Half | Single):
            values = rng.choice([-1, 1], (len(blocks), 1)) * rng.uniform(
                1e-4, 1e-2, (len(blocks), 1)
            )
            byte_count = field.width // 8
            blocks = set_field(
                blocks, field, values.astype(f"f{byte_count}").view(f"u{byte_count}")
            )
    if format.name == "nvfp4":
        blocks = set_field(blocks, format.scale, rng.integers(0, 0x7F, (len(blocks), 4)))
    if format.search.limits and isinstance(format.codes, Integer):
        levels = rng.integers(
            *format.search.limits, (len(blocks), format.block_size), endpoint=True
        )
        blocks = set_field(blocks, format.codes, levels if format.codes.signed else levels + 1)
    assert_exact_round_trip(nq.dequantize(nq.QArray.frombuffer(blocks, format, (19, 512))), format)


@pytest.mark.parametrize("format", INTEGER_FORMATS, ids=lambda format: format.name)
def test_integers_that_reach_neither_extreme_level_round_trip_exactly(format):
    levels = format.search.limits or format.codes.levels
    for low, high in (-1, 1), (0, 1), (-3, 2), (-3, 5), (-7, 7), (-100, 90):
        is_representable = (
            high - low <= max(levels)
            if format.offset
            else (min(levels) <= low and high <= max(levels))
        )
        if is_representable:
            # With a bfloat16 scale, the offset, a small multiple of it, is exact in float16.
            dtype = ml_dtypes.bfloat16 if format.offset else np.float16
            assert_exact_round_trip(make_integer_weights(low, high, dtype), format)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("name", ["q4_0", "q4_1", "iq4_nl", "q6_k", "q4_k"])
def test_rounded_grid_values_have_no_more_error_than_their_source_blocks(name, dtype):
    exact = fake_quantize(data.generate_weights(19, 512), name, IMATRIX)
    rounded = exact.astype(dtype).astype(np.float32)
    # The search with sub-scales stops within the rounding error, not at the optimum.
    max_error = compute_relative_error(exact, rounded) * (
        1.2 if nq.formats[name].subscales else 1.001
    )
    for imatrix in (None, IMATRIX):
        assert compute_relative_error(fake_quantize(rounded, name, imatrix), rounded) <= max_error


@pytest.mark.parametrize("name", ["q4_0", "q4_k", "q6_k", "q8_0"])
def test_int4_with_float32_scales_loses_only_the_scales_precision(name):
    weight = make_integer_weights(-7, 7, np.float32)
    assert compute_relative_error(fake_quantize(weight, name), weight) < 2.0**-10


@pytest.mark.every_isa
def test_scale_recovery_supports_a_custom_format():
    weight = fake_quantize(generate_normal(9, 512), TOY, IMATRIX)
    np.testing.assert_array_equal(fake_quantize(weight, TOY, IMATRIX), weight)


@pytest.mark.parametrize("order", "CF")
def test_blocks_are_recovered_independently(order, set_threads, monkeypatch):
    weight = make_integer_weights(-7, 7, row_count=150).reshape(-1, 32)
    is_on_grid = np.random.default_rng(0).random(len(weight)) < 0.5
    weight[~is_on_grid] = generate_normal(np.count_nonzero(~is_on_grid), 32)
    expected = nq.quantize(weight, "q4_0")
    np.testing.assert_array_equal(nq.dequantize(expected)[is_on_grid], weight[is_on_grid])
    off_grid = nq.quantize(weight[~is_on_grid], "q4_0")
    assert expected[np.flatnonzero(~is_on_grid)].tobytes() == off_grid.tobytes()
    set_threads(3)
    monkeypatch.setattr(storage, "RECOVERY_BATCH_WEIGHTS", 20_000)
    actual = nq.quantize(np.array(weight.reshape(150, 512), order=order), "q4_0")
    assert actual.tobytes() == expected.tobytes()


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_off_grid_weights_skip_scale_recovery(format, dtype, monkeypatch):
    calls = []
    monkeypatch.setattr(storage, "_recover_blocks", lambda *args: calls.append(args))
    weight = data.generate_weights(128, 2048).astype(dtype).astype(np.float32)
    weight[5] = 0
    nq.quantize(weight, format)
    assert not calls


@pytest.mark.parametrize("name", ["q4_0", "q4_k"])
def test_error_feedback_keeps_rows_on_the_grid_and_changes_no_other(name):
    covariance, off_grid = (
        nq.Covariance(512).update(data.generate_activations(2048, 512)),
        generate_normal(70, 512),
    )
    weight = off_grid.copy()
    weight[::3] = make_integer_weights(-7, 7)
    actual, expected = (
        nq.dequantize(nq.quantize(x, name, covariance=covariance)) for x in (weight, off_grid)
    )
    expected[::3] = weight[::3]
    np.testing.assert_array_equal(actual, expected)
