"""RMS norms."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from tokenloom.core.slices import Slice
from tokenloom.kernels.op import Cost
from tokenloom.kernels.ops.group_norm import GROUP_RMS_NORM, GroupNormCase
from tokenloom.kernels.ops.norm import ADD_RMS_NORM, RMS_NORM_ADD, NormCase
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
        self._adding = site.kernels.bind(RMS_NORM_ADD, replace(self._case, adds=True))

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self._kernel[x.shape[0]](x, self.weight, self.eps, residual)

    def add_normed(self, x: Tensor, residual: Tensor) -> None:
        """residual += norm(x), where this norm ends a branch."""
        self._adding[x.shape[0]](x, self.weight, self.eps, residual)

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


class GainlessNorm(RMSNorm):
    """An RMS norm that has no gains, and so nothing in the checkpoint."""

    def __init__(self, site: Site, width: int, eps: float) -> None:
        super().__init__(site, width, eps)
        self.weight.fill_(1)

    def pieces(self, name: str) -> Iterator[Piece]:
        return iter(())


class SlicedNorm(Layer):
    """An RMS norm on a rank's slice of some channels, over each group of `group_size` of them; by default, over all.

    A slice has whole groups, or a part of one. In the second case the ranks sum their `mean_square` first.
    """

    def __init__(
        self, site: Site, channels: Slice, eps: float, group_size: int | None = None, gated: bool = False
    ) -> None:
        super().__init__()
        self._channels, self._group_size, self._eps = channels, group_size or channels.total, float(eps)
        size = min(self._group_size, len(channels))
        self.weight = site.parameter(len(channels) // size, size)
        is_part = size < self._group_size
        case = GroupNormCase(groups=len(self.weight), size=size, gated=gated, is_part=is_part, dtype=site.dtype)
        self._kernel = site.kernels.bind(GROUP_RMS_NORM, case)
        self._length = site.kernels.plain(torch.linalg.vector_norm)

    def mean_square(self, x: Tensor, holders: int = 1) -> Tensor:
        """[tokens, 1] float32: this rank's term of its group's mean square, if `holders` ranks have these channels."""
        length = self._length(x, dim=1, keepdim=True, dtype=torch.float32)
        return length.square_().div_(self._group_size * holders)

    def apply_in_place(self, x: Tensor, gate: Tensor | None = None, mean_squares: Tensor | None = None) -> None:
        """Norms x [tokens, channels], after multiplying it by silu(gate) if there is one."""
        groups = x.unflatten(1, self.weight.shape)
        self._kernel[x.shape[0]](groups, self.weight, self._eps, gate, mean_squares)

    def pieces(self, name: str) -> Iterator[Piece]:
        yield TensorPiece(f"{name}.weight", [self._channels], self.weight.view(-1), mean=1.0, std=0.1)
