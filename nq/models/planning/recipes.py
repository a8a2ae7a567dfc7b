"""llama-quantize's recipes, such as Q4_K_M: the rules that assign a type to each tensor."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Set
from typing import Any

import numpy as np

from nq.blocks.catalog import FORMATS
from nq.io.reading import FileFormatError
from nq.layers.planning import Shapes
from nq.models.planning.architecture_rules import get_architecture_rules

EMBEDDING, OUTPUT = "token_embd.weight", "output.weight"
Q2_0_FILE_TYPE = 41  # missing from LlamaFileType in gguf 0.19
ROLE_PATTERNS = {
    "output": r"^output\.weight",
    "token_embd": r"^(per_layer_)?token_embd\.weight",
    "attn_v": r"attn_(v|qkv|qkv_gate|kv_b)\.weight",
    **{f"attn_{part}": rf"attn_{part}\.weight" for part in ("k", "q", "output")},
    **{f"ffn_{part}": f"ffn_{part}" for part in ("up", "gate", "down")},
}
# Norms, routers, and small tensors that llama.cpp does not use in quantized matrix products.
NEVER_QUANTIZED = re.compile(
    r"_norm\.weight|ffn_gate_(inp|tid2eid)\.weight|^(position_embd|token_types)\.|altup|laurel"
    r"|per_layer_model_proj|ssm_conv1d|shortconv\.conv|conv_dw|conv2d_spatial|^a\.conv1d\."
    r"|time_mix_(first|[wva][012]|g[12]|decay_w[12]|lerp_fused)\.|attn_rel_b\.|engram_gate"
    r"|indexer\.[kq]_proj|\.(position_embd|rel_pos|patch_embd|patch_merger)"
    r"|sam\.(pos_embd|neck\.|net_)|a\.rvq\.codebook|mm\.a\.code_embd|^a\.gen\.wav\.quant\."
)


class Recipe:
    """A base type, and rules by tensor role, such as "q5_k if first_eighth calibrated, q4_k".

    A rule matches if all the conditions after its "if" hold for the tensor. The first matching
    rule gives the type, and `base_type` is the default. `choose_types` defines the conditions.
    """

    def __init__(self, name: str, base_type: str, **rules: str) -> None:
        self.name, self.base_type = name, base_type
        self.rules = {"output": "q6_k", "attn_k": "", "attn_v": ""} | rules

    @property
    def file_type(self) -> int:
        """The value of `general.file_type`."""
        from gguf import LlamaFileType  # slow to import

        irregular_id = {"f32": LlamaFileType.ALL_F32, "q2_0": Q2_0_FILE_TYPE}.get(self.name)
        return int(
            LlamaFileType[f"MOSTLY_{self.name.upper()}"] if irregular_id is None else irregular_id
        )

    def choose_type(self, role: str, conditions: Set[str]) -> str:
        for rule in filter(None, self.rules.get(role, "").split(", ")):
            tensor_type, _, required_conditions = rule.partition(" if ")
            if conditions >= set(required_conditions.split()):
                return tensor_type
        return self.base_type


def _build_recipe(name: str, base_type: str, **rules: str) -> Recipe:
    """Add the shared rules: Q8_0 for Falcon's head, and for keys and values with 8 experts."""
    recipe = Recipe(name, base_type, **rules)
    recipe.rules["output"] = f"q8_0 if falcon, {recipe.rules['output']}"
    for role in ("attn_k", "attn_v"):
        recipe.rules[role] = f"q8_0 if has_8_experts, {recipe.rules[role]}"
    return recipe


def _build_low_bit_recipe(name: str, base_type: str, larger_type: str, attn_output: str) -> Recipe:
    return Recipe(
        name,
        base_type,
        output="q8_0 if falcon, q5_k",
        token_embd=larger_type,
        attn_k="q4_k if has_8_experts",
        attn_v=f"q4_k if has_gqa_4, q4_k if has_4_or_more_experts, {larger_type}",
        attn_output=f"q5_k if has_8_experts, {attn_output}",
        ffn_down=f"{larger_type} if first_eighth_by_ordinal",
    )


