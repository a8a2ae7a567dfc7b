"""Memory access in staged code: byte pointers, local arrays and constant tables.

Everything here runs at compile time and emits LLVM instructions (see `staging`).
"""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from llvmlite import ir

from nq.kernels.lanes import (
    F32,
    I8,
    I32,
    I64,
    Operand,
    Value,
    broadcast_operands,
    get_bit_width,
    get_lane_target,
    get_vector_type,
    make_constant,
    when,
)
from nq.kernels.staging import call_function, get_builder, use_builder


def _to_int64(index: Value | int) -> ir.Value:
    return index.to(I64).ir if isinstance(index, Value) else I64(int(index))


class Pointer:
    """A scalar address, to which `+` adds bytes. Accesses are unchecked: callers validate sizes."""

    def __init__(self, address: Value | ir.Value) -> None:
        if isinstance(address, Value):
            address = get_builder().inttoptr(
                address.ir, I8.as_pointer(get_lane_target().address_space)
            )
        self.ir = address

    def __add__(self, offset: Value | int) -> Pointer:
        return Pointer(get_builder().gep(self.ir, [_to_int64(offset)]))

    @property
    def address(self) -> Value:
        return Value(get_builder().ptrtoint(self.ir, I64))

    def as_typed(self, pointee: ir.Type) -> ir.Value:
        """Return the address as an LLVM pointer to `pointee`."""
        return get_builder().bitcast(self.ir, pointee.as_pointer(self.ir.type.addrspace))

    def load(self, element: ir.Type, count: int = 1, valid_count: Value | None = None) -> Value:
        """Load `count` consecutive elements, one per lane.

        Lanes from the int64 `valid_count` on are zero, and their memory is not accessed. The
        address must have the alignment that the target's `get_alignment` assumes.
        """
        pointer = self.as_typed(get_vector_type(element, count))
        if valid_count is None:
            alignment = get_lane_target().get_alignment(get_bit_width(element) * count // 8)
            return Value(get_builder().load(pointer, align=alignment))
        zero = make_constant(0, element, count)
        args = pointer, I32(1), _make_prefix_mask(count, valid_count).ir, zero.ir
        return Value(call_function(f"llvm.masked.load.{zero.suffix}.p0", zero.ir.type, *args))

    def store(self, value: Value, valid_count: Value | None = None) -> None:
        """Store the lanes of `value`, or only the first `valid_count`, aligned as for `load`."""
        pointer = self.as_typed(value.ir.type)
        if valid_count is None:
            alignment = get_lane_target().get_alignment(
                get_bit_width(value.element) * value.count // 8
            )
            get_builder().store(value.ir, pointer, align=alignment)
        else:
            args = value.ir, pointer, I32(1), _make_prefix_mask(value.count, valid_count).ir
            call_function(f"llvm.masked.store.{value.suffix}.p0", ir.VoidType(), *args)

    def store_nontemporal(self, value: Value) -> None:
        """Store `value`, bypassing the cache. The address must be aligned to the value's size."""
        size = get_bit_width(value.element) * value.count // 8
        instruction = get_builder().store(value.ir, self.as_typed(value.ir.type), align=size)
        instruction.set_metadata("nontemporal", get_builder().module.add_metadata([I32(1)]))

    def prefetch(self) -> None:
        """Prefetch the address's cache line for reading. An invalid address does not fault."""
        call_function("llvm.prefetch.p0", ir.VoidType(), self.ir, I32(0), I32(3), I32(1))


def _make_prefix_mask(count: int, valid_count: Value) -> Value:
    return make_constant(range(count), I64, count) < valid_count


class Local:
    """A mutable stack array of `length` values, each with the target's lane count.

    It is uninitialized unless `fill` is given. An index is an integer or a scalar `Value`, and is
    not checked. LLVM keeps the array in registers if every index is a compile-time constant.
    """

    def __init__(self, length: int, element: ir.Type = F32, fill: Operand | None = None) -> None:
        self._length, self._prototype = (
            length,
            make_constant(0, element, get_lane_target().lane_count),
        )
        with get_builder().goto_entry_block():
            self._storage = get_builder().alloca(ir.ArrayType(self._prototype.ir.type, length))
        if fill is not None:
            for index in range(length):
                self[index] = fill

    @property
    def address(self) -> Value:
        return Value(get_builder().ptrtoint(self._storage, I64))

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Value]:
        return (self[index] for index in range(self._length))

    def __getitem__(self, index: Value | int) -> Value:
        return Value(get_builder().load(self._get_element_pointer(index)))

    def __setitem__(self, index: Value | int, value: Operand) -> None:
        get_builder().store(
            broadcast_operands(self._prototype, value)[1].ir, self._get_element_pointer(index)
        )

    def assign(self, values: Iterable[Value], start: int = 0) -> None:
        for index, value in enumerate(values, start):
            self[index] = value

    def _get_element_pointer(self, index: Value | int) -> ir.Value:
        return get_builder().gep(self._storage, [I64(0), _to_int64(index)], inbounds=True)


def load_row_index(row_indices: Value, index: Value) -> Value:
    """Return the int64 `row_indices[index]`, or `index` if the address `row_indices` is null."""
    entry_block = get_builder().block
    with when(row_indices > 0):
        loaded, load_block = (Pointer(row_indices) + 8 * index).load(I64), get_builder().block
    row_index = get_builder().phi(I64)
    row_index.add_incoming(index.ir, entry_block)
    row_index.add_incoming(loaded.ir, load_block)
    return Value(row_index)


def call_outlined(name: str, emit: Callable[[Local], Value], argument: Local) -> Value:
    """Emit a call to a non-inlined function `name` whose body is `emit(argument)`.

    `emit` runs once per module and `name`. It may use no `Value` of the caller, and must return the
    type of an element of `argument`.
    """
    module, storage = get_builder().module, argument._storage
    if name not in module.globals:
        function = ir.Function(
            module, ir.FunctionType(argument._prototype.ir.type, [storage.type]), name
        )
        function.linkage, parameter = "internal", copy.copy(argument)
        function.attributes.add("noinline")
        parameter._storage = function.args[0]
        with use_builder(ir.IRBuilder(function.append_basic_block())):
            get_builder().ret(emit(parameter).ir)
    return Value(get_builder().call(module.globals[name], [storage]))


def get_table_name(values: np.ndarray) -> str:
    """Return the name of the global that `embed_table` defines for `values`."""
    return f"nq_table_{hashlib.sha256(values.tobytes()).hexdigest()[:16]}"


def embed_table(values: np.ndarray) -> Pointer:
    """Embed `values` as 64-byte-aligned constants, once per module, and return their address."""
    data, module, name = values.tobytes(), get_builder().module, get_table_name(values)
    if name not in module.globals:
        contents = ir.Constant(ir.ArrayType(I8, len(data)), bytearray(data))
        variable = ir.GlobalVariable(module, contents.type, name, get_lane_target().address_space)
        variable.linkage, variable.global_constant = "internal", True
        variable.initializer, variable.align = contents, 64
    return Pointer(
        get_builder().bitcast(module.globals[name], I8.as_pointer(get_lane_target().address_space))
    )
