"""Planning a model that is not for llama.cpp, whose tensors keep their names in the source."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from nq.blocks.arithmetic import divide_up
from nq.blocks.catalog import FORMATS
from nq.core.validation import FLOAT_DTYPE_NAMES
from nq.io import gguf
from nq.io.reading import FileFormatError
from nq.io.tensors import Metadata, TensorSource, compute_byte_size
from nq.io.weights import Weights
from nq.layers.planning import format_tensor_names
from nq.models.planning.quantization_plan import Plan, PlannedTensor, fit_type, get_type_name
from nq.models.planning.tensor_classes import (
    MIN_BLOCK_SIZE,
    TensorClass,
    classify_tensors,
    find_input_major_weights,
)

TRANSPOSED_KEY = "nq.transposed"
QUANTIZABLE_CLASSES = TensorClass.WEIGHT, TensorClass.CONVOLUTION, TensorClass.UNKNOWN_MATRIX
CANDLE_WIDENED_DTYPES = "bool", "uint8", "uint16"  # candle's GGUF reader has no integer types


class TransposedSource(NamedTuple):
    """A dense tensor with its last two axes swapped."""

    source: TensorSource

    @property
    def tensor_type(self) -> str:
        return str(self.source.tensor_type)

    @property
    def shape(self) -> tuple[int, ...]:
        *leading, row_count, column_count = self.source.shape
        return *leading, column_count, row_count

    def open(self) -> np.ndarray:
        return np.asarray(self.source.open()).swapaxes(-1, -2)

    def read_rows(self, start: int, stop: int) -> np.ndarray:
        row_count = self.shape[-2]
        matrices = self.open().reshape(-1, *self.shape[-2:])
        parts = [
            matrices[index, max(start - index * row_count, 0) : stop - index * row_count]
            for index in range(start // row_count, divide_up(stop, row_count))
        ]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


def plan_source_names(
    model: Weights,
    metadata: Metadata,
    base_type: str,
    find_override: Callable[[str], str | None],
    transpose: Sequence[re.Pattern[str]],
) -> Plan:
    """Assign each weight `base_type` or its override. Other tensors keep their types."""
    sources = model.get_sources()
    classes = classify_tensors(sources)
    weights = [name for name in sources if classes[name] in QUANTIZABLE_CLASSES]
    input_major = find_input_major_weights(
        sources, (name for name in weights if classes[name] == TensorClass.WEIGHT)
    )
    input_major |= {name for name in weights if any(p.search(name) for p in transpose)}
    input_major -= set(_get_transposed_names(model))

    plan = Plan(model, {}, metadata, quantizable_names=weights)
    for name, source in sources.items():
        if classes[name] not in QUANTIZABLE_CLASSES:
            kept_type = _get_kept_type(source)
            tensor = PlannedTensor(source, kept_type, kept_type, reason=classes[name].value)
            plan.tensors[name] = tensor._replace(keeps_infinities=True)
            continue
        override = find_override(name)
        plan.non_overridden_names += [] if override else [name]
        is_forced = override and source.shape[-1] >= MIN_BLOCK_SIZE
        tensor_class = TensorClass.WEIGHT if is_forced else classes[name]
        requested_type = override or base_type
        plan.tensors[name] = _plan_weight(source, tensor_class, requested_type, name in input_major)
    transposed = [n for n, t in plan.tensors.items() if isinstance(t.source, TransposedSource)]
    if transposed:
        plan.metadata[TRANSPOSED_KEY] = _get_transposed_names(model) + transposed
        plan.notes.append(
            "these (in, out) weights are stored as (out, in), so that blocks run along their "
            f"inputs, and {TRANSPOSED_KEY} lists them: {format_tensor_names(transposed)}"
        )
    if unmatched := [p.pattern for p in transpose if not any(map(p.search, weights))]:
        raise ValueError(f"no weight's name matches the transpose pattern {', '.join(unmatched)}")
    plan.notes.append("tensors keep their own names, so llama.cpp will not load this file")
    plan.metadata[gguf.EXTENDED_KEY] = True
    _widen_for_candle(plan, is_unbounded=base_type == "f32")
    if all(gguf.is_standard(name, t.tensor_type, t.shape) for name, t in plan.tensors.items()):
        del plan.metadata[gguf.EXTENDED_KEY]
    return plan


def _widen_for_candle(plan: Plan, is_unbounded: bool) -> None:
    """Store vectors, and then booleans and unsigned integers, as float32, which candle expects.

    Each group is widened only if the file stays within the size of the source's tensors, or if
    `is_unbounded`, as when float32 is requested.
    """
    sources = plan.model.get_sources().values()
    remaining_bytes = sum(compute_byte_size(s.tensor_type, s.shape) for s in sources) - plan.size
    unquantized = {
        name: plan.tensors[name] for name in plan.tensors.keys() - plan.quantizable_names
    }
    floats = [name for name in unquantized if unquantized[name].tensor_type in FLOAT_DTYPE_NAMES]
    vectors = [name for name in floats if unquantized[name].reason == TensorClass.VECTOR]
    tables = [name for name in floats if unquantized[name].reason != TensorClass.VECTOR]
    unsigned = [
        name for name in unquantized if unquantized[name].tensor_type in CANDLE_WIDENED_DTYPES
    ]
    for names in (vectors, unsigned, tables * is_unbounded):
        added_bytes = sum(
            4 * math.prod(unquantized[n].shape) - unquantized[n].nbytes for n in names
        )
        if is_unbounded or added_bytes <= remaining_bytes:
            remaining_bytes -= added_bytes
            plan.tensors |= {
                name: unquantized[name]._replace(type="f32", wanted="f32") for name in names
            }


def _plan_weight(
    source: TensorSource, tensor_class: TensorClass, requested_type: str, is_input_major: bool
) -> PlannedTensor:
    may_be_mask = tensor_class == TensorClass.UNKNOWN_MATRIX
    if requested_type not in FORMATS or requested_type == get_type_name(source.tensor_type):
        return PlannedTensor(source, requested_type, requested_type, keeps_infinities=may_be_mask)
    fallback = PlannedTensor(source, _get_kept_type(source), requested_type)
    if tensor_class != TensorClass.WEIGHT:
        return fallback._replace(reason=tensor_class.value, keeps_infinities=may_be_mask)
    if is_input_major and isinstance(source.tensor_type, str):
        source = TransposedSource(source)
        fallback = fallback._replace(
            reason=f"matrix of {source.shape[-1]} inputs, stored (in, out)"
        )
    fitting_type = fit_type(requested_type, source.shape[-1])
    return PlannedTensor(source, fitting_type, requested_type) if fitting_type else fallback


def _get_kept_type(source: TensorSource) -> str:
    return "f32" if source.tensor_type == "float64" else get_type_name(source.tensor_type)


def _get_transposed_names(model: Weights) -> list[str]:
    """Return the names of the tensors that an earlier run transposed."""
    names = model.metadata.get(TRANSPOSED_KEY, [])
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise FileFormatError(f"metadata {TRANSPOSED_KEY!r} must be a list of tensor names")
    return names
