"""Per-channel smoothing, as in SmoothQuant and AWQ. It preserves the model's function.

A layer's large input channels are divided by a scale, which is folded into the preceding norm or
linear layer, and its weight columns are multiplied by that scale. Those columns then have less
relative error, and the inputs no longer coarsen their blocks when they are rounded to int8.
nq derives the scales from mean squares with fixed exponents, where SmoothQuant uses maxima and
AWQ searches for an exponent.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from nq.blocks.format import Format
from nq.io.mapping import release_pages_after_each
from nq.io.tensors import TensorSource
from nq.io.weights import Weights
from nq.models.calibration.grid_detection import is_on_grid
from nq.models.graph.block import GATE_UP, QKV
from nq.models.inference.decoder import Decoder
from nq.models.planning.quantization_plan import Plan
from nq.models.planning.weight_scales import ScaleVector, encode_pass, round_scales
from nq.stats.imatrix import Imatrix

BALANCE_PARTS_BY_SMOOTH_PART = {
    "attn_norm": QKV,
    "attn_v": ("attn_output",),
    "ffn_norm": GATE_UP,
    "ffn_up": ("ffn_down",),
}
# Exponents of the mean squares. Without error feedback, the optimum for both is 1/4.
INPUT_EXPONENT, WEIGHT_EXPONENT = 1 / 8, 1 / 4
SQUARE_FLOOR = 0.01  # added to each channel's mean square, as a fraction of the median
MAX_SCALE = 16  # scales are clipped to [1 / MAX_SCALE, MAX_SCALE]
ROWS_PER_PART = 64  # rows scaled per iteration, so that the temporaries stay in the CPU cache


class SmoothingScales(NamedTuple):
    """`output_scales` divide the outputs of `smooth_layer`; `column_scales` multiply columns."""

    smooth_layer: str  # a layer's name, without ".weight"
    balance_weights: list[str]  # the names of the weights that consume its outputs
    output_scales: np.ndarray
    column_scales: np.ndarray  # `output_scales`, repeated for query heads that share a value head


def _list_groups(sources: Mapping[str, TensorSource]) -> dict[str, list[str]]:
    """Map each smooth layer to its balance weights, omitting groups with a quantized tensor."""
    prefixes = [name.removesuffix("attn_norm.weight") for name in sources if "attn_norm.w" in name]
    groups = {
        f"{prefix}{smooth_part}": [f"{prefix}{part}.weight" for part in balance_parts]
        for prefix in prefixes
        for smooth_part, balance_parts in BALANCE_PARTS_BY_SMOOTH_PART.items()
    }
    groups["output_norm"] = ["output.weight"]
    dense_names = {name for name, source in sources.items() if isinstance(source.tensor_type, str)}
    return {
        smooth_layer: balance_weights
        for smooth_layer, balance_weights in groups.items()
        if dense_names.issuperset([f"{smooth_layer}.weight", *balance_weights])
    }


def select_groups(
    sources: Mapping[str, TensorSource], lossy_names: Container[str]
) -> dict[str, list[str]]:
    """Return the groups whose matrices are all in `lossy_names`, since rescaling rounds them."""
    groups = {
        smooth_layer: balance_weights
        for smooth_layer, balance_weights in _list_groups(sources).items()
        if all(name in lossy_names for name in balance_weights)
        and (smooth_layer.endswith("_norm") or f"{smooth_layer}.weight" in lossy_names)
    }
    # Detecting whether an imatrix predates the rescaling needs a rescaled norm in some block.
    return groups if any(name.endswith(("attn_norm", "ffn_norm")) for name in groups) else {}


def compute_smoothing_scales(
    decoder: Decoder, imatrices: Mapping[str, Imatrix]
) -> Iterator[SmoothingScales]:
    """Yield the scales of every group, from the mean squares of its inputs and weight columns."""
    hyperparameters, sources = decoder.hyperparameters, decoder.weights.get_sources()
    grouped_shape = hyperparameters.kv_head_count, -1, hyperparameters.head_size
    groups = select_groups(sources, sources)
    for smooth_layer, balance_weights in release_pages_after_each(groups.items()):
        shape = grouped_shape if smooth_layer.endswith("attn_v") else (1, 1, -1)
        input_squares = _normalize_by_median(imatrices[balance_weights[0]].sums).reshape(shape)
        column_sums = [
            Imatrix(input_squares.size).update(sources[name].open()).sums
            for name in balance_weights
        ]
        weight_squares = np.mean(list(map(_normalize_by_median, column_sums)), 0).reshape(shape)
        scales = input_squares.mean(1, keepdims=True) ** INPUT_EXPONENT
        scales /= weight_squares.mean(1, keepdims=True) ** WEIGHT_EXPONENT
        scales = round_scales(scales.clip(1 / MAX_SCALE, MAX_SCALE))
        column_scales = np.broadcast_to(scales, weight_squares.shape).ravel()
        yield SmoothingScales(smooth_layer, balance_weights, scales.ravel(), column_scales)


def _normalize_by_median(sums: np.ndarray) -> np.ndarray:
    return sums / (np.median(sums) or sums.mean() or 1) + SQUARE_FLOOR


class ScaledSource(NamedTuple):
    """A dense tensor whose rows and columns are multiplied by factors as it is read."""

    source: TensorSource
    row_factors: Any = 1
    column_factors: Any = 1

    @property
    def tensor_type(self) -> Any:
        return self.source.tensor_type if len(self.shape) == 2 else "float32"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape

    def open(self) -> np.ndarray:
        return self.read_rows(0, self.shape[0] if len(self.shape) == 2 else 1).reshape(self.shape)

    def read_rows(self, start: int, stop: int) -> np.ndarray:
        values: Any = self.source.read_rows(start, stop)
        out = np.empty(values.shape, self.tensor_type)
        factors = np.broadcast_to(np.float32(self.row_factors), self.shape[:1])[start:stop, None]
        for first_row in range(0, len(out), ROWS_PER_PART):
            part = np.s_[first_row : first_row + ROWS_PER_PART]
            out[part] = values[part].astype(np.float32) * factors[part] * self.column_factors
        return out


def fold_scales(
    model: Weights, all_scales: list[SmoothingScales], lossy_names: Container[str]
) -> Weights:
    """Return a lazy view of `model`, smoothed in the groups that `select_groups` returns."""
    sources: dict[str, Any] = model.get_sources()
    groups = select_groups(sources, lossy_names)

    def set_factors(name: str, **factors: Any) -> None:
        source = sources[name]
        scaled = source if isinstance(source, ScaledSource) else ScaledSource(source)
        sources[name] = scaled._replace(**factors)

    for scales in all_scales:
        if scales.smooth_layer not in groups:
            continue
        for name in scales.balance_weights:
            set_factors(name, column_factors=scales.column_scales)
        for name in _list_parameters(sources, scales.smooth_layer):
            field = "row_factors" if len(sources[name].shape) == 2 else "column_factors"
            set_factors(name, **{field: 1 / scales.output_scales})
    return Weights(sources, model.metadata, files=model.files)


def list_lossy_tensors(plan: Plan) -> dict[str, Format]:
    """Return the format of each tensor that `plan` quantizes."""
    return {
        name: tensor.tensor_type
        for name, tensor in plan.tensors.items()
        if isinstance(tensor.tensor_type, Format)
        and tensor.tensor_type != tensor.source.tensor_type
    }


def list_off_grid_tensors(plan: Plan) -> set[str]:
    """Return the tensors that `plan` quantizes, except those that lie on their format's grid."""
    return {
        name
        for name, format in list_lossy_tensors(plan).items()
        if not is_on_grid(plan.tensors[name].source, format)
    }


