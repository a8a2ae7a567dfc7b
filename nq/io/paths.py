"""Normalization of the path arguments of public functions."""

from __future__ import annotations

import os
from pathlib import Path


def as_path(path: str | os.PathLike[str]) -> Path:
    """Convert `path` to a `Path`, with a leading `~` or `~user` expanded.

    Idempotent: `./~`, which `Path` would shorten to `~`, becomes absolute.
    """
    expanded = Path(os.path.expanduser(path))  # Path.expanduser raises for an unknown user
    return expanded.absolute() if str(expanded).startswith("~") else expanded
