"""GEMM: many tokens times weights of any format, on the tensor cores: dense, or in groups by expert."""

import functools
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.gpu.epilogue import apply_gate, gate_constants, store_result
from tokenloom.kernels.gpu.formats import dequantize_fp4, format_constants, kernel_values, upcast
from tokenloom.kernels.gpu.launch import Card, blocks, card_of, pdl_kwargs, power_of_two, prefetch, wait_for_inputs
from tokenloom.kernels.matrix import MXFP4, Format, Matrix
from tokenloom.kernels.ops.activation import SILU, Gate

_BAND = tl.constexpr(8)  # tiles of tokens that pass over the same weights together, for L2


class Tile(NamedTuple):
    tokens: int
    rows: int  # of the output; gated, a program reads twice as many
    columns: int
    warps: int
    stages: int


@triton.jit
def _find_group(
    sizes: tl.tensor, tile: tl.tensor, TOTALS: tl.constexpr, GROUPS: tl.constexpr, TOKENS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The group of the tile with this index, and the rows that are left of the group from the tile on."""
    group = tl.arange(0, triton.next_power_of_2(GROUPS))
    counts = tl.load(sizes + group, group < GROUPS, 0)
    if TOTALS:
        counts -= tl.load(sizes + group - 1, (group > 0) & (group < GROUPS), 0)
    tiles = tl.cdiv(counts, TOKENS)
    tile_ends = tl.cumsum(tiles)
    is_before = tile_ends <= tile
    is_own = (tile_ends > tile) & (tile_ends - tiles <= tile)
    first = tl.sum(tl.where(is_before, counts, tl.where(is_own, (tile - tile_ends + tiles) * TOKENS, 0)))
    return tl.sum(is_before.to(tl.int32)), first, tl.sum(tl.where(is_before | is_own, counts, 0))


@triton.jit
def _load_columns(
    pointers: tl.tensor, start: tl.tensor, STRIDE: tl.constexpr, DEPTH: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    columns = start + tl.arange(0, COLUMNS)[None, :]
    pointers = pointers[:, None] + columns * STRIDE
    return tl.load(pointers) if DEPTH % COLUMNS == 0 else tl.load(pointers, columns < DEPTH, 0.0)


@triton.jit
def _multiply(
    y: tl.tensor, inputs: tl.tensor, x_scales: tl.tensor, values: tl.tensor, scales: tl.tensor, start: tl.tensor,
    DEPTH: tl.constexpr, STRIDE: tl.constexpr, FORMAT: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """y [rows, tokens] plus the product with `inputs` [columns, tokens], which begin at column `start`."""
    if FORMAT == "mxfp4":
        words = _load_columns(values, start // 8, 1, DEPTH // 8, COLUMNS // 8)
        exponents = _load_columns(scales, start // 32, 1, DEPTH // 32, COLUMNS // 32)
        tile = dequantize_fp4(tl.reshape(words, (y.shape[0], COLUMNS // 32, 4)), exponents[:, :, None], inputs.dtype)
        if y.shape[1] < 64:
            y = tl.dot(tile, inputs, y, input_precision="ieee")
        else:  # as wgmma's first operand, the tile would be in registers, and Triton 3.6 then gave NaN at times
            y = tl.trans(tl.dot(tl.trans(inputs), tl.trans(tile), tl.trans(y), input_precision="ieee"))
    else:
        tile = _load_columns(values, start, STRIDE, DEPTH, COLUMNS)
        if x_scales is None:
            tile = upcast(tile, FORMAT, inputs.dtype)
        if BLOCK_COLUMNS is not None:
            scale = tl.load(scales + start // BLOCK_COLUMNS)[:, None]
            if x_scales is not None:
                scale *= tl.load(x_scales + start // BLOCK_COLUMNS)[None, :]
            y += tl.dot(tile, inputs, input_precision="ieee") * scale
        elif FORMAT == "fp8" and x_scales is not None:  # the tensor cores keep only some 14 bits of a running fp8 sum
            y = tl.dot(tile, inputs, y, max_num_imprecise_acc=COLUMNS)
        else:
            y = tl.dot(tile, inputs, y, input_precision="ieee", out_dtype=y.dtype)
    return y


@triton.jit
def _scale_and_shift(
    y: tl.tensor, x_scales: tl.tensor, scales: tl.tensor, bias: tl.tensor, at: tl.tensor, BLOCK_COLUMNS: tl.constexpr
) -> tl.tensor:
    y = y.to(tl.float32)
    if scales is not None and BLOCK_COLUMNS is None:
        y *= tl.load(scales)[:, None]
        if x_scales is not None:
            y *= tl.load(x_scales)[None, :]
    if bias is not None:
        y += tl.load(bias + at).to(tl.float32)[:, None]
    return y


@triton.jit(do_not_specialize=["tokens"])
def _tiles(
    x: tl.tensor, x_scales: tl.tensor, values: tl.tensor, scales: tl.tensor, bias: tl.tensor, out: tl.tensor,
    order: tl.tensor, group_sizes: tl.tensor, tokens: tl.tensor, multiplier: tl.tensor,
    GROUPS: tl.constexpr, TOTALS: tl.constexpr, PAIRS_A_ROW: tl.constexpr,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, GROUP_STRIDE: tl.constexpr, ROW_STRIDE: tl.constexpr,
    STRIDE: tl.constexpr, FORMAT: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
    GATED: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr, SHIFT: tl.constexpr, ADDS: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    HEIGHT: tl.constexpr = 2 * WIDTH if GATED else WIDTH
    ROW_TILES: tl.constexpr = (WIDTH + ROWS - 1) // ROWS
    ACROSS: tl.constexpr = 1 if BLOCK_COLUMNS is None else (DEPTH + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS
    program = tl.program_id(0)
    if order is None:
        first_tile = program // (_BAND * ROW_TILES) * _BAND
        band = tl.minimum(tl.cdiv(tokens, TOKENS) - first_tile, _BAND)
        within = program % (_BAND * ROW_TILES)
        group, first, end, row_tile = (
            tl.zeros([], tl.int32),
            (first_tile + within % band) * TOKENS,
            tokens,
            within // band,
        )
    else:
        wait_for_inputs(PDL)
        group, first, end = _find_group(group_sizes, program // ROW_TILES, TOTALS, GROUPS, TOKENS)
        row_tile = program % ROW_TILES
        if first >= end:
            return
    # Rows and tokens past the end repeat the last one, which spares the loads their masks.
    columns = row_tile * ROWS + tl.arange(0, ROWS)
    rows = tl.minimum(columns, WIDTH - 1)
    starts = values + group.to(tl.int64) * GROUP_STRIDE + rows.to(tl.int64) * ROW_STRIDE
    targets = tl.minimum(first + tl.arange(0, TOKENS), end - 1)
    if order is None:
        if PDL and TOKENS < 128:
            prefetch(starts[:, None] + tl.minimum(tl.arange(0, 8) * 128 // values.dtype.element_ty.itemsize, DEPTH - 1))
        wait_for_inputs(PDL)
    else:
        targets = tl.load(order + targets)
    sources = (targets // PAIRS_A_ROW).to(tl.int64)
    scale_rows = group.to(tl.int64) * tl.cdiv(HEIGHT, BLOCK_ROWS)
    gate_scales = None if scales is None else scales + (scale_rows + rows // BLOCK_ROWS) * ACROSS
    up_scales = None if scales is None else scales + (scale_rows + (rows + WIDTH) // BLOCK_ROWS) * ACROSS
    input_scales = None if x_scales is None else x_scales + sources * ACROSS

    SUM: tl.constexpr = tl.int32 if FORMAT == "int8" and x_scales is not None and BLOCK_COLUMNS is None else tl.float32
    y, up = tl.zeros([ROWS, TOKENS], SUM), tl.zeros([ROWS, TOKENS], SUM)
    for step in range(tl.cdiv(DEPTH, COLUMNS)):
        start = step * COLUMNS
        inputs = tl.trans(_load_columns(x + sources * DEPTH, start, 1, DEPTH, COLUMNS))
        y = _multiply(y, inputs, input_scales, starts, gate_scales, start, DEPTH, STRIDE, FORMAT, BLOCK_COLUMNS, COLUMNS)
        if GATED:
            ups = starts + WIDTH * ROW_STRIDE
            up = _multiply(up, inputs, input_scales, ups, up_scales, start, DEPTH, STRIDE, FORMAT, BLOCK_COLUMNS, COLUMNS)
    y = _scale_and_shift(y, input_scales, gate_scales, bias, group * HEIGHT + rows, BLOCK_COLUMNS)
    if GATED:
        up = _scale_and_shift(up, input_scales, up_scales, bias, group * HEIGHT + WIDTH + rows, BLOCK_COLUMNS)
        y = apply_gate(y, up, ALPHA, LIMIT, SHIFT)
    out += targets.to(tl.int64)[None, :] * WIDTH + columns[:, None]
    inside = (first + tl.arange(0, TOKENS) < end)[None, :] & (columns < WIDTH)[:, None]
    store_result(out, y, inside, multiplier, ADDS)


@functools.cache
def tile_for(
    card: Card, tokens: int, groups: int, width: int, depth: int, gated: bool, format: Format | None, x_bytes: int
) -> Tile:
    """`tokens` is a power of two: about those of one group."""
    halves, weight_bytes = 1 + gated, 1 if format else x_bytes
    tile_tokens = min(max(16, tokens), 128)
    if x_bytes == 1:  # each step's product is scaled or widened apart, which takes a second set of registers
        tile_tokens, rows, columns, warps, stages = min(tile_tokens, 64), 128 // halves, 128, 4, 4
    elif format == MXFP4:  # two warps keep to the older matrix instruction, whose operands need no shared memory
        rows, columns, warps, stages = (64, 256, 2, 4) if tile_tokens < 64 else (128, 128, 4, 3)
        rows, columns = rows // halves, columns // x_bytes
    elif tile_tokens == 128:
        rows, columns, warps, stages = (256 if weight_bytes == 2 else 128) // halves, 128 // x_bytes, 8, 2 + halves
    elif weight_bytes == 1 and tile_tokens <= 32:
        rows, columns, warps, stages = 32, 256, 2, 8 if format and format.block_columns else 4
    else:
        rows, columns, warps, stages = 128 // halves, 64, 4, 4
    while rows > 16 and blocks(width, rows) * groups * blocks(tokens, tile_tokens) < 0.9 * card.multiprocessors:
        rows //= 2
    if not format and groups * blocks(width, rows) * blocks(tokens, tile_tokens) < card.multiprocessors / 4:
        tile_tokens, columns, warps, stages = 16, 256, 2, 4  # for a matrix as short as a router's
    if format and format.block_columns and format != MXFP4:
        columns = math.gcd(columns, format.block_columns)
    columns = max(32 // min(2, x_bytes), min(columns, power_of_two(depth)))
    stage_bytes = columns * (halves * rows * weight_bytes + tile_tokens * x_bytes)
    return Tile(tile_tokens, rows, columns, warps, max(1, min(stages, card.shared_memory * 7 // 8 // stage_bytes)))


def expected_load(pairs: int, groups: int) -> tuple[int, int]:
    """A group's tokens, and the groups that get any; both rounded, so that the warm-up meets every tile.

    Groups are uneven: twice the mean lets most of them fit one tile.
    """
    return power_of_two(blocks(2 * pairs, groups)), min(groups, power_of_two(pairs))


def _launch(
    x: Matrix,
    weight: Matrix,
    bias: Tensor | None,
    out: Tensor,
    gate: Gate | None,
    multiplier: float = 1.0,
    adds: bool = False,
    groups: tuple[Tensor, Tensor, bool] | None = None,
) -> Tensor:
    """The weights are the matrix instruction's tall operand, so a group of few tokens wastes little of it."""
    (pairs, width), depth, format, card = out.shape, weight.columns, weight.format, card_of(out.device)
    values = weight.values if x.format else kernel_values(weight)
    count, group_stride = (len(values), values.stride(0)) if groups else (1, 0)
    load = expected_load(pairs, count) if groups else (power_of_two(pairs), 1)
    tile = tile_for(card, *load, width, depth, gate is not None, format, x.values.element_size())
    token_tiles = min(pairs, pairs // tile.tokens + count) if groups else blocks(pairs, tile.tokens)
    order, group_sizes, running_totals = groups or (None, None, False)
    _tiles[(token_tiles * blocks(width, tile.rows),)](
        x.values.contiguous(), x.scales, values, weight.scales, bias, out, order, group_sizes, pairs, multiplier,
        GROUPS=count, TOTALS=running_totals, PAIRS_A_ROW=pairs // x.values.shape[0], WIDTH=width, DEPTH=depth,
        GROUP_STRIDE=group_stride, ROW_STRIDE=values.stride(-2), STRIDE=values.stride(-1), ADDS=adds,
        TOKENS=tile.tokens, ROWS=tile.rows, COLUMNS=tile.columns, **format_constants(format), **gate_constants(gate),
        num_warps=tile.warps, num_stages=tile.stages, **pdl_kwargs(out.device),
    )  # fmt: skip
    return out


def grouped_linear(
    x: Matrix,
    weight: Matrix,
    bias: Tensor | None,
    order: Tensor,
    group_sizes: Tensor,
    dtype: torch.dtype,
    gate: Gate | None = None,
    running_totals: bool = False,
) -> Tensor:
    """Each program finds its own expert from the sizes, gathers its rows and scatters its results: nothing is copied
    into sorted order, and the host never learns the sizes."""
    out = x.values.new_empty(order.shape[0], weight.values.shape[1] // (2 if gate else 1), dtype=dtype)
    return _launch(x, weight, bias, out, gate, groups=(order, group_sizes, running_totals))


def scaled_linear(
    x: Matrix,
    weight: Matrix,
    bias: Tensor | None,
    dtype: torch.dtype,
    gated: bool = False,
    multiplier: float = 1.0,
    residual: Tensor | None = None,
) -> Tensor:
    shape = x.values.shape[0], weight.values.shape[0] // (2 if gated else 1)
    out = x.values.new_empty(shape, dtype=dtype) if residual is None else residual
    return _launch(x, weight, bias, out, SILU if gated else None, multiplier, residual is not None)


def quantized_linear(
    x: Tensor,
    weight: Matrix,
    bias: Tensor | None = None,
    norm_weight: None = None,
    eps: float = 0.0,
    gated: bool = False,
    multiplier: float = 1.0,
    residual: Tensor | None = None,
) -> Tensor:
    return scaled_linear(Matrix(x), weight, bias, x.dtype, gated, multiplier, residual)


def router_logits(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, norm_weight: None = None, eps: float = 0.0
) -> tuple[Tensor, Tensor]:
    return scaled_linear(Matrix(x), Matrix(weight), bias, torch.float32), x
