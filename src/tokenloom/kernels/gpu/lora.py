"""LoRA in two launches, the shrink and the expand, for rows that may each have another adapter.

Nothing is sorted: a tile of tokens takes the product with each adapter that it holds, and keeps the rows that are that
adapter's. The expand carries the gate or the residual add.

A row has the same bits in any batch. The shrink always sums its columns in the same runs, and the runs are added in
order: by the expand if each had its own program, as for a few tokens, and else by the shrink itself.
"""

import math
from itertools import pairwise

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.gpu.epilogue import silu_gate
from tokenloom.kernels.gpu.launch import blocks, pdl_kwargs, power_of_two, prefetch_to_l2, wait_for_inputs
from tokenloom.kernels.ops.lora import MOST_PARTS

_TOKENS = 32
_FEW_TOKENS = 128  # up to here, tiles of tokens alone would leave most of the chip idle
_DEPTH = 64  # of the expand's product: the ranks of as many adapters as fit
_PARTIAL_SUMS = 256  # that the expand reads for each token at a time
_STEP_BYTES = 256  # of a row, in each of the shrink's steps


@triton.jit(do_not_specialize=["tokens"])
def _shrink(
    x: tl.tensor, a: tl.tensor, ranks: tl.tensor, slots: tl.tensor, out: tl.tensor,
    tokens: tl.tensor, x_stride: tl.tensor,
    PARTS: tl.constexpr, RANK: tl.constexpr, WIDTH: tl.constexpr, RUN: tl.constexpr, SPLIT: tl.constexpr,
    TOKENS: tl.constexpr, RANKS: tl.constexpr, COLUMNS: tl.constexpr, PREFETCH: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """out [runs or 1, tokens, PARTS, RANK] float32, written only up to each row's own rank."""
    RANK_TILES: tl.constexpr = (RANK + RANKS - 1) // RANKS
    tile, run, slot = tl.program_id(0), tl.program_id(1), tl.program_id(2) + 1
    first_rank, part = tile % RANK_TILES * RANKS, tile // RANK_TILES % PARTS
    token = tile // (RANK_TILES * PARTS) * TOKENS + tl.arange(0, TOKENS)
    is_own = tl.load(slots + token, token < tokens, 0) == slot
    rank = tl.load(ranks + slot * PARTS + part) * tl.max(is_own.to(tl.int32))
    start = run * RUN
    end = tl.minimum(start + RUN, WIDTH) if SPLIT else WIDTH
    a += ((slot - 1) * PARTS + part).to(tl.int64) * (RANK * WIDTH)
    if PDL and PREFETCH:
        row = first_rank + tl.arange(0, 128)
        size = (end - start) * a.dtype.element_ty.itemsize
        prefetch_to_l2(a + row * WIDTH + start, size, row < tl.minimum(rank, first_rank + RANKS))
    wait_for_inputs(PDL)
    if first_rank >= rank:
        return

    index = first_rank + tl.arange(0, RANKS)
    x += token.to(tl.int64)[:, None] * x_stride
    total, of_run = tl.zeros([TOKENS, RANKS], tl.float32), tl.zeros([TOKENS, RANKS], tl.float32)
    for first in tl.range(start, end, COLUMNS, num_stages=3):
        column = tl.multiple_of(first, COLUMNS) + tl.arange(0, COLUMNS)[None, :]
        inputs = tl.load(x + column, is_own[:, None] & (column < WIDTH), 0.0)
        weights = tl.load(a + index[:, None] * WIDTH + column, (index[:, None] < rank) & (column < WIDTH), 0.0)
        of_run = tl.dot(inputs, tl.trans(weights), of_run, input_precision="ieee")
        if not SPLIT:
            ends_run = (first + COLUMNS) % RUN == 0
            total, of_run = tl.where(ends_run, total + of_run, total), tl.where(ends_run, 0.0, of_run)
    out += ((run * tokens + token[:, None]) * PARTS + part) * RANK + index[None, :]
    tl.store(out, total + of_run, is_own[:, None] & (index[None, :] < rank))


@triton.jit
def _load_b(
    b: tl.tensor, ranks: tl.tensor, first_slot: tl.tensor, highest: tl.tensor, first_rank: tl.tensor, inside: tl.tensor,
    PARTS: tl.constexpr, RANK: tl.constexpr, ROWS: tl.constexpr, RANKS: tl.constexpr, SLOTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[SLOTS * RANKS, outputs]: some ranks of some adapters."""
    depth = tl.arange(0, SLOTS * RANKS)
    slot, row = first_slot + depth // RANKS, first_rank + depth % RANKS
    counts = row < tl.load(ranks + slot * PARTS, slot <= highest, 0)
    return tl.load(b + ((slot - 1) * RANK + row).to(tl.int64)[:, None] * ROWS, counts[:, None] & inside, 0.0)


@triton.jit
def _load_shrunk(
    shrunk: tl.tensor, own_ranks: tl.tensor, first_rank: tl.tensor, tokens: tl.tensor,
    PARTS: tl.constexpr, RANK: tl.constexpr, RUNS: tl.constexpr, RANKS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[tokens, RANKS]: the sum of the shrink's runs."""
    index = first_rank // RANKS * RANKS + tl.arange(0, RANKS)[None, :]
    total = tl.zeros([own_ranks.shape[0], RANKS], tl.float32)
    # A mask that is alike along a row allows wide loads. What lies beyond a row's rank is dropped below.
    has_rank = (first_rank < own_ranks[:, None]) & (index < RANK)
    for run in tl.static_range(RUNS):
        total += tl.load(shrunk + run * tokens * (PARTS * RANK) + index, has_rank, 0.0)
    return tl.where(index < own_ranks[:, None], total, 0.0)


@triton.jit
def _add_product(
    delta: tl.tensor, low: tl.tensor, weights: tl.tensor, own_slots: tl.tensor, first_slot: tl.tensor
) -> tl.tensor:
    """A row meets other adapters' weights only with zeros, which change no bit."""
    SLOTS: tl.constexpr = weights.shape[0] // low.shape[1]
    low, is_own = low.to(weights.dtype), own_slots[:, None] == first_slot + tl.arange(0, SLOTS)[None, :]
    spread = tl.where(is_own[:, :, None], low[:, None, :], tl.zeros_like(low)[:, None, :])
    return tl.dot(tl.reshape(spread, (low.shape[0], weights.shape[0])), weights, delta, input_precision="ieee")


@triton.jit
def _expanded(
    low: tl.tensor, weights: tl.tensor, shrunk: tl.tensor, b: tl.tensor, ranks: tl.tensor,
    own_slots: tl.tensor, own_ranks: tl.tensor, most_ranks: tl.tensor, lowest: tl.tensor, highest: tl.tensor,
    tokens: tl.tensor, inside: tl.tensor,
    PARTS: tl.constexpr, RANK: tl.constexpr, ROWS: tl.constexpr, RUNS: tl.constexpr,
    RANKS: tl.constexpr, SLOTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[tokens, outputs] of one part, given the operands of its first product, which is often the only one."""
    delta = _add_product(tl.zeros([low.shape[0], inside.shape[1]], tl.float32), low, weights, own_slots, lowest)
    for first_rank in tl.range(0, most_ranks, RANKS, num_stages=1):
        if first_rank > 0:
            low = _load_shrunk(shrunk, own_ranks, first_rank, tokens, PARTS, RANK, RUNS, RANKS)
        for first_slot in tl.range(lowest + tl.where(first_rank > 0, 0, SLOTS), highest + 1, SLOTS, num_stages=1):
            further = _load_b(b, ranks, first_slot, highest, first_rank, inside, PARTS, RANK, ROWS, RANKS, SLOTS)
            delta = _add_product(delta, low, further, own_slots, first_slot)
    return delta


@triton.jit
def _next_part(
    part: tl.tensor, first: tl.tensor, end: tl.tensor, EDGE: tl.constexpr, NEXT: tl.constexpr, OUTPUTS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Moves a tile that starts beyond `EDGE` into the part from there to `NEXT`. So no tile lies in two parts."""
    is_beyond = first >= EDGE
    overhang = (first - EDGE) % OUTPUTS
    return part + is_beyond.to(tl.int32), tl.where(is_beyond, first - overhang, first), tl.where(is_beyond, NEXT, end)


@triton.jit(do_not_specialize=["tokens"])
def _expand(
    shrunk: tl.tensor, b: tl.tensor, ranks: tl.tensor, slots: tl.tensor, y: tl.tensor, out: tl.tensor,
    tokens: tl.tensor, y_stride: tl.tensor, multiplier: tl.tensor,
    END_0: tl.constexpr, END_1: tl.constexpr, END_2: tl.constexpr, ROWS: tl.constexpr, UNIT: tl.constexpr,
    PARTS: tl.constexpr, RANK: tl.constexpr, RUNS: tl.constexpr, TOKENS: tl.constexpr, OUTPUTS: tl.constexpr,
    RANKS: tl.constexpr, SLOTS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Adds to y, or with `out` stores the gated sum there."""
    HALF: tl.constexpr = ROWS // 2
    first = tl.program_id(0) * OUTPUTS
    part, end = tl.zeros([], tl.int32), tl.full([], END_0 if out is None else HALF, tl.int32)
    if out is None and PARTS > 1:
        part, first, end = _next_part(part, first, end, END_0, END_1, OUTPUTS)
    if out is None and PARTS > 2:
        part, first, end = _next_part(part, first, end, END_1, END_2, OUTPUTS)
    if out is None and PARTS > 3:
        part, first, end = _next_part(part, first, end, END_2, ROWS, OUTPUTS)
    first, end = first // UNIT * UNIT, end // UNIT * UNIT  # tells the compiler how wide its loads may be
    token = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)
    own_slots = tl.load(slots + token, token < tokens, 0)
    highest = tl.max(own_slots)
    lowest = tl.maximum(1, tl.min(tl.where(own_slots > 0, own_slots, highest)))
    column = first + tl.arange(0, OUTPUTS)[None, :]
    inside, row, b = column < end, token.to(tl.int64)[:, None], b + column
    # All that does not depend on the kernels before is loaded ahead of the wait, and the rest at once after it.
    own_ranks = tl.load(ranks + own_slots * PARTS + part)
    most_ranks = tl.max(own_ranks)
    weights = _load_b(b, ranks + part, lowest, highest, 0, inside, PARTS, RANK, ROWS, RANKS, SLOTS)
    if out is not None:
        up_ranks = tl.load(ranks + own_slots * PARTS + (PARTS - 1))
        most_up_ranks = tl.max(up_ranks)
        up_weights = _load_b(b + HALF, ranks + (PARTS - 1), lowest, highest, 0, inside, PARTS, RANK, ROWS, RANKS, SLOTS)
    wait_for_inputs(PDL)

    wanted = (own_ranks > 0 if out is None else token < tokens)[:, None] & inside
    y += row * y_stride + column
    shrunk += token[:, None] * (PARTS * RANK)
    total = tl.load(y, wanted, 0.0).to(tl.float32)
    low = _load_shrunk(shrunk + part * RANK, own_ranks, 0, tokens, PARTS, RANK, RUNS, RANKS)
    if out is not None:
        up = tl.load(y + HALF, wanted, 0.0).to(tl.float32)
        up_low = _load_shrunk(shrunk + (PARTS - 1) * RANK, up_ranks, 0, tokens, PARTS, RANK, RUNS, RANKS)
    total += multiplier * _expanded(
        low, weights, shrunk + part * RANK, b, ranks + part, own_slots, own_ranks, most_ranks, lowest, highest,
        tokens, inside, PARTS, RANK, ROWS, RUNS, RANKS, SLOTS,
    )  # fmt: skip
    if out is None:
        tl.store(y, total, wanted)
    else:
        up += multiplier * _expanded(
            up_low, up_weights, shrunk + (PARTS - 1) * RANK, b + HALF, ranks + (PARTS - 1), own_slots, up_ranks,
            most_up_ranks, lowest, highest, tokens, inside, PARTS, RANK, ROWS, RUNS, RANKS, SLOTS,
        )  # fmt: skip
        tl.store(out + row * HALF + column, silu_gate(total, up), wanted)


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
    (adapters, parts, rank, width), tokens, rows = a.shape, len(x), edges[-1]
    is_few, token_tiles, pdl = tokens <= _FEW_TOKENS, blocks(tokens, _TOKENS), pdl_kwargs(x.device)
    rank_tile, step = min(max(16, power_of_two(rank)), _DEPTH), _STEP_BYTES // x.element_size()
    run = step * blocks(width, step * (_PARTIAL_SUMS // rank_tile))
    runs = blocks(width, run) if is_few else 1
    shrunk = x.new_empty(runs, tokens, parts, rank, dtype=torch.float32)
    x = x if x.stride(1) == 1 else x.contiguous()
    _shrink[(token_tiles * parts * blocks(rank, rank_tile), runs, adapters)](
        x, a, ranks, slots, shrunk, tokens, x.stride(0),
        PARTS=parts, RANK=rank, WIDTH=width, RUN=run, SPLIT=is_few, TOKENS=_TOKENS, RANKS=rank_tile, COLUMNS=step,
        PREFETCH=is_few and width % 8 == 0, **pdl,
    )  # fmt: skip

    outputs, bounds = 64 if is_few else 128, (0, rows // 2) if gated else edges
    out = y.new_empty(tokens, rows // 2) if gated else None
    ends = (*edges[1:], *[rows] * (MOST_PARTS - parts))
    unit = math.gcd(16, *bounds)
    _expand[(sum(blocks(end - start, outputs) for start, end in pairwise(bounds)), token_tiles)](
        shrunk, b, ranks, slots, y, out, tokens, y.stride(0), multiplier, *ends,
        UNIT=unit, PARTS=parts, RANK=rank, RUNS=runs, TOKENS=_TOKENS, OUTPUTS=outputs, RANKS=rank_tile,
        SLOTS=min(_DEPTH // rank_tile, power_of_two(adapters)) if is_few else 1, **pdl,
    )  # fmt: skip
    return y if out is None else out
