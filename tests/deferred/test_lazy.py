"""Lazy values: equivalence with eager calls, fusion, memory use and concurrency."""

import os
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nq
from nq.bench import data
from tests.arrays.test_shapes import BLOCK_OPERATIONS, ELEMENT_OPERATIONS
from tests.forking import requires_fork, run_in_forked_child
from tests.support import generate_normal, measure_peak_memory

WEIGHT, X = generate_normal(3, 17, 96), generate_normal(5, 96, seed=1)
OPERATIONS = {
    name: op
    for name, op in (BLOCK_OPERATIONS | ELEMENT_OPERATIONS).items()
    if "concatenate" not in name
}


def assert_matches_eager(lazy, eager):
    """Check the shape and dtype that `lazy` declares, and its result, against `eager`."""
    result = lazy.result()
    assert (lazy.shape, type(result)) == (eager.shape, type(eager) if eager.shape else type(result))
    if isinstance(eager, nq.QArray):
        result, eager = nq.dequantize(result), nq.dequantize(eager)
    assert lazy.dtype == eager.dtype
    np.testing.assert_array_equal(result, eager)


@pytest.mark.parametrize("name", OPERATIONS)
def test_shape_operation_matches_eager(name):
    operation, w, codes = (
        OPERATIONS[name],
        nq.quantize(WEIGHT, "q5_0"),
        nq.quantize(WEIGHT, nq.Int8()),
    )
    assert_matches_eager(operation(nq.lazy(WEIGHT)), operation(WEIGHT))
    assert_matches_eager(operation(nq.lazy(codes)), operation(codes))
    assert_matches_eager(
        operation(nq.dequantize(nq.lazy(w), np.float16)), operation(nq.dequantize(w, np.float16))
    )
    if name in BLOCK_OPERATIONS:
        assert_matches_eager(operation(nq.lazy(w)), operation(w))


@pytest.mark.parametrize(
    "build_graph",
    [
        lambda a: nq.dequantize(nq.quantize(a, "q4_0", np.exp(generate_normal(3, 96, scale=2)))),
        lambda a: nq.dequantize(nq.quantize(a, nq.Int8(False)), np.float16),
        lambda a: nq.quantize(nq.dequantize(nq.quantize(a, "q8_0")), "q4_1"),
        lambda a: nq.quantize(nq.dequantize(nq.quantize(a, "q8_0"), np.float16), "q8_0"),
        lambda a: nq.quantize(nq.dequantize(nq.quantize(a.reshape(-1, 96)[:32], "q8_0")).T, "q8_0"),
        lambda a: nq.dequantize(nq.quantize(a[0, 0], "q8_0")).take(1, 0),
        lambda a: np.take(nq.dequantize(nq.quantize(a, "q8_0")), [99], 0, mode="wrap"),
        lambda a: nq.dequantize(nq.quantize(a, "q8_0")).take([], -1),
        lambda a: X @ nq.quantize(a[1], "q8_0").T,
        lambda a: nq.quantize(a[1], "q8_0") @ X.T,
        lambda a: nq.matmul(a, nq.quantize(X, "q8_0").T, act="float32"),
    ],
)
def test_operation_chain_matches_eager(build_graph):
    assert_matches_eager(build_graph(nq.lazy(WEIGHT)), build_graph(WEIGHT))


@pytest.mark.parametrize("shape", [(17,), (1, 17), (2, 5, 17), (0, 17)])
@pytest.mark.parametrize("format", ["q8_0", nq.Int8()], ids=str)
def test_untransposed_product_matches_dense(format, shape, monkeypatch):
    monkeypatch.setattr("nq.deferred.fused_operations.COPY_ELEMENTS", 200)
    w, x = nq.quantize(WEIGHT[0], format), generate_normal(*shape).astype(np.float16)
    d, dense, v = nq.dequantize(nq.lazy(w)), nq.dequantize(w, np.float64), x.mT if shape[1:] else x
    for y, expected in (x @ d, x @ dense), (d.T @ v, dense.T @ v):
        assert (y.shape, y.dtype) == (y.result().shape, y.result().dtype)
        np.testing.assert_allclose(y.result(), expected.astype("f4"), 0, 1e-8, strict=True)


