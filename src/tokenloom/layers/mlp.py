"""The dense MLP."""

from torch import Tensor

from tokenloom.kernels.batch import Batch
from tokenloom.layers.base import Layer, Site
from tokenloom.layers.linear import Linear
from tokenloom.layers.norm import RMSNorm
from tokenloom.parallel.placement import Call, Group, ModuleKind, ModuleSpec, Partial, Replicate


class GatedMLP(Layer):
    """down(silu(gate(x)) * up(x)), its hidden channels cut over the dense group."""

    spec = ModuleSpec(
        kind=ModuleKind.DENSE_MLP,
        input_placement=Replicate(Group.DENSE),
        output_placement=Partial(Group.DENSE),
        call=Call.FUSED,
        piecewise_safe=True,
    )

    def __init__(
        self, site: Site, hidden_size: int, width: int, *, bias: bool = False, multiplier: float = 1.0
    ) -> None:
        super().__init__()
        channels = site.channels(width, Group.DENSE)
        parts = {"gate_proj": channels, "up_proj": channels}
        self.gate_up_proj = Linear(site, hidden_size, parts, bias=bias, gated=True)
        self.down_proj = Linear(site, channels, hidden_size, bias=bias, multiplier=multiplier)

    def forward(self, x: Tensor, batch: Batch, norm: RMSNorm | None, residual: Tensor | None) -> Tensor:
        return self.down_proj.forward(self.gate_up_proj.forward(x, norm), residual=residual)
