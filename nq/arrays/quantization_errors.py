"""The errors that `quantize` raises for a weight's values, and the search for their cause."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from nq.arrays.qarray import QArray
from nq.arrays.weight_chunks import iterate_dense_chunks
from nq.backend import DenseArray
from nq.blocks.format import Format
from nq.blocks.int8 import Int8
from nq.core.devices import allocate_block_matrix
from nq.core.operands import to_host
from nq.core.row_chunks import find_largest_magnitude, is_contiguous

FLOAT32_UNDERFLOW = 2.0**-150  # the largest magnitude that rounds to zero


class ZeroedTensorError(ValueError):
    """Every weight of a nonzero tensor quantizes to zero."""


class UnrepresentableWeightError(ValueError):
    """A weight is not finite, or is too large for the format's scales."""


@contextmanager
def prefix_errors(name: str) -> Iterator[None]:
    """Prefix `name`, unless it is empty, to the message of any `ValueError` that is raised."""
    try:
        yield
    except ValueError as error:
        if name:
            keeps_type = isinstance(error, ZeroedTensorError | UnrepresentableWeightError)
            raise (type(error) if keeps_type else ValueError)(f"{name}: {error}") from None
        raise


def check_not_zeroed(parts: Iterable[Any]) -> Iterator[Any]:
    """Yield the `parts` of one tensor; then raise if quantization made all of them zero.

    Parts are decoded only up to the first nonzero value. Unquantized parts are not examined.
    """
    flushed_format, has_nonzero = None, False
    for part in parts:
        if isinstance(part, QArray) and not has_nonzero:
            flushed_format = part.format if part.flushed_blocks else flushed_format
            has_nonzero = any(
                to_host(x).any() for _, x in iterate_dense_chunks(part, is_contiguous)
            )
        yield part
    if flushed_format and not has_nonzero:
        raise ZeroedTensorError(
            f"every weight would become 0: all are too small for the smallest nonzero scale of "
            f"{flushed_format.name}; keep the tensor unquantized, rescale it, or use a format "
            "with smaller scales, such as mxfp4"
        )


def check_survives_float32(weight: Any) -> None:
    """Raise if a nonzero float64 `weight` is all zero in float32, which the kernels read it as."""
    has_nonzero = False
    for _, chunk in iterate_dense_chunks(weight, is_contiguous):
        for rows in (chunk[:1], chunk):  # usually the first row decides
            magnitude = np.abs(to_host(rows)).max(initial=0)
            if not magnitude <= FLOAT32_UNDERFLOW:
                return
        has_nonzero |= bool(magnitude)
    if has_nonzero:
        raise ZeroedTensorError("every weight would become 0: all are too small for float32")


def make_unrepresentable_error(
    chunk: DenseArray,
    format: Format | Int8,
    first_row: int,
    column_weights: np.ndarray | None = None,
) -> UnrepresentableWeightError:
    """Describe why `chunk`, which starts at `first_row`, failed to quantize.

    The error names the largest weight of the first block that fails, found by bisection, because
    a larger weight in another block may be representable.
    """
    values, first_column = to_host(chunk), 0
    if isinstance(format, Format):
        while len(values) > 1:
            middle = len(values) // 2
            if _is_representable(values[:middle], format, column_weights):
                values, first_row = values[middle:], first_row + middle
            else:
                values = values[:middle]
        for first_column in range(0, values.shape[1], format.block_size):
            block = slice(first_column, first_column + format.block_size)
            block_weights = None if column_weights is None else column_weights[block]
            if not _is_representable(values[:, block], format, block_weights):
                values = values[:, block]
                break
    value, row, column = find_largest_magnitude(values)
    cause = (
        f"is too large for the scales of {format.name}" if np.isfinite(value) else "is not finite"
    )
    position = f"row {first_row + row}, column {first_column + column}"
    return UnrepresentableWeightError(f"weight {value:g} at {position} {cause}")


def _is_representable(
    values: np.ndarray, format: Format, column_weights: np.ndarray | None
) -> bool:
    matrix = allocate_block_matrix("cpu", format, *values.shape)
    assert matrix.is_on_host
    return matrix.quantize_rows(0, np.ascontiguousarray(values), column_weights) is not None
