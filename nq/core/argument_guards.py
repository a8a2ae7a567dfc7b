"""Protect a lazy or background call from later writes to its arguments.

Small arguments are copied. Large arrays are checksummed at the call, and verified after each use.
"""

from __future__ import annotations

import copy
import mmap
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from nq.backend import DenseArray, GpuArray
from nq.core.devices import get_cpu_backend, get_cuda_backend
from nq.core.operands import find_device_array, to_host
from nq.core.row_chunks import COPY_ELEMENTS, split_array

MAX_COPIED_BYTES = 1 << 16  # a larger array is checksummed instead
SEGMENT_BYTES = 1 << 18  # for each checksum, so that a view is verified without the whole array


class Guard(ABC):
    """The checksums of an array at the time of a call. `name` labels the error."""

    def __init__(self, array: DenseArray, name: str) -> None:
        self._name, self._shape = name, array.shape

    def check_unchanged(self, view: Any) -> None:
        """Raise if the part of the array that `view` spans has been modified."""
        if not self._is_unchanged(view):
            raise ValueError(
                f"{self._name}, of shape {self._shape}, was modified after the call that took it; "
                "leave it unchanged until result() returns, or pass a copy"
            )

    @abstractmethod
    def is_view(self, value: Any) -> bool:
        """Whether `value` may share memory with the array."""

    @abstractmethod
    def _is_unchanged(self, view: Any) -> bool: ...


class HostGuard(Guard):
    def __init__(self, array: np.ndarray, name: str) -> None:
        super().__init__(array, name)
        # Drop broadcast axes and sort the axes by stride, which makes most arrays contiguous.
        keys = (slice(None, None, np.sign(step)) if step else slice(1) for step in array.strides)
        array = array[*keys]
        self._array = array.transpose(np.argsort(array.strides)[::-1])
        self._checksums = self._compute_checksums(0, array.nbytes)

    def is_view(self, value: Any) -> bool:
        return isinstance(value, np.ndarray) and np.may_share_memory(value, self._array)

    def _is_unchanged(self, view: np.ndarray) -> bool:
        start, stop = 0, self._array.nbytes
        if self._array.flags.c_contiguous:
            start, stop = (address - self._array.ctypes.data for address in byte_bounds(view))
        first_segment = start // SEGMENT_BYTES
        checksums = self._compute_checksums(
            first_segment * SEGMENT_BYTES, stop + -stop % SEGMENT_BYTES
        )
        return np.array_equal(checksums, self._checksums[first_segment:][: len(checksums)])

    def _compute_checksums(self, start: int, stop: int) -> np.ndarray:
        """Checksum bytes `start` to `stop` of a contiguous array, or all of any other array."""
        backend = get_cpu_backend()
        if self._array.flags.c_contiguous:
            return backend.compute_checksums(_as_bytes(self._array)[start:stop], SEGMENT_BYTES)
        chunks = map(_as_bytes, split_array(self._array, COPY_ELEMENTS))
        return np.concatenate([backend.compute_checksums(chunk, SEGMENT_BYTES) for chunk in chunks])


class DeviceGuard(Guard):
    def __init__(self, array: GpuArray, name: str) -> None:
        super().__init__(array, name)
        self._array, self._checksum = array, get_cuda_backend().compute_checksum(array)

    def is_view(self, value: Any) -> bool:
        return getattr(value, "owner", None) is self._array.owner

    def _is_unchanged(self, view: Any) -> bool:
        return get_cuda_backend().compute_checksum(self._array) == self._checksum


def guard_array(array: DenseArray, name: str) -> tuple[DenseArray, Guard | None]:
    """Return the array to read later instead of `array`, and a guard if it can be modified."""
    if not isinstance(array, np.ndarray):
        return array, DeviceGuard(array, name) if array.size else None
    if array.nbytes <= MAX_COPIED_BYTES:
        return array.copy("K"), None
    view = array.view()  # because the caller may reshape `array` in place
    return view, None if _is_immutable(array) else HostGuard(array, name)


def copy_argument(value: Any) -> Any:
    """Return a host copy of an index, axis or shape, or of a tuple or dict of those."""
    if isinstance(value, tuple):
        return tuple(map(copy_argument, value))
    if isinstance(value, dict):
        return {key: copy_argument(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | memoryview):
        return to_host(value).copy()
    if (array := find_device_array(value)) is not None:
        return array.copy_to_host()
    return copy.deepcopy(value)


def _as_bytes(array: np.ndarray) -> np.ndarray:
    return array.ravel().view(np.uint8)


def _is_immutable(array: np.ndarray) -> bool:
    """Whether `array` is backed by `bytes` or a read-only mapping, not just a read-only view."""
    owner: Any = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return isinstance(owner, bytes | mmap.mmap) and memoryview(owner).readonly
