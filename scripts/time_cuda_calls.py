"""Time the Python overhead of a product on device arrays, with a stub driver library and no GPU.

python scripts/time_cuda_calls.py
"""

import ctypes
import timeit

import numba
import numpy as np

import nq
from nq.core.devices import get_cuda_backend

ADDRESS = 1 << 20
DRIVER_FUNCTION = ctypes.CFUNCTYPE(ctypes.c_int)


@numba.cfunc("int32(CPointer(uint64))")
def return_success(_):
    return 0


@numba.cfunc("int32(CPointer(uint64))")
def return_handle(result):
    result[0] = ADDRESS
    return 0


class StubLibrary:
    """Every function is compiled code that returns success immediately."""

    def __init__(self):
        self.pinned = ctypes.c_int64()

    def __getitem__(self, name):
        if name == "cuMemHostAlloc":
            return lambda *arguments: self.allocate_pinned(*arguments)  # accepts `argtypes`
        has_result = name.startswith(("cuMemAlloc", "cuMemPoolCreate")) or name.endswith(
            ("DeviceGetCount", "DeviceGetAttribute", "StreamCreate")
        )
        function = DRIVER_FUNCTION((return_handle if has_result else return_success).address)
        function.argtypes = None  # the default for a function from `ctypes.CDLL`
        return function

    def allocate_pinned(self, result, *_):
        result[0] = ctypes.addressof(self.pinned)


class ForeignArray:
    """Builds its interface on each request, as CuPy does."""

    def __init__(self, *shape):
        self.shape = shape

    @property
    def __cuda_array_interface__(self):
        data = ADDRESS, False
        return {"shape": self.shape, "typestr": "<f4", "strides": None, "data": data, "stream": 1}


def install_stub():
    """Make device 0 an sm_90 GPU on which nothing runs."""
    get_cuda_backend()
    from nq.cuda import device, driver, properties

    library = StubLibrary()
    driver.load_library = lambda: library
    gpu = device.get_device(0)
    gpu.properties = gpu.driver.properties = properties.Properties(None, (9, 0), 132, 227 << 10)


def main():
    install_stub()
    w = nq.QArray.frombuffer(np.zeros(64 * 576, np.uint8), "q4_0", (64, 1024)).to_device("cuda")
    x, out = ForeignArray(16, 1024), ForeignArray(16, 64)
    calls = {
        "x @ w.T": lambda: x @ w.T,
        "matmul(x, w.T, out=out)": lambda: nq.matmul(x, w.T, out=out),
        "matmul(x, w.T, out=out, stream=1)": lambda: nq.matmul(x, w.T, out=out, stream=1),
    }
    for name, call in calls.items():
        call()
        print(f"{name}: {min(timeit.repeat(call, number=1000, repeat=20)) * 1e3:.1f} us")


if __name__ == "__main__":
    main()
