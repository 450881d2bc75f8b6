"""The dense MLP."""

from torch import Tensor

from tokenloom.kernels.batch import Batch
from tokenloom.kernels.ops.activation import ACTIVATE, SILU, ActivationCase, Gate
from tokenloom.layers.base import Layer, Site
from tokenloom.layers.linear import Linear
from tokenloom.layers.norm import RMSNorm
from tokenloom.parallel.placement import Call, Group, ModuleKind, ModuleSpec, Partial, Replicate


class GatedMLP(Layer):
    """down(silu(gate(x)) * up(x)), or with another `activation`; its hidden channels cut over the dense group."""

    spec = ModuleSpec(
        kind=ModuleKind.DENSE_MLP,
        input_placement=Replicate(Group.DENSE),
        output_placement=Partial(Group.DENSE),
        call=Call.FUSED,
        piecewise_safe=True,
    )

    def __init__(
        self,
        site: Site,
        hidden_size: int,
        width: int,
        *,
        bias: bool = False,
        multiplier: float = 1.0,
        activation: Gate = SILU,
    ) -> None:
        super().__init__()
        channels = site.channels(width, Group.DENSE)
        parts = {"gate_proj": channels, "up_proj": channels} if activation.halves == 2 else {"up_proj": channels}
        self.gate_up_proj = Linear(site, hidden_size, parts, bias=bias, gated=activation == SILU)
        self.down_proj = Linear(site, channels, hidden_size, bias=bias, multiplier=multiplier)
        # The dense matrix kernels have only SiLU fused.
        case = ActivationCase(width=len(channels), gate=activation, dtype=site.dtype)
        self._activation, self._activate = activation, None if activation == SILU else site.kernels.bind(ACTIVATE, case)

    def forward(self, x: Tensor, batch: Batch, norm: RMSNorm | None, residual: Tensor | None) -> Tensor:
        if self._activate is None:
            return self.gate_up_proj.forward_through(self.down_proj, x, norm, residual)
        hidden = self._activate[x.shape[0]](self.gate_up_proj.forward(x, norm), self._activation)
        return self.down_proj.forward(hidden, residual=residual)
