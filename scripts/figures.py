"""Rewrite the measured tables and plots in docs/ from the output of `nq bench --json FILE`."""

import json
import re
import statistics
import sys
from collections import defaultdict
from pathlib import Path

import matplotlib.pyplot as plt

import nq

DOCS = Path(__file__).parents[1] / "docs"
PER_FORMAT_TABLES = {
    "quantize": "quantize",
    "unweighted": "no imatrix",
    "dequantize": "dequantize",
    "matvec": "matvec",
    "stream": "from RAM",
    "batch8": "batch 8",
    "batch512": "batch 512",
}


def compute_rate(result):
    return result["work"] / result["seconds"]["nq"]


def compute_speedup(result, baseline=None):
    seconds = result["seconds"]
    baseline = baseline or next((name for name in seconds if name != "nq"), None)
    return seconds[baseline] / seconds["nq"] if baseline in seconds else None


def format_markdown_table(headings, rows):
    lines = headings, ["---"] * len(headings), *rows
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)


def format_number(value):
    if value is None:
        return ""
    return f"{value:,.{0 if value >= 20 else 1 if value >= 2 else 2}f}"


def build_formats_table(measurements):
    def build_row(name, format):
        errors = [measurements[table][name]["errors"] for table in ("quantize", "unweighted")]
        return [
            name.upper(),
            f"{format.bits_per_weight:.2f}",
            str(format.block_size),
            *(
                f"{table_errors[implementation]:.2%}" if implementation in table_errors else ""
                for table_errors in errors
                for implementation in ("nq", "ggml")
            ),
            format_number(compute_rate(measurements["quantize"][name])),
            format_number(1e6 * measurements["matvec"][name]["seconds"]["nq"]),
        ]

    headings = (
        "format",
        "bits",
        "block",
        "error",
        "ggml's",
        "no imatrix",
        "ggml's",
        "quantize, M/s",
        "matvec, us",
    )
    return format_markdown_table(
        headings,
        [
            build_row(*item)
            for item in sorted(nq.formats.items(), key=lambda item: -item[1].bits_per_weight)
        ],
    )


def build_ratios_table(measurements):
    columns = [
        {name: compute_speedup(result, "ggml") for name, result in measurements[table].items()}
        for table in PER_FORMAT_TABLES
    ]
    rows = [
        [
            name.upper(),
            *(format_number(column[name]) for column in columns),
            f"{compute_speedup(measurements['stream'][name], 'reading'):.0%}",
            f"{compute_speedup(measurements['dequantize'][name], 'writing'):.0%}",
        ]
        for name in nq.formats
        if columns[0][name]
    ]
    means = [
        format_number(statistics.geometric_mean(filter(None, column.values())))
        for column in columns
    ]
    return format_markdown_table(
        ["format", *PER_FORMAT_TABLES.values(), "reading RAM", "writing RAM"],
        [*rows, ["**mean**", *means, "", ""]],
    )


def build_cases_table(results):
    unit = next(iter(results.values()))["unit"]
    baselines = [name for result in results.values() for name in result["seconds"] if name != "nq"][
        :1
    ]
    rows = [
        [
            name,
            format_number(compute_rate(result)),
            *(format_number(compute_speedup(result)) for _ in baselines),
        ]
        for name, result in results.items()
    ]
    return format_markdown_table(
        ["case", unit, *(f"times {baseline}" for baseline in baselines)], rows
    )


def build_pivot_table(results):
    """Tabulate the speedup over ggml of cases that are labelled "row, column"."""
    rows = defaultdict(dict)
    for name, result in results.items():
        if speedup := compute_speedup(result, "ggml"):
            row, _, column = name.rpartition(", ")
            rows[row][column] = speedup
    columns = list(next(iter(rows.values())))
    means = (statistics.geometric_mean(row[column] for row in rows.values()) for column in columns)
    lines = [[name.upper(), *map(format_number, row.values())] for name, row in rows.items()]
    return format_markdown_table(["", *columns], [*lines, ["**mean**", *map(format_number, means)]])


def plot_errors(measurements):
    figure, axes = plt.subplots(figsize=(9, 6), layout="constrained")
    for implementation, marker in ("ggml", "x"), ("nq", "o"):
        points = {
            name: result["errors"][implementation]
            for name, result in measurements["quantize"].items()
            if implementation in result["errors"]
        }
        axes.semilogy(
            [nq.formats[name].bits_per_weight for name in points],
            points.values(),
            marker,
            label=implementation,
        )
    for name, error in points.items():
        side = -1 if name in ("tq1_0", "iq2_xs", "iq2_s", "iq3_xxs", "iq4_xs", "q4_0") else 1
        axes.annotate(
            name,
            (nq.formats[name].bits_per_weight, error),
            (5 * side, -3),
            ha="left" if side > 0 else "right",
            textcoords="offset points",
            size=7,
        )
    axes.set(xlabel="bits per weight", ylabel="relative error, weighted by the imatrix")
    axes.legend()
    figure.savefig(DOCS / "formats.png", dpi=90)


def plot_ratios(measurements):
    figure, axes = plt.subplots(figsize=(9, 4), layout="constrained")
    for index, table in enumerate(PER_FORMAT_TABLES):
        ratios = list(
            filter(
                None, (compute_speedup(result, "ggml") for result in measurements[table].values())
            )
        )
        axes.semilogx(ratios, [index] * len(ratios), "o", alpha=0.5)
    axes.axvline(1, color="black")
    axes.set_yticks(range(len(PER_FORMAT_TABLES)), PER_FORMAT_TABLES.values())
    axes.set(
        xlabel="times ggml's speed; one dot for each format",
        ylim=(len(PER_FORMAT_TABLES) - 0.5, -0.5),
    )
    axes.xaxis.set_major_formatter("{x:g}")
    figure.savefig(DOCS / "performance.png", dpi=90)


def main():
    measurements = json.loads(Path(sys.argv[1]).read_text())
    tables = {name: build_cases_table(results) for name, results in measurements.items()}
    tables |= {
        name: build_pivot_table(measurements[name]) for name in ("batches", "single", "dense")
    }
    tables |= {
        "formats": build_formats_table(measurements),
        "ratios": build_ratios_table(measurements),
    }
    plot_errors(measurements)
    plot_ratios(measurements)
    for page in DOCS.glob("*.md"):
        text = re.sub(
            r"(<!-- (\w+) -->\n)(\|.*\n)*",
            lambda match: f"{match[1]}{tables[match[2]]}\n",
            page.read_text("utf-8"),
        )
        page.write_text(text, "utf-8")


if __name__ == "__main__":
    main()
