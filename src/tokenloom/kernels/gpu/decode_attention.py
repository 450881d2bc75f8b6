"""Decode attention, with QK-norm, rotary and the cache write folded in."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.batch import DecodeMetadata
from tokenloom.kernels.gpu.launch import Card, blocks, card_of, pdl_kwargs, power_of_two, wait_for_inputs
from tokenloom.kernels.gpu.rotary import as_cached, locate, rotate, rotation_factors
from tokenloom.kernels.gpu.softmax import LOG2_E, NOTHING_SEEN, absorb, absorb_parts, load_keys_and_values, sees
from tokenloom.kernels.ops.attention import Rotation


@triton.jit
def count_parts(
    positions: tl.tensor, requests: tl.tensor, spare: tl.tensor,
    STEP: tl.constexpr, WINDOW: tl.constexpr, KEYS: tl.constexpr, REQUESTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Into how many parts each request's context is cut: at least one each, and at most `spare` more in all."""
    request = tl.arange(0, REQUESTS)
    seen = tl.load(positions + request * STEP, request < requests, 0)
    if WINDOW:
        seen = tl.minimum(seen, WINDOW - 1)
    longest_part = tl.maximum(tl.cdiv(tl.sum(seen), spare), KEYS)
    return tl.where(request < requests, tl.maximum(tl.cdiv(seen, longest_part), 1), 0)


