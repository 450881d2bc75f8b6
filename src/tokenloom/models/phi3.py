"""Phi-3 and Phi-4: Llama's block, with stacked matrices, partial rotary and LongRoPE."""

from tokenloom.layers.attention import Attention, stacked_qkv
from tokenloom.layers.base import Site
from tokenloom.layers.stacked_mlp import StackedMLP
from tokenloom.models.decoder import Block, Config, Decoder, attention_shape, partial_rotary, require_silu


def phi3(site: Site, config: Config) -> Decoder:
    require_silu(config)
    return Decoder(site, config, (_block(site, config) for _ in range(config.num_hidden_layers)))


def _block(site: Site, config: Config) -> Block:
    shape = attention_shape(config, **partial_rotary(config), window=config.sliding_window)
    mlp = StackedMLP(site, config.hidden_size, config.intermediate_size, ("gate_up_proj", "down_proj"))
    return Block(site, config, Attention(site, shape, stacked_qkv), mlp)
