"""The weights of a rank's experts."""

from torch import Tensor, nn

from tokenloom.kernels.matrix import Format
from tokenloom.kernels.ops.experts import Experts, ExpertsCase
from tokenloom.kernels.ops.quantized import SCALED_LINEAR, ScaledCase
from tokenloom.layers.base import Layer, Site, Slice
from tokenloom.moe.pipeline import Pipeline, Prepared, Routed
from tokenloom.moe.shape import MoEShape
from tokenloom.quant.repack import fit_format


class Bank(Layer):
    """A stack of experts in one format: the `routed` ones, then `shared` more that are cut from the shared MLP.

    As experts that every token chooses, shared ones need no launches of their own. The last is padded with zeros.
    loading/experts.py says which of a checkpoint's tensors fill it.
    """

    def __init__(
        self, site: Site, shape: MoEShape, routed: Slice, shared: int, channels: Slice, format: Format | None
    ) -> None:
        super().__init__()
        self.routed, self.shared, self.channels = routed, shared, channels
        self._routing = shape.routing
        count, hidden, width = len(routed) + shared, shape.hidden_size, len(channels)
        self.count = count
        seams, ends = ([shape.width], [shape.shared_width]) if shared else ([], [])
        format = fit_format(format, [shape.width], seams, [hidden, shape.width, *ends])
        up = self.register_matrix(
            "up", site.matrix(format, count, shape.gate.halves * width, hidden, zeroed=shared > 0)
        )
        down = self.register_matrix("down", site.matrix(format, count, hidden, width, zeroed=shared > 0))
        self.up_bias: nn.Parameter | None = site.parameter(count, 2 * width, zeroed=True) if shape.bias else None
        # Of the ranks whose products are summed, only the first adds the bias.
        adds_bias = shape.bias and channels.own.start == 0
        self.down_bias: nn.Parameter | None = site.parameter(count, hidden, zeroed=True) if adds_bias else None
        self.experts = Experts(up, down, self.up_bias, self.down_bias, shape.gate)

        routing, sets = shape.routing, site.layout.expert_parallel
        case = ExpertsCase(
            experts=count,
            choices=shape.routing.choices,
            hidden_size=hidden,
            width=width,
            format=format,
            bias=shape.bias,
            gate=shape.gate,
            local_share=(routing.top_k * len(routed) / routing.experts + shared / sets) / routing.choices,
            dtype=site.dtype,
        )
        self._dense = None
        if format is not None and format.for_inputs is not None:
            one = ScaledCase(rows=2 * shape.width, columns=hidden, format=format, gated=True, dtype=site.dtype)
            self._dense = site.kernels.bind(SCALED_LINEAR, one, optional=True)
        self.pipeline = Pipeline(site.kernels, case, self.quantizes_activations)

    def quantizes_activations(self, tokens: int) -> bool:
        """They are quantised where a dense layer's would be, at one expert's share of the tokens. That counts as two
        at least, unless the step has one token, since only then do the one-token kernels run."""
        share = tokens * self._routing.top_k // self._routing.experts
        return self._dense is not None and self._dense.is_wanted(max(share, 2 if tokens > 1 else 1))

    def forward(self, tokens: Prepared, routes: Routed, residual: Tensor | None, tally: Tensor | None = None) -> Tensor:
        return self.pipeline.run(tokens, routes, self.experts, residual, tally)
