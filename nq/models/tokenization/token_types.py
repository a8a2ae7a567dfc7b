"""GGUF's token types, and the roles that llama.cpp gives to tokens because of their text."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

# The values of `gguf.TokenType`, repeated because importing gguf would slow every command's start.
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece's escape for " "
KEY_PREFIX = "tokenizer.ggml."
_BAR = "\N{FULLWIDTH VERTICAL LINE}"

END_OF_GENERATION_TOKENS = (
    "</s>", "<eos>", "[EOS]", "<EOT>", "_<EOT>", "[EOT]", "[e~[", "<turn|>", "<end_of_turn>",
    "<end_of_utterance>", "<|end|>", "<|endoftext|>", "<|end_of_text|>", "<|eot|>", "<|eot_id|>",
    "<|eom_id|>", "<|im_end|>", "<|ifm|im_end|>", "<|return|>", "<|call|>", "<|calls|>",
    "<|flush|>", "<|tool_response>", f"<{_BAR}end▁of▁sentence{_BAR}>",
)  # fmt: skip
# For fill-in-the-middle: a role that the metadata does not assign goes to one of these tokens.
INFILL_TOKENS = {
    "fim_pre": (
        "<PRE>", "▁<PRE>", "<fim-prefix>", "<fim_prefix>", "<|fim_prefix|>", "<|code_prefix|>",
        "<|prefix|>", "<|plamo:fim_prefix|>", f"<{_BAR}fim▁begin{_BAR}>",
    ),
    "fim_suf": (
        "<SUF>", "▁<SUF>", "<fim-suffix>", "<fim_suffix>", "<|fim_suffix|>", "<|code_suffix|>",
        "<|suffix|>", "<|plamo:fim_suffix|>", f"<{_BAR}fim▁hole{_BAR}>",
    ),
    "fim_mid": (
        "<MID>", "▁<MID>", "<fim-middle>", "<fim_middle>", "<|fim_middle|>", "<|code_middle|>",
        "<|middle|>", "<|plamo:fim_middle|>", f"<{_BAR}fim▁end{_BAR}>",
    ),
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>", "<|plamo:file_separator|>"),
}  # fmt: skip
STOP_ROLES = "eos", "eot", "eom", "fim_sep", "fim_rep", "fim_pad"
HARMONY_MARKERS = "<|start|>", "<|channel|>", "<|message|>", "<|constrain|>"


class Token(NamedTuple):
    text: str
    type: int = NORMAL
    score: float = 0  # SentencePiece applies the merge with the highest score first


class TokenRoles:
    """The roles that llama.cpp derives from `vocabulary` (text to id) and `tokenizer.ggml` keys.

    `ids` maps roles to tokens, `stops` end generation, and `types` override `token_type`.
    """

    def __init__(self, vocabulary: Mapping[str, int], keys: Mapping[str, Any]) -> None:
        token_count, suffix = len(keys["tokens"]), "_token_id"
        explicit = {k.removesuffix(suffix): int(v) for k, v in keys.items() if k.endswith(suffix)}
        self.ids = {role: index for role, index in explicit.items() if 0 <= index < token_count}
        self.stops = {vocabulary[text] for text in END_OF_GENERATION_TOKENS if text in vocabulary}
        self.types = dict.fromkeys(self.stops, CONTROL)
        for role, texts in INFILL_TOKENS.items():
            if role not in self.ids and (matches := [t for t in texts if t in vocabulary]):
                self.ids[role] = vocabulary[matches[0]]
                self.types[self.ids[role]] = CONTROL
        self.stops |= {self.ids[role] for role in STOP_ROLES if role in self.ids}
        self.types |= {vocabulary[t]: USER_DEFINED for t in HARMONY_MARKERS if t in vocabulary}

        def contains_any(*texts: str) -> bool:
            return any(text in vocabulary for text in texts)

        # Two model families emit `<|end|>` or `</s>` inside a turn, so it must not stop them.
        exceptions = {}
        if contains_any("<|call|>", "<|calls|>") and contains_any("<|return|>", "<|flush|>"):
            exceptions["<|end|>"] = USER_DEFINED
        if contains_any("<|tool_response>", "<|plamo:eos|>", '<rfl:parameter name="'):
            exceptions["</s>"] = NORMAL
        for text in exceptions.keys() & vocabulary.keys():
            self.stops.discard(vocabulary[text])
            self.types[vocabulary[text]] = exceptions[text]


def get_tokenizer_keys(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `tokenizer.ggml` entries of `metadata`, without that prefix."""
    return {k.removeprefix(KEY_PREFIX): v for k, v in metadata.items() if k.startswith(KEY_PREFIX)}
