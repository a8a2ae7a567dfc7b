"""Recovery of the stored scales of blocks whose weights already lie on their format's grid.

The ordinary search tries a few scales near the largest level, so it misses blocks that were made
with others. Here `nq.cpu.group_fits` enumerates each group's possible scales and offsets, and
`nq.cpu.scale_factorization` finds storable values among them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import carray, types
from numba.extending import intrinsic

from nq.blocks.arithmetic import divide_up
from nq.blocks.format import Format
from nq.cpu.group_fits import (
    GROUP_FIT,
    LEVEL_TABLE,
    build_level_table,
    find_group_fits,
    get_max_fit_count,
    scalar_function,
)
from nq.cpu.jit import kernel
from nq.cpu.pool import pool
from nq.cpu.scale_factorization import (
    FACTOR,
    SEARCH_STATE,
    build_factors,
    factor_scales,
    round_group_scales,
)

WEIGHTS_PER_TASK = 1 << 14
WEIGHT_COST = 2048  # in multiply-adds
STATE_BYTES = SEARCH_STATE.itemsize


@scalar_function
def _recover_block(
    table: Any, factors: Any, x: Any, residual: float, scratch: tuple[Any, ...], out: Any
) -> bool:
    """Write scales for the block `x` to `out`; return whether they should lower `residual`."""
    fits, fit_counts, state = scratch
    square_sum, max_magnitude, max_range, min_weight = 0.0, 0.0, -1.0, np.inf
    for group in range(len(x)):
        weights = x[group]
        low, high = np.inf, -np.inf
        for index in range(len(weights)):
            low, high = min(low, np.float64(weights[index])), max(high, np.float64(weights[index]))
        fit_counts[group] = find_group_fits(table, weights, low, high, fits[group])
        if not fit_counts[group]:
            return False
        magnitude = max(-low, high)
        square_sum += len(weights) * magnitude * magnitude
        max_magnitude = max(max_magnitude, magnitude)
        # Pivots are the groups most likely to have the largest multiples.
        extent = high - low + 1e-9 * magnitude if table.has_offset else magnitude
        if extent > max_range:
            max_range, state.scale_pivot = extent, group
        if low < min_weight:
            min_weight, state.offset_pivot = low, group
    state.error = max_error = residual * max_magnitude * max_magnitude
    state.group_size = x.shape[1]
    if factors[0].code_count:
        factor_scales(factors, fits, fit_counts, state, square_sum, out)
        return not np.isnan(state.scale)
    round_group_scales(factors, fits, fit_counts, state, out)
    return state.error < max_error


@intrinsic
def _as_pointer(_: Any, address: Any) -> Any:
    def emit_cast(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(types.voidptr))

    return types.voidptr(types.int64), emit_cast


@kernel
def _compile_recovery() -> Callable[..., None]:
    def recover_block_scales(
        task_index: int,
        scratch: int,
        blocks_per_task: int,
        block_count: int,
        group_count: int,
        group_size: int,
        max_fit_count: int,
        table_address: int,
        factors_address: int,
        blocks_address: int,
        residuals_address: int,
        scales_address: int,
        is_recovered_address: int,
    ) -> None:
        table = carray(_as_pointer(table_address), 1, LEVEL_TABLE)[0]
        factors = carray(_as_pointer(factors_address), 2, FACTOR)
        blocks = carray(
            _as_pointer(blocks_address), (block_count, group_count, group_size), np.float32
        )
        residuals = carray(_as_pointer(residuals_address), block_count, np.float32)
        scales = carray(_as_pointer(scales_address), (block_count, 4, group_count), np.float32)
        is_recovered = carray(_as_pointer(is_recovered_address), block_count, np.bool_)
        fit_counts = carray(_as_pointer(scratch), group_count, np.int64)
        state_address = scratch + 8 * group_count
        state = carray(_as_pointer(state_address), 1, SEARCH_STATE)[0]
        fits = carray(
            _as_pointer(state_address + STATE_BYTES), (group_count, max_fit_count), GROUP_FIT
        )
        first_block = task_index * blocks_per_task
        for block in range(first_block, min(block_count, first_block + blocks_per_task)):
            buffers = fits, fit_counts, state
            is_recovered[block] = _recover_block(
                table, factors, blocks[block], residuals[block], buffers, scales[block]
            )

    return recover_block_scales


def recover_scales(
    format: Format, blocks: np.ndarray, residuals: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the float32 `blocks` whose scales were recovered, and those scales.

    `residuals` are the errors to improve on, as in `EncodedBlock`. The scales are as
    `Encoder.set_scales` takes them, of shape (recovered blocks, 4, groups).
    """
    scales = np.zeros((len(blocks), 4, format.group_count), np.float32)
    is_recovered = np.empty(len(blocks), np.bool_)
    blocks_per_task = divide_up(WEIGHTS_PER_TASK, format.block_size)
    max_fit_count = get_max_fit_count(format)
    group_bytes = 8 + max_fit_count * GROUP_FIT.itemsize
    pool.run(
        _compile_recovery(),
        divide_up(len(blocks), blocks_per_task),
        *(blocks_per_task, len(blocks), format.group_count, format.group_size, max_fit_count),
        *(build_level_table(format), build_factors(format)),
        *(blocks, residuals, scales, is_recovered),
        task_cost=WEIGHTS_PER_TASK * WEIGHT_COST,
        scratch=pool.allocate_scratch(STATE_BYTES + format.group_count * group_bytes),
    )
    return np.flatnonzero(is_recovered), scales.compress(is_recovered, 0)
