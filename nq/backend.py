"""The interface between nq's array operations and its two devices, as typed Protocols.

`nq.cpu.backend` and `nq.cuda.backend` implement it, and `nq.core.devices` imports them on first
use. Callers validate every argument: implementations check nothing.

A weight is stored as a matrix with one row for each output, with any leading axes flattened. A
block matrix holds a ggml block format. A dense matrix holds one float or int8 code per weight.

Protocols are generic in the types that a device both returns and accepts, such as its arrays.
The aliases at the end of the module are those types as callers see them.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Literal, Protocol, Self

import numpy as np

from nq.blocks.format import Format
from nq.blocks.int8 import Int8

type Shape = tuple[int, ...]
type Stream = object  # a CUDA stream handle, an object with `__cuda_stream__`, or None


class GpuArray(Protocol):
    """A strided dense array in a GPU's memory. Attributes mirror NumPy's."""

    shape: Shape
    strides: tuple[int, ...]
    dtype: np.dtype
    writeable: bool

    @property
    def owner(self) -> object:
        """The object that keeps the memory alive, which views of one array share."""

    @property
    def device(self) -> str:
        """The name "cuda:N", or "cuda" for an empty array whose GPU is unknown."""

    @property
    def ndim(self) -> int: ...

    @property
    def size(self) -> int: ...

    @property
    def T(self) -> GpuArray: ...  # noqa: N802

    @property
    def mT(self) -> GpuArray: ...  # noqa: N802

    def __len__(self) -> int: ...

    def __getitem__(self, key: int | slice, /) -> GpuArray:
        """Return a view along the first axis."""

    def copy_to_host(self) -> np.ndarray:
        """Wait for the work that produces this array, and return a copy."""

    def iterate_matrices(self) -> Iterator[tuple[int, GpuArray]]:
        """Yield (first row, 2-D view) for each range of rows with a constant stride."""


class GpuSums(Protocol):
    """One expert's immutable float64 covariance sums in a GPU's memory."""

    @property
    def diagonal(self) -> np.ndarray:
        """A copy of the diagonal on the host."""

    def copy_to_host(self) -> np.ndarray: ...


class StoredMatrix(Protocol):
    """What every stored weight offers, whatever its format and device."""

    device: str
    row_count: int
    column_count: int

    def read_encoded(self) -> np.ndarray:
        """Return, on the host, ggml's bytes as (rows, row bytes), or a dense matrix's elements.

        The result may be the matrix's own memory, and must not be modified.
        """


class BlockStorage[ArrayT, FeedbackT](Protocol):
    """The operations that block matrices add, on either device."""

    has_blocks: Literal[True]
    format: Format

    def quantize_rows(
        self, first_row: int, source: ArrayT, column_weights: np.ndarray | None, /
    ) -> int | None:
        """Quantize the matrix `source` into the rows from `first_row` on.

        Return the number of blocks flushed to zero. Return None if some block cannot be stored
        or, on a GPU, needs the CPU's scale recovery.
        """

    def quantize_rows_with_feedback(
        self, first_row: int, source: ArrayT, feedback: FeedbackT, /
    ) -> int | None:
        """Like `quantize_rows`, with the result of the backend's `compute_feedback`."""

    def take_rows(self, row_indices: np.ndarray, /) -> Self:
        """Return a matrix of the rows in the vector `row_indices`."""


class CpuMatrix(StoredMatrix, Protocol):
    """A stored weight in host memory."""

    is_on_host: Literal[True]

    def dequantize(
        self, shape: Shape, dtype: np.dtype, out: np.ndarray | None, stream: None, /
    ) -> np.ndarray:
        """Decode to an array of `shape` and `dtype`, and write `out` if it is given."""

    def multiply(
        self, x: np.ndarray, out: np.ndarray, token_count: int, float_activations: bool, /
    ) -> None:
        """Compute `out = x @ self.T`. Both are contiguous, and they do not overlap."""

    def multiply_expert(
        self,
        expert: int,
        x: np.ndarray,
        source_rows: np.ndarray,
        out: np.ndarray,
        slots: np.ndarray,
        float_activations: bool,
        /,
    ) -> None:
        """Compute `out[slots] = x[source_rows] @ self[expert].T`, with int64 indices."""


