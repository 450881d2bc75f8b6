"""A group for broadcasts from a trainer to an engine's ranks, beside whatever groups either side already has."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class BroadcastGroup:
    """Rank 0 sends, and holds the store. The store's keys are those of `init_process_group("tcp://…")`, so a trainer
    that has no group yet may use that and `dist.broadcast` instead."""

    def __init__(self, backend: str, host: str, port: int, rank: int, world_size: int, seconds: float) -> None:
        self._timeout = timedelta(seconds=seconds)
        self._is_nccl = backend == "nccl"
        store: dist.Store = dist.TCPStore(host, port, world_size, rank == 0, self._timeout)
        for prefix in ("default_pg", "0/", "cuda/" if self._is_nccl else "cpu/"):
            store = dist.PrefixStore(prefix, store)
        kind: Any = dist.ProcessGroupNCCL if self._is_nccl else dist.ProcessGroupGloo
        self._group = kind(store, rank, world_size, self._timeout)

    @property
    def device(self) -> torch.device:
        """Where its tensors must lie."""
        return torch.device("cuda", torch.cuda.current_device()) if self._is_nccl else torch.device("cpu")

    def broadcast(self, tensor: Tensor) -> None:
        """Sends it or fills it. It travels as bytes, since neither backend knows every dtype."""
        if tensor.numel():
            self._group.broadcast(tensor.view(-1).view(torch.uint8), 0).wait(self._timeout)
