"""Container-independent descriptions of the tensors that are read from files or written to them."""

from __future__ import annotations

import importlib
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from nq.arrays.qarray import QArray
from nq.blocks.catalog import FORMATS
from nq.blocks.format import Format
from nq.blocks.int8 import Int8
from nq.core.row_chunks import split_array
from nq.core.validation import check_block_alignment
from nq.io.mapping import register_view
from nq.io.reading import FileFormatError

TensorType = str | Format | Int8
"""A dtype's name, or a quantized format."""

ML_DTYPE_SIZES = {"bfloat16": 2, "float8_e4m3fn": 1, "float8_e5m2": 1, "float8_e8m0fnu": 1}
GGML_FP8 = "float8_e4m3fn"  # F8_E4M3
GGML_TYPES: dict[int, TensorType] = {
    0: "float32", 1: "float16", 24: "int8", 25: "int16", 26: "int32", 27: "int64", 28: "float64",
    30: "bfloat16", 43: GGML_FP8, **{format.ggml_id: format for format in FORMATS.values()},
}  # fmt: skip
MAX_AXES, MAX_BUFFER_ELEMENTS = 32, 1 << 22


def get_ggml_type(type_id: int) -> TensorType:
    if type_id not in GGML_TYPES:
        raise FileFormatError(f"its ggml type, {type_id}, is obsolete or unknown")
    return GGML_TYPES[type_id]


def compute_byte_size(tensor_type: TensorType, shape: tuple[int, ...]) -> int:
    """Validate `shape`, which may come from a file, and return the tensor's size in bytes."""
    if len(shape) > MAX_AXES or any(type(length) is not int or length < 0 for length in shape):
        raise FileFormatError(
            f"a shape must be up to {MAX_AXES} non-negative integers, not {shape[:40]}"
        )
    if math.prod(filter(None, shape)) >= 2**59:
        raise FileFormatError(f"its shape, {shape}, is impossibly large")
    if isinstance(tensor_type, str):
        item_size = ML_DTYPE_SIZES.get(tensor_type) or np.dtype(tensor_type).itemsize
        return math.prod(shape) * item_size
    if isinstance(tensor_type, Format):
        check_block_alignment(shape, tensor_type)
    return math.prod(shape) // tensor_type.block_size * tensor_type.block_bytes


class TensorSource(Protocol):
    """A tensor whose type and shape are known before its data is read."""

    @property
    def tensor_type(self) -> TensorType: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    def open(self) -> np.ndarray | QArray:
        """Return the whole tensor."""

    def read_rows(self, start: int, stop: int) -> np.ndarray | QArray:
        """Return rows `start:stop` of the tensor, with all its leading axes flattened."""


class MappedTensor(NamedTuple):
    """A `TensorSource` whose `data` is a view of a memory-mapped file."""

    tensor_type: TensorType
    shape: tuple[int, ...]
    data: memoryview

    @staticmethod
    def from_buffer(
        tensor_type: TensorType, shape: tuple[int, ...], data: memoryview
    ) -> MappedTensor:
        """Like the constructor, but validates `shape` and the size of `data`."""
        if (size := compute_byte_size(tensor_type, shape)) != len(data):
            raise FileFormatError(f"its shape, {shape}, needs {size:,} bytes, not {len(data):,}")
        return MappedTensor(tensor_type, shape, data)

    def open(self) -> np.ndarray | QArray:
        if not isinstance(self.tensor_type, str):
            array = QArray.frombuffer(self.data, self.tensor_type, self.shape)
            register_view(array, self.data)
            return array
        if self.tensor_type in ML_DTYPE_SIZES:
            importlib.import_module("ml_dtypes")  # registers the dtype; slow, so imported lazily
        return np.frombuffer(self.data, self.tensor_type).reshape(self.shape)

    def read_rows(self, start: int, stop: int) -> np.ndarray | QArray:
        row_bytes = compute_byte_size(self.tensor_type, self.shape[-1:])
        data = self.data[start * row_bytes : stop * row_bytes]
        return MappedTensor(self.tensor_type, (stop - start, *self.shape[-1:]), data).open()


class OutputTensor(NamedTuple):
    """A tensor to write. `tensor_type` and `shape` go in the header, and `array` is the data."""

    tensor_type: TensorType
    shape: tuple[int, ...]
    array: Any  # an array, or an iterator of arrays that hold consecutive rows

    @staticmethod
    def from_array(array: Any) -> OutputTensor:
        tensor_type = array.format if isinstance(array, QArray) else array.dtype.name
        return OutputTensor(tensor_type, array.shape, array)

    @property
    def nbytes(self) -> int:
        return compute_byte_size(self.tensor_type, self.shape)

    def as_bytes(self) -> OutputTensor:
        return OutputTensor("uint8", (self.nbytes,), self.array)

    def iterate_buffers(self) -> Iterator[Any]:
        """Yield the tensor's bytes in file order, in chunks of rows, to bound the memory used."""
        if isinstance(self.array, Iterator):
            for chunk in self.array:
                yield from OutputTensor.from_array(chunk).iterate_buffers()
            return
        array = self.array
        if isinstance(array, QArray) and isinstance(array.format, Int8):
            array = array.storage.read_encoded()
        elif isinstance(array, QArray):
            array = array.reshape(math.prod(array.shape[:-1]), array.shape[-1])
        for chunk in split_array(array, MAX_BUFFER_ELEMENTS) if array.ndim else [array]:
            if isinstance(chunk, QArray):
                yield chunk.tobytes()
                continue
            chunk = chunk if isinstance(chunk, np.ndarray) else chunk.copy_to_host()
            yield np.ascontiguousarray(chunk, chunk.dtype.newbyteorder("=")).ravel().view(np.uint8)


Metadata = dict[str, Any]
ParsedFile = tuple[dict[str, MappedTensor], Metadata]


def is_utf8(text: str) -> bool:
    """False if `text` contains surrogates, to which invalid UTF-8 bytes decode."""
    return text.isascii() or not re.search("[\ud800-\udfff]", text)


def check_tensor_name(name: str) -> None:
    if not is_utf8(name) or "\0" in name:
        raise ValueError(f"tensor {name!r}: a name must be valid UTF-8, with no zero byte")


def add_unique(items: dict[str, Any], name: str, value: Any) -> None:
    """Set `items[name]`, or raise `FileFormatError` if `name` is a duplicate."""
    if name in items:
        raise FileFormatError(f"{name!r} appears twice")
    items[name] = value
