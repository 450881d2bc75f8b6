"""GLM-4.5 and its successors: grouped sigmoid routing, shared experts, and rotary on a part of each head."""

from collections.abc import Iterator

from tokenloom.layers.attention import Attention
from tokenloom.layers.base import Site
from tokenloom.layers.mlp import GatedMLP
from tokenloom.models.decoder import Block, Config, Decoder, attention_shape, require_silu
from tokenloom.moe.layer import MoE
from tokenloom.moe.shape import MoEShape, Routing


def glm4_moe(site: Site, config: Config) -> Decoder:
    require_silu(config)
    return Decoder(site, config, _blocks(site, config))


def _blocks(site: Site, config: Config) -> Iterator[Block]:
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    shape = attention_shape(
        config,
        rotary_size=int(head_size * config.rope_parameters.get("partial_rotary_factor", 1.0)),
        qkv_bias=config.attention_bias,
        qk_norm_eps=config.rms_norm_eps if config.use_qk_norm else None,
    )
    experts = MoEShape(
        hidden_size=config.hidden_size,
        width=config.moe_intermediate_size,
        routing=Routing(
            experts=config.n_routed_experts,
            top_k=config.num_experts_per_tok,
            scoring="sigmoid",
            renormalize=config.norm_topk_prob,
            group_count=config.n_group,
            k_group=config.topk_group,
            group_select_mode=1,
            scale=config.routed_scaling_factor,
        ),
        shared_width=config.moe_intermediate_size * config.n_shared_experts,
        corrected=True,
    )
    for layer in range(config.num_hidden_layers):
        is_dense = layer < config.first_k_dense_replace
        mlp = GatedMLP(site, config.hidden_size, config.intermediate_size) if is_dense else MoE(site, experts)
        yield Block(site, config, Attention(site, shape), mlp)
