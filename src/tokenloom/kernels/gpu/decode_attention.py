"""Decode attention, with QK-norm, rotary and the cache write folded in."""

import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.batch import DecodeMetadata
from tokenloom.kernels.gpu.decode_splits import SPLIT_FIELDS, merge_splits, plan_splits
from tokenloom.kernels.gpu.launch import blocks, pdl_kwargs, power_of_two, wait_for_inputs
from tokenloom.kernels.gpu.rotary import as_cached, locate, rotate, rotation_factors
from tokenloom.kernels.gpu.softmax import INITIAL_MAX, LOG2_E, causal_mask, load_keys_and_values, online_softmax_step
from tokenloom.kernels.ops.attention import Rotation
from tokenloom.kernels.tiles.attention import DecodeTile, padded


@triton.jit
def _first_softmax_step(
    q: tl.tensor, key: tl.tensor, value: tl.tensor, scale: tl.tensor, m_i: tl.tensor, l_i: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`online_softmax_step` for one key ahead of all others, without the 16 keys of a matrix instruction."""
    score = tl.sum(q.to(tl.float32) * key.to(q.dtype).to(tl.float32), 1) * scale
    m_new = tl.maximum(m_i, score)
    p = tl.exp2(score - m_new)
    return m_new, l_i * tl.exp2(m_i - m_new) + p, p[:, None] * value.to(q.dtype).to(tl.float32)


@triton.jit(do_not_specialize=["table_width", "block_table", "rotary_positions"])
def _attend_to_split(
    qkv: tl.tensor, cache: tl.tensor, out: tl.tensor, split_out: tl.tensor, split_lse: tl.tensor,
    plan: tl.tensor, block_table: tl.tensor, sinks: tl.tensor, rotary_positions: tl.tensor,
    table: tl.tensor, query_norm: tl.tensor, key_norm: tl.tensor, eps: tl.tensor,
    scale: tl.tensor, table_width: tl.tensor,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, ROTARY: tl.constexpr, PAGE: tl.constexpr,
    QUERY_LEN: tl.constexpr, WINDOW: tl.constexpr, KEYS: tl.constexpr,
    ROWS: tl.constexpr, NEW: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Some of one KV head's queries against one split of their context."""
    kv_head, split = tl.program_id(0) % KV_HEADS, tl.program_id(1)
    plan += split * SPLIT_FIELDS
    splits, request, slot = tl.load(plan), tl.load(plan + 1), tl.load(plan + 2)
    past, begin, end = tl.load(plan + 3), tl.load(plan + 4), tl.load(plan + 5)
    if splits == 0:
        wait_for_inputs(PDL)
        return
    pages = block_table + slot.to(tl.int64) * table_width
    cache += kv_head * SIZE

    # A row is one of the KV head's queries, for one new token.
    row = tl.arange(0, ROWS)
    if ROWS < QUERY_LEN * GROUP:
        row += tl.program_id(0) // KV_HEADS * ROWS
    is_row = row < QUERY_LEN * GROUP
    row = tl.minimum(row, QUERY_LEN * GROUP - 1)
    token, head = row // GROUP, kv_head * GROUP + row % GROUP
    new = tl.minimum(tl.arange(0, NEW), QUERY_LEN - 1)
    d = tl.arange(0, BLOCK)[None, :]
    turned = past  # behind a picture, rotary positions lag behind those in the cache
    if rotary_positions is not None:
        turned = tl.load(rotary_positions + request * QUERY_LEN)
    query_own, query_other = rotation_factors(table, query_norm, turned + token, SIZE, ROTARY, BLOCK)
    key_own, key_other = rotation_factors(table, key_norm, turned + new, SIZE, ROTARY, BLOCK)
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
    if end == past:  # the last split also takes the new tokens, straight from registers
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


def decode_attention(
    qkv: Tensor,
    cache: Tensor,
    metadata: DecodeMetadata,
    rotation: Rotation,
    scale: float,
    sinks: Tensor | None = None,
    *,
    tile: DecodeTile,
) -> Tensor:
    """Split-KV decoding for up to 16 tokens a request. A program loads its first keys while the projection runs."""
    tokens, _, size = qkv.shape
    kv_heads, query_len = cache.shape[2], metadata.query_len
    heads = qkv.shape[1] - 2 * kv_heads
    group = heads // kv_heads
    rows = min(tile.rows, power_of_two(query_len * group))
    plan = plan_splits(metadata, kv_heads, tile)
    out = qkv.new_empty(tokens, heads, size)
    split_out, split_lse = plan.new_results(query_len * heads, size)
    _attend_to_split[(kv_heads * blocks(query_len * group, rows), len(plan.splits))](
        qkv, cache, out, split_out, split_lse, plan.splits, metadata.block_table, sinks, metadata.rotary_positions,
        *rotation, scale, metadata.block_table.stride(0),
        GROUP=group, KV_HEADS=kv_heads, SIZE=size, ROTARY=rotation.table.shape[2], PAGE=metadata.page_size,
        QUERY_LEN=query_len, WINDOW=metadata.window or 0, KEYS=tile.keys,
        ROWS=rows, NEW=1 if query_len == 1 else 16, BLOCK=padded(size),
        num_warps=tile.warps, num_stages=tile.stages, **pdl_kwargs(qkv.device),
    )  # fmt: skip
    merge_splits(plan, split_out, split_lse, out)
    return out
