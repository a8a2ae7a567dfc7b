"""The float64 sums of a `Covariance`, held and updated in a GPU's memory."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from nq.cuda.array import DeviceArray
from nq.cuda.device import Device, Memory, Queue
from nq.cuda.gemm import (
    TILE_SIZE,
    count_tile_items,
    gather_rows,
    locate_tile,
    multiply_tile,
    pad_to_tile,
)
from nq.cuda.jit import Kernel, cache_kernel, define_parallel_kernel
from nq.kernels.lanes import F64, Value, from_lanes, to_lanes, when
from nq.kernels.memory import Local, Pointer

SLAB_ROWS = 2048  # activation rows summed in float32 before they are added in float64


class DeviceSums(NamedTuple):
    """One expert's sums. Immutable, so that a rejected or interrupted update changes nothing."""

    gpu: Device
    memory: Memory  # a square matrix, with both axes padded with zeros to whole tiles
    diagonal: np.ndarray  # a copy on the host

    @classmethod
    def from_host(cls, gpu: Device, sums: np.ndarray) -> DeviceSums:
        padding = pad_to_tile(len(sums)) - len(sums)
        array = DeviceArray.from_host(gpu, np.pad(sums, (0, padding)) if padding else sums)
        return cls(gpu, array.owner, sums.diagonal().copy())

    def copy_to_host(self) -> np.ndarray:
        size = len(self.diagonal)
        with Queue(self.gpu) as queue:
            padded = queue.download_array(self.memory.address, np.empty((pad_to_tile(size),) * 2))
        return padded[:size, :size]


@cache_kernel
def build_accumulate_kernel() -> Kernel:
    """Compute `out = previous + x.T @ x`, where `previous` may be `out`, or null for zeros."""

    def accumulate_tile(
        item: Value,
        size: Value,
        depth: Value,
        x: Value,
        previous: Value,
        out: Value,
        diagonal: Value,
    ) -> None:
        def add_row(row: Value, column: Value, products: list[Value]) -> Local:
            offset, totals = 8 * (row * size + column), Local(TILE_SIZE, F64)
            for j, product in enumerate(products):
                totals[j] = product.to(F64)
            with when(previous > 0):
                for j in range(0, TILE_SIZE, 2):
                    pair = (Pointer(previous) + offset + 8 * j).load(F64, 2)
                    for index, addend in enumerate(to_lanes(pair), j):
                        totals[index] += addend
            for j in range(0, TILE_SIZE, 2):
                (Pointer(out) + offset + 8 * j).store(from_lanes([totals[j], totals[j + 1]]))
            return totals

        row, column = locate_tile(item, size)
        with when((row < size) & (column <= row)):
            tile = multiply_tile(
                Pointer(x) + 4 * row, 4 * size, Pointer(x) + 4 * column, 4 * size, depth
            )
            for i, products in enumerate(tile):
                totals = add_row(row + i, column, products)
                with when(column.equals(row)):
                    (Pointer(diagonal) + 8 * (row + i)).store(totals[i])
            with when(column < row):
                for j in range(TILE_SIZE):
                    add_row(column + j, row, [products[j] for products in tile])

    return define_parallel_kernel(accumulate_tile)


def add_outer_products(
    x: DeviceArray, selections: Iterable[tuple[DeviceArray, np.ndarray]], sums: DeviceSums | None
) -> DeviceSums:
    """Return `sums`, or zeros if None, plus the outer products of some rows of `x`.

    Each of `selections` is a matrix of rows of `x`, and indices into it. At least one is selected.
    """
    size = pad_to_tile(x.shape[-1])
    with x.open_blocking_queue() as queue:
        totals, diagonal = Memory(queue.device, 8 * size * size), queue.allocate_memory(8 * size)
        previous = sums.memory.address if sums else 0
        for matrix, row_indices in selections:
            for start in range(0, len(row_indices), SLAB_ROWS):
                slab_indices = row_indices[start : start + SLAB_ROWS]
                slab = gather_rows(queue, matrix, slab_indices)
                operands = size, pad_to_tile(len(slab_indices)), slab.address, previous
                outputs = totals.address, diagonal.address
                item_count = count_tile_items(size, size)
                queue.parallel_for(build_accumulate_kernel(), item_count, *operands, *outputs)
                previous = totals.address
        squares = queue.download_array(diagonal.address, np.empty(x.shape[-1]))
    return DeviceSums(queue.device, totals, squares)
