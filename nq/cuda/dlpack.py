"""Reading and building DLPack capsules for device arrays. The structures follow dlpack.h."""

from __future__ import annotations

import ctypes
from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numpy as np

CUDA_DEVICE = 2
TYPE_CODES = {0: "int", 1: "uint", 2: "float", 4: "bfloat"}
VERSION = 1, 0
READ_ONLY_FLAG = 1
VERSIONED_NAME, LEGACY_NAME = b"dltensor_versioned", b"dltensor"

_is_capsule = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (("header", ctypes.c_uint64 * 3), ("flags", ctypes.c_uint64), ("tensor", _Tensor))


def _open_capsule(capsule: Any) -> tuple[_Tensor, bool]:
    """Return the tensor and whether it is read-only, which is assumed before DLPack 1.0."""
    if not _is_capsule(capsule, VERSIONED_NAME):
        return _Tensor.from_address(_get_pointer(capsule, LEGACY_NAME)), True
    versioned = _VersionedTensor.from_address(_get_pointer(capsule, VERSIONED_NAME))
    return versioned.tensor, bool(versioned.flags & READ_ONLY_FLAG)


def request_capsule(array: Any, stream: int) -> Any:
    try:
        return array.__dlpack__(stream=stream, max_version=VERSION)
    except TypeError:  # the producer does not support versioned capsules
        return array.__dlpack__(stream=stream)


def read_capsule(capsule: Any) -> tuple[dict[str, Any], np.dtype]:
    """Return the CUDA array interface and dtype of `capsule`, which owns the memory."""
    tensor, is_read_only = _open_capsule(capsule)
    name = f"{TYPE_CODES.get(tensor.code, f'code {tensor.code}, ')}{tensor.bits}"
    if tensor.lanes != 1 or name not in np.sctypeDict:
        raise TypeError(f"a DLPack array of type {name} with {tensor.lanes} lanes is not supported")
    dtype = np.dtype(name)
    strides = (
        [dtype.itemsize * n for n in tensor.strides[: tensor.ndim]] if tensor.strides else None
    )
    interface = {
        "shape": tensor.shape[: tensor.ndim] if tensor.ndim else (),
        "strides": strides or None,
        "typestr": dtype.str,
        "data": (tensor.data + tensor.byte_offset, is_read_only),
    }
    return interface, dtype


def build_capsule(array: Any, max_version: tuple[int, int] | None) -> Any:
    """Export the `DeviceArray` `array`.

    NumPy builds the capsule and its deleter from an ndarray at the device address, which is never
    dereferenced. The device and dtype fields are then overwritten.
    """
    is_bfloat16 = array.dtype == ml_dtypes.bfloat16
    interface = array.__cuda_array_interface__ | ({"typestr": "<u2"} if is_bfloat16 else {})
    view = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
    tensor, _ = _open_capsule(capsule := view.__dlpack__(max_version=max_version))
    tensor.device[:] = array.__dlpack_device__()
    if is_bfloat16:
        tensor.code = next(code for code, name in TYPE_CODES.items() if name == "bfloat")
    return capsule
