"""The best effort, size budgets and synthetic calibration data."""

import itertools
import math
import os
import re

import numpy as np
import pytest

import nq
from nq import models
from nq.arrays.error_feedback import compute_feedback_plans
from nq.models.calibration.imatrix_collection import compute_imatrices, select_calibration_chunks
from nq.models.calibration.reconstruction import reconstruct_model
from nq.models.calibration.row_feedback import plan_row_feedback
from nq.models.calibration.sensitivity import SKIPPED_PREFIX_FRACTION, estimate_sensitivities
from nq.models.calibration.smoothing import compute_smoothing_scales, fold_scales
from nq.models.calibration.synthetic_data import (
    generate_calibration_chunks,
    quantize_for_generation,
)
from nq.models.graph.backpropagation import backpropagate_block
from nq.models.inference.decoder import Decoder
from nq.models.planning import knapsack
from tests.models.llama_cpp_reference import compute_llama_cpp_logits
from tests.models.tiny_models import build_gguf_model, generate_text, save_gguf_model
from tests.support import generate_normal, measure_peak_memory

TEXTS, HELD_OUT = [generate_text(3000), generate_text(40, seed=2)], [generate_text(1500, seed=1)]
SHORT_CONTEXT = {"context_length": 64}


@pytest.fixture(autouse=True)
def limit_work(monkeypatch, set_threads):
    """Each format takes seconds to compile, and BLAS threads are slow under parallel tests."""
    monkeypatch.setattr(knapsack, "CANDIDATE_TYPES", ("q4_0", "q4_k", "q8_0"))
    set_threads(1)


@pytest.fixture
def source(tmp_path):
    return save_gguf_model(tmp_path / "in.gguf", settings=SHORT_CONTEXT)


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.gguf"


def measure_divergence(path, source, texts=HELD_OUT):
    return models.evaluate([path], texts, reference=source)[0][0].kl_divergence


def quantize_best(source, output, *recipe, **options):
    options = {"calibration": TEXTS, "effort": "best", "overwrite": True} | options
    return models.quantize_model(source, output, *recipe, **options)


def interrupt_halfway(completed, total):
    if completed > total / 2:
        raise KeyboardInterrupt


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3"])
def test_gradients_match_finite_differences(architecture, tmp_path):
    block = Decoder(save_gguf_model(tmp_path / "in.gguf", architecture=architecture)).block(0)
    x, direction, grad_output = (
        generate_normal(2, 70, 64, seed=seed, scale=1) for seed in range(3)
    )
    weight_gradients = {}
    gradient = backpropagate_block(
        block,
        x,
        grad_output,
        lambda part, x, g, _: weight_gradients.update({part: np.einsum("sto,sti->oi", g, x)}),
    )

    def compute_central_difference(run_perturbed):
        return ((run_perturbed(0.02) - run_perturbed(-0.02)) * grad_output).sum() / 0.04

    def run_with_perturbed_weight(part, perturbation, step):
        layer = block.linears[part]
        block.linears[part] = nq.Linear(layer.weight + step * perturbation, layer.bias)
        y, block.linears[part] = block(x), layer
        return y

    expected = compute_central_difference(lambda step: block(x + step * direction))
    assert abs((gradient * direction).sum() - expected) < 0.02 * np.linalg.norm(gradient)
    assert weight_gradients.keys() == block.linears.keys()
    for part, grad_weight in weight_gradients.items():
        perturbation = grad_weight / np.linalg.norm(grad_weight)
        expected = compute_central_difference(
            lambda step, p=part, c=perturbation: run_with_perturbed_weight(p, c, step)
        )
        assert np.linalg.norm(grad_weight) == pytest.approx(expected, rel=0.01), part


