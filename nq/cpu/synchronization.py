"""Atomic operations on int64 addresses, locks and threads, for compiled code.

Locks and threads are CPython's portable primitives, which need no GIL.
"""

from __future__ import annotations

from llvmlite import ir

from nq.cpu.isa import get_host_isa
from nq.cpu.jit import staged
from nq.kernels.lanes import I32, I64, Value
from nq.kernels.memory import Pointer
from nq.kernels.staging import call_function, get_builder


@staged
def load_acquire(address: Value) -> Value:
    return Value(get_builder().load_atomic(Pointer(address).as_typed(I64), "acquire", 8))


@staged
def store_release(address: Value, value: Value) -> None:
    get_builder().store_atomic(value.ir, Pointer(address).as_typed(I64), "release", 8)


@staged
def exchange(address: Value, value: Value) -> Value:
    """Store `value`, and return the previous value."""
    return Value(
        get_builder().atomic_rmw("xchg", Pointer(address).as_typed(I64), value.ir, "acq_rel")
    )


@staged
def compare_exchange(address: Value, expected: Value, desired: Value) -> Value:
    """Store `desired` if `address` holds `expected`, and return whether it did."""
    result = get_builder().cmpxchg(
        Pointer(address).as_typed(I64), expected.ir, desired.ir, "acq_rel", "acquire"
    )
    return Value(get_builder().extract_value(result, 1))


@staged
def fetch_add(address: Value, value: Value) -> Value:
    """Add `value`, with relaxed ordering, and return the previous value."""
    return Value(
        get_builder().atomic_rmw("add", Pointer(address).as_typed(I64), value.ir, "monotonic")
    )


@staged
def pause_core() -> None:
    get_host_isa().emit_pause()


@staged
def allocate_held_lock() -> Value:
    lock = call_function("PyThread_allocate_lock", I64)
    call_function("PyThread_acquire_lock_timed", I32, lock, I64(0), I32(0))
    return Value(lock)


@staged
def free_lock(lock: Value) -> None:
    call_function("PyThread_free_lock", ir.VoidType(), lock.ir)


@staged
def acquire_lock(lock: Value, timeout_microseconds: Value) -> None:
    """Wait for `lock`, indefinitely if `timeout_microseconds` is -1."""
    call_function("PyThread_acquire_lock_timed", I32, lock.ir, timeout_microseconds.ir, I32(0))


@staged
def release_lock(lock: Value) -> None:
    call_function("PyThread_release_lock", ir.VoidType(), lock.ir)


@staged
def start_thread(function: Value, argument: Value) -> Value:
    """Run the C function `function(argument)` in a detached thread; return whether it started."""
    # The identifier is an unsigned long, which has 32 bits on Windows; all ones is a failure.
    return ~Value(call_function("PyThread_start_new_thread", I32, function.ir, argument.ir)).equals(
        -1
    )
