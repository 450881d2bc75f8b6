"""The ops that run on the kernel."""

import torch
from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from tokenloom.kernels.gpu.epilogue import gate_constants
from tokenloom.kernels.gpu.formats import format_constants, kernel_scales, kernel_values
from tokenloom.kernels.gpu.groups import Groups, sort_inputs
from tokenloom.kernels.gpu.hopper_gemm.kernel import LOADER_REGISTERS, hopper_gemm
from tokenloom.kernels.gpu.launch import blocks, card_of
from tokenloom.kernels.gpu.quantize import quantize_rows
from tokenloom.kernels.gpu.split_k import arrival_counters
from tokenloom.kernels.matrix import MXFP4, Format, Matrix
from tokenloom.kernels.ops.activation import SILU, Gate
from tokenloom.kernels.tiles.hopper_gemm import HopperTile, registers, steps_in_flight

_WIDEST_SWIZZLE = 128  # bytes


def _weights_descriptor(weight: Matrix, tile: HopperTile, gated: bool) -> TensorDescriptor:
    """The rows as [bands, 2, 8]. Gated, a band is eight rows of the gate and their eight of up, which then meet in one
    thread's accumulators. Otherwise it is sixteen rows."""
    values = kernel_values(weight)
    assert values.is_contiguous()
    (height, depth), size = values.shape[-2:], values.element_size()
    band, apart = (8, height // 2) if gated else (16, 8)
    bands = (values.numel() // depth - apart - 8) // band + 1
    step = tile.columns * depth // weight.columns
    return TensorDescriptor(
        values,
        [bands, 2, 8, depth],
        [band * depth, apart * depth, depth, 1],
        [tile.rows // tile.warpgroups // 16, 2, 8, step],
        gl.NVMMASharedLayout(min(_WIDEST_SWIZZLE, step * size), 8 * size, rank=4),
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
    # The loaders hand theirs over once the program runs. But no instruction may take more than a thread starts with.
    at_launch = own if tile.warpgroups == 1 else blocks(2 * own + LOADER_REGISTERS.value, 3 * 8) * 8
    inputs_layout = gl.NVMMASharedLayout(_WIDEST_SWIZZLE, 8 * inputs.element_size())
    hopper_gemm[(programs,)](
        TensorDescriptor.from_tensor(inputs, [tile.tokens, tile.columns], inputs_layout),
        _weights_descriptor(weight, tile, gate is not None),
        None if x.scales is None else x.scales.contiguous(), *kernel_scales(weight), bias, out,
        groups.order if groups else None, token_tiles, partials, arrivals,
        tokens, tokens // x.values.shape[0], width, depth, multiplier, int(adds), steps_in_flight(weight.format, tile),
        WARPGROUPS=tile.warpgroups, STAGES=tile.stages, REGISTERS=own,
        **format_constants(weight.format), **gate_constants(gate),
        num_warps=4, maxnreg=at_launch, enable_fp_fusion=tile.fuses_arithmetic, launch_pdl=True,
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
    tile: HopperTile,
) -> Tensor:
    """For the ops `linear` and `quantized_linear`."""
    matrix = weight if isinstance(weight, Matrix) else Matrix(weight)
    return scaled_linear(Matrix(x), matrix, bias, x.dtype, gated, multiplier, residual, tile=tile)


def router_logits(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    norm_weight: None = None,
    eps: float = 0.0,
    *,
    tile: HopperTile,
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
