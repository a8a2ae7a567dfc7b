"""Time nq's decoder against llama.cpp, on the same GGUF files and threads.

    python scripts/time_decoder.py MODEL.gguf... [--threads 2] [--rounds 5]

Needs the "ggml" extra. As in llama-bench, a prompt is 512 tokens with logits for the last, and
generation is 128 single tokens from an empty context (or after `--depth` tokens), with no sampling.
The implementations are interleaved, and each rate is the median of the rounds. llama.cpp runs with
and without flash attention, and the speedup is relative to the faster.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import llama_cpp
import numpy as np

import nq
from nq.models import Cache, Decoder

PROMPT_LENGTH, GENERATED_LENGTH = 512, 128
DecodeFunction = Callable[[list[int]], object]
ContextFactory = Callable[[], DecodeFunction]  # starts an empty context


def load_nq(decoder: Decoder) -> ContextFactory:
    def create_context() -> DecodeFunction:
        cache = Cache(decoder)
        return lambda tokens: decoder([tokens], cache, last=True)

    return create_context


def load_llama_cpp(
    path: Path, thread_count: int, context_length: int, use_flash_attention: bool
) -> ContextFactory:
    options = {
        "n_threads": thread_count,
        "n_threads_batch": thread_count,
        "flash_attn": use_flash_attention,
    }
    model = llama_cpp.Llama(
        str(path), n_ctx=context_length, n_batch=PROMPT_LENGTH, verbose=False, **options
    )

    def decode_tokens(tokens: list[int]) -> None:
        """Call the C API directly, to exclude the Python wrapper's overhead."""
        for offset in range(0, len(tokens), PROMPT_LENGTH):
            batch = tokens[offset : offset + PROMPT_LENGTH]
            ids = (llama_cpp.llama_token * len(batch))(*batch)
            if llama_cpp.llama_decode(model.ctx, llama_cpp.llama_batch_get_one(ids, len(ids))):
                raise RuntimeError(f"llama.cpp could not run {path}")

    def create_context() -> DecodeFunction:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(model.ctx), False)
        return decode_tokens

    return create_context


def measure_token_rate(
    create_context: ContextFactory, prefix: list[int], steps: list[list[int]]
) -> float:
    time.sleep(0.05)  # until the previous implementation's threads stop spinning
    decode_tokens = create_context()
    if prefix:
        decode_tokens(prefix)
    start = time.perf_counter()
    for step in steps:
        decode_tokens(step)
    return sum(map(len, steps)) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--threads", type=int, default=nq.get_num_threads())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--depth", type=int, default=0, help="tokens before those generated")
    parser.add_argument("--only", choices=["prompt", "generation"])
    options = parser.parse_args()
    nq.set_num_threads(options.threads)
    context_length = options.depth + PROMPT_LENGTH
    for path in options.models:
        decoder = Decoder(path)
        tokens = (
            np.random.default_rng(0).integers(decoder.vocabulary_size, size=context_length).tolist()
        )
        baselines = [
            load_llama_cpp(path, options.threads, context_length, use_flash_attention)
            for use_flash_attention in (False, True)
        ]
        factories = [load_nq(decoder), *baselines]
        for create_context in factories:  # compiles, and reads the weights
            measure_token_rate(create_context, tokens[:128], [tokens[:1]])
        tasks = {
            "prompt": ([], [tokens[:PROMPT_LENGTH]]),
            "generation": (
                tokens[: options.depth],
                [[token] for token in tokens[:GENERATED_LENGTH]],
            ),
        }
        for task in [options.only] if options.only else tasks:
            rates = [
                [measure_token_rate(factory, *tasks[task]) for factory in factories]
                for _ in range(options.rounds)
            ]
            nq_rate, *llama_rates = np.median(rates, axis=0)
            print(
                f"{path.name} {task}: nq {nq_rate:.1f} tokens/s, llama.cpp {llama_rates[0]:.1f}, "
                f"with flash attention {llama_rates[1]:.1f}: {nq_rate / max(llama_rates):.2f}x"
            )


if __name__ == "__main__":
    main()
