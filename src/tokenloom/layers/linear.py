"""Linear layers, which also carry the norm before them and the gate or residual add after them."""

from collections.abc import Mapping
from itertools import accumulate

from torch import Tensor

from tokenloom.kernels.matrix import MXFP4, Format, Matrix
from tokenloom.kernels.op import Cost
from tokenloom.kernels.ops.linear import LinearCase
from tokenloom.layers.base import Layer, Site, Slice, StepSize, Weights
from tokenloom.layers.matmul import Matmul
from tokenloom.layers.norm import RMSNorm
from tokenloom.layers.storage import allocate, fit_blocks, is_quantized, place, read_matrix


class Linear(Layer):
    """multiplier * (x @ weight.T + bias) on this rank's slices. Where `inputs` is cut, the result is a partial sum.

    A mapping of `outputs` stacks one or more slices of each of several matrices, named as siblings of this layer.
    `gated` takes two, and returns silu(first) * second.

    The weight is kept in the site's quantised format, unless a part of it is among the modules that the checkpoint
    leaves unconverted. With `quantize=False` it always has the site's dtype, and is dequantised at load if need be.
    """

    def __init__(
        self,
        site: Site,
        inputs: Slice | int,
        outputs: Slice | int | Mapping[str, Slice | list[Slice]],
        *,
        bias: bool = False,
        gated: bool = False,
        multiplier: float = 1.0,
        quantize: bool = True,
    ) -> None:
        super().__init__()
        self._site = site
        self._inputs = Slice.whole(inputs) if isinstance(inputs, int) else inputs
        outputs = Slice.whole(outputs) if isinstance(outputs, int) else outputs
        named = {"": outputs} if isinstance(outputs, Slice) else outputs
        listed = {part: [own] if isinstance(own, Slice) else own for part, own in named.items()}
        self._parts = [part for part, slices in listed.items() for _ in slices]
        self._outputs = [own for slices in listed.values() for own in slices]
        *self._first_rows, self._rows = accumulate(map(len, self._outputs), initial=0)
        # Of the ranks whose products are summed, only the first adds the bias.
        self.bias = site.parameter(self._rows) if bias and self._inputs.own.start == 0 else None
        self._gated, self._multiplier = gated, float(multiplier)

        self._offered: Format | None = None
        if quantize and site.quantization and site.quantization.format != MXFP4:  # which is for experts alone
            row_edges = self._first_rows + [part.own.start for part in self._outputs]
            self._offered = fit_blocks(site.quantization.format, row_edges, [self._inputs.own.start])
        self._allocate(self._offered)

    def _allocate(self, format: Format | None) -> None:
        site, rows, columns = self._site, self._rows, len(self._inputs)
        self.format = format
        self.weight, self.scales = allocate(site, format, rows, columns)
        case = LinearCase(rows=rows, columns=columns, bias=self.bias is not None, gated=self._gated, dtype=site.dtype)
        self._matmul = Matmul(site.kernels, case, format, self._multiplier)

    def forward(self, x: Tensor, norm: RMSNorm | None = None, residual: Tensor | None = None) -> Tensor:
        return self._matmul[x.shape[0]](x, Matrix(self.weight, self.scales, self.format), self.bias, norm, residual)

    def _sources(self, name: str) -> list[str]:
        return [f"{name.rpartition('.')[0]}.{part}" if part else name for part in self._parts]

    def settle(self, name: str, weights: Weights | None) -> None:
        converted = all(is_quantized(self._site, weights, part, f"{part}.weight") for part in self._sources(name))
        format = self._offered if converted else None
        if format != self.format:
            self._allocate(format)

    def load(self, weights: Weights, name: str) -> None:
        for source, outputs, first in zip(self._sources(name), self._outputs, self._first_rows, strict=True):
            part = read_matrix(self._site, weights, f"{source}.weight", self.format, outputs, self._inputs)
            place(Matrix(self.weight, self.scales, self.format), first, part)
            if self.bias is not None:
                self.bias[first : first + len(outputs)] = weights.read(f"{source}.bias", outputs)

    def cost(self, work: StepSize) -> Cost:
        return self._matmul.cost(work.rows)
