"""How the ranks are grouped, and the one rule for cutting things that do not divide."""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Literal

from tokenloom.core.errors import ConfigError
from tokenloom.core.options import EngineOptions
from tokenloom.parallel.placement import Group


@dataclass(frozen=True)
class Layout:
    """The sizes of the parallel groups. Every group is a run of consecutive ranks, so its size says all about it."""

    tensor_parallel: int = 1
    data_parallel: int = 1
    dense_parallel: int | None = None  # by default, as attention
    expert_parallel: int = 1  # sets of experts; each is cut over its run of ranks
    dispatcher: Literal["auto", "static", "dynamic"] = "auto"

    def __post_init__(self) -> None:
        if self.world_size % self.expert_parallel:
            raise ConfigError(
                f"--expert-parallel-size {self.expert_parallel} must divide the number of ranks, {self.world_size} "
                "(--tensor-parallel-size times --data-parallel-size)."
            )
        if self.world_size % self.size(Group.DENSE):
            raise ConfigError(
                f"--dense-tp-size {self.dense_parallel} must divide the number of ranks, {self.world_size} "
                "(--tensor-parallel-size times --data-parallel-size)."
            )

    @classmethod
    def of(cls, options: EngineOptions) -> "Layout":
        sets = options.expert_parallel_size or (options.world_size if options.enable_expert_parallel else 1)
        attention = options.tensor_parallel_size, options.data_parallel_size
        # A choice by the step's size would change the order in which a token's experts are summed.
        is_static = options.batch_invariant and options.moe_dispatcher == "auto"
        return cls(*attention, options.dense_tp_size, sets, "static" if is_static else options.moe_dispatcher)

    @property
    def world_size(self) -> int:
        return self.tensor_parallel * self.data_parallel

    def size(self, group: Group) -> int:
        if group is Group.MOE:
            return self.world_size
        return self.dense_parallel if group is Group.DENSE and self.dense_parallel else self.tensor_parallel

    def partition(self, size: int) -> list[range]:
        """All groups of that size."""
        return [range(first, first + size) for first in range(0, self.world_size, size)]

    def flags(self) -> str:
        """The command-line flags that ask for this layout."""
        sizes_and_defaults = {
            "--tensor-parallel-size": (self.tensor_parallel, 1),
            "--data-parallel-size": (self.data_parallel, 1),
            "--dense-tp-size": (self.size(Group.DENSE), self.tensor_parallel),
            "--expert-parallel-size": (self.expert_parallel, 1),
        }
        return " ".join(f"{flag} {size}" for flag, (size, default) in sizes_and_defaults.items() if size != default)


def cut(total: int, parts: int, block: int = 1) -> list[range]:
    """Consecutive ranges of whole blocks, as even as can be, the longer first. The last ones may be empty."""
    each, extra = divmod(-(-total // block), parts)
    ends = accumulate((block * (each + 1 if part < extra else each) for part in range(parts)), initial=0)
    return [range(min(start, total), min(end, total)) for start, end in pairwise(ends)]


def cut_heads(heads: int, kv_heads: int, ranks: int) -> list[tuple[range, range]]:
    """Each rank's query heads and KV heads. Up to the KV-head count, ranks take whole KV groups; beyond it, each
    rank serves one KV head, and shares that head's queries with the others that do."""
    if ranks > heads:
        raise ConfigError(
            f"--tensor-parallel-size {ranks} is above the model's {heads} query heads. "
            "Use --data-parallel-size for further ranks."
        )
    group = heads // kv_heads
    if ranks <= kv_heads:
        return [(range(kv.start * group, kv.stop * group), kv) for kv in cut(kv_heads, ranks)]
    return [
        (range(kv * group + queries.start, kv * group + queries.stop), range(kv, kv + 1))
        for kv, sharers in enumerate(cut(ranks, kv_heads))
        for queries in cut(group, len(sharers))
    ]