def reserve_scales(plan: Plan, read_weights: bool) -> None:
    """Add placeholder scales to `plan.metadata`, so that `plan.size` counts them, and a note.

    Without `read_weights`, it assumes that no tensor lies on its format's grid.
    """
    sources = plan.model.get_sources()
    lossy_names = list_off_grid_tensors(plan) if read_weights else list_lossy_tensors(plan)
    placeholders = []
    for layer, balance_weights in select_groups(sources, lossy_names).items():
        output_scales = np.ones(sources[f"{layer}.weight"].shape[0])
        column_scales = np.ones(sources[balance_weights[0]].shape[-1])
        placeholders.append(SmoothingScales(layer, balance_weights, output_scales, column_scales))
    record_scales(plan, placeholders)
    if placeholders:
        plan.notes.append(
            "weights are rescaled, so the source's LoRA adapters and imatrices need the scales "
            "that the metadata records; --no-rescale makes a base for adapters"
        )


def record_scales(plan: Plan, applied_scales: Iterable[SmoothingScales]) -> None:
    """Store `applied_scales` in `plan.metadata`, replacing the placeholders."""
    sources, vectors = plan.model.get_sources(), []
    for smooth_layer, balance_weights, output_scales, column_scales in applied_scales:
        parameters = _list_parameters(sources, smooth_layer)
        if len(output_scales) == len(column_scales):
            vectors.append(ScaleVector(parameters, balance_weights, output_scales))
        else:
            vectors.append(ScaleVector(parameters, [], output_scales))
            vectors.append(ScaleVector([], balance_weights, column_scales))
    plan.metadata |= encode_pass(plan.model.metadata, vectors)


def _list_parameters(sources: Container[str], layer: str) -> list[str]:
    return [name for name in (f"{layer}.weight", f"{layer}.bias") if name in sources]
