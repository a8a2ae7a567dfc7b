"""Checking a tensor-core kernel against the float32 kernel, once for each GPU model and driver."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from nq.blocks.fields import Integer
from nq.blocks.format import Format
from nq.cuda.device import Queue
from nq.cuda.plans import CheckedPlan, Problem, Weights, plan_without_tensor_cores
from nq.kernels.cache import read_entry, write_entry

TOLERANCE = 0.02  # relative to the results' root mean square; bfloat16's rounding reaches 0.01
PASSED = b"passed"
TEST_SCALE_BITS = {8: 0b01111, 16: 0b00101, 32: 0b00111}  # top five bits, by field width

WeightsFactory = Callable[[Queue, Any, np.ndarray], Weights]
"""Uploads a matrix of a format or a dtype, given as ggml's bytes or as elements."""

_statuses: dict[Any, bytes] = {}


def generate_blocks(format: Format, shape: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
    """Return random bytes of a matrix whose scales are finite and of similar magnitudes."""
    bits = rng.integers(
        0, 2, (shape[0], shape[1] // format.block_size, 8 * format.block_bytes), "u1"
    )
    for field in (format.scale, format.offset):
        if field and not isinstance(field, Integer):
            pattern = TEST_SCALE_BITS[field.width] >> np.arange(5) & 1
            bits[..., field.bits[:, -5:]] = pattern
    return np.packbits(bits, axis=-1, bitorder="little").reshape(shape[0], -1)


def measure_error(plan: CheckedPlan, upload_weights: WeightsFactory) -> float:
    """Return the maximum error of `plan`'s kernels on a small product, relative to its RMS."""
    problem, tensor_type, rng = plan.problem, plan.problem.tensor_type, np.random.default_rng(0)
    row_count, column_count, token_count = plan.get_test_shape()
    shape = row_count, column_count
    strides: tuple[int, ...] = ()
    if isinstance(tensor_type, Format):
        values = generate_blocks(tensor_type, shape, rng)
    else:
        values = (30 * rng.standard_normal(shape, np.float32)).clip(-127, 127).astype(tensor_type)
        strides = 0, *values.strides
    x = rng.standard_normal((token_count, column_count), np.float32).astype(problem.x_dtype)
    case = Problem(problem.gpu, tensor_type, strides, 1, *shape, x.dtype, x.strides, len(x))

    def run_plans(queue: Queue) -> list[np.ndarray]:
        weights, x_memory = upload_weights(queue, tensor_type, values), queue.upload_array(x)
        results = []
        for candidate in plan_without_tensor_cores(case, True), *plan.build_test_plans(case):
            out = queue.upload_array(result := np.full((len(x), row_count), np.nan, np.float32))
            candidate.launch_kernels(queue, weights, x_memory.address, out.address)
            results.append(queue.download_array(out.address, result))
        return results

    with problem.gpu.open_private_queue() as queue:
        expected, *actual = run_plans(queue)
    return float(np.abs(actual - expected).max() / np.sqrt(np.square(expected, dtype=float).mean()))


def is_verified(plan: CheckedPlan, upload_weights: WeightsFactory) -> bool:
    """Check `plan`, or read the cached status. A process warns once of each failed kernel."""
    gpu = plan.problem.gpu
    if gpu.properties.identity is None:
        return True
    key = gpu.properties.identity, plan.kernel, plan.pack_kernel
    if (status := _statuses.get(key)) is None:
        path = plan.kernel.get_cache_path(gpu.properties.identity, *plan.pack_kernel.parameters)
        if (status := read_entry(path)) is None:
            try:
                error = measure_error(plan, upload_weights)
                status = PASSED if error < TOLERANCE else f"its error is {error:.2g}".encode()
                write_entry(path, status)
            # The failure may be transient, so it is not written to disk.
            except RuntimeError as failure:
                status = str(failure).encode()
        _statuses[key] = status
        if status != PASSED:
            name = getattr(plan.problem.tensor_type, "name", "")
            warnings.warn(
                f"a tensor-core kernel for {name} failed its check on {gpu.properties.identity} "
                f"({status.decode()}), so nq uses a slower kernel there",
                RuntimeWarning,
                stacklevel=2,
            )
    return status == PASSED
