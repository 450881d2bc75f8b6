"""MLA of prompt chunks on keys and values that are expanded from the cached latents."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.batch import QUERY_TILE
from tokenloom.kernels.gpu.absorbed_attention import load_rows
from tokenloom.kernels.gpu.launch import only_if
from tokenloom.kernels.gpu.softmax import INITIAL_MAX, LOG2_E
from tokenloom.kernels.ops.latent import Contexts
from tokenloom.kernels.tiles.attention import PrefillTile, padded


@triton.jit
def _online_softmax_step(
    q: tl.tensor, q_rotary: tl.tensor, keys: tl.tensor, rotary_keys: tl.tensor, mask: tl.tensor, scale: tl.tensor,
    m_i: tl.tensor, l_i: tl.tensor, acc: tl.tensor, NOPE: tl.constexpr, ROTARY: tl.constexpr, VALUE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """`online_softmax_step` for keys in two parts, given as pointers. A value follows its key."""
    scores = tl.dot(q, tl.trans(load_rows(keys, NOPE, q.shape[1])), input_precision="tf32x3")
    k_rope = load_rows(rotary_keys, ROTARY, q_rotary.shape[1])
    scores = tl.dot(q_rotary, tl.trans(k_rope), scores, input_precision="tf32x3")
    if mask is not None:
        scores = tl.where(mask, scores, -float("inf"))
    m_new = tl.maximum(m_i, tl.max(scores, 1) * scale)
    p, alpha = tl.exp2(scores * scale - m_new[:, None]), tl.exp2(m_i - m_new)
    values = load_rows(keys + NOPE, VALUE, acc.shape[1])
    acc = tl.dot(p.to(q.dtype), values, acc * alpha[:, None], input_precision="tf32x3")
    return m_new, l_i * alpha + tl.sum(p, 1), acc


@triton.jit(do_not_specialize=["tiles", "piece_start", "piece_length"])
def _attend_to_piece(
    queries: tl.tensor, rotary_queries: tl.tensor, expanded: tl.tensor, entries: tl.tensor, out: tl.tensor,
    lse: tl.tensor, tiles: tl.tensor, scale: tl.tensor, piece_start: tl.tensor, piece_length: tl.tensor,
    token_stride: tl.tensor, head_stride: tl.tensor,
    HEADS: tl.constexpr, RANK: tl.constexpr, NOPE: tl.constexpr, ROTARY: tl.constexpr, VALUE: tl.constexpr,
    NOPE_BLOCK: tl.constexpr, ROTARY_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr,
    CUTS: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Attends to one piece of the contexts. Keys count from its start, so an earlier context starts below zero."""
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
    q = load_rows(queries + token * token_stride + head * head_stride, NOPE, NOPE_BLOCK)
    q_rotary = load_rows(rotary_queries + at * ROTARY, ROTARY, ROTARY_BLOCK)
    d = tl.arange(0, VALUE_BLOCK)[None, :]
    resumes = context_start < 0
    m_i = tl.load(lse + at, only_if(resumes, row < length), INITIAL_MAX)
    l_i = tl.zeros([ROWS], tl.float32) + resumes.to(tl.float32)
    acc = tl.load(out + at[:, None] * VALUE + d, only_if(resumes, d < VALUE), 0.0).to(tl.float32)
    expanded += head * (NOPE + VALUE)
    scale *= LOG2_E

    edge = begin + tl.maximum(tl.minimum(first, end) - begin, 0) // KEYS * KEYS
    for start in range(begin, edge, KEYS):
        key = start + tl.arange(0, KEYS)
        m_i, l_i, acc = _online_softmax_step(
            q, q_rotary, expanded + key * (HEADS * (NOPE + VALUE)), entries + key * (RANK + ROTARY) + RANK, None,
            scale, m_i, l_i, acc, NOPE, ROTARY, VALUE,
        )  # fmt: skip
    for start in range(edge, end, KEYS):
        mask = (start + tl.arange(0, KEYS))[None, :] <= tl.minimum(first + row, end - 1)[:, None]
        key = tl.minimum(start + tl.arange(0, KEYS), end - 1)
        m_i, l_i, acc = _online_softmax_step(
            q, q_rotary, expanded + key * (HEADS * (NOPE + VALUE)), entries + key * (RANK + ROTARY) + RANK, mask,
            scale, m_i, l_i, acc, NOPE, ROTARY, VALUE,
        )  # fmt: skip
    is_row = tl.arange(0, ROWS) < length
    tl.store(out + at[:, None] * VALUE + d, acc / l_i[:, None], is_row[:, None] & (d < VALUE))
    tl.store(lse + at, m_i + tl.log2(l_i), is_row)


def expanded_attention(
    q: Tensor, q_rotary: Tensor, cache: Tensor, up: Tensor, contexts: Contexts, scale: float, *, tile: PrefillTile
) -> Tensor:
    """cuBLAS expands the contexts a piece at a time, and each row's online softmax carries over to the next piece."""
    (tokens, heads, nope_dim), kv_lora_rank = q.shape, up.shape[2]
    rope_dim, v_head_dim = q_rotary.shape[2], up.shape[1] - nope_dim
    cuts = QUERY_TILE // tile.rows
    out = q.new_empty(tokens, heads, v_head_dim)
    lse = q.new_empty(tokens, heads, dtype=torch.float32)
    for start in range(0, len(contexts.locations), contexts.at_once):
        entries = cache.index_select(0, contexts.locations[start : start + contexts.at_once]).to(q.dtype)
        expanded = F.linear(entries[:, :kv_lora_rank], up.flatten(0, 1))
        _attend_to_piece[(heads, len(contexts.tiles) * cuts)](
            q, q_rotary.contiguous(), expanded, entries, out, lse,
            contexts.tiles, scale, start, len(entries), q.stride(0), q.stride(1),
            HEADS=heads, RANK=kv_lora_rank, NOPE=nope_dim, ROTARY=rope_dim, VALUE=v_head_dim,
            NOPE_BLOCK=padded(nope_dim), ROTARY_BLOCK=padded(rope_dim),
            VALUE_BLOCK=padded(v_head_dim), CUTS=cuts, ROWS=tile.rows, KEYS=tile.keys,
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
    return out
