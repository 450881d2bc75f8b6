"""The gate between a layer's heads and its output projection."""

import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.gpu.launch import blocks, pdl_kwargs, power_of_two, wait_for_inputs

_ELEMENTS = 1024  # a program


@triton.jit
def _output_gate(
    x: tl.tensor, gate: tl.tensor, norm_weight: tl.tensor, out: tl.tensor, eps: tl.tensor, gate_stride: tl.tensor,
    WIDTH: tl.constexpr, SIZE: tl.constexpr, HEADS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    d = tl.arange(0, BLOCK)[None, :]
    column = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None] * SIZE + d
    inside = (column < WIDTH) & (d < SIZE)
    wait_for_inputs(PDL)
    y = tl.load(x + token * WIDTH + column, inside, 0.0).to(tl.float32)
    z = tl.load(gate + token * gate_stride + column, inside, 0.0).to(tl.float32)
    if norm_weight is not None:
        gain = tl.load(norm_weight + d, d < SIZE, 0.0).to(tl.float32)
        y *= tl.rsqrt(tl.sum(y * y, 1) / SIZE + eps)[:, None] * gain * z
    tl.store(out + token * WIDTH + column, y * tl.sigmoid(z), inside)


def output_gate(x: Tensor, gate: Tensor, norm_weight: Tensor | None = None, eps: float = 0.0) -> Tensor:
    """The output gate, read where its projection left it, as some columns of a wider matrix."""
    tokens, width = x.shape
    size = _ELEMENTS if norm_weight is None else len(norm_weight)
    block = power_of_two(size)
    heads = max(1, _ELEMENTS // block)
    out = x.new_empty(tokens, width)
    _output_gate[(tokens, blocks(width, heads * size))](
        x.contiguous(), gate, norm_weight, out, eps, gate.stride(0),
        WIDTH=width, SIZE=size, HEADS=heads, BLOCK=block, **pdl_kwargs(x.device),
    )  # fmt: skip
    return out
