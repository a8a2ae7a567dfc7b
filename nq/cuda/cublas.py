"""Large-batch products: dequantize a slab of rows to float16 at a time, and call cuBLAS.

With many tokens, dequantizing takes little time compared with the matrix multiplication.
"""

from __future__ import annotations

import ctypes
from collections import defaultdict
from ctypes import byref, c_float, c_void_p
from functools import cache
from typing import Any

import numpy as np

from nq.blocks.format import Format
from nq.cuda import packing
from nq.cuda.dequantization import build_dequantize_kernel
from nq.cuda.device import Queue
from nq.cuda.fragments import K_TILE_COLUMNS
from nq.cuda.panels import pad_to_panel
from nq.cuda.plans import CheckedPlan, Plan, Problem, Weights

SLAB_BYTES = 256 << 20  # size of the buffer of decoded weights
LIBRARY_WORKSPACE_BYTES = 32 << 20  # as NVIDIA recommends for Hopper
FLOAT16 = np.dtype(np.float16)
MAX_DIMENSION = 2**31 - 1
# From cublas_api.h and library_types.h.
NOT_TRANSPOSED, TRANSPOSED, REAL_16F, REAL_32F, COMPUTE_32F, DEFAULT_ALGORITHM = 0, 1, 2, 0, 68, -1
ALLOCATION_FAILED = 3

_idle_handles: dict[int, list[c_void_p]] = defaultdict(list)  # by device


@cache
def load_cublas() -> Any:
    """Return the library, or None if it is not installed."""
    from cuda import pathfinder

    try:
        return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cublas").abs_path)
    except pathfinder.DynamicLibNotFoundError:
        return None


def _call_cublas(name: str, *arguments: Any) -> None:
    if status := load_cublas()[name](*arguments):
        error_type = MemoryError if status == ALLOCATION_FAILED else RuntimeError
        raise error_type(f"cuBLAS reports status {status} from {name}")


def multiply_float16(
    queue: Queue, addresses: tuple[int, ...], shape: tuple[int, int, int], strides: tuple[int, int]
) -> None:
    """Compute `out = x @ weights.T` in float32, from float16 operands.

    `addresses` are of the weights, x, out and a workspace. `shape` is (rows, tokens, columns), and
    `strides` are those of the rows of x and out, in elements.
    """
    handles = _idle_handles[queue.device.ordinal]
    weights, x, out, workspace = map(c_void_p, addresses)
    try:
        handle = handles.pop()
    except IndexError:
        with queue.device.driver.ignore_captures():
            _call_cublas("cublasCreate_v2", byref(handle := c_void_p()))
    try:
        _call_cublas("cublasSetStream_v2", handle, c_void_p(queue.handle))
        _call_cublas(
            "cublasSetWorkspace_v2", handle, workspace, ctypes.c_size_t(LIBRARY_WORKSPACE_BYTES)
        )
        _call_cublas(
            "cublasGemmEx", handle, TRANSPOSED, NOT_TRANSPOSED, *shape, byref(c_float(1)),
            weights, REAL_16F, shape[2], x, REAL_16F, strides[0], byref(c_float(0)),
            out, REAL_32F, strides[1], COMPUTE_32F, DEFAULT_ALGORITHM,
        )  # fmt: skip
    finally:
        handles.append(handle)


class CublasPlan(CheckedPlan):
    """For a block format without experts. Rows and tokens are normalized as for tensor cores."""

    def __init__(self, problem: Problem, format: Format) -> None:
        super().__init__(problem, 1)
        self._format, self._run_count = format, packing.count_k_tiles(problem.column_count, 1)
        row_bytes = FLOAT16.itemsize * problem.column_count
        self._slab_row_count = min(pad_to_panel(SLAB_BYTES // row_bytes + 1), problem.row_count)
        self._slab = self._reserve_bytes(self._slab_row_count * row_bytes)
        self._packed = self._reserve_bytes(
            problem.slot_count * self._run_count * K_TILE_COLUMNS * 2
        )
        self._scales = self._reserve_bytes(4 * problem.slot_count)
        self._library_workspace = self._reserve_bytes(LIBRARY_WORKSPACE_BYTES)
        self.kernel = build_dequantize_kernel(format, FLOAT16, True)
        self.pack_kernel = packing.build_pack_kernel(problem.x_dtype, 2, "f16", 1, 1)

    def get_test_shape(self) -> tuple[int, int, int]:
        return 35, 3 * self._format.block_size, 21

    def build_test_plans(self, problem: Problem) -> list[Plan]:
        return [CublasPlan(problem, self._format)]

    def _launch_product(
        self, queue: Queue, weights: Weights, x: int, out: int, workspace: int, routes: int
    ) -> None:
        problem, normalizers = self.problem, weights.get_normalizers()
        token_count, row_count = problem.slot_count, problem.row_count
        column_count = problem.column_count
        slab, packed, scales = (
            workspace + offset for offset in (self._slab, self._packed, self._scales)
        )
        sizes = *problem.x_strides, column_count, self._run_count, token_count, 1
        queue.launch_blocks(self.pack_kernel, token_count, x, packed, scales, 0, *sizes)
        block_count = column_count // self._format.block_size
        for first_row in range(0, row_count, self._slab_row_count):
            slab_row_count = min(self._slab_row_count, row_count - first_row)
            source = weights.address + first_row * block_count * self._format.block_bytes
            arguments = slab_row_count, block_count, source, slab, normalizers + 4 * first_row
            queue.parallel_for(self.kernel, pad_to_panel(slab_row_count) * block_count, *arguments)
            addresses = slab, packed, out + 4 * first_row, workspace + self._library_workspace
            strides = self._run_count * K_TILE_COLUMNS, row_count
            multiply_float16(queue, addresses, (slab_row_count, token_count, column_count), strides)
        queue.launch_blocks(
            packing.build_rescale_kernel(), token_count, out, row_count, scales, normalizers
        )
