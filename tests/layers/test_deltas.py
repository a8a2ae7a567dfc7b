"""`add_delta` and `merge_delta`, for dense and quantized weights."""

import pickle
from types import SimpleNamespace

import numpy as np
import pytest

import nq
from tests.support import WEIGHT_CONVERTERS, generate_normal

WEIGHT_TYPES = WEIGHT_CONVERTERS | {"float16": lambda weight: weight.astype(np.float16)}
X, INDICES = generate_normal(3, 64, seed=5, scale=1), np.array([[1], [0], [1]])


@pytest.fixture(params=WEIGHT_TYPES)
def make_weight(request):
    return lambda *shape: WEIGHT_TYPES[request.param](generate_normal(*shape))


def assert_output_change(changed, original, expected, *inputs, **options):
    change = changed(*inputs, **options) - original(*inputs, **options)
    assert np.linalg.norm(change - expected) < 0.01 * np.linalg.norm(expected)


@pytest.mark.parametrize("scale", [2e-6, 2e-4, 2e-2, 2])
def test_output_changes_by_delta(make_weight, scale):
    delta = generate_normal(2, 6, 64, seed=1, scale=scale)
    linear, experts = (
        nq.Linear(make_weight(6, 64), generate_normal(6)),
        nq.Linear(make_weight(2, 6, 64)),
    )
    table = nq.Embedding(make_weight(6, 64))
    assert_output_change(linear.add_delta(delta[0]), linear, X @ delta[0].T, X, act="float32")
    expected = (delta[INDICES] @ X[:, None, :, None])[..., 0]
    assert_output_change(experts.add_delta(delta), experts, expected, X, INDICES, act="float32")
    assert_output_change(table.add_delta(delta[0]), table, delta[0, INDICES], INDICES)
    assert_output_change(table.add_delta(delta[0]), table, delta[0, 2], 2)
    changed = linear.add_delta(delta[0])
    assert (changed.format and changed.format.name) == (linear.format and linear.format.name)
    assert changed.dtype == linear.dtype
    change = changed.dequantize() - linear.dequantize().astype(np.float64)
    np.testing.assert_allclose(change, delta[0], rtol=1e-6, atol=2e-8)


def test_small_delta_is_not_lost_in_activation_rounding():
    layer, delta = (
        nq.Linear(generate_normal(6, 64)).quantize("q4_0"),
        generate_normal(6, 64, seed=1, scale=2e-6),
    )
    assert_output_change(layer.add_delta(delta), layer, X @ delta.T, X)


def test_zero_delta_changes_nothing(make_weight):
    layer = nq.Linear(make_weight(6, 64))
    assert layer.add_delta(np.zeros((6, 64))) is layer


@pytest.mark.parametrize("weight_type", ["bfloat16", "q4_0", "int8"])
def test_delta_survives_every_layer_operation(weight_type, tmp_path):
    def save_and_load(layer, suffix):
        nq.save(path := tmp_path / f"{id(layer)}{suffix}", layer.tensors("up"))
        return nq.Linear.from_weights(nq.load(path).scope("up"))

    layer, delta = (
        nq.Linear(WEIGHT_CONVERTERS[weight_type](generate_normal(6, 64))),
        generate_normal(6, 64, seed=1, scale=4e-6),
    )
    changed, expected = layer.add_delta(delta / 2).add_delta(delta / 2), X @ delta.T
    for operation in (
        lambda source: save_and_load(source, ".gguf"),
        lambda source: save_and_load(source, ".safetensors"),
        lambda source: save_and_load(source, ".uqff"),
        lambda source: pickle.loads(pickle.dumps(source)),
        lambda source: source.quantize("q8_0"),
        lambda source: nq.quantize_layers({"up": source}, "q8_0")["up"],
        lambda source: source.shard(None, "replicated"),
    ):
        assert_output_change(operation(changed), operation(layer), expected, X, act="float32")
    communicator = SimpleNamespace(rank=1, size=2)
    np.testing.assert_array_equal(changed.shard(communicator, "column").delta, delta[3:])
    np.testing.assert_array_equal(changed.shard(communicator, "row").delta, delta[:, 32:])
    assert changed.add_delta(-delta).delta is None


def test_later_writes_to_arguments_have_no_effect():
    weight, delta = (
        generate_normal(6, 64).astype("bfloat16"),
        generate_normal(6, 64, seed=1, scale=1e-6),
    )
    layer = nq.Linear(weight).add_delta(delta)
    expected = layer(X)
    weight[...] = delta[...] = 1
    np.testing.assert_array_equal(layer(X), expected)
    assert not layer.delta.flags.writeable


def test_out_may_overlap_input():
    layer = (
        nq.Linear(generate_normal(64, 64))
        .quantize("q4_0")
        .add_delta(generate_normal(64, 64, scale=1e-3))
    )
    x = X.copy()
    np.testing.assert_array_equal(layer(x, out=x), layer(X))


def test_merge_delta_rounds_sum_into_format():
    layer, delta = (
        nq.Linear(generate_normal(6, 64)).quantize("q4_0"),
        generate_normal(6, 64, seed=1, scale=2e-3),
    )
    changed = layer.add_delta(delta)
    assert repr(changed) == "Linear((6, 64), q4_0 + float32 delta, cpu)"
    merged = changed.merge_delta()
    assert list(merged.tensors()) == ["weight"]
    assert merged.weight.tobytes() == nq.quantize(layer.dequantize() + delta, "q4_0").tobytes()


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e300])
def test_non_finite_delta_is_rejected(make_weight, value):
    with pytest.raises(ValueError, match="not finite"):
        nq.Linear(make_weight(6, 64)).add_delta(np.full((6, 64), value))


def test_delta_below_smallest_scale_is_kept():
    layer, delta = (
        nq.Linear(np.zeros((6, 64), np.float32)).quantize("q8_0"),
        generate_normal(6, 64) * 1e-9,
    )
    np.testing.assert_array_equal(layer.add_delta(delta).dequantize(), delta)
