"""Llama, and the dense families that differ from it only in options.

Qwen2.5-VL's and Qwen3-VL's text models are among them: text has one position on all three axes of their rotary.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tokenloom.core.errors import ModelError
from tokenloom.layers.attention import Attention, AttentionShape
from tokenloom.layers.base import Site
from tokenloom.layers.mlp import GatedMLP
from tokenloom.layers.paged_attention import TransformFactory, scale_queries
from tokenloom.models.decoder import Block, Config, Decoder, attention_shape, require_silu, rope_of, window_of


def llama(site: Site, config: Config) -> Decoder:
    shape = attention_shape(config, qkv_bias=config.attention_bias, output_bias=config.attention_bias)
    return Decoder(site, config, _blocks(site, config, shape, mlp_bias=config.mlp_bias))


def mistral(site: Site, config: Config) -> Decoder:
    """Also Ministral 3, whose queries grow with their position."""
    rope, transforms = rope_of(config), []
    if config.model_type == "ministral3" and rope.get("llama_4_scaling_beta"):
        transforms.append(scale_queries(rope["llama_4_scaling_beta"], rope["original_max_position_embeddings"]))
    return Decoder(site, config, _blocks(site, config, attention_shape(config), windows=True, transforms=transforms))


def qwen2(site: Site, config: Config) -> Decoder:
    return Decoder(site, config, _blocks(site, config, attention_shape(config, qkv_bias=True), windows=True))


def qwen3(site: Site, config: Config) -> Decoder:
    bias = config.attention_bias
    shape = attention_shape(config, qkv_bias=bias, output_bias=bias, qk_norm_eps=config.rms_norm_eps)
    return Decoder(site, config, _blocks(site, config, shape, windows=config.model_type != "qwen3_vl_text"))


def smollm3(site: Site, config: Config) -> Decoder:
    """Some layers have no rotary positions: those for which `no_rope_layers`, despite its name, has a zero."""
    shape = attention_shape(config, qkv_bias=config.attention_bias, output_bias=config.attention_bias)
    unrotated = [layer for layer, rotates in enumerate(config.no_rope_layers) if not rotates]
    return Decoder(
        site, config, _blocks(site, config, shape, windows=True, mlp_bias=config.mlp_bias, unrotated=unrotated)
    )


def smolvlm(site: Site, config: Config) -> Decoder:
    """SmolVLM and Idefics3 wrap whichever text model their config names."""
    families = {"llama": llama, "mistral": mistral, "qwen2": qwen2, "qwen3": qwen3, "smollm3": smollm3}
    if config.model_type not in families:
        raise ModelError(f"A text model of the type {config.model_type} is not supported in this family.")
    return families[config.model_type](site, config)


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
    site: Site,
    config: Config,
    shape: AttentionShape,
    *,
    windows: bool = False,
    mlp_bias: bool = False,
    unrotated: Sequence[int] = (),
    transforms: Sequence[TransformFactory] = (),
) -> Iterator[Block]:
    require_silu(config)
    for layer in range(config.num_hidden_layers):
        window, rope = window_of(config, layer) if windows else None, None if layer in unrotated else shape.rope
        attention = Attention(site, replace(shape, window=window, rope=rope), transforms=transforms)
        mlp = GatedMLP(site, config.hidden_size, config.intermediate_size, bias=mlp_bias, multiplier=shape.multiplier)
        yield Block(site, config, attention, mlp)
