"""llama.cpp starts, splits and stops a converted model's text as the checkpoint's files say."""

import io
import json

import pytest

import nq
from nq import models
from nq.models.tokenization.chat_template import render_chat_prompt
from tests.models.llama_cpp_reference import load_llama_cpp_model
from tests.models.tiny_models import (
    VOCABULARY_SIZE,
    build_added_token,
    build_bpe_json,
    build_checkpoint,
    build_sentencepiece_json,
    generate_text,
    train_sentencepiece_model,
    write_checkpoint,
)

llama_cpp = pytest.importorskip("llama_cpp")
sentencepiece = pytest.importorskip("sentencepiece")

# llama.cpp recognizes none of these by text, so their roles come from the metadata alone.
SPECIAL = ["<|begin|>", "<|stop|>", *(f"<|{letter}|>" for letter in "abcdef")]
BOS, EOS, *OTHERS = range(500, 500 + len(SPECIAL))
NO_ROLES = {"bos_token": None, "eos_token": None}


def write_custom_checkpoint(directory, files=(), spec=None, config=(), **tokenizer_config):
    """Write a checkpoint with extra JSON `files`, and with `spec` merged into its tokenizer."""
    tokenizer = build_bpe_json()
    vocabulary = list(tokenizer["model"]["vocab"].items())
    tokenizer["model"]["vocab"] = {f"word{i}" if i < 6 else text: i for text, i in vocabulary}
    tokenizer["added_tokens"] = [build_added_token(i, text) for i, text in enumerate(SPECIAL, BOS)]
    roles = {"bos_token": "<|begin|>", "eos_token": "<|stop|>", "chat_template": None}
    write_checkpoint(
        directory,
        *build_checkpoint(**dict(config)),
        tokenizer | (spec or {}),
        **roles | tokenizer_config,
    )
    for name, contents in dict(files).items():
        (directory / name).write_text(json.dumps(contents))
    return directory


def load_llama_cpp_vocabulary(directory, **options):
    """Convert the vocabulary, and return llama.cpp's model and its end-of-generation ids."""
    weights = models.open_model(directory, **options)
    nq.save(directory / "vocabulary.gguf", {}, weights.metadata)
    llama = load_llama_cpp_model(directory / "vocabulary.gguf", vocab_only=True)
    vocabulary = llama_cpp.llama_model_get_vocab(llama.model)
    return llama, {i for i in range(VOCABULARY_SIZE) if llama_cpp.llama_vocab_is_eog(vocabulary, i)}


def build_post_processor(*items):
    single = [{"SpecialToken" if item != "A" else "Sequence": {"id": item}} for item in items]
    return {"post_processor": {"type": "TemplateProcessing", "single": single}}


def build_eos_files(value):
    return {"generation_config.json": {"eos_token_id": value}}


LEGACY_EOS = {"special_tokens_map.json": {"eos_token": {"content": "<|a|>"}}}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"files": build_eos_files(OTHERS[:5])}, {EOS, *OTHERS[:5]}),
        (
            {"files": build_eos_files(OTHERS[1]), "config": {"eos_token_id": OTHERS[0]}},
            {EOS, OTHERS[1]},
        ),
        ({"files": build_eos_files([50256, -1, None, 40.0])}, {EOS, 40}),
        (
            {"files": build_eos_files(None), "config": {"eos_token_id": OTHERS[:2]}},
            {EOS, *OTHERS[:2]},
        ),
        ({"config": {"eos_token_id": 2}}, {EOS}),
        ({"config": {"eos_token_id": 2}, **NO_ROLES}, {2}),
        ({"files": LEGACY_EOS}, {OTHERS[0]}),
        ({"files": LEGACY_EOS, "added_tokens_decoder": {}}, {EOS}),
        ({"config": {"eos_token_id": 50256}, **NO_ROLES}, {VOCABULARY_SIZE - 1}),
    ],
)
def test_generation_stops_at_every_eos_and_no_other_token(options, expected, tmp_path):
    assert load_llama_cpp_vocabulary(write_custom_checkpoint(tmp_path, **options))[1] == expected
    assert models.Tokenizer(models.open_model(tmp_path).metadata).stops == expected


