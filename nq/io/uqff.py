"""Conversion between tensors and the safetensors entries of mistral.rs's UQFF files.

UQFF 1.x stores a weight as its data entry plus `.format`, `.dtype` and `.shape` entries. UQFF 0.x,
which nq only reads, serializes each layer into one binary blob.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from nq.blocks.format import Format
from nq.io.cursor import Cursor
from nq.io.reading import FileFormatError, wrap_format_errors
from nq.io.tensors import MappedTensor, OutputTensor, get_ggml_type

VERSION = {"uqff.version.major": 1, "uqff.version.minor": 2, "uqff.version.patch": 0}
GGML_FAMILY, DENSE_FAMILY = 0, 1
UNSUPPORTED_FAMILIES = {2: "HQQ", 3: "FP8", 4: "AFQ", 5: "F8Q8", 6: "MXFP4"}
WRITABLE_TYPE_IDS = (2, 3, *range(6, 16))  # Q4_0 to Q8_1, and the K formats
BLOB_DTYPES = (
    "uint8", "uint32", "int32", "int64", "float16", "bfloat16", "float32", "float64", "int16",
    "float8_e4m3fn",
)  # fmt: skip


def is_uqff_1(entries: Mapping[str, MappedTensor]) -> bool:
    return not entries.keys().isdisjoint(VERSION)


def from_entries(entries: dict[str, MappedTensor]) -> dict[str, MappedTensor]:
    """Combine the entries of each weight into one tensor. May modify `entries`."""
    if not is_uqff_1(entries):
        return {
            name: tensor
            for layer_index, blob in entries.items()
            for name, tensor in _parse_blob(layer_index, blob).items()
        }
    major, minor, _ = (_pop_integer(entries, name) for name in VERSION)
    if major != 1 or minor > 2:
        raise FileFormatError(f"it is UQFF {major}.{minor}; nq reads versions up to 1.2")
    for name in [name for name in entries if f"{name}.format" in entries]:
        with wrap_format_errors(f"layer {name!r}"):
            if _check_family(_pop_integer(entries, f"{name}.format")) == GGML_FAMILY:
                tensor_type = get_ggml_type(_pop_integer(entries, f"{name}.dtype"))
                shape = _pop_integers(entries, f"{name}.shape", axis_count=1)
                data = _get_entry(entries, name).data
                entries[name] = MappedTensor.from_buffer(tensor_type, shape, data)
    for name in [name for name in entries if name.endswith(".weight.format")]:
        _check_family(_pop_integer(entries, name))  # other families may have no `.weight` entry
        raise FileFormatError(f"{name!r} describes a weight that is missing")
    return entries


def _get_entry(entries: dict[str, MappedTensor], name: str) -> MappedTensor:
    if name not in entries:
        raise FileFormatError(f"the entry {name!r} is missing")
    return entries[name]


def _pop_integers(entries: dict[str, MappedTensor], name: str, axis_count: int) -> tuple[int, ...]:
    entry = _get_entry(entries, name)
    if entry.tensor_type not in ("uint8", "uint32") or len(entry.shape) != axis_count:
        raise FileFormatError(f"the entry {name!r} has the wrong type or shape")
    return tuple(np.frombuffer(entries.pop(name).data, str(entry.tensor_type))[:64].tolist())


def _pop_integer(entries: dict[str, MappedTensor], name: str) -> int:
    return _pop_integers(entries, name, axis_count=0)[0]


def _check_family(family: int) -> int:
    if family not in (GGML_FAMILY, DENSE_FAMILY):
        description = UNSUPPORTED_FAMILIES.get(family, f"of unknown family {family}")
        raise FileFormatError(f"a layer is {description}; nq reads GGML-typed and dense layers")
    return family


def _parse_blob(layer_index: str, blob: MappedTensor) -> dict[str, MappedTensor]:
    with wrap_format_errors(f"layer {layer_index!r}"):
        if not layer_index.isdecimal() or blob.tensor_type != "uint8":
            raise FileFormatError("it is not a UQFF 0.x layer, and the file has no uqff.version")
        cursor = Cursor(blob.data)
        if (version := cursor.read_number("I")) >> 8 > 2:
            raise FileFormatError(
                f"its version, {version >> 16}.{version >> 8 & 255}, is newer than 0.2"
            )
        if _check_family(cursor.read_number("B")) == GGML_FAMILY:
            size, has_bias = cursor.read_number("I"), cursor.read_number("B")
            tensor_type, shape = get_ggml_type(cursor.read_number("I")), _read_shape(cursor)
            weight = MappedTensor.from_buffer(tensor_type, shape, cursor.read_bytes(size))
        else:
            has_bias, weight = cursor.read_number("B"), _read_dense_tensor(cursor)
        bias = {f"{layer_index}.bias": _read_dense_tensor(cursor)} if has_bias else {}
        return {f"{layer_index}.weight": weight, **bias}


def _read_shape(cursor: Cursor) -> tuple[int, ...]:
    return tuple(cursor.read_array("u4", cursor.read_number("I"))[:64].tolist())


def _read_dense_tensor(cursor: Cursor) -> MappedTensor:
    size, dtype_index = cursor.read_number("I"), cursor.read_number("I")
    if dtype_index >= len(BLOB_DTYPES):
        raise FileFormatError(f"its dtype, {dtype_index}, is unknown")
    shape = _read_shape(cursor)
    return MappedTensor.from_buffer(BLOB_DTYPES[dtype_index], shape, cursor.read_bytes(size))


def to_entries(tensors: Mapping[str, OutputTensor]) -> dict[str, OutputTensor]:
    """Return the UQFF 1.2 entries for `tensors`: the inverse of `from_entries`."""
    entries = {name: _make_entry(number, "uint32") for name, number in VERSION.items()}
    for name, tensor in tensors.items():
        prefix, _, suffix = name.rpartition(".")
        if (
            name in VERSION
            or name.endswith(".weight.format")
            or (prefix in tensors and suffix in ("format", "dtype", "shape"))
        ):
            raise ValueError(f"UQFF reserves the name {name!r}")
        entries[name] = tensor
        if isinstance(tensor_type := tensor.tensor_type, Format):
            if tensor_type.ggml_id not in WRITABLE_TYPE_IDS:
                raise ValueError(f"tensor {name!r} is {tensor_type.name}, which UQFF cannot hold")
            entries[name] = tensor.as_bytes()
            entries[f"{name}.format"] = _make_entry(GGML_FAMILY, "uint8")
            entries[f"{name}.dtype"] = _make_entry(tensor_type.ggml_id, "uint32")
            entries[f"{name}.shape"] = _make_entry(tensor.shape, "uint32")
        elif suffix == "weight" and len(tensor.shape) > 1 and "float" in str(tensor_type):
            entries[f"{name}.format"] = _make_entry(DENSE_FAMILY, "uint8")
    return entries


def _make_entry(value: int | tuple[int, ...], dtype: str) -> OutputTensor:
    return OutputTensor.from_array(np.array(value, dtype))
