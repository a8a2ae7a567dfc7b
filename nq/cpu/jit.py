"""Decorators that define CPU kernels: `@njit` loops that call staged lane code."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import NativeValue, intrinsic, models, register_jitable, register_model, unbox

from nq.blocks.arithmetic import divide_up
from nq.cpu.isa import get_host_isa
from nq.kernels.cache import build_once, compile_cached
from nq.kernels.intrinsic import Emitter, define_intrinsic
from nq.kernels.lanes import I32, I64

register_jitable(error_model="numpy")(divide_up)  # makes it callable from kernels

# By a compiled task's address: the names of its parameters after `task_index` and `worker_scratch`.
JOB_PARAMETERS: dict[int, tuple[str, ...]] = {}


def staged(emit: Emitter, return_type: Any = types.int64) -> Any:
    """Make the staged function `emit` callable from `@njit` code."""
    return define_intrinsic(intrinsic, emit, get_host_isa, return_type)


def kernel(define_task: Callable[..., Callable[..., None]]) -> Callable[..., int]:
    """Decorate a factory of task functions, so that it compiles the task and returns its address.

    A task is `task(task_index, worker_scratch, *job)` on int64 values, and `nq.cpu.pool` runs it.
    It is compiled once for each combination of the factory's parameters.
    """
    compile_results = []  # keeps the machine code alive

    @build_once
    @wraps(define_task)
    def compile_task(*parameters: Any) -> int:
        task = define_task(*parameters)
        parameter_names = tuple(inspect.signature(task).parameters)
        signature = types.void(*[types.int64] * len(parameter_names))
        result = compile_cached(task, signature, parameters, no_cpython_wrapper=True)
        compile_results.append(result)
        address = result.library.get_pointer_to_function(result.fndesc.llvm_cfunc_wrapper_name)
        JOB_PARAMETERS[address] = parameter_names[2:]
        return address

    return compile_task


class Address(types.Integer):
    """The Numba type of an argument that is an integer, or an ndarray passed as its address.

    One compiled function then accepts every dtype, rank and read-only flag, at almost no cost.
    Any other type raises TypeError, and an integer outside int64 raises OverflowError.
    """

    def __init__(self) -> None:
        super().__init__("address", bitwidth=64, signed=True)


register_model(Address)(models.IntegerModel)

# Cached code finds the type by this symbol, as its address differs between processes.
NDARRAY_TYPE_SYMBOL = "nq_ndarray_type"
binding.add_symbol(NDARRAY_TYPE_SYMBOL, id(np.ndarray))


@unbox(Address)
def _unbox_address(_: Any, argument: Any, context: Any) -> NativeValue:
    """Convert an ndarray to its data pointer, and anything else as `operator.index` does."""
    builder, api = context.builder, context.pyapi
    is_subtype = cgutils.get_or_insert_function(
        builder.module, ir.FunctionType(I32, [api.pyobj] * 2), "PyType_IsSubtype"
    )
    argument_type, is_array = api.get_type(argument), cgutils.alloca_once_value(builder, I32(0))
    with builder.if_then(
        builder.icmp_unsigned("!=", argument_type, api.get_c_object("PyLong_Type"))
    ):
        ndarray_type = api.get_c_object(NDARRAY_TYPE_SYMBOL)
        builder.store(builder.call(is_subtype, [argument_type, ndarray_type]), is_array)
    result = cgutils.alloca_once(builder, I64)
    is_error = cgutils.alloca_once_value(builder, cgutils.false_bit)
    with builder.if_else(cgutils.is_true(builder, builder.load(is_array))) as (array, integer):
        with array:  # NumPy's ABI puts the data pointer right after the object header
            words = builder.bitcast(argument, I64.as_pointer())
            data_field = builder.gep(words, [I64(object.__basicsize__ // 8)])
            builder.store(builder.load(data_field), result)
        with integer:
            value = api.long_as_longlong(argument)
            builder.store(value, result)
            with cgutils.if_unlikely(builder, builder.icmp_signed("==", value, I64(-1))):
                builder.store(api.c_api_error(), is_error)
    return NativeValue(builder.load(result), is_error=builder.load(is_error))


ADDRESS = Address()
