"""A matrix product for each head, for a few tokens."""

import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.gpu.launch import blocks, pdl_kwargs, power_of_two, wait_for_inputs

_TOKENS = 16


@triton.jit(do_not_specialize=["tokens"])
def _head_linear(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, tokens: tl.tensor, token_stride: tl.tensor, head_stride: tl.tensor,
    HEADS: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    HEAD_STRIDE: tl.constexpr, INPUT_STRIDE: tl.constexpr, OUTPUT_STRIDE: tl.constexpr,
    TOKENS: tl.constexpr, DEPTH: tl.constexpr, COLUMNS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    head = tl.program_id(1)
    d = tl.arange(0, DEPTH)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    token = tl.program_id(2) * TOKENS + tl.arange(0, TOKENS)[:, None]
    at = head * HEAD_STRIDE + d[:, None] * INPUT_STRIDE + column * OUTPUT_STRIDE
    tile = tl.load(weight + at, (d[:, None] < INPUTS) & (column < OUTPUTS), 0.0)
    wait_for_inputs(PDL)
    rows = tl.load(x + token * token_stride + head * head_stride + d[None, :], (token < tokens) & (d < INPUTS), 0.0)
    tl.store(out + (token * HEADS + head) * OUTPUTS + column, tl.dot(rows, tile), (token < tokens) & (column < OUTPUTS))


def head_linear(x: Tensor, weight: Tensor) -> Tensor:
    """A program's whole share of the weight is loaded while the kernel before still runs."""
    tokens, (heads, inputs, outputs) = len(x), weight.shape
    depth = max(16, power_of_two(inputs))
    columns = min(64, 8192 // depth)
    out = x.new_empty(tokens, heads, outputs)
    _head_linear[(blocks(outputs, columns), heads, blocks(tokens, _TOKENS))](
        x, weight, out, tokens, x.stride(0), x.stride(1), *weight.shape, *weight.stride(), _TOKENS, depth, columns,
        **pdl_kwargs(x.device),
    )  # fmt: skip
    return out
