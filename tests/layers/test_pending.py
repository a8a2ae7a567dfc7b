"""`quantize_layers`: results, scheduling, cancellation, and waiting without deadlock."""

import contextlib
import copy
import gc
import os
import pickle
import signal
import threading
import time
import weakref
from concurrent.futures import CancelledError, ThreadPoolExecutor

import numpy as np
import pytest

import nq
from nq.bench import data
from tests.forking import requires_fork, run_in_forked_child
from tests.support import generate_normal, measure_peak_memory, run_script


class HookedLinear(nq.Linear):
    """Calls `hook` whenever it is quantized."""

    def __init__(self, hook, row_count=2):
        super().__init__(generate_normal(row_count, 32))
        self.hook = hook

    def quantize(self, *args, **kwargs):
        self.hook()
        return super().quantize(*args, **kwargs)


def test_pending_forwards_calls_and_attributes_to_layer():
    layers, reports, reported = (
        {
            "up": nq.Linear(generate_normal(4, 256), generate_normal(4)),
            "table": nq.Embedding(generate_normal(4, 256)),
            "norm": nq.Linear(generate_normal(1, 3)),
        },
        [],
        threading.Semaphore(0),
    )
    imatrix = {"up.weight": data.generate_imatrix(256), "table": np.ones(256)}
    pending = nq.quantize_layers(
        layers,
        {"up": "q4_k", "table": "q8_0"}.get,
        imatrix=imatrix,
        progress=lambda *report: (reports.append(report), reported.release()),
    )
    expected = layers["up"].quantize("q4_k", imatrix["up.weight"])
    np.testing.assert_array_equal(
        pending["up"](generate_normal(256)), expected(generate_normal(256))
    )
    assert (pending["table"].format.name, pending.result()["norm"]) == ("q8_0", layers["norm"])
    assert pickle.loads(pickle.dumps(pending["up"])).weight.tobytes() == expected.weight.tobytes()
    assert all(reported.acquire(timeout=60) for _ in layers)
    assert (
        [report[1:] for report in sorted(reports, key=lambda r: r[1])],
        pending.count_done(),
    ) == ([(1, 3), (2, 3), (3, 3)], 3)


def test_jobs_run_asynchronously_once_and_can_be_cancelled():
    started, resume, runs = threading.Event(), threading.Event(), []
    layers = {
        name: HookedLinear(lambda: (runs.append(started.set()), resume.wait(60))) for name in "abc"
    }
    pending = nq.quantize_layers(layers, "q8_0", max_bytes=600)
    assert started.wait(60)
    assert (repr(pending["a"]), repr(pending)) == (
        "Pending('a', not done)",
        "PendingLayers(0 of 3 done)",
    )
    with pytest.raises(TimeoutError):
        pending["a"].result(timeout=0.01)
    assert [pending[name].cancel() for name in "cba"] == [True, True, False]
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda _: pending["a"].result(), range(8))
        resume.set()
        assert len(set(map(id, results))) == len(runs) == 1
    with pytest.raises(CancelledError):
        pending["b"](generate_normal(32))


def test_job_error_reaches_every_caller_and_other_jobs_continue():
    pending = nq.quantize_layers(
        {"bad": nq.Linear(np.full((1, 32), np.nan)), "good": nq.Linear(generate_normal(1, 32))},
        "q8_0",
    )
    errors = []
    for access in (
        lambda: pending["bad"].result(),
        lambda: pending["bad"](generate_normal(32)),
        lambda: pending["bad"].bias,
    ):
        with pytest.raises(ValueError, match="bad: weight nan at row 0") as raised:
            access()
        errors.append(raised.value)
    assert errors[0] is errors[1] is errors[2]
    assert pending["good"].format.name == "q8_0"


