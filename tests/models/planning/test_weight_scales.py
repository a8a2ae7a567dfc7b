"""The scales that a best-effort file records, and the adapters and imatrices that need them."""

import gguf
import numpy as np
import pytest

import nq
from nq import models
from nq.arrays.dequantization import to_float32
from nq.cli.main import main
from tests.models.llama_cpp_reference import compute_llama_cpp_logits
from tests.models.tiny_models import build_gguf_model, generate_text, save_gguf_model
from tests.support import generate_normal

TEXTS, OTHER_TEXTS = [generate_text(600)], ["the other 42 of 中文 = (x) " * 40]
OPTIONS = {"architecture": "qwen2", "settings": {"context_length": 64}}  # biases and shared heads
TOKENS = np.arange(10, 74)[None]


def quantize_best(source, output, **options):
    return models.quantize_model(
        source, output, "q8_0", effort="best", calibration=TEXTS, pure=True, **options
    )


def apply_scales(tensors, scales):
    rescaled = dict(tensors)
    for name, (rows, columns) in scales.items():
        values = tensors[name]
        rescaled[name] = rows[:, None] * values * columns if values.ndim == 2 else rows * values
    return rescaled


def get_quantized_path(float_path):
    return float_path.with_suffix(".q8_0.gguf")


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.fixture(scope="module")
def generations(tmp_path_factory):
    """Paths of a float model with unequal channel scales, after 0, 1 and 2 rescaling passes."""
    directory, (tensors, _) = tmp_path_factory.mktemp("rescaling"), build_gguf_model(**OPTIONS)
    for seed, name in enumerate(tensors):
        if "norm" in name or "attn_v.weight" in name:
            tensors[name] = (
                tensors[name].T * np.exp(generate_normal(len(tensors[name]), seed=seed, scale=0.7))
            ).T
    paths = [save_gguf_model(directory / "0.gguf", tensors=tensors, **OPTIONS)]
    for index in (1, 2):
        paths.append(directory / f"{index}.gguf")
        quantize_best(paths[-2], quantized := get_quantized_path(paths[-1]))
        # Not the dequantized weights, which lie on the grid and would not be rescaled again.
        rescaled = apply_scales(tensors, models.read_weight_scales(quantized))
        nq.save(paths[-1], rescaled, nq.load(quantized).metadata)
    return paths


@pytest.mark.parametrize("generation", [1, 2])
def test_recorded_scales_map_original_tensors_to_rescaled_ones(generation, generations):
    previous, expected = map(nq.load, generations[generation - 1 : generation + 1])
    quantized = nq.load(get_quantized_path(generations[generation]))
    for name in "output.weight", "blk.1.attn_v.bias", "blk.0.attn_output.weight":
        assert compute_relative_error(expected[name], previous[name]) > 0.03, name
    for name, values in expected.items():
        tolerance = 0.03 if values.ndim == 2 else 1e-6
        assert compute_relative_error(to_float32(quantized[name]), values) < tolerance, name


def test_rescaled_adapter_has_the_original_effect(generations, tmp_path):
    def run_adapted(path, scales):
        weights = nq.load(path)
        tensors = dict(weights)
        for seed, name in enumerate(name for name in weights if weights[name].ndim == 2):
            row_count, column_count = weights[name].shape
            a, b = (
                generate_normal(4, column_count, seed=seed),
                generate_normal(row_count, 4, seed=seed + 50, scale=1),
            )
            rows, columns = scales.get(name, (np.ones(1, np.float32), 1))
            tensors[name] = tensors[name] + (rows[:, None] * b) @ (a * columns)
        nq.save(tmp_path / "adapted.gguf", tensors, weights.metadata, overwrite=True)
        return models.Decoder(tmp_path / "adapted.gguf")(TOKENS)

    expected = run_adapted(generations[0], {})
    scales = models.read_weight_scales(generations[1])
    assert compute_relative_error(run_adapted(generations[1], scales), expected) < 1e-3
    assert compute_relative_error(run_adapted(generations[1], {}), expected) > 0.2


