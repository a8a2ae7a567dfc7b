"""`nq inspect`: print the metadata and the tensors of a model, or the entries of an imatrix."""

from __future__ import annotations

import argparse
import json
from typing import Any

from nq import models
from nq.cli.display import console, format_shape, format_size, print_table

MAX_VALUE_LENGTH = 60


def run_command(options: argparse.Namespace) -> None:
    report = models.inspect_file(options.file)
    if options.json:
        print(json.dumps(report, indent=1))
        return
    if report["metadata"]:
        print_table(
            ("key", "value"),
            [(key, _truncate_value(value)) for key, value in report["metadata"].items()],
            "<<",
        )
        console.out()
    (_print_model if report["kind"] == "model" else _print_imatrix)(report)


def _truncate_value(value: Any) -> str:
    text = f"{len(value):,} items: {value[:8]}" if isinstance(value, list) else str(value)
    return text if len(text) <= MAX_VALUE_LENGTH else f"{text[: MAX_VALUE_LENGTH - 3]}..."


def _print_model(report: dict[str, Any]) -> None:
    rows = [
        (name, format_shape(tensor["shape"]), tensor["type"], format_size(tensor["bytes"]))
        for name, tensor in report["tensors"].items()
    ]
    print_table(("tensor", "shape", "type", "size"), rows, "<><>")
    console.out(
        f"\n{len(rows)} tensors, {report['weights']:,} weights, {format_size(report['bytes'])}, "
        f"{report['bits_per_weight']:.2f} bits per weight"
    )


def _print_imatrix(report: dict[str, Any]) -> None:
    rows = []
    for name, entry in report["entries"].items():
        if entry is None:
            rows.append((name, "absent", "", "", "", ""))
            continue
        experts_seen = f"{entry['experts_seen']} of {entry['experts']}" if entry["experts"] else ""
        mean_squares = f"{entry['mean']:.4g}", f"{entry['max']:.4g}"
        rows.append((name, entry["columns"], f"{entry['rows']:,}", *mean_squares, experts_seen))
    experts_heading = "experts seen" * any(row[-1] for row in rows)
    print_table(
        ("entry", "columns", "rows", "mean square", "largest", experts_heading), rows, "<>>>>>"
    )
    console.out(f"\n{len(rows)} entries")
    if not all(entry["has_exact_counts"] for entry in report["entries"].values() if entry):
        console.out("Note: the row counts are nominal, since the file does not store them")
