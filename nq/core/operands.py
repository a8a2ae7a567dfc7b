"""Validate and move the dense operands of public operations, on the host or on a GPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from nq.backend import DenseArray, GpuArray, Stream
from nq.blocks.format import Format
from nq.blocks.int8 import Int8
from nq.core.devices import get_cuda_backend, normalize_device_name
from nq.core.lazy_node import LazyNode
from nq.core.validation import FLOAT_DTYPE_CHOICES, FLOAT_DTYPE_NAMES

DLPACK_CUDA_DEVICES = 2, 13  # kDLCUDA and kDLCUDAManaged


class LazyOperand(LazyNode):
    """The base class of `nq.Lazy`, by which lower packages recognize it and dispatch to it."""

    shape: tuple[int, ...]
    dtype: np.dtype
    format: Format | Int8 | None
    quantize: Callable[..., Any]
    dequantize: Callable[..., Any]
    matmul: Callable[..., Any]


def reject_eager_options(out: object, stream: Stream) -> None:
    if out is not None or stream is not None:
        raise TypeError("a lazy operation takes no out= or stream=")


def as_dense(values: Any) -> DenseArray:
    """Return `values` as an ndarray, or as a `GpuArray` if on a GPU. An array is not copied."""
    if type(values) is np.ndarray:
        return values
    if not isinstance(values, np.ndarray):
        array = find_device_array(values)
        return np.asarray(values) if array is None else array
    if np.ma.is_masked(values):
        raise ValueError(
            "a masked array has no values at its masked elements: "
            "replace them with filled(0), or select the unmasked rows"
        )
    return np.asarray(values)


def find_device_array(values: Any) -> GpuArray | None:
    """Return a `GpuArray` view of `values`, or None if they are not on a GPU."""
    module = type(values).__module__
    if module == "nq.cuda.array":
        return values
    if module == "torch" and getattr(values, "is_cuda", False):
        return get_cuda_backend().wrap_torch_tensor(values)
    # Libraries rebuild the interface on each access, so it is read only once.
    if (interface := getattr(values, "__cuda_array_interface__", None)) is not None:
        return get_cuda_backend().wrap_cuda_array(values, interface)
    if (
        hasattr(values, "__dlpack_device__")
        and values.__dlpack_device__()[0] in DLPACK_CUDA_DEVICES
    ):
        return get_cuda_backend().wrap_dlpack_array(values)
    return None


def to_host(values: Any) -> np.ndarray:
    """Return `values` as an ndarray. Only an array on a GPU is copied."""
    array = as_dense(values)
    return array if isinstance(array, np.ndarray) else array.copy_to_host()


def to_device(array: DenseArray, device: str) -> DenseArray:
    """Copy `array` to `device`, or return it unchanged if it is already there."""
    if (device := normalize_device_name(device)) == array.device:
        return array
    host_array = to_host(array)
    return host_array if device == "cpu" else get_cuda_backend().upload_array(device, host_array)


def check_devices(weight_device: str, stream: Stream, **arrays: DenseArray | None) -> None:
    """Raise unless `arrays` are on the host or on `weight_device`. A `stream` requires a GPU."""
    for name, array in arrays.items():
        if array is not None and array.device not in ("cpu", weight_device):
            if array.device == "cuda" and weight_device != "cpu":  # an empty array matches any GPU
                continue
            raise ValueError(
                f"{name} is on {array.device} but the weight is on {weight_device}: "
                f"move it with w.to_device({array.device!r})"
            )
    if stream is not None and weight_device == "cpu":
        raise ValueError("a stream was given, but the weight is on the cpu")


def as_floats(values: Any, name: str) -> DenseArray:
    """Like `as_dense`, but require a supported float dtype. `name` labels the error."""
    array = as_dense(values)
    if array.dtype.type.__name__ not in FLOAT_DTYPE_NAMES:
        raise TypeError(f"{name} must be {FLOAT_DTYPE_CHOICES}, not {array.dtype}")
    return array


def check_out(out: Any, shape: tuple[int, ...], dtype: np.dtype) -> DenseArray:
    """Return `out`, or its `GpuArray` view, if it is writeable and has `shape` and `dtype`."""
    array: DenseArray | None
    if isinstance(out, np.ndarray):
        array, is_writeable = out, out.flags.writeable
    elif (array := find_device_array(out)) is not None:
        is_writeable = array.writeable
    else:
        raise TypeError(f"out must be a NumPy array or a device array, not {type(out).__name__}")
    if array.dtype != dtype:
        raise TypeError(f"out must be {dtype}, not {array.dtype}")
    if array.shape != shape:
        raise ValueError(f"out must have shape {shape}, not {array.shape}")
    if not is_writeable:
        raise ValueError("out is read-only")
    return array
