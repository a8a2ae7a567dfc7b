"""`Linear` and `Embedding`: outputs, biases, tracking of inputs, and shards."""

import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import nq
from nq.bench import data
from tests.support import ROOT, WEIGHT_CONVERTERS, generate_normal


@pytest.fixture(params=WEIGHT_CONVERTERS)
def make_weight(request):
    return lambda *shape: WEIGHT_CONVERTERS[request.param](generate_normal(*shape))


def dequantize_to_float64(layer):
    return layer.dequantize().astype(np.float64)


def test_linear_operations_preserve_bias(make_weight, tmp_path):
    layer, x = (
        nq.Linear(make_weight(5, 64), generate_normal(5, scale=1)),
        generate_normal(2, 3, 64).astype("f2"),
    )
    nq.save(tmp_path / "a.gguf", layer.tensors("blk.0.up"))
    loaded = nq.Linear.from_weights(nq.load(tmp_path / "a.gguf").scope("blk", 0, "up"), 64, 5)
    for variant in (
        layer,
        loaded,
        pickle.loads(pickle.dumps(layer)),
        layer.quantize("q8_0"),
        layer.add_delta(generate_normal(5, 64)),
    ):
        np.testing.assert_allclose(
            variant(x, act="float32"), x @ dequantize_to_float64(variant).T + layer.bias, rtol=1e-6
        )
    assert (loaded.format, loaded.dtype, loaded.to_device("cpu")) == (
        layer.format,
        layer.dtype,
        loaded,
    )
    with pytest.raises(ValueError, match=r"'blk.0.up.weight' has shape \(5, 64\), not \(64, 5\)"):
        nq.Linear.from_weights(nq.load(tmp_path / "a.gguf").scope("blk.0.up"), 5, 64)


@pytest.mark.parametrize("bias_shape", [(5,), (3, 5)])
def test_expert_layer_applies_selected_weights_and_biases(make_weight, bias_shape):
    layer, x, indices = (
        nq.Linear(make_weight(3, 5, 64), generate_normal(*bias_shape)),
        generate_normal(2, 1, 64),
        np.array([[2, 0], [0, 0]]),
    )
    expected = (dequantize_to_float64(layer)[indices] @ x[..., None])[..., 0] + np.broadcast_to(
        layer.bias, (3, 5)
    )[indices]
    with layer.track() as stats:
        np.testing.assert_allclose(layer(x, indices, act="float32"), expected, atol=2e-8)
    assert stats.rows.tolist() == [3, 0, 1]


def test_tracking_stops_when_context_exits():
    layer, x = nq.Linear(generate_normal(5, 32)), generate_normal(4, 32)
    with layer.track() as outer:
        with layer.track() as inner:
            layer(x)
        layer.quantize("q8_0")(x)
        layer(x[0])
    layer(x)
    assert (outer.rows, inner.rows) == (5, 4)
    np.testing.assert_array_equal(inner.sums, nq.Imatrix(32).update(x).sums)


def test_add_delta_preserves_format_and_imatrix():
    stats, delta = (
        nq.Imatrix(256).update(data.generate_activations(9, 256)),
        generate_normal(4, 256, seed=1),
    )
    layer, imatrix = nq.Linear(generate_normal(4, 256)).quantize("q4_k", stats), stats.values()
    stats.reset()
    expected = nq.quantize(layer.dequantize() + delta, "q4_k", imatrix)
    assert layer.add_delta(delta).weight.tobytes() == expected.tobytes()
    assert layer.quantize("Q4_K") is layer
    shifted = nq.Linear(generate_normal(4, 256)).quantize(nq.Int8()).add_delta(np.ones((4, 256)))
    np.testing.assert_allclose(shifted.dequantize(), generate_normal(4, 256) + 1, atol=0.01)