def test_invalid_eos_is_reported_and_no_ordinary_token_starts_a_text(tmp_path):
    write_custom_checkpoint(tmp_path, config={"eos_token_id": 50256, "bos_token_id": 1}, **NO_ROLES)
    assert "eos_token_id 50256 is not an id" in models.plan_model(tmp_path).notes[0]
    assert load_llama_cpp_vocabulary(tmp_path)[0].token_bos() == VOCABULARY_SIZE - 1


@pytest.mark.parametrize(
    ("options", "before", "after"),
    [
        ({"spec": build_post_processor("<|begin|>", "A"), "add_bos_token": False}, [BOS], []),
        ({"spec": build_post_processor("A"), "add_bos_token": True, "add_eos_token": True}, [], []),
        ({"spec": build_post_processor("<|a|>", "A", "<|b|>")}, OTHERS[:1], OTHERS[1:2]),
        ({"add_bos_token": True, "bos_token": None, "config": {"bos_token_id": BOS}}, [], []),
        ({"add_eos_token": True}, [], [EOS]),
    ],
)
def test_bos_and_eos_are_added_as_configured(options, before, after, tmp_path):
    llama, stops = load_llama_cpp_vocabulary(write_custom_checkpoint(tmp_path, **options))
    assert llama.tokenize(b"a") == [*before, 6 + ord("a"), *after]
    assert EOS in stops


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"files": build_eos_files("503")}, "must be one or more integers"),
        ({"files": build_eos_files(OTHERS)}, "can stop at only 5"),
        ({"spec": build_post_processor("<|a|>", "<|b|>", "A")}, "at most one token"),
        ({"config": {"vocab_size": EOS}}, r"'<\|stop\|>' .* not below vocab_size"),
        ({"config": {"vocab_size": EOS + 1}, "chat_template": "<|b|>"}, r"'<\|b\|>' .* no row"),
        (
            {"added_tokens_decoder": {BOS: {"content": "<new>"}}, "chat_template": "<new>"},
            "belongs to another token",
        ),
        ({"spec": {"model": {"vocab": {"a": 0, "b": 0}}}}, "'a' and 'b' share the id 0"),
        ({"spec": {"model": {"end_of_word_suffix": "</w>"}}}, "end_of_word_suffix"),
    ],
)
def test_tokens_that_gguf_cannot_express_are_rejected(options, message, tmp_path):
    with pytest.raises(nq.FileFormatError, match=message):
        models.open_model(write_custom_checkpoint(tmp_path, **options))


def test_repeated_token_keeps_the_id_that_transformers_gives_it(tmp_path):
    repeated = {"<|a|>": 510, "word1": 509, "[PAD511]": 508, "<pad>": 512}
    llama, _ = load_llama_cpp_vocabulary(
        write_custom_checkpoint(tmp_path, {"added_tokens.json": repeated})
    )
    assert llama.tokenize(b"<|a|>word1[PAD511]", special=True) == [OTHERS[0], 1, 508]
    assert "'<pad>'" in models.open_model(tmp_path).notes[0]


def test_whitespace_stripping_in_a_chat_is_reported(tmp_path):
    listed = {"509": {"content": "<turn>", "rstrip": True}}
    write_custom_checkpoint(tmp_path, added_tokens_decoder=listed, chat_template="<turn>\n")
    assert "'<turn>' strips adjacent whitespace" in models.open_model(tmp_path).notes[0]


