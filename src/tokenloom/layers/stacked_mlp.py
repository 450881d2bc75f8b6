"""The dense MLP of checkpoints that keep its gate and its up projection in one matrix."""

from dataclasses import replace

from torch import Tensor

from tokenloom.core.slices import Slice, end_to_end
from tokenloom.kernels.batch import Batch
from tokenloom.layers.base import Layer, Site
from tokenloom.layers.linear import Linear
from tokenloom.layers.mlp import GatedMLP
from tokenloom.layers.norm import RMSNorm
from tokenloom.parallel.placement import Group


class StackedMLP(Layer):
    """Computes what `GatedMLP` does. `names` are the stacked matrix's, gate first, and the down projection's."""

    spec = replace(GatedMLP.spec, declared_by=None)

    def __init__(
        self, site: Site, hidden_size: int, width: int, names: tuple[str, str], multiplier: float = 1.0
    ) -> None:
        super().__init__()
        channels, (stacked, down) = site.channels(width, Group.DENSE), names
        self.gate_up_proj = Linear(site, hidden_size, {stacked: end_to_end(channels, channels)}, gated=True)
        self.down_proj = Linear(site, channels, {down: Slice.whole(hidden_size)}, multiplier=multiplier)

    def forward(self, x: Tensor, batch: Batch, norm: RMSNorm | None, residual: Tensor | None) -> Tensor:
        return self.down_proj.forward(self.gate_up_proj.forward(x, norm), residual=residual)
