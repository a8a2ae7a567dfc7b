"""The scales that the best effort folded into a file's weights, as recorded in its metadata.

Each rescaling pass has four keys under `nq.rescale.v1.PASS`; docs/quality.md specifies them.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nq.arrays.dequantization import to_float32
from nq.io.reading import FileFormatError
from nq.io.tensors import Metadata
from nq.io.weights import Weights
from nq.models.conversion.model_loader import ModelSource, open_model
from nq.models.planning.quantization_plan import Plan
from nq.stats.column_weights import check_imatrix

KEY_PREFIX = "nq.rescale."
FIELDS = "rows", "columns", "lengths", "exponents"
STEPS_PER_OCTAVE = 16  # scales are powers of 2**(1/16), so that an int8 records one exactly


class ScaleVector(NamedTuple):
    """Scales that divide the first axis of `row_tensors`, and multiply `column_tensors`' last."""

    row_tensors: list[str]
    column_tensors: list[str]
    scales: np.ndarray


class WeightScales(NamedTuple):
    """A rescaled matrix is `rows[:, None] * original * columns`; a vector, `rows * original`."""

    rows: np.ndarray
    columns: np.ndarray


def read_weight_scales(model: ModelSource) -> dict[str, WeightScales]:
    """Return the float32 factors of each tensor that `effort="best"` rescaled, by tensor name.

    A LoRA adapter `(a, b)` of the original model becomes `(a * columns, rows[:, None] * b)`.
    The factors of repeated rescalings are multiplied. The result is `{}` if there are none.
    """
    weights = open_model(model)
    return _multiply_passes(weights, _decode_passes(weights))


def round_scales(scales: np.ndarray) -> np.ndarray:
    """Return the nearest float32 scales that the metadata can represent."""
    return _from_exponents(_to_exponents(scales))


def encode_pass(source_metadata: Metadata, vectors: Sequence[ScaleVector]) -> Metadata:
    """Return the metadata that records `vectors` after any passes in `source_metadata`.

    Their size depends on the vectors' names and lengths, but not on their values.
    """
    if not vectors:
        return {}
    values = (
        [" ".join(vector.row_tensors) for vector in vectors],
        [" ".join(vector.column_tensors) for vector in vectors],
        np.array([len(vector.scales) for vector in vectors], np.int32),
        _to_exponents(np.concatenate([vector.scales for vector in vectors])),
    )
    return dict(zip(_get_keys(_count_passes(source_metadata)), values, strict=True))


def add_rescaled_source_note(plan: Plan) -> None:
    if any(key.startswith(KEY_PREFIX) for key in plan.model.metadata):
        plan.notes.append(
            "the source was rescaled by --effort best, so the original model's LoRA adapters "
            "need the scales that stay in the metadata"
        )


def rescale_importance(plan: Plan, imatrix: Mapping[str, Any]) -> None:
    """Convert the plan's importance values, if `imatrix` was collected before a rescaling."""
    if not (passes := _decode_passes(plan.model)):
        return
    applied_count = _count_applied_passes(plan.model, passes, imatrix)
    scales = _multiply_passes(plan.model, passes[applied_count:])
    for name in scales.keys() & plan.tensors.keys():
        if (tensor := plan.tensors[name]).importance is not None:
            importance = tensor.importance / np.square(scales[name].columns, dtype=float)
            plan.tensors[name] = tensor._replace(importance=importance)
    if scales:
        plan.notes.append(
            "the imatrix predates the source's rescaling, so it was rescaled to match"
        )


