"""A kernel that only reads, to measure how fast memory can be read."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 8192


@triton.jit
def _sum_blocks(x: tl.tensor, out: tl.tensor, BLOCK: tl.constexpr) -> None:
    block = tl.program_id(0).to(tl.int64)
    tl.store(out + block, tl.sum(tl.load(x + block * BLOCK + tl.arange(0, BLOCK)).to(tl.float32)))


def read_all(x: Tensor) -> Tensor:
    out = x.new_empty(x.numel() // _BLOCK, dtype=torch.float32)
    _sum_blocks[(len(out),)](x, out, _BLOCK)
    return out
