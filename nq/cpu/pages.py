"""The paged layout of the float16 KV cache, and the kernel that stores keys and values in it.

Each head's cache is a contiguous array of pages. A page holds `PAGE_SIZE` positions, in rows of
`PAGE_SIZE` elements: first the keys, transposed, then the values, in strips of that width.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba.core import cgutils

from nq.blocks.arithmetic import divide_up
from nq.cpu.isa import get_host_isa
from nq.cpu.jit import kernel, staged
from nq.kernels.floats import narrow
from nq.kernels.lanes import F32, I8, I16, I64, Value, loop, multiply_add, shuffle
from nq.kernels.memory import Pointer
from nq.kernels.staging import get_builder

CACHE_DTYPE = np.dtype(np.float16)
VECTORS_PER_ROW = 4
PAGE_SIZE = VECTORS_PER_ROW * get_host_isa().lane_count
PAGE_ROW_BYTES = 2 * PAGE_SIZE


class HeadLayout(NamedTuple):
    """The compile-time parameters of an attention head."""

    size: int
    rope_interleaved: bool  # RoPE pairs adjacent elements, or else those of the two halves

    @property
    def padded_size(self) -> int:
        """The head size, rounded up to whole strips of values."""
        return divide_up(self.size, PAGE_SIZE) * PAGE_SIZE

    @property
    def page_row_count(self) -> int:
        return self.size + self.padded_size

    @property
    def page_bytes(self) -> int:
        return self.page_row_count * PAGE_ROW_BYTES

    def apply_rope(self, source: Pointer, rope_cos_sin: Pointer) -> Value:
        """Load and rotate one head. `rope_cos_sin` holds each pair's cosine, then each sine."""
        index, half = np.arange(self.size), self.size // 2
        pair, is_second = divmod(index, 2) if self.rope_interleaved else divmod(index, half)[::-1]
        partner = index ^ 1 if self.rope_interleaved else (index + half) % self.size
        x, cos_sin = source.load(F32, self.size), rope_cos_sin.load(F32, self.size)
        cosines, sines = shuffle(cos_sin, cos_sin, pair), shuffle(cos_sin, cos_sin, half + pair)
        return multiply_add(shuffle(-x, x, partner + is_second * self.size), sines, x * cosines)


class SequenceHead(NamedTuple):
    """One key-value head of one sequence in the batch."""

    sequence: Value
    head: Value
    first_position: Value  # position of the sequence's first new token
    pages: Pointer

    @staticmethod
    def from_index(
        index: Value, head_count: Value, cache_positions: Value, cache: Value, head_stride: Value
    ) -> SequenceHead:
        """`cache_positions` holds each sequence's cache slot and first position, as int64."""
        sequence, head = index // head_count, index % head_count
        slot, first_position = (
            (Pointer(cache_positions) + 16 * sequence + offset).load(I64) for offset in (0, 8)
        )
        pages = Pointer(cache) + (slot * head_count + head) * head_stride
        return SequenceHead(sequence, head, first_position, pages)


def allocate_stack_floats(count: int) -> Pointer:
    memory = cgutils.alloca_once(get_builder(), F32, count)
    memory.align = 64
    return Pointer(get_builder().bitcast(memory, I8.as_pointer()))


@kernel
def compile_store_keys_values(layout: HeadLayout) -> Callable[..., None]:
    """Compile the task that appends the rotated keys and the values of one `SequenceHead`."""
    size = layout.size

    @staged
    def store_tokens(
        index: Value,
        head_count: Value,
        token_count: Value,
        rope_cos_sin: Value,
        k: Value,
        v: Value,
        *cache_arguments: Value,
    ) -> None:
        kv_head = SequenceHead.from_index(index, head_count, *cache_arguments)
        key = allocate_stack_floats(size)
        for token in loop(token_count):
            row, position = kv_head.sequence * token_count + token, kv_head.first_position + token
            offset = 4 * size * (row * head_count + kv_head.head)
            page = kv_head.pages + position // PAGE_SIZE * layout.page_bytes
            rotated = layout.apply_rope(Pointer(k) + offset, Pointer(rope_cos_sin) + 4 * size * row)
            key.store(narrow(rotated, CACHE_DTYPE))
            for i in loop(size):
                pointer = page + i * PAGE_ROW_BYTES + position % PAGE_SIZE * 2
                pointer.store((key + 2 * i).load(I16))
            for first in range(0, size, PAGE_SIZE):
                value = (Pointer(v) + offset + 4 * first).load(F32, min(PAGE_SIZE, size - first))
                pointer = page + (size + first + position % PAGE_SIZE) * PAGE_ROW_BYTES
                pointer.store(narrow(value, CACHE_DTYPE))

    def store_keys_values(
        task_index: int,
        _: int,
        head_count: int,
        token_count: int,
        rope_cos_sin: int,
        k: int,
        v: int,
        cache_positions: int,
        cache: int,
        head_stride: int,
    ) -> None:
        cache_arguments = cache_positions, cache, head_stride
        store_tokens(task_index, head_count, token_count, rope_cos_sin, k, v, *cache_arguments)

    return store_keys_values
