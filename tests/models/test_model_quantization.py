"""`plan_model` and `quantize_model` with recipes: types, bytes, errors and file safety."""

import errno
import os
import shutil

import gguf
import ml_dtypes
import numpy as np
import pytest

import nq
from nq import models
from nq.models.planning import quantization_plan
from tests.models.llama_cpp_reference import compute_llama_cpp_logits
from tests.models.tiny_models import (
    build_checkpoint,
    compute_reference_logits,
    generate_text,
    save_checkpoint,
)
from tests.support import generate_normal, measure_peak_memory

UP, DOWN = "blk.0.ffn_up.weight", "blk.1.ffn_down.weight"


@pytest.fixture(scope="module")
def checkpoint_directory(tmp_path_factory):
    return save_checkpoint(
        tmp_path_factory.mktemp("tiny"), hidden_size=256, tie_word_embeddings=True
    )


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.gguf"


def save_gguf(path, tensors, **metadata):
    nq.save(path, tensors, {"general.architecture": "unheard-of", **metadata})
    return path


def generate_importance(shape, seed=0):
    return np.exp(generate_normal(*shape, seed=seed, scale=2))


def generate_imatrices(checkpoint_directory):
    view = models.open_model(checkpoint_directory)
    names = [name for name in view if name.startswith("blk") and view[name].ndim == 2]
    return {name: generate_importance(view[name].shape[-1:], i) for i, name in enumerate(names)}


def test_output_has_planned_size_and_matches_quantize(checkpoint_directory, output, monkeypatch):
    monkeypatch.setattr(
        quantization_plan, "MAX_PART_WEIGHT_COUNT", 48 * 256
    )  # part boundaries fall inside heads
    imatrices, steps = generate_imatrices(checkpoint_directory), []
    plan = models.quantize_model(
        checkpoint_directory, output, imatrix=imatrices, progress=lambda *s: steps.append(s)
    )
    view, reader = models.open_model(checkpoint_directory), gguf.GGUFReader(output)
    assert {tensor.tensor_type.name for tensor in reader.tensors} == {"F32", "Q4_K", "Q6_K"}
    for tensor in reader.tensors:
        source, tensor_type = view[tensor.name], tensor.tensor_type.name
        expected = (
            source
            if tensor_type == "F32"
            else nq.quantize(source, tensor_type, imatrices.get(tensor.name))
        )
        assert tensor.data.tobytes() == expected.tobytes(), tensor.name
    assert (
        output.stat().st_size
        == plan.size
        == models.plan_model(checkpoint_directory, calibrated=True).size
    )
    assert reader.fields["general.file_type"].contents() == gguf.LlamaFileType.MOSTLY_Q4_K_M
    assert steps == sorted(steps)
    assert steps[-1] == (plan.weight_count, plan.weight_count)
    assert not plan.notes

    tokens = np.arange(32)
    expected_logits = compute_reference_logits(
        *build_checkpoint(hidden_size=256, tie_word_embeddings=True), tokens
    )
    assert np.linalg.norm(
        compute_llama_cpp_logits(output, [tokens])[0] - expected_logits
    ) < 0.3 * np.linalg.norm(expected_logits)


def test_calibration_texts_are_equivalent_to_their_imatrix(checkpoint_directory, tmp_path):
    texts = [generate_text(900)]
    models.quantize_model(checkpoint_directory, tmp_path / "a.gguf", calibration=texts, chunks=1)
    imatrices = models.collect_imatrix(checkpoint_directory, texts, 1)
    models.quantize_model(checkpoint_directory, tmp_path / "b.gguf", imatrix=imatrices)
    assert (tmp_path / "a.gguf").read_bytes() == (tmp_path / "b.gguf").read_bytes()


@pytest.mark.parametrize("key", ["output.weight", "token_embd.weight"])
def test_tied_embedding_uses_the_heads_type_and_imatrix(key, checkpoint_directory, output):
    models.quantize_model(
        checkpoint_directory,
        output,
        imatrix=generate_imatrices(checkpoint_directory) | {key: generate_importance((256,))},
    )
    expected = nq.quantize(
        models.open_model(checkpoint_directory)["token_embd.weight"],
        "q6_k",
        generate_importance((256,)),
    )
    assert nq.load(output)["token_embd.weight"].tobytes() == expected.tobytes()


