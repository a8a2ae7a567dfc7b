"""`save` and `load` in every container: exact round trips, memory use, and failed writes."""

import errno
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import nq
from nq.io.tensors import OutputTensor
from tests.io.samples import METADATA, SUFFIXES, assert_same_tensors, make_sample_tensors
from tests.support import generate_normal, generate_random_qarray, measure_peak_memory


@pytest.fixture(params=SUFFIXES)
def path(request, tmp_path):
    return tmp_path / f"model{request.param}"


def test_two_round_trips_preserve_tensors_and_metadata_types(path):
    nq.save(path, make_sample_tensors(), METADATA)
    nq.save(copy := path.with_name(f"COPY-1{path.suffix.upper()}"), nq.load(path))
    weights = nq.load(str(copy))
    assert_same_tensors(weights, make_sample_tensors())
    assert {key: repr(value) for key, value in weights.metadata.items()} == {
        key: repr(value) for key, value in METADATA.items()
    }


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_files_of_manifest_version_1_still_open(suffix):
    weights = nq.load(Path(__file__).parent / "files" / f"version1{suffix}")
    np.testing.assert_allclose(
        nq.dequantize(weights["blocks.weight"]), [np.arange(32) / 8], atol=0.02
    )
    np.testing.assert_array_equal(nq.dequantize(weights["int8"]), [-1, 0, 2.5])
    assert repr(weights.metadata["count"]) == "np.uint16(3)"


def test_python_numbers_are_saved_in_llama_cpp_types(tmp_path):
    nq.save(
        tmp_path / "a.gguf",
        {},
        {"a": 1, "b": -1, "c": 2**40, "d": 0.5, "e": 1e300, "f": [1, 2], "g": (1, 0.5)},
    )
    dtypes = [value.dtype.name for value in nq.load(tmp_path / "a.gguf").metadata.values()]
    assert dtypes == ["uint32", "int32", "int64", "float32", "float64", "int32", "float32"]


@pytest.mark.parametrize("suffix", SUFFIXES[:2])
def test_every_format_round_trips(suffix, tmp_path):
    tensors = {name: generate_random_qarray(format, 3, 256) for name, format in nq.formats.items()}
    nq.save(tmp_path / f"a{suffix}", tensors)
    assert_same_tensors(nq.load(tmp_path / f"a{suffix}"), tensors)


def test_save_and_load_use_bounded_memory(path):
    w = generate_random_qarray(nq.formats["q8_0"], 8192, 4096)
    w @ generate_normal(4096)
    tensors = {"w": w, "dense": np.broadcast_to(np.float16(1), (4096, 8192))}
    assert measure_peak_memory(lambda: nq.save(path, tensors, overwrite=True)) < w.nbytes // 2
    assert measure_peak_memory(lambda: dict(nq.load(path))) < 100_000
    assert not nq.load(path)["dense"].flags.writeable


def test_scope_lookup_checks_name_and_shape(path):
    nq.save(path, make_sample_tensors())
    weights = nq.load(path)
    scope = weights.scope("blk", 0).scope("up")
    assert (list(scope), len(scope), repr(scope)) == (
        ["weight", "bias"],
        2,
        "Weights(2 tensors under 'blk.0.up')",
    )
    assert ("bias" in scope, "codes" in scope, "bias" in weights) == (True, False, False)
    assert scope.tensor("weight", shape=(2, 3, 256)) is weights["blk.0.up.weight"]
    np.testing.assert_array_equal(
        scope.tensor("weight", dense=True), nq.dequantize(scope["weight"])
    )
    with pytest.raises(ValueError, match=r"'blk.0.up.bias' has shape \(3,\), not \(4,\)"):
        scope.tensor("bias", 4)
    with pytest.raises(KeyError, match=r"the nearest is 'blk\.0\.up\.weight'"):
        scope["wieght"]


