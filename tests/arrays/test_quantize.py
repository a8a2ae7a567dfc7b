"""`nq.quantize` with block formats: error against ggml, edge values, input layouts and errors."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nq
from nq.bench import data
from nq.bench.data import compute_relative_error
from nq.blocks.codes import Grid
from nq.core import row_chunks
from tests.support import DTYPES, fake_quantize, generate_normal, measure_peak_memory


def assert_no_worse_than_ggml(ggml, weight, format, imatrix):
    nq_decoded = ggml.dequantize(data.get_block_bytes(nq.quantize(weight, format, imatrix)), format)
    ggml_decoded = ggml.dequantize(ggml.quantize(weight, format, imatrix), format)
    assert compute_relative_error(nq_decoded, weight, imatrix) <= compute_relative_error(
        ggml_decoded, weight, imatrix
    )


@pytest.mark.parametrize("weighted", [True, False])
def test_error_is_no_higher_than_ggmls_on_real_weights(weight_format, weighted, ggml, gpt2_layers):
    for weight, imatrix in gpt2_layers:
        assert_no_worse_than_ggml(ggml, weight, weight_format, imatrix if weighted else None)


@pytest.mark.parametrize(
    "imatrix", [None, np.ones(1024), data.generate_imatrix(1024)], ids=["none", "flat", "outliers"]
)
def test_error_is_no_higher_than_ggmls_on_generated_weights(weight_format, imatrix, ggml):
    assert_no_worse_than_ggml(ggml, data.generate_weights(32, 1024), weight_format, imatrix)


def test_imatrix_lowers_the_weighted_error(format):
    weight, imatrix = data.generate_weights(32, 1024), data.generate_imatrix(1024)
    errors = [
        compute_relative_error(fake_quantize(weight, format, column_weights), weight, imatrix)
        for column_weights in (imatrix, None)
    ]
    assert errors[0] < errors[1]


@pytest.mark.parametrize("name", ["q8_1", "q8_k"])
def test_activation_formats_have_lower_error_than_round_to_nearest(name):
    weight = data.generate_weights(32, 1024)
    blocks = weight.reshape(-1, nq.formats[name].block_size)
    scales = np.abs(blocks).max(1, keepdims=True) / 127
    assert compute_relative_error(fake_quantize(weight, name), weight) < compute_relative_error(
        np.rint(blocks / scales) * scales, blocks
    )


@pytest.mark.parametrize("name", ["tq1_0", "tq2_0", "q2_0"])
@pytest.mark.parametrize(
    "imatrix", [None, data.generate_imatrix(512)], ids=["unweighted", "weighted"]
)
def test_ternary_weights_round_trip_exactly(name, imatrix):
    rng = np.random.default_rng(0)
    scales = rng.lognormal(-3, 2, (200, 1)).astype(np.float16).astype(np.float32)
    weight = rng.integers(-1, 2, (200, 512)) * scales
    np.testing.assert_array_equal(fake_quantize(weight, name, imatrix), weight)


@pytest.mark.parametrize("source_format", ["q6_k", nq.Int8()], ids=str)
@pytest.mark.parametrize("target_format", ["q4_0", nq.Int8(symmetric=False)], ids=str)
def test_requantizing_streams_by_rows(source_format, target_format):
    w = nq.quantize(np.resize(generate_normal(99_991), (2, 2048, 2048)), source_format)
    expected = nq.quantize(nq.dequantize(w), target_format)
    assert nq.quantize(w, target_format).tobytes() == expected.tobytes()
    assert measure_peak_memory(lambda: nq.quantize(w, target_format)) < expected.nbytes + (10 << 20)


def test_each_expert_uses_its_own_imatrix_or_none_without_samples():
    weight, stats = generate_normal(3, 5, 256), nq.Imatrix(256, experts=3)
    stats.update(data.generate_activations(8, 256), np.array([[0], [2]] * 4))
    imatrices = stats.values()[0], None, stats.values()[2]
    expected = [
        nq.quantize(w, "q4_k", imatrix).tobytes()
        for w, imatrix in zip(weight, imatrices, strict=True)
    ]
    assert nq.quantize(weight, "q4_k", stats).tobytes() == b"".join(expected)


def test_expert_imatrix_may_be_c_or_fortran_ordered():
    weight, imatrix = generate_normal(3, 4, 32), np.exp(generate_normal(3, 32, scale=3))
    expected = nq.quantize(weight, "q4_0", imatrix).tobytes()
    assert nq.quantize(weight, "q4_0", np.asfortranarray(imatrix)).tobytes() == expected


@pytest.mark.parametrize("imatrix", [None, np.ones(512)], ids=["unweighted", "weighted"])
def test_zero_blocks_decode_to_zero_and_constant_ones_stay_close(format, imatrix):
    weight = generate_normal(7, 512)
    weight[0], weight[1, :256], weight[2, 16:32], weight[3] = 0, 0, 0, -0.0
    weight[4], weight[5] = 0.25, -0.25
    decoded = fake_quantize(weight, format, imatrix)
    assert np.isfinite(decoded).all()
    assert not decoded[[0, 3]].any()
    assert not decoded[1, :256].any()
    if isinstance(format.codes, Grid):  # a codebook need not have a constant entry
        assert compute_relative_error(decoded[4:6], weight[4:6]) < compute_relative_error(
            decoded[6], weight[6]
        )
    else:
        np.testing.assert_allclose(decoded[4:6], weight[4:6], rtol=0.01)


@pytest.mark.parametrize("imatrix_scale", [None, 1e-20, 1, 1e20])
def test_error_of_tiny_weights_is_at_most_that_of_zeroing_them(format, imatrix_scale):
    powers = 10.0 ** np.arange(-45, 1)[:, None]
    tiny = (generate_normal(46, 512) * powers).astype(np.float32)
    mixed = np.where(np.arange(512) // 32 % 2, tiny, generate_normal(46, 512, seed=1))
    imatrix = imatrix_scale and data.generate_imatrix(512).astype(np.float64) * imatrix_scale
    for weight in (tiny, mixed):
        error = np.square(fake_quantize(weight, format, imatrix) - weight.astype(np.float64))
        column_weights = 1 if imatrix is None else imatrix
        assert (
            (error * column_weights).sum(1)
            <= (np.square(weight, dtype=float) * column_weights).sum(1)
        ).all()
    flushed_row_count = 7 if format.name in ("mxfp4", "q8_k") else 30  # 8-bit exponents
    assert not fake_quantize(tiny, format, imatrix)[:flushed_row_count].any()


@pytest.mark.parametrize("imatrix_scale", [1e-20, 1e20])
def test_rescaling_the_imatrix_does_not_change_quality(format, imatrix_scale):
    weight, imatrix = generate_normal(16, 512), data.generate_imatrix(512)
    scaled = fake_quantize(weight, format, imatrix * np.float32(imatrix_scale))
    expected = compute_relative_error(fake_quantize(weight, format, imatrix), weight, imatrix)
    assert compute_relative_error(scaled, weight, imatrix) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("unused_columns", [slice(512, 1536), slice(32, 64), slice(None)])
def test_columns_without_importance_are_fitted_unweighted(format, unused_columns):
    weight, imatrix = generate_normal(64, 2048), np.ones(2048)
    imatrix[unused_columns] = 0
    errors = [
        compute_relative_error(
            fake_quantize(weight, format, m)[:, unused_columns], weight[:, unused_columns]
        )
        for m in (imatrix, None)
    ]
    assert errors[0] <= 1.1 * errors[1]


def test_blocks_too_small_for_a_scale_are_counted():
    weight = generate_normal(3, 96)
    weight[0, :32], weight[1, 32:64], weight[2, 64:] = 2e-8, 0, -1e-9
    w = nq.quantize(weight, "q8_0")
    assert w.flushed_blocks == 2
    assert not nq.dequantize(w)[0, :32].any()


# Other instruction sets compile the weighted kernels anyway, to compare their bytes.
@pytest.mark.parametrize(
    "imatrix",
    [None, pytest.param(data.generate_imatrix(512), marks=pytest.mark.every_isa)],
    ids=["unweighted", "weighted"],
)
@pytest.mark.parametrize(
    ("value", "cause"), [(np.nan, "not finite"), (-np.inf, "not finite"), (1e30, "too large")]
)
def test_unrepresentable_weight_error_reports_row_and_column(format, value, cause, imatrix):
    weight = generate_normal(40, 512)
    weight[37, 300] = value
    with pytest.raises(ValueError, match=f"^up: weight .* at row 37, column 300 is {cause}"):
        nq.quantize(weight, format, imatrix, name="up")


@pytest.mark.parametrize(
    ("format", "value"),
    [
        ("q4_0", 6e5),
        ("q8_0", 9e6),
        ("q4_k", -5e6),
        ("q6_k", 3e8),
        ("q4_1", -7e4),
        ("nvfp4", 5e3),
        ("q1_0", 1e7),
        ("iq2_xs", 2e7),
    ],
)
def test_scale_overflow_raises_instead_of_clamping(format, value):
    weight = generate_normal(2, 256)
    weight[1, 7] = value
    with pytest.raises(
        ValueError, match=f"row 1, column 7 is too large for the scales of {format}"
    ):
        nq.quantize(weight, format)


def test_overflow_error_reports_the_weight_that_causes_it():
    weight = generate_normal(4, 64)
    weight[0, 0], weight[3, 2], weight[3, 40] = 5e5, 4e5, -7e4
    with pytest.raises(ValueError, match="-70000 at row 3, column 40"):
        nq.quantize(weight, "q4_1")


@pytest.mark.parametrize("name", ["q4_k", "q5_k"])
def test_affine_k_formats_fit_ternary_weights(name):
    weight = np.random.default_rng(0).integers(-1, 2, (8, 512)) * 0.02
    assert compute_relative_error(fake_quantize(weight, name), weight) < 0.003


def test_weights_above_float16_range_have_no_float16_intermediate():
    weight = np.full((1, 256), 1e5, ml_dtypes.bfloat16)
    np.testing.assert_allclose(fake_quantize(weight, "q4_0"), weight.astype(np.float32), rtol=1e-3)
    with pytest.raises(ValueError, match=r"1e\+300 at row 0, column 0 is too large"):
        nq.quantize(np.full((1, 32), 1e300), "q8_0")


@pytest.mark.every_isa
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("order", "CF")
def test_every_dtype_gives_the_bytes_of_its_float32_values(dtype, order):
    weight = (generate_normal(21, 256) * 10.0 ** np.linspace(-4, 4, 21)[:, None]).astype(
        dtype, order=order
    )
    expected = nq.quantize(weight.astype(np.float32, order="C"), "q8_0").tobytes()
    assert nq.quantize(weight, "q8_0").tobytes() == expected


VIEWS = {
    "transposed": lambda w: w.T,
    "rows": lambda w: w[2:4],
    "alternate columns": lambda w: w[:, ::2],
    "reversed rows": lambda w: w[::-1],
    "reversed columns": lambda w: w[:, ::-1],
    "broadcast rows": lambda w: np.broadcast_to(w[0], (5, 512)),
    "broadcast columns": lambda w: np.broadcast_to(w[:, :1], (256, 256)),
    "big-endian": lambda w: w.astype(">f4"),
    "misaligned": lambda w: np.frombuffer(b"\0" + w.tobytes(), "f4", offset=1).reshape(w.shape),
    "swapped stack": lambda w: w.reshape(4, 64, 512).swapaxes(0, 1),
    "vector": lambda w: w[:, 3],
    "no rows": lambda w: w[:0],
}


@pytest.mark.parametrize("view", VIEWS)
def test_any_view_gives_the_bytes_of_a_contiguous_copy(format, view, monkeypatch):
    weight = VIEWS[view](generate_normal(256, 512))
    expected = nq.quantize(np.array(weight, np.float32, order="C"), format)
    monkeypatch.setattr(row_chunks, "COPY_ELEMENTS", 1500)
    monkeypatch.setattr(row_chunks, "VIEW_ELEMENTS", 20_000)
    actual = nq.quantize(weight, format)
    assert (actual.shape, actual.tobytes()) == (weight.shape, expected.tobytes())


def test_bytes_do_not_depend_on_thread_count(format, set_threads):
    weight, imatrix, results = generate_normal(100, 4096), data.generate_imatrix(4096), set()
    for thread_count in (1, 2, 5):
        set_threads(thread_count)
        results.add(nq.quantize(weight, format, imatrix).tobytes())
    assert len(results) == 1


@pytest.mark.parametrize("view", [lambda w: w, lambda w: w.T, lambda w: w[:, ::2]])
def test_mapped_file_is_converted_in_chunks(view, tmp_path):
    np.resize(generate_normal(999).astype(np.float16), (4096, 4096)).tofile(tmp_path / "weight")
    weight = view(np.memmap(tmp_path / "weight", np.float16, "r", shape=(4096, 4096)))
    output_bytes = weight.size * 18 // 32
    assert measure_peak_memory(lambda: nq.quantize(weight, "q4_0")) < output_bytes + (5 << 20)


@given(
    st.sampled_from(list(nq.formats)), st.integers(1, 40), st.integers(1, 3), st.integers(0, 2**32)
)
def test_rows_are_quantized_independently(name, row_count, block_count, seed):
    weight = generate_normal(row_count, block_count * nq.formats[name].block_size, seed=seed)
    assert nq.quantize(weight, name).tobytes() == b"".join(
        nq.quantize(row, name).tobytes() for row in weight
    )


@pytest.mark.parametrize(
    ("weight", "format", "imatrix", "error", "message"),
    [
        (
            generate_normal(4, 576),
            "Q4_K",
            None,
            ValueError,
            r"q4_k needs .* 256, but the shape is \(4, 576\)",
        ),
        (generate_normal(4, 0), "q4_0", None, ValueError, "positive multiple"),
        (np.float32(1), "q4_0", None, ValueError, r"shape is \(\)"),
        (
            generate_normal(4, 32),
            "q9_9",
            None,
            ValueError,
            "unknown format 'q9_9'; choose from q4_0",
        ),
        (generate_normal(4, 32), 4, None, TypeError, "format must be a name"),
        (np.ones((4, 32), int), "q4_0", None, TypeError, "weight must be float64, .* not int64"),
        (
            generate_normal(4, 32),
            "q4_0",
            np.ones(64),
            ValueError,
            r"imatrix of shape \(32,\).* not \(64,\)",
        ),
        (generate_normal(4, 32), "q4_0", nq.Imatrix(32, 4), ValueError, r"not \(4, 32\)"),
        (generate_normal(4, 32), "q4_0", -np.ones(32), ValueError, "column 0 holds -1"),
        (generate_normal(4, 32), "q4_0", [1] * 31 + [np.nan], ValueError, "column 31 holds nan"),
        (generate_normal(4, 32), "q4_0", "imatrix.gguf", TypeError, "imatrix must be an Imatrix"),
    ],
)
def test_invalid_arguments_raise_descriptive_errors(weight, format, imatrix, error, message):
    with pytest.raises(error, match=message):
        nq.quantize(weight, format, imatrix)
