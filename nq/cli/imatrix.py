"""`nq imatrix`: collect a model's importance matrices from text, and save them."""

from __future__ import annotations

import argparse

from nq.cli.display import console, show_progress
from nq.io.imatrix_files import SUFFIXES, save_imatrix
from nq.io.locking import lock_output
from nq.io.paths import as_path
from nq.io.reading import escape_control_characters
from nq.io.saving import check_output_name
from nq.io.writing import check_target
from nq.models.calibration.imatrix_collection import collect_imatrix
from nq.models.conversion.model_loader import open_model
from nq.models.inference.text_chunks import read_text


def run_command(options: argparse.Namespace) -> None:
    output = as_path(options.output)
    check_output_name(output, SUFFIXES)
    texts = [read_text(path) for path in options.calibration]
    inputs = [options.model, *options.calibration]
    check_target(output, options.overwrite, inputs)
    with lock_output(output):
        model = open_model(options.model)
        check_target(output, options.overwrite)  # again, now that all shards are known
        with show_progress("Calibrating") as progress:
            entries = collect_imatrix(model, texts, options.chunks, progress)
        dataset = ", ".join(path.name for path in options.calibration)
        save_imatrix(output, entries, dataset=dataset, overwrite=options.overwrite)
    token_count = next(iter(entries.values())).rows
    console.print(
        f"{escape_control_characters(output)}: {len(entries)} entries from {token_count:,} tokens"
    )
