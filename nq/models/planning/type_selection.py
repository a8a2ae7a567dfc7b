"""`plan_model`: choose every tensor's type and imatrix before any tensor is quantized."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nq.blocks.int8 import Int8
from nq.core.validation import FLOAT_DTYPE_NAMES
from nq.io.gguf import EXTENDED_KEY
from nq.io.imatrix_files import count_chunks, load_imatrix
from nq.io.tensors import GGML_FP8, Metadata, TensorSource
from nq.io.weights import Weights
from nq.layers.planning import format_tensor_names, match_imatrices
from nq.models.conversion.compatibility import check_source
from nq.models.conversion.model_loader import ModelSource, open_model
from nq.models.planning.generic_models import plan_source_names
from nq.models.planning.quantization_plan import (
    TENSOR_TYPES,
    Plan,
    PlannedTensor,
    fit_type,
    get_type_name,
)
from nq.models.planning.recipes import (
    EMBEDDING,
    OUTPUT,
    Recipe,
    choose_types,
    get_recipe,
    get_tensor_role,
    is_quantizable,
    needs_imatrix,
)
from nq.models.planning.weight_scales import add_rescaled_source_note, rescale_importance
from nq.models.tokenization.pre_tokenizers import PRE_TOKENIZER_ALIASES, PRE_TOKENIZERS
from nq.stats.imatrix import Imatrix

ImatrixSource = str | os.PathLike[str] | Mapping[str, Any] | None
# Q8_1 and Q8_K are activation formats.
WEIGHT_TYPES = [name for name in TENSOR_TYPES if name not in ("q8_1", "q8_k")]


def plan_model(
    model: ModelSource,
    recipe: str = "q4_k_m",
    *,
    imatrix: ImatrixSource = None,
    calibrated: bool = False,
    pure: bool = False,
    tensor_types: Mapping[str, str] | None = None,
    output_tensor_type: str | None = None,
    token_embedding_type: str | None = None,
    transpose: Sequence[str] = (),
    allow_requantize: bool = False,
    strict: bool = False,
    pre_tokenizer: str | None = None,
) -> Plan:
    """Return a `Plan` with the types that llama-quantize would choose for `recipe`.

    `model` and `pre_tokenizer` are as in `open_model`.
    `imatrix` is a file, or entries by tensor name; `calibrated` plans as if there were one.
    `pure` gives every quantizable tensor the recipe's base type.
    `tensor_types` maps regular expressions to types, and the first that matches a name applies.
    `output_tensor_type` and `token_embedding_type` override the head's and the embedding's types.
    `transpose` has regular expressions for (in, out) weights, in a model not for llama.cpp.
    `allow_requantize` permits changing the type of a tensor that is already quantized.
    `strict` raises ValueError where a tensor would fall back to another type.
    """
    selected_recipe = get_recipe(recipe)
    types_by_role = {
        "output": _parse_type(output_tensor_type),
        "token_embd": _parse_type(token_embedding_type),
    }
    patterns = {
        _compile_pattern(text): _parse_type(name) for text, name in (tensor_types or {}).items()
    }
    calibrated = calibrated or imatrix is not None
    imatrices = load_imatrix(imatrix) if isinstance(imatrix, str | os.PathLike) else imatrix
    weights = open_model(model, pre_tokenizer=pre_tokenizer)
    _check_fp8(weights)
    metadata_overrides, source_notes = check_source(weights)

    def find_override(name: str) -> str | None:
        return next((override for p, override in patterns.items() if p.search(name)), None)

    metadata = _build_metadata(weights.metadata, selected_recipe) | metadata_overrides
    if "general.architecture" in weights.metadata:
        if transpose:
            raise ValueError("transpose does not apply to a model for llama.cpp")
        plan = Plan(weights, {}, metadata)
        _plan_llama_tensors(plan, selected_recipe, types_by_role, find_override, pure, calibrated)
    elif any(types_by_role.values()):
        raise ValueError(
            "the head and the embedding cannot be identified in a model that keeps its source "
            "names: use --tensor-type"
        )
    else:
        transpose = [transpose] if isinstance(transpose, str) else transpose
        transpose_patterns = [_compile_pattern(text) for text in transpose]
        plan = plan_source_names(
            weights, metadata, selected_recipe.base_type, find_override, transpose_patterns
        )
    if not plan.quantizable_names:
        raise ValueError("the model has no weights to quantize")
    _check_plan(plan, allow_requantize, strict)
    plan.notes += source_notes
    if calibrated:
        plan.metadata |= _build_imatrix_metadata(imatrix, imatrices or {})
    if imatrices is not None:
        _add_importance(plan, selected_recipe, imatrices)
        rescale_importance(plan, imatrices)
    add_rescaled_source_note(plan)
    if unmatched := [p.pattern for p in patterns if not any(map(p.search, plan.quantizable_names))]:
        plan.notes.append(f"no quantizable tensor's name matches {', '.join(unmatched)}")
    if pre_tokenizer and pre_tokenizer.lower() not in (*PRE_TOKENIZERS, *PRE_TOKENIZER_ALIASES):
        plan.notes.append(
            f"nq does not know {pre_tokenizer!r}: check that llama.cpp loads the file"
        )
    plan.tensors_needing_imatrix = _list_tensors_needing_imatrix(plan, selected_recipe)
    return plan


def _parse_type(name: str | None) -> str | None:
    if name is not None and str(name).lower() not in WEIGHT_TYPES:
        raise ValueError(f"unknown tensor type {name!r}; choose from {', '.join(WEIGHT_TYPES)}")
    return name and name.lower()


def _compile_pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text, re.IGNORECASE)
    except (re.error, OverflowError) as error:
        raise ValueError(f"{text!r} is not a regular expression: {error}") from None


def _check_fp8(model: Weights) -> None:
    """llama.cpp applies the `.scale` tensors of ggml's FP8 in any type, so they are only copied."""
    for name, source in model.get_sources().items():
        tensor_type = source.tensor_type
        is_ggml_fp8 = tensor_type == GGML_FP8 and "general.architecture" in model.metadata
        if isinstance(tensor_type, str) and tensor_type.startswith("float8") and not is_ggml_fp8:
            raise ValueError(
                f"{name!r} is FP8, whose scales nq applies only in a model it converts"
            )


