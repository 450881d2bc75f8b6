"""What the models that draft have in common."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from tokenloom.layers.base import Site, Weights
from tokenloom.models.loader import fill
from tokenloom.parallel.placement import ModuleKind
from tokenloom.parallel.plan import stages_of


class DraftModel(nn.Module):
    """`stages` is a model like any other, which also reads `Batch.target_hidden` and captures its last residual."""

    def __init__(self, site: Site, hidden_size: int) -> None:
        super().__init__()
        self.hidden_size, self.dtype = hidden_size, site.dtype

    def set_stages(self, *modules: nn.Module) -> None:
        self.stages = nn.ModuleList(modules)

    def load(self, weights: Weights, parts: Mapping[str, nn.Module]) -> None:
        """Loads the parts that it does not share with the target, each from under its name."""
        fill([named for name, part in parts.items() for named in part.named_modules(prefix=name)], weights)

    def from_target(self, aux: Sequence[Tensor]) -> Tensor:
        """What it carries, from the residuals that the target captured."""
        raise NotImplementedError

    def from_self(self, residual: Tensor) -> Tensor:
        """What it carries into a further draft."""
        raise NotImplementedError

    def choose(self, logits: Tensor) -> Tensor:
        """The likeliest tokens, as the target's ids."""
        return logits.argmax(-1).to(torch.int32)


def capture_after(block: nn.Module) -> None:
    """Marks the residual that leaves a decoder block as one to capture."""
    last = [stage for stage in stages_of(block) if stage.spec.kind is not ModuleKind.NORM][-1]
    block.get_submodule(last.name).spec = replace(last.spec, captures_aux=True)  # type: ignore[assignment]
