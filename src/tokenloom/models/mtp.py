"""The multi-token prediction layers that ship in checkpoints. Each shares its target's embedding and head."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tokenloom.core.errors import ModelError
from tokenloom.core.options import EngineOptions
from tokenloom.kernels.batch import Batch
from tokenloom.layers.base import Site
from tokenloom.layers.hyper_connections import Mix, StreamNorm, StreamsShape
from tokenloom.layers.linear import Linear
from tokenloom.layers.norm import RMSNorm, ZeroCentredNorm
from tokenloom.loading.description import ModelDescription
from tokenloom.loading.loader import open_weights
from tokenloom.models import deepseek_v3, deepseek_v32, glm4_moe, nemotron_h, qwen3_5, qwen4
from tokenloom.models.decoder import Config
from tokenloom.models.draft_model import DraftModel
from tokenloom.parallel.placement import Call, Group, ModuleSpec, Replicate


class MultiTokenPredictor(DraftModel):
    parts: dict[str, nn.Module]  # those that it does not share, under their names in the checkpoint


class _Join(nn.Module):
    """Projects a token's embedding and the hidden state that it was chosen from into one."""

    spec = ModuleSpec(input_placement=Replicate(Group.ATTENTION), call=Call.WITH_BATCH)

    def __init__(self, site: Site, hidden_size: int, make_norm: Callable[[], RMSNorm]) -> None:
        super().__init__()
        self.embedding_norm, self.hidden_norm = make_norm(), make_norm()
        self.projection = Linear(site, 2 * hidden_size, hidden_size, quantize=False)

    def forward(self, embedded: Tensor, batch: Batch) -> Tensor:
        assert batch.target_hidden is not None
        both = self.embedding_norm.forward(embedded), self.hidden_norm.forward(batch.target_hidden)
        return self.projection.forward(torch.cat(both, 1))


class _Names(NamedTuple):
    embedding_norm: str
    hidden_norm: str
    projection: str
    norm: str


class _Predictor(MultiTokenPredictor):
    """It carries hidden states as they are after the final norm. `root` is where the target keeps its layers."""

    def __init__(
        self, site: Site, target: Any, root: str, blocks: dict[str, nn.Module], names: _Names, eps: float
    ) -> None:
        embedding, layers, target_norm = target.get_submodule(root).children()
        super().__init__(site, size := embedding.weight.shape[1])
        norm_class: type[RMSNorm] = type(target_norm)
        make_norm = partial(norm_class, site, size, eps)
        self.target_norm, self.norm, join = target_norm, make_norm(), _Join(site, size, make_norm)
        own = join.embedding_norm, join.hidden_norm, join.projection, self.norm
        self.parts = dict(zip(names, own, strict=True)) | blocks
        stages = embedding, join, *blocks.values(), self.norm, target.lm_head
        self.set_stages(*stages, capture_after=stages[-3], target_layers=[len(layers) - 1], target_root=root)

    def from_target(self, aux: Sequence[Tensor]) -> Tensor:
        return self.target_norm.forward(aux[-1])

    def from_self(self, residual: Tensor) -> Tensor:
        return self.norm.forward(residual)


def _as_next_layer(
    block: Callable[[Site, Config, int], nn.Module], site: Site, config: Config, target: Any
) -> MultiTokenPredictor:
    """DeepSeek's and GLM's."""
    name = f"model.layers.{config.num_hidden_layers}"
    names = _Names(f"{name}.enorm", f"{name}.hnorm", f"{name}.eh_proj", f"{name}.shared_head.norm")
    blocks = {name: block(site, config, config.num_hidden_layers)}
    return _Predictor(site, target, "model", blocks, names, config.rms_norm_eps)


def _of_qwen3_5(site: Site, config: Config, target: Any) -> MultiTokenPredictor:
    names = _Names("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm")
    blocks: dict[str, nn.Module] = {"mtp.layers.0": qwen3_5.block(site, config, config.num_hidden_layers)}
    return _Predictor(site, target, "model", blocks, names, config.rms_norm_eps)


