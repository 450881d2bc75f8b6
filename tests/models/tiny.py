"""Tiny configs of the families whose cache is not plain keys and values."""

from tests.oracle import save_random_model

LATENT = {
    "num_hidden_layers": 3,
    "num_key_value_heads": 6,
    "kv_lora_rank": 20,
    "qk_nope_head_dim": 10,
    "qk_rope_head_dim": 8,
    "v_head_dim": 12,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 20,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "rms_norm_eps": 1e-2,  # which the latents' norms must not take
}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 32}
HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5},
}
EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 20,
    "shared_expert_intermediate_size": 28,
}

# By name: transformers' model type, and its settings.
FAMILIES = {
    "deepseek_v3": (
        "deepseek_v3",
        LATENT
        | {"q_lora_rank": 28, "n_group": 4, "topk_group": 2}
        | {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.0}},
    ),
    "moonlight": ("deepseek_v3", LATENT | {"q_lora_rank": None, "n_group": 1, "topk_group": 1, "n_shared_experts": 2}),
    "qwen3_5": ("qwen3_5_text", HYBRID | {"attention_bias": True, "tie_word_embeddings": True}),
    "qwen3_5_moe": ("qwen3_5_moe_text", HYBRID | EXPERTS),
    "qwen3_next": ("qwen3_next", HYBRID | EXPERTS | {"mlp_only_layers": [1], "norm_topk_prob": False}),
}


def save_family(folder, family, **changes):
    model_type, settings = FAMILIES[family]
    return save_random_model(folder, model_type, **settings | changes)
