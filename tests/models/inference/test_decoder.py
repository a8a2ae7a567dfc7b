"""`Decoder` and `Cache`: logits against llama.cpp, block-wise runs, and validation."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest.mock import Mock

import numpy as np
import pytest

import nq
from nq.io.weights import Weights
from nq.models.inference.decoder import Decoder
from nq.models.inference.kv_cache import Cache
from tests.models.llama_cpp_reference import compute_llama_cpp_logits
from tests.models.tiny_models import save_gguf_model

TOKENS = np.random.default_rng(0).integers(400, size=(2, 90))
YARN = {
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 4.0,
    "rope.scaling.original_context_length": 256,
}
VARIANTS = {
    "llama 8 on 2": {"head_counts": (8, 2)},
    "llama 32 on 4": {"head_counts": (32, 4), "head_size": 8},
    "tied, ungrouped": {"head_counts": (4, 4), "tied": True},
    "narrow, as Mistral Nemo": {"head_counts": (8, 2), "hidden_size": 96},
    "biased llama": {"biased": ["attn_q", "attn_v", "attn_output", "ffn_gate", "ffn_down"]},
    "linear": {"settings": {"rope.scaling.type": "linear", "rope.scaling.factor": 4.0}},
    "old linear": {"settings": {"rope.scale_linear": 2.0, "rope.scaling.attn_factor": 1.2}},
    "llama 3": {"tensors": {"rope_freqs.weight": np.linspace(1, 8, 8, dtype=np.float32)}},
    "yarn": {"settings": YARN},
    "qwen2 8 on 2": {"architecture": "qwen2", "head_counts": (8, 2), "settings": YARN},
    "qwen2 32 on 4": {"architecture": "qwen2", "head_counts": (32, 4), "head_size": 8},
    "qwen3 8 on 2": {
        "architecture": "qwen3",
        "head_counts": (8, 2),
        "hidden_size": 64,
        "tied": True,
    },
    "qwen3 32 on 4": {"architecture": "qwen3", "head_counts": (32, 4), "hidden_size": 64},
}


@pytest.fixture
def decoder(tmp_path):
    return Decoder(save_gguf_model(tmp_path / "model.gguf"))


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_llama_cpp(variant, tmp_path):
    path = save_gguf_model(tmp_path / "model.gguf", **VARIANTS[variant])
    np.testing.assert_allclose(
        Decoder(path)(TOKENS), compute_llama_cpp_logits(path, TOKENS), atol=0.01
    )


def test_quantized_logits_match_llama_cpp_within_activation_rounding(tmp_path):
    path = save_gguf_model(tmp_path / "model.gguf", "q8_0", architecture="qwen2")
    assert abs(Decoder(path)(TOKENS) - compute_llama_cpp_logits(path, TOKENS)).mean() < 0.03


def test_slots_continue_their_own_sequences(decoder):
    expected, cache = decoder(TOKENS), Cache(decoder, 3)
    decoder(TOKENS[:1, :60], cache, slots=[2])
    decoder(TOKENS[1:, :3], cache)
    for step in range(30):
        logits = decoder(
            [[TOKENS[0, 60 + step]], [TOKENS[1, 3 + step]]], cache, slots=[2, 0], last=True
        )
        np.testing.assert_allclose(logits, expected[[0, 1], [60 + step, 3 + step]], atol=2e-3)


def test_walk_gives_the_same_logits_as_call(tmp_path):
    decoder = Decoder(save_gguf_model(tmp_path / "model.gguf", "q8_0", architecture="qwen2"))
    (x,) = decoder.walk([TOKENS])
    np.testing.assert_array_equal(decoder.head()(x), decoder(TOKENS))


def test_walk_uses_layers_replaced_by_visit(decoder, tmp_path):
    def quantize_block(block, states):
        block.linears = {part: layer.quantize("q8_0") for part, layer in block.linears.items()}
        return nullcontext()

    quantized = {
        name: nq.quantize(w, "q8_0") if w.ndim == 2 and "blk" in name else w
        for name, w in decoder.weights.items()
    }
    nq.save(tmp_path / "small.gguf", quantized, decoder.weights.metadata)
    expected = Decoder(tmp_path / "small.gguf").walk([TOKENS])
    np.testing.assert_array_equal(*decoder.walk([TOKENS], quantize_block), *expected)


def test_tied_embedding_is_opened_once(tmp_path):
    path = save_gguf_model(tmp_path / "model.gguf", "q8_0", tied=True)
    weights = nq.load(path)
    sources = weights.get_sources()
    source = sources["token_embd.weight"]
    spy = Mock(wraps=source, shape=source.shape, tensor_type=source.tensor_type)
    decoder = Decoder(Weights(sources | {"token_embd.weight": spy}, weights.metadata))
    reference = Decoder(path)
    expected = reference.head()(*reference.walk([TOKENS]))
    for _ in range(2):  # the second call looks up rows that the head has interleaved
        np.testing.assert_array_equal(decoder(TOKENS), expected)
    spy.open.assert_called_once()


def test_threads_share_a_decoder(decoder):
    with ThreadPoolExecutor(4) as pool:
        for logits in pool.map(decoder, [TOKENS] * 8):
            np.testing.assert_array_equal(logits, decoder(TOKENS))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"architecture": "gemma3"}, "architecture is 'gemma3'"),
        ({"settings": {"expert_count": 8}}, "llama.expert_count is 8"),
        ({"settings": {"attention.causal": False}}, "causal is False"),
        ({"settings": {"rope.scaling.type": "longrope"}}, "'longrope'"),
        ({"settings": YARN | {"rope.scaling.yarn_beta_fast": 8.0}}, "yarn_beta_fast is 8"),
        ({"settings": {"rope.dimension_count": 8}}, "dimension_count is 8"),
        ({"settings": {"rope.freq_base": float("nan")}}, "freq_base must be a positive"),
        ({"settings": {"attention.head_count_kv": 3}}, "4 heads of size 16 on 3"),
        ({"settings": {"attention.head_count": [4, 4]}}, "several values"),
        ({"settings": {"embedding_length": 0}}, "embedding_length must be a positive"),
        ({"settings": {"block_count": 2**31}}, "lacks the tensor 'blk.2.attn_norm.weight'"),
        (
            {"tensors": {"blk.0.ffn_gate_inp.weight": np.ones(2, "f4")}},
            "has the tensor 'blk.0.ffn_g",
        ),
        ({"tensors": {"token_embd.weight": None}, "tied": True}, "lacks the tensor 'token_embd"),
        (
            {"tensors": {"blk.1.attn_k.weight": np.ones((8, 64), "f4")}},
            r"\(8, 64\), not \(32, 64\)",
        ),
        ({"tensors": {"output_norm.weight": np.ones(64, "i4")}}, "is int32"),
    ],
)
def test_constructor_rejects_unsupported_model(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        Decoder(save_gguf_model(tmp_path / "model.gguf", **options))


def test_invalid_arguments_raise_before_kernels_run(decoder, tmp_path):
    cache, block = Cache(decoder, 2), decoder.block(0)
    block.linears["attn_k"] = nq.Linear(np.ones((8, 64), np.float32))
    windowed = Decoder(
        save_gguf_model(tmp_path / "other.gguf", settings={"attention.sliding_window": 50})
    )
    for message, call in {
        "tokens must be": lambda: decoder([1, 2]),
        "out of range": lambda: decoder([[decoder.vocabulary_size]]),
        "slot index 2": lambda: decoder([[1]] * 3, cache),
        "slots must hold 2 distinct indices": lambda: decoder([[1], [2]], cache, slots=[1, 1]),
        "another decoder": lambda: windowed([[1]], cache),
        "90 tokens exceed the model's context of 50": lambda: windowed(TOKENS),
        "states must be": lambda: block(np.ones((1, 2, 63))),
        "attn_k must have shape": lambda: block(np.ones((1, 2, 64))),
        "index must be from 0 to 1": lambda: decoder.block(2),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("name", ["blk.1.attn_k", "blk.0.attn_v", "blk.0.ffn_gate", "output"])
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e38])
def test_non_finite_logits_raise(name, value, decoder, tmp_path):
    weight = decoder.weights[f"{name}.weight"].copy()
    weight[3] = value
    with pytest.raises(ValueError, match="not finite"):
        Decoder(save_gguf_model(tmp_path / "bad.gguf", tensors={f"{name}.weight": weight}))(TOKENS)
