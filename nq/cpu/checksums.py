"""Multithreaded checksums of consecutive memory segments, which detect modified arrays."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

import numpy as np

from nq.blocks.arithmetic import divide_up
from nq.cpu.isa import get_host_isa
from nq.cpu.jit import kernel, staged
from nq.cpu.pool import pool
from nq.cpu.vectors import iterate_vectors
from nq.kernels.hashing import MULTIPLIER, mix_word
from nq.kernels.lanes import I32, I64, Value, loop, make_constant
from nq.kernels.memory import Local, Pointer

STATE_COUNT = 8  # independent vectors, which hide the multiplication's latency


@kernel
def _compile_checksum() -> Callable[..., None]:
    lane_count = get_host_isa().lane_count
    step = 4 * lane_count * STATE_COUNT
    lane_factors = [pow(MULTIPLIER, lane + 3, 2**63) for lane in range(lane_count)]

    @staged
    def hash_segment(start: Value, byte_count: Value, out: Value) -> None:
        states, tail_start = Local(STATE_COUNT, I32, fill=1), byte_count // step * step
        for offset in loop(tail_start, 0, step):
            for index in range(STATE_COUNT):
                words = (Pointer(start) + offset + 4 * lane_count * index).load(I32, lane_count)
                states[index] = mix_word(states[index], words)
        for word, valid_count in iterate_vectors((byte_count - tail_start) // 4):
            words = (Pointer(start) + tail_start + 4 * word).load(I32, lane_count, valid_count)
            states[0] = mix_word(states[0], words)
        state = reduce(lambda state, other: mix_word(mix_word(state, 0), other), states)
        terms = state.to(I64, signed=False) * make_constant(lane_factors, I64, lane_count)
        Pointer(out).store(terms.reduce("add"))

    def hash_segments(
        task_index: int, _: int, segment_bytes: int, byte_count: int, data: int, out: int
    ) -> None:
        offset = task_index * segment_bytes
        hash_segment(data + offset, min(segment_bytes, byte_count - offset), out + 8 * task_index)

    return hash_segments


def compute_checksums(data: np.ndarray, segment_bytes: int) -> np.ndarray:
    """Return one int64 for each segment of `data`, a non-empty contiguous uint8 vector.

    `segment_bytes` is a multiple of 4. The values depend on the instruction set.
    """
    checksums = np.empty(divide_up(data.size, segment_bytes), np.int64)
    pool.run(_compile_checksum(), len(checksums), segment_bytes, data.size, data, checksums)
    checksums[-1] ^= int.from_bytes(data[data.size // 4 * 4 :].tobytes())  # a partial last word
    return checksums
