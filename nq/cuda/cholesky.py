"""Blocked Cholesky factorization in float32, from the last row to the first."""

from __future__ import annotations

from nq.cuda.device import Queue
from nq.cuda.gemm import (
    FloatMatrix,
    build_update_kernel,
    count_tile_items,
    get_element_pointer,
    load_floats,
    schedule_updates,
)
from nq.cuda.jit import Kernel, cache_kernel, define_parallel_kernel
from nq.kernels.lanes import F32, Value, fma, where

STRIP_ROWS = 16  # the lower triangle of a diagonal block fits one thread's registers


@cache_kernel
def build_strip_kernel() -> Kernel:
    """A thread solves one column of the strip at `start`, and factorizes the diagonal block."""

    def factorize_column(
        column: Value, start: Value, matrix: Value, factor: Value, stride: Value
    ) -> None:
        # Rows of the diagonal block's lower triangle, each followed by the thread's column.
        rows = []
        for i in range(STRIP_ROWS):
            block_row = load_floats(
                get_element_pointer(matrix, stride, start + i, start), STRIP_ROWS
            )
            element = get_element_pointer(matrix, stride, start + i, column).load(F32)
            rows.append([*block_row[: i + 1], element])
        for k in reversed(range(STRIP_ROWS)):
            inverse_root = 1 / rows[k][k].apply_intrinsic("sqrt")
            scaled = [value * inverse_root for value in rows[k]]
            for i in range(k):
                factors = zip([*scaled[: i + 1], scaled[-1]], rows[i], strict=True)
                rows[i] = [fma(-scaled[i], factor, value) for factor, value in factors]
            result = where(column <= start + k, scaled[-1], 0)
            get_element_pointer(factor, stride, start + k, column).store(result)

    return define_parallel_kernel(factorize_column)


def factorize_cholesky(queue: Queue, matrix: FloatMatrix, size: int) -> FloatMatrix:
    """Return the lower triangular `factor` for which `factor.T @ factor` equals `matrix`.

    `matrix` is overwritten, and `size` is a multiple of `STRIP_ROWS`. If `matrix` is not positive
    definite, the factor's diagonal has values that are not finite.
    """
    factor = FloatMatrix.empty(queue, size, size)
    for finished_count, depth, width in schedule_updates(size, STRIP_ROWS):
        start = size - finished_count - STRIP_ROWS
        queue.parallel_for(
            build_strip_kernel(), size, start, matrix.address, *factor.locate_submatrix()
        )
        if width:
            operands = (
                *factor.locate_submatrix(start, start - width),
                *factor.locate_submatrix(start),
            )
            arguments = width, start, depth, *operands, *matrix.locate_submatrix(start - width)
            queue.parallel_for(
                build_update_kernel(-1, True), count_tile_items(width, start), *arguments
            )
    return factor
