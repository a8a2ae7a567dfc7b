"""`nq quantize`: quantize a model to a GGUF file, and print the chosen tensor types."""

from __future__ import annotations

import argparse
import math
import time
from collections import defaultdict

from nq import models
from nq.cli.display import console, format_shape, format_size, print_table, show_progress
from nq.io.reading import escape_control_characters
from nq.io.writing import check_target
from nq.models.conversion.checkpoint import ConvertedTensor
from nq.models.conversion.hub import fetch_checkpoint_headers, is_hub_name
from nq.models.planning.quantization_plan import Plan, PlannedTensor, get_type_name

FORWARDED_OPTIONS = (
    "imatrix", "pure", "output_tensor_type", "token_embedding_type", "allow_requantize", "strict",
    "pre_tokenizer", "effort", "size", "bpw", "chunks", "rescale", "transpose", "overwrite",
)  # fmt: skip


def run_command(options: argparse.Namespace) -> None:
    start = time.perf_counter()
    keyword_arguments = {name: getattr(options, name) for name in FORWARDED_OPTIONS}
    keyword_arguments["tensor_types"] = _parse_type_overrides(options.tensor_type)
    if not options.dry_run:
        if options.output is None:
            raise ValueError("name the output with -o, or pass --dry-run")
        # `quantize_model` receives the calibration texts, not their paths, so check these here.
        check_target(options.output, options.overwrite, options.calibration or ())
    model, has_budget = options.model, options.size is not None or options.bpw is not None
    if options.dry_run and not has_budget and is_hub_name(model):
        model = fetch_checkpoint_headers(model, keyword_arguments.pop("pre_tokenizer"))
    with (
        show_progress("Calibrating") as calibration_progress,
        show_progress("Quantizing") as quantization_progress,
    ):
        plan = models.quantize_model(
            model,
            None if options.dry_run else options.output,
            options.type,
            calibration=options.calibration and list(map(models.read_text, options.calibration)),
            on_plan=_print_type_summary,
            calibration_progress=calibration_progress,
            progress=quantization_progress,
            **keyword_arguments,
        )
    if options.dry_run:
        _print_dry_run(plan)
    else:
        _print_summary(plan, f"Wrote {options.output} in {time.perf_counter() - start:.1f} s")


def _parse_type_overrides(arguments: list[str]) -> dict[str, str]:
    overrides: dict[str, str] = {}
    for argument in arguments:
        pattern, _, tensor_type = argument.rpartition("=")
        if not pattern:
            raise ValueError(
                f"--tensor-type takes REGEX=TYPE, such as attn_v=q8_0, not {argument!r}"
            )
        overrides.setdefault(pattern, tensor_type)
    return overrides


def _print_dry_run(plan: Plan) -> None:
    rows = []
    for name, tensor in plan.tensors.items():
        source = tensor.source
        source_type = (
            source.stored_dtype if isinstance(source, ConvertedTensor) else source.tensor_type
        )
        shape, size = format_shape(tensor.shape), format_size(tensor.nbytes)
        replaced_type = "" if tensor.wanted == tensor.type else tensor.wanted
        rows.append((name, shape, get_type_name(source_type), tensor.type, size, replaced_type))
    print_table(("tensor", "shape", "from", "type", "size", "in place of"), rows, "<><<><")
    console.out()
    _print_type_summary(plan)
    _print_summary(plan, f"Would write {plan.size:,} bytes")


def _print_type_summary(plan: Plan) -> None:
    groups = defaultdict(list)
    for tensor in plan.tensors.values():
        groups[tensor.type, tensor.wanted, tensor.reason].append(tensor)
    rows, weight_count = [], plan.weight_count
    for (tensor_type, _, _), tensors in sorted(groups.items()):
        fraction = sum(math.prod(tensor.shape) for tensor in tensors) / weight_count
        size = format_size(sum(tensor.nbytes for tensor in tensors))
        rows.append((tensor_type, len(tensors), f"{fraction:.1%}", size, _explain_type(tensors)))
    print_table(("type", "tensors", "weights", "size", "note"), rows, "<>>><")


def _explain_type(tensors: list[PlannedTensor]) -> str:
    """Explain why `tensors`, which share their types and reason, lack the requested type."""
    first = tensors[0]
    if first.wanted == first.type:
        return first.reason and f"not quantized: {first.reason}"
    if first.reason:
        return f"in place of {first.wanted}: {first.reason}"
    widths = ", ".join(map(str, sorted({tensor.shape[-1] for tensor in tensors})))
    return f"in place of {first.wanted}, which does not fit a width of {widths}"


def _print_summary(plan: Plan, heading: str) -> None:
    for note in plan.notes:
        console.out("Note:", escape_control_characters(note))
    console.out(
        f"{escape_control_characters(heading)}: {format_size(plan.size)}, "
        f"{plan.bits_per_weight:.2f} bits per weight, "
        f"{len(plan.fallbacks)} of {len(plan.tensors)} tensors in a fallback type"
    )
