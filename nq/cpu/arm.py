"""The target for 64-bit ARM with NEON's dot product extension, as in Apple silicon and Graviton."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from llvmlite import ir

from nq.blocks.arithmetic import divide_up
from nq.cpu.generic import Cpu
from nq.kernels.lanes import F32, I8, I32, Value, make_constant
from nq.kernels.staging import call_function
from nq.kernels.target import BYTE_ONES, Dot


def _call_neon(name: str, like: Value, *args: Value) -> Value:
    """Call the NEON intrinsic `name`, whose result has the type of `like`."""
    operands = (arg.ir for arg in args)
    return Value(call_function(f"llvm.aarch64.neon.{name}", like.ir.type, *operands))


class SignedDot(Dot):
    """`sdot` multiplies signed bytes, so codes above 127 need a bias."""

    @staticmethod
    def get_bias(max_code: int) -> int:
        return 128 if max_code > 127 else 0

    def add(self, codes: Value, activations: Value) -> None:
        signed_codes = codes.view(I8) ^ self.get_bias(self.max_code)
        operands = self._sum, signed_codes, activations.view(I8)
        self._sum = _call_neon("sdot.v4i32.v16i8", self._sum, *operands)


class Neon(Cpu):
    name = "neon-dotprod"
    has_fma = has_half = has_rounding = True
    activation_alignment = 16  # `sdot` and `fmla` take an operand from one lane of a loaded vector
    Dot = SignedDot
    fused_tiles = ((2, 1), (2, 2), (2, 4))
    unpacked_tile = (2, 4)
    float_tiles = ((2, 1), (2, 4), (2, 8))
    dense_tiles = ((4, 1), (4, 2), (6, 4))

    def emit_pause(self) -> None:
        call_function("llvm.aarch64.isb", ir.VoidType(), I32(15))  # `yield` causes no delay

    def lookup(self, values: np.ndarray, index: Value) -> Value:
        if len(values) > 32:
            return super().lookup(values, index)
        byte_indices = ((index & len(values) - 1) * (4 * BYTE_ONES) + 0x03020100).view(I8)
        result = make_constant(0, I8, 16)
        for half, part in enumerate(np.resize(values, (divide_up(len(values), 16), 16))):
            registers = [make_constant(row, I8, 16) for row in part.view(np.uint8).reshape(4, 16)]
            result = _call_neon("tbx4.v16i8", result, result, *registers, byte_indices - 64 * half)
        return result.view(F32 if values.dtype == np.float32 else I32)

    def lookup_bytes(self, values: Sequence[int], quad: Value) -> Value:
        register = make_constant(np.resize(values, 16), I8, 16)
        return _call_neon("tbl1.v16i8", register, register, quad.view(I8)).view(I32)
