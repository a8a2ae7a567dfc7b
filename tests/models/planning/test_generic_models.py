"""Quantizing models that are not for llama.cpp."""

import math
import re

import gguf
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import nq
from nq import models
from nq.cli.main import main
from nq.models.planning import quantization_plan
from tests.support import generate_normal


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source.safetensors"


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.gguf"


def make_resnet(dtype):
    tensors = {
        "conv1.weight": generate_normal(64, 3, 7, 7),
        "layer1.0.downsample.0.weight": generate_normal(128, 64, 1, 1),
        "patch_embed.proj.weight": generate_normal(8, 3, 32, 32),
        "bn1.weight": generate_normal(64),
        "bn1.running_var": generate_normal(64),
        "fc.weight": generate_normal(16, 256),
        "fc.bias": generate_normal(16),
    }
    return {name: x.astype(dtype) for name, x in tensors.items()} | {"bn1.steps": np.array(7)}


def make_gpt2():
    tensors = {
        "wte.weight": generate_normal(96, 64),
        "wpe.weight": generate_normal(32, 64),
        "h.0.attn.bias": np.tri(32, dtype=np.float32)[None, None],
        "score.weight": generate_normal(64, 64),
    }
    shapes = {"attn.c_attn": (64, 192), "attn.c_proj": (64, 64), "mlp.c_proj": (256, 64)}
    for name, shape in shapes.items():
        tensors |= {
            f"h.0.{name}.weight": generate_normal(*shape),
            f"h.0.{name}.bias": generate_normal(shape[1]),
        }
    return tensors


def assert_quantized(actual, weight):
    assert actual.shape == weight.shape
    assert actual.tobytes() == nq.quantize(np.ascontiguousarray(weight), "q8_0").tobytes()


