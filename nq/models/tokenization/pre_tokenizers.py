"""Pre-tokenizers: how byte-level BPE splits text into words before it applies merges.

A GGUF file stores only a pre-tokenizer's name, in `tokenizer.ggml.pre`. The names are llama.cpp's.
"""

from __future__ import annotations

from typing import Any, NamedTuple


class PreTokenizer(NamedTuple):
    pattern: str  # a regular expression that matches each word
    splits_digits: bool = False  # isolate each digit before `pattern` is applied
    ignore_merges: bool = False  # a word that is in the vocabulary becomes one token directly


GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_SYMBOLS, _SPACES = r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = f"{_PREFIX}{_UPPER}*{_LOWER}+|{_PREFIX}{_UPPER}+{_LOWER}*"
_LLAMA3 = rf"{_WORDS}|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|{_SPACES}"

PRE_TOKENIZERS = {
    "gpt-2": PreTokenizer(GPT2),
    "smollm": PreTokenizer(GPT2, splits_digits=True),
    "qwen2": PreTokenizer(rf"{_WORDS}|\p{{N}}|{_SYMBOLS}[\r\n]*|{_SPACES}"),
    "llama-bpe": PreTokenizer(_LLAMA3, ignore_merges=True),
    "dbrx": PreTokenizer(_LLAMA3),
    "tekken": PreTokenizer(
        rf"{_CASED_WORDS}|\p{{N}}|{_SYMBOLS}[\r\n/]*|{_SPACES}", ignore_merges=True
    ),
}
PRE_TOKENIZER_ALIASES = {
    "llama3": "llama-bpe", "llama-v3": "llama-bpe", "falcon3": "llama-bpe", "smaug-bpe": "dbrx",
    "deepseek-r1-qwen": "qwen2", "pixtral": "tekken", "starcoder": "smollm", "refact": "smollm",
}  # fmt: skip


def identify_pre_tokenizer(steps: list[dict[str, Any]], ignore_merges: bool) -> str:
    """Return llama.cpp's name for the pre-tokenizer and normalizer `steps` of a tokenizer.json.

    llama.cpp's converter hashes the tokens of a test string. This compares the steps themselves,
    so the result does not depend on the vocabulary.
    """
    splits = []
    for step in steps:
        match step:
            case {"type": "NFC"}:  # llama.cpp skips normalization; most text is NFC already
                pass
            case {"type": "Digits", "individual_digits": True}:
                splits.append("digits")
            case {"type": "ByteLevel", "add_prefix_space": False}:
                splits += [GPT2] if step.get("use_regex", True) else []
            case {"type": "Split", "pattern": {"Regex": pattern}} if (
                step["behavior"], step.get("invert", False)
            ) in (("Isolated", False), ("Removed", True)):  # fmt: skip
                splits.append(pattern)
            case _:
                splits.append(step["type"])
    for name, candidate in PRE_TOKENIZERS.items():
        if (
            splits == ["digits"] * candidate.splits_digits + [candidate.pattern]
            and ignore_merges == candidate.ignore_merges
        ):
            return name
    raise ValueError(
        f"its pre-tokenizer is none of {', '.join(PRE_TOKENIZERS)}: its steps are {splits}. "
        "Pass llama.cpp's name for it with --pre-tokenizer"
    )
