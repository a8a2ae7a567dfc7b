"""A source model is rejected before quantization if and only if llama.cpp could not run it."""

import numpy as np
import pytest

import nq
from nq import models
from nq.models.conversion.compatibility import check_source
from tests.models.llama_cpp_reference import compute_llama_cpp_logits, load_llama_cpp_model
from tests.models.tiny_models import (
    VOCABULARIES,
    build_gguf_model,
    save_checkpoint,
    save_gguf_model,
)
from tests.support import generate_normal

SPLIT_QKV = {f"blk.{i}.attn_{x}.weight": None for i in range(2) for x in "qkv"}
FUSED_QKV = SPLIT_QKV | {f"blk.{i}.attn_qkv.weight": generate_normal(128, 64) for i in range(2)}
EXPERTS = {
    f"blk.{i}.ffn_{part}.weight": shape and generate_normal(*shape)
    for i in range(2)
    for part, shape in {
        "gate": None, "up": None, "down": None, "gate_inp": (2, 64),
        "gate_exps": (2, 128, 64), "up_exps": (2, 128, 64), "down_exps": (2, 64, 128),
    }.items()
}  # fmt: skip
HAS_EXPERTS = {"expert_count": 2, "expert_used_count": 1}


@pytest.mark.parametrize(
    "options",
    [
        {"tensors": FUSED_QKV},
        {"tensors": EXPERTS, "settings": HAS_EXPERTS},
        {
            "tensors": {
                "blk.0.ffn_up.scale": generate_normal(1),
                "output_norm.weight": generate_normal(1, 64),
            }
        },
        {"architecture": "qwen2", "tensors": {"blk.0.attn_q.bias": None}},
        {"architecture": "qwen3", "tied": True, "settings": {"attention.causal": False}},
    ],
)
def test_variants_that_llama_cpp_loads_are_accepted(options, tmp_path):
    load_llama_cpp_model(path := save_gguf_model(tmp_path / "in.gguf", **options))
    assert check_source(nq.load(path)) == ({}, [])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensors": {"blk.1.ffn_down.weight": None}}, "lacks the tensor 'blk.1.ffn_down.weight'"),
        (
            {"tensors": {"blk.0.ffn_up.weight": generate_normal(64, 128)}},
            r"ffn_up.* requires \(128, 64\)",
        ),
        (
            {"tensors": {"output.weight": generate_normal(400, 64)}},
            r"'output.weight' has shape \(400, 64\)",
        ),
        ({"settings": {"block_count": 1}}, "with the tensor 'blk.1."),
        ({"settings": HAS_EXPERTS}, "lacks the tensor 'blk.0.ffn_up_exps"),
        ({"architecture": "qwen2", "biased": ["ffn_up"]}, "with the tensor 'blk.0.ffn_up.bias'"),
    ],
)
def test_tensors_that_llama_cpp_rejects_are_rejected(options, message, tmp_path):
    path = save_gguf_model(tmp_path / "in.gguf", **options)
    with pytest.raises(ValueError, match="Failed to load"):
        load_llama_cpp_model(path)
    with pytest.raises(ValueError, match=message):
        models.plan_model(path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("<think>", "<s>", "'<s>' has 2 ids"),
        ("<think>", "<s>\0", "'<s>' has 2 ids"),
        ("<0xC3>", "<other>", "lacks the byte piece <0xC3>"),
    ],
)
def test_vocabulary_that_llama_cpp_aborts_on_is_rejected(old, new, message, tmp_path):
    tensors, metadata = build_gguf_model(pre_tokenizer=None)
    tokens = [new if t == old else t for t in VOCABULARIES[None]["tokenizer.ggml.tokens"]]
    nq.save(tmp_path / "in.gguf", tensors, metadata | {"tokenizer.ggml.tokens": tokens})
    with pytest.raises(ValueError, match=message):
        models.plan_model(tmp_path / "in.gguf")


def test_name_does_not_trigger_llama_cpps_special_cases(tmp_path):
    checkpoint = save_checkpoint(tmp_path / "tuned-on-Phi-3")
    models.quantize_model(checkpoint, tmp_path / "out.gguf", "f32")
    assert load_llama_cpp_model(tmp_path / "out.gguf").metadata["general.name"] == "tuned-on-Phi_3"
    tensors, metadata = build_gguf_model()
    nq.save(tmp_path / "in.gguf", tensors, metadata | {"general.name": "phi3"})
    models.quantize_model(tmp_path / "in.gguf", tmp_path / "renamed.gguf", "f32")
    assert load_llama_cpp_model(tmp_path / "renamed.gguf").metadata["general.name"] == "phi_3"


def test_decoder_rejects_hadamard_rotated_weights(tmp_path):
    tensors, metadata = build_gguf_model()
    nq.save(tmp_path / "in.gguf", tensors, metadata | {"prism.hadamard.version": 1})
    with pytest.raises(ValueError, match="Hadamard"):
        models.Decoder(tmp_path / "in.gguf")


def test_decoder_ignores_yarn_attn_factor_as_llama_cpp_does(tmp_path):
    rope = {"type": "yarn", "factor": 4.0, "yarn_attn_factor": 0.5}
    path = save_gguf_model(
        tmp_path / "in.gguf", settings={f"rope.scaling.{k}": v for k, v in rope.items()}
    )
    tokens = [list(range(100, 140))]
    np.testing.assert_allclose(
        models.Decoder(path)(tokens), compute_llama_cpp_logits(path, tokens), atol=0.01
    )
