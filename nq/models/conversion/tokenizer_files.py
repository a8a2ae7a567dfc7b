"""A checkpoint's base vocabulary: from tokenizer.json, tokenizer.model, or vocab.json."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from nq.core.optional_dependencies import require_extra
from nq.io.reading import read_json, read_metadata_file, read_utf8
from nq.models.conversion.compatibility import check_byte_pieces
from nq.models.conversion.config import Json
from nq.models.conversion.token_probe import check_probe, encode_by_merges, encode_by_scores
from nq.models.tokenization.pre_tokenizers import identify_pre_tokenizer
from nq.models.tokenization.token_types import BYTE, NORMAL, SPACE, UNKNOWN, USER_DEFINED, Token

LEGACY_PRE_TOKENIZERS = {"GPT2Tokenizer": "gpt-2", "Qwen2Tokenizer": "qwen2"}
SENTENCEPIECE_ALGORITHMS = {1: "Unigram", 2: "BPE", 3: "word", 4: "character"}
NORMALIZATION_PROBE = "a  b\n\tc \ufb01\uff21\u00b2"


class BaseVocabulary(NamedTuple):
    tokens: dict[int, Token]  # by id
    keys: Json  # the tokenizer's `tokenizer.ggml` settings
    notes: tuple[str, ...] = ()


def read_base_vocabulary(
    directory: Path, spec: Json, tokenizer_config: Json, pre_tokenizer: str | None
) -> BaseVocabulary:
    """Read the vocabulary without added tokens. `spec`, the tokenizer.json, takes priority."""
    model, proto_path = spec.get("model", {}), directory / "tokenizer.model"
    steps = list_steps(spec, "pre_tokenizer", "pretokenizers")
    steps += list_steps(spec, "normalizer", "normalizers")
    if model.get("type", "BPE") != "BPE":
        raise ValueError(f"its model is {model.get('type')}, but only BPE is supported")
    for key in ("continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(key):
            raise ValueError(f"llama.cpp does not support BPE with {key} = {model[key]!r}")
    merges = [m.split(" ") if isinstance(m, str) else m for m in model.get("merges", [])]
    if any(step["type"] == "ByteLevel" for step in steps):
        tokens, keys = _convert_byte_pairs(model["vocab"], merges)
        name = pre_tokenizer or identify_pre_tokenizer(steps, bool(model.get("ignore_merges")))
        return BaseVocabulary(tokens, keys | {"pre": name.lower()})
    has_proto = os.path.lexists(proto_path)
    if not spec and not has_proto and os.path.lexists(directory / "vocab.json"):
        return _read_legacy_files(directory, tokenizer_config, pre_tokenizer)
    if pre_tokenizer is not None:
        raise ValueError("it is not byte-level BPE, so takes no pre-tokenizer")
    if model.get("byte_fallback"):
        keys = _build_sentencepiece_keys(_check_steps(steps))
        return BaseVocabulary(_convert_merges(model, merges, steps), keys)
    if not has_proto:
        raise ValueError("there is no tokenizer.model, nor a tokenizer.json that covers all bytes")
    base = _read_sentencepiece(proto_path)
    added_ids = {entry["id"] for entry in spec.get("added_tokens", [])}
    for text, index in model.get("vocab", {}).items():
        if index not in added_ids and base.tokens.get(index, Token("")).text != text:
            raise ValueError(
                f"tokenizer.json has no byte fallback, and tokenizer.model lacks its token {text!r}"
            )
    return base


def list_steps(spec: Json, stage: str, members: str) -> list[Json]:
    """Flatten a `stage` of tokenizer.json, which is absent, one step, or a nested sequence."""
    if not (step := spec.get(stage)):
        return []
    if step["type"] != "Sequence":
        return [step]
    return [
        inner for member in step[members] for inner in list_steps({stage: member}, stage, members)
    ]


def _index_tokens(vocabulary: dict[str, int]) -> dict[int, Token]:
    tokens = {index: Token(text) for text, index in vocabulary.items()}
    if len(tokens) < len(vocabulary):
        text, index = next((t, i) for t, i in vocabulary.items() if tokens[i].text != t)
        raise ValueError(f"the tokens {text!r} and {tokens[index].text!r} share the id {index}")
    return tokens


def _convert_byte_pairs(
    vocabulary: dict[str, int], merges: list[list[str]]
) -> tuple[dict[int, Token], Json]:
    for pair in merges:
        if len(pair) != 2 or not {*pair, "".join(pair)} <= vocabulary.keys():
            raise ValueError(f"the merge {pair} does not join two tokens into a third")
    joined = [f"{a.replace(' ', 'Ġ')} {b.replace(' ', 'Ġ')}" for a, b in merges]
    return _index_tokens(vocabulary), {"model": "gpt2", "pre": "default", "merges": joined}


def _read_legacy_files(
    directory: Path, tokenizer_config: Json, pre_tokenizer: str | None
) -> BaseVocabulary:
    """Read vocab.json and merges.txt, inferring the pre-tokenizer from `tokenizer_class`."""
    class_name = str(tokenizer_config.get("tokenizer_class")).removesuffix("Fast")
    implied = None if tokenizer_config.get("add_prefix_space") else class_name
    if not (name := pre_tokenizer or LEGACY_PRE_TOKENIZERS.get(str(implied))):
        raise ValueError(
            f"vocab.json does not say how {class_name} splits text, and there is no "
            "tokenizer.json. Pass llama.cpp's name for its pre-tokenizer with --pre-tokenizer"
        )
    lines = read_utf8(directory / "merges.txt").split("\n")
    merges = [line.split() for line in lines if line.strip() and not line.startswith("#version")]
    if not merges:
        raise ValueError("merges.txt lists no merges")
    tokens, keys = _convert_byte_pairs(read_json(directory / "vocab.json"), merges)
    return BaseVocabulary(tokens, keys | {"pre": name.lower()})


def _build_sentencepiece_keys(add_space_prefix: bool) -> Json:
    return {"model": "llama", "pre": "default", "add_space_prefix": add_space_prefix}


def _check_steps(steps: list[Json]) -> bool:
    """Reject `steps` that llama.cpp does not implement. Return whether a space is prepended."""
    has_prefix = False
    for step in steps:
        match step:
            case {"type": "Prepend"}:
                has_prefix = True
            case {"type": "Metaspace"}:
                has_prefix |= bool(
                    step.get("prepend_scheme") != "never" and step.get("add_prefix_space", True)
                )
            case {"type": "Replace" | "Split", "pattern": {"String": " "}}:
                pass
            case {"type": "NFC"} | {"type": "Digits", "individual_digits": True}:
                pass
            case _:
                raise ValueError(
                    f"llama.cpp does not support tokenizer.json's step {step['type']!r}"
                )
    return has_prefix


def _convert_merges(model: Json, merges: list[list[str]], steps: list[Json]) -> dict[int, Token]:
    """Recover a SentencePiece model's tokens from tokenizer.json, scoring them by merge rank."""
    check_byte_pieces(vocabulary := model["vocab"])
    pair_ranks = {(left, right): rank for rank, (left, right) in enumerate(merges)}
    ranks = {left + right: rank for (left, right), rank in reversed(pair_ranks.items())}
    tokens = _index_tokens(vocabulary)
    for index, (text, _, _) in tokens.items():
        token_type = BYTE if re.fullmatch("<0x[0-9A-F]{2}>", text) else NORMAL
        token_type = UNKNOWN if text == model.get("unk_token") else token_type
        tokens[index] = Token(text, token_type, -ranks.get(text, len(merges)))
    splits_digits = any(step["type"] == "Digits" for step in steps)

    def encode_text(text: str) -> list[str]:
        words = re.findall(r"\d|\D+", text) if splits_digits else [text]
        return [piece for word in words for piece in encode_by_merges(word, pair_ranks)]

    check_probe("tokenizer.json", tokens.values(), lambda text: (text, encode_text(text)))
    return tokens


