"""Gemma 4's text models. Beyond Gemma 3: wider heads in the full layers, whose keys may double as values; experts
beside the MLP; and in the small models, per-layer inputs and last layers that share earlier layers' KV cache."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from tokenloom.core.errors import ModelError
from tokenloom.kernels.ops.routing import Held
from tokenloom.layers.attention import Attention, SharedKVAttention, keys_as_values, separate_qkv
from tokenloom.layers.base import Layer, Site
from tokenloom.layers.mlp import GatedMLP
from tokenloom.layers.norm import RMSNorm
from tokenloom.layers.paged_attention import norm_values
from tokenloom.layers.per_layer_inputs import PerLayerGate, PerLayerInputs, PerLayerProjection
from tokenloom.layers.pieces import Piece, TensorPiece
from tokenloom.models.decoder import (
    Config,
    Decoder,
    SandwichBlock,
    activation_of,
    attention_shape,
    require,
    require_set,
    rope_of,
    window_of,
)
from tokenloom.models.gemma3 import embedding_scale
from tokenloom.moe.layer import MoE
from tokenloom.moe.pipeline import Routed
from tokenloom.moe.shape import MoEShape, Names, Routing
from tokenloom.parallel.equations import Equation, Parallel, Residual
from tokenloom.parallel.placement import ModuleSpec


def gemma4(site: Site, config: Config) -> Decoder:
    after_embedding = {}
    if size := _per_layer_size(config):
        require(config, vocab_size_per_layer_input=config.vocab_size, hidden_activation="gelu_pytorch_tanh")
        sizes = config.vocab_size, config.hidden_size, config.num_hidden_layers, size
        after_embedding["per_layer_inputs"] = PerLayerInputs(site, *sizes, config.rms_norm_eps)
    sources: dict[str, Attention] = {}
    return Decoder(
        site,
        config,
        (Gemma4Block(site, config, layer, sources) for layer in range(config.num_hidden_layers)),
        embedding_multiplier=embedding_scale(site, config.hidden_size),
        after_embedding=after_embedding,
        logits_cap=config.final_logit_softcapping,
    )


class Gemma4Block(SandwichBlock):
    """`sources` has the latest layer of each type that owns its KV cache. A block that owns one enters itself."""

    def __init__(self, site: Site, config: Config, layer: int, sources: dict[str, Attention]) -> None:
        hidden, eps = config.hidden_size, config.rms_norm_eps
        shares_kv = layer >= config.num_hidden_layers - config.num_kv_shared_layers
        width = config.intermediate_size * (2 if shares_kv and config.use_double_wide_mlp else 1)
        mlp = GatedMLP(site, hidden, width, activation=activation_of(config.hidden_activation))
        super().__init__(site, config, _attention(site, config, layer, sources, shares_kv), mlp)
        self._has_experts = getattr(config, "enable_moe_block", False)
        if self._has_experts:
            self.post_feedforward_layernorm_1 = RMSNorm(site, hidden, eps)
            self.pre_feedforward_layernorm_2 = RMSNorm(site, hidden, eps)
            shape = _experts_of(config)
            self.router = RouterScales(site, hidden, config.num_experts, eps)
            self.experts = Gemma4Experts(site, shape, self.router, self.pre_feedforward_layernorm_2)
            self.post_feedforward_layernorm_2 = RMSNorm(site, hidden, eps)
        self._per_layer_size = _per_layer_size(config)
        if self._per_layer_size:
            self.per_layer_input_gate = PerLayerGate(site, hidden, self._per_layer_size, layer)
            self.per_layer_projection = PerLayerProjection(site, self._per_layer_size, hidden)
            self.post_per_layer_input_norm = RMSNorm(site, hidden, eps)
        self.layer_scalar = LayerScalar(site)

    def equations(self) -> Equation:
        feed_forward: Equation = [self.pre_feedforward_layernorm, self.mlp]
        if self._has_experts:
            dense = [feed_forward, self.post_feedforward_layernorm_1]
            feed_forward = Parallel(dense, [self.experts, self.post_feedforward_layernorm_2])
        branches = [
            Residual(self.input_layernorm, self.self_attn, self.post_attention_layernorm),
            Residual(body=feed_forward, post_norm=self.post_feedforward_layernorm),
        ]
        if self._per_layer_size:
            body = [self.per_layer_input_gate, self.per_layer_projection]
            branches.append(Residual(body=body, post_norm=self.post_per_layer_input_norm))
        return [branches, self.layer_scalar]


class LayerScalar(Layer):
    """Scales a block's whole result, the residual included, by a learned number."""

    spec = ModuleSpec()

    def __init__(self, site: Site) -> None:
        super().__init__()
        self.value = site.parameter(1)

    def forward(self, x: Tensor) -> Tensor:
        return x.mul_(self.value)

    def pieces(self, name: str) -> Iterator[Piece]:
        yield TensorPiece(name, [1], self.value, mean=1.0)


