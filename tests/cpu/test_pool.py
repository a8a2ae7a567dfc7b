"""The thread pool: concurrent callers, forks, signals and interpreter exit."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nq
from tests.support import generate_normal, run_script

SETUP_SCRIPT = """
    import numpy as np, nq
    nq.set_num_threads(3)
    weight = np.random.default_rng(0).standard_normal((512, 1024), np.float32)
    compute_product = lambda *_: (nq.quantize(weight, "q4_0") @ weight[0]).tobytes()
"""


def test_threads_share_one_weight_while_the_pool_is_resized(set_threads):
    weight, inputs = generate_normal(1024, 1024), generate_normal(600, 1024, seed=1)
    reference = nq.quantize(weight, "q4_0")
    expected, w = [reference @ x for x in inputs], nq.quantize(weight, "q4_0")

    def multiply_input(index):
        if index % 50 == 0:
            set_threads(1 + index // 50 % 5)
        return w @ inputs[index]

    with ThreadPoolExecutor(8) as pool:
        np.testing.assert_array_equal(list(pool.map(multiply_input, range(600))), expected)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_child_forked_during_a_call_starts_its_own_workers():
    script = """
    import multiprocessing, os, sys, threading
    expected = compute_product()
    def check_in_child():
        assert compute_product() == expected
        assert sys.platform != "linux" or len(os.listdir("/proc/self/task")) == 3
    def run_forever():
        while True:
            compute_product()
    threading.Thread(target=run_forever, daemon=True).start()
    for _ in range(10):
        process = multiprocessing.get_context("fork").Process(target=check_in_child)
        process.start()
        process.join(60)
        print(process.exitcode, end="")
    """
    assert run_script(SETUP_SCRIPT + script) == "0" * 10


def test_idle_workers_sleep_wake_and_allow_process_exit():
    script = """
    import atexit, time
    expected = compute_product()
    time.sleep(0.3)
    start_time = time.process_time()
    time.sleep(0.3)
    print(time.process_time() - start_time < 0.1, compute_product() == expected)
    """
    assert run_script(SETUP_SCRIPT + script) == "True True"


@pytest.mark.parametrize("layer", ["workqueue", "omp", "tbb"])
def test_pool_coexists_with_numba_threading_layer(layer):
    script = """
    import multiprocessing, numba, operator
    from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
    try:
        numba.get_num_threads()
    except ValueError:
        raise SystemExit(print("missing"))
    count_elements = numba.njit(parallel=True)(lambda a: (a * 0 + 1).sum())
    expected, w = compute_product(), nq.quantize(weight, "q4_0")
    assert count_elements(weight) == weight.size
    with ThreadPoolExecutor(8) as pool:
        calls = [pool.submit(compute_product) for _ in range(200)]
        while not calls[-1].done():
            assert count_elements(weight) == weight.size
    assert {call.result() for call in calls} == {expected}
    for method in {"fork", "spawn"} & set(multiprocessing.get_all_start_methods()):
        with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
            assert pool.submit(operator.matmul, w, weight[0]).result().tobytes() == expected
    print(numba.threading_layer(), numba.get_num_threads())
    """
    output = run_script(SETUP_SCRIPT + script, NUMBA_THREADING_LAYER=layer, NUMBA_NUM_THREADS=2)
    if output == "missing":
        pytest.skip(f"Numba cannot load {layer}")
    assert output == f"{layer} 2"


def test_invalid_thread_count_is_rejected(set_threads):
    set_threads(3)
    with pytest.raises(ValueError, match="threads must be from 1 to 256, not 0"):
        nq.set_num_threads(0)
    assert nq.get_num_threads() == 3


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_child_forked_during_the_first_call_can_quantize():
    script = """
    import multiprocessing, sys, threading, time, numpy as np, nq
    quantize_row = lambda: nq.quantize(np.ones((1, 32)), "q4_0")
    threading.Thread(target=quantize_row).start()
    while "numba" not in sys.modules:
        time.sleep(0.001)
    child = multiprocessing.get_context("fork").Process(target=quantize_row, daemon=True)
    child.start()
    child.join(60)
    print(child.exitcode)
    """
    assert run_script(script) == "0"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and interval timers")
def test_workers_run_under_gevent_in_signal_handlers_and_at_exit():
    script = """
    import atexit, os, signal
    atexit.register(lambda: print(compute_product() == expected))
    from gevent import monkey
    monkey.patch_all()
    signal.alarm(600)  # a deadlock ends the process
    """
    script += SETUP_SCRIPT
    script += """
    expected, results = compute_product(), []
    def resize_and_multiply(*_):
        nq.set_num_threads(2 + len(results) % 5)
        results.append(compute_product())
        if len(results) < 50:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.001)
    signal.signal(signal.SIGVTALRM, resize_and_multiply)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.001)
    while len(results) < 50:
        for _ in range(1000):
            nq.set_num_threads(7)
        assert compute_product() == expected
    print(set(results) == {expected}, end=" ")
    """
    assert run_script(script) == "True True"
