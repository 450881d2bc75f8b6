"""Decode attention, with QK-norm, rotary and the cache write folded in."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.batch import DecodeMetadata
from tokenloom.kernels.gpu.launch import Card, blocks, card_of, pdl_kwargs, power_of_two, wait_for_inputs
from tokenloom.kernels.gpu.rotary import as_cached, locate, rotate, rotation_factors
from tokenloom.kernels.gpu.softmax import (
    INITIAL_MAX,
    LOG2_E,
    causal_mask,
    load_keys_and_values,
    merge_splits_step,
    online_softmax_step,
)
from tokenloom.kernels.ops.attention import Rotation


@triton.jit
def count_splits(
    positions: tl.tensor, requests: tl.tensor, spare: tl.tensor,
    QUERY_LEN: tl.constexpr, WINDOW: tl.constexpr, KEYS: tl.constexpr, REQUESTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The number of splits of each request's context: at least one each, and at most `spare` more in all."""
    request = tl.arange(0, REQUESTS)
    seen = tl.load(positions + request * QUERY_LEN, request < requests, 0)
    if WINDOW:
        seen = tl.minimum(seen, WINDOW - 1)
    longest_split = tl.maximum(tl.cdiv(tl.sum(seen), spare), KEYS)
    return tl.where(request < requests, tl.maximum(tl.cdiv(seen, longest_split), 1), 0)


