"""The calibration pipeline behind `quantize_model`.

Its stages are calibration data, smoothing, sensitivity estimation and reconstruction. The slow
ones store their results in a `ResumeCache`, so that an interrupted run does not repeat them.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import batched, groupby
from pathlib import Path
from typing import Any

import numpy as np

from nq.arrays.error_feedback import quantize_with_feedback
from nq.arrays.qarray import QArray
from nq.arrays.quantization import calibrate_int8, quantize
from nq.arrays.quantization_errors import (
    UnrepresentableWeightError,
    check_not_zeroed,
    prefix_errors,
)
from nq.blocks.format import Format
from nq.blocks.int8 import Int8
from nq.core.optional_dependencies import require_extra
from nq.core.validation import check_integer
from nq.io.mapping import release_pages_after_each
from nq.io.weights import Weights
from nq.layers.embedding import Embedding
from nq.models.calibration.imatrix_collection import (
    compute_imatrices,
    limit_chunks,
    select_calibration_chunks,
)
from nq.models.calibration.reconstruction import CorrectedWeight, reconstruct_model
from nq.models.calibration.regularization import FeedbackPlanner, add_diagonal_loading
from nq.models.calibration.resume_cache import CachedTensor, ResumeCache
from nq.models.calibration.row_feedback import RowFeedback
from nq.models.calibration.sensitivity import ROW_FEEDBACK_PARTS, estimate_sensitivities
from nq.models.calibration.smoothing import (
    SmoothingScales,
    compute_smoothing_scales,
    fold_scales,
    list_lossy_tensors,
    list_off_grid_tensors,
    record_scales,
    select_groups,
)
from nq.models.calibration.synthetic_data import generate_calibration_chunks
from nq.models.inference.decoder import Decoder
from nq.models.inference.progress import ProgressCallback, create_progress_counter
from nq.models.planning.quantization_plan import Plan
from nq.models.planning.recipes import EMBEDDING
from nq.stats.covariance import Covariance
from nq.stats.imatrix import Imatrix

with require_extra("models"):
    from threadpoolctl import threadpool_limits

DEFAULT_CHUNK_COUNT, SENSITIVITY_CHUNK_COUNT, SMOOTHING_CHUNK_COUNT = 48, 16, 6
CHUNKS_PER_BATCH = 4

CandidateTypes = Mapping[str, Iterable[str]]
"""The names of the types that each tensor may take, by tensor name."""


class CalibrationPipeline:
    """Calibrates `model` on `texts`, or on text that the model generates if `texts` is None.

    Call its methods inside `with pipeline.resume_cache`.
    """

    def __init__(
        self,
        model: Weights,
        texts: Sequence[str] | None,
        max_chunk_count: int | None,
        is_best_effort: bool,
        output: Path,
        progress: ProgressCallback,
        rescale: bool = True,
    ) -> None:
        self._decoder, self._texts, self._progress = Decoder(model), texts, progress
        self._is_best_effort, self._rescale = is_best_effort, is_best_effort and rescale
        self._max_chunk_count, self._chunk_count = max_chunk_count, DEFAULT_CHUNK_COUNT
        if max_chunk_count is not None:
            self._chunk_count = check_integer(max_chunk_count, "chunks", 1)
        self.resume_cache = ResumeCache(output, model)
        _check_finite_weights(model)

    @cached_property
    def _chunks(self) -> list[np.ndarray]:
        decoder, chunk_count = self._decoder, self._chunk_count

        def generate_tensors() -> dict[str, np.ndarray]:
            chunks = generate_calibration_chunks(decoder.weights, chunk_count, self._progress)
            return {"tokens": chunks}

        if self._texts is not None:
            return select_calibration_chunks(decoder, self._texts, chunk_count, shuffle=True)
        cached = self.resume_cache.get_or_compute("text", chunk_count, generate_tensors)
        return list(cached["tokens"].open().copy())

    def collect_imatrices(self) -> dict[str, Imatrix]:
        """Return the imatrices for the fast effort, which chunks texts as llama-imatrix does."""
        if self._texts is None:
            return compute_imatrices(self._decoder, self._chunks, self._progress)
        chunks = select_calibration_chunks(self._decoder, self._texts, self._max_chunk_count)
        return compute_imatrices(self._decoder, chunks, self._progress)

    @cached_property
    def _smoothing_scales(self) -> list[SmoothingScales]:
        if not self._rescale:
            return []
        chunks = limit_chunks(self._decoder, self._chunks, SMOOTHING_CHUNK_COUNT)
        imatrices = compute_imatrices(self._decoder, chunks, None)
        return list(compute_smoothing_scales(self._decoder, imatrices))

    def _build_smoothed_decoder(self, lossy_names: Container[str]) -> Decoder:
        return Decoder(fold_scales(self._decoder.weights, self._smoothing_scales, lossy_names))

    def estimate_losses(self, candidates: CandidateTypes) -> dict[str, np.ndarray]:
        """Return each tensor's estimated KL divergence for each of its candidate types."""
        cached = self._run_sensitivity_step(candidates)
        return {name: cached[name].open().copy() for name in candidates}

    @cached_property
    def _sensitivity_chunks(self) -> list[np.ndarray]:
        return limit_chunks(self._decoder, self._chunks, SENSITIVITY_CHUNK_COUNT)

    @cached_property
    def _row_feedback_settings(self) -> object:
        return _hash_chunks(self._sensitivity_chunks), self._rescale

    def _run_sensitivity_step(self, candidates: CandidateTypes) -> dict[str, CachedTensor]:
        """Return each tensor's losses, and the embedding's covariance as "sums" and "row_count".

        For the best effort, each layer's row feedback is also cached, as a separate step.
        """
        cache, is_best_effort = self.resume_cache, self._is_best_effort
        row_settings = self._row_feedback_settings
        block_count = self._decoder.hyperparameters.block_count

        def compute_tensors() -> dict[str, np.ndarray]:
            decoder = self._build_smoothed_decoder(self._decoder.weights)
            losses, sources = {}, decoder.weights.get_sources()
            original_sources = self._decoder.weights.get_sources() if is_best_effort else {}
            sensitivities = estimate_sensitivities(
                decoder,
                _stack_batches(self._sensitivity_chunks),
                Covariance if candidates and is_best_effort else Imatrix,
                cache.directory,
                create_progress_counter(self._progress, 5 * block_count),
                use_row_feedback=is_best_effort,
            )
            for name, sensitivity in sensitivities:
                if sensitivity.has_row_feedback:
                    feedback = sensitivity.row_feedback
                    cache.get_or_compute(f"{name}-rows", row_settings, feedback._asdict)
                if name in candidates:
                    weight, original = sources[name].open(), original_sources.get(name)
                    losses[name] = sensitivity.estimate_losses(
                        weight, candidates[name], is_best_effort, original
                    )
            covariance = sensitivity.input_moments  # the embedding comes last
            return losses | {"sums": covariance.sums, "row_count": np.array([covariance.rows])}

        row_steps = (
            f"blk.{index}.{part}.weight-rows"
            for index in range(block_count if is_best_effort else 0)
            for part in ROW_FEEDBACK_PARTS
        )
        if not all(cache.find_step(step, row_settings) for step in row_steps):
            cache.discard_step("sensitivity")  # only this step can recompute `row_steps`
        candidate_lists = {name: list(types) for name, types in candidates.items()}
        settings = row_settings, is_best_effort, candidate_lists
        with _limit_blas_threads():
            return cache.get_or_compute("sensitivity", settings, compute_tensors)

    def _load_row_feedback(self, name: str, rescaled_layers: Container[str]) -> RowFeedback | None:
        """Return the row feedback of tensor `name` when only `rescaled_layers` are rescaled."""
        if not (cached := self.resume_cache.find_step(f"{name}-rows", self._row_feedback_settings)):
            return None
        feedback = RowFeedback(**{field: array.open() for field, array in cached.items()})
        for scales in self._smoothing_scales:  # the feedback was computed with all of them folded
            layer = scales.smooth_layer
            if name == f"{layer}.weight" and layer not in rescaled_layers:
                return feedback.scale_rows(scales.output_scales)
        return feedback

    def quantize_tensors(
        self, plan: Plan, candidates: CandidateTypes, progress: ProgressCallback
    ) -> Plan:
        """Run the best effort, and return a plan whose sources are the quantized tensors.

        `candidates` are those passed to `estimate_losses`, or empty if it was not called.
        Updates the notes and metadata of `plan`.
        """
        tensors, formats = dict(plan.tensors), list_lossy_tensors(plan)
        if not formats:
            return plan
        types = [tensor.type for tensor in tensors.values()]
        settings = _hash_chunks(self._chunks), self._rescale, types
        weight_counts = {name: math.prod(tensors[name].shape) for name in formats}
        sensitivity_step = self._run_sensitivity_step(candidates)
        off_grid_names = list_off_grid_tensors(plan)
        decoder = self._build_smoothed_decoder(off_grid_names)
        groups = select_groups(plan.model.get_sources(), off_grid_names)
        record_scales(plan, [s for s in self._smoothing_scales if s.smooth_layer in groups])
        for name, source in decoder.weights.get_sources().items():
            tensors[name] = tensors[name]._replace(source=source)
        advance = create_progress_counter(progress, sum(weight_counts.values()))
        flushed_counts = []

        def quantize_tensor(name: str, correct_weight: Callable[[], CorrectedWeight]) -> Any:
            def compute_tensors() -> dict[str, Any]:
                weight, planner = correct_weight()
                with prefix_errors(name):
                    if name in off_grid_names:
                        feedback = self._load_row_feedback(name, groups)
                        array = _quantize_weight(weight, formats[name], planner, feedback)
                        [array] = check_not_zeroed([array])
                    else:
                        original = tensors[name].source.open()
                        array = quantize(original, formats[name], planner.covariance.imatrix())
                return {"weight": array, "flushed": np.array([array.flushed_blocks])}

            if name in formats:
                cached = self.resume_cache.get_or_compute(name, settings, compute_tensors)
                tensors[name] = tensors[name]._replace(source=cached["weight"])
                flushed_counts.append(int(cached["flushed"].open()[0]))
                advance(weight_counts[name])
            return tensors[name].source.open()

        def load_embedding() -> tuple[Any, FeedbackPlanner]:
            sums, row_count = sensitivity_step["sums"].open(), sensitivity_step["row_count"].open()
            covariance = add_diagonal_loading(Covariance.from_sums(sums, row_count[0]))
            return tensors[EMBEDDING].source.open(), FeedbackPlanner(covariance)

        with _limit_blas_threads():
            embed = Embedding(quantize_tensor(EMBEDDING, load_embedding))
            reconstruct_model(decoder, embed, _stack_batches(self._chunks), quantize_tensor)
        self.resume_cache.check_files()
        plan.add_flushed_note(sum(flushed_counts))
        return replace(plan, tensors=tensors, tensors_needing_imatrix=[])


