"""`load`: find all the shards of a model, validate them, and memory-map their tensors."""

from __future__ import annotations

import os
import re
from pathlib import Path

import numpy as np

from nq.io import gguf, safetensors, uqff
from nq.io.manifest import apply_manifest
from nq.io.mapping import find_mapped_files
from nq.io.paths import as_path
from nq.io.reading import FileFormatError, map_file, read_json, wrap_format_errors
from nq.io.tensors import MappedTensor, Metadata, ParsedFile, add_unique
from nq.io.weights import Weights

# Groups: stem, shard number, shard count, suffix.
SHARD_NAME = re.compile(r"(.*)-([0-9]{1,9})-of-([0-9]{1,9})(\.\w+)", re.DOTALL)
# Groups: stem, shard index, suffix.
UQFF_SHARD_NAME = re.compile(r"(.*)-([0-9]+)(\.uqff)", re.DOTALL | re.IGNORECASE)
SPLIT_KEYS = "split.no", "split.count", "split.tensors.count"
PRODUCER_KEY = "uqff.producer"
INDEX_SUFFIX = ".safetensors.index.json"
# A file name with no directory or drive. It may be a symlink, as in the Hugging Face cache.
BASE_NAME = re.compile(r"[^/\\:\x00-\x1f]{1,250}")


def load(path: str | os.PathLike[str]) -> Weights:
    """Memory-map a GGUF, safetensors or UQFF model, and return its tensors as `Weights`.

    `path` is a file, any one shard, a safetensors index, or a directory that contains one model.
    All shards are loaded. A truncated, corrupt or unsupported file raises `FileFormatError`.
    """
    path = as_path(path)
    tensors, metadata = _load_model(_find_model_file(path) if path.is_dir() else path)
    files = find_mapped_files(tensor.data for tensor in tensors.values())
    for file in files:
        file.holds_weights = True
    return Weights(tensors, metadata, files=files)


def _load_model(path: Path) -> ParsedFile:
    if path.suffix.lower() == ".json":
        return _load_index(path)
    parsed, match = _parse_file(path), SHARD_NAME.fullmatch(path.name)
    if path.suffix.lower() == ".uqff" or uqff.is_uqff_1(parsed[0]):
        return _load_uqff(path, parsed)
    # Shard numbering varies between publishers, so prefer the index, if it lists this shard.
    index_path = path.with_name(f"{match[1]}{match[4]}.index.json") if match else None
    if index_path and index_path.is_file() and path.name in _read_weight_map(index_path).values():
        return _load_index(index_path)
    return _load_numbered_shards(path, parsed)


def _parse_file(path: Path) -> ParsedFile:
    with wrap_format_errors(path):
        data = map_file(path)
        return (gguf if gguf.MAGIC.startswith(data[:4]) else safetensors).parse(data)


def _parse_shard(path: Path) -> ParsedFile:
    if not os.path.isfile(path):
        raise FileFormatError(f"the shard {str(path)!r} is missing")
    return _parse_file(path)


def _merge_shards(path: Path, shards: list[ParsedFile]) -> ParsedFile:
    """Apply each shard's manifest, and merge the results. A repeated key keeps its first value."""
    tensors: dict[str, MappedTensor] = {}
    metadata: Metadata = {}
    with wrap_format_errors(path):
        for shard_tensors, shard_metadata in (apply_manifest(*shard) for shard in shards):
            metadata |= {key: value for key, value in shard_metadata.items() if key not in metadata}
            for name, tensor in shard_tensors.items():
                add_unique(tensors, name, tensor)
    return tensors, {key: value for key, value in metadata.items() if key not in SPLIT_KEYS}


def _load_numbered_shards(path: Path, parsed: ParsedFile) -> ParsedFile:
    """Load `path`, whose contents are `parsed`, with any other shards that its name implies."""
    match, shard_count = SHARD_NAME.fullmatch(path.name), _get_split_value(path, parsed, "count")
    if shard_count is None and match and path.suffix.lower() != ".gguf":
        shard_count = int(match[3])
    if shard_count is None or shard_count < 2:
        return _merge_shards(path, [parsed])
    if not match or int(match[3]) != shard_count:
        raise FileFormatError(
            f"{path}: it is one of {shard_count} shards, "
            f"but is not named like x-00001-of-{shard_count:05}.gguf"
        )
    shard_paths = (
        path.with_name(f"{match[1]}-{number:0{len(match[2])}}-of-{match[3]}{match[4]}")
        for number in range(1, shard_count + 1)
    )
    if not 1 <= int(match[2]) <= shard_count:
        raise FileFormatError(
            f"{path}: its number is not from 1 to {shard_count}, and no index lists it"
        )
    shards = [parsed if other == path else _parse_shard(other) for other in shard_paths]
    for index, shard in enumerate(shards):
        if _get_split_value(path, shard, "no") not in (None, index):
            raise FileFormatError(f"{path}: the file named as shard {index + 1} is another shard")
    tensors, metadata = _merge_shards(path, shards)
    expected_count = _get_split_value(path, parsed, "tensors.count")
    if expected_count not in (None, len(tensors)):
        raise FileFormatError(
            f"{path}: its shards should hold {expected_count} tensors, not {len(tensors)}"
        )
    return tensors, metadata


