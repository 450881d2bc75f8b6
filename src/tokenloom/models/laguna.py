"""Laguna: sliding and full layers with their own head counts and rotary, a gate on each head, and experts."""

import torch.nn.functional as F
from torch import Tensor, nn

from tokenloom.core.errors import ModelError
from tokenloom.kernels.batch import Batch
from tokenloom.layers.attention import Attention, AttentionShape, attention_spec
from tokenloom.layers.base import Site
from tokenloom.layers.linear import Linear
from tokenloom.layers.mlp import GatedMLP
from tokenloom.layers.norm import RMSNorm
from tokenloom.models.decoder import (
    Block,
    Config,
    Decoder,
    attention_shape,
    is_dense_mlp,
    partial_rotary,
    require,
    require_silu,
    window_of,
)
from tokenloom.moe.layer import MoE
from tokenloom.moe.shape import MoEShape, Names, Routing

_NAMES = Names(shared="shared_expert", correction="experts.e_score_correction_bias")
_GATES_BY_HEAD = {True: True, "per-head": True, "per-element": False}


def laguna(site: Site, config: Config) -> Decoder:
    require_silu(config)
    require(config, moe_router_logit_softcapping=0.0, swa_attention_sink_enabled=False, norm_topk_prob=True)
    if config.gating not in _GATES_BY_HEAD:
        raise ModelError(f"gating {config.gating!r} is not supported; per-head and per-element are.")
    return Decoder(site, config, (_block(site, config, layer) for layer in range(config.num_hidden_layers)))


class SoftplusGatedAttention(Attention):
    """Each head's output, or each of its channels, is scaled by softplus(g_proj(x))."""

    spec = attention_spec()

    def __init__(self, site: Site, shape: AttentionShape, by_head: bool) -> None:
        super().__init__(site, shape)
        self.g_proj = Linear(site, shape.hidden_size, self.heads.query_heads if by_head else self.heads.queries)
        self._softplus = site.kernels.plain(F.softplus)

    def forward(self, x: Tensor, batch: Batch, norm: RMSNorm | None, residual: Tensor | None) -> Tensor:
        by_head = (len(self.heads.query_heads), -1)
        gate = self._softplus(self.g_proj.forward(x, norm)).unflatten(1, by_head)
        attn_output = self._attend(self.qkv_proj.forward(x, norm), batch).unflatten(1, by_head)
        return self.o_proj.forward((attn_output * gate).flatten(1), residual=residual)


def _block(site: Site, config: Config, layer: int) -> Block:
    shape = attention_shape(
        config,
        **partial_rotary(config, layer),
        heads=config.num_attention_heads_per_layer[layer],
        window=window_of(config, layer),
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        qk_norm_eps=config.rms_norm_eps,
    )
    attention = SoftplusGatedAttention(site, shape, _GATES_BY_HEAD[config.gating])
    return Block(site, config, attention, _mlp(site, config, layer))


def _mlp(site: Site, config: Config, layer: int) -> nn.Module:
    if is_dense_mlp(config, layer):
        return GatedMLP(site, config.hidden_size, config.intermediate_size)
    routing = Routing(
        experts=config.num_experts,
        top_k=config.num_experts_per_tok,
        scoring="sigmoid",
        renormalize=True,
        scale=config.moe_routed_scaling_factor,
    )
    shape = MoEShape(
        hidden_size=config.hidden_size,
        width=config.moe_intermediate_size,
        routing=routing,
        shared_width=config.shared_expert_intermediate_size,
        corrected=True,
        names=_NAMES,
    )
    return MoE(site, shape)
