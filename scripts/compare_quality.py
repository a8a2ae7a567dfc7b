"""Compare `--effort best` with llama-quantize by KL divergence at equal size, using llama.cpp.

    python scripts/compare_quality.py MODEL --calibration FILE... --text FILE... --work DIRECTORY

Both calibrate on the same chunks. The work directory caches every file and score, so use a separate
one for each model and calibration set. Needs the `ggml` and `models` extras, and `dev` for
`--plot`.
"""

from __future__ import annotations

import argparse
import hashlib
import importlib
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
from compare_llama import (
    CHUNK_LENGTH,
    compute_log_probabilities,
    load_or_compute,
    run_llama_quantize,
    silence_llama,
    tokenize_chunks,
)

from nq import models
from nq.core.optional_dependencies import require_extra
from nq.models.calibration.imatrix_collection import compute_imatrices, select_calibration_chunks
from nq.models.calibration.pipeline import DEFAULT_CHUNK_COUNT

BASELINE = "llama-quantize"
METHODS = {
    BASELINE: "llama-quantize with an imatrix",
    "type": "nq --effort best --type",
    "size": "nq --effort best --size",
    "own-text": "nq --effort best --size, with no text given",
}


def ensure_quantized_file(source: Path, method: str, recipe: str, texts: list[str]) -> Path:
    if (path := source.with_name(f"{method}-{recipe}.gguf")).exists():
        return path
    start = time.perf_counter()
    quantize_best = partial(models.quantize_model, source, path, effort="best")
    if method == BASELINE:
        if not (imatrix := source.with_name("imatrix.npz")).exists():
            decoder = models.Decoder(source)
            chunks = select_calibration_chunks(decoder, texts, DEFAULT_CHUNK_COUNT, shuffle=True)
            entries = compute_imatrices(decoder, chunks, None)
            np.savez(imatrix, **{name: entry.values() for name, entry in entries.items()})
        run_llama_quantize(
            source, temporary_path := path.with_name("temporary"), recipe, dict(np.load(imatrix))
        )
        temporary_path.replace(path)
    elif method == "type":
        quantize_best(recipe, calibration=texts)
    else:
        size = ensure_quantized_file(source, BASELINE, recipe, texts).stat().st_size
        quantize_best(size=size, calibration=texts if method == "size" else None)
    print(f"{path.name} took {time.perf_counter() - start:.0f} s", flush=True)
    return path


def score_model(path: Path, source: Path, chunks: np.ndarray) -> np.ndarray:
    """Return the KL divergence of `path` from `source` on `chunks`, and its perplexity."""
    digest = hashlib.sha256(chunks.tobytes()).hexdigest()[:8]

    def compute_scores() -> np.ndarray:
        reference = load_or_compute(
            source.with_name(f"{digest}.npy"), partial(compute_log_probabilities, source, chunks)
        )
        predicted = reference if path == source else compute_log_probabilities(path, chunks)
        target_log_probabilities = predicted[
            np.arange(len(predicted)), chunks[:, CHUNK_LENGTH // 2 + 1 :].ravel()
        ]
        return np.array(
            [
                (np.exp(reference) * (reference - predicted)).sum(-1).mean(),
                np.exp(-target_log_probabilities.mean()),
            ]
        )

    return load_or_compute(path.with_name(f"{path.stem}-{digest}.npy"), compute_scores)


def compute_geometric_mean(values: np.ndarray) -> float:
    return float(np.exp(np.log(values).mean()))


def plot_divergences(points: dict[str, list[tuple[float, float, str]]], path: Path) -> None:
    from matplotlib import pyplot, ticker

    figure, axes = pyplot.subplots(figsize=(7, 4.2), layout="constrained")
    for (method, method_points), marker in zip(points.items(), "osD^", strict=False):
        sizes, divergences, recipes = zip(*sorted(method_points), strict=True)
        axes.plot(sizes, divergences, marker=marker, label=METHODS[method], fillstyle="none")
        for point in zip(sizes, divergences, recipes, strict=True) if method == BASELINE else ():
            axes.annotate(point[2].upper(), point[:2], (6, 4), textcoords="offset points")
    axes.set(xlabel="file size, MB", ylabel="KL divergence, geometric mean of the texts")
    axes.set_yscale("log")
    axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(ticker.NullFormatter())
    axes.margins(0.16, 0.1)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    for name in ("calibration", "text"):
        parser.add_argument(f"--{name}", type=Path, nargs="+", required=True)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--recipes", nargs="+", default=["q4_k_m", "q3_k_m", "q2_k"])
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=list(METHODS))
    parser.add_argument("--chunks", type=int, default=4, help="of each text that is scored")
    parser.add_argument("--plot", type=Path, metavar="FILE.png")
    options = parser.parse_args()
    silence_llama()
    if options.plot:  # fail before hours of quantization if matplotlib is missing
        with require_extra("dev"):
            importlib.import_module("matplotlib")
    options.work.mkdir(parents=True, exist_ok=True)
    if not (source := options.work / "bf16.gguf").exists():
        models.quantize_model(options.model, source, "bf16")
    texts = [models.read_text(path) for path in options.calibration]
    test_chunks = [tokenize_chunks(source, path, options.chunks) for path in options.text]

    def score_all_texts(path: Path) -> np.ndarray:
        return np.transpose([score_model(path, source, chunks) for chunks in test_chunks])

    print("bf16 perplexities:", *(f"{value:.3f}" for value in score_all_texts(source)[1]))
    headings = "recipe", "method", "bytes", *(path.stem for path in options.text), "mean gain"
    print("", *headings, "least gain", "perplexities", "", sep=" | ")
    points = defaultdict(list)
    for recipe in options.recipes:
        baseline_divergences = score_all_texts(
            ensure_quantized_file(source, BASELINE, recipe, texts)
        )[0]
        for method in dict.fromkeys([BASELINE, *options.methods]):
            path = ensure_quantized_file(source, method, recipe, texts)
            (divergences, perplexities), size = score_all_texts(path), path.stat().st_size
            cells = [f"{value:.4f}" for value in divergences]
            cells += [
                f"{compute_geometric_mean(baseline_divergences / divergences):.2f}",
                f"{min(baseline_divergences / divergences):.2f}",
            ]
            cells.append(" ".join(f"{value:.3f}" for value in perplexities))
            print("", recipe, method, size, *cells, "", sep=" | ", flush=True)
            points[method].append((size / 1e6, compute_geometric_mean(divergences), recipe))
    if options.plot:
        plot_divergences(points, options.plot)


if __name__ == "__main__":
    main()
