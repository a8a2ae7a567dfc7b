"""Saving lazy values: each is computed just before it is written, and freed afterwards."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from nq.arrays.matmul import Transposed
from nq.blocks.int8 import Int8
from nq.core.lazy_node import copy_pending_nodes
from nq.core.operands import LazyOperand
from nq.io.tensors import OutputTensor


def describe_lazy_tensors(tensors: Mapping[str, Any]) -> dict[str, OutputTensor]:
    """Return an `OutputTensor` for each lazy value among `tensors`.

    A shared intermediate is computed once, and freed after its last consumer is written. Int8
    values without a given scale are computed twice, because the header holds their scales.
    """
    values = {name: value for name, value in tensors.items() if isinstance(value, LazyOperand)}
    unscaled_values = {
        name: value
        for name, value in values.items()
        if isinstance(value.format, Int8) and value.format.scale is None
    }
    tensor_types = {name: value.format or value.dtype.name for name, value in values.items()}
    for name, results in _defer_results(unscaled_values).items():
        (tensor_types[name],) = (result.format for result in results)
    return {
        name: OutputTensor(tensor_types[name], values[name].shape, results)
        for name, results in _defer_results(values).items()
    }


def _defer_results(values: Mapping[str, LazyOperand]) -> dict[str, Iterator[Any]]:
    """For each value, a generator of its one result, which retains nothing once exhausted."""
    copies = copy_pending_nodes(list(values.values()))
    return dict(zip(values, map(_yield_result, copies), strict=True))


def _yield_result(value: LazyOperand) -> Iterator[Any]:
    if isinstance(result := value.result(), Transposed):
        raise ValueError("a transposed block array cannot be saved; save the array itself")
    yield result
