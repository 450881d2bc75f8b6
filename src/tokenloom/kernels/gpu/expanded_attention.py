"""Attention of prompt chunks on keys and values that are expanded from the cached latents."""

import functools

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.batch import QUERY_TILE
from tokenloom.kernels.gpu.absorbed_attention import load_rows
from tokenloom.kernels.gpu.launch import Card, card_of, only_if, power_of_two
from tokenloom.kernels.gpu.softmax import LOG2_E, NOTHING_SEEN
from tokenloom.kernels.ops.latent import Contexts


@triton.jit
def _absorb(
    q: tl.tensor, q_rotary: tl.tensor, keys: tl.tensor, rotary_keys: tl.tensor, visible: tl.tensor, scale: tl.tensor,
    top: tl.tensor, total: tl.tensor, mixed: tl.tensor, PLAIN: tl.constexpr, ROTARY: tl.constexpr, VALUE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """`softmax.absorb` for keys in two parts, given as pointers. A value follows its key."""
    scores = tl.dot(q, tl.trans(load_rows(keys, PLAIN, q.shape[1])), input_precision="tf32x3")
    turned = load_rows(rotary_keys, ROTARY, q_rotary.shape[1])
    scores = tl.dot(q_rotary, tl.trans(turned), scores, input_precision="tf32x3")
    if visible is not None:
        scores = tl.where(visible, scores, -float("inf"))
    new_top = tl.maximum(top, tl.max(scores, 1) * scale)
    weights, fade = tl.exp2(scores * scale - new_top[:, None]), tl.exp2(top - new_top)
    values = load_rows(keys + PLAIN, VALUE, mixed.shape[1])
    mixed = tl.dot(weights.to(q.dtype), values, mixed * fade[:, None], input_precision="tf32x3")
    return new_top, total * fade + tl.sum(weights, 1), mixed


@triton.jit(do_not_specialize=["tiles", "piece_start", "piece_length"])
def _attend_to_piece(
    queries: tl.tensor, rotary_queries: tl.tensor, expanded: tl.tensor, entries: tl.tensor, out: tl.tensor,
    log_totals: tl.tensor, tiles: tl.tensor, scale: tl.tensor, piece_start: tl.tensor, piece_length: tl.tensor,
    token_stride: tl.tensor, head_stride: tl.tensor,
    HEADS: tl.constexpr, RANK: tl.constexpr, PLAIN: tl.constexpr, ROTARY: tl.constexpr, VALUE: tl.constexpr,
    PLAIN_BLOCK: tl.constexpr, ROTARY_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr,
    CUTS: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Keys are counted from the piece's start, so a context that began in an earlier piece starts below zero."""
    head = tl.program_id(0)
    tile = tiles + tl.program_id(1) // CUTS * 4
    skipped = tl.program_id(1) % CUTS * ROWS
    length = tl.minimum(tl.load(tile + 3) - skipped, ROWS)
    context_start = tl.load(tile) - piece_start
    first = context_start + tl.load(tile + 2) + skipped
    begin, end = tl.maximum(context_start, 0), tl.minimum(first + length, piece_length)
    if length <= 0 or begin >= end:
        return
    row = tl.minimum(tl.arange(0, ROWS), length - 1)
    token = (tl.load(tile + 1) + skipped + row).to(tl.int64)
    at = token * HEADS + head
    q = load_rows(queries + token * token_stride + head * head_stride, PLAIN, PLAIN_BLOCK)
    q_rotary = load_rows(rotary_queries + at * ROTARY, ROTARY, ROTARY_BLOCK)
    d = tl.arange(0, VALUE_BLOCK)[None, :]
    resumes = context_start < 0
    top = tl.load(log_totals + at, only_if(resumes, row < length), NOTHING_SEEN)
    total = tl.zeros([ROWS], tl.float32) + resumes.to(tl.float32)
    mixed = tl.load(out + at[:, None] * VALUE + d, only_if(resumes, d < VALUE), 0.0).to(tl.float32)
    expanded += head * (PLAIN + VALUE)
    scale *= LOG2_E

    edge = begin + tl.maximum(tl.minimum(first, end) - begin, 0) // KEYS * KEYS
    for start in range(begin, edge, KEYS):
        key = start + tl.arange(0, KEYS)
        top, total, mixed = _absorb(
            q, q_rotary, expanded + key * (HEADS * (PLAIN + VALUE)), entries + key * (RANK + ROTARY) + RANK, None,
            scale, top, total, mixed, PLAIN, ROTARY, VALUE,
        )  # fmt: skip
    for start in range(edge, end, KEYS):
        visible = (start + tl.arange(0, KEYS))[None, :] <= tl.minimum(first + row, end - 1)[:, None]
        key = tl.minimum(start + tl.arange(0, KEYS), end - 1)
        top, total, mixed = _absorb(
            q, q_rotary, expanded + key * (HEADS * (PLAIN + VALUE)), entries + key * (RANK + ROTARY) + RANK, visible,
            scale, top, total, mixed, PLAIN, ROTARY, VALUE,
        )  # fmt: skip
    is_row = tl.arange(0, ROWS) < length
    tl.store(out + at[:, None] * VALUE + d, mixed / total[:, None], is_row[:, None] & (d < VALUE))
    tl.store(log_totals + at, top + tl.log2(total), is_row)


@functools.cache
def expanded_tile(card: Card, element_size: int) -> tuple[int, int, int, int]:
    """Query rows, keys, warps and stages."""
    if element_size > 2:
        return 32, 16, 4, 1
    return (128, 64, 8, 3) if card.shared_memory > 200 * 1024 else (64, 32, 4, 2)


def expanded_attention(
    q: Tensor, q_rotary: Tensor, cache: Tensor, up: Tensor, contexts: Contexts, scale: float
) -> Tensor:
    """cuBLAS expands the contexts a piece at a time, and each row's running softmax carries over to the next piece."""
    (tokens, heads, plain), rank = q.shape, up.shape[2]
    sizes = (plain, q_rotary.shape[2], up.shape[1] - plain)
    tile_rows, keys, warps, stages = expanded_tile(card_of(q.device), q.element_size())
    cuts = QUERY_TILE // tile_rows
    out = q.new_empty(tokens, heads, sizes[2])
    log_totals = q.new_empty(tokens, heads, dtype=torch.float32)
    for start in range(0, len(contexts.locations), contexts.at_once):
        entries = cache.index_select(0, contexts.locations[start : start + contexts.at_once]).to(q.dtype)
        _attend_to_piece[(heads, len(contexts.tiles) * cuts)](
            q, q_rotary.contiguous(), F.linear(entries[:, :rank], up.flatten(0, 1)), entries, out, log_totals,
            contexts.tiles, scale, start, len(entries), q.stride(0), q.stride(1), heads, rank, *sizes,
            *(max(16, power_of_two(size)) for size in sizes), cuts, tile_rows, keys, num_warps=warps, num_stages=stages,
        )  # fmt: skip
    return out
