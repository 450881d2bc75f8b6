"""Hyper-connections, as Qwen4 has them: the residual is several streams side by side, [tokens, streams * hidden size].

A branch reads a learned mix of the streams, and adds its result to each with a learned gain. Every rank holds these
modules whole.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tokenloom.core.slices import Slice
from tokenloom.kernels.batch import Batch
from tokenloom.layers.base import Layer, Site
from tokenloom.layers.linear import Linear
from tokenloom.layers.norm import SlicedNorm
from tokenloom.layers.pieces import Piece, TensorPiece
from tokenloom.parallel.placement import Call, Group, ModuleSpec, Replicate


@dataclass(frozen=True, kw_only=True)
class StreamsShape:
    hidden_size: int
    streams: int
    rank: int  # of the mix's two matrices
    eps: float

    @property
    def width(self) -> int:
        return self.streams * self.hidden_size


class StreamNorm(SlicedNorm):
    """An RMS norm on each stream, whose checkpoint holds each gain minus one."""

    def __init__(self, site: Site, shape: StreamsShape) -> None:
        super().__init__(site, Slice.whole(shape.width), shape.eps, shape.hidden_size)
        self.weight = site.parameter(*self.weight.shape, dtype=torch.float32)

    def forward(self, x: Tensor) -> Tensor:
        """It works in place."""
        self.apply_in_place(x)
        return x

    def pieces(self, name: str) -> Iterator[Piece]:
        gains = self.weight.view(-1)
        yield TensorPiece(f"{name}.weight", gains.shape, gains, transform=lambda x: x.float() + 1, std=0.1)


class Repeat(nn.Module):
    """Begins each stream with the embedding."""

    spec = ModuleSpec(input_placement=Replicate(Group.ATTENTION))

    def __init__(self, streams: int) -> None:
        super().__init__()
        self._streams = streams

    def forward(self, x: Tensor) -> Tensor:
        return x.repeat(1, self._streams)


class Mix(Layer):
    """From the streams to a branch's input. With `injects`, it leaves the gains for `Inject` in the batch."""

    spec = ModuleSpec(input_placement=Replicate(Group.ATTENTION), call=Call.WITH_BATCH, piecewise_safe=True)

    def __init__(self, site: Site, shape: StreamsShape, injects: bool = True) -> None:
        super().__init__()
        self._shape = shape
        self.hc_norm = StreamNorm(site, shape)
        rows = {"input_mix_weight_down": Slice.whole(shape.rank)}
        if injects:
            rows["block_inject_weight"] = Slice.whole(shape.streams)
        self.down = Linear(site, shape.width, rows, multiplier=1 / shape.streams, quantize=False)
        self.input_mix_weight_up = Linear(site, shape.rank, shape.width, quantize=False)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        normed = self.hc_norm.forward(x)
        low, batch.shared[Inject] = self.down.forward(normed).tensor_split([self._shape.rank], 1)
        weighted = self.input_mix_weight_up.forward(F.silu(low)).sigmoid_().mul_(normed)
        return weighted.unflatten(1, (self._shape.streams, -1)).mean(1)


class Inject(nn.Module):
    """From a branch's result to what it adds to each stream."""

    spec = ModuleSpec(input_placement=Replicate(Group.ATTENTION), call=Call.WITH_BATCH, piecewise_safe=True)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        gains = batch.shared[Inject].sigmoid().mul_(2)
        return (gains[:, :, None] * x[:, None]).flatten(1)
