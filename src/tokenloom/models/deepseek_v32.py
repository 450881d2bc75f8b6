"""DeepSeek-V3.2 and GLM-5: DeepSeek-V3 with sparse attention. In GLM-5.2, several layers share one indexer's choice."""

from tokenloom.core.errors import ModelError
from tokenloom.layers.base import Site
from tokenloom.layers.indexer import IndexerShape
from tokenloom.layers.sparse_attention import SparseLatentAttention
from tokenloom.models.decoder import Block, Config, Decoder, require
from tokenloom.models.deepseek_v3 import check_settings, latent_shape, mlp_of


def deepseek_v32(site: Site, config: Config) -> Decoder:
    check_settings(config)
    # transformers ignores these, which other engines obey.
    require(config, rope_interleave=True, indexer_rope_interleave=config.model_type == "glm_moe_dsa")
    return Decoder(site, config, (block(site, config, layer) for layer in range(config.num_hidden_layers)))


def block(site: Site, config: Config, layer: int) -> Block:
    is_glm = config.model_type == "glm_moe_dsa"
    kind = config.indexer_types[layer] if is_glm and layer < config.num_hidden_layers else "full"
    if kind != "full" and (kind != "shared" or layer == 0):
        raise ModelError(f"indexer_types has {kind!r} for layer {layer}; it must be full or, after the first, shared.")
    index = IndexerShape(
        hidden_size=config.hidden_size,
        heads=config.index_n_heads,
        head_size=config.index_head_dim,
        budget=config.index_topk,
    )
    attention = SparseLatentAttention(
        site, latent_shape(config), index, has_indexer=kind == "full", interleaved_index=is_glm
    )
    return Block(site, config, attention, mlp_of(site, config, layer))
