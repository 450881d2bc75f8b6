"""Gemma 3's text model: norms around each branch, sliding and full layers with their own rotary, and GELU gates."""

import torch

from tokenloom.layers.attention import Attention
from tokenloom.layers.base import Site
from tokenloom.layers.mlp import GatedMLP
from tokenloom.layers.norm import ZeroCentredNorm
from tokenloom.models.decoder import (
    Config,
    Decoder,
    SandwichBlock,
    activation_of,
    attention_shape,
    require,
    rope_of,
    window_of,
)


def gemma3(site: Site, config: Config) -> Decoder:
    require(config, attn_logit_softcapping=None)
    if config.use_bidirectional_attention:
        require(config, use_bidirectional_attention=False)
    return Decoder(
        site,
        config,
        (_block(site, config, layer) for layer in range(config.num_hidden_layers)),
        norm=ZeroCentredNorm,
        embedding_multiplier=embedding_scale(site, config.hidden_size),
        logits_cap=config.final_logit_softcapping,
    )


def embedding_scale(site: Site, width: int) -> float:
    """The root of the width, rounded to the model's dtype as it was in training."""
    return torch.tensor(width**0.5, dtype=site.dtype, device="cpu").item()


def _block(site: Site, config: Config, layer: int) -> SandwichBlock:
    shape = attention_shape(
        config,
        rope=rope_of(config, layer),
        scale=config.query_pre_attn_scalar**-0.5,
        window=window_of(config, layer),
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        qk_norm_eps=config.rms_norm_eps,
        norm=ZeroCentredNorm,
    )
    mlp = GatedMLP(
        site, config.hidden_size, config.intermediate_size, activation=activation_of(config.hidden_activation)
    )
    return SandwichBlock(site, config, Attention(site, shape), mlp, norm=ZeroCentredNorm)
