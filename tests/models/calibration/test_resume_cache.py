"""Resume data that is corrupt, stale or left by an interrupted run."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import nq
from nq import models
from nq.models.calibration import resume_cache
from tests.models.tiny_models import generate_text, save_gguf_model


def quantize_best(source, output, recipe="q4_0", **options):
    options = {"effort": "best", "calibration": [generate_text(200)], "pure": True} | options
    models.quantize_model(source, output, recipe, **options)
    return output.read_bytes()


def interrupt_run(source, output, recipe="q4_0", **options):
    """Interrupt a run halfway, and return the paths of its resume files."""

    def interrupt_at_midpoint(completed, total):
        if completed > total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        quantize_best(source, output, recipe, progress=interrupt_at_midpoint, **options)
    return sorted(Path(f"{output}.resume").iterdir())


def flip_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 0x40
    path.write_bytes(data)


@pytest.fixture
def source(tmp_path, set_threads):
    set_threads(1)
    return save_gguf_model(tmp_path / "in.gguf", block_count=1, settings={"context_length": 64})


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.gguf"


@pytest.mark.parametrize(
    "step", ["sensitivity", "blk.0.ffn_down.weight-rows", "blk.0.attn_q.weight"]
)
@pytest.mark.parametrize("corrupt", [flip_bit, lambda path: os.truncate(path, 100), Path.unlink])
def test_corrupt_step_is_recomputed(step, corrupt, source, output):
    [path] = [path for path in interrupt_run(source, output) if path.stem.endswith(step)]
    corrupt(path)
    assert quantize_best(source, output) == quantize_best(source, output.with_name("clean.gguf"))


def test_corruption_during_a_run_is_reported_then_repaired(source, output):
    def corrupt_at_end(completed, total):
        if completed == total:
            flip_bit(*Path(f"{output}.resume").glob("*attn_q.weight.gguf"))

    with pytest.raises(nq.FileFormatError, match="corrupted or deleted during the run"):
        quantize_best(source, output, progress=corrupt_at_end)
    assert quantize_best(source, output) == quantize_best(source, output.with_name("clean.gguf"))


def test_steps_of_other_code_are_recomputed_and_deleted(source, output, tmp_path, monkeypatch):
    package = shutil.copytree(Path(nq.__file__).parent, tmp_path / "nq")
    monkeypatch.setattr(nq, "__file__", str(package / "__init__.py"))
    monkeypatch.setattr(resume_cache, "_hash_code", resume_cache._hash_code.__wrapped__)

    def compute_step(value):
        cache = resume_cache.ResumeCache(output, nq.load(source))
        return cache.get_or_compute("step", None, lambda: {"x": np.array([value])})["x"].open()[0]

    assert (compute_step(1), compute_step(2)) == (1, 1)
    (package / "models" / "inspection.py").write_text("# edited")
    assert compute_step(3) == 3
    assert len(os.listdir(f"{output}.resume")) == 1


def test_superseded_and_abandoned_steps_are_deleted(source, output):
    first_paths = interrupt_run(source, output)
    assert len(interrupt_run(source, output, "q8_0")) == len(first_paths)
    assert not {*interrupt_run(source, output, rescale=False)} & {*first_paths}
    models.quantize_model(source, output, "q8_0")
    assert sorted(os.listdir(output.parent)) == ["in.gguf", "out.gguf"]
