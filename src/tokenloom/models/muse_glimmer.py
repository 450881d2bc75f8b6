"""Muse-Glimmer's text model: norms around each branch, gated attention, and rotary only in some layers."""

from tokenloom.core.errors import ModelError
from tokenloom.layers.attention import Attention, gate_beside_qkv
from tokenloom.layers.base import Site
from tokenloom.layers.mlp import GatedMLP
from tokenloom.layers.norm import GainlessNorm, ZeroCentredNorm
from tokenloom.models.decoder import Config, Decoder, SandwichBlock, attention_shape, require, rope_of, window_of
from tokenloom.parallel.placement import ModuleSpec


def muse_glimmer(site: Site, config: Config) -> Decoder:
    require(config, hidden_activation="silu", attention_bias=False)
    if not config.head_dim:
        raise ModelError("The config is not valid: head_dim must be above 0.")
    return Decoder(
        site,
        config,
        (_block(site, config, layer) for layer in range(config.num_hidden_layers)),
        after_embedding={"embed_norm": EmbeddingNorm(site, config.hidden_size, config.rms_norm_eps)},
        logits_multiplier=config.output_multiplier,
        logits_cap=config.final_logit_softcapping,
    )


class EmbeddingNorm(GainlessNorm):
    """It replaces the embedding, and so is not of the kind that opens a residual branch."""

    spec = ModuleSpec()


def _block(site: Site, config: Config, layer: int) -> SandwichBlock:
    rope, theta = rope_of(config), config.layer_rope_theta[layer]
    if theta and theta != rope["rope_theta"]:
        raise ModelError(f"layer_rope_theta has {theta}; each must be 0, or rope_theta ({rope['rope_theta']}).")
    shape = attention_shape(
        config,
        rope=rope if theta else None,
        scale=config.qk_scale_factor * config.head_dim**-0.5,
        window=window_of(config, layer),
        qk_norm_eps=config.rms_norm_eps,
        norm=GainlessNorm,
    )
    mlp = GatedMLP(site, config.hidden_size, config.intermediate_size)
    attention = Attention(site, shape, gate_beside_qkv)
    return SandwichBlock(site, config, attention, mlp, norm=ZeroCentredNorm, post_norm_eps=config.post_norm_eps)
