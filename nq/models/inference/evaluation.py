"""Evaluates models on text: perplexity, and KL divergence from a reference model.

As in llama-perplexity, only the second half of each chunk is scored, so every token has context.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nq.arrays.quantization_errors import prefix_errors
from nq.io.source_guard import guard_files
from nq.models.conversion.model_loader import ModelSource, open_model
from nq.models.inference.decoder import Decoder, check_finite_logits
from nq.models.inference.progress import ProgressCallback, create_progress_counter
from nq.models.inference.text_chunks import batch_chunks, tokenize_into_chunks

MAX_LOGIT_COUNT = 1 << 22  # computed in one call of a model's head
MAX_LOG_PERPLEXITY = 709  # keeps exp() finite, since JSON cannot represent infinity


class Score(NamedTuple):
    """One model's results on one text. The last four fields are None without a reference."""

    tokens: int  # the number of scored tokens
    perplexity: float
    reference_perplexity: float | None = None
    kl_divergence: float | None = None  # the mean over tokens, in nats
    kl_standard_error: float | None = None
    top_token_agreement: float | None = None  # the fraction of positions with the same argmax


class ScoreAccumulator:
    """Float64 sums over the scored tokens, from which a `Score` is computed."""

    def __init__(self) -> None:
        self._token_count, self._sums = 0, np.zeros(5)

    def add_predictions(
        self, targets: np.ndarray, log_probs: np.ndarray, reference: np.ndarray | None = None
    ) -> None:
        """Add the next tokens `targets`, with the model's and the reference's log-probabilities."""
        self._token_count += len(targets)
        indices = np.arange(len(targets)), targets
        terms = [log_probs[indices]]
        if reference is not None:
            divergence = (np.exp(reference) * (reference - log_probs)).sum(1)
            agreement = log_probs.argmax(1) == reference.argmax(1)
            terms += [reference[indices], divergence, divergence**2, agreement]
        self._sums[: len(terms)] += np.sum(terms, 1, np.float64)

    def compute_score(self, has_reference: bool) -> Score:
        token_count = self._token_count
        *mean_log_probs, divergence, mean_square, agreement = (self._sums / token_count).tolist()
        perplexity, reference_perplexity = (
            math.exp(min(-mean, MAX_LOG_PERPLEXITY)) for mean in mean_log_probs
        )
        if not has_reference:
            return Score(token_count, perplexity)
        error = math.sqrt(max(mean_square - divergence**2, 0) / max(token_count - 1, 1))
        return Score(token_count, perplexity, reference_perplexity, divergence, error, agreement)


def evaluate(
    models: Sequence[ModelSource],
    texts: Sequence[str],
    *,
    reference: ModelSource | None = None,
    chunks: int | None = None,
    progress: ProgressCallback = None,
) -> list[list[Score]]:
    """Score each of `models` on each of `texts`, and return the scores as `[model][text]`.

    A model is anything that `open_model` accepts. Each text is split into at most `chunks` chunks
    of 512 tokens, whose second halves are scored. With `reference`, which must tokenize as the
    models do, the scores include the KL divergence from it. `progress` is called with
    `(completed, total)`.
    """
    if isinstance(models, str) or not isinstance(models, Sequence):
        raise TypeError(f"models must be a list, not {type(models).__name__}")
    if not models:
        raise ValueError("models must not be empty")
    models_by_label = {f"model {number}": model for number, model in enumerate(models, 1)}
    models_by_label |= {} if reference is None else {"the reference": reference}
    decoders = []
    for label, model in models_by_label.items():
        weights = open_model(model)  # its errors already name the file
        with prefix_errors(label if len(models_by_label) > 1 else ""):
            decoders.append(Decoder(weights))
    with guard_files(file for decoder in decoders for file in decoder.weights.files):
        return _score_models(decoders, reference is not None, texts, chunks, progress)


def _score_models(
    decoders: list[Decoder],
    has_reference: bool,
    texts: Sequence[str],
    max_chunk_count: int | None,
    progress: ProgressCallback,
) -> list[list[Score]]:
    """Return `[model][text]` scores. With `has_reference`, the last decoder is the reference."""
    tokenized = [tokenize_into_chunks(decoder, texts, max_chunk_count) for decoder in decoders]
    token_counts = [sum(chunks.size for chunks in chunks_by_text) for chunks_by_text in tokenized]
    block_counts = [decoder.hyperparameters.block_count for decoder in decoders]
    advance = create_progress_counter(progress, np.dot(token_counts, block_counts).item())
    if not has_reference:
        return [
            [_score_chunks([decoder], None, chunks, advance)[0] for chunks in chunks_by_text]
            for decoder, chunks_by_text in zip(decoders, tokenized, strict=True)
        ]
    *candidates, reference = decoders
    for index, decoder in enumerate(candidates):
        has_same_tokens = all(map(np.array_equal, tokenized[index], tokenized[-1]))
        if decoder.vocabulary_size != reference.vocabulary_size or not has_same_tokens:
            raise ValueError(
                f"model {index + 1} cannot be compared with the reference: "
                "their tokens differ, or their context lengths"
            )
    by_text = [_score_chunks(candidates, reference, chunks, advance) for chunks in tokenized[-1]]
    return [list(scores) for scores in zip(*by_text, strict=True)]


def _score_chunks(
    decoders: list[Decoder],
    reference: Decoder | None,
    chunks: np.ndarray,
    advance: Callable[[float], None],
) -> list[Score]:
    """Score each of `decoders` on one text's `chunks`, running `reference`'s blocks only once."""
    accumulators, first_scored = [ScoreAccumulator() for _ in decoders], chunks.shape[1] // 2
    row_count = max(1, MAX_LOGIT_COUNT // decoders[0].vocabulary_size)

    def compute_head_inputs(decoder: Decoder, batches: list[np.ndarray]) -> np.ndarray:
        states = decoder.walk(batches, advance=advance)
        return np.concatenate([x[0, first_scored:-1] for x in states])

    def iterate_log_probs(decoder: Decoder, x: np.ndarray) -> Iterator[np.ndarray]:
        head, starts = decoder.head(), range(0, len(x), row_count)
        return (_apply_log_softmax(head(x[start : start + row_count])) for start in starts)

    for batches in batch_chunks(reference or decoders[0], list(chunks)):
        targets = np.concatenate([batch[0, first_scored + 1 :] for batch in batches])
        baseline = [(reference, compute_head_inputs(reference, batches))] if reference else []
        for decoder, accumulator in zip(decoders, accumulators, strict=True):
            streams = [
                iterate_log_probs(*pair)
                for pair in ((decoder, compute_head_inputs(decoder, batches)), *baseline)
            ]
            for start in range(0, len(targets), row_count):
                accumulator.add_predictions(targets[start : start + row_count], *map(next, streams))
    return [accumulator.compute_score(reference is not None) for accumulator in accumulators]


def _apply_log_softmax(logits: np.ndarray) -> np.ndarray:
    """Convert each row of `logits` to log-probabilities, in place."""
    logits -= check_finite_logits(logits).max(1, keepdims=True)
    logits -= np.log(np.exp(logits).sum(1, keepdims=True))
    return logits
