"""Opening and reading files that may be corrupt, and `FileFormatError`, which reports them."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nq.io.mapping import MappedFile

MAX_HEADER_BYTES = 100_000_000  # safetensors' limit, which nq applies to every format
MAX_MESSAGE_LENGTH = 1000
LFS_POINTER_PREFIX = "version https://git-lfs.github.com/spec/"
LFS_POINTER_MESSAGE = "it is a Git LFS pointer, not the file's contents: run git lfs pull"


def escape_control_characters(text: object, keep: str = "") -> str:
    """Return `str(text)` with each unprintable character escaped, unless it is in `keep`."""
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in str(text))


class FileFormatError(ValueError):
    """A file is truncated, corrupt, or in a format that nq does not read."""

    def __init__(self, message: str = "") -> None:
        if len(message) > MAX_MESSAGE_LENGTH:  # it may quote arbitrary file contents
            message = (
                f"{message[: MAX_MESSAGE_LENGTH // 2]}...{message[-MAX_MESSAGE_LENGTH // 4 :]}"
            )
        super().__init__(escape_control_characters(message))


@contextmanager
def wrap_format_errors(prefix: Path | str) -> Iterator[None]:
    """Re-raise a `ValueError` or `RecursionError` as a `FileFormatError` with `prefix`."""
    try:
        yield
    except (ValueError, RecursionError) as error:
        raise FileFormatError(f"{prefix}: {error}") from None


def make_truncation_error(required_size: int, data: memoryview) -> FileFormatError:
    return FileFormatError(
        f"it is truncated or corrupt: it needs {required_size:,} bytes or more, "
        f"but has {len(data):,}"
    )


def check_header_size(size: int, error_type: type[ValueError] = FileFormatError) -> None:
    if size > MAX_HEADER_BYTES:
        raise error_type(
            f"names and metadata take {size:,} bytes; the limit is {MAX_HEADER_BYTES:,}"
        )


def parse_json(text: bytes, **hooks: Any) -> dict[str, Any]:
    """Parse a JSON object. `hooks` are passed to `json.loads`."""
    with wrap_format_errors("its JSON is corrupt"):
        if not isinstance(parsed := json.loads(text, **hooks), dict):
            raise FileFormatError("it is not an object")
    return parsed


def read_metadata_file(path: Path) -> bytes:
    """Read a file that contains no tensors, and so must not exceed `MAX_HEADER_BYTES`."""
    with wrap_format_errors(path):
        check_header_size(len(data := map_file(path)))
    return bytes(data)


def read_json(path: Path, **hooks: Any) -> dict[str, Any]:
    text = read_metadata_file(path)
    with wrap_format_errors(path):
        return parse_json(text, **hooks)


def read_utf8(path: Path) -> str:
    """Read a text file, dropping any byte order mark and translating line endings to LF."""
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise FileFormatError(
            f"{path} is not UTF-8 text, in line {line_number:,}: {error}"
        ) from None
    if text.startswith(LFS_POINTER_PREFIX):
        raise FileFormatError(f"{path}: {LFS_POINTER_MESSAGE}")
    if "\0" in text:
        raise FileFormatError(f"{path} is not UTF-8 text: it holds zero bytes, as UTF-16 does")
    return text


def map_file(path: Path) -> memoryview:
    """Memory-map all of `path`, read-only. An empty file or a Git LFS pointer is an error."""
    with path.open("rb", buffering=0) as file:
        if not (status := os.fstat(file.fileno())).st_size:
            raise FileFormatError("it is empty, or not a regular file: it has 0 bytes")
        if file.read(len(LFS_POINTER_PREFIX)) == LFS_POINTER_PREFIX.encode():
            raise FileFormatError(LFS_POINTER_MESSAGE)
        return memoryview(MappedFile.from_file(file, status))
