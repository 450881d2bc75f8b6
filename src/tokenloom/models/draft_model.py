"""What the models that draft have in common."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from tokenloom.layers.base import Site
from tokenloom.loading.weight_map import WeightMap, load_weights
from tokenloom.quant.source import TensorSource


class DraftModel(nn.Module):
    """A drafter's model. `stages` is a model like any other, which also reads `Batch.target_hidden`."""

    def __init__(self, site: Site, hidden_size: int) -> None:
        super().__init__()
        self.hidden_size, self.dtype = hidden_size, site.dtype
        self.carried_size = hidden_size  # of the hidden state that it takes from the target, and hands on to itself
        self._scheme = site.quantization

    def set_stages(
        self, *modules: nn.Module, capture_after: nn.Module, target_layers: Sequence[int], target_root: str = "model"
    ) -> None:
        """It needs its own residual after one of `modules`, and the target's after each of `target_layers`."""
        self.stages = nn.ModuleList(modules)
        self.captures = [str(modules.index(capture_after))]
        self.target_captures = [f"{target_root}.layers.{layer}" for layer in target_layers]

    def load(self, source: TensorSource, parts: Mapping[str, nn.Module]) -> WeightMap:
        """Loads the parts that it does not share with the target, each from under its name."""
        self.own_modules = [named for name, part in parts.items() for named in part.named_modules(prefix=name)]
        return load_weights(self.own_modules, self._scheme, source)

    def from_target(self, aux: Sequence[Tensor]) -> Tensor:
        """What it carries, from the residuals that the target captured."""
        raise NotImplementedError

    def from_self(self, residual: Tensor) -> Tensor:
        """What it carries into a further draft."""
        raise NotImplementedError

    def choose(self, logits: Tensor) -> Tensor:
        """The likeliest tokens, as the target's ids."""
        return logits.argmax(-1).to(torch.int32)
