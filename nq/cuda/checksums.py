"""The checksum of a dense device array, computed without copying the array to the host."""

from __future__ import annotations

import hashlib

import numpy as np

from nq.cuda.array import DeviceArray
from nq.cuda.convert import locate_element
from nq.cuda.jit import Kernel, cache_kernel, define_parallel_kernel
from nq.kernels.hashing import mix_word
from nq.kernels.lanes import I16, I32, Value, loop
from nq.kernels.memory import Local, Pointer

MAX_THREAD_COUNT, MIN_ELEMENTS_PER_THREAD = 1 << 16, 256


@cache_kernel
def build_checksum_kernel(itemsize: int) -> Kernel:
    """Each thread hashes every `thread_count`-th element into one word of `out`."""

    def hash_elements(
        thread: Value,
        thread_count: Value,
        out: Value,
        size: Value,
        column_count: Value,
        source: Value,
        row_stride: Value,
        column_stride: Value,
    ) -> None:
        state = Local(1, I32, fill=1)
        for index in loop(size, thread, thread_count):
            element = locate_element(index, column_count, source, row_stride, column_stride)
            for offset in range(0, itemsize, 4):
                word = (element + offset).load(I16 if itemsize == 2 else I32)
                state[0] = mix_word(state[0], word.to(I32, signed=False))
        (Pointer(out) + 4 * thread).store(state[0])

    return define_parallel_kernel(hash_elements)


def compute_checksum(array: DeviceArray) -> bytes:
    """Wait for the work that produces the non-empty float `array`, and return its digest."""
    digest, kernel = hashlib.sha256(), build_checksum_kernel(array.dtype.itemsize)
    with array.open_blocking_queue() as queue:
        for _, matrix in array.iterate_matrices():
            thread_count = min(MAX_THREAD_COUNT, matrix.size // MIN_ELEMENTS_PER_THREAD + 1)
            out, hashes = queue.allocate_memory(4 * thread_count), np.empty(thread_count, np.uint32)
            source = matrix.size, matrix.shape[1], *matrix.kernel_arguments
            queue.parallel_for(kernel, thread_count, thread_count, out.address, *source)
            digest.update(queue.download_array(out.address, hashes).tobytes())
    return digest.digest()