@pytest.mark.parametrize("max_bytes", [1, 1 << 30])
def test_worker_waiting_for_own_pool_does_not_deadlock(max_bytes):
    layers = {name: nq.Linear(generate_normal(2, 32)) for name in "abc"}
    with ThreadPoolExecutor(1) as pool:

        def quantize_in_worker():
            inner = nq.quantize_layers(layers, "q8_0", pool, max_bytes=max_bytes)
            return nq.quantize_layers(inner, "q4_0", pool, max_bytes=max_bytes)["c"].result(
                timeout=60
            )

        assert pool.submit(quantize_in_worker).result(90).format.name == "q4_0"


def test_worker_may_wait_before_pool_registers_it():
    class DelayedAddSet(set):
        def add(self, thread):
            time.sleep(0.3)
            super().add(thread)

    def quantize_in_worker():
        return nq.quantize_layers({"a": nq.Linear(generate_normal(2, 32))}, "q8_0", pool)[
            "a"
        ].result(60)

    with ThreadPoolExecutor(1) as pool:
        pool._threads = DelayedAddSet()
        assert pool.submit(quantize_in_worker).result(90).format.name == "q8_0"


def test_requested_layer_is_prioritized():
    resume, order = threading.Event(), []
    layers = {n: HookedLinear(lambda n=n: (resume.wait(60), order.append(n))) for n in "abcd"}
    pending = nq.quantize_layers(layers, "q8_0")
    with pytest.raises(TimeoutError):
        pending["d"].result(0)
    resume.set()
    pending.result()
    assert "d" in order[:2]


@pytest.mark.parametrize("cancel_futures", [False, True])
def test_executor_shutdown_completes_or_cancels_remaining_jobs(cancel_futures):
    started, resume, pool = threading.Semaphore(0), threading.Event(), ThreadPoolExecutor(1)
    layers = {n: HookedLinear(lambda: (started.release(), resume.wait(60))) for n in "abcd"}
    pending = nq.quantize_layers(layers, "q8_0", pool, max_bytes=600)
    assert started.acquire(timeout=60)
    while pool._work_queue.empty():
        time.sleep(0.001)
    pool.shutdown(wait=False, cancel_futures=cancel_futures)
    resume.set()
    with pytest.raises(CancelledError) if cancel_futures else contextlib.nullcontext():
        assert pending["d"].result(60).format.name == "q8_0"


def test_progress_callback_may_block_or_raise(caplog):
    ready = threading.Event()

    def wait_and_raise(name, completed, total):
        ready.wait(60)
        pending["b"].result(60)
        raise KeyError(name)

    pending = nq.quantize_layers(
        {n: nq.Linear(generate_normal(1, 32)) for n in "abc"}, "q8_0", progress=wait_and_raise
    )
    ready.set()
    assert len(pending.result()) == 3
    assert "progress callback failed" in caplog.text


def test_max_bytes_limits_jobs_in_flight_and_oversized_job_runs_alone():
    active, snapshots = [], []

    def make_recording_layer(row_count):
        def record_active_layers():
            active.append(row_count)
            time.sleep(0.01)
            snapshots.append(list(active))
            active.remove(row_count)

        return HookedLinear(record_active_layers, row_count)

    layers = {str(n): make_recording_layer(50 if n == 9 else 2) for n in range(32)}
    with ThreadPoolExecutor(8) as pool:
        pending = nq.quantize_layers(layers, "q8_0", pool, max_bytes=3 * 256)
        pending["20"].result()
        pending.result()
    assert all(sum(snapshot) <= 6 or snapshot == [50] for snapshot in snapshots)
    assert max(map(len, snapshots)) > 1