def _plan_llama_tensors(
    plan: Plan,
    recipe: Recipe,
    types_by_role: Mapping[str, str | None],
    find_override: Callable[[str], str | None],
    pure: bool,
    calibrated: bool,
) -> None:
    """Fill `plan` with the types that llama-quantize would choose."""
    sources, metadata = plan.model.get_sources(), plan.model.metadata
    shapes = {
        name: source.shape
        for name, source in sources.items()
        if (
            not isinstance(source.tensor_type, str)
            or source.tensor_type in (*FLOAT_DTYPE_NAMES, GGML_FP8)
        )
        and 0 not in source.shape
        and is_quantizable(name, source.shape, metadata["general.architecture"])
    }
    plan.quantizable_names = list(shapes)
    mixed_types = {} if pure else choose_types(recipe, shapes, metadata, calibrated)
    for name, source in sources.items():
        if name not in shapes:
            plan.tensors[name] = _plan_kept_tensor(source)
            continue
        role = get_tensor_role(name)
        is_head = role == "output" or (role == "token_embd" and OUTPUT not in shapes)
        overrides = [types_by_role.get(role), find_override(name)]
        if name == "per_layer_token_embd.weight":  # a separate table, which a pattern may name
            overrides.reverse()
        override = next(filter(None, overrides), types_by_role["output"] if is_head else None)
        plan.non_overridden_names += [] if override else [name]
        requested_type = override or mixed_types.get(name, recipe.base_type)
        fitting_type = fit_type(requested_type, source.shape[-1])
        if fitting_type not in (None, requested_type) and is_head and not (override or pure):
            fitting_type = "q8_0"
        plan.tensors[name] = PlannedTensor(source, fitting_type or "f16", requested_type)


