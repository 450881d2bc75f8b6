"""Mamba-2: a state-space layer, whose cache is a recurrent state of fixed size."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenloom.core.errors import ModelError
from tokenloom.core.slices import Slice, end_to_end
from tokenloom.kernels.batch import Batch
from tokenloom.kernels.cache import StateCache
from tokenloom.kernels.op import Cost
from tokenloom.kernels.ops.mamba import MAMBA_CONV, MAMBA_SCAN, MambaCase, Runs, ScanWeights
from tokenloom.layers.attention import attention_spec
from tokenloom.layers.base import Site, StepSize
from tokenloom.layers.caching import require_positive_sizes
from tokenloom.layers.linear import Linear
from tokenloom.layers.norm import RMSNorm, SlicedNorm
from tokenloom.layers.pieces import Piece, TensorPiece
from tokenloom.layers.recurrent import RecurrentLayer
from tokenloom.parallel.layout import cut_heads
from tokenloom.parallel.placement import Group


@dataclass(frozen=True, kw_only=True)
class MambaShape:
    """The sizes of a Mamba-2 layer. Heads of one group share their B and C, and their gated norm."""

    hidden_size: int
    heads: int
    head_size: int
    groups: int
    state_size: int
    taps: int  # of the convolution
    eps: float
    step_limits: tuple[float, float]
    bias: bool  # of the projections
    convolution_bias: bool
    multiplier: float = 1.0  # on the output


class Mamba2(RecurrentLayer):
    """Heads are cut over the attention group as query heads are, and groups as KV heads.

    With more ranks than groups, a group's norm spans ranks, and the layer runs in two stages.
    """

    def __init__(self, site: Site, shape: MambaShape) -> None:
        super().__init__()
        require_positive_sizes(shape, "Mamba layer")
        if shape.heads % shape.groups:
            raise ModelError(f"{shape.heads} Mamba heads cannot be shared out among {shape.groups} groups.")
        ranks = site.layout.size(Group.ATTENTION)
        self.spec = attention_spec(two_stages=ranks > shape.groups)
        heads, groups = cut_heads(shape.heads, shape.groups, ranks)[site.position_in(Group.ATTENTION)]
        self._shape, self._heads, self._groups = shape, Slice(shape.heads, heads), Slice(shape.groups, groups)
        inner, b = self._heads.times(shape.head_size), self._groups.times(shape.state_size)
        self._convolved = end_to_end(inner, b, b)
        self._case = case = MambaCase(
            heads=len(heads),
            head_size=shape.head_size,
            groups=len(groups),
            state_size=shape.state_size,
            taps=shape.taps,
            dtype=site.dtype,
        )
        self._widths = [len(inner), case.channels, len(heads)]

        rows = end_to_end(inner, inner, b, b, self._heads)  # the gate, x, B, C and the time steps' logits
        self.in_proj = Linear(site, shape.hidden_size, {"in_proj": rows}, bias=shape.bias)
        self.norm = SlicedNorm(site, inner, shape.eps, inner.total // shape.groups, gated=not self.spec.two_stages)
        self.out_proj = Linear(site, inner, shape.hidden_size, bias=shape.bias, multiplier=shape.multiplier)
        self.convolution = site.parameter(shape.taps, case.channels)
        self.convolution_bias = site.parameter(case.channels, zeroed=True)
        self.decay_rate, self.step_bias, self.skip = (site.parameter(len(heads), dtype=torch.float32) for _ in range(3))
        self._weights = ScanWeights(self.decay_rate, self.step_bias, self.skip, *map(float, shape.step_limits))

        history, memory = (shape.taps - 1, case.channels), (len(heads), shape.head_size, shape.state_size)
        self.declared_cache = StateCache(((history, site.dtype), (memory, torch.float32)))
        self.attn_output_shape = (len(inner),)
        self._convolve, self._scan = site.kernels.bind(MAMBA_CONV, case), site.kernels.bind(MAMBA_SCAN, case)
        self._silu = site.kernels.plain(F.silu)

    def forward(self, x: Tensor, batch: Batch, norm: RMSNorm | None, residual: Tensor | None) -> Tensor:
        y, gate = self._scanned(x, batch, norm)
        self.norm.apply_in_place(y, gate)
        return self.out_proj.forward(y, residual=residual)

    def first_stage(self, x: Tensor, batch: Batch, norm: RMSNorm | None) -> tuple[Tensor, Tensor]:
        """The gated result, and [tokens, groups] with this rank's term of its own group's mean square."""
        y, gate = self._scanned(x, batch, norm)
        y, own = y * self._silu(gate), self._groups.own
        return y, F.pad(self.norm.mean_square(y), (own.start, self._groups.total - own.stop))

    def second_stage(self, y: Tensor, mean_squares: Tensor, batch: Batch, residual: Tensor | None) -> Tensor:
        self.norm.apply_in_place(y, mean_squares=mean_squares[:, self._groups.index])
        return self.out_proj.forward(y, residual=residual)

    def _scanned(self, x: Tensor, batch: Batch, norm: RMSNorm | None) -> tuple[Tensor, Tensor]:
        gate, xbc, step_logits = self.in_proj.forward(x, norm).split(self._widths, 1)
        return self.attend(batch, xbc, step_logits), gate

    def _advance(self, runs: Runs, *projected: Tensor) -> Tensor:
        (xbc, step_logits), (history, memory) = projected, self.states
        tokens = xbc.shape[0]
        convolved = self._convolve[tokens](xbc, self.convolution, self.convolution_bias, history, runs)
        return self._scan[tokens](convolved, step_logits, self._weights, memory, runs)

    def pieces(self, name: str) -> Iterator[Piece]:
        widths = [len(part) for part in self._convolved]
        targets = zip(self.convolution.split(widths, 1), self.convolution_bias.split(widths), strict=True)
        for part, (weight, bias) in zip(self._convolved, targets, strict=True):
            yield TensorPiece(f"{name}.conv1d.weight", (part, 1, self._shape.taps), weight.T[:, None], std=0.5)
            if self._shape.convolution_bias:
                yield TensorPiece(f"{name}.conv1d.bias", [part], bias)
        heads = [self._heads]
        yield TensorPiece(f"{name}.A_log", heads, self.decay_rate, transform=lambda x: -x.float().exp(), std=1.0)
        yield TensorPiece(f"{name}.dt_bias", heads, self.step_bias, mean=-3.0, std=1.0)
        yield TensorPiece(f"{name}.D", heads, self.skip, mean=1.0)

    def cost(self, work: StepSize) -> Cost:
        case = replace(self._case, tokens=work.rows, requests=work.requests)
        return MAMBA_CONV.cost(case) + MAMBA_SCAN.cost(case)