def test_peak_memory_for_mapped_layers_is_near_result_size(tmp_path):
    nq.save(
        tmp_path / "a.safetensors",
        {f"{n}.weight": generate_normal(256, 2048).astype("bfloat16") for n in range(32)},
    )
    layers = {
        n: nq.Linear.from_weights(nq.load(tmp_path / "a.safetensors").scope(n))
        for n in map(str, range(32))
    }
    with ThreadPoolExecutor(8) as pool:
        assert (
            measure_peak_memory(lambda: nq.quantize_layers(layers, "q4_0", pool).result())
            < 1.2 * 32 * 256 * 1152
        )
        for max_bytes in (1, 64 << 20):
            results = nq.quantize_layers(layers, "q4_0", pool, max_bytes=max_bytes).result()
            expected = nq.quantize(layers["0"].weight, "q4_0").tobytes()
            assert {layer.weight.tobytes() for layer in results.values()} == {expected}


def test_source_is_released_when_job_finishes():
    with ThreadPoolExecutor(1) as pool:
        source = weakref.ref(weight := generate_normal(2, 32))
        finished = threading.Event()
        layers, options = {"a": nq.Linear(weight)}, {"progress": lambda *_: finished.set()}
        pending = nq.quantize_layers(layers, "q8_0", pool, **options)
        assert finished.wait(60)
    for thread in threading.enumerate():
        if thread.name == "nq-layers":
            thread.join(60)
    del layers
    del weight
    gc.collect()
    assert (pending["a"].done(), source()) == (True, None)


def test_unaligned_width_falls_back_with_warning():
    layers = {str(width): nq.Linear(generate_normal(33, width)) for width in (256, 896, 100)}
    with pytest.warns(
        UserWarning, match=r"'896' \(896 wide\) from q4_k to q5_0, '100' .* no change"
    ):
        pending = nq.quantize_layers(layers, "q4_k")
    assert pending.fallbacks == {"896": "q5_0", "100": None}
    assert [layer.format and layer.format.name for layer in pending.values()] == [
        "q4_k",
        "q5_0",
        None,
    ]
    with pytest.raises(ValueError, match="896"):
        nq.quantize_layers(layers, "q4_k", strict=True)


def test_imatrix_is_validated_before_jobs_start():
    layers = {name: HookedLinear(lambda: pytest.fail("a job started")) for name in "abc"}
    with pytest.raises(
        ValueError, match=r"(?s)'a': .*\(10240,\).*'b': .*\(64,\).*no entry for 'c'"
    ):
        nq.quantize_layers(layers, "q8_0", imatrix={"a": np.ones(10240), "b": np.ones(64)})
    with pytest.raises(ValueError, match="no entry for any layer"):
        nq.quantize_layers(layers, "q8_0", imatrix={"z": np.ones(32)})
    with pytest.warns(UserWarning, match="no entry for 'b'"):
        nq.quantize_layers(
            dict.fromkeys("ab", nq.Linear(generate_normal(1, 32))),
            "q8_0",
            imatrix={"a": np.ones(32), "b": None},
        )


def test_jobs_run_on_dask_cluster():
    distributed = pytest.importorskip("distributed")
    layers = {
        str(n): nq.Linear(generate_normal(4, 64, seed=n), generate_normal(4)) for n in range(4)
    }
    with (
        distributed.LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        ) as cluster,
        cluster.get_client() as client,
    ):
        pending = nq.quantize_layers(
            layers | {"bad": nq.Linear(np.full((1, 32), np.inf))},
            "q4_0",
            client.get_executor(),
            max_bytes=2048,
        )
        chained = nq.quantize_layers(pending, None, client.get_executor(), max_bytes=1)
        assert chained["3"].result(120).format.name == "q4_0"
        for name, layer in layers.items():
            np.testing.assert_array_equal(
                pending[name].result(120)(generate_normal(64)),
                layer.quantize("q4_0")(generate_normal(64)),
            )
        with pytest.raises(ValueError, match="not finite"):
            pending["bad"].result(120)


