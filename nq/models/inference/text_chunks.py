"""Reads text files, and tokenizes texts into fixed-length chunks for calibration and evaluation."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator, Sequence
from itertools import batched, islice

import numpy as np

from nq.core.validation import check_integer
from nq.io.imatrix_files import CHUNK_SIZE
from nq.io.paths import as_path
from nq.io.reading import FileFormatError, read_utf8
from nq.models.inference.decoder import Decoder
from nq.models.tokenization.tokenizer import Tokenizer

MAX_STATE_BYTES = 128 << 20  # size of the hidden states in one call of `Decoder.walk`
PASSAGE_LENGTH = 4096  # characters that stay contiguous when a text is shuffled
MAX_PATH_LENGTH = 4096
TEXT_FILE_NAME = re.compile(r"\S+\.(txt|text|raw|md|rst|csv|jsonl?|parquet|py)", re.IGNORECASE)


def read_text(path: str | os.PathLike[str]) -> str:
    """Read a UTF-8 file, dropping any byte order mark and normalizing line endings to LF.

    Raises FileFormatError if the file has another encoding or contains only whitespace.
    """
    if not (text := read_utf8(as_path(path))).strip():
        raise FileFormatError(f"{path} holds no text")
    return text


def get_chunk_length(decoder: Decoder) -> int:
    """Return the number of tokens in a chunk: CHUNK_SIZE, or the context length if smaller."""
    return min(CHUNK_SIZE, decoder.hyperparameters.context_length)


def split_into_chunks(tokens: np.ndarray, length: int, tokenizer: Tokenizer) -> np.ndarray:
    """View `tokens` as (chunk_count, length), dropping the remainder.

    If the model uses a BOS token, it overwrites each chunk's first token, as in llama.cpp's tools.
    """
    chunks = tokens[: len(tokens) // length * length].reshape(-1, length)
    if tokenizer.bos is not None:
        chunks[:, 0] = tokenizer.bos
    return chunks


def tokenize_into_chunks(
    decoder: Decoder, texts: Sequence[str], max_chunk_count: int | None, shuffle: bool = False
) -> list[np.ndarray]:
    """Return up to `max_chunk_count` chunks of each text, as (chunk_count, token_count).

    A text shorter than a chunk gives one short chunk. With `shuffle`, each text's passages are
    permuted with a fixed seed first, so that the chunks sample all of it.
    """
    if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
        raise TypeError("texts must be a list of strings, such as read_text returns")
    if not texts:
        raise ValueError("texts must not be empty")
    tokenizer, chunk_length = Tokenizer(decoder.weights.metadata), get_chunk_length(decoder)
    max_token_count = None
    if max_chunk_count is not None:
        chunk_count = check_integer(max_chunk_count, "chunks", 1)
        max_token_count = min(chunk_count * chunk_length, sys.maxsize)
    chunks_by_text = []
    for number, text in enumerate(texts, 1):
        if _is_file_name(text):
            raise ValueError(
                f"text {number} is the file name {text!r}: pass read_text({text!r}) instead"
            )
        stream = tokenizer.encode_stream(_shuffle_passages(text) if shuffle else text, bos=True)
        tokens = np.fromiter(islice(stream, max_token_count), np.int32)
        # With fewer than 3 tokens, a chunk's second half has no next token to score.
        if (length := min(chunk_length, len(tokens))) < 3:
            raise ValueError(f"text {number} is too short: its chunks would have {length} tokens")
        chunks_by_text.append(split_into_chunks(tokens, length, tokenizer))
    return chunks_by_text


def _shuffle_passages(text: str) -> str:
    starts = np.random.default_rng(0).permutation(range(0, len(text), PASSAGE_LENGTH))
    return "".join(text[start : start + PASSAGE_LENGTH] for start in starts)


def _is_file_name(text: str) -> bool:
    if len(text) > MAX_PATH_LENGTH or "\n" in text:
        return False
    return bool(TEXT_FILE_NAME.fullmatch(text)) or os.path.isfile(os.path.expanduser(text))


def batch_chunks(decoder: Decoder, chunks: Sequence[np.ndarray]) -> Iterator[list[np.ndarray]]:
    """Yield lists of single-chunk batches for `Decoder.walk`, each within MAX_STATE_BYTES."""
    chunk_bytes = 4 * CHUNK_SIZE * decoder.hyperparameters.hidden_size
    for group in batched(chunks, max(1, MAX_STATE_BYTES // chunk_bytes)):
        yield [chunk[None] for chunk in group]
