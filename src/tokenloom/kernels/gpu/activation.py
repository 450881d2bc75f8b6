"""Gated activations."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.gpu.epilogue import apply_gate, gate_constants, silu_gate
from tokenloom.kernels.gpu.launch import blocks, pdl_kwargs, wait_for_inputs
from tokenloom.kernels.gpu.quantize import quantize_blocks
from tokenloom.kernels.ops.activation import FP8_GROUP, Gate, column_major_scales

_BLOCK = 2048


@triton.jit
def _row_and_columns(WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    per_row = tl.cdiv(WIDTH, BLOCK)
    return (tl.program_id(0) // per_row).to(tl.int64), tl.program_id(0) % per_row * BLOCK + tl.arange(0, BLOCK)


@triton.jit(do_not_specialize=["scales_stride"])
def _silu_and_mul(
    x: tl.tensor, out: tl.tensor, scales: tl.tensor, scales_stride: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, GROUP: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = _row_and_columns(WIDTH, BLOCK)
    inside = columns < WIDTH
    wait_for_inputs(PDL)
    gate = tl.load(x + row * 2 * WIDTH + columns, inside, 0.0).to(tl.float32)
    up = tl.load(x + row * 2 * WIDTH + WIDTH + columns, inside, 0.0).to(tl.float32)
    y = silu_gate(gate, up)
    if scales is not None:
        y, scale = quantize_blocks(tl.reshape(y, (BLOCK // GROUP, GROUP)), "fp8")
        y = tl.reshape(y, (BLOCK,))
        groups = tl.program_id(0) % tl.cdiv(WIDTH, BLOCK) * (BLOCK // GROUP) + tl.arange(0, BLOCK // GROUP)
        tl.store(scales + groups * scales_stride + row, scale, groups * GROUP < WIDTH)
    tl.store(out + row * WIDTH + columns, y, inside)


@triton.jit
def _swiglu(
    x: tl.tensor, out: tl.tensor,
    ALPHA: tl.constexpr, LIMIT: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = _row_and_columns(WIDTH, BLOCK)
    _, both = _row_and_columns(2 * WIDTH, 2 * BLOCK)
    wait_for_inputs(PDL)
    pairs = tl.load(x + row * 2 * WIDTH + both, both < 2 * WIDTH).to(tl.float32)
    gate, up = tl.split(tl.reshape(pairs, (BLOCK, 2)))
    tl.store(out + row * WIDTH + columns, apply_gate(gate, up, "swish", ALPHA, LIMIT, SHIFT=1.0), columns < WIDTH)


@triton.jit
def _activate(
    x: tl.tensor, out: tl.tensor, GATE: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr, SHIFT: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = _row_and_columns(WIDTH, BLOCK)
    inside = columns < WIDTH
    wait_for_inputs(PDL)
    if GATE == "relu2":
        y = tl.maximum(tl.load(x + row * WIDTH + columns, inside).to(tl.float32), 0.0, tl.PropagateNan.ALL)
        y *= y
    else:
        x += row * 2 * WIDTH + columns
        gate, up = tl.load(x, inside).to(tl.float32), tl.load(x + WIDTH, inside).to(tl.float32)
        y = apply_gate(gate, up, GATE, ALPHA, LIMIT, SHIFT)
    tl.store(out + row * WIDTH + columns, y, inside)


def activate(x: Tensor, gate: Gate) -> Tensor:
    tokens, width = x.shape[0], x.shape[1] // gate.halves
    out = x.new_empty(tokens, width)
    _activate[(tokens * blocks(width, _BLOCK),)](
        x.contiguous(), out, WIDTH=width, BLOCK=_BLOCK, **gate_constants(gate), **pdl_kwargs(x.device)
    )
    return out


def silu_and_mul(x: Tensor, fp8_out: bool = False) -> Tensor | tuple[Tensor, Tensor]:
    """[tokens, 2 * width] to [tokens, width], in one pass over memory, the quantisation to fp8 included."""
    tokens, width = x.shape[0], x.shape[1] // 2
    out = x.new_empty(tokens, width, dtype=torch.float8_e4m3fn if fp8_out else x.dtype)
    scales = column_major_scales(out) if fp8_out else None
    _silu_and_mul[(tokens * blocks(width, _BLOCK),)](
        x.contiguous(), out, scales, 0 if scales is None else scales.stride(1),
        WIDTH=width, BLOCK=_BLOCK, GROUP=FP8_GROUP, **pdl_kwargs(x.device),
    )  # fmt: skip
    return out if scales is None else (out, scales)


def swiglu(x: Tensor, alpha: float, limit: float | None) -> Tensor:
    """[tokens, 2 * width] to [tokens, width]. Gate and up are loaded together and parted in registers."""
    tokens, width = x.shape[0], x.shape[1] // 2
    out = x.new_empty(tokens, width)
    _swiglu[(tokens * blocks(width, _BLOCK),)](
        x.contiguous(), out, ALPHA=alpha, LIMIT=limit, WIDTH=width, BLOCK=_BLOCK, **pdl_kwargs(x.device)
    )
    return out