def test_each_expert_has_its_own_importance(tmp_path, output):
    name, stack, values = (
        "blk.0.ffn_up_exps.weight",
        generate_normal(3, 5, 256),
        generate_importance((3, 256)),
    )
    source = save_gguf(tmp_path / "in.gguf", {name: stack})
    models.quantize_model(source, output, "q4_k_s", imatrix={name: values.ravel()})
    assert nq.load(output)[name].tobytes() == nq.quantize(stack, "q4_k", values).tobytes()


def test_mismatched_imatrix_is_reported_during_planning(checkpoint_directory):
    imatrices = generate_imatrices(checkpoint_directory)
    del imatrices["blk.1.attn_q.weight"]
    assert models.plan_model(checkpoint_directory, imatrix=imatrices).notes == [
        "the imatrix has no entry for 'blk.1.attn_q.weight'"
    ]
    with pytest.raises(
        ValueError, match=r"no entry for 'blk.1.attn_q.weight', which must have one"
    ):
        models.plan_model(checkpoint_directory, "iq2_xs", imatrix=imatrices)
    with pytest.raises(ValueError, match=rf"(?s){UP}.*10240.*{DOWN}.*blk.1.attn_q"):
        models.plan_model(
            checkpoint_directory, imatrix=imatrices | {UP: np.ones(10240), DOWN: np.ones(256)}
        )
    with pytest.raises(ValueError, match=r"'blk.0-1.attn_k.weight', 'blk.0-1.attn_v.weight': "):
        models.plan_model(checkpoint_directory, imatrix=dict.fromkeys(imatrices, np.ones(32)))
    with pytest.raises(ValueError, match="no entry for any layer"):
        models.plan_model(
            checkpoint_directory, imatrix={"model.layers.0.mlp.up_proj": np.ones(256)}
        )


@pytest.mark.parametrize("recipe", ["iq1_s", "iq2_m", "iq3_xs", "q2_k_s"])
def test_low_bit_recipes_require_an_imatrix(recipe, checkpoint_directory, output):
    source = save_gguf(
        output.with_name("in.gguf"), {"blk.0.attn_q.weight": generate_normal(2, 256)}
    )
    with pytest.raises(ValueError, match="so pass --imatrix: cannot run"):
        models.quantize_model(source, output, recipe)
    with pytest.raises(ValueError, match="--imatrix or --calibration"):
        models.plan_model(checkpoint_directory, recipe, calibrated=True).write(output)
    assert not output.exists()


def test_recipe_that_requires_an_imatrix_generates_calibration_data(checkpoint_directory, output):
    plan = models.quantize_model(checkpoint_directory, output, "q2_k_s", chunks=1)
    assert nq.load(output).metadata["quantize.imatrix.chunks_count"] == 1
    assert plan.tensors[UP].importance.min() > 0
    assert os.listdir(output.parent) == [output.name]


def test_plan_applies_fallbacks_for_unaligned_widths(tmp_path):
    shapes = [(2, 896), (2, 2688), (2, 4544), (2, 100), (33, 256)]
    source = save_gguf(
        tmp_path / "in.gguf", {f"{s[1]}.weight": generate_normal(*s) for s in shapes}
    )
    plan = models.plan_model(source, "q4_k_m")
    assert [t.type for t in plan.tensors.values()] == ["q5_0", "q5_0", "q5_0", "f16", "q4_k"]
    assert {t.wanted for t in plan.fallbacks.values()} == {"q4_k"}
    bits = np.average([5.5, 5.5, 5.5, 16, 4.5], weights=np.prod(shapes, 1))
    assert plan.bits_per_weight == pytest.approx(bits)
    assert (
        models.plan_model(source, tensor_types={"896": "q6_k"}).tensors["896.weight"].type == "q8_0"
    )
    with pytest.raises(ValueError, match=r"4 tensors.*'896.weight' is 896 wide"):
        models.plan_model(source, "q4_k_m", strict=True)


def test_first_matching_override_takes_precedence(checkpoint_directory):
    overrides = {r"blk\.0\.FFN_up": "Q8_0", "ffn_": "bf16", "norm": "q4_0"}
    plan = models.plan_model(checkpoint_directory, tensor_types=overrides)
    names = UP, DOWN, "blk.0.ffn_norm.weight", "blk.0.attn_q.weight"
    assert [plan.tensors[name].type for name in names] == ["q8_0", "bf16", "f32", "q4_k"]
    assert plan.notes == ["no quantizable tensor's name matches norm"]
    for tensor_types, message in (
        ({"(": "q4_0"}, "regular expression"),
        ({f"a{{{2**64}}}": "q4_0"}, "regular expression"),
        ({"up": "q8_k"}, "unknown tensor type"),
    ):
        with pytest.raises(ValueError, match=message):
            models.plan_model(checkpoint_directory, tensor_types=tensor_types)