class GpuMatrix[ArrayT](StoredMatrix, Protocol):
    """A stored weight in a GPU's memory."""

    is_on_host: Literal[False]

    def dequantize(
        self, shape: Shape, dtype: np.dtype, out: ArrayT | np.ndarray | None, stream: Stream, /
    ) -> ArrayT | np.ndarray:
        """Decode to an array of `shape` and `dtype`, and write `out` if it is given."""

    def multiply(
        self,
        x: ArrayT | np.ndarray,
        shape: Shape,
        float_activations: bool,
        out: ArrayT | np.ndarray | None,
        stream: Stream,
        expert_indices: ArrayT | np.ndarray | None = None,
        slots_per_row: int = 1,
        /,
    ) -> ArrayT | np.ndarray:
        """Return `x @ self.T` with the given `shape`: in `out`, or else on the device of `x`.

        With `expert_indices`, each row of `x` is multiplied by `slots_per_row` experts.
        """


class CpuBlockMatrix[FeedbackT](CpuMatrix, BlockStorage[np.ndarray, FeedbackT], Protocol):
    may_overflow: bool  # set by `dequantize` if the scales allow overflow of a 16-bit dtype


class GpuBlockMatrix[ArrayT, FeedbackT](
    GpuMatrix[ArrayT], BlockStorage[ArrayT, FeedbackT], Protocol
): ...


class CpuDenseMatrix(CpuMatrix, Protocol):
    has_blocks: Literal[False]
    format: Int8  # `UNSCALED` for floats
    values: np.ndarray


class GpuDenseMatrix[ArrayT](GpuMatrix[ArrayT], Protocol):
    has_blocks: Literal[False]
    format: Int8  # `UNSCALED` for floats
    values: ArrayT

    def gather_rows(self, row_indices: np.ndarray, /) -> ArrayT:
        """Return `self[row_indices]` as a new float32 array."""


class KVCache(Protocol):
    """The keys and values of one transformer block, for several sequences."""

    def reserve_positions(self, position_count: int, /) -> None:
        """Grow the cache to hold `position_count` positions for each sequence."""

    def compute_attention(
        self,
        queries: np.ndarray,
        keys: np.ndarray,
        values: np.ndarray,
        cache_positions: np.ndarray,
        rope_cos_sin: np.ndarray,
        /,
    ) -> np.ndarray:
        """Store `keys` and `values`, then return the causal attention of `queries`.

        Those three are (sequences, tokens, features). `cache_positions` is each sequence's slot
        and first position, and `rope_cos_sin` is (sequences, tokens, 2, pairs).
        """


class Backend[ArrayT](Protocol):
    """The operations that both devices offer, each on its own array type."""

    def find_extremes(self, matrix: ArrayT, /) -> np.ndarray:
        """Return float32 values that include the minimum and maximum of `matrix`, or a NaN."""

    def add_squares(self, x: ArrayT, sums: np.ndarray, targets: np.ndarray | None, /) -> None:
        """Add each row's squares to `sums[0]`, or to the rows of `sums` in `targets[row]`."""


class CpuBackend[FeedbackT](Backend[np.ndarray], Protocol):
    """The CPU's kernels and thread pool."""

    max_thread_count: int

    def get_thread_count(self) -> int: ...

    def set_thread_count(self, thread_count: int, /) -> None: ...

    def wrap_block_matrix(
        self, format: Format, encoded: np.ndarray, /
    ) -> CpuBlockMatrix[FeedbackT]:
        """Wrap ggml's bytes, as (rows, row bytes), without a copy."""

    def convert_elements(self, source: np.ndarray, out: np.ndarray, format: Int8, /) -> None:
        """Convert between contiguous arrays of floats and of `format`'s codes."""

    def compute_checksums(self, data: np.ndarray, segment_bytes: int, /) -> np.ndarray:
        """Return one int64 for each `segment_bytes` of the contiguous uint8 vector `data`."""

    def multiply_dense(
        self,
        matrix: np.ndarray,
        format: Int8,
        x: np.ndarray,
        out: np.ndarray,
        float_activations: bool,
        /,
    ) -> None:
        """Compute `out = x @ matrix.T` for float32 `x`. One axis of `matrix` is contiguous."""

    def multiply_matrices(self, a: np.ndarray, b: np.ndarray, /) -> np.ndarray:
        """Return `a @ b` in float32."""

    def add_rows(self, y: np.ndarray, rows: np.ndarray, row_indices: np.ndarray | None, /) -> None:
        """Compute `y += rows[row_indices]`, or `y += rows` if `row_indices` is None."""

    def add_outer_products(self, x: np.ndarray, sums: np.ndarray, /) -> None:
        """Compute `sums += x.T @ x`, for symmetric `sums`."""

    def compute_upper_cholesky(self, matrix: np.ndarray, order: np.ndarray, /) -> np.ndarray:
        """Return the upper triangular `u` with `u @ u.T == matrix[np.ix_(order, order)]`."""

    def solve_positive_definite(self, matrix: np.ndarray, right_sides: np.ndarray, /) -> np.ndarray:
        """Return `right_sides @ inv(matrix)`. Both arguments are overwritten."""

    def compute_feedback(self, covariance: np.ndarray, format: Format, gain: float, /) -> FeedbackT:
        """Return the error feedback coefficients for a damped float32 `covariance`."""

    def apply_rms_norm(self, x: np.ndarray, weight: np.ndarray, epsilon: float, /) -> np.ndarray:
        """Return the RMS norm of each `len(weight)` consecutive values of `x`, times `weight`."""

    def apply_silu_gate(self, gates: np.ndarray, values: np.ndarray, /) -> np.ndarray:
        """Compute `values *= silu(gates)`, and return `values`."""

    def create_kv_cache(
        self, slot_count: int, head_count: int, head_size: int, rope_interleaved: bool, /
    ) -> KVCache: ...


