"""The LLVM builder into which staged functions emit their code.

A staged function is plain Python that runs once, while a kernel compiles. Its arguments are
`lanes.Value` objects, whose operators emit instructions. Everything else in it (format
descriptions, lists, `range` loops, `if`) is evaluated at compile time.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from llvmlite import ir
from numba.core import cgutils

_current_builder: ContextVar[ir.IRBuilder] = ContextVar("builder")


def get_builder() -> ir.IRBuilder:
    """Return the builder of the kernel being compiled. Only staged code may call this."""
    return _current_builder.get()


@contextmanager
def use_builder(builder: ir.IRBuilder) -> Iterator[None]:
    """Make `builder` the result of `get_builder` inside the `with` block."""
    token = _current_builder.set(builder)
    try:
        yield
    finally:
        _current_builder.reset(token)


def call_function(name: str, return_type: ir.Type, *args: ir.Value) -> ir.Value:
    """Emit a call to the LLVM intrinsic or process symbol `name`, declaring it if necessary."""
    signature = ir.FunctionType(return_type, [arg.type for arg in args])
    return get_builder().call(
        cgutils.get_or_insert_function(get_builder().module, signature, name), args
    )
