"""A truncated or corrupt file raises `FileFormatError`, and uses a bounded amount of memory."""

import json
import struct

import numpy as np
import pytest

import nq
from nq.io import reading
from tests.fuzzing import (
    corrupt_bytes,
    corrupt_values,
    expect_bounded_failure,
    parametrize_case_count,
)
from tests.io.samples import METADATA, SUFFIXES, make_sample_tensors, write_with_gguf
from tests.support import generate_normal, measure_peak_memory


@pytest.fixture(params=[*SUFFIXES, ".imatrix.gguf", ".dat", ".cimatrix", ".indexed.cimatrix"])
def sample_file(request, tmp_path):
    """A valid file's bytes, and a function that loads any bytes as a file of that format."""
    path = tmp_path / f"a{request.param}"
    if request.param in SUFFIXES:
        nq.save(path, make_sample_tensors() | {"last": np.ones(32, np.int8)}, METADATA)
    else:
        names = ["0", "7"] if "indexed" in request.param else ["up", "down"]
        nq.save_imatrix(path, {name: nq.Imatrix(8).update(generate_normal(2, 8)) for name in names})

    def load_bytes(contents):
        path.unlink()
        path.write_bytes(contents)
        return dict((nq.load if request.param in SUFFIXES else nq.load_imatrix)(path))

    return path.read_bytes(), load_bytes


def test_truncation_at_any_byte_raises_or_loses_no_tensor(sample_file):
    contents, load_bytes = sample_file
    names, loaded_count = list(load_bytes(contents)), 0
    for length in range(len(contents)):
        try:
            loaded_names = list(load_bytes(contents[:length]))
        except nq.FileFormatError as error:
            loaded_names, message = None, str(error)
        assert loaded_names == names if loaded_names is not None else f"has {length:,}" in message
        loaded_count += loaded_names is not None
    assert loaded_count <= 1  # just before GGUF's last padding, or a .dat's optional trailer


@parametrize_case_count(400, 10_000)
def test_corrupt_bytes_raise_only_file_format_error(sample_file, case_count):
    contents, load_bytes = sample_file
    load_bytes(contents)
    for corrupted in corrupt_bytes(contents, case_count):
        with expect_bounded_failure(nq.FileFormatError, 2 << 20):
            load_bytes(corrupted)


def write_uqff_blobs(directory):
    dense = struct.pack("<IBB5I", 0x103, 1, 0, 8, 6, 2, 1, 2) + bytes(8)
    blocks = struct.pack("<IBIBII2I", 0x200, 0, 34, 1, 8, 2, 1, 32) + bytes(34) + dense[6:]
    layers = {"0": np.frombuffer(dense, "u1"), "1": np.frombuffer(blocks, "u1")}
    nq.save(directory / "a.safetensors", layers)
    return (directory / "a.safetensors").rename(directory / "a-0.uqff")


def write_gguf_shards(directory):
    tensors = {name: generate_normal(2) for name in "abc"}
    write_with_gguf(directory / "m.gguf", tensors, split_max_tensors=2)
    return directory / "m-00001-of-00002.gguf"


@parametrize_case_count(300, 10_000)
@pytest.mark.parametrize("write_sample", [write_uqff_blobs, write_gguf_shards])
def test_corrupt_blobs_and_shards_raise_only_file_format_error(write_sample, case_count, tmp_path):
    contents = (path := write_sample(tmp_path)).read_bytes()
    assert len(dict(nq.load(path))) == 3
    for corrupted in corrupt_bytes(contents, case_count):
        path.unlink()
        path.write_bytes(corrupted)
        with expect_bounded_failure(nq.FileFormatError, 1 << 20):
            dict(nq.load(path))


@parametrize_case_count(300, 10_000)
@pytest.mark.parametrize("part", ["header", "manifest", "index"])
@pytest.mark.parametrize("suffix", SUFFIXES[1:])
def test_malformed_json_raises_only_file_format_error(suffix, part, case_count, tmp_path):
    nq.save(
        path := tmp_path / f"a{suffix}", dict(list(make_sample_tensors().items())[:3]), {"n": 1}
    )
    names, contents = list(nq.load(path)), path.read_bytes()
    header = json.loads(contents[8 : (end := 8 + int.from_bytes(contents[:8], "little"))])
    parts = {
        "header": header,
        "manifest": json.loads(header["__metadata__"]["nq.manifest"]),
        "index": {"metadata": {}, "weight_map": dict.fromkeys(names, path.name)},
    }
    for corrupted in corrupt_values(parts[part], case_count):
        text = json.dumps(corrupted)
        if part == "manifest":
            header["__metadata__"]["nq.manifest"], text = text, None
        target = tmp_path / ("index.json" if part == "index" else f"b{suffix}")
        target.unlink(missing_ok=True)
        text = (text or json.dumps(header)).encode()
        target.write_bytes(text if part == "index" else encode_safetensors(text) + contents[end:])
        with expect_bounded_failure(nq.FileFormatError, 2 << 20):
            dict(nq.load(target))


