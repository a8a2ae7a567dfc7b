"""`Tokenizer`: encodes text and decodes tokens as llama.cpp does, from a model's GGUF metadata.

The vocabulary is translated into a tokenizer.json for the `tokenizers` library, which applies the
BPE merges. Special tokens and decoding are handled here.
"""

from __future__ import annotations

import codecs
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain, pairwise
from numbers import Real
from typing import Any

import numpy as np

from nq.core.optional_dependencies import require_extra
from nq.core.validation import check_integer
from nq.io.reading import FileFormatError
from nq.models.tokenization.pre_tokenizers import (
    PRE_TOKENIZER_ALIASES,
    PRE_TOKENIZERS,
    PreTokenizer,
)
from nq.models.tokenization.token_types import (
    BYTE,
    CONTROL,
    KEY_PREFIX,
    NORMAL,
    SPACE,
    UNKNOWN,
    USER_DEFINED,
    TokenRoles,
    get_tokenizer_keys,
)

# In characters: SentencePiece's limit for llama; for gpt2, the length at which `tokenizers` panics.
MAX_PIECE_LENGTH = {"llama": 512, "gpt2": 16_000}
# Byte-level BPE escapes non-printable bytes as the code points from U+0100. This reverses that.
BYTE_UNESCAPES = str.maketrans(dict(enumerate([*range(33), *range(127, 161), 173], 256)))
BOS_PRE_TOKENIZERS = "llama-bpe", "tekken"
SEGMENT_LENGTH = 1 << 16  # characters per call of `tokenizers`, which needs 100 bytes for each
# Positions at which every supported pre-tokenizer splits, regardless of the surrounding text.
WORD_END = re.compile(r"(?<=\S) |(?<=[^\W_])[\t\n,.;:\u3001\u3002\uff0c]")
TEMPLATE_ROLES = {
    "bos": "bos", "eos": "eos", "eot": "eot", "eom": "eom", "unk": "unknown", "pad": "padding",
    "sep": "seperator", "mask": "mask",
}  # fmt: skip


