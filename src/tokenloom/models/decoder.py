"""The decoder and the block that the families share, with transformers' module names, and readers of their configs."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from tokenloom.core.errors import ModelError
from tokenloom.kernels.ops.activation import GELU_TANH, SILU, Gate
from tokenloom.layers.attention import AttentionShape
from tokenloom.layers.base import Site
from tokenloom.layers.embedding import Embedding, Head, SoftCappedHead
from tokenloom.layers.norm import RMSNorm
from tokenloom.loading.description import Config as Config
from tokenloom.parallel.equations import Equation, Residual

_ACTIVATIONS = {"silu": SILU, "swish": SILU, "gelu_pytorch_tanh": GELU_TANH}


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


class SandwichBlock(nn.Module):
    """A transformer block with a norm before each branch and another after it, as Gemma has."""

    def __init__(
        self,
        site: Site,
        config: Config,
        attention: nn.Module,
        mlp: nn.Module,
        *,
        norm: type[RMSNorm] = RMSNorm,
        post_norm_eps: float | None = None,
    ) -> None:
        super().__init__()
        hidden, eps = config.hidden_size, config.rms_norm_eps
        post_norm_eps = eps if post_norm_eps is None else post_norm_eps
        self.input_layernorm = norm(site, hidden, eps)
        self.self_attn = attention
        self.post_attention_layernorm = norm(site, hidden, post_norm_eps)
        self.pre_feedforward_layernorm = norm(site, hidden, eps)
        self.mlp = mlp
        self.post_feedforward_layernorm = norm(site, hidden, post_norm_eps)

    def equations(self) -> Equation:
        return [
            Residual(self.input_layernorm, self.self_attn, self.post_attention_layernorm),
            Residual(self.pre_feedforward_layernorm, self.mlp, self.post_feedforward_layernorm),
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
        after_embedding: Mapping[str, nn.Module] | None = None,
        logits_multiplier: float = 1.0,
        logits_cap: float | None = None,
    ) -> None:
        super().__init__()
        embedding = Embedding(site, config.vocab_size, config.hidden_size, embedding_multiplier)
        self.model = nn.Module()
        self.model.embed_tokens = embedding
        for name, module in (after_embedding or {}).items():
            self.model.add_module(name, module)
        self.model.layers = nn.ModuleList(blocks)
        self.model.norm = norm(site, config.hidden_size, config.rms_norm_eps)
        tied = getattr(config, "tie_word_embeddings", False)  # some text configs leave it to the whole model's
        if logits_cap is None:
            self.lm_head = Head(site, embedding, tied=tied, multiplier=logits_multiplier)
        else:
            self.lm_head = SoftCappedHead(site, embedding, tied=tied, multiplier=logits_multiplier, cap=logits_cap)


def rope_of(config: Config, layer: int | None = None, may_be_partial: bool = False) -> dict[str, Any]:
    """The config's rotary parameters, with the factor of a stretch filled in. With `layer`, they may go by its type."""
    rope = config.rope_parameters or {}
    if layer is not None and getattr(config, "layer_types", None):
        rope = rope.get(config.layer_types[layer]) or rope
    if "rope_theta" not in rope:
        raise ModelError(
            f"rope_parameters that differ by layer type are not supported for this {config.model_type} model."
        )
    rope, kind = dict(rope), rope.get("rope_type")
    if rope.get("partial_rotary_factor", 1.0) != 1.0 and not may_be_partial and kind != "proportional":
        raise ModelError(f"partial_rotary_factor is not supported for {config.model_type} models.")
    if kind in ("yarn", "longrope") and rope.get("factor") is None:
        rope["factor"] = config.max_position_embeddings / rope["original_max_position_embeddings"]
    return rope


def partial_rotary(config: Config, layer: int | None = None) -> dict[str, Any]:
    """The options for `attention_shape`, in a family that honours `partial_rotary_factor`."""
    rope = rope_of(config, layer, may_be_partial=True)
    share = 1.0 if rope.get("rope_type") == "proportional" else rope.get("partial_rotary_factor", 1.0)
    return {"rope": rope, "rotary_size": int(_head_size(config) * share)}


def attention_shape(config: Config, **options: Any) -> AttentionShape:
    """The shape of a layer's attention: the sizes that every config names alike, and the family's own options."""
    usual = {
        "hidden_size": config.hidden_size,
        "heads": config.num_attention_heads,
        "kv_heads": config.num_key_value_heads,
        "head_size": _head_size(config),
    }
    if "rope" not in options:
        usual["rope"] = rope_of(config, may_be_partial="rotary_size" in options)
    return AttentionShape(**usual | options)


def _head_size(config: Config) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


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


def activation_of(name: str) -> Gate:
    """The activation of a gated MLP, by its name in a config."""
    if name not in _ACTIVATIONS:
        raise ModelError(f"The activation {name!r} is not supported; these are: {', '.join(_ACTIVATIONS)}.")
    return _ACTIVATIONS[name]


def require_silu(config: Config) -> None:
    if config.hidden_act not in ("silu", "swish"):
        raise ModelError(f"hidden_act {config.hidden_act!r} is not supported; only silu is.")


def require(config: Config, **only_values: object) -> None:
    """Refuses a config that has another value for one of these settings."""
    for name, value in only_values.items():
        if getattr(config, name, value) != value:
            raise ModelError(f"{name} {getattr(config, name)!r} is not supported for this family; only {value!r} is.")


def require_set(config: Config, *names: str) -> None:
    """For settings that transformers lets be null."""
    for name in names:
        if getattr(config, name) is None:
            raise ModelError(f"The config is not valid: it lacks {name}.")


def is_dense_mlp(config: Config, layer: int) -> bool:
    """Whether `mlp_layer_types` gives the layer a dense MLP. An MTP layer, which comes after the last, has experts."""
    kind = config.mlp_layer_types[layer] if layer < config.num_hidden_layers else "sparse"
    if kind not in ("dense", "sparse"):
        raise ModelError(f"mlp_layer_types names {kind!r}, which {config.model_type} models do not have.")
    return kind == "dense"
