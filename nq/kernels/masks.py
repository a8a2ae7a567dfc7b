"""Run-time control flow, in staged code, on masks whose lanes may differ."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from llvmlite import ir

from nq.kernels.lanes import Value, loop, when
from nq.kernels.staging import get_builder


def is_any_lane_set(mask: Value) -> Value:
    """Return a scalar mask that is true if `mask` is true in at least one lane."""
    return mask if mask.count == 1 else ~mask.view(ir.IntType(mask.count)).equals(0)


def when_any(mask: Value) -> AbstractContextManager[None]:
    """Emit the `with` body as an unlikely branch, which all lanes take if any is set in `mask`."""
    return get_builder().if_then(is_any_lane_set(mask).ir, likely=False)


def loop_while_any(stop: int, get_mask: Callable[[], Value]) -> Iterator[Value]:
    """Emit `loop(stop)`, exiting after the first iteration that leaves `get_mask()` all false."""
    exit_block = get_builder().append_basic_block()
    for index in loop(stop):
        yield index
        with when(~is_any_lane_set(get_mask())):
            get_builder().branch(exit_block)
    get_builder().branch(exit_block)
    get_builder().position_at_end(exit_block)
