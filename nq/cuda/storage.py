"""A block-format matrix in GPU memory, stored as the panels of `nq.cuda.panels`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

import numpy as np

from nq.blocks.format import Format
from nq.cuda.array import DeviceArray
from nq.cuda.convert import build_quantize_kernel, build_relayout_kernel
from nq.cuda.dequantization import build_dequantize_kernel
from nq.cuda.device import Device, Memory, Queue
from nq.cuda.factoring import DeviceFeedback
from nq.cuda.feedback import quantize_with_feedback
from nq.cuda.jit import Kernel
from nq.cuda.packing import build_normalizers_kernel
from nq.cuda.panels import GgmlBlock, PanelBlock, pad_to_panel
from nq.cuda.weights import DeviceWeights, get_planner
from nq.kernels.encode import FAILED

STAGING_BYTES = 64 << 20  # the size of the device buffer for ggml's layout during a transfer


class DeviceMatrix(DeviceWeights):
    """Every method that writes a matrix waits for its kernels, so any stream may read one."""

    has_blocks: Literal[True] = True

    def __init__(self, gpu: Device, format: Format, row_count: int, column_count: int) -> None:
        self.gpu, self.device, self.format = gpu, gpu.name, format
        self.row_count, self.column_count = shape = row_count, column_count
        self._block_count = column_count // format.block_size
        self._row_bytes = self._block_count * format.block_bytes
        self._memory = Memory(gpu, pad_to_panel(row_count) * self._row_bytes)
        self.address = self._memory.address
        self._normalizers: list[Memory] = []
        self._planner = get_planner(self.from_host, gpu, format, (), shape, True)

    @classmethod
    def from_host(cls, queue: Queue, format: Format, encoded: np.ndarray) -> DeviceMatrix:
        """Upload ggml's bytes, given as (rows, row bytes). This is a `WeightsFactory`."""
        column_count = encoded.shape[1] // format.block_bytes * format.block_size
        matrix = cls(queue.device, format, len(encoded), column_count)
        kernel = build_relayout_kernel(format, GgmlBlock, PanelBlock)
        for chunk, panels in matrix._iterate_chunks(encoded):
            staging = queue.upload_array(chunk)
            matrix._launch_per_block(queue, kernel, len(chunk), staging.address, panels, 0)
        queue.synchronize()
        return matrix

    def read_encoded(self) -> np.ndarray:
        """Return ggml's bytes, as (rows, row bytes) on the host."""
        encoded = np.empty((self.row_count, self._row_bytes), np.uint8)
        kernel = build_relayout_kernel(self.format, PanelBlock, GgmlBlock)
        with Queue(self.gpu) as queue:
            for chunk, panels in self._iterate_chunks(encoded):
                staging = queue.allocate_memory(chunk.nbytes)
                self._launch_per_block(queue, kernel, len(chunk), panels, staging.address, 0)
                queue.download_array(staging.address, chunk)
        return encoded

    def quantize_rows(
        self, first_row: int, source: DeviceArray, column_weights: np.ndarray | None
    ) -> int | None:
        """Quantize the matrix `source` into the rows from `first_row` on.

        Return the number of blocks flushed to zero, or None if some block cannot be stored or
        needs the CPU's scale recovery.
        """
        status_sum = np.zeros(1, np.int64)
        kernel = build_quantize_kernel(self.format, source.dtype, column_weights is not None)
        with source.open_blocking_queue() as queue:
            status = queue.upload_array(status_sum)
            weights = None if column_weights is None else queue.upload_array(column_weights)
            arguments = self.address, first_row, weights.address if weights else 0, status.address
            self._launch_per_block(queue, kernel, len(source), *source.kernel_arguments, *arguments)
            queue.download_array(status.address, status_sum)
        return int(status_sum[0]) if status_sum[0] < FAILED else None

    def quantize_rows_with_feedback(
        self, first_row: int, source: DeviceArray, feedback: DeviceFeedback
    ) -> int | None:
        """Like `quantize_rows`, with error feedback."""
        return quantize_with_feedback(self.format, source, self.address, first_row, feedback)

    def take_rows(self, row_indices: np.ndarray) -> DeviceMatrix:
        out = DeviceMatrix(self.gpu, self.format, len(row_indices), self.column_count)
        kernel = build_relayout_kernel(self.format, PanelBlock, PanelBlock)
        with Queue(self.gpu) as queue:
            indices = queue.upload_array(row_indices.astype(np.int64))
            addresses = self.address, out.address, indices.address
            self._launch_per_block(queue, kernel, len(row_indices), *addresses)
            queue.synchronize()
        return out

    def get_normalizers(self) -> int:
        """Return the address of each row's normalizer, computing them on the first call."""
        if not self._normalizers:
            row_count, kernel = pad_to_panel(self.row_count), build_normalizers_kernel(self.format)
            out = Memory(self.gpu, 4 * row_count)
            with self.gpu.open_private_queue() as queue:
                queue.parallel_for(kernel, row_count, self.address, self._block_count, out.address)
            # A list, so that a result that another thread is already using is not freed.
            self._normalizers.append(out)
        return self._normalizers[0].address

    def _decode_weights(self, queue: Queue, dtype: np.dtype, out: int) -> None:
        kernel = build_dequantize_kernel(self.format, dtype)
        self._launch_per_block(queue, kernel, self.row_count, self.address, out, 0)

    def _iterate_chunks(self, encoded: np.ndarray) -> Iterator[tuple[np.ndarray, int]]:
        """Yield about `STAGING_BYTES` of `encoded` at a time, with the address of its panels."""
        step = pad_to_panel(STAGING_BYTES // self._row_bytes + 1)
        for first_row in range(0, self.row_count, step):
            yield encoded[first_row : first_row + step], self.address + first_row * self._row_bytes

    def _launch_per_block(
        self, queue: Queue, kernel: Kernel, row_count: int, *arguments: int
    ) -> None:
        """Launch one thread for each block of the panels that hold `row_count` rows."""
        item_count = pad_to_panel(row_count) * self._block_count
        queue.parallel_for(kernel, item_count, row_count, self._block_count, *arguments)
