"""All-reduce, residual add and RMS norm."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from tokenloom.kernels.op import Case, Cost, Inputs, Kernel, Op, Platform, Random
from tokenloom.kernels.ops.norm import add_rms_norm

MAX_TOKENS = 128  # a rank sends all its rows to every other, so beyond a few tokens a ring is the faster
_MAX_RANKS = 8
_MAX_WIDTH = 16384
_ARRIVALS_BYTES = 2 * MAX_TOKENS * 8


@dataclass(frozen=True, kw_only=True)
class ReduceNormCase(Case):
    ranks: int
    width: int

    @property
    def peer_bytes(self) -> int:
        """Of each rank's memory that all others can write to."""
        return _ARRIVALS_BYTES + 2 * self.ranks * MAX_TOKENS * self.width * self.dtype.itemsize


class PeerBuffers(NamedTuple):
    """One rank's view of the memory that a group shares. A token's row uses the two halves of it by turns."""

    rank: int
    inboxes: tuple[Tensor, ...]  # each rank's [2, ranks, MAX_TOKENS, width]: the terms that were sent to it
    arrivals: tuple[Tensor, ...]  # each rank's [2, MAX_TOKENS] int64: how many terms ever were
    calls: Tensor  # [MAX_TOKENS] int64, this rank's own: how many calls have had that row
    patience: int = 2**31 - 1  # polls, of about a microsecond each, after which a row that lacks a term becomes NaN

    @classmethod
    def over(cls, memories: Sequence[Tensor], rank: int, case: ReduceNormCase) -> Self:
        """`memories` has each rank's `peer_bytes`, zeroed."""
        shape = 2, case.ranks, MAX_TOKENS, case.width
        inboxes = tuple(memory[_ARRIVALS_BYTES:].view(case.dtype).view(shape) for memory in memories)
        arrivals = tuple(memory[:_ARRIVALS_BYTES].view(torch.int64).view(2, MAX_TOKENS) for memory in memories)
        return cls(rank, inboxes, arrivals, torch.zeros_like(arrivals[rank][0]))

    @classmethod
    def without_peers(cls, rank: int, case: ReduceNormCase, device: torch.device) -> Self:
        """Private memory, in which every other rank's terms count as arrived."""
        memories = [torch.zeros(case.peer_bytes, dtype=torch.uint8, device=device) for _ in range(case.ranks)]
        buffers = cls.over(memories, rank, case)
        buffers.arrivals[rank].fill_(2**62)
        return buffers


def all_reduce_add_norm(
    x: Tensor, weight: Tensor, eps: float, residual: Tensor, all_reduce: Callable[[Tensor], Tensor], peers: PeerBuffers
) -> Tensor:
    """Adds the sum of every rank's x [tokens, width] to `residual` in place, and norms that. x may be overwritten.

    `all_reduce` is the group's, from torch.distributed. A kernel may use `peers` instead, and must then give every
    rank the same bits, since each routes tokens to experts and draws them by itself.
    """
    return add_rms_norm(all_reduce(x), weight, eps, residual)


def _inputs(case: ReduceNormCase, random: Random) -> Inputs:
    """For one process: the other ranks have sent their terms already."""
    shape, rank = (case.tokens, case.width), case.ranks // 2
    terms = random.normal(case.ranks, *shape, dtype=case.dtype)
    terms[rank] = 0
    peers, others = PeerBuffers.without_peers(rank, case, random.device), terms.sum(0, dtype=torch.float32)
    peers.inboxes[rank][:, :, : case.tokens] = terms
    return {
        "x": random.normal(*shape, dtype=case.dtype),
        "weight": random.normal(case.width, dtype=case.dtype, mean=1.0, std=0.3),
        "eps": 1e-2,
        "residual": random.normal(*shape, dtype=case.dtype, std=3.0),
        "all_reduce": lambda x: (x + others).to(x.dtype),
        "peers": peers,
    }


def _cost(case: ReduceNormCase) -> Cost:
    row_bytes = case.width * case.dtype.itemsize
    return Cost(0, row_bytes, case.tokens * row_bytes * (4 + 2 * case.ranks))


def _refuses(platform: Platform, case: ReduceNormCase) -> str | None:
    if case.tokens > MAX_TOKENS or case.ranks > _MAX_RANKS or case.width > _MAX_WIDTH:
        return f"takes up to {MAX_TOKENS} tokens, {_MAX_RANKS} ranks and a width of {_MAX_WIDTH}"
    return None


ALL_REDUCE_ADD_NORM = Op(
    name="all_reduce_add_norm",
    reference=all_reduce_add_norm,
    inputs=_inputs,
    cost=_cost,
    kernels=[Kernel("triton", "tokenloom.kernels.gpu.reduce_norm:all_reduce_add_norm", refuses=_refuses)],
    checks=[
        ReduceNormCase(tokens=3, ranks=2, width=576),
        ReduceNormCase(tokens=2, ranks=3, width=7),
        ReduceNormCase(ranks=8, width=2880),
    ],
    benchmarks=[ReduceNormCase(tokens=tokens, ranks=8, width=4096) for tokens in (1, 32)],
    mutates=["residual"],
)