_EXPERTS_RULE = "q5_k if has_8_experts"
_IQ4_RULES = {
    "attn_v": "q5_k if has_gqa_4",
    "attn_output": _EXPERTS_RULE,
    "ffn_down": "q5_k if first_eighth uncalibrated",
}
# fmt: off
RECIPES = {recipe.name: recipe for recipe in (
    Recipe("f32", "f32", output=""),
    Recipe("f16", "f16", output=""),
    Recipe("bf16", "bf16", output=""),
    Recipe("q8_0", "q8_0", output=""),
    _build_recipe("q6_k", "q6_k"),
    _build_recipe("q5_1", "q5_1"),
    _build_recipe("q5_0", "q5_0", ffn_down="q5_1 if first_eighth calibrated"),
    _build_recipe(
        "q5_k_m", "q5_k", attn_v="q6_k if use_more_bits", ffn_down="q6_k if use_more_bits"),
    _build_recipe("q5_k_s", "q5_k"),
    _build_recipe("q4_1", "q4_1"),
    _build_recipe("q4_0", "q4_0", ffn_down="q4_1 if first_eighth calibrated"),
    _build_recipe(
        "q4_k_m", "q4_k", attn_v="q6_k if use_more_bits", attn_output=_EXPERTS_RULE,
        ffn_down="q6_k if falcon first_sixteenth, q5_k if falcon use_more_bits, "
        "q6_k if use_more_bits"),
    _build_recipe(
        "q4_k_s", "q4_k", attn_v="q5_k if first_four", attn_output=_EXPERTS_RULE,
        ffn_down="q4_k if falcon, q5_k if first_eighth"),
    _build_recipe("iq4_nl", "iq4_nl", **_IQ4_RULES),
    _build_recipe("iq4_xs", "iq4_xs", **_IQ4_RULES),
    _build_recipe(
        "q3_k_l", "q3_k", attn_v="q5_k", attn_output="q4_k if falcon, q3_k if has_8_experts, q5_k",
        ffn_down="q4_k if falcon, q5_k"),
    _build_recipe(
        "q3_k_m", "q3_k", attn_v="q5_k if first_two, q4_k",
        attn_output=f"q3_k if falcon, {_EXPERTS_RULE}, q4_k",
        ffn_down="q5_k if first_sixteenth, q4_k if use_more_bits, q3_k if falcon, q4_k"),
    _build_recipe("q3_k_s", "q3_k", attn_output=_EXPERTS_RULE),
    _build_recipe(
        "iq3_m", "iq3_s", attn_v="q4_k", attn_output=f"iq3_s if falcon, {_EXPERTS_RULE}, q4_k",
        ffn_down="q4_k if first_eighth, q4_k if has_8_experts use_more_bits"),
    _build_recipe("iq3_s", "iq3_s", attn_v="q4_k if has_gqa_4", attn_output=_EXPERTS_RULE),
    _build_recipe(
        "iq3_xs", "iq3_s", attn_q="iq3_xxs", attn_k="iq3_xxs", attn_v="q4_k if has_gqa_4",
        attn_output=_EXPERTS_RULE, ffn_gate="iq3_xxs if middle", ffn_up="iq3_xxs if middle"),
    _build_recipe(
        "iq3_xxs", "iq3_xxs", output="q5_k", token_embd="iq3_s", attn_q="iq2_s", attn_k="iq2_s",
        attn_v="q4_k if has_gqa_4, iq3_s if uncalibrated",
        attn_output=f"iq3_xxs if falcon, {_EXPERTS_RULE}, iq3_s",
        ffn_down="q4_k if uncalibrated first_eighth, q3_k if uncalibrated"),
    _build_recipe(
        "q2_k", "q2_k", attn_v="q4_k if has_gqa_4, q3_k",
        attn_output=f"q2_k if falcon, {_EXPERTS_RULE}, q3_k", ffn_down="q3_k"),
    _build_recipe("q2_k_s", "q2_k", attn_v="q4_k if has_gqa_4", ffn_down="q4_k if first_eighth"),
    _build_low_bit_recipe("iq2_m", "iq2_s", larger_type="iq3_s", attn_output="iq3_s"),
    _build_low_bit_recipe("iq2_s", "iq2_xs", larger_type="iq3_s", attn_output="iq3_s"),
    _build_low_bit_recipe("iq2_xs", "iq2_xs", larger_type="q2_k", attn_output="iq2_xs"),
    _build_low_bit_recipe("iq2_xxs", "iq2_xxs", larger_type="q2_k", attn_output="iq2_xxs"),
    _build_low_bit_recipe("iq1_m", "iq1_m", larger_type="q2_k", attn_output="iq2_xxs"),
    _build_low_bit_recipe("iq1_s", "iq1_s", larger_type="q2_k", attn_output="iq2_xxs"),
    _build_recipe("tq2_0", "tq2_0", token_embd="q4_k"),
    _build_recipe("tq1_0", "tq1_0", token_embd="q4_k"),
    _build_recipe("q2_0", "q2_0", token_embd="q4_k"),
    _build_recipe("q1_0", "q1_0"),
    Recipe(
        "mxfp4_moe", "q8_0", output="",
        **dict.fromkeys(("ffn_up", "ffn_gate", "ffn_down", "other"), "mxfp4 if is_expert_stack")),
)}
# fmt: on
RECIPES |= {f"q{bits}_k": RECIPES[f"q{bits}_k_m"] for bits in (3, 4, 5)}


