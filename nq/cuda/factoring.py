"""Computing GPTQ's feedback coefficients from a covariance on a GPU, as `nq.cpu.factoring` does.

`factor` is the transpose of that module's C. A position is a column's index in the order of
quantizing, and `order` maps positions to columns.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from nq.blocks.format import Format
from nq.cuda.cholesky import factorize_cholesky
from nq.cuda.device import Memory, Queue
from nq.cuda.gemm import (
    TILE_SIZE,
    FloatMatrix,
    compute_dot_product,
    count_tile_items,
    get_element_pointer,
    locate_tile,
    multiply_tile,
)
from nq.cuda.jit import Kernel, cache_kernel, define_parallel_kernel
from nq.cuda.outer_products import DeviceSums
from nq.kernels.feedback import compute_column_order
from nq.kernels.lanes import F32, F64, I64, Value, fma, loop, when, where
from nq.kernels.memory import Local, Pointer

# The matrix fields of `nq.kernels.feedback.get_plan_dtype`.
PLAN_MATRICES = "loss", "earlier_groups", "earlier_joint_codes", "other_joint_codes"


class DeviceFeedback(NamedTuple):
    """The fields of each block's feedback plan, and the coefficients between blocks."""

    order: np.ndarray
    importance: np.ndarray  # (blocks, block size), by column within each block
    matrices: Memory  # float32 (blocks, PLAN_MATRICES, block size, block size)
    coefficients: FloatMatrix  # [i, j] multiplies the error at position i for j, in a later block


def get_plan_pointer(matrices: Value, size: int, block: Value | int, name: str) -> Pointer:
    """Return the address of the matrix `name` of the block at index `block` of the order."""
    return Pointer(matrices) + 4 * size**2 * (
        len(PLAN_MATRICES) * block + PLAN_MATRICES.index(name)
    )


def load_column_index(order: Value, position: Value) -> Value:
    return (Pointer(order) + 8 * position).load(I64)


def _solve_triangular(
    factor: Value, stride: Value, position: Value, start: Value, size: int
) -> Local:
    """Return `C[position, part] @ inv(C[part, part])` for the `size` positions from `start`.

    The result is zero unless `position` precedes them.
    """
    solution = Local(size, fill=0)
    with when(position < start):
        for j in loop(size):
            row = get_element_pointer(factor, stride, start + j, start)
            value = get_element_pointer(factor, stride, start + j, position).load(F32)
            residual = value - compute_dot_product(row, solution, 0, size)
            solution[j] = residual / (row + 4 * j).load(F32)
    return solution