def _get_split_value(path: Path, parsed: ParsedFile, key: str) -> int | None:
    value = parsed[1].get(f"split.{key}")
    if value is not None and not isinstance(value, np.integer):
        raise FileFormatError(f"{path}: split.{key} must be an integer")
    return None if value is None else int(value)


def _read_weight_map(index_path: Path) -> dict[str, str]:
    weight_map = read_json(index_path).get("weight_map")
    with wrap_format_errors(index_path):
        if not isinstance(weight_map, dict):
            raise FileFormatError("it is not a safetensors index: it has no weight_map")
        for file_name in weight_map.values():
            if not isinstance(file_name, str) or not BASE_NAME.fullmatch(file_name):
                raise FileFormatError(
                    f"the shard {file_name!r} is not a file in the index's own directory"
                )
    return weight_map


def _load_index(index_path: Path) -> ParsedFile:
    weight_map = _read_weight_map(index_path)
    shards = [_parse_shard(index_path.parent / name) for name in sorted({*weight_map.values()})]
    tensors, metadata = _merge_shards(index_path, shards)
    if missing_names := weight_map.keys() - tensors.keys():
        raise FileFormatError(
            f"{index_path}: no shard holds {min(missing_names)!r}, which it lists"
        )
    return tensors, metadata


def _load_uqff(path: Path, parsed: ParsedFile) -> ParsedFile:
    is_standalone = parsed[1].get(PRODUCER_KEY) == "nq"  # nq writes no shards and no residual
    shards, match = [parsed], UQFF_SHARD_NAME.fullmatch(path.name)
    if match and not is_standalone:
        siblings = (UQFF_SHARD_NAME.fullmatch(file.name) for file in path.parent.iterdir())
        shard_count = sum(sibling[1] == match[1] for sibling in siblings if sibling)
        shards = [
            _parse_shard(path.with_name(f"{match[1]}-{index}{match[3]}"))
            for index in range(shard_count)
        ]
    version_entries = {
        name: shard_tensors.pop(name)
        for shard_tensors, _ in shards
        for name in uqff.VERSION
        if name in shard_tensors
    }
    entries, metadata = _merge_shards(path, shards)
    with wrap_format_errors(path):
        tensors = uqff.from_entries(entries | version_entries)
    residual_path = path.with_name("residual.safetensors")
    if is_standalone:
        del metadata[PRODUCER_KEY]
    elif residual_path.is_file():
        tensors = _merge_shards(residual_path, [_parse_file(residual_path)])[0] | tensors
    return tensors, metadata


def _find_model_file(directory: Path) -> Path:
    files = sorted(file for file in directory.iterdir() if not file.name.startswith("."))
    for suffix in (INDEX_SUFFIX, ".uqff", ".safetensors", ".gguf"):
        models = {_get_model_name(f): f for f in files if f.name.lower().endswith(suffix)}
        if len(models) > 1:
            raise FileFormatError(
                f"{directory} holds several models; name one: {[f.name for f in models.values()]}"
            )
        if models:
            file = models.popitem()[1]
            if suffix == INDEX_SUFFIX:
                _check_index_is_unambiguous(file)
            return file
    raise FileFormatError(f"{directory} holds no .gguf, .safetensors or .uqff file")


def _check_index_is_unambiguous(index_path: Path) -> None:
    """Reject a model.safetensors that its index does not list: either one may be stale."""
    single_file = index_path.with_name(index_path.name[: -len(".index.json")])
    if single_file.is_file() and single_file.name not in _read_weight_map(index_path).values():
        names = [single_file.name, index_path.name]
        raise FileFormatError(f"{index_path.parent} holds several models; name one: {names}")


def _get_model_name(file: Path) -> str:
    """A name that is equal for all the shards of one model."""
    match = UQFF_SHARD_NAME.fullmatch(file.name)
    if match and _parse_file(file)[1].get(PRODUCER_KEY) != "nq":
        return match[1]
    return match[1] if (match := SHARD_NAME.fullmatch(file.name)) else file.name
