"""Quantize a model with nq and with llama-quantize, and evaluate both files with llama.cpp.

    python scripts/compare_llama.py MODEL --imatrix FILE --text FILE --work DIRECTORY

Prints each file's size and KL divergence from the bf16 model. The work directory caches
llama.cpp's outputs, so use a separate one for each model and imatrix. Needs the `ggml` and `models`
extras.
"""

from __future__ import annotations

import argparse
import ctypes
import hashlib
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import gguf
import numpy as np

import nq
from nq import models
from nq.core.optional_dependencies import require_extra

with require_extra("ggml"):
    import llama_cpp

CHUNK_LENGTH = 512  # tokens; as in llama-perplexity, only the second half of each is scored
RECIPES = "q4_0", "q2_k", "q3_k_m", "q4_k_m", "q6_k", "iq4_xs", "iq2_xs"
_discard_log = llama_cpp.llama_log_callback(lambda level, text, user: None)


def silence_llama() -> None:
    llama_cpp.llama_log_set(_discard_log, None)


def run_llama_quantize(
    source: Path,
    output: Path,
    recipe: str,
    imatrix: Mapping[str, np.ndarray] | None = None,
    **settings: object,
) -> None:
    """Quantize through llama.cpp. `settings` are fields of `llama_model_quantize_params`."""
    params = llama_cpp.llama_model_quantize_default_params()
    params.nthread = nq.get_num_threads()
    name = "ALL_F32" if recipe == "f32" else f"MOSTLY_{recipe.upper()}"
    params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_{name}", None) or gguf.LlamaFileType[name]
    for field, value in settings.items():
        setattr(params, field, value)
    if imatrix:
        entry_type = llama_cpp.llama_model_imatrix_data
        float_pointer = ctypes.POINTER(ctypes.c_float)
        entries = [
            entry_type(k.encode(), v.ctypes.data_as(float_pointer), v.size)
            for k, v in imatrix.items()
        ]
        params.imatrix = (entry_type * (len(entries) + 1))(*entries)  # ends with a null entry
    if llama_cpp.llama_model_quantize(bytes(source), bytes(output), ctypes.byref(params)):
        raise RuntimeError(f"llama.cpp could not quantize {source}")


def tokenize_chunks(model: Path, text: Path, chunk_count: int) -> np.ndarray:
    vocabulary = llama_cpp.Llama(str(model), vocab_only=True, verbose=False)
    prefix = text.read_bytes()[: chunk_count * CHUNK_LENGTH * 16]
    tokens = vocabulary.tokenize(prefix, add_bos=False)
    chunk_count = min(chunk_count, len(tokens) // CHUNK_LENGTH)
    return np.reshape(tokens[: chunk_count * CHUNK_LENGTH], (-1, CHUNK_LENGTH))


def compute_log_probabilities(path: Path, chunks: np.ndarray) -> np.ndarray:
    thread_count = nq.get_num_threads()
    model = llama_cpp.Llama(
        str(path), n_ctx=CHUNK_LENGTH, n_batch=CHUNK_LENGTH, logits_all=True, verbose=False,
        n_threads=thread_count, n_threads_batch=thread_count,
    )  # fmt: skip
    log_probabilities = []
    for chunk in chunks:
        model.reset()
        model.eval(chunk.tolist())
        logits = model.scores[CHUNK_LENGTH // 2 : CHUNK_LENGTH - 1]
        logits = logits - logits.max(-1, keepdims=True)
        log_probabilities.append(logits - np.log(np.exp(logits).sum(-1, keepdims=True)))
    model.close()
    return np.concatenate(log_probabilities)


def compute_divergences(path: Path, chunks: np.ndarray, reference: np.ndarray) -> np.ndarray:
    return (np.exp(reference) * (reference - compute_log_probabilities(path, chunks))).sum(-1)


def load_or_compute(path: Path, compute: Callable[[], np.ndarray]) -> np.ndarray:
    if not path.exists():
        np.save(path, compute())
    return np.load(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    for name in ("imatrix", "text", "work"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    parser.add_argument("--recipes", nargs="+", default=RECIPES)
    parser.add_argument("--chunks", type=int, default=4)
    options = parser.parse_args()
    silence_llama()
    work_directory = options.work
    work_directory.mkdir(parents=True, exist_ok=True)
    source, nq_path = work_directory / "bf16.gguf", work_directory / "nq.gguf"
    if not source.exists():
        models.quantize_model(options.model, source, "bf16")
    mean_squares = {
        name: stats.values() for name, stats in nq.load_imatrix(options.imatrix).items()
    }
    chunks = tokenize_chunks(source, options.text, options.chunks)
    digest = hashlib.sha256(chunks.tobytes()).hexdigest()[:8]
    reference = load_or_compute(
        work_directory / f"bf16-{digest}.npy", lambda: compute_log_probabilities(source, chunks)
    )
    targets = chunks[:, CHUNK_LENGTH // 2 + 1 :].ravel()
    perplexity = np.exp(-reference[np.arange(len(reference)), targets].mean())
    print(f"bf16 perplexity {perplexity:.3f} on {len(targets)} tokens")
    print("| recipe | MB | same size | llama-quantize's KL | nq's | difference |")
    for recipe in options.recipes:
        llama_path = work_directory / f"llama-{recipe}.gguf"
        if not llama_path.exists():
            start = time.perf_counter()
            run_llama_quantize(source, work_directory / "temporary.gguf", recipe, mean_squares)
            print(f"llama-quantize took {time.perf_counter() - start:.1f} s")
            (work_directory / "temporary.gguf").replace(llama_path)
        models.quantize_model(source, nq_path, recipe, imatrix=options.imatrix, overwrite=True)
        has_same_tensors = (
            models.inspect_file(nq_path)["tensors"] == models.inspect_file(llama_path)["tensors"]
        )
        llama_divergences = load_or_compute(
            work_directory / f"{recipe}-{digest}.npy",
            partial(compute_divergences, llama_path, chunks, reference),
        )
        nq_divergences = compute_divergences(nq_path, chunks, reference)
        change = (nq_divergences - llama_divergences) / llama_divergences.mean()
        print(
            f"| {recipe} | {nq_path.stat().st_size / 1e6:.1f} "
            f"| {'yes' if has_same_tensors else 'NO'} "
            f"| {llama_divergences.mean():.4f} | {nq_divergences.mean():.4f} "
            f"| {change.mean():+.1%} ± {change.std() / np.sqrt(len(change)):.1%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
