"""Converts a Hugging Face checkpoint's tensors to GGUF's names and llama.cpp's row order.

Conversion is lazy: `Checkpoint.convert` validates names, shapes and dtypes, and the values of a
`ConvertedTensor` are permuted and dequantized from FP8 when they are read.
"""

from __future__ import annotations

import os
import re
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nq.blocks.arithmetic import divide_up
from nq.core.row_chunks import COPY_ELEMENTS, split_array
from nq.core.validation import FLOAT_DTYPE_NAMES
from nq.io.loading import load
from nq.io.reading import wrap_format_errors
from nq.io.tensors import TensorSource, add_unique
from nq.io.weights import Weights
from nq.models.conversion.compatibility import ConvertedWeights, escape_model_name
from nq.models.conversion.config import Config, read_settings
from nq.models.conversion.vocabulary import convert_vocabulary
from nq.models.conversion.weight_files import check_no_lora_tensors, find_weight_file

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
# `gguf.get_tensor_name_map` maps the other way, and accepts the names of every architecture.
CHECKPOINT_MODULES = {
    "attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm",
    "attn_q": "self_attn.q_proj", "attn_k": "self_attn.k_proj", "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_gate": "mlp.gate_proj", "ffn_up": "mlp.up_proj", "ffn_down": "mlp.down_proj",
}  # fmt: skip
FP8_DTYPES = "float8_e4m3fn", "float8_e5m2"
FP8_SCALE_DTYPE = "float8_e8m0fnu"
# Tensors that conversion skips: cached RoPE frequencies, and activation scales.
IGNORED_TENSOR = re.compile(r"rotary_emb\.inv_freq$|\.(input|(prob_)?output|[qkv]|kv)_scale(_ub)?$")
# Modules that torch.compile, FSDP and activation checkpointing insert at any depth.
WRAPPER_MODULE = re.compile(r"\b_(orig_mod|fsdp_wrapped_module|checkpoint_wrapped_module)\.")
FIRST_NORM = "layers.0.input_layernorm.weight"
DEFAULT_SCALE_BLOCK = 128, 128
# Raised by lookups in tokenizer files of an unexpected structure. They have no published schema.
JSON_STRUCTURE_ERRORS = AttributeError, LookupError, OverflowError, TypeError


