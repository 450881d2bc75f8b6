"""Qwen4 and Qwen3.8-Flash-Next: Qwen3.5's layers on several residual streams, with block-sparse attention, and in some
layers an n-gram embedding."""

from torch import nn

from tokenloom.core.errors import ModelError
from tokenloom.layers.base import Site
from tokenloom.layers.delta_net import GatedDeltaNet, SigmoidGatedDeltaNet
from tokenloom.layers.embedding import Embedding, Head
from tokenloom.layers.hyper_connections import Inject, Mix, Repeat, StreamsShape
from tokenloom.layers.indexer import IndexerShape
from tokenloom.layers.mlp import GatedMLP
from tokenloom.layers.ngram_embedding import NgramLayer, NgramShape
from tokenloom.layers.sparse_attention import BlockSparseAttention
from tokenloom.models.decoder import Config, require_silu
from tokenloom.models.qwen3_5 import delta_shape, experts_of, full_attention_shape
from tokenloom.moe.layer import MoE
from tokenloom.parallel.equations import Equation, Residual


class Qwen4(nn.Module):
    """The decoder. A last mix of the streams stands where others have their final norm."""

    def __init__(self, site: Site, config: Config) -> None:
        super().__init__()
        require_silu(config)
        streams = streams_of(config)
        self.model = nn.Module()
        self.model.embed_tokens = embedding = Embedding(site, config.vocab_size, config.hidden_size)
        self.model.repeat = Repeat(streams.streams)
        self.model.layers = nn.ModuleList(
            Qwen4Block(site, config, streams, layer) for layer in range(config.num_hidden_layers)
        )
        self.model.hyper_connection_mixer = Mix(site, streams, injects=False)
        self.lm_head = Head(site, embedding, tied=config.tie_word_embeddings)


def streams_of(config: Config) -> StreamsShape:
    return StreamsShape(
        hidden_size=config.hidden_size, streams=config.hc_count, rank=config.hc_lowrank, eps=config.rms_norm_eps
    )


class Qwen4Block(nn.Module):
    """A layer past the model's last, as the one that predicts drafts is, has attention."""

    def __init__(self, site: Site, config: Config, streams: StreamsShape, layer: int) -> None:
        super().__init__()
        with_ngrams = getattr(config, "ple_layer_ids", [])  # which count from one
        has_ngrams = layer + 1 in with_ngrams
        self.ple = NgramLayer(site, streams, _ngram_shape(config, with_ngrams.index(layer + 1))) if has_ngrams else None
        self.attn_hyper_connection, self.attn_injection = Mix(site, streams), Inject()
        if layer < config.num_hidden_layers and config.layer_types[layer] == "linear_attention":
            self._attention_name = "linear_attn"
            delta_net = SigmoidGatedDeltaNet if config.output_gate_type == "sigmoid" else GatedDeltaNet
            self.linear_attn = delta_net(site, delta_shape(config))
        else:
            self._attention_name = "self_attn"
            self.self_attn = BlockSparseAttention(site, full_attention_shape(config), _indexer_shape(config))
        self.mlp_hyper_connection, self.mlp_injection = Mix(site, streams), Inject()
        is_dense = config.model_type == "qwen4_text"
        self.mlp = (
            GatedMLP(site, config.hidden_size, config.intermediate_size)
            if is_dense
            else MoE(site, experts_of(config, config.norm_topk_prob))
        )

    def equations(self) -> Equation:
        return [
            [] if self.ple is None else Residual(body=self.ple),
            Residual(body=[self.attn_hyper_connection, self.get_submodule(self._attention_name), self.attn_injection]),
            Residual(body=[self.mlp_hyper_connection, self.mlp, self.mlp_injection]),
        ]


def _indexer_shape(config: Config) -> IndexerShape:
    if config.indexer_budget is None:
        raise ModelError("The config has attention layers, but no indexer_budget or other settings of their indexer.")
    return IndexerShape(
        hidden_size=config.hidden_size,
        heads=config.indexer_n_heads,
        head_size=config.indexer_head_dim,
        budget=config.indexer_budget,
        block=config.indexer_compress_ratio,
    )


def _ngram_shape(config: Config, index: int) -> NgramShape:
    return NgramShape(
        index=index,
        vocab_size=config.vocab_size,
        end_token=config.eos_token_id[0] if isinstance(config.eos_token_id, list) else config.eos_token_id,
        longest=config.ngram_size,
        heads_per_length=config.heads_per_ngram,
        width=config.ple_embed_dim,
        least_rows=config.ngram_vocab_size_base,
        row_multiple=config.make_ngram_vocab_size_divisible_by,
        shards=config.split_ngram_parts,
        seed=config.seed,
        taps=config.ple_conv_kernel_size,
    )
