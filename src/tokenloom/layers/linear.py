"""Linear layers, which also carry the norm before them and the gate or residual add after them."""

from collections.abc import Iterator, Mapping
from itertools import accumulate

from torch import Tensor

from tokenloom.kernels.matrix import Format, Matrix
from tokenloom.kernels.op import Cost
from tokenloom.kernels.ops.linear import LinearCase, scale_and_add
from tokenloom.layers.base import Layer, Site, Slice, StepSize
from tokenloom.layers.lora import AdapterSlots, LinearLora, Part
from tokenloom.layers.matmul import Matmul
from tokenloom.layers.norm import RMSNorm
from tokenloom.layers.pieces import MatrixPiece, Piece, TensorPiece
from tokenloom.quant.repack import fit_format, row_range


class Linear(Layer):
    """multiplier * (x @ weight.T + bias) on this rank's slices. Where `inputs` is cut, the result is a partial sum.

    A mapping of `outputs` stacks one or more slices of each of several matrices, named as siblings of this layer.
    `gated` takes two, and returns silu(first) * second.

    The weight's format goes by the layer's name, which it does not know when built: it has no weight until loading
    calls `allocate`. With `quantize=False` it always has the site's dtype, and is dequantised at load if need be.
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
        self._gated, self._multiplier, self._quantize = gated, float(multiplier), quantize
        self._lora: LinearLora | None = None

    def allocate(self, format: Format | None) -> None:
        """Makes the weight, in that format as far as this rank's cuts allow, and chooses the kernels."""
        row_edges = self._first_rows + [part.own.start for part in self._outputs]
        columns = self._inputs.own
        format = fit_format(format if self._quantize else None, row_edges, [columns.start], [columns.stop])
        self._bind(self._site.matrix(format, self._rows, len(columns)))

    def _bind(self, matrix: Matrix) -> None:
        self.matrix = self.register_matrix("weight", matrix)
        self._matmul = self._choose_kernels(self._gated, self._multiplier)

    def _choose_kernels(self, gated: bool, multiplier: float) -> Matmul:
        site, has_bias = self._site, self.bias is not None
        case = LinearCase(rows=self._rows, columns=len(self._inputs), bias=has_bias, gated=gated, dtype=site.dtype)
        return Matmul(site.kernels, case, self.matrix.format, multiplier)

    def take_adapters(self, name: str, slots: AdapterSlots) -> LinearLora:
        """Makes room for LoRA adapters. From then on it must get all of a step's rows, in their order."""
        rows: dict[str, list[Slice]] = {}
        for part, own in zip(self.part_names(name), self._outputs, strict=True):
            rows.setdefault(part, []).append(own)
        parts = [Part([part], slices) for part, slices in rows.items()]
        self._lora = LinearLora(self._site, slots, parts, self._inputs, self._gated)
        if self._gated:  # the gate comes after the adapters' terms
            self._matmul = self._choose_kernels(gated=False, multiplier=1.0)
        return self._lora

    def forward(self, x: Tensor, norm: RMSNorm | None = None, residual: Tensor | None = None) -> Tensor:
        product = self._matmul[x.shape[0]]
        if self._lora is None:
            return product(x, self.matrix, self.bias, norm, residual)
        x = x if norm is None else norm.forward(x)
        if not self._gated:
            return self._lora.add(x, product(x, self.matrix, self.bias, None, residual), self._multiplier)
        gated = self._lora.add(x, product(x, self.matrix, self.bias, None, None))
        return scale_and_add(gated, self._multiplier, residual)

    def forward_through(self, following: "Linear", x: Tensor, norm: RMSNorm | None, residual: Tensor | None) -> Tensor:
        """`following` applied to this layer's result, which may pass between them already quantised."""
        if self._lora is not None or following._lora is not None:
            return following.forward(self.forward(x, norm), residual=residual)
        between = self._matmul.feed(following._matmul, x, self.matrix, self.bias, norm)
        return following._matmul[x.shape[0]](between, following.matrix, following.bias, None, residual)

    def part_names(self, name: str) -> list[str]:
        """The module that each stacked slice comes from."""
        parent, dot, _ = name.rpartition(".")
        return [parent + dot + part if part else name for part in self._parts]

    def pieces(self, name: str) -> Iterator[Piece]:
        for part, rows, first in zip(self.part_names(name), self._outputs, self._first_rows, strict=True):
            yield MatrixPiece(f"{part}.weight", (rows, self._inputs), row_range(self.matrix, first, len(rows)))
            if self.bias is not None:
                yield TensorPiece(f"{part}.bias", [rows], self.bias[first : first + len(rows)])

    def cost(self, work: StepSize) -> Cost:
        return self._matmul.cost(work.rows)
