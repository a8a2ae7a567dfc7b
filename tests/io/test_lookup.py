"""Resolving paths, and finding the tensors of a scope."""

import json
import os
from pathlib import Path

import pytest

import nq
from nq import models
from nq.io.weights import Weights
from tests.support import generate_normal


def test_tilde_is_expanded(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    nq.save("~/a.gguf", {"weight": generate_normal(4, 32)})
    models.plan_model(nq.load(Path("~/a.gguf")), "f16").write("~/b.gguf")
    models.quantize_model("~/a.gguf", "~/c.gguf", "f16")
    assert models.inspect_file("~/c.gguf")["weights"] == 128
    assert sorted(os.listdir(tmp_path)) == ["a.gguf", "b.gguf", "c.gguf"]
    with pytest.raises(ValueError, match="save under another name"):
        models.quantize_model("~/c.gguf", tmp_path / "c.gguf", overwrite=True)

    monkeypatch.chdir(tmp_path)
    Path("~").mkdir()
    nq.save("./~/literal.gguf", {})
    assert os.listdir("~") == ["literal.gguf"]


def test_scope_lists_its_names_in_stored_order():
    names = ["b.10.w", "b.1.z", "b.1", "b.1/", "b.1.", "b.1-x", "b.1.\U0010ffff", "b.1.a", "c.1.w"]
    weights = Weights(dict.fromkeys(names), {})
    assert list(weights.scope("b", 1)) == ["z", "", "\U0010ffff", "a"]
    assert (list(weights.scope()), len(weights.scope("b")), len(weights.scope("d"))) == (
        names,
        8,
        0,
    )


def test_iterating_every_scope_scans_names_once():
    class CountingDict(dict):
        scan_count = 0

        def __iter__(self):
            self.scan_count += 1
            return super().__iter__()

    sources = CountingDict.fromkeys(f"blk.{index}.weight" for index in range(10_000))
    weights = Weights(sources, {})
    assert all(list(weights.scope("blk", index)) == ["weight"] for index in range(10_000))
    assert sources.scan_count == 1


def test_stale_files_beside_an_index_are_not_mistaken_for_its_shards(tmp_path):
    def save_shards(count, value):
        weight_map = {
            f"w{n}": f"model-{n:05}-of-{count:05}.safetensors" for n in range(1, count + 1)
        }
        for name, file_name in weight_map.items():
            nq.save(tmp_path / "model.safetensors", {name: [value]})
            (tmp_path / "model.safetensors").rename(tmp_path / file_name)
        index.write_text(json.dumps({"weight_map": weight_map}))

    index = tmp_path / "model.safetensors.index.json"
    save_shards(2, value=1.0)
    save_shards(3, value=2.0)
    assert nq.load(tmp_path)["w1"] == 2
    assert nq.load(tmp_path / "model-00001-of-00002.safetensors")["w1"] == 1
    nq.save(tmp_path / "model.safetensors", {"w1": [3.0]})
    with pytest.raises(nq.FileFormatError, match=r"name one: \['model.safetensors', "):
        nq.load(tmp_path)