def test_template_keeps_variables_that_gguf_has_no_key_for(tmp_path):
    template = "\n{{ bos_token }}[{{ pad_token }}{{ turn_token }}{{ eos_token }}]"
    names = {"pad_token": "<|a|>", "extra_special_tokens": {"turn_token": "<|b|>"}}
    write_custom_checkpoint(tmp_path, chat_template=template, bos_token=None, **names)
    metadata = models.open_model(tmp_path).metadata
    prompt = render_chat_prompt(metadata["tokenizer.chat_template"], models.Tokenizer(metadata), "")
    assert prompt == "\n[<|a|><|b|><|stop|>]"


def test_vocab_and_merges_replace_tokenizer_json(tmp_path):
    spec = json.loads((write_custom_checkpoint(tmp_path) / "tokenizer.json").read_text())
    text = f"{generate_text(200)}<|stop|>".encode()
    expected = load_llama_cpp_vocabulary(tmp_path, pre_tokenizer="qwen2")[0].tokenize(
        text, special=True
    )
    files = {
        "vocab.json": spec["model"]["vocab"] | {"<|stop|>": EOS},
        "added_tokens.json": {"<|begin|>": BOS},
    }
    directory = write_custom_checkpoint(
        tmp_path / "legacy", files, tokenizer_class="Qwen2Tokenizer"
    )
    (directory / "tokenizer.json").unlink()
    lines = "\n".join(["#version: 0.2", *spec["model"]["merges"], " ", ""])
    (directory / "merges.txt").write_text(lines, "utf-8-sig", newline="\r\n")
    assert load_llama_cpp_vocabulary(directory)[0].tokenize(text, special=True) == expected
    (directory / "tokenizer_config.json").unlink()
    with pytest.raises(ValueError, match="--pre-tokenizer"):
        models.open_model(directory)


def train_sentencepiece(**options):
    defaults = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(generate_text(200).splitlines()), model_writer=(out := io.BytesIO()),
        vocab_size=340, hard_vocab_limit=False, minloglevel=2, num_threads=1, **defaults | options,
    )  # fmt: skip
    return out.getvalue()


def test_tokenizer_json_overrides_stale_tokenizer_model(tmp_path):
    spec = build_sentencepiece_json()
    spec["model"]["vocab"] |= {"ж": 400, "▁ж": 401}
    spec["model"]["merges"].append(["▁", "ж"])
    write_checkpoint(tmp_path, *build_checkpoint(), spec)
    (tmp_path / "tokenizer.model").write_bytes(train_sentencepiece_model())
    assert load_llama_cpp_vocabulary(tmp_path)[0].tokenize("ж".encode()) == [1, 401]


def test_user_defined_pieces_are_matched_whole(tmp_path):
    proto = train_sentencepiece(user_defined_symbols=["<sep>", "7"])
    original = sentencepiece.SentencePieceProcessor(model_proto=proto)
    llama, _ = load_llama_cpp_vocabulary(write_checkpoint(tmp_path, *build_checkpoint(), proto))
    assert llama.tokenize(b"a7the<sep>") == [1, *original.encode("a7the<sep>")]
    assert "normalizes whitespace" in models.open_model(tmp_path).notes[0]


def add_unmerged_piece():
    spec = build_sentencepiece_json()
    spec["model"]["vocab"] |= {"ж": 400, "жж": 401}
    return spec


@pytest.mark.parametrize(
    ("build_tokenizer", "message"),
    [
        (lambda: train_sentencepiece(model_type="unigram"), "is a Unigram model"),
        (lambda: train_sentencepiece(byte_fallback=False), "lacks the byte piece"),
        (lambda: build_sentencepiece_json() | {"normalizer": {"type": "NFKC"}}, "step 'NFKC'"),
        (add_unmerged_piece, r"as \['ж', 'ж'\], but llama.cpp would give \['жж'\]"),
    ],
)
def test_sentencepiece_that_llama_cpp_would_misread_is_rejected(build_tokenizer, message, tmp_path):
    with pytest.raises(nq.FileFormatError, match=message):
        models.open_model(write_checkpoint(tmp_path, *build_checkpoint(), build_tokenizer()))
