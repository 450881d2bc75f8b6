"""Memory that the cards of a group can write to each other: torch's symmetric memory."""

from typing import Any

import torch
from torch import Tensor

from tokenloom.parallel.collectives import Communicator


class PeerMemory:
    """Allocating may fail on one rank alone, and `share` waits for all. So the ranks agree between the two."""

    def __init__(self, size: int, device: torch.device) -> None:
        from torch.distributed import _symmetric_memory

        self._library: Any = _symmetric_memory
        self._own = self._library.empty(size, dtype=torch.uint8, device=device).zero_()

    def share(self, group: Communicator) -> list[Tensor]:
        """Each rank's bytes. They are valid for as long as this object lives."""
        self._handle = self._library.rendezvous(self._own, group.process_group)
        return [self._handle.get_buffer(rank, self._own.shape, torch.uint8) for rank in range(group.size)]
