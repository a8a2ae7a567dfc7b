"""Checks that llama.cpp can load and run a model, from its metadata, tensor names and shapes."""

from __future__ import annotations

import numbers
import re
from collections import Counter
from collections.abc import Container
from itertools import dropwhile
from typing import Any

from nq.io.tensors import Metadata
from nq.io.weights import Weights
from nq.models.architectures.hyperparameters import ARCHITECTURES, Dimensions
from nq.models.tokenization.token_types import get_tokenizer_keys

Shapes = dict[str, tuple[int, ...]]
MAX_BLOCK_COUNT = 512
UTF8_BYTES = *range(1, 0xC0), *range(0xC2, 0xF5)  # the bytes of UTF-8 text, except NUL
# If the model's name matches, llama.cpp strips whitespace after special tokens, and requires
# PHI3_TOKENS.
PHI3_NAME = re.compile(r"(phi)-?(3)", re.IGNORECASE)
PHI3_TOKENS = {"<unk>", "<s>", "</s>", "<|endoftext|>"}
QKV = "attn_q", "attn_k", "attn_v"
# Optional tensors whose shapes are not checked: scales, rope factors, and heads for other tasks.
AUXILIARY_TENSOR = re.compile(r"\.(input_|k_|v_)?scale$|^(rope_|cls\.|dense_2\.)|_shexp\.weight$")


class ConvertedWeights(Weights):
    """The `Weights` of a checkpoint, with GGUF's tensor names and metadata."""

    notes: tuple[str, ...] = ()  # warnings about the conversion, for the user


def check_source(weights: Weights) -> tuple[Metadata, list[str]]:
    """Raise ValueError if llama.cpp could not run a file made from `weights`.

    Returns the metadata that such a file must override, and notes for the user. A file with no
    tokenizer is not a language model by itself, and is not checked.
    """
    notes = list(weights.notes) if isinstance(weights, ConvertedWeights) else []
    keys, overrides = get_tokenizer_keys(weights.metadata), {}
    if "model" not in keys or "general.architecture" not in weights.metadata:
        return {}, notes
    tokens = keys.get("tokens", [])
    if not isinstance(tokens, list) or not all(isinstance(token, str) for token in tokens):
        raise ValueError("tokenizer.ggml.tokens must be a list of strings")
    check_unique_tokens(tokens)
    if str(weights.metadata["general.architecture"]) in ARCHITECTURES:
        _check_vocabulary(keys, tokens)
        _check_tensors(weights, len(tokens))
    name = str(weights.metadata.get("general.name"))
    if PHI3_NAME.search(name) and tokens and not PHI3_TOKENS.issubset(tokens):
        overrides["general.name"] = escape_model_name(name)
        notes.append(
            f"llama.cpp would treat {name!r} as Phi-3 and fail, so general.name is changed"
        )
    return overrides, notes


def escape_model_name(name: str) -> str:
    """Rewrite `name` so that it triggers none of llama.cpp's name-based tokenizer rules."""
    return re.sub(r"(?i)(modern)-(bert)", r"\1_\2", PHI3_NAME.sub(r"\1_\2", name))


def check_unique_tokens(tokens: list[str]) -> None:
    """Reject duplicates. llama.cpp truncates each token at NUL, and renames empty tokens."""
    counts = Counter(filter(None, (token.partition("\0")[0] for token in tokens)))
    for text, count in counts.most_common(1):
        if count > 1:
            raise ValueError(f"the token {text[:100]!r} has {count} ids, on which llama.cpp aborts")


def check_byte_pieces(tokens: Container[str]) -> None:
    """Raise ValueError unless the SentencePiece vocabulary `tokens` covers every UTF-8 byte."""
    for byte in UTF8_BYTES:
        if f"<0x{byte:02X}>" not in tokens and not (byte < 0x80 and chr(byte) in tokens):
            raise ValueError(
                f"the vocabulary lacks the byte piece <0x{byte:02X}> (it has no byte fallback), "
                "so llama.cpp would abort on any character that is not a token"
            )


