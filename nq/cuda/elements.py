"""Weights in GPU memory that have one element each: a float, or an int8 code."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Literal

import numpy as np

from nq.blocks.int8 import UNSCALED, Int8
from nq.cuda.array import DeviceArray
from nq.cuda.dense import convert_elements
from nq.cuda.device import Device, Queue, get_device
from nq.cuda.weights import FLOAT32, DeviceWeights, get_planner

INT8 = np.dtype(np.int8)


class DeviceDenseMatrix(DeviceWeights):
    """A view of `values`, with any strides. `format` is `UNSCALED` if they are floats."""

    has_blocks: Literal[False] = False

    def __init__(self, values: DeviceArray, format: Int8) -> None:
        self.values, self.format, self.stream = values, format, values.stream
        self.gpu = values.gpu or get_device(0)
        self.device, self.address = self.gpu.name, values.address
        self.scheme_arguments = format.kernel_arguments[:2]
        self.row_count, self.column_count = (0, 0, *values.shape)[-2:]
        shape = math.prod(values.shape[:-1]), self.column_count
        strides, is_aligned = (0, 0, 0, *values.strides)[-3:], not values.address % 16
        self._planner = get_planner(
            self.from_host, self.gpu, values.dtype, strides, shape, is_aligned
        )

    @classmethod
    def from_host(cls, queue: Queue, dtype: np.dtype, values: np.ndarray) -> DeviceDenseMatrix:
        """Upload `values`, which already have `dtype`. This is a `WeightsFactory`."""
        return cls(DeviceArray.from_host(queue.device, values, queue), UNSCALED)

    @classmethod
    def quantize_chunks(
        cls,
        gpu: Device,
        format: Int8,
        shape: tuple[int, ...],
        chunks: Iterable[tuple[int, DeviceArray]],
    ) -> DeviceDenseMatrix:
        """Quantize a weight of `shape`, given as (first row, matrix) `chunks`."""
        codes = DeviceArray.empty(gpu, shape, INT8)
        for first_row, chunk in chunks:
            with Queue(gpu, None, [chunk.stream]) as queue:
                out = codes.address + first_row * chunk.shape[1]
                convert_elements(queue, chunk, out, INT8, format)
                queue.synchronize()
        return cls(codes, format)

    def read_encoded(self) -> np.ndarray:
        return self.values.copy_to_host()

    def gather_rows(self, row_indices: np.ndarray) -> DeviceArray:
        """Return `self[row_indices]` as a new float32 array."""
        shape = *row_indices.shape, self.column_count
        with Queue(self.gpu, None, [self.stream]) as queue:
            rows = DeviceArray.empty(self.gpu, shape, self.values.dtype, queue)
            out = DeviceArray.empty(self.gpu, shape, FLOAT32, queue)
            self.values.take_rows(queue, row_indices.ravel(), rows.address)
            convert_elements(queue, rows, out.address, FLOAT32, self.format)
        return out

    def _decode_weights(self, queue: Queue, dtype: np.dtype, out: int) -> None:
        convert_elements(queue, self.values, out, dtype, self.format)

    def _can_write_directly(self, out: DeviceArray, x: DeviceArray | None) -> bool:
        """These kernels read the weights and `x` while they write, so `out` must alias neither."""
        return out.is_contiguous and not (
            out.may_share_memory(self.values) or (x is not None and out.may_share_memory(x))
        )
