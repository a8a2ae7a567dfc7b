"""SIMD values and operations for staged code, with one matrix row in each lane.

Every function here runs at compile time and emits LLVM instructions (see `staging`). A `Value` has
`count` lanes: a vector on the CPU, and one thread's scalar on the GPU. Operands must have the same
element type; Python numbers and scalars are broadcast. Except in `multiply_add`, float operations
are IEEE-exact and never contracted, so all processors give identical bits.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache, reduce
from typing import Any, Protocol

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from nq.kernels.staging import call_function, get_builder

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()

type Operand = Value | float


class LaneTarget(Protocol):
    """The part of `target.Target` that this module and `memory` use; `Target` is built on both."""

    lane_count: int
    address_space: int

    def get_alignment(self, size: int) -> int: ...
    def multiply(self, a: Value, b: Value) -> Value: ...
    def multiply_add(self, a: Value, b: Value, c: Value) -> Value: ...


_current_target: ContextVar[LaneTarget] = ContextVar("target")


def get_lane_target() -> LaneTarget:
    """Return the target of the kernel being compiled. Only staged code may call this."""
    return _current_target.get()


@contextmanager
def use_target(target: LaneTarget) -> Iterator[None]:
    """Make `target` the result of `get_lane_target` inside the `with` block."""
    token = _current_target.set(target)
    try:
        yield
    finally:
        _current_target.reset(token)


def get_vector_type(element: ir.Type, count: int) -> ir.Type:
    """Return the LLVM type of `count` lanes of `element`, which is a scalar type for one lane."""
    return element if count == 1 else ir.VectorType(element, count)


def get_bit_width(element: ir.Type) -> int:
    return (
        element.width if isinstance(element, ir.IntType) else {F16: 16, F32: 32, F64: 64}[element]
    )


def _make_operator(
    integer_opcode: str, float_opcode: str = "", reflected: bool = False
) -> Callable[[Value, Operand], Value]:
    def emit_operation(self: Value, other: Operand) -> Value:
        a, b = broadcast_operands(other, self) if reflected else broadcast_operands(self, other)
        if float_opcode == "fmul" and a.is_float:
            return get_lane_target().multiply(a, b)
        return Value(
            getattr(get_builder(), float_opcode if a.is_float else integer_opcode)(a.ir, b.ir)
        )

    return emit_operation


def _make_comparison(symbol: str) -> Callable[[Value, Operand], Value]:
    def emit_operation(self: Value, other: Operand) -> Value:
        a, b = broadcast_operands(self, other)
        compare = get_builder().fcmp_ordered if a.is_float else get_builder().icmp_signed
        return Value(compare(symbol, a.ir, b.ir))

    return emit_operation


class Value:
    """A scalar or vector in the kernel being compiled. Its operators emit lane-wise instructions.

    For integers, `//`, `%` and `>>` are unsigned, and comparisons are signed. For floats,
    comparisons with NaN are false. `/` requires floats, and `abs` requires float32. Comparisons and
    `equals` give a mask, with one bit per lane.
    """

    __array_ufunc__ = None  # makes NumPy scalars defer to the reflected operators

    def __init__(self, value: ir.Value) -> None:
        self.ir = value
        is_vector = isinstance(value.type, ir.VectorType)
        self.element = value.type.element if is_vector else value.type
        self.count = value.type.count if is_vector else 1
        self.is_float = not isinstance(self.element, ir.IntType)

    __add__ = __radd__ = _make_operator("add", "fadd")
    __mul__ = __rmul__ = _make_operator("mul", "fmul")
    __sub__, __rsub__ = _make_operator("sub", "fsub"), _make_operator("sub", "fsub", reflected=True)
    __truediv__, __rtruediv__ = (
        _make_operator("", "fdiv"),
        _make_operator("", "fdiv", reflected=True),
    )
    __floordiv__, __mod__ = _make_operator("udiv"), _make_operator("urem")
    __and__, __or__, __xor__ = _make_operator("and_"), _make_operator("or_"), _make_operator("xor")
    __lshift__, __rshift__ = _make_operator("shl"), _make_operator("lshr")
    __lt__, __le__, __gt__, __ge__, equals = map(_make_comparison, ("<", "<=", ">", ">=", "=="))

    def __neg__(self) -> Value:
        return (-0.0 if self.is_float else 0) - self

    def __invert__(self) -> Value:
        return Value(get_builder().not_(self.ir))

    def __abs__(self) -> Value:
        return (self.view(I32) & 0x7FFFFFFF).view(F32)

    def __bool__(self) -> bool:
        raise TypeError("a staged value is known only at run time: use `where` or `when`")

    def to(self, element: ir.Type, signed: bool = True) -> Value:
        """Convert each lane to `element`. Floats are truncated to integers, and must be in range.

        `signed` selects sign or zero extension between integer types. Integers are signed in
        conversions to and from floats.
        """
        if element == self.element:
            return self
        is_wider = get_bit_width(element) > get_bit_width(self.element)
        if isinstance(element, ir.IntType):
            extension = "sext" if signed else "zext"
            opcode = "fptosi" if self.is_float else extension if is_wider else "trunc"
        else:
            opcode = ("fpext" if is_wider else "fptrunc") if self.is_float else "sitofp"
        return Value(getattr(get_builder(), opcode)(self.ir, get_vector_type(element, self.count)))

    def view(self, element: ir.Type) -> Value:
        """Reinterpret the bits as lanes of `element`, whose width must divide the total width."""
        count = self.count * get_bit_width(self.element) // get_bit_width(element)
        return Value(get_builder().bitcast(self.ir, get_vector_type(element, count)))

    def apply_intrinsic(self, intrinsic: str, *others: Value) -> Value:
        """Return `llvm.<intrinsic>(self, *others)` per lane. All operands must have one type."""
        args = (other.ir for other in others)
        return Value(call_function(f"llvm.{intrinsic}.{self.suffix}", self.ir.type, self.ir, *args))

    def reduce(self, operation: str) -> Value:
        """Return the scalar `llvm.vector.reduce.<operation>` of integer lanes, such as "add"."""
        if self.count == 1:
            return self
        return Value(
            call_function(f"llvm.vector.reduce.{operation}.{self.suffix}", self.element, self.ir)
        )

    @property
    def suffix(self) -> str:
        """This type's suffix in the names of overloaded LLVM intrinsics, such as "v8f32"."""
        scalar = f"{'f' if self.is_float else 'i'}{get_bit_width(self.element)}"
        return scalar if self.count == 1 else f"v{self.count}{scalar}"


