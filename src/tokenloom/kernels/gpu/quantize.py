"""Quantisation of activations to 8 bits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.gpu.epilogue import silu_gate
from tokenloom.kernels.gpu.fp8 import to_fp8
from tokenloom.kernels.gpu.launch import blocks, pdl_kwargs, power_of_two, wait_for_inputs
from tokenloom.kernels.matrix import LEAST_ABSMAX, Format

_LEAST_ABSMAX = tl.constexpr(LEAST_ABSMAX)
_TO_WHOLE = tl.constexpr(1.5 * 2.0**23)  # adding this to a float32 leaves no fraction


@triton.jit
def quantize_blocks(x: tl.tensor, FORMAT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The int8 or e4m3 values of x [blocks, width], and each block's scale."""
    absmax = tl.maximum(tl.max(tl.abs(x), 1), _LEAST_ABSMAX)
    if FORMAT == "int8":
        scale = tl.div_rn(absmax, 127.0)
        values = (tl.div_rn(x, scale[:, None]) + _TO_WHOLE - _TO_WHOLE).to(tl.int8)
    else:
        scale = tl.div_rn(absmax, 448.0)
        values = to_fp8(x * tl.div_rn(1.0, scale)[:, None])
    return values, scale


@triton.jit
def _quantize_rows(
    x: tl.tensor, out: tl.tensor, scales: tl.tensor, FORMAT: tl.constexpr, GATED: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, PADDED: tl.constexpr, BLOCKS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    PROGRAMS_A_ROW: tl.constexpr = (WIDTH + BLOCK * BLOCKS - 1) // (BLOCK * BLOCKS)
    row = (tl.program_id(0) // PROGRAMS_A_ROW).to(tl.int64)
    block = tl.program_id(0) % PROGRAMS_A_ROW * BLOCKS + tl.arange(0, BLOCKS)
    within = tl.arange(0, PADDED)[None, :]
    columns = block[:, None] * BLOCK + within
    inside = (within < BLOCK) & (columns < WIDTH)
    x += row * (2 * WIDTH if GATED else WIDTH) + columns
    wait_for_inputs(PDL)
    y = tl.load(x, inside, 0.0).to(tl.float32)
    if GATED:
        y = silu_gate(y, tl.load(x + WIDTH, inside, 0.0).to(tl.float32))
    values, scale = quantize_blocks(y, FORMAT)
    tl.store(out + row * WIDTH + columns, values, inside)
    tl.store(scales + row * tl.cdiv(WIDTH, BLOCK) + block, scale, block * BLOCK < WIDTH)


def quantize_rows(x: Tensor, format: Format, gated: bool = False) -> tuple[Tensor, Tensor]:
    """A program holds whole blocks in registers, so x is read once. If `gated`, `silu_and_mul` comes first."""
    tokens, width = x.shape[0], x.shape[1] // 2 if gated else x.shape[1]
    block = format.block_columns or width
    padded = power_of_two(block)
    together = max(1, min(2048 // padded, power_of_two(blocks(width, block))))
    out = x.new_empty(tokens, width, dtype=format.dtype)
    scales = x.new_empty(format.scales_shape(tokens, width), dtype=torch.float32)
    _quantize_rows[(tokens * blocks(width, block * together),)](
        x.contiguous(), out, scales, FORMAT=format.kind, GATED=gated, WIDTH=width, BLOCK=block, PADDED=padded,
        BLOCKS=together, num_warps=min(16, max(1, padded * together // 512)), **pdl_kwargs(x.device),
    )  # fmt: skip
    return out, scales
