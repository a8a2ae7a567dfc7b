"""The backward pass of a transformer block, with respect to activations only.

Sensitivity estimation uses these gradients to measure how each layer affects the predictions.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from nq.arrays.dequantization import to_float32
from nq.core.devices import get_cpu_backend
from nq.models.graph.block import GATE_UP, QKV, Block, BlockConfig

QUERY_TILE = 64  # queries per iteration, so that their attention scores stay in the CPU cache
CAUSAL_MASK = np.triu(np.full((QUERY_TILE, QUERY_TILE), -np.inf, np.float32), 1)
BackwardHook = Callable[[str, np.ndarray, np.ndarray, np.ndarray], None]
"""Called for each linear layer with its name, its input, `grad_output` and `grad_input`."""


def backpropagate_block(
    block: Block, x: np.ndarray, grad_output: np.ndarray, hook: BackwardHook
) -> np.ndarray:
    """Return the gradient with respect to the block's input `x`. Recomputes the forward pass."""
    norm_weights, epsilon = block.norm_weights, block.config.rms_norm_epsilon

    def backpropagate_linear(part: str, inputs: np.ndarray, grad_output: np.ndarray) -> np.ndarray:
        weight = block.linears[part].weight
        values = weight if isinstance(weight, np.ndarray) else to_float32(weight)
        grad_rows = grad_output.reshape(-1, len(values))
        grad_input = get_cpu_backend().multiply_matrices(grad_rows, values).reshape(inputs.shape)
        hook(part, inputs, grad_output, grad_input)
        return grad_input

    attn_input = block.apply_norm("attn_norm", x)
    positions, kv_cache = block.create_prefill_state(x)
    q, k, v = block.apply_linears(QKV, attn_input)
    attended = block.apply_attention(q, k, v, positions, kv_cache)
    hidden = x + block.linears["attn_output"](attended)

    ffn_input = block.apply_norm("ffn_norm", hidden)
    gate, up = block.apply_linears(GATE_UP, ffn_input)
    sigmoid = (1 + np.tanh(gate / 2)) / 2
    gate *= sigmoid  # SiLU
    grad_mixed = backpropagate_linear("ffn_down", gate * up, grad_output)
    up *= sigmoid + gate * (1 - sigmoid)  # the derivative of SiLU
    grad_normed = backpropagate_linear("ffn_gate", ffn_input, grad_mixed * up)
    grad_normed = grad_normed + backpropagate_linear("ffn_up", ffn_input, grad_mixed * gate)
    grad_hidden = grad_output + backpropagate_rms_norm(
        hidden, norm_weights["ffn_norm"], epsilon, grad_normed
    )

    grad_mixed = backpropagate_linear("attn_output", attended, grad_hidden)
    grad_normed = np.zeros_like(x)
    projections = dict(zip(QKV, (q, k, v), strict=True))
    normed_projections = [
        block.apply_norm(f"{part}_norm", y) if f"{part}_norm" in norm_weights else y
        for part, y in projections.items()
    ]
    sequences = zip(*normed_projections, positions.rope_cos_sin, grad_mixed, strict=True)
    grads = [_backpropagate_attention(block.config, *sequence) for sequence in sequences]
    for part, grad in zip(QKV, map(np.array, zip(*grads, strict=True)), strict=True):
        if (norm_weight := norm_weights.get(f"{part}_norm")) is not None:
            grad = backpropagate_rms_norm(projections[part], norm_weight, epsilon, grad)
        grad_normed += backpropagate_linear(part, attn_input, grad)
    return grad_hidden + backpropagate_rms_norm(x, norm_weights["attn_norm"], epsilon, grad_normed)


def backpropagate_rms_norm(
    x: np.ndarray, weight: np.ndarray, epsilon: float, grad_output: np.ndarray
) -> np.ndarray:
    """Return the gradient with respect to `x`, normalized in groups of `len(weight)` elements."""
    rows, grad = x.reshape(-1, len(weight)), grad_output.reshape(-1, len(weight)) * weight
    square_sums = np.vecdot(rows, rows)[:, None] + len(weight) * epsilon
    grad -= rows * (np.vecdot(rows, grad)[:, None] / square_sums)
    return (grad * np.sqrt(len(weight) / square_sums)).reshape(x.shape)


def _backpropagate_attention(
    config: BlockConfig,
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    rope_cos_sin: np.ndarray,
    grad_output: np.ndarray,
) -> list[np.ndarray]:
    """Return the gradients with respect to one sequence's `q`, `k` and `v`, before RoPE."""
    token_count, head_size = len(q), config.head_size
    pair_slices: Any = (np.s_[..., ::2], np.s_[..., 1::2])
    if not config.rope_interleaved:
        pair_slices = (np.s_[..., : head_size // 2], np.s_[..., head_size // 2 :])

    def apply_rope(x: np.ndarray, direction: int) -> np.ndarray:
        """Rotate `x`, and multiply it by the square root of the softmax scale."""
        out, (a, b) = np.empty_like(x), (x[pair_slice] for pair_slice in pair_slices)
        cosine = rope_cos_sin[:, 0] * head_size**-0.25
        sine = rope_cos_sin[:, 1] * (direction * head_size**-0.25)
        out[pair_slices[0]], out[pair_slices[1]] = a * cosine - b * sine, a * sine + b * cosine
        return out

    q, k, v, grad_output = (
        x.reshape(token_count, config.kv_head_count, -1, head_size).transpose(1, 2, 0, 3)
        for x in (q, k, v, grad_output)
    )
    q, k = apply_rope(q, 1), apply_rope(k, 1)
    grad_q, grad_k, grad_v = map(np.zeros_like, (q, k, v))
    for start in range(0, token_count, QUERY_TILE):
        tile, prefix = np.s_[:, :, start : start + QUERY_TILE], np.s_[:, :, : start + QUERY_TILE]
        weights = q[tile] @ k[prefix].mT
        weights[..., start:] += CAUSAL_MASK[: token_count - start, : token_count - start]
        weights -= weights.max(-1, keepdims=True)
        np.exp(weights, out=weights)
        weights /= weights.sum(-1, keepdims=True)
        grad_scores = grad_output[tile] @ v[prefix].mT
        grad_scores -= np.vecdot(grad_scores, weights)[..., None]
        grad_scores *= weights
        grad_q[tile] = grad_scores @ k[prefix]
        grad_k[prefix] += (grad_scores.mT @ q[tile]).sum(1, keepdims=True)
        grad_v[prefix] += (weights.mT @ grad_output[tile]).sum(1, keepdims=True)
    grads = apply_rope(grad_q, -1), apply_rope(grad_k, -1), grad_v
    return [grad.transpose(2, 0, 1, 3).reshape(token_count, -1) for grad in grads]
