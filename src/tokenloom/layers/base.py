"""What every layer is built with, and costed on."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from tokenloom.core.slices import Slice
from tokenloom.kernels.matrix import Format, Matrix, column_major
from tokenloom.kernels.op import Cost
from tokenloom.kernels.registry import Registry
from tokenloom.layers.pieces import Piece, whole_parameters
from tokenloom.parallel.layout import Layout, cut
from tokenloom.parallel.placement import Group
from tokenloom.quant.scheme import Scheme

# Cuts through channels keep rows aligned for the kernels' wide loads.
_CHANNEL_BLOCK = 16


@dataclass(frozen=True)
class Site:
    """The context in which a model is built: one rank of a layout, its device, dtypes and kernels."""

    layout: Layout
    rank: int
    device: torch.device
    dtype: torch.dtype
    cache_dtype: torch.dtype
    kernels: Registry
    max_positions: int
    page_size: int = 16
    shared: dict[object, Tensor] = field(default_factory=dict)  # tables that many layers read
    quantization: Scheme | None = None
    count_expert_hits: bool = False
    max_model_len: int | None = None  # `max_positions` less the room for drafts

    @property
    def cut_block(self) -> int:
        return math.lcm(_CHANNEL_BLOCK, self.quantization.cut_block if self.quantization else 1)

    @property
    def has_drafts(self) -> bool:
        return self.max_model_len is not None and self.max_positions > self.max_model_len

    def position_in(self, group: Group) -> int:
        return self.rank % self.layout.size(group)

    def channel_cuts(self, total: int, group: Group) -> list[range]:
        return cut(total, self.layout.size(group), self.cut_block)

    def channels(self, total: int, group: Group) -> Slice:
        """This rank's share of `total` channels that are cut over the group."""
        return Slice(total, self.channel_cuts(total, group)[self.position_in(group)])

    def parameter(self, *shape: int, dtype: torch.dtype | None = None, zeroed: bool = False) -> nn.Parameter:
        make = torch.zeros if zeroed else torch.empty
        return nn.Parameter(make(shape, dtype=dtype or self.dtype, device=self.device), requires_grad=False)

    def matrix(self, format: Format | None, *shape: int, zeroed: bool = False) -> Matrix:
        """The parameters of a matrix, or of a stack of them."""
        if format is None:
            return Matrix(self.parameter(*shape, zeroed=zeroed))
        *stack, rows, columns = shape
        tensors = {}
        for name, (size, dtype) in format.storage(rows, columns, self.dtype).items():
            tensor = self.parameter(*stack, *size, dtype=dtype, zeroed=zeroed)
            tensors[name] = nn.Parameter(column_major(tensor), False) if format.is_column_major(name) else tensor
        return Matrix(format=format, **tensors)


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

    def pieces(self, name: str) -> Iterator[Piece]:
        """The slices of the model's tensors that its own parameters hold. `name` is the layer's, in the model."""
        return whole_parameters(self, name)

    def register_matrix(self, name: str, matrix: Matrix) -> Matrix:
        """Registers the values under `name`, and the other tensors as `name_scales` and so on."""
        for key, tensor in matrix.tensors.items():
            setattr(self, name if key == "values" else f"{name}_{key}", tensor)
        return matrix

    def cost(self, work: StepSize) -> Cost:
        return Cost()


def cost_of(module: nn.Module, work: StepSize) -> Cost:
    return sum((layer.cost(work) for layer in module.modules() if isinstance(layer, Layer)), Cost())
