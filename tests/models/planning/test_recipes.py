"""Each recipe's tensor types, compared with those that llama-quantize logs in a dry run."""

import re

import numpy as np
import pytest

import nq
from nq import models
from nq.models.planning.recipes import RECIPES

llama_cpp = pytest.importorskip("llama_cpp")

from scripts.compare_llama import run_llama_quantize  # noqa: E402

RECIPE_NAMES = [name for name in RECIPES if name not in ("q3_k", "q4_k", "q5_k")]
MODELS = {
    "dense": {},
    "tied, grouped": {"tied": True, "kv_head_count": 2},
    "576 wide": {"hidden_size": 576, "tied": True},
    "100 wide": {"hidden_size": 100},
    "8 experts": {"expert_count": 8},
    "4 experts, and a shared one": {"expert_count": 4, "shared": True},
    "70B": {"block_count": 80, "kv_head_count": 4},
    "fused": {"architecture": "phi3", "fused": True},
    "falcon": {"architecture": "falcon", "fused": True},
}


def save_skeleton_model(
    path,
    architecture="llama",
    block_count=19,
    hidden_size=256,
    kv_head_count=8,
    expert_count=0,
    **options,
):
    """Only names and widths matter, so each tensor has two rows."""
    attention = ["qkv"] if options.get("fused") else ["q", "k", "v"]
    parts = {f"attn_{x}.weight": (2, hidden_size) for x in [*attention, "output"]}
    parts |= {"attn_norm.weight": (hidden_size,), "attn_q_norm.weight": (2, hidden_size)}
    parts |= {
        "attn_q.bias": (2, hidden_size),
        "ssm_conv1d.weight": (2, 4),
        "row.weight": (1, hidden_size),
    }
    for suffix in ["_exps" * bool(expert_count), *["_shexp"] * options.get("shared", 0)]:
        stack = (expert_count,) * (suffix == "_exps")
        for part, column_count in (("gate", hidden_size), ("up", hidden_size), ("down", 512)):
            parts[f"ffn_{part}{suffix}.weight"] = (*stack, 2, column_count)
    parts |= {"ffn_gate_inp.weight": (expert_count, hidden_size)} if expert_count else {}
    shapes = {f"blk.{i}.{part}": shape for i in range(block_count) for part, shape in parts.items()}
    for name in ["token_embd"] + ["output"] * (not options.get("tied")):
        shapes[f"{name}.weight"] = 2, hidden_size
    settings = {
        "block_count": block_count, "context_length": 64, "embedding_length": 256,
        "feed_forward_length": 512, "attention.head_count": 8,
        "attention.head_count_kv": kv_head_count,
        "attention.layer_norm_rms_epsilon": 1e-5, "attention.layer_norm_epsilon": 1e-5,
        "expert_count": expert_count, "expert_used_count": min(expert_count, 2),
    }  # fmt: skip
    metadata = {f"{architecture}.{key}": value for key, value in settings.items()}
    tensors = {name: np.ones(shape, np.float32) for name, shape in sorted(shapes.items())}
    nq.save(path, tensors, metadata | {"general.architecture": architecture})
    return path


def get_llama_types(path, recipe, calibrated, **settings):
    log = []
    log_callback = llama_cpp.llama_log_callback(lambda level, text, user: log.append(text))
    llama_cpp.llama_log_set(log_callback, None)
    try:
        imatrix = {"unused": np.ones(1, np.float32)} if calibrated else None
        run_llama_quantize(
            path, path.with_name("unused"), recipe, imatrix, dry_run=True, **settings
        )
    finally:
        llama_cpp.llama_log_set(llama_cpp._logger.llama_log_callback, None)
    text = b"".join(log).decode()
    lines = re.findall(r"^\[ *\d+/ *\d+\] (\S+).*type = +(\w+).*?(?:\((\w+)\))?$", text, re.M)
    types = {name: (new or old).lower() for name, old, new in lines}
    return types, "will require an imatrix" in text


def get_nq_types(path, recipe, calibrated, **options):
    plan = models.plan_model(path, recipe, calibrated=calibrated, **options)
    types = {name: tensor.type for name, tensor in plan.tensors.items()}
    return types, bool(plan.tensors_needing_imatrix) and not calibrated


@pytest.mark.parametrize("model", MODELS)
def test_every_recipe_matches_llama_quantize(model, tmp_path):
    path = save_skeleton_model(tmp_path / "in.gguf", **MODELS[model])
    for recipe in RECIPE_NAMES:
        if recipe == "q1_0" and model.endswith("wide"):
            continue  # llama.cpp has no fallback for it, and fails
        for calibrated in (False, True):
            assert get_nq_types(path, recipe, calibrated) == get_llama_types(
                path, recipe, calibrated
            ), recipe


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "flags",
    [
        {"pure": True},
        {"output_tensor_type": "q5_1"},
        {"token_embedding_type": "q4_1"},
        {"token_embedding_type": "q4_1", "output_tensor_type": "f16", "pure": True},
    ],
    ids=" ".join,
)
def test_type_flags_match_llama_quantize(flags, tied, tmp_path):
    path = save_skeleton_model(tmp_path / "in.gguf", tied=tied)
    ids = {"q5_1": 7, "q4_1": 3, "f16": 1}
    llama_flags = {flag: ids.get(value, value) for flag, value in flags.items()}
    assert get_nq_types(path, "q3_k_m", False, **flags) == get_llama_types(
        path, "q3_k_m", False, **llama_flags
    )


def test_recipe_names_and_file_types_match_llama_cpp(tmp_path):
    for name in RECIPE_NAMES:
        constant = "ALL_F32" if name == "f32" else f"MOSTLY_{name.upper()}"
        assert RECIPES[name].file_type == getattr(llama_cpp, f"LLAMA_FTYPE_{constant}")
    path = save_skeleton_model(tmp_path / "in.gguf")
    assert get_nq_types(path, "Q4_K", False) == get_nq_types(path, "q4_k_m", False)