def test_embedding_returns_float32_rows_plus_bias(make_weight):
    table, ids = nq.Embedding(make_weight(9, 64), generate_normal(64)), [[8, 0, 8]]
    assert table(ids).dtype == np.float32
    np.testing.assert_allclose(
        table(ids), dequantize_to_float64(table)[np.array(ids)] + table.bias, atol=1e-8
    )
    np.testing.assert_array_equal(table(3), table([3])[0])
    assert table.quantize("q8_0")(np.empty(0, int)).shape == (0, 64)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nq.Linear(generate_normal(4)), "needs 2 or 3 axes"),
        (lambda: nq.Linear(generate_normal(4, 8), generate_normal(8)), "bias of shape"),
        (lambda: nq.Linear(generate_normal(2, 4, 8))(generate_normal(8)), "needs expert indices"),
        (
            lambda: nq.Linear(generate_normal(4, 8))(generate_normal(8), [0]),
            "takes no expert indices",
        ),
        (lambda: nq.Linear(generate_normal(4, 8)).add_delta(generate_normal(8)), "delta of shape"),
        (lambda: nq.Linear(np.ones((1, 1), "f2")).add_delta([[1e5]]), "not finite in float16"),
        (lambda: nq.Embedding(generate_normal(4, 8))([-1]), "index -1 is out of range"),
        (lambda: nq.Linear(generate_normal(4, 8)).shard(None, "diagonal"), "kind must be"),
    ],
)
def test_invalid_argument_error_names_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_shards_match_unsharded_layer_on_two_mpi_ranks():
    pytest.importorskip("mpi4py")
    launcher = shutil.which("mpiexec", path=Path(sys.executable).parent) or "mpiexec"
    command = launcher, "-n", "2", sys.executable, "-m", "mpi4py", "-m", "tests.layers.ranks"
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert process.stdout.count("passed") == 2, process.stderr


@pytest.mark.every_isa
def test_bias_is_added_to_large_batch():
    x, weight, biases = (
        generate_normal(1500, 32),
        generate_normal(2, 67, 32),
        generate_normal(67, 2, seed=1).T,
    )
    indices = np.random.default_rng(0).integers(0, 2, (2, 1500), np.int32).T
    expected = nq.gather_matmul(x, weight, indices) + biases[indices]
    np.testing.assert_array_equal(nq.Linear(weight, biases)(x, indices), expected)
    expected = nq.matmul(x, weight[0].T) + biases[0]
    np.testing.assert_array_equal(nq.Linear(weight[0], biases[0])(x), expected)


@pytest.mark.parametrize("statistics_class", [nq.Imatrix, nq.Covariance])
def test_track_updates_given_statistics(statistics_class):
    layer, x, indices = (
        nq.Linear(generate_normal(3, 5, 32)),
        generate_normal(4, 32),
        np.array([[0, 2]] * 4),
    )
    shared, per_expert = statistics_class(32), statistics_class(32, 3)
    with (
        layer.track(shared) as stats,
        layer.track(shared),
        layer.track(per_expert),
        layer.track(statistics_class, name="up") as created,
    ):
        layer(x, indices)
    layer(x, indices)
    assert (stats, created.name, type(created)) == (shared, "up", statistics_class)
    np.testing.assert_array_equal(shared.sums, statistics_class(32).update(x).sums)
    for actual in per_expert, created:
        np.testing.assert_array_equal(actual.sums, statistics_class(32, 3).update(x, indices).sums)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((nq.Covariance(8),), ValueError, r"does not match a weight of shape \(5, 32\)"),
        ((nq.Imatrix(32, 2),), ValueError, "does not match a weight"),
        ((np.ones(32),), TypeError, "stats must be an Imatrix or a Covariance, not ndarray"),
        (("up", nq.Imatrix(32)), TypeError, "name must be a string"),
        ((nq.Imatrix(32), "up"), TypeError, "only for new statistics"),
    ],
)
def test_track_rejects_invalid_arguments(arguments, error, message):
    with pytest.raises(error, match=message), nq.Linear(generate_normal(5, 32)).track(*arguments):
        pass
