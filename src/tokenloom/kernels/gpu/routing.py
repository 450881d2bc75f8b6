"""Top-k routing, the sort by expert, and the weighted sum that undoes it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.gpu.launch import blocks, only_if, pdl_kwargs, power_of_two, wait_for_inputs
from tokenloom.kernels.ops.routing import NOWHERE, Held, Routing

_NOWHERE = tl.constexpr(NOWHERE)
_OUT = tl.constexpr(-(2**31))  # the key of an expert that cannot be chosen


@triton.jit
def _in_kept_groups(
    merit: tl.tensor, real: tl.tensor, COUNT: tl.constexpr, KEPT: tl.constexpr, MODE: tl.constexpr
) -> tl.tensor:
    merit = tl.where(real & (merit == merit), merit, -float("inf"))
    score, first = tl.max(merit, 1, return_indices=True)
    if MODE == 1:
        score += tl.max(tl.where(tl.arange(0, merit.shape[1])[None, :] == first[:, None], -float("inf"), merit), 1)
    own, other = tl.arange(0, merit.shape[0])[:, None], tl.arange(0, merit.shape[0])[None, :]
    beaten = (score[None, :] > score[:, None]) | ((score[None, :] == score[:, None]) & (other < own))
    return real & (tl.sum((beaten & (other < COUNT)).to(tl.int32), 1) < KEPT)[:, None]


@triton.jit
def _route(
    logits: tl.tensor, correction: tl.tensor, token_mask: tl.tensor, expert_scales: tl.tensor,
    weights: tl.tensor, ids: tl.tensor, scale: tl.tensor,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, SOFTMAX: tl.constexpr, RENORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr, KEPT: tl.constexpr, MODE: tl.constexpr, SHARED: tl.constexpr, SHARED_GATE: tl.constexpr,
    FIRST: tl.constexpr, HELD: tl.constexpr, SET: tl.constexpr, SETS: tl.constexpr,
    PADDED_GROUPS: tl.constexpr, PADDED_SIZE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    group, member = tl.arange(0, PADDED_GROUPS)[:, None], tl.arange(0, PADDED_SIZE)[None, :]
    expert = group * (EXPERTS // GROUPS) + member
    real = (group < GROUPS) & (member < EXPERTS // GROUPS)
    merit = 0.0 if correction is None else tl.load(correction + expert, real).to(tl.float32)
    if expert_scales is not None:
        scale *= tl.load(expert_scales + expert, real)
    wait_for_inputs(PDL)
    is_live = True if token_mask is None else tl.load(token_mask + token)
    logits += token * (EXPERTS + SHARED_GATE)
    scores = tl.load(logits + expert, real, -float("inf")).to(tl.float32)
    if SOFTMAX:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    else:
        scores = tl.sigmoid(scores)
    merit += scores
    if KEPT < GROUPS:
        real = _in_kept_groups(merit, real, GROUPS, KEPT, MODE)

    # Integers that order as the floats do: a warp finds their largest in one instruction.
    bits = merit.to(tl.int32, bitcast=True)
    keys = tl.where(real, tl.maximum(bits ^ ((bits >> 31) & 0x7FFFFFFF), _OUT + 1), _OUT)
    place = tl.full(keys.shape, TOP_K, tl.int32)
    for choice in tl.static_range(TOP_K):
        position = group * PADDED_SIZE + member
        wins = position == tl.min(tl.where(keys == tl.max(keys), position, PADDED_GROUPS * PADDED_SIZE))
        place, keys = tl.where(wins, choice, place), tl.where(wins, _OUT, keys)
    chosen = place < TOP_K
    if RENORMALIZE:
        scores /= tl.sum(tl.where(chosen, scores, 0.0)) + 1e-20
    row = token * (TOP_K + SHARED)
    is_held = (expert >= FIRST) & (expert < FIRST + HELD) & is_live
    tl.store(weights + row + place, scores * scale, chosen)
    tl.store(ids + row + place, tl.where(is_held, expert - FIRST, _NOWHERE), chosen)
    for shared in tl.static_range(SHARED):
        gate = tl.sigmoid(tl.load(logits + EXPERTS).to(tl.float32)) if SHARED_GATE else 1.0
        tl.store(weights + row + TOP_K + shared, gate)
        tl.store(ids + row + TOP_K + shared, tl.where((token % SETS == SET) & is_live, HELD + shared, _NOWHERE))


def route(
    logits: Tensor,
    routing: Routing,
    held: Held,
    correction: Tensor | None = None,
    token_mask: Tensor | None = None,
    expert_scales: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """One warp for each token of logits [tokens, experts], so that no step of the top-k waits at a barrier."""
    shape = (logits.shape[0], routing.choices)
    weights, ids = logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int32)
    groups = routing.group_count if routing.k_group < routing.group_count else 1
    _route[shape[:1]](
        logits.contiguous(), correction, token_mask, expert_scales, weights, ids, float(routing.scale),
        EXPERTS=routing.experts, TOP_K=routing.top_k, SOFTMAX=routing.scoring == "softmax",
        RENORMALIZE=routing.renormalize, GROUPS=groups, KEPT=routing.k_group, MODE=routing.group_select_mode,
        SHARED=routing.shared, SHARED_GATE=int(routing.shared_gate),
        FIRST=held.experts.start, HELD=len(held.experts), SET=held.index, SETS=held.turns,
        PADDED_GROUPS=power_of_two(groups), PADDED_SIZE=power_of_two(routing.experts // groups),
        num_warps=1, **pdl_kwargs(logits.device),
    )  # fmt: skip
    return weights, ids


@triton.jit
def _load_keys(ids: tl.tensor, at: tl.tensor, pairs: tl.tensor, EXPERTS: tl.constexpr) -> tl.tensor:
    found = tl.load(ids + at, at < pairs)
    return tl.where(at < pairs, tl.where((found >= 0) & (found < EXPERTS), found, EXPERTS), EXPERTS + 1)


@triton.jit(do_not_specialize=["pairs"], do_not_specialize_on_alignment=["tally"])
def _sort_by_expert(
    ids: tl.tensor, order: tl.tensor, counts: tl.tensor, tally: tl.tensor, pairs: tl.tensor,
    EXPERTS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    expert = tl.program_id(0)
    wait_for_inputs(PDL)
    earlier = tl.zeros([BLOCK], tl.int32)
    for start in range(0, pairs, BLOCK):
        earlier += (_load_keys(ids, start + tl.arange(0, BLOCK), pairs, EXPERTS) < expert).to(tl.int32)
    first = tl.sum(earlier)
    end = first
    for start in range(0, pairs, BLOCK):
        at = start + tl.arange(0, BLOCK)
        own = (_load_keys(ids, at, pairs, EXPERTS) == expert).to(tl.int32)
        tl.store(order + end + tl.cumsum(own) - 1, at, own > 0)
        end += tl.sum(own)
    tl.store(counts + expert, end - first, expert < EXPERTS)
    if tally is not None:
        tl.atomic_add(tally + expert, 1, (end > first) | (expert == EXPERTS), sem="relaxed")


def sort_by_expert(ids: Tensor, experts: int, tally: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """A program for each expert reads all ids, which lie in L2. It needs no other program, so the order is stable."""
    pairs = ids.numel()
    order, counts = ids.new_empty(pairs), ids.new_empty(experts)
    block, warps = (512, 4) if ids.shape[0] <= 64 else (4096, 16)
    _sort_by_expert[(experts + 1,)](
        ids.contiguous(), order, counts, tally, pairs,
        EXPERTS=experts, BLOCK=block, num_warps=warps, **pdl_kwargs(ids.device),
    )  # fmt: skip
    return order, counts


@triton.jit
def _combine(
    rows: tl.tensor, weights: tl.tensor, ids: tl.tensor, out: tl.tensor,
    EXPERTS: tl.constexpr, CHOICES: tl.constexpr, WIDTH: tl.constexpr, ADDS: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    wait_for_inputs(PDL)
    y = tl.load(out + token * WIDTH + columns, inside).to(tl.float32) if ADDS else tl.zeros([BLOCK], tl.float32)
    for choice in tl.static_range(CHOICES):
        pair = token * CHOICES + choice
        expert = tl.load(ids + pair)
        served = (expert >= 0) & (expert < EXPERTS)
        row = tl.load(rows + pair * WIDTH + columns, only_if(served, inside), 0.0)
        y = tl.fma(row.to(tl.float32), tl.where(served, tl.load(weights + pair), 0.0), y)
    tl.store(out + token * WIDTH + columns, y, inside)


def combine(rows: Tensor, weights: Tensor, ids: Tensor, experts: int, residual: Tensor | None = None) -> Tensor:
    """A token's pairs are adjacent in rows [pairs, width], so the sum needs no atomics and has one order."""
    (tokens, choices), width = ids.shape, rows.shape[1]
    out = rows.new_empty(tokens, width) if residual is None else residual
    _combine[(tokens, blocks(width, 1024))](
        rows, weights.contiguous(), ids.contiguous(), out,
        EXPERTS=experts, CHOICES=choices, WIDTH=width, ADDS=residual is not None, BLOCK=1024, **pdl_kwargs(rows.device),
    )  # fmt: skip
    return out