def make_constant(number: Any, element: ir.Type, count: int = 1) -> Value:
    """Return `count` lanes of `number`, or of `number[lane]` if it is a sequence of that length."""
    dtype = "i8" if isinstance(element, ir.IntType) else "f8"
    return Value(
        _intern_constant(element, dtype, np.broadcast_to(number, count).astype(dtype).tobytes())
    )


@cache
def _intern_constant(element: ir.Type, dtype: str, lanes: bytes) -> ir.Constant:
    """Cache constants, whose IR text is slow to format. Byte keys distinguish 0.0 from -0.0."""
    items = np.frombuffer(lanes, dtype).tolist()
    return ir.Constant(get_vector_type(element, len(items)), items if len(items) > 1 else items[0])


def zeros(element: ir.Type = F32) -> Value:
    """Return 0 in each of the target's lanes."""
    return make_constant(0, element, get_lane_target().lane_count)


def shuffle(a: Value, b: Value, indices: Iterable[int]) -> Value:
    """Return a value whose lane i is lane `indices[i]` of the concatenation of `a` and `b`.

    `a` and `b` must have the same type. `indices` are compile-time constants below `2 * a.count`.
    """
    indices = list(indices)
    if a.count == 1:
        pair = get_builder().insert_element(
            get_vector_type(a.element, 2)(ir.Undefined), a.ir, I32(0)
        )
        a = b = Value(get_builder().insert_element(pair, b.ir, I32(1)))
    if len(indices) == 1:
        source = a if indices[0] < a.count else b
        return Value(get_builder().extract_element(source.ir, I32(indices[0] % a.count)))
    return Value(
        get_builder().shuffle_vector(a.ir, b.ir, make_constant(indices, I32, len(indices)).ir)
    )


