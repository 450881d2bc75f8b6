"""The collectives, over the first dimension, for ranks that may hold unequal numbers of rows. No padding is sent."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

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
_LOCAL_REDUCTIONS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "sum": torch.sum,
    "prod": torch.prod,
    "min": torch.amin,
    "max": torch.amax,
}


class FusedReduction(NamedTuple):
    """The kernel of `all_reduce_add_norm` that a group has passed its start-up test with."""

    kernel: Callable[..., Tensor]
    peers: object  # the kernel's last argument
    max_tokens: int
    width: int
    dtype: torch.dtype
    memory: object  # which `peers` are views of

    def takes(self, x: Tensor) -> bool:
        """All ranks of the group must answer alike, so it asks only for shapes and dtypes."""
        return 0 < len(x) <= self.max_tokens and x.shape[1:] == (self.width,) and x.dtype == self.dtype


class Communicator:
    """One group of ranks. Without a process group it is this rank alone, and every collective returns its input."""

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self.process_group = group
        self.rank = 0 if group is None else group.rank()
        self.size = 1 if group is None else group.size()
        self.fused: FusedReduction | None = None

    def all_reduce(self, x: Tensor, reduction: Reduction = "sum") -> Tensor:
        """Reduces in place where `x` is contiguous."""
        if self.process_group is not None and x.numel():
            x = x.contiguous()
            dist.all_reduce(x, _REDUCTIONS[reduction], self.process_group)
        return x

    def all_gather(self, x: Tensor, counts: Sequence[int] | None = None) -> Tensor:
        """Every rank's rows, in rank order. `counts` gives each rank's rows where they differ."""
        counts = counts or [len(x)] * self.size
        if self.process_group is None or not any(counts):
            return x
        x, gathered = x.contiguous(), x.new_empty(sum(counts), *x.shape[1:])
        if min(counts) == max(counts):
            _all_gather(gathered, x, self.process_group)
        elif self._has_uneven_collectives(x):
            dist.all_gather(list(gathered.split(list(counts))), x, self.process_group)
        elif gathered.numel():
            own, row_bytes = x.flatten().view(torch.uint8), gathered[0].nbytes  # as bytes, for any dtype
            sizes = [count * row_bytes for count in counts], [len(own)] * self.size
            dist.all_to_all_single(
                gathered.flatten().view(torch.uint8), own.repeat(self.size), *sizes, self.process_group
            )
        return gathered

    def all_gather_columns(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        """Every rank's columns of the same rows, side by side."""
        blocks = self.all_gather(torch.nn.functional.pad(x, (0, max(widths) - x.shape[1]))[None])
        return torch.cat([block[:, :width] for block, width in zip(blocks, widths, strict=True)], 1)

    def reduce_scatter(self, x: Tensor, counts: Sequence[int] | None = None, reduction: Reduction = "sum") -> Tensor:
        """This rank's rows of the reduction. `counts` gives each rank's rows where they differ."""
        counts = counts or [len(x) // self.size] * self.size
        if self.process_group is None or not any(counts):
            return x
        x, own = x.contiguous(), counts[self.rank]
        mine = x.new_empty(own, *x.shape[1:])
        if min(counts) == max(counts):
            _reduce_scatter(mine, x, _REDUCTIONS[reduction], self.process_group)
        elif self._has_uneven_collectives(x):
            dist.reduce_scatter(mine, list(x.split(list(counts))), _REDUCTIONS[reduction], self.process_group)
        else:
            terms = self.all_to_all(x, counts, [own] * self.size).view(self.size, *mine.shape)
            mine.copy_(_LOCAL_REDUCTIONS[reduction](terms, 0))
        return mine

    def _has_uneven_collectives(self, x: Tensor) -> bool:
        """NCCL has, as one launch of broadcasts or reductions. Over Gloo they go as an all-to-all."""
        return x.is_cuda and "nccl" in dist.get_backend(self.process_group)

    def all_to_all(self, x: Tensor, send_counts: Sequence[int], receive_counts: Sequence[int]) -> Tensor:
        """Sends `send_counts[r]` consecutive rows to each rank r, and returns the rows received, in rank order."""
        if self.process_group is None:
            return x
        received = x.new_empty(sum(receive_counts), *x.shape[1:])
        dist.all_to_all_single(received, x.contiguous(), list(receive_counts), list(send_counts), self.process_group)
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