def _count_applied_passes(
    weights: Weights, passes: list[list[ScaleVector]], imatrix: Mapping[str, Any]
) -> int:
    """Return how many of `passes` had been applied when `imatrix` was collected.

    An RMS norm's outputs, divided by its weight, have a mean square of 1 on any text. So only
    the norm weights of the right pass give that mean, whichever program collected `imatrix`.
    """
    mean_squares = {
        norm: check_imatrix(imatrix[consumer], weights.get_sources()[consumer].shape)
        for vectors in passes
        for vector in vectors
        for norm in vector.row_tensors
        if norm.endswith("_norm.weight")
        for consumer in vector.column_tensors
        if imatrix.get(consumer) is not None
    }

    def measure_mismatch(applied_count: int) -> float:
        scales, means = _multiply_passes(weights, passes[applied_count:]), []
        for norm, values in mean_squares.items():
            weight = to_float32(weights[norm]) / (scales[norm].rows if norm in scales else 1)
            squares = np.square(weight, dtype=float)
            means.append(np.sum(values[squares > 0] / squares[squares > 0]) / len(weight))
        logarithms = np.log([mean for mean in means if mean > 0] or [1])
        if len(logarithms) > 2:  # enough to allow for a factor that all entries share
            logarithms -= np.median(logarithms)
        return float(np.median(abs(logarithms)))

    return min(range(len(passes) + 1), key=measure_mismatch)


def _multiply_passes(weights: Weights, passes: list[list[ScaleVector]]) -> dict[str, WeightScales]:
    sources, factors = weights.get_sources(), dict[str, WeightScales]()

    def get_factors(name: str) -> WeightScales:
        row_count, column_count = (*sources[name].shape, 1)[:2]
        ones = np.ones(row_count, np.float32), np.ones(column_count, np.float32)
        return factors.setdefault(name, WeightScales(*ones))

    for vectors in passes:
        for row_tensors, column_tensors, scales in vectors:
            for name in row_tensors:
                get_factors(name).rows[:] /= scales
            for name in column_tensors:
                get_factors(name).columns[:] *= scales
    return factors


def _decode_passes(weights: Weights) -> list[list[ScaleVector]]:
    metadata = weights.metadata
    keys_by_pass = [_get_keys(index) for index in range(_count_passes(metadata))]
    known_keys = {key for keys in keys_by_pass for key in keys}
    for key in metadata.keys() - known_keys:
        if key.startswith(KEY_PREFIX):
            raise FileFormatError(f"metadata {key!r} is corrupt, or from a newer nq")
    shapes = {name: source.shape for name, source in weights.get_sources().items()}
    return [_decode_pass(metadata, keys, shapes) for keys in keys_by_pass]


def _decode_pass(
    metadata: Metadata, keys: list[str], shapes: Mapping[str, tuple[int, ...]]
) -> list[ScaleVector]:
    try:
        rows, columns, lengths, exponents = (metadata[key] for key in keys)
        scales = np.split(_from_exponents(exponents), np.cumsum(lengths)[:-1])
        vectors = [
            ScaleVector(row_names.split(), column_names.split(), values)
            for row_names, column_names, values in zip(rows, columns, scales, strict=True)
        ]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise FileFormatError(
            f"metadata {keys[0]!r} or another key of its pass is corrupt: {error}"
        ) from None
    for vector in vectors:
        for axis, names in enumerate((vector.row_tensors, vector.column_tensors)):
            for name in names:
                if shapes.get(name, ())[axis : axis + 1] != vector.scales.shape:
                    raise FileFormatError(
                        f"metadata {keys[axis]!r} has {len(vector.scales)} scales for {name!r}, "
                        f"whose shape is {shapes.get(name)}"
                    )
    return vectors


def _get_keys(pass_index: int) -> list[str]:
    return [f"{KEY_PREFIX}v1.{pass_index}.{field}" for field in FIELDS]


def _count_passes(metadata: Metadata) -> int:
    return sum(
        bool(re.fullmatch(rf"{re.escape(KEY_PREFIX)}v1\.\d+\.rows", key)) for key in metadata
    )


def _to_exponents(scales: np.ndarray) -> np.ndarray:
    return np.rint(STEPS_PER_OCTAVE * np.log2(scales)).astype(np.int8)


def _from_exponents(exponents: np.ndarray) -> np.ndarray:
    return np.exp2(exponents.astype(np.int8, casting="safe") / STEPS_PER_OCTAVE).astype(np.float32)
