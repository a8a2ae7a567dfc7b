"""Other tools read what nq writes, and nq reads what they write."""

import ctypes
import json
import struct
import sys

import gguf
import numpy as np
import pytest
import safetensors.numpy

import nq
from nq.bench import data
from nq.io import metadata as gguf_metadata
from nq.io.tensors import GGML_TYPES
from tests.io.samples import assert_same_tensors, write_with_gguf
from tests.support import generate_normal, run_script


@pytest.fixture
def tensors():
    return {
        "a": generate_normal(3),
        "b": nq.quantize(generate_normal(2, 3, 32), "q8_0"),
        "c": generate_normal(2, 5).astype("f2"),
    }


@pytest.mark.parametrize("alignment", [16, 32, 64])
def test_gguf_matches_reference_writer_at_any_header_length(tensors, alignment, tmp_path):
    for length in range(1, 66, 8):
        write_with_gguf(
            reference_path := tmp_path / f"reference{length}.gguf", tensors, alignment, "n" * length
        )
        assert_same_tensors(nq.load(reference_path), tensors)
        nq.save(saved_path := tmp_path / f"saved{length}.gguf", nq.load(reference_path))
        assert saved_path.read_bytes() == reference_path.read_bytes()


def test_type_ids_match_gguf_package():
    """nq.io has its own tables, because importing `gguf` would add about 0.1 s to `load`."""
    value_types = {type_id: dtype.upper() for type_id, dtype in gguf_metadata.SCALAR_DTYPES.items()}
    value_types |= {gguf_metadata.STRING: "STRING", gguf_metadata.ARRAY: "ARRAY"}
    assert value_types == {member.value: member.name for member in gguf.GGUFValueType}
    for member in gguf.GGMLQuantizationType:
        tensor_type = GGML_TYPES[member]
        if isinstance(tensor_type, str):
            name = tensor_type.replace("float", "f").replace("int", "i")
        else:
            name = tensor_type.name
        assert name == member.name.lower()


def test_gguf_version_2_without_metadata_loads(tensors, tmp_path):
    nq.save(tmp_path / "a.gguf", tensors)
    (tmp_path / "b.gguf").write_bytes(b"GGUF\2" + (tmp_path / "a.gguf").read_bytes()[5:])
    assert_same_tensors(nq.load(tmp_path / "b.gguf"), tensors)


def test_big_endian_gguf_is_rejected(tensors, tmp_path):
    write_with_gguf(tmp_path / "a.gguf", tensors, endianess=gguf.GGUFEndian.BIG)
    with pytest.raises(nq.FileFormatError, match="big-endian"):
        nq.load(tmp_path / "a.gguf")


def test_split_gguf_loads_from_any_shard_and_is_validated(tensors, tmp_path):
    write_with_gguf(tmp_path / "m.gguf", tensors, split_max_tensors=2, small_first_shard=True)
    shards = sorted(tmp_path.iterdir())
    for path in (*shards, tmp_path):
        assert_same_tensors(nq.load(path), tensors)
    assert list(nq.load(shards[2]).metadata) == ["general.architecture", "general.name"]
    (tmp_path / "joined.gguf").write_bytes(b"".join(shard.read_bytes() for shard in shards))
    with pytest.raises(nq.FileFormatError, match="joined"):
        nq.load(tmp_path / "joined.gguf")
    shards[2].write_bytes(
        shards[2].read_bytes().replace(b"\1\0\0\0\0\0\0\0c", b"\1\0\0\0\0\0\0\0a")
    )
    with pytest.raises(nq.FileFormatError, match="'a' appears twice"):
        nq.load(shards[0])
    shards[1].unlink()
    with pytest.raises(nq.FileFormatError, match=r"m-00002-of-00003\.gguf' is missing"):
        nq.load(shards[0])


