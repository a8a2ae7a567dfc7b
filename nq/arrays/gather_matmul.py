"""`gather_matmul`: multiply each token by the experts that it is routed to."""

from __future__ import annotations

from typing import Any

import numpy as np

from nq.arrays.matmul import FLOAT32, copy_to_out, select_result_buffer, uses_float_activations
from nq.arrays.qarray import as_weight
from nq.backend import DenseArray, Matrix, Stream
from nq.core.expert_routing import ExpertRoutes, count_slots_per_row
from nq.core.operands import as_dense, as_floats, check_devices, check_out, to_host
from nq.core.row_chunks import PRODUCT_ELEMENTS
from nq.core.validation import as_indices


def gather_matmul(
    x: Any, experts: Any, indices: Any, *, act: str = "int8", out: Any = None, stream: Stream = None
) -> Any:
    """Return `y[t, s] = experts[indices[t, s]] @ x[t, s or 0]`, in float32.

    `experts` is a quantized or dense (experts, out, in), `indices` is (..., k), `x` is
    (..., 1 or k, in) or (..., in), and the result is (..., k, out). `act`, `out` and `stream` are
    as in `nq.matmul`. Tokens are grouped by expert, so that each expert is read once.
    """
    experts, matrix = as_weight(experts, "experts")
    if experts.ndim != 3:
        raise ValueError(f"experts must have shape (experts, out, in), not {experts.shape}")
    indices = as_expert_indices(indices, x, matrix, experts.shape[0])
    return multiply_experts(x, matrix, experts.shape, indices, act, out, stream)


def as_expert_indices(indices: Any, x: Any, matrix: Matrix, expert_count: int) -> DenseArray:
    """Validate `indices` on the host, unless all operands are on one GPU, whose kernel does so."""
    indices = as_dense(indices)
    stays_on_device = indices.device == matrix.device != "cpu" and not isinstance(x, np.ndarray)
    if stays_on_device and indices.dtype.kind in "iu" and expert_count:
        return indices
    return as_indices(to_host(indices), expert_count, "expert")


def multiply_experts(
    x: Any,
    matrix: Matrix,
    stack_shape: tuple[int, ...],
    indices: DenseArray,
    act: str,
    out: Any,
    stream: Stream,
) -> Any:
    """`gather_matmul` for experts stored in `matrix`, and `indices` from `as_expert_indices`."""
    x, float_activations = as_floats(x, "activations"), uses_float_activations(act)
    _, row_count, column_count = stack_shape
    if x.shape[-1:] != (column_count,):
        raise ValueError(
            f"activations of shape {x.shape} do not match experts with {column_count} columns"
        )
    slots_per_row, shape = count_slots_per_row(x.shape, indices.shape), (*indices.shape, row_count)
    target = None if out is None else check_out(out, shape, FLOAT32)
    check_devices(matrix.device, stream, x=x, out=target)
    if not matrix.is_on_host:
        y = matrix.multiply(x, shape, float_activations, target, stream, indices, slots_per_row)
        return y if out is None else out

    assert isinstance(indices, np.ndarray)
    result = select_result_buffer(x, matrix, out, shape)
    if not x.size:
        result[...] = 0
    elif result.size:
        inputs = np.ascontiguousarray(x, x.dtype.newbyteorder("=")).reshape(-1, column_count)
        outputs = np.asarray(result).reshape(-1, row_count)
        max_group_size = PRODUCT_ELEMENTS // column_count or 1
        routes = ExpertRoutes.from_indices(indices, slots_per_row, max_group_size)
        for expert, start, stop in routes.groups:
            source_rows, slots = routes.source_rows[start:stop], routes.slots[start:stop]
            matrix.multiply_expert(expert, inputs, source_rows, outputs, slots, float_activations)
    return copy_to_out(result, out)
