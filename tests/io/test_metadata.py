"""Metadata and names load exactly or are rejected, and other readers open the file."""

import ctypes

import gguf
import numpy as np
import pytest
import safetensors

import nq
from nq import models
from tests.io.samples import SUFFIXES
from tests.support import generate_normal

EDGE_CASE_METADATA = {
    "matrix": np.eye(3, dtype=np.float32),
    "ragged": [[1], [2, 3]],
    "": "an empty key",
    "latin-1": "mod\udce8le",
    "cl\udce9": 1,
    "timestamp": 1_700_000_060.25,
    "ratios": [0.1, 1, 1 / 3],
    "no axes": np.array(2.5),
}


class GgufInitParameters(ctypes.Structure):
    _fields_ = (("no_alloc", ctypes.c_bool), ("context", ctypes.c_void_p))


def assert_ggml_opens(path):
    library = pytest.importorskip("llama_cpp").llama_cpp._lib
    prototype = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p, GgufInitParameters)
    context = prototype(("gguf_init_from_file", library))(bytes(path), GgufInitParameters(True))
    assert context
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(("gguf_free", library))(context)


def to_python(value):
    if isinstance(value, list):
        return list(map(to_python, value))
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_edge_case_metadata_is_exact_and_other_readers_open_the_file(suffix, tmp_path):
    nq.save(
        path := tmp_path / f"in{suffix}", {"weight": generate_normal(4, 32)}, EDGE_CASE_METADATA
    )
    models.quantize_model(path, output := tmp_path / "out.gguf", "f16")
    for file in (path, output):
        metadata = nq.load(file).metadata
        for key, value in EDGE_CASE_METADATA.items():
            assert to_python(metadata[key]) == to_python(value), key
        if file.suffix == ".gguf":
            assert [tensor.name for tensor in gguf.GGUFReader(file).tensors] == ["weight"]
            assert_ggml_opens(file)
        else:
            with safetensors.safe_open(file, "numpy") as reader:
                assert "weight" in reader.keys()  # noqa: SIM118


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_floats_that_llama_cpp_reads_are_float32(suffix, tmp_path):
    floats = dict.fromkeys(["llama.rope.freq_scale", "general.sampling.top_p", "other.ratio"], 0.1)
    nq.save(path := tmp_path / f"a{suffix}", {}, floats | {"general.architecture": "llama"})
    loaded = nq.load(path).metadata
    assert [loaded[key].dtype for key in floats] == [np.float32, np.float32, np.float64]


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    "value",
    [[2**53 + 1, 0.5], [10**400, 0.5], "\udcc3\udca9", np.ma.array([1, 2], mask=[0, 1])],
    ids=["inexact integer", "huge integer", "surrogates that encode valid UTF-8", "masked array"],
)
def test_value_that_would_change_is_rejected_with_its_key(value, suffix, tmp_path):
    with pytest.raises((TypeError, ValueError), match="metadata 'key'"):
        nq.save(tmp_path / f"a{suffix}", {}, {"key": value})


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("name", ["mod\udce8le", "a\0b"], ids=ascii)
def test_name_that_other_readers_cannot_parse_is_rejected(name, suffix, tmp_path):
    with pytest.raises(ValueError, match="a name must be valid UTF-8"):
        nq.save(tmp_path / f"a{suffix}", {name: generate_normal(1)})