def test_convolutions_are_reported_as_fallbacks(source, output, capsys, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    safetensors.numpy.save_file(tensors := make_resnet(np.float32), source)
    main(["quantize", str(source), "--type", "q8_0", "-o", str(output)])
    summary = capsys.readouterr().out
    assert re.search(r"\nf32 +3 .* in place of q8_0: convolution\n", summary)
    assert sum(map(int, re.findall(r"^\w+ +(\d+) +[\d.]+%", summary, re.M))) == len(tensors)
    assert "3 of 8 tensors in a fallback type" in summary
    with pytest.raises(ValueError, match=r"3 tensors .* is a convolution, and would be f32"):
        models.plan_model(source, "q8_0", strict=True)
    overrides = {"conv|downsample": "f16", "patch": "q8_0"}
    assert not models.plan_model(source, "q8_0", tensor_types=overrides, strict=True).fallbacks


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("recipe", ["q4_k_m", "q8_0", "f16", "bf16"])
def test_output_is_not_larger_than_source(dtype, recipe, source):
    tensors = make_resnet(dtype) | {"odd.weight": generate_normal(64, 100).astype(dtype)}
    tensors |= {"mask": np.tri(256, dtype=bool), "pixels": np.zeros(50_000, np.uint8)}
    safetensors.numpy.save_file(tensors, source)
    plan = models.plan_model(source, recipe)
    assert sum(t.nbytes for t in plan.tensors.values()) <= sum(x.nbytes for x in tensors.values())
    if recipe.startswith("q"):
        assert plan.size <= source.stat().st_size
    widened = models.plan_model(source, "f32").tensors
    assert {name for name, tensor in widened.items() if tensor.type != "f32"} == {"bn1.steps"}


def test_gpt2_blocks_run_along_inputs_and_buffers_are_kept(source, output):
    safetensors.numpy.save_file(tensors := make_gpt2(), source)
    plan = models.quantize_model(source, output, "q8_0", strict=True)
    written = nq.load(output)
    transposed = {f"h.0.{name}.weight" for name in ("attn.c_attn", "attn.c_proj", "mlp.c_proj")}
    assert set(written.metadata["nq.transposed"]) == transposed
    assert "stored as (out, in)" in plan.notes[0]
    for name, tensor in tensors.items():
        if name in transposed | {"wte.weight", "score.weight"}:
            assert_quantized(written[name], tensor.T if name in transposed else tensor)
        else:
            np.testing.assert_array_equal(written[name], tensor, strict=True)

    second_plan = models.plan_model(output, "q4_0", allow_requantize=True)
    assert {name: t.shape for name, t in second_plan.tensors.items()} == {
        name: tensor.shape for name, tensor in written.items()
    }
    assert "nq.transposed" not in models.plan_model(source, "f16").metadata


def test_layout_is_inferred_for_each_module(source, output, monkeypatch):
    monkeypatch.setattr(quantization_plan, "MAX_PART_WEIGHT_COUNT", 48 * 64)  # parts span experts
    tensors = {f"decoder.{name}": tensor for name, tensor in make_gpt2().items()}
    for name, shape in {"mlp.c_fc": (128, 64), "attn.c_proj": (64, 64)}.items():
        tensors |= {
            f"vit.{name}.weight": generate_normal(*shape),
            f"vit.{name}.bias": generate_normal(shape[0]),
        }
    tensors |= {
        "flax/dense/kernel": generate_normal(64, 40),
        "moe.experts.up_proj": generate_normal(3, 64, 40),
        "moe.experts.up_proj_bias": generate_normal(3, 40),
        "sae.W_enc": generate_normal(32, 64),
    }
    safetensors.numpy.save_file(tensors, source)
    models.quantize_model(source, output, "q8_0", transpose=["W_enc"], strict=True)
    written = nq.load(output)
    for name in (
        "decoder.h.0.attn.c_proj.weight",
        "flax/dense/kernel",
        "moe.experts.up_proj",
        "sae.W_enc",
    ):
        assert_quantized(written[name], tensors[name].swapaxes(-1, -2))
    for name in ("vit.mlp.c_fc.weight", "vit.attn.c_proj.weight"):
        assert_quantized(written[name], tensors[name])
    with pytest.raises(ValueError, match="transpose pattern absent"):
        models.plan_model(source, transpose=["absent"])


def test_matrix_with_unknown_name_needs_an_override(source):
    tensors = {
        name: generate_normal(32, 32) for name in ("fc.weight", "rope.cos_cached", "vq.codes")
    }
    safetensors.numpy.save_file(tensors, source)
    assert list(models.plan_model(source, "q8_0").fallbacks) == ["vq.codes"]
    plan = models.plan_model(source, "q8_0", tensor_types={".": "q4_0"})
    assert [plan.tensors[name].type for name in tensors] == ["q4_0", "f32", "q4_0"]


def test_every_tensor_round_trips_through_quantizing_and_saving(source, output, tmp_path):
    unquantized = {
        "conv3d.weight": generate_normal(2, 3, 3, 3, 3),
        "mask": np.triu(np.full((8, 8), -np.inf, np.float16)),
        "observer.min_val": np.array(np.inf, np.float32),
        "flags": np.random.default_rng(0).random((2, 2, 2, 2, 2, 256)) < 0.5,
        "phases": np.array([1 + 2j], np.complex64),
        **{
            dtype: np.array([0, np.iinfo(dtype).max], dtype)
            for dtype in ("uint8", "uint16", "uint32", "uint64", "int8", "int64")
        },
    }
    quantized = {
        "module." * 10 + "weight": generate_normal(2, 32),
        "stack.weight": generate_normal(2, 1, 3, 2, 32),
    }
    safetensors.numpy.save_file(unquantized | quantized, source)
    plan = models.quantize_model(source, output, "q8_0")
    assert output.stat().st_size == plan.size
    for tensor in gguf.GGUFReader(output).tensors:
        assert tensor.n_elements == math.prod(plan.tensors[tensor.name].shape)

    written = nq.load(output)
    nq.save(tmp_path / "again.gguf", dict(written), written.metadata)
    for weights in (written, nq.load(tmp_path / "again.gguf")):
        for name, tensor in unquantized.items():
            np.testing.assert_array_equal(weights[name], tensor, strict=True)
        for name, tensor in quantized.items():
            assert_quantized(weights[name], tensor)