@pytest.mark.parametrize("collected_on", [0, 1, 2])
@pytest.mark.parametrize("suffix", [".gguf", ".dat"])
def test_imatrix_of_any_generation_is_rescaled_exactly_once(
    collected_on, suffix, generations, tmp_path
):
    entries = models.collect_imatrix(generations[collected_on], OTHER_TEXTS)
    nq.save_imatrix(path := tmp_path / f"imatrix{suffix}", entries)
    plan = models.plan_model(generations[2], "q4_0", pure=True, imatrix=path)
    assert any("imatrix predates" in note for note in plan.notes) == (collected_on < 2)
    for name, expected in models.collect_imatrix(generations[2], OTHER_TEXTS).items():
        np.testing.assert_allclose(plan.tensors[name].importance, expected.values(), 0.01, 0, name)


def test_converting_a_rescaled_file_keeps_its_scales(generations, tmp_path):
    plan = models.quantize_model(generations[2], output := tmp_path / "out.gguf", "f16")
    assert any("LoRA" in note for note in plan.notes)
    np.testing.assert_equal(*map(models.read_weight_scales, (output, generations[2])))


def test_imatrix_with_a_common_factor_is_recognized(generations):
    entries = models.collect_imatrix(generations[1], OTHER_TEXTS)
    sums = {name: entry.sums for name, entry in entries.items()}
    plan = models.plan_model(generations[1], "q4_0", pure=True, imatrix=sums)
    for name, expected in sums.items():
        np.testing.assert_array_equal(plan.tensors[name].importance, expected)


def test_other_readers_load_the_scales(generations):
    path = get_quantized_path(generations[1])
    fields = gguf.GGUFReader(path).fields
    rows, lengths, exponents = (
        fields[f"nq.rescale.v1.0.{key}"].contents() for key in ("rows", "lengths", "exponents")
    )
    assert (rows[-1], sum(lengths)) == ("output_norm.weight", len(exponents))
    original, rescaled = (nq.load(each)["output_norm.weight"] for each in (generations[0], path))
    np.testing.assert_allclose(original / rescaled, 2 ** (np.array(exponents[-64:]) / 16), 1e-6)
    expected = models.Decoder(generations[0])(TOKENS)
    assert compute_relative_error(compute_llama_cpp_logits(path, TOKENS), expected) < 0.1


@pytest.mark.parametrize("rescale", [True, False])
def test_summary_and_dry_run_reflect_rescaling(rescale, generations, tmp_path, capsys):
    (text := tmp_path / "text.txt").write_text(TEXTS[0], "utf-8")
    command = ["quantize", str(generations[0]), "--type", "q8_0", "--effort", "best"]
    command += ["--calibration", str(text), *["--no-rescale"] * (not rescale)]
    main([*command, "-o", str(output := tmp_path / "out.gguf")])
    assert ("LoRA" in capsys.readouterr().out) == rescale
    main([*command, "--dry-run"])
    assert f"{output.stat().st_size:,} bytes" in capsys.readouterr().out
    assert bool(models.read_weight_scales(output)) == rescale
    original, result = nq.load(generations[0]), nq.load(output)
    errors = [compute_relative_error(to_float32(result[k]), original[k]) for k in original]
    assert (max(errors) > 0.03) == rescale


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"nq.rescale.v2.0.rows": ["x"]}, "newer nq"),
        ({"nq.rescale.v1.0.exponents": "x"}, "corrupt"),
        ({"nq.rescale.v1.0.exponents": np.zeros(3, np.int8)}, "3 scales for 'blk.0.attn_norm"),
    ],
)
def test_corrupt_scales_are_rejected(change, message, generations, tmp_path):
    weights = nq.load(generations[1])
    nq.save(path := tmp_path / "changed.gguf", weights, weights.metadata | change)
    with pytest.raises(nq.FileFormatError, match=message):
        models.read_weight_scales(path)
