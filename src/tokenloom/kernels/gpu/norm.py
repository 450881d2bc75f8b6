"""RMS norm, with the residual add before or after it, or the quantisation after it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.gpu.launch import card_of, pdl_kwargs, power_of_two, wait_for_inputs
from tokenloom.kernels.gpu.quantize import quantize_blocks
from tokenloom.kernels.matrix import Format, Matrix


@triton.jit
def _add_rms_norm(
    x: tl.tensor, weight: tl.tensor, residual: tl.tensor, out: tl.tensor, eps: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ADDS_TO_OUT: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    gain = tl.load(weight + columns, inside).to(tl.float32)
    wait_for_inputs(PDL)
    row = tl.load(x + at, inside, 0.0).to(tl.float32)
    if residual is not None:
        row += tl.load(residual + at, inside, 0.0).to(tl.float32)
        tl.store(residual + at, row, inside)
    if ADDS_TO_OUT:
        before = tl.load(out + at, inside).to(tl.float32)
    normed = row * tl.rsqrt(tl.sum(row * row) / WIDTH + eps) * gain
    tl.store(out + at, before + normed if ADDS_TO_OUT else normed, inside)


def _launch(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None, out: Tensor, adds_to_out: bool) -> Tensor:
    """One program holds a whole row in registers, so each byte moves once."""
    tokens, width = x.shape
    block = power_of_two(width)
    _add_rms_norm[(tokens,)](
        x.contiguous(), weight, residual, out, eps, WIDTH=width, BLOCK=block, ADDS_TO_OUT=adds_to_out,
        num_warps=min(16, max(1, block // 512)), **pdl_kwargs(x.device),
    )  # fmt: skip
    return out


def add_rms_norm(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> Tensor:
    return _launch(x, weight, eps, residual, x.new_empty(x.shape), adds_to_out=False)


def rms_norm_add(x: Tensor, weight: Tensor, eps: float, residual: Tensor) -> Tensor:
    return _launch(x, weight, eps, None, residual, adds_to_out=True)


@triton.jit
def _rms_norm_quantize(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, scales: tl.tensor, eps: tl.tensor,
    FORMAT: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    token, block = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCKS)
    columns = block[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = columns < WIDTH
    gain = tl.load(weight + columns, inside, 0.0).to(tl.float32)
    wait_for_inputs(PDL)
    row = tl.load(x + token * WIDTH + columns, inside, 0.0).to(tl.float32)
    values, scale = quantize_blocks(row * gain, FORMAT)  # the norm's factor changes only the scales
    tl.store(out + token * WIDTH + columns, values, inside)
    scale *= tl.rsqrt(tl.sum(tl.sum(row * row, 1), 0) / WIDTH + eps)
    tl.store(scales + token * tl.cdiv(WIDTH, BLOCK) + block, scale, block * BLOCK < WIDTH)


def rms_norm_quantize(x: Tensor, weight: Tensor, eps: float, format: Format) -> Matrix:
    tokens, width = x.shape
    padded = power_of_two(width)
    block = min(padded, format.block_columns or padded)
    out = x.new_empty(tokens, width, dtype=format.dtype)
    scales = x.new_empty(format.scales_shape(tokens, width), dtype=torch.float32)
    # Few rows end sooner on many warps. Many rows are bound by instructions, of which each warp repeats some.
    per_warp = 512 if tokens <= card_of(x.device).multiprocessors else 2048 if padded > 4096 else 1024
    _rms_norm_quantize[(tokens,)](
        x.contiguous(), weight, out, scales, eps, FORMAT=format.kind, WIDTH=width, BLOCK=block, BLOCKS=padded // block,
        num_warps=min(16, max(1, padded // per_warp)), **pdl_kwargs(x.device),
    )  # fmt: skip
    return Matrix(out, scales, format)
