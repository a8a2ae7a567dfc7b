"""Reading a decoder's hyperparameters from GGUF metadata, and rejecting those nq cannot run."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from nq.io.reading import escape_control_characters

ARCHITECTURES = ("llama", "qwen2", "qwen3")
MAX_HEAD_SIZE = 512
# YaRN keeps the frequencies that complete more than YARN_BETA_FAST rotations over the original
# context, interpolates those that complete fewer than YARN_BETA_SLOW, and blends the others.
YARN_BETA_FAST, YARN_BETA_SLOW = 32, 1


def check_positive_float32(value: Any, name: str) -> float:
    """Return `value` if it is positive and within the range of float32, which llama.cpp uses."""
    number = value.item() if isinstance(value, np.generic) else value
    if type(number) not in (int, float) or not 1e-38 < number < 1e38:
        raise ValueError(f"{name} must be a positive number, not {number!r}")
    return float(number)


class Dimensions:
    """The hyperparameters that determine the shapes of a decoder's tensors."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._metadata, self.architecture = metadata, str(metadata.get("general.architecture"))
        if self.architecture not in ARCHITECTURES:
            label = repr(self.architecture) if "general.architecture" in metadata else "not stated"
            raise ValueError(
                f"cannot run a model whose architecture is {label}; "
                f"nq runs {', '.join(ARCHITECTURES)}"
            )
        self.block_count = self._get_count("block_count")
        self.hidden_size = self._get_count("embedding_length")
        self.intermediate_size = self._get_count("feed_forward_length")
        self.head_count = self._get_count("attention.head_count")
        self.kv_head_count = self._get_count("attention.head_count_kv", self.head_count)
        default_head_size = self.hidden_size // self.head_count
        self.head_size = self._get_count("attention.key_length", default_head_size)
        self.trained_context_length = self._get_count("context_length")
        self.rms_norm_epsilon = self._get_float("attention.layer_norm_rms_epsilon")

    @property
    def block_shapes(self) -> dict[str, tuple[int, ...]]:
        """The weight shape of each linear layer and norm in a transformer block."""
        hidden_size, intermediate_size = self.hidden_size, self.intermediate_size
        query_size, kv_size = self.head_count * self.head_size, self.kv_head_count * self.head_size
        head_norms = ("attn_q_norm", "attn_k_norm") if self.architecture == "qwen3" else ()
        return {
            "attn_norm": (hidden_size,),
            "attn_q": (query_size, hidden_size),
            "attn_k": (kv_size, hidden_size),
            "attn_v": (kv_size, hidden_size),
            **dict.fromkeys(head_norms, (self.head_size,)),
            "attn_output": (hidden_size, query_size),
            "ffn_norm": (hidden_size,),
            "ffn_gate": (intermediate_size, hidden_size),
            "ffn_up": (intermediate_size, hidden_size),
            "ffn_down": (hidden_size, intermediate_size),
        }

    def _get_scalar(self, key: str, default: Any = None) -> Any:
        if (value := self._metadata.get(f"{self.architecture}.{key}", default)) is None:
            raise ValueError(f"the model's metadata lacks {self.architecture}.{key}")
        if not isinstance(value, numbers.Real | np.bool_ | str):
            raise ValueError(f"cannot run a model with several values of {self.architecture}.{key}")
        return value

    def _get_count(self, key: str, default: int | None = None) -> int:
        if not isinstance(value := self._get_scalar(key, default), numbers.Integral) or value < 1:
            raise ValueError(
                f"{self.architecture}.{key} must be a positive integer, "
                f"not {escape_control_characters(value)}"
            )
        return int(value)

    def _get_float(self, key: str, default: float | None = None) -> float:
        """Return a positive value. A stored zero selects `default`, as in llama.cpp."""
        value = self._get_scalar(key, default) or default or 0
        return check_positive_float32(value, f"{self.architecture}.{key}")


class Hyperparameters(Dimensions):
    """`Dimensions` with the context length and RoPE settings.

    Raises ValueError for any metadata that selects a computation which nq does not implement.
    """

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        super().__init__(metadata)
        self._require_values({"expert_count": 0, "attention.causal": True})
        if "prism.hadamard.version" in metadata:
            raise ValueError(
                "cannot run a model whose weights are Hadamard-rotated (prism.hadamard.version); "
                "it can be quantized without calibration, or with an imatrix from llama-imatrix"
            )
        head_size = self.head_size
        if self.head_count % self.kv_head_count or head_size % 2 or head_size > MAX_HEAD_SIZE:
            raise ValueError(
                f"{self.head_count} heads of size {head_size} on {self.kv_head_count} key-value "
                "heads are not supported: head_count_kv must divide head_count, and the head size "
                f"must be even and at most {MAX_HEAD_SIZE}"
            )
        self.rope_interleaved = self.architecture == "llama"  # Qwen pairs a head's two halves
        # Sliding-window attention equals full attention while the context fits in the window.
        window = self._get_float("attention.sliding_window", self.trained_context_length)
        self.context_length = min(self.trained_context_length, math.ceil(window))
        self._require_values(
            dict.fromkeys(("attention.value_length", "rope.dimension_count"), head_size)
        )
        self.rope_frequencies, self.rope_attention_factor = self._compute_rope_parameters()

    def _compute_rope_parameters(self) -> tuple[np.ndarray, float]:
        """Return each channel pair's radians per position, and the factor on cosines and sines."""
        base, pair_indices = (
            self._get_float("rope.freq_base", 10000),
            np.arange(self.head_size // 2),
        )
        frequencies = base ** (-pair_indices / len(pair_indices))
        attention_factor = self._get_float("rope.scaling.attn_factor", 1)
        scaling_type = str(self._get_scalar("rope.scaling.type", "linear"))
        factor = self._get_float("rope.scaling.factor", self._get_float("rope.scale_linear", 1))
        if scaling_type in ("none", "linear"):
            return frequencies / (factor if scaling_type == "linear" else 1), attention_factor
        if scaling_type != "yarn" or base <= 1:
            raise ValueError(
                f"cannot run a model whose rope scaling is {scaling_type!r} on base {base:g}"
            )
        # yarn_attn_factor is not checked, since llama.cpp reads it only for other architectures.
        defaults = {"beta_fast": YARN_BETA_FAST, "beta_slow": YARN_BETA_SLOW}
        defaults |= {"log_multiplier": 0, "ext_factor": 1}
        self._require_values({f"rope.scaling.yarn_{key}": value for key, value in defaults.items()})
        original_length = self._get_count(
            "rope.scaling.original_context_length", self.trained_context_length
        )
        fast_index, slow_index = (
            len(pair_indices) * math.log(original_length / (math.tau * rotation_count), base)
            for rotation_count in (YARN_BETA_FAST, YARN_BETA_SLOW)
        )
        first, last = max(0, math.floor(fast_index)), min(self.head_size - 1, math.ceil(slow_index))
        ramp = np.clip((pair_indices - first) / max(last - first, 1e-3), 0, 1)
        attention_factor *= 1 + 0.1 * math.log(max(factor, 1))
        return frequencies * (1 - ramp + ramp / factor), attention_factor

    def _require_values(self, expected_values: Mapping[str, float]) -> None:
        for key, expected in expected_values.items():
            if (value := self._get_scalar(key, expected)) != expected:
                raise ValueError(
                    f"cannot run a model whose {self.architecture}.{key} is "
                    f"{escape_control_characters(value)}; nq supports only {expected}"
                )