@pytest.mark.parametrize("uses_executor", [False, True])
def test_weight_modified_after_call_is_never_used(uses_executor):
    resume, small, large = threading.Event(), generate_normal(2, 32), generate_normal(64, 512)
    imatrix = np.exp(generate_normal(32, scale=3))
    expected = nq.quantize(small, "q4_0", imatrix)
    layers = {"blocker": HookedLinear(lambda: resume.wait(60)), "small": nq.Linear(small)}
    layers |= {"large": nq.Linear(large), "untouched": nq.Linear(large.copy())}
    layers["chained"] = nq.quantize_layers(layers, None)["large"]
    entries = {name: np.resize(imatrix, layer.shape[1]) for name, layer in layers.items()}
    with ThreadPoolExecutor(1) as pool:
        pending = nq.quantize_layers(
            layers, "q4_0", pool if uses_executor else None, imatrix=entries
        )
        small[...] = entries["small"][...] = large[-1, -1] = 1
        resume.set()
    assert pending["small"].weight.tobytes() == expected.tobytes()
    assert pending["untouched"].format.name == "q4_0"
    for name in "large", "chained":
        with pytest.raises(ValueError, match=f"{name}: the layer's weight, .* was modified"):
            pending[name].result(60)


@pytest.mark.parametrize("make_copy", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_mapping_is_copied_with_its_results(make_copy):
    with pytest.warns(UserWarning, match="fall back"):
        pending = nq.quantize_layers({"up": nq.Linear(generate_normal(2, 32))}, "q6_k")
    copied = make_copy(pending)
    assert (repr(copied), copied.fallbacks) == ("PendingLayers(1 of 1 done)", {"up": "q8_0"})
    assert copied.result()["up"].weight.tobytes() == pending["up"].weight.tobytes()


@requires_fork
@pytest.mark.parametrize("uses_executor", [False, True])
def test_forked_child_finishes_pending_layers(uses_executor):
    parent_pid, started, resume = os.getpid(), threading.Event(), threading.Event()
    expected = nq.quantize(generate_normal(2, 32), "q8_0").tobytes()
    layer = HookedLinear(lambda: os.getpid() == parent_pid and (started.set(), resume.wait(120)))
    with ThreadPoolExecutor(1) as pool:
        pending = nq.quantize_layers(
            dict.fromkeys("abc", layer), "q8_0", pool if uses_executor else None, max_bytes=600
        )
        assert started.wait(60)
        exit_code = run_in_forked_child(
            lambda: {result.weight.tobytes() for result in pending.result().values()} == {expected}
        )
        resume.set()
    assert (exit_code, len(pending.result())) == (0, 3)


def test_result_can_be_called_in_signal_handler_while_waiting():
    waiting_thread, handled, results = threading.current_thread(), threading.Event(), []

    def interrupt_waiter():
        signal.raise_signal(signal.SIGINT)
        assert handled.wait(60)

    def handle_signal(*_):
        handled.set()
        results.append((threading.current_thread(), pending["b"].result(60)))

    started = threading.Event()
    layers = {
        "a": HookedLinear(lambda: (started.wait(60), interrupt_waiter())),
        "b": HookedLinear(int),
    }
    previous_handler = signal.signal(signal.SIGINT, handle_signal)
    try:
        pending = nq.quantize_layers(layers, "q8_0")
        started.set()
        pending["a"].result(60)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert results == [(waiting_thread, pending["b"].result())]


def test_result_can_be_called_in_atexit_handler():
    script = """
    import atexit, threading, time, numpy as np, nq

    class SlowLayer(nq.Linear):
        def quantize(self, *args, **kwargs):
            if threading.current_thread() is not threading.main_thread():
                time.sleep(0.1)
            return self

    atexit.register(lambda: print(len(pending.result())))
    layers = dict.fromkeys(map(str, range(100)), SlowLayer(np.ones((1, 32))))
    pending = nq.quantize_layers(layers, "q8_0")
    """
    assert run_script(script) == "100"


def test_zeroed_layer_is_an_error():
    pending = nq.quantize_layers(
        {"up": nq.Linear(generate_normal(2, 32) * 1e-9)}, "q8_0", strict=True
    )
    with pytest.raises(ValueError, match="up: every weight would become 0"):
        pending.result()
