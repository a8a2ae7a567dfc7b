"""Parsing and encoding of a single GGUF file. Versions 2 and 3 are read, and 3 is written."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from nq.io.cursor import Cursor, encode_string
from nq.io.metadata import encode_metadata, read_metadata
from nq.io.reading import (
    FileFormatError,
    check_header_size,
    make_truncation_error,
    wrap_format_errors,
)
from nq.io.tensors import (
    GGML_TYPES,
    MappedTensor,
    OutputTensor,
    ParsedFile,
    TensorType,
    add_unique,
    check_tensor_name,
    compute_byte_size,
    get_ggml_type,
)
from nq.io.writing import FileContents

MAGIC, VERSION = b"GGUF", 3
MAX_AXES, MAX_NAME_BYTES, MAX_ALIGNMENT = 4, 63, 1 << 24
EXTENDED_KEY = "nq.extended"
EXTENDED_HINT = f"for readers other than ggml, set the metadata key {EXTENDED_KEY!r} to True"
TYPE_IDS = {tensor_type: type_id for type_id, tensor_type in GGML_TYPES.items()}


class _TensorInfo(NamedTuple):
    offset: int  # in bytes, from the start of the data section
    size: int
    tensor_type: TensorType
    shape: tuple[int, ...]


def _get_alignment(metadata: Mapping[str, Any]) -> int:
    value = metadata.get("general.alignment", 32)
    if type(value) not in (int, np.uint32) or not 0 < value <= MAX_ALIGNMENT or value & value - 1:
        raise ValueError(
            f"general.alignment must be a uint32 power of two up to 2**24, not {value!r}"
        )
    return int(value)


def parse(data: memoryview) -> ParsedFile:
    """Validate the header, and return the tensors, as views of `data`, and the metadata."""
    cursor = Cursor(data, is_header=True)
    cursor.read_bytes(len(MAGIC))
    if (version := cursor.read_number("I")) not in (2, 3):
        variant = "big-endian" if version in (2 << 24, 3 << 24) else f"of version {version}"
        raise FileFormatError(f"this GGUF is {variant}; nq reads little-endian versions 2 and 3")
    tensor_count = cursor.read_count("Q", min_item_bytes=24)
    metadata = read_metadata(cursor, cursor.read_count("Q", min_item_bytes=13))
    alignment = _get_alignment(metadata)
    infos: dict[str, _TensorInfo] = {}
    for _ in range(tensor_count):
        name = cursor.read_string()
        add_unique(infos, name, _read_tensor_info(cursor, name))
    start = cursor.position + -cursor.position % alignment
    end = cursor.position
    for offset, size, name in sorted((i.offset, i.size, name) for name, i in infos.items()):
        if offset % alignment or start + offset < end:
            raise FileFormatError(f"tensor {name!r} is misaligned, or overlaps another")
        end = start + offset + size
    padded_end = end + -end % alignment
    if len(data) < padded_end and len(data) != end:  # some writers omit the final padding
        raise make_truncation_error(padded_end, data)
    if data[padded_end : padded_end + len(MAGIC)] == MAGIC:
        raise FileFormatError("it is several GGUF files joined; shards must stay separate files")
    tensors = {
        name: MappedTensor(tensor_type, shape, data[start + offset : start + offset + size])
        for name, (offset, size, tensor_type, shape) in infos.items()
    }
    return tensors, metadata


def _read_tensor_info(cursor: Cursor, name: str) -> _TensorInfo:
    with wrap_format_errors(f"tensor {name[:200]!r}"):
        if (axis_count := cursor.read_number("I")) > MAX_AXES:
            raise FileFormatError(f"it has {axis_count} axes; GGUF allows {MAX_AXES}")
        shape = tuple(cursor.read_array("u8", axis_count)[::-1].tolist())
        tensor_type = get_ggml_type(cursor.read_number("I"))
        offset = cursor.read_number("Q")
        return _TensorInfo(offset, compute_byte_size(tensor_type, shape), tensor_type, shape)


def is_extended(metadata: Mapping[str, Any]) -> bool:
    return metadata.get(EXTENDED_KEY) is True


def is_standard(name: str, tensor_type: TensorType, shape: tuple[int, ...]) -> bool:
    """Whether ggml can load such a tensor. Any other needs `EXTENDED_KEY` in the metadata."""
    return tensor_type in TYPE_IDS and len(shape) <= MAX_AXES and _is_standard_name(name)


def _is_standard_name(name: str) -> bool:
    return len(name.encode(errors="replace")) <= MAX_NAME_BYTES


def encode(tensors: Mapping[str, OutputTensor], metadata: Mapping[str, Any]) -> FileContents:
    """Validate and encode the header. Tensor data is read only as the result is iterated.

    `EXTENDED_KEY` in `metadata` permits names over `MAX_NAME_BYTES`, which candle accepts.
    """
    alignment, offset = _get_alignment(metadata), 0
    header = [
        MAGIC,
        struct.pack("<IQQ", VERSION, len(tensors), len(metadata)),
        encode_metadata(metadata, metadata.get("general.architecture")),
    ]
    for name, tensor in tensors.items():
        axis_count = len(tensor.shape)
        check_tensor_name(name)
        if tensor.tensor_type not in TYPE_IDS:
            raise ValueError(
                f"tensor {name!r} is {tensor.tensor_type}, which GGUF cannot hold; {EXTENDED_HINT}"
            )
        if axis_count > MAX_AXES or not (_is_standard_name(name) or is_extended(metadata)):
            raise ValueError(
                f"tensor {name!r}: GGUF allows {MAX_AXES} axes, and names of {MAX_NAME_BYTES} "
                f"bytes; {EXTENDED_HINT}"
            )
        fields = axis_count, *reversed(tensor.shape), TYPE_IDS[tensor.tensor_type], offset
        header += [encode_string(name), struct.pack(f"<I{axis_count}QIQ", *fields)]
        offset += tensor.nbytes + -tensor.nbytes % alignment
    check_header_size(sum(map(len, header)), ValueError)
    header.append(bytes(-sum(map(len, header)) % alignment))

    def iterate_buffers() -> Iterator[Any]:
        yield from header
        for tensor in tensors.values():
            yield from tensor.iterate_buffers()
            yield bytes(-tensor.nbytes % alignment)

    return FileContents(sum(map(len, header)) + offset, iterate_buffers())
