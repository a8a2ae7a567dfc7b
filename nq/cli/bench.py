"""`nq bench`: run benchmark cases and print their results as tables."""

from __future__ import annotations

import argparse
import dataclasses
import json
import statistics

from rich import box
from rich.console import Console
from rich.table import Table

import nq
from nq.bench import cpu, gpu, gpu_calibration
from nq.bench.timing import Result
from nq.core.optional_dependencies import make_missing_extra_error
from nq.cpu.isa import get_host_isa
from nq.io.writing import FileContents, check_target, write_file


def build_result_table(title: str, results: dict[str, Result]) -> Table:
    first_result = next(iter(results.values()))
    names = list(dict.fromkeys(name for result in results.values() for name in result.seconds))
    names_with_errors = list(
        dict.fromkeys(name for result in results.values() for name in result.errors)
    )
    ratios = {
        baseline: {
            row: result.seconds[baseline] / result.seconds["nq"]
            for row, result in results.items()
            if baseline in result.seconds
        }
        for baseline in names[1:]
    }
    table = Table("", title=f"{title}, {first_result.unit}", box=box.MARKDOWN, title_justify="left")
    for heading in [
        *names,
        *(f"nq / {baseline}" for baseline in ratios),
        *(f"{name} error" for name in names_with_errors),
    ]:
        table.add_column(heading, justify="right")
    for row, result in results.items():
        table.add_row(
            row,
            *(
                f"{result.work / result.seconds[name]:,.1f}" if name in result.seconds else ""
                for name in names
            ),
            *(f"{ratio[row]:.2f}" if row in ratio else "" for ratio in ratios.values()),
            *(
                f"{result.errors[name]:.4g}" if name in result.errors else ""
                for name in names_with_errors
            ),
        )
    means = [f"{statistics.geometric_mean(ratio.values()):.2f}" for ratio in ratios.values()]
    if means and first_result.unit != "calls/s":  # a mean over unrelated workloads is meaningless
        table.add_row("mean", *[""] * len(names), *means)
    return table


def run_command(options: argparse.Namespace) -> None:
    if options.json:
        check_target(options.json, options.overwrite)
    formats = [nq.formats[name] for name in options.formats or nq.formats]
    if options.device == "cpu":
        tables = cpu.build_tables(formats)
    else:
        tables = gpu.build_tables(formats) | gpu_calibration.build_tables(formats)
    if unknown := set(options.tables or ()) - tables.keys():
        raise ValueError(f"unknown table {min(unknown)!r}; choose from {', '.join(tables)}")
    console, measurements = Console(highlight=False, markup=False), {}
    console.print(f"nq {nq.__version__}, {get_host_isa().name}, {nq.get_num_threads()} threads")
    if options.device == "cpu" and not cpu.ggml:
        console.print(make_missing_extra_error("ggml", "ggml"))
    for name, (title, cases) in tables.items():
        if cases and name in (options.tables or [name]):
            with console.status(title):
                results = {row: case() for row, case in cases.items()}
            console.print(build_result_table(title, results))
            measurements[name] = {
                row: dataclasses.asdict(result) for row, result in results.items()
            }
            if options.json:
                encoded = json.dumps(measurements, indent=1).encode()
                overwrite = options.overwrite or len(measurements) > 1  # rewritten after each table
                write_file(options.json, FileContents(len(encoded), [encoded]), overwrite)
