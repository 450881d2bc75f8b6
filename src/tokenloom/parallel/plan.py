"""A plan: the flat list of steps that every rank runs.

The steps work on two values, `hidden` and `residual`, and on two stacks: `saved` for parallel branches, and `aux` for
the hidden states that a drafter needs.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Literal

from tokenloom.parallel.layout import Layout
from tokenloom.parallel.placement import Fusion, ModuleSpec, Partial, Placement, Shard

# What a rank can send in the time that dynamic dispatch adds to a layer: its launches, and a wait for the counts.
_EXCHANGE_PRICE_BYTES = 32 * 2**20


def exchange_pays(bytes_saved: float) -> bool:
    """Whether dynamic dispatch is the faster, if it spares each rank that much traffic in a layer."""
    return bytes_saved > _EXCHANGE_PRICE_BYTES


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

    @property
    def whole(self) -> "ResolvedPlacement":
        """The same tokens, with sums complete and all columns."""
        return ResolvedPlacement(self.ranks)

    def __str__(self) -> str:
        if self.cut_vocabulary:
            return f"Shard(vocabulary, {self.ranks})"
        return "Shard" if self.ranks == 1 else f"{'Partial' if self.is_partial else 'Replicate'}({self.ranks})"


class Collective(Enum):
    ALL_REDUCE = "all-reduce"
    REDUCE_SCATTER = "reduce-scatter"
    ALL_GATHER = "all-gather"
    SLICE = "slice"


Value = Literal["hidden", "residual", "saved", "aux", "statistic"]  # of a stack, its top


@dataclass(frozen=True)
class Move:
    """A collective, or a local slice, that gives a value another placement."""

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
        """What each rank sends on a ring, in units of one rank's shard."""
        rounds = {Collective.ALL_REDUCE: 2, Collective.SLICE: 0}.get(self.collective, 1)
        return rounds * (self.ranks - 1)


@dataclass(frozen=True)
class Run:
    """hidden = module(hidden). With `norm` it starts from the residual instead; with `adds` it ends in it."""

    module: str
    norm: str | None = None
    adds: bool = False
    reduction: Move | None = None  # of the statistic between a module's two stages


@dataclass(frozen=True)
class Begin:
    """residual = hidden: the residual stream begins."""


@dataclass(frozen=True)
class End:
    """hidden = residual: the residual stream ends, for a module that replaces it."""


@dataclass(frozen=True)
class Read:
    """hidden = residual, which stays: the input of a branch that has no norm before it."""


@dataclass(frozen=True)
class Add:
    """residual += hidden."""


@dataclass(frozen=True)
class AddNorm:
    """After an optional reduction of hidden: residual += hidden, if `adds`; then hidden = norm(residual)."""

    norm: str
    adds: bool
    reduction: Move | None = None

    def fusable_ranks(self, norm: ModuleSpec) -> int | None:
        """The size of the group, if this is an all-reduce, an add and a plain RMS norm, which one kernel can do."""
        if self.reduction is None or self.reduction.collective is not Collective.ALL_REDUCE:
            return None
        return self.reduction.ranks if norm.fusion is Fusion.RMS_NORM else None


@dataclass(frozen=True)
class Scale:
    """hidden *= factor."""

    factor: float


@dataclass(frozen=True)
class Save:
    """Pushes hidden on `saved`, for a later parallel branch to start from."""


@dataclass(frozen=True)
class Swap:
    """Exchanges hidden, one branch's result, with the top of `saved`, the next branch's input."""


@dataclass(frozen=True)
class Merge:
    """hidden += the top of `saved`, which is popped."""


@dataclass(frozen=True)
class Capture:
    """Pushes a copy of the residual on `aux`."""


Step = Move | Run | Begin | End | Read | Add | AddNorm | Scale | Save | Swap | Merge | Capture


def layer_names(steps: Sequence[Step]) -> list[str]:
    """For each step, the layer that it belongs to, such as "model.layers.3"; outside the layers, its module.

    A step that calls no module goes with the next that does, and has "" after the last.
    """
    names, name = [], ""
    for step in reversed(steps):
        if isinstance(step, Run | AddNorm):
            module = step.module if isinstance(step, Run) else step.norm
            name = layer[0] if (layer := re.match(r".*?\b\d+(?=\.)", module)) else module
        names.append(name)
    return names[::-1]


@dataclass(frozen=True)
class Plan:
    """The steps of one model under one layout.

    `body` takes all token ids, and leaves in `residual` the hidden states before the final norm, whole on each rank
    of the attention group. `head` takes any rows of that to logits, and involves only the attention group.
    """

    layout: Layout
    body: tuple[Step, ...]
    head: tuple[Step, ...]
    dynamic: "Plan | None" = None  # the same with dynamic dispatch, where that can be of use; its head is the same
    rows_saved: float = 0.0  # by `dynamic`: in each MoE layer, for each token of a rank's shard

    def dispatches_dynamically(self, tokens: int, row_bytes: int) -> bool:
        """Whether to run `dynamic`, for an eager step whose longest data-parallel group has that many tokens.

        All ranks wait for the one with the longest shard, so that is what is priced.
        """
        shard_bytes = -(-tokens // self.layout.tensor_parallel) * row_bytes
        named = self.layout.dispatcher == "dynamic"
        return self.dynamic is not None and (named or exchange_pays(self.rows_saved * shard_bytes))

    def moves(self) -> Iterator[Move]:
        """Every collective and slice, in order."""
        for step in self.body + self.head:
            if isinstance(step, Move):
                yield step
            elif isinstance(step, Run | AddNorm) and step.reduction is not None:
                yield step.reduction

    def last_block(self, specs: Mapping[str, ModuleSpec]) -> int | None:
        """The index in `body` of the last attention, if it and all later steps can run on some of the rows alone."""
        layout = self.layout
        is_cut = any(min(move.source.ranks, move.target.ranks) < layout.world_size for move in self.moves())
        if is_cut or layout.data_parallel > 1 or self.dynamic is not None:
            return None  # the ranks would have to share the rows out anew
        for index, step in reversed(list(enumerate(self.body))):
            if isinstance(step, Capture):
                return None
            if isinstance(step, Run) and not specs[step.module].takes_any_rows:
                return index if specs[step.module].writes_cache_alone else None
        return None
