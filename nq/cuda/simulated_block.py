"""Reference implementations of `ThreadBlock`'s instructions, for Numba's simulator.

The staged code, which is compiled for the host, calls back into this module for each instruction.

Tensor-core registers are laid out as the PTX manual states. For lane `4 * g + t`:

    A register r holds row `g + 8 * (r % 2)`, and 2 columns from `2 * t + 8 * (r // 2)`.
    B register r holds column `g`, and 2 rows from `2 * t + 8 * r`.
    C register r holds row `g + 8 * (r // 2 % 2)`, column `8 * (r // 4) + 2 * t + r % 2`.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
from llvmlite import binding, ir

from nq.blocks.format import Format
from nq.cuda.intrinsics import WARP
from nq.cuda.simulated_threads import BlockScheduler
from nq.cuda.thread_block import ThreadBlock
from nq.kernels.lanes import F32, I32, I64, Value, make_constant
from nq.kernels.memory import Local, Pointer
from nq.kernels.staging import call_function

SHARED_BYTES = 1 << 18  # also their alignment, since a wgmma descriptor has 18 bits of address
MAX_OPERAND_COUNT = 136
DTYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16}

_storage = np.empty(2 * SHARED_BYTES, np.uint8)
shared_memory = _storage[-_storage.ctypes.data % SHARED_BYTES :][:SHARED_BYTES]
_SHARED_ADDRESS = shared_memory.ctypes.data
_instructions: list[Callable[[Any], None]] = []


@ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)
def _execute_instruction(instruction: int, address: int, count: int) -> None:
    _instructions[instruction]((ctypes.c_int64 * count).from_address(address))


binding.add_symbol("nq_simulate", ctypes.cast(_execute_instruction, ctypes.c_void_p).value)


def _start_copy(operands: Any) -> None:
    """The copy happens only when its thread waits for it, which exposes a missing wait."""
    ctypes.memset(operands[0], 0xFF, 16)
    BlockScheduler.active.thread.copy_groups[-1].append(tuple(operands))


def _commit_copies(_: Any) -> None:
    BlockScheduler.active.thread.copy_groups.append([])


def _wait_for_copies(operands: Any) -> None:
    groups = BlockScheduler.active.thread.copy_groups
    while len(groups) - 1 > operands[0]:
        for destination, source, is_valid in groups.popleft():
            ctypes.memmove(destination, source if is_valid else bytes(16), 16)


def _read_launch_state(operands: Any) -> None:
    operands[:] = BlockScheduler.active.index, BlockScheduler.active.thread.index


def _run_collective(compute: Callable[[np.ndarray], Any], size: int, operands: Any) -> None:
    """Wait for a group of `size` threads, and replace their operands by `compute(operands)`."""
    if (group := BlockScheduler.active.wait_for_group(size, operands)) and len(operands):
        results = compute(np.array([member[:] for member in group]))
        for member, row in zip(group, results.tolist(), strict=True):
            member[: len(row)] = row


def _shuffle_words(operands: np.ndarray) -> np.ndarray:
    return operands[operands[:, 1], :1]


def _load_matrices(operands: np.ndarray) -> np.ndarray:
    lane, register = np.indices((WARP, 4))
    rows = operands[8 * register + lane // 4, 0] - _SHARED_ADDRESS
    return shared_memory.view(np.uint32)[rows // 4 + lane % 4]


def _multiply_fragments(element: str, has_descriptor: bool, operands: np.ndarray) -> np.ndarray:
    """Operands are C, then A, then B or its descriptor. The warp computes its own 16 rows."""
    words, a_start = operands.astype(np.uint32), -5 if has_descriptor else -6
    a = words[:, a_start : a_start + 4].copy().view(DTYPES[element])
    a = a.reshape(8, 4, 2, 2, 2).transpose(3, 0, 2, 1, 4).reshape(16, 16)
    c = words[:, :a_start].view(np.float32)
    if has_descriptor:
        start, k_stride, column_stride = ((operands[0, -1] >> b & 0x3FFF) * 16 for b in (0, 16, 32))
        k, column = np.indices((16, 2 * c.shape[1]))
        matrices = start + k // 8 * k_stride + column // 8 * column_stride
        b = shared_memory.view(DTYPES[element])[matrices // 2 + column % 8 * 8 + k % 8]
    else:
        b = words[:, -2:].copy().view(DTYPES[element])
        b = b.reshape(8, 4, 2, 2).transpose(2, 1, 3, 0).reshape(16, 8)
    lane, register = np.indices(c.shape)
    rows, columns = lane // 4 + 8 * (register // 2 % 2), 8 * (register // 4) + 2 * (lane % 4)
    with np.errstate(all="ignore"):
        product = a.astype(np.float64) @ b.astype(np.float64)
        return (c + product[rows, columns + register % 2]).astype(np.float32).view(np.uint32)


class SimulatedThreadBlock(ThreadBlock):
    def __init__(self, thread_count: int) -> None:
        self._slots = Local(MAX_OPERAND_COUNT, I64)
        super().__init__(thread_count, (8, 0))  # before sm_90: no dependent launch

    def _emit_callback(
        self, instruction: Callable[[Any], None], *operands: Value | int
    ) -> list[Value]:
        """Run `instruction` on the operands as int64 values, and return their updated values."""
        _instructions.append(instruction)
        slots = self._slots
        for index, value in enumerate(operands):
            if isinstance(value, Value):
                value = (value.view(I32) if value.is_float else value).to(I64, signed=False)
            slots[index] = value
        arguments = I64(len(_instructions) - 1), slots.address.ir, I64(len(operands))
        call_function("nq_simulate", ir.VoidType(), *arguments)
        return [slots[index] for index in range(len(operands))]

    def _emit_warp_callback(
        self, compute: Callable[..., Any], *operands: Value | int
    ) -> list[Value]:
        results = self._emit_callback(partial(_run_collective, compute, WARP), *operands)
        return [result.to(I32) for result in results]

    def read_launch_state(self) -> tuple[Value, Value, Pointer]:
        block, thread = self._emit_callback(_read_launch_state, 0, 0)
        return block, thread.to(I32), Pointer(make_constant(_SHARED_ADDRESS, I64))

    def synchronize_threads(self) -> None:
        self._emit_callback(partial(_run_collective, np.asarray, self.thread_count))

    def synchronize_warp(self) -> None:
        self._emit_warp_callback(np.asarray)

    def shuffle_xor(self, word: Value, distance: int) -> Value:
        return self._emit_warp_callback(_shuffle_words, word, self.lane ^ distance)[0].view(
            word.element
        )

    def broadcast_first_lane(self, word: Value) -> Value:
        return self._emit_warp_callback(_shuffle_words, word, 0)[0]

    def make_opaque(self, word: Value) -> Value:
        return word

    def cache_codebook(self, format: Format) -> None:
        """`GenericCudaTarget` reads the constant table."""

    def copy_async(self, destination: Pointer, source: Pointer, is_valid: Value) -> None:
        self._emit_callback(_start_copy, destination.address, source.address, is_valid)

    def commit_copies(self) -> None:
        self._emit_callback(_commit_copies)

    def wait_for_copies(self, pending_count: int) -> None:
        self._emit_callback(_wait_for_copies, pending_count)

    def load_matrices(self, row: Pointer) -> list[Value]:
        return self._emit_warp_callback(_load_matrices, row.address, 0, 0, 0)

    def multiply_in_warp(
        self, a: Sequence[Value], b: Sequence[Value], c: Sequence[Value], element: str
    ) -> list[Value]:
        sums = self._emit_warp_callback(
            partial(_multiply_fragments, element, len(b) == 1), *c, *a, *b
        )
        return [word.view(F32) for word in sums[: len(c)]]

    def issue_wgmma(
        self, a: Sequence[Value], descriptor: Value, c: Sequence[Value], element: str
    ) -> list[Value]:
        return self.multiply_in_warp(a, [descriptor], c, element)

    # Simulated wgmma instructions are synchronous, so they need no fences or waits.

    def fence_async_proxy(self) -> None: ...

    def fence_wgmma(self, operands: Sequence[Value]) -> list[Value]:
        return list(operands)

    def commit_wgmma_group(self) -> None: ...

    def wait_for_wgmma(self, pending_count: int, sums: Sequence[Value] = ()) -> list[Value]:
        return list(sums)
