"""`nq.dequantize`: bit-exact decoding, rounding to each dtype, and the `out` argument."""

import gguf
import numpy as np
import pytest

import nq
from tests.support import (
    ACTIVATION_FORMATS,
    DTYPES,
    assert_same_bits,
    generate_normal,
    generate_random_blocks,
    generate_random_qarray,
    set_field,
)


@pytest.mark.every_isa
def test_decoding_is_bit_exact_with_ggml_before_and_after_a_product(weight_format, ggml):
    blocks = generate_random_blocks(weight_format, 161, 768)
    w, expected = (
        nq.QArray.frombuffer(blocks, weight_format, (161, 768)),
        ggml.dequantize(blocks, weight_format),
    )
    assert_same_bits(nq.dequantize(w), expected)
    w @ generate_normal(768)
    assert_same_bits(nq.dequantize(w), expected)
    assert w.tobytes() == blocks.tobytes()


@pytest.mark.parametrize("name", sorted(nq.formats.keys() - {"q1_0", "q2_0", *ACTIVATION_FORMATS}))
def test_decoding_is_bit_exact_with_gguf(name):
    format = nq.formats[name]
    blocks = generate_random_blocks(format, 19, 512, seed=1)
    expected = gguf.dequantize(blocks, gguf.GGMLQuantizationType(format.ggml_id))
    assert_same_bits(nq.dequantize(nq.QArray.frombuffer(blocks, format, (19, 512))), expected)


@pytest.mark.every_isa
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_float16_scale_decodes_and_rounds_as_in_numpy(dtype):
    format, scales = nq.formats["q8_0"], np.arange(65536, dtype=np.uint16)[:, None]
    blocks = set_field(generate_random_blocks(format, 65536, 32), format.scale, scales)
    with np.errstate(all="ignore"):
        scale_values, levels = scales.view(np.float16).astype(np.float32), blocks[:, 2:].view("i1")
        # Finite weights that overflow `dtype` saturate or raise: see test_overflow.py.
        levels[np.isfinite(scale_values) & np.isinf((scale_values * levels).astype(dtype))] = 1
        expected = (scale_values * levels).astype(dtype)
    actual = nq.dequantize(nq.QArray.frombuffer(blocks, format, (65536, 32)), dtype)
    is_number = ~np.isnan(expected)
    assert np.isnan(actual[~is_number]).all()
    assert_same_bits(actual[is_number], expected[is_number])


def test_every_bfloat16_round_trips_and_ties_round_to_even(tmp_path):
    bits = np.arange(65536, dtype=np.uint32)
    patterns, exact = bits.astype(np.uint16).view("bfloat16"), (bits << 16).view(np.float32)
    nq.save(tmp_path / "all.gguf", {"w": patterns[:, None]})
    assert_same_bits((loaded := nq.load(tmp_path / "all.gguf")["w"])[:, 0], patterns)
    np.testing.assert_array_equal(nq.matmul(loaded, np.ones(1, np.float32)), exact)
    blocks = np.ones(65536, [("d", "<u4"), ("qs", "i1", 256), ("bsums", "<i2", 16)])
    for low_bits, carry in (0, 0), (0x7FFF, 0), (0x8000, bits & 1), (0x8001, 1):
        blocks["d"] = bits << 16 | low_bits  # the scale, which Q8_K holds as a float32
        w = nq.QArray.frombuffer(blocks, "q8_k", (65536, 256))
        rounded = nq.dequantize(w, "bfloat16")[:, 0].view(np.uint16)
        is_number = ~np.isnan(blocks["d"].view(np.float32))
        expected = np.where(bits & 0x7FFF == 0x7F7F, bits, bits + carry)  # the maximum saturates
        np.testing.assert_array_equal(rounded[is_number], expected[is_number])
        assert (rounded[~is_number] & 0x7FFF > 0x7F80).all()  # still NaN


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4"])
def test_every_8_bit_scale_decodes_as_in_ggml(name, ggml):
    format = nq.formats[name]
    blocks = set_field(
        generate_random_blocks(format, 256, format.block_size),
        format.scale,
        np.arange(256)[:, None],
    )
    w = nq.QArray.frombuffer(blocks, format, (256, format.block_size))
    assert_same_bits(nq.dequantize(w), ggml.dequantize(blocks, format))


def test_activation_formats_match_ggml_structs():
    weight = generate_normal(5, 512)
    w = nq.quantize(weight, "q8_1")
    blocks = np.frombuffer(w.tobytes(), [("d", "<f2"), ("s", "<f2"), ("qs", "i1", 32)])
    scales = blocks["d"].astype(np.float32)
    assert_same_bits(nq.dequantize(w).reshape(-1, 32), scales[:, None] * blocks["qs"])
    np.testing.assert_array_equal(
        blocks["s"], (scales * blocks["qs"].sum(1, np.float32)).astype("f2")
    )
    w = nq.quantize(weight, "q8_k")
    blocks = np.frombuffer(w.tobytes(), [("d", "<f4"), ("qs", "i1", 256), ("bsums", "<i2", 16)])
    assert_same_bits(nq.dequantize(w).reshape(-1, 256), blocks["d"][:, None] * blocks["qs"])
    np.testing.assert_array_equal(blocks["bsums"], blocks["qs"].reshape(-1, 16, 16).sum(-1))


@pytest.mark.every_isa
@pytest.mark.parametrize("dtype", DTYPES[:3])
@pytest.mark.parametrize(
    ("name", "column_count"), [("q4_0", 32), ("q4_0", 96), ("q4_1", 608), ("q6_k", 512)]
)
def test_nontemporal_stores_handle_any_alignment_of_out(name, column_count, dtype, monkeypatch):
    monkeypatch.setattr("nq.cpu.storage.MIN_NONTEMPORAL_BYTES", 0)
    w = nq.quantize(generate_normal(19, column_count), name)
    for start in range(33):
        padded = np.full(w.size + 40, np.nan, dtype)
        out = nq.dequantize(w, out=padded[start : start + w.size].reshape(w.shape))
        assert_same_bits(out, nq.dequantize(w, dtype))
        assert np.isnan(padded).sum() == 40


def test_out_may_be_strided_and_sets_the_dtype():
    w = generate_random_qarray(nq.formats["q4_k"], 5, 256)
    buffer = np.full((5, 512), np.nan)
    assert nq.dequantize(w, out=buffer[:, ::2]).base is buffer
    np.testing.assert_array_equal(buffer[:, ::2], nq.dequantize(w))
    assert np.isnan(buffer[:, 1::2]).all()
    np.testing.assert_array_equal(nq.dequantize(w.T), nq.dequantize(w).T)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"dtype": np.int8}, TypeError, "not int8"),
        ({"dtype": ">f4"}, TypeError, "not >f4"),
        ({"out": np.empty((2, 64), np.float32)}, ValueError, r"shape \(2, 32\)"),
        ({"out": np.empty((2, 32)), "dtype": np.float32}, TypeError, "out must be float32"),
        ({"out": np.broadcast_to(np.float32(0), (2, 32))}, ValueError, "read-only"),
        ({"out": []}, TypeError, "NumPy array"),
    ],
)
def test_invalid_arguments_raise_descriptive_errors(arguments, error, message):
    with pytest.raises(error, match=message):
        nq.dequantize(nq.quantize(generate_normal(2, 32), "q8_0"), **arguments)
