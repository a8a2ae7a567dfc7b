"""Estimating the KL divergence that an error in each weight causes, from the Fisher information.

For a small error `E` in a layer's weight, the KL divergence is half the sum over tokens of
`(g @ E @ x)**2`. Here `x` is the layer's input, and `g` is the gradient with respect to its
output, for next tokens sampled from the model itself (the true Fisher, not the empirical one).
nq approximates that sum by a Kronecker product: a scalar for each row, times the second moments
of the gradient-weighted inputs. One forward and one backward pass cover all weights.
"""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from nq.arrays.dequantization import dequantize, to_float32
from nq.arrays.quantization import quantize
from nq.arrays.quantization_errors import UnrepresentableWeightError, ZeroedTensorError
from nq.blocks.catalog import FORMATS
from nq.core.devices import get_cpu_backend
from nq.core.row_chunks import split_array
from nq.io.mapping import release_pages_after_each
from nq.io.tensors import TensorSource
from nq.models.calibration.activation_buffer import to_bfloat16
from nq.models.calibration.grid_detection import is_on_grid, read_rows
from nq.models.calibration.regularization import DIAGONAL_LOADING, compute_diagonal_median
from nq.models.calibration.row_feedback import RowFeedback, plan_row_feedback
from nq.models.graph.backpropagation import backpropagate_block, backpropagate_rms_norm
from nq.models.graph.block import QKV
from nq.models.inference.decoder import Decoder, check_finite_logits
from nq.models.inference.evaluation import MAX_LOGIT_COUNT
from nq.models.planning.recipes import EMBEDDING, OUTPUT
from nq.stats.covariance import Covariance, factorize_covariance
from nq.stats.imatrix import Imatrix

SAMPLE_ROW_COUNT = 64  # rows of each weight that are quantized to every candidate type
MIN_DIVISOR, NORM_EPSILON = 1e-100, 1e-18
UNREPRESENTABLE_LOSS = 1e12  # the loss of a type that cannot store the sampled rows
# ffn_gate and ffn_up are excluded: they have many outputs, whose gradients are weakly correlated.
ROW_FEEDBACK_PARTS = (*QKV, "attn_output", "ffn_down")
# In llama.cpp, one outlier input coarsens its whole activation block, which can favour types with
# short blocks. The activation loss is computed for these sizes, not for nq's own matrix products.
ACTIVATION_BLOCK_SIZES = {format.activation_block_size for format in FORMATS.values()}
ACTIVATION_SAMPLE_STRIDE = 4  # the activation loss is estimated from every fourth sequence
TOKEN_PAIR_COUNT = 8  # pairs of next tokens sampled for each position's gradient
# A chunk's first predictions lack context, and are far more sensitive than typical ones.
SKIPPED_PREFIX_FRACTION = 1 / 8


