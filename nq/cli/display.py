"""Tables, progress bars and formatting that the subcommands share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich import filesize
from rich.cells import cell_len
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from nq.io.reading import escape_control_characters

MAX_COLUMN_WIDTH = 120  # a longer cell shifts the later cells of its own row only
console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)


def format_size(byte_count: int) -> str:
    return filesize.decimal(byte_count, precision=2 if byte_count >= 1e9 else 1)


def format_shape(shape: Sequence[int]) -> str:
    return " x ".join(map(str, shape)) or "scalar"


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], alignments: str) -> None:
    """Print one line per row, never truncated. `alignments` has "<" or ">" for each column."""
    lines = [[escape_control_characters(cell) for cell in row] for row in (headings, *rows)]
    widths = [
        min(max(map(cell_len, column)), MAX_COLUMN_WIDTH) for column in zip(*lines, strict=True)
    ]
    for line in lines:
        cells = (
            f"{cell:{alignment}{max(width - cell_len(cell), 0) + len(cell)}}"
            for cell, alignment, width in zip(line, alignments, widths, strict=True)
        )
        console.out("  ".join(cells).rstrip(), style="bold" if line is lines[0] else None)


@contextmanager
def show_progress(title: str) -> Iterator[Callable[[float, float], None]]:
    """Yield a callback of (completed, total) that shows a bar while `completed < total`."""
    terminal = Console(stderr=True)
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        console=terminal,
        transient=True,
        redirect_stdout=False,
    )

    def update_progress(completed: float, total: float) -> None:
        if not bar.tasks:
            bar.add_task(escape_control_characters(title))
            bar.start()
        bar.update(bar.task_ids[0], completed=completed, total=total)
        if completed >= total:
            bar.stop()
            bar.remove_task(bar.task_ids[0])

    try:
        yield update_progress if terminal.is_terminal else lambda completed, total: None
    finally:
        if bar.live.is_started:
            bar.stop()
