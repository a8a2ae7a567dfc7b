"""Launch plans for matrix products: the kernels, their grid sizes and their constant arguments.

A plan depends only on shapes and types, so it is made once; running it takes only addresses.
"""

from __future__ import annotations

from typing import NamedTuple, Protocol

import numpy as np

from nq.blocks.arithmetic import divide_up
from nq.blocks.format import K_TILE, Format
from nq.cuda import activations, packing, routing, tiles
from nq.cuda.device import Device, Queue
from nq.cuda.fragments import K_TILE_COLUMNS, get_weight_layout
from nq.cuda.intrinsics import ISA
from nq.cuda.jit import Kernel
from nq.cuda.panels import PANEL_ROWS, PIECE_BYTES
from nq.cuda.tensor_cores import Stages, Tiling, build_tensor_core_kernel
from nq.kernels.activations import ActivationBlock

PREFETCH_BYTES = 12 << 20  # weight bytes read into the L2 cache while activations are prepared
WORKSPACE_ALIGNMENT = 256


class Problem(NamedTuple):
    """`out[slot] = weights[expert of slot] @ x[slot // slots_per_row]`. Strides are in bytes."""

    gpu: Device
    tensor_type: Format | np.dtype  # the weights' type
    weight_strides: tuple[int, ...]  # (expert, row, column); empty for a block format
    expert_count: int
    row_count: int
    column_count: int
    x_dtype: np.dtype
    x_strides: tuple[int, ...]
    slot_count: int
    slots_per_row: int = 1
    index_dtype: np.dtype | None = None  # None if there is one expert and no indices


class Weights(Protocol):
    address: int
    scheme_arguments: tuple[int, int]  # the bits of the scale, and the zero point

    def get_normalizers(self) -> int: ...


class Plan:
    def __init__(self, problem: Problem, tokens_per_tile: int) -> None:
        self.problem, self._workspace_bytes = problem, 0
        self._tile_count = divide_up(problem.slot_count, tokens_per_tile)
        if problem.index_dtype is not None:
            sizes = problem.slot_count, problem.expert_count
            self._tile_count = routing.count_tiles(*sizes, tokens_per_tile)
            self._routing_kernel = routing.build_routing_kernel(
                problem.index_dtype, tokens_per_tile
            )
            self._route_arguments = *sizes, self._tile_count, problem.row_count
            self._reserve_bytes(routing.count_table_bytes(*sizes, tokens_per_tile))

    def launch_kernels(
        self, queue: Queue, weights: Weights, x: int, out: int, indices: int = 0
    ) -> None:
        """`x`, `out` and `indices` are addresses; the last two are of contiguous arrays."""
        workspace = self._workspace_bytes and queue.reserve_workspace(self._workspace_bytes)
        if indices:
            addresses = indices, workspace, out, queue.device.error_address
            queue.launch_blocks(self._routing_kernel, 1, *addresses, *self._route_arguments)
        self._launch_product(queue, weights, x, out, workspace, indices and workspace)

    def _launch_product(
        self, queue: Queue, weights: Weights, x: int, out: int, workspace: int, routes: int
    ) -> None:
        raise NotImplementedError

    def _reserve_bytes(self, size: int) -> int:
        """Extend the workspace by `size` bytes, and return their offset."""
        offset = self._workspace_bytes
        self._workspace_bytes += size + -size % WORKSPACE_ALIGNMENT
        return offset

    def _count_prefetch_bytes(self, panel_count: int) -> int:
        if self.problem.index_dtype is not None:
            return 0
        panel_bytes = PREFETCH_BYTES // panel_count
        return panel_bytes - panel_bytes % PIECE_BYTES if panel_bytes >= 4096 else 0


def _choose_tile_size(problem: Problem, sizes: tuple[int, ...]) -> int:
    expected_token_count = divide_up(problem.slot_count, problem.expert_count)
    return next((size for size in sizes if size >= expected_token_count), sizes[-1])


