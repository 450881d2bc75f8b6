"""Causal attention of prompt chunks over the paged cache."""

import functools

import triton
import triton.language as tl
from torch import Tensor

from tokenloom.core.batch import QUERY_TILE, PrefillRows
from tokenloom.kernels.gpu.launch import Card, card_of, power_of_two
from tokenloom.kernels.gpu.softmax import LOG2_E, NOTHING_SEEN, absorb, load_keys_and_values, sees


@triton.jit(do_not_specialize=["table_width", "tiles", "page_table"])
def _prefill(
    queries: tl.tensor, cache: tl.tensor, out: tl.tensor, tiles: tl.tensor, page_table: tl.tensor, sinks: tl.tensor,
    scale: tl.tensor, table_width: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr, WINDOW: tl.constexpr,
    PIECES: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    head = tl.program_id(0)
    tile = tiles + tl.program_id(1) // PIECES * 4
    skipped = tl.program_id(1) % PIECES * ROWS
    length = tl.minimum(tl.load(tile + 3) - skipped, ROWS)
    if length <= 0:
        return
    pages = page_table + tl.load(tile) * table_width
    first = tl.load(tile + 2) + skipped
    last = first + length - 1
    row = tl.minimum(tl.arange(0, ROWS), length - 1)
    d = tl.arange(0, BLOCK)[None, :]
    at = ((tl.load(tile + 1) + skipped + row).to(tl.int64)[:, None] * HEADS + head) * SIZE + d
    q = tl.load(queries + at, d < SIZE, 0.0)
    cache += head // (HEADS // KV_HEADS) * SIZE
    scale *= LOG2_E

    top = tl.full([ROWS], NOTHING_SEEN, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, BLOCK], tl.float32)
    if sinks is not None:
        top = tl.zeros([ROWS], tl.float32) + tl.load(sinks + head).to(tl.float32) * LOG2_E
        total += 1.0
    if WINDOW:
        edge = tl.maximum(first + 1 - WINDOW, 0)
    else:
        edge = first // KEYS * KEYS
        for start in range(0, edge, KEYS):
            position = tl.multiple_of(start, KEYS) + tl.arange(0, KEYS)
            keys, values = load_keys_and_values(cache, pages, position, KV_HEADS, SIZE, PAGE, BLOCK)
            top, total, mixed = absorb(q, keys, values, None, scale, top, total, mixed)
    for start in range(edge, last + 1, KEYS):
        position = start + tl.arange(0, KEYS)
        keys, values = load_keys_and_values(cache, pages, tl.minimum(position, last), KV_HEADS, SIZE, PAGE, BLOCK)
        top, total, mixed = absorb(q, keys, values, sees(first + row, position, WINDOW), scale, top, total, mixed)
    tl.store(out + at, mixed / total[:, None], (tl.arange(0, ROWS)[:, None] < length) & (d < SIZE))


@functools.cache
def prefill_tile(card: Card, head_bytes: int) -> tuple[int, int, int, int]:
    """Query rows, keys, warps and stages: the first that fits the card's shared memory."""
    for rows, keys, warps, stages in ((128, 64, 4, 3), (64, 32, 4, 2)):
        if (rows + 2 * keys * stages) * head_bytes + 2048 <= card.shared_memory and head_bytes <= 256:
            return rows, keys, warps, stages
    return 32, 16, 4, 2


def prefill_attention(q: Tensor, cache: Tensor, rows: PrefillRows, scale: float, sinks: Tensor | None = None) -> Tensor:
    """A program takes one head of one tile of queries. Keys that every row sees go through a loop with no mask."""
    _, heads, size = q.shape
    block = max(16, power_of_two(size))
    tile_rows, keys, warps, stages = prefill_tile(card_of(q.device), block * q.element_size())
    pieces = QUERY_TILE // tile_rows
    out = q.new_empty(q.shape)
    _prefill[(heads, rows.tiles.shape[0] * pieces)](
        q.contiguous(), cache, out, rows.tiles, rows.page_table, sinks, scale, rows.page_table.stride(0),
        heads, cache.shape[2], size, rows.page_size, rows.window or 0, pieces, tile_rows, keys, block,
        num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return out
