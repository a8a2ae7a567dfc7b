"""ggml's F8_E4M3, whose weights come with `.scale` tensors."""

import ml_dtypes
import numpy as np
import pytest

import nq
from nq import models
from tests.models.llama_cpp_reference import compute_llama_cpp_logits
from tests.models.tiny_models import save_checkpoint


@pytest.mark.parametrize(("recipe", "tolerance"), [("f16", 0.01), ("q8_0", 0.05)])
def test_llama_cpp_runs_model_quantized_from_fp8(recipe, tolerance, tmp_path):
    model = models.open_model(save_checkpoint(tmp_path / "checkpoint"))
    fp8_tensors, dense_tensors = dict(model), dict(model)
    for name, weight in model.items():
        if name.startswith("blk.") and weight.ndim == 2:
            scale = np.float32([abs(weight).max() / 448])
            fp8_tensors[name] = codes = (weight / scale).astype(ml_dtypes.float8_e4m3fn)
            fp8_tensors[name.replace(".weight", ".scale")] = scale
            dense_tensors[name] = codes.astype(np.float32) * scale
    source, dense, output = (tmp_path / f"{name}.gguf" for name in ("fp8", "dense", "out"))
    nq.save(source, fp8_tensors, model.metadata)
    nq.save(dense, dense_tensors, model.metadata)

    description = models.inspect_file(source)["tensors"]["blk.0.ffn_up.weight"]
    assert (description["type"], description["bytes"]) == (
        "float8_e4m3fn",
        np.prod(description["shape"]),
    )
    plan = models.quantize_model(source, output, recipe)
    assert plan.tensors["blk.0.ffn_up.weight"].type == recipe
    expected = compute_llama_cpp_logits(dense, [np.arange(16)])[0]
    for path, bound in ((source, 0.1), (output, tolerance)):  # `source` checks the FP8 type id
        error = compute_llama_cpp_logits(path, [np.arange(16)])[0] - expected
        assert np.linalg.norm(error) < bound * np.linalg.norm(expected)
