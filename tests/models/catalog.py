"""A tiny checkpoint of each further family, saved by transformers under the names that it is published with."""

from typing import NamedTuple

import pytest
import torch
import transformers

from tests.models.tiny import HYBRID, LATENT, YARN
from tests.oracle import TINY, random_model, randomize

WINDOWS = {"num_hidden_layers": 3, "sliding_window": 6}
WINDOWS |= {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
PLAIN = {"rope_type": "default", "rope_theta": 100.0}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
THREE_AXES = {"rope_parameters": PLAIN | {"mrope_section": [2, 1, 1]}}
LONGROPE = PLAIN | {"rope_type": "longrope", "short_factor": [1.0, 1.5], "long_factor": [3.0, 7.0]}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 48}
GRANITE_4 = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "mamba_n_heads": 6,
    "mamba_d_state": 10,
    "mamba_chunk_size": 16,
    "shared_intermediate_size": 40,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.2,
    "logits_scaling": 0.8,
}
# With many heads, an indexer's scores never tie at zero.
SPARSE = LATENT | {"q_lora_rank": 28, "n_group": 1, "topk_group": 1, "index_topk": 8, "index_n_heads": 24}
SPARSE |= {"index_head_dim": 12}
QWEN_4 = HYBRID | {"hc_count": 3, "hc_lowrank": 10, "indexer_n_heads": 24, "indexer_kv_heads": 1}
QWEN_4 |= {"indexer_head_dim": 12, "indexer_budget": 8, "indexer_compress_ratio": 4}
NGRAMS = {"ple_layer_ids": [1, 3], "ple_embed_dim": 24, "heads_per_ngram": 2, "ngram_vocab_size_base": 50}
NGRAMS |= {"split_ngram_parts": 4, "eos_token_id": 3}
GEMMA_4 = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6}
GEMMA_4 |= {"head_dim": 8, "global_head_dim": 16, "final_logit_softcapping": 4.0}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
NEMOTRON = {"layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"], "num_hidden_layers": 4}
NEMOTRON |= {"head_dim": 8, "mamba_num_heads": 6, "mamba_head_dim": 12, "n_groups": 2, "ssm_state_size": 10}
NEMOTRON |= {"moe_intermediate_size": 20, "moe_shared_expert_intermediate_size": 36, "routed_scaling_factor": 2.5}


class Tiny(NamedTuple):
    model_type: str
    settings: dict  # of the text model
    tower: dict | None = None  # for a checkpoint that also sees


