"""Loads the model that --speculative-config drafts with, if it needs one."""

from torch import nn

from tokenloom.core.errors import ConfigError
from tokenloom.core.options import EngineOptions
from tokenloom.layers.base import Site
from tokenloom.models.config import ModelDescription
from tokenloom.models.draft_model import DraftModel


def load_draft_model(
    description: ModelDescription, site: Site, options: EngineOptions, target: nn.Module
) -> DraftModel | None:
    config = options.speculative_config
    if config is None or config.method == "ngram":
        return None
    raise ConfigError(f"The drafter {config.method} is not supported.")
