"""The base class of weights on a GPU, which multiplies and dequantizes, and its plan cache."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, Literal

import numpy as np

from nq.blocks.format import Format
from nq.cuda.array import DeviceArray, find_row_layout
from nq.cuda.device import Device, Queue
from nq.cuda.panels import PIECE_BYTES
from nq.cuda.plans import Plan, Problem, plan_without_tensor_cores
from nq.cuda.tiling import iterate_candidate_plans
from nq.cuda.verification import WeightsFactory, is_verified

DenseOperand = DeviceArray | np.ndarray
FLOAT32 = np.dtype(np.float32)
MAX_PLAN_COUNT = 256  # cached for one tensor type and shape


class Planner:
    """Makes and caches the plans for all weights of one tensor type and shape on one GPU."""

    def __init__(
        self,
        upload_weights: WeightsFactory,
        gpu: Device,
        tensor_type: Format | np.dtype,
        strides: tuple[int, ...],
        shape: tuple[int, int],
        is_aligned: bool,
    ) -> None:
        self._upload_weights, self._gpu, self._tensor_type = upload_weights, gpu, tensor_type
        self._strides, self._shape = strides, shape
        self._fits_tensor_cores = gpu.properties.capability >= (8, 0) and shape[1] > 0
        if not isinstance(tensor_type, Format):
            sizes = *strides[:2], shape[1] * tensor_type.itemsize
            self._fits_tensor_cores &= is_aligned and strides[2] == tensor_type.itemsize < 8
            self._fits_tensor_cores &= not any(size % PIECE_BYTES for size in sizes)
        self.plans: dict[tuple[Any, ...], Plan] = {}

    def add_plan(self, key: tuple[Any, ...]) -> Plan:
        (
            (x_row_count, *x_strides),
            x_dtype,
            float_activations,
            row_count,
            slots_per_row,
            index_dtype,
        ) = key
        problem = Problem(
            self._gpu,
            self._tensor_type,
            self._strides,
            self._shape[0] // row_count,
            row_count,
            self._shape[1],
            x_dtype,
            tuple(x_strides),
            x_row_count * slots_per_row,
            slots_per_row,
            index_dtype,
        )
        candidates = (
            iterate_candidate_plans(problem)
            if self._fits_tensor_cores and not float_activations
            else ()
        )
        verified = (plan for plan in candidates if is_verified(plan, self._upload_weights))
        plan = next(verified, None) or plan_without_tensor_cores(problem, float_activations)
        if len(self.plans) >= MAX_PLAN_COUNT:
            self.plans.clear()
        self.plans[key] = plan
        return plan


get_planner = lru_cache(1024)(Planner)


class DeviceWeights:
    """Callers validate the arguments. A result is on the host if `x` or `out` is."""

    is_on_host: Literal[False] = False
    gpu: Device
    device: str
    address: int
    stream: int | None = None  # where work that writes the weights may be pending
    scheme_arguments = 0, 0
    _planner: Planner

    def get_normalizers(self) -> int:
        raise NotImplementedError

    def _decode_weights(self, queue: Queue, dtype: np.dtype, out: int) -> None:
        raise NotImplementedError

    def _can_write_directly(self, out: DeviceArray, x: DeviceArray | None) -> bool:
        """Return whether kernels may write `out` without a temporary array."""
        return out.is_contiguous and not out.address % 16

    def dequantize(
        self, shape: tuple[int, ...], dtype: np.dtype, out: DenseOperand | None, stream: Any
    ) -> DenseOperand:
        with Queue(self.gpu, stream, (self.stream, getattr(out, "stream", None))) as queue:
            if isinstance(out, DeviceArray) and self._can_write_directly(out, None):
                result = out
            else:
                result = DeviceArray.empty(self.gpu, shape, dtype, queue)
            if 0 not in shape:
                self._decode_weights(queue, dtype, result.address)
            return result if out is None or out is result else _copy_result(queue, result, out)

    def multiply(
        self,
        x: DenseOperand,
        shape: tuple[int, ...],
        float_activations: bool,
        out: DenseOperand | None,
        stream: Any,
        indices: DenseOperand | None = None,
        slots_per_row: int = 1,
    ) -> DenseOperand:
        """With `indices`, each slot is multiplied by its expert, which has `shape[-1]` rows."""
        streams = [self.stream, getattr(x, "stream", None), getattr(out, "stream", None)]
        if indices is not None:
            self.gpu.check_errors()
            streams.append(getattr(indices, "stream", None))
        with Queue(self.gpu, stream, streams) as queue:
            if not isinstance(x, DeviceArray):
                x = DeviceArray.from_host(self.gpu, x, queue)
                out = np.empty(shape, FLOAT32) if out is None else out
            if isinstance(out, DeviceArray) and self._can_write_directly(out, x):
                result = out
            else:
                result = DeviceArray.empty(self.gpu, shape, FLOAT32, queue)
            if 0 not in shape:
                if (row_layout := find_row_layout(x.shape, x.strides)) is None:
                    x = x.make_contiguous(queue)
                    row_layout = find_row_layout(x.shape, x.strides)
                index_dtype, index_address = None, 0
                if indices is not None:
                    indices = _as_contiguous_device_array(queue, indices)
                    index_dtype, index_address = indices.dtype, indices.address
                key = row_layout, x.dtype, float_activations, shape[-1], slots_per_row, index_dtype
                plan = self._planner.plans.get(key) or self._planner.add_plan(key)
                plan.launch_kernels(queue, self, x.address, result.address, index_address)
            return result if out is None or out is result else _copy_result(queue, result, out)


def _as_contiguous_device_array(queue: Queue, array: DenseOperand) -> DeviceArray:
    if isinstance(array, np.ndarray):
        return DeviceArray.from_host(queue.device, array, queue)
    return array.make_contiguous(queue)


def _copy_result(queue: Queue, result: DeviceArray, out: DenseOperand) -> DenseOperand:
    if isinstance(out, np.ndarray):
        out[...] = result.copy_to_host()
    else:
        out.copy_from(queue, result)
    return out