def test_quantized_tensors_are_copied_or_require_allow_requantize(tmp_path, output):
    first = nq.quantize(generate_normal(4, 256), "q6_k")
    source = save_gguf(tmp_path / "in.gguf", {UP: first}, **{"quantize.imatrix.file": "old"})
    models.quantize_model(source, tmp_path / "same.gguf", "q6_k")
    assert nq.load(tmp_path / "same.gguf")[UP].tobytes() == first.tobytes()
    with pytest.raises(ValueError, match=r"q6_k already.*--allow-requantize"):
        models.quantize_model(source, output, "q4_k_s")
    models.quantize_model(source, output, "q4_k_s", allow_requantize=True)
    assert nq.load(output)[UP].tobytes() == nq.quantize(nq.dequantize(first), "q4_k").tobytes()
    assert "quantize.imatrix.file" not in nq.load(output).metadata


def test_generic_safetensors_keep_their_names(tmp_path, output):
    long_name = "transformer." * 6 + "self_attn.in_proj_weight"
    tensors = {
        long_name: generate_normal(4, 256),
        "odd.weight": generate_normal(4, 100),
        "out_norm.alpha": generate_normal(1, 1, 256).astype(ml_dtypes.bfloat16),
        "conv.weight": generate_normal(4, 4, 3),
        "mask": np.array([0, -np.inf], np.float32),
        "steps": np.array(7),
        "causal": np.tri(32, dtype=bool),
        "pixels": np.array([0, 255], np.uint8),
        "empty": np.zeros((0, 256), np.float32),
    }
    nq.save(tmp_path / "model.safetensors", tensors)
    (tmp_path / "config.json").write_text('{"model_type": "moshi"}')
    models.quantize_model(tmp_path / "model.safetensors", output, "q4_k")
    written = dict(nq.load(output))
    assert written.pop(long_name).tobytes() == nq.quantize(tensors.pop(long_name), "q4_k").tobytes()
    np.testing.assert_equal(written, tensors)
    assert written["out_norm.alpha"].dtype == np.float32

    nq.save(tmp_path / "fp8.safetensors", {"w": np.ones((4, 256), ml_dtypes.float8_e4m3fn)})
    with pytest.raises(ValueError, match="'w' is FP8"):
        models.plan_model(tmp_path / "fp8.safetensors")


@pytest.mark.parametrize(
    ("value", "recipe", "message"),
    [(1e5, "f16", "too large"), (np.nan, "bf16", "not finite"), (np.inf, "q4_k", "not finite")],
)
def test_unrepresentable_weight_is_reported_with_its_position(
    value, recipe, message, tmp_path, monkeypatch
):
    monkeypatch.setattr(quantization_plan, "MAX_PART_WEIGHT_COUNT", 16 * 256)
    weight = generate_normal(40, 256)
    weight[37, 5] = value
    source = save_gguf(tmp_path / "in.gguf", {UP: weight})
    with pytest.raises(ValueError, match=f"{UP}: .* row 37, column 5 is {message}"):
        models.quantize_model(source, tmp_path / "out.gguf", recipe)
    assert os.listdir(tmp_path) == ["in.gguf"]


def test_flushed_blocks_are_counted(tmp_path, output):
    weight = np.concatenate([generate_normal(3, 256, scale=1e-12), generate_normal(1, 256)])
    source = save_gguf(tmp_path / "in.gguf", {UP: weight})
    assert models.quantize_model(source, output).notes[0].startswith("3 blocks were too small")


def test_tensor_that_would_become_zero_is_rejected(tmp_path, output):
    source = save_gguf(tmp_path / "in.gguf", {UP: generate_normal(3, 256, scale=1e-12)})
    with pytest.raises(ValueError, match=f"{UP}: every weight would become 0"):
        models.quantize_model(source, output)
    assert os.listdir(tmp_path) == ["in.gguf"]
    models.quantize_model(source, output, tensor_types={"ffn_up": "f32"})
    np.testing.assert_array_equal(nq.load(output)[UP], nq.load(source)[UP])


