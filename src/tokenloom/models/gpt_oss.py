"""gpt-oss: attention sinks, alternating windows, and experts with biases and a clamped gate."""

from collections.abc import Iterator

from tokenloom.layers.attention import Attention
from tokenloom.layers.base import Site
from tokenloom.models.decoder import Block, Config, Decoder, attention_shape, window_of
from tokenloom.moe.layer import MoE
from tokenloom.moe.shape import Gate, MoEShape, Names, Routing


def gpt_oss(site: Site, config: Config) -> Decoder:
    return Decoder(site, config, _blocks(site, config))


def _blocks(site: Site, config: Config) -> Iterator[Block]:
    experts = MoEShape(
        hidden_size=config.hidden_size,
        width=config.intermediate_size,
        routing=Routing(experts=config.num_local_experts, top_k=config.num_experts_per_tok, renormalize=True),
        bias=True,
        router_bias=True,
        gate=Gate(getattr(config, "swiglu_alpha", 1.702), getattr(config, "swiglu_limit", 7.0), shift=1.0),
        names=Names(router="router", interleaved=True),
    )
    bias = config.attention_bias
    for layer in range(config.num_hidden_layers):
        shape = attention_shape(config, qkv_bias=bias, output_bias=bias, sinks=True, window=window_of(config, layer))
        yield Block(site, config, Attention(site, shape), MoE(site, experts))
