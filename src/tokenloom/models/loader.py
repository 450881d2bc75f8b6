"""Builds one rank's part of a model, and streams its weights to the device."""

import logging
import re
from collections.abc import Sequence

import torch
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn
from torch import nn

from tokenloom.core.options import EngineOptions
from tokenloom.layers.base import Layer, Site, Weights, load_whole
from tokenloom.loading import hub
from tokenloom.models.config import ModelDescription
from tokenloom.models.weights import Checkpoint, RandomWeights

logger = logging.getLogger(__name__)

_NEVER_NEEDED = re.compile(r"rotary_emb\.|\.input_(scale|zero_point)$")  # activations are scaled as they come


def open_weights(options: EngineOptions, site: Site) -> Weights:
    if options.load_format == "dummy":
        return RandomWeights(site.device, site.dtype)
    return Checkpoint(options.model, hub.weight_files(options.model, options.revision), site.device)


def load_model(description: ModelDescription, site: Site, options: EngineOptions) -> nn.Module:
    weights = open_weights(options, site)
    model = description.family(site, description.config)
    fill(list(model.named_modules()), weights, show_progress=site.rank == 0)
    # With several ranks, each leaves out what the others hold.
    if isinstance(weights, Checkpoint) and site.layout.world_size == 1:
        others = _other_models(description)
        unused = sorted(name for name in weights.unread if not (_NEVER_NEEDED.search(name) or name.startswith(others)))
        if unused:
            logger.warning(
                "The config has no use for %d of the checkpoint's tensors, such as %s.", len(unused), unused[0]
            )
    return model


def _other_models(description: ModelDescription) -> tuple[str, ...]:
    """Where a checkpoint keeps its vision tower, and the layers that predict drafts."""
    first = description.config.num_hidden_layers
    predictors = range(first, first + (getattr(description.config, "num_nextn_predict_layers", 0) or 0))
    return ("model.visual.", "mtp.", *(f"model.layers.{layer}." for layer in predictors))


@torch.no_grad()
def fill(modules: Sequence[tuple[str, nn.Module]], weights: Weights, show_progress: bool = False) -> None:
    console = Console(stderr=True)
    columns = ("Loading weights", BarColumn(), DownloadColumn(binary_units=True), TimeRemainingColumn())
    sizes = {name: sum(p.nbytes for p in module.parameters(recurse=False)) for name, module in modules}
    with Progress(
        *columns, console=console, transient=True, disable=not (show_progress and console.is_terminal)
    ) as bar:
        task = bar.add_task("", total=sum(sizes.values()))
        for name, module in modules:
            if isinstance(module, Layer):
                module.settle(name, weights)
                module.load(weights, name)
            else:
                load_whole(module, weights, name)
            bar.advance(task, sizes[name])
