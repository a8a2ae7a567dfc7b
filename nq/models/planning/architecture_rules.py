"""The exceptions to the recipes that llama-quantize makes for single architectures."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

GetSetting = Callable[[str, int], int]
"""Returns the integer metadata value `ARCHITECTURE.key`, given the key and a default."""


def _get_block_count(get_setting: GetSetting) -> int:
    return get_setting("block_count", 0)


class ArchitectureRules(NamedTuple):
    """Patterns are regular expressions, searched for in tensor names."""

    unquantized: tuple[str, ...] = ()  # keep their type; llama.cpp may abort on any other
    q8_0: tuple[str, ...] = ()  # are Q8_0 under every quantized recipe
    # The layer count that recipes use, which includes the layers that llama.cpp adds on loading.
    count_layers: Callable[[GetSetting], int] = _get_block_count
    is_70b: Callable[[GetSetting], bool] = lambda get_setting: False  # more bits for attn_v
    conditions: frozenset[str] = frozenset()  # added to those that recipe rules test


def _count_inkling2_loop_layers(get_setting: GetSetting) -> int:
    loop_length = get_setting("loop.end", 0) - get_setting("loop.start", 0)
    return _get_block_count(get_setting) + (get_setting("loop.count", 1) - 1) * loop_length


def _has_80_blocks(get_setting: GetSetting) -> bool:
    return _get_block_count(get_setting) == 80


def _is_llama_70b(get_setting: GetSetting) -> bool:
    """The 65B model has 80 blocks too, but no grouped-query attention."""
    head_count = get_setting("attention.head_count", 0)
    is_grouped = get_setting("attention.head_count_kv", head_count) != head_count
    return _has_80_blocks(get_setting) and is_grouped


_INDEXER = r"indexer\.(attn_q_b|attn_k|proj)"
_INKLING2 = r"(_conv|_clip|_res_query|attn_rel_bias)\.weight", r"\.loop_"

ARCHITECTURE_RULES = {
    "deci": ArchitectureRules(is_70b=_has_80_blocks),
    "falcon": ArchitectureRules(conditions=frozenset({"falcon"})),
    "glm5-next": ArchitectureRules(
        unquantized=(
            "hc_",
            _INDEXER,
            "indexer_compressor_(gate|ape)",
            r"ssm_([fg]_[ab]|beta)\.weight",
            r"attn_(kv_a_mqa|[kv]_b)\.weight",
        ),
        q8_0=("attn_q_[ab]", r"nextn\.eh_proj"),
    ),
    "graniteswitch": ArchitectureRules(count_layers=lambda get: _get_block_count(get) + 1),
    "inkling2": ArchitectureRules(unquantized=_INKLING2),
    "inkling2_loop": ArchitectureRules(_INKLING2, count_layers=_count_inkling2_loop_layers),
    "jais2": ArchitectureRules(is_70b=lambda get: _get_block_count(get) == 68),
    "kimi-k31": ArchitectureRules(unquantized=(_INDEXER,)),
    "limite": ArchitectureRules(unquantized=(r"attn_(ve_)?gate\.weight", "mudd_")),
    "llama": ArchitectureRules(is_70b=_is_llama_70b),
    "llama-embed": ArchitectureRules(is_70b=_is_llama_70b),
    "metis16": ArchitectureRules(
        unquantized=("^(depth_mem|cont)_", "stream_embd", "attn_pass_lora", "ffn_exp_embd", "hc_")
    ),
    "muse-spark": ArchitectureRules(q8_0=("ffn_latent", r"attn_gate\.weight")),
    "nanbeige": ArchitectureRules(
        count_layers=lambda get: _get_block_count(get) * get("num_loops", 1)
    ),
    "olmo": ArchitectureRules(is_70b=_has_80_blocks),
    "qwen2": ArchitectureRules(is_70b=_has_80_blocks),
    "vllm-decision2": ArchitectureRules(unquantized=(r"^decision\.",)),
    "xing4_0": ArchitectureRules(unquantized=("hc_",)),
    "zaya1": ArchitectureRules(unquantized=("ffn_router_", "cca_conv_grp")),
}


def get_architecture_rules(architecture: object) -> ArchitectureRules:
    return ARCHITECTURE_RULES.get(str(architecture), ArchitectureRules())
