"""`quantize_model`: plan the tensor types, calibrate if necessary, and write a GGUF file."""

from __future__ import annotations

import math
import numbers
import os
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from nq.io.locking import lock_output
from nq.io.paths import as_path
from nq.io.saving import check_output_name
from nq.io.source_guard import guard_files, poll_guarded_files
from nq.io.writing import check_target
from nq.models.calibration.resume_cache import remove_resume_data
from nq.models.calibration.smoothing import reserve_scales
from nq.models.conversion.model_loader import ModelSource
from nq.models.inference.decoder import Decoder
from nq.models.inference.progress import ProgressCallback
from nq.models.planning.knapsack import Budget, parse_size, select_nominal_recipe
from nq.models.planning.quantization_plan import Plan
from nq.models.planning.type_selection import ImatrixSource, plan_model


def quantize_model(
    model: ModelSource,
    output: str | os.PathLike[str] | None,
    recipe: str | None = None,
    *,
    effort: str = "fast",
    size: int | str | None = None,
    bpw: float | None = None,
    imatrix: ImatrixSource = None,
    calibration: Sequence[str] | None = None,
    chunks: int | None = None,
    rescale: bool = True,
    tensor_types: Mapping[str, str] | None = None,
    pre_tokenizer: str | None = None,
    overwrite: bool = False,
    on_plan: Callable[[Plan], None] | None = None,
    calibration_progress: ProgressCallback = None,
    progress: ProgressCallback = None,
    **plan_options: Any,
) -> Plan:
    """Quantize `model`, write it to the GGUF file `output`, and return the `Plan`.

    `model` is anything that `open_model` accepts. If `output` is None, nothing is written.
    `recipe` is one of llama-quantize's, by default "q4_k_m". Alternatively, `size` (bytes, or text
    such as "900MB") or `bpw` (bits per weight) is a budget, within which the types are chosen by
    their estimated KL divergence.

    `effort="fast"` quantizes each tensor independently, weighted by any `imatrix`. `effort="best"`
    uses smoothing, layer-wise reconstruction and GPTQ error feedback; `rescale=False` disables the
    smoothing, so that the source's LoRA adapters still apply. `calibration` is a list of texts, of
    which at most `chunks` chunks of 512 tokens are used. Without it, the model generates any text
    that is needed.

    `tensor_types`, `pre_tokenizer` and `plan_options` are passed to `plan_model`. `on_plan` is
    called with the plan once the types are known. `calibration_progress` and `progress` are called
    with the completed and the total work of calibration and of quantization.
    """
    _check_options(recipe, effort, size, bpw, imatrix, calibration, plan_options.get("pure"))
    is_best_effort, has_budget = effort == "best", size is not None or bpw is not None
    if output is not None:
        check_output_name(output := as_path(output), (".gguf",))
        inputs = [as_path(path) for path in (model, imatrix) if isinstance(path, str | os.PathLike)]
        check_target(output, overwrite, inputs)  # fail before any download
    plan_options["calibrated"] = calibration is not None or is_best_effort or has_budget

    def build_plan(
        types: Mapping[str, str], imatrix: ImatrixSource = imatrix, **options: Any
    ) -> Plan:
        name = "q4_k_m" if recipe is None else recipe
        name = select_nominal_recipe(types) if has_budget else name
        overrides = {**(tensor_types or {}), **{f"^{re.escape(k)}$": v for k, v in types.items()}}
        plan = plan_model(
            model, name, imatrix=imatrix, tensor_types=overrides, **plan_options, **options
        )
        if is_best_effort:  # no imatrix is used, so omit its keys
            plan.metadata = {k: v for k, v in plan.metadata.items() if ".imatrix." not in k}
        if is_best_effort and rescale:  # a dry run of a recipe may have no weights to read
            with guard_files(plan.model.files):
                reserve_scales(plan, read_weights=output is not None or has_budget)
        if plan_options["calibrated"] and calibration is None:
            plan.notes.append("with no text given, the model generates its own calibration data")
        return plan

    with ExitStack() as stack:
        if output is not None:
            stack.enter_context(lock_output(output))  # the lock also covers the resume directory
        plan = build_plan({}, pre_tokenizer=pre_tokenizer)
        model, budget = plan.model, Budget(build_plan, size, bpw) if has_budget else None
        if plan.tensors_needing_imatrix and not plan_options["calibrated"]:
            _check_runnable(plan)
            plan_options["calibrated"] = True
            plan = build_plan({})
        if chunks is not None and not plan_options["calibrated"]:
            raise ValueError(f"chunks ({chunks}) applies only to calibration texts")

        stack.enter_context(guard_files(model.files))
        calibration_progress = _add_source_check(calibration_progress)
        types: dict[str, str] = {}
        if budget or (output and plan_options["calibrated"]):
            from nq.models.calibration.pipeline import CalibrationPipeline

            cache_path = output or Path(stack.enter_context(tempfile.TemporaryDirectory()), "plan")
            pipeline = CalibrationPipeline(
                model,
                calibration,
                chunks,
                is_best_effort,
                cache_path,
                calibration_progress,
                rescale,
            )
            stack.enter_context(pipeline.resume_cache)
            if budget:
                types = budget.choose_types(pipeline.estimate_losses(budget.candidates))
                plan = build_plan(types)
        if output is None:
            return plan
        # The best effort also stores each quantized tensor in the resume cache.
        uncached_size = max(plan.size - pipeline.resume_cache.nbytes, 0) if is_best_effort else 0
        check_target(output, overwrite, size=plan.size + uncached_size)
        if on_plan:
            on_plan(plan)
        if is_best_effort:
            candidates = budget.candidates if budget else {}
            pipeline.quantize_tensors(plan, candidates, progress).write(output, overwrite=overwrite)
            return plan
        if plan_options["calibrated"] and imatrix is None:
            plan = build_plan(types, pipeline.collect_imatrices())
        plan.write(output, overwrite=overwrite, progress=progress)
        remove_resume_data(output)  # from an interrupted best-effort run
        return plan