def encode_gguf(tensor_count, key_count, body):
    return b"GGUF" + struct.pack("<IQQ", 3, tensor_count, key_count) + body + bytes(100)


def encode_safetensors(header):
    return struct.pack("<Q", len(header)) + header


NAME = struct.pack("<Q", 1) + b"a"
TENSOR_INFO = struct.pack("<IQIQ", 1, 2, 0, 0)  # two floats at offset 0
ALIGNMENT = struct.pack("<Q", 17) + b"general.alignment"


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (encode_gguf(2**63, 0, b""), "truncated"),
        (encode_gguf(0, 1, struct.pack("<Q", 2**63)), "truncated"),
        (encode_gguf(0, 1, NAME + struct.pack("<IIQ", 9, 8, 2**63)), "truncated"),
        (
            encode_gguf(0, 1, NAME + struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 5000),
            "nested",
        ),
        (encode_gguf(0, 1, NAME + struct.pack("<I", 13)), "unknown type 13"),
        (encode_gguf(0, 1, ALIGNMENT + struct.pack("<II", 4, 0)), "power of two"),
        (encode_gguf(0, 1, ALIGNMENT + struct.pack("<II", 4, 3)), "power of two"),
        (encode_gguf(1, 0, NAME + struct.pack("<I", 2**32 - 1)), "4294967295 axes"),
        (
            encode_gguf(1, 0, NAME + struct.pack("<IQQIQ", 2, 2**32, 2**32, 0, 0)),
            "impossibly large",
        ),
        (encode_gguf(1, 0, NAME + struct.pack("<IQIQ", 1, 32, 4, 0)), "type, 4, is obsolete"),
        (encode_gguf(1, 0, NAME + struct.pack("<IQIQ", 1, 16, 2, 0)), "multiple of its block size"),
        (encode_gguf(2, 0, NAME + TENSOR_INFO + NAME.upper() + TENSOR_INFO), "overlaps"),
        (encode_gguf(2, 0, NAME + TENSOR_INFO + NAME + TENSOR_INFO), "'a' appears twice"),
        (encode_safetensors(b'{"a":' + b"[" * 100_000), "JSON is corrupt"),
        (
            encode_safetensors(b'{"a":{"dtype":"F32","shape":[1.0],"data_offsets":[0,0]}}'),
            "non-negative integers",
        ),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (b"<html>Not found</html>", "neither GGUF nor safetensors"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_header_error_names_cause(contents, message, tmp_path):
    (tmp_path / "a.gguf").write_bytes(contents)
    with pytest.raises(nq.FileFormatError, match=message):
        nq.load(tmp_path / "a.gguf")


STRING_ARRAY, LARGE_SIZE = NAME + struct.pack("<II", 9, 8), 200_000_000


@pytest.mark.parametrize(
    ("prefix", "name", "message"),
    [
        (encode_gguf(0, 1, struct.pack("<Q", LARGE_SIZE)), "a.gguf", "the limit is"),
        (encode_gguf(0, 1, STRING_ARRAY + struct.pack("<QQ", 1, 2**63)), "a.gguf", "truncated"),
        (
            encode_gguf(0, 1, STRING_ARRAY + struct.pack("<QQ", 1, LARGE_SIZE)),
            "a.gguf",
            "the limit is",
        ),
        (
            encode_gguf(0, 1, STRING_ARRAY + struct.pack("<Q", LARGE_SIZE // 8)),
            "a.gguf",
            "the limit is",
        ),
        (encode_gguf(0, 1, NAME + struct.pack("<IIQ", 9, 0, LARGE_SIZE)), "a.gguf", "the limit is"),
        (encode_gguf(1_000_000, 0, b""), "a.gguf", "appears twice"),
        (struct.pack("<Q", LARGE_SIZE) + b"{", "a.safetensors", "the limit is"),
        (b"{", "index.json", "the limit is"),
        (struct.pack("<4i", 1, 0, 1, LARGE_SIZE // 4), "a.dat", "not an imatrix"),
        (struct.pack("<2i", 1, LARGE_SIZE), "a.dat", "not an imatrix"),
        (struct.pack("<i", LARGE_SIZE // 12), "a.dat", "not an imatrix"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_corrupt_count_in_large_file_uses_bounded_memory(prefix, name, message, tmp_path):
    with (tmp_path / name).open("wb") as file:
        file.write(prefix)
        file.truncate(LARGE_SIZE + 1000)  # sparse

    def assert_rejected():
        with pytest.raises(nq.FileFormatError, match=message):
            (nq.load_imatrix if name == "a.dat" else nq.load)(tmp_path / name)

    assert measure_peak_memory(assert_rejected) < 1 << 20


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_save_rejects_header_over_size_limit(suffix, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "MAX_HEADER_BYTES", 1000)
    with pytest.raises(ValueError, match="the limit is 1,000"):
        nq.save(tmp_path / f"a{suffix}", {}, {"key": "a" * 1000})
