"""Each instruction set that the host supports, selected by Numba's environment variables."""

import pytest
from llvmlite import binding

from tests.support import run_python, run_script

AVX2 = "+sse4.2,+avx,+avx2,+fma,+f16c"
FEATURES = {
    "generic": "",
    "avx2": AVX2,
    "avx-vnni": AVX2 + ",+avxvnni",
    "avx512-vnni": AVX2 + ",+avx512f,+avx512bw,+avx512vl,+avx512vnni",
}
PRINT_DIGESTS_SCRIPT = """
    import hashlib, nq
    from nq.bench import data
    from nq.cpu.isa import get_host_isa
    print(get_host_isa().name)
    weight, imatrix = data.generate_weights(64, 4096), data.generate_imatrix(4096)
    weight[:8] *= 1e-3
    for name in nq.formats:
        print(name, hashlib.sha256(nq.quantize(weight, name, imatrix).tobytes()).hexdigest())
"""


@pytest.fixture(params=FEATURES)
def isa(request):
    features, available = FEATURES[request.param], binding.get_host_cpu_features()
    if not all(available.get(flag[1:]) for flag in features.split(",") if flag):
        pytest.skip(f"this processor cannot run {request.param}")
    return request.param, {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": features}


def test_quantized_bytes_are_identical_for_every_isa(isa):
    name, environment = isa
    assert run_script(PRINT_DIGESTS_SCRIPT, **environment).splitlines() == [
        name,
        *run_script(PRINT_DIGESTS_SCRIPT).splitlines()[1:],
    ]


def test_kernel_tests_pass_for_every_isa(isa):
    assert " passed" in run_python("-m", "pytest", "-qx", "-m", "every_isa", **isa[1])
