"""Weights whose ideal scale underflows the format's scale field."""

import numpy as np
import pytest

import nq
from nq.arrays.quantization_errors import ZeroedTensorError, check_not_zeroed
from nq.bench import data
from nq.bench.data import compute_relative_error
from nq.blocks.codes import Grid
from tests.support import fake_quantize, generate_normal


def get_smallest_step(format):
    """Return the smallest nonzero scale of a group: the weight of a level of 1."""
    subscale = (
        min(abs(level) for level in format.subscales.levels if level) if format.subscales else 1
    )
    return max(format.scale.min_positive, 2.0**-128) * subscale


@pytest.mark.parametrize("imatrix", [None, np.ones(512)], ids=["unweighted", "weighted"])
def test_small_weights_are_as_close_as_rounding_with_the_smallest_scale(format, imatrix):
    levels, step = np.array(format.search.limits or format.codes.levels), get_smallest_step(format)
    if format.search.limits:
        levels = np.arange(levels[0], levels[1] + 1)
    if format.offset:
        levels = levels - levels.max() // 2
    standard_deviation = (
        levels.max() / 2 if isinstance(format.codes, Grid) else levels.max() / 8 + 0.5
    )
    weight = generate_normal(16, 512, scale=step * standard_deviation).astype(np.float64)
    rounded = levels[np.abs(weight[..., None] / step - levels).argmin(-1)] * step
    # A codebook does not hold every combination of levels.
    max_error = (
        0.9
        if isinstance(format.codes, Grid)
        else 1.1 * compute_relative_error(rounded / step, weight / step)
    )
    decoded = fake_quantize(weight.astype(np.float32), format, imatrix).astype(np.float64)
    assert compute_relative_error(decoded / step, weight / step) < max_error


@pytest.mark.parametrize(
    ("name", "standard_deviation", "max_error"),
    [("nvfp4", 2e-3, 0.16), ("q5_k", 1e-5, 0.04), ("q6_k", 3e-5, 0.02), ("q8_0", 3e-6, 0.01)],
)
def test_subnormal_scales_neither_clip_nor_flush(name, standard_deviation, max_error):
    weight = generate_normal(16, 512, scale=standard_deviation)
    assert compute_relative_error(fake_quantize(weight, name), weight) < max_error


def test_flushed_blocks_counts_the_blocks_that_decode_to_zero(format):
    weight = generate_normal(4, 512, scale=1) * np.float32([[1], [0], [2.0**-12], [2.0**-9]])
    weight[2:] *= np.float32(get_smallest_step(format))
    quantized = nq.quantize(weight, format)
    assert not nq.dequantize(quantized)[1:].any()
    assert quantized.flushed_blocks == 2 * 512 // format.block_size


def test_error_feedback_uses_the_smallest_scale_and_counts_flushed_blocks():
    weight, covariance = (
        generate_normal(8, 512, scale=3e-6),
        nq.Covariance(512).update(generate_normal(2048, 512)),
    )
    weight[3] *= 1e-6
    quantized = nq.quantize(weight, "q4_k", covariance=covariance)
    assert compute_relative_error(nq.dequantize(quantized), weight) < 0.1
    assert quantized.flushed_blocks == 2
    with pytest.raises(ValueError, match="every weight would become 0"):
        nq.quantize(weight[3:4], "q4_k", covariance=covariance)


@pytest.mark.parametrize("format", ["nvfp4", "q4_k", nq.Int8(scale=1)], ids=str)
def test_tensor_that_quantizes_to_all_zeros_raises(format):
    weight = generate_normal(3, 256, scale=1e-10)
    weight[0] = 0
    with pytest.raises(ValueError, match=r"^up: every weight would become 0: .*scale"):
        nq.quantize(weight, format, name="up")
    assert not fake_quantize(weight[:1], format).any()
    weight[2, 255] = 1
    assert fake_quantize(weight, format)[2, 255] == pytest.approx(1, rel=0.1)


def test_check_not_zeroed_raises_only_if_all_parts_are_zero():
    zeros, nonzero = (
        nq.quantize(x, "q4_0") for x in (np.zeros((2, 32), "f4"), data.generate_weights(2, 32))
    )
    flushed = nq.quantize(np.zeros((2, 32), "f4"), "q4_0")
    flushed.flushed_blocks = 2
    for parts in [flushed, nonzero], [nonzero, flushed], [zeros, zeros], []:
        assert list(check_not_zeroed(parts)) == parts
    with pytest.raises(ZeroedTensorError, match="scale of q4_0"):
        list(check_not_zeroed([zeros, flushed, zeros]))


@pytest.mark.parametrize("symmetric", [True, False])
def test_int8_keeps_subnormal_weights(symmetric):
    weight = np.float32([-7, 0, 3, 100]) * np.float32(2.0**-149)
    np.testing.assert_array_equal(fake_quantize(weight, nq.Int8(symmetric)), weight)


@pytest.mark.parametrize("format", ["q8_0", nq.Int8()], ids=str)
def test_float64_tensor_below_float32s_range_is_rejected(format):
    weight = np.zeros((3, 32))
    assert not nq.dequantize(nq.quantize(weight, format)).any()
    weight[1, 5] = 1e-300
    with pytest.raises(ValueError, match="too small for float32"):
        nq.quantize(weight, format)
    weight[2, 0] = 1
    assert nq.dequantize(nq.quantize(weight, format))[2, 0] == pytest.approx(1, 1e-3)