@pytest.mark.parametrize("tied", [False, True])
def test_sensitivity_predicts_each_tensors_divergence(tied, tmp_path, output):
    source = save_gguf_model(tmp_path / "in.gguf", settings=SHORT_CONTEXT, tied=tied)
    decoder = Decoder(source)
    batch = np.array(select_calibration_chunks(decoder, HELD_OUT))
    reference = compute_log_softmax(decoder(batch))
    sensitivities = dict(
        estimate_sensitivities(decoder, [batch], nq.Imatrix, tmp_path, lambda _: None)
    )
    assert set(sensitivities) == {name for name, w in decoder.weights.items() if w.ndim == 2}
    for name, sensitivity in sensitivities.items():
        weight = np.asarray(decoder.weights[name])
        rounded = nq.dequantize(nq.quantize(weight, "q4_0"))
        nq.save(
            output, {**decoder.weights, name: rounded}, decoder.weights.metadata, overwrite=True
        )
        actual = compute_divergence_after_prefix(reference, Decoder(output)(batch))
        assert 0.6 < sensitivity.estimate_losses(weight, ["q4_0"], False)[0] / actual < 1.4, name


def test_losses_do_not_depend_on_reading_row_feedback(source, tmp_path):
    decoder, name = Decoder(source), "blk.0.ffn_down.weight"
    batches = [np.array(select_calibration_chunks(decoder, HELD_OUT, 4))]
    weight = np.asarray(decoder.weights[name])
    without_feedback, with_feedback = (
        dict(
            estimate_sensitivities(
                decoder, batches, nq.Imatrix, tmp_path, lambda _: None, use_row_feedback
            )
        )[name]
        for use_row_feedback in (False, True)
    )
    assert not without_feedback.has_row_feedback
    expected = with_feedback.estimate_losses(weight, ["q4_0"], True)
    assert expected < without_feedback.estimate_losses(weight, ["q4_0"], True)
    assert len(with_feedback.row_feedback.order) == len(weight)
    assert with_feedback.estimate_losses(weight, ["q4_0"], True) == expected


def test_sensitivity_predicts_activation_rounding_loss(tmp_path, output):
    tensors, _ = build_gguf_model(settings=SHORT_CONTEXT, hidden_size=256)
    tensors["output_norm.weight"][5] *= 100
    tensors["output.weight"][:, 5] = 0
    decoder = Decoder(
        save_gguf_model(
            tmp_path / "in.gguf", settings=SHORT_CONTEXT, hidden_size=256, tensors=tensors
        )
    )
    batch, types = np.array(select_calibration_chunks(decoder, HELD_OUT)), ["q8_0", "q4_k"]
    sensitivities = dict(
        estimate_sensitivities(decoder, [batch], nq.Imatrix, tmp_path, lambda _: None)
    )
    losses = sensitivities["output.weight"].estimate_losses(tensors["output.weight"], types, False)
    reference = compute_log_softmax(compute_llama_cpp_logits(tmp_path / "in.gguf", batch))
    imatrix = sensitivities["output.weight"].input_moments.imatrix()
    for tensor_type, loss in zip(types, losses, strict=True):
        head = {"output.weight": nq.quantize(tensors["output.weight"], tensor_type, imatrix)}
        nq.save(output, tensors | head, decoder.weights.metadata, overwrite=True)
        actual = compute_divergence_after_prefix(reference, compute_llama_cpp_logits(output, batch))
        assert 0.6 < loss / actual < 1.4, tensor_type


def compute_divergence_after_prefix(reference, logits):
    first = int(SKIPPED_PREFIX_FRACTION * reference.shape[1])
    return (np.exp(reference) * (reference - compute_log_softmax(logits)))[:, first:].sum()


def compute_log_softmax(logits):
    return logits - np.log(np.exp(logits, dtype=float).sum(-1, keepdims=True))


@pytest.mark.parametrize("options", [{}, {"tied": True, "architecture": "qwen2"}], ids=str)
def test_best_effort_has_lower_divergence_with_the_same_types(options, tmp_path, output):
    source = save_gguf_model(tmp_path / "in.gguf", settings=SHORT_CONTEXT, **options)
    fast = tmp_path / "fast.gguf"
    steps = []
    plan = quantize_best(
        source, output, "q4_0", pure=True, progress=lambda *step: steps.append(step)
    )
    models.quantize_model(source, fast, "q4_0", pure=True, calibration=TEXTS)
    assert models.inspect_file(output)["tensors"] == models.inspect_file(fast)["tensors"]
    assert measure_divergence(output, source) < 0.75 * measure_divergence(fast, source)
    assert (plan.size, steps[-1][0]) == (output.stat().st_size, steps[-1][1])
    assert sorted(os.listdir(tmp_path)) == ["fast.gguf", "in.gguf", "out.gguf"]


