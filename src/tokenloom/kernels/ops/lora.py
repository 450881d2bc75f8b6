"""LoRA for a batch whose rows have different adapters: the shrink to each adapter's rank, and the expand back."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch.nn.functional as F
from torch import Tensor

from tokenloom.kernels.op import Case, Cost, Inputs, Kernel, Op, Platform, Random
from tokenloom.kernels.ops.activation import silu_and_mul

MOST_PARTS = 4


@dataclass(frozen=True, kw_only=True)
class LoraCase(Case):
    adapters: int
    rank: int  # the highest
    parts: tuple[int, ...]  # the rows of each of the matrices that are stacked
    columns: int
    gated: bool = False

    @property
    def edges(self) -> tuple[int, ...]:
        return tuple(accumulate(self.parts, initial=0))


def lora(
    x: Tensor,
    a: Tensor,
    b: Tensor,
    ranks: Tensor,
    slots: Tensor,
    edges: tuple[int, ...],
    y: Tensor,
    multiplier: float = 1.0,
    gated: bool = False,
) -> Tensor:
    """y += multiplier * x @ A.T @ B, where each row has its own A and B, and so does each part of y's columns.

    `slots` [tokens] names each row's adapter, from 1; 0 is none. `ranks` [1 + adapters, parts] says how much counts of
    `a` [adapters, parts, rank, columns] and `b` [adapters, rank, rows]. Parts lie between `edges`.
    With `gated`, y stays as it is, and the result is silu(first half) * second half of the sum.
    """
    total = y.clone() if gated else y
    for slot in set(slots.tolist()) - {0}:
        rows = (slots == slot).nonzero()[:, 0]
        inputs, sums = x[rows], total[rows]
        for part, (rank, (start, end)) in enumerate(zip(ranks[slot].tolist(), pairwise(edges), strict=True)):
            if rank:
                shrunk = F.linear(inputs, a[slot - 1, part, :rank])
                sums[:, start:end].add_(shrunk @ b[slot - 1, :rank, start:end], alpha=multiplier)
        total[rows] = sums
    return silu_and_mul(total) if gated else total


def _inputs(case: LoraCase, random: Random) -> Inputs:
    """A few tokens get mixed ranks and any slots, as requests that decode. Many get runs of one slot, as prompts."""
    adapters, parts, rank, dtype = case.adapters, len(case.parts), case.rank, case.dtype
    ranks = random.integers(0, 2 * rank, 1 + adapters, parts).clamp_(max=rank)
    ranks[0], ranks[-1] = 0, rank
    slots = random.integers(0, 1 + adapters, case.tokens)
    slots[0] = adapters
    return {
        "x": random.normal(case.tokens, case.columns + 8, dtype=dtype)[:, : case.columns],
        "a": random.normal(adapters, parts, rank, case.columns, dtype=dtype, std=case.columns**-0.5),
        "b": random.normal(adapters, rank, sum(case.parts), dtype=dtype, std=rank**-0.5),
        "ranks": ranks,
        "slots": slots.sort().values if case.tokens > 128 else slots,
        "edges": case.edges,
        "y": random.normal(case.tokens, sum(case.parts), dtype=dtype),
        "multiplier": 1.0 if case.gated else 0.5,
        "gated": case.gated,
    }


def _cost(case: LoraCase) -> Cost:
    rows, size = sum(case.parts), case.dtype.itemsize
    weights = case.rank * (len(case.parts) * case.columns + rows)
    moved = case.columns + rows + (rows // 2 if case.gated else rows)
    return Cost(2 * case.tokens * weights, min(case.tokens, case.adapters) * weights * size, case.tokens * moved * size)


def _refuses(platform: Platform, case: LoraCase) -> str | None:
    if len(case.parts) > MOST_PARTS:
        return f"takes up to {MOST_PARTS} stacked matrices"
    return "gates one matrix, or two of one size" if case.gated and case.parts[1:] not in ((), case.parts[:1]) else None


LORA = Op(
    name="lora",
    reference=lora,
    inputs=_inputs,
    cost=_cost,
    kernels=[Kernel("triton", "tokenloom.kernels.gpu.lora:lora", refuses=_refuses)],
    checks=[
        LoraCase(adapters=1, rank=3, parts=(7,), columns=33),
        LoraCase(tokens=5, adapters=2, rank=70, parts=(66,), columns=40, gated=True),
        LoraCase(tokens=130, adapters=2, rank=8, parts=(40, 40), columns=288, gated=True),
        LoraCase(tokens=19, adapters=6, rank=16, parts=(72, 8, 8), columns=160),
    ],
    benchmarks=[
        LoraCase(tokens=tokens, adapters=4, rank=16, parts=parts, columns=columns, gated=len(parts) == 2)
        for tokens in (1, 32, 8192)
        for parts, columns in (((4096, 1024, 1024), 4096), ((12288, 12288), 4096), ((4096,), 12288))
    ],
    mutates=["y"],
    reference_is_capturable=False,
)
