"""The decoder and the block that the families share, with transformers' module names, and readers of their configs."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from tokenloom.core.errors import ModelError
from tokenloom.layers.attention import AttentionShape
from tokenloom.layers.base import Site
from tokenloom.layers.embedding import Embedding, Head
from tokenloom.layers.norm import RMSNorm
from tokenloom.loading.description import Config as Config
from tokenloom.parallel.equations import Equation, Residual


class Block(nn.Module):
    """The pre-norm transformer block."""

    def __init__(
        self,
        site: Site,
        config: Config,
        attention: nn.Module,
        mlp: nn.Module,
        *,
        norm: type[RMSNorm] = RMSNorm,
        attention_name: str = "self_attn",
    ) -> None:
        super().__init__()
        self.input_layernorm = norm(site, config.hidden_size, config.rms_norm_eps)
        self._attention_name = attention_name
        self.add_module(attention_name, attention)
        self.post_attention_layernorm = norm(site, config.hidden_size, config.rms_norm_eps)
        self.mlp = mlp

    def equations(self) -> Equation:
        return [
            Residual(pre_norm=self.input_layernorm, body=self.get_submodule(self._attention_name)),
            Residual(pre_norm=self.post_attention_layernorm, body=self.mlp),
        ]


class Decoder(nn.Module):
    """A causal language model: the embedding, the blocks, the final norm and the head, in that order."""

    def __init__(
        self,
        site: Site,
        config: Config,
        blocks: Iterable[nn.Module],
        *,
        norm: type[RMSNorm] = RMSNorm,
        embedding_multiplier: float = 1.0,
        logits_multiplier: float = 1.0,
    ) -> None:
        super().__init__()
        embedding = Embedding(site, config.vocab_size, config.hidden_size, embedding_multiplier)
        self.model = nn.Module()
        self.model.embed_tokens = embedding
        self.model.layers = nn.ModuleList(blocks)
        self.model.norm = norm(site, config.hidden_size, config.rms_norm_eps)
        self.lm_head = Head(site, embedding, tied=config.tie_word_embeddings, multiplier=logits_multiplier)


def rope_of(config: Config, may_be_partial: bool = False) -> dict[str, Any]:
    """The config's rotary parameters, with YaRN's factor filled in."""
    rope = dict(config.rope_parameters)
    if "rope_theta" not in rope:
        raise ModelError("rope_parameters that differ by layer type are not supported.")
    if rope.get("partial_rotary_factor", 1.0) != 1.0 and not may_be_partial:
        raise ModelError(f"partial_rotary_factor is not supported for {config.model_type} models.")
    if rope.get("rope_type") == "yarn" and rope.get("factor") is None:
        rope["factor"] = config.max_position_embeddings / rope["original_max_position_embeddings"]
    return rope


def attention_shape(config: Config, **options: Any) -> AttentionShape:
    """The shape of a layer's attention: the sizes that every config names alike, and the family's own options."""
    return AttentionShape(
        hidden_size=config.hidden_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        rope=rope_of(config, may_be_partial="rotary_size" in options),
        **options,
    )


def window_of(config: Config, layer: int) -> int | None:
    """A layer's sliding window, by `layer_types`. In a config without them, every layer has `sliding_window`."""
    layer_types = getattr(config, "layer_types", None)
    if not layer_types:
        return config.sliding_window
    if layer_types[layer] == "full_attention":
        return None
    if layer_types[layer] != "sliding_attention":
        raise ModelError(f"layer_types names {layer_types[layer]!r}, which {config.model_type} models do not have.")
    if not config.sliding_window:
        raise ModelError("layer_types names sliding_attention, but sliding_window is not set or not turned on.")
    return config.sliding_window


def require_silu(config: Config) -> None:
    if config.hidden_act not in ("silu", "swish"):
        raise ModelError(f"hidden_act {config.hidden_act!r} is not supported; only silu is.")
