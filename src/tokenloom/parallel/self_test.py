"""Tries each collective on small tensors, so that a link that fails does so before the weights are loaded."""

import torch

from tokenloom.core.errors import EngineDeadError
from tokenloom.parallel.collectives import Communicator
from tokenloom.parallel.plan import Plan
from tokenloom.parallel.world import World

_WIDTH = 256


def groups_of(plan: Plan, world: World) -> list[Communicator]:
    """This rank's group of each size that the plan has collectives in."""
    sizes = sorted({move.ranks for move in plan.moves() if move.shards_sent})
    return [world.groups(plan.layout.partition(size)) for size in sizes]


def check_collectives(group: Communicator, device: torch.device) -> None:
    """With equal shards, and with unequal ones of which one is empty. Small integers make every sum exact."""

    def rows(first: int, count: int, rank: int) -> torch.Tensor:
        values = torch.arange(first * _WIDTH, (first + count) * _WIDTH, device=device) % 251 + rank
        return values.float().view(count, _WIDTH)

    def expect(name: str, got: torch.Tensor, expected: torch.Tensor) -> None:
        if not torch.equal(got, expected):
            raise EngineDeadError(
                f"The {name} over {group.size} ranks gave a wrong result on {device}. Set NCCL_DEBUG=INFO to see "
                "which links it took, and NCCL_P2P_DISABLE=1 to avoid those between the cards."
            )

    rank, ranks = group.rank, range(group.size)
    for counts in ([2] * group.size, list(ranks)):
        total, first, own = sum(counts), sum(counts[:rank]), counts[rank]
        summed = torch.stack([rows(0, total, peer) for peer in ranks]).sum(0)
        expect("all-reduce", group.all_reduce(rows(0, total, rank)), summed)
        expect("all-gather", group.all_gather(rows(first, own, 0), counts), rows(0, total, 0))
        expect("reduce-scatter", group.reduce_scatter(rows(0, total, rank), counts), summed[first : first + own])
        arrived = group.all_to_all(rows(0, total, rank), counts, [own] * group.size)
        expect("all-to-all", arrived, torch.cat([rows(first, own, peer) for peer in ranks]))