def _add_source_check(progress: ProgressCallback) -> ProgressCallback:
    """Wrap `progress`, so that calibration stops early if the source is modified."""

    def check_and_report(completed: float, total: float) -> None:
        if progress:
            progress(completed, total)
        poll_guarded_files()

    return check_and_report


def _check_runnable(plan: Plan) -> None:
    """Raise ValueError if the model cannot be run to collect the imatrix that `plan` needs."""
    try:
        Decoder(plan.model)
    except ValueError as error:
        name = plan.tensors_needing_imatrix[0]
        raise ValueError(
            f"{name!r} would be {plan.tensors[name].type}, so pass --imatrix: {error}"
        ) from None


def _check_options(
    recipe: str | None,
    effort: str,
    size: int | str | None,
    bpw: float | None,
    imatrix: ImatrixSource,
    calibration: Sequence[str] | None,
    pure: bool | None,
) -> None:
    if effort not in ("fast", "best"):
        raise ValueError(f"effort must be 'fast' or 'best', not {effort!r}")
    if calibration is not None and imatrix is not None:
        raise ValueError("give an imatrix or calibration texts, not both")
    if effort == "best" and imatrix is not None:
        raise ValueError(
            "effort 'best' needs more than an imatrix holds: give calibration texts, or neither"
        )
    if (recipe is not None or bool(pure)) + (size is not None) + (bpw is not None) > 1:
        raise ValueError("give only one of a recipe (pure or not), a size and bits per weight")
    if size is not None:
        parse_size(size)
    if not isinstance(bpw, numbers.Real | None):
        raise TypeError(f"bits per weight must be a number, not {type(bpw).__name__}")
    if bpw is not None and not 0 < bpw < math.inf:
        raise ValueError(f"bits per weight must be a positive number, not {bpw}")