class Tokenizer:
    """The SentencePiece or byte-level BPE tokenizer that a model's GGUF `metadata` describes.

    `pieces` lists each token's text by id. `bos` is the id of the beginning-of-sequence token, or
    None if the model adds none. `stops` is the set of end-of-generation token ids.
    Raises ValueError for an unsupported tokenizer, and FileFormatError for a corrupt one.
    """

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        keys = get_tokenizer_keys(metadata)
        tokenizer_type = str(keys.get("model"))
        if tokenizer_type not in MAX_PIECE_LENGTH or not isinstance(keys.get("tokens"), list):
            raise ValueError(
                f"cannot use a tokenizer of type {tokenizer_type!r}; nq reads gpt2 (BPE) and llama "
                "(SentencePiece), with their tokens"
            )
        self.pieces: list[str] = keys["tokens"]
        pre_name = PRE_TOKENIZER_ALIASES.get(pre := str(keys.get("pre")), pre)
        if tokenizer_type == "gpt2" and pre_name not in PRE_TOKENIZERS:
            raise ValueError(
                f"cannot tokenize for a model whose tokenizer.ggml.pre is {pre!r}; "
                f"nq supports {', '.join(sorted([*PRE_TOKENIZERS, *PRE_TOKENIZER_ALIASES]))}"
            )
        try:
            _check_keys(keys, tokenizer_type)
            self._load_vocabulary(tokenizer_type, pre_name, keys)
        except ValueError as error:
            raise FileFormatError(f"the model's tokenizer is corrupt: {error!r}") from None

    def _load_vocabulary(self, tokenizer_type: str, pre_name: str, keys: dict[str, Any]) -> None:
        self._ids = ids = {piece: index for index, piece in enumerate(self.pieces)}
        self._byte_level = tokenizer_type == "gpt2"
        if self._byte_level:
            spec = _build_bpe_spec(ids, keys["merges"], PRE_TOKENIZERS[pre_name])
        else:
            spec = _build_sentencepiece_spec(ids, keys)
            keys = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2} | keys
        self._prefix = " " * (not self._byte_level and bool(keys.get("add_space_prefix", True)))
        roles = TokenRoles(ids, keys)
        self.special_token_ids = {
            k: roles.ids[v] for k, v in TEMPLATE_ROLES.items() if v in roles.ids
        }
        adds_bos = keys.get("add_bos_token", not self._byte_level or pre_name in BOS_PRE_TOKENIZERS)
        self.bos, self.stops = self.special_token_ids.get("bos") if adds_bos else None, roles.stops
        token_types = np.array(keys.get("token_type", [NORMAL] * len(self.pieces)), float)
        self._token_types = token_types.reshape(len(self.pieces))
        self._token_types[list(roles.types)] = list(roles.types.values())
        self._user_pattern = self._compile_pattern(USER_DEFINED)
        self._special_pattern = self._compile_pattern(USER_DEFINED, CONTROL, UNKNOWN)
        self._encode_segment = load_encoder(json.dumps({"version": "1.0", **spec}))

    def _compile_pattern(self, *types: int) -> re.Pattern[str]:
        """Compile a pattern that matches the longest token whose type is in `types`."""
        ids = np.flatnonzero(np.isin(self._token_types, types))
        texts = filter(None, (self.pieces[i] for i in ids))
        return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")

    def encode(self, text: str, *, special: bool = False, bos: bool = False) -> list[int]:
        """Return the token ids of `text`.

        With `special`, the text of a control token, such as `<s>`, is parsed as that token.
        With `bos`, the BOS token is prepended if the model uses one and `text` lacks it.
        """
        return list(self.encode_stream(text, special=special, bos=bos))

    def encode_stream(
        self, text: str, *, special: bool = False, bos: bool = False
    ) -> Iterator[int]:
        """Yield the token ids of `encode` lazily, in bounded memory."""
        pattern = self._special_pattern if special else self._user_pattern
        tokens = chain.from_iterable(self._encode_segments(text, pattern))
        if not bos or self.bos is None:
            return tokens
        first = next(tokens, self.bos)
        return chain([self.bos], [] if first == self.bos else [first], tokens)

    def _encode_segments(self, text: str, pattern: re.Pattern[str]) -> Iterator[list[int]]:
        start = 0
        for match in chain(pattern.finditer(text), [None]):
            stop, prefix = match.start() if match else len(text), self._prefix
            while start < stop:
                end = self._find_boundary(text, start + SEGMENT_LENGTH, stop)
                text[start:end].encode()  # raises on a lone surrogate
                segment = prefix + text[start:end]
                yield self._encode_segment(
                    segment if self._byte_level else segment.replace(" ", SPACE)
                )
                start, prefix = end, ""
            if match:
                yield [self._ids[match[0]]]
                start = match.end()

    def _find_boundary(self, text: str, start: int, stop: int) -> int:
        """Return the first index from `start` that no token can span, or else `stop`."""
        for match in WORD_END.finditer(text, min(start, stop), stop):
            pair = text[match.start() - 1 : match.end()].replace(" ", SPACE)
            if self._byte_level or tuple(pair) not in self._adjacent_characters:
                return match.start()
        return stop

    @cached_property
    def _adjacent_characters(self) -> set[tuple[str, str]]:
        return set(chain.from_iterable(map(pairwise, self.pieces)))

    def decode(self, tokens: Iterable[int]) -> str:
        """Return the text of `tokens`, without control tokens. Any leading space is kept."""
        return "".join(self.decode_stream(tokens))

    def decode_stream(self, tokens: Iterable[int]) -> Iterator[str]:
        """Yield the text of `decode` incrementally, never splitting a UTF-8 character."""
        return codecs.iterdecode(map(self._decode_token, tokens), "utf-8", "replace")

    def _decode_token(self, token: int) -> bytes:
        """Return the bytes of `token`. `tokenizers`' stream decoder fails on invalid UTF-8."""
        token = check_integer(token, "token", 0, len(self.pieces) - 1)
        piece, token_type = self.pieces[token], self._token_types[token]
        if token_type == BYTE:
            return bytes.fromhex(piece[3:5])
        if token_type != NORMAL:
            return piece.encode() if token_type == USER_DEFINED else b""
        if self._byte_level:
            return piece.translate(BYTE_UNESCAPES).encode("latin-1", "replace")
        return piece.replace(SPACE, " ").encode()


