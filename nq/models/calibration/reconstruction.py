"""Layer-wise reconstruction: each layer is corrected for the quantization error of earlier ones.

The original and the quantized model run side by side. As in GPTAQ and Qronos, a weight's target
is the original model's output, given the quantized model's input. Those methods apply the
correction within the column loop; nq solves one strongly regularized ridge regression first, and
then quantizes with GPTQ error feedback. Layers that write to the residual stream also correct
the error that it has accumulated.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from nq.arrays.dequantization import to_float32
from nq.core.devices import get_cpu_backend
from nq.io.mapping import release_pages_after_each
from nq.layers.linear import Linear
from nq.models.calibration.activation_buffer import ActivationBuffer
from nq.models.calibration.regularization import (
    FeedbackPlanner,
    add_diagonal_loading,
    compute_diagonal_median,
)
from nq.models.graph.block import GATE_UP, QKV, Block
from nq.models.inference.decoder import Decoder
from nq.stats.covariance import Covariance, damp_covariance

# The inputs explain only a few percent of the residuals. A smaller ridge penalty overfits, which
# adds error on other text in proportion to the error of all earlier layers.
RIDGE_PER_COLUMN_AND_ROW = 30
# A token is down-weighted if its hidden state's norm is at least this multiple of the median.
MASSIVE_NORM_RATIO = 8

CorrectedWeight = tuple[np.ndarray, FeedbackPlanner]
"""A corrected float32 weight, and the planner for its diagonally loaded input covariance."""
TensorQuantizer = Callable[[str, Callable[[], CorrectedWeight]], Any]
"""Returns the final tensor, given its name and a function that computes its corrected weight."""


class Regression:
    """A ridge regression of `residuals` on `inputs`, with one row for each token of `states`.

    It is solved on first use, so tensors that are cached or stay unquantized do not pay for it.
    """

    def __init__(self, states: Sequence[np.ndarray], output_size: int, input_size: int) -> None:
        row_count = sum(x.size // x.shape[-1] for x in states)
        self.inputs = ActivationBuffer(row_count, input_size)
        self.residuals = ActivationBuffer(row_count, output_size)

    def scale_rows(self, factors: np.ndarray) -> None:
        indices = np.flatnonzero(factors != 1)
        for buffer in self.inputs, self.residuals:
            buffer.values[indices] = buffer.values[indices] * factors[indices, None]

    @cached_property
    def _solution(self) -> tuple[np.ndarray, FeedbackPlanner]:
        x = self.inputs.values
        covariance = Covariance(x.shape[1]).update(x)
        ridge = compute_diagonal_median(covariance) * RIDGE_PER_COLUMN_AND_ROW * x.shape[1] / len(x)
        cross_products = get_cpu_backend().multiply_matrices(self.residuals.values.T, x)
        if not (damped_sums := damp_covariance(add_diagonal_loading(covariance))):
            return 0 * cross_products, FeedbackPlanner(covariance)
        matrix, unit = damped_sums
        np.fill_diagonal(matrix, matrix.diagonal() + ridge / unit)
        cross_products /= unit
        return get_cpu_backend().solve_positive_definite(matrix, cross_products), FeedbackPlanner(
            covariance
        )

    def correct_for_input_error(self, layer: Linear) -> CorrectedWeight:
        """Correct the weight of `layer`, where `residuals` holds the errors of its inputs."""
        weight, (coefficients, planner) = to_float32(layer.weight), self._solution
        return weight + get_cpu_backend().multiply_matrices(weight, coefficients), planner

    def correct_for_output_error(self, layer: Linear) -> CorrectedWeight:
        """Correct the weight of `layer`, where `residuals` holds the errors of its outputs."""
        coefficients, planner = self._solution
        return to_float32(layer.weight) + coefficients, planner


def reconstruct_model(
    decoder: Decoder,
    embed: Callable[[Any], Any],
    batches: Sequence[np.ndarray],
    quantize_tensor: TensorQuantizer,
) -> None:
    """Call `quantize_tensor` for each linear layer in order. `embed` is the quantized embedding."""
    reference_states = [decoder.embed(batch) for batch in batches]
    states = [np.ascontiguousarray(embed(batch)) for batch in batches]
    for index in release_pages_after_each(range(decoder.hyperparameters.block_count)):
        arguments = decoder.block(index), decoder.block(index), reference_states, states
        for sublayer in (
            ("attn_norm", QKV, _apply_attention, "attn_output"),
            ("ffn_norm", GATE_UP, _apply_gate, "ffn_down"),
        ):
            _reconstruct_sublayer(*arguments, quantize_tensor, *sublayer)
    if decoder.head_name != "token_embd":
        regression = _build_input_regression(decoder.apply_final_norm, reference_states, states)
        correct_weight = partial(regression.correct_for_input_error, decoder.head())
        quantize_tensor(f"{decoder.head_name}.weight", correct_weight)


def _reconstruct_sublayer(
    reference_block: Block,
    block: Block,
    reference_states: list[np.ndarray],
    states: list[np.ndarray],
    quantize_tensor: TensorQuantizer,
    norm_part: str,
    input_parts: tuple[str, ...],
    apply_mixer: Callable[[Block, np.ndarray], np.ndarray],
    output_part: str,
) -> None:
    """Quantize the attention or feed-forward layers of `block`, and advance both lists of states.

    `apply_mixer` maps the output of the norm `norm_part` to the input of the layer `output_part`.
    """

    def replace_layer(part: str, correct_weight: Callable[[Linear], CorrectedWeight]) -> None:
        layer = reference_block.linears[part]
        weight = quantize_tensor(f"{block.name}.{part}.weight", partial(correct_weight, layer))
        block.linears[part] = Linear(weight, layer.bias)

    apply_norm = partial(block.apply_norm, norm_part)
    regression = _build_input_regression(apply_norm, reference_states, states)
    for part in input_parts:
        replace_layer(part, regression.correct_for_input_error)
    layer = reference_block.linears[output_part]
    regression, inputs = Regression(states, *layer.shape), []
    for y, x in zip(reference_states, states, strict=True):
        y += layer(apply_mixer(reference_block, apply_norm(y)))
        inputs.append(regression.inputs.append(mixed := apply_mixer(block, apply_norm(x))))
        # This layer adds to the residual stream, so its target includes the error already in `x`.
        regression.residuals.append(y - x - layer(mixed))
    token_weights = _compute_token_weights(reference_states)
    regression.scale_rows(token_weights)
    replace_layer(output_part, regression.correct_for_output_error)
    regression.scale_rows(1 / token_weights)  # `inputs` holds views of `regression.inputs`
    for x, mixed in zip(states, inputs, strict=True):
        x += block.linears[output_part](mixed)


def _compute_token_weights(states: Sequence[np.ndarray]) -> np.ndarray:
    """Return each token's regression weight: 1, or less for a token with massive activations.

    Later layers read a hidden state through an RMS norm, which divides its error by its norm.
    Unweighted, one massive token would dominate the regression and the error feedback.
    The weights are powers of two, so that scaling by them is exactly reversible.
    """
    norms = np.concatenate([np.linalg.vector_norm(x, axis=-1).ravel() for x in states])
    ratios = 2 * norms / (MASSIVE_NORM_RATIO * np.median(norms) or np.inf)
    return np.exp2(-np.floor(np.log2(ratios.clip(1, 2.0**40))))


def _build_input_regression(
    apply_norm: Callable[[np.ndarray], np.ndarray],
    reference_states: list[np.ndarray],
    states: list[np.ndarray],
) -> Regression:
    regression = Regression(states, states[0].shape[-1], states[0].shape[-1])
    for y, x in zip(map(apply_norm, reference_states), map(apply_norm, states), strict=True):
        regression.inputs.append(x)
        regression.residuals.append(y - x)
    return regression


def _apply_attention(block: Block, x: np.ndarray) -> np.ndarray:
    q, k, v = block.apply_linears(QKV, x)
    return block.apply_attention(q, k, v, *block.create_prefill_state(x))


def _apply_gate(block: Block, x: np.ndarray) -> np.ndarray:
    return get_cpu_backend().apply_silu_gate(*block.apply_linears(GATE_UP, x))