def _plan_kept_tensor(source: TensorSource) -> PlannedTensor:
    tensor_type = source.tensor_type
    is_missing_in_ggml = tensor_type in ("bool", "uint8", "uint16") or isinstance(tensor_type, Int8)
    kept_type = "f32" if is_missing_in_ggml else get_type_name(tensor_type)
    return PlannedTensor(source, kept_type, kept_type, reason="norm, bias or control tensor")


def _check_plan(plan: Plan, allow_requantize: bool, strict: bool) -> None:
    for name, tensor in plan.tensors.items():
        source_type = tensor.source.tensor_type
        if not (
            isinstance(source_type, str) or source_type == tensor.tensor_type or allow_requantize
        ):
            raise ValueError(
                f"{name!r} is {source_type.name} already, and requantizing adds to its error: "
                "start from the original model, or pass --allow-requantize"
            )
    if strict and plan.fallbacks:
        name, first = next(iter(plan.fallbacks.items()))
        description = f"a {first.reason}" if first.reason else f"{first.shape[-1]} wide"
        raise ValueError(
            f"{len(plan.fallbacks)} tensors cannot take their types: "
            f"{name!r} is {description}, and would be {first.type}, not {first.wanted}"
        )


def _build_metadata(source: Metadata, recipe: Recipe) -> Metadata:
    metadata = {
        key: value for key, value in source.items() if not key.startswith("quantize.imatrix.")
    }
    metadata.pop(EXTENDED_KEY, None)
    return metadata | {
        "general.quantization_version": np.uint32(2),
        "general.file_type": np.uint32(recipe.file_type),
    }


def _build_imatrix_metadata(source: ImatrixSource, imatrices: Mapping[str, Any]) -> Metadata:
    counts = [count_chunks(stats) for stats in imatrices.values() if isinstance(stats, Imatrix)]
    keys: Metadata = {
        "entries_count": np.uint32(len(imatrices)),
        "chunks_count": np.uint32(min(max(counts, default=0), 2**32 - 1)),
    }
    if isinstance(source, str | os.PathLike):
        keys["file"] = os.fsencode(Path(source).name).decode(errors="replace")
    return {f"quantize.imatrix.{key}": value for key, value in keys.items()}


def _add_importance(plan: Plan, recipe: Recipe, imatrices: Mapping[str, Any]) -> None:
    if OUTPUT not in plan.tensors and OUTPUT in imatrices:  # tied, so the embedding is the head
        imatrices = {EMBEDDING: imatrices[OUTPUT], **imatrices}
    formats: Any = {
        name: t.tensor_type
        for name, t in plan.tensors.items()
        if t.tensor_type not in (t.source.tensor_type, *FLOAT_DTYPE_NAMES)
    }
    shapes = {name: plan.tensors[name].shape for name in formats}
    importances = match_imatrices(shapes, formats, imatrices)[0]
    for name, values in importances.items():
        plan.tensors[name] = plan.tensors[name]._replace(importance=values)
    if required_names := _list_tensors_needing_imatrix(plan, recipe):
        names = format_tensor_names(required_names)
        raise ValueError(f"the imatrix has no entry for {names}, which must have one")
    # llama-imatrix omits the embedding and the head.
    missing_names = [
        name
        for name in formats
        if name not in importances and get_tensor_role(name) not in ("output", "token_embd")
    ]
    if missing_names:
        plan.notes.append(f"the imatrix has no entry for {format_tensor_names(missing_names)}")


def _list_tensors_needing_imatrix(plan: Plan, recipe: Recipe) -> list[str]:
    return [
        name
        for name, t in plan.tensors.items()
        if t.importance is None
        and t.tensor_type != t.source.tensor_type
        and needs_imatrix(recipe, name, t.type)
    ]
