"""`Cursor`: a bounds-checked reader of the binary fields of a file that may be corrupt."""

from __future__ import annotations

import struct
from typing import Any

import numpy as np

from nq.io.reading import (
    MAX_HEADER_BYTES,
    FileFormatError,
    check_header_size,
    make_truncation_error,
)

_STRING_LENGTH = struct.Struct("<Q")


class Cursor:
    """Reads consecutive little-endian fields from `data`. Type codes are those of `struct`.

    With `is_header`, reading past `MAX_HEADER_BYTES` is an error, however large `data` is.
    """

    def __init__(self, data: memoryview, is_header: bool = False) -> None:
        self.data, self.position, self._is_header = data, 0, is_header

    @property
    def remaining_bytes(self) -> int:
        return len(self.data) - self.position

    def require_bytes(self, size: int) -> None:
        """Raise `FileFormatError` unless `size` more bytes can be read."""
        if size < 0:
            raise FileFormatError(f"it is corrupt: a negative size before byte {self.position:,}")
        if size > self.remaining_bytes:
            raise make_truncation_error(self.position + size, self.data)
        if self._is_header:
            check_header_size(self.position + size)

    def read_bytes(self, size: int) -> memoryview:
        self.require_bytes(size)
        self.position += size
        return self.data[self.position - size : self.position]

    def read_number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.read_bytes(struct.calcsize(f"<{code}")))[0]

    def read_count(self, code: str, min_item_bytes: int) -> int:
        """Read an item count, and check that so many items can fit in the remaining bytes."""
        count = self.read_number(code)
        self.require_bytes(count * min_item_bytes)
        return count

    def read_array(self, dtype: Any, count: int) -> np.ndarray:
        return np.frombuffer(self.read_bytes(count * np.dtype(dtype).itemsize), dtype)

    def read_string(self, length_code: str = "Q") -> str:
        """Read a length-prefixed string. Bytes that are not valid UTF-8 decode to surrogates."""
        check_header_size(len(encoded := self.read_bytes(self.read_number(length_code))))
        return str(encoded, "utf-8", "surrogateescape")

    def read_strings(self, count: int) -> list[str]:
        """Inlined `read_string`, `count` times: most of a model's header is its vocabulary."""
        self.require_bytes(8 * count)
        data, end, strings = self.data, self.position, []
        limit = min(len(data), MAX_HEADER_BYTES) if self._is_header else len(data)
        unpack_length = _STRING_LENGTH.unpack_from
        for _ in range(count):
            start = end = end + 8
            if start > limit or (end := start + unpack_length(data, start - 8)[0]) > limit:
                self.require_bytes(end - self.position)  # always raises
            strings.append(str(data[start:end], "utf-8", "surrogateescape"))
        self.position = end
        return strings


def encode_string(text: str, length_code: str = "Q") -> bytes:
    """Encode `text` with a length prefix: the inverse of `Cursor.read_string`."""
    try:
        encoded = text.encode()
    except UnicodeEncodeError:
        encoded = text.encode("utf-8", "surrogateescape")
        if encoded.decode("utf-8", "surrogateescape") != text:
            raise ValueError(f"the surrogates in {text[:40]!r} would load as other text") from None
    return struct.pack(f"<{length_code}", len(encoded)) + encoded