def _read_sentencepiece(path: Path) -> BaseVocabulary:
    with require_extra("models"):
        import sentencepiece

    proto = read_metadata_file(path)
    try:
        model = sentencepiece.SentencePieceProcessor(model_proto=proto)
    except RuntimeError:
        raise ValueError("tokenizer.model is not a SentencePiece model") from None
    # The library exposes neither the algorithm nor which pieces are user-defined.
    fields = list(_parse_protobuf(proto))
    trainer = {k: v for number, spec in fields if number == 2 for k, v in _parse_protobuf(spec)}
    if (algorithm := SENTENCEPIECE_ALGORITHMS.get(trainer.get(3, 1))) != "BPE":
        raise ValueError(f"tokenizer.model is a {algorithm} model, but only BPE is supported")
    types = [dict(_parse_protobuf(piece)).get(3, NORMAL) for number, piece in fields if number == 1]
    tokens = {i: Token(model.id_to_piece(i), k, model.get_score(i)) for i, k in enumerate(types)}
    scores = {token.text: token.score for token in tokens.values()}
    check_byte_pieces(scores)
    for index, token in tokens.items():  # llama.cpp puts a space after a user-defined token
        if token.type == USER_DEFINED and len(encode_by_scores(token.text, scores)) == 1:
            tokens[index] = token._replace(type=NORMAL)

    def encode_text(text: str) -> tuple[str, list[str]]:
        return model.normalize(text), model.encode(text, out_type=str)

    check_probe(path.name, tokens.values(), encode_text)
    has_prefix, notes = model.normalize("a").startswith(SPACE), []
    if model.normalize(NORMALIZATION_PROBE).lstrip(SPACE) != NORMALIZATION_PROBE.replace(
        " ", SPACE
    ):
        notes.append("tokenizer.model normalizes whitespace or Unicode, and llama.cpp does not")
    return BaseVocabulary(tokens, _build_sentencepiece_keys(has_prefix), tuple(notes))


def _parse_protobuf(message: bytes) -> Iterator[tuple[int, Any]]:
    """Yield member field's number and its value, an integer or bytes."""
    position = 0

    def read_varint() -> int:
        nonlocal position
        value = shift = 0
        while True:
            byte, position = message[position], position + 1
            value, shift = value | (byte & 0x7F) << shift, shift + 7
            if byte < 0x80:
                return value

    while position < len(message):
        number, wire_type = divmod(read_varint(), 8)
        if wire_type == 0:
            yield number, read_varint()
        else:
            size = read_varint() if wire_type == 2 else {1: 8, 5: 4}[wire_type]
            position += size
            yield number, message[position - size : position]
