"""Imatrix files: llama.cpp's GGUF and legacy .dat, and mistral.rs's two .cimatrix layouts."""

from __future__ import annotations

import copy
import os
import re
import struct
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress

import numpy as np

from nq.blocks.arithmetic import divide_up
from nq.io import gguf
from nq.io.cursor import Cursor, encode_string
from nq.io.paths import as_path
from nq.io.reading import FileFormatError, map_file, wrap_format_errors
from nq.io.tensors import OutputTensor, add_unique
from nq.io.writing import FileContents, check_suffix, write_file
from nq.stats.imatrix import Imatrix

Entries = dict[str, Imatrix | None]
Record = tuple[str, np.ndarray, int]  # name, values, and chunk count (0 if it is not stored)
CHUNK_SIZE = 512  # rows per chunk, the unit in which llama.cpp counts calibration data
MAX_ENTRY_COUNT = 1_000_000
SUFFIXES = ".gguf", ".dat", ".cimatrix"
# GGUF keys, each a list of entry names, for what llama.cpp's layout cannot represent.
INEXACT_COUNTS_KEY = "nq.imatrix.inexact_counts"
SINGLE_EXPERT_KEY = "nq.imatrix.single_expert"


def load_imatrix(path: str | os.PathLike[str]) -> Entries:
    """Read an imatrix file of llama.cpp (GGUF or .dat) or of mistral.rs (.cimatrix).

    Returns a dict from each name to its `Imatrix`, or to None if the file marks it absent. The
    format is detected from the contents. An invalid file raises `FileFormatError`.
    """
    path = as_path(path)
    with wrap_format_errors(path), np.errstate(invalid="ignore"):  # a NaN raises, with no warning
        data = map_file(path)
        if gguf.MAGIC.startswith(data[:4]):
            return _read_gguf(data)
        entries: Entries = {}
        for name, values, chunk_count in _read_flat_records(data, path.suffix.lower()):
            chunk_size = CHUNK_SIZE if chunk_count else 1  # .dat sums each chunk's mean squares
            sums, call_count = values.astype(np.float64) * chunk_size, max(chunk_count, 1)
            entry = _create_entry(
                name, sums, chunk_size * call_count, call_count, has_exact_counts=False
            )
            add_unique(entries, name, entry)
        return entries


def _read_flat_records(data: memoryview, suffix: str) -> list[Record]:
    """Parse a layout that has no magic number: the correct parser consumes all of `data`."""
    readers = [_read_keyed_records, _read_indexed_records, _read_legacy_records]
    for read_records in readers if suffix == ".cimatrix" else readers[::-1]:
        with suppress(FileFormatError):
            records = list(read_records(cursor := Cursor(data)))
            if not cursor.remaining_bytes:
                return records
    raise FileFormatError(
        f"it is not an imatrix, or is truncated or corrupt: it has {len(data):,} bytes"
    )


def _create_entry(
    name: str,
    sums: np.ndarray,
    row_counts: np.ndarray | int,
    call_count: int,
    has_exact_counts: bool,
) -> Imatrix | None:
    if not sums.size:
        return None
    with wrap_format_errors(f"entry {name!r}"):
        stats = Imatrix.from_sums(sums, row_counts, call_count, name=name)
    stats.has_exact_counts = has_exact_counts
    return stats


def _read_names(metadata: Mapping[str, object], key: str) -> set[str]:
    names = metadata.get(key, [])
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise FileFormatError(f"{key} must be a list of strings")
    return set(names)


def _read_gguf(data: memoryview) -> Entries:
    tensors, metadata = gguf.parse(data)
    names = dict.fromkeys(
        name.rpartition(".")[0] for name in tensors if name.endswith((".in_sum2", ".counts"))
    )
    if not names and str(metadata.get("general.type")) != "imatrix":
        raise FileFormatError("this GGUF is not an imatrix")
    inexact_names = _read_names(metadata, INEXACT_COUNTS_KEY)
    single_expert_names = _read_names(metadata, SINGLE_EXPERT_KEY)
    entries: Entries = {}
    for name in names:
        arrays = [
            np.frombuffer(tensor.data, "f4")
            for suffix in ("in_sum2", "counts")
            if (tensor := tensors.get(f"{name}.{suffix}")) and tensor.tensor_type == "float32"
        ]
        if len(arrays) < 2 or not arrays[1].size or arrays[0].size % arrays[1].size:
            raise FileFormatError(f"entry {name!r} needs float32 in_sum2 and counts that match")
        sums, counts = arrays
        call_count = int(np.ceil(np.nan_to_num(counts, posinf=0).max(initial=0) / CHUNK_SIZE))
        counts = np.rint(counts)
        has_experts = len(counts) > 1 or name in single_expert_names
        shape, row_counts = ((len(counts), -1), counts) if has_experts else ((-1,), counts[0])
        entries[name] = _create_entry(
            name, sums.reshape(shape), row_counts, call_count, name not in inexact_names
        )
    return entries


def _read_legacy_records(cursor: Cursor) -> Iterator[Record]:
    for _ in range(_read_entry_count(cursor, "i")):
        name, chunk_count = cursor.read_string("i"), max(cursor.read_number("i"), 1)
        yield name, cursor.read_array("f4", cursor.read_number("i")), chunk_count
    if cursor.remaining_bytes:  # an optional trailer: the chunk count and the dataset name
        cursor.read_number("i")
        cursor.read_string("i")


def _read_keyed_records(cursor: Cursor) -> Iterator[Record]:
    for _ in range(_read_entry_count(cursor, "Q")):
        if not (name := cursor.read_string()).isprintable():  # as in a misparsed indexed file
            raise FileFormatError("an entry's name is not printable")
        yield name, cursor.read_array("f4", cursor.read_number("Q")), 0


