"""Matrix products for a few tokens, where the time is that of reading the weights once."""

import functools
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.gpu.epilogue import apply_gate, store_result
from tokenloom.kernels.gpu.launch import Card, blocks, card_of, pdl_kwargs, power_of_two, prefetch, wait_for_inputs

_READ_ONCE = tl.constexpr("evict_first")  # weights must not push x, which every program reads, out of the caches
_KEEP = tl.constexpr("")


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int = 1
    prefetched: int = 0  # columns brought into L2 while the kernel before still runs


@triton.jit
def weight_rows(WIDTH: tl.constexpr, ROWS: tl.constexpr, GATED: tl.constexpr) -> tl.tensor:
    """This program's rows of the weight. Gated, they alternate between the gate's half and the up half."""
    index = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    # Rows past the end repeat the last one, which spares every load a mask.
    rows = tl.minimum(index // 2, WIDTH - 1) + index % 2 * WIDTH if GATED else tl.minimum(index, WIDTH - 1)
    return rows.to(tl.int64)


@triton.jit
def finish_rows(
    y: tl.tensor, rows: tl.tensor, bias: tl.tensor, out: tl.tensor, multiplier: tl.tensor, tokens: tl.tensor,
    WIDTH: tl.constexpr, GATED: tl.constexpr, ADDS: tl.constexpr,
) -> None:  # fmt: skip
    """Bias, gate, multiplier and residual add for the product y [tokens, rows], and the store."""
    if bias is not None:
        y += tl.load(bias + rows).to(tl.float32)[None, :]
    if GATED:
        gate, up = tl.split(tl.reshape(y, (y.shape[0], y.shape[1] // 2, 2)))
        y = apply_gate(gate, up, ALPHA=1.0, LIMIT=None, SHIFT=0.0)
    token = tl.arange(0, y.shape[0])[:, None]
    column = tl.program_id(0) * y.shape[1] + tl.arange(0, y.shape[1])[None, :]
    store_result(out + token * WIDTH + column, y, (token < tokens) & (column < WIDTH), multiplier, ADDS)


@triton.jit
def _load_columns(
    pointers: tl.tensor, columns: tl.tensor, DEPTH: tl.constexpr, BLOCK: tl.constexpr, EVICT: tl.constexpr = _KEEP
) -> tl.tensor:
    if DEPTH % BLOCK == 0:
        return tl.load(pointers + columns, eviction_policy=EVICT)
    else:
        return tl.load(pointers + columns, columns < DEPTH, 0.0, eviction_policy=EVICT)


@triton.jit
def _gemv(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, norm_weight: tl.tensor, out: tl.tensor,
    eps: tl.tensor, multiplier: tl.tensor,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, GATED: tl.constexpr, ADDS: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    rows = weight_rows(WIDTH, ROWS, GATED)
    starts = weight + rows[:, None] * DEPTH
    columns = tl.arange(0, BLOCK)[None, :]
    tile = _load_columns(starts, columns, DEPTH, BLOCK, _READ_ONCE)
    wait_for_inputs(PDL)
    products = tl.zeros([ROWS, BLOCK], tl.float32)
    squares = tl.zeros([1, BLOCK], tl.float32)
    for start in tl.static_range(0, DEPTH, BLOCK):
        if start > 0:
            tile = _load_columns(starts, start + columns, DEPTH, BLOCK, _READ_ONCE)
        values = _load_columns(x, start + columns, DEPTH, BLOCK).to(tl.float32)
        if norm_weight is not None:
            squares += values * values
            values *= _load_columns(norm_weight, start + columns, DEPTH, BLOCK).to(tl.float32)
        products += tile.to(tl.float32) * values
    y = tl.sum(products, 1)
    if norm_weight is not None:
        y *= tl.rsqrt(tl.sum(squares) / DEPTH + eps)
    finish_rows(y[None, :], rows, bias, out, multiplier, 1, WIDTH, GATED, ADDS)


@triton.jit(do_not_specialize=["tokens"])
def _skinny(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, multiplier: tl.tensor, tokens: tl.tensor,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, GATED: tl.constexpr, ADDS: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, PREFETCHED: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    rows = weight_rows(WIDTH, ROWS, GATED)
    starts = weight + rows[:, None] * DEPTH
    if PDL and PREFETCHED:
        prefetch(starts + tl.minimum(tl.arange(0, PREFETCHED // 64) * 64, DEPTH - 1)[None, :])
    inputs = x + tl.minimum(tl.arange(0, TOKENS), tokens - 1)[:, None] * DEPTH
    columns = tl.arange(0, BLOCK)[None, :]
    wait_for_inputs(PDL)
    y = tl.zeros([ROWS, TOKENS], tl.float32)
    for start in range(0, DEPTH, BLOCK):
        tile = _load_columns(starts, start + columns, DEPTH, BLOCK, _READ_ONCE)
        y = tl.dot(tile, tl.trans(_load_columns(inputs, start + columns, DEPTH, BLOCK)), y)
    finish_rows(tl.trans(y), rows, bias, out, multiplier, tokens, WIDTH, GATED, ADDS)


@functools.cache
def gemv_tile(rows: int, depth: int) -> Tile:
    """Chosen on an H100, by timing whole layers of the 1B and 8B shapes."""
    if rows >= 16384:  # so many programs that their launches overlap: each takes whole rows at once
        elements, columns = 2 * min(4096, max(2048, power_of_two(depth))), 4096
    elif depth >= rows:  # few programs, so each keeps more in flight
        elements, columns = (16384, 4096) if rows <= 2048 and depth >= 4096 else (8192, 2048)
    else:
        elements, columns = 4096, 2048 if depth >= 4096 else 1024
    columns = min(columns, power_of_two(depth))
    return Tile(rows=min(16, elements // columns), columns=columns, warps=8 if elements >= 8192 else 4)


@functools.cache
def skinny_tile(card: Card, tokens: int, rows: int, depth: int) -> Tile:
    if tokens <= 8:
        tile_rows, columns, stages = 32, 512, 4
    elif tokens > 32:
        tile_rows, columns, stages = 64, 128, 4
    else:
        tile_rows, columns, stages = (64, 256, 4) if rows >= max(4096, depth) else (32, 256, 6)
    columns = max(16, min(columns, power_of_two(depth)))
    stages = min(stages, card.shared_memory // (2 * columns * (tile_rows + tokens)))
    return Tile(tile_rows, columns, warps=4, stages=stages, prefetched=512)


def gemv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    norm_weight: Tensor | None = None,
    eps: float = 0.0,
    gated: bool = False,
    multiplier: float = 1.0,
    residual: Tensor | None = None,
) -> Tensor:
    """One token. Thousands of small programs each load their first weights while the kernel before still runs.

    The norm's scale is one number, so it is applied after the product, and x is read only once.
    """
    rows, depth = weight.shape
    width = rows // 2 if gated else rows
    out = x.new_empty(1, width) if residual is None else residual
    tile = gemv_tile(rows, depth)
    _gemv[(blocks(rows, tile.rows),)](
        x.contiguous(), weight, bias, norm_weight, out, eps, multiplier,
        WIDTH=width, DEPTH=depth, GATED=gated, ADDS=residual is not None, ROWS=tile.rows, BLOCK=tile.columns,
        num_warps=tile.warps, **pdl_kwargs(x.device),
    )  # fmt: skip
    return out


def skinny(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    norm_weight: None = None,
    eps: float = 0.0,
    gated: bool = False,
    multiplier: float = 1.0,
    residual: Tensor | None = None,
) -> Tensor:
    """A few tokens. The weights are the matrix instruction's tall operand, so little of it is spent on padding."""
    tokens, (rows, depth) = x.shape[0], weight.shape
    width = rows // 2 if gated else rows
    out = x.new_empty(tokens, width) if residual is None else residual
    padded = max(8, power_of_two(tokens))
    tile = skinny_tile(card_of(x.device), padded, rows, depth)
    _skinny[(blocks(rows, tile.rows),)](
        x.contiguous(), weight, bias, out, multiplier, tokens,
        WIDTH=width, DEPTH=depth, GATED=gated, ADDS=residual is not None,
        TOKENS=padded, ROWS=tile.rows, BLOCK=tile.columns, PREFETCHED=tile.prefetched,
        num_warps=tile.warps, num_stages=tile.stages, **pdl_kwargs(x.device),
    )  # fmt: skip
    return out
