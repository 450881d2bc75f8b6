"""Causal attention of prompt chunks over the paged cache."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.batch import QUERY_TILE, PrefillMetadata
from tokenloom.kernels.gpu.launch import Card, blocks, card_of
from tokenloom.kernels.gpu.softmax import (
    INITIAL_MAX,
    LOG2_E,
    causal_mask,
    load_keys_and_values,
    merged_splits,
    online_softmax_step,
)
from tokenloom.kernels.tiles.attention import PrefillTile, padded

_LEAST_KEYS = 512  # of a split of a context


@triton.jit(do_not_specialize=["table_width", "tiles", "block_table"])
def _prefill(
    queries: tl.tensor, cache: tl.tensor, out: tl.tensor, split_lse: tl.tensor,
    tiles: tl.tensor, block_table: tl.tensor, sinks: tl.tensor, scale: tl.tensor, table_width: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr, WINDOW: tl.constexpr,
    PIECES: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """With `split_lse`, the grid's last dimension splits the context, and `out` is [tokens, heads, splits, size]."""
    SPLIT: tl.constexpr = split_lse is not None
    head, split, splits = tl.program_id(0), tl.program_id(2) if SPLIT else 0, tl.num_programs(2) if SPLIT else 1
    tile = tiles + tl.program_id(1) // PIECES * 4
    skipped = tl.program_id(1) % PIECES * ROWS
    length = tl.minimum(tl.load(tile + 3) - skipped, ROWS)
    if length <= 0:
        return
    pages = block_table + tl.load(tile) * table_width
    first = tl.load(tile + 2) + skipped
    last = first + length - 1
    row = tl.minimum(tl.arange(0, ROWS), length - 1)
    d = tl.arange(0, BLOCK)[None, :]
    at = (tl.load(tile + 1) + skipped + row).to(tl.int64) * HEADS + head
    q = tl.load(queries + at[:, None] * SIZE + d, d < SIZE, 0.0)
    cache += head // (HEADS // KV_HEADS) * SIZE
    scale *= LOG2_E

    m_i = tl.full([ROWS], INITIAL_MAX, tl.float32)
    l_i = tl.zeros([ROWS], tl.float32)
    acc = tl.zeros([ROWS, BLOCK], tl.float32)
    if sinks is not None and split == 0:
        m_i = tl.zeros([ROWS], tl.float32) + tl.load(sinks + head).to(tl.float32) * LOG2_E
        l_i += 1.0
    if WINDOW:
        edge = tl.maximum(first + 1 - WINDOW, 0)
    else:
        edge = first // KEYS * KEYS
        share = tl.cdiv(first // KEYS, splits) * KEYS
        for start in range(split * share, tl.minimum((split + 1) * share, edge), KEYS):
            position = tl.multiple_of(start, KEYS) + tl.arange(0, KEYS)
            keys, values = load_keys_and_values(cache, pages, position, KV_HEADS, SIZE, PAGE, BLOCK)
            m_i, l_i, acc = online_softmax_step(q, keys, values, None, scale, m_i, l_i, acc)
    for start in range(edge, tl.where(split == splits - 1, last + 1, edge), KEYS):
        position = start + tl.arange(0, KEYS)
        keys, values = load_keys_and_values(cache, pages, tl.minimum(position, last), KV_HEADS, SIZE, PAGE, BLOCK)
        m_i, l_i, acc = online_softmax_step(
            q, keys, values, causal_mask(first + row, position, WINDOW), scale, m_i, l_i, acc
        )
    is_row = tl.arange(0, ROWS) < length
    if SPLIT:
        at, l_i = at * splits + split, tl.maximum(l_i, 1e-30)
        tl.store(split_lse + at, m_i + tl.log2(l_i), is_row)
    tl.store(out + at[:, None] * SIZE + d, acc / l_i[:, None], is_row[:, None] & (d < SIZE))


@triton.jit(do_not_specialize=["rows", "splits"])
def _merge_rows(
    split_out: tl.tensor, split_lse: tl.tensor, out: tl.tensor, rows: tl.tensor, splits: tl.tensor,
    SIZE: tl.constexpr, ROWS: tl.constexpr, SPLITS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    # Rows past the end repeat the last one, and store the same values again.
    row = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), rows - 1)
    merged = merged_splits(split_out, split_lse, row * splits, 1, splits, SIZE, SPLITS, BLOCK)
    d = tl.arange(0, BLOCK)[None, :]
    tl.store(out + row[:, None] * SIZE + d, merged, d < SIZE)


def merge_rows(split_out: Tensor, split_lse: Tensor, out: Tensor) -> None:
    """Merges `split_out` [tokens, heads, splits, size] into `out`."""
    tokens, heads, splits, size = split_out.shape
    rows = max(1, 512 // padded(size))
    _merge_rows[(blocks(tokens * heads, rows),)](
        split_out, split_lse, out, tokens * heads, splits, SIZE=size, ROWS=rows, SPLITS=8, BLOCK=padded(size)
    )


def _count_splits(card: Card, programs: int, metadata: PrefillMetadata) -> int:
    wanted = 2 * card.multiprocessors // max(1, programs)  # two run at once on each
    if wanted < 2 or metadata.window:
        return 1
    return max(1, min(wanted, max(span.first_position for span in metadata.spans) // _LEAST_KEYS))


def prefill_attention(
    q: Tensor, cache: Tensor, metadata: PrefillMetadata, scale: float, sinks: Tensor | None = None, *, tile: PrefillTile
) -> Tensor:
    """Flash attention: a program takes one head of a tile of queries, and masks only the keys near the diagonal.

    An agent's turn adds a few tokens to a long context, too few to fill the chip, so then the context is split as well.
    """
    (tokens, heads, size), card = q.shape, card_of(q.device)
    pieces = QUERY_TILE // tile.rows
    tiles = metadata.tiles.shape[0] * pieces
    splits = _count_splits(card, heads * tiles, metadata)
    out = q.new_empty(q.shape)
    split_out = out if splits == 1 else q.new_empty(tokens, heads, splits, size, dtype=torch.float32)
    split_lse = None if splits == 1 else split_out.new_empty(tokens, heads, splits)
    _prefill[(heads, tiles, splits)](
        q.contiguous(), cache, split_out, split_lse, metadata.tiles, metadata.block_table, sinks, scale,
        metadata.block_table.stride(0),
        HEADS=heads, KV_HEADS=cache.shape[2], SIZE=size, PAGE=metadata.page_size, WINDOW=metadata.window or 0,
        PIECES=pieces, ROWS=tile.rows, KEYS=tile.keys, BLOCK=padded(size), num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    if split_lse is not None:
        merge_rows(split_out, split_lse, out)
    return out