def _of_nemotron(site: Site, config: Config, target: Any) -> MultiTokenPredictor:
    kinds = config.mtp_layers_block_type
    if not kinds or "linear_attention" in kinds:
        raise ModelError(f"An MTP layer of the blocks {kinds} is not supported. Try ngram.")
    first, last = "mtp.layers.0", f"mtp.layers.{len(kinds) - 1}"
    names = _Names(f"{first}.enorm", f"{first}.hnorm", f"{first}.eh_proj", f"{last}.final_layernorm")
    blocks: dict[str, nn.Module] = {
        f"mtp.layers.{at}": nemotron_h.NemotronBlock(site, config, kind) for at, kind in enumerate(kinds)
    }
    return _Predictor(site, target, "backbone", blocks, names, config.layer_norm_epsilon)


class _JoinStreams(nn.Module):
    """Adds a projection of the token's embedding to a projection of each stream."""

    spec = ModuleSpec(input_placement=Replicate(Group.ATTENTION), call=Call.WITH_BATCH)

    def __init__(self, site: Site, shape: StreamsShape) -> None:
        super().__init__()
        size, self._streams = shape.hidden_size, shape.streams
        self.pre_fc_norm_embedding = ZeroCentredNorm(site, size, shape.eps)
        self.pre_fc_norm_hidden = StreamNorm(site, shape)
        self.fc_embedding, self.fc_hidden = (Linear(site, size, size, quantize=False) for _ in range(2))

    def forward(self, embedded: Tensor, batch: Batch) -> Tensor:
        assert batch.target_hidden is not None
        size, normed = embedded.shape[1], self.pre_fc_norm_hidden.forward(batch.target_hidden.clone())
        streams = self.fc_hidden.forward(normed.view(-1, size)).view(-1, self._streams, size)
        return streams.add_(self.fc_embedding.forward(embedded, self.pre_fc_norm_embedding)[:, None]).flatten(1)


class _StreamsPredictor(MultiTokenPredictor):
    """Qwen4's. It carries all residual streams, as they are before the last mix."""

    def __init__(self, site: Site, config: Config, target: Any) -> None:
        super().__init__(site, config.hidden_size)
        shape, layers = qwen4.streams_of(config), config.num_hidden_layers
        self.carried_size = shape.width
        join, mixer = _JoinStreams(site, shape), Mix(site, shape, injects=False)
        block = qwen4.Qwen4Block(site, config, shape, layers)
        self.parts = {f"mtp.{name}": part for name, part in join.named_children()}
        self.parts |= {"mtp.layers.0": block, "mtp.hyper_connection_mixer": mixer}
        stages = target.model.embed_tokens, join, block, mixer, target.lm_head
        self.set_stages(*stages, capture_after=block, target_layers=[layers - 1])

    def from_target(self, aux: Sequence[Tensor]) -> Tensor:
        return aux[-1]

    def from_self(self, residual: Tensor) -> Tensor:
        return residual


_FAMILIES: dict[Any, Callable[[Site, Config, Any], MultiTokenPredictor]] = {
    deepseek_v3.deepseek_v3: partial(_as_next_layer, deepseek_v3.block),
    deepseek_v32.deepseek_v32: partial(_as_next_layer, deepseek_v32.block),
    glm4_moe.glm4_moe: partial(_as_next_layer, glm4_moe.block),
    qwen3_5.qwen3_5: _of_qwen3_5,
    qwen4.Qwen4: _StreamsPredictor,
    nemotron_h.NemotronH: _of_nemotron,
}


def load_mtp(description: ModelDescription, site: Site, options: EngineOptions, target: nn.Module) -> DraftModel:
    if description.family not in _FAMILIES:
        raise ModelError(
            f"{options.model} has no MTP layer that is supported: DeepSeek, GLM, Nemotron, Qwen3.5 and Qwen4 models "
            "do. Try ngram."
        )
    model, weights = _FAMILIES[description.family](site, description.config, target), open_weights(options, site)
    first = next(iter(model.parts))
    if options.load_format != "dummy" and f"{first}.weight" not in weights:
        raise ModelError(f"{options.model} was saved without its MTP layer ({first}). Try ngram.")
    model.load(weights, model.parts)
    return model
