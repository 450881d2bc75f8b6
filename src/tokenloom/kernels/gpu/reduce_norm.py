"""All-reduce, residual add and RMS norm in one launch, over memory that the ranks share.

A program has one token. It writes its term into every rank's inbox, counts it in there, and waits until its own inbox
has all terms. Every rank adds them in rank order, so all get the same bits.

Nothing is ever reset, so a CUDA graph can replay it. A row's calls use the two halves of an inbox by turns. A rank
comes back to a half only after the call between, for which every peer's term had to arrive, and a peer sends that only
once it has read the half.
"""

from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.gpu.launch import pdl_kwargs, power_of_two, wait_for_inputs
from tokenloom.kernels.ops.reduce_norm import MAX_TOKENS, PeerBuffers


@triton.jit
def _count_in(arrivals: tl.tuple, at: tl.tensor, RANKS: tl.constexpr, LANES: tl.constexpr) -> None:
    """On all ranks with one instruction: each further release would wait for the round trip of the one before."""
    lanes = tl.arange(0, LANES)
    addresses = tl.zeros([LANES], tl.int64)
    for peer in tl.static_range(RANKS):
        addresses = tl.where(lanes == peer, (arrivals[peer] + at).to(tl.int64), addresses)
    counters = addresses.to(tl.pointer_type(tl.int64))
    tl.atomic_add(counters, tl.full([LANES], 1, tl.int64), lanes < RANKS, sem="release", scope="sys")


@triton.jit(do_not_specialize=["rank", "patience"])
def _all_reduce_add_norm(
    x: tl.tensor, weight: tl.tensor, residual: tl.tensor, out: tl.tensor, eps: tl.tensor,
    inboxes: tl.tuple, arrivals: tl.tuple, own_inbox: tl.tensor, own_arrivals: tl.tensor, calls: tl.tensor,
    rank: tl.tensor, patience: tl.tensor,
    RANKS: tl.constexpr, LANES: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    token, columns = tl.program_id(0), tl.arange(0, BLOCK)
    inside = columns < WIDTH
    at = token * WIDTH + columns
    gain = tl.load(weight + columns, inside).to(tl.float32)
    wait_for_inputs(PDL)
    call = tl.load(calls + token)
    half = (call % 2).to(tl.int32)
    term = tl.load(x + at, inside)
    for peer in tl.static_range(RANKS):
        tl.store(inboxes[peer] + (half * RANKS + rank) * (ROWS * WIDTH) + at, term, inside)
    tl.debug_barrier()  # so that the release covers the stores of all threads
    _count_in(arrivals, half * ROWS + token, RANKS, LANES)
    tl.store(calls + token, call + 1)
    row = tl.load(residual + at, inside, 0.0).to(tl.float32)

    counter, expected = own_arrivals + half * ROWS + token, (call // 2 + 1) * RANKS
    arrived, polls = tl.atomic_add(counter, 0, sem="acquire", scope="sys"), 0
    while (arrived < expected) & (polls < patience):
        arrived = tl.atomic_add(counter, 0, sem="acquire", scope="sys")
        polls += 1
    tl.debug_barrier()

    for peer in tl.static_range(RANKS):
        sent = own_inbox + (half * RANKS + peer) * (ROWS * WIDTH) + at
        row += tl.load(sent, inside, 0.0, cache_modifier=".cg").to(tl.float32)
    row = tl.where(arrived < expected, float("nan"), row)
    tl.store(residual + at, row, inside)
    tl.store(out + at, row * tl.rsqrt(tl.sum(row * row) / WIDTH + eps) * gain, inside)


def all_reduce_add_norm(
    x: Tensor, weight: Tensor, eps: float, residual: Tensor, all_reduce: Callable[[Tensor], Tensor], peers: PeerBuffers
) -> Tensor:
    tokens, width = x.shape
    out, ranks, block = x.new_empty(tokens, width), len(peers.inboxes), power_of_two(width)
    _all_reduce_add_norm[(tokens,)](
        x.contiguous(), weight, residual, out, eps,
        peers.inboxes, peers.arrivals, peers.inboxes[peers.rank], peers.arrivals[peers.rank], peers.calls,
        peers.rank, peers.patience,
        RANKS=ranks, LANES=power_of_two(ranks), ROWS=MAX_TOKENS, WIDTH=width, BLOCK=block,
        num_warps=min(16, max(1, block // 256)), **pdl_kwargs(x.device),
    )  # fmt: skip
    return out
