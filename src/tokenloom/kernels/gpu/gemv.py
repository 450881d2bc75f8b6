"""GEMV: one token times weights of any format, where the time is that of reading them once."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.gpu.epilogue import apply_gate, gate_constants, silu_gate, store_result
from tokenloom.kernels.gpu.formats import (
    FP4_GAIN,
    format_constants,
    fp4_dot,
    fp4_of,
    kernel_scales,
    kernel_values,
    upcast,
)
from tokenloom.kernels.gpu.four_bits import is_in_blocks
from tokenloom.kernels.gpu.four_bits_gemv import four_bit_products
from tokenloom.kernels.gpu.launch import blocks, pdl_kwargs, power_of_two, prefetch_to_l2, wait_for_inputs
from tokenloom.kernels.matrix import Matrix
from tokenloom.kernels.ops.experts import Experts
from tokenloom.kernels.tiles.gemv import GemvTile, expert_rule

_RUN = tl.constexpr(8)  # columns that a thread takes at once; they share a scale


@triton.jit
def _weight_rows(WIDTH: tl.constexpr, ROWS: tl.constexpr, GATED: tl.constexpr) -> tl.tensor:
    """This program's rows of the weight. Gated, they alternate between the gate's half and the up half."""
    index = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    # Rows past the end repeat the last one, which spares every load a mask.
    rows = tl.minimum(index // 2, WIDTH - 1) + index % 2 * WIDTH if GATED else tl.minimum(index, WIDTH - 1)
    return rows.to(tl.int64)


@triton.jit
def _load_runs(pointers: tl.tensor, runs: tl.tensor, DEPTH: tl.constexpr) -> tl.tensor:
    columns = runs * _RUN + tl.arange(0, _RUN)
    return tl.load(pointers + columns, columns < DEPTH, 0.0).to(tl.float32)


@triton.jit
def _load_weights(
    starts: tl.tensor, scales: tl.tensor, runs: tl.tensor, used: tl.tensor,
    DEPTH: tl.constexpr, FORMAT: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    PACKED: tl.constexpr = FORMAT == "mxfp4"
    at = runs if PACKED else runs * _RUN + tl.arange(0, _RUN)
    # Weights must not push x, which every program reads, out of the caches.
    tile = tl.load(starts + at, used & (at < (DEPTH // _RUN if PACKED else DEPTH)), 0.0, eviction_policy="evict_first")
    scale = tl.full([], 1.0, tl.float32)
    if BLOCK_COLUMNS is not None:
        scale = tl.load(scales + runs // (BLOCK_COLUMNS // _RUN), used & (runs * _RUN < DEPTH), 0)
    return tile, (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True) if PACKED else scale


@triton.jit
def _float_products(
    x: tl.tensor, norm_weight: tl.tensor, eps: tl.tensor, values: tl.tensor, scales: tl.tensor, zeros: tl.tensor,
    matrices: tl.tensor, used: tl.tensor, WIDTH: tl.constexpr, GATED: tl.constexpr,
    DEPTH: tl.constexpr, FORMAT: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, PREFETCH: tl.constexpr, PDL: tl.constexpr, WAITS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Tiles are [runs, matrices, rows, 8]. Triton deals threads out over runs first and rows last, so weights of any
    width, their scales and their inputs meet in the same registers, and each input serves all rows."""
    PACKED: tl.constexpr = FORMAT == "mxfp4"
    STRIDE: tl.constexpr = DEPTH // _RUN if PACKED else DEPTH
    SIZE: tl.constexpr = values.dtype.element_ty.itemsize
    HALVES: tl.constexpr = 2 if GATED else 1
    # Rows as constant distances from the first, which take neither registers nor arithmetic.
    first, index = tl.program_id(0) * (ROWS // HALVES), tl.arange(0, ROWS)[None, None, :, None]
    below = index // HALVES if WIDTH % (ROWS // HALVES) == 0 else tl.minimum(index // HALVES, WIDTH - 1 - first)
    below += index % HALVES * WIDTH
    x, used, matrices = x[None, :, None, None], used[None, :, None, None], matrices[None, :, None, None].to(tl.int64)
    starts = values + (matrices * (HALVES * WIDTH) + first) * STRIDE + below.to(tl.int64) * STRIDE
    # Without the hint, packed words would be loaded four to a thread, and then be dealt out again.
    runs = tl.max_contiguous(tl.arange(0, COLUMNS // _RUN), 1)[:, None, None, None]
    if scales is not None:
        ACROSS: tl.constexpr = 1 if BLOCK_COLUMNS is None else (DEPTH + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS
        scales += (matrices * tl.cdiv(HALVES * WIDTH, BLOCK_ROWS) + first // BLOCK_ROWS) * ACROSS
        scales += (first % BLOCK_ROWS + below) // BLOCK_ROWS * ACROSS
        if zeros is not None:
            zeros += (matrices * tl.cdiv(HALVES * WIDTH, BLOCK_ROWS) + (first + below) // BLOCK_ROWS) * ACROSS
        if BLOCK_COLUMNS is None:
            row_scales = tl.reshape(tl.load(scales), (matrices.shape[1], ROWS))
    tile, scale = _load_weights(starts, scales, runs, used, DEPTH, FORMAT, BLOCK_COLUMNS)
    LOADED: tl.constexpr = STRIDE * COLUMNS // DEPTH
    if PDL and PREFETCH and DEPTH > COLUMNS and STRIDE * SIZE % 16 == 0:
        prefetch_to_l2(starts + LOADED, (STRIDE - LOADED) * SIZE, used & (runs == 0))
    wait_for_inputs(PDL and WAITS)

    sums = tl.zeros([COLUMNS // _RUN, matrices.shape[1], ROWS, 1], tl.float32)
    squares = tl.zeros([COLUMNS // _RUN, matrices.shape[1], 1], tl.float32)
    for start in tl.static_range(0, DEPTH, COLUMNS):
        at = start // _RUN + runs
        if start > 0:
            tile, scale = _load_weights(starts, scales, at, used, DEPTH, FORMAT, BLOCK_COLUMNS)
        inputs = _load_runs(x, at, DEPTH)
        if norm_weight is not None:
            squares += tl.sum(inputs * inputs, 3)
            inputs *= _load_runs(norm_weight, at, DEPTH)
        if PACKED and x.dtype.element_ty == tl.bfloat16:
            part = fp4_dot(tile, inputs)
        elif PACKED:
            part = tl.sum(fp4_of(tile, tl.arange(0, _RUN)) * (inputs * 2.0**96), 3, keep_dims=True)
            part *= FP4_GAIN / 2.0**96
        else:
            part = tl.sum(upcast(tile, FORMAT, tl.float32) * inputs, 3, keep_dims=True)
        if zeros is not None:
            zero = tl.load(zeros + tl.minimum(at * _RUN, DEPTH - 1) // (BLOCK_COLUMNS or DEPTH))
            part -= zero.to(tl.float32) * tl.sum(inputs, 3, keep_dims=True)
        sums += part * scale
    y = tl.sum(tl.sum(sums, 3), 0)
    if scales is not None and BLOCK_COLUMNS is None:
        y *= row_scales
    if norm_weight is not None:
        y *= tl.rsqrt(tl.sum(squares, 0) / DEPTH + eps)
    return y


@triton.jit
def _products(
    x: tl.tensor, norm_weight: tl.tensor, eps: tl.tensor,
    values: tl.tensor, scales: tl.tensor, zeros: tl.tensor, row_scales: tl.tensor,
    matrices: tl.tensor, used: tl.tensor, WIDTH: tl.constexpr, GATED: tl.constexpr,
    DEPTH: tl.constexpr, FORMAT: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, PREFETCH: tl.constexpr, PDL: tl.constexpr, WAITS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[matrices, ROWS]: this program's `_weight_rows` of each matrix that is `used`, times its own vector norm(x).

    With WAITS, weights are asked for before the kernel that writes x has ended.
    """
    if is_in_blocks(FORMAT):
        return four_bit_products(
            x, norm_weight, eps, values, scales, zeros, row_scales, matrices, WIDTH, GATED,
            DEPTH, FORMAT, BLOCK_COLUMNS, ROWS, COLUMNS, PREFETCH, PDL, WAITS,
        )  # fmt: skip
    else:
        return _float_products(
            x, norm_weight, eps, values, scales, zeros, matrices, used, WIDTH, GATED,
            DEPTH, FORMAT, BLOCK_ROWS, BLOCK_COLUMNS, ROWS, COLUMNS, PREFETCH, PDL, WAITS,
        )  # fmt: skip


@triton.jit
def _dense(
    x: tl.tensor, norm_weight: tl.tensor, eps: tl.tensor,
    values: tl.tensor, scales: tl.tensor, zeros: tl.tensor, row_scales: tl.tensor, bias: tl.tensor,
    out: tl.tensor, normed: tl.tensor, multiplier: tl.tensor,
    WIDTH: tl.constexpr, GATED: tl.constexpr, ADDS: tl.constexpr,
    DEPTH: tl.constexpr, FORMAT: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, PREFETCH: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """With `normed`, one more program writes norm(x) there."""
    if normed is not None and tl.program_id(0) * ROWS >= WIDTH:
        columns = tl.arange(0, triton.next_power_of_2(DEPTH))
        gain = tl.load(norm_weight + columns, columns < DEPTH).to(tl.float32)
        wait_for_inputs(PDL)
        row = tl.load(x + columns, columns < DEPTH, 0.0).to(tl.float32)
        tl.store(normed + columns, row * tl.rsqrt(tl.sum(row * row) / DEPTH + eps) * gain, columns < DEPTH)
        return
    only = tl.zeros([1], tl.int32)
    y = _products(
        x + only, norm_weight, eps, values, scales, zeros, row_scales, only, only == 0, WIDTH, GATED,
        DEPTH, FORMAT, BLOCK_ROWS, BLOCK_COLUMNS, ROWS, COLUMNS, PREFETCH, PDL, WAITS=True,
    )  # fmt: skip
    if bias is not None:
        y += tl.load(bias + _weight_rows(WIDTH, ROWS, GATED)).to(tl.float32)[None, :]
    if GATED:
        gate, up = tl.split(tl.reshape(y, (1, ROWS // 2, 2)))
        y = silu_gate(gate, up)
    outputs = tl.program_id(0) * y.shape[1] + tl.arange(0, y.shape[1])[None, :]
    store_result(out + outputs, y, outputs < WIDTH, multiplier, ADDS)


@triton.jit
def _experts_up(
    x: tl.tensor, values: tl.tensor, scales: tl.tensor, zeros: tl.tensor, row_scales: tl.tensor,
    bias: tl.tensor, ids: tl.tensor, out: tl.tensor,
    GATE: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr, SHIFT: tl.constexpr,
    EXPERTS: tl.constexpr, WIDTH: tl.constexpr,
    DEPTH: tl.constexpr, FORMAT: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, PREFETCH: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    if PDL:  # in this order, so that the next kernel may read the ids before its own wait
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    expert = tl.load(ids + tl.program_id(1))
    if (expert >= 0) & (expert < EXPERTS):
        rows, only = _weight_rows(WIDTH, ROWS, True), tl.zeros([1], tl.int32)
        shift = 0.0 if bias is None else tl.load(bias + expert * 2 * WIDTH + rows).to(tl.float32)[None, :]
        y = shift + _products(
            x + only, None, 0.0, values, scales, zeros, row_scales, only + expert, only == 0, WIDTH, True,
            DEPTH, FORMAT, BLOCK_ROWS, BLOCK_COLUMNS, ROWS, COLUMNS, PREFETCH, PDL, WAITS=False,
        )  # fmt: skip
        gate, up = tl.split(tl.reshape(y, (ROWS // 2, 2)))
        columns = tl.program_id(0) * (ROWS // 2) + tl.arange(0, ROWS // 2)
        gated = apply_gate(gate, up, GATE, ALPHA, LIMIT, SHIFT)
        tl.store(out + tl.program_id(1) * WIDTH + columns, gated, columns < WIDTH)


@triton.jit
def _experts_down(
    x: tl.tensor, values: tl.tensor, scales: tl.tensor, zeros: tl.tensor, row_scales: tl.tensor,
    bias: tl.tensor, weights: tl.tensor, ids: tl.tensor, out: tl.tensor,
    ADDS: tl.constexpr, CHOICES: tl.constexpr, PADDED: tl.constexpr,
    EXPERTS: tl.constexpr, WIDTH: tl.constexpr,
    DEPTH: tl.constexpr, FORMAT: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, PREFETCH: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    choices, rows = tl.arange(0, PADDED), _weight_rows(WIDTH, ROWS, False)
    experts = tl.load(ids + choices, choices < CHOICES, -1)
    served = (experts >= 0) & (experts < EXPERTS)
    # Masks cost instructions on every load, so the choices of other ranks all read one expert, and are dropped below.
    experts = tl.where(served, experts, 0)
    shares = tl.load(weights + choices, choices < CHOICES)
    shift = 0.0 if bias is None else tl.load(bias + experts[:, None] * WIDTH + rows[None, :]).to(tl.float32)
    columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    before = tl.load(out + columns, columns < WIDTH).to(tl.float32) if ADDS else 0.0
    y = shift + _products(
        x + tl.minimum(choices, CHOICES - 1) * DEPTH, None, 0.0, values, scales, zeros, row_scales,
        experts, choices < CHOICES, WIDTH, False,
        DEPTH, FORMAT, BLOCK_ROWS, BLOCK_COLUMNS, ROWS, COLUMNS, PREFETCH, PDL, WAITS=True,
    )  # fmt: skip
    tl.store(out + columns, before + tl.sum(tl.where(served[:, None], y * shares[:, None], 0.0), 0), columns < WIDTH)


def _shape_of(matrix: Matrix, tile: GemvTile) -> tuple[int, dict[str, Any]]:
    """The programs that cover a matrix, and the kernels' last parameters."""
    return blocks(matrix.values.shape[-2], tile.rows), {
        "DEPTH": matrix.columns,
        **format_constants(matrix.format),
        "ROWS": tile.rows,
        "COLUMNS": tile.columns,
        "PREFETCH": tile.prefetch,
        "num_warps": tile.warps,
        **pdl_kwargs(matrix.values.device),
    }


def linear(
    x: Tensor,
    weight: Tensor | Matrix,
    bias: Tensor | None = None,
    norm_weight: Tensor | None = None,
    eps: float = 0.0,
    gated: bool = False,
    multiplier: float = 1.0,
    residual: Tensor | None = None,
    *,
    tile: GemvTile,
) -> Tensor:
    """For the ops `linear` and `quantized_linear`. The norm's scale is one number, so it is applied after the product,
    and a weight's scale multiplies the sum of a run of them."""
    weight = weight if isinstance(weight, Matrix) else Matrix(weight)
    width = weight.values.shape[0] // (2 if gated else 1)
    out = x.new_empty(1, width) if residual is None else residual
    programs, shape = _shape_of(weight, tile)
    _dense[(programs,)](
        x.contiguous(), norm_weight, eps, kernel_values(weight), *kernel_scales(weight), bias, out, None, multiplier,
        WIDTH=width, GATED=gated, ADDS=residual is not None, **shape,
    )  # fmt: skip
    return out


def router_logits(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, norm_weight: Tensor | None = None, eps: float = 0.0
) -> tuple[Tensor, Tensor]:
    """The router is small, and loaded while the kernel before still runs."""
    rows, normed = weight.shape[0], None if norm_weight is None else x.new_empty(x.shape)
    out = x.new_empty(1, rows, dtype=torch.float32)
    programs, shape = _shape_of(Matrix(weight), expert_rule(None, *weight.shape))
    _dense[(programs + (normed is not None),)](
        x.contiguous(), norm_weight, eps, weight, None, None, None, bias, out, normed, 1.0,
        WIDTH=rows, GATED=False, ADDS=False, **shape,
    )  # fmt: skip
    return out, x if normed is None else normed


def token_experts(x: Tensor, experts: Experts, weights: Tensor, ids: Tensor, residual: Tensor | None = None) -> Tensor:
    """Two launches. The second sums over the token's experts itself, and loads its weights while the first runs."""
    up, down, up_bias, down_bias, gate = experts
    (count, hidden, _), width, choices = down.values.shape, down.columns, ids.shape[1]
    inner, out = x.new_empty(choices, width), x.new_empty(1, hidden) if residual is None else residual
    ids, padded = ids.contiguous(), power_of_two(choices)
    programs, shape = _shape_of(up, expert_rule(up.format, 2 * width, hidden))
    _experts_up[(programs, choices)](
        x.contiguous(), kernel_values(up), *kernel_scales(up), up_bias, ids, inner,
        EXPERTS=count, WIDTH=width, **gate_constants(gate), **shape,
    )  # fmt: skip
    programs, shape = _shape_of(down, expert_rule(down.format, hidden, width, padded))
    _experts_down[(programs,)](
        inner, kernel_values(down), *kernel_scales(down), down_bias, weights, ids, out,
        ADDS=residual is not None, CHOICES=choices, PADDED=padded, EXPERTS=count, WIDTH=hidden, **shape,
    )  # fmt: skip
    return out
