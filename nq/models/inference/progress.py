"""Progress callbacks for long-running operations."""

from __future__ import annotations

from collections.abc import Callable

ProgressCallback = Callable[[float, float], None] | None  # called with (completed, total)


def create_progress_counter(progress: ProgressCallback, total: float) -> Callable[[float], None]:
    """Return a function that adds an increment to a counter, and reports the sum to `progress`."""
    completed = 0.0

    def advance_counter(increment: float) -> None:
        nonlocal completed
        completed += increment
        if progress:
            progress(completed, total)

    advance_counter(0)
    return advance_counter
