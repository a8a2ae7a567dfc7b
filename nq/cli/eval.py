"""`nq eval`: report perplexity, and KL divergence from a reference, for each model and text."""

from __future__ import annotations

import argparse
import json

from nq.cli.display import print_table, show_progress
from nq.models.inference.evaluation import Score, evaluate
from nq.models.inference.text_chunks import read_text


def run_command(options: argparse.Namespace) -> None:
    texts = [read_text(path) for path in options.text]
    with show_progress("Evaluating") as progress:
        scores = evaluate(
            options.models,
            texts,
            reference=options.reference,
            chunks=options.chunks,
            progress=progress,
        )
    results = [
        (model, str(path), score)
        for model, model_scores in zip(options.models, scores, strict=True)
        for path, score in zip(options.text, model_scores, strict=True)
    ]
    if options.json:
        rows = [{"model": model, "text": text, **score._asdict()} for model, text, score in results]
        print(json.dumps(rows, indent=2))
        return
    headings = ["model", "text", "tokens", "perplexity"]
    if options.reference is not None:
        headings += ["reference's", "KL divergence", "standard error", "same top token"]
    table = [(model, text, *_format_score(score)) for model, text, score in results]
    print_table(headings, table, "<<".ljust(len(headings), ">"))


def _format_score(score: Score) -> list[str]:
    format_specs = "d", ".3f", ".3f", ".5f", ".5f", ".1%"
    return [format(*cell) for cell in zip(score, format_specs, strict=True) if cell[0] is not None]
