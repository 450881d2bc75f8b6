"""Placements and `ModuleSpec`: how a module says where its tensors lie, and how it is called.

A step's tokens are cut into one shard for each rank. A placement on a group says which shards a rank holds: its own
(Shard), or those of its whole group (Replicate), perhaps as one term of a sum over that group (Partial).
"""

from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any

from tokenloom.core.errors import ModelError


class Group(Enum):
    """The ranks that a module is cut over. The layout says how many they are."""

    ATTENTION = "attention"  # the ranks that serve the same requests
    DENSE = "dense"
    MOE = "moe"


@dataclass(frozen=True)
class Replicate:
    """Each rank holds all tokens of its group."""

    group: Group


@dataclass(frozen=True)
class Shard:
    """Each rank holds its own tokens. Only the head's output is cut over the vocabulary instead."""

    group: Group
    over_vocabulary: bool = False


@dataclass(frozen=True)
class Partial:
    """Each rank holds all tokens of its group, as one term of a sum over the group."""

    group: Group


Placement = Replicate | Shard | Partial


class ModuleKind(Enum):
    """What a module is. It sets the usual `Call`."""

    NORM = "norm"  # in attribute order, it opens a residual branch
    ATTENTION = "attention"
    DENSE_MLP = "dense MLP"
    MOE = "MoE"
    GENERIC = "generic"


class Call(Enum):
    """The signature that the executor calls. A `FUSED` or `NORM` module must leave `hidden` as it is."""

    HIDDEN = "forward(hidden)"
    WITH_BATCH = "forward(hidden, batch)"
    FUSED = "forward(hidden, batch, norm, residual)"  # applies a norm first and adds to a residual last, if given
    NORM = "forward(hidden, residual)"  # adds hidden to the residual in place, if given, and norms the sum
    EXCHANGE = "exchange(hidden, batch, group)"  # sends its rows to other ranks of the group, and takes them back


class Fusion(Enum):
    """What a norm may be merged with."""

    NONE = "none"
    REDUCE_NORM = "reduce + norm"  # the reduction before it, as one step of the plan
    RMS_NORM = "norm + matmul"  # the reduction's kernel, or the next module's first, applies its `weight` and `eps`


_USUAL_CALLS = {ModuleKind.NORM: Call.NORM, ModuleKind.ATTENTION: Call.WITH_BATCH, ModuleKind.MOE: Call.WITH_BATCH}


@dataclass(frozen=True, kw_only=True)
class ModuleSpec:
    """All that the compiler knows of a module. With no placements it works row by row, on whatever the rank holds."""

    kind: ModuleKind = ModuleKind.GENERIC
    input_placement: Placement | None = None
    output_placement: Placement | None = None  # by default, as the input
    call: Call | None = None  # by default, the kind's usual one
    fusion: Fusion = Fusion.NONE
    captures_aux: bool = False  # keep the residual, once this module's branch is added, for a drafter
    skip_on_idle: bool = True  # a rank with no tokens skips the module, but joins the collectives
    exchanged_rows: float | None = None  # a module that also has `exchange`: the rows that it sends for each token
    capturable: bool = True  # false if it waits for the device, which keeps its model out of CUDA graphs
    piecewise_safe: bool = False  # it takes the batch, yet needs none of the metadata that a piecewise graph lacks
    # A FUSED module that needs a sum over its input's group in its middle, such as a norm over all heads. With several
    # ranks it runs as `first_stage(hidden, batch, norm)`, which gives what it carries and a small float32 statistic;
    # an all-reduce of that statistic; and `second_stage(carried, statistic, batch, residual)`.
    two_stages: bool = False
    # A FUSED module that also has `write_cache(hidden, batch, norm)`: all that later tokens need of the prompt chunks.
    writes_cache_alone: bool = False
    declared_by: type | None = field(default=None, compare=False, repr=False)  # the class that first had this spec

    def __post_init__(self) -> None:
        if self.call is None:
            object.__setattr__(self, "call", _USUAL_CALLS.get(self.kind, Call.HIDDEN))
        if self.output_placement is None:
            object.__setattr__(self, "output_placement", self.input_placement)
        if self.call is Call.NORM and self.kind is not ModuleKind.NORM:
            raise ModelError("Only a module of ModuleKind.NORM can have Call.NORM.")
        if self.kind is ModuleKind.NORM and (self.call, self.output_placement) != (Call.NORM, self.input_placement):
            raise ModelError("A module of ModuleKind.NORM has Call.NORM, and gives the placement that it takes.")
        if self.two_stages and (self.call is not Call.FUSED or not isinstance(self.input_placement, Replicate)):
            raise ModelError("A module of two stages must have Call.FUSED, and take Replicate.")

    def __set_name__(self, owner: type, name: str) -> None:
        if self.declared_by is None:
            object.__setattr__(self, "declared_by", owner)

    @property
    def runs_in_piecewise_graphs(self) -> bool:
        return self.piecewise_safe or self.call in (Call.HIDDEN, Call.NORM)

    @property
    def takes_any_rows(self) -> bool:
        """Whether it keeps nothing of a token, and takes nothing for it from an earlier module but its row."""
        if self.kind in (ModuleKind.DENSE_MLP, ModuleKind.MOE):
            return self.runs_in_piecewise_graphs
        return self.input_placement is None and self.call in (Call.HIDDEN, Call.NORM)

    def for_module(self, module: Any) -> "ModuleSpec":
        """The spec as it holds for that module. `piecewise_safe`, `writes_cache_alone` and `Fusion.RMS_NORM` are
        promises about one `forward`. A class that inherits or copies the spec and has another does not make them."""
        if self.declared_by is None or getattr(self.declared_by, "forward", None) is type(module).forward:
            return self
        fusion = Fusion.REDUCE_NORM if self.fusion is Fusion.RMS_NORM else self.fusion
        return replace(self, piecewise_safe=False, writes_cache_alone=False, fusion=fusion)

    def exchanging(self) -> "ModuleSpec":
        """The same module under dynamic dispatch."""
        if self.exchanged_rows is None or self.input_placement is None:
            return self
        own = Shard(self.input_placement.group)
        return replace(self, input_placement=own, output_placement=own, call=Call.EXCHANGE, skip_on_idle=False)
