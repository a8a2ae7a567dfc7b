"""The resume cache: completed calibration steps, stored in OUTPUT.resume until OUTPUT exists."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

import nq
from nq.io.loading import load
from nq.io.mapping import release_pages_after_each
from nq.io.metadata import encode_metadata
from nq.io.reading import FileFormatError
from nq.io.saving import save
from nq.io.tensors import OutputTensor, TensorType
from nq.io.weights import Weights
from nq.models.planning.quantization_plan import get_type_name

CACHE_FILE_PATTERN = re.compile(r"[0-9a-f]{24}-.+\.gguf|\.nq-[0-9a-f]+\.part")
KEY_LENGTH = 12  # hexadecimal digits of each of the two hashes that start a file's name
CHECKSUM_KEY = "nq.sha256"


class CachedTensor(NamedTuple):
    """A tensor of a completed step. Each read reopens `path`, to stay under the open file limit."""

    tensor_type: TensorType
    shape: tuple[int, ...]
    path: Path
    name: str

    def open(self) -> Any:
        return load(self.path)[self.name]

    def read_rows(self, start: int, stop: int) -> Any:
        return load(self.path).get_sources()[self.name].read_rows(start, stop)


class ResumeCache:
    """One checksummed file for each step, named by hashes of the code, the model and its settings.

    Saving a step deletes the files that it supersedes. All are deleted when the `with` block ends
    without an error.
    """

    def __init__(self, output: Path, model: Weights) -> None:
        self.directory, self._model = _get_directory(output), model
        self._code_hash = _hash_code()  # now, since an upgrade may replace the sources later
        self._verified: dict[Path, dict[str, CachedTensor]] = {}

    @cached_property
    def _run_key(self) -> str:
        tensors = ((name, source.open()) for name, source in self._model.get_sources().items())
        prefix = self._code_hash + encode_metadata(self._model.metadata)
        return _hash_tensors(prefix, tensors)[:KEY_LENGTH]

    def get_or_compute(
        self, step: str, settings: object, compute: Callable[[], Mapping[str, Any]]
    ) -> dict[str, CachedTensor]:
        """Return the tensors of `step`, calling `compute` unless a valid file is cached."""
        if tensors := self.find_step(step, settings):
            return tensors
        self.discard_step(step)
        self.directory.mkdir(exist_ok=True)
        arrays, path = compute(), self._get_path(step, settings)
        save(path, arrays, {CHECKSUM_KEY: _hash_tensors(path.name.encode(), arrays.items())})
        self._verified[path] = _describe_tensors(load(path), path)
        return self._verified[path]

    def find_step(self, step: str, settings: object) -> dict[str, CachedTensor]:
        """Return the tensors of `step`, or an empty dict if its file is absent or corrupt."""
        path = self._get_path(step, settings)
        if path not in self._verified and (tensors := _load_verified(path)):
            self._verified[path] = tensors
        return self._verified.get(path, {})

    def discard_step(self, step: str) -> None:
        """Delete the files of `step` under any settings, and all those of other code or models."""
        for path in _list_files(self.directory):
            key, _, name = path.stem.partition("-")
            if name == step or not key.startswith(self._run_key):
                self._verified.pop(path, None)
                path.unlink()

    def check_files(self) -> None:
        """Raise `FileFormatError` if a file of this run no longer matches its checksum."""
        for path in self._verified:
            if not _load_verified(path):
                raise FileFormatError(
                    f"{path} was corrupted or deleted during the run; repeat the command to resume"
                )

    def _get_path(self, step: str, settings: object) -> Path:
        settings_key = hashlib.sha256(ascii(settings).encode()).hexdigest()[:KEY_LENGTH]
        return self.directory / f"{self._run_key}{settings_key}-{step}.gguf"

    @property
    def nbytes(self) -> int:
        return sum(path.stat().st_size for path in _list_files(self.directory))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        _delete_files(self.directory, [] if error else _list_files(self.directory))


def remove_resume_data(output: Path) -> None:
    """Delete what interrupted runs cached for `output`."""
    directory = _get_directory(output)
    _delete_files(directory, _list_files(directory))


def _get_directory(output: Path) -> Path:
    return output.with_name(f"{output.name}.resume")


def _list_files(directory: Path) -> list[Path]:
    return [path for path in directory.glob("*") if CACHE_FILE_PATTERN.fullmatch(path.name)]


def _delete_files(directory: Path, paths: Iterable[Path]) -> None:
    for path in paths:
        path.unlink()
    with suppress(OSError):  # the directory is absent, or holds other files
        directory.rmdir()


def _load_verified(path: Path) -> dict[str, CachedTensor]:
    """Return the tensors in `path`, or an empty dict if the file is absent or corrupt."""
    with suppress(FileNotFoundError, ValueError):
        weights = load(path)
        checksum = _hash_tensors(path.name.encode(), weights.items())
        if checksum == str(weights.metadata.get(CHECKSUM_KEY)):
            return _describe_tensors(weights, path)
    return {}


def _describe_tensors(weights: Weights, path: Path) -> dict[str, CachedTensor]:
    sources = weights.get_sources().items()
    return {
        name: CachedTensor(source.tensor_type, source.shape, path, name) for name, source in sources
    }


def _hash_tensors(prefix: bytes, tensors: Iterable[tuple[str, Any]]) -> str:
    digest = hashlib.sha256(prefix)
    for name, array in release_pages_after_each(tensors):
        tensor = OutputTensor.from_array(array)
        digest.update(ascii((name, get_type_name(tensor.tensor_type), tensor.shape)).encode())
        for buffer in tensor.iterate_buffers():
            digest.update(buffer)
    return digest.hexdigest()


@cache
def _hash_code() -> bytes:
    """Hash nq's source files and NumPy's version, on which random streams depend."""
    sources = sorted(Path(nq.__file__).parent.rglob("*.py"))
    return hashlib.sha256(
        b"\0".join([np.__version__.encode(), *map(Path.read_bytes, sources)])
    ).digest()