def test_replacing_file_requires_overwrite_and_no_live_weights(path):
    nq.save(path, {"a": generate_normal(3)})
    with pytest.raises(FileExistsError, match="overwrite=True"):
        nq.save(path, {})
    tensor = nq.load(path)["a"]
    os.link(path, hard_link := path.with_stem("hard"))
    os.symlink(path, symlink := path.with_stem("soft"))
    for name in (path, hard_link, symlink):
        with pytest.raises(ValueError, match="in use"):
            nq.save(name, {"a": tensor * 2}, overwrite=True)
    del tensor
    nq.save(symlink, {"b": generate_normal(3)}, overwrite=True)
    assert list(nq.load(path)) == ["b"]


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "full"), KeyboardInterrupt()], ids=repr)
def test_failed_write_preserves_old_file_and_removes_temporary_file(path, failure, monkeypatch):
    def fail_after_first_buffer(self):
        yield b"part"
        raise failure

    path.write_bytes(b"old")
    monkeypatch.setattr(OutputTensor, "iterate_buffers", fail_after_first_buffer)
    with pytest.raises(type(failure)):
        nq.save(path, make_sample_tensors(), overwrite=True)
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], b"old")


def test_directory_and_free_space_are_checked_before_writing(path):
    with pytest.raises(FileNotFoundError, match="directory does not exist"):
        nq.save(path.parent / "no" / path.name, {})
    (directory := path.with_stem("directory")).mkdir()
    with pytest.raises(IsADirectoryError):
        nq.save(directory, {}, overwrite=True)
    with pytest.raises(OSError, match="bytes are needed"):
        nq.save(path, {"a": np.broadcast_to(np.int8(0), 2 * shutil.disk_usage(path.parent).total)})


@pytest.mark.parametrize(
    ("name", "tensors", "metadata", "message"),
    [
        ("a.bin", {}, {}, "must end in"),
        ("a-00001-of-00002.gguf", {}, {}, "one shard"),
        ("a.gguf", {"a": np.zeros(2, np.uint8)}, {}, "uint8, which GGUF cannot hold"),
        ("a.gguf", {"a" * 64: generate_normal(1)}, {}, "names of 63 bytes"),
        ("a.gguf", {}, {"general.alignment": 3}, "power of two"),
        ("a.gguf", {}, {"k": [1, "a"]}, "metadata 'k'"),
        ("a.gguf", {}, {"k": "\ud800"}, "metadata 'k'"),
        ("a.safetensors", {}, {"k": None}, "metadata 'k'"),
        ("a.safetensors", {"a": np.array(["text"])}, {}, "cannot hold"),
        (
            "a.uqff",
            {"a": generate_random_qarray(nq.formats["iq4_nl"], 1, 32)},
            {},
            "UQFF cannot hold",
        ),
        ("a.uqff", {"a": generate_normal(1), "a.shape": generate_normal(1)}, {}, "reserves"),
    ],
)
def test_save_rejects_what_container_cannot_represent(name, tensors, metadata, message, tmp_path):
    with pytest.raises((ValueError, TypeError), match=message):
        nq.save(tmp_path / name, tensors, metadata)
    assert not list(tmp_path.iterdir())


def test_lazy_values_are_computed_one_at_a_time(path):
    w = generate_random_qarray(nq.formats["q8_0"], 1024, 2048)
    tensors = {str(n): nq.dequantize(nq.lazy(w)) for n in range(6)}
    assert measure_peak_memory(lambda: nq.save(path, tensors, overwrite=True)) < 3 * 4 * w.size
    assert "pending" in repr(tensors["0"])
    np.testing.assert_array_equal(nq.load(path)["5"], nq.dequantize(w))


def test_corrupt_file_can_be_replaced_and_keeps_its_mode(path):
    path.write_bytes(b"GGUF")
    path.chmod(0o600)
    with pytest.raises(nq.FileFormatError) as raised:
        nq.load(path)
    nq.save(path, {}, overwrite=True)
    assert (path.stat().st_mode & 0o777, raised.type) == (0o600, nq.FileFormatError)


def test_directory_with_several_models_is_rejected(path):
    for number in (4, 8):
        nq.save(path.with_stem(f"llama-{number}"), {})
    with pytest.raises(nq.FileFormatError, match="several models"):
        nq.load(path.parent)
