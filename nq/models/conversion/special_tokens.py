"""Resolves BOS, EOS and the other special tokens from the five checkpoint files that name them."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from nq.models.conversion.config import Json, read_settings
from nq.models.conversion.tokenizer_files import list_steps
from nq.models.tokenization.token_types import (
    CONTROL,
    NORMAL,
    STOP_ROLES,
    UNUSED,
    Token,
    TokenRoles,
)

SENTENCEPIECE_DEFAULTS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
INVALID_BYTE_TOKENS = {"llama": "<0xFF>", "gpt2": "\xff"}  # 0xFF never occurs in UTF-8


def read_named_tokens(directory: Path, tokenizer_config: Json) -> tuple[dict[str, str], set[str]]:
    """Return special tokens' texts by variable name, such as `eos_token`, and the set of all."""
    legacy = read_settings(directory / "special_tokens_map.json")
    # transformers prefers the legacy file, unless the config is recent enough to replace it.
    is_recent = "added_tokens_decoder" in tokenizer_config
    entries = legacy | tokenizer_config if is_recent else tokenizer_config | legacy
    extra = entries.get("extra_special_tokens") or entries.get("additional_special_tokens", [])
    entries |= extra if isinstance(extra, dict) else {}
    named = {k: text for k, v in entries.items() if k.endswith("_token") and (text := _get_text(v))}
    listed = map(_get_text, extra if isinstance(extra, list) else [])
    return named, {*named.values(), *filter(None, listed)}


def _get_text(entry: Any) -> str | None:
    text = entry.get("content") if isinstance(entry, dict) else entry
    return text if isinstance(text, str) else None


def _read_ids(file_name: str, config: Json, key: str) -> list[int]:
    value = config.get(key, [])
    ids = [index for index in (value if isinstance(value, list) else [value]) if index is not None]
    if not all(type(index) in (int, float) and index % 1 == 0 for index in ids):
        raise ValueError(f"{file_name}'s {key} must be one or more integers, not {value!r}")
    return list(map(int, ids))


class SpecialTokens:
    """Builds the keys that make llama.cpp start and stop a text where transformers does."""

    def __init__(
        self,
        directory: Path,
        tokens: list[Token],
        model: str,
        named: dict[str, str],
        config: Json,
    ) -> None:
        self._tokens, self._model = tokens, model
        self._ids = {token.text: index for index, token in enumerate(tokens)}
        defaults = SENTENCEPIECE_DEFAULTS if model == "llama" else {}
        self.named = {k: v for k, v in defaults.items() if v in self._ids} | named
        self._explicit, self.notes = named, list[str]()
        self._configs = {
            "generation_config.json": read_settings(directory / "generation_config.json"),
            "config.json": config,
        }

    def build_keys(self, spec: Json, tokenizer_config: Json) -> Json:
        """Return the `tokenizer.ggml` entries for special tokens. `spec` is tokenizer.json."""
        added = self._find_added_ids(spec, tokenizer_config)
        stops = list(dict.fromkeys(added["eos"] + self._find_role_ids("eos")))
        if not stops:
            self.notes.append("no file names a valid EOS token, so generation may never stop")
        # llama.cpp defaults an omitted BOS or EOS id to a normal token (id 11 in BPE).
        eos = stops[0] if stops else self._choose_placeholder()
        bos = added["bos"] + self._find_role_ids("bos") + stops[:1] or [self._choose_placeholder()]
        ids = {"bos": bos[0], "eos": eos}
        for role, name in (("unk", "unknown"), ("pad", "padding")):
            if role_ids := self._find_role_ids(role):
                ids[name] = role_ids[0]
        keys: Json = {f"{role}_token_id": np.uint32(index) for role, index in ids.items()}
        keys |= self._assign_stop_roles(stops, keys)
        return keys | {f"add_{role}_token": bool(added_ids) for role, added_ids in added.items()}

    def _find_added_ids(self, spec: Json, tokenizer_config: Json) -> dict[str, list[int]]:
        """Find the ids added around every text. A post-processor overrides `add_*_token`."""
        for step in list_steps(spec, "post_processor", "processors"):
            if "single" in step:
                texts = [item.get("SpecialToken", {}).get("id") for item in step["single"]]
                tokens_by_name = {k: v["tokens"] for k, v in step.get("special_tokens", {}).items()}
                sides = texts[: texts.index(None)], texts[texts.index(None) + 1 :]
                before, after = (
                    [t for k in side for t in tokens_by_name.get(k, [k])] for side in sides
                )
                break
            if "cls" in step:
                before, after = step["cls"][:1], step["sep"][:1]
                break
        else:
            adds_bos = tokenizer_config.get("add_bos_token", self._model == "llama" and not spec)
            before = [self.named.get("bos_token")] * (adds_bos is True)
            after = [self.named.get("eos_token")] * (tokenizer_config.get("add_eos_token") is True)
        added = {"bos": list(filter(None, before)), "eos": list(filter(None, after))}
        for role, texts in added.items():
            if len(texts) > 1 or not {*texts} <= self._ids.keys():
                raise ValueError(
                    f"it adds {texts} to every text as {role.upper()}, but llama.cpp adds at "
                    "most one token, which must have an id below vocab_size"
                )
        return {role: [self._ids[text] for text in texts] for role, texts in added.items()}

    def _find_role_ids(self, role: str) -> list[int]:
        """List the tokenizer's id for `role`, then the valid ids of the first config with any."""
        key = f"{role}_token"
        named = [self._ids[text]] if (text := self.named.get(key)) in self._ids else []
        if key in self._explicit and not named and role == "eos":
            self.notes.append(f"the eos_token {text!r} is not in the vocabulary, and is ignored")
        explicit = named if key in self._explicit else []
        for file_name, config in self._configs.items():
            ids = []
            for index in _read_ids(file_name, config, f"{key}_id"):
                if not 0 <= index < len(self._tokens):
                    problem = f"is not an id below vocab_size, {len(self._tokens)}"
                # A NORMAL id is usually a config default, so it is accepted only as a fallback EOS.
                elif self._tokens[index].type == NORMAL and (
                    role != "eos" or (named and file_name == "config.json")
                ):
                    problem = f"is the ordinary token {self._tokens[index].text!r}"
                else:
                    ids.append(index)
                    continue
                if role == "eos":
                    self.notes.append(
                        f"{file_name}'s eos_token_id {index!r:.30} {problem}: ignored"
                    )
            if ids:
                return explicit + ids
        return named

    def _choose_placeholder(self) -> int:
        """Choose a token that never occurs in generated text, to fill an unassigned role."""
        for token_type in (UNUSED, CONTROL):
            if matches := [
                index for index, token in enumerate(self._tokens) if token.type == token_type
            ]:
                return matches[-1]
        return self._ids.get(INVALID_BYTE_TOKENS[self._model], len(self._tokens) - 1)

    def _assign_stop_roles(self, stops: list[int], keys: Json) -> Json:
        """Assign extra `stops` to llama.cpp's other stop roles, since GGUF has one EOS id."""
        roles = TokenRoles(self._ids, keys | {"tokens": self._tokens})
        remaining = [index for index in stops if index not in roles.stops]
        free_roles = [role for role in STOP_ROLES if role not in roles.ids]
        if len(remaining) > len(free_roles):
            raise ValueError(
                f"eos_token_id lists {len(remaining)} further tokens, {remaining}, but llama.cpp "
                f"can stop at only {len(free_roles)} of them: remove some from the list"
            )
        assigned = zip(free_roles, remaining, strict=False)
        return {f"{role}_token_id": np.uint32(index) for role, index in assigned}
