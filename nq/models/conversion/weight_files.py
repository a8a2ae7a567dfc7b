"""Locates the weight files in a checkpoint's directory, and rejects LoRA adapters."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

from nq.io.reading import FileFormatError, escape_control_characters, read_json
from nq.io.weights import Weights

SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
ADAPTER_FILES = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
LORA_TENSOR = re.compile(r"[._]lora[._](embedding_)?(a|b|up|down)(\.|$)", re.IGNORECASE)
ADAPTER_HINT = "nq does not apply adapters: merge it into its base model first"


def find_weight_file(directory: Path) -> Path:
    """Return the path to `load`. Raise ValueError if `directory` has several sets of weights."""
    if not any(directory.glob("*.safetensors")):
        raise FileFormatError(f"{directory} holds no safetensors; nq does not read pickles")
    single, index = directory / SINGLE_FILE, directory / INDEX_FILE
    shards = sorted(directory.glob("model-*-of-*.safetensors"))
    candidates = [single] if single.is_file() else []
    if index.is_file():
        weight_map = read_json(index).get("weight_map")
        listed = {*map(str, weight_map.values())} if isinstance(weight_map, dict) else set()
        present = listed & {path.name for path in directory.iterdir()}
        if not candidates or (present and SINGLE_FILE not in present):
            candidates.append(index)
        elif present:
            candidates = [index]
    else:
        by_count = {path.name.rpartition("-of-")[2]: path for path in reversed(shards)}
        candidates += sorted(by_count.values())
    if len(candidates) > 1:
        names = " and ".join(path.name for path in candidates)
        raise ValueError(
            escape_control_characters(
                f"{directory} holds several sets of weights, {names}: name the file to convert"
            )
        )
    return candidates[0] if candidates else directory


def check_no_adapter_files(directory: Path) -> None:
    """Reject an adapter in `directory`, which transformers would apply and nq would not."""
    for name in ADAPTER_FILES:
        if (directory / name).is_file():
            hint = ADAPTER_HINT
            if (directory / "config.json").is_file():
                hint += f", or name {SINGLE_FILE} or a shard to convert the base alone"
            raise ValueError(
                escape_control_characters(f"{directory} holds an adapter ({name}), and {hint}")
            )


def check_no_lora_tensors(names: Iterable[str]) -> None:
    if name := next(filter(LORA_TENSOR.search, names), None):
        raise ValueError(f"{name!r} belongs to a LoRA adapter, and {ADAPTER_HINT}")


def check_not_adapter(weights: Weights) -> None:
    """Reject an adapter file. LoRA tensors among other matrices may be part of a model."""
    if str(weights.metadata.get("general.type")) == "adapter":
        raise ValueError(f"the model is an adapter (general.type), and {ADAPTER_HINT}")
    if any(map(LORA_TENSOR.search, weights)):
        others = (e for name, e in weights.get_sources().items() if not LORA_TENSOR.search(name))
        from_peft = all(name.startswith("base_model.model.") for name in weights)
        if from_peft or all(len(source.shape) < 2 for source in others):
            check_no_lora_tensors(weights)