def test_reconstruction_compensates_for_error_in_an_earlier_layer(source, output):
    decoder = Decoder(source)
    tensors, first = dict(decoder.weights), "blk.0.attn_v.weight"
    perturbed = tensors[first] + generate_normal(*tensors[first].shape, scale=0.05)

    def quantize_tensor(name, correct_weight):
        tensors[name] = perturbed if name == first else correct_weight()[0]
        return tensors[name]

    nq.save(output, tensors | {first: perturbed}, decoder.weights.metadata)
    before = measure_divergence(output, source)
    batch = np.array(select_calibration_chunks(decoder, TEXTS[:1]))
    reconstruct_model(decoder, decoder.embed, [batch], quantize_tensor)
    nq.save(output, tensors, decoder.weights.metadata, overwrite=True)
    assert measure_divergence(output, source) < 0.6 * before


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3"])
def test_smoothing_preserves_logits(architecture, tmp_path):
    decoder = Decoder(
        save_gguf_model(tmp_path / "in.gguf", architecture=architecture, settings=SHORT_CONTEXT)
    )
    chunks = select_calibration_chunks(decoder, TEXTS[:1], 2)
    all_scales = list(compute_smoothing_scales(decoder, compute_imatrices(decoder, chunks, None)))
    amplified_scales = [
        scales._replace(
            output_scales=scales.output_scales**8, column_scales=scales.column_scales**8
        )
        for scales in all_scales
    ]
    float_name = "blk.1.ffn_up.weight"
    model = fold_scales(decoder.weights, amplified_scales, set(decoder.weights) - {float_name})
    np.testing.assert_allclose(Decoder(model)(chunks), decoder(chunks), atol=0.03)
    for name in float_name, "blk.1.ffn_norm.weight", "blk.1.ffn_down.weight":
        np.testing.assert_array_equal(model[name], decoder.weights[name])
    for name in "blk.0.ffn_down.weight", "blk.1.attn_output.weight", "output_norm.weight":
        assert abs(model[name] / decoder.weights[name] - 1).max() > 0.2


def test_smoothing_reduces_divergence_from_an_outlier_channel(tmp_path, output):
    tensors, _ = build_gguf_model(settings=SHORT_CONTEXT)
    for part in "attn_norm", "attn_q", "attn_k", "attn_v":
        tensors[f"blk.0.{part}.weight"][..., 5] *= 100 if "norm" in part else 0.01
    source = save_gguf_model(tmp_path / "in.gguf", settings=SHORT_CONTEXT, tensors=tensors)
    quantize_best(source, output, "q8_0", chunks=8)
    quantize_best(
        source, unsmoothed := tmp_path / "unsmoothed.gguf", "q8_0", chunks=8, rescale=False
    )
    batch = np.array(select_calibration_chunks(Decoder(source), HELD_OUT, 16))
    reference, *logits = (
        compute_llama_cpp_logits(path, batch) for path in (source, output, unsmoothed)
    )
    with_smoothing, without_smoothing = (
        compute_divergence_after_prefix(compute_log_softmax(reference), x) for x in logits
    )
    assert with_smoothing < 0.2 * without_smoothing


def test_row_feedback_reduces_error_by_the_predicted_ratio():
    latent, weight = generate_normal(8, 250, seed=3, scale=1), generate_normal(250, 64)
    calibration, held_out = (
        generate_normal(4000, 8, seed=seed, scale=1) @ latent
        + generate_normal(4000, 250, seed=seed + 2, scale=2)
        for seed in (4, 5)
    )
    feedback, loss_fractions = plan_row_feedback(nq.Covariance(250).update(calibration))
    inputs, q4_0 = nq.Covariance(64).update(generate_normal(4000, 64, seed=1)), nq.formats["q4_0"]
    pair = (
        feedback.quantize(weight, q4_0, list(compute_feedback_plans(inputs, q4_0))),
        nq.quantize(weight, "q4_0", covariance=inputs),
    )
    error_ratio = np.divide(
        *(np.square(held_out @ (nq.dequantize(w) - weight)).sum() for w in pair)
    )
    assert error_ratio < 0.55
    assert np.average(loss_fractions, weights=np.square(calibration).sum(0)) == pytest.approx(
        error_ratio, rel=0.15
    )


