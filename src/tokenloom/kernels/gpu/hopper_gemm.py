"""The GEMM for Hopper, in Gluon: fp8 (W8A8) and MXFP4, dense, or in groups by expert.

A program stays on its SM and works through a run of steps, where a step is one tile's next 128 columns. Its
warps are specialised: one loads weights by TMA, one loads activations, and two warpgroups multiply half of the rows
each, so that one scales or dequantises while the other has the tensor cores. A ring of stages joins them.

With few tiles the steps are dealt out evenly, whatever the shape (stream-K). A program that begins inside a tile hands
its partial sum to the one that began the tile, which waits for it.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from tokenloom.kernels.gpu import hopper_fp4
from tokenloom.kernels.gpu.epilogue import apply_gate, gate_constants, store_result
from tokenloom.kernels.gpu.formats import format_constants, kernel_values
from tokenloom.kernels.gpu.gluon_compat import async_load, barrier, tma_load
from tokenloom.kernels.gpu.groups import Groups, sort_inputs
from tokenloom.kernels.gpu.launch import blocks, card_of
from tokenloom.kernels.gpu.quantize import quantize_rows
from tokenloom.kernels.gpu.split_k import add_partials, arrival_counters
from tokenloom.kernels.matrix import MXFP4, Format, Matrix
from tokenloom.kernels.ops.activation import SILU, Gate
from tokenloom.kernels.tiles.hopper_gemm import STEP_COLUMNS, HopperTile, registers

_LOADER_REGISTERS = gl.constexpr(40)


class _Run(NamedTuple):
    """A program's steps, numbered through all tiles. After a tile it skips those of the other programs, if any."""

    start: gl.tensor
    end: gl.tensor
    skip: gl.tensor
    length: gl.tensor
    tile_steps: gl.tensor
    row_tiles: gl.tensor
    tokens: gl.tensor
    token_tiles: gl.tensor  # see `sort_inputs`; None if dense


class _Ring(NamedTuple):
    weights: gl.shared_memory_descriptor  # two for each stage: one for each warpgroup
    inputs: gl.shared_memory_descriptor
    input_scales: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


class _Operands(NamedTuple):
    """What is read and written without TMA."""

    x_scales: gl.tensor
    scales: gl.tensor
    bias: gl.tensor
    out: gl.tensor
    order: gl.tensor
    partials: gl.tensor
    arrivals: gl.tensor
    pairs_a_row: gl.tensor
    width: gl.tensor
    depth: gl.tensor
    multiplier: gl.tensor
    adds: gl.tensor


@gluon.jit
def _locate(run: _Run, position: gl.tensor, TOKENS: gl.constexpr) -> tuple[gl.tensor, ...]:
    """The tile at this step: its group, its first pair and the group's end, its row tile, and our steps of it."""
    tile, first_step = position // run.tile_steps, position % run.tile_steps
    end_step = gl.minimum(run.tile_steps, first_step + run.end - position)
    token_tile = tile // run.row_tiles
    if run.token_tiles is None:
        group, first, end = gl.to_tensor(0), token_tile * TOKENS, run.tokens
    else:
        entry = run.token_tiles + 4 * token_tile
        group, first, end = gl.load(entry), gl.load(entry + 1), gl.load(entry + 2)
    return group, first, end, tile % run.row_tiles, first_step, end_step


