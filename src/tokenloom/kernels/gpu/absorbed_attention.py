"""Attention on the latents themselves, for a few tokens a request."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.batch import DecodeMetadata
from tokenloom.kernels.gpu.launch import Card, blocks, card_of, pdl_kwargs, power_of_two, wait_for_inputs
from tokenloom.kernels.gpu.rotary import locate
from tokenloom.kernels.gpu.softmax import LOG2_E, NOTHING_SEEN, absorb_parts
from tokenloom.kernels.ops.latent import ABSORBED_ROWS


@triton.jit
def load_rows(starts: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    d = tl.arange(0, BLOCK)[None, :]
    return tl.load(starts[:, None] + d) if SIZE == BLOCK else tl.load(starts[:, None] + d, d < SIZE, 0.0)


@triton.jit
def _lay_out(
    positions: tl.tensor, requests: tl.tensor, shares: tl.tensor,
    STEP: tl.constexpr, KEYS: tl.constexpr, REQUESTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """With all contexts' tiles of keys in one line: where each request's begin and end, and how many make a share."""
    request = tl.arange(0, REQUESTS)
    tiles = tl.cdiv(tl.load(positions + request * STEP + STEP - 1, request < requests, -1) + 1, KEYS)
    ends = tl.cumsum(tiles)
    return ends - tiles, ends, tl.cdiv(tl.sum(tiles), shares)


@triton.jit
def _pick(values: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, values.shape[0]) == index, values, 0))


@triton.jit
def _load_tile(
    cache: tl.tensor, pages: tl.tensor, tile: tl.tensor, last: tl.tensor,
    WIDTH: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr, KEYS: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """SIZE columns of the cache for a tile of keys, with zeros after the `last` position."""
    key, d = tl.arange(0, KEYS), tl.arange(0, BLOCK)[None, :]
    if KEYS % PAGE == 0 and PAGE >= 8:
        # One look-up a page leaves constant offsets. One a key would be half of the kernel's instructions.
        offsets = tl.zeros([KEYS], tl.int64)
        for at in tl.static_range(KEYS // PAGE):
            page = tl.load(pages + tl.minimum(tile * (KEYS // PAGE) + at, last // PAGE)).to(tl.int64)
            offsets = tl.where(key // PAGE == at, page * (PAGE * WIDTH), offsets)
        entries = cache + offsets + key % PAGE * WIDTH
    else:
        entries = cache + locate(pages, tl.minimum(tile * KEYS + key, last), PAGE) * WIDTH
    return tl.load(entries[:, None] + d, (key[:, None] <= last - tile * KEYS) & (d < SIZE), 0.0)


@triton.jit(do_not_specialize=["requests", "shares", "table_width", "positions", "slots", "block_table"])
def _attend_to_share(
    q: tl.tensor, q_rotary: tl.tensor, cache: tl.tensor, out: tl.tensor, part_values: tl.tensor,
    part_weights: tl.tensor, positions: tl.tensor, slots: tl.tensor, block_table: tl.tensor,
    scale: tl.tensor, requests: tl.tensor, shares: tl.tensor, table_width: tl.tensor,
    HEADS: tl.constexpr, RANK: tl.constexpr, ROTARY: tl.constexpr, PAGE: tl.constexpr,
    STEP: tl.constexpr, KEYS: tl.constexpr, REQUESTS: tl.constexpr,
    ROWS: tl.constexpr, RANK_BLOCK: tl.constexpr, ROTARY_BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A row is one head of one token."""
    share = tl.program_id(1)
    begins, ends, share_size = _lay_out(positions, requests, shares, STEP, KEYS, REQUESTS)
    share_begin, share_end = share * share_size, (share + 1) * share_size
    first_request = tl.sum((ends <= share_begin).to(tl.int32))
    last_request = tl.minimum(tl.sum((begins < share_end).to(tl.int32)), requests)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    is_row = row < STEP * HEADS
    row = tl.minimum(row, STEP * HEADS - 1)
    c = tl.arange(0, RANK_BLOCK)[None, :]
    scale *= LOG2_E
    wait_for_inputs(PDL)

    for request in range(first_request, last_request):
        begin, end = _pick(begins, request), _pick(ends, request)
        pages = block_table + tl.load(slots + request * STEP) * table_width
        last = tl.load(positions + request * STEP + STEP - 1)
        own_position = tl.load(positions + request * STEP + row // HEADS)
        at = (request * (STEP * HEADS) + row).to(tl.int64)
        queries = load_rows(q + at * RANK, RANK, RANK_BLOCK)
        rotary_queries = load_rows(q_rotary + at * ROTARY, ROTARY, ROTARY_BLOCK)
        top = tl.full([ROWS], NOTHING_SEEN, tl.float32)
        totals = tl.zeros([ROWS, KEYS], tl.float32)  # summed after the loop, which spares it a round between warps
        mixed = tl.zeros([ROWS, RANK_BLOCK], tl.float32)
        for tile in range(tl.maximum(share_begin - begin, 0), tl.minimum(share_end, end) - begin):
            latents = _load_tile(cache, pages, tile, last, RANK + ROTARY, RANK, PAGE, KEYS, RANK_BLOCK)
            turned = _load_tile(cache + RANK, pages, tile, last, RANK + ROTARY, ROTARY, PAGE, KEYS, ROTARY_BLOCK)
            latents, turned = latents.to(queries.dtype), turned.to(queries.dtype)
            scores = tl.dot(rotary_queries, tl.trans(turned), input_precision="tf32x3")
            scores = tl.dot(queries, tl.trans(latents), scores, input_precision="tf32x3") * scale
            scores = tl.where(tile * KEYS + tl.arange(0, KEYS)[None, :] <= own_position[:, None], scores, -float("inf"))
            new_top = tl.maximum(top, tl.max(scores, 1))
            weights, fade = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)[:, None]
            mixed = tl.dot(weights.to(queries.dtype), latents, mixed * fade, input_precision="tf32x3")
            top, totals = new_top, totals * fade + weights

        total = tl.maximum(tl.sum(totals, 1), 1e-30)
        mixed *= (1 / total)[:, None]
        if share_begin <= begin and end <= share_end:
            tl.store(out + at[:, None] * RANK + c, mixed, is_row[:, None] & (c < RANK))
        else:
            # A share has at most two unfinished parts: one that began before it, and one that begins in it.
            part = (2 * share + (begin >= share_begin)) * (STEP * HEADS) + row
            tl.store(part_values + part[:, None] * RANK + c, mixed, is_row[:, None] & (c < RANK))
            tl.store(part_weights + part, top + tl.log2(total), is_row)