def test_shuffled_chunks_cover_the_text_and_the_limit_counts_tokens(source):
    decoder = Decoder(source)
    text = "the a " * 4000 + "7 42 " * 4000
    first, shuffled = (
        select_calibration_chunks(decoder, [text], 64, shuffle) for shuffle in (False, True)
    )
    assert len(np.unique(first)) < len(np.unique(shuffled))
    short = select_calibration_chunks(decoder, ["the other a of 7"] * 100, 2)
    assert 128 - len(short[0]) < sum(map(len, short)) <= 128


def test_cached_tensors_hold_no_files_open(tmp_path, output):
    resource = pytest.importorskip("resource")
    source = save_gguf_model(tmp_path / "in.gguf", block_count=6)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    quantize_best(source, output, "q8_0", chunks=1)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 30, limits[1]))
    try:
        assert quantize_best(source, output, "q8_0", chunks=1).size == output.stat().st_size
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_nan_weight_is_reported_and_large_weight_gets_a_representable_type(tmp_path, output):
    name = "blk.1.ffn_up.weight"
    weight = build_gguf_model()[0][name]
    weight[70, 3] = np.nan
    with pytest.raises(ValueError, match=f"{name}: weight nan at row 70, column 3"):
        quantize_best(save_gguf_model(tmp_path / "nan.gguf", tensors={name: weight}), output, bpw=6)
    weight[70, 3] = 3e6
    plan = quantize_best(
        save_gguf_model(tmp_path / "huge.gguf", tensors={name: weight}), None, bpw=6, effort="fast"
    )
    assert plan.tensors[name].type == "q8_0"


def test_best_effort_handles_a_zero_layer_and_few_tokens(tmp_path, output):
    zero_tensors = {"blk.0.ffn_up.weight": np.zeros((128, 64), np.float32)}
    source = save_gguf_model(tmp_path / "in.gguf", settings=SHORT_CONTEXT, tensors=zero_tensors)
    quantize_best(source, output, bpw=6, calibration=["the other a of"])
    models.quantize_model(source, uncalibrated := tmp_path / "uncalibrated.gguf", "q4_0", pure=True)
    assert measure_divergence(output, source) < measure_divergence(uncalibrated, source)


@pytest.mark.parametrize("calibration", [TEXTS, None], ids=["provided", "synthetic"])
def test_interrupted_run_resumes_to_the_same_bytes(calibration, source, output):
    options = {"bpw": 6, "calibration": calibration, "chunks": 8}
    quantize_best(source, output, **options)
    expected = output.read_bytes()
    output.unlink()
    with pytest.raises(KeyboardInterrupt):
        quantize_best(source, output, progress=interrupt_halfway, **options)
    resume_directory = output.with_name("out.gguf.resume")
    inodes = {path: path.stat().st_ino for path in resume_directory.iterdir()}
    assert (len(inodes) > 5, output.exists()) == (True, False)
    (resume_directory / "notes.txt").write_text("mine")

    def assert_files_unchanged(completed, total):
        assert {path: path.stat().st_ino for path in inodes} == inodes

    quantize_best(
        source, output, progress=assert_files_unchanged, calibration_progress=pytest.fail, **options
    )
    assert (output.read_bytes(), os.listdir(resume_directory)) == (expected, ["notes.txt"])