def _check_keys(keys: dict[str, Any], tokenizer_type: str) -> None:
    """Raise ValueError for a `tokenizer.ggml` entry of the wrong type or length."""
    tokens, max_length = keys["tokens"], MAX_PIECE_LENGTH[tokenizer_type]
    for key in ("tokens", "merges") if tokenizer_type == "gpt2" else ("tokens",):
        is_list = isinstance(values := keys.get(key, 0), list | tuple | np.ndarray)
        if not is_list or not all(isinstance(value, str) for value in values):
            raise ValueError(f"{KEY_PREFIX}{key} must be a list of strings")
    if max(map(len, tokens), default=0) > max_length:
        raise ValueError(f"a token is longer than {max_length:,} characters")
    if tokenizer_type == "llama" and "scores" in keys:
        scores = np.asarray(keys["scores"], float)
        if scores.ndim != 1 or len(scores) < len(tokens):
            raise ValueError(f"{KEY_PREFIX}scores must have a value for all {len(tokens)} tokens")
    for key, value in keys.items():
        if key.endswith("_token_id") and not (isinstance(value, Real) and math.isfinite(value)):
            raise ValueError(f"{KEY_PREFIX}{key} must be an integer")


def load_encoder(spec: str) -> Callable[[str], list[int]]:
    """Build the `tokenizers` library's encoder for `spec`, the contents of a tokenizer.json."""
    with require_extra("models"):
        import tokenizers

    try:
        tokenizer: Any = tokenizers.Tokenizer.from_str(spec)
        # Only a compiled tokenizer encodes in version 1, and transformers requires version 0.23.
        encoder = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    except Exception as error:  # version 0.23 raises Exception itself, not a subclass
        raise ValueError(str(error)) from None
    return lambda text: encoder.encode(text).ids


def _build_split_step(pattern: str) -> dict[str, Any]:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _build_bpe_spec(
    ids: dict[str, int], merges: Sequence[str], pre_tokenizer: PreTokenizer
) -> dict[str, Any]:
    """Build the contents of a tokenizer.json for a byte-level BPE vocabulary."""
    pairs = [merge.partition(" ")[::2] for merge in merges]
    for left, right in pairs:
        if left + right not in ids:  # such a merge can make `tokenizers` 0.23 panic
            raise ValueError(f"the merge of {left!r} and {right!r} is not a token")
    steps = [
        *[{"type": "Digits", "individual_digits": True}] * pre_tokenizer.splits_digits,
        _build_split_step(pre_tokenizer.pattern),
        {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False},
    ]
    model = {
        "type": "BPE",
        "vocab": ids,
        "merges": pairs,
        "ignore_merges": pre_tokenizer.ignore_merges,
    }
    return {"model": model, "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}


def _build_sentencepiece_spec(ids: dict[str, int], keys: dict[str, Any]) -> dict[str, Any]:
    """Build the contents of a tokenizer.json whose merges are ordered by SentencePiece's scores.

    Among equal scores, as in runs of spaces, SentencePiece merges the leftmost pair. Ordering those
    merges by the length of their left part, descending, has the same effect.
    """
    pieces = keys["tokens"]  # the pairs share these strings
    costs = (-np.asarray(keys.get("scores", np.zeros(len(pieces))), float)).tolist()
    merges = sorted(
        (pieces[ids[piece[:split]]], pieces[ids[piece[split:]]])
        for piece in ids
        for split in range(1, len(piece))
        if piece[:split] in ids and piece[split:] in ids
    )
    # Two stable sorts, because a tuple key for each merge would double the memory.
    merges.sort(key=lambda pair: len(pair[0]), reverse=True)
    merges.sort(key=lambda pair: costs[ids[pair[0] + pair[1]]])
    spec = {"model": {"type": "BPE", "vocab": ids, "merges": merges, "byte_fallback": True}}
    # If no piece spans two words, splitting at spaces gives the same tokens in less memory.
    if not any(SPACE in piece.lstrip(SPACE) for piece in ids):
        spec["pre_tokenizer"] = _build_split_step(f"{SPACE}+[^{SPACE}]*")
    return spec