FAMILIES = {
    "olmo2": Tiny("olmo2", {"attention_bias": True, "rms_norm_eps": 1e-2}),
    "olmo3": Tiny("olmo3", WINDOWS | {"rope_parameters": {"sliding_attention": PLAIN, "full_attention": YARN}}),
    "smollm3": Tiny("smollm3", {"no_rope_layers": [1, 0], "use_sliding_window": True, "sliding_window": 6}),
    "phi3": Tiny(
        "phi3",
        {"sliding_window": 9, "original_max_position_embeddings": 128}
        | {"rope_parameters": LONGROPE | {"partial_rotary_factor": 0.5}},
    ),
    "qwen2_5_vl": Tiny("qwen2_5_vl", THREE_AXES, QWEN_TOWER),
    "qwen3_vl": Tiny("qwen3_vl", THREE_AXES | {"head_dim": 8}, QWEN_TOWER | {"deepstack_visual_indexes": [0]}),
    "qwen3_vl_moe": Tiny("qwen3_vl_moe", THREE_AXES | EXPERTS, QWEN_TOWER | {"deepstack_visual_indexes": [0]}),
    "mistral3": Tiny("mistral3", {"model_type": "mistral", "head_dim": 16, "sliding_window": None}, TOWER),
    "ministral3": Tiny(
        "mistral3",
        {"model_type": "ministral3", "head_dim": 16, "max_position_embeddings": 96}
        | {"rope_parameters": YARN | {"original_max_position_embeddings": 12, "llama_4_scaling_beta": 0.4}},
        TOWER,
    ),
    "kimi_k25": Tiny("kimi_k25", LATENT | {"q_lora_rank": 28, "n_group": 1, "topk_group": 1}, TOWER),
    "glm4_moe_lite": Tiny(
        "glm4_moe_lite", LATENT | {"q_lora_rank": 28, "mlp_layer_types": ["sparse", "dense", "sparse"]}
    ),
    "minimax_m2": Tiny(
        "minimax_m2",
        {"head_dim": 16, "num_local_experts": 6, "num_experts_per_tok": 2}
        | {"rope_parameters": PLAIN | {"partial_rotary_factor": 0.5}},
    ),
    "muse_glimmer": Tiny(
        "muse_glimmer",
        WINDOWS
        | {
            "head_dim": 16,
            "layer_rope_theta": [100.0, 0, 100.0],
            "rope_parameters": PLAIN,
            "output_multiplier": 0.7,
            "final_logit_softcapping": 3.0,
            "post_norm_eps": 0.1,
        },
        TOWER,
    ),
    "laguna": Tiny(
        "laguna",
        WINDOWS
        | EXPERTS
        | {"head_dim": 16, "num_attention_heads_per_layer": [8, 6, 4]}
        | {"shared_expert_intermediate_size": 28, "moe_routed_scaling_factor": 2.5},
    ),
    "gemma3": Tiny(
        "gemma3",
        WINDOWS | {"head_dim": 16, "query_pre_attn_scalar": 9, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        TOWER,
    ),
    "gemma4_moe": Tiny(
        "gemma4_text",
        GEMMA_4
        | KEYS_AS_VALUES
        | {"hidden_size_per_layer_input": 0, "enable_moe_block": True}
        | {"num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 20},
    ),
    "gemma4_small": Tiny(
        "gemma4_text",
        GEMMA_4
        | {"num_hidden_layers": 5, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"layer_types": ["sliding_attention", "full_attention", *["sliding_attention"] * 2, "full_attention"]}
        | {"hidden_size_per_layer_input": 10, "vocab_size_per_layer_input": TINY["vocab_size"]},
    ),
    "gemma4_unified": Tiny("gemma4_unified_text", GEMMA_4 | KEYS_AS_VALUES),
    "nemotron_h": Tiny("nemotron_h", NEMOTRON),
    "nemotron_latent": Tiny("nemotron_h", NEMOTRON | {"moe_latent_size": 32}),
    "deepseek_v32": Tiny("deepseek_v32", SPARSE | {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.0}}),
    "glm5": Tiny("glm_moe_dsa", SPARSE | {"indexer_types": ["full", "shared", "full"]}),
    "qwen4": Tiny("qwen4_text", QWEN_4),
    "qwen4_moe": Tiny("qwen4_moe_text", QWEN_4 | EXPERTS | {"shared_expert_intermediate_size": 28}),
    "qwen4_exp": Tiny(
        "qwen4_exp_text",
        QWEN_4 | EXPERTS | NGRAMS | {"shared_expert_intermediate_size": 28, "output_gate_type": "sigmoid"},
    ),
    "granite4": Tiny("granitemoehybrid", GRANITE_4 | {"num_local_experts": 4, "intermediate_size": 20}),
    "granite4_dense": Tiny(
        "granitemoehybrid",
        GRANITE_4
        | {"num_local_experts": 0, "position_embedding_type": "rope"}
        | {"mamba_proj_bias": True, "mamba_conv_bias": False, "time_step_limit": (0.3, 1.0)},
    ),
}


def random_family(family, device="cpu", **changes):
    """transformers' model."""
    model_type, settings, tower = FAMILIES[family]
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {model_type}")
    if tower is None:
        return random_model(model_type, device=device, **settings | changes)
    config = transformers.AutoConfig.for_model(model_type, text_config=TINY | settings | changes, vision_config=tower)
    for size in ("projector_hidden_size", "projection_hidden_size", "out_hidden_size"):
        if hasattr(config, size):
            setattr(config, size, 16)
    with torch.device(device):
        model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    return randomize(model)


def save_tiny(folder, family, **changes):
    model = random_family(family, **changes)
    model.save_pretrained(folder)
    return model
