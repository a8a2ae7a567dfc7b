"""`inspect_file`: describing a model or imatrix file as JSON-serializable data."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from nq.io.imatrix_files import load_imatrix
from nq.io.loading import load
from nq.io.paths import as_path
from nq.io.reading import FileFormatError
from nq.io.tensors import compute_byte_size
from nq.io.weights import Weights
from nq.models.conversion.hub import fetch_checkpoint_headers, is_hub_name
from nq.models.conversion.model_loader import ModelSource
from nq.models.planning.quantization_plan import get_type_name
from nq.stats.imatrix import Imatrix


def inspect_file(source: ModelSource) -> dict[str, Any]:
    """Describe a model or an imatrix as a JSON-serializable dict, as `nq inspect` shows it.

    `source` is a path, a hub name or `Weights`. A path is described as it is stored, without
    conversion, whatever its architecture. The key "kind" is "model" or "imatrix". A model has
    "tensors", with each one's type, shape and bytes; an imatrix has "entries".
    """
    if is_hub_name(source):
        return _describe_model(fetch_checkpoint_headers(str(source)))
    if isinstance(source, Weights):
        return _describe_model(source)
    path = as_path(source)
    try:
        weights = load(path)
    except FileFormatError as error:
        if path.is_dir() or path.suffix.lower() in (".gguf", ".safetensors", ".uqff", ".json"):
            raise
        try:  # the older imatrix format has no magic number
            return _describe_imatrix(load_imatrix(path))
        except FileFormatError as imatrix_error:
            has_imatrix_suffix = path.suffix.lower() in (".dat", ".cimatrix")
            raise (imatrix_error if has_imatrix_suffix else error) from None
    if str(weights.metadata.get("general.type")) == "imatrix":
        metadata = _to_json_value(weights.metadata)
        return _describe_imatrix(load_imatrix(path)) | {"metadata": metadata}
    return _describe_model(weights)


def _describe_model(weights: Weights) -> dict[str, Any]:
    tensors: dict[str, dict[str, Any]] = {
        name: {
            "type": get_type_name(source.tensor_type),
            "shape": list(source.shape),
            "bytes": compute_byte_size(source.tensor_type, source.shape),
        }
        for name, source in weights.get_sources().items()
    }
    weight_count = sum(math.prod(tensor["shape"]) for tensor in tensors.values())
    size = sum(tensor["bytes"] for tensor in tensors.values())
    return {
        "kind": "model",
        "weights": weight_count,
        "bytes": size,
        "bits_per_weight": 8 * size / max(weight_count, 1),
        "metadata": _to_json_value(weights.metadata),
        "tensors": tensors,
    }


def _describe_imatrix(imatrices: dict[str, Imatrix | None]) -> dict[str, Any]:
    descriptions = {
        name: stats
        and {
            "columns": stats.columns,
            "experts": stats.experts,
            "experts_seen": stats.experts and int(np.count_nonzero(stats.rows)),
            "rows": int(np.sum(stats.rows)),
            "has_exact_counts": stats.has_exact_counts,
            "mean": float(stats.values().mean(dtype=np.float64)),
            "max": float(stats.values().max()),
        }
        for name, stats in imatrices.items()
    }
    return {"kind": "imatrix", "metadata": {}, "entries": descriptions}


def _to_json_value(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | np.ndarray):
        return [_to_json_value(item) for item in value]
    if isinstance(value, np.floating):  # shortest round-trip decimal; JSON has no inf or NaN
        return float(str(value)) if np.isfinite(value) else str(value)
    return value.item() if isinstance(value, np.generic) else value