def _quantize_weight(
    weight: Any, format: Format, planner: FeedbackPlanner, row_feedback: RowFeedback | None
) -> QArray:
    """Quantize with error feedback between columns, and between rows if there is any."""
    plans = planner.get_plans(format)
    if row_feedback:
        # If a scale overflows, retry in the original row order, so that any error names its row.
        with suppress(UnrepresentableWeightError):
            return row_feedback.quantize(weight, format, plans)
    return quantize_with_feedback(weight, format, plans)


def _check_finite_weights(model: Weights) -> None:
    """Raise ValueError with the location of a non-finite weight, which logits would not reveal."""
    for name, source in release_pages_after_each(model.get_sources().items()):
        with prefix_errors(name):
            calibrate_int8(source.open(), Int8(), None)


def _limit_blas_threads() -> threadpool_limits:
    """BLAS computes only small products here, and its spinning threads would slow nq's pool."""
    return threadpool_limits(1, "blas")


def _hash_chunks(chunks: Sequence[np.ndarray]) -> str:
    return hashlib.sha256(str([chunk.tolist() for chunk in chunks]).encode()).hexdigest()


def _stack_batches(chunks: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Stack `chunks` of equal length into arrays of at most `CHUNKS_PER_BATCH` rows."""
    groups = (group for _, group in groupby(sorted(chunks, key=len), len))
    return [np.array(batch) for group in groups for batch in batched(group, CHUNKS_PER_BATCH)]
