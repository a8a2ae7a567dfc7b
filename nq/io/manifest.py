"""The manifest: a JSON metadata entry for the types and values that a container cannot represent.

`add_manifest` rewrites tensors and metadata into a form that other readers accept, and records the
originals. `apply_manifest` restores them on load.
"""

from __future__ import annotations

import base64
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from nq.blocks.catalog import FORMATS
from nq.blocks.format import Format
from nq.blocks.int8 import Int8
from nq.core.validation import as_format
from nq.io import gguf, safetensors
from nq.io.cursor import Cursor
from nq.io.metadata import encode_metadata, read_metadata
from nq.io.reading import FileFormatError, parse_json, wrap_format_errors
from nq.io.tensors import (
    MappedTensor,
    Metadata,
    OutputTensor,
    ParsedFile,
    TensorType,
    compute_byte_size,
    is_utf8,
)

MANIFEST_KEY, VERSION = "nq.manifest", 1
EXTENDED_VERSION = 2  # only for files that need it, so that earlier releases read the others


def add_manifest(
    tensors: Mapping[str, OutputTensor],
    metadata: Mapping[str, Any],
    *,
    has_block_formats: bool,
    has_typed_metadata: bool,
) -> tuple[dict[str, OutputTensor], Metadata]:
    """Return the tensors and metadata to store. The flags state what the container supports."""
    if MANIFEST_KEY in metadata:
        raise ValueError(f"the metadata key {MANIFEST_KEY!r} is reserved by nq")
    stored_tensors = dict(tensors)
    descriptions: dict[str, Any] = {}
    version = VERSION
    for name, tensor in tensors.items():
        tensor_type = tensor.tensor_type
        if isinstance(tensor_type, Int8):
            descriptions[name] = {
                "symmetric": tensor_type.symmetric,
                "scale": tensor_type.scale,
                "zero_point": tensor_type.zero_point,
            }
            stored_tensors[name] = tensor._replace(tensor_type="int8")
        elif isinstance(tensor_type, Format) and FORMATS.get(tensor_type.name) != tensor_type:
            raise ValueError(f"tensor {name!r} has a custom format, which no file can name")
        elif isinstance(tensor_type, Format) and not has_block_formats:
            descriptions[name] = {"format": tensor_type.name, "shape": tensor.shape}
            stored_tensors[name] = tensor.as_bytes()
        if has_typed_metadata and gguf.is_extended(metadata):
            adapted = _adapt_to_gguf(stored := stored_tensors[name])
            if (adapted.tensor_type, adapted.shape) != (stored.tensor_type, tensor.shape):
                stored_tensors[name], version = adapted, EXTENDED_VERSION
                original_type = (
                    {"dtype": tensor_type}
                    if isinstance(tensor_type, str)
                    else {"format": tensor_type.name}
                )
                descriptions[name] = descriptions.get(name, original_type) | {"shape": tensor.shape}
    is_native = _is_native_to_gguf if has_typed_metadata else _is_native_to_safetensors
    native_metadata = {key: value for key, value in metadata.items() if is_native(key, value)}
    other_metadata = {key: value for key, value in metadata.items() if key not in native_metadata}
    if descriptions or other_metadata:
        encoded = encode_metadata(other_metadata, metadata.get("general.architecture"))
        native_metadata[MANIFEST_KEY] = json.dumps(
            {
                "version": version,
                "tensors": descriptions,
                "keys": len(other_metadata),
                "metadata": base64.b64encode(encoded).decode(),
            }
        )
    return stored_tensors, native_metadata


def _adapt_to_gguf(tensor: OutputTensor) -> OutputTensor:
    """Reinterpret a dtype that ggml lacks as signed integers, and merge excess leading axes."""
    tensor_type, shape = tensor.tensor_type, tensor.shape
    if tensor_type not in gguf.TYPE_IDS and tensor_type in safetensors.DTYPE_NAMES:
        tensor_type = f"int{8 * compute_byte_size(tensor_type, ())}"
    if len(shape) > gguf.MAX_AXES:
        shape = math.prod(shape[: 1 - gguf.MAX_AXES]), *shape[1 - gguf.MAX_AXES :]
    return tensor._replace(tensor_type=tensor_type, shape=shape)


def _is_native_to_gguf(key: str, value: Any) -> bool:
    """ggml rejects a file that has an empty key or a nested array."""
    if isinstance(value, np.ndarray) and value.dtype != object:
        is_nested = value.ndim > 1
    else:
        is_nested = _is_sequence(value) and any(map(_is_sequence, value[:1]))
    return bool(key) and is_utf8(key) and not is_nested


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple | np.ndarray) and np.iterable(value)


def _is_native_to_safetensors(key: str, value: Any) -> bool:
    return isinstance(value, str) and is_utf8(key) and is_utf8(value)


def apply_manifest(tensors: dict[str, MappedTensor], metadata: Metadata) -> ParsedFile:
    """Remove any manifest from `metadata`, and restore what it describes. Modifies both dicts."""
    if MANIFEST_KEY not in metadata:
        return tensors, metadata
    with wrap_format_errors(MANIFEST_KEY):
        match parse_json(str(metadata.pop(MANIFEST_KEY)).encode()):
            case {
                "version": 1 | 2,
                "tensors": dict(descriptions),
                "keys": int(key_count),
                "metadata": str(encoded),
            }:
                metadata |= read_metadata(Cursor(memoryview(base64.b64decode(encoded))), key_count)
                for name, description in descriptions.items():
                    if name not in tensors:
                        raise FileFormatError(f"it describes {name!r}, which is missing")
                    tensor_type, shape = _parse_description(description, tensors[name].shape)
                    tensors[name] = MappedTensor.from_buffer(tensor_type, shape, tensors[name].data)
                return tensors, metadata
        raise FileFormatError("it is corrupt, or from a newer nq")


def _parse_description(
    description: Any, stored_shape: tuple[int, ...]
) -> tuple[TensorType, tuple[int, ...]]:
    match description:
        case {"format": str(name), "shape": list(shape)}:
            return as_format(name), tuple(shape)
        case {"dtype": str(dtype), "shape": list(shape)} if dtype in safetensors.DTYPE_NAMES:
            return dtype, tuple(shape)
        case {"symmetric": bool(symmetric), "scale": float(scale), "zero_point": int(zero_point)}:
            if isinstance(shape := description.get("shape", stored_shape), list | tuple):
                return Int8(symmetric, scale, zero_point), tuple(shape)
    raise FileFormatError("a tensor's description is corrupt")
