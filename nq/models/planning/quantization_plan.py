"""`Plan`: the tensors and metadata of a quantized GGUF file, and its streaming writer."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from nq.arrays.dequantization import dequantize
from nq.arrays.qarray import QArray
from nq.arrays.quantization import quantize_rows
from nq.arrays.quantization_errors import check_not_zeroed, prefix_errors
from nq.blocks.catalog import FORMATS
from nq.blocks.format import Format
from nq.core.row_chunks import PANEL_ROWS, find_largest_magnitude
from nq.io import gguf, manifest
from nq.io.paths import as_path
from nq.io.reading import escape_control_characters
from nq.io.source_guard import guard_files, poll_guarded_files
from nq.io.tensors import (
    GGML_FP8,
    Metadata,
    OutputTensor,
    TensorSource,
    TensorType,
    compute_byte_size,
)
from nq.io.weights import Weights
from nq.io.writing import FileContents, write_file
from nq.layers.planning import get_fallback_format
from nq.models.inference.progress import ProgressCallback
from nq.stats.column_weights import compute_column_weights

TENSOR_TYPES: dict[str, TensorType] = {
    "f32": "float32",
    "f16": "float16",
    "bf16": "bfloat16",
    **FORMATS,
}
MAX_PART_WEIGHT_COUNT = 1 << 22  # weights converted at a time, which bounds the memory used


def get_type_name(tensor_type: TensorType) -> str:
    """Return ggml's name for `tensor_type`, or NumPy's for a dtype outside `TENSOR_TYPES`."""
    if not isinstance(tensor_type, str):
        return tensor_type.name
    return next(
        (name for name, candidate in TENSOR_TYPES.items() if candidate == tensor_type), tensor_type
    )


def fit_type(requested_type: str, column_count: int) -> str | None:
    """Return `requested_type` or its fallback, whichever divides `column_count`, or None."""
    format = TENSOR_TYPES[requested_type]
    if not isinstance(format, Format) or column_count % format.block_size == 0:
        return requested_type
    return fallback.name if (fallback := get_fallback_format(format, column_count)) else None


class PlannedTensor(NamedTuple):
    """One tensor of a `Plan`. `type` and `wanted` are ggml's type names, such as "q4_k"."""

    source: TensorSource  # copied unchanged if it already has `type`
    type: str
    wanted: str  # the requested type; it differs from `type` after a fallback
    importance: np.ndarray | None = None
    reason: str = ""  # the tensor's class, if that prevents quantization; empty for width fallbacks
    keeps_infinities: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape

    @property
    def tensor_type(self) -> TensorType:
        return TENSOR_TYPES.get(self.type, self.source.tensor_type)

    @property
    def nbytes(self) -> int:
        return compute_byte_size(self.tensor_type, self.shape)


