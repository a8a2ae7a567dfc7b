"""Device names, and access to each device's implementation of `nq.backend`.

A backend imports Numba, so it is imported on first use, which keeps `import nq` fast.
"""

from __future__ import annotations

import importlib
import re
from functools import cache
from typing import cast

import numpy as np

from nq.backend import (
    Backend,
    BlockMatrix,
    CpuBackend,
    DenseArray,
    Feedback,
    GpuArray,
    GpuBackend,
    GpuSums,
)
from nq.blocks.format import Format
from nq.core.optional_dependencies import require_extra
from nq.core.validation import check_integer
from nq.kernels.startup import guard_preparation


# The casts hide a backend's concrete types. They are safe because callers obtain values of those
# types only from the same backend.
@cache
def get_cpu_backend() -> CpuBackend[Feedback]:
    with guard_preparation():
        from nq.cpu.backend import BACKEND
    return cast("CpuBackend[Feedback]", BACKEND)


@cache
def get_cuda_backend() -> GpuBackend[GpuArray, GpuSums, Feedback]:
    with guard_preparation():
        with require_extra("cuda"):
            importlib.import_module("numba_cuda")
        from nq.cuda.backend import BACKEND
    return cast("GpuBackend[GpuArray, GpuSums, Feedback]", BACKEND)


def get_backend[ArrayT: DenseArray](array: ArrayT) -> Backend[ArrayT]:
    """Return the backend of the device that holds `array`."""
    backend = get_cpu_backend() if isinstance(array, np.ndarray) else get_cuda_backend()
    return cast("Backend[ArrayT]", backend)


def normalize_device_name(device: str) -> str:
    """Validate `device`, and return it as "cpu" or "cuda:N"."""
    if not isinstance(device, str):
        raise TypeError(f"device must be a string, not {type(device).__name__}")
    if not (match := re.fullmatch(r"cpu|cuda(?::([0-9]+))?", device.lower())):
        raise ValueError(f"unknown device {device!r}; choose from cpu, cuda, cuda:1 and so on")
    return "cpu" if match[0] == "cpu" else f"cuda:{int(match[1] or 0)}"


def create_block_matrix(device: str, format: Format, encoded: np.ndarray) -> BlockMatrix:
    """Store ggml's bytes, as (rows, row bytes), on `device`. The CPU does not copy them."""
    if device == "cpu":
        return get_cpu_backend().wrap_block_matrix(format, encoded)
    return get_cuda_backend().upload_block_matrix(device, format, encoded)


def allocate_block_matrix(
    device: str, format: Format, row_count: int, column_count: int
) -> BlockMatrix:
    """Return an uninitialized matrix on `device`, for its `quantize_rows` to write."""
    if device != "cpu":
        return get_cuda_backend().allocate_block_matrix(device, format, row_count, column_count)
    row_bytes = column_count // format.block_size * format.block_bytes
    return get_cpu_backend().wrap_block_matrix(format, np.empty((row_count, row_bytes), np.uint8))


def set_num_threads(threads: int) -> None:
    """Set the maximum thread count of each call, for the whole process.

    Results do not depend on `threads`.
    """
    backend = get_cpu_backend()
    backend.set_thread_count(check_integer(threads, "threads", 1, backend.max_thread_count))


def get_num_threads() -> int:
    """Return the maximum thread count of each call.

    The default is NUMBA_NUM_THREADS if it is set, or else the cores available to the process.
    """
    return get_cpu_backend().get_thread_count()
