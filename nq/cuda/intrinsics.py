"""One CUDA thread's operations as PTX instructions, and the bridge from `@cuda.jit` to staged code.

Under Numba's simulator, staged code is compiled for the host with `GenericCudaTarget` instead, so
the simulator runs the real kernels' logic.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import numba.cuda.extending
import numpy as np
from llvmlite import ir
from numba import cuda

from nq.cuda.generic import GenericCudaTarget
from nq.kernels.intrinsic import Emitter, define_intrinsic
from nq.kernels.lanes import (
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    Value,
    from_lanes,
    get_bit_width,
    make_constant,
)
from nq.kernels.memory import Pointer, embed_table, get_table_name
from nq.kernels.staging import get_builder
from nq.kernels.target import Dot

SIMULATED = bool(numba.config.ENABLE_CUDASIM)
WARP = 32
SHARED_ADDRESS_SPACE = 3
CONSTRAINTS = {I16: "h", I32: "r", I64: "l", F32: "f", F64: "d"}


def emit_ptx(
    template: str,
    outputs: Sequence[ir.Type] = (),
    inputs: Sequence[Value] = (),
    updated: Sequence[Value] = (),
    volatile: bool = False,
) -> list[Value]:
    """Emit inline PTX, and return its outputs followed by the new values of `updated`.

    Operands are numbered `outputs`, `updated`, `inputs`. A `volatile` instruction keeps its order
    among memory accesses and other volatile instructions.
    """
    results = [*outputs, *(value.element for value in updated)]
    constraints = [
        *(f"={CONSTRAINTS[result]}" for result in results),
        *(CONSTRAINTS[value.element] for value in inputs),
        *map(str, range(len(outputs), len(results))),
        *["~{memory}"] * volatile,
    ]
    operands = [value.ir for value in (*inputs, *updated)]
    returned = ir.LiteralStructType(results) if results[1:] else (*results, ir.VoidType())[0]
    signature = ir.FunctionType(returned, [operand.type for operand in operands])
    result = get_builder().asm(signature, template, ",".join(constraints), operands, volatile)
    if ".sync" in template:  # a collective instruction, which LLVM must not move into a branch
        result.attributes.add("convergent")
    if len(results) == 1:
        return [Value(result)]
    return [Value(get_builder().extract_value(result, i)) for i in range(len(results))]


def declare_shared(name: str, size: int) -> Pointer:
    """Return a static shared-memory array of `size` bytes, or dynamic shared memory if it is 0."""
    module = get_builder().module
    if name not in module.globals:
        variable = ir.GlobalVariable(module, ir.ArrayType(I8, size), name, SHARED_ADDRESS_SPACE)
        variable.linkage, variable.align = "internal" if size else "external", 128
        if size:
            variable.initializer = ir.Constant(variable.value_type, ir.Undefined)
    return Pointer(get_builder().bitcast(module.globals[name], I8.as_pointer(SHARED_ADDRESS_SPACE)))


class Dp4aDot(Dot):
    def add(self, codes: Value, activations: Value) -> None:
        operands = codes, activations, self._sum
        [self._sum] = emit_ptx("dp4a.u32.s32 $0, $1, $2, $3;", [I32], operands)


class CudaTarget(GenericCudaTarget):
    name = "cuda"
    address_space = 1
    Dot = Dp4aDot

    def multiply(self, a: Value, b: Value) -> Value:
        """The explicit rounding mode prevents the assembler from contracting this into an FMA."""
        return emit_ptx(f"mul.rn.f{get_bit_width(a.element)} $0, $1, $2;", [a.element], (a, b))[0]

    def from_half(self, bits: Value) -> Value:
        return emit_ptx("cvt.f32.f16 $0, $1;", [F32], [bits.to(I16)])[0]

    def to_half(self, value: Value) -> Value:
        return emit_ptx("cvt.rn.f16.f32 $0, $1;", [I16], [value])[0].to(I32, signed=False)

    def permute_bytes(self, low: Value, high: Value, selectors: Value | int) -> Value:
        selectors = make_constant(selectors, I32) if isinstance(selectors, int) else selectors
        return emit_ptx("prmt.b32 $0, $1, $2, $3;", [I32], (low, high, selectors))[0]

    def pack_pair(self, first: Value, second: Value, is_bfloat16: bool = False) -> Value:
        """This instruction requires sm_80."""
        element = "bf16" if is_bfloat16 else "f16"
        return emit_ptx(f"cvt.rn.{element}x2.f32 $0, $2, $1;", [I32], (first, second))[0]

    def scale_pair(self, pair: Value, bias: Value, scale: Value, offset: Value) -> Value:
        template = "{.reg .b32 t; sub.rn.f16x2 t, $1, $2; fma.rn.f16x2 $0, t, $3, $4;}"
        return emit_ptx(template, [I32], (pair, bias, scale, offset))[0]

    def load_streaming(self, pointer: Pointer) -> Value:
        template = "ld.global.nc.L1::no_allocate.v4.u32 {$0, $1, $2, $3}, [$4];"
        return from_lanes(emit_ptx(template, [I32] * 4, [pointer.address]))

    def get_codebook(self, words: np.ndarray) -> Pointer:
        """Return the copy in shared memory, if the kernel has called `cache_codebook`."""
        name = get_shared_table_name(words)
        return (
            declare_shared(name, words.nbytes)
            if name in get_builder().module.globals
            else embed_table(words)
        )


def get_shared_table_name(words: np.ndarray) -> str:
    return f"{get_table_name(words)}_shared"


ISA = GenericCudaTarget() if SIMULATED else CudaTarget()


def staged(emit: Emitter) -> Callable[..., Any]:
    """Make the staged function `emit`, with no result, callable from a `@cuda.jit` kernel."""
    if not SIMULATED:
        return define_intrinsic(cuda.extending.intrinsic, emit, lambda: ISA)

    @wraps(emit)
    def emit_unoptimized(*arguments: Value) -> None:
        for attribute in ("noinline", "optnone"):  # optimizing takes longer than the tests' runs
            get_builder().function.attributes.add(attribute)
        emit(*arguments)

    on_host = define_intrinsic(numba.extending.intrinsic, emit_unoptimized, lambda: ISA)
    return numba.njit(no_cfunc_wrapper=True)(lambda *args: on_host(*args))
