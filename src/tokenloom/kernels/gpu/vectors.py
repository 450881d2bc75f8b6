"""One token times weights of any format, where the time is that of reading them once."""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.gpu.activation import apply_gate
from tokenloom.kernels.gpu.formats import FP4_GAIN, fp4_of, kernel_values, widen
from tokenloom.kernels.gpu.launch import blocks, card_of, chained, power_of_two, prefetch
from tokenloom.kernels.gpu.linear import finish_rows, weight_rows
from tokenloom.kernels.matrix import MXFP4, Format, Matrix
from tokenloom.kernels.ops.experts import Experts

_RUN = tl.constexpr(8)  # columns that a thread takes at once; they share a scale


class Strip(NamedTuple):
    rows: int
    columns: int
    warps: int


@triton.jit
def _load_runs(pointers: tl.tensor, runs: tl.tensor, used: tl.tensor, DEPTH: tl.constexpr) -> tl.tensor:
    columns = runs * _RUN + tl.arange(0, _RUN)
    return tl.load(pointers + columns, used & (columns < DEPTH), 0.0)


@triton.jit
def _load_weights(
    starts: tl.tensor, runs: tl.tensor, used: tl.tensor, DEPTH: tl.constexpr, PACKED: tl.constexpr
) -> tl.tensor:
    at = runs if PACKED else runs * _RUN + tl.arange(0, _RUN)
    # Weights must not push x, which every program reads, out of the caches.
    return tl.load(starts + at, used & (at < (DEPTH // _RUN if PACKED else DEPTH)), 0.0, eviction_policy="evict_first")


@triton.jit
def _products(
    x: tl.tensor, norm_weight: tl.tensor, eps: tl.tensor, values: tl.tensor, scales: tl.tensor,
    matrices: tl.tensor, rows: tl.tensor, used: tl.tensor,
    HEIGHT: tl.constexpr, DEPTH: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
    COLUMNS: tl.constexpr, WAITS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[matrices, rows]: those rows of each matrix, times its own vector norm(x[matrix]), where the matrix is `used`.

    Tiles are [runs, matrices, rows, 8]. Triton deals threads out over runs first and rows last, so weights of any
    width, their scales and their inputs meet in the same registers, and each input serves all rows.
    With WAITS, weights are asked for before the kernel that writes x has ended.
    """
    PACKED: tl.constexpr = values.dtype.element_ty == tl.int32
    STRIDE: tl.constexpr = DEPTH // _RUN if PACKED else DEPTH
    rows, matrices = rows[None, None, :, None].to(tl.int64), matrices[None, :, None, None].to(tl.int64)
    x, used = x[None, :, None, None], used[None, :, None, None]
    starts = values + (matrices * HEIGHT + rows) * STRIDE
    # Without the hint, packed words would be loaded four to a thread, and then be dealt out again.
    runs = tl.max_contiguous(tl.arange(0, COLUMNS // _RUN), 1)[:, None, None, None]
    if scales is not None:
        ACROSS: tl.constexpr = 1 if BLOCK_COLUMNS is None else (DEPTH + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS
        scales += (matrices * tl.cdiv(HEIGHT, BLOCK_ROWS) + rows // BLOCK_ROWS) * ACROSS
        if BLOCK_COLUMNS is None:
            row_scales = tl.reshape(tl.load(scales), (matrices.shape[1], rows.shape[2]))
    tile = _load_weights(starts, runs, used, DEPTH, PACKED)
    if WAITS:
        if BLOCK_COLUMNS is not None:
            prefetch(scales + tl.minimum(runs * (128 // scales.dtype.element_ty.itemsize), ACROSS - 1))
        if DEPTH > COLUMNS:
            LINE: tl.constexpr = 128 // values.dtype.element_ty.itemsize
            prefetch(starts + tl.where(used, tl.minimum(STRIDE * COLUMNS // DEPTH + runs * LINE, STRIDE - 1), 0))
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()

    sums = tl.zeros([COLUMNS // _RUN, matrices.shape[1], rows.shape[2], 1], tl.float32)
    squares = tl.zeros([COLUMNS // _RUN, matrices.shape[1], 1], tl.float32)
    for start in tl.static_range(0, DEPTH, COLUMNS):
        at = start // _RUN + runs
        if start > 0:
            tile = _load_weights(starts, at, used, DEPTH, PACKED)
        inputs = _load_runs(x, at, used, DEPTH).to(tl.float32)
        if norm_weight is not None:
            squares += tl.sum(inputs * inputs, 3)
            inputs *= _load_runs(norm_weight, at, True, DEPTH).to(tl.float32)
        if PACKED:
            part = tl.sum(fp4_of(tile, tl.arange(0, _RUN)) * (inputs * 2.0**96), 3, keep_dims=True)
        else:
            part = tl.sum(widen(tile, tl.float32) * inputs, 3, keep_dims=True)
        if BLOCK_COLUMNS is not None:
            scale = tl.load(scales + at * _RUN // BLOCK_COLUMNS, used & (at * _RUN < DEPTH), 0)
            part *= (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True) if PACKED else scale
        sums += part
    y = tl.sum(tl.sum(sums, 3), 0)
    if PACKED:
        y *= FP4_GAIN / 2.0**96
    if scales is not None and BLOCK_COLUMNS is None:
        y *= row_scales
    if norm_weight is not None:
        y *= tl.rsqrt(tl.sum(squares, 0) / DEPTH + eps)
    return y


@triton.jit
def _dense(
    x: tl.tensor, norm_weight: tl.tensor, eps: tl.tensor, values: tl.tensor, scales: tl.tensor, bias: tl.tensor,
    out: tl.tensor, multiplier: tl.tensor, WIDTH: tl.constexpr, GATED: tl.constexpr, ADDS: tl.constexpr,
    DEPTH: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    rows, only = weight_rows(WIDTH, ROWS, GATED), tl.zeros([1], tl.int32)
    y = _products(
        x + only, norm_weight, eps, values, scales, only, rows, only == 0,
        2 * WIDTH if GATED else WIDTH, DEPTH, BLOCK_ROWS, BLOCK_COLUMNS, COLUMNS, PDL,
    )  # fmt: skip
    finish_rows(y, rows, bias, out, multiplier, 1, WIDTH, GATED, ADDS)


@triton.jit
def _experts_up(
    x: tl.tensor, norm_weight: tl.tensor, eps: tl.tensor, values: tl.tensor, scales: tl.tensor, bias: tl.tensor,
    ids: tl.tensor, out: tl.tensor, ALPHA: tl.constexpr, LIMIT: tl.constexpr, SHIFT: tl.constexpr,
    EXPERTS: tl.constexpr, WIDTH: tl.constexpr,
    DEPTH: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    if PDL:  # in this order, so that the next kernel may read the ids before its own wait
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    expert = tl.load(ids + tl.program_id(1))
    if (expert >= 0) & (expert < EXPERTS):
        rows, only = weight_rows(WIDTH, ROWS, True), tl.zeros([1], tl.int32)
        shift = 0.0 if bias is None else tl.load(bias + expert * 2 * WIDTH + rows).to(tl.float32)[None, :]
        y = shift + _products(
            x + only, norm_weight, eps, values, scales, only + expert, rows, only == 0,
            2 * WIDTH, DEPTH, BLOCK_ROWS, BLOCK_COLUMNS, COLUMNS, False,
        )  # fmt: skip
        gate, up = tl.split(tl.reshape(y, (ROWS // 2, 2)))
        columns = tl.program_id(0) * (ROWS // 2) + tl.arange(0, ROWS // 2)
        tl.store(out + tl.program_id(1) * WIDTH + columns, apply_gate(gate, up, ALPHA, LIMIT, SHIFT), columns < WIDTH)


@triton.jit
def _experts_down(
    x: tl.tensor, values: tl.tensor, scales: tl.tensor, bias: tl.tensor, weights: tl.tensor, ids: tl.tensor,
    out: tl.tensor, ADDS: tl.constexpr, CHOICES: tl.constexpr, PADDED: tl.constexpr,
    EXPERTS: tl.constexpr, WIDTH: tl.constexpr,
    DEPTH: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    choices, rows = tl.arange(0, PADDED), weight_rows(WIDTH, ROWS, False)
    experts = tl.load(ids + choices, choices < CHOICES, -1)
    used = (experts >= 0) & (experts < EXPERTS)
    experts = tl.where(used, experts, 0)
    shares = tl.load(weights + choices, used, 0.0)
    shift = 0.0 if bias is None else tl.load(bias + experts[:, None] * WIDTH + rows[None, :]).to(tl.float32)
    columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    before = tl.load(out + columns, columns < WIDTH).to(tl.float32) if ADDS else 0.0
    y = shift + _products(
        x + choices * DEPTH, None, 0.0, values, scales, experts, rows, used,
        WIDTH, DEPTH, BLOCK_ROWS, BLOCK_COLUMNS, COLUMNS, PDL,
    )  # fmt: skip
    tl.store(out + columns, before + tl.sum(y * shares[:, None], 0), columns < WIDTH)


@functools.cache
def strip_for(format: Format | None, rows: int, depth: int, matrices: int) -> Strip:
    """`matrices` are those that one program sums over; each gets a warp."""
    if matrices > 1:
        return Strip(4 if format else 2, min(power_of_two(depth), 256 if format else 1024), min(8, matrices))
    if format == MXFP4:
        return Strip(8, 1024, 4)
    columns = min(2048, power_of_two(depth))
    return Strip(4 if format else 2, columns, min(4, max(1, columns // 256)))


def _shape_of(matrix: Matrix, matrices: int = 1) -> tuple[int, dict[str, Any]]:
    """The programs that cover a matrix, and the kernels' last parameters."""
    rows, depth, format = matrix.values.shape[-2], matrix.columns, matrix.format
    strip = strip_for(format, rows, depth, matrices)
    return blocks(rows, strip.rows), {
        "DEPTH": depth,
        "BLOCK_ROWS": format.block_rows if format else 1,
        "BLOCK_COLUMNS": format.block_columns if format else None,
        "ROWS": strip.rows,
        "COLUMNS": max(8, strip.columns),
        "num_warps": strip.warps,
        **chained(matrix.values.device),
    }


def _values(matrix: Matrix) -> Tensor:
    values = kernel_values(matrix, card_of(matrix.values.device))
    return values.view(torch.int32) if matrix.format == MXFP4 else values


def quantized_linear(
    x: Tensor,
    weight: Matrix,
    bias: Tensor | None = None,
    norm_weight: Tensor | None = None,
    eps: float = 0.0,
    gated: bool = False,
    multiplier: float = 1.0,
    residual: Tensor | None = None,
) -> Tensor:
    """Weights are widened in registers, and a scale multiplies the sum of a run of them, not each one."""
    width = weight.values.shape[0] // (2 if gated else 1)
    out = x.new_empty(1, width) if residual is None else residual
    programs, shape = _shape_of(weight)
    _dense[(programs,)](
        x.contiguous(), norm_weight, eps, _values(weight), weight.scales, bias, out, multiplier, width, gated,
        residual is not None, **shape,
    )  # fmt: skip
    return out


def router_logits(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, norm_weight: Tensor | None = None, eps: float = 0.0
) -> Tensor:
    """The router is small, and loaded while the kernel before still runs."""
    out = x.new_empty(1, weight.shape[0], dtype=torch.float32)
    programs, shape = _shape_of(Matrix(weight))
    _dense[(programs,)](
        x.contiguous(), norm_weight, eps, weight, None, bias, out, 1.0, weight.shape[0], False, False, **shape
    )
    return out


def token_experts(
    x: Tensor,
    experts: Experts,
    weights: Tensor,
    ids: Tensor,
    norm_weight: Tensor | None = None,
    eps: float = 0.0,
    residual: Tensor | None = None,
) -> Tensor:
    """Two launches. The second sums over the token's experts itself, and loads its weights while the first runs."""
    (count, hidden, _), width, choices, gate = (
        experts.down.values.shape,
        experts.down.columns,
        ids.shape[1],
        experts.gate,
    )
    inner, out = x.new_empty(choices, width), x.new_empty(1, hidden) if residual is None else residual
    ids, padded = ids.contiguous(), power_of_two(choices)
    programs, shape = _shape_of(experts.up)
    _experts_up[(programs, choices)](
        x.contiguous(), norm_weight, eps, _values(experts.up), experts.up.scales, experts.up_bias, ids, inner,
        gate.alpha, gate.limit, gate.shift, count, width, **shape,
    )  # fmt: skip
    programs, shape = _shape_of(experts.down, padded)
    _experts_down[(programs,)](
        inner, _values(experts.down), experts.down.scales, experts.down_bias, weights, ids, out,
        residual is not None, choices, padded, count, hidden, **shape,
    )  # fmt: skip
    return out
