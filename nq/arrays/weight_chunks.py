"""Read a dense or quantized weight as dense chunks of rows, for the quantization kernels."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from nq.arrays.dequantization import dequantize
from nq.arrays.qarray import QArray
from nq.core.row_chunks import COPY_ELEMENTS, LayoutPredicate, iterate_row_chunks, split_array


def iterate_dense_chunks(weight: Any, is_readable: LayoutPredicate) -> Iterator[tuple[int, Any]]:
    """Like `iterate_row_chunks`, but a `QArray` is also accepted, and dequantized by chunks."""
    if not isinstance(weight, QArray):
        yield from iterate_row_chunks(weight, is_readable)
        return
    matrix, first_row = weight.reshape(math.prod(weight.shape[:-1]), (1, *weight.shape)[-1]), 0
    for chunk in split_array(matrix, COPY_ELEMENTS * (1 if weight.device == "cpu" else 16)):
        yield first_row, dequantize(chunk)
        first_row += len(chunk)


def iterate_expert_chunks[T](
    weight: Any, expert_values: Iterable[T], expert_count: int | None, is_readable: LayoutPredicate
) -> Iterator[tuple[int, Any, T]]:
    """Yield (first row, dense chunk, the item of `expert_values` for the chunk's expert).

    `expert_values` is consumed one expert at a time. If `expert_count` is None, its only item
    applies to all of `weight`.
    """
    rows_per_expert = math.prod(weight.shape[:-1]) // (expert_count or 1)
    for expert, value in enumerate(expert_values):
        expert_weight = weight[expert] if expert_count else weight
        for first_row, chunk in iterate_dense_chunks(expert_weight, is_readable):
            yield expert * rows_per_expert + first_row, chunk, value


def iterate_weighted_chunks(
    weight: Any, column_weights: Sequence[np.ndarray | None], is_readable: LayoutPredicate
) -> Iterator[tuple[int, Any, np.ndarray | None]]:
    """`iterate_expert_chunks` for `column_weights`: one shared item, or one per expert."""
    expert_count = len(column_weights) if len(column_weights) > 1 else None
    return iterate_expert_chunks(weight, column_weights, expert_count, is_readable)