class GpuBackend[ArrayT: GpuArray, SumsT: GpuSums, FeedbackT](Backend[ArrayT], Protocol):
    """The kernels and memory of all GPUs. A `device` is a name such as "cuda:0"."""

    def wrap_cuda_array(self, array: object, interface: dict[str, object], /) -> ArrayT:
        """Return a view of `array`, whose `__cuda_array_interface__` is `interface`."""

    def wrap_dlpack_array(self, array: object, /) -> ArrayT: ...

    def wrap_torch_tensor(self, tensor: object, /) -> ArrayT: ...

    def wrap_dense_matrix(self, values: ArrayT, format: Int8, /) -> GpuDenseMatrix[ArrayT]: ...

    def upload_array(self, device: str, array: np.ndarray, /) -> ArrayT:
        """Return a completed copy of `array`, which any stream may read."""

    def upload_block_matrix(
        self, device: str, format: Format, encoded: np.ndarray, /
    ) -> GpuBlockMatrix[ArrayT, FeedbackT]:
        """Copy ggml's bytes, as (rows, row bytes), to `device`."""

    def upload_sums(self, device: str, sums: np.ndarray, /) -> SumsT: ...

    def allocate_block_matrix(
        self, device: str, format: Format, row_count: int, column_count: int, /
    ) -> GpuBlockMatrix[ArrayT, FeedbackT]:
        """Return an uninitialized matrix, for `quantize_rows` to write."""

    def quantize_to_int8(
        self, device: str, format: Int8, shape: Shape, chunks: Iterable[tuple[int, ArrayT]], /
    ) -> GpuDenseMatrix[ArrayT]:
        """Quantize a weight of `shape`, given as (first row, matrix) `chunks`."""

    def compute_checksum(self, array: ArrayT, /) -> bytes: ...

    def add_rows(
        self, y: ArrayT, rows: ArrayT, row_indices: np.ndarray | None, stream: Stream, /
    ) -> None:
        """Compute `y += rows[row_indices]`, or `y += rows` if `row_indices` is None."""

    def add_outer_products(
        self, x: ArrayT, selections: Iterable[tuple[ArrayT, np.ndarray]], sums: SumsT | None, /
    ) -> SumsT:
        """Return `sums`, or zeros if None, plus the outer products of selected rows of `x`.

        Each of `selections` is a matrix of rows of `x`, and row indices into that matrix.
        """

    def compute_feedback(
        self, sums: SumsT, diagonal: np.ndarray, unit: float, format: Format, /
    ) -> FeedbackT:
        """Return the error feedback coefficients for `sums / unit` with the damped `diagonal`."""


type Feedback = object  # opaque: only the device that computed it reads it
type DenseArray = np.ndarray | GpuArray
type BlockMatrix = CpuBlockMatrix[Feedback] | GpuBlockMatrix[GpuArray, Feedback]
type DenseMatrix = CpuDenseMatrix | GpuDenseMatrix[GpuArray]
type Matrix = BlockMatrix | DenseMatrix
