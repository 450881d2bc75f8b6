import pytest
import torch
import transformers

from tests.gpu_oracle import assert_matches_in_16_bits
from tests.models.catalog import FAMILIES, save_tiny
from tests.oracle import assert_matches, generate, load, random_model, random_prompts

pytestmark = pytest.mark.gpu

# The sizes that are not named are transformers' defaults, which are those of the published models. Every token takes
# every expert and every key: a choice that rounding flips would swamp the errors that are compared.
WIDE = {"vocab_size": 4099, "max_position_embeddings": 2048, "hidden_size": 2048, "intermediate_size": 4096}
WIDE |= {"num_attention_heads": 16, "num_key_value_heads": 4}
WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 256}
LATENT = {"num_key_value_heads": 16, "n_routed_experts": 4, "num_experts_per_tok": 4, "n_group": 1, "topk_group": 1}
LATENT |= {"mlp_layer_types": ["dense", "sparse"]}
REAL_WIDTHS = {
    "olmo3": WINDOWS,
    "smollm3": {"no_rope_layers": [1, 0]},
    "phi3": {"hidden_size": 1536, "num_key_value_heads": 16},
    "gemma3_text": WINDOWS,
    "gemma4_text": WINDOWS
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 2, "hidden_size_per_layer_input": 0}
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 4, "moe_intermediate_size": 704},
    "glm4_moe_lite": LATENT,
    "deepseek_v32": LATENT,
    "nemotron_h": {"layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"], "num_hidden_layers": 4}
    | {"mamba_num_heads": 64, "n_routed_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 1856}
    | {"moe_shared_expert_intermediate_size": 3712},
    "qwen4_text": {"layer_types": ["linear_attention", "full_attention"], "indexer_n_heads": 4, "indexer_kv_heads": 1}
    | {"indexer_head_dim": 128, "indexer_budget": 2048, "indexer_compress_ratio": 4, "partial_rotary_factor": 0.25},
}


@pytest.mark.parametrize("model_type", REAL_WIDTHS)
def test_a_family_matches_in_bf16(tmp_path, model_type):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {model_type}")
    model = random_model(model_type, device="cuda", **WIDE | REAL_WIDTHS[model_type])
    assert_matches_in_16_bits(model, tmp_path, torch.bfloat16, max_num_seqs=16)


@pytest.mark.parametrize("family", FAMILIES)
def test_float32_matches_closely_under_graphs_with_drafts(tmp_path, family):
    model = save_tiny(tmp_path, family)
    drafter = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1, "adaptive": False}
    limits = {"num_gpu_blocks_override": 64, "max_num_batched_tokens": 32, "max_num_seqs": 2}
    with load(tmp_path, device="cuda", speculative_config=drafter, **limits) as llm:
        assert_matches(model, generate(llm, random_prompts(5, 50, 9, vocab_size=5), max_tokens=20), 3e-4)
