"""The multi-token prediction layer that ships in DeepSeek-V3, GLM and Qwen3.5 checkpoints."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tokenloom.core.errors import ModelError
from tokenloom.core.options import EngineOptions
from tokenloom.kernels.batch import Batch
from tokenloom.layers.base import Site
from tokenloom.layers.linear import Linear
from tokenloom.layers.norm import RMSNorm
from tokenloom.loading.description import ModelDescription
from tokenloom.loading.loader import open_weights
from tokenloom.models import deepseek_v3, deepseek_v32, glm4_moe, qwen3_5
from tokenloom.models.decoder import Config
from tokenloom.models.draft_model import DraftModel
from tokenloom.parallel.placement import Call, Group, ModuleSpec, Replicate


class _Names(NamedTuple):
    """Of its parts in a checkpoint. {} stands for the number of the model's own layers."""

    embedding_norm: str
    hidden_norm: str
    projection: str
    block: str
    norm: str


_NEXT_LAYER = _Names(
    embedding_norm="model.layers.{}.enorm",
    hidden_norm="model.layers.{}.hnorm",
    projection="model.layers.{}.eh_proj",
    block="model.layers.{}",
    norm="model.layers.{}.shared_head.norm",
)
_APART = _Names("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.layers.0", "mtp.norm")
_FAMILIES: dict[Any, tuple[Callable[[Site, Config, int], nn.Module], _Names]] = {
    deepseek_v3.deepseek_v3: (deepseek_v3.block, _NEXT_LAYER),
    deepseek_v32.deepseek_v32: (deepseek_v32.block, _NEXT_LAYER),
    glm4_moe.glm4_moe: (glm4_moe.block, _NEXT_LAYER),
    qwen3_5.qwen3_5: (qwen3_5.block, _APART),
}


class _Join(nn.Module):
    """Projects a token's embedding and the hidden state that it was chosen from into one."""

    spec = ModuleSpec(input_placement=Replicate(Group.ATTENTION), call=Call.WITH_BATCH)

    def __init__(self, site: Site, config: Config, norm: type[RMSNorm]) -> None:
        super().__init__()
        self.embedding_norm = norm(site, config.hidden_size, config.rms_norm_eps)
        self.hidden_norm = norm(site, config.hidden_size, config.rms_norm_eps)
        self.projection = Linear(site, 2 * config.hidden_size, config.hidden_size, quantize=False)

    def forward(self, embedded: Tensor, batch: Batch) -> Tensor:
        assert batch.target_hidden is not None
        both = self.embedding_norm.forward(embedded), self.hidden_norm.forward(batch.target_hidden)
        return self.projection.forward(torch.cat(both, 1))


class MultiTokenPredictor(DraftModel):
    """It shares the target's embedding and head, and carries hidden states as they are after the final norm."""

    def __init__(self, site: Site, config: Config, target: Any, block: nn.Module) -> None:
        super().__init__(site, config.hidden_size)
        self.target_norm: RMSNorm = target.model.norm
        self.join = _Join(site, config, type(self.target_norm))
        self.norm = type(self.target_norm)(site, config.hidden_size, config.rms_norm_eps)
        stages = target.model.embed_tokens, self.join, block, self.norm, target.lm_head
        self.set_stages(*stages, capture_after=block, target_layers=[len(target.model.layers) - 1])

    def from_target(self, aux: Sequence[Tensor]) -> Tensor:
        return self.target_norm.forward(aux[-1])

    def from_self(self, residual: Tensor) -> Tensor:
        return self.norm.forward(residual)


def load_mtp(description: ModelDescription, site: Site, options: EngineOptions, target: nn.Module) -> DraftModel:
    if description.family not in _FAMILIES:
        raise ModelError(
            f"{options.model} has no MTP layer that is supported: DeepSeek, GLM and Qwen3.5 models do. Try ngram."
        )
    config, (build_block, names) = description.config, _FAMILIES[description.family]
    names = _Names(*(name.format(config.num_hidden_layers) for name in names))
    weights = open_weights(options, site)
    if options.load_format != "dummy" and f"{names.projection}.weight" not in weights:
        raise ModelError(f"{options.model} was saved without its MTP layer ({names.projection}). Try ngram.")
    block = build_block(site, config, config.num_hidden_layers)
    model = MultiTokenPredictor(site, config, target, block)
    parts = model.join.embedding_norm, model.join.hidden_norm, model.join.projection, block, model.norm
    model.load(weights, dict(zip(names, parts, strict=True)))
    return model
