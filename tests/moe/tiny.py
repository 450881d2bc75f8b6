"""Tiny configs of the families with experts. Nothing divides evenly among ranks."""

YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32, "rope_theta": 500.0}
FAMILIES = {
    "qwen3_moe": {
        "num_experts": 7,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 40,
        "head_dim": 16,
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
    },
    "mixtral": {"num_local_experts": 5, "num_experts_per_tok": 2, "sliding_window": 11},
    "granitemoe": {
        "num_local_experts": 6,
        "num_experts_per_tok": 4,
        "attention_bias": True,
        "embedding_multiplier": 12,
        "attention_multiplier": 0.2,
        "residual_multiplier": 0.22,
        "logits_scaling": 0.5,
    },
    "glm4_moe": {
        "n_routed_experts": 15,
        "num_experts_per_tok": 4,
        "n_group": 5,
        "topk_group": 2,
        "n_shared_experts": 2,
        "moe_intermediate_size": 24,
        "routed_scaling_factor": 2.5,
        "head_dim": 16,
        "attention_bias": True,
        "use_qk_norm": True,
        "num_hidden_layers": 3,
    },
    "gpt_oss": {
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "head_dim": 16,
        "sliding_window": 9,
        "swiglu_limit": 1.5,
        "rope_parameters": YARN | {"truncate": False},
    },
}


def following_its_limit(model):
    """In transformers 5.17, gpt-oss clamps at 7 whatever its config says, which tiny models never reach."""
    for module in model.modules():
        if type(module).__name__ == "GptOssExperts":
            module.limit = model.config.swiglu_limit
    return model
