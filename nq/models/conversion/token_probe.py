"""Checking that llama.cpp will tokenize as a checkpoint's SentencePiece tokenizer does.

llama.cpp merges any adjacent pair whose concatenation is a piece, so it can differ from a list of
merges, or from a model with special pieces. Byte-level BPE keeps its merges and needs no probe.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from itertools import pairwise

from nq.models.tokenization.token_types import NORMAL, SPACE, USER_DEFINED, Token

PROBE_TEXTS = (
    "The quick brown fox doesn't jump, does it?", "In 2024 it cost $1,234.50 (+17%).",
    "def f(x):\n\treturn x**2  # square\n\n", "naïve Ωμέγα Привет 中文字 これは 😀",
)  # fmt: skip
SAMPLE_COUNT, MAX_SAMPLE_LENGTH = 200, 32  # limits on the vocabulary pieces that are also probed


def check_probe(
    file_name: str, tokens: Collection[Token], encode: Callable[[str], tuple[str, list[str]]]
) -> None:
    """Raise ValueError if llama.cpp's algorithm and `encode` tokenize any probe text differently.

    `encode` is the checkpoint's tokenizer. It returns the normalized text and its pieces.
    """
    scores = {token.text: token.score for token in tokens}
    matched_whole = [token.text for token in tokens if token.type == USER_DEFINED]
    words = [t.text for t in tokens if t.type == NORMAL and len(t.text) <= MAX_SAMPLE_LENGTH]
    samples = words[:: -max(1, len(words) // SAMPLE_COUNT)]
    for text in (*PROBE_TEXTS, *samples):
        normalized, expected = encode(text.replace(" ", SPACE))
        if any(token in normalized for token in matched_whole):
            continue
        actual = encode_by_scores(normalized, scores)
        if _expand_bytes(actual, scores) != _expand_bytes(expected, scores):
            raise ValueError(
                f"{file_name} tokenizes {text!r} as {expected}, but llama.cpp would give {actual}"
            )


def encode_by_scores(text: str, scores: Mapping[str, float]) -> list[str]:
    """Split `text` into pieces as llama.cpp does, merging the highest score first."""
    return _merge_pairs(text, lambda pair: -scores[p] if (p := "".join(pair)) in scores else None)


def encode_by_merges(text: str, ranks: Mapping[tuple[str, str], int]) -> list[str]:
    """Split `text` into pieces as a tokenizer.json does, merging the lowest rank first."""
    return _merge_pairs(text, ranks.get)


def _merge_pairs(text: str, get_rank: Callable[[tuple[str, str]], float | None]) -> list[str]:
    """Merge the leftmost pair of lowest rank, until no pair has one."""
    pieces = list(text)
    while True:
        ranks = enumerate(map(get_rank, pairwise(pieces)))
        if not (candidates := [(rank, index) for index, rank in ranks if rank is not None]):
            return pieces
        index = min(candidates)[1]
        pieces[index : index + 2] = [pieces[index] + pieces[index + 1]]


def _expand_bytes(pieces: list[str], vocabulary: Collection[str]) -> list[str]:
    return [
        token
        for piece in pieces
        for token in ([piece] if piece in vocabulary else map("<0x{:02X}>".format, piece.encode()))
    ]
