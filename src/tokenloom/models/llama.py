"""Llama, and the dense families that differ from it only in options."""

from collections.abc import Iterator
from dataclasses import replace

from tokenloom.layers.attention import Attention, AttentionShape
from tokenloom.layers.base import Site
from tokenloom.layers.mlp import GatedMLP
from tokenloom.models.decoder import Block, Config, Decoder, attention_shape, require_silu, window_of


def llama(site: Site, config: Config) -> Decoder:
    shape = attention_shape(config, qkv_bias=config.attention_bias, output_bias=config.attention_bias)
    return Decoder(site, config, _blocks(site, config, shape, mlp_bias=config.mlp_bias))


def mistral(site: Site, config: Config) -> Decoder:
    return Decoder(site, config, _blocks(site, config, attention_shape(config), windows=True))


def qwen2(site: Site, config: Config) -> Decoder:
    return Decoder(site, config, _blocks(site, config, attention_shape(config, qkv_bias=True), windows=True))


def qwen3(site: Site, config: Config) -> Decoder:
    bias = config.attention_bias
    shape = attention_shape(config, qkv_bias=bias, output_bias=bias, qk_norm_eps=config.rms_norm_eps)
    return Decoder(site, config, _blocks(site, config, shape, windows=True))


def granite(site: Site, config: Config) -> Decoder:
    bias = config.attention_bias
    shape = attention_shape(
        config,
        qkv_bias=bias,
        output_bias=bias,
        scale=config.attention_multiplier,
        multiplier=config.residual_multiplier,
    )
    return Decoder(
        site,
        config,
        _blocks(site, config, shape, mlp_bias=config.mlp_bias),
        embedding_multiplier=config.embedding_multiplier,
        logits_multiplier=1 / config.logits_scaling,
    )


def _blocks(
    site: Site, config: Config, shape: AttentionShape, *, windows: bool = False, mlp_bias: bool = False
) -> Iterator[Block]:
    require_silu(config)
    for layer in range(config.num_hidden_layers):
        attention = Attention(site, replace(shape, window=window_of(config, layer) if windows else None))
        mlp = GatedMLP(site, config.hidden_size, config.intermediate_size, bias=mlp_bias, multiplier=shape.multiplier)
        yield Block(site, config, attention, mlp)