class Sensitivity:
    """One weight's Fisher information, as row weights and the moments of gradient-scaled inputs."""

    def __init__(
        self,
        shape: tuple[int, ...],
        moments_type: type[Covariance | Imatrix],
        has_row_feedback: bool = False,
    ) -> None:
        self.has_row_feedback = has_row_feedback
        self._row_weights, self._moments_type = np.zeros(shape[0]), moments_type
        self._inputs: list[np.ndarray] = []
        self._output_gradients: list[np.ndarray] = []
        self._activation_losses = {
            block_size: 0.0 for block_size in ACTIVATION_BLOCK_SIZES if shape[1] % block_size == 0
        }

    def add_batch(self, row_weights: np.ndarray, inputs: np.ndarray) -> None:
        """Add each row's sum of squared gradients, and `inputs` scaled by their gradient norms."""
        self._row_weights += row_weights
        self._inputs.append(to_bfloat16(inputs.reshape(-1, inputs.shape[-1])))

    def add_output_gradients(self, grad_output: np.ndarray) -> None:
        """Store `grad_output` if it is needed for row feedback."""
        if self.has_row_feedback:
            self._output_gradients.append(
                to_bfloat16(grad_output.reshape(-1, grad_output.shape[-1]))
            )

    def add_activation_loss(self, x: np.ndarray, grad_input: np.ndarray) -> None:
        """Add the expected KL divergence from rounding the inputs `x` to int8."""
        x_sample, grad_sample = (
            x[::ACTIVATION_SAMPLE_STRIDE],
            grad_input[::ACTIVATION_SAMPLE_STRIDE],
        )
        sampled_fraction = len(x_sample) / len(x)
        for block_size in self._activation_losses:
            steps = abs(x_sample).reshape(-1, block_size).max(1).astype(float) / 127
            grad_blocks = grad_sample.reshape(-1, block_size)
            square_sums = np.vecdot(grad_blocks, grad_blocks)
            self._activation_losses[block_size] += (
                steps**2 / 12 @ square_sums / (2 * sampled_fraction)
            )

    @cached_property
    def input_moments(self) -> Covariance | Imatrix:
        x, self._inputs = np.concatenate(self._inputs), []
        return self._moments_type(x.shape[1]).update(x)

    @property
    def row_feedback(self) -> RowFeedback:
        """The error feedback between the weight's rows. Requires `has_row_feedback`."""
        return self._feedback_and_loss_fractions[0]

    @cached_property
    def _feedback_and_loss_fractions(self) -> tuple[RowFeedback, np.ndarray]:
        x, self._output_gradients = np.concatenate(self._output_gradients).astype(np.float32), []
        # Normalize each token's gradient, so that a few large ones do not dominate the covariance.
        x /= np.sqrt(np.vecdot(x, x))[:, None] + NORM_EPSILON
        return plan_row_feedback(Covariance(x.shape[1]).update(to_bfloat16(x)))

    def estimate_losses(
        self,
        weight: Any,
        types: Iterable[str],
        use_feedback: bool,
        source: TensorSource | None = None,
    ) -> np.ndarray:
        """Return the KL divergence that each of `types` adds, summed over tokens.

        `source` is `weight` before smoothing. If it lies on a type's grid, that type is measured
        on `source` and without error feedback, since that is how it would be quantized.
        """
        moments, row_weights = self.input_moments, self._row_weights
        diagonal = (moments.imatrix() if isinstance(moments, Covariance) else moments).sums
        column_weights = diagonal
        if use_feedback and self.has_row_feedback:
            row_weights = row_weights * self._feedback_and_loss_fractions[1]
        if use_feedback and isinstance(moments, Covariance):
            column_weights = _compute_compensated_diagonal(moments)
        # Importance sampling: a row's loss is proportional to its weight times its squared norm.
        parts = map(to_float32, split_array(weight, 1 << 18))
        square_sums = np.concatenate([np.vecdot(x, x) for x in parts], dtype=float)
        cumulative = np.cumsum(row_weights * square_sums) / max(row_weights.sum(), MIN_DIVISOR)
        quantiles = (np.arange(SAMPLE_ROW_COUNT) + 0.5) / SAMPLE_ROW_COUNT
        row_indices = cumulative.searchsorted(quantiles * cumulative[-1])
        sample = to_float32(weight[row_indices])
        sample_weights = cumulative[-1] / np.maximum(square_sums[row_indices], MIN_DIVISOR)

        def estimate_loss(type_name: str) -> float:
            format = FORMATS.get(type_name)
            if format is None or format is getattr(weight, "format", None):
                return 0
            values, importance = sample, column_weights
            if source is not None and is_on_grid(source, format):
                values, importance = read_rows(source, row_indices), diagonal
            try:
                error = values - dequantize(quantize(values, format, importance))
            except (UnrepresentableWeightError, ZeroedTensorError):
                return UNREPRESENTABLE_LOSS
            # Where `values` came from `source`, apply the smoothing scales to the error.
            error *= np.divide(sample, values, np.ones_like(sample), where=values != 0)
            weight_loss = np.square(error) @ importance @ sample_weights / (2 * SAMPLE_ROW_COUNT)
            return weight_loss + self._activation_losses[format.activation_block_size]

        return np.array([estimate_loss(type_name) for type_name in types], float)


def _compute_compensated_diagonal(covariance: Covariance) -> np.ndarray:
    """Return each column's loss per squared error, after later columns compensate for it.

    The diagonal loading is added in full, since it models inputs that feedback cannot predict.
    """
    sums = covariance.imatrix().sums
    if cholesky := factorize_covariance(covariance):
        sums[cholesky.order] *= cholesky.compute_residual_fraction(
            slice(None), cholesky.factor.diagonal() ** 2
        )
    return sums + DIAGONAL_LOADING * compute_diagonal_median(covariance)


