"""Atomic file writing: check the output path, write a temporary file, then rename it."""

from __future__ import annotations

import errno
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from nq.io.locking import create_temporary_file, rename_owned_file
from nq.io.mapping import is_in_use
from nq.io.paths import as_path
from nq.io.source_guard import check_guarded_files


class FileContents(NamedTuple):
    size: int  # in bytes
    buffers: Iterable[Any]  # may be generated lazily


def check_suffix(path: Path, suffixes: tuple[str, ...]) -> str:
    if (suffix := path.suffix.lower()) not in suffixes:
        raise ValueError(f"the name must end in {' or '.join(suffixes)}, unlike {path.name!r}")
    return suffix


def check_target(path: Path, overwrite: bool, inputs: Iterable[Path] = (), size: int = 0) -> Path:
    """Check that `size` bytes can be written to `path`, and return it with symlinks resolved.

    `path` must not be one of `inputs`. Call this before any long computation, to fail early.
    """
    path = Path(os.path.realpath(as_path(path)))
    if not path.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "The directory does not exist", str(path.parent))
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, "It is a directory, not a file", str(path))
    try:  # on Windows, os.access reports every directory as writable
        with create_temporary_file(path):  # also removes an abandoned temporary file
            pass
    except OSError as error:
        raise OSError(error.errno, "The directory is not writable", str(path.parent)) from None
    if path.exists() and is_in_use(path):
        raise ValueError(f"{path} holds weights that are in use; save under another name")
    if path.exists() and any(os.path.exists(p) and path.samefile(p) for p in map(as_path, inputs)):
        raise ValueError(f"{path} is also an input; save under another name")
    _check_overwrite(path, overwrite)
    if (free_bytes := shutil.disk_usage(path.parent).free) < size:
        message = f"{size:,} bytes are needed, but {free_bytes:,} are free"
        raise OSError(errno.ENOSPC, message, str(path))
    return path


def write_file(path: Path, contents: FileContents, overwrite: bool) -> None:
    """Write `path` atomically. Inside `guard_files`, nothing is written if a source changed."""
    path = check_target(path, overwrite, size=contents.size)
    try:
        with create_temporary_file(path) as file:
            for buffer in contents.buffers:
                file.write(buffer)
            file.flush()
            os.fsync(file.fileno())
            check_guarded_files()
            _check_overwrite(path, overwrite)  # again, since writing can take minutes
            if path.exists():
                shutil.copymode(path, file.name)
            rename_owned_file(file, path)
    except OSError as error:
        if error.errno and not error.filename:  # errors from `file.write` have no filename
            error.filename = str(path)
        raise


def _check_overwrite(path: Path, overwrite: bool) -> None:
    if path.exists() and not (overwrite and path.is_file()):
        raise FileExistsError(errno.EEXIST, "It exists; overwrite=True replaces a file", str(path))