def test_llama_cpp_quantizes_a_model_that_nq_wrote(tmp_path):
    llama_cpp = pytest.importorskip("llama_cpp")
    hyperparameters = {
        "block_count": 1,
        "context_length": 8,
        "embedding_length": 256,
        "feed_forward_length": 256,
        "attention.head_count": 4,
        "vocab_size": 8,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    metadata = {
        "general.architecture": "llama",
        **{f"llama.{key}": size for key, size in hyperparameters.items()},
    }
    model = {
        "token_embd.weight": nq.quantize(generate_normal(8, 256), "q6_k"),
        "blk.0.attn_q.weight": generate_normal(256, 256),
    }
    nq.save(tmp_path / "a.gguf", model, metadata)
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = gguf.LlamaFileType.MOSTLY_Q4_K_M
    assert not llama_cpp.llama_model_quantize(
        bytes(tmp_path / "a.gguf"), bytes(tmp_path / "b.gguf"), ctypes.byref(options)
    )
    result = nq.load(tmp_path / "b.gguf")
    assert result["token_embd.weight"].tobytes() == model["token_embd.weight"].tobytes()
    assert (
        data.compute_relative_error(
            result.tensor("blk.0.attn_q.weight", dense=True), generate_normal(256, 256)
        )
        < 0.08
    )


def test_safetensors_round_trips_through_reference_library(tmp_path):
    tensors = {
        "b": np.arange(6).reshape(2, 3),
        "a": generate_normal(4).astype("bfloat16"),
        "c": np.array([True]),
    }
    safetensors.numpy.save_file(tensors, tmp_path / "reference.safetensors", {"k": "v"})
    weights = nq.load(tmp_path / "reference.safetensors")
    assert_same_tensors(weights, tensors)
    nq.save(tmp_path / "saved.safetensors", weights)
    with safetensors.safe_open(tmp_path / "saved.safetensors", "numpy") as file:
        assert file.metadata() == {"k": "v"}
        assert_same_tensors({name: file.get_tensor(name) for name in tensors}, tensors)


def test_unaligned_safetensors_data_is_read_at_its_offset(tmp_path):
    weight = generate_normal(2, 32)
    header = b'{"w":{"dtype":"F32","shape":[2,32],"data_offsets":[0,256]}}  '
    (tmp_path / "a.safetensors").write_bytes(
        struct.pack("<Q", len(header)) + header + weight.tobytes()
    )
    loaded = nq.load(tmp_path / "a.safetensors")["w"]
    assert not loaded.flags.aligned
    assert nq.quantize(loaded, "q8_0").tobytes() == nq.quantize(weight, "q8_0").tobytes()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_sharded_safetensors_loads_from_directory_index_or_shard(encoding, tmp_path):
    tensors, index = (
        {"a": generate_normal(2), "b": generate_normal(3)},
        tmp_path / "model.safetensors.index.json",
    )
    weight_map = {name: f"model-0000{n}-of-00002.safetensors" for n, name in enumerate(tensors, 1)}
    for name, file in weight_map.items():
        safetensors.numpy.save_file({name: tensors[name]}, tmp_path / file)
    index.write_text(json.dumps({"weight_map": weight_map}, indent=1), encoding, newline="\r\n")
    for path in tmp_path, index, tmp_path / weight_map["b"]:
        assert_same_tensors(nq.load(path), tensors)
    index.write_text(json.dumps({"weight_map": weight_map | {"c": weight_map["a"]}}))
    with pytest.raises(nq.FileFormatError, match="no shard holds 'c'"):
        nq.load(index)


def test_index_accepts_only_files_or_symlinks_in_its_directory(tmp_path):
    nq.save(external_path := tmp_path / "blob.safetensors", {"a": generate_normal(2)})
    (directory := tmp_path / "snapshot").mkdir()
    (directory / "up").symlink_to("..")
    (directory / "link.safetensors").symlink_to("../blob.safetensors")  # as in the hub's cache

    def load_with_shard(file):
        (directory / "model.safetensors.index.json").write_text(
            json.dumps({"weight_map": {"a": file}})
        )
        return nq.load(directory)

    assert_same_tensors(load_with_shard("link.safetensors"), {"a": generate_normal(2)})
    for file in (
        str(external_path),
        *(f"{prefix}{external_path.name}" for prefix in ("../", "..\\", "up/", "C:")),
    ):
        with pytest.raises(nq.FileFormatError, match="own directory"):
            load_with_shard(file)
    with pytest.raises(nq.FileFormatError, match="is missing"):
        load_with_shard("..")


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX limits")
def test_shard_count_may_exceed_open_file_limit(tmp_path):
    write_with_gguf(
        tmp_path / "m.gguf", {str(n): generate_normal(2) for n in range(99)}, split_max_tensors=1
    )
    script = f"""
        import nq, resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (32, 256))
        print(len(nq.load({str(tmp_path)!r})))
    """
    assert run_script(script) == "99"


def build_uqff_1_entries(w, bias):
    version = {
        f"uqff.version.{part}": np.array(n, "u4")
        for part, n in zip(("major", "minor", "patch"), (1, 2, 0), strict=True)
    }
    return version | {
        "up.weight": np.frombuffer(w.tobytes(), "u1"),
        "up.weight.format": np.array(0, "u1"),
        "up.weight.dtype": np.array(8, "u4"),
        "up.weight.shape": np.array(w.shape, "u4"),
        "up.bias": bias,
        "down.weight": generate_normal(2, 2),
        "down.weight.format": np.array(1, "u1"),
    }


def test_uqff_1_is_written_and_read_as_specified(tensors, tmp_path):
    layers, entries = (
        {"up.weight": tensors["b"], "up.bias": tensors["a"], "down.weight": generate_normal(2, 2)},
        build_uqff_1_entries(tensors["b"], tensors["a"]),
    )
    nq.save(tmp_path / "saved-0.uqff", layers)
    written = safetensors.numpy.load_file(tmp_path / "saved-0.uqff")
    assert_same_tensors(dict(sorted(written.items())), dict(sorted(entries.items())))
    names = list(entries)
    safetensors.numpy.save_file({name: entries[name] for name in names[:8]}, tmp_path / "q8-0.uqff")
    safetensors.numpy.save_file({name: entries[name] for name in names[8:]}, tmp_path / "q8-1.uqff")
    safetensors.numpy.save_file({"norm.weight": tensors["a"]}, tmp_path / "residual.safetensors")
    expected = layers | {"norm.weight": tensors["a"]}
    assert_same_tensors(
        dict(sorted(nq.load(tmp_path / "q8-1.uqff").items())), dict(sorted(expected.items()))
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"uqff.version.minor": np.array(3, "u4")}, "UQFF 1.3"),
        ({"up.weight.format": np.array(4, "u1")}, "AFQ"),
        ({"up.weight.shape": np.array([1, 32], "u4")}, "needs 34 bytes"),
    ],
)
def test_unsupported_uqff_error_names_cause(tensors, overrides, message, tmp_path):
    safetensors.numpy.save_file(
        build_uqff_1_entries(tensors["b"], tensors["a"]) | overrides, tmp_path / "a.uqff"
    )
    with pytest.raises(nq.FileFormatError, match=message):
        nq.load(tmp_path / "a.uqff")


