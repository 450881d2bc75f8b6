"""Linear layers, which also carry the norm before them and the gate or residual add after them."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from itertools import accumulate
from typing import Any

from torch import Tensor

from tokenloom.kernels.matrix import MXFP4, Format, Matrix
from tokenloom.kernels.op import Cost, Op
from tokenloom.kernels.ops.activation import SILU_AND_MUL, GateCase
from tokenloom.kernels.ops.linear import LINEAR, LinearCase, scale_and_add
from tokenloom.kernels.ops.quantized import QUANTIZE_ROWS, QUANTIZED_LINEAR, SCALED_LINEAR, QuantizedCase, RoundingCase
from tokenloom.kernels.registry import bucket_index
from tokenloom.layers.base import Layer, Site, Slice, StepSize, Weights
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

    @property
    def _op(self) -> Op[Any]:
        return LINEAR if self.format is None else QUANTIZED_LINEAR

    def _allocate(self, format: Format | None) -> None:
        site, rows, columns, gated = self._site, self._rows, len(self._inputs), self._gated
        self.format = format
        self.weight, self.scales = allocate(site, format, rows, columns)
        self._case = LinearCase(rows=rows, columns=columns, bias=self.bias is not None, dtype=site.dtype)
        if format is not None and format.for_inputs is not None:
            self._case = case = QuantizedCase(format=format, **asdict(self._case))
            rounding = RoundingCase(width=columns, format=format.for_inputs, dtype=site.dtype)
            self._round = site.kernels.bind(QUANTIZE_ROWS, rounding)
            self._scaled = site.kernels.bind(SCALED_LINEAR, replace(case, gated=gated))
        self._plain = site.kernels.bind(self._op, self._case)
        self._with_gate = site.kernels.bind(self._op, replace(self._case, gated=gated))
        self._with_norm = site.kernels.bind(self._op, replace(self._case, gated=gated, norm=True))
        self._gate = site.kernels.bind(SILU_AND_MUL, GateCase(width=rows // 2, dtype=site.dtype)) if gated else None

    def forward(self, x: Tensor, norm: RMSNorm | None = None, residual: Tensor | None = None) -> Tensor:
        """What no kernel of this token count offers to fold in runs apart, on its own op's kernel."""
        tokens = x.shape[0]
        bucket = bucket_index(tokens)
        bias, gated, multiplier, format = self.bias, self._gated, self._multiplier, self.format
        weight = self.weight if format is None else Matrix(self.weight, self.scales, format)
        if format is not None and self._scaled.is_wanted(tokens) and self.weight.numel():
            values, scales = self._round[tokens](x if norm is None else norm.forward(x), format.for_inputs)
            rounded = Matrix(values, scales, format.for_inputs)
            return self._scaled[tokens](rounded, weight, bias, x.dtype, gated, multiplier, residual)
        if norm is not None:
            if not self._with_norm.choices[bucket].is_reference:
                return self._with_norm[tokens](x, weight, bias, norm.weight, norm.eps, gated, multiplier, residual)
            x = norm.forward(x)
        if self._gate is None or not self._with_gate.choices[bucket].is_reference or not self._rows:
            return self._with_gate[tokens](x, weight, bias, None, 0.0, gated, multiplier, residual)
        return scale_and_add(self._gate[tokens](self._plain[tokens](x, weight, bias)), multiplier, residual)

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
        return self._op.cost(replace(self._case, tokens=work.rows))
