"""Classifying tensors by name and shape, in a model of unknown architecture."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from enum import StrEnum

from nq.core.validation import FLOAT_DTYPE_NAMES
from nq.io.tensors import TensorSource

MIN_BLOCK_SIZE = 32
# These are searched for in the last component of a name.
STANDARD_WEIGHT_NAME = re.compile(r"weight|kernel")
WEIGHT_NAME = re.compile(r"weight|kernel|embedding|proj|^w(\d*$|_)")
BUFFER_NAME = re.compile(
    r"bias|mask|causal|^tri[lu]|^running_|freq|(^|_)(cos|sin|pe|scales?|zeros?)(_|$)"
    r"|^(a_log|weight_g|fb|mel_filters)$|_tokens?$"
)
# These are searched for in the whole name.
BUFFER_PATH = re.compile(
    r"norm\d*[./]\w+$|\bwpe\b|pos(ition(al)?)?_emb|embed_positions|relative_\w*bias"
)
CONVOLUTION_PATH = re.compile(r"conv|patch")
EMBEDDING_PATH = re.compile(r"emb[^./]*([./]\w+)?$|\bwte\b")


class TensorClass(StrEnum):
    """The values are shown in the summary."""

    WEIGHT = "weight"
    CONVOLUTION = "convolution"
    UNKNOWN_MATRIX = "matrix that is not named as a weight"
    BUFFER = "bias, mask, norm or table"
    VECTOR = "vector, scalar or empty"
    NON_FLOAT = "integer, boolean or complex"


def classify_tensors(sources: Mapping[str, TensorSource]) -> dict[str, TensorClass]:
    """Classify `sources`. WEIGHT_NAME is required only if a name matches STANDARD_WEIGHT_NAME."""
    has_standard_names = any(STANDARD_WEIGHT_NAME.search(_get_leaf(name)) for name in sources)
    return {
        name: _classify_tensor(name, source, has_standard_names) for name, source in sources.items()
    }


def _classify_tensor(name: str, source: TensorSource, has_standard_names: bool) -> TensorClass:
    shape, path, leaf = source.shape, name.lower(), _get_leaf(name)
    if isinstance(source.tensor_type, str) and source.tensor_type not in FLOAT_DTYPE_NAMES:
        return TensorClass.NON_FLOAT
    if 0 in shape or math.prod(shape) == max(shape, default=1):
        return TensorClass.VECTOR
    if BUFFER_NAME.search(leaf) or BUFFER_PATH.search(path):
        return TensorClass.BUFFER
    if has_standard_names and not WEIGHT_NAME.search(leaf):
        return TensorClass.UNKNOWN_MATRIX
    if len(shape) > 2 and (shape[-1] < MIN_BLOCK_SIZE or CONVOLUTION_PATH.search(path)):
        return TensorClass.CONVOLUTION
    return TensorClass.WEIGHT


def find_input_major_weights(
    sources: Mapping[str, TensorSource], weights: Iterable[str]
) -> set[str]:
    """Return the `weights` whose last two axes are (in, out), as in GPT-2's `Conv1D` and in Flax.

    A bias has the length of the output axis. A square weight that has a bias follows the
    non-square ones in the nearest module that encloses any.
    """
    input_major_names, square_names = set(), []
    layouts_by_module: defaultdict[str, set[bool]] = defaultdict(set)
    for name in weights:
        *leading, row_count, column_count = sources[name].shape
        bias = sources.get(_get_bias_name(name))
        if _get_leaf(name) == "kernel":
            input_major_names.add(name)
        elif bias is None or EMBEDDING_PATH.search(name.lower()):
            continue
        elif row_count == column_count:
            square_names.append(name)
        else:
            is_input_major = math.prod(bias.shape) == math.prod(leading) * column_count
            input_major_names |= {name} if is_input_major else set()
            for module in _list_enclosing_modules(name):
                layouts_by_module[module].add(is_input_major)
    for name in square_names:
        layouts = filter(None, map(layouts_by_module.get, _list_enclosing_modules(name)))
        input_major_names |= {name} if next(layouts, None) == {True} else set()
    return input_major_names


def _get_leaf(name: str) -> str:
    return name.replace("/", ".").rpartition(".")[2].lower()


def _get_bias_name(name: str) -> str:
    module, dot, leaf = name.rpartition(".")
    return module + dot + (leaf.replace("weight", "bias") if "weight" in leaf else f"{leaf}_bias")


def _list_enclosing_modules(name: str) -> list[str]:
    """Return the four nearest modules, innermost first, and then "" for the whole model."""
    return [name.rsplit(".", depth)[0] for depth in range(1, 5)] + [""]