@dataclass(frozen=True)
class ConvertedTensor:
    """A `TensorSource` that converts rows of the checkpoint tensor `source` on each read."""

    source: np.ndarray
    row_order: np.ndarray | None = None  # the index in `source` of each output row
    scales: np.ndarray | None = None  # FP8 scales, one for each tile of `tile_shape`
    tile_shape: tuple[int, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape

    @property
    def tensor_type(self) -> str:
        keeps_dtype = self.source.ndim > 1 and self.scales is None
        return self.source.dtype.name if keeps_dtype else "float32"

    @property
    def stored_dtype(self) -> str:
        """The dtype in the checkpoint, whereas `tensor_type` is that of the converted values."""
        return self.source.dtype.name

    def open(self) -> np.ndarray:
        return self._convert_rows(slice(None))

    def read_rows(self, start: int, stop: int) -> np.ndarray:
        return self._convert_rows(slice(start, stop)) if self.source.ndim > 1 else self.open()[None]

    def _convert_rows(self, rows: slice) -> np.ndarray:
        row_indices = rows if self.row_order is None else self.row_order[rows]
        values = self.source[row_indices].astype(self.tensor_type, copy=False)
        if self.scales is not None:
            (row_count, column_count), (tile_height, tile_width) = self.shape, self.tile_shape
            scales = self.scales[np.arange(row_count)[row_indices] // tile_height]
            values *= scales.repeat(min(tile_width, column_count), axis=1)[:, :column_count]
        return values


class Checkpoint:
    """A checkpoint directory. The constructor reads and validates everything but the weights."""

    def __init__(self, directory: Path, pre_tokenizer: str | None = None) -> None:
        self.directory, settings = directory, read_settings(directory / "config.json")
        with wrap_format_errors(directory / "config.json"):
            self.config = config = Config(settings)
            self._derived_tensors: dict[str, TensorSource] = {}
            if config.rope_type == "llama3":
                divisors = config.compute_rope_divisors()
                self._derived_tensors["rope_freqs.weight"] = ConvertedTensor(divisors)
        with wrap_format_errors(f"the tokenizer in {directory}"):
            try:
                vocabulary = convert_vocabulary(directory, config, pre_tokenizer)
            except JSON_STRUCTURE_ERRORS as error:
                message = f"an entry is missing or of the wrong type ({error!r})"
                raise ValueError(message) from error
        name = _get_model_name(directory)
        name = name if vocabulary.strips_whitespace else escape_model_name(name)
        self.metadata = config.metadata | {"general.name": name} | vocabulary.metadata
        self.notes = vocabulary.notes

    def load_weights(self, file: Path | None = None) -> ConvertedWeights:
        """Load and convert `file`, a shard or an index; by default, the directory's weights."""
        return self.convert(load(file or find_weight_file(self.directory)))

    def convert(self, stored: Mapping[str, Any]) -> ConvertedWeights:
        """Validate the `stored` tensors against the config, and wrap them under GGUF's names."""
        sources = dict(self._derived_tensors)
        with wrap_format_errors(self.directory):
            check_no_lora_tensors(stored)
            names = [name for name in stored if not IGNORED_TENSOR.search(name)]
            remaining = _strip_prefixes({name: stored[name] for name in names})
            self._check_dtypes(remaining)
            if self.config.tied:
                _tie_embeddings(remaining)
            for gguf_name, checkpoint_name, shape in self._list_expected_tensors():
                is_tied_head = checkpoint_name == HEAD and self.config.tied
                if checkpoint_name in remaining:
                    sources[gguf_name] = self._convert_tensor(
                        gguf_name, checkpoint_name, shape, remaining
                    )
                elif not (checkpoint_name.endswith(".bias") or is_tied_head):
                    raise ValueError(f"the tensor {checkpoint_name!r} is missing")
            if remaining:
                raise ValueError(f"the tensor {min(remaining)!r} is not part of this architecture")
        files = stored.files if isinstance(stored, Weights) else ()
        weights = ConvertedWeights(
            sources, self.metadata, cache=weakref.WeakValueDictionary(), files=files
        )
        weights.notes = tuple(self.notes)
        return weights

    def _check_dtypes(self, tensors: Mapping[str, Any]) -> None:
        for name, tensor in tensors.items():
            dtypes = [*FLOAT_DTYPE_NAMES, *FP8_DTYPES]
            dtypes += [] if name.endswith(".weight") else [FP8_SCALE_DTYPE]
            if not isinstance(tensor, np.ndarray) or tensor.dtype.name not in dtypes:
                raise ValueError(
                    f"{name!r} does not hold floats: the weights are quantized already "
                    f"({self.config.quantization_method}), and of those nq reads only FP8; "
                    "start from the original checkpoint"
                )

    def _list_expected_tensors(self) -> Iterator[tuple[str, str, tuple[int, ...]]]:
        """Yield each tensor's GGUF name, checkpoint name and shape."""
        hyperparameters, biased = self.config.hyperparameters, self.config.family.biased
        embedding_shape = self.config.vocabulary_size, hyperparameters.hidden_size
        yield "token_embd.weight", EMBEDDING, embedding_shape
        for index in range(hyperparameters.block_count):
            for part, shape in hyperparameters.block_shapes.items():
                gguf_name = f"blk.{index}.{part}"
                checkpoint_name = f"model.layers.{index}.{CHECKPOINT_MODULES[part]}"
                yield f"{gguf_name}.weight", f"{checkpoint_name}.weight", shape
                if part in biased:
                    yield f"{gguf_name}.bias", f"{checkpoint_name}.bias", shape[:1]
        yield "output_norm.weight", "model.norm.weight", (hyperparameters.hidden_size,)
        yield "output.weight", HEAD, embedding_shape

    def _convert_tensor(
        self,
        gguf_name: str,
        checkpoint_name: str,
        shape: tuple[int, ...],
        remaining: dict[str, Any],
    ) -> ConvertedTensor:
        """Pop the tensor and any FP8 scales from `remaining`, and wrap them."""
        source, row_order = remaining.pop(checkpoint_name), None
        if source.shape != shape:
            raise ValueError(
                f"{checkpoint_name!r} has shape {source.shape}, but config.json says {shape}"
            )
        if self.config.family.architecture == "llama" and re.search(r"\.attn_[qk]\.", gguf_name):
            # RoPE pairs rows j and j + head_size / 2 in transformers, but 2j and 2j + 1 in GGUF.
            halves = np.arange(shape[0]).reshape(-1, 2, self.config.hyperparameters.head_size // 2)
            row_order = halves.swapaxes(1, 2).ravel()
        if source.dtype.name in FLOAT_DTYPE_NAMES:
            return ConvertedTensor(source, row_order)
        scales = remaining.pop(f"{checkpoint_name}_scale_inv", None)
        scales = remaining.pop(f"{checkpoint_name}_scale", None) if scales is None else scales
        if scales is None or len(shape) != 2:
            raise ValueError(
                f"{checkpoint_name!r} is FP8, but has no weight_scale or weight_scale_inv"
            )
        scales = scales.astype(np.float32).reshape(len(scales) if scales.ndim else 1, -1)
        tiles = [shape, (1, shape[1]), self.config.scale_block_shape or DEFAULT_SCALE_BLOCK]
        if not self.config.scale_block_shape and scales.size:
            implied = tuple(n // count for n, count in zip(shape, scales.shape, strict=True))
            tiles += [implied] if all(length.bit_count() == 1 for length in implied) else []
        for tile in tiles:
            if scales.shape == (divide_up(shape[0], tile[0]), divide_up(shape[1], tile[1])):
                return ConvertedTensor(source, row_order, scales, tile)
        raise ValueError(
            f"scales of shape {scales.shape} do not fit {checkpoint_name!r}, of shape {shape}"
        )


def _strip_prefixes(tensors: dict[str, Any]) -> dict[str, Any]:
    """Rename tensors as in a `ForCausalLM` model, whatever wrapped it when it was saved."""
    names = {name: WRAPPER_MODULE.sub("", name) for name in tensors}
    prefixes = [k.removesuffix(FIRST_NORM) for k in names.values() if k.endswith(FIRST_NORM)]
    if len(prefixes) > 1:
        raise ValueError(f"it holds several models, under the prefixes {sorted(prefixes)}")
    prefix = prefixes[0] if prefixes else "model."
    renamed: dict[str, Any] = {}
    for stored_name, name in names.items():
        if ".lm_head." in f".{name}":
            name = name[name.rindex("lm_head.") :]
        elif name.startswith(prefix):
            name = f"model.{name.removeprefix(prefix)}"
        add_unique(renamed, name, tensors[stored_name])
    return renamed


def _tie_embeddings(tensors: dict[str, Any]) -> None:
    """Keep tied embeddings only under EMBEDDING. A HEAD with different values is kept too."""
    if HEAD not in tensors:
        return
    embedding, head = tensors.setdefault(EMBEDDING, tensors[HEAD]), tensors[HEAD]
    if embedding.ndim != 2 or embedding.shape != head.shape:
        return
    parts = (split_array(tensor, COPY_ELEMENTS) for tensor in (embedding, head))
    if all(a.tobytes() == b.tobytes() for a, b in zip(*parts, strict=True)):
        del tensors[HEAD]


def _get_model_name(directory: Path) -> str:
    directory = directory.resolve()
    is_cached = directory.parent.name == "snapshots"  # in models--OWNER--NAME/snapshots/COMMIT
    name = directory.parents[1].name.rpartition("--")[2] if is_cached else directory.name
    return os.fsencode(name).decode(errors="replace")  # GGUF's strings are UTF-8
