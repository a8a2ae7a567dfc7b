"""Handling of standard streams that are closed at startup or fail during a command."""

from __future__ import annotations

import io
import os
import sys
from typing import Any, TextIO


def open_missing_streams() -> None:
    """Open the null device on closed descriptors 0 to 2, so that no output file reuses them."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w", encoding="utf-8"))  # noqa: SIM115


def configure_encoding(stream: TextIO) -> None:
    """Write UTF-8 to files and pipes, and escape what a terminal's encoding lacks."""
    if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="backslashreplace")


class GuardedStream:
    """A proxy for `stream` that discards all output once a write has failed.

    The failure ends the command only if `is_required`: when this output is the command's result.
    """

    def __init__(self, stream: TextIO, is_required: bool = False) -> None:
        self._stream, self.is_required = stream, is_required

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
        except OSError as error:
            self._handle_failure(error)
        return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except OSError as error:
            self._handle_failure(error)

    def _handle_failure(self, error: OSError) -> None:
        with open(os.devnull, "wb") as null:  # also receives Python's buffered output at exit
            os.dup2(null.fileno(), self._stream.fileno())
        if self.is_required:  # a broken pipe, as after `| head`, needs no message
            raise SystemExit(1) if isinstance(error, BrokenPipeError) else error
