"""Memory growth over many calls and large sizes, concurrent calls, and interruption."""

import gc
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nq
from tests.support import generate_normal, measure_peak_memory, run_script


def make_operations(row_count, column_count):
    """Return one function of activations per public operation. They share their weights."""
    stack = generate_normal(2, row_count, column_count)
    experts, codes = nq.quantize(stack, "q4_0"), nq.quantize(stack[0], nq.Int8())
    w, layer = experts[0], nq.Linear(experts, generate_normal(2, row_count))
    table = nq.Embedding(w)
    return [
        lambda x: x @ w.T,
        lambda x: x @ codes.T,
        lambda x: nq.matmul(x, stack[0].T),
        lambda x: layer(x, np.ones((len(x), 1), int)),
        lambda x: table(x.argmax(1) % row_count),
        lambda x: nq.dequantize(w[: len(x)]),
        lambda x: nq.quantize(x, "q4_0") @ x[0],
        lambda x: nq.Imatrix(column_count).update(x).sums,
        lambda x: (nq.lazy(x) @ w.T).result(),
        lambda x: nq.dequantize(nq.quantize(x, nq.Int8())),
    ]


def test_memory_does_not_grow_over_100_000_calls():
    calls, x = make_operations(16, 32), generate_normal(3, 32)

    def measure_retained_memory(iteration_count):
        for iteration in range(iteration_count):
            for call in calls:
                call(x[iteration % 3 :].copy())
        sys._clear_internal_caches()  # the type cache retains up to 4096 of NumPy's attribute names
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    measure_retained_memory(3)
    tracemalloc.start()  # also traces Numba's allocations
    try:
        baseline_bytes = measure_retained_memory(100)
        growth = measure_retained_memory(100_000 // len(calls)) - baseline_bytes
        assert growth < 10_000  # 1 byte per iteration
    finally:
        tracemalloc.stop()


def test_concurrent_operations_match_sequential_results(set_threads):
    set_threads(3)
    inputs = [generate_normal(token_count, 1024, seed=token_count) for token_count in (1, 3, 131)]
    expected = [call(x) for call in make_operations(256, 1024) for x in inputs]
    jobs = [(call, x) for call in make_operations(256, 1024) for x in inputs]  # not yet repacked
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda job: job[0](job[1]), jobs * 20)
        for actual, reference in zip(results, expected * 20, strict=True):
            np.testing.assert_array_equal(actual, reference)


@pytest.mark.parametrize(
    "call",
    [
        "nq.matmul(x, w[0].T, act='float32', out=out[:, 0])",
        "nq.gather_matmul(x, w, np.zeros((len(x), 1), int), act='float32', out=out)",
    ],
)
def test_sigint_stops_long_matmul_and_next_call_succeeds(call):
    script = f"""
    import signal, threading, time, numpy as np, nq
    signal.signal(signal.SIGINT, signal.default_int_handler)
    w = nq.quantize(np.ones((1, 2048, 4096), "f4"), "q4_0")
    x, out = np.zeros((1 << 16, 4096), "f4"), np.zeros((1 << 16, 1, 2048), "f4")
    x[[0, -1]] = 1
    def interrupt_after_first_output():
        while not out[0, 0, 0]:
            time.sleep(0.001)
        signal.raise_signal(signal.SIGINT)
    threading.Thread(target=interrupt_after_first_output, daemon=True).start()
    try:
        {call}
    except KeyboardInterrupt:
        print(out[-1].any(), round((w[0] @ x[0]).min()))
    """
    assert run_script(script, NUMBA_NUM_THREADS=2) == "False 4096"


def make_layer_workload(row_count=256, column_count=256, token_count=256):
    weight, x = generate_normal(row_count, column_count), generate_normal(token_count, column_count)

    def run_workload():
        layer = nq.Linear(weight, weight[:, 0])
        with layer.track() as stats:
            layer(x)
        quantized_layer = layer.quantize("q8_0", stats).quantize("q4_0")
        return quantized_layer(x), quantized_layer.dequantize(), [*quantized_layer.weight]

    return run_workload


def make_expert_workload(expert_count):
    weight, x = generate_normal(expert_count, 16, 64), generate_normal(4 * expert_count, 64)
    indices = np.arange(8 * expert_count).reshape(-1, 2) % expert_count

    def run_workload():
        stats = nq.Imatrix(64, expert_count).update(x, indices)
        w = nq.quantize(nq.quantize(weight, "q8_0"), "q4_0", stats)
        return nq.gather_matmul(x, w, indices), nq.gather_matmul(x, weight, indices)

    return run_workload


def make_queue_workload(layer_count):
    layers = dict.fromkeys(map(str, range(layer_count)), nq.Linear(generate_normal(16, 64)))
    return lambda: nq.quantize_layers(nq.quantize_layers(layers, "q8_0"), "q4_0").result()


def make_lazy_chain_workload(step_count):
    def run_workload():
        value = nq.lazy(generate_normal(32, 32))
        for _ in range(step_count):
            value = nq.dequantize(nq.quantize(value.T, "q8_0"), np.float16).flip(0)
        return value.result()

    return run_workload


SCALED_WORKLOADS = {
    "rows": lambda factor: make_layer_workload(row_count=256 * factor),
    "columns": lambda factor: make_layer_workload(column_count=256 * factor),
    "tokens": lambda factor: make_layer_workload(token_count=256 * factor),
    "experts": lambda factor: make_expert_workload(32 * factor),
    "queued layers": lambda factor: make_queue_workload(50 * factor),
    "lazy steps": lambda factor: make_lazy_chain_workload(50 * factor),
}


@pytest.mark.parametrize("name", SCALED_WORKLOADS)
def test_peak_memory_grows_at_most_linearly(name):
    make_workload = SCALED_WORKLOADS[name]
    assert measure_peak_memory(make_workload(10)) < 12 * measure_peak_memory(make_workload(1))
