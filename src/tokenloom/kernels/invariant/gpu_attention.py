"""Attention on a GPU, for prefill, decoding, drafts and MLA, all by the arithmetic of gpu/fixed_splits.py."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.batch import QUERY_TILE, AttentionMetadata, DecodeMetadata, PrefillMetadata
from tokenloom.kernels.gpu import rotary
from tokenloom.kernels.gpu.absorbed_attention import load_rows
from tokenloom.kernels.gpu.fixed_splits import (
    fold_factors,
    fold_outputs,
    reciprocal,
    split_of,
    split_start,
    starts_split,
    width_and_splits,
)
from tokenloom.kernels.gpu.launch import (
    Card,
    blocks,
    card_of,
    pdl_kwargs,
    power_of_two,
    wait_for_inputs,
)
from tokenloom.kernels.gpu.softmax import INITIAL_MAX, LOG2_E, causal_mask
from tokenloom.kernels.invariant.gpu_key_tiles import prefetch_keys, rotated_with_newest_tile, take_scores, take_tile
from tokenloom.kernels.ops.attention import Rotation
from tokenloom.kernels.tiles.attention import padded
from tokenloom.kernels.tiles.hopper_attention import TILES

_PROGRAMS_AN_SM = 8  # that a launch should have, before its contexts stay whole
_MOST_SPLIT_ELEMENTS = 2**25  # float32 results
_MOST_ROTATING_HEADS = 64  # KV heads of all tokens; with more, the registers that it takes cost more than a launch
_LONE_STAGES = 5  # of their pipelines: better than 3 at long contexts, and than 7 at short ones
_FOLDED_AT_ONCE = tl.constexpr(16)  # splits whose loads are under way together


@triton.jit
def _oldest_key(position: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    return tl.maximum(position + 1 - WINDOW, 0) if WINDOW else position * 0


@triton.jit
def _blank(sinks: tl.tensor, head: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each row's largest score, softmax denominator and unnormalised output, before any key."""
    m_i, l_i = tl.full(head.shape, INITIAL_MAX, tl.float32), tl.zeros(head.shape, tl.float32)
    if sinks is not None:
        m_i, l_i = tl.load(sinks + head).to(tl.float32) * LOG2_E, l_i + 1.0
    return m_i, l_i, tl.zeros([head.shape[0], BLOCK], tl.float32)


