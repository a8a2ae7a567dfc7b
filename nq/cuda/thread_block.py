"""Staged PTX for a thread block's barriers, shuffles, asynchronous copies and tensor cores.

`nq.cuda.simulated_block` has a reference implementation of each instruction.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce

from llvmlite import ir

from nq.blocks.codes import Grid
from nq.blocks.format import Format
from nq.cuda.generic import pack_codebook
from nq.cuda.intrinsics import WARP, declare_shared, emit_ptx, get_shared_table_name
from nq.kernels.lanes import F32, I32, I64, Value, loop, reduce_pairwise
from nq.kernels.memory import Pointer, embed_table
from nq.kernels.staging import call_function

MATRIX_BYTES = 128  # an 8 x 8 matrix of 16-bit floats, the unit of ldmatrix and wgmma

Combine = Callable[[Value, Value], Value]


def _format_operands(first: int, count: int) -> str:
    return "{" + ", ".join(f"${index}" for index in range(first, first + count)) + "}"


def _split_offset(pointer: Pointer) -> tuple[Value, int]:
    """Return a base address and an immediate offset, so that their sum needs no register."""
    indices: list[ir.Value] = []
    base = pointer.ir
    while isinstance(base, ir.GEPInstr):
        indices, base = [*base.indices, *indices], base.pointer
    variables = (Value(index) for index in indices if not isinstance(index, ir.Constant))
    offset = sum(index.constant for index in indices if isinstance(index, ir.Constant))
    return reduce(Pointer.__add__, variables, Pointer(base)).address, offset


class ThreadBlock:
    """A one-dimensional thread block. Every thread of a warp must make each call."""

    def __init__(self, thread_count: int, capability: tuple[int, int]) -> None:
        self.thread_count, self.capability = thread_count, capability
        self.index, thread, self.shared = self.read_launch_state()
        self.thread = thread & (1 << (thread_count - 1).bit_length()) - 1  # tells LLVM its range
        self.lane, self.warp = self.thread % WARP, self.thread // WARP

    def read_launch_state(self) -> tuple[Value, Value, Pointer]:
        """Return the int64 block index, the int32 thread index and dynamic shared memory."""
        block, thread = (
            Value(call_function(f"llvm.nvvm.read.ptx.sreg.{r}.x", I32)) for r in ("ctaid", "tid")
        )
        return block.to(I64, signed=False), thread, declare_shared("nq_dynamic_shared", 0)

    def synchronize_threads(self) -> None:
        emit_ptx("bar.sync 0;", volatile=True)

    def synchronize_warp(self) -> None:
        emit_ptx("bar.warp.sync -1;", volatile=True)

    def shuffle_xor(self, word: Value, distance: int) -> Value:
        """Return the 32-bit `word` of the lane whose index is this lane's xor `distance`."""
        template = f"shfl.sync.bfly.b32 $0, $1, {distance}, 31, -1;"
        return emit_ptx(template, [word.element], [word], volatile=True)[0]

    def broadcast_first_lane(self, word: Value) -> Value:
        """Return lane 0's `word`, which the assembler then knows to be warp-uniform."""
        return emit_ptx("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", [I32], [word], volatile=True)[0]

    def make_opaque(self, word: Value) -> Value:
        """Return `word` through an optimization barrier, so that LLVM cannot hoist its uses."""
        return emit_ptx("mov.b32 $0, $1;", [I32], [word], volatile=True)[0]

    def reduce_in_warp(self, combine: Combine, word: Value) -> Value:
        for distance in (16, 8, 4, 2, 1):
            word = combine(word, self.shuffle_xor(word, distance))
        return word

    def reduce_in_block(self, combiners: Sequence[Combine], words: Sequence[Value]) -> list[Value]:
        """Combine each of `words` over all threads; each takes a word of shared memory per warp."""
        warps = range(self.thread_count // WARP)
        starts = [self.shared + 4 * len(warps) * index for index in range(len(words))]
        for start, combine, word in zip(starts, combiners, words, strict=True):
            (start + 4 * self.warp).store(self.reduce_in_warp(combine, word))
        self.synchronize_threads()
        return [
            reduce_pairwise(combine, [(start + 4 * warp).load(word.element) for warp in warps])
            for start, combine, word in zip(starts, combiners, words, strict=True)
        ]

    def cache_codebook(self, format: Format) -> None:
        """Copy any codebook of `format` to shared memory, where decoders then read it."""
        if isinstance(format.codes, Grid):
            words = pack_codebook(format.codes)
            copy = declare_shared(get_shared_table_name(words), words.nbytes)
            for offset in loop(words.nbytes, 16 * self.thread.to(I64), 16 * self.thread_count):
                (copy + offset).store((embed_table(words) + offset).load(I32, 4))
            self.synchronize_threads()

    # Programmatic dependent launch: from sm_90, a kernel may start before the previous one ends.

    def allow_next_kernel(self) -> None:
        if self.capability >= (9, 0):
            emit_ptx("griddepcontrol.launch_dependents;", volatile=True)

    def wait_for_previous_kernel(self) -> None:
        """Must precede every write, and every read of memory that earlier work may write."""
        if self.capability >= (9, 0):
            emit_ptx("griddepcontrol.wait;", volatile=True)

    def prefetch_to_l2(self, source: Pointer, size: Value) -> None:
        """Start to read `size` bytes, a multiple of 16, into the L2 cache. One lane calls it."""
        if self.capability >= (9, 0):
            operands = source.address, size.to(I32)
            emit_ptx("cp.async.bulk.prefetch.L2.global [$0], $1;", inputs=operands, volatile=True)

    # Asynchronous copies from global to shared memory, from sm_80.

    def copy_async(self, destination: Pointer, source: Pointer, is_valid: Value) -> None:
        """Copy 16 bytes; or, unless `is_valid`, write zeros and leave `source` unread."""
        (shared, shared_offset), (address, offset) = map(_split_offset, (destination, source))
        copy = f"cp.async.cg.shared.global [$0 + {shared_offset}], [$1 + {offset}], 16, p;"
        operands = shared.to(I32), address, is_valid.to(I32, signed=False)
        emit_ptx(f"{{.reg .pred p; setp.eq.u32 p, $2, 0; {copy}}}", inputs=operands, volatile=True)

    def commit_copies(self) -> None:
        """End a group of this thread's copies."""
        emit_ptx("cp.async.commit_group;", volatile=True)

    def wait_for_copies(self, pending_count: int) -> None:
        """Wait for all but the latest `pending_count` groups of this thread's copies."""
        emit_ptx(f"cp.async.wait_group {pending_count};", volatile=True)

    # Tensor cores. `nq.cuda.simulated_block` states which lane holds which element.

    def load_matrices(self, row: Pointer) -> list[Value]:
        """Load four 8 x 8 matrices; lane i supplies the address of row i % 8 of matrix i // 8."""
        address, offset = _split_offset(row)
        template = f"ldmatrix.sync.aligned.m8n8.x4.shared.b16 {{$0, $1, $2, $3}}, [$4 + {offset}];"
        return emit_ptx(template, [I32] * 4, [address.to(I32)], volatile=True)

    def multiply_in_warp(
        self, a: Sequence[Value], b: Sequence[Value], c: Sequence[Value], element: str
    ) -> list[Value]:
        """Return `a @ b + c` for a 16 x 16 `a` and a 16 x 8 `b` of "f16" or "bf16"."""
        opcode = f"mma.sync.aligned.m16n8k16.row.col.f32.{element}.{element}.f32"
        operands = ", ".join(
            _format_operands(*bounds) for bounds in ((0, 4), (4, 4), (8, 2), (10, 4))
        )
        return emit_ptx(f"{opcode} {operands};", [F32] * 4, [*a, *b, *c])

    def multiply_in_warpgroup(
        self, a: Sequence[Value], b: Pointer, stride: int, c: Sequence[Value], element: str
    ) -> list[Value]:
        """Start `a @ b + c` on four warps, for a 64 x 16 `a`. Needs sm_90a.

        `b` is in shared memory: two consecutive matrices for each 8 columns, `stride` bytes apart.
        """
        address, offset = _split_offset(b)
        low = (address.to(I32) >> 4 & 0x3FFF) + (offset // 16 + (MATRIX_BYTES // 16 << 16))
        return self.issue_wgmma(a, low.to(I64, signed=False) | stride // 16 << 32, c, element)

    def issue_wgmma(
        self, a: Sequence[Value], descriptor: Value, c: Sequence[Value], element: str
    ) -> list[Value]:
        count = len(c)
        opcode = f"wgmma.mma_async.sync.aligned.m64n{2 * count}k16.f32.{element}.{element}"
        operands = f"{_format_operands(0, count)}, {_format_operands(count, 4)}, ${count + 4}"
        return emit_ptx(f"{opcode} {operands}, 1, 1, 1, 0;", (), [*a, descriptor], c, True)

    def fence_async_proxy(self) -> None:
        """Make this thread's finished copies visible to `multiply_in_warpgroup`."""
        emit_ptx("fence.proxy.async.shared::cta;", volatile=True)

    def fence_wgmma(self, operands: Sequence[Value]) -> list[Value]:
        """Order the writes to the registers `operands` before `multiply_in_warpgroup`."""
        return emit_ptx("wgmma.fence.sync.aligned;", updated=operands, volatile=True)

    def commit_wgmma_group(self) -> None:
        emit_ptx("wgmma.commit_group.sync.aligned;", volatile=True)

    def wait_for_wgmma(self, pending_count: int, sums: Sequence[Value] = ()) -> list[Value]:
        """Wait for all but the latest `pending_count` groups. Only then may `sums` be read."""
        template = f"wgmma.wait_group.sync.aligned {pending_count};"
        return emit_ptx(template, updated=sums, volatile=True)
