"""CUDA's implementation of `nq.backend.GpuBackend`, through which higher packages use it."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from nq.backend import GpuBackend
from nq.blocks.format import Format
from nq.blocks.int8 import Int8
from nq.cuda.array import DeviceArray
from nq.cuda.checksums import compute_checksum
from nq.cuda.dense import add_rows, find_extremes
from nq.cuda.device import Device, Queue, get_device
from nq.cuda.elements import DeviceDenseMatrix
from nq.cuda.factoring import DeviceFeedback, compute_feedback
from nq.cuda.outer_products import DeviceSums, add_outer_products
from nq.cuda.squares import add_squares
from nq.cuda.storage import DeviceMatrix


def _get_device_by_name(device: str) -> Device:
    """`device` is "cuda:N", or "cuda" for the first GPU."""
    return get_device(int(device[len("cuda:") :] or 0))


class _Backend:
    add_outer_products = staticmethod(add_outer_products)
    add_rows = staticmethod(add_rows)
    add_squares = staticmethod(add_squares)
    compute_checksum = staticmethod(compute_checksum)
    compute_feedback = staticmethod(compute_feedback)
    find_extremes = staticmethod(find_extremes)
    wrap_cuda_array = staticmethod(DeviceArray.from_interface)
    wrap_dense_matrix = staticmethod(DeviceDenseMatrix)
    wrap_dlpack_array = staticmethod(DeviceArray.from_dlpack)
    wrap_torch_tensor = staticmethod(DeviceArray.from_torch)

    def allocate_block_matrix(
        self, device: str, format: Format, row_count: int, column_count: int
    ) -> DeviceMatrix:
        return DeviceMatrix(_get_device_by_name(device), format, row_count, column_count)

    def quantize_to_int8(
        self,
        device: str,
        format: Int8,
        shape: tuple[int, ...],
        chunks: Iterable[tuple[int, DeviceArray]],
    ) -> DeviceDenseMatrix:
        return DeviceDenseMatrix.quantize_chunks(_get_device_by_name(device), format, shape, chunks)

    def upload_array(self, device: str, array: np.ndarray) -> DeviceArray:
        return DeviceArray.from_host(_get_device_by_name(device), array)

    def upload_block_matrix(self, device: str, format: Format, encoded: np.ndarray) -> DeviceMatrix:
        with Queue(_get_device_by_name(device)) as queue:
            return DeviceMatrix.from_host(queue, format, encoded)

    def upload_sums(self, device: str, sums: np.ndarray) -> DeviceSums:
        return DeviceSums.from_host(_get_device_by_name(device), sums)


BACKEND: GpuBackend[DeviceArray, DeviceSums, DeviceFeedback] = _Backend()
