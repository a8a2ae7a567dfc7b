"""Conversion of Hugging Face checkpoints: tensors, config.json, weight files and the hub."""

import json
import os
import re
import sys
from types import SimpleNamespace

import gguf
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import nq
from nq import models
from nq.blocks.arithmetic import divide_up
from nq.models.conversion.checkpoint import CHECKPOINT_MODULES
from tests.models.llama_cpp_reference import compute_llama_cpp_logits
from tests.models.tiny_models import (
    build_checkpoint,
    compute_reference_logits,
    save_checkpoint,
    train_sentencepiece_model,
    write_checkpoint,
)

ORIGINAL = {"factor": 4.0, "original_max_position_embeddings": 256}
LLAMA3 = ORIGINAL | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
# These head counts expose a wrong row order, which cancels if head_count == kv_head_count ** 2.
CASES = {
    "llama, 8 and 2 heads": {"head_counts": (8, 2), "hidden_size": 128},
    "llama, 32 and 4 heads": {"head_counts": (32, 4), "hidden_size": 256},
    "llama with biases": {"head_counts": (8, 2), "hidden_size": 128, "attention_bias": True},
    "llama 3": {"rope_scaling": LLAMA3, "tie_word_embeddings": True},
    "linear": {"rope_scaling": {"type": "linear", "factor": 4}},
    "new rope keys": {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}},
    "mistral": {"family": "mistral", "head_counts": (6, 2), "head_dim": 32},
    "qwen2": {"family": "qwen2", "head_counts": (8, 2), "hidden_size": 128},
    "qwen3": {"family": "qwen3", "tie_word_embeddings": True},
    "yarn": {"family": "qwen3", "rope_scaling": ORIGINAL | {"rope_type": "yarn"}},
}
QUERY = "model.layers.0.self_attn.q_proj.weight"


@pytest.mark.parametrize("case", CASES)
def test_llama_cpp_logits_match_float64_reference(case, tmp_path):
    config, tensors = build_checkpoint(**CASES[case])
    models.quantize_model(write_checkpoint(tmp_path, config, tensors), tmp_path / "out.gguf", "f32")
    tokens = np.random.default_rng(0).integers(0, 400, 48)
    actual = compute_llama_cpp_logits(tmp_path / "out.gguf", [tokens])[0]
    np.testing.assert_allclose(actual, compute_reference_logits(config, tensors, tokens), atol=0.02)


def test_tensor_names_match_the_gguf_package():
    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 1)
    for part, module in CHECKPOINT_MODULES.items():
        assert name_map.get_name(f"model.layers.0.{module}") == f"blk.0.{part}"


def test_converted_checkpoint_round_trips_through_gguf(tmp_path):
    weights = models.open_model(save_checkpoint(tmp_path, rope_scaling=LLAMA3))
    nq.save(tmp_path / "out.gguf", weights)
    reloaded = nq.load(tmp_path / "out.gguf")
    np.testing.assert_equal(dict(weights), dict(reloaded))
    np.testing.assert_equal(weights.metadata, reloaded.metadata)
    assert list(map(type, weights.metadata.values())) == list(map(type, reloaded.metadata.values()))


@pytest.mark.parametrize("stored", [["embedding"], ["head"], ["embedding", "head"]])
def test_tied_embeddings_are_stored_once(stored, tmp_path):
    config, tensors = build_checkpoint(tie_word_embeddings=True)
    embedding = tensors.pop("model.embed_tokens.weight")
    names = {"embedding": "model.embed_tokens.weight", "head": "lm_head.weight"}
    weights = models.open_model(
        write_checkpoint(tmp_path, config, tensors | {names[x]: embedding for x in stored})
    )
    assert "output.weight" not in weights
    np.testing.assert_array_equal(weights["token_embd.weight"], embedding)


def test_distinct_head_is_kept_despite_tie_word_embeddings(tmp_path):
    config, tensors = build_checkpoint()
    weights = models.open_model(
        write_checkpoint(tmp_path, config | {"tie_word_embeddings": True}, tensors)
    )
    np.testing.assert_array_equal(weights["output.weight"], tensors["lm_head.weight"])


