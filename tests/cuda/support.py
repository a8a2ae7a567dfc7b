"""Markers, assertions and foreign device arrays for the CUDA tests."""

import functools
import os

import numpy as np
import pytest

from nq.bench.graphs import get_first_gpu

SIMULATED = os.environ.get("NUMBA_ENABLE_CUDASIM") == "1"
simulator_only = pytest.mark.skipif(not SIMULATED, reason="inspects the simulated driver")
hardware_only = pytest.mark.skipif(SIMULATED, reason="needs a real GPU")


def assert_same_product(actual, expected):
    """Only the order of the float32 sums differs."""
    np.testing.assert_allclose(
        actual, expected, rtol=0, atol=3e-6 * np.abs(expected).max(initial=0)
    )


def assert_close_product(actual, x, weight, tolerance=3e-3):
    """Each result is within `tolerance` of float64's, relative to the norm of its terms.

    The default is about six standard deviations of three roundings to float16.
    """
    x, weight = x.astype(np.float64), weight.astype(np.float64)
    assert actual.shape == (*x.shape[:-1], len(weight))
    bounds = tolerance * np.sqrt(np.square(x) @ np.square(weight).T)
    np.testing.assert_array_less(np.abs(actual - x @ weight.T), bounds + 1e-300)


@functools.cache
def has_gpu():
    """Return whether there is a real or a simulated GPU."""
    try:
        get_first_gpu()
    except (ImportError, RuntimeError):
        return False
    return True


class ForeignArray:
    """Another library's device array: a view of `base` that offers only the array interface."""

    def __init__(self, base, view=lambda array: array, device=0, stream=None, read_only=False):
        from nq.cuda.array import DeviceArray
        from nq.cuda.device import Queue, get_device

        with Queue(get_device(device)) as queue:
            self.base = DeviceArray.from_host(queue.device, base, queue)
        base = np.ascontiguousarray(base)
        self.host = view(base)
        self.dtype = self.host.dtype
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": self.host.shape,
            "strides": None if self.host.flags.c_contiguous else self.host.strides,
            "typestr": self.dtype.str,
            "data": (self.base.address + self.host.ctypes.data - base.ctypes.data, read_only),
            "stream": stream,
        }


class DlpackArray:
    """Another library's device array that offers DLPack and nothing else."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__
