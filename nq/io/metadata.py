"""GGUF's encoding of metadata. Numbers load as NumPy scalars, which preserve their exact type."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from nq.io.cursor import Cursor, encode_string
from nq.io.reading import FileFormatError
from nq.io.tensors import Metadata, add_unique

BOOL, STRING, ARRAY = 7, 8, 9
SCALAR_DTYPES = {
    0: "uint8", 1: "int8", 2: "uint16", 3: "int16", 4: "uint32", 5: "int32", 6: "float32",
    BOOL: "bool", 10: "uint64", 11: "int64", 12: "float64",
}  # fmt: skip
TYPE_IDS = {dtype: type_id for type_id, dtype in SCALAR_DTYPES.items()}
MAX_ARRAY_DEPTH = 8
# Under these key prefixes, and the architecture's, llama.cpp expects float32 and rejects float64.
FLOAT32_KEY_PREFIXES = (
    "adapter.", "clip.", "general.sampling.", "lilicorr.", "prism.", "tokenizer.", "xielu.",
)  # fmt: skip


def read_metadata(cursor: Cursor, key_count: int) -> Metadata:
    metadata: Metadata = {}
    for _ in range(key_count):
        key = cursor.read_string()
        type_id = cursor.read_number("I")
        value = _read_values(cursor, type_id, count=1, depth=0)[0]
        add_unique(metadata, key, bool(value) if type_id == BOOL else value)
    return metadata


def _read_values(cursor: Cursor, type_id: int, count: int, depth: int) -> Any:
    if type_id == BOOL:
        return cursor.read_array(np.uint8, count) != 0
    if type_id in SCALAR_DTYPES:
        return cursor.read_array(SCALAR_DTYPES[type_id], count).copy()
    if type_id == STRING:
        return cursor.read_strings(count)
    if type_id != ARRAY:
        raise FileFormatError(f"it is corrupt: metadata has a value of unknown type {type_id}")
    if depth == MAX_ARRAY_DEPTH:
        raise FileFormatError(f"metadata has arrays nested more than {MAX_ARRAY_DEPTH} deep")
    cursor.require_bytes(12 * count)  # each array starts with a type id and a length
    return [
        _read_values(cursor, cursor.read_number("I"), cursor.read_number("Q"), depth + 1)
        for _ in range(count)
    ]


def encode_metadata(metadata: Mapping[str, Any], architecture: object = None) -> bytes:
    """Encode every value exactly, except Python floats under keys that llama.cpp reads as float32.

    Those keys start with `architecture` or with one of `FLOAT32_KEY_PREFIXES`.
    """
    float32_prefixes = f"{architecture}.", *FLOAT32_KEY_PREFIXES
    buffers = []
    for key, value in metadata.items():
        try:
            type_id, encoded = _encode_value(value, 0, key.startswith(float32_prefixes))
            buffers += [encode_string(key), struct.pack("<I", type_id), encoded]
        except (TypeError, ValueError, OverflowError) as error:
            error_type = TypeError if isinstance(error, TypeError) else ValueError
            raise error_type(f"metadata {key!r}: {error}") from None
    return b"".join(buffers)


def _encode_value(value: Any, depth: int, rounds_floats: bool) -> tuple[int, bytes]:
    """Return the type id of `value`, and its bytes."""
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError("a masked array would lose its mask")
    if isinstance(value, np.ndarray) and not value.ndim:
        value = value[()]
    if isinstance(value, str):
        return STRING, encode_string(value)
    if not isinstance(value, list | tuple | np.ndarray):
        return _encode_numbers([value], ("uint32", "int32", "int64", "uint64"), rounds_floats)
    if depth == MAX_ARRAY_DEPTH:
        raise ValueError(f"arrays nest at most {MAX_ARRAY_DEPTH} deep")
    if isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.name in TYPE_IDS:
        type_id, body = TYPE_IDS[value.dtype.name], value.astype(value.dtype.name).tobytes()
    elif all(isinstance(item, str) for item in value):
        type_id, body = STRING, b"".join(map(encode_string, value))
    elif all(isinstance(item, list | tuple | np.ndarray) for item in value):
        type_id = ARRAY
        body = b"".join(_encode_value(item, depth + 1, rounds_floats)[1] for item in value)
    else:
        type_id, body = _encode_numbers(list(value), ("int32", "int64", "uint64"), rounds_floats)
    return ARRAY, struct.pack("<IQ", type_id, len(value)) + body


def _encode_numbers(
    items: list[Any], integer_dtypes: tuple[str, ...], rounds_floats: bool
) -> tuple[int, bytes]:
    """NumPy scalars keep their dtype. Python ints take the first of `integer_dtypes` that fits."""
    item_types = set(map(type, items))
    if item_types == {int}:
        minimum, maximum = min(items), max(items)
        dtypes = [
            dtype
            for dtype in integer_dtypes
            if np.iinfo(dtype).min <= minimum <= maximum <= np.iinfo(dtype).max
        ]
        if not dtypes:
            raise ValueError("an integer does not fit 64 bits")
    elif item_types <= {int, float}:
        dtypes = [_choose_float_dtype(items, rounds_floats)]
    else:
        dtypes = [
            np.dtype(cls).name if issubclass(cls, bool | np.generic) else cls.__name__
            for cls in item_types
        ]
        if len(dtypes) > 1 or dtypes[0] not in TYPE_IDS:
            raise TypeError(
                f"values must be strings, numbers or lists of one type, not {sorted(dtypes)}"
            )
    return TYPE_IDS[dtypes[0]], np.array(items, dtypes[0]).tobytes()


def _choose_float_dtype(items: list[int | float], rounds_floats: bool) -> str:
    if any(isinstance(item, int) and float(item) != item for item in items):
        raise ValueError("an integer in a list of floats is not exact in float64")
    if any(3e38 < abs(item) < np.inf or 0 < abs(item) < 2e-38 for item in items):
        return "float64"
    values = np.array(items, np.float64)
    is_exact = np.array_equal(values.astype(np.float32), values, equal_nan=True)
    return "float32" if is_exact or rounds_floats else "float64"
