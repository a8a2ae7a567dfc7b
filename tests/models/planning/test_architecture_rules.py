"""Each architecture's exceptions to the recipes, against the dry run of llama-quantize."""

import numpy as np
import pytest

import nq
from nq.models.planning.architecture_rules import ARCHITECTURE_RULES
from tests.models.planning.test_recipes import get_llama_types, get_nq_types

BLOCK_COUNT = 12
# Every architecture gets every name, so a rule that applies too widely fails too.
BLOCK_TENSORS = """
    attn_qkv_gate attn_gate attn_ve_gate attn_q_a attn_q_b attn_kv_a_mqa attn_k_b attn_v_b
    attn_v_exps attn_rel_bias attn_pass_lora_a attn_conv attn_clip attn_res_query loop_q_ctrl_down
    ffn_down ffn_up_chexps ffn_latent_down ffn_router_up ffn_exp_embd cca_conv_grp hc_attn_fn
    mudd_up nextn.eh_proj indexer.attn_q_b indexer.attn_k indexer.proj indexer_compressor_gate
    indexer_compressor_ape ssm_f_a ssm_f_b ssm_g_a ssm_g_b ssm_beta ssm_out
""".split()  # noqa: SIM905
GLOBAL_TENSORS = """
    token_embd output depth_mem_up cont_up stream_embd decision.key a.gen.wav.quant.in a.cont_up
""".split()  # noqa: SIM905
# The metadata keys that llama.cpp requires for any architecture. It ignores unused keys.
SETTINGS = {
    "context_length": 64, "embedding_length": 256, "feed_forward_length": 256, "vocab_size": 128,
    "vocab_size_unpadded": 128, "logit_scale": 1.0, "final_logit_softcapping": 30.0,
    "post_norm_epsilon": 1e-5, "moe_latent_size": 256, "router_hidden_size": 256, "num_loops": 2,
    "rope.freq_base_swa": 1e4, "kda.head_dim": 128, "shortconv.l_cache": 3,
    "attn_res.block_size": 1, "activation.situ_beta": 4.0, "activation.situ_linear_beta": 25.0,
    "attention.head_count": 4, "attention.head_count_kv": 2, "attention.scale": 0.1,
    "attention.layer_norm_rms_epsilon": 1e-5, "attention.layer_norm_epsilon": 1e-5,
    "attention.q_lora_rank": 256, "attention.kv_lora_rank": 256, "attention.pass_lora_rank": 8,
    "attention.key_length_mla": 192, "attention.value_length_mla": 128,
    "attention.indexer.head_count": 2, "attention.indexer.key_length": 128,
    "attention.indexer.top_k": 1024, "attention.indexer.kpool": 4, "attention.sliding_window": 32,
    "attention.sliding_window_pattern": [0, 1] * (BLOCK_COUNT // 2), "attention.qk_clip": 0.25,
    "attention.relative_length": 4, "attention.relative_extent": 16, "attention.relative_clip": 0.1,
    "attention.log_scale_floor": 4, "attention.log_scale_alpha": 0.1,
    "expert_count": 4, "expert_used_count": 1, "expert_shared_count": 1, "expert_gating_func": 2,
    "expert_feed_forward_length": 256, "expert_shared_feed_forward_length": 256,
    "expert_weights_scale": 1.0, "expert_weights_norm": True,
    "ssm.conv_kernel": 2, "ssm.inner_size": 512, "ssm.state_size": 128, "ssm.time_step_rank": 2,
    "ssm.group_count": 2, "ssm.norm_epsilon": 1e-5, "hyper_connection.count": 4,
    "hyper_connection.sinkhorn_iterations": 2, "hyper_connection.epsilon": 1e-6,
    "loop.start": 1, "loop.end": 4, "loop.count": 3, "loop.gate_rank": 8,
    "metis.pass_count": 2, "metis.memory_length": 256, "metis.route_length": 32,
    "metis.continuation_logit_limit": 4.0, "adapters.count": 1, "adapters.lora_rank": 32,
    "adapters.token_ids_activate": [5], "adapters.token_ids_substitute": [6],
    "decision.routing_block_count": 1, "decision.block_count": 1, "decision.head_count": 2,
    "rope.dimension_sections": [32] * 4,
}  # fmt: skip


def assert_types_match(path, architecture, block_tensors, settings, recipes):
    indices = range(settings.get("block_count", BLOCK_COUNT))
    names = [f"blk.{index}.{name}" for index in indices for name in block_tensors]
    tensors = {f"{name}.weight": np.ones((2, 256), np.float32) for name in names + GLOBAL_TENSORS}
    metadata = {f"{architecture}.{key}": value for key, value in settings.items()}
    nq.save(path, tensors, metadata | {"general.architecture": architecture})
    for recipe in recipes:
        assert get_nq_types(path, recipe, False) == get_llama_types(path, recipe, False), recipe


@pytest.mark.parametrize("architecture", [*ARCHITECTURE_RULES, "qwen3", "clef"])
def test_types_match_llama_quantize(architecture, tmp_path):
    settings, recipes = SETTINGS | {"block_count": BLOCK_COUNT}, ("q4_k_m", "mxfp4_moe", "f16")
    assert_types_match(tmp_path / "in.gguf", architecture, BLOCK_TENSORS, settings, recipes)


@pytest.mark.parametrize("block_count", [68, 80])
@pytest.mark.parametrize("architecture", ["deci", "jais2", "llama-embed", "olmo", "qwen2", "qwen3"])
def test_70b_class_matches_llama_quantize(architecture, block_count, tmp_path):
    settings = SETTINGS | {"block_count": block_count}
    del settings["attention.sliding_window_pattern"]
    assert_types_match(tmp_path / "in.gguf", architecture, ["attn_v"], settings, ["q4_k_m"])


def test_multimodal_projector_matches_llama_quantize(tmp_path):
    settings = {"vision.block_count": BLOCK_COUNT}
    assert_types_match(tmp_path / "in.gguf", "clip", BLOCK_TENSORS, settings, ["q4_k_m", "q3_k_m"])
