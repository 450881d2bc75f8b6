"""GLM-4.5 and its successors: grouped sigmoid routing, shared experts, and rotary on a part of each head."""

from tokenloom.layers.attention import Attention
from tokenloom.layers.base import Site
from tokenloom.layers.mlp import GatedMLP
from tokenloom.models.decoder import Block, Config, Decoder, attention_shape, partial_rotary, require_silu
from tokenloom.models.deepseek_v3 import experts_of
from tokenloom.moe.layer import MoE


def glm4_moe(site: Site, config: Config) -> Decoder:
    require_silu(config)
    return Decoder(site, config, (block(site, config, layer) for layer in range(config.num_hidden_layers)))


def block(site: Site, config: Config, layer: int) -> Block:
    shape = attention_shape(
        config,
        **partial_rotary(config),
        qkv_bias=config.attention_bias,
        qk_norm_eps=config.rms_norm_eps if config.use_qk_norm else None,
    )
    is_dense = layer < config.first_k_dense_replace
    mlp = GatedMLP(site, config.hidden_size, config.intermediate_size) if is_dense else MoE(site, experts_of(config))
    return Block(site, config, Attention(site, shape), mlp)
