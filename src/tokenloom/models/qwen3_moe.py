"""Qwen3 with experts, and the text model of Qwen3-VL with experts."""

from collections.abc import Iterator

from tokenloom.layers.attention import Attention
from tokenloom.layers.base import Site
from tokenloom.layers.mlp import GatedMLP
from tokenloom.models.decoder import Block, Config, Decoder, attention_shape, require_silu, window_of
from tokenloom.moe.layer import MoE
from tokenloom.moe.shape import MoEShape, Names, Routing


def qwen3_moe(site: Site, config: Config) -> Decoder:
    require_silu(config)
    return Decoder(site, config, _blocks(site, config))


def is_dense_layer(config: Config, layer: int) -> bool:
    return bool(layer in config.mlp_only_layers or not config.num_experts or (layer + 1) % config.decoder_sparse_step)


def _blocks(site: Site, config: Config) -> Iterator[Block]:
    bias = config.attention_bias
    is_vl = config.model_type == "qwen3_vl_moe_text"
    routing = Routing(
        experts=config.num_experts, top_k=config.num_experts_per_tok, renormalize=is_vl or config.norm_topk_prob
    )
    experts = MoEShape(
        hidden_size=config.hidden_size,
        width=config.moe_intermediate_size,
        routing=routing,
        names=Names(may_be_transposed=is_vl),
    )
    for layer in range(config.num_hidden_layers):
        shape = attention_shape(
            config, qkv_bias=bias, output_bias=bias, qk_norm_eps=config.rms_norm_eps, window=window_of(config, layer)
        )
        is_dense = is_dense_layer(config, layer)
        mlp = GatedMLP(site, config.hidden_size, config.intermediate_size) if is_dense else MoE(site, experts)
        yield Block(site, config, Attention(site, shape), mlp)
