"""A convert_and_load vocabulary tokenizes in llama.cpp as the checkpoint's own tokenizer does."""

import json

import pytest

from nq import models
from nq.models.tokenization.tokenizer import load_encoder
from tests.models.llama_cpp_reference import load_llama_cpp_model
from tests.models.tiny_models import (
    BYTE_LEVEL,
    CHAT_TEMPLATE,
    build_bpe_json,
    build_checkpoint,
    build_sentencepiece_json,
    generate_text,
    train_sentencepiece_model,
    write_checkpoint,
)

sentencepiece = pytest.importorskip("sentencepiece")
pytest.importorskip("tokenizers")

TEXT = generate_text(300, seed=1) + " unseen Ωμέγα"
# The patterns of the published tokenizer.json files, verbatim.
LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def build_split_json(pattern, **model):
    split = {
        "type": "Split",
        "pattern": {"Regex": pattern},
        "behavior": "Isolated",
        "invert": False,
    }
    return build_bpe_json([split, BYTE_LEVEL | {"use_regex": False}], **model)


SPECS = {
    "smollm": build_bpe_json,
    "gpt-2": lambda: build_bpe_json([BYTE_LEVEL | {"use_regex": True}]),
    "qwen2": lambda: (
        build_split_json(LLAMA3.replace("{1,3}", "")) | {"normalizer": {"type": "NFC"}}
    ),
    "llama-bpe": lambda: build_split_json(LLAMA3, ignore_merges=True),
    "dbrx": lambda: build_split_json(LLAMA3),
    "tekken": lambda: build_split_json(TEKKEN, ignore_merges=True),
}


def convert_and_load(directory, tokenizer, **options):
    write_checkpoint(directory, *build_checkpoint(), tokenizer, **options)
    models.quantize_model(directory, directory / "out.gguf", "f32")
    return load_llama_cpp_model(directory / "out.gguf")


@pytest.mark.parametrize("name", SPECS)
def test_llama_cpp_tokenizes_as_the_checkpoints_bpe_does(name, tmp_path):
    llama, text = convert_and_load(tmp_path, SPECS[name]()), f"<|im_start|>{TEXT}<think>"
    original = load_encoder((tmp_path / "tokenizer.json").read_text())
    assert llama.metadata["tokenizer.ggml.pre"] == name
    assert llama.tokenize(text.encode(), special=True) == original(text)
    assert (llama.token_bos(), llama.token_eos()) == (1, 2)
    assert llama.metadata["tokenizer.chat_template"] == CHAT_TEMPLATE


@pytest.mark.parametrize("prefixed", [True, False])
@pytest.mark.parametrize("saved_as", ["model", "json"])
def test_llama_cpp_tokenizes_as_sentencepiece_does(saved_as, prefixed, tmp_path):
    proto = train_sentencepiece_model(prefixed)
    original = sentencepiece.SentencePieceProcessor(model_proto=proto)
    extra = {"400": {"content": "<|im_end|>", "special": False}}
    tokenizer = proto if saved_as == "model" else build_sentencepiece_json(prefixed)
    llama = convert_and_load(
        tmp_path, tokenizer, added_tokens_decoder=extra, eos_token="<|im_end|>"
    )
    assert llama.tokenize(TEXT.encode()) == [1, *original.encode(TEXT)]
    assert (
        llama.tokenize(b"<|im_end|>", add_bos=False, special=True) == [llama.token_eos()] == [400]
    )


def test_unknown_pre_tokenizer_is_rejected_unless_specified(tmp_path):
    write_checkpoint(tmp_path, *build_checkpoint(), build_split_json(r"\w+|\W"))
    with pytest.raises(ValueError, match="--pre-tokenizer"):
        models.open_model(tmp_path)
    weights = models.open_model(tmp_path, pre_tokenizer="falcon")
    assert weights.metadata["tokenizer.ggml.pre"] == "falcon"
    assert "does not know 'qwen'" in models.plan_model(tmp_path, pre_tokenizer="qwen").notes[0]


@pytest.mark.parametrize(
    ("tokenizer", "message"),
    [
        ({"model": {"type": "Unigram"}}, "Unigram"),
        ({"model": {"type": "BPE"}}, "no tokenizer.model"),
        (b"version https://git-lfs", "not a SentencePiece model"),
        (build_bpe_json() | {"normalizer": {"type": "Lowercase"}}, "Lowercase"),
        (build_bpe_json(merges=["a b c"]), "does not join two tokens"),
        (build_bpe_json(merges=["no such"]), "does not join two tokens"),
    ],
)
def test_unsupported_tokenizers_are_rejected(tokenizer, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        models.open_model(write_checkpoint(tmp_path, *build_checkpoint(), tokenizer))


def test_special_tokens_and_filler_agree_with_the_gguf_package(tmp_path):
    import gguf

    config, tensors = build_checkpoint(pad_token_id=3, eos_token_id=[4, 2])
    write_checkpoint(tmp_path, config, tensors, unk_token="<unk>", add_bos_token=True)
    keys, expected = models.open_model(tmp_path).metadata, gguf.SpecialVocab(tmp_path, True)
    names = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
    actual = {role: keys[f"tokenizer.ggml.{name}_token_id"] for role, name in names.items()}
    assert actual == expected.special_token_ids
    assert keys["tokenizer.ggml.merges"] == expected.merges
    assert keys["tokenizer.ggml.add_bos_token"] is True
    assert keys["tokenizer.ggml.tokens"][-1] == "[PAD511]"
    assert keys["tokenizer.ggml.token_type"][[1, 5, 6, -1]].tolist() == [3, 4, 1, 5]


def test_chat_templates_are_read_from_all_transformers_locations(tmp_path):
    listed = [{"name": "default", "template": "old"}, {"name": "tool_use", "template": "tools"}]
    write_checkpoint(tmp_path, *build_checkpoint(), chat_template=listed)
    (tmp_path / "chat_template.jinja").write_text("a\nb", "utf-8-sig", newline="\r\n")
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/._a.jinja").write_bytes(b"\0\5\x16\7")  # from macOS
    templates = {k: v for k, v in models.open_model(tmp_path).metadata.items() if "chat" in k}
    assert templates == {
        "tokenizer.chat_template": "a\nb",
        "tokenizer.chat_template.tool_use": "tools",
        "tokenizer.chat_templates": ["tool_use"],
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({}))
    (tmp_path / "chat_template.jinja").unlink()
    assert not any("chat" in key for key in models.open_model(tmp_path).metadata)
