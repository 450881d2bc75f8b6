"""MLA with absorbed weights: attention on the latents themselves, for a few tokens a request."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.batch import DecodeMetadata
from tokenloom.kernels.gpu.launch import Card, blocks, card_of, pdl_kwargs, power_of_two, wait_for_inputs
from tokenloom.kernels.gpu.rotary import locate
from tokenloom.kernels.gpu.softmax import INITIAL_MAX, LOG2_E, merge_splits_step
from tokenloom.kernels.ops.latent import ABSORBED_ROWS
from tokenloom.kernels.tiles.attention import padded


@triton.jit
def load_rows(starts: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    d = tl.arange(0, BLOCK)[None, :]
    return tl.load(starts[:, None] + d) if SIZE == BLOCK else tl.load(starts[:, None] + d, d < SIZE, 0.0)


@triton.jit
def _lay_out(
    positions: tl.tensor, requests: tl.tensor, shares: tl.tensor,
    QUERY_LEN: tl.constexpr, KEYS: tl.constexpr, REQUESTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """With all contexts' tiles of keys in one line: where each request's begin and end, and how many make a share."""
    request = tl.arange(0, REQUESTS)
    tiles = tl.cdiv(tl.load(positions + request * QUERY_LEN + QUERY_LEN - 1, request < requests, -1) + 1, KEYS)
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
    q: tl.tensor, q_rotary: tl.tensor, cache: tl.tensor, out: tl.tensor, split_out: tl.tensor,
    split_lse: tl.tensor, positions: tl.tensor, slots: tl.tensor, block_table: tl.tensor,
    scale: tl.tensor, requests: tl.tensor, shares: tl.tensor, table_width: tl.tensor,
    HEADS: tl.constexpr, RANK: tl.constexpr, ROTARY: tl.constexpr, PAGE: tl.constexpr,
    QUERY_LEN: tl.constexpr, KEYS: tl.constexpr, REQUESTS: tl.constexpr,
    ROWS: tl.constexpr, RANK_BLOCK: tl.constexpr, ROTARY_BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Attends to one share of all requests' keys. A row is one head of one token."""
    share = tl.program_id(1)
    begins, ends, share_size = _lay_out(positions, requests, shares, QUERY_LEN, KEYS, REQUESTS)
    share_begin, share_end = share * share_size, (share + 1) * share_size
    first_request = tl.sum((ends <= share_begin).to(tl.int32))
    last_request = tl.minimum(tl.sum((begins < share_end).to(tl.int32)), requests)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    is_row = row < QUERY_LEN * HEADS
    row = tl.minimum(row, QUERY_LEN * HEADS - 1)
    c = tl.arange(0, RANK_BLOCK)[None, :]
    scale *= LOG2_E
    wait_for_inputs(PDL)

    for request in range(first_request, last_request):
        begin, end = _pick(begins, request), _pick(ends, request)
        pages = block_table + tl.load(slots + request * QUERY_LEN) * table_width
        last = tl.load(positions + request * QUERY_LEN + QUERY_LEN - 1)
        own_position = tl.load(positions + request * QUERY_LEN + row // HEADS)
        at = (request * (QUERY_LEN * HEADS) + row).to(tl.int64)
        queries = load_rows(q + at * RANK, RANK, RANK_BLOCK)
        rotary_queries = load_rows(q_rotary + at * ROTARY, ROTARY, ROTARY_BLOCK)
        m_i = tl.full([ROWS], INITIAL_MAX, tl.float32)
        l_ij = tl.zeros([ROWS, KEYS], tl.float32)  # summed after the loop, which spares it a round between warps
        acc = tl.zeros([ROWS, RANK_BLOCK], tl.float32)
        for tile in range(tl.maximum(share_begin - begin, 0), tl.minimum(share_end, end) - begin):
            latents = _load_tile(cache, pages, tile, last, RANK + ROTARY, RANK, PAGE, KEYS, RANK_BLOCK)
            k_rope = _load_tile(cache + RANK, pages, tile, last, RANK + ROTARY, ROTARY, PAGE, KEYS, ROTARY_BLOCK)
            latents, k_rope = latents.to(queries.dtype), k_rope.to(queries.dtype)
            scores = tl.dot(rotary_queries, tl.trans(k_rope), input_precision="tf32x3")
            scores = tl.dot(queries, tl.trans(latents), scores, input_precision="tf32x3") * scale
            scores = tl.where(tile * KEYS + tl.arange(0, KEYS)[None, :] <= own_position[:, None], scores, -float("inf"))
            m_new = tl.maximum(m_i, tl.max(scores, 1))
            p, alpha = tl.exp2(scores - m_new[:, None]), tl.exp2(m_i - m_new)[:, None]
            acc = tl.dot(p.to(queries.dtype), latents, acc * alpha, input_precision="tf32x3")
            m_i, l_ij = m_new, l_ij * alpha + p

        l_i = tl.maximum(tl.sum(l_ij, 1), 1e-30)
        acc *= (1 / l_i)[:, None]
        if share_begin <= begin and end <= share_end:
            tl.store(out + at[:, None] * RANK + c, acc, is_row[:, None] & (c < RANK))
        else:
            # A share has at most two unfinished splits: one that began before it, and one that begins in it.
            split = (2 * share + (begin >= share_begin)) * (QUERY_LEN * HEADS) + row
            tl.store(split_out + split[:, None] * RANK + c, acc, is_row[:, None] & (c < RANK))
            tl.store(split_lse + split, m_i + tl.log2(l_i), is_row)


@triton.jit(do_not_specialize=["requests", "shares", "positions"])
def _merge_shares(
    split_out: tl.tensor, split_lse: tl.tensor, out: tl.tensor, positions: tl.tensor,
    requests: tl.tensor, shares: tl.tensor, OUTPUTS: tl.constexpr, RANK: tl.constexpr,
    QUERY_LEN: tl.constexpr, KEYS: tl.constexpr, REQUESTS: tl.constexpr,
    SPLITS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Merges one output row (of OUTPUTS a request) of the n-th request that lies in several shares."""
    row = tl.program_id(0)
    begins, ends, share_size = _lay_out(positions, requests, shares, QUERY_LEN, KEYS, REQUESTS)
    firsts, lasts = begins // share_size, (ends - 1) // share_size
    request = tl.sum((tl.cumsum((lasts > firsts).to(tl.int32)) <= tl.program_id(1)).to(tl.int32))
    first, last = _pick(firsts, request), _pick(lasts, request)
    wait_for_inputs(PDL)
    if request >= requests:
        return
    c = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    m_i = tl.full([], INITIAL_MAX, tl.float32)
    l_i = tl.full([], 0.0, tl.float32)
    acc = tl.zeros([BLOCK], tl.float32)
    for start in range(first, last + 1, SPLITS):
        share = start + tl.arange(0, SPLITS)
        split = (2 * share + (share == first)) * OUTPUTS + row
        scores = tl.load(split_lse + split, share <= last, -float("inf"))
        values = tl.load(split_out + split[:, None] * RANK + c[None, :], (share <= last)[:, None] & (c < RANK), 0.0)
        m_i, l_i, acc = merge_splits_step(scores, values, m_i, l_i, acc)
    tl.store(out + (request * OUTPUTS + row) * RANK + c, acc / l_i, c < RANK)


@functools.cache
def absorbed_tile(card: Card, element_size: int, outputs: int) -> tuple[int, int, int, int, int]:
    """Rows, keys, warps, stages, and the programs that a multiprocessor should get. Five stages make two buffers."""
    if element_size > 2:
        return 16, 16, 4, 1, 1
    if outputs >= 64 and card.generation == 9:  # rows enough for Hopper's large matrix instruction
        return 64, 64, 8, 3, 1
    rows = ABSORBED_ROWS if outputs > 16 else 16
    return (rows, 32, 4, 5, 2) if card.shared_memory > 128 * 1024 else (rows, 16, 4, 5, 1)


def absorbed_attention(q: Tensor, q_rotary: Tensor, cache: Tensor, metadata: DecodeMetadata, scale: float) -> Tensor:
    """Split-KV MLA: every multiprocessor takes an equal share of all requests' keys, worked out on the device.

    One copy of the latents in shared memory serves as both keys and values.
    """
    (tokens, heads, kv_lora_rank), rotary, query_len = q.shape, q_rotary.shape[2], metadata.query_len
    requests, outputs, card = tokens // query_len, query_len * heads, card_of(q.device)
    tile_rows, keys, warps, stages, waves = absorbed_tile(card, q.element_size(), outputs)
    shares = max(1, waves * card.multiprocessors // blocks(outputs, tile_rows))
    out = q.new_empty(q.shape)
    split_out = q.new_empty(2 * shares, outputs, kv_lora_rank, dtype=torch.float32)
    split_lse = q.new_empty(2 * shares, outputs, dtype=torch.float32)
    sharing = {"QUERY_LEN": query_len, "KEYS": keys, "REQUESTS": max(256, power_of_two(requests))}
    _attend_to_share[(blocks(outputs, tile_rows), shares)](
        q.contiguous(), q_rotary.contiguous(), cache, out, split_out, split_lse,
        metadata.positions, metadata.slots, metadata.block_table,
        scale, requests, shares, metadata.block_table.stride(0),
        HEADS=heads, RANK=kv_lora_rank, ROTARY=rotary, PAGE=metadata.page_size, ROWS=tile_rows,
        RANK_BLOCK=padded(kv_lora_rank), ROTARY_BLOCK=padded(rotary), **sharing,
        num_warps=warps, num_stages=stages, **pdl_kwargs(q.device),
    )  # fmt: skip
    splits, columns = (128, 64) if requests <= 4 else (16, 512)
    _merge_shares[(outputs, min(requests, shares), blocks(kv_lora_rank, columns))](
        split_out, split_lse, out, metadata.positions, requests, shares,
        OUTPUTS=outputs, RANK=kv_lora_rank, SPLITS=splits, BLOCK=columns, **sharing,
        num_warps=4, num_stages=1, **pdl_kwargs(q.device),
    )  # fmt: skip
    return out
