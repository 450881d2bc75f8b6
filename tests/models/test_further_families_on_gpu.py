import pytest
import torch

from tests.gpu_oracle import assert_matches_in_16_bits
from tests.models.catalog import FAMILIES, PLAIN, random_family, save_tiny
from tests.oracle import assert_matches, generate, load, random_prompts

pytestmark = pytest.mark.gpu

# Every token takes every expert and every key: a choice that rounding flips would swamp the errors that are compared.
WIDE = {"vocab_size": 4099, "max_position_embeddings": 2048, "hidden_size": 2048, "intermediate_size": 4096}
WIDE |= {"num_attention_heads": 16, "num_key_value_heads": 4}
HEADS, WINDOW = {"head_dim": 128}, {"sliding_window": 256}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 768}
THREE_AXES = {"rope_parameters": PLAIN | {"mrope_section": [24, 20, 20]}}
LONGROPE = PLAIN | {"rope_type": "longrope", "short_factor": [1.0, 1.5] * 24, "long_factor": [3.0, 7.0] * 24}
LATENT = {"num_key_value_heads": 16, "n_routed_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 1536}
LATENT |= {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
GLM_LATENT = LATENT | {"qk_nope_head_dim": 192, "v_head_dim": 256}
INDEXER = {"index_topk": 2048, "index_n_heads": 32, "index_head_dim": 128}
GEMMA_4 = WINDOW | {"head_dim": 256, "global_head_dim": 512}
NEMOTRON = HEADS | {"mamba_num_heads": 64, "mamba_head_dim": 64, "n_groups": 8, "ssm_state_size": 128}
NEMOTRON |= {"n_routed_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 1856}
NEMOTRON |= {"moe_shared_expert_intermediate_size": 3712}
QWEN_4 = {"head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_key_head_dim": 128}
QWEN_4 |= {"linear_value_head_dim": 128, "hc_count": 4, "hc_lowrank": 320, "indexer_n_heads": 4}
QWEN_4 |= {"indexer_head_dim": 128, "indexer_budget": 2048, "rope_parameters": PLAIN | {"partial_rotary_factor": 0.25}}
QWEN_4_MOE = QWEN_4 | EXPERTS | {"shared_expert_intermediate_size": 512}
GRANITE_4 = {"mamba_n_heads": 64, "mamba_d_state": 128, "shared_intermediate_size": 1024, "attention_multiplier": 0.08}
# By family: what takes the place of its tiny sizes.
REAL_WIDTHS = {
    "olmo2": {},
    "olmo3": WINDOW,
    "smollm3": WINDOW,
    "phi3": {"hidden_size": 1536, "original_max_position_embeddings": 1024, "rope_parameters": LONGROPE} | WINDOW,
    "qwen2_5_vl": THREE_AXES,
    "qwen3_vl": HEADS | THREE_AXES,
    "qwen3_vl_moe": THREE_AXES | EXPERTS,
    "mistral3": HEADS,
    "ministral3": HEADS,
    "kimi_k25": LATENT,
    "glm4_moe_lite": GLM_LATENT,
    "minimax_m2": HEADS | {"num_local_experts": 4, "num_experts_per_tok": 4},
    "muse_glimmer": HEADS | WINDOW,
    "laguna": HEADS
    | WINDOW
    | EXPERTS
    | {"num_attention_heads_per_layer": [32, 24, 32], "shared_expert_intermediate_size": 512},
    "gemma3": WINDOW | {"head_dim": 256, "query_pre_attn_scalar": 256},
    "gemma4_moe": GEMMA_4 | {"num_experts": 4, "top_k_experts": 4, "moe_intermediate_size": 704},
    "gemma4_small": GEMMA_4 | {"hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": WIDE["vocab_size"]},
    "gemma4_unified": GEMMA_4,
    "nemotron_h": NEMOTRON,
    "nemotron_latent": NEMOTRON | {"moe_latent_size": 1024},
    "deepseek_v32": LATENT | INDEXER,
    "glm5": GLM_LATENT | INDEXER,
    "qwen4": QWEN_4,
    "qwen4_moe": QWEN_4_MOE,
    "qwen4_exp": QWEN_4_MOE | {"ple_embed_dim": 1024},
    "granite4": GRANITE_4 | {"intermediate_size": 512, "num_experts_per_tok": 4},
    "granite4_dense": GRANITE_4,
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_in_bf16(tmp_path, family):
    model = random_family(family, "cuda", **WIDE | REAL_WIDTHS[family])
    assert_matches_in_16_bits(model, tmp_path, torch.bfloat16, max_num_seqs=16)


@pytest.mark.parametrize("family", FAMILIES)
def test_float32_matches_closely_under_graphs_with_drafts(tmp_path, family):
    model = save_tiny(tmp_path, family)
    drafter = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1, "adaptive": False}
    limits = {"num_gpu_blocks_override": 64, "max_num_batched_tokens": 32, "max_num_seqs": 2}
    with load(tmp_path, device="cuda", speculative_config=drafter, **limits) as llm:
        assert_matches(model, generate(llm, random_prompts(5, 50, 9, vocab_size=5), max_tokens=20), 3e-4)
