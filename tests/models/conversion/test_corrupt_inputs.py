"""Fuzzes a checkpoint's JSON and tokenizer files, and GGUF metadata: errors must be ValueErrors."""

import json

import ml_dtypes
import numpy as np
import pytest

import nq
from nq import models
from tests.fuzzing import (
    ABSENT,
    ESCAPE,
    corrupt_bytes,
    corrupt_values,
    expect_bounded_failure,
    parametrize_case_count,
)
from tests.models.tiny_models import (
    VOCABULARIES,
    build_checkpoint,
    build_gguf_model,
    build_sentencepiece_json,
    generate_text,
    train_sentencepiece_model,
    write_checkpoint,
)

ROPE = {"factor": 4.0, "original_max_position_embeddings": 256, "rope_theta": 500}
CONFIGS = {
    "llama3": {"rope_scaling": ROPE | {"rope_type": "llama3", "low_freq_factor": 1}},
    "yarn": {"family": "mistral", "rope_parameters": ROPE | {"type": "yarn"}, "sliding_window": 9},
    "fp8": {"quantization_config": {"quant_method": "fp8", "weight_block_size": [32, 64]}},
}
OPTIONS = {
    "added_tokens_decoder": {"500": {"content": "<|tool|>", "special": True}},
    "chat_template": [{"name": "default", "template": "a"}, {"name": "other", "template": "b"}],
    "add_bos_token": True,
}
METADATA_EDGE_CASES = [
    ABSENT, True, 0, -1, 1, 3, 2**31, 2**63, 0.5, 1e-320, 1e308, np.nan, np.inf, "", "7", ESCAPE,
    "\udcff", "a" * 100_000, [], [0], [0.5, np.nan], [[]], [ESCAPE], ["a" * 100_000, *"b" * 999],
]  # fmt: skip
MAX_BYTES = 32 << 20


def assert_converted_or_rejected(path, variants):
    for contents in variants:
        path.write_bytes(
            contents if isinstance(contents, bytearray) else json.dumps(contents).encode()
        )
        with expect_bounded_failure(nq.FileFormatError, MAX_BYTES):
            plan = models.plan_model(path.parent, "f16")
            assert plan.size > plan.weight_count
            assert np.isfinite(plan.model["blk.0.attn_q.weight"]).all()
            floats = [x for x in plan.metadata.values() if isinstance(x, np.floating)]
            assert all(0 < x < np.inf for x in floats)


@parametrize_case_count(100, 10_000)
@pytest.mark.parametrize("case", CONFIGS)
def test_corrupt_config_is_converted_or_rejected(case, case_count, tmp_path):
    config, tensors = build_checkpoint(
        head_dim=16, eos_token_id=[2], pad_token_id=0, **CONFIGS[case]
    )
    if case == "fp8":
        name = "model.layers.0.self_attn.q_proj.weight"
        tensors[name] = tensors[name].astype(ml_dtypes.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = np.ones((2, 1), np.float32)
    models.open_model(write_checkpoint(tmp_path, config, tensors))
    assert_converted_or_rejected(tmp_path / "config.json", corrupt_values(config, case_count))


@parametrize_case_count(100, 10_000)
@pytest.mark.parametrize("case", ["bpe", "sentencepiece", "proto", "options"])
def test_corrupt_tokenizer_files_are_converted_or_rejected(case, case_count, tmp_path):
    proto = train_sentencepiece_model()
    tokenizer = {"sentencepiece": build_sentencepiece_json(), "proto": proto}.get(case)
    models.open_model(write_checkpoint(tmp_path, *build_checkpoint(), tokenizer, **OPTIONS))
    if case == "proto":
        assert_converted_or_rejected(
            tmp_path / "tokenizer.model", corrupt_bytes(proto, case_count // 4)
        )
    else:
        path = tmp_path / ("tokenizer_config.json" if case == "options" else "tokenizer.json")
        assert_converted_or_rejected(path, corrupt_values(json.loads(path.read_text()), case_count))


@parametrize_case_count(60, 10_000)
@pytest.mark.parametrize("pre_tokenizer", VOCABULARIES)
def test_corrupt_gguf_metadata_is_used_or_rejected(pre_tokenizer, case_count, tmp_path):
    rope = {"type": "yarn", "factor": 2.0, "original_context_length": 64, "attn_factor": 1.0}
    settings = {f"rope.scaling.{key}": value for key, value in rope.items()}
    settings |= {"attention.sliding_window": 32, "expert_count": 0}
    tensors, metadata = build_gguf_model(
        pre_tokenizer=pre_tokenizer, block_count=1, settings=settings
    )
    metadata |= {"tokenizer.ggml.add_bos_token": True, "general.type": "model"}
    path, text = tmp_path / "model.gguf", generate_text(20)
    operations = [
        lambda weights: json.dumps(models.inspect_file(weights), allow_nan=False),
        lambda weights: models.plan_model(weights).size,
        lambda weights: list(models.generate(weights, "a", 2)),
        lambda weights: models.evaluate([weights], [text]),
    ]
    nq.save(path, tensors, metadata)
    for operation in operations:
        operation(nq.load(path))
    for index, corrupted in enumerate(corrupt_values(metadata, case_count, METADATA_EDGE_CASES)):
        try:
            nq.save(path := tmp_path / f"{index}.gguf", tensors, corrupted)
        except (TypeError, ValueError):  # a list of mixed types, which no GGUF holds
            continue
        for operation in operations:
            with expect_bounded_failure(ValueError, MAX_BYTES):
                operation(nq.load(path))
        path.unlink()
