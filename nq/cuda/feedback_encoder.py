"""`FeedbackEncoder` with its matrix-vector products arranged for a GPU.

With a thread per row, a multiprocessor has about one warp, and nothing hides the latency of loads.
So the plan is prefetched, and products with other groups' values are blocked in registers.
"""

from __future__ import annotations

from collections.abc import Callable
from operator import add

from nq.blocks.format import Format
from nq.cuda.gemm import compute_dot_product, load_floats
from nq.cuda.intrinsics import WARP
from nq.kernels.feedback import FeedbackEncoder
from nq.kernels.lanes import F32, I64, Value, fma, loop, make_constant, reduce_pairwise, when, where
from nq.kernels.memory import Local, Pointer

SECTOR_BYTES = 32  # bytes fetched by a cache miss
MAX_PREFETCH_BYTES = 64 << 10
STRIP_ROWS, STRIP_COLUMNS = 16, 16  # plan tile of one iteration; both divide every group


class DeviceFeedbackEncoder(FeedbackEncoder):
    def __init__(self, format: Format, target: Local, plan: dict[str, Pointer], row: Value) -> None:
        super().__init__(format, target, plan)
        self._fields, self._lane, self._row_bytes = plan, row % WARP, 4 * format.block_size

    def bind_group_rows(self, matrix: str, index: Value, values: Local) -> Callable[[Value], Value]:
        group_size, is_single = self.format.group_size, self.format.group_count == 1
        if is_single and matrix == "earlier_groups":
            return lambda _: make_constant(0, F32)
        first, group_bytes = index * group_size, group_size * self._row_bytes
        group_rows = self._fields[matrix] + index * group_bytes
        fits_cache = group_bytes <= MAX_PREFETCH_BYTES
        zero = (
            self._prefetch_to_l1(group_rows, group_bytes) if fits_cache else make_constant(0, F32)
        )
        # For these two matrices, the group's own `values` change between calls of `multiply_row`.
        is_sequential = matrix in ("earlier_joint_codes", "other_joint_codes")
        sums = Local(0 if is_single and is_sequential else group_size)
        for strip in loop(len(sums), step=STRIP_ROWS) if len(sums) else ():
            start = group_rows + strip * self._row_bytes
            if not fits_cache:
                zero = self._prefetch_to_l1(start, STRIP_ROWS * self._row_bytes)
            for i, total in enumerate(self._multiply_strip(matrix, index, start, values, zero)):
                sums[strip + i] = total

        def multiply_row(row: Value) -> Value:
            if not is_sequential:
                return sums[row - first]
            start = self._fields[matrix] + row * self._row_bytes + 4 * first
            offset = zero if fits_cache else self._prefetch_to_l1(start, 4 * group_size)
            group_total = compute_dot_product(start, values, first, group_size) + offset
            return group_total + sums[row - first] if len(sums) else group_total

        return multiply_row

    def _multiply_strip(
        self, matrix: str, index: Value, start: Pointer, values: Local, zero: Value
    ) -> Local:
        """Multiply the rows at `start` by those `values` that are final for group `index`."""
        group_size = self.format.group_size
        order_stride = 8 * (group_size // self.format.joint_code_size)
        totals, is_reached = Local(STRIP_ROWS, fill=zero), Local(1, I64, fill=0)
        for rank in loop(self.format.group_count):
            other = (self._fields["order"] + order_stride * rank).load(I64) // group_size
            is_reached[0] = where(other.equals(index), 1, is_reached[0])
            is_included = {"loss": other >= 0, "other_joint_codes": ~other.equals(index)}
            with when(is_included.get(matrix, is_reached[0].equals(0))):
                for offset in loop(group_size, step=STRIP_COLUMNS):
                    column = other * group_size + offset
                    operands = [values[column + j] for j in range(STRIP_COLUMNS)]
                    for i in range(STRIP_ROWS):
                        row = load_floats(start + 4 * column + i * self._row_bytes, STRIP_COLUMNS)
                        for factor, operand in zip(row, operands, strict=True):
                            totals[i] = fma(factor, operand, totals[i])
        return totals

    def _prefetch_to_l1(self, start: Pointer, size: int) -> Value:
        """Load `size` bytes of finite floats into L1, and return a zero that depends on them."""
        step = min(size, WARP * SECTOR_BYTES)
        start += SECTOR_BYTES * self._lane % step
        return reduce_pairwise(add, [(start + step * i).load(F32) for i in range(size // step)]) * 0
