"""Validates a checkpoint's config.json, and converts it to the equivalent GGUF metadata."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nq.core.validation import check_integer
from nq.io.reading import read_json
from nq.io.tensors import Metadata
from nq.models.architectures.hyperparameters import (
    YARN_BETA_FAST,
    YARN_BETA_SLOW,
    Hyperparameters,
    check_positive_float32,
)

Json = dict[str, Any]


class Family(NamedTuple):
    architecture: str  # GGUF's name
    biased: tuple[str, ...] = ()  # the layers whose bias llama.cpp reads
    head_size: int | None = None  # the default `head_dim`; None means hidden_size / head count


_QKV = "attn_q", "attn_k", "attn_v"
FAMILIES = {
    "llama": Family("llama", (*_QKV, "attn_output", "ffn_gate", "ffn_up", "ffn_down")),
    "mistral": Family("llama"),
    "qwen2": Family("qwen2", _QKV),
    "qwen3": Family("qwen3", head_size=128),
}
# Settings that GGUF has no key for, so that only these values are supported.
FIXED_SETTINGS = {"hidden_act": "silu", "partial_rotary_factor": 1}
FIXED_YARN_SETTINGS = {
    "beta_fast": YARN_BETA_FAST, "beta_slow": YARN_BETA_SLOW, "truncate": True,
    "attention_factor": None, "mscale": None, "mscale_all_dim": None,
}  # fmt: skip
MAX_VOCABULARY_SIZE = 1 << 22
MAX_COUNT = 2**32 - 1
DEFAULT_WINDOW, DEFAULT_UNWINDOWED_LAYERS = 4096, 28  # transformers' defaults


def read_settings(path: Path) -> Json:
    """Read a JSON object, or {} if `path` is missing. Drop nulls, except `sliding_window`."""
    if not os.path.lexists(path):
        return {}
    return read_json(path, object_hook=_drop_nulls)


def _drop_nulls(entries: Json) -> Json:
    return {k: v for k, v in entries.items() if v is not None or k == "sliding_window"}


def _check_type[T](value: object, expected_type: type[T], key: str) -> T:
    if not isinstance(value, expected_type):
        raise ValueError(f"{key} must be a {expected_type.__name__}, not {value!r:.50}")
    return value


class Config:
    """The `settings` of a config.json, with their GGUF `metadata` and `hyperparameters`.

    Raises ValueError for a setting with which llama.cpp's results would differ from transformers'.
    """

    def __init__(self, settings: Json) -> None:
        self.family = _get_family(settings)
        rope_parameters = _check_type(settings.get("rope_parameters", {}), dict, "rope_parameters")
        # `rope_scaling` is often added manually, without the rope_theta of `rope_parameters`.
        rope = _check_type(settings.get("rope_scaling") or rope_parameters, dict, "rope_scaling")
        self.rope_type = rope.get("rope_type", rope.get("type", "default"))
        self.settings = settings | rope_parameters | rope
        self.tied = bool(settings.get("tie_word_embeddings"))
        quantization = settings.get("quantization_config") or settings.get("quantization", {})
        self.quantization: Json = _check_type(quantization, dict, "quantization_config")
        self._check_support()
        self.vocabulary_size = self._get_count("vocab_size", maximum=MAX_VOCABULARY_SIZE)
        self.metadata = self._build_metadata()
        self.hyperparameters = dimensions = Hyperparameters(self.metadata)
        query_size = dimensions.head_count * dimensions.head_size
        if dimensions.architecture == "qwen2" and query_size != dimensions.hidden_size:
            raise ValueError(
                f"a Qwen2 model's num_attention_heads * head_dim, {query_size}, must equal its "
                f"hidden_size, {dimensions.hidden_size}"
            )
        if not settings.get("is_causal", True) or settings.get("use_bidirectional_attention"):
            self.metadata = self.metadata | {f"{dimensions.architecture}.attention.causal": False}

    @property
    def quantization_method(self) -> str:
        """The method's name, for messages only: it can be stale, so conversion uses the dtypes."""
        method = self.quantization.get("format") or self.quantization.get("quant_method")
        return str(method or "by an unnamed method")

    @property
    def scale_block_shape(self) -> tuple[int, ...] | None:
        """The shape of the tile of FP8 weights that share a scale, if the config specifies it."""
        shapes = [self.quantization.get("weight_block_size")]
        if isinstance(groups := self.quantization.get("config_groups"), dict):
            for group in groups.values():
                weights = _check_type(group, dict, "each of config_groups").get("weights", {})
                shapes.append(_check_type(weights, dict, "weights").get("block_structure"))
        if not (shape := next(filter(None, shapes), None)):
            return None
        if not isinstance(shape, list) or [type(length) for length in shape] != [int, int]:
            raise ValueError(f"weight_block_size must be two integers, not {shape!r:.50}")
        return tuple(check_integer(n, "weight_block_size", 1, 2**32) for n in shape)

    def _get_count(self, key: str, default: int | None = None, maximum: int = MAX_COUNT) -> int:
        value: Any = self.settings.get(key, default)
        if type(value) not in (int, float) or not 0 < value <= maximum or value % 1:
            raise ValueError(f"{key} must be a positive integer up to {maximum:,}, not {value!r}")
        return int(value)

    def _get_positive(self, key: str, default: float | None = None) -> float:
        return check_positive_float32(self.settings.get(key, default), key)

    def _check_support(self) -> None:
        fixed = FIXED_SETTINGS | (FIXED_YARN_SETTINGS if self.rope_type == "yarn" else {})
        for key, value in fixed.items():
            if self.settings.get(key, value) != value:
                raise ValueError(f"{key} = {self.settings[key]!r} is not supported")
        # Dynamic RoPE scaling has no effect within max_position_embeddings.
        scalings = ["default", "dynamic", "linear", "yarn"]
        if self.rope_type not in scalings + ["llama3"] * (self.family.architecture == "llama"):
            raise ValueError(f"rope scaling of type {self.rope_type!r} is not supported")
        # These settings transform weights or activations at run time, which GGUF cannot express.
        if self.quantization.get("quantization_mode") == "online":
            raise ValueError(
                f"quantization at run time ({self.quantization_method}) is not supported"
            )
        if self.quantization.get("transform_config"):
            raise ValueError("quantization_config.transform_config (rotations) is not supported")

    def _build_metadata(self) -> Metadata:
        context_length = self._get_count("max_position_embeddings")
        hidden_size = self._get_count("hidden_size")
        head_count = self._get_count("num_attention_heads")
        head_size = self._get_count("head_dim", self.family.head_size or hidden_size // head_count)
        if self.rope_type == "yarn":  # users add it without raising max_position_embeddings
            original_length = self._get_original_context_length(context_length)
            scaled_length = int(original_length * self._get_positive("factor"))
            context_length = min(max(context_length, scaled_length), MAX_COUNT)
        keys: Metadata = {
            "block_count": self._get_count("num_hidden_layers"),
            "context_length": min(context_length, self._get_sliding_window() or context_length),
            "embedding_length": hidden_size,
            "feed_forward_length": self._get_count("intermediate_size"),
            "vocab_size": self.vocabulary_size,
            "attention.head_count": head_count,
            "attention.head_count_kv": self._get_count("num_key_value_heads", head_count),
            "attention.key_length": head_size,
            "attention.value_length": head_size,
            "attention.layer_norm_rms_epsilon": self._get_positive("rms_norm_eps", 1e-6),
            "rope.dimension_count": head_size,
            "rope.freq_base": self._get_positive("rope_theta", 10000),
        }
        if self.rope_type in ("linear", "yarn"):
            keys["rope.scaling.type"] = self.rope_type
            keys["rope.scaling.factor"] = self._get_positive("factor")
        if self.rope_type == "yarn":
            keys["rope.scaling.original_context_length"] = original_length
        types, name = {int: np.uint32, float: np.float32, str: str}, self.family.architecture
        typed = {f"{name}.{key}": types[type(value)](value) for key, value in keys.items()}
        return {"general.architecture": name, "general.type": "model", **typed}

    def _get_sliding_window(self) -> int | None:
        """Return any sliding window. llama.cpp ignores it, so it must limit the context length."""
        settings, model_type = self.settings, self.settings["model_type"]
        if model_type == "llama" or settings.get("sliding_window", DEFAULT_WINDOW) is None:
            return None
        if model_type != "mistral" and not settings.get("use_sliding_window"):
            return None
        if "layer_types" in settings:
            layer_types = _check_type(settings["layer_types"], list, "layer_types")
            uses_window = "sliding_attention" in layer_types
        elif model_type == "mistral":
            uses_window = True
        else:
            first_layer = settings.get("max_window_layers", DEFAULT_UNWINDOWED_LAYERS)
            if not isinstance(first_layer, int | float):
                raise ValueError(f"max_window_layers must be a number, not {first_layer!r:.50}")
            uses_window = first_layer < self._get_count("num_hidden_layers")
        return self._get_count("sliding_window", DEFAULT_WINDOW) if uses_window else None

    def _get_original_context_length(self, default: int) -> int:
        return self._get_count("original_max_position_embeddings", default)

    def compute_rope_divisors(self) -> np.ndarray:
        """Return Llama 3's divisor of each RoPE frequency: `factor` if low, 1 if high."""
        low = self._get_positive("low_freq_factor", 1)
        high = self._get_positive("high_freq_factor", 4)
        original_length = self._get_original_context_length(8192)
        rotation_counts = self.hyperparameters.rope_frequencies * original_length / (2 * np.pi)
        ramp = np.interp(rotation_counts, (low, high), [0, 1])
        return (1 / ((1 - ramp) / self._get_positive("factor", 8) + ramp)).astype(np.float32)


def is_supported(settings: Json) -> bool:
    is_causal_lm = all(name.endswith("ForCausalLM") for name in _list_class_names(settings))
    return is_causal_lm and str(settings.get("model_type")) in FAMILIES


def _list_class_names(settings: Json) -> list[str]:
    listed = settings.get("architectures", [])
    return list(map(str, listed if isinstance(listed, list) else [listed]))


def _get_family(settings: Json) -> Family:
    model_type = str(settings.get("model_type"))
    if not is_supported(settings):
        classes = ", ".join(_list_class_names(settings)) or "the model"
        raise ValueError(
            f"{classes} (model_type {model_type!r}) is not supported: nq "
            f"converts {', '.join(FAMILIES)} language models. Pass a GGUF of it, or its "
            "safetensors file to quantize that under its original tensor names"
        )
    return FAMILIES[model_type]