def _check_vocabulary(keys: dict[str, Any], tokens: list[str]) -> None:
    required = {"llama": ["tokens"], "gpt2": ["tokens", "merges"]}.get(str(keys["model"]), [])
    if missing := [key for key in required if key not in keys]:
        raise ValueError(f"the model's metadata lacks tokenizer.ggml.{missing[0]}")
    for key in ("scores", "token_type"):
        if key in keys and not (hasattr(keys[key], "__len__") and len(keys[key]) >= len(tokens)):
            raise ValueError(f"tokenizer.ggml.{key} must have a value for all {len(tokens)} tokens")
    if str(keys["model"]) == "llama":
        check_byte_pieces(set(tokens))


def _check_tensors(weights: Weights, token_count: int) -> None:
    metadata, architecture = weights.metadata, weights.metadata["general.architecture"]
    per_block = "feed_forward_length", "attention.head_count", "attention.head_count_kv"
    if not all(isinstance(metadata.get(f"{architecture}.{k}", 0), numbers.Real) for k in per_block):
        return  # the dimensions differ between blocks
    dimensions = Dimensions(metadata)
    if dimensions.block_count > MAX_BLOCK_COUNT:
        raise ValueError(
            f"llama.cpp runs at most {MAX_BLOCK_COUNT} blocks, not {dimensions.block_count}"
        )
    shapes = {name: source.shape for name, source in weights.get_sources().items()}
    row_count = token_count or (shapes.get("token_embd.weight") or (0,))[0]
    required: Shapes = {
        "token_embd.weight": (row_count, dimensions.hidden_size),
        "output_norm.weight": (dimensions.hidden_size,),
    }
    optional: Shapes = {"output.weight": (row_count, dimensions.hidden_size)}
    optional |= {"output.bias": (row_count,)} if architecture == "qwen2" else {}
    expert_count = metadata.get(f"{architecture}.expert_count", 0) if architecture == "llama" else 0
    if not isinstance(expert_count, numbers.Integral):
        raise ValueError(f"{architecture}.expert_count must be an integer")
    for index in range(dimensions.block_count):
        is_fused = f"blk.{index}.attn_qkv.weight" in shapes
        block_shapes = _list_block_shapes(dimensions, int(expert_count), is_fused)
        for model_shapes, parts in zip((required, optional), block_shapes, strict=True):
            model_shapes |= {f"blk.{index}.{part}": shape for part, shape in parts.items()}
    if missing := [name for name in required if name not in shapes]:
        raise ValueError(f"the model lacks the tensor {missing[0]!r}, which llama.cpp requires")
    for name, shape in shapes.items():
        expected = required.get(name) or optional.get(name)
        if expected is None and not AUXILIARY_TENSOR.search(name):
            raise ValueError(f"llama.cpp refuses a {architecture} model with the tensor {name!r}")
        if expected is not None and _squeeze_shape(shape) != _squeeze_shape(expected):
            raise ValueError(f"{name!r} has shape {shape}, but llama.cpp requires {expected}")


def _list_block_shapes(
    dimensions: Dimensions, expert_count: int, is_fused: bool
) -> tuple[Shapes, Shapes]:
    """Return the shapes of a block's required tensors, and those of its optional tensors."""
    parts, optional = dimensions.block_shapes, {}
    biased = [part for part, shape in parts.items() if len(shape) == 2]
    for part in biased if dimensions.architecture == "llama" else QKV:
        optional[f"{part}.bias"] = parts[part][:1]
    if is_fused:
        parts["attn_qkv"] = sum(parts.pop(part)[0] for part in QKV), dimensions.hidden_size
        optional["attn_qkv.bias"] = parts["attn_qkv"][:1]
    if expert_count:
        for part in ("ffn_gate", "ffn_up", "ffn_down"):
            parts[f"{part}_exps"] = expert_count, *parts.pop(part)
        optional["ffn_gate_exps.weight"] = parts.pop("ffn_gate_exps")
        parts["ffn_gate_inp"] = expert_count, dimensions.hidden_size
    return {f"{part}.weight": shape for part, shape in parts.items()}, optional


def _squeeze_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Drop leading axes of length 1, which ggml ignores."""
    return tuple(dropwhile(lambda length: length == 1, shape))