def get_recipe(name: str) -> Recipe:
    if not isinstance(name, str):
        raise TypeError(f"recipe must be given by its name, not as {type(name).__name__}")
    if name.lower() not in RECIPES:
        raise ValueError(f"unknown recipe {name!r}; choose from {', '.join(RECIPES)}")
    return RECIPES[name.lower()]


def get_tensor_role(name: str) -> str:
    return next(
        (role for role, pattern in ROLE_PATTERNS.items() if re.search(pattern, name)), "other"
    )


def is_quantizable(name: str, shape: tuple[int, ...], architecture: object) -> bool:
    is_matrix = any(length > 1 for length in shape[:-1])
    patterns = NEVER_QUANTIZED.pattern, *get_architecture_rules(architecture).unquantized
    return is_matrix and name.endswith("weight") and not any(re.search(p, name) for p in patterns)


def needs_imatrix(recipe: Recipe, name: str, tensor_type: str) -> bool:
    """Whether llama-quantize requires an imatrix to quantize tensor `name` to `tensor_type`."""
    is_low_bit = tensor_type.startswith(("iq1", "iq2")) or tensor_type == "iq3_xxs"
    is_low_bit |= tensor_type == "q2_k" and recipe is RECIPES["q2_k_s"]
    return is_low_bit and get_tensor_role(name) not in ("output", "token_embd")


def choose_types(
    recipe: Recipe, shapes: Shapes, metadata: Mapping[str, Any], calibrated: bool
) -> dict[str, str]:
    """Return the requested type of each quantizable tensor in `shapes`, before any fallback."""
    architecture = str(metadata["general.architecture"])
    rules = get_architecture_rules(architecture)

    def get_setting(key: str, default: int) -> int:
        value = metadata.get(name := f"{architecture}.{key}", default)
        if isinstance(value, list | np.ndarray):  # one value for each layer
            value = value[0] if len(value) else default
        if not isinstance(value, int | np.integer):
            raise FileFormatError(f"the model's {name} must be an integer, not {value!r}")
        return int(value)

    layer_count, expert_count = rules.count_layers(get_setting), get_setting("expert_count", 0)
    head_count = get_setting("attention.head_count", 0)
    kv_head_count = get_setting("attention.head_count_kv", head_count)
    model_conditions = rules.conditions | _select_true_conditions(
        calibrated=calibrated,
        uncalibrated=not calibrated,
        has_gqa_4=0 < 4 * kv_head_count <= head_count,  # 4 or more query heads per KV head
        has_4_or_more_experts=expert_count >= 4,
        has_8_experts=expert_count == 8,
    )
    names = sorted(shapes, key=lambda name: (_parse_block_index(name), name))
    roles = {name: get_tensor_role(name) for name in names}
    role_counts, ordinals, types = Counter(roles.values()), Counter[str](), {}
    is_low_bit = recipe.base_type.startswith(("iq1", "iq2"))
    for name, role in roles.items():
        has_experts = expert_count > 1 and role.startswith("ffn")
        index = _parse_block_index(name) if has_experts else ordinals[role]
        count = role_counts[role] if role == "attn_v" else layer_count
        conditions = model_conditions | _compute_depth_conditions(index, count)
        conditions |= _select_true_conditions(
            is_expert_stack="_exps." in name or "_chexps." in name,
            first_eighth_by_ordinal=ordinals[role] < layer_count // 8,
        )
        ordinals[role] += 1
        is_tied_head = role == "token_embd" and OUTPUT not in shapes
        types[name] = recipe.choose_type("output" if is_tied_head else role, conditions)
        is_small_attn_v = role == "attn_v" and types[name] in ("q3_k", "q4_k")
        if is_small_attn_v and rules.is_70b(get_setting) and not is_low_bit:
            types[name] = "q5_k"
        if recipe.base_type in FORMATS and any(re.search(pattern, name) for pattern in rules.q8_0):
            types[name] = "q8_0"
    return types


def _compute_depth_conditions(index: int, count: int) -> set[str]:
    """Return the conditions that hold for the tensor at `index` among `count` of its role."""
    is_first_eighth, is_last_eighth = index < count // 8, index >= 7 * count // 8
    return _select_true_conditions(
        first_two=index < 2,
        first_four=index < 4,
        first_sixteenth=index < count // 16,
        first_eighth=is_first_eighth,
        middle=not (is_first_eighth or is_last_eighth),
        use_more_bits=is_first_eighth or is_last_eighth or (index - count // 8) % 3 == 2,
    )


def _select_true_conditions(**conditions: bool) -> set[str]:
    return {name for name, is_true in conditions.items() if is_true}


def _parse_block_index(name: str) -> int:
    """Return -1 for a tensor outside the transformer blocks."""
    return int(match[1]) if (match := re.match(r"blk\.([0-9]{1,9})\.", name)) else -1
