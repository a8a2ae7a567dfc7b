"""Runs GGUF files in llama.cpp, the reference implementation. Skips the test if it is missing."""

import numpy as np
import pytest


def load_llama_cpp_model(path, **options):
    llama_cpp = pytest.importorskip("llama_cpp")
    return llama_cpp.Llama(
        str(path), logits_all=True, verbose=False, n_threads=1, n_threads_batch=1, **options
    )


def compute_llama_cpp_logits(path, chunks):
    """Return the logits (chunks, tokens, vocabulary), running each chunk from an empty cache."""
    model, logits = load_llama_cpp_model(path), []
    for chunk in chunks:
        model.reset()
        model.eval(list(chunk))
        logits.append(model.scores[: len(chunk)].copy())
    return np.array(logits)
