"""Wrapping a staged function (see `staging`) as a Numba intrinsic, which jitted code can call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numba import types

from nq.kernels.lanes import I64, Value, use_target
from nq.kernels.staging import use_builder
from nq.kernels.target import Target

Emitter = Callable[..., Value | list[Value] | None]


def define_intrinsic(
    intrinsic: Callable[..., Any],
    emit: Emitter,
    get_target: Callable[[], Target],
    returns: Any = types.int64,
) -> Any:
    """Return an intrinsic that runs `emit` at compile time, at each call site.

    `intrinsic` is the device's Numba decorator, and `returns` the Numba type of the result. `emit`
    receives int64 or float32 scalars, and returns a scalar, a list (for a tuple) or None (for 0).
    """

    def resolve_signature(_: Any, *args: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, packed_arguments: Any) -> Any:
            with use_builder(builder), use_target(get_target()):
                result = emit(
                    *(
                        Value(builder.extract_value(packed_arguments[0], i))
                        for i in range(len(args))
                    )
                )
                if isinstance(result, list):
                    return context.make_tuple(
                        builder, signature.return_type, [v.ir for v in result]
                    )
                if result is None:
                    return I64(0)
                return (result if result.is_float else result.to(I64, signed=False)).ir

        scalars = [types.float32 if isinstance(arg, types.Float) else types.int64 for arg in args]
        return returns(types.StarArgTuple(scalars)), generate_code

    resolve_signature.__name__ = emit.__name__
    return intrinsic(resolve_signature)
