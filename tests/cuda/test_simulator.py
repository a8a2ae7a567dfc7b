"""Running the GPU tests in the simulator, in subprocesses, if there is no GPU."""

import pytest

from tests.cuda.support import has_gpu
from tests.support import run_python, run_script

SHARD_COUNT = 4


@pytest.mark.parametrize("shard", range(SHARD_COUNT))
def test_gpu_tests_pass_under_the_simulator(shard):
    if has_gpu():
        pytest.skip("they run on the GPU itself")
    arguments = "-m", "pytest", "-qx", "-m", "gpu", "tests/cuda", f"--shard={shard}/{SHARD_COUNT}"
    assert " passed" in run_python(*arguments, NUMBA_ENABLE_CUDASIM=1)


def test_missing_gpu_raises_runtime_error():
    script = """
        import sys
        import numpy as np, nq
        w = nq.quantize(np.ones((1, 32)), "q8_0")
        assert "nq.cuda" not in sys.modules
        try:
            w.to_device("cuda")
        except Exception as error:
            print(f"{type(error).__name__}: {error}")
    """
    assert run_script(script, CUDA_VISIBLE_DEVICES="").startswith("RuntimeError: no NVIDIA GPU")
