"""How a module says where its tensors lie.

A step's tokens are cut into one shard for each rank. A placement on a group says which shards a rank holds: its own
(Shard), or those of its whole group (Replicate), perhaps as one term of a sum over that group (Partial).
"""

from dataclasses import dataclass, replace
from enum import Enum


class Group(Enum):
    ATTENTION = "attention"  # the ranks that serve the same requests
    DENSE = "dense"
    MOE = "moe"


@dataclass(frozen=True)
class Replicate:
    group: Group


@dataclass(frozen=True)
class Shard:
    """Over tokens. Only the head's output is cut over the vocabulary instead."""

    group: Group
    over_vocabulary: bool = False


@dataclass(frozen=True)
class Partial:
    group: Group


Placement = Replicate | Shard | Partial


class ModuleKind(Enum):
    NORM = "norm"  # adds what came before to the residual, and opens the next branch
    ATTENTION = "attention"
    DENSE_MLP = "dense MLP"
    MOE = "MoE"
    GENERIC = "generic"


class Call(Enum):
    HIDDEN = "forward(hidden)"
    WITH_BATCH = "forward(hidden, batch)"
    FUSED = "forward(hidden, batch, norm, residual)"  # applies a norm first and adds to a residual last, if given
    NORM = "forward(hidden, residual)"  # adds hidden to the residual in place, if given, and norms the sum
    EXCHANGE = "exchange(hidden, batch, group)"  # sends its rows to other ranks of the group, and takes them back


class Fusion(Enum):
    NONE = "none"
    REDUCE_NORM = "reduce + norm"


_USUAL_CALLS = {ModuleKind.NORM: Call.NORM, ModuleKind.ATTENTION: Call.WITH_BATCH, ModuleKind.MOE: Call.WITH_BATCH}


@dataclass(frozen=True, kw_only=True)
class ModuleSpec:
    """A module with no placements works row by row, on whatever rows the rank holds."""

    kind: ModuleKind = ModuleKind.GENERIC
    input_placement: Placement | None = None
    output_placement: Placement | None = None  # by default, as the input
    call: Call | None = None  # by default, the kind's usual one
    fusion: Fusion = Fusion.NONE  # for a norm: may it run as one step with a reduction, or inside the next module
    captures_aux: bool = False  # keep the residual, once this module's branch is added, for a drafter
    skip_on_idle: bool = True  # a rank with no tokens skips the module, but joins the collectives
    exchanged_rows: float | None = None  # a module that also has `exchange`: the rows that it sends for each token

    def __post_init__(self) -> None:
        if self.call is None:
            object.__setattr__(self, "call", _USUAL_CALLS.get(self.kind, Call.HIDDEN))
        if self.output_placement is None:
            object.__setattr__(self, "output_placement", self.input_placement)

    def exchanging(self) -> "ModuleSpec":
        """The same module under dynamic dispatch."""
        if self.exchanged_rows is None or self.input_placement is None:
            return self
        own = Shard(self.input_placement.group)
        return replace(self, input_placement=own, output_placement=own, call=Call.EXCHANGE, skip_on_idle=False)