@triton.jit
def _fold(
    m_all: tl.tensor, l_all: tl.tensor, acc_all: tl.tensor, m_i: tl.tensor, l_i: tl.tensor, acc: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The splits so far, with one more."""
    m_all, l_all, alpha, beta = fold_factors(m_all, l_all, m_i, l_i)
    return m_all, l_all, fold_outputs(acc_all, alpha, acc, beta)


@triton.jit(
    do_not_specialize=[
        "tiles", "positions", "rotary_positions", "slots", "block_table", "table_width", "query_len", "pieces",
    ]
)  # fmt: skip
def _attend(
    queries: tl.tensor, rotary_queries: tl.tensor, cache: tl.tensor, out: tl.tensor, split_sums: tl.tensor,
    tiles: tl.tensor, positions: tl.tensor, slots: tl.tensor, block_table: tl.tensor, sinks: tl.tensor,
    rotary_positions: tl.tensor, table: tl.tensor, query_norm: tl.tensor, key_norm: tl.tensor, eps: tl.tensor,
    scale: tl.tensor, table_width: tl.tensor, query_len: tl.tensor, pieces: tl.tensor,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, ROTARY: tl.constexpr, PAGE: tl.constexpr,
    WINDOW: tl.constexpr, WIDTH: tl.constexpr, SPLITS: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, BLOCK: tl.constexpr, ROTARY_BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Some rows of a run of tokens: one of the `tiles`, or else a request's `query_len`. A row is one query head of
    one token. With `rotary_queries`, the cache holds latents, which are both keys and values.

    With `split_sums`, the grid's last dimension shares out the splits, and `out` is [tokens, heads, SPLITS, size].
    With a rotary `table` too, a run is one token, whose `queries` are its whole projection: it is rotated and cached.
    """
    kv_head, index = tl.program_id(0) % KV_HEADS, tl.program_id(0) // KV_HEADS
    run, first_row = index // pieces, (pieces - 1 - index % pieces) * ROWS
    if tiles is None:
        first_token, length = run * query_len, query_len
    else:
        first_token, length = tl.load(tiles + run * 4 + 1), tl.load(tiles + run * 4 + 3)
    last_row = tl.minimum(first_row + ROWS, length * GROUP) - 1
    if first_row > last_row:
        wait_for_inputs(PDL)
        return
    is_row = first_row + tl.arange(0, ROWS) <= last_row
    row = tl.minimum(first_row + tl.arange(0, ROWS), last_row)
    head = kv_head * GROUP + row % GROUP
    at = (first_token + row // GROUP).to(tl.int64) * (GROUP * KV_HEADS) + head
    own = tl.load(positions + first_token + row // GROUP)
    first, last = tl.min(own), tl.max(own)
    oldest = _oldest_key(first, WINDOW)
    pages = block_table + tl.load(slots + first_token).to(tl.int64) * table_width
    cache += kv_head * SIZE
    first_split, own_split = split_of(oldest, WIDTH, WINDOW), split_of(last, WIDTH, WINDOW) - tl.program_id(1)
    if PDL and tiles is None and rotary_queries is None and own_split >= first_split:
        newest = tl.minimum(split_start(own_split + 1, WIDTH, WINDOW) - 1, last)
        reach = tl.maximum(split_start(own_split, WIDTH, WINDOW), oldest)
        prefetch_keys(cache, pages, newest, reach, KV_HEADS, SIZE, PAGE, BLOCK)
    if own_split < first_split:  # the run's first program waits for all, and this one's registers are wanted
        return
    scale *= LOG2_E
    d = tl.arange(0, BLOCK)[None, :]
    m_i, l_i, acc = _blank(None, head, BLOCK)
    taken = tl.zeros([], tl.int32)  # of the split's tiles
    if table is None:
        wait_for_inputs(PDL)
        q = load_rows(queries + at * SIZE, SIZE, BLOCK)
    else:
        newest_tile = tl.minimum(split_start(own_split + 1, WIDTH, WINDOW) - 1, last) // KEYS * KEYS
        position = newest_tile + tl.arange(0, KEYS)
        q, keys, values = rotated_with_newest_tile(
            queries + first_token.to(tl.int64) * ((GROUP + 2) * KV_HEADS * SIZE), head, kv_head, cache, pages,
            tl.minimum(tl.maximum(position, oldest), last), last,
            last if rotary_positions is None else tl.load(rotary_positions + first_token),
            table, query_norm, key_norm, eps, GROUP, KV_HEADS, SIZE, ROTARY, PAGE, BLOCK, PDL,
        )  # fmt: skip
        scores = tl.dot(q, tl.trans(keys), input_precision="ieee")
        scores = tl.where(causal_mask(own, position, WINDOW), scores, -float("inf"))
        m_i, l_i, acc = take_scores(scores, values, scale, m_i, l_i, acc)
        taken += 1
    q_rotary = None if rotary_queries is None else load_rows(rotary_queries + at * ROTARY, ROTARY, ROTARY_BLOCK)

    if split_sums is None:
        # One loop over all splits, or the pipeline of loads would run dry at the end of each.
        m_all, l_all, acc_all = _blank(sinks, head, BLOCK)
        for done in range(last // KEYS + 1 - oldest // KEYS):
            start = (last // KEYS - done) * KEYS
            m_i, l_i, acc = take_tile(
                q, q_rotary, cache, pages, start, own, first, oldest, last, scale, m_i, l_i, acc,
                KV_HEADS, SIZE, ROTARY, PAGE, WINDOW, KEYS,
            )  # fmt: skip
            if starts_split(start, WIDTH, WINDOW):
                m_all, l_all, acc_all = _fold(m_all, l_all, acc_all, m_i, l_i, acc)
                m_i, l_i, acc = _blank(None, head, BLOCK)
        m_all, l_all, acc_all = _fold(m_all, l_all, acc_all, m_i, l_i, acc)
        tl.store(out + at[:, None] * SIZE + d, acc_all * reciprocal(l_all)[:, None], is_row[:, None] & (d < SIZE))
    else:
        for older in range(0, own_split + 1 - first_split, tl.num_programs(1)):
            split = own_split - older
            top = tl.minimum(split_start(split + 1, WIDTH, WINDOW) - 1, last) // KEYS
            for done in range(taken, top + 1 - tl.maximum(split_start(split, WIDTH, WINDOW), oldest) // KEYS):
                start = (top - done) * KEYS
                m_i, l_i, acc = take_tile(
                    q, q_rotary, cache, pages, start, own, first, oldest, last, scale, m_i, l_i, acc,
                    KV_HEADS, SIZE, ROTARY, PAGE, WINDOW, KEYS,
                )  # fmt: skip
            place = at * SPLITS + split % SPLITS
            tl.store(split_sums + 2 * place, m_i, is_row)
            tl.store(split_sums + 2 * place + 1, l_i, is_row)
            tl.store(out + place[:, None] * SIZE + d, acc, is_row[:, None] & (d < SIZE))
            m_i, l_i, acc = _blank(None, head, BLOCK)
            taken *= 0


@triton.jit(do_not_specialize=["positions"])
def _fold_splits(
    split_out: tl.tensor, split_sums: tl.tensor, out: tl.tensor, positions: tl.tensor, sinks: tl.tensor,
    HEADS: tl.constexpr, SIZE: tl.constexpr, WINDOW: tl.constexpr, WIDTH: tl.constexpr, SPLITS: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One head of one token, so that every thread has the splits' sums, and none waits at a barrier."""
    head = tl.program_id(1) + tl.zeros([1], tl.int32)
    at, d = tl.program_id(0).to(tl.int64) * HEADS + head, tl.arange(0, BLOCK)[None, :]
    position = tl.load(positions + tl.program_id(0))
    newest = split_of(position, WIDTH, WINDOW)
    count = newest + 1 - split_of(_oldest_key(position, WINDOW), WIDTH, WINDOW)
    m_all, l_all, acc_all = _blank(sinks, head, BLOCK)
    wait_for_inputs(PDL)
    for done in range(0, count, _FOLDED_AT_ONCE):
        for step in tl.static_range(_FOLDED_AT_ONCE):
            place, exists = at * SPLITS + (newest - done - step) % SPLITS, head * 0 + done + step < count
            m_i = tl.load(split_sums + 2 * place, exists, INITIAL_MAX)
            l_i = tl.load(split_sums + 2 * place + 1, exists, 0.0)
            acc = tl.load(split_out + place[:, None] * SIZE + d, exists[:, None] & (d < SIZE), 0.0)
            m_all, l_all, acc_all = _fold(m_all, l_all, acc_all, m_i, l_i, acc)
    tl.store(out + at[:, None] * SIZE + d, acc_all * reciprocal(l_all)[:, None], d < SIZE)


class _Tile(NamedTuple):
    rows: int
    keys: int  # the only one that the bits depend on, so it goes by the head alone
    warps: int
    stages: int


def _tile(card: Card, head_bytes: int, itemsize: int, run_rows: int) -> _Tile:
    is_roomy = card.shared_memory > 128 * 1024
    if itemsize > 2:
        return _Tile(16, 16, 4, 1)
    keys = min(64, (32768 if is_roomy else 16384) // head_bytes)
    rows = min(max(16, power_of_two(run_rows)), 128 if head_bytes <= 256 else 32 if head_bytes <= 512 else 16)
    return _Tile(rows, keys, 8 if rows * head_bytes >= 16384 else 4, 3 if is_roomy and head_bytes <= 256 else 2)


def _suits_hopper(card: Card, q: Tensor, cache: Tensor) -> bool:
    """Wider heads leave its kernel no registers for a second output."""
    return card.generation == 9 and q.element_size() == 2 and cache.dtype == q.dtype and q.shape[2] in (64, 128)


def _launch(
    q: Tensor,
    q_rotary: Tensor | None,
    cache: Tensor,
    metadata: PrefillMetadata | DecodeMetadata,
    scale: float,
    sinks: Tensor | None,
    rotation: Rotation | None = None,
) -> Tensor:
    """With a `rotation`, q is the whole projection."""
    (tokens, heads, size), card, table = q.shape, card_of(q.device), metadata.block_table
    kv_heads, rotary_size = (cache.shape[2], 0) if q_rotary is None else (1, q_rotary.shape[2])
    heads -= 2 * kv_heads if rotation else 0
    if isinstance(metadata, PrefillMetadata):
        tiles, runs, run_length = metadata.tiles, len(metadata.tiles), QUERY_TILE
    else:
        tiles, runs, run_length = None, tokens // metadata.query_len, metadata.query_len
    group = heads // kv_heads
    tile = _tile(card, padded(size) * q.element_size(), q.element_size(), run_length * group)
    pieces = blocks(run_length * group, tile.rows)
    width, splits = width_and_splits(metadata.window, table.shape[1] * metadata.page_size)
    sharers = min(splits, _PROGRAMS_AN_SM * card.multiprocessors // (kv_heads * runs * pieces))
    is_shared = sharers > 1 and tokens * heads * size * splits <= _MOST_SPLIT_ELEMENTS
    is_too_few = is_shared and sharers > _PROGRAMS_AN_SM  # for whole contexts to fill the chip
    if isinstance(metadata, PrefillMetadata) and not is_too_few and _suits_hopper(card, q, cache):
        from tokenloom.kernels.gpu import hopper_attention

        own = TILES[size]._replace(keys=tile.keys, stages=4)
        return hopper_attention.prefill_attention(q, cache, metadata, scale, sinks, tile=own, split_width=width)
    rotating: tuple[Any, ...] = (None,) * 5
    is_narrow = padded(size) * q.element_size() <= 256  # a wider head's first tile would not fit into registers
    if rotation and is_shared and is_narrow and run_length == 1 and tokens * kv_heads <= _MOST_ROTATING_HEADS:
        rotating, rotary_size = (metadata.rotary_positions, *rotation), rotation.table.shape[2]
        if tile.stages > 2:  # few programs run, so each keeps more tiles in flight
            tile = tile._replace(stages=_LONE_STAGES)
    elif rotation:
        q = rotate_and_cache(q, cache, metadata, rotation)
    out = q.new_empty(tokens, heads, size)
    split_out, split_sums = out, None
    if is_shared:
        split_out, split_sums = (q.new_empty(tokens, heads, splits, last, dtype=torch.float32) for last in (size, 2))
    shared = {"SIZE": size, "WINDOW": metadata.window or 0, "WIDTH": width, "SPLITS": splits, "BLOCK": padded(size)}
    shared |= {"enable_fp_fusion": False, **pdl_kwargs(q.device)}
    _attend[(kv_heads * runs * pieces, 1 if split_sums is None else sharers)](
        q.contiguous(), q_rotary, cache, split_out, split_sums, tiles, metadata.positions, metadata.slots, table, sinks,
        *rotating, scale, table.stride(0), run_length, pieces,
        GROUP=group, KV_HEADS=kv_heads, ROTARY=rotary_size, PAGE=metadata.page_size, ROWS=tile.rows, KEYS=tile.keys,
        ROTARY_BLOCK=padded(rotary_size), num_warps=tile.warps, num_stages=tile.stages, **shared,
    )  # fmt: skip
    if split_sums is not None:
        _fold_splits[(tokens, heads)](
            split_out, split_sums, out, metadata.positions, sinks,
            HEADS=heads, num_warps=max(1, padded(size) // 128), num_stages=1, **shared,
        )  # fmt: skip
    return out


def rotate_and_cache(qkv: Tensor, cache: Tensor, metadata: AttentionMetadata, rotation: Rotation) -> Tensor:
    return rotary.rotate_and_cache(qkv, cache, metadata, rotation, invariant=True)


def prefill_attention(
    q: Tensor, cache: Tensor, metadata: PrefillMetadata, scale: float, sinks: Tensor | None = None
) -> Tensor:
    return _launch(q, None, cache, metadata, scale, sinks)


def decode_attention(
    qkv: Tensor, cache: Tensor, metadata: DecodeMetadata, rotation: Rotation, scale: float, sinks: Tensor | None = None
) -> Tensor:
    return _launch(qkv, None, cache, metadata, scale, sinks, rotation)


def absorbed_attention(q: Tensor, q_rotary: Tensor, cache: Tensor, metadata: DecodeMetadata, scale: float) -> Tensor:
    return _launch(q, q_rotary.contiguous(), cache, metadata, scale, None)
