"""The collectives, over the first dimension, for ranks that may hold unequal numbers of rows."""

from collections.abc import Sequence
from typing import Any, Literal

import msgspec
import torch
import torch.distributed as dist
from torch import Tensor

Reduction = Literal["sum", "prod", "min", "max"]
_REDUCTIONS = {
    "sum": dist.ReduceOp.SUM,
    "prod": dist.ReduceOp.PRODUCT,
    "min": dist.ReduceOp.MIN,
    "max": dist.ReduceOp.MAX,
}


class Communicator:
    """One group of ranks. Without a process group it is this rank alone, and every collective returns its input."""

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self._group = group
        self.rank = 0 if group is None else group.rank()
        self.size = 1 if group is None else group.size()

    def all_reduce(self, x: Tensor, reduction: Reduction = "sum") -> Tensor:
        """Reduces in place where `x` is contiguous."""
        if self._group is not None and x.numel():
            x = x.contiguous()
            dist.all_reduce(x, _REDUCTIONS[reduction], self._group)
        return x

    def all_gather(self, x: Tensor, counts: Sequence[int] | None = None) -> Tensor:
        """Every rank's rows, in rank order. `counts` gives each rank's rows where they differ."""
        counts = counts or [len(x)] * self.size
        most = max(counts)
        if self._group is None or most == 0:
            return x
        gathered = x.new_empty(self.size * most, *x.shape[1:])
        _all_gather(gathered, _pad_rows(x, most).contiguous(), self._group)
        if min(counts) == most:
            return gathered
        return torch.cat([block[:count] for block, count in zip(gathered.split(most), counts, strict=True)])

    def all_gather_columns(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        """Every rank's columns of the same rows, side by side."""
        blocks = self.all_gather(torch.nn.functional.pad(x, (0, max(widths) - x.shape[1]))[None])
        return torch.cat([block[:, :width] for block, width in zip(blocks, widths, strict=True)], 1)

    def reduce_scatter(self, x: Tensor, counts: Sequence[int] | None = None, reduction: Reduction = "sum") -> Tensor:
        """This rank's rows of the reduction. `counts` gives each rank's rows where they differ."""
        counts = counts or [len(x) // self.size] * self.size
        most = max(counts)
        if self._group is None or most == 0:
            return x
        if min(counts) != most:
            x = torch.cat([_pad_rows(block, most) for block in x.split(list(counts))])
        mine = x.new_empty(most, *x.shape[1:])
        _reduce_scatter(mine, x.contiguous(), _REDUCTIONS[reduction], self._group)
        return mine[: counts[self.rank]]

    def all_to_all(self, x: Tensor, send_counts: Sequence[int], receive_counts: Sequence[int]) -> Tensor:
        """Sends `send_counts[r]` consecutive rows to each rank r, and returns the rows received, in rank order."""
        if self._group is None:
            return x
        received = x.new_empty(sum(receive_counts), *x.shape[1:])
        dist.all_to_all_single(received, x.contiguous(), list(receive_counts), list(send_counts), self._group)
        return received

    def exchange(self, message: bytes) -> list[bytes]:
        """Every rank's message, in rank order. For groups on the CPU."""
        lengths = self.all_gather(torch.tensor([len(message)])).tolist()
        if not any(lengths):
            return [b""] * self.size
        mine = torch.frombuffer(bytearray(message + b"\0"), dtype=torch.uint8)[:-1]  # frombuffer refuses no bytes
        return [part.numpy().tobytes() for part in self.all_gather(mine, lengths).split(lengths)]

    def gather_values(self, value: object) -> list[Any]:
        """Every rank's value, as MessagePack's plain types. For groups on the CPU."""
        return [msgspec.msgpack.decode(message) for message in self.exchange(msgspec.msgpack.encode(value))]


# torch 2.13 renamed these two.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def _pad_rows(x: Tensor, rows: int) -> Tensor:
    return x if len(x) == rows else torch.cat([x, x.new_zeros(rows - len(x), *x.shape[1:])])