class RouterScales(RMSNorm):
    """The router's own norm, and the learned factor on each expert's routing weight."""

    def __init__(self, site: Site, hidden_size: int, experts: int, eps: float) -> None:
        super().__init__(site, hidden_size, eps)
        self.weight = site.parameter(hidden_size, dtype=torch.float32)
        self.per_expert_scale = site.parameter(experts, dtype=torch.float32)

    def pieces(self, name: str) -> Iterator[Piece]:
        width = len(self.weight)
        yield TensorPiece(
            f"{name}.scale", [width], self.weight, transform=lambda x: x.float() * width**-0.5, mean=width**0.5
        )
        yield TensorPiece(f"{name}.per_expert_scale", self.per_expert_scale.shape, self.per_expert_scale, mean=1.0)


class Gemma4Experts(MoE):
    """The router and the experts each read the residual through a norm of their own."""

    def __init__(self, site: Site, shape: MoEShape, router: RouterScales, input_norm: RMSNorm) -> None:
        super().__init__(site, shape)
        self._norms = router, input_norm  # in a tuple, since they have their names in the block

    def router_logits(self, x: Tensor, norm: RMSNorm | None) -> tuple[Tensor, Tensor]:
        assert norm is None
        router, input_norm = self._norms
        return super().router_logits(x, router)[0], input_norm.forward(x)

    def route(self, logits: Tensor, held: Held, token_mask: Tensor | None) -> Routed:
        scales = self._norms[0].per_expert_scale
        return Routed(*self._choose[len(logits)](logits, self._routing, held, None, token_mask, scales))


def _per_layer_size(config: Config) -> int:
    return getattr(config, "hidden_size_per_layer_input", 0) or 0


def _attention(site: Site, config: Config, layer: int, sources: dict[str, Attention], shares_kv: bool) -> nn.Module:
    kind = config.layer_types[layer]
    shape = attention_shape(
        config.per_layer_config[layer],
        rope=rope_of(config, layer),
        scale=1.0,
        window=window_of(config, layer),
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        qk_norm_eps=config.rms_norm_eps,
    )
    if shares_kv:
        if kind not in sources or sources[kind].shape != shape:
            raise ModelError(f"num_kv_shared_layers leaves layer {layer} no earlier layer of its shape to share with.")
        return SharedKVAttention(site, sources[kind])
    projection = keys_as_values if config.attention_k_eq_v and kind == "full_attention" else separate_qkv
    sources[kind] = Attention(site, shape, projection, [norm_values(config.rms_norm_eps)])
    return sources[kind]


def _experts_of(config: Config) -> MoEShape:
    require_set(config, "num_experts", "top_k_experts", "moe_intermediate_size")
    return MoEShape(
        hidden_size=config.hidden_size,
        width=config.moe_intermediate_size,
        routing=Routing(experts=config.num_experts, top_k=config.top_k_experts, renormalize=True),
        gate=activation_of(config.hidden_activation),
        names=Names(block="", router="router.proj"),
    )