@triton.jit
def splits_of(request: tl.tensor, counts: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The index of a request's first split, and how many it has."""
    index = tl.arange(0, counts.shape[0])
    return tl.sum(tl.where(index < request, counts, 0)), tl.sum(tl.where(index == request, counts, 0))


@triton.jit
def _first_softmax_step(
    q: tl.tensor, key: tl.tensor, value: tl.tensor, scale: tl.tensor, m_i: tl.tensor, l_i: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`online_softmax_step` for one key ahead of all others, without the 16 keys of a matrix instruction."""
    score = tl.sum(q.to(tl.float32) * key.to(q.dtype).to(tl.float32), 1) * scale
    m_new = tl.maximum(m_i, score)
    p = tl.exp2(score - m_new)
    return m_new, l_i * tl.exp2(m_i - m_new) + p, p[:, None] * value.to(q.dtype).to(tl.float32)


@triton.jit(do_not_specialize=["requests", "spare", "table_width", "positions", "slots", "block_table"])
def _attend_to_split(
    qkv: tl.tensor, cache: tl.tensor, out: tl.tensor, split_out: tl.tensor, split_lse: tl.tensor,
    positions: tl.tensor, slots: tl.tensor, block_table: tl.tensor, sinks: tl.tensor,
    table: tl.tensor, query_norm: tl.tensor, key_norm: tl.tensor, eps: tl.tensor,
    scale: tl.tensor, requests: tl.tensor, spare: tl.tensor, table_width: tl.tensor,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, ROTARY: tl.constexpr, PAGE: tl.constexpr,
    QUERY_LEN: tl.constexpr, WINDOW: tl.constexpr, KEYS: tl.constexpr, REQUESTS: tl.constexpr,
    ROWS: tl.constexpr, NEW: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    kv_head, split = tl.program_id(0), tl.program_id(1)
    counts = count_splits(positions, requests, spare, QUERY_LEN, WINDOW, KEYS, REQUESTS)
    request = tl.sum((tl.cumsum(counts) <= split).to(tl.int32))
    if request >= requests:
        wait_for_inputs(PDL)
        return
    first_split, splits = splits_of(request, counts)
    past = tl.load(positions + request * QUERY_LEN)
    pages = block_table + tl.load(slots + request * QUERY_LEN) * table_width
    oldest = tl.maximum(past + 1 - WINDOW, 0) if WINDOW else 0
    share = tl.cdiv(tl.cdiv(past - oldest, splits), KEYS) * KEYS
    begin = oldest + (split - first_split) * share
    end = tl.minimum(begin + share, past)
    cache += kv_head * SIZE

    # A row is one of the KV head's queries, for one new token.
    row = tl.minimum(tl.arange(0, ROWS), QUERY_LEN * GROUP - 1)
    token, head = row // GROUP, kv_head * GROUP + row % GROUP
    new = tl.minimum(tl.arange(0, NEW), QUERY_LEN - 1)
    d = tl.arange(0, BLOCK)[None, :]
    query_own, query_other = rotation_factors(table, query_norm, past + token, SIZE, ROTARY, BLOCK)
    key_own, key_other = rotation_factors(table, key_norm, past + new, SIZE, ROTARY, BLOCK)
    new_entry = cache + locate(pages, past + new, PAGE)[:, None] * (2 * KV_HEADS * SIZE) + d
    position = begin + tl.arange(0, KEYS)
    keys, values = load_keys_and_values(
        cache, pages, tl.maximum(tl.minimum(position, end - 1), 0), KV_HEADS, SIZE, PAGE, BLOCK
    )
    wait_for_inputs(PDL)

    width: tl.constexpr = (GROUP + 2) * KV_HEADS * SIZE
    qkv += request.to(tl.int64) * QUERY_LEN * width
    q = rotate(qkv + token * width + head * SIZE, query_own, query_other, eps, SIZE, ROTARY, query_norm is not None)
    scale *= LOG2_E
    m_i = tl.full([ROWS], INITIAL_MAX, tl.float32)
    l_i = tl.zeros([ROWS], tl.float32)
    acc = tl.zeros([ROWS, BLOCK], tl.float32)
    if split == first_split + splits - 1:  # the shortest split also takes the new tokens, straight from registers
        if sinks is not None:
            m_i = tl.load(sinks + head).to(tl.float32) * LOG2_E
            l_i += 1.0
        source = qkv + new * width + (GROUP * KV_HEADS + kv_head) * SIZE
        new_keys = as_cached(rotate(source, key_own, key_other, eps, SIZE, ROTARY, key_norm is not None), cache)
        new_values = as_cached(tl.load(source[:, None] + KV_HEADS * SIZE + d, d < SIZE, 0.0), cache)
        is_new = (tl.arange(0, NEW)[:, None] < QUERY_LEN) & (d < SIZE)
        tl.store(new_entry, new_keys, is_new)
        tl.store(new_entry + KV_HEADS * SIZE, new_values, is_new)
        if NEW == 1:
            m_i, l_i, acc = _first_softmax_step(q, new_keys, new_values, scale, m_i, l_i)
        else:
            among_new = causal_mask(token, tl.arange(0, NEW), WINDOW)
            m_i, l_i, acc = online_softmax_step(q, new_keys, new_values, among_new, scale, m_i, l_i, acc)
    if begin < end:
        mask = causal_mask(past + token, position, WINDOW) & (position < end)[None, :]
        m_i, l_i, acc = online_softmax_step(q, keys, values, mask, scale, m_i, l_i, acc)
    for start in range(begin + KEYS, end, KEYS):
        later = start + tl.arange(0, KEYS)
        more_keys, more_values = load_keys_and_values(
            cache, pages, tl.minimum(later, end - 1), KV_HEADS, SIZE, PAGE, BLOCK
        )
        seen = (later < end)[None, :]
        if WINDOW:
            seen &= causal_mask(past + token, later, WINDOW)
        m_i, l_i, acc = online_softmax_step(q, more_keys, more_values, seen, scale, m_i, l_i, acc)

    is_row = tl.arange(0, ROWS) < QUERY_LEN * GROUP
    output_row = token * (GROUP * KV_HEADS) + head
    l_i = tl.maximum(l_i, 1e-30)
    acc /= l_i[:, None]
    if splits == 1:
        output_row += request * (QUERY_LEN * GROUP * KV_HEADS)
        tl.store(out + output_row[:, None] * SIZE + d, acc, is_row[:, None] & (d < SIZE))
    else:
        output_row += split * (QUERY_LEN * GROUP * KV_HEADS)
        tl.store(split_out + output_row[:, None] * SIZE + d, acc, is_row[:, None] & (d < SIZE))
        tl.store(split_lse + output_row, m_i + tl.log2(l_i), is_row)


@triton.jit(do_not_specialize=["requests", "spare", "positions"])
def _merge_splits(
    split_out: tl.tensor, split_lse: tl.tensor, out: tl.tensor, positions: tl.tensor,
    requests: tl.tensor, spare: tl.tensor,
    OUTPUTS: tl.constexpr, SIZE: tl.constexpr,
    QUERY_LEN: tl.constexpr, WINDOW: tl.constexpr, KEYS: tl.constexpr, REQUESTS: tl.constexpr,
    SPLITS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Merges one output row (of OUTPUTS a request) of the n-th request that has several splits."""
    output_row = tl.program_id(0)
    counts = count_splits(positions, requests, spare, QUERY_LEN, WINDOW, KEYS, REQUESTS)
    request = tl.sum((tl.cumsum((counts > 1).to(tl.int32)) <= tl.program_id(1)).to(tl.int32))
    first_split, splits = splits_of(request, counts)
    wait_for_inputs(PDL)
    d = tl.arange(0, BLOCK)
    m_i = tl.full([], INITIAL_MAX, tl.float32)
    l_i = tl.full([], 0.0, tl.float32)
    acc = tl.zeros([BLOCK], tl.float32)
    for start in range(0, splits, SPLITS):
        split = start + tl.arange(0, SPLITS)
        at = (first_split + split) * OUTPUTS + output_row
        scores = tl.load(split_lse + at, split < splits, -float("inf"))
        values = tl.load(split_out + at[:, None] * SIZE + d[None, :], (split < splits)[:, None] & (d < SIZE), 0.0)
        m_i, l_i, acc = merge_splits_step(scores, values, m_i, l_i, acc)
    if request < requests:
        tl.store(out + (request * OUTPUTS + output_row) * SIZE + d, acc / l_i, d < SIZE)


@functools.cache
def decode_tile(card: Card, head_bytes: int) -> tuple[int, int, int, int]:
    """Keys, warps, stages, and the programs that a multiprocessor should get."""
    return min(64, max(16, 16384 // head_bytes)), 4, 3 if card.shared_memory > 128 * 1024 else 2, 2


def decode_attention(
    qkv: Tensor, cache: Tensor, metadata: DecodeMetadata, rotation: Rotation, scale: float, sinks: Tensor | None = None
) -> Tensor:
    """Split-KV decoding, in splits of about equal length, so one long request among short ones still fills the chip.

    The splits are worked out on the device, which keeps the grid fixed for CUDA graphs. Up to 16 tokens a request.
    """
    tokens, _, size = qkv.shape
    kv_heads, query_len = cache.shape[2], metadata.query_len
    heads, requests = qkv.shape[1] - 2 * kv_heads, tokens // query_len
    group, block = heads // kv_heads, max(16, power_of_two(size))
    card = card_of(qkv.device)
    keys, warps, stages, waves = decode_tile(card, block * qkv.element_size())
    spare = blocks(waves * card.multiprocessors, kv_heads)
    out = qkv.new_empty(tokens, heads, size)
    split_out = qkv.new_empty(requests + spare, query_len * heads, size, dtype=torch.float32)
    split_lse = qkv.new_empty(requests + spare, query_len * heads, dtype=torch.float32)
    splitting = {
        "QUERY_LEN": query_len,
        "WINDOW": metadata.window or 0,
        "KEYS": keys,
        "REQUESTS": 1 if requests == 1 else max(256, power_of_two(requests)),
    }
    _attend_to_split[(kv_heads, requests + spare)](
        qkv, cache, out, split_out, split_lse, metadata.positions, metadata.slots, metadata.block_table, sinks,
        *rotation, scale, requests, spare, metadata.block_table.stride(0),
        GROUP=group, KV_HEADS=kv_heads, SIZE=size, ROTARY=rotation.table.shape[2], PAGE=metadata.page_size,
        ROWS=power_of_two(query_len * group), NEW=1 if query_len == 1 else 16, BLOCK=block, **splitting,
        num_warps=warps, num_stages=stages, **pdl_kwargs(qkv.device),
    )  # fmt: skip
    _merge_splits[(query_len * heads, min(requests, spare))](
        split_out, split_lse, out, metadata.positions, requests, spare,
        OUTPUTS=query_len * heads, SIZE=size, SPLITS=16, BLOCK=block, **splitting,
        num_warps=2, num_stages=1, **pdl_kwargs(qkv.device),
    )  # fmt: skip
    return out
