"""GEMM: several tokens times weights of any format, on the tensor cores; dense, or in groups by expert.

The weights are the matrix instruction's tall operand, so a few tokens waste little of it. Sizes are arguments, not
constants: one compiled kernel serves every matrix that takes the same tile.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.gpu.epilogue import gate_bands, gate_constants, store_result
from tokenloom.kernels.gpu.formats import (
    dequantize_fp4,
    format_constants,
    kernel_scales,
    kernel_values,
    load_columns,
    upcast,
)
from tokenloom.kernels.gpu.four_bits import gain_of, is_in_blocks, load_weights
from tokenloom.kernels.gpu.groups import Groups, find_group
from tokenloom.kernels.gpu.launch import blocks, card_of, pdl_kwargs, power_of_two, prefetch_to_l2, wait_for_inputs
from tokenloom.kernels.gpu.pairs import opaque
from tokenloom.kernels.gpu.quantize import quantize_blocks, quantize_rows
from tokenloom.kernels.gpu.split_k import add_partials, arrival_counters
from tokenloom.kernels.matrix import Format, Matrix
from tokenloom.kernels.ops.activation import SILU, Gate
from tokenloom.kernels.tiles.gemm import COUNTERS, GemmTile

_BAND = tl.constexpr(8)  # tiles of tokens that pass over the same weights together, for L2
_PREFETCHED_BYTES = 8 * 2**20  # of the weight, into L2, while the kernel before still runs
_FP8_RUN = 128  # columns that the tensor cores sum by themselves: they keep only some 14 bits of an fp8 sum


@triton.jit
def _block_scales(rows: tl.tensor, start: tl.tensor, depth: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    return tl.load(rows + tl.minimum(start, depth - 1) // BLOCK)


@triton.jit
def _accumulate(
    y: tl.tensor, x: tl.tensor, is_token: tl.tensor, x_scales: tl.tensor,
    values: tl.tensor, scales: tl.tensor, zeros: tl.tensor, is_row: tl.tensor,
    start: tl.tensor, height: tl.tensor, depth: tl.tensor, stride: tl.tensor,
    FORMAT: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, X_BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr, EVEN: tl.constexpr, EVICT: tl.constexpr, WARPS: tl.constexpr, WGMMA: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """y [rows, tokens] plus the product over the columns from `start`, which lie in one block of 8-bit scales."""
    columns = start + tl.arange(0, COLUMNS)[None, :]
    inside = is_token[:, None] if EVEN else is_token[:, None] & (columns < depth)
    inputs = tl.trans(tl.load(x[:, None] + columns, inside, 0.0))
    if is_in_blocks(FORMAT):
        tile = load_weights(
            values, scales, zeros, is_row, start, height, depth,
            FORMAT, BLOCK_COLUMNS, inputs.dtype, COLUMNS, EVEN, EVICT, WARPS,
        )  # fmt: skip
        y = tl.dot(tile, inputs, y, input_precision="ieee")
        if WGMMA:  # reading the sums waits for it; else the next tile may be written to registers that it still reads
            y = opaque(y)
    elif FORMAT == "mxfp4":
        words = load_columns(values, start // 8, 1, depth // 8, COLUMNS // 8, EVEN, EVICT)
        exponents = load_columns(scales, start // 32, 1, depth // 32, COLUMNS // 32, EVEN, "")
        tile = dequantize_fp4(tl.reshape(words, (y.shape[0], COLUMNS // 32, 4)), exponents[:, :, None], inputs.dtype)
        if y.shape[1] < 64:
            y = tl.dot(tile, inputs, y, input_precision="ieee")
        else:  # as wgmma's first operand, the tile would be in registers, and Triton 3.6 then gave NaN at times
            y = tl.trans(tl.dot(tl.trans(inputs), tl.trans(tile), tl.trans(y), input_precision="ieee"))
    else:
        tile = load_columns(values, start, stride, depth, COLUMNS, EVEN, EVICT)
        if x_scales is None:
            tile = upcast(tile, FORMAT, inputs.dtype)
        if zeros is not None:  # 16-bit floats hold the differences exactly
            zero = tl.load(zeros) if BLOCK_COLUMNS is None else _block_scales(zeros, start, depth, BLOCK_COLUMNS)
            tile -= zero.to(inputs.dtype)[:, None]
        if BLOCK_COLUMNS is not None or X_BLOCK is not None:
            scale = 1.0 if BLOCK_COLUMNS is None else _block_scales(scales, start, depth, BLOCK_COLUMNS)[:, None]
            if X_BLOCK is not None:
                scale *= _block_scales(x_scales, start, depth, X_BLOCK)[None, :]
            y += tl.dot(tile, inputs, input_precision="ieee") * scale
        elif FORMAT == "fp8" and x_scales is not None:
            y += tl.dot(tile, inputs)
        else:
            y = tl.dot(tile, inputs, y, input_precision="ieee", out_dtype=y.dtype)
            if WGMMA and zeros is not None:
                y = opaque(y)
    return y


@triton.jit(do_not_specialize=["tokens", "groups", "pairs_a_row", "splits", "prefetched", "adds"])
def _gemm(
    x: tl.tensor, x_scales: tl.tensor,
    values: tl.tensor, scales: tl.tensor, zeros: tl.tensor, tensor_scales: tl.tensor, bias: tl.tensor,
    out: tl.tensor, out_scales: tl.tensor, partials: tl.tensor, arrivals: tl.tensor,
    order: tl.tensor, group_sizes: tl.tensor, groups: tl.tensor, pairs_a_row: tl.tensor,
    tokens: tl.tensor, width: tl.tensor, depth: tl.tensor,
    group_stride: tl.tensor, row_stride: tl.tensor, stride: tl.tensor,
    splits: tl.tensor, prefetched: tl.tensor, multiplier: tl.tensor, adds: tl.tensor,
    FORMAT: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, X_BLOCK: tl.constexpr,
    GATE: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr, SHIFT: tl.constexpr,
    PADDED_GROUPS: tl.constexpr, TOTALS: tl.constexpr, DEPTH_UNIT: tl.constexpr, EVEN: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, CHUNK: tl.constexpr,
    WARPS: tl.constexpr, STAGES: tl.constexpr, WGMMA: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    GATED: tl.constexpr = GATE is not None
    HALVES: tl.constexpr = 2 if GATED else 1
    OUTPUTS: tl.constexpr = ROWS // HALVES
    PACKING: tl.constexpr = 8 if FORMAT == "mxfp4" or is_in_blocks(FORMAT) else 1
    ELEMENT_BYTES: tl.constexpr = values.dtype.element_ty.itemsize
    depth = depth // DEPTH_UNIT * DEPTH_UNIT  # tells the compiler how wide its loads may be
    tile, split = tl.program_id(0) // splits, tl.program_id(0) % splits
    row_tiles, steps = tl.cdiv(width, OUTPUTS), tl.cdiv(depth, COLUMNS)
    first_step, end_step = steps * split // splits, steps * (split + 1) // splits
    if order is None:
        first_tile, within = tile // (_BAND * row_tiles) * _BAND, tile % (_BAND * row_tiles)
        band = tl.minimum(tl.cdiv(tokens, TOKENS) - first_tile, _BAND)
        first, end, row_tile = (first_tile + within % band) * TOKENS, tokens, within // band
        group = tl.zeros([], tl.int64)
        if PDL and group_stride is None and DEPTH_UNIT // PACKING * ELEMENT_BYTES % 16 == 0:
            thread = tl.arange(0, max(ROWS, 32 * WARPS))
            row = row_tile * OUTPUTS + thread % OUTPUTS
            start = (row + thread // OUTPUTS * width).to(tl.int64) * depth + first_step * COLUMNS
            length = tl.minimum(prefetched, tl.minimum(end_step * COLUMNS, depth) - first_step * COLUMNS)
            wanted = (thread < ROWS) & (row < width) & (first == 0) & (length > 0)
            prefetch_to_l2(values + start // PACKING, length // PACKING * ELEMENT_BYTES, wanted)
        wait_for_inputs(PDL)
        targets = tl.minimum(first + tl.arange(0, TOKENS), end - 1)
        sources = targets.to(tl.int64)
    else:
        wait_for_inputs(PDL)
        group, first, end, _ = find_group(group_sizes, groups, tile // row_tiles, PADDED_GROUPS, TOTALS, TOKENS)
        if first >= end:
            return
        group, row_tile = group.to(tl.int64), tile % row_tiles
        targets = tl.load(order + tl.minimum(first + tl.arange(0, TOKENS), end - 1))
        sources = (targets // pairs_a_row).to(tl.int64)

    # Rows past the end repeat the last one, which spares their loads a mask. Tokens past the end are masked, or all
    # programs would ask one slice of L2 for the same line over and over.
    index, is_token = tl.arange(0, ROWS), first + tl.arange(0, TOKENS) < end
    if GATED:  # eight of the gate, then their eight of up: a thread's accumulators are eight rows apart
        outputs = row_tile * OUTPUTS + index // 16 * 8 + index % 8
        rows = tl.minimum(outputs, width - 1) + index // 8 % 2 * width
    else:
        outputs = row_tile * OUTPUTS + index
        rows = tl.minimum(outputs, width - 1)
    height = HALVES * width
    if group_stride is None:
        values += (group * height + rows) * (depth // PACKING)
    else:
        values += group * group_stride + rows.to(tl.int64) * row_stride
    if scales is not None:
        across = 1 if BLOCK_COLUMNS is None else tl.cdiv(depth, BLOCK_COLUMNS)
        if FORMAT == "int4":  # column-major, and masked, since only rows that follow each other make a wide load
            first_scales = group * height * across + (outputs + index // 8 % 2 * width if GATED else outputs)
        elif FORMAT == "nvfp4":
            first_scales = (group * height + rows) * (depth // 32)
        else:
            first_scales = (group * tl.cdiv(height, BLOCK_ROWS) + rows // BLOCK_ROWS) * across
        scales += first_scales
        if zeros is not None:
            zeros += first_scales
    if X_BLOCK is not None:
        # The scan adds nothing. It keeps Triton from loading these scales in the accumulators' layout, where every
        # thread would hold the addresses of a quarter of them.
        x_scales += (sources + tl.cumsum(tl.zeros([TOKENS], tl.int32), 0)) * tl.cdiv(depth, X_BLOCK)
    elif x_scales is not None:
        x_scales += sources
    x += sources * depth
    # Asked for now, these are there when the loop ends. Those of many tokens would take too many registers.
    if scales is not None and BLOCK_COLUMNS is None:
        row_scales = tl.load(scales)
    if tensor_scales is not None:
        row_scales = tl.load(tensor_scales + group * height + rows)
    if x_scales is not None and X_BLOCK is None and TOKENS <= 32:
        token_scales = tl.load(x_scales)

    IS_EXACT: tl.constexpr = FORMAT == "int8" and x_scales is not None and BLOCK_COLUMNS is None and X_BLOCK is None
    # With few tokens each weight is read once, and must not push x out of the caches.
    EVICT: tl.constexpr = "evict_first" if TOKENS <= 32 else ""
    y = tl.zeros([ROWS, TOKENS], tl.int32 if IS_EXACT else tl.float32)
    for step in tl.range(first_step, end_step, num_stages=STAGES):
        for chunk in tl.static_range(0, COLUMNS, CHUNK):
            y = _accumulate(
                y, x, is_token, x_scales, values, scales, zeros, outputs < width,
                step * COLUMNS + chunk, height, depth, stride,
                FORMAT, BLOCK_COLUMNS, X_BLOCK, CHUNK, EVEN, EVICT, WARPS, WGMMA,
            )  # fmt: skip
    y = y.to(tl.float32)
    if is_in_blocks(FORMAT):
        y *= gain_of(FORMAT, x.dtype.element_ty)
    if tensor_scales is not None or (scales is not None and BLOCK_COLUMNS is None):
        y *= row_scales[:, None]
    if x_scales is not None and X_BLOCK is None:
        y *= (token_scales if TOKENS <= 32 else tl.load(x_scales))[None, :]

    if partials is not None and splits > 1:  # split-K: the last of a tile's programs to arrive adds up their sums
        SIZE: tl.constexpr = ROWS * TOKENS
        sums, at = partials + tile * splits * SIZE, index[:, None] * TOKENS + tl.arange(0, TOKENS)[None, :]
        tl.store(sums + split * SIZE + at, y)
        tl.debug_barrier()
        if tl.atomic_add(arrivals + tile, 1) < splits - 1:
            return
        tl.store(arrivals + tile, 0)
        y = add_partials(tl.zeros_like(y), sums, at, splits, SIZE, AT_ONCE=max(1, min(4, 64 * 32 * WARPS // SIZE)))

    if bias is not None:
        y += tl.load(bias + group * height + rows).to(tl.float32)[:, None]
    if GATED:
        y = gate_bands(y, GATE, ALPHA, LIMIT, SHIFT)
    columns = row_tile * OUTPUTS + tl.arange(0, OUTPUTS)[None, :]
    out += targets.to(tl.int64)[:, None] * width + columns
    inside = is_token[:, None] & (columns < width)
    if out_scales is None:
        store_result(out, tl.trans(y), inside, multiplier, adds)
    else:
        quantized, scale = quantize_blocks(tl.trans(y), FORMAT)
        tl.store(out, quantized, inside)
        tl.store(out_scales + targets.to(tl.int64) * row_tiles + row_tile, scale, is_token)


def _launch(
    x: Matrix,
    weight: Matrix,
    bias: Tensor | None,
    out: Matrix,
    tile: GemmTile,
    gate: Gate | None = None,
    groups: Groups | None = None,
    multiplier: float = 1.0,
    adds: bool = False,
) -> None:
    (tokens, width), depth, device = out.values.shape, weight.columns, out.values.device
    values = weight.values if x.format else kernel_values(weight)
    token_tiles = groups.most_tiles(tile.tokens) if groups else blocks(tokens, tile.tokens)
    tiles = token_tiles * blocks(width, tile.rows // 2 if gate else tile.rows)
    splits, partials, arrivals = 1, None, None
    if not groups and tile.can_split:
        splits = tile.splits if tiles <= COUNTERS else 1
        partials = values.new_empty(tiles * splits * tile.rows * tile.tokens if splits > 1 else 4, dtype=torch.float32)
        arrivals = arrival_counters(device, values.data_ptr())
    prefetched = _PREFETCHED_BYTES * depth // (values.nbytes * splits) // 128 * 128
    strides = (None, None, 1) if values.is_contiguous() else (values.stride(0), *values.stride()[-2:])
    x_block = x.format.block_columns if x.format else None
    weight_block = weight.format.block_columns if weight.format and weight.format.values_per_byte == 1 else None
    summed_at_once = _FP8_RUN if x.format and x.format.kind == "fp8" else 0
    in_blocks, wgmma = weight.format is not None and weight.format.in_blocks, card_of(device).generation == 9
    if in_blocks:
        summed_at_once = tile.dequantized_columns(wgmma)
    count = len(groups.sizes) if groups else 1
    _gemm[(tiles * splits,)](
        x.values.contiguous(), None if x.scales is None else x.scales.contiguous(), values, *kernel_scales(weight),
        bias, out.values, out.scales, partials, arrivals,
        groups.order if groups else None, groups.sizes if groups else None, count, tokens // x.values.shape[0],
        tokens, width, depth, *strides, splits, min(prefetched, depth), multiplier, int(adds),
        X_BLOCK=x_block, PADDED_GROUPS=power_of_two(count), TOTALS=bool(groups and groups.running_totals),
        DEPTH_UNIT=math.gcd(depth, 256 if in_blocks else 32), EVEN=depth % tile.columns == 0,
        TOKENS=tile.tokens, ROWS=tile.rows, COLUMNS=tile.columns,
        CHUNK=math.gcd(tile.columns, x_block or 0, weight_block or 0, summed_at_once),
        WARPS=tile.warps, STAGES=tile.stages, WGMMA=wgmma,
        **format_constants(weight.format), **gate_constants(gate),
        num_warps=tile.warps, num_stages=tile.stages, enable_fp_fusion=tile.fuses_arithmetic, **pdl_kwargs(device),
    )  # fmt: skip


def _gate_and_quantize(
    x: Matrix,
    weight: Matrix,
    bias: Tensor | None,
    dtype: torch.dtype,
    format: Format,
    tile: GemmTile,
    gate: Gate,
    groups: Groups | None = None,
) -> Matrix:
    """A tile whose outputs are one block quantises them itself. Any other needs a second launch."""
    shape = len(groups.order if groups else x.values), weight.values.shape[-2] // 2
    if format.block_columns == tile.rows // 2:
        scales = x.values.new_empty(format.scales_shape(*shape), dtype=torch.float32)
        out = Matrix(x.values.new_empty(shape, dtype=format.dtype), scales, format)
        _launch(x, weight, bias, out, tile, gate, groups)
        return out
    plain = x.values.new_empty(shape, dtype=dtype)
    _launch(x, weight, bias, Matrix(plain), tile, gate, groups)
    return Matrix(*quantize_rows(plain, format), format)


def scaled_linear(
    x: Matrix,
    weight: Matrix,
    bias: Tensor | None,
    dtype: torch.dtype,
    gated: bool = False,
    multiplier: float = 1.0,
    residual: Tensor | None = None,
    *,
    tile: GemmTile,
) -> Tensor:
    shape = x.values.shape[0], weight.values.shape[0] // (2 if gated else 1)
    out = x.values.new_empty(shape, dtype=dtype) if residual is None else residual
    _launch(x, weight, bias, Matrix(out), tile, SILU if gated else None, None, multiplier, residual is not None)
    return out


def scaled_gate_up(
    x: Matrix, weight: Matrix, bias: Tensor | None, dtype: torch.dtype, format: Format, *, tile: GemmTile
) -> Matrix:
    return _gate_and_quantize(x, weight, bias, dtype, format, tile, SILU)


def linear(
    x: Tensor,
    weight: Tensor | Matrix,
    bias: Tensor | None = None,
    norm_weight: None = None,
    eps: float = 0.0,
    gated: bool = False,
    multiplier: float = 1.0,
    residual: Tensor | None = None,
    *,
    tile: GemmTile,
) -> Tensor:
    """For the ops `linear` and `quantized_linear`."""
    matrix = weight if isinstance(weight, Matrix) else Matrix(weight)
    return scaled_linear(Matrix(x), matrix, bias, x.dtype, gated, multiplier, residual, tile=tile)


def router_logits(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, norm_weight: None = None, eps: float = 0.0, *, tile: GemmTile
) -> tuple[Tensor, Tensor]:
    return scaled_linear(Matrix(x), Matrix(weight), bias, torch.float32, tile=tile), x


def grouped_linear(
    x: Matrix,
    weight: Matrix,
    bias: Tensor | None,
    order: Tensor,
    group_sizes: Tensor,
    dtype: torch.dtype,
    gate: Gate | None = None,
    running_totals: bool = False,
    *,
    tile: GemmTile,
) -> Tensor:
    """Each program finds its own expert from the sizes, gathers its rows and scatters its results: nothing is copied
    into sorted order, and the host never learns the sizes."""
    out = x.values.new_empty(order.shape[0], weight.values.shape[1] // (2 if gate else 1), dtype=dtype)
    _launch(x, weight, bias, Matrix(out), tile, gate, Groups(order, group_sizes, running_totals))
    return out


def grouped_gate_up(
    x: Matrix,
    weight: Matrix,
    bias: Tensor | None,
    order: Tensor,
    group_sizes: Tensor,
    dtype: torch.dtype,
    gate: Gate,
    format: Format,
    *,
    tile: GemmTile,
) -> Matrix:
    return _gate_and_quantize(x, weight, bias, dtype, format, tile, gate, Groups(order, group_sizes))
