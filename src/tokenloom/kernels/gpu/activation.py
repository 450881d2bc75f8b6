"""Gated activations."""

import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.gpu.launch import blocks, chained, wait_for_inputs

_BLOCK = 2048


@triton.jit
def _silu_and_mul(x: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr) -> None:
    per_row = tl.cdiv(WIDTH, BLOCK)
    row = (tl.program_id(0) // per_row).to(tl.int64)
    columns = tl.program_id(0) % per_row * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    wait_for_inputs(PDL)
    gate = tl.load(x + row * 2 * WIDTH + columns, inside).to(tl.float32)
    up = tl.load(x + row * 2 * WIDTH + WIDTH + columns, inside).to(tl.float32)
    tl.store(out + row * WIDTH + columns, gate * tl.sigmoid(gate) * up, inside)


def silu_and_mul(x: Tensor) -> Tensor:
    """[tokens, 2 * width] to [tokens, width], in one pass over memory."""
    tokens, width = x.shape[0], x.shape[1] // 2
    out = x.new_empty(tokens, width)
    _silu_and_mul[(tokens * blocks(width, _BLOCK),)](x.contiguous(), out, width, _BLOCK, **chained(x.device))
    return out
