"""RMS norm."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from tokenloom.kernels.op import Cost
from tokenloom.kernels.ops.norm import ADD_RMS_NORM, NormCase
from tokenloom.layers.base import Layer, Site, StepSize
from tokenloom.layers.pieces import Piece, TensorPiece
from tokenloom.parallel.placement import Fusion, ModuleKind, ModuleSpec


class RMSNorm(Layer):
    """x / sqrt(mean(x²) + eps) * weight. With `residual`, x is first added to it in place, and the sum is normed."""

    spec = ModuleSpec(kind=ModuleKind.NORM, fusion=Fusion.RMS_NORM)

    def __init__(self, site: Site, width: int, eps: float) -> None:
        super().__init__()
        self.weight = site.parameter(width)
        self.eps = float(eps)
        self._case = NormCase(width=width, dtype=site.dtype)
        self._kernel = site.kernels.bind(ADD_RMS_NORM, self._case)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self._kernel[x.shape[0]](x, self.weight, self.eps, residual)

    def pieces(self, name: str) -> Iterator[Piece]:
        yield TensorPiece(f"{name}.weight", self.weight.shape, self.weight, mean=1.0, std=0.1)

    def cost(self, work: StepSize) -> Cost:
        return ADD_RMS_NORM.cost(replace(self._case, tokens=work.rows))


class ZeroCentredNorm(RMSNorm):
    """An RMS norm whose checkpoint holds each gain minus one. Gains are kept in float32: 16 bits would be coarse."""

    def __init__(self, site: Site, width: int, eps: float) -> None:
        super().__init__(site, width, eps)
        self.weight = site.parameter(width, dtype=torch.float32)

    def pieces(self, name: str) -> Iterator[Piece]:
        yield TensorPiece(f"{name}.weight", self.weight.shape, self.weight, transform=lambda x: x.float() + 1, std=0.1)
