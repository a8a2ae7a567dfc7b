"""Temporary files and lock files that belong to a live process, and removal of abandoned ones.

The owner keeps the file open. On POSIX it also holds `flock`; Windows refuses to delete an open
file. Either way, the ownership ends with the process, even if that is killed.
"""

from __future__ import annotations

import errno
import hashlib
import itertools
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl

OWNED_FILE_NAME = re.compile(r"\.nq-[0-9a-f]{16}\.(part|lock)")
# Some network file systems do not share locks between hosts, so the files of other outputs must
# also be this old before they are removed.
MIN_ABANDONED_AGE_SECONDS = 24 * 3600


@contextmanager
def lock_output(output: Path) -> Iterator[None]:
    """Lock `output` exclusively, or raise `OSError(EBUSY)` if it is locked. Not reentrant.

    `write_file` does not take this lock, so the holder can write `output`.
    """
    output = Path(os.path.realpath(output))
    lock_path = _get_owned_path(output, 0, "lock")
    with ExitStack() as stack:
        try:
            stack.enter_context(_create_owned_file(lock_path))
        except FileExistsError:
            message = f"Another run is writing it, and holds {lock_path.name}"
            raise OSError(errno.EBUSY, message, str(output)) from None
        _remove_old_abandoned_files(output.parent)
        yield


@contextmanager
def create_temporary_file(output: Path) -> Iterator[BinaryIO]:
    """Open a new file in the directory of `output`, and remove it on exit unless it was renamed.

    Its name derives from `output`, so it replaces the file that a killed process left.
    """
    with ExitStack() as stack:
        paths = (_get_owned_path(output, index, "part") for index in itertools.count())
        for path in paths:
            with suppress(FileExistsError):  # a concurrent writer owns it
                file = stack.enter_context(_create_owned_file(path))
                break
        for path in itertools.takewhile(os.path.exists, paths):
            _remove_if_abandoned(path)
        yield file


def rename_owned_file(file: BinaryIO, target: Path) -> None:
    """Atomically replace `target` with a file from `create_temporary_file`."""
    if not _is_linked(file):
        raise FileNotFoundError(errno.ENOENT, "The temporary file was removed", file.name)
    if sys.platform == "win32":
        file.close()
    os.replace(file.name, target)


def _get_owned_path(output: Path, index: int, suffix: str) -> Path:
    # Case-folded, since the default file systems of macOS and Windows ignore case.
    digest = hashlib.sha256(os.fsencode(output.name.casefold())).hexdigest()
    return output.with_name(f".nq-{digest[:12]}{index:04x}.{suffix}")


@contextmanager
def _create_owned_file(path: Path) -> Iterator[BinaryIO]:
    """Raises `FileExistsError` if a live process owns `path`."""
    _remove_if_abandoned(path)
    with path.open("xb") as file:
        try:
            if sys.platform != "win32":
                with suppress(OSError):  # without flock, no other process can remove it either
                    fcntl.flock(file, fcntl.LOCK_EX)
            if not _is_linked(file):  # another process removed it before it was locked
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(path))
            yield file
        finally:
            _remove_owned_file(file)


def _remove_if_abandoned(path: Path) -> None:
    with suppress(OSError):  # it does not exist, or has an owner
        if sys.platform == "win32":
            path.unlink()
        else:
            with path.open("r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _remove_owned_file(file)


def _remove_owned_file(file: BinaryIO) -> None:
    if sys.platform == "win32":
        with suppress(OSError):  # flushing fails on a full disk
            file.close()
        _remove_if_abandoned(Path(file.name))
    elif _is_linked(file):
        os.unlink(file.name)


def _is_linked(file: BinaryIO) -> bool:
    """Whether the name of `file` still refers to it."""
    try:
        return os.path.samestat(os.fstat(file.fileno()), os.stat(file.name))
    except FileNotFoundError:
        return False


def _remove_old_abandoned_files(directory: Path) -> None:
    for path in directory.glob(".nq-*"):
        with suppress(FileNotFoundError):
            age = time.time() - path.stat().st_mtime
            if OWNED_FILE_NAME.fullmatch(path.name) and age > MIN_ABANDONED_AGE_SECONDS:
                _remove_if_abandoned(path)
