"""Joins the ranks and makes their groups."""

import os
from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

from tokenloom.parallel.collectives import Communicator
from tokenloom.parallel.launch import RankInfo
from tokenloom.parallel.ordered_sums import OrderedSums

# Ranks load at their own pace; a hang is for their parent's watchdog to find.
_TIMEOUT = timedelta(hours=1)


class World:
    """All ranks of an engine. `control` joins them on the CPU; `groups` makes communicators for tensors.

    Those use NCCL where the rank has a GPU of its own, and Gloo otherwise: NCCL refuses two ranks on one card.

    The ranks may form several replicas. A model and its layout know only their own, and `rank` counts within it.
    Replicas step at their own pace, so `control` serves only start-up and commands, which all ranks take part in.
    """

    def __init__(
        self,
        rank_info: RankInfo,
        own_gpu: torch.device | None = None,
        replica_size: int = 0,
        ordered_sums: bool = False,
    ) -> None:
        self.rank_info = rank_info
        self.replica_size = replica_size or rank_info.world_size
        self.rank = rank_info.rank % self.replica_size
        self._own_gpu = own_gpu
        self._communicator = OrderedSums if ordered_sums else Communicator
        self._made: dict[object, Communicator] = {}
        self.control = Communicator()
        if rank_info.world_size > 1:
            address = "env://" if rank_info.store_path is None else f"file://{rank_info.store_path}"
            store, _, _ = next(dist.rendezvous(address, rank_info.rank, rank_info.world_size, timeout=_TIMEOUT))
            store.set_timeout(_TIMEOUT)
            store = dist.PrefixStore(f"launch-{rank_info.launch}", store)  # torchrun's still has earlier ranks' keys
            dist.init_process_group("gloo", None, _TIMEOUT, rank_info.world_size, rank_info.rank, store)
            self.control = Communicator(dist.group.WORLD)

    def groups(self, partition: Sequence[Sequence[int]], backend: str | None = None) -> Communicator:
        """This rank's group among its replica's. Every rank must ask for the same partitions in the same order."""
        backend = backend or ("gloo" if self._own_gpu is None else "nccl")
        # Without it, NCCL may pick the card by LOCAL_RANK, which every rank inherits from one parent.
        device_id = self._own_gpu if backend == "nccl" else None
        key = (backend, tuple(tuple(ranks) for ranks in partition))
        if key not in self._made:
            self._made[key] = Communicator()
            firsts = range(0, self.rank_info.world_size, self.replica_size)
            for ranks in ([first + rank for rank in own] for first in firsts for own in partition):
                if len(ranks) > 1:
                    group = dist.new_group(ranks, _TIMEOUT, backend, device_id=device_id)
                    if self.rank_info.rank in ranks:
                        self._made[key] = self._communicator(group)
        return self._made[key]

    def leave(self) -> None:
        if self.rank_info.world_size > 1:
            dist.destroy_process_group()


def share_cores(rank_info: RankInfo, spare: int = 0) -> None:
    """Split this host's cores among its ranks, less `spare` for other processes: oversubscribed threads crawl."""
    if rank_info.local_size == 1 and not spare:
        return
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    torch.set_num_threads(max(1, min(torch.get_num_threads(), (cores - spare) // rank_info.local_size)))