def test_uqff_0_blobs_load(tensors, tmp_path):
    w, bias, dense = tensors["b"], tensors["a"], tensors["c"]
    blobs = {
        "0": struct.pack("<IBIBII3I", 0x200, 0, w.nbytes, 1, 8, 3, *w.shape)
        + w.tobytes()
        + struct.pack("<4I", 12, 6, 1, 3)
        + bias.tobytes(),
        "1": struct.pack("<IBB5I", 0x103, 1, 0, 20, 4, 2, 2, 5) + dense.tobytes(),
    }
    safetensors.numpy.save_file(
        {key: np.frombuffer(blob, "u1") for key, blob in blobs.items()}, tmp_path / "a-0.uqff"
    )
    assert_same_tensors(
        nq.load(tmp_path / "a-0.uqff"), {"0.weight": w, "0.bias": bias, "1.weight": dense}
    )


def test_shards_numbered_from_zero_need_their_index(tmp_path):
    weight_map = {str(n): f"model-0000{n}-of-000002.safetensors" for n in range(3)}
    for name, file in weight_map.items():
        safetensors.numpy.save_file({name: generate_normal(1)}, tmp_path / file)
    with pytest.raises(nq.FileFormatError, match="no index lists it"):
        nq.load(tmp_path / weight_map["0"])
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert list(nq.load(tmp_path / weight_map["1"])) == list(weight_map)
