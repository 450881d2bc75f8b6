"""Granite 4: Mamba-2 layers between attention layers, each followed by a shared MLP and, in some models, experts."""

import math

from torch import nn

from tokenloom.core.errors import ModelError
from tokenloom.layers.attention import Attention
from tokenloom.layers.base import Site
from tokenloom.layers.mamba import Mamba2, MambaShape
from tokenloom.layers.norm import RMSNorm
from tokenloom.layers.stacked_mlp import StackedMLP
from tokenloom.models.decoder import Config, Decoder, attention_shape, require_set, require_silu, rope_of
from tokenloom.models.granite_moe import experts_of
from tokenloom.moe.layer import MoE
from tokenloom.parallel.equations import Equation, Parallel, Residual


def granite_hybrid(site: Site, config: Config) -> Decoder:
    require_silu(config)
    require_set(config, "logits_scaling", "residual_multiplier", "embedding_multiplier", "num_experts_per_tok")
    require_set(config, "mamba_n_groups", "mamba_d_state", "mamba_d_conv")
    return Decoder(
        site,
        config,
        (GraniteHybridBlock(site, config, layer) for layer in range(config.num_hidden_layers)),
        embedding_multiplier=config.embedding_multiplier,
        logits_multiplier=1 / config.logits_scaling,
    )


class GraniteHybridBlock(nn.Module):
    """Each branch applies `residual_multiplier` in its own last kernel."""

    def __init__(self, site: Site, config: Config, layer: int) -> None:
        super().__init__()
        hidden, kind = config.hidden_size, config.layer_types[layer]
        if kind not in ("linear_attention", "full_attention"):
            raise ModelError(f"layer_types names {kind!r}, which {config.model_type} models do not have.")
        self.input_layernorm = RMSNorm(site, hidden, config.rms_norm_eps)
        self.mamba = _mamba(site, config) if kind == "linear_attention" else None
        self.self_attn = _attention(site, config) if kind == "full_attention" else None
        self.post_attention_layernorm = RMSNorm(site, hidden, config.rms_norm_eps)
        self.block_sparse_moe = MoE(site, experts_of(config)) if config.num_local_experts else None
        self.shared_mlp = StackedMLP(
            site, hidden, config.shared_intermediate_size, ("input_linear", "output_linear"), config.residual_multiplier
        )

    def equations(self) -> Equation:
        mixer = self.mamba or self.self_attn
        assert mixer is not None
        mlp = self.shared_mlp if self.block_sparse_moe is None else Parallel(self.block_sparse_moe, self.shared_mlp)
        return [
            Residual(pre_norm=self.input_layernorm, body=mixer),
            Residual(pre_norm=self.post_attention_layernorm, body=mlp),
        ]


def _attention(site: Site, config: Config) -> Attention:
    shape = attention_shape(
        config,
        rope=rope_of(config) if config.position_embedding_type == "rope" else None,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        scale=config.attention_multiplier,
        multiplier=config.residual_multiplier,
    )
    return Attention(site, shape)


def _mamba(site: Site, config: Config) -> Mamba2:
    shape = MambaShape(
        hidden_size=config.hidden_size,
        heads=config.mamba_n_heads,
        head_size=config.mamba_d_head,
        groups=config.mamba_n_groups,
        state_size=config.mamba_d_state,
        taps=config.mamba_d_conv,
        eps=config.rms_norm_eps,
        step_limits=config.time_step_limit or (0.0, math.inf),
        bias=config.mamba_proj_bias,
        convolution_bias=config.mamba_conv_bias,
        multiplier=config.residual_multiplier,
    )
    return Mamba2(site, shape)
