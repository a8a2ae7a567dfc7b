"""Arrays next to guard pages, so that a kernel's out-of-bounds access causes a segfault."""

import contextlib
import ctypes
import mmap
import sys
from unittest import mock

import numpy as np

from nq.blocks.arithmetic import divide_up

EDGES = ("end", "start")


def _protect_pages(pages):
    start, size = ctypes.c_void_p(pages.ctypes.data), ctypes.c_size_t(pages.size)
    if sys.platform == "win32":
        assert ctypes.windll.kernel32.VirtualProtect(start, size, 1, (ctypes.c_ulong * 1)())
    else:
        assert ctypes.CDLL(None).mprotect(start, size, 0) == 0


def copy_with_guard_pages(array, edge="end"):
    """Return a C-contiguous copy of `array` whose `edge` adjoins 1 MiB of inaccessible pages."""
    guard_size, size = 1 << 20, divide_up(array.nbytes, mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, guard_size + size + guard_size), np.uint8)
    _protect_pages(memory[:guard_size])
    _protect_pages(memory[-guard_size:])
    start = guard_size + (size - array.nbytes if edge == "end" else 0)
    copy = np.ndarray(array.shape, array.dtype, memory, start)
    copy[...] = array
    return copy


@contextlib.contextmanager
def guard_allocations(edge):
    """Give `np.zeros` and `np.empty` guard pages. Numba cannot compile within this context."""
    zeros = np.zeros

    def allocate_zeros(*args, **kwargs):
        return copy_with_guard_pages(zeros(*args, **kwargs), edge)

    def allocate_poisoned(*args, **kwargs):
        """Fill with 0xFF bytes, so that uninitialized floats read as NaN."""
        array = allocate_zeros(*args, **kwargs)
        if array.nbytes:
            array.reshape(-1).view(np.uint8)[:] = 0xFF
        return array

    with (
        mock.patch.multiple(np, zeros=allocate_zeros, empty=allocate_poisoned),
        mock.patch("nq.cpu.memory.ALIGNMENT", 1),  # padding would hide an overrun
    ):
        yield
