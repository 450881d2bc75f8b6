"""Causal attention of prompt chunks over the paged cache."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.batch import QUERY_TILE, PrefillMetadata
from tokenloom.kernels.gpu.launch import Card, blocks, card_of, power_of_two
from tokenloom.kernels.gpu.softmax import LOG2_E, NOTHING_SEEN, absorb, load_keys_and_values, sees

_LEAST_KEYS = 512  # of a part of a context
_MERGED_ROWS = 16


@triton.jit(do_not_specialize=["table_width", "tiles", "block_table"])
def _prefill(
    queries: tl.tensor, cache: tl.tensor, out: tl.tensor, part_weights: tl.tensor,
    tiles: tl.tensor, block_table: tl.tensor, sinks: tl.tensor, scale: tl.tensor, table_width: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr, WINDOW: tl.constexpr,
    PIECES: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """With `part_weights`, the grid's last dimension cuts the context, and `out` is [tokens, heads, parts, size]."""
    CUT: tl.constexpr = part_weights is not None
    head, part, parts = tl.program_id(0), tl.program_id(2) if CUT else 0, tl.num_programs(2) if CUT else 1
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

    top = tl.full([ROWS], NOTHING_SEEN, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, BLOCK], tl.float32)
    if sinks is not None and part == 0:
        top = tl.zeros([ROWS], tl.float32) + tl.load(sinks + head).to(tl.float32) * LOG2_E
        total += 1.0
    if WINDOW:
        edge = tl.maximum(first + 1 - WINDOW, 0)
    else:
        edge = first // KEYS * KEYS
        share = tl.cdiv(first // KEYS, parts) * KEYS
        for start in range(part * share, tl.minimum((part + 1) * share, edge), KEYS):
            position = tl.multiple_of(start, KEYS) + tl.arange(0, KEYS)
            keys, values = load_keys_and_values(cache, pages, position, KV_HEADS, SIZE, PAGE, BLOCK)
            top, total, mixed = absorb(q, keys, values, None, scale, top, total, mixed)
    for start in range(edge, tl.where(part == parts - 1, last + 1, edge), KEYS):
        position = start + tl.arange(0, KEYS)
        keys, values = load_keys_and_values(cache, pages, tl.minimum(position, last), KV_HEADS, SIZE, PAGE, BLOCK)
        top, total, mixed = absorb(q, keys, values, sees(first + row, position, WINDOW), scale, top, total, mixed)
    is_row = tl.arange(0, ROWS) < length
    if CUT:
        at, total = at * parts + part, tl.maximum(total, 1e-30)
        tl.store(part_weights + at, top + tl.log2(total), is_row)
    tl.store(out + at[:, None] * SIZE + d, mixed / total[:, None], is_row[:, None] & (d < SIZE))


@triton.jit(do_not_specialize=["rows", "parts"])
def _merge_rows(
    part_values: tl.tensor, part_weights: tl.tensor, out: tl.tensor, rows: tl.tensor, parts: tl.tensor,
    SIZE: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    # Rows past the end repeat the last one, and store the same values again.
    row = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), rows - 1)[:, None]
    d = tl.arange(0, BLOCK)[None, :]
    top = tl.full([ROWS, 1], NOTHING_SEEN, tl.float32)
    total = tl.zeros([ROWS, 1], tl.float32)
    mixed = tl.zeros([ROWS, BLOCK], tl.float32)
    for part in range(parts):
        score = tl.load(part_weights + row * parts + part)
        values = tl.load(part_values + (row * parts + part) * SIZE + d, d < SIZE)
        new_top = tl.maximum(top, score)
        weight, fade = tl.exp2(score - new_top), tl.exp2(top - new_top)
        top, total, mixed = new_top, total * fade + weight, mixed * fade + values * weight
    tl.store(out + row * SIZE + d, mixed / total, d < SIZE)


@functools.cache
def prefill_tile(card: Card, head_bytes: int) -> tuple[int, int, int, int]:
    """Query rows, keys, warps and stages: the first that fits the card's shared memory."""
    for rows, keys, warps, stages in ((128, 64, 4, 3), (64, 32, 4, 2)):
        if (rows + 2 * keys * stages) * head_bytes + 2048 <= card.shared_memory and head_bytes <= 256:
            return rows, keys, warps, stages
    return 32, 16, 4, 2


def _count_parts(card: Card, programs: int, rows: PrefillMetadata) -> int:
    wanted = 2 * card.multiprocessors // max(1, programs)  # two run at once on each
    if wanted < 2 or rows.window:
        return 1
    return max(1, min(wanted, max(span.first_position for span in rows.spans) // _LEAST_KEYS))


def prefill_attention(
    q: Tensor, cache: Tensor, rows: PrefillMetadata, scale: float, sinks: Tensor | None = None
) -> Tensor:
    """A program takes one head of one tile of queries. Keys that every row sees go through a loop with no mask.

    An agent's turn adds a few tokens to a long context, too few to fill the chip, so then the context is cut as well.
    """
    (tokens, heads, size), card = q.shape, card_of(q.device)
    block = max(16, power_of_two(size))
    tile_rows, keys, warps, stages = prefill_tile(card, block * q.element_size())
    pieces = QUERY_TILE // tile_rows
    tiles = rows.tiles.shape[0] * pieces
    parts = _count_parts(card, heads * tiles, rows)
    out = q.new_empty(q.shape)
    part_values = out if parts == 1 else q.new_empty(tokens, heads, parts, size, dtype=torch.float32)
    part_weights = None if parts == 1 else part_values.new_empty(tokens, heads, parts)
    _prefill[(heads, tiles, parts)](
        q.contiguous(), cache, part_values, part_weights, rows.tiles, rows.block_table, sinks, scale,
        rows.block_table.stride(0), heads, cache.shape[2], size, rows.page_size, rows.window or 0, pieces,
        tile_rows, keys, block, num_warps=warps, num_stages=stages,
    )  # fmt: skip
    if parts > 1:
        _merge_rows[(blocks(tokens * heads, _MERGED_ROWS),)](
            part_values, part_weights, out, tokens * heads, parts, size, _MERGED_ROWS, block
        )
    return out
