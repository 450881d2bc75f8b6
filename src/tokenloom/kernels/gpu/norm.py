"""Residual add and RMS norm."""

import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.gpu.launch import pdl_kwargs, power_of_two, wait_for_inputs


@triton.jit
def _add_rms_norm(
    x: tl.tensor, weight: tl.tensor, residual: tl.tensor, out: tl.tensor, eps: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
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
    tl.store(out + at, row * tl.rsqrt(tl.sum(row * row) / WIDTH + eps) * gain, inside)


def add_rms_norm(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> Tensor:
    """One program holds a whole row in registers, so each byte moves once."""
    tokens, width = x.shape
    out = x.new_empty(tokens, width)
    block = power_of_two(width)
    warps = min(16, max(1, block // 512))
    _add_rms_norm[(tokens,)](
        x.contiguous(), weight, residual, out, eps,
        WIDTH=width, BLOCK=block, num_warps=warps, **pdl_kwargs(x.device),
    )  # fmt: skip
    return out