@pytest.mark.parametrize("change", ["weight", "text", "bpw", "override"])
def test_changed_inputs_invalidate_the_resume_cache(change, source, output, tmp_path):
    changes = {
        "text": {"calibration": HELD_OUT},
        "bpw": {"bpw": 7},
        "override": {"tensor_types": {"blk.0": "f16"}, "bpw": 12},
    }
    options = {"bpw": 6, "chunks": 4}
    with pytest.raises(KeyboardInterrupt):
        quantize_best(source, output, progress=interrupt_halfway, **options)
    if change == "weight":  # in place, with the same size and time
        tensors, metadata = build_gguf_model(settings=SHORT_CONTEXT)
        tensors["blk.0.attn_q.weight"][3, 5] = 1
        nq.save(other := tmp_path / "other.gguf", tensors, metadata)
        os.utime(other, ns=(source.stat().st_mtime_ns,) * 2)
        other.replace(source)
    options |= changes.get(change, {})
    quantize_best(source, output, **options)
    quantize_best(source, uncached_output := tmp_path / "fresh.gguf", **options)
    assert output.read_bytes() == uncached_output.read_bytes()


@pytest.mark.parametrize("effort", ["fast", "best"])
def test_output_fills_the_size_budget_without_exceeding_it(effort, source, output):
    with pytest.raises(ValueError, match="smallest possible") as error_info:
        quantize_best(source, output, size="1kB", effort=effort, calibration_progress=pytest.fail)
    min_size = int(re.search(r"(\d+) bytes", str(error_info.value))[1])
    with pytest.raises(ValueError, match="smallest possible"):
        quantize_best(source, output, size=min_size - 1, effort=effort)
    divergences = []
    for size in (min_size, min_size + 30_000, min_size + 60_000):
        quantize_best(source, output, size=size, effort=effort)
        assert size - 2048 < output.stat().st_size <= size  # the smallest increment is 1024 bytes
        divergences.append(measure_divergence(output, source))
    assert divergences == sorted(divergences, reverse=True)
    quantize_best(source, output, size="1GB", effort=effort)
    assert measure_divergence(output, source) == 0


def test_sensitive_tensors_get_more_bits_and_llama_cpp_runs_the_file(tmp_path, output):
    attenuated = {f"blk.0.{part}.weight": 1e-3 for part in ("attn_output", "ffn_down")}
    attenuated = {name: scale * build_gguf_model()[0][name] for name, scale in attenuated.items()}
    source = save_gguf_model(tmp_path / "in.gguf", tensors=attenuated)
    plan = quantize_best(source, output, bpw=7.6, tensor_types={"blk.1.attn_k": "f16"}, chunks=4)
    assert 7.5 < models.inspect_file(output)["bits_per_weight"] <= 7.6
    types = {name: tensor.type for name, tensor in plan.tensors.items() if len(tensor.shape) == 2}
    assert {types[name] for name in types if name.startswith("blk.0")} == {"q4_0"}
    assert types.pop("blk.1.attn_k.weight") == "f16"
    assert {types[name] for name in types if not name.startswith("blk.0")} == {"q8_0"}
    tokens = np.array(select_calibration_chunks(Decoder(source), HELD_OUT, 1))[:, :64]
    np.testing.assert_allclose(
        compute_llama_cpp_logits(output, tokens), Decoder(source)(tokens), atol=0.5
    )


def test_requantizing_requires_the_flag_and_flushed_blocks_are_counted(tmp_path, output):
    source = save_gguf_model(tmp_path / "in.gguf", "q8_0", settings=SHORT_CONTEXT)
    with pytest.raises(ValueError, match="allow-requantize"):
        quantize_best(source, output, bpw=6)
    quantize_best(source, output, bpw=6, allow_requantize=True, chunks=4)
    assert 5.9 < models.inspect_file(output)["bits_per_weight"] <= 6
    quantize_best(source, output, size="1GB", allow_requantize=True, chunks=1)
    assert measure_divergence(output, source) == 0
    name = "blk.0.ffn_gate.weight"
    tiny_tensors = {name: generate_normal(128, 64, scale=1e-12)}
    source = save_gguf_model(tmp_path / "zeroed.gguf", tensors=tiny_tensors)
    with pytest.raises(ValueError, match=f"{name}: every weight would become 0"):
        quantize_best(source, output, "q4_0", pure=True, chunks=1)
    tiny_tensors[name][64:] = generate_normal(64, 64)
    source = save_gguf_model(tmp_path / "tiny.gguf", tensors=tiny_tensors)
    plan = quantize_best(source, output, "q4_0", pure=True, chunks=1, rescale=False)
    assert plan.notes == ["128 blocks were too small for any scale, and became zero"]