@triton.jit(do_not_specialize=["requests", "shares", "positions"])
def _merge_shares(
    part_values: tl.tensor, part_weights: tl.tensor, out: tl.tensor, positions: tl.tensor,
    requests: tl.tensor, shares: tl.tensor, OUTPUTS: tl.constexpr, RANK: tl.constexpr,
    STEP: tl.constexpr, KEYS: tl.constexpr, REQUESTS: tl.constexpr,
    PARTS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One output row (of OUTPUTS a request) of the n-th request that lies in several shares."""
    row = tl.program_id(0)
    begins, ends, share_size = _lay_out(positions, requests, shares, STEP, KEYS, REQUESTS)
    firsts, lasts = begins // share_size, (ends - 1) // share_size
    request = tl.sum((tl.cumsum((lasts > firsts).to(tl.int32)) <= tl.program_id(1)).to(tl.int32))
    first, last = _pick(firsts, request), _pick(lasts, request)
    wait_for_inputs(PDL)
    if request >= requests:
        return
    c = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    top = tl.full([], NOTHING_SEEN, tl.float32)
    total = tl.full([], 0.0, tl.float32)
    mixed = tl.zeros([BLOCK], tl.float32)
    for start in range(first, last + 1, PARTS):
        share = start + tl.arange(0, PARTS)
        part = (2 * share + (share == first)) * OUTPUTS + row
        scores = tl.load(part_weights + part, share <= last, -float("inf"))
        values = tl.load(part_values + part[:, None] * RANK + c[None, :], (share <= last)[:, None] & (c < RANK), 0.0)
        top, total, mixed = absorb_parts(scores, values, top, total, mixed)
    tl.store(out + (request * OUTPUTS + row) * RANK + c, mixed / total, c < RANK)


@functools.cache
def absorbed_tile(card: Card, element_size: int, outputs: int) -> tuple[int, int, int, int, int]:
    """Rows, keys, warps, stages, and the programs that a multiprocessor should get. Five stages make two buffers."""
    if element_size > 2:
        return 16, 16, 4, 1, 1
    if outputs >= 64 and card.generation == 9:  # rows enough for Hopper's large matrix instruction
        return 64, 64, 8, 3, 1
    rows = ABSORBED_ROWS if outputs > 16 else 16
    return (rows, 32, 4, 5, 2) if card.shared_memory > 128 * 1024 else (rows, 16, 4, 5, 1)


def absorbed_attention(q: Tensor, q_rotary: Tensor, cache: Tensor, rows: DecodeMetadata, scale: float) -> Tensor:
    """Every multiprocessor takes an equal share of all requests' keys, worked out on the device.

    One copy of the latents in shared memory serves as both keys and values.
    """
    (tokens, heads, rank), rotary, step = q.shape, q_rotary.shape[2], rows.query_len
    requests, outputs, card = tokens // step, step * heads, card_of(q.device)
    tile_rows, keys, warps, stages, waves = absorbed_tile(card, q.element_size(), outputs)
    shares = max(1, waves * card.multiprocessors // blocks(outputs, tile_rows))
    out = q.new_empty(q.shape)
    part_values = q.new_empty(2 * shares, outputs, rank, dtype=torch.float32)
    part_weights = q.new_empty(2 * shares, outputs, dtype=torch.float32)
    cut, rank_block = (step, keys, max(256, power_of_two(requests))), max(16, power_of_two(rank))
    _attend_to_share[(blocks(outputs, tile_rows), shares)](
        q.contiguous(), q_rotary.contiguous(), cache, out, part_values, part_weights,
        rows.positions, rows.slots, rows.block_table, scale, requests, shares, rows.block_table.stride(0),
        heads, rank, rotary, rows.page_size, *cut, tile_rows, rank_block, max(16, power_of_two(rotary)),
        num_warps=warps, num_stages=stages, **pdl_kwargs(q.device),
    )  # fmt: skip
    parts, columns = (128, 64) if requests <= 4 else (16, 512)
    _merge_shares[(outputs, min(requests, shares), blocks(rank, columns))](
        part_values, part_weights, out, rows.positions, requests, shares, outputs, rank, *cut, parts, columns,
        num_warps=4, num_stages=1, **pdl_kwargs(q.device),
    )  # fmt: skip
    return out