class BlockPlan(Plan):
    """A block format without tensor cores."""

    def __init__(self, problem: Problem, format: Format, float_activations: bool) -> None:
        super().__init__(problem, tokens_per_tile := _choose_tile_size(problem, (1, 2, 4, 8)))
        activation_block = None if float_activations else ActivationBlock.from_format(format, ISA)
        k_tile_count = problem.column_count // K_TILE
        self._position_count = self._tile_count * tokens_per_tile
        token_bytes = activations.count_token_bytes(activation_block, k_tile_count)
        self._prepared = self._reserve_bytes(self._position_count * token_bytes)
        self._prepare_kernel = activations.build_prepare_kernel(
            activation_block, problem.x_dtype, tokens_per_tile
        )
        self._prepare_arguments = (
            *problem.x_strides,
            k_tile_count,
            problem.slot_count,
            problem.slots_per_row,
        )
        self._kernel = tiles.build_block_product_kernel(format, tokens_per_tile, float_activations)
        panel_count = divide_up(problem.row_count, PANEL_ROWS)
        block_count = problem.column_count // format.block_size
        panel_bytes = PANEL_ROWS * block_count * format.block_bytes
        self._block_count = panel_count * self._tile_count
        self._arguments = (
            problem.slot_count,
            self._tile_count,
            problem.row_count,
            block_count,
            min(panel_bytes, self._count_prefetch_bytes(self._block_count)),
        )

    def _launch_product(
        self, queue: Queue, weights: Weights, x: int, out: int, workspace: int, routes: int
    ) -> None:
        prepared, launch = workspace + self._prepared, queue.launch_blocks
        launch(
            self._prepare_kernel,
            self._position_count,
            x,
            prepared,
            routes,
            *self._prepare_arguments,
        )
        launch(
            self._kernel,
            self._block_count,
            prepared,
            routes,
            out,
            weights.address,
            *self._arguments,
        )


class DensePlan(Plan):
    """Dense or int8 weights without tensor cores."""

    def __init__(self, problem: Problem, dtype: np.dtype) -> None:
        super().__init__(problem, tokens_per_tile := _choose_tile_size(problem, (1, 4)))
        self._kernel = tiles.build_dense_product_kernel(dtype, problem.x_dtype, tokens_per_tile)
        self._block_count = divide_up(problem.row_count, tiles.WARP_COUNT) * self._tile_count
        self._arguments = (
            problem.slot_count,
            self._tile_count,
            problem.row_count,
            problem.column_count,
            *problem.weight_strides,
            *problem.x_strides,
            problem.slots_per_row,
        )

    def _launch_product(
        self, queue: Queue, weights: Weights, x: int, out: int, workspace: int, routes: int
    ) -> None:
        operands = x, routes, out, weights.address, *weights.scheme_arguments
        queue.launch_blocks(self._kernel, self._block_count, *operands, *self._arguments)


class CheckedPlan(Plan):
    """A plan whose kernels `nq.cuda.verification` checks before their first use."""

    kernel: Kernel
    pack_kernel: Kernel

    def get_test_shape(self) -> tuple[int, int, int]:
        """Return small (row, column, token) counts, each with a whole and a partial tile."""
        raise NotImplementedError

    def build_test_plans(self, problem: Problem) -> list[Plan]:
        """Return plans for `problem` that cover each code path of this plan's kernels."""
        raise NotImplementedError


def plan_without_tensor_cores(problem: Problem, float_activations: bool) -> Plan:
    if isinstance(problem.tensor_type, Format):
        return BlockPlan(problem, problem.tensor_type, float_activations)
    return DensePlan(problem, problem.tensor_type)


