"""DeepSeek-V3, Kimi K2, Moonlight and GLM-4.7-Flash: latent attention (MLA), a few dense layers, then experts."""

from torch import nn

from tokenloom.layers.base import Site
from tokenloom.layers.latent_attention import LatentAttention, LatentShape
from tokenloom.layers.mlp import GatedMLP
from tokenloom.layers.rotary import yarn_magnitude
from tokenloom.models.decoder import Block, Config, Decoder, is_dense_mlp, require, require_silu, rope_of
from tokenloom.moe.layer import MoE
from tokenloom.moe.shape import MoEShape, Routing


def deepseek_v3(site: Site, config: Config) -> Decoder:
    check_settings(config)
    return Decoder(site, config, (block(site, config, layer) for layer in range(config.num_hidden_layers)))


def check_settings(config: Config) -> None:
    require_silu(config)
    # transformers ignores the first three, which the checkpoints' own code obeys.
    require(config, scoring_func="sigmoid", topk_method="noaux_tc", moe_layer_freq=1, attention_bias=False)


def block(site: Site, config: Config, layer: int) -> Block:
    return Block(site, config, LatentAttention(site, latent_shape(config)), mlp_of(site, config, layer))


def mlp_of(site: Site, config: Config, layer: int) -> nn.Module:
    is_listed = hasattr(config, "mlp_layer_types") and config.model_type != "deepseek_v3"
    is_dense = is_dense_mlp(config, layer) if is_listed else layer < config.first_k_dense_replace
    return GatedMLP(site, config.hidden_size, config.intermediate_size) if is_dense else MoE(site, experts_of(config))


def latent_shape(config: Config) -> LatentShape:
    rope = rope_of(config)
    scale = (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5
    if rope.get("rope_type", "default") != "default" and rope.get("mscale_all_dim"):
        scale *= yarn_magnitude(rope["factor"], rope["mscale_all_dim"]) ** 2
    return LatentShape(
        hidden_size=config.hidden_size,
        heads=config.num_attention_heads,
        kv_lora_rank=config.kv_lora_rank,
        q_lora_rank=config.q_lora_rank,
        qk_nope_head_dim=config.qk_nope_head_dim,
        qk_rope_head_dim=config.qk_rope_head_dim,
        v_head_dim=config.v_head_dim,
        rope=rope,
        interleaved=bool(getattr(config, "rope_interleave", True)),
        scale=scale,
    )


def experts_of(config: Config) -> MoEShape:
    routing = Routing(
        experts=config.n_routed_experts,
        top_k=config.num_experts_per_tok,
        scoring="sigmoid",
        renormalize=config.norm_topk_prob,
        group_count=config.n_group,
        k_group=config.topk_group,
        group_select_mode=1,
        scale=config.routed_scaling_factor,
    )
    return MoEShape(
        hidden_size=config.hidden_size,
        width=config.moe_intermediate_size,
        routing=routing,
        shared_width=config.moe_intermediate_size * config.n_shared_experts,
        corrected=True,
    )