def to_lanes(value: Value) -> list[Value]:
    """Return each lane of `value` as a scalar."""
    return [value] if value.count == 1 else [shuffle(value, value, [i]) for i in range(value.count)]


def from_lanes(scalars: Sequence[Value]) -> Value:
    """Return a value whose lane i is `scalars[i]`. All must have the same type."""
    if len(scalars) == 1:
        return scalars[0]
    result = get_vector_type(scalars[0].element, len(scalars))(ir.Undefined)
    for lane, scalar in enumerate(scalars):
        result = get_builder().insert_element(result, scalar.ir, I32(lane))
    return Value(result)


def pack_quad(codes: Sequence[Value]) -> Value:
    """Return, per lane, the int32 whose byte i is `codes[i]`. Each must be in [0, 255]."""
    return codes[0] | codes[1] << 8 | codes[2] << 16 | codes[3] << 24


def broadcast(value: Value, count: int) -> Value:
    """Return `count` copies of the scalar `value`, or `value` if it already has `count` lanes."""
    if value.count == count:
        return value
    empty = get_vector_type(value.element, count)(ir.Undefined)
    first = get_builder().insert_element(empty, value.ir, I32(0))
    return Value(get_builder().shuffle_vector(first, empty, make_constant(0, I32, count).ir))


def broadcast_operands(*operands: Operand, count: int = 1) -> list[Value]:
    """Return `operands` as values with equal lane counts, of at least `count`.

    At least one must be a `Value`; Python numbers take the element type of the first.
    """
    values = [operand for operand in operands if isinstance(operand, Value)]
    count = max(count, *(value.count for value in values))
    return [
        broadcast(item, count)
        if isinstance(item, Value)
        else make_constant(item, values[0].element, count)
        for item in operands
    ]


def where(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    """Return `if_true if condition else if_false` per lane. Both operands are always evaluated.

    `condition` is a mask, and at least one of the other operands must be a `Value`.
    """
    a, b = broadcast_operands(if_true, if_false, count=condition.count)
    return Value(get_builder().select(condition.ir, a.ir, b.ir))


def minimum(a: Value, b: Operand) -> Value:
    """Return `a if a < b else b` per lane: signed for integers, and `b` if either is NaN."""
    return where(a < b, a, b)


def maximum(a: Value, b: Operand) -> Value:
    """Return `a if a > b else b` per lane: signed for integers, and `b` if either is NaN."""
    return where(a > b, a, b)


def clip(value: Value, lower_bound: Operand, upper_bound: Operand) -> Value:
    """Limit each lane to [`lower_bound`, `upper_bound`]. NaN gives `lower_bound`."""
    return minimum(maximum(value, lower_bound), upper_bound)


def fma(a: Operand, b: Operand, c: Operand) -> Value:
    """Return `a * b + c` per lane, rounded once. It is slow without an FMA instruction."""
    first, *rest = broadcast_operands(a, b, c)
    return first.apply_intrinsic("fma", *rest)


def multiply_add(a: Operand, b: Operand, c: Operand) -> Value:
    """Return `a * b + c` per lane, fused only if that is faster, so results vary by target."""
    return get_lane_target().multiply_add(*broadcast_operands(a, b, c))


def reduce_pairwise(combine: Callable[[Value, Value], Value], values: Sequence[Value]) -> Value:
    """Fold the nonempty `values` with `combine`, as a balanced tree, which shortens latency."""
    while len(values) > 1:
        values = [reduce(combine, values[i : i + 2]) for i in range(0, len(values), 2)]
    return values[0]


def loop(stop: Value | int, start: Value | int = 0, step: Value | int = 1) -> Iterator[Value]:
    """Emit a run-time loop over `range(start, stop, step)`, and yield its int64 index once.

    The bounds are int64 scalars, and `step` must be positive. The Python body runs once, at compile
    time, so state that passes between iterations must be kept in a `memory.Local`.
    """
    bounds = broadcast_operands(make_constant(0, I64), start, stop, step)[1:]
    with cgutils.for_range_slice(get_builder(), *(bound.ir for bound in bounds)) as (index, _):
        yield Value(index)


def when(condition: Value) -> AbstractContextManager[None]:
    """Emit the `with` body as a run-time branch on `condition`, which must be a scalar mask."""
    return get_builder().if_then(condition.ir)
