"""The best effort on weights that lie on a grid, on massive tokens, and beside float tensors."""

import ml_dtypes
import numpy as np
import pytest

import nq
from nq import models
from nq.models.calibration.grid_detection import is_on_grid
from nq.models.planning import knapsack
from tests.models.tiny_models import build_gguf_model, generate_text, save_gguf_model
from tests.support import fake_quantize, generate_normal

TEXTS, HELD_OUT = [generate_text(1000)], [generate_text(600, seed=1)]
SETTINGS = {"context_length": 64}


@pytest.fixture(autouse=True)
def limit_work(monkeypatch, set_threads):
    monkeypatch.setattr(knapsack, "CANDIDATE_TYPES", ("q4_0", "q4_k", "q8_0"))
    set_threads(1)


def quantize_file(source, effort="best", **options):
    output = source.with_name(f"{effort}.gguf")
    options |= {"effort": effort, "calibration": TEXTS, "overwrite": True}
    models.quantize_model(source, output, **options)
    return output


def measure_divergence(source, effort="best", **options):
    output = quantize_file(source, effort, **options)
    return models.evaluate([output], HELD_OUT, reference=source)[0][0].kl_divergence


def round_to_int4(weight):
    """Symmetric codes from -7 to 7, with a float16 scale for each row."""
    scales = (abs(weight).max(1, keepdims=True) / 7).astype(np.float16).astype(np.float32)
    return np.rint(weight / scales) * scales


def round_to_ternary(weight):
    scale = np.float32(np.float16(abs(weight).mean()))
    return np.rint(weight / scale).clip(-1, 1) * scale


def decode_q4_0(weight):
    return fake_quantize(weight, "q4_0")


def save_rounded_model(path, round_weight, pattern="", **options):
    """Apply `round_weight` to the matrices whose names contain `pattern`, and return those."""
    tensors, _ = build_gguf_model(**options)
    rounded = {k: round_weight(w) for k, w in tensors.items() if w.ndim == 2 and pattern in k}
    save_gguf_model(path, tensors=rounded, settings=SETTINGS, **options)
    return rounded


@pytest.mark.parametrize("round_weight", [round_to_int4, round_to_ternary, decode_q4_0])
@pytest.mark.parametrize("pattern", ["", "ffn_up"])
def test_weights_on_the_grid_are_kept_exactly(round_weight, pattern, tmp_path):
    expected = save_rounded_model(source := tmp_path / "in.gguf", round_weight, pattern)
    result = nq.load(output := quantize_file(source, recipe="q4_0", pure=True))
    for name, weight in expected.items():
        np.testing.assert_array_equal(nq.dequantize(result[name]), weight, name)
    rescaled_names = models.read_weight_scales(output).keys()
    assert ("blk.0.attn_v.weight" in rescaled_names) == bool(pattern)
    assert not [name for name in rescaled_names if "ffn" in name]


@pytest.mark.parametrize("hidden_size", [64, 256])
def test_size_of_the_exact_file_gives_exact_weights(hidden_size, tmp_path):
    expected = save_rounded_model(
        source := tmp_path / "in.gguf", decode_q4_0, hidden_size=hidden_size, block_count=1
    )
    size = models.plan_model(source, "q4_0", pure=True).size
    result = nq.load(output := quantize_file(source, size=size))
    assert output.stat().st_size <= size
    for name, weight in expected.items():
        np.testing.assert_array_equal(nq.dequantize(result[name]), weight, name)


def test_grid_weights_stored_in_bfloat16_stay_on_the_grid(tmp_path):
    def round_weight(weight):
        return decode_q4_0(weight).astype(ml_dtypes.bfloat16)

    expected = save_rounded_model(source := tmp_path / "in.gguf", round_weight, "blk")
    result = nq.load(quantize_file(source, recipe="q4_0", pure=True))
    for name, weight in expected.items():
        np.testing.assert_allclose(nq.dequantize(result[name]), np.float32(weight), 0.01, 0, name)


@pytest.mark.parametrize("format", ["q4_0", "q4_k", "q8_0"])
def test_outliers_and_sparsity_are_not_detected_as_a_grid(format, tmp_path):
    rng = np.random.default_rng(0)
    weight = generate_normal(64, 256)
    matrices = {
        "normal": weight,
        "bfloat16": weight.astype(ml_dtypes.bfloat16),
        "uniform": rng.uniform(-1, 1, weight.shape).astype(np.float32),
        "outliers": weight * np.where(np.arange(256) % 32, 1, 1000).astype(np.float32),
        "sparse": weight * (rng.random(weight.shape) < 0.3),
        "decoded": fake_quantize(weight, format),
    }
    nq.save(path := tmp_path / "matrices.gguf", matrices)
    sources = nq.load(path).get_sources()
    on_grid_names = [name for name in sources if is_on_grid(sources[name], nq.formats[format])]
    assert on_grid_names == ["decoded"]


@pytest.mark.parametrize("seed", [0, 100, 200])
def test_best_effort_beats_fast_effort_with_a_massive_token(seed, tmp_path):
    tensors, metadata = build_gguf_model(seed=seed)
    token = np.bincount(models.Tokenizer(metadata).encode(TEXTS[0])).argmax()
    channel, neuron, embedding = 5, 7, tensors["token_embd.weight"]
    embedding[:, channel] = 3 * (np.arange(len(embedding)) == token)
    tensors["blk.0.attn_output.weight"][channel], tensors["blk.0.ffn_norm.weight"][channel] = 0, 1
    for part in ("gate", "up"):
        tensors[f"blk.0.ffn_{part}.weight"][neuron] = 32 * (np.arange(64) == channel)
    tensors["blk.0.ffn_down.weight"][:, neuron] *= 0.1
    tensors["blk.0.ffn_down.weight"][[3, 40], neuron] = 1, -0.7
    source = save_gguf_model(tmp_path / "in.gguf", tensors=tensors, settings=SETTINGS)
    fast, best = (
        measure_divergence(source, effort, recipe="q4_0", pure=True) for effort in ("fast", "best")
    )
    assert best < fast


def test_unquantized_balance_layer_does_not_degrade_row_feedback(tmp_path):
    tensors, _ = build_gguf_model(head_counts=(4, 4))
    # Make attn_output low-rank, so that attn_v's rows can compensate for each other.
    for index in range(2):
        name = f"blk.{index}.attn_output.weight"
        tensors[name] = tensors[name][:, :2] @ generate_normal(2, 64, seed=index, scale=0.7)
        tensors[name][:, ::4] /= 16
    source = save_gguf_model(
        tmp_path / "in.gguf", head_counts=(4, 4), tensors=tensors, settings=SETTINGS
    )
    error_with_float, error_with_q8_0 = (
        measure_divergence(
            source, recipe="q8_0", tensor_types={"attn_v": "q4_0", "attn_out": tensor_type}
        )
        for tensor_type in ("f32", "q8_0")
    )
    assert error_with_float < 1.2 * error_with_q8_0
