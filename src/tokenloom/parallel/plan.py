"""A plan: the flat list of steps that every rank runs. It works on two values, `hidden` and `residual`."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Literal, NamedTuple

from torch import nn

from tokenloom.core.errors import ModelError
from tokenloom.parallel.layout import Layout
from tokenloom.parallel.placement import ModuleSpec, Partial, Placement, Shard

# What a rank can send in the time that dynamic dispatch adds to a layer: its launches, and a wait for the counts.
_EXCHANGE_PRICE_BYTES = 32 * 2**20


def exchange_pays(bytes_saved: float) -> bool:
    """Whether dynamic dispatch is the faster, if it spares each rank that much traffic in a layer."""
    return bytes_saved > _EXCHANGE_PRICE_BYTES


class Stage(NamedTuple):
    name: str
    spec: ModuleSpec


def stages_of(module: nn.Module, prefix: str = "") -> Iterator[Stage]:
    """The modules that carry a spec, in the order in which they were assigned, which is the order they run in."""
    for name, child in module.named_children():
        if isinstance(spec := getattr(child, "spec", None), ModuleSpec):
            yield Stage(prefix + name, spec)
        elif next(child.children(), None) is None and not isinstance(child, nn.ModuleList):
            raise ModelError(f"{prefix}{name} ({type(child).__name__}) has no ModuleSpec, so it would never run.")
        else:
            yield from stages_of(child, f"{prefix}{name}.")


@dataclass(frozen=True)
class ResolvedPlacement:
    """A placement under a layout: a rank holds the token shards of its run of `ranks` ranks."""

    ranks: int
    is_partial: bool = False  # and only one term of their sum
    cut_vocabulary: bool = False  # and only its own columns

    @classmethod
    def of(cls, placement: Placement, layout: Layout) -> "ResolvedPlacement":
        size = layout.size(placement.group)
        if isinstance(placement, Shard):
            return cls(size, cut_vocabulary=size > 1) if placement.over_vocabulary else cls(1)
        return cls(size, is_partial=isinstance(placement, Partial) and size > 1)

    def __str__(self) -> str:
        if self.cut_vocabulary:
            return f"Shard(vocabulary, {self.ranks})"
        return "Shard" if self.ranks == 1 else f"{'Partial' if self.is_partial else 'Replicate'}({self.ranks})"


class Collective(Enum):
    ALL_REDUCE = "all-reduce"
    REDUCE_SCATTER = "reduce-scatter"
    ALL_GATHER = "all-gather"
    SLICE = "slice"


Value = Literal["hidden", "residual", "aux"]


@dataclass(frozen=True)
class Move:
    value: Value
    collective: Collective
    source: ResolvedPlacement
    target: ResolvedPlacement

    @property
    def ranks(self) -> int:
        """The size of the group that takes part."""
        return max(self.source.ranks, self.target.ranks)

    @property
    def shards_sent(self) -> int:
        """By each rank, on a ring, in units of one rank's shard."""
        rounds = {Collective.ALL_REDUCE: 2, Collective.SLICE: 0}.get(self.collective, 1)
        return rounds * (self.ranks - 1)


@dataclass(frozen=True)
class Run:
    """hidden = module(hidden). With `norm` it starts from the residual instead; with `adds` it ends in it."""

    module: str
    norm: str | None = None
    adds: bool = False


@dataclass(frozen=True)
class Begin:
    """The embedding becomes the residual."""


@dataclass(frozen=True)
class AddNorm:
    """After an optional reduction of hidden: residual += hidden, if `adds`; then hidden = norm(residual)."""

    norm: str
    adds: bool
    reduction: Move | None = None


@dataclass(frozen=True)
class Capture:
    """A copy of the residual becomes the newest aux value."""


Step = Move | Run | Begin | AddNorm | Capture


@dataclass(frozen=True)
class Plan:
    layout: Layout
    body: tuple[Step, ...]  # over all tokens, from their ids
    head: tuple[Step, ...]  # over the rows that need logits; it involves only the attention group
    dynamic: "Plan | None" = (
        None  # the same model with dynamic dispatch, where that can be of use. Its head is the same.
    )
    rows_saved: float = 0.0  # by `dynamic`: in each MoE layer, for each token of a rank's shard

    def dispatches_dynamically(self, shard_bytes: float) -> bool:
        """For a step outside CUDA graphs, whose hidden state has that many bytes for each rank."""
        named = self.layout.dispatcher == "dynamic"
        return self.dynamic is not None and (named or exchange_pays(self.rows_saved * shard_bytes))

    def moves(self) -> Iterator[Move]:
        for step in self.body + self.head:
            if isinstance(step, Move):
                yield step
            elif isinstance(step, AddNorm) and step.reduction is not None:
                yield step.reduction
