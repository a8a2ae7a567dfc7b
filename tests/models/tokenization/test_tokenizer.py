"""`Tokenizer` against llama.cpp, and its handling of long texts and invalid input."""

import gguf
import numpy as np
import pytest

import nq
from nq import models
from nq.models.tokenization import token_types
from nq.models.tokenization import tokenizer as tokenizer_module
from nq.models.tokenization.pre_tokenizers import PRE_TOKENIZER_ALIASES, PRE_TOKENIZERS
from nq.models.tokenization.token_types import (
    END_OF_GENERATION_TOKENS,
    HARMONY_MARKERS,
    INFILL_TOKENS,
)
from nq.models.tokenization.tokenizer import Tokenizer
from tests.models.llama_cpp_reference import load_llama_cpp_model
from tests.models.tiny_models import VOCABULARIES, build_gguf_model, generate_text, save_gguf_model

TEXTS = [
    generate_text(2000, seed=1),
    "",
    " ",
    "  a",
    "a</s>b <s> c<think>d<unk>",
    "é\r\n\0",
    "<|im_end|>\n",
]
VARIANTS = {
    "sentencepiece": VOCABULARIES[None],
    "no prefix, no bos": VOCABULARIES[None]
    | {"tokenizer.ggml.add_space_prefix": False, "tokenizer.ggml.add_bos_token": False},
    **{
        pre_tokenizer: VOCABULARIES["smollm"] | {"tokenizer.ggml.pre": pre_tokenizer}
        for pre_tokenizer in (*PRE_TOKENIZERS, *PRE_TOKENIZER_ALIASES)
    },
}


def load_tokenizers(path, keys):
    settings = {
        key: value for key, value in build_gguf_model()[1].items() if "tokenizer" not in key
    }
    nq.save(path, {}, settings | keys)
    return Tokenizer(nq.load(path).metadata), load_llama_cpp_model(path, vocab_only=True)


@pytest.mark.parametrize("variant", VARIANTS)
def test_tokens_match_llama_cpp(variant, tmp_path):
    tokenizer, llama = load_tokenizers(tmp_path / "vocabulary.gguf", VARIANTS[variant])
    for text in TEXTS:
        for special in (False, True):
            expected = llama.tokenize(text.encode(), add_bos=True, special=special)
            assert tokenizer.encode(text, special=special, bos=True) == expected


@pytest.mark.parametrize(("pre_tokenizer", "prefix"), [(None, " "), ("smollm", "")])
def test_decode_stream_round_trips_multibyte_characters(pre_tokenizer, prefix):
    tokenizer, text = (
        Tokenizer(VOCABULARIES[pre_tokenizer]),
        generate_text(200) + "".join(map(chr, range(300))),
    )
    tokens = tokenizer.encode(f"{text}<|im_end|>", special=True, bos=True)
    assert "".join(tokenizer.decode_stream(tokens)) == prefix + text


def test_token_types_match_the_gguf_package():
    for token_type in gguf.TokenType:
        assert getattr(token_types, token_type.name) == token_type


def test_invalid_utf8_is_replaced():
    tokenizer = Tokenizer(VOCABULARIES[None])
    tokens = [tokenizer.pieces.index(piece) for piece in ("<0x33>", "<0xFF>", "<think>", "<0xE4>")]
    assert tokenizer.decode(tokens) == "3\ufffd<think>\ufffd"


def test_bos_is_not_duplicated():
    assert Tokenizer(VOCABULARIES[None]).encode("<s>a", special=True, bos=True).count(1) == 1


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("model", "bert", "type 'bert'"),
        ("pre", "falcon", "pre is 'falcon'"),
        ("tokens", ["😀" * 16_384], "longer than 16,000"),
        ("merges", None, "corrupt"),
        ("bos_token_id", np.inf, "bos_token_id must be an integer"),
        ("merges", ["no such"], "corrupt"),
        ("token_type", np.ones(3), "corrupt"),
    ],
)
def test_unsupported_or_corrupt_tokenizers_are_rejected(key, value, message):
    with pytest.raises(ValueError, match=message):
        Tokenizer(VOCABULARIES["smollm"] | {f"tokenizer.ggml.{key}": value})


@pytest.mark.parametrize("variant", ["sentencepiece", *PRE_TOKENIZERS])
def test_segment_length_does_not_change_tokens(variant, monkeypatch):
    symbols = [*"aA7 \n\t,.;:'s/中。é\u0301\x1c\xa0▁", "the", "<think>", "</s>"]
    text = generate_text(1000) + "".join(np.random.default_rng(0).choice(symbols, 5000))
    tokenizer = Tokenizer(VARIANTS[variant])
    expected = tokenizer.encode(text, special=True, bos=True)
    monkeypatch.setattr(tokenizer_module, "SEGMENT_LENGTH", 1)
    assert tokenizer.encode(text, special=True, bos=True) == expected


@pytest.mark.parametrize("pre_tokenizer", VOCABULARIES)
@pytest.mark.parametrize("unit", ["the other Ω ", "中文字。"])
def test_long_text_is_encoded_in_segments(pre_tokenizer, unit):
    tokenizer, lengths = Tokenizer(VOCABULARIES[pre_tokenizer]), []
    tokenizer._encode_segment = lambda segment: lengths.append(len(segment)) or []
    tokenizer.encode(unit * 100_000)
    assert sum(lengths) >= len(unit) * 100_000
    assert max(lengths) < tokenizer_module.SEGMENT_LENGTH + 20


@pytest.mark.parametrize(
    "texts",
    [
        END_OF_GENERATION_TOKENS,
        [text for text in END_OF_GENERATION_TOKENS if "call" not in text and "tool" not in text],
        HARMONY_MARKERS,
        *([texts[i % len(texts)] for texts in INFILL_TOKENS.values()] for i in range(9)),
    ],
)
def test_roles_that_depend_on_token_text_match_llama_cpp(texts, tmp_path):
    llama_cpp = pytest.importorskip("llama_cpp")
    keys = dict(VOCABULARIES["smollm"])
    added = [text for text in texts if text not in keys["tokenizer.ggml.tokens"]]
    keys["tokenizer.ggml.tokens"] = keys["tokenizer.ggml.tokens"] + added
    keys["tokenizer.ggml.token_type"] = keys["tokenizer.ggml.token_type"] + [1] * len(added)
    tokenizer, llama = load_tokenizers(tmp_path / "vocabulary.gguf", keys)
    vocabulary, ids = llama_cpp.llama_model_get_vocab(llama.model), range(len(tokenizer.pieces))
    assert tokenizer.stops == {i for i in ids if llama_cpp.llama_vocab_is_eog(vocabulary, i)}
    for special in (False, True):
        expected = llama.tokenize(" ".join(texts).encode(), special=special)
        assert tokenizer.encode(" ".join(texts), special=special) == expected


@pytest.mark.parametrize("name", ["notes.txt", "~/my notes", "missing/typo.TXT"])
def test_file_name_passed_as_text_is_rejected(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    for existing in ("notes.txt", "my notes"):
        (tmp_path / existing).write_text("the other")
    assert models.read_text("~/my notes") == "the other"
    with pytest.raises(ValueError, match=r"text 1 is the file name .* pass read_text"):
        models.quantize_model(save_gguf_model("in.gguf"), "out.gguf", "q8_0", calibration=[name])
