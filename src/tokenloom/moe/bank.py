"""The weights of a rank's experts."""

from torch import Tensor, nn

from tokenloom.kernels.matrix import Format
from tokenloom.kernels.ops.experts import Experts, ExpertsCase
from tokenloom.kernels.ops.quantized import SCALED_LINEAR, QuantizedCase
from tokenloom.kernels.registry import TOKEN_BUCKETS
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
        up = self.register_matrix("up", site.matrix(format, count, 2 * width, hidden, zeroed=shared > 0))
        down = self.register_matrix("down", site.matrix(format, count, hidden, width, zeroed=shared > 0))
        self.up_bias: nn.Parameter | None = site.parameter(count, 2 * width, zeroed=True) if shape.bias else None
        # Of the ranks whose products are summed, only the first adds the bias.
        adds_bias = shape.bias and channels.own.start == 0
        self.down_bias: nn.Parameter | None = site.parameter(count, hidden, zeroed=True) if adds_bias else None
        self.experts = Experts(up, down, self.up_bias, self.down_bias, shape.gate)

        case = ExpertsCase(
            experts=count,
            choices=shape.routing.choices,
            hidden_size=hidden,
            width=width,
            format=format,
            bias=shape.bias,
            gate=shape.gate,
            dtype=site.dtype,
        )
        self._dense = None
        if format is not None and format.for_inputs is not None:
            one = QuantizedCase(rows=2 * shape.width, columns=hidden, format=format, gated=True, dtype=site.dtype)
            self._dense = site.kernels.bind(SCALED_LINEAR, one)
        may_quantize = self._dense is not None and self._dense.is_wanted(TOKEN_BUCKETS[-1])
        self.pipeline = Pipeline(site.kernels, case, may_quantize)

    def quantizes_activations(self, tokens: int) -> bool:
        """They are quantised where a dense layer's would be, at one expert's share of the tokens."""
        routing = self._routing
        return self._dense is not None and self._dense.is_wanted(max(1, tokens * routing.top_k // routing.experts))

    def forward(self, tokens: Prepared, routes: Routed, residual: Tensor | None, tally: Tensor | None = None) -> Tensor:
        return self.pipeline.run(tokens, routes, self.experts, residual, tally)
