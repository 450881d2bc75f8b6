"""MiniMax-M2: queries and keys normed over all heads, partial rotary, and experts with sigmoid routing."""

from tokenloom.layers.attention import FullNormAttention
from tokenloom.layers.base import Site
from tokenloom.models.decoder import Block, Config, Decoder, attention_shape, partial_rotary, require, require_silu
from tokenloom.moe.layer import MoE
from tokenloom.moe.shape import MoEShape, Names, Routing

_NAMES = Names(block="block_sparse_moe", one_by_one=("w1", "w3", "w2"), correction="e_score_correction_bias")


def minimax_m2(site: Site, config: Config) -> Decoder:
    require_silu(config)
    # transformers ignores these, which the checkpoints' own code obeys.
    require(config, scoring_func="sigmoid", qk_norm_type="per_layer", use_qk_norm=True, use_routing_bias=True)
    require(config, shared_intermediate_size=0, sliding_window=None)
    routing = Routing(
        experts=config.num_local_experts, top_k=config.num_experts_per_tok, scoring="sigmoid", renormalize=True
    )
    experts = MoEShape(
        hidden_size=config.hidden_size, width=config.intermediate_size, routing=routing, corrected=True, names=_NAMES
    )
    rotary = partial_rotary(config)
    if "partial_rotary_factor" not in rotary["rope"]:  # transformers 5.17 does not derive it from the published name
        rotary["rotary_size"] = getattr(config, "rotary_dim", None) or rotary["rotary_size"]
    shape = attention_shape(config, **rotary)
    blocks = (
        Block(site, config, FullNormAttention(site, shape, config.rms_norm_eps), MoE(site, experts))
        for _ in range(config.num_hidden_layers)
    )
    return Decoder(site, config, blocks)
