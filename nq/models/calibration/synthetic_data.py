"""Synthetic calibration data: text that the model samples from a fixed list of seed prompts."""

from __future__ import annotations

import datetime
from contextlib import suppress
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np

from nq.arrays.qarray import QArray
from nq.arrays.quantization import quantize
from nq.blocks.catalog import FORMATS
from nq.blocks.format import Format
from nq.io.mapping import release_pages_after_each
from nq.io.tensors import TensorSource, compute_byte_size
from nq.io.weights import Weights
from nq.models.inference.decoder import Decoder
from nq.models.inference.generation import generate_tokens
from nq.models.inference.progress import ProgressCallback
from nq.models.inference.text_chunks import get_chunk_length, split_into_chunks
from nq.models.tokenization.chat_template import render_chat_prompt
from nq.models.tokenization.tokenizer import Tokenizer

GENERATION_FORMAT, MAX_QUANTIZED_BYTES = FORMATS["q8_0"], 2 << 30
MAX_NEW_TOKEN_COUNT, TYPICAL_NEW_TOKEN_COUNT = 256, 192  # generated after each prompt
MAX_BATCH_SIZE, MAX_KV_CACHE_BYTES = 192, 1 << 30
TEMPLATE_DATE = datetime.datetime(2025, 1, 1)  # fixed, for chat templates that insert the date

# Genres are interleaved, so that any prefix is diverse. Questions go through the chat template.
SEED_PROMPTS = (
    "The history of", "import os\nimport sys\n\n\ndef", "How do vaccines work?",
    "/*\n * Copyright", "It was late in the evening when", "#include <stdio.h>\n\nstatic",
    "Die Geschichte der", "    def __init__(self,", "Abstract\n\nWe", "# Installation\n\n",
    "LONDON (Reuters) -", "    }\n\n    public", "Born in", "        else:\n            raise",
    "Can you write a function that merges two lists?", "El gobierno", "Theorem 1.",
    "Terms and Conditions\n\n1.", '    """Return the', "The album was released",
    "<!DOCTYPE html>", "What is 17% of 240, step by step?", "中国的", "'use strict';\n\n",
    "I've been thinking about", "#!/bin/sh\n", "During the war,", "from typing import",
    "The court held that", "\tif (err", "La ville de", "The patients were",
    "        return self._", "Could you draft an email to my landlord?", "In the second half,",
    "NAME\n", "The species is", "\nclass ", "Сегодня", "Posted by", "CREATE TABLE",
    "Ingredients:\n", "use std::", "Shares of", "これは", "    # Check", "| Name |",
    "The film was",
)  # fmt: skip


class QuantizedSource(NamedTuple):
    """A dense matrix that is quantized to `GENERATION_FORMAT` as it is read."""

    source: TensorSource

    @property
    def tensor_type(self) -> Format:
        return GENERATION_FORMAT

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape

    def open(self) -> QArray:
        return self.read_rows(0, self.shape[0])

    def read_rows(self, start: int, stop: int) -> QArray:
        parts = release_pages_after_each([self.source.read_rows(start, stop)])
        [result] = (quantize(part, GENERATION_FORMAT) for part in parts)
        return result


def quantize_for_generation(model: Weights) -> Weights:
    """Return `model` with its first dense matrices in Q8_0, which generates about twice as fast.

    The copies take at most `MAX_QUANTIZED_BYTES`, since unlike mapped files they stay resident.
    """
    sources, remaining_bytes = model.get_sources(), MAX_QUANTIZED_BYTES
    for name, source in sources.items():
        is_aligned = len(source.shape) == 2 and source.shape[1] % GENERATION_FORMAT.block_size == 0
        if is_aligned and isinstance(source.tensor_type, str):
            remaining_bytes -= compute_byte_size(GENERATION_FORMAT, source.shape)
            if remaining_bytes < 0:
                break
            sources[name] = QuantizedSource(source)
    return Weights(sources, model.metadata, files=model.files)


def generate_calibration_chunks(
    model: Weights, chunk_count: int, progress: ProgressCallback = None
) -> np.ndarray:
    """Return (chunk_count, chunk_length) token ids, sampled at temperature 1 with fixed seeds."""
    decoder, tokenizer = Decoder(quantize_for_generation(model)), Tokenizer(model.metadata)
    hyperparameters, length = decoder.hyperparameters, get_chunk_length(decoder)
    texts = list(SEED_PROMPTS)
    if template := model.metadata.get("tokenizer.chat_template"):
        with suppress(ValueError):  # if the template rejects a single user message, use raw text
            texts = [
                render_chat_prompt(template, tokenizer, text, TEMPLATE_DATE)
                if "?" in text
                else text
                for text in texts
            ]
    prompts = cycle(tokenizer.encode(text, special=True, bos=True)[:length] for text in texts)
    kv_size = hyperparameters.kv_head_count * hyperparameters.head_size
    sequence_bytes = 4 * MAX_NEW_TOKEN_COUNT * hyperparameters.block_count * kv_size
    max_batch_size = min(MAX_BATCH_SIZE, max(1, MAX_KV_CACHE_BYTES // sequence_bytes))
    token_count = chunk_count * length
    tokens: list[int] = []
    while (remaining_count := token_count - len(tokens)) > 0:
        # Allow for sequences that stop early, since a second batch for a few tokens would be slow.
        batch_size = min(max_batch_size, 1 + remaining_count // TYPICAL_NEW_TOKEN_COUNT)
        sequences = [list(prompt) for prompt in islice(prompts, batch_size)]
        remaining_count -= sum(map(len, sequences))
        steps = generate_tokens(
            decoder, [tuple(sequence) for sequence in sequences], MAX_NEW_TOKEN_COUNT,
            temperature=1, seed=len(tokens), stops=tokenizer.stops,
        )  # fmt: skip
        for step in steps:
            for index, token in step.items():
                sequences[index].append(token)
            remaining_count -= len(step)
            if progress:
                progress(token_count - max(remaining_count, 0), token_count)
            if remaining_count <= 0:
                break
        tokens += [token for sequence in sequences for token in sequence]
    return split_into_chunks(np.array(tokens[:token_count], np.int32), length, tokenizer)
