"""Parsing and encoding of a single safetensors file.

The `safetensors` package is not used, because it copies tensors on load and buffers them on save.
"""

from __future__ import annotations

import itertools
import json
import struct
from collections.abc import Mapping
from typing import Any

from nq.io.cursor import Cursor
from nq.io.reading import (
    FileFormatError,
    check_header_size,
    make_truncation_error,
    parse_json,
    wrap_format_errors,
)
from nq.io.tensors import (
    MappedTensor,
    OutputTensor,
    ParsedFile,
    TensorType,
    add_unique,
    check_tensor_name,
    compute_byte_size,
)
from nq.io.writing import FileContents

DTYPES = {
    "BOOL": "bool", "U8": "uint8", "I8": "int8", "U16": "uint16", "I16": "int16", "U32": "uint32",
    "I32": "int32", "U64": "uint64", "I64": "int64", "F16": "float16", "BF16": "bfloat16",
    "F32": "float32", "F64": "float64", "C64": "complex64", "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu",
}  # fmt: skip
DTYPE_NAMES: dict[TensorType, str] = {dtype: name for name, dtype in DTYPES.items()}
METADATA_KEY = "__metadata__"


def parse(data: memoryview) -> ParsedFile:
    """Validate the header, and return the tensors, as views of `data`, and the metadata."""
    cursor = Cursor(data)
    header_size = cursor.read_number("Q")
    if data[8:9] not in (b"{", b""):
        raise FileFormatError(
            f"it is neither GGUF nor safetensors: it starts with {bytes(data[:24])!r}"
        )
    check_header_size(header_size)
    header = parse_json(bytes(cursor.read_bytes(header_size)), object_pairs_hook=_build_unique_dict)
    metadata = header.pop(METADATA_KEY, None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
        raise FileFormatError(f"its {METADATA_KEY} must map keys to strings")
    entries = sorted(
        ((*_parse_entry(name, entry), name) for name, entry in header.items()), key=lambda e: e[:2]
    )
    if (size := cursor.position + max((entry[1] for entry in entries), default=0)) > len(data):
        raise make_truncation_error(size, data)
    tensors, data_start = {}, cursor.position
    for begin, end, dtype, shape, name in entries:
        with wrap_format_errors(f"tensor {name!r}"):
            if data_start + begin != cursor.position:
                raise FileFormatError("it overlaps another, or follows a gap")
            tensors[name] = MappedTensor.from_buffer(dtype, shape, cursor.read_bytes(end - begin))
    if cursor.remaining_bytes:
        raise FileFormatError(f"it should have {size:,} bytes, but has {len(data):,}")
    return {name: tensors[name] for name in header}, metadata


def _build_unique_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        add_unique(result, key, value)
    return result


def _parse_entry(name: str, entry: Any) -> tuple[int, int, str, tuple[int, ...]]:
    """Return the start offset, end offset, dtype and shape of one header entry."""
    match entry:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [int(begin), int(end)]}:
            if dtype not in DTYPES:
                raise FileFormatError(
                    f"tensor {name!r} has dtype {dtype!r}, which nq does not read"
                )
            return begin, end, DTYPES[dtype], tuple(shape)
    raise FileFormatError(f"tensor {name!r} needs a dtype, a shape and two data_offsets")


def encode(tensors: Mapping[str, OutputTensor], metadata: Mapping[str, str]) -> FileContents:
    """Validate and encode the header. Tensor data is read only as the result is iterated."""
    header: dict[str, Any] = {METADATA_KEY: dict(metadata)} if metadata else {}
    for name, tensor in tensors.items():
        check_tensor_name(name)
        if name == METADATA_KEY or tensor.tensor_type not in DTYPE_NAMES:
            raise ValueError(
                f"safetensors cannot hold a {tensor.tensor_type} tensor named {name!r}"
            )
        header[name] = {"dtype": DTYPE_NAMES[tensor.tensor_type], "shape": tensor.shape}
    # In descending order of item size, every tensor is aligned without padding.
    order, end = sorted(tensors, key=lambda n: -compute_byte_size(tensors[n].tensor_type, ())), 0
    for name in order:
        header[name]["data_offsets"] = end, (end := end + tensors[name].nbytes)
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    check_header_size(len(text), ValueError)
    body = itertools.chain.from_iterable(tensors[name].iterate_buffers() for name in order)
    return FileContents(
        8 + len(text) + end, itertools.chain([struct.pack("<Q", len(text)), text], body)
    )
