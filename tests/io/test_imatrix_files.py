"""Saving and loading imatrices in the layouts of llama.cpp and mistral.rs."""

import struct

import gguf
import numpy as np
import pytest

import nq
from tests.support import generate_normal

VALUES = np.array([1, 2, 4], "<f4")


@pytest.fixture
def entries():
    experts = nq.Imatrix(256, 4).update(generate_normal(600, 256), np.arange(600)[:, None] % 3)
    return {
        "exps.weight": experts,
        "absent": None,
        "up.weight": nq.Imatrix(32).update(generate_normal(700, 32)),
    }


def test_gguf_preserves_sums_and_counts_in_llama_cpp_layout(entries, tmp_path):
    nq.save_imatrix(tmp_path / "a.gguf", entries)
    reader = gguf.GGUFReader(tmp_path / "a.gguf")
    assert {t.name: t.data.shape for t in reader.tensors} == {
        "exps.weight.in_sum2": (4, 256),
        "exps.weight.counts": (4, 1),
        "up.weight.in_sum2": (1, 32),
        "up.weight.counts": (1, 1),
    }
    keys = "general.type", "imatrix.datasets", "imatrix.chunk_count", "imatrix.chunk_size"
    assert [reader.fields[key].contents() for key in keys] == ["imatrix", ["unknown"], 2, 512]
    for name, stats in nq.load_imatrix(tmp_path / "a.gguf").items():
        np.testing.assert_allclose(stats.sums, entries[name].sums, rtol=1e-7, strict=True)
        np.testing.assert_array_equal(stats.rows, entries[name].rows)


@pytest.mark.parametrize(("suffix", "unused_expert_value"), [(".dat", 1), (".cimatrix", 0)])
def test_flat_formats_preserve_values_and_warn_about_expert_counts(
    entries, suffix, unused_expert_value, tmp_path
):
    with pytest.warns(UserWarning, match="lose each expert's count"):
        nq.save_imatrix(path := tmp_path / f"a{suffix}", entries)
    nq.save_imatrix(tmp_path / "b.gguf", nq.load_imatrix(path.rename(tmp_path / "no suffix")))
    loaded, expected = nq.load_imatrix(tmp_path / "b.gguf"), entries["exps.weight"].values()
    expected[3] = unused_expert_value
    np.testing.assert_allclose(loaded["exps.weight"].values(), expected.ravel(), rtol=3e-7)
    np.testing.assert_allclose(
        loaded["up.weight"].values(), entries["up.weight"].values(), rtol=3e-7
    )
    flat, shaped = (
        nq.quantize(generate_normal(4, 2, 256), "q4_k", m) for m in (expected.ravel(), expected)
    )
    assert flat.tobytes() == shaped.tobytes()


@pytest.mark.parametrize(
    ("suffix", "contents", "names"),
    [
        (
            ".dat",
            struct.pack("<ii2sii", 1, 2, b"up", 2, 3)
            + (2 * VALUES).tobytes()
            + struct.pack("<ii7s", 2, 7, b"unknown"),
            ["up"],
        ),
        (".cimatrix", struct.pack("<QQ2sQ", 1, 2, b"up", 3) + VALUES.tobytes(), ["up"]),
        (".cimatrix", struct.pack("<QQBQBQ", 2, 0, 0, 5, 1, 3) + VALUES.tobytes(), ["0", "5"]),
    ],
    ids=["legacy", "keyed", "indexed"],
)
def test_flat_layouts_round_trip_byte_for_byte(suffix, contents, names, tmp_path):
    (tmp_path / f"a{suffix}").write_bytes(contents)
    loaded = nq.load_imatrix(tmp_path / f"a{suffix}")
    assert list(loaded) == names
    assert [loaded[name] for name in names[:-1]] == [None] * (len(names) - 1)
    np.testing.assert_array_equal(loaded[names[-1]].values(), VALUES)
    nq.save_imatrix(tmp_path / f"b{suffix}", loaded)
    assert (tmp_path / f"b{suffix}").read_bytes() == contents


@pytest.mark.parametrize("value", [np.nan, np.inf, -1])
def test_load_rejects_non_finite_or_negative_value(value, tmp_path):
    (tmp_path / "a.dat").write_bytes(struct.pack("<ii2siif", 1, 2, b"up", 1, 1, value))
    with pytest.raises(nq.FileFormatError, match=r"entry 'up': .* must be finite"):
        nq.load_imatrix(tmp_path / "a.dat")


def test_load_rejects_model_file(tmp_path):
    nq.save(tmp_path / "a.gguf", {"a": generate_normal(2)})
    with pytest.raises(nq.FileFormatError, match="not an imatrix"):
        nq.load_imatrix(tmp_path / "a.gguf")


def test_indexed_file_is_not_parsed_as_keyed(tmp_path):
    nq.save_imatrix(tmp_path / "a.cimatrix", {"1": nq.Imatrix(3).update(VALUES)})
    assert list(nq.load_imatrix(tmp_path / "a.cimatrix")) == ["1"]
