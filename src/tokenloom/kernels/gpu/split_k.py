"""What the GEMMs share where several programs sum over parts of one tile's columns (split-K, stream-K)."""

import functools
import itertools
from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.tiles.gemm import COUNTERS


@functools.cache
def _counter_pool(device: torch.device) -> Iterator[Tensor]:
    return itertools.cycle(torch.zeros(1024, COUNTERS, dtype=torch.int32, device=device).unbind())


@functools.cache
def arrival_counters(device: torch.device, weight_address: int) -> Tensor:
    """Zeros, which a kernel leaves as zeros. Each matrix has its own, so engines on other streams do not collide."""
    return next(_counter_pool(device))


@triton.jit
def add_partials(
    y: tl.tensor, partials: tl.tensor, at: tl.tensor, count: tl.tensor, STRIDE: tl.constexpr, AT_ONCE: tl.constexpr
) -> tl.tensor:
    """y plus `count` partial sums, always in their own order, so that the result has the same bits in every run."""
    for first in range(0, count, AT_ONCE):
        for index in tl.static_range(AT_ONCE):
            exists = at * 0 + first + index < count
            y += tl.load(partials + (first + index) * STRIDE + at, exists, 0.0, cache_modifier=".cg")
    return y
