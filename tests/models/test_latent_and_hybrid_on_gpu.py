import pytest
import torch

from tests.gpu_oracle import assert_matches_in_16_bits
from tests.models.tiny import YARN, save_family
from tests.oracle import assert_matches, generate, load, random_model, random_prompts

pytestmark = pytest.mark.gpu

WIDE = {"vocab_size": 4099, "max_position_embeddings": 2048, "hidden_size": 2048, "intermediate_size": 4096}
# Every token takes every expert: a choice that rounding flips would swamp the errors that are compared.
LATENT = WIDE | {
    "first_k_dense_replace": 1,
    "n_routed_experts": 4,
    "num_experts_per_tok": 4,
    "n_group": 1,
    "topk_group": 1,
}
HYBRID = WIDE | {
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4}
# The sizes that are not named are transformers' defaults, which are those of the published models.
REAL_WIDTHS = {
    "moonlight": (
        "deepseek_v3",
        LATENT | {"num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": None, "n_shared_experts": 2},
    ),
    "deepseek_v3": (
        "deepseek_v3",
        LATENT
        | {"hidden_size": 7168, "num_attention_heads": 128, "num_key_value_heads": 128}
        | {"rope_parameters": YARN | {"original_max_position_embeddings": 256, "mscale": 1.0, "mscale_all_dim": 1.0}},
    ),
    "qwen3_5": ("qwen3_5_text", HYBRID),
    "qwen3_5_moe": ("qwen3_5_moe_text", HYBRID | EXPERTS),
    "qwen3_next": ("qwen3_next", HYBRID | EXPERTS),
}


@pytest.mark.parametrize("family", REAL_WIDTHS)
def test_a_family_matches_in_bf16(tmp_path, family):
    model_type, settings = REAL_WIDTHS[family]
    assert_matches_in_16_bits(random_model(model_type, device="cuda", **settings), tmp_path, torch.bfloat16)


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_5"])
def test_float32_matches_closely_under_graphs_with_drafts_and_preemption(tmp_path, family):
    model = save_family(tmp_path, family, vocab_size=5, first_k_dense_replace=3)
    drafter = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "adaptive": False}
    limits = {"num_gpu_blocks_override": 12, "max_num_batched_tokens": 70, "max_num_seqs": 4}
    with load(tmp_path, device="cuda", speculative_config=drafter, **limits) as llm:
        assert_matches(model, generate(llm, random_prompts(5, 90, 9, 30, 2, vocab_size=5), max_tokens=60), 3e-4)
        stats = llm.session.engine.stats
        assert stats.preemptions > 0
        assert 0 < stats.accepted_tokens < stats.drafted_tokens