def estimate_sensitivities(
    decoder: Decoder,
    batches: Sequence[np.ndarray],
    moments_type: type[Covariance | Imatrix],
    temporary_directory: Path,
    advance: Callable[[float], None],
    use_row_feedback: bool = False,
) -> Iterator[tuple[str, Sensitivity]]:
    """Yield each weight's name and sensitivity, from the last layer back to the embedding.

    Each block's inputs are stored in a file in `temporary_directory` until the backward pass.
    `advance` receives a total of 5 for each block: 1 forward, and 4 backward.
    With `use_row_feedback`, the layers in `ROW_FEEDBACK_PARTS` also get a `row_feedback`.
    """
    block_count = decoder.hyperparameters.block_count
    embedding_shape = decoder.vocabulary_size, decoder.hyperparameters.hidden_size
    feedback_parts = ROW_FEEDBACK_PARTS if use_row_feedback else ()
    with tempfile.TemporaryFile(dir=temporary_directory) as file:
        states, file_offsets = [decoder.embed(batch) for batch in batches], []
        for block_index in release_pages_after_each(range(block_count)):
            block = decoder.block(block_index)
            file_offsets.append(file.tell())
            for batch_index, x in enumerate(states):
                np.save(file, x)
                states[batch_index] = block(x)
            advance(1)
        sensitivity = Sensitivity(embedding_shape, Covariance)  # shared if the head is tied
        gradients = _backpropagate_head(decoder, states, sensitivity)
        if decoder.head_name != "token_embd":
            yield OUTPUT, sensitivity
            sensitivity = Sensitivity(embedding_shape, Covariance)
        for block_index in release_pages_after_each(reversed(range(block_count))):
            block = decoder.block(block_index)
            sensitivities = {
                part: Sensitivity(layer.shape, moments_type, part in feedback_parts)
                for part, layer in block.linears.items()
            }
            hook = partial(_record_layer_gradients, sensitivities)
            file.seek(file_offsets[block_index])
            for batch_index, gradient in enumerate(gradients):
                gradients[batch_index] = backpropagate_block(block, np.load(file), gradient, hook)
            for part in block.linears:
                yield f"{block.name}.{part}.weight", sensitivities.pop(part)
            advance(4)
    # An embedding row's error is multiplied by gradients, so they take the role of the inputs.
    for batch, gradient in zip(batches, gradients, strict=True):
        sensitivity.add_batch(
            np.bincount(batch.ravel(), minlength=decoder.vocabulary_size), gradient
        )
    yield EMBEDDING, sensitivity


def _record_layer_gradients(
    sensitivities: dict[str, Sensitivity],
    part: str,
    x: np.ndarray,
    grad_output: np.ndarray,
    grad_input: np.ndarray,
) -> None:
    sensitivity = sensitivities[part]
    sensitivity.add_activation_loss(x, grad_input)
    sensitivity.add_output_gradients(grad_output)
    # Attention sums the errors of many tokens' keys and values, so the tokens are not independent:
    # use each whole sequence's weight gradient.
    if part in ("attn_k", "attn_v"):
        for sequence_gradient, inputs in zip(grad_output, to_bfloat16(x), strict=True):
            grad_weight = get_cpu_backend().multiply_matrices(sequence_gradient.T, inputs)
            sensitivity.add_batch(np.vecdot(grad_weight, grad_weight), grad_weight)
    else:
        row_weights = Imatrix(grad_output.shape[-1]).update(grad_output).sums
        gradient_norms = np.sqrt(np.vecdot(grad_output, grad_output))
        sensitivity.add_batch(row_weights, x * gradient_norms[..., None])


def _backpropagate_head(
    decoder: Decoder, states: list[np.ndarray], sensitivity: Sensitivity
) -> list[np.ndarray]:
    """Return random gradients for `states` whose covariance is the Fisher information.

    The difference between the head's rows for two sampled next tokens has twice that covariance.
    Empties `states`, and adds the head's statistics to `sensitivity`.
    """
    head, rng, gradients = decoder.head(), np.random.default_rng(0), []
    step = max(1, MAX_LOGIT_COUNT // decoder.vocabulary_size)
    epsilon = decoder.hyperparameters.rms_norm_epsilon
    while states:
        x = states.pop(0)
        normed = decoder.apply_final_norm(x).reshape(-1, x.shape[-1])
        starts = range(0, len(normed), step)
        pairs = np.concatenate(
            [_sample_token_pairs(head(normed[i : i + step]), rng) for i in starts]
        )
        pairs[np.arange(len(pairs)) % x.shape[1] < int(SKIPPED_PREFIX_FRACTION * x.shape[1])] = 0
        is_distinct = pairs[:, 0] != pairs[:, 1]
        token_counts = np.bincount(
            pairs.ravel(), np.stack([is_distinct] * 2, 1).ravel(), decoder.vocabulary_size
        )
        sensitivity.add_batch(
            token_counts / (2 * TOKEN_PAIR_COUNT),
            normed * np.sqrt(is_distinct.mean(1, np.float32))[:, None],
        )
        grad = sum(to_float32(head.weight[a]) - to_float32(head.weight[b]) for a, b in pairs.T)
        grad /= (2 * TOKEN_PAIR_COUNT) ** 0.5
        sensitivity.add_activation_loss(normed.reshape(x.shape), np.reshape(grad, x.shape))
        gradients.append(backpropagate_rms_norm(x, decoder.final_norm_weight, epsilon, grad))
    return gradients


def _sample_token_pairs(logits: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Sample token ids from the softmax of `logits`, as (position_count, 2, TOKEN_PAIR_COUNT)."""
    check_finite_logits(logits)
    cumulative = np.exp(logits - logits.max(1, keepdims=True)).cumsum(1, np.float64)
    shape = 2, TOKEN_PAIR_COUNT
    return np.array([row.searchsorted(row[-1] * rng.random(shape)) for row in cumulative])
