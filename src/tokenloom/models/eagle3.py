"""EAGLE-3: one Llama layer that reads three of the target's hidden states, with a head over a reduced vocabulary."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from tokenloom.core.errors import ModelError
from tokenloom.core.options import EngineOptions
from tokenloom.kernels.batch import Batch
from tokenloom.layers.attention import Attention
from tokenloom.layers.base import Site
from tokenloom.layers.embedding import Embedding, Head
from tokenloom.layers.linear import Linear
from tokenloom.layers.mlp import GatedMLP
from tokenloom.layers.norm import RMSNorm
from tokenloom.loading.checkpoint import RandomWeights
from tokenloom.loading.description import ModelDescription
from tokenloom.models.decoder import attention_shape, require_silu
from tokenloom.models.draft_model import DraftModel
from tokenloom.models.eagle3_files import Eagle3Config, open_checkpoint, read_config
from tokenloom.parallel.placement import Call, Group
from tokenloom.quant.source import FLOATS, TensorSource

# The vocabulary's maps, the biases that only a group's first rank holds, and rotary tables.
_NOT_LEFT_OVER = ("d2t", "t2d", "o_proj.bias", "down_proj.bias", "_freq")


class _JoinedAttention(nn.Module):
    """Attends to the embedding and the carried state side by side. The latter is the residual that it adds to."""

    spec = replace(Attention.spec, call=Call.WITH_BATCH)

    def __init__(self, site: Site, config: Eagle3Config) -> None:
        super().__init__()
        layer, bias = config.layer, config.layer.attention_bias
        self.input_layernorm = RMSNorm(site, layer.hidden_size, layer.rms_norm_eps)
        self.hidden_norm = RMSNorm(site, layer.hidden_size, layer.rms_norm_eps)
        self.self_attn = Attention(
            site, attention_shape(layer, input_size=2 * layer.hidden_size, qkv_bias=bias, output_bias=bias)
        )
        self._norms_residual = config.norm_before_residual
        self._adds_residual = site.position_in(Group.ATTENTION) == 0  # once, in a sum over the group

    def forward(self, embedded: Tensor, batch: Batch) -> Tensor:
        assert batch.target_hidden is not None
        normed = self.hidden_norm.forward(batch.target_hidden)
        out = self.self_attn.forward(torch.cat([self.input_layernorm.forward(embedded), normed], 1), batch, None, None)
        return out.add_(normed if self._norms_residual else batch.target_hidden) if self._adds_residual else out


class Eagle3(DraftModel):
    """Without an embedding or a head of its own, it uses the target's."""

    def __init__(self, site: Site, config: Eagle3Config, target: Any, own_embedding: bool, own_head: bool) -> None:
        layer, hidden = config.layer, config.layer.hidden_size
        require_silu(layer)
        super().__init__(site, hidden)
        taps, tapped, eps = len(config.target_layers), config.target_hidden_size, layer.rms_norm_eps
        self.input_norm = RMSNorm(site, taps * tapped, eps) if config.norm_before_fc else None
        self.fc_norm = nn.ModuleList(RMSNorm(site, tapped, eps) for _ in range(taps)) if config.fc_norm else None
        self.fc = Linear(site, taps * tapped, hidden)
        self._norms_output = config.norm_output
        self.embed_tokens = Embedding(site, layer.vocab_size, hidden) if own_embedding else target.model.embed_tokens
        self.attention = _JoinedAttention(site, config)
        self.feed_forward = nn.Module()
        self.feed_forward.post_attention_layernorm = RMSNorm(site, hidden, layer.rms_norm_eps)
        self.feed_forward.mlp = GatedMLP(site, hidden, layer.intermediate_size, bias=layer.mlp_bias)
        self.norm = RMSNorm(site, hidden, layer.rms_norm_eps)
        only_a_shape = Embedding(replace(site, device=torch.device("meta")), config.draft_vocab_size, hidden)
        self.lm_head = Head(site, only_a_shape, tied=False) if own_head else target.lm_head
        self.target_ids = torch.arange(config.draft_vocab_size, dtype=torch.int32, device=site.device)

        captured = sorted(set(config.target_layers))
        self._taps = [captured.index(index) for index in config.target_layers]
        stages = self.embed_tokens, self.attention, self.feed_forward, self.norm, self.lm_head
        self.set_stages(*stages, capture_after=self.feed_forward, target_layers=captured)

    def from_target(self, aux: Sequence[Tensor]) -> Tensor:
        states = [aux[tap] for tap in self._taps]
        if self.fc_norm is not None:
            states = [norm.forward(state) for norm, state in zip(self.fc_norm, states, strict=True)]
        return self.fc.forward(torch.cat(states, 1), self.input_norm)

    def from_self(self, residual: Tensor) -> Tensor:
        return self.norm.forward(residual) if self._norms_output else residual

    def choose(self, logits: Tensor) -> Tensor:
        return self.target_ids[logits.argmax(-1)]


def load_eagle3(description: ModelDescription, site: Site, options: EngineOptions, target: nn.Module) -> DraftModel:
    asked = options.speculative_config
    assert asked is not None and asked.model is not None
    if not hasattr(getattr(target, "model", None), "norm"):
        raise ModelError(f"EAGLE-3 is not supported for {description.config.model_type} models. Try ngram.")
    config = read_config(asked.model, asked.revision, description.config)
    is_dummy = options.load_format == "dummy"
    weights = (
        RandomWeights(site.device, site.dtype)
        if is_dummy
        else open_checkpoint(asked.model, asked.revision, site.device)
    )
    is_as_wide = config.layer.hidden_size == config.target_hidden_size
    own_embedding = "embed_tokens.weight" in weights or not is_as_wide
    own_head = "lm_head.weight" in weights or not is_as_wide or config.draft_vocab_size != config.layer.vocab_size
    model = Eagle3(replace(site, quantization=None), config, target, own_embedding, own_head)
    layer = "midlayer" if "midlayer.hidden_norm.weight" in weights else "layers.0"
    parts: dict[str, nn.Module] = {"fc": model.fc, "norm": model.norm}
    parts |= {"embed_tokens": model.embed_tokens} if own_embedding else {}
    parts |= {"lm_head": model.lm_head} if own_head else {}
    parts |= {"input_norm": model.input_norm} if model.input_norm else {}
    parts |= {"fc_norm": model.fc_norm} if model.fc_norm else {}
    for half in (model.attention, model.feed_forward):
        parts |= {f"{layer}.{name}": child for name, child in half.named_children()}
    weight_map = model.load(weights, parts)
    if not is_dummy:
        _map_vocabulary(model, weights, asked.model, description.config.vocab_size)
        # A tensor that is left over is a part that this drafter was trained with, and would run without.
        if unused := [name for name in weight_map.unused() if not name.endswith(_NOT_LEFT_OVER)]:
            raise ModelError(f"{asked.model} has the tensor {unused[0]}, for which its config has no use.")
    return model


def _map_vocabulary(model: Eagle3, source: TensorSource, name: str, vocab_size: int) -> None:
    """`d2t` holds, for each of the draft's ids, how much higher the target's is."""
    if "d2t" in source or len(model.target_ids) < vocab_size:
        model.target_ids += source.read("d2t", len(model.target_ids), dtypes=(torch.int64, torch.int32, *FLOATS)).int()
    if model.target_ids.min() < 0 or model.target_ids.max() >= vocab_size:
        raise ModelError(f"{name} drafts tokens that the model does not have. It was made for another one.")
