import pytest

from tests.cuda.support import has_gpu


def pytest_runtest_setup(item):
    pytest.importorskip("numba_cuda")
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("no GPU; test_simulator.py runs this under the simulator")
