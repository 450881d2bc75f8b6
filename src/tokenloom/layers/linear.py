"""Linear layers, which also carry the norm before them and the gate or residual add after them."""

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor

from tokenloom.kernels.op import Cost
from tokenloom.kernels.ops.activation import SILU_AND_MUL, GateCase
from tokenloom.kernels.ops.linear import LINEAR, LinearCase
from tokenloom.kernels.registry import bucket_index
from tokenloom.layers.base import Layer, Site, Slice, Weights, Work
from tokenloom.layers.norm import RMSNorm


class Linear(Layer):
    """multiplier * (x @ weight.T + bias) on this rank's slices. Where `inputs` is cut, the result is a partial sum.

    A mapping of `outputs` stacks several of the checkpoint's matrices, named as siblings of this layer. `gated` takes
    two, and returns silu(first) * second.
    """

    def __init__(
        self,
        site: Site,
        inputs: Slice | int,
        outputs: Slice | int | Mapping[str, Slice],
        *,
        bias: bool = False,
        gated: bool = False,
        multiplier: float = 1.0,
    ) -> None:
        super().__init__()
        self._inputs = Slice.whole(inputs) if isinstance(inputs, int) else inputs
        outputs = Slice.whole(outputs) if isinstance(outputs, int) else outputs
        self._outputs = {"": outputs} if isinstance(outputs, Slice) else dict(outputs)
        rows = sum(map(len, self._outputs.values()))
        self.weight = site.parameter(rows, len(self._inputs))
        # Of the ranks whose products are summed, only the first adds the bias.
        self.bias = site.parameter(rows) if bias and self._inputs.own.start == 0 else None
        self._gated, self._multiplier = gated, float(multiplier)

        self._case = LinearCase(rows=rows, columns=len(self._inputs), bias=self.bias is not None, dtype=site.dtype)
        self._plain = site.kernels.bind(LINEAR, self._case)
        self._with_gate = site.kernels.bind(LINEAR, replace(self._case, gated=gated))
        self._with_norm = site.kernels.bind(LINEAR, replace(self._case, gated=gated, norm=True))
        self._gate = site.kernels.bind(SILU_AND_MUL, GateCase(width=rows // 2, dtype=site.dtype)) if gated else None

    def forward(self, x: Tensor, norm: RMSNorm | None = None, residual: Tensor | None = None) -> Tensor:
        """What no kernel of this token count offers to fold in runs apart, on its own op's kernel."""
        tokens = x.shape[0]
        bucket = bucket_index(tokens)
        weight, bias, gated, multiplier = self.weight, self.bias, self._gated, self._multiplier
        if norm is not None:
            if not self._with_norm.choices[bucket].is_reference:
                return self._with_norm[tokens](x, weight, bias, norm.weight, norm.eps, gated, multiplier, residual)
            x = norm.forward(x)
        if self._gate is None or not self._with_gate.choices[bucket].is_reference or not weight.shape[0]:
            return self._with_gate[tokens](x, weight, bias, None, 0.0, gated, multiplier, residual)
        y = self._gate[tokens](self._plain[tokens](x, weight, bias))
        y = y if multiplier == 1.0 else y.mul_(multiplier)
        return y if residual is None else residual.add_(y)

    def load(self, weights: Weights, name: str) -> None:
        parent = name.rpartition(".")[0]
        start = 0
        for part, outputs in self._outputs.items():
            source, rows = f"{parent}.{part}" if part else name, slice(start, start + len(outputs))
            std = self._inputs.total**-0.5
            self.weight[rows] = weights.read(f"{source}.weight", outputs, self._inputs, std=std)
            if self.bias is not None:
                self.bias[rows] = weights.read(f"{source}.bias", outputs)
            start = rows.stop

    def cost(self, work: Work) -> Cost:
        return LINEAR.cost(replace(self._case, tokens=work.rows))
