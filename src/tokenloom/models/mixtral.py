"""Mixtral."""

from collections.abc import Iterator

from tokenloom.layers.attention import Attention
from tokenloom.layers.base import Site
from tokenloom.models.decoder import Block, Config, Decoder, attention_shape, require_silu, window_of
from tokenloom.moe.layer import MoE
from tokenloom.moe.shape import MoEShape, Names, Routing

_NAMES = Names(block="block_sparse_moe", one_by_one=("w1", "w3", "w2"))


def mixtral(site: Site, config: Config) -> Decoder:
    require_silu(config)
    return Decoder(site, config, _blocks(site, config))


def _blocks(site: Site, config: Config) -> Iterator[Block]:
    routing = Routing(experts=config.num_local_experts, top_k=config.num_experts_per_tok, renormalize=True)
    experts = MoEShape(hidden_size=config.hidden_size, width=config.intermediate_size, routing=routing, names=_NAMES)
    for layer in range(config.num_hidden_layers):
        attention = Attention(site, attention_shape(config, window=window_of(config, layer)))
        yield Block(site, config, attention, MoE(site, experts))
