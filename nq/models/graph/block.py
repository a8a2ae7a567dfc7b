"""The forward pass of one transformer block: attention, then a gated feed-forward network."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from nq.arrays.qarray import concatenate
from nq.backend import KVCache
from nq.blocks.format import Format
from nq.core.devices import get_cpu_backend
from nq.layers.linear import Linear

# The layers in each tuple have the same input.
QKV, GATE_UP = ("attn_q", "attn_k", "attn_v"), ("ffn_gate", "ffn_up")
MAX_FUSED_WEIGHT_COUNT = 1 << 23  # above this, the call overhead saved does not justify a copy


class BlockConfig(Protocol):
    """The hyperparameters that a block's forward and backward passes read."""

    hidden_size: int
    kv_head_count: int
    head_size: int
    context_length: int
    rms_norm_epsilon: float
    rope_interleaved: bool  # RoPE pairs adjacent channels, not the two halves of a head
    rope_frequencies: np.ndarray  # radians per position, for each channel pair
    rope_attention_factor: float

    @property
    def block_shapes(self) -> dict[str, tuple[int, ...]]: ...


class Positions(NamedTuple):
    """The KV cache positions of a batch of tokens, and their RoPE table."""

    slots_and_starts: np.ndarray  # each sequence's slot, and the position of its first token
    rope_cos_sin: np.ndarray  # (sequence_count, token_count, 2, head_size // 2)
    end: int  # the largest position plus one

    @staticmethod
    def from_slots(
        config: BlockConfig, slots: np.ndarray, starts: np.ndarray, token_count: int
    ) -> Positions:
        if (end := int(starts.max()) + token_count) > config.context_length:
            raise ValueError(f"{end} tokens exceed the model's context of {config.context_length}")
        positions = starts[:, None] + np.arange(token_count)
        angles = positions[..., None, None] * config.rope_frequencies
        cos_sin = np.concatenate([np.cos(angles), np.sin(angles)], 2) * config.rope_attention_factor
        slots_and_starts = np.array([slots, starts], np.int64).T.copy()
        return Positions(slots_and_starts, cos_sin.astype(np.float32, order="C"), end)


def create_kv_cache(config: BlockConfig, slot_count: int) -> KVCache:
    """Return an empty KV cache for one block."""
    return get_cpu_backend().create_kv_cache(
        slot_count, config.kv_head_count, config.head_size, config.rope_interleaved
    )


class Block:
    """A transformer block, as `Decoder.block` returns it.

    `linears` maps names such as "attn_q" to `Linear` layers, which may be tracked or replaced.
    `norm_weights` maps names such as "attn_norm" to the weights of RMS norms.
    """

    def __init__(self, name: str, config: BlockConfig, parts: Mapping[str, Any]) -> None:
        self.name, self.config = name, config
        self.linears = {part: layer for part, layer in parts.items() if isinstance(layer, Linear)}
        self.norm_weights = {part: w for part, w in parts.items() if part not in self.linears}
        self._fused: dict[tuple[str, ...], tuple[Linear, list[Any]]] = {}

    def __call__(self, x: Any) -> np.ndarray:
        """Run the block on whole sequences of hidden states, (sequences, tokens, hidden_size)."""
        hidden_size, x = self.config.hidden_size, np.ascontiguousarray(x, np.float32)
        if x.ndim != 3 or x.shape[2] != hidden_size or not x.size:
            raise ValueError(f"states must be (sequences, tokens, {hidden_size}), not {x.shape}")
        for part, layer in self.linears.items():  # the kernels do not check shapes
            if layer.shape != (shape := self.config.block_shapes.get(part)):
                raise ValueError(f"{self.name}.{part} must have shape {shape}, unlike {layer!r}")
        return self.forward(x, *self.create_prefill_state(x))

    def create_prefill_state(self, x: np.ndarray) -> tuple[Positions, KVCache]:
        """Return the positions and an empty KV cache for sequences `x` that start at position 0."""
        slots = np.arange(len(x))
        positions = Positions.from_slots(self.config, slots, np.zeros_like(slots), x.shape[1])
        return positions, create_kv_cache(self.config, len(x))

    def forward(self, x: np.ndarray, positions: Positions, kv_cache: KVCache) -> np.ndarray:
        """Run the block and append to `kv_cache`. `x` is contiguous float32, and is not checked."""
        q, k, v = self.apply_linears(QKV, self.apply_norm("attn_norm", x))
        hidden = self._apply_linear(
            "attn_output", self.apply_attention(q, k, v, positions, kv_cache)
        )
        hidden += x
        gate, up = self.apply_linears(GATE_UP, self.apply_norm("ffn_norm", hidden))
        result = self._apply_linear("ffn_down", get_cpu_backend().apply_silu_gate(gate, up))
        result += hidden
        return result

    def _apply_linear(self, part: str, x: np.ndarray) -> np.ndarray:
        """Return contiguous float32 for the kernels, even if a replaced layer does not."""
        return np.ascontiguousarray(self.linears[part](x), np.float32)

    def apply_norm(self, part: str, x: np.ndarray) -> np.ndarray:
        return get_cpu_backend().apply_rms_norm(
            x, self.norm_weights[part], self.config.rms_norm_epsilon
        )

    def apply_attention(
        self, q: np.ndarray, k: np.ndarray, v: np.ndarray, positions: Positions, kv_cache: KVCache
    ) -> np.ndarray:
        """Apply any per-head norms, RoPE and causal attention, and append to `kv_cache`."""
        if "attn_q_norm" in self.norm_weights:
            q, k = self.apply_norm("attn_q_norm", q), self.apply_norm("attn_k_norm", k)
        kv_cache.reserve_positions(positions.end)
        return kv_cache.compute_attention(
            q, k, v, positions.slots_and_starts, positions.rope_cos_sin
        )

    def apply_linears(self, parts: tuple[str, ...], x: np.ndarray) -> list[np.ndarray]:
        """Return the output of each layer in `parts` for the shared input `x`."""
        if parts not in self._fused:
            return [self._apply_linear(part, x) for part in parts]
        layer, output_slices = self._fused[parts]
        y = layer(x)
        return [np.ascontiguousarray(y[output_slice]) for output_slice in output_slices]

    def fuse_linears(self) -> Self:
        """Concatenate small layers that share an input. `linears` must not change afterwards."""
        for parts in (QKV, GATE_UP):
            first, *_ = layers = [self.linears[part] for part in parts]
            offsets = list(accumulate((layer.shape[0] for layer in layers), initial=0))
            is_uniform = len({(layer.format, layer.bias is None) for layer in layers}) == 1
            is_small = offsets[-1] * first.shape[1] <= MAX_FUSED_WEIGHT_COUNT
            if is_uniform and is_small and isinstance(first.format, Format):
                biases = [layer.bias for layer in layers if layer.bias is not None]
                bias = np.concatenate(biases) if biases else None
                fused = Linear(concatenate([layer.weight for layer in layers]), bias)
                self._fused[parts] = fused, [np.s_[..., a:b] for a, b in pairwise(offsets)]
        return self