def test_knapsack_matches_exhaustive_search(source):
    free_pattern = "blk.0.(attn_q|attn_k|ffn_up|ffn_down)|output.weight$"

    def build_plan(types):
        return models.plan_model(
            source, "f32", tensor_types=types | {f"^(?!{free_pattern})": "q4_0"}
        )

    budget = knapsack.Budget(build_plan, None, 9)
    names, rng = list(budget.candidates), np.random.default_rng(0)
    losses = {name: np.sort(rng.random(3))[::-1] for name in names}
    types_by_loss = {}
    for indices in itertools.product(range(3), repeat=len(names)):
        selection = dict(zip(names, indices, strict=True))
        types = {name: list(budget.candidates[name])[i] for name, i in selection.items()}
        if build_plan({f"^{k}": v for k, v in types.items()}).bits_per_weight <= 9:
            types_by_loss[sum(losses[name][i] for name, i in selection.items())] = types
    assert 1 < len(types_by_loss) < 3 ** len(names)
    assert budget.choose_types(losses) == types_by_loss[min(types_by_loss)]


def test_parse_size_uses_decimal_units():
    sizes = "900MB", " 1.1 gb", "8.2M", ".5kB", "77", 77
    expected = [900_000_000, 1_100_000_000, 8_200_000, 500, 77, 77]
    assert list(map(knapsack.parse_size, sizes)) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": "900MiB"}, "decimal unit"),
        ({"size": -5}, "decimal unit"),
        ({"bpw": math.nan}, "positive"),
        ({"bpw": 4, "size": "1GB"}, "only one"),
        ({"bpw": 4, "recipe": "q4_0"}, "only one"),
        ({"effort": "most"}, "'fast' or 'best'"),
        ({"effort": "best", "imatrix": {}}, "more than an imatrix"),
    ],
)
def test_invalid_options_are_rejected_before_the_model_is_read(options, message, output):
    with pytest.raises(ValueError, match=message):
        models.quantize_model(output.with_name("absent"), output, **options)


@pytest.mark.parametrize("pre_tokenizer", [None, "smollm"])
def test_synthetic_data_is_deterministic_and_diverse(pre_tokenizer, tmp_path):
    decoder = Decoder(save_gguf_model(tmp_path / "in.gguf", pre_tokenizer=pre_tokenizer))
    chunks = generate_calibration_chunks(decoder.weights, 3)
    assert chunks.shape == (3, 512)
    np.testing.assert_array_equal(chunks, generate_calibration_chunks(decoder.weights, 3))
    assert len(np.unique(chunks)) > decoder.vocabulary_size / 2
    tokenizer = models.Tokenizer(decoder.weights.metadata)
    text = tokenizer.decode(chunks.ravel().tolist())
    assert "import os" in text
    assert "user\nHow do vaccines work?" in text
    assert (chunks[:, 0] == 1).all() == (pre_tokenizer is None)


def test_generation_model_is_accurate_and_within_its_byte_limit(tmp_path, monkeypatch):
    model, tokens = nq.load(save_gguf_model(tmp_path / "in.gguf")), np.arange(20)[None]
    reference = Decoder(model)(tokens)

    def count_quantized_bytes():
        generator_model = quantize_for_generation(model)
        assert abs(Decoder(generator_model)(tokens) - reference).max() < 0.05 * abs(reference).max()
        return sum(w.nbytes for w in generator_model.values() if isinstance(w, nq.QArray))

    full_size = count_quantized_bytes()
    monkeypatch.setattr("nq.models.calibration.synthetic_data.MAX_QUANTIZED_BYTES", full_size - 1)
    assert 0 < count_quantized_bytes() < full_size


def test_peak_memory_does_not_grow_with_block_count(tmp_path, output):
    def measure_peak(block_count):
        source = save_gguf_model(
            tmp_path / f"{block_count}.gguf",
            block_count=block_count,
            hidden_size=128,
            settings=SHORT_CONTEXT,
        )
        return measure_peak_memory(lambda: quantize_best(source, output, "q8_0", chunks=4))

    assert measure_peak(5) < measure_peak(2) + 600_000  # the size of one block's weights