@pytest.mark.parametrize("create_link", [None, os.symlink, os.link])
@pytest.mark.parametrize("input_name", ["in.gguf", "imatrix.gguf"])
def test_output_cannot_overwrite_an_input(input_name, create_link, tmp_path):
    source = save_gguf(tmp_path / "in.gguf", {UP: generate_normal(4, 256)})
    nq.save_imatrix(
        imatrix := tmp_path / "imatrix.gguf", {UP: nq.Imatrix(256).update(generate_normal(256))}
    )
    target, before = tmp_path / input_name, (tmp_path / input_name).read_bytes()
    if create_link:
        create_link(target, target := tmp_path / "alias.gguf")
    with pytest.raises(ValueError, match="save under another name"):
        models.quantize_model(source, target, imatrix=imatrix, overwrite=True)
    assert (tmp_path / input_name).read_bytes() == before


def test_output_is_checked_before_the_model_is_opened(tmp_path, output):
    output.write_text("existing")
    for target, error in (
        (output, FileExistsError),
        (tmp_path / "nowhere/out.gguf", FileNotFoundError),
        (tmp_path / "in-00002-of-00002.gguf", ValueError),
        (tmp_path / "model.safetensors", ValueError),
    ):
        with pytest.raises(error, match=rf"{target.name}|nowhere"):
            models.quantize_model(tmp_path / "absent", target)
    assert output.read_text() == "existing"


def test_disk_space_is_checked_before_calibrating(checkpoint_directory, output, monkeypatch):
    usage = shutil.disk_usage(checkpoint_directory)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(OSError, match="but 1,000 are free"):
        models.quantize_model(
            checkpoint_directory,
            output,
            calibration=[generate_text(900)],
            calibration_progress=pytest.fail,
        )


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "full"), KeyboardInterrupt()], ids=repr)
def test_failed_write_preserves_the_existing_file(error, checkpoint_directory, output):
    def interrupt_at_midpoint(completed, total):
        if completed > total / 2:
            raise error

    output.write_text("old")
    with pytest.raises(type(error)):
        models.quantize_model(
            checkpoint_directory, output, overwrite=True, progress=interrupt_at_midpoint
        )
    assert [path.read_text() for path in output.parent.iterdir()] == ["old"]


@pytest.mark.parametrize("recipe", ["q4_k_m", "f16"])
def test_peak_memory_does_not_grow_with_tensor_or_model_size(recipe, tmp_path, output, monkeypatch):
    monkeypatch.setattr(quantization_plan, "MAX_PART_WEIGHT_COUNT", 1 << 16)
    large = np.broadcast_to(generate_normal(1024), (8192, 1024))
    tensors = {f"blk.{i}.ffn_up.weight": large[: 256 if i else None] for i in range(32)}
    source = save_gguf(tmp_path / "in.gguf", tensors)
    peak_bytes = measure_peak_memory(
        lambda: models.quantize_model(source, output, recipe, overwrite=True)
    )
    assert peak_bytes < 1 << 20  # the large tensor takes 4.7 MB as q4_k


def test_float32_keeps_masks_but_rejects_overflow(tmp_path):
    source, output = tmp_path / "own.safetensors", tmp_path / "out.gguf"
    nq.save(source, {"w": np.ones((2, 32)), "mask": np.array([0, -np.inf])})
    models.quantize_model(source, output, "q8_0")
    assert nq.load(output)["mask"].tolist() == [0, -np.inf]
    nq.save(source := tmp_path / "huge.safetensors", {"w": np.full((2, 32), -1e300)})
    with pytest.raises(ValueError, match="too large for float32"):
        models.quantize_model(source, tmp_path / "huge.gguf", "f32")
    with pytest.raises(ValueError, match="use --tensor-type"):
        models.plan_model(source, output_tensor_type="q8_0")


def test_unsupported_checkpoint_keeps_source_names(tmp_path):
    checkpoint_directory = save_checkpoint(
        tmp_path, architectures=["LlamaForSequenceClassification"]
    )
    with pytest.raises(ValueError, match="or its safetensors file"):
        models.plan_model(checkpoint_directory)
    assert (
        "model.norm.weight" in models.plan_model(checkpoint_directory / "model.safetensors").tensors
    )
