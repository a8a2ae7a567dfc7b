"""Converts a checkpoint's tokenizer and chat templates to GGUF's `tokenizer.*` metadata."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nq.io.reading import read_utf8
from nq.io.tensors import Metadata
from nq.models.conversion.compatibility import check_unique_tokens
from nq.models.conversion.config import Config, Json, read_settings
from nq.models.conversion.special_tokens import SpecialTokens, read_named_tokens
from nq.models.conversion.tokenizer_files import read_base_vocabulary
from nq.models.tokenization.chat_template import bind_variables
from nq.models.tokenization.token_types import (
    BYTE,
    CONTROL,
    KEY_PREFIX,
    NORMAL,
    SPACE,
    UNKNOWN,
    UNUSED,
    USER_DEFINED,
    Token,
)

CONTROL_TEXT = re.compile("<[|\uff5c].*[|\uff5c]>")


class ConvertedVocabulary(NamedTuple):
    metadata: Metadata
    notes: list[str]  # for the user
    strips_whitespace: bool  # around added tokens, as Phi-3's tokenizer does


def convert_vocabulary(
    directory: Path, config: Config, pre_tokenizer: str | None
) -> ConvertedVocabulary:
    spec = read_settings(directory / "tokenizer.json")
    tokenizer_config = read_settings(directory / "tokenizer_config.json")
    tokens, keys, base_notes = read_base_vocabulary(
        directory, spec, tokenizer_config, pre_tokenizer
    )
    named, special_texts = read_named_tokens(directory, tokenizer_config)
    templates = _read_templates(directory, tokenizer_config)
    added = _read_added_tokens(directory, spec, tokenizer_config)
    dropped = _insert_added_tokens(tokens, added, keys["model"], bool(spec), config.vocabulary_size)
    notes = [*base_notes, *_check_dropped_tokens(dropped, named, templates, config.vocabulary_size)]
    rows = _fill_rows(tokens, special_texts, config.vocabulary_size)
    keys["tokens"] = [token.text for token in rows]
    keys["token_type"] = np.array([token.type for token in rows], np.int32)
    if keys["model"] == "llama":
        keys["scores"] = np.array([token.score for token in rows], np.float32)
        if tokenizer_config.get("add_prefix_space") is False:
            keys["add_space_prefix"] = False
    check_unique_tokens(keys["tokens"])
    special = SpecialTokens(directory, rows, keys["model"], named, config.settings)
    keys |= special.build_keys(spec, tokenizer_config)
    # llama.cpp defines only two of the variables that transformers gives a template.
    variables = {"bos_token": "", "eos_token": ""} | special.named
    for name in ("bos_token", "eos_token"):
        if variables[name] == rows[keys[f"{name}_id"]].text:
            del variables[name]
    templates = {name: bind_variables(text, variables) for name, text in templates.items()}
    for text in (*keys["tokens"], *keys.get("merges", []), *templates, *templates.values()):
        text.encode()  # rejects non-strings and lone surrogates before anything is written
    metadata = {f"{KEY_PREFIX}{key}": value for key, value in keys.items()}
    if "default" in templates:
        metadata["tokenizer.chat_template"] = templates.pop("default")
    metadata |= {f"tokenizer.chat_template.{name}": text for name, text in templates.items()}
    metadata |= {"tokenizer.chat_templates": list(templates)} if templates else {}
    stripping = [e["content"] for _, e in added if e.get("lstrip") or e.get("rstrip")]
    if in_chat := [t for t in stripping if t in metadata.get("tokenizer.chat_template", "")]:
        notes.append(
            f"GGUF cannot record that the token {in_chat[0]!r:.50} strips adjacent whitespace"
        )
    return ConvertedVocabulary(metadata, notes + special.notes, bool(stripping))


def _read_templates(directory: Path, tokenizer_config: Json) -> dict[str, str]:
    """Read the chat templates, by name. Files take priority over tokenizer_config.json."""
    configured = tokenizer_config.get("chat_template")
    configured = configured or read_settings(directory / "chat_template.json").get(
        "chat_template", []
    )
    if isinstance(configured, str):
        configured = {"default": configured}
    templates = (
        dict(configured)
        if isinstance(configured, dict)
        else {e["name"]: e["template"] for e in configured}
    )
    files = {p.stem: p for p in sorted(directory.glob("additional_chat_templates/[!.]*.jinja"))}
    for name, path in (files | {"default": directory / "chat_template.jinja"}).items():
        if os.path.lexists(path):
            templates[name] = read_utf8(path)
    return templates


def _read_added_tokens(
    directory: Path, spec: Json, tokenizer_config: Json
) -> list[tuple[int, Json]]:
    """Return each added token's id and JSON entry, in transformers' order of priority."""
    entries = [(entry["id"], entry) for entry in spec.get("added_tokens", [])]
    if "added_tokens_decoder" in tokenizer_config:
        entries += tokenizer_config["added_tokens_decoder"].items()
    else:
        legacy = read_settings(directory / "added_tokens.json")
        entries += [(index, {"content": text}) for text, index in legacy.items()]
    return [(int(index), entry) for index, entry in entries]


def _insert_added_tokens(
    tokens: dict[int, Token],
    added: list[tuple[int, Json]],
    model: str,
    has_spec: bool,
    row_count: int,
) -> dict[str, int]:
    """Update `tokens`, in which a text keeps its first id. Returns the texts that get no row."""
    ids, seen, dropped = {token.text: index for index, token in tokens.items()}, set(), {}
    for declared_index, entry in added:
        if (text := entry["content"]) in seen:
            continue
        seen.add(text)
        is_known = text in ids and tokens.get(ids[text], Token("")).text == text
        index = ids[text] if is_known else declared_index
        existing = tokens.get(index)
        # Without a tokenizer.json, this is how a placeholder piece is renamed.
        if not 0 <= index < row_count or (existing and not is_known and has_spec):
            dropped[text] = index
            if is_known:
                del tokens[index]
        elif not existing or existing.type not in (UNKNOWN, BYTE):
            is_control = entry.get("special") or CONTROL_TEXT.fullmatch(text)
            if not is_control and model == "llama":
                text = text.replace(SPACE, " ")
            score = existing.score if existing else -1000
            tokens[index] = Token(text, CONTROL if is_control else USER_DEFINED, score)
    return dropped


def _check_dropped_tokens(
    dropped: dict[str, int], named: dict[str, str], templates: dict[str, str], row_count: int
) -> list[str]:
    """Reject a `dropped` token that is the EOS or is in the chat template; report the others."""
    template = templates.get("default", "")
    required = {text for name, text in named.items() if name == "eos_token" or name in template}
    for text, index in dropped.items():
        if text in required or text in template:
            cause = "belongs to another token" if index < row_count else "is not below vocab_size"
            raise ValueError(
                f"the added token {text!r} is the EOS or in the chat template, but has no row of "
                f"the embedding: its id, {index}, {cause}"
            )
    examples = ", ".join(f"{text!r:.50}" for text in list(dropped)[:3])
    return [f"added tokens with no row of the embedding are left out: {examples}"] * bool(dropped)


def _fill_rows(tokens: dict[int, Token], special_texts: set[str], row_count: int) -> list[Token]:
    """Return one token for each row of the embedding, with `[PADn]` for unassigned ids."""
    for index, token in tokens.items():
        if type(index) is not int or (token.type == NORMAL and not 0 <= index < row_count):
            raise ValueError(f"a token has the id {index!r}, but vocab_size is {row_count}")
        # transformers never splits a special token. One character, such as "!", needs no marking.
        if (
            token.text in special_texts
            and len(token.text) > 1
            and token.type in (NORMAL, USER_DEFINED)
        ):
            tokens[index] = token._replace(type=CONTROL)
    texts = {token.text for token in tokens.values()}

    def make_filler(index: int) -> Token:
        text = f"[PAD{index}]"
        while text in texts:
            text += "_"
        return Token(text, UNUSED, -10000)

    return [tokens.get(index) or make_filler(index) for index in range(row_count)]
