"""An RMS norm over groups of channels, in place."""

import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.gpu.launch import pdl_kwargs, power_of_two, wait_for_inputs


@triton.jit
def _group_rms_norm(
    x: tl.tensor, weight: tl.tensor, gate: tl.tensor, mean_squares: tl.tensor, eps: tl.tensor,
    X_STRIDE: tl.constexpr, GATE_STRIDE: tl.constexpr, SQUARES_STRIDE: tl.constexpr,
    SIZE: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    token, group = tl.program_id(0).to(tl.int64), tl.program_id(1)
    inside = tl.arange(0, BLOCK) < SIZE
    channels = group * SIZE + tl.arange(0, BLOCK)
    wait_for_inputs(PDL)
    row = tl.load(x + token * X_STRIDE + channels, inside, 0.0).to(tl.float32)
    if gate is not None:
        logits = tl.load(gate + token * GATE_STRIDE + channels, inside, 0.0).to(tl.float32)
        row *= logits * tl.sigmoid(logits)
    if mean_squares is not None:
        row *= tl.rsqrt(tl.load(mean_squares + token * SQUARES_STRIDE + group) + eps)
    else:
        row *= tl.rsqrt(tl.sum(row * row) / SIZE + eps)
    if weight is not None:
        row *= tl.load(weight + channels, inside, 0.0).to(tl.float32)
    tl.store(x + token * X_STRIDE + channels, row, inside)


def group_rms_norm(
    x: Tensor, weight: Tensor | None, eps: float, gate: Tensor | None = None, mean_squares: Tensor | None = None
) -> None:
    """A program holds one group of one token in registers."""
    tokens, groups, size = x.shape
    block = power_of_two(size)
    _group_rms_norm[(tokens, groups)](
        x, weight, gate, mean_squares, eps,
        X_STRIDE=x.stride(0), GATE_STRIDE=0 if gate is None else gate.stride(0),
        SQUARES_STRIDE=0 if mean_squares is None else mean_squares.stride(0),
        SIZE=size, BLOCK=block, num_warps=min(16, max(1, block // 512)), **pdl_kwargs(x.device),
    )  # fmt: skip