LARGE_WEIGHT = np.resize(generate_normal(99_991), (4096, 2048))
FUSED_OPERATIONS = {
    "matmul": lambda a: nq.matmul(LARGE_WEIGHT[:2], nq.dequantize(nq.quantize(a, "q4_0")).T),
    "matmul on the left": lambda a: nq.dequantize(nq.quantize(a, "q4_0")) @ LARGE_WEIGHT[0],
    "matmul untransposed": lambda a: nq.matmul(
        LARGE_WEIGHT.T[:2], nq.dequantize(nq.quantize(a, "q4_0"))
    ),
    "transposed on the left": lambda a: (
        nq.dequantize(nq.quantize(a, "q4_0")).T @ LARGE_WEIGHT[:, :2]
    ),
    "take": lambda a: nq.dequantize(nq.quantize(a, "q4_0")).take([7, 4000], axis=0),
    "take columns": lambda a: np.take(nq.dequantize(nq.quantize(a, "q4_0")), [7, 3], axis=1),
    "slice columns": lambda a: nq.dequantize(nq.quantize(a, "q4_0"))[5:, 3:10],
    "transpose": lambda a: nq.matmul(
        LARGE_WEIGHT[:2], nq.dequantize(nq.quantize(a, "q4_0")).swapaxes(0, 1)
    ),
    "requantize": lambda a: nq.dequantize(
        nq.quantize(nq.dequantize(nq.quantize(a, "q2_0")), "q2_0")[:2]
    ),
}


@pytest.mark.parametrize("name", FUSED_OPERATIONS)
def test_fusion_does_not_materialize_dequantized_weight(name):
    assert (
        measure_peak_memory(lambda: FUSED_OPERATIONS[name](nq.lazy(LARGE_WEIGHT)).result())
        < LARGE_WEIGHT.nbytes / 2
    )
    assert (
        data.compute_relative_error(
            FUSED_OPERATIONS[name](nq.lazy(LARGE_WEIGHT)).result(),
            FUSED_OPERATIONS[name](LARGE_WEIGHT),
        )
        < 2e-6
    )


def test_fake_quantize_does_not_materialize_quantized_weight():
    float16_weight = np.resize(LARGE_WEIGHT.astype(np.float16), (8192, 2048))
    peak = measure_peak_memory(
        lambda: nq.dequantize(nq.quantize(nq.lazy(float16_weight), "q8_0"), np.float16).result()
    )
    assert peak < float16_weight.nbytes + float16_weight.size / 2


def test_unused_value_is_not_computed():
    def build_graph():
        nq.dequantize(nq.quantize(nq.lazy(LARGE_WEIGHT), "q8_0"))

    assert measure_peak_memory(build_graph) < 20_000


def test_inputs_are_freed_after_their_last_use():
    def evaluate_chain():
        value = nq.lazy(LARGE_WEIGHT[:1024])
        for _ in range(10):
            value = value.take(np.arange(1024)[::-1], axis=0)
        value.result()

    assert measure_peak_memory(evaluate_chain) < 2.1 * LARGE_WEIGHT[:1024].nbytes
    source = weakref.ref(weight := generate_normal(32, 1024))  # too large to be copied
    w = nq.dequantize(nq.quantize(nq.lazy(weight), "q8_0"))
    del weight
    assert source() is not None
    w.result()
    assert source() is None


def test_long_chain_is_evaluated_once_across_threads():
    value = nq.lazy(WEIGHT)
    for _ in range(3000):
        value = value.flip(0)
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda _: value.result(), range(8)))
    assert all(result is results[0] for result in results)
    np.testing.assert_array_equal(results[0], WEIGHT)


def test_long_fake_quantize_chain_does_not_recurse():
    value = nq.lazy(np.full(32, 127.0))
    for _ in range(1000):
        value = nq.dequantize(nq.quantize(value, nq.Int8()), np.float16)
    assert (value.result() == 127).all()