class TensorCorePlan(CheckedPlan):
    """`split_count` thread blocks, at most, divide the columns of each tile."""

    def __init__(self, problem: Problem, tiling: Tiling, split_count: int) -> None:
        super().__init__(problem, tiling.tokens_per_tile)
        self.tiling, layout = tiling, get_weight_layout(problem.tensor_type)
        stages, tile_count = Stages(layout, tiling), self._tile_count
        k_tile_count = packing.count_k_tiles(problem.column_count, stages.k_tiles_per_step)
        step_count = k_tile_count // stages.k_tiles_per_step
        iteration_count = divide_up(step_count, split_count * tiling.column_warp_count)
        self._split_count = divide_up(step_count, iteration_count * tiling.column_warp_count)
        self._position_count = tile_count * tiling.tokens_per_tile
        self._out_size = problem.slot_count * problem.row_count
        self._packed = self._reserve_bytes(tile_count * k_tile_count * stages.k_tile_bytes)
        self._scales = self._reserve_bytes(4 * self._position_count)
        if self._split_count > 1:
            self._partials = self._reserve_bytes(4 * self._split_count * self._out_size)
            self._partial_sums_kernel = packing.build_partial_sums_kernel()

        self.pack_kernel = packing.build_pack_kernel(
            problem.x_dtype,
            layout.block_size,
            layout.element,
            tiling.activation_term_count,
            tiling.tokens_per_tile,
        )
        self._pack_arguments = (
            *problem.x_strides,
            problem.column_count,
            k_tile_count,
            problem.slot_count,
            problem.slots_per_row,
        )
        self.kernel, self._format = build_tensor_core_kernel(layout, tiling), layout.format
        padded_row_count = problem.row_count
        if format := layout.format:  # an expert may start within a panel
            padded_row_count += (PANEL_ROWS - 1) * bool(
                problem.expert_count > 1 and padded_row_count % PANEL_ROWS
            )
            strides = (
                problem.row_count,
                problem.column_count // format.block_size * format.block_bytes,
            )
        else:
            strides = problem.weight_strides[0], problem.weight_strides[1]
        row_tile_count = divide_up(padded_row_count, tiling.row_count)
        self._block_count = self._split_count * row_tile_count * tile_count
        self._arguments = (
            problem.slot_count,
            tile_count,
            row_tile_count,
            step_count,
            iteration_count,
            self._count_prefetch_bytes(self._split_count * divide_up(padded_row_count, PANEL_ROWS)),
            *strides,
            problem.row_count,
            problem.column_count,
        )

    def get_test_shape(self) -> tuple[int, int, int]:
        tiling, layout = self.tiling, get_weight_layout(self.problem.tensor_type)
        stages = Stages(layout, tiling)
        iteration_count = 1 + divide_up(tiling.stage_count, len(stages.phases))  # wraps around
        column_count = (
            iteration_count * tiling.column_warp_count * stages.k_tiles_per_step * K_TILE_COLUMNS
        )
        return (
            tiling.row_count + 3,
            column_count - max(layout.block_size, K_TILE),
            tiling.tokens_per_tile + 1,
        )

    def build_test_plans(self, problem: Problem) -> list[Plan]:
        return [TensorCorePlan(problem, self.tiling, split_count) for split_count in (1, 2)]

    def _launch_product(
        self, queue: Queue, weights: Weights, x: int, out: int, workspace: int, routes: int
    ) -> None:
        packed, scales = workspace + self._packed, workspace + self._scales
        launch = queue.launch_blocks
        scheme = (weights.get_normalizers(), 0) if self._format else weights.scheme_arguments
        sums = out if self._split_count == 1 else workspace + self._partials
        launch(
            self.pack_kernel, self._position_count, x, packed, scales, routes, *self._pack_arguments
        )
        launch(
            self.kernel, self._block_count, packed, scales, routes, sums, weights.address, *scheme,
            *self._arguments,
        )  # fmt: skip
        if sums != out:
            queue.parallel_for(
                self._partial_sums_kernel, self._out_size, sums, out, self._split_count
            )