@dataclass
class Plan:
    """The type of every tensor in a quantized file, from `plan_model` or `quantize_model`.

    `tensors` maps names to `PlannedTensor`s, and `notes` holds messages for the user.
    `size` and `bits_per_weight` are exact, and need no quantization. `write` creates the file.
    """

    model: Weights
    tensors: dict[str, PlannedTensor]
    metadata: Metadata
    notes: list[str] = field(default_factory=list)
    # Tensors whose type requires an imatrix entry, but which have none.
    tensors_needing_imatrix: list[str] = field(default_factory=list)
    non_overridden_names: list[str] = field(default_factory=list)  # a subset of `quantizable_names`
    quantizable_names: list[str] = field(default_factory=list)  # tensors that overrides apply to

    @property
    def fallbacks(self) -> dict[str, PlannedTensor]:
        """The tensors that cannot take their requested type."""
        return {name: t for name, t in self.tensors.items() if t.type != t.wanted}

    @property
    def weight_count(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.tensors.values())

    @property
    def bits_per_weight(self) -> float:
        """The mean over all tensors, without the header and padding."""
        byte_count = sum(tensor.nbytes for tensor in self.tensors.values())
        return 8 * byte_count / max(self.weight_count, 1)

    @property
    def size(self) -> int:
        """The exact size of the file, in bytes."""
        return self._encode_file(lambda name: iter(())).size

    def check_imatrix(self) -> None:
        """Raise ValueError if a tensor's type requires an imatrix that the plan lacks."""
        if self.tensors_needing_imatrix:
            name = self.tensors_needing_imatrix[0]
            raise ValueError(
                f"{name!r} would be {self.tensors[name].type}, which requires calibration: "
                "pass --imatrix or --calibration"
            )

    def write(
        self,
        output: str | os.PathLike[str],
        *,
        overwrite: bool = False,
        progress: ProgressCallback = None,
    ) -> None:
        """Quantize the tensors, a few rows at a time, and write them atomically to `output`.

        An existing file is replaced only with `overwrite`. `progress` is called with the number
        of weights written and their total.
        """
        self.check_imatrix()
        written_count, flushed_count, weight_count = 0, 0, self.weight_count

        def iterate_parts(name: str) -> Iterator[Any]:
            nonlocal written_count, flushed_count
            with prefix_errors(escape_control_characters(name)):
                for part in check_not_zeroed(_convert_parts(self.tensors[name])):
                    written_count += part.size
                    flushed_count += part.flushed_blocks if isinstance(part, QArray) else 0
                    yield part
                    if progress:
                        progress(written_count, weight_count)
                    poll_guarded_files()

        with guard_files(self.model.files):
            write_file(as_path(output), self._encode_file(iterate_parts), overwrite)
        self.add_flushed_note(flushed_count)

    def add_flushed_note(self, block_count: int) -> None:
        """Add a note if `block_count`, the number of blocks flushed to zero, is positive."""
        if block_count:
            self.notes.append(
                f"{block_count:,} blocks were too small for any scale, and became zero"
            )

    def _encode_file(self, iterate_parts: Callable[[str], Iterator[Any]]) -> FileContents:
        tensors = {
            name: OutputTensor(tensor.tensor_type, tensor.shape, iterate_parts(name))
            for name, tensor in self.tensors.items()
        }
        tensors_and_metadata = manifest.add_manifest(
            tensors, self.metadata, has_block_formats=True, has_typed_metadata=True
        )
        return gguf.encode(*tensors_and_metadata)


def _convert_parts(tensor: PlannedTensor) -> Iterator[Any]:
    """Yield consecutive row ranges of `tensor` in its planned type. None spans two experts."""
    tensor_type, shape = tensor.tensor_type, tensor.shape
    if not math.prod(shape):
        return
    weights_by_expert: list[np.ndarray | None] = [None]
    if isinstance(tensor_type, Format):
        weights_by_expert = compute_column_weights(tensor.importance, shape, tensor_type)
    rows_per_expert = math.prod(shape[:-1]) // len(weights_by_expert)
    step = max(MAX_PART_WEIGHT_COUNT // math.prod(shape[-1:]) // PANEL_ROWS, 1) * PANEL_ROWS
    for expert, column_weights in enumerate(weights_by_expert):
        end_row = (expert + 1) * rows_per_expert
        for first_row in range(expert * rows_per_expert, end_row, step):
            part = tensor.source.read_rows(first_row, min(first_row + step, end_row))
            if isinstance(tensor_type, str):
                yield _cast_rows(part, tensor_type, first_row, tensor.keeps_infinities)
            elif tensor_type == tensor.source.tensor_type:
                yield part
            else:
                if tensor.source.tensor_type == GGML_FP8:  # the kernels cannot read FP8
                    part = np.asarray(part, np.float32)
                yield quantize_rows(part, tensor_type, [column_weights], first_row)


def _cast_rows(
    part: np.ndarray | QArray, dtype: str, first_row: int, keeps_infinities: bool
) -> np.ndarray:
    """Cast `part` directly to `dtype`. Going through float32 would alter float64 and integers."""
    import ml_dtypes  # noqa: F401 (registers the dtype name "bfloat16")

    values = dequantize(part) if isinstance(part, QArray) else part
    with np.errstate(over="ignore", invalid="ignore"):
        result = values.astype(dtype, copy=False)
        if not np.isfinite(result).all():
            if keeps_infinities or dtype == "float32":  # attention masks contain -inf
                is_allowed = np.isinf(values) if keeps_infinities else values == -np.inf
                values = np.where(is_allowed, 0, values)
                if np.isfinite(values.astype(dtype)).all():
                    return result
            value, row, column = find_largest_magnitude(np.atleast_2d(values))
            cause = f"is too large for {dtype}" if np.isfinite(value) else "is not finite"
            raise ValueError(f"weight {value:g} at row {first_row + row}, column {column} {cause}")
    return result