@cache_kernel
def build_permute_kernel() -> Kernel:
    """Store `sums[order][:, order] * scale` in float32, with the diagonal from `diagonal`."""

    def permute_element(
        item: Value,
        size: Value,
        sums: Value,
        scale_bits: Value,
        order: Value,
        diagonal: Value,
        out: Value,
    ) -> None:
        row, column = (load_column_index(order, index) for index in (item // size, item % size))
        value = (Pointer(sums) + 8 * (row * size + column)).load(F64) * scale_bits.view(F64)
        damped = (Pointer(diagonal) + 4 * row).load(F32)
        (Pointer(out) + 4 * item).store(where(row.equals(column), damped, value.to(F32)))

    return define_parallel_kernel(permute_element)


@cache_kernel
def build_importance_kernel() -> Kernel:
    """Store each position's sum of squares of C within its joint code."""

    def sum_factor_squares(
        position: Value, joint_code_size: Value, factor: Value, stride: Value, out: Value
    ) -> None:
        total = Local(1, fill=0)
        for row in loop((position // joint_code_size + 1) * joint_code_size, position):
            value = get_element_pointer(factor, stride, row, position).load(F32)
            total[0] = fma(value, value, total[0])
        (Pointer(out) + 4 * position).store(total[0])

    return define_parallel_kernel(sum_factor_squares)


@cache_kernel
def build_coefficients_kernel(size: int) -> Kernel:
    def solve_block_row(
        item: Value, column_count: Value, factor: Value, stride: Value, out: Value
    ) -> None:
        position, start = item % column_count, item // column_count * size
        with when(position < start):
            solution = _solve_triangular(factor, stride, position, start, size)
            for j in loop(size):
                get_element_pointer(out, stride, position, start + j).store(solution[j])

    return define_parallel_kernel(solve_block_row)


@cache_kernel
def build_earlier_parts_kernel(size: int, part_size: int, name: str) -> Kernel:
    """Store the plan's matrix `name`: coefficients between parts of `part_size` positions."""

    def solve_part_row(
        item: Value, factor: Value, stride: Value, order: Value, matrices: Value
    ) -> None:
        start = item // size * part_size
        position = start // size * size + item % size
        solution = _solve_triangular(factor, stride, position, start, part_size)
        out = get_plan_pointer(matrices, size, start // size, name)
        out += 4 * (load_column_index(order, position) % size)
        for j in loop(part_size):
            (out + 4 * size * (load_column_index(order, start + j) % size)).store(solution[j])

    return define_parallel_kernel(solve_part_row)


@cache_kernel
def build_loss_kernel(size: int) -> Kernel:
    """Store each diagonal block of C times its transpose, divided by `divisors[block]`."""

    def multiply_block_tile(
        item: Value,
        column_count: Value,
        factor: Value,
        stride: Value,
        order: Value,
        divisors: Value,
        matrices: Value,
    ) -> None:
        row, offset = locate_tile(item, 0 * item + size)
        with when(row < column_count):
            block, start = row // size, row // size * size
            a, b = (get_element_pointer(factor, stride, start, i) for i in (row, start + offset))
            tile = multiply_tile(a, stride, b, stride, size)
            scale = 1 / (Pointer(divisors) + 4 * block).load(F32)
            row_indices, column_indices = (
                [load_column_index(order, first + i) % size for i in range(TILE_SIZE)]
                for first in (row, start + offset)
            )
            out = get_plan_pointer(matrices, size, block, "loss")
            for i, products in zip(row_indices, tile, strict=True):
                for j, product in zip(column_indices, products, strict=True):
                    (out + 4 * (i * size + j)).store(product * scale)

    return define_parallel_kernel(multiply_block_tile)


def _invert_in_place(matrix: Local, size: int) -> None:
    """Gauss-Jordan elimination, which needs no pivoting as `matrix` is positive definite."""
    for k in loop(size):
        inverse, matrix[k * size + k] = 1 / matrix[k * size + k], 1
        pivot_row = [matrix[k * size + j] * inverse for j in range(size)]
        for i in loop(size):
            multiple, matrix[i * size + k] = matrix[i * size + k], 0
            for j, value in enumerate(pivot_row):
                eliminated = fma(-multiple, value, matrix[i * size + j])
                matrix[i * size + j] = where(i.equals(k), value, eliminated)


@cache_kernel
def build_other_joint_codes_kernel(size: int, joint_code_size: int) -> Kernel:
    """A thread stores joint code c's rows, `inv(loss[c, c]) @ loss[c]`, with columns c zeroed."""

    def solve_joint_code_rows(item: Value, matrices: Value) -> None:
        block, first = item * joint_code_size // size, item * joint_code_size % size
        loss, out = (
            get_plan_pointer(matrices, size, block, name) + 4 * size * first
            for name in ("loss", "other_joint_codes")
        )
        inverse = Local(joint_code_size * joint_code_size)
        for index in loop(joint_code_size * joint_code_size):
            inverse[index] = (
                loss + 4 * (index // joint_code_size * size + first + index % joint_code_size)
            ).load(F32)
        _invert_in_place(inverse, joint_code_size)
        for column in loop(size):
            values = [(loss + 4 * (j * size + column)).load(F32) for j in range(joint_code_size)]
            for i in loop(joint_code_size):
                total = inverse[i * joint_code_size] * values[0]
                for j in range(1, joint_code_size):
                    total = fma(inverse[i * joint_code_size + j], values[j], total)
                is_inside = (column // joint_code_size).equals(first // joint_code_size)
                (out + 4 * (i * size + column)).store(where(is_inside, 0, total))

    return define_parallel_kernel(solve_joint_code_rows)


def compute_feedback(
    sums: DeviceSums, diagonal: np.ndarray, unit: float, format: Format
) -> DeviceFeedback:
    """Factorize `sums / unit`, with its diagonal replaced by the float32 `diagonal`."""
    size, column_count = format.block_size, len(diagonal)
    order = compute_column_order(diagonal, format)
    with Queue(sums.gpu) as queue:
        device_order, device_diagonal = queue.upload_array(order), queue.upload_array(diagonal)
        matrix = FloatMatrix.empty(queue, column_count, column_count)
        scale_bits = int(np.float64(1 / unit).view(np.int64))
        inputs = sums.memory.address, scale_bits, device_order.address, device_diagonal.address
        queue.parallel_for(
            build_permute_kernel(), column_count**2, column_count, *inputs, matrix.address
        )
        factor = factorize_cholesky(queue, matrix, column_count)
        importance, maxima = _compute_importance(queue, factor, order, format)
        matrices = _compute_plan_matrices(queue, factor, device_order, maxima, format)
        arguments = (
            column_count,
            *factor.locate_submatrix(),
            matrix.address,
        )  # reused for the coefficients
        queue.parallel_for(build_coefficients_kernel(size), column_count**2 // size, *arguments)
    return DeviceFeedback(order, importance, matrices, matrix)


def _compute_importance(
    queue: Queue, factor: FloatMatrix, order: np.ndarray, format: Format
) -> tuple[np.ndarray, np.ndarray]:
    """Return `DeviceFeedback.importance`, and each block's maximum by which it is normalized."""
    size, out = format.block_size, queue.allocate_memory(4 * len(order))
    queue.parallel_for(
        build_importance_kernel(),
        len(order),
        format.joint_code_size,
        *factor.locate_submatrix(),
        out.address,
    )
    squares = queue.download_array(out.address, np.empty((len(order) // size, size), np.float32))
    if not np.isfinite(squares).all():
        raise ValueError("the covariance's sums are not positive definite, even after damping")
    maxima, positions = squares.max(1, keepdims=True), order.reshape(-1, size).argsort(1)
    return np.take_along_axis(squares / maxima, positions, 1), maxima


def _compute_plan_matrices(
    queue: Queue, factor: FloatMatrix, order: Memory, maxima: np.ndarray, format: Format
) -> Memory:
    size, joint_code_size = format.block_size, format.joint_code_size
    column_count = len(maxima) * size
    matrices = queue.allocate_memory(4 * len(PLAN_MATRICES) * column_count * size)
    divisors = queue.upload_array(maxima)
    inputs = *factor.locate_submatrix(), order.address
    arguments = column_count, *inputs, divisors.address, matrices.address
    queue.parallel_for(build_loss_kernel(size), count_tile_items(column_count, size), *arguments)
    queue.parallel_for(
        build_other_joint_codes_kernel(size, joint_code_size),
        column_count // joint_code_size,
        matrices.address,
    )
    for name, part_size in (
        ("earlier_groups", format.group_size),
        ("earlier_joint_codes", joint_code_size),
    ):
        kernel = build_earlier_parts_kernel(size, part_size, name)
        queue.parallel_for(kernel, column_count // part_size * size, *inputs, matrices.address)
    return matrices
