"""How the programs of gpu_attention.py load a tile of keys and values, and take it into their softmax."""

import triton
import triton.language as tl

from tokenloom.kernels.gpu.absorbed_attention import load_rows
from tokenloom.kernels.gpu.fixed_splits import softmax_step
from tokenloom.kernels.gpu.launch import prefetch_sectors, wait_for_inputs
from tokenloom.kernels.gpu.pairs import of_unknown_origin
from tokenloom.kernels.gpu.rotary import as_cached, locate, rotate, rotation_factors
from tokenloom.kernels.gpu.softmax import causal_mask

_PREFETCHED_KEYS = tl.constexpr(128)


@triton.jit
def prefetch_keys(
    cache: tl.tensor, pages: tl.tensor, newest: tl.tensor, oldest: tl.tensor,
    KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Brings a program's first keys and values into L2, in runs of 32 elements, while the kernels before still run."""
    position = tl.maximum(newest - tl.arange(0, _PREFETCHED_KEYS), oldest)
    run = tl.minimum(32 * tl.arange(0, triton.cdiv(BLOCK, 32)), SIZE - 1)
    entry = cache + locate(pages, position, PAGE)[:, None] * (2 * KV_HEADS * SIZE) + run[None, :]
    prefetch_sectors(entry)
    prefetch_sectors(entry + KV_HEADS * SIZE)


@triton.jit
def rotated_with_newest_tile(
    qkv: tl.tensor, head: tl.tensor, kv_head: tl.tensor, cache: tl.tensor, pages: tl.tensor,
    position: tl.tensor, own: tl.tensor, turned: tl.tensor,
    table: tl.tensor, query_norm: tl.tensor, key_norm: tl.tensor, eps: tl.tensor,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, ROTARY: tl.constexpr, PAGE: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """A token's queries, and the keys and values at `position`, which are loaded while its projection still runs.
    Its own come from registers, and the first of the programs that share its splits caches them."""
    # Eight times over, the new row is laid out like the tile. Triton would lay the tile out like a single row.
    d, only = tl.arange(0, BLOCK)[None, :], tl.zeros([8], tl.int32)
    query_own, query_other = rotation_factors(table, query_norm, turned + head * 0, SIZE, ROTARY, BLOCK)
    key_own, key_other = rotation_factors(table, key_norm, turned + only, SIZE, ROTARY, BLOCK)
    entry = cache + locate(pages, position, PAGE) * (2 * KV_HEADS * SIZE)
    new_entry = cache + locate(pages, own + only, PAGE)[:, None] * (2 * KV_HEADS * SIZE) + d
    keys, values = load_rows(entry, SIZE, BLOCK), load_rows(entry + KV_HEADS * SIZE, SIZE, BLOCK)
    wait_for_inputs(PDL)
    source = qkv + (GROUP * KV_HEADS + kv_head) * SIZE + only
    value = as_cached(load_rows(source + KV_HEADS * SIZE, SIZE, BLOCK), cache)
    q = rotate(qkv + head * SIZE, query_own, query_other, eps, SIZE, ROTARY, query_norm is not None, INVARIANT=True)
    key = as_cached(rotate(source, key_own, key_other, eps, SIZE, ROTARY, key_norm is not None, INVARIANT=True), cache)
    if tl.program_id(1) == 0:
        tl.store(new_entry, key, d < SIZE)
        tl.store(new_entry + KV_HEADS * SIZE, value, d < SIZE)
    is_own = (position == own)[:, None]
    return q, _with_row(_like(q, keys), is_own, _like(q, key)), _with_row(_like(q, values), is_own, _like(q, value))


@triton.jit
def _with_row(tile: tl.tensor, is_replaced: tl.tensor, copies: tl.tensor) -> tl.tensor:
    repeated = tl.broadcast_to(copies[None], (tile.shape[0] // copies.shape[0], copies.shape[0], copies.shape[1]))
    return tl.where(is_replaced, tl.reshape(repeated, tile.shape), tile)


@triton.jit
def _load_like(q: tl.tensor, rows: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return _like(q, load_rows(rows, SIZE, q.shape[1]))


@triton.jit
def _like(q: tl.tensor, cached: tl.tensor) -> tl.tensor:
    """Cached rows, in the dtype of q. Every tile must meet their columns in the same order."""
    if cached.dtype.is_fp8() and q.dtype.primitive_bitwidth == 16:
        return of_unknown_origin(cached.to(q.dtype))
    else:
        return cached.to(q.dtype)


@triton.jit
def take_tile(
    q: tl.tensor, q_rotary: tl.tensor, cache: tl.tensor, pages: tl.tensor, start: tl.tensor,
    own: tl.tensor, first: tl.tensor, oldest: tl.tensor, last: tl.tensor, scale: tl.tensor,
    m_i: tl.tensor, l_i: tl.tensor, acc: tl.tensor,
    KV_HEADS: tl.constexpr, SIZE: tl.constexpr, ROTARY: tl.constexpr, PAGE: tl.constexpr, WINDOW: tl.constexpr,
    KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """A step of the online softmax, for rows at the positions `own`. Keys outside of `oldest` to `last` may be NaN."""
    position = start + tl.arange(0, KEYS)
    location = locate(pages, tl.minimum(tl.maximum(position, oldest), last), PAGE)
    if q_rotary is None:
        entry = cache + location * (2 * KV_HEADS * SIZE)
        keys, values = _load_like(q, entry, SIZE), _load_like(q, entry + KV_HEADS * SIZE, SIZE)
        scores = tl.dot(q, tl.trans(keys), input_precision="ieee")
    else:
        entry = cache + location * (SIZE + ROTARY)
        values, rotary_keys = _load_like(q, entry, SIZE), _load_like(q_rotary, entry + SIZE, ROTARY)
        scores = tl.dot(q_rotary, tl.trans(rotary_keys), input_precision="ieee")
        scores = tl.dot(q, tl.trans(values), scores, input_precision="ieee")
    if WINDOW or start + KEYS - 1 > first:
        scores = tl.where(causal_mask(own, position, WINDOW), scores, -float("inf"))
    return take_scores(scores, values, scale, m_i, l_i, acc)


@triton.jit
def take_scores(
    scores: tl.tensor, values: tl.tensor, scale: tl.tensor, m_i: tl.tensor, l_i: tl.tensor, acc: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    p, alpha, m_i, l_i = softmax_step(scores, scale, m_i, l_i)
    return m_i, l_i, tl.dot(p.to(values.dtype), values, acc * alpha[:, None], input_precision="ieee")