@triton.jit
def parts_of(request: tl.tensor, counts: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The index of a request's first part, and how many it has."""
    index = tl.arange(0, counts.shape[0])
    return tl.sum(tl.where(index < request, counts, 0)), tl.sum(tl.where(index == request, counts, 0))


@triton.jit
def _absorb_first(
    q: tl.tensor, key: tl.tensor, value: tl.tensor, scale: tl.tensor, top: tl.tensor, total: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`absorb` for a single key ahead of all others. A matrix instruction would take 16, and their registers."""
    score = tl.sum(q.to(tl.float32) * key.to(q.dtype).to(tl.float32), 1) * scale
    new_top = tl.maximum(top, score)
    weight = tl.exp2(score - new_top)
    return new_top, total * tl.exp2(top - new_top) + weight, weight[:, None] * value.to(q.dtype).to(tl.float32)


@triton.jit(do_not_specialize=["requests", "spare", "table_width", "positions", "slots", "block_table"])
def _attend_to_part(
    qkv: tl.tensor, cache: tl.tensor, out: tl.tensor, part_values: tl.tensor, part_weights: tl.tensor,
    positions: tl.tensor, slots: tl.tensor, block_table: tl.tensor, sinks: tl.tensor,
    table: tl.tensor, query_norm: tl.tensor, key_norm: tl.tensor, eps: tl.tensor,
    scale: tl.tensor, requests: tl.tensor, spare: tl.tensor, table_width: tl.tensor,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, ROTARY: tl.constexpr, PAGE: tl.constexpr,
    STEP: tl.constexpr, WINDOW: tl.constexpr, KEYS: tl.constexpr, REQUESTS: tl.constexpr,
    ROWS: tl.constexpr, NEW: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    kv_head, part = tl.program_id(0), tl.program_id(1)
    counts = count_parts(positions, requests, spare, STEP, WINDOW, KEYS, REQUESTS)
    request = tl.sum((tl.cumsum(counts) <= part).to(tl.int32))
    if request >= requests:
        wait_for_inputs(PDL)
        return
    first_part, parts = parts_of(request, counts)
    past = tl.load(positions + request * STEP)
    pages = block_table + tl.load(slots + request * STEP) * table_width
    oldest = tl.maximum(past + 1 - WINDOW, 0) if WINDOW else 0
    share = tl.cdiv(tl.cdiv(past - oldest, parts), KEYS) * KEYS
    begin = oldest + (part - first_part) * share
    end = tl.minimum(begin + share, past)
    cache += kv_head * SIZE

    # A row is one of the KV head's queries, for one new token.
    row = tl.minimum(tl.arange(0, ROWS), STEP * GROUP - 1)
    token, head = row // GROUP, kv_head * GROUP + row % GROUP
    new = tl.minimum(tl.arange(0, NEW), STEP - 1)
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
    qkv += request.to(tl.int64) * STEP * width
    q = rotate(qkv + token * width + head * SIZE, query_own, query_other, eps, SIZE, ROTARY, query_norm is not None)
    scale *= LOG2_E
    top = tl.full([ROWS], NOTHING_SEEN, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, BLOCK], tl.float32)
    if part == first_part + parts - 1:  # the shortest part also takes the new tokens, straight from registers
        if sinks is not None:
            top = tl.load(sinks + head).to(tl.float32) * LOG2_E
            total += 1.0
        source = qkv + new * width + (GROUP * KV_HEADS + kv_head) * SIZE
        new_keys = as_cached(rotate(source, key_own, key_other, eps, SIZE, ROTARY, key_norm is not None), cache)
        new_values = as_cached(tl.load(source[:, None] + KV_HEADS * SIZE + d, d < SIZE, 0.0), cache)
        is_new = (tl.arange(0, NEW)[:, None] < STEP) & (d < SIZE)
        tl.store(new_entry, new_keys, is_new)
        tl.store(new_entry + KV_HEADS * SIZE, new_values, is_new)
        if NEW == 1:
            top, total, mixed = _absorb_first(q, new_keys, new_values, scale, top, total)
        else:
            among_new = sees(token, tl.arange(0, NEW), WINDOW)
            top, total, mixed = absorb(q, new_keys, new_values, among_new, scale, top, total, mixed)
    if begin < end:
        visible = sees(past + token, position, WINDOW) & (position < end)[None, :]
        top, total, mixed = absorb(q, keys, values, visible, scale, top, total, mixed)
    for start in range(begin + KEYS, end, KEYS):
        later = start + tl.arange(0, KEYS)
        more_keys, more_values = load_keys_and_values(
            cache, pages, tl.minimum(later, end - 1), KV_HEADS, SIZE, PAGE, BLOCK
        )
        seen = (later < end)[None, :]
        if WINDOW:
            seen &= sees(past + token, later, WINDOW)
        top, total, mixed = absorb(q, more_keys, more_values, seen, scale, top, total, mixed)

    is_row = tl.arange(0, ROWS) < STEP * GROUP
    output_row = token * (GROUP * KV_HEADS) + head
    total = tl.maximum(total, 1e-30)
    mixed /= total[:, None]
    if parts == 1:
        output_row += request * (STEP * GROUP * KV_HEADS)
        tl.store(out + output_row[:, None] * SIZE + d, mixed, is_row[:, None] & (d < SIZE))
    else:
        output_row += part * (STEP * GROUP * KV_HEADS)
        tl.store(part_values + output_row[:, None] * SIZE + d, mixed, is_row[:, None] & (d < SIZE))
        tl.store(part_weights + output_row, top + tl.log2(total), is_row)


@triton.jit(do_not_specialize=["requests", "spare", "positions"])
def merge_parts(
    part_values: tl.tensor, part_weights: tl.tensor, out: tl.tensor, positions: tl.tensor,
    requests: tl.tensor, spare: tl.tensor,
    OUTPUTS: tl.constexpr, SIZE: tl.constexpr,
    STEP: tl.constexpr, WINDOW: tl.constexpr, KEYS: tl.constexpr, REQUESTS: tl.constexpr,
    PARTS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One output row (of OUTPUTS a request) of the n-th request that has several parts."""
    output_row = tl.program_id(0)
    counts = count_parts(positions, requests, spare, STEP, WINDOW, KEYS, REQUESTS)
    request = tl.sum((tl.cumsum((counts > 1).to(tl.int32)) <= tl.program_id(1)).to(tl.int32))
    first_part, parts = parts_of(request, counts)
    wait_for_inputs(PDL)
    d = tl.arange(0, BLOCK)
    top = tl.full([], NOTHING_SEEN, tl.float32)
    total = tl.full([], 0.0, tl.float32)
    mixed = tl.zeros([BLOCK], tl.float32)
    for start in range(0, parts, PARTS):
        part = start + tl.arange(0, PARTS)
        at = (first_part + part) * OUTPUTS + output_row
        scores = tl.load(part_weights + at, part < parts, -float("inf"))
        values = tl.load(part_values + at[:, None] * SIZE + d[None, :], (part < parts)[:, None] & (d < SIZE), 0.0)
        top, total, mixed = absorb_parts(scores, values, top, total, mixed)
    if request < requests:
        tl.store(out + (request * OUTPUTS + output_row) * SIZE + d, mixed / total, d < SIZE)


@functools.cache
def decode_tile(card: Card, head_bytes: int) -> tuple[int, int, int, int]:
    """Keys, warps, stages, and the programs that a multiprocessor should get."""
    return min(64, max(16, 16384 // head_bytes)), 4, 3 if card.shared_memory > 128 * 1024 else 2, 2


def decode_attention(
    qkv: Tensor, cache: Tensor, rows: DecodeMetadata, rotation: Rotation, scale: float, sinks: Tensor | None = None
) -> Tensor:
    """Contexts are cut into parts of about equal length, so one long request among short ones still fills the chip.

    The cut is worked out on the device, which keeps the grid fixed for CUDA graphs. Up to 16 tokens a request.
    """
    tokens, _, size = qkv.shape
    kv_heads, step = cache.shape[2], rows.query_len
    heads, requests = qkv.shape[1] - 2 * kv_heads, tokens // step
    group, block = heads // kv_heads, max(16, power_of_two(size))
    card = card_of(qkv.device)
    keys, warps, stages, waves = decode_tile(card, block * qkv.element_size())
    spare = blocks(waves * card.multiprocessors, kv_heads)
    out = qkv.new_empty(tokens, heads, size)
    part_values = qkv.new_empty(requests + spare, step * heads, size, dtype=torch.float32)
    part_weights = qkv.new_empty(requests + spare, step * heads, dtype=torch.float32)
    cut = (step, rows.window or 0, keys, 1 if requests == 1 else max(256, power_of_two(requests)))
    _attend_to_part[(kv_heads, requests + spare)](
        qkv, cache, out, part_values, part_weights, rows.positions, rows.slots, rows.block_table, sinks, *rotation,
        scale, requests, spare, rows.block_table.stride(0),
        group, kv_heads, size, rotation.table.shape[2], rows.page_size, *cut,
        power_of_two(step * group), 1 if step == 1 else 16, block,
        num_warps=warps, num_stages=stages, **pdl_kwargs(qkv.device),
    )  # fmt: skip
    merge_parts[(step * heads, min(requests, spare))](
        part_values, part_weights, out, rows.positions, requests, spare, step * heads, size, *cut, 16, block,
        num_warps=2, num_stages=1, **pdl_kwargs(qkv.device),
    )  # fmt: skip
    return out
