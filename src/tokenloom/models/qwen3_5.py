"""Qwen3.5, dense and with experts, and Qwen3-Next: gated delta-net layers between gated full-attention layers."""

from torch import nn

from tokenloom.core.errors import ModelError
from tokenloom.layers.attention import Attention, AttentionShape, gate_in_queries
from tokenloom.layers.base import Site
from tokenloom.layers.delta_net import DeltaShape, GatedDeltaNet
from tokenloom.layers.mlp import GatedMLP
from tokenloom.layers.norm import ZeroCentredNorm
from tokenloom.models.decoder import Block, Config, Decoder, attention_shape, partial_rotary, require_silu
from tokenloom.models.qwen3_moe import is_dense_layer
from tokenloom.moe.layer import MoE
from tokenloom.moe.shape import MoEShape, Names, Routing


def qwen3_5(site: Site, config: Config) -> Decoder:
    require_silu(config)
    blocks = (block(site, config, layer) for layer in range(config.num_hidden_layers))
    return Decoder(site, config, blocks, norm=ZeroCentredNorm)


def block(site: Site, config: Config, layer: int) -> Block:
    """A layer past the model's last, as the one that predicts drafts is, has full attention."""
    kind = config.layer_types[layer] if layer < config.num_hidden_layers else "full_attention"
    mlp = _mlp(site, config, layer)
    if kind == "full_attention":
        return Block(
            site, config, Attention(site, full_attention_shape(config), gate_in_queries), mlp, norm=ZeroCentredNorm
        )
    if kind != "linear_attention":
        raise ModelError(f"layer_types names {kind!r}, which {config.model_type} models do not have.")
    return Block(
        site, config, GatedDeltaNet(site, delta_shape(config)), mlp, norm=ZeroCentredNorm, attention_name="linear_attn"
    )


def full_attention_shape(config: Config) -> AttentionShape:
    """Text gives the three axes of the multimodal rotary embedding one position, which makes it the plain one."""
    return attention_shape(
        config,
        **partial_rotary(config),
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        qk_norm_eps=config.rms_norm_eps,
        norm=ZeroCentredNorm,
    )


def delta_shape(config: Config) -> DeltaShape:
    return DeltaShape(
        hidden_size=config.hidden_size,
        value_heads=config.linear_num_value_heads,
        key_heads=config.linear_num_key_heads,
        key_size=config.linear_key_head_dim,
        value_size=config.linear_value_head_dim,
        taps=config.linear_conv_kernel_dim,
        eps=config.rms_norm_eps,
        interleaved=config.model_type == "qwen3_next",
    )


def _mlp(site: Site, config: Config, layer: int) -> nn.Module:
    is_next = config.model_type == "qwen3_next"
    is_dense = is_dense_layer(config, layer) if is_next else config.model_type == "qwen3_5_text"
    if is_dense:
        return GatedMLP(site, config.hidden_size, config.intermediate_size)
    return MoE(site, experts_of(config, renormalize=config.norm_topk_prob if is_next else True))


def experts_of(config: Config, renormalize: bool) -> MoEShape:
    return MoEShape(
        hidden_size=config.hidden_size,
        width=config.moe_intermediate_size,
        routing=Routing(experts=config.num_experts, top_k=config.num_experts_per_tok, renormalize=renormalize),
        shared_width=config.shared_expert_intermediate_size,
        shared_gate=True,
        names=Names(shared="shared_expert"),
    )