@pytest.mark.parametrize(
    ("suffix", "shape", "tile"),
    [("scale_inv", (3, 2), (24, 32)), ("scale", (64, 1), (1, 64)), ("scale", (), (64, 64))],
)
def test_fp8_scales_are_applied(suffix, shape, tile, tmp_path):
    config, tensors = build_checkpoint()
    codes = (tensors[QUERY] * 100).astype(ml_dtypes.float8_e4m3fn)
    scales = np.asarray(np.random.default_rng(0).uniform(0.5, 2, shape), np.float32)
    dequantized = codes.astype(np.float32) * np.kron(scales, np.ones(tile, np.float32))[:64]
    expected = models.open_model(
        write_checkpoint(tmp_path / "a", config, tensors | {QUERY: dequantized})
    )
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [24, 32]}
    tensors |= {QUERY: codes, f"{QUERY}_{suffix}": scales}
    models.quantize_model(
        write_checkpoint(tmp_path / "b", config, tensors), tmp_path / "out.gguf", "f32"
    )
    np.testing.assert_equal(dict(nq.load(tmp_path / "out.gguf")), dict(expected))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({QUERY: np.ones((64, 64), ml_dtypes.float8_e4m3fn)}, "FP8, but has no weight_scale"),
        ({QUERY: np.ones((64, 64), np.int8)}, "does not hold floats"),
        ({QUERY: np.ones((32, 64), "f4")}, r"shape \(32, 64\), but config.json says \(64, 64\)"),
        ({QUERY: None}, "q_proj.weight' is missing"),
        ({"lm_head.weight": None}, "'lm_head.weight' is missing"),
        ({"model.layers.2.mlp.up_proj.weight": np.ones((2, 2))}, "layers.2.mlp.* is not part of"),
    ],
)
def test_invalid_tensor_error_names_the_tensor(changes, message, tmp_path):
    config, tensors = build_checkpoint()
    write_checkpoint(
        tmp_path, config, {k: v for k, v in (tensors | changes).items() if v is not None}
    )
    with pytest.raises(nq.FileFormatError, match=message):
        models.open_model(tmp_path)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Mocks a hub repository with the files in `tmp_path`. Its value lists the files fetched."""
    huggingface_hub, fetched = pytest.importorskip("huggingface_hub"), []

    def download_snapshot(name, allow_patterns, revision=None):
        files = [path.name for path in tmp_path.iterdir()]
        fetched.extend(
            huggingface_hub.utils.filter_repo_objects(files, allow_patterns=allow_patterns)
        )
        return str(tmp_path)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download_snapshot)
    return fetched


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "gemma2", "architectures": ["Gemma2ForCausalLM"]}, "Gemma2ForCausalLM"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"quantization_config": {"quantization_mode": "online"}}, "quantization at run time"),
        ({"quantization_config": {"transform_config": {"a": 1}}}, "transform_config"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "beta_fast": 8}}, "beta_fast"),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"rope_scaling": "yarn"}, "rope_scaling must be a dict, not 'yarn'"),
        ({"quantization_config": [1]}, "quantization_config must be a dict"),
        ({"hidden_size": "64"}, "hidden_size must be a positive integer"),
        ({"vocab_size": 300}, "vocab_size is 300"),
        ({"vocab_size": 2**31}, "up to 4,194,304"),
        ({"rope_theta": -1}, "rope_theta must be a positive number"),
        ({"head_dim": 2**30, "rope_scaling": LLAMA3}, "at most 512"),
    ],
)
def test_unsupported_config_is_rejected_before_weights_are_fetched(
    settings, message, tmp_path, hub
):
    config, tensors = build_checkpoint()
    write_checkpoint(tmp_path, config | settings, tensors)
    with pytest.raises(ValueError, match=re.escape(message)):
        models.open_model("owner/name")
    assert "config.json" in hub
    assert "model.safetensors" not in hub


def test_hub_name_fetches_one_copy_of_the_weights(tmp_path, hub):
    save_checkpoint(tmp_path)
    for other in ("consolidated.safetensors", "pytorch_model.bin"):
        (tmp_path / other).touch()
    assert "blk.1.ffn_up.weight" in models.open_model("owner/name")
    assert set(hub) == {
        "config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "model.safetensors",
    }


def test_excessive_hub_timeout_is_clamped(tmp_path, hub, monkeypatch):
    constants = pytest.importorskip("huggingface_hub.constants")
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10**12)
    save_checkpoint(tmp_path)
    models.open_model("owner/name")
    assert constants.HF_HUB_ETAG_TIMEOUT == 86400


@pytest.mark.parametrize(
    "name", ["models/typo.gguf", "a/typo.safetensors", "a/b.DAT", "typo", "./a/b"]
)
def test_missing_file_is_not_treated_as_hub_name(name, hub):
    with pytest.raises(FileNotFoundError):
        models.open_model(name)


def test_shards_bom_and_crlf_give_the_same_model(tmp_path):
    config, tensors = build_checkpoint()
    expected = models.open_model(write_checkpoint(tmp_path / "a/model", config, tensors))
    directory = write_checkpoint(tmp_path / "b/model", config, {})
    weight_map = {
        name: f"model-0000{i % 2 + 1}-of-00002.safetensors" for i, name in enumerate(tensors)
    }
    for file in set(weight_map.values()):
        nq.save(
            tmp_path / "x.safetensors", {k: v for k, v in tensors.items() if weight_map[k] == file}
        )
        (tmp_path / "x.safetensors").rename(directory / file)
    (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    for path in directory.glob("*.json"):
        path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    for source in (
        directory,
        directory / "model-00002-of-00002.safetensors",
        directory / "config.json",
    ):
        actual = models.open_model(source)
        np.testing.assert_equal(
            (dict(actual), actual.metadata), (dict(expected), expected.metadata)
        )


def test_equivalent_config_gives_the_same_metadata(tmp_path):
    yarn = {"type": "yarn", "factor": 4}
    config, tensors = build_checkpoint(rope_scaling=yarn)
    expected = models.open_model(write_checkpoint(tmp_path, config, tensors)).metadata
    config["rope_parameters"] = {"rope_type": "default", "rope_theta": config.pop("rope_theta")}
    config |= {"rope_scaling": yarn | {"beta_fast": None}, "hidden_size": 64.0, "pad_token_id": []}
    (tmp_path / "config.json").write_text('{"vocab_size": 1, ' + json.dumps(config)[1:])
    np.testing.assert_equal(models.open_model(tmp_path).metadata, expected)


def test_dangling_symlink_is_not_treated_as_absent_file(tmp_path):
    (options := save_checkpoint(tmp_path) / "tokenizer_config.json").unlink()
    options.symlink_to("../../blobs/0")  # as when a snapshot is moved out of the hub's cache
    with pytest.raises(FileNotFoundError, match="tokenizer_config"):
        models.open_model(tmp_path)


SLIDING = {"use_sliding_window": True, "sliding_window": 128}
YARN = {"type": "yarn", "factor": 4.0}


@pytest.mark.parametrize(
    ("family", "settings", "expected"),
    [
        ("mistral", {"sliding_window": 128}, 128),
        ("mistral", {"sliding_window": None}, 8192),
        ("mistral", {}, 4096),
        ("llama", SLIDING, 8192),
        ("qwen2", {"sliding_window": 128}, 8192),
        ("qwen2", SLIDING | {"max_window_layers": 1}, 128),
        ("qwen2", SLIDING | {"max_window_layers": 2}, 8192),
        ("qwen3", SLIDING | {"max_window_layers": 0, "layer_types": ["full_attention"] * 2}, 8192),
        ("qwen3", {"use_sliding_window": True, "layer_types": ["sliding_attention"] * 2}, 4096),
        ("qwen3", {"rope_scaling": YARN}, 32768),
        ("qwen3", {"rope_scaling": YARN | {"original_max_position_embeddings": 4096}}, 16384),
        ("qwen3", {"rope_scaling": YARN | {"original_max_position_embeddings": 1024}}, 8192),
    ],
)
def test_context_length_follows_windows_and_yarn(family, settings, expected, tmp_path):
    save_checkpoint(tmp_path, family, max_position_embeddings=8192, **settings)
    metadata = models.open_model(tmp_path).metadata
    assert metadata[f"{metadata['general.architecture']}.context_length"] == expected


@pytest.mark.parametrize("setting", [{"is_causal": False}, {"use_bidirectional_attention": True}])
def test_bidirectional_model_stays_bidirectional(setting, tmp_path):
    models.quantize_model(save_checkpoint(tmp_path, **setting), tmp_path / "out.gguf", "f32")
    assert nq.load(tmp_path / "out.gguf").metadata["llama.attention.causal"] is False
    with pytest.raises(ValueError, match="causal is False"):
        models.Decoder(tmp_path)


@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [
        ("^", "base_model.model."),
        ("^", "module._orig_mod."),
        (r"^model\.", ""),
        (r"^model\.", "model.language_model."),
        (r"(layers\.\d\.)", r"\1_checkpoint_wrapped_module."),
    ],
)
def test_wrapper_prefixes_are_removed(pattern, replacement, tmp_path):
    config, tensors = build_checkpoint()
    expected = models.open_model(write_checkpoint(tmp_path / "a", config, tensors))
    renamed = {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}
    actual = models.open_model(write_checkpoint(tmp_path / "b", config, renamed))
    np.testing.assert_equal(dict(actual), dict(expected))


def test_two_models_in_one_file_are_rejected(tmp_path):
    config, tensors = build_checkpoint()
    write_checkpoint(tmp_path, config, tensors | {f"ema.{k}": v for k, v in tensors.items()})
    with pytest.raises(ValueError, match=r"several models.*ema\.model"):
        models.open_model(tmp_path)


@pytest.mark.parametrize(
    ("label", "tile"),
    [
        (None, (64, 64)),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, (1, 64)),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, (1, 16)),
        ({"config_groups": {"group_0": {"weights": {"block_structure": [48, 32]}}}}, (48, 32)),
    ],
)
def test_fp8_is_detected_regardless_of_quantization_config(label, tile, tmp_path):
    config, tensors = build_checkpoint(quantization_config=label)
    name = "model.layers.0.self_attn.o_proj.weight"
    codes = (tensors[name] * 100).astype(ml_dtypes.float8_e4m3fn)
    scales = np.random.default_rng(0).random([divide_up(64, length) for length in tile], np.float32)
    tensors |= {name: codes, f"{name}_scale": scales}
    weights = models.open_model(write_checkpoint(tmp_path, config, tensors))
    expected = codes.astype(np.float32) * np.kron(scales, np.ones(tile, np.float32))[:64]
    np.testing.assert_array_equal(weights["blk.0.attn_output.weight"], expected)
    assert weights.get_sources()["blk.0.attn_output.weight"].stored_dtype == "float8_e4m3fn"


def test_packed_weights_are_rejected_before_they_are_fetched(tmp_path, hub, monkeypatch):
    write_checkpoint(
        tmp_path, build_checkpoint(quantization_config={"quant_method": "gptq"})[0], {}
    )
    header = {QUERY.replace("weight", "qweight"): SimpleNamespace(dtype="I32", shape=[8, 64])}
    listing = SimpleNamespace(files_metadata={"": SimpleNamespace(tensors=header)})
    monkeypatch.setattr("huggingface_hub.get_safetensors_metadata", lambda *_, **__: listing)
    with pytest.raises(ValueError, match=re.escape("quantized already (gptq)")):
        models.open_model("owner/name")


def write_shards(directory, tensors, stem="model", shard_count=2):
    files = [f"{stem}-0000{i + 1}-of-0000{shard_count}.safetensors" for i in range(shard_count)]
    weight_map = {name: files[i % shard_count] for i, name in enumerate(tensors)}
    for file in files:
        save_file({k: v for k, v in tensors.items() if weight_map[k] == file}, directory / file)
    index = directory / f"{stem}.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": weight_map}))
    return index


def test_several_sets_of_weights_are_listed_unless_one_is_named(tmp_path, hub):
    config, old = build_checkpoint()
    new = {name: tensor + 1 for name, tensor in old.items()}
    index = write_shards(write_checkpoint(tmp_path, config, old), new)
    write_shards(tmp_path, {"other": old[QUERY], "names": old[QUERY]}, "consolidated")

    def check_weights(source, expected):
        actual = models.open_model(source)["output_norm.weight"]
        np.testing.assert_array_equal(actual, expected["model.norm.weight"])

    for source in (tmp_path, "owner/name"):
        with pytest.raises(ValueError, match=r"model\.safetensors and model\.safetensors\.index"):
            models.open_model(source)
    check_weights(tmp_path / "model.safetensors", old)
    check_weights(index, new)
    (tmp_path / "model.safetensors").unlink()
    check_weights(tmp_path, new)
    write_shards(tmp_path, old, shard_count=3).unlink()
    with pytest.raises(ValueError, match=r"of-00002\.safetensors and .*of-00003"):
        models.open_model(tmp_path)


def test_index_whose_shards_were_deleted_is_ignored(tmp_path):
    write_shards(save_checkpoint(tmp_path), build_checkpoint()[1])
    for shard in tmp_path.glob("model-*"):
        shard.unlink()
    assert "output_norm.weight" in models.open_model(tmp_path)


def test_adapters_are_rejected_by_name(tmp_path, hub):
    lora = {f"base_model.model.up.lora_{x}.weight": np.ones((32, 32), "f4") for x in "AB"}
    save_file(lora, save_checkpoint(tmp_path) / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text("{}")
    nq.save(tmp_path / "lora.gguf", {"w.lora_a": np.ones((32, 32))}, {"general.type": "adapter"})
    assert "output_norm.weight" in models.open_model(tmp_path / "model.safetensors")
    sources = tmp_path, "owner/name", tmp_path / "adapter_model.safetensors", tmp_path / "lora.gguf"
    for _ in ("beside the base", "alone"):
        for source in sources:
            with pytest.raises(ValueError, match="does not apply adapters"):
                models.open_model(source)
        (tmp_path / "config.json").unlink(missing_ok=True)
    assert "adapter_config.json" in hub
    assert "model.safetensors" not in hub


def test_hub_name_fetches_every_file_that_names_tokens(tmp_path, hub):
    spec = json.loads((save_checkpoint(tmp_path) / "tokenizer.json").read_text())["model"]
    names = {"generation_config.json", "special_tokens_map.json", "added_tokens.json"}
    for name in names:
        (tmp_path / name).write_text("{}")
    (tmp_path / "vocab.json").write_text(json.dumps(spec["vocab"]))
    (tmp_path / "merges.txt").write_text("\n".join(spec["merges"]), "utf-8")
    models.open_model("owner/name")
    assert names <= set(hub)
    assert "vocab.json" not in hub
    (tmp_path / "tokenizer.json").unlink()
    models.open_model("owner/name", pre_tokenizer="smollm")
    assert {"vocab.json", "merges.txt"} <= set(hub)


@pytest.mark.parametrize(
    "name",
    [
        "config.json", "generation_config.json", "tokenizer.json", "tokenizer.model",
        "chat_template.jinja", "model.safetensors",
    ],
)  # fmt: skip
def test_git_lfs_pointer_error_names_the_file(name, tmp_path):
    pytest.importorskip("sentencepiece")
    write_checkpoint(tmp_path, *build_checkpoint(), train_sentencepiece_model())
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'5e' * 32}\nsize 9085657\n"
    (tmp_path / name).write_text(pointer)
    with pytest.raises(nq.FileFormatError, match=f"{name}.*Git LFS"):
        models.open_model(tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have only Unicode names")
def test_directory_name_becomes_valid_utf8(tmp_path):
    weights = models.open_model(save_checkpoint(tmp_path / os.fsdecode(b"mod\xe8le")))
    assert weights.metadata["general.name"] == "mod\ufffdle"


@pytest.mark.parametrize("function", ["evaluate", "generate"])
def test_checkpoint_modified_after_opening_is_an_error(function, tmp_path):
    weights = models.open_model(save_checkpoint(tmp_path))
    with (tmp_path / "model.safetensors").open("ab") as file:
        file.write(b"more")
    arguments = {"evaluate": ([weights], ["the other one"]), "generate": (weights, "the")}[function]
    with pytest.raises(nq.FileFormatError, match="modified"):
        list(getattr(models, function)(*arguments))
