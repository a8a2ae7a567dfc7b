"""Collecting a model's importance matrices from text, one transformer block at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain, zip_longest

import numpy as np

from nq.io.source_guard import guard_files
from nq.models.conversion.model_loader import ModelSource
from nq.models.graph.block import Block
from nq.models.inference.decoder import Decoder
from nq.models.inference.progress import ProgressCallback, create_progress_counter
from nq.models.inference.text_chunks import batch_chunks, get_chunk_length, tokenize_into_chunks
from nq.stats.imatrix import Imatrix


def select_calibration_chunks(
    decoder: Decoder,
    texts: Sequence[str],
    max_chunk_count: int | None = None,
    shuffle: bool = False,
) -> list[np.ndarray]:
    """Split `texts` into token chunks as llama-imatrix does, and interleave them round-robin.

    With `shuffle`, the chunks are sampled from the whole of each text, not from its beginning.
    """
    chunks_by_text = tokenize_into_chunks(decoder, texts, max_chunk_count, shuffle)
    chunks = [chunk for chunk in chain(*zip_longest(*chunks_by_text)) if chunk is not None]
    return chunks if max_chunk_count is None else limit_chunks(decoder, chunks, max_chunk_count)


def limit_chunks(decoder: Decoder, chunks: list[np.ndarray], chunk_count: int) -> list[np.ndarray]:
    """Return the longest prefix of `chunks` with at most the tokens of `chunk_count` full ones."""
    ends = np.cumsum([len(chunk) for chunk in chunks])
    return chunks[: ends.searchsorted(chunk_count * get_chunk_length(decoder), "right")]


def collect_imatrix(
    model: ModelSource,
    texts: Sequence[str],
    chunks: int | None = None,
    progress: ProgressCallback = None,
) -> dict[str, Imatrix]:
    """Run `model` on `texts`, and return an `Imatrix` for each linear layer, by weight name.

    `model` is anything that `open_model` accepts. At most `chunks` chunks of 512 tokens are used,
    by default all. `progress` is called with the completed and the total work.
    The output head is included; if it is tied to the embedding, its name is `token_embd.weight`.
    """
    decoder = Decoder(model)
    with guard_files(decoder.weights.files):
        token_chunks = select_calibration_chunks(decoder, texts, chunks)
        return compute_imatrices(decoder, token_chunks, progress)


def compute_imatrices(
    decoder: Decoder, chunks: Sequence[np.ndarray], progress: ProgressCallback
) -> dict[str, Imatrix]:
    """Return what `collect_imatrix` does, for `chunks` that are already tokenized."""
    hyperparameters = decoder.hyperparameters
    advance = create_progress_counter(progress, sum(map(len, chunks)) * hyperparameters.block_count)
    imatrices: dict[str, Imatrix] = {}

    @contextmanager
    def track_block(block: Block, _: object) -> Iterator[None]:
        with ExitStack() as stack:
            block_imatrices = [
                stack.enter_context(layer.track(f"{block.name}.{part}.weight"))
                for part, layer in block.linears.items()
            ]
            yield
        for imatrix in block_imatrices:
            name = imatrix.name
            imatrices[name] = imatrix.merge(imatrices[name]) if name in imatrices else imatrix

    head_imatrix = Imatrix(hyperparameters.hidden_size, name=f"{decoder.head_name}.weight")
    for batches in batch_chunks(decoder, chunks):
        for x in decoder.walk(batches, track_block, advance):
            head_imatrix.update(x)
    return imatrices | {head_imatrix.name: head_imatrix}
