"""`save`: validate tensors and metadata, then stream them to one file."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nq.arrays.qarray import QArray
from nq.core.operands import LazyOperand, as_dense
from nq.io import gguf, safetensors, uqff
from nq.io.lazy_tensors import describe_lazy_tensors
from nq.io.loading import PRODUCER_KEY, SHARD_NAME, SPLIT_KEYS
from nq.io.manifest import add_manifest
from nq.io.mapping import MappedFile, find_mapped_files, get_mapped_files
from nq.io.paths import as_path
from nq.io.source_guard import guard_files
from nq.io.tensors import OutputTensor
from nq.io.weights import Weights
from nq.io.writing import check_suffix, write_file


def save(
    path: str | os.PathLike[str],
    tensors: Mapping[str, Any],
    metadata: Mapping[str, Any] | None = None,
    *,
    overwrite: bool = False,
) -> None:
    """Write `tensors` atomically to a .gguf, .safetensors or .uqff file, chosen by the suffix.

    `tensors` maps names to dense arrays, `QArray`s or lazy values. `metadata` defaults to
    `tensors.metadata` if they came from `load`. An existing file is replaced only with
    `overwrite`, and never while weights loaded from it are in use.
    """
    path = as_path(path)
    suffix = check_output_name(path, (".gguf", ".safetensors", ".uqff"))
    metadata = getattr(tensors, "metadata", {}) if metadata is None else metadata
    if not (isinstance(tensors, Mapping) and isinstance(metadata, Mapping)):
        raise TypeError("tensors and metadata must be mappings")
    if not all(isinstance(name, str) for name in (*tensors, *metadata)):
        raise TypeError("the names of tensors and metadata must be strings")
    with guard_files(_find_source_files(tensors)):
        lazy_tensors = describe_lazy_tensors(tensors)
        output_tensors, metadata = add_manifest(
            {
                name: lazy_tensors.get(name) or _as_output_tensor(value)
                for name, value in tensors.items()
            },
            {key: value for key, value in metadata.items() if key not in SPLIT_KEYS},
            has_block_formats=suffix != ".safetensors",
            has_typed_metadata=suffix == ".gguf",
        )
        if suffix == ".uqff":
            output_tensors, metadata = (
                uqff.to_entries(output_tensors),
                metadata | {PRODUCER_KEY: "nq"},
            )
        container = gguf if suffix == ".gguf" else safetensors
        write_file(path, container.encode(output_tensors, metadata), overwrite)


def _find_source_files(tensors: Mapping[str, Any]) -> frozenset[MappedFile]:
    """The mapped files that saving `tensors` may read."""
    if isinstance(tensors, Weights):
        return tensors.files
    values = list(tensors.values())
    files = find_mapped_files(values)
    if any(isinstance(value, QArray | LazyOperand) for value in values):  # may derive from any file
        files |= {f for f in get_mapped_files() if f.holds_weights and not f.is_modified()}
    return files


def check_output_name(path: Path, suffixes: tuple[str, ...]) -> str:
    """Check that `path` ends in one of `suffixes` and does not name a shard; return its suffix."""
    if SHARD_NAME.fullmatch(path.name):
        raise ValueError(f"{path.name!r} is the name of one shard, but nq writes whole files")
    return check_suffix(path, suffixes)


def _as_output_tensor(tensor: Any) -> OutputTensor:
    return OutputTensor.from_array(tensor if isinstance(tensor, QArray) else as_dense(tensor))
