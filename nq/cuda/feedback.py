"""Quantizing with error feedback (GPTQ). A launch encodes one block of every row, a thread per row.

Targets and errors are stored transposed, by position in the order of quantizing, so that a warp's
accesses are coalesced and errors propagate between blocks by matrix products.
"""

from __future__ import annotations

import numpy as np

from nq.blocks.format import Format
from nq.cuda.array import DeviceArray
from nq.cuda.convert import accumulate_status
from nq.cuda.device import Memory, Queue
from nq.cuda.factoring import PLAN_MATRICES, DeviceFeedback, get_plan_pointer, load_column_index
from nq.cuda.feedback_encoder import DeviceFeedbackEncoder
from nq.cuda.gemm import (
    FloatMatrix,
    build_update_kernel,
    count_tile_items,
    gather_rows,
    get_element_pointer,
    pad_to_tile,
    schedule_updates,
)
from nq.cuda.intrinsics import WARP
from nq.cuda.jit import Kernel, cache_kernel, define_parallel_kernel
from nq.cuda.panels import PanelBlock
from nq.kernels.encode import FAILED
from nq.kernels.grid_detection import may_be_on_grid
from nq.kernels.lanes import (
    F32,
    I8,
    I64,
    Value,
    loop,
    make_constant,
    maximum,
    reduce_pairwise,
    when,
)
from nq.kernels.memory import Local, Pointer

THREAD_COUNT = WARP  # rows are few, so small thread blocks spread them over all multiprocessors
COPY_UNROLL = 16  # loads in flight while a block is read


def _load_block(matrix: Value, stride: Value, order: Value, row: Value, size: int) -> Local:
    """Return the values of `row` at the first `size` positions, indexed by column in the block."""
    values = Local(size)
    for first in loop(size, step=COPY_UNROLL):
        for position in (first + i for i in range(COPY_UNROLL)):
            value = get_element_pointer(matrix, stride, position, row).load(F32)
            values[load_column_index(order, position) % size] = value
    return values


@cache_kernel
def build_grid_detection_kernel(format: Format) -> Kernel:
    """Set a row's two bytes of `flags` if some block is nonzero, and if some is off the grid."""
    size = format.block_size

    def classify_block(
        item: Value, row_count: Value, weights: Value, stride: Value, order: Value, flags: Value
    ) -> None:
        row, start = item % row_count, item // row_count * size
        x = _load_block(weights + start * stride, stride, order + 8 * start, row, size)
        is_nonzero = reduce_pairwise(maximum, [abs(value) for value in x]) > 0
        for index, is_set in enumerate((is_nonzero, ~may_be_on_grid(format, x))):
            with when(is_set):
                (Pointer(flags) + 2 * row + index).store(make_constant(1, I8))

    return define_parallel_kernel(classify_block)


def _has_row_on_grid(
    queue: Queue, format: Format, weights: FloatMatrix, order: Memory, shape: tuple[int, ...]
) -> bool:
    """Return whether a nonzero row may be exactly representable, which feedback would lose."""
    flags = np.zeros((shape[0], 2), np.bool_)
    device_flags, block_count = queue.upload_array(flags), shape[0] * shape[1] // format.block_size
    arguments = shape[0], *weights.locate_submatrix(), order.address, device_flags.address
    queue.parallel_for(build_grid_detection_kernel(format), block_count, *arguments)
    is_nonzero, is_off_grid = queue.download_array(device_flags.address, flags).T
    return bool((is_nonzero & ~is_off_grid).any())


@cache_kernel
def build_encode_kernel(format: Format) -> Kernel:
    """A thread encodes one block of a row, and replaces its weights in `errors` by their errors.

    The addresses from `targets` to `matrices` point to that block's data.
    """
    size = format.block_size

    def encode_row_block(
        row: Value,
        targets: Value,
        errors: Value,
        stride: Value,
        order: Value,
        joint_code_order: Value,
        importance: Value,
        matrices: Value,
        out: Value,
        block_count: Value,
        first_row: Value,
        status_sum: Value,
    ) -> None:
        target = _load_block(targets, stride, order, row, size)
        plan = {name: get_plan_pointer(matrices, size, 0, name) for name in PLAN_MATRICES}
        plan |= {"order": Pointer(joint_code_order), "importance": Pointer(importance)}
        block = Pointer(order).load(I64) // size
        stored = PanelBlock(format, out, block_count, first_row + row, block)
        encoder = DeviceFeedbackEncoder(format, target, plan, row)
        result = encoder.encode(stored.layout)
        stored.write_words(result.words)
        accumulate_status(status_sum, result.status)
        for first in loop(size, step=COPY_UNROLL):
            updates = []
            for position in (first + i for i in range(COPY_UNROLL)):
                column = load_column_index(order, position) % size
                element = get_element_pointer(errors, stride, position, row)
                error = element.load(F32) - target[column] + encoder.errors[column]
                updates.append((element, error))
            for element, error in updates:
                element.store(error)

    return define_parallel_kernel(encode_row_block, THREAD_COUNT)


def quantize_with_feedback(
    format: Format, source: DeviceArray, out: int, first_row: int, feedback: DeviceFeedback
) -> int | None:
    """Quantize the matrix `source` into the panels at address `out`, from `first_row` on.

    Return the number of blocks flushed to zero, or None if some block cannot be stored, or some
    row needs the CPU's scale recovery.
    """
    (row_count, column_count), size = source.shape, format.block_size
    padded_row_count, host_status_sum = pad_to_tile(row_count), np.zeros(1, np.int64)
    with source.open_blocking_queue() as queue:
        host_arrays = (
            feedback.order,
            feedback.order[:: format.joint_code_size] % size,
            feedback.importance,
        )
        order, joint_code_order, importance, status_sum = map(
            queue.upload_array, (*host_arrays, host_status_sum)
        )
        targets, errors = (gather_rows(queue, source.T, feedback.order) for _ in range(2))
        if _has_row_on_grid(queue, format, targets, order, source.shape):
            return None
        for start, depth, width in schedule_updates(column_count, size):
            block_arguments = (
                targets.locate_submatrix(start)[0],
                *errors.locate_submatrix(start),
                order.address + 8 * start,
                joint_code_order.address + 8 * start // format.joint_code_size,
                importance.address + 4 * start,
                feedback.matrices.address + 4 * len(PLAN_MATRICES) * size * start,
            )
            arguments = *block_arguments, out, column_count // size, first_row, status_sum.address
            queue.parallel_for(build_encode_kernel(format), row_count, *arguments)
            if width:
                stop, shape = start + size, (width, padded_row_count)
                coefficients = feedback.coefficients.locate_submatrix(stop - depth, stop)
                operands = (
                    *coefficients,
                    *errors.locate_submatrix(stop - depth),
                    *targets.locate_submatrix(stop),
                )
                item_count = count_tile_items(*shape)
                queue.parallel_for(
                    build_update_kernel(1, False), item_count, *shape, depth, *operands
                )
        queue.download_array(status_sum.address, host_status_sum)
    return int(host_status_sum[0]) if host_status_sum[0] < FAILED else None
