"""Autoregressive generation: tokens for a batch of prompts, and streamed text for one prompt."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from nq.core.validation import check_integer
from nq.io.source_guard import guard_files
from nq.models.conversion.model_loader import ModelSource
from nq.models.inference.decoder import Decoder
from nq.models.inference.kv_cache import Cache
from nq.models.tokenization.chat_template import render_chat_prompt
from nq.models.tokenization.tokenizer import Tokenizer

PREFILL_TOKEN_COUNT = 512  # per decoder call, which bounds the activations of a long prompt


def generate_tokens(
    decoder: Decoder,
    prompts: Sequence[Sequence[int]],
    tokens: int = 256,
    *,
    temperature: float = 0,
    seed: int | None = None,
    stops: Collection[int] = (),
) -> Iterator[dict[int, int]]:
    """Continue `prompts`, lists of token ids of any lengths, as one batch.

    Each step yields a dict from the index of each unfinished prompt to its new token. A sequence
    ends after `tokens` tokens, when the context is full, or before a token in `stops`.
    A `temperature` of 0 is greedy; any other samples from the whole vocabulary, using `seed`.
    """
    max_token_count = check_integer(tokens, "tokens", 1)
    context_length = decoder.hyperparameters.context_length
    if not 0 <= temperature < math.inf:
        raise ValueError(f"temperature must be finite and not negative; got {temperature}")
    rng = np.random.default_rng(None if seed is None else check_integer(seed, "seed", 0))
    for prompt in prompts:
        if not 0 < len(prompt) <= context_length:
            raise ValueError(
                f"a prompt must have from 1 to {context_length} tokens, not {len(prompt)}"
            )
    cache = Cache(decoder, len(prompts))

    def compute_logits(token_ids: Sequence[Sequence[int]], slots: list[int]) -> np.ndarray:
        with guard_files(decoder.weights.files):
            return decoder(token_ids, cache, slots=slots, last=True)

    def prefill_slot(slot: int) -> np.ndarray:
        for start in range(0, len(prompts[slot]), PREFILL_TOKEN_COUNT):
            logits = compute_logits([prompts[slot][start : start + PREFILL_TOKEN_COUNT]], [slot])
        return logits[0]

    def iterate_steps() -> Iterator[dict[int, int]]:
        slots = list(range(len(prompts)))
        logits = np.array([prefill_slot(slot) for slot in slots])
        for token_count in range(1, max_token_count + 1):
            sampled = {
                slot: _sample_token(row, temperature, rng)
                for slot, row in zip(slots, logits, strict=True)
            }
            if new_tokens := {slot: token for slot, token in sampled.items() if token not in stops}:
                yield new_tokens
            slots = [s for s in new_tokens if len(prompts[s]) + token_count <= context_length]
            if not slots or token_count == max_token_count:
                return
            logits = compute_logits([[new_tokens[slot]] for slot in slots], slots)

    return iterate_steps()


def _sample_token(logits: np.ndarray, temperature: float, rng: np.random.Generator) -> int:
    """Sample from softmax(logits / temperature) by inverting its cumulative distribution."""
    if not temperature:
        return int(logits.argmax())
    with np.errstate(over="ignore"):
        cumulative = np.exp((logits - logits.max()).astype(np.float64) / temperature).cumsum()
    return int(cumulative.searchsorted(rng.random() * cumulative[-1], side="right"))


def generate(
    model: ModelSource,
    prompt: str,
    tokens: int = 256,
    *,
    temperature: float = 0,
    seed: int | None = None,
    raw: bool = False,
) -> Iterator[str]:
    """Yield the text of `model`'s response to `prompt` incrementally, up to `tokens` tokens.

    `model` is anything that `open_model` accepts. `prompt` is a user message for the model's chat
    template; with `raw`, or without a template, it is continued verbatim. `temperature` and `seed`
    are as in `generate_tokens`.
    """
    if not isinstance(prompt, str):
        raise TypeError(f"prompt must be a string, not {type(prompt).__name__}")
    decoder = Decoder(model)
    tokenizer = Tokenizer(metadata := decoder.weights.metadata)
    if not raw and (template := metadata.get("tokenizer.chat_template")):
        prompt = render_chat_prompt(template, tokenizer, prompt)
    ids = tokenizer.encode(prompt, special=True, bos=True)
    steps = generate_tokens(
        decoder, [ids], tokens, temperature=temperature, seed=seed, stops=tokenizer.stops
    )
    return tokenizer.decode_stream(step[0] for step in steps)
