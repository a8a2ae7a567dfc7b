"""Choosing each layer's format and imatrix entry, so that errors surface before any job starts."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from nq.blocks.catalog import FORMATS
from nq.blocks.format import Format
from nq.blocks.int8 import Int8
from nq.core.validation import as_format
from nq.stats.column_weights import check_imatrix
from nq.stats.imatrix import Imatrix

Shapes = Mapping[str, tuple[int, ...]]
Formats = dict[str, Format | Int8 | None]
FALLBACKS = {"q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0", "q8_k": "q8_0", "nvfp4": "mxfp4"}


def get_fallback_format(format: Format, column_count: int) -> Format | None:
    """llama.cpp's substitute for `format` where its block size does not divide `column_count`.

    None if the substitute's block size does not divide it either.
    """
    name = FALLBACKS.get(format.name, "iq4_nl" if format.name.startswith("iq") else "q4_0")
    return None if column_count % FORMATS[name].block_size else FORMATS[name]


def choose_formats(
    shapes: Shapes, requested_format: Any
) -> tuple[Formats, dict[str, str | None], list[str]]:
    """Return each layer's format, the names of the fallback formats by layer, and any warning."""
    formats: Formats = {}
    fallbacks, descriptions = {}, []
    for name, shape in shapes.items():
        requested = requested_format(name) if callable(requested_format) else requested_format
        formats[name] = format = None if requested is None else as_format(requested)
        if isinstance(format, Format) and shape[-1] % format.block_size:
            formats[name] = fallback = get_fallback_format(format, shape[-1])
            fallbacks[name] = fallback.name if fallback else None
            new_name = fallbacks[name] or "no change"
            descriptions.append(f"{name!r} ({shape[-1]} wide) from {format.name} to {new_name}")
    warning = f"blocks do not fit these layers, which fall back: {', '.join(descriptions)}"
    return formats, fallbacks, [warning] if descriptions else []


def format_tensor_names(names: Iterable[str]) -> str:
    """Join `names`, with consecutive block indices as a range: 'blk.0-23.ffn_up.weight'."""
    block_indices, labels = defaultdict(list), []
    for name in names:
        if match := re.fullmatch(r"(.*?\.)(0|[1-9][0-9]{0,8})(\..*)", name):
            block_indices[match[1], match[3]].append(int(match[2]))
        else:
            labels.append(name)
    for (prefix, suffix), indices in block_indices.items():
        for _, group in itertools.groupby(enumerate(sorted(indices)), lambda x: x[1] - x[0]):
            first, *rest = (index for _, index in group)
            labels.append(
                f"{prefix}{first}-{rest[-1]}{suffix}" if rest else f"{prefix}{first}{suffix}"
            )
    return ", ".join(map(repr, labels))


def match_imatrices(
    shapes: Shapes, formats: Formats, imatrix: Mapping[str, Any] | None
) -> tuple[dict[str, Any], list[str]]:
    """Return each layer's imatrix values, and a warning if some layers have no entry.

    An entry's key is `name` or `name.weight`. Wrong sizes, or no match at all, raise `ValueError`.
    """
    if imatrix is None:
        return {}, []
    if not isinstance(imatrix, Mapping):
        raise TypeError("imatrix must map the names of layers to their entries")
    entries, missing_names, names_by_error = {}, [], defaultdict(list)
    for name in (name for name, format in formats.items() if isinstance(format, Format)):
        entry = imatrix.get(name, imatrix.get(f"{name}.weight"))
        if entry is None or (isinstance(entry, Imatrix) and not np.count_nonzero(entry.rows)):
            missing_names.append(name)
            continue
        try:
            entries[name] = check_imatrix(entry, shapes[name])
        except ValueError as error:
            names_by_error[str(error)].append(name)
    warnings = []
    if missing_names:
        warnings.append(f"the imatrix has no entry for {format_tensor_names(missing_names)}")
    if names_by_error:
        errors = [f"{format_tensor_names(names)}: {text}" for text, names in names_by_error.items()]
        raise ValueError("the imatrix does not match these layers: " + "; ".join(errors + warnings))
    if missing_names and not entries:
        examples = f"it has names like {list(imatrix)[:3]}, not {missing_names[:3]}"
        raise ValueError(f"the imatrix has no entry for any layer: {examples}")
    return entries, warnings