def test_evaluation_error_is_raised_by_every_result_call():
    y = X @ nq.quantize(nq.lazy(np.full((1, 96), np.nan)), "q8_0").T
    for _ in range(2):
        with pytest.raises(ValueError, match="not finite"):
            y.result()


@pytest.mark.parametrize(
    ("build_graph", "error"),
    [
        (lambda a: nq.quantize(a, "q4_k"), ValueError),
        (lambda a: nq.quantize(a, "q4_0", np.ones(5)), ValueError),
        (lambda a: a.reshape(7, -1), ValueError),
        (lambda a: a[3], IndexError),
        (lambda a: nq.quantize(a, "q4_0")[..., 1:], ValueError),
        (lambda a: X[:, :32] @ nq.quantize(a[0], "q4_0").T, ValueError),
        (lambda a: X[:, :17] @ nq.quantize(a[0], "q4_0"), ValueError),
        (lambda a: a.to_device("tpu"), ValueError),
        (lambda a: nq.quantize(nq.quantize(a[0], "q4_0").T, "q8_0"), TypeError),
        (nq.dequantize, TypeError),
        (np.asarray, TypeError),
        (lambda a: nq.matmul(a, X.T, out=X), TypeError),
    ],
)
def test_argument_errors_are_raised_before_evaluation(build_graph, error):
    with pytest.raises(error):
        build_graph(nq.lazy(WEIGHT))


@pytest.mark.parametrize("format", ["q8_0", nq.Int8()], ids=str)
def test_save_retains_no_results_or_intermediates(format, tmp_path):
    weight = LARGE_WEIGHT[:128]

    def save_tensors():
        permuted = [nq.lazy(weight).take(np.arange(128)[::-1], 0) for _ in range(24)]
        tensors = {str(index): nq.quantize(value, format) for index, value in enumerate(permuted)}
        nq.save(tmp_path / "a.safetensors", tensors, overwrite=True)

    assert measure_peak_memory(save_tensors) < 3 * weight.nbytes
    loaded, expected = nq.load(tmp_path / "a.safetensors")["23"], nq.quantize(weight[::-1], format)
    assert (loaded.format, loaded.tobytes()) == (expected.format, expected.tobytes())


def test_save_computes_shared_intermediate_once(tmp_path):
    calls = []
    stack = nq.quantize(make_lazy(lambda: calls.append(1)), "q8_0")
    nq.save(tmp_path / "a.gguf", {"stack": stack} | {str(i): stack[i] for i in range(3)})
    assert nq.load(tmp_path / "a.gguf")["2"].tobytes() == nq.quantize(WEIGHT[2], "q8_0").tobytes()
    assert (len(calls), repr(stack)) == (1, "Lazy((3, 17, 96), q8_0, cpu, pending)")


def make_lazy(hook):
    """Return a lazy WEIGHT that calls `hook` while it is computed."""
    return nq.Lazy(WEIGHT, lambda: (hook(), WEIGHT.copy())[1])


def test_result_in_signal_handler_during_computation():
    signal_numbers, results = [signal.SIGINT], []
    value = make_lazy(lambda: signal_numbers and signal.raise_signal(signal_numbers.pop()))
    previous_handler = signal.signal(signal.SIGINT, lambda *_: results.append(value.result()))
    try:
        assert value.result() is results[0]
    finally:
        signal.signal(signal.SIGINT, previous_handler)


@requires_fork
def test_result_in_child_forked_during_computation():
    parent, barrier = os.getpid(), threading.Barrier(2, timeout=60)
    value = make_lazy(lambda: os.getpid() == parent and (barrier.wait(), barrier.wait()))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(value.result)
        barrier.wait()
        exit_code = run_in_forked_child(lambda: np.array_equal(value.result(), WEIGHT))
        barrier.wait()
    assert exit_code == 0


def test_fake_quantize_rejects_zeroed_tensor():
    with pytest.raises(ValueError, match="up: every weight would become 0"):
        nq.dequantize(nq.quantize(nq.lazy(WEIGHT * 1e-9), "q8_0", name="up")).result()
