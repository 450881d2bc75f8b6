"""What every layer is built with, loads from, and is costed on."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tokenloom.kernels.op import Cost
from tokenloom.kernels.registry import Registry
from tokenloom.layers.quantization import Quantization
from tokenloom.parallel.layout import Layout, cut
from tokenloom.parallel.placement import Group

# Cuts through channels keep rows aligned for the kernels' wide loads.
_CHANNEL_BLOCK = 16


@dataclass(frozen=True)
class Slice:
    """This rank's part of a dimension."""

    total: int
    own: range

    @classmethod
    def whole(cls, total: int) -> "Slice":
        return cls(total, range(total))

    def times(self, factor: int) -> "Slice":
        return Slice(self.total * factor, range(self.own.start * factor, self.own.stop * factor))

    def __len__(self) -> int:
        return len(self.own)


@dataclass(frozen=True)
class Site:
    """Where a model is being built: one rank of a layout, on a device."""

    layout: Layout
    rank: int
    device: torch.device
    dtype: torch.dtype
    cache_dtype: torch.dtype
    kernels: Registry
    max_positions: int
    page_size: int = 16
    shared: dict[object, Tensor] = field(default_factory=dict)  # tables that many layers read
    quantization: Quantization | None = None
    count_expert_hits: bool = False

    @property
    def cut_block(self) -> int:
        return math.lcm(_CHANNEL_BLOCK, self.quantization.cut_block if self.quantization else 1)

    def position_in(self, group: Group) -> int:
        return self.rank % self.layout.size(group)

    def channel_cuts(self, total: int, group: Group) -> list[range]:
        return cut(total, self.layout.size(group), self.cut_block)

    def channels(self, total: int, group: Group) -> Slice:
        """This rank's share of `total` channels that are cut over the group."""
        return Slice(total, self.channel_cuts(total, group)[self.position_in(group)])

    def parameter(self, *shape: int, dtype: torch.dtype | None = None) -> nn.Parameter:
        return nn.Parameter(torch.empty(shape, dtype=dtype or self.dtype, device=self.device), requires_grad=False)


class Header(NamedTuple):
    shape: list[int]
    is_quantized: bool


class Weights(ABC):
    """A checkpoint, or random stand-ins."""

    @abstractmethod
    def __contains__(self, name: str) -> bool: ...

    @abstractmethod
    def read(self, name: str, *dimensions: Slice | int, mean: float = 0.0, std: float = 0.02) -> Tensor:
        """Reads only this rank's slice, after checking the tensor's shape. `mean` and `std` shape a stand-in."""

    def header(self, name: str) -> Header:
        """Of a tensor that is there. Stand-ins have none."""
        raise KeyError(name)

    def read_quantized(self, name: str, dtype: torch.dtype, *dimensions: Slice | int) -> Tensor:
        """As `read`, for the values or packed scales of a quantised tensor that is there."""
        raise KeyError(name)


@dataclass(frozen=True)
class StepSize:
    """One ideal step: each of `requests` gets `tokens` new tokens after `past` cached ones, and one row of logits."""

    requests: int
    tokens: int
    past: int = 0
    share_hit: float | None = None  # of a layer's routed experts, as measured; by default, as if tokens chose evenly

    @property
    def rows(self) -> int:
        return self.requests * self.tokens


class Layer(nn.Module):
    """A module that knows how its own weights are cut, and what it costs. Its children answer for themselves."""

    def settle(self, name: str, weights: Weights | None) -> None:
        """Comes before `load`. Which layers are quantised goes by their names, which they do not know when built."""

    def load(self, weights: Weights, name: str) -> None:
        load_whole(self, weights, name)

    def cost(self, work: StepSize) -> Cost:
        return Cost()


def cost_of(module: nn.Module, work: StepSize) -> Cost:
    return sum((layer.cost(work) for layer in module.modules() if isinstance(layer, Layer)), Cost())


def load_whole(module: nn.Module, weights: Weights, name: str) -> None:
    """Loads the module's own parameters uncut, each under its own name."""
    for key, parameter in module.named_parameters(recurse=False):
        parameter.data.copy_(weights.read(f"{name}.{key}", *parameter.shape))
