"""Builds one rank's part of a model, and streams its weights to the device."""

import logging

from torch import nn

from tokenloom.core.options import EngineOptions
from tokenloom.layers.base import Site
from tokenloom.layers.embedding import NoHead
from tokenloom.loading import hub
from tokenloom.loading.checkpoint import Checkpoint, RandomWeights, map_weight_files
from tokenloom.loading.description import ModelDescription
from tokenloom.loading.weight_map import load_weights
from tokenloom.quant.source import TensorSource

logger = logging.getLogger(__name__)

_TOWERS = (
    "visual.",
    "vision_",
    "embed_vision.",
    "audio_tower.",
    "embed_audio.",
    "multi_modal_projector.",
    "mm_projector.",
    "connector.",
)


def open_weights(options: EngineOptions, site: Site) -> TensorSource:
    if options.load_format == "dummy":
        return RandomWeights(site.device, site.dtype)
    tensors = map_weight_files(hub.weight_files(options.model, options.revision))
    return Checkpoint(options.model, tensors, site.device)


def is_tower(name: str) -> bool:
    """Whether a tensor or a module belongs to a tower for pictures or sound."""
    return f"{name.removeprefix('model.')}.".startswith(_TOWERS)


def load_model(description: ModelDescription, site: Site, options: EngineOptions) -> nn.Module:
    if description.own_loader is not None:
        return description.own_loader(site)
    source = open_weights(options, site)
    model = description.family(site, description.config)
    if description.pooling is not None and not description.pooling.score_token_ids:
        lacks_head = not description.config.tie_word_embeddings and not any("lm_head." in name for name in source)
        if description.only_pools or lacks_head:
            model.lm_head = NoHead()
    weight_map = load_weights(list(model.named_modules()), site.quantization, source, show_progress=site.rank == 0)
    if site.layout.world_size == 1:  # with several ranks, each leaves out what the others hold
        others = other_models(description)
        if unused := [name for name in weight_map.unused() if not name.startswith(others)]:
            logger.warning(
                "The config has no use for %d of the checkpoint's tensors, such as %s.", len(unused), unused[0]
            )
    return model


def other_models(description: ModelDescription) -> tuple[str, ...]:
    """Where a checkpoint keeps its towers for pictures and sound, and its MTP layers."""
    first = description.config.num_hidden_layers
    predictors = range(first, first + (getattr(description.config, "num_nextn_predict_layers", 0) or 0))
    return (
        *_TOWERS,
        *(f"model.{tower}" for tower in _TOWERS),
        "mtp.",
        *(("lm_head.", "score.") if description.pooling else ()),
        *(f"model.layers.{layer}." for layer in predictors),
    )
