"""Granite with experts."""

from tokenloom.layers.attention import Attention
from tokenloom.layers.base import Site
from tokenloom.models.decoder import Block, Config, Decoder, attention_shape, require_silu
from tokenloom.moe.layer import MoE
from tokenloom.moe.shape import MoEShape, Names, Routing

_NAMES = Names(block="block_sparse_moe", router="router.layer", stacked=("input_linear.weight", "output_linear.weight"))


def granite_moe(site: Site, config: Config) -> Decoder:
    require_silu(config)
    bias, multiplier = config.attention_bias, config.residual_multiplier
    shape = attention_shape(
        config, qkv_bias=bias, output_bias=bias, scale=config.attention_multiplier, multiplier=multiplier
    )
    experts = experts_of(config)
    return Decoder(
        site,
        config,
        (Block(site, config, Attention(site, shape), MoE(site, experts)) for _ in range(config.num_hidden_layers)),
        embedding_multiplier=config.embedding_multiplier,
        logits_multiplier=1 / config.logits_scaling,
    )


def experts_of(config: Config) -> MoEShape:
    # A softmax over the chosen logits is the renormalised softmax over all.
    routing = Routing(
        experts=config.num_local_experts,
        top_k=config.num_experts_per_tok,
        renormalize=True,
        scale=config.residual_multiplier,
    )
    return MoEShape(hidden_size=config.hidden_size, width=config.intermediate_size, routing=routing, names=_NAMES)