def _read_indexed_records(cursor: Cursor) -> Iterator[Record]:
    for _ in range(_read_entry_count(cursor, "Q")):
        index, is_present = cursor.read_number("Q"), cursor.read_number("B")
        if is_present > 1:
            raise FileFormatError(f"a presence flag must be 0 or 1, not {is_present}")
        yield str(index), cursor.read_array("f4", cursor.read_number("Q") if is_present else 0), 0


def _read_entry_count(cursor: Cursor, code: str) -> int:
    if not 0 <= (count := cursor.read_number(code)) <= MAX_ENTRY_COUNT:
        raise FileFormatError(f"it has {count:,} entries; the limit is {MAX_ENTRY_COUNT:,}")
    return count


def save_imatrix(
    path: str | os.PathLike[str],
    entries: Mapping[str, Imatrix | None],
    *,
    dataset: str = "unknown",
    overwrite: bool = False,
) -> None:
    """Write `entries` atomically to a .gguf, .dat or .cimatrix file, chosen by the suffix.

    Only .gguf preserves sums and row counts. A .cimatrix whose names are all integers uses the
    indexed layout, the only one that records None entries; the others omit them. `dataset` names
    the calibration data. An existing file is replaced only with `overwrite`.
    """
    suffix = check_suffix(path := as_path(path), SUFFIXES)
    if not isinstance(entries, Mapping) or not isinstance(dataset, str):
        raise TypeError("entries must be a mapping, and dataset a string")
    for name, stats in entries.items():
        if not isinstance(name, str) or not isinstance(stats, Imatrix | None):
            raise TypeError(f"entries must map strings to an Imatrix or None, unlike {name!r}")
    if len(entries) > MAX_ENTRY_COUNT:
        raise ValueError(
            f"an imatrix may have at most {MAX_ENTRY_COUNT:,} entries, not {len(entries):,}"
        )
    # A copy is one consistent snapshot, even while another thread updates the entry.
    entries = {name: copy.copy(stats) for name, stats in entries.items()}
    nonempty = {name: stats for name, stats in entries.items() if stats and np.any(stats.rows)}
    chunk_count = max(map(count_chunks, nonempty.values()), default=0)
    match suffix:
        case ".gguf":
            return write_file(path, _encode_gguf(nonempty, dataset, chunk_count), overwrite)
        case ".dat":
            buffers = list(_encode_legacy_records(nonempty, dataset, chunk_count))
        case ".cimatrix" if all(re.fullmatch("0|[1-9][0-9]{0,17}", name) for name in entries):
            buffers = list(_encode_indexed_records({name: nonempty.get(name) for name in entries}))
        case ".cimatrix":
            buffers = list(_encode_keyed_records(nonempty))
    if any(stats.experts for stats in nonempty.values()):
        warnings.warn(f"{suffix} files lose each expert's count; .gguf keeps them", stacklevel=2)
    write_file(path, FileContents(sum(map(len, buffers)), buffers), overwrite)


def count_chunks(stats: Imatrix) -> int:
    """The number of `CHUNK_SIZE` chunks that cover the largest row count in `stats`."""
    return divide_up(int(np.max(stats.rows)), CHUNK_SIZE)


def _encode_floats(values: np.ndarray, length_code: str) -> bytes:
    return struct.pack(f"<{length_code}", values.size) + values.astype("<f4").tobytes()


def _encode_legacy_records(
    entries: dict[str, Imatrix], dataset: str, chunk_count: int
) -> Iterator[bytes]:
    yield struct.pack("<i", len(entries))
    for name, stats in sorted(entries.items()):
        # llama.cpp reads zeros as zero importance, so an expert with no rows is written as ones.
        values = np.where(np.reshape(stats.rows, (-1, 1)), stats.values(), 1)
        yield encode_string(name, "i") + struct.pack("<i", count_chunks(stats))
        yield _encode_floats(values * np.float32(count_chunks(stats)), "i")
    yield struct.pack("<i", chunk_count) + encode_string(dataset, "i")


def _encode_keyed_records(entries: dict[str, Imatrix]) -> Iterator[bytes]:
    yield struct.pack("<Q", len(entries))
    for name, stats in entries.items():
        yield encode_string(name) + _encode_floats(stats.values(), "Q")


def _encode_indexed_records(entries: Entries) -> Iterator[bytes]:
    yield struct.pack("<Q", len(entries))
    for name, stats in entries.items():
        yield struct.pack("<QB", int(name), stats is not None)
        yield _encode_floats(stats.values(), "Q") if stats else b""


def _encode_gguf(entries: dict[str, Imatrix], dataset: str, chunk_count: int) -> FileContents:
    tensors = {}
    for name, stats in entries.items():
        sums, counts = stats.sums.reshape(-1, stats.columns), np.reshape(stats.rows, (-1, 1))
        tensors[f"{name}.in_sum2"] = OutputTensor.from_array(sums.astype(np.float32))
        tensors[f"{name}.counts"] = OutputTensor.from_array(counts.astype(np.float32))
    metadata = {
        "general.type": "imatrix",
        "imatrix.datasets": [dataset],  # llama-quantize crashes on an empty list
        "imatrix.chunk_count": chunk_count,
        "imatrix.chunk_size": CHUNK_SIZE,
    }
    name_lists = {
        INEXACT_COUNTS_KEY: [name for name, stats in entries.items() if not stats.has_exact_counts],
        SINGLE_EXPERT_KEY: [name for name, stats in entries.items() if stats.experts == 1],
    }
    metadata |= {key: names for key, names in name_lists.items() if names}
    return gguf.encode(tensors, metadata)