@gluon.jit
def _advance(stage: gl.tensor, phase: gl.tensor, STAGES: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    wraps = stage == STAGES - 1
    return gl.where(wraps, 0, stage + 1), gl.where(wraps, phase ^ 1, phase)


@gluon.jit
def _source_rows(operands: _Operands, pairs: gl.tensor, end: gl.tensor) -> gl.tensor:
    """The rows of the unsorted activations."""
    rows = gl.minimum(pairs, end - 1)
    if operands.order is not None:
        rows = gl.load(operands.order + rows) // operands.pairs_a_row
    return rows


@gluon.jit
def _load_weights(values: tma.tensor_descriptor, width: gl.tensor, run: _Run, ring: _Ring, GATED: gl.constexpr) -> None:
    """For a dense matrix this does not wait for the kernel before."""
    BANDS: gl.constexpr = values.block_type.shape[0]
    position, stage, phase = run.start, gl.to_tensor(0), gl.to_tensor(1)
    while position < run.end:
        group, _, _, row_tile, first_step, end_step = _locate(run, position, ring.inputs.shape[1])
        band = group * ((2 * width if GATED else width) // (8 if GATED else 16)) + row_tile * 2 * BANDS
        for step in range(first_step, end_step):
            mbarrier.wait(ring.empty.index(stage), phase)
            mbarrier.expect(ring.full.index(stage), 2 * values.block_type.nbytes)
            for half in gl.static_range(2):
                at = [band + half * BANDS, 0, 0, step * values.block_type.shape[3]]
                tma_load(values, at, ring.full.index(stage), ring.weights.index(2 * stage + half))
            stage, phase = _advance(stage, phase, ring.full.shape[0])
        position += end_step - first_step + run.skip


@gluon.jit
def _load_inputs(x: tma.tensor_descriptor, operands: _Operands, run: _Run, ring: _Ring, SCALED: gl.constexpr) -> None:
    TOKENS: gl.constexpr = x.block_type.shape[0]
    tl.extra.cuda.gdc_wait()
    position, stage, phase = run.start, gl.to_tensor(0), gl.to_tensor(1)
    while position < run.end:
        _, first, end, _, first_step, end_step = _locate(run, position, TOKENS)
        if SCALED:
            pairs = first + gl.arange(0, TOKENS, gl.BlockedLayout([1], [32], [1], [0]))
            scales = operands.x_scales + _source_rows(operands, pairs, end) * run.tile_steps
        for step in range(first_step, end_step):
            full = ring.full.index(stage)
            mbarrier.wait(ring.empty.index(stage), phase)
            mbarrier.expect(full, x.block_type.nbytes)
            tma_load(x, [first, step * x.block_type.shape[1]], full, ring.inputs.index(stage))
            if SCALED:
                async_load(ring.input_scales.index(stage), scales + step)
                async_copy.mbarrier_arrive(full, increment_count=False)
            stage, phase = _advance(stage, phase, ring.full.shape[0])
        position += end_step - first_step + run.skip


@gluon.jit
def _weight_rows(
    output: gl.tensor, width: gl.tensor, ROWS: gl.constexpr, GATED: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.tensor:
    """[ROWS, 1]: which rows of its matrix a warpgroup has. Those past the end count as the last one."""
    index = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    if GATED:
        return gl.minimum(output + index // 16 * 8 + index % 8, width - 1) + index // 8 % 2 * width
    else:
        return gl.minimum(output + index, width - 1)


@gluon.jit
def _multiply(
    operands: _Operands, run: _Run, ring: _Ring, HALF: gl.constexpr,
    FORMAT: gl.constexpr, BLOCK_ROWS: gl.constexpr, BLOCK_COLUMNS: gl.constexpr,
    GATE: gl.constexpr, ALPHA: gl.constexpr, LIMIT: gl.constexpr, SHIFT: gl.constexpr,
) -> None:  # fmt: skip
    """One warpgroup's half of each tile's rows."""
    GATED: gl.constexpr = GATE is not None
    ROWS: gl.constexpr = 16 * ring.weights.shape[1]
    TOKENS: gl.constexpr = ring.inputs.shape[1]
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, TOKENS, 32 if FORMAT == "fp8" else 16])
    WORDS: gl.constexpr = hopper_fp4.words_layout(ROWS)
    BLOCKS_A_STEP: gl.constexpr = 0 if BLOCK_COLUMNS is None else 128 // BLOCK_COLUMNS
    width = operands.width
    height = 2 * width if GATED else width
    position, stage, phase = run.start, gl.to_tensor(0), gl.to_tensor(0)
    while position < run.end:
        group, first, end, row_tile, first_step, end_step = _locate(run, position, TOKENS)
        output = (2 * row_tile + HALF) * (ROWS // 2 if GATED else ROWS)
        rows = _weight_rows(output, width, ROWS, GATED, SUMS)
        across = 1 if BLOCK_COLUMNS is None else gl.cdiv(operands.depth, BLOCK_COLUMNS)
        scales = operands.scales + group.to(gl.int64) * gl.cdiv(height, BLOCK_ROWS) * across
        if FORMAT == "mxfp4":
            at = _weight_rows(output, width, ROWS, GATED, WORDS) * across
            block = gl.arange(0, 16, gl.SliceLayout(0, WORDS))[None, :] // 4
        else:
            at, block = rows // BLOCK_ROWS * across, 0
        scale = gl.load(scales + (at + gl.minimum(first_step * BLOCKS_A_STEP + block, across - 1)))

        y = gl.zeros([ROWS, TOKENS], gl.float32, SUMS)
        for step in range(first_step, end_step):
            if BLOCK_COLUMNS is not None:
                next_scale = gl.load(scales + (at + gl.minimum((step + 1) * BLOCKS_A_STEP + block, across - 1)))
            mbarrier.wait(ring.full.index(stage), phase)
            weights = ring.weights.index(2 * stage + HALF).reshape([ROWS, ring.weights.shape[4]])
            inputs = ring.inputs.index(stage).permute((1, 0))
            if FORMAT == "fp8":  # the tensor cores keep only some 14 bits of a running sum, so each step starts anew
                pending = hopper.warpgroup_mma(weights, inputs, gl.zeros_like(y), use_acc=False, is_async=True)
                factor = scale
                if BLOCK_COLUMNS is not None:
                    factor = scale * ring.input_scales.index(stage).load(gl.SliceLayout(0, SUMS))[None, :]
                product = hopper.warpgroup_mma_wait(0, deps=[pending])
                mbarrier.arrive(ring.empty.index(stage))
                y += product * factor
            else:
                operand = hopper_fp4.dequantize(weights.load(WORDS), scale, gl.DotOperandLayout(0, SUMS, 2))
                y = hopper.warpgroup_mma_wait(0, deps=[hopper.warpgroup_mma(operand, inputs, y, is_async=True)])
                mbarrier.arrive(ring.empty.index(stage))
            if BLOCK_COLUMNS is not None:
                scale = next_scale
            stage, phase = _advance(stage, phase, ring.full.shape[0])

        tl.extra.cuda.gdc_wait()
        pairs = first + gl.arange(0, TOKENS, gl.SliceLayout(0, SUMS))
        if FORMAT == "mxfp4":
            y *= 2.0**hopper_fp4.HEADROOM
        elif BLOCK_COLUMNS is None:
            y *= gl.load(operands.x_scales + _source_rows(operands, pairs, end))[None, :]
        y = _join_parts(y, operands, run, position, first_step, end_step, HALF)
        if first_step == 0:
            if operands.bias is not None:
                y += gl.load(operands.bias + group * height + rows).to(gl.float32)
            if GATED:
                gate, up = gl.split(gl.permute(gl.reshape(y, (ROWS // 16, 2, 8, TOKENS)), (0, 2, 3, 1)))
                gated = gl.reshape(apply_gate(gate, up, GATE, ALPHA, LIMIT, SHIFT), (ROWS // 2, TOKENS))
                _store(gated, operands, output, first, end)
            else:
                _store(y, operands, output, first, end)
        position += end_step - first_step + run.skip


@gluon.jit
def _join_parts(
    y: gl.tensor, operands: _Operands, run: _Run, position: gl.tensor, first_step: gl.tensor, end_step: gl.tensor,
    HALF: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Hands on a tile's later part, or adds the later parts to its first. Those are their programs' first work."""
    if operands.partials is not None:
        SIZE: gl.constexpr = y.shape[0] * y.shape[1]
        at = gl.arange(0, y.shape[0], gl.SliceLayout(1, y.type.layout))[:, None] * y.shape[1]
        at += gl.arange(0, y.shape[1], gl.SliceLayout(0, y.type.layout))[None, :]
        own = operands.partials + (2 * gl.program_id(0) + HALF) * SIZE
        arrivals = operands.arrivals + 2 * ((position - first_step) // run.length) + HALF
        if first_step > 0:
            gl.store(own + at, y)
            barrier()
            gl.atomic_add(arrivals, 1, sem="release")
        elif end_step < run.tile_steps:
            parts = gl.cdiv(run.tile_steps - end_step, run.length)
            while gl.atomic_cas(arrivals, parts, 0, sem="acquire") != parts:
                pass
            y = add_partials(y, own + 2 * SIZE, at, parts, 2 * SIZE, AT_ONCE=max(1, min(4, 64 * 128 // SIZE)))
    return y


@gluon.jit
def _store(y: gl.tensor, operands: _Operands, output: gl.tensor, first: gl.tensor, end: gl.tensor) -> None:
    """y [outputs, tokens] goes to its pairs' rows."""
    LANES: gl.constexpr = y.shape[0] // 8
    BY_TOKEN: gl.constexpr = gl.BlockedLayout([8, 1], [LANES, 32 // LANES], [1, 4], [0, 1])
    columns = output + gl.arange(0, y.shape[0], gl.SliceLayout(1, BY_TOKEN))[:, None]
    pairs = first + gl.arange(0, y.shape[1], gl.SliceLayout(0, BY_TOKEN))[None, :]
    targets = pairs if operands.order is None else gl.load(operands.order + pairs, pairs < end, 0)
    rounded = gl.convert_layout(y.to(operands.out.dtype.element_ty), BY_TOKEN).to(gl.float32)
    pointers = operands.out + targets.to(gl.int64) * operands.width + columns
    store_result(pointers, rounded, (pairs < end) & (columns < operands.width), operands.multiplier, operands.adds)


@gluon.jit(do_not_specialize=["tokens", "pairs_a_row", "adds"])
def _hopper_gemm(
    x: tma.tensor_descriptor, values: tma.tensor_descriptor, x_scales: gl.tensor, scales: gl.tensor, bias: gl.tensor,
    out: gl.tensor, order: gl.tensor, token_tiles: gl.tensor, partials: gl.tensor, arrivals: gl.tensor,
    tokens: gl.tensor, pairs_a_row: gl.tensor, width: gl.tensor, depth: gl.tensor, multiplier: gl.tensor,
    adds: gl.tensor,
    FORMAT: gl.constexpr, BLOCK_ROWS: gl.constexpr, BLOCK_COLUMNS: gl.constexpr,
    GATE: gl.constexpr, ALPHA: gl.constexpr, LIMIT: gl.constexpr, SHIFT: gl.constexpr,
    STAGES: gl.constexpr, REGISTERS: gl.constexpr,
) -> None:  # fmt: skip
    TOKENS: gl.constexpr = x.block_type.shape[0]
    GATED: gl.constexpr = GATE is not None
    SCALED: gl.constexpr = FORMAT == "fp8" and BLOCK_COLUMNS is not None  # the inputs have scales for each step
    BOX: gl.constexpr = values.block_type.shape
    tl.extra.cuda.gdc_launch_dependents()
    ring = _Ring(
        gl.allocate_shared_memory(values.dtype, [2 * STAGES, BOX[0], 2, 8, BOX[3]], values.layout),
        gl.allocate_shared_memory(x.dtype, [STAGES, TOKENS, x.block_type.shape[1]], x.layout),
        gl.allocate_shared_memory(gl.float32, [STAGES, TOKENS], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
    )
    for stage in gl.static_range(STAGES):
        mbarrier.init(ring.full.index(stage), count=2 + 32 if SCALED else 2)  # each lane, for its scales
        mbarrier.init(ring.empty.index(stage), count=2)
    hopper.fence_async_shared()

    tile_steps, row_tiles = gl.cdiv(depth, x.block_type.shape[1]), gl.cdiv(width, BOX[0] * (16 if GATED else 32))
    if token_tiles is None:
        steps = gl.cdiv(tokens, TOKENS) * row_tiles * tile_steps
    else:
        tl.extra.cuda.gdc_wait()
        steps = gl.load(token_tiles + 3) * row_tiles * tile_steps
    program, programs = gl.program_id(0), gl.num_programs(0)
    if partials is None:
        length, end, skip = tile_steps, steps, (programs - 1) * tile_steps
    else:
        length = gl.cdiv(steps, programs)
        end, skip = gl.minimum((program + 1) * length, steps), gl.to_tensor(0)
    run = _Run(program * length, end, skip, length, tile_steps, row_tiles, tokens, token_tiles)
    operands = _Operands(
        x_scales, scales, bias, out, order, partials, arrivals, pairs_a_row, width, depth, multiplier, adds
    )
    gl.warp_specialize(
        [
            (_multiply, (operands, run, ring, 0, FORMAT, BLOCK_ROWS, BLOCK_COLUMNS, GATE, ALPHA, LIMIT, SHIFT)),
            (_multiply, (operands, run, ring, 1, FORMAT, BLOCK_ROWS, BLOCK_COLUMNS, GATE, ALPHA, LIMIT, SHIFT)),
            (_load_weights, (values, width, run, ring, GATED)),
            (_load_inputs, (x, operands, run, ring, SCALED)),
        ],
        [4, 1, 1],
        [REGISTERS, _LOADER_REGISTERS, _LOADER_REGISTERS],
    )
    tl.extra.cuda.gdc_wait()  # also with no steps: the next kernel must not overtake the one before


def _weights_descriptor(weight: Matrix, rows: int, gated: bool) -> TensorDescriptor:
    """The rows as [bands, 2, 8]. Gated, a band is eight rows of the gate and their eight of up, which then meet in one
    thread's accumulators. Otherwise it is sixteen rows."""
    values = kernel_values(weight)
    (height, depth), size = values.shape[-2:], values.element_size()
    band, apart = (8, height // 2) if gated else (16, 8)
    bands = (values.numel() // depth - apart - 8) // band + 1
    step_bytes = 64 if weight.format == MXFP4 else 128
    return TensorDescriptor(
        values,
        [bands, 2, 8, depth],
        [band * depth, apart * depth, depth, 1],
        [rows // 16, 2, 8, step_bytes // size],
        gl.NVMMASharedLayout(step_bytes, 8 * size, rank=4),
    )


def _launch(
    x: Matrix,
    weight: Matrix,
    bias: Tensor | None,
    out: Tensor,
    tile: HopperTile,
    gate: Gate | None = None,
    groups: Groups | None = None,
    multiplier: float = 1.0,
    adds: bool = False,
) -> Tensor:
    (tokens, width), depth = out.shape, weight.columns
    inputs, token_tiles = x.values.contiguous(), None
    programs = card_of(out.device).multiprocessors * tile.residents
    if groups:
        inputs, token_tiles = sort_inputs(inputs, groups, tile.tokens, for_fp4=weight.format == MXFP4)
    else:
        tiles = blocks(tokens, tile.tokens) * blocks(width, tile.rows // 2 if gate else tile.rows)
        programs = min(programs, tiles * tile.splits)
    partials, arrivals = None, None
    if tile.splits > 1:
        partials = out.new_empty(programs * tile.rows * tile.tokens, dtype=torch.float32)
        arrivals = arrival_counters(out.device, weight.values.data_ptr())
    own = registers(weight.format, tile)
    inputs_layout = gl.NVMMASharedLayout(128, 8 * inputs.element_size())
    _hopper_gemm[(programs,)](
        TensorDescriptor.from_tensor(inputs, [tile.tokens, STEP_COLUMNS], inputs_layout),
        _weights_descriptor(weight, tile.rows // 2, gate is not None),
        None if x.scales is None else x.scales.contiguous(), weight.scales, bias, out,
        groups.order if groups else None, token_tiles, partials, arrivals,
        tokens, tokens // x.values.shape[0], width, depth, multiplier, int(adds),
        STAGES=tile.stages, REGISTERS=own, **format_constants(weight.format), **gate_constants(gate),
        num_warps=4, maxnreg=blocks(2 * own + _LOADER_REGISTERS.value, 3 * 8) * 8, launch_pdl=True,
    )  # fmt: skip
    return out


def scaled_linear(
    x: Matrix,
    weight: Matrix,
    bias: Tensor | None,
    dtype: torch.dtype,
    gated: bool = False,
    multiplier: float = 1.0,
    residual: Tensor | None = None,
    *,
    tile: HopperTile,
) -> Tensor:
    shape = x.values.shape[0], weight.values.shape[0] // (2 if gated else 1)
    out = x.values.new_empty(shape, dtype=dtype) if residual is None else residual
    return _launch(x, weight, bias, out, tile, SILU if gated else None, None, multiplier, residual is not None)


def scaled_gate_up(
    x: Matrix, weight: Matrix, bias: Tensor | None, dtype: torch.dtype, format: Format, *, tile: HopperTile
) -> Matrix:
    return Matrix(*quantize_rows(scaled_linear(x, weight, bias, dtype, gated=True, tile=tile), format), format)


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
    tile: HopperTile,
) -> Tensor:
    out = x.values.new_empty(order.shape[0], weight.values.shape[1] // (2 if gate else 1), dtype=dtype)
    return _launch(x, weight, bias, out, tile, gate, Groups(order, group_sizes, running_totals))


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
    tile: HopperTile,
) -> Matrix:
    gated = grouped_linear(x, weight, bias, order, group_sizes, dtype, gate, tile=tile)
    return Matrix(*quantize_rows(gated, format), format)
