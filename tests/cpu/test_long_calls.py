"""Long products are split into bounded compiled calls, between which Python code may run."""

import numpy as np
import pytest

import nq
from nq.cpu import gemm, matmul_plan
from nq.cpu import pool as pool_module
from tests.guard_pages import EDGES, guard_allocations
from tests.support import generate_normal

MAX_CALL_COST = 1 << 20
ROW_COUNT, COLUMN_COUNT = 4096, 512


def make_product(variant, token_count):
    """Return a function that computes the product. The weight is new, so no plan is cached."""
    weight, x = (
        generate_normal(ROW_COUNT, COLUMN_COUNT),
        generate_normal(token_count, COLUMN_COUNT, seed=1),
    )
    if variant == "experts":
        indices = np.random.default_rng(0).integers(0, 2, (token_count, 2))
        experts = weight.reshape(2, -1, COLUMN_COUNT)
        return lambda: nq.gather_matmul(x, nq.quantize(experts, "q4_0"), indices)
    if variant == "dense":
        return lambda: nq.matmul(x, weight.T)
    format = nq.Int8() if variant == "int8" else "q4_0"
    act = "float32" if variant == "float32 activations" else "int8"
    return lambda: nq.matmul(x, nq.quantize(weight, format).T, act=act)


@pytest.fixture
def intercept_calls(monkeypatch):
    """Lower the cost limit, and run `callback(task, start, stop)` before each compiled call."""

    def install_callback(callback):
        dispatch = pool_module._compile_dispatch()

        def notify_and_dispatch(*arguments):
            callback(*arguments[4:7])
            dispatch(*arguments)

        for module in (pool_module, matmul_plan):
            monkeypatch.setattr(module, "MAX_CALL_COST", MAX_CALL_COST)
        for module in (gemm, matmul_plan):
            monkeypatch.setattr(module, "MAX_OUTPUT_BYTES", 1 << 20)
        monkeypatch.setattr(pool_module, "MIN_TASKS_PER_CALL", 1)
        monkeypatch.setattr(pool_module, "_compile_dispatch", lambda: notify_and_dispatch)

    return install_callback


@pytest.mark.parametrize("token_count", [1, 170])
@pytest.mark.parametrize("variant", ["q4_0", "float32 activations", "experts", "dense", "int8"])
def test_long_product_can_be_interrupted_and_repeated(
    variant, token_count, intercept_calls, set_threads
):
    set_threads(2)
    multiply, calls = make_product(variant, token_count), []
    expected, interrupt_index = multiply(), None

    def record_call(task, start, stop):
        calls.append((task, start))
        if len(calls) == interrupt_index:
            raise KeyboardInterrupt

    intercept_calls(record_call)
    np.testing.assert_array_equal(multiply(), expected)
    assert calls[-1][1] > 0, "the last kernel ran all of its tasks in one call"
    for interrupt_index in (len(calls), len(calls) // 2, 2):  # noqa: B007 (record_call reads it)
        calls.clear()
        with pytest.raises(KeyboardInterrupt):
            multiply()
        np.testing.assert_array_equal(multiply(), expected)


def test_interrupted_interleaving_leaves_the_weight_intact(intercept_calls):
    weight, x = (
        nq.quantize(generate_normal(ROW_COUNT, COLUMN_COUNT), "q4_0"),
        generate_normal(COLUMN_COUNT),
    )
    encoded, interrupts = weight.tobytes(), [KeyboardInterrupt]
    expected = nq.QArray.frombuffer(encoded, "q4_0", weight.shape) @ x

    def interrupt_once(task, start, stop):
        if start and interrupts:
            raise interrupts.pop()

    intercept_calls(interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        weight @ x
    assert weight.tobytes() == encoded
    np.testing.assert_array_equal(weight @ x, expected)


@pytest.mark.parametrize("edge", EDGES)
@pytest.mark.parametrize("variant", ["q4_0", "experts", "dense"])
def test_thread_count_may_increase_during_a_product(variant, edge, intercept_calls, set_threads):
    """Scratch for one thread is adjacent to guard pages, so use by another thread would crash."""
    multiply = make_product(variant, 170)
    expected = multiply()
    intercept_calls(lambda *_: set_threads(pool_module.pool.thread_count % 8 + 1))
    multiply()  # compiles
    set_threads(1)
    with guard_allocations(edge):
        np.testing.assert_array_equal(multiply(), expected)
