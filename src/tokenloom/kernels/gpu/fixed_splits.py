"""The softmax of --batch-invariant, by which a query's bits go by its position alone, in whichever kernel.

A context is cut into splits at fixed positions. Each split starts its own online softmax, over tiles of keys at fixed
positions, and the splits' results are folded together; both from the newest to the oldest. One program may do all of
that, or many may share the splits. A tile or a split that a query cannot see leaves its sums exactly as they were, so
it does not matter which other queries share its program. Kernels that use this are compiled without fused arithmetic.
"""

import triton
import triton.language as tl

from tokenloom.kernels.batch import QUERY_TILE
from tokenloom.kernels.gpu.launch import blocks, power_of_two

_LEAST_SPLIT = 128  # keys
_SPLITS_A_DOUBLING = tl.constexpr(8)  # of the context: splits grow with their position, so that they stay few
_SPLITS_A_WINDOW = 16
_ONE = tl.constexpr(0x3F800000)  # as a float32's bits


def width_and_splits(window: int | None, longest: int) -> tuple[int, int]:
    """The width of a split, or of the first ones; and how many a run of tokens may reach into."""
    if window:
        width = max(_LEAST_SPLIT, power_of_two(blocks(window, _SPLITS_A_WINDOW)))
        return width, (window + QUERY_TILE) // width + 2
    doublings = max(0, (longest // _LEAST_SPLIT // _SPLITS_A_DOUBLING.value).bit_length() - 1)
    return _LEAST_SPLIT, _SPLITS_A_DOUBLING.value * doublings + (longest // _LEAST_SPLIT >> doublings) + 1


@triton.jit
def _doublings(widths: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    log2 = ((widths // _SPLITS_A_DOUBLING).to(tl.float32).to(tl.int32, bitcast=True) - _ONE) >> 23
    return widths * 0 if WINDOW else tl.maximum(log2, 0)


@triton.jit
def split_start(split: tl.tensor, WIDTH: tl.constexpr, WINDOW: tl.constexpr) -> tl.tensor:
    split = tl.cast(split, tl.int32)
    doublings = split * 0 if WINDOW else tl.maximum(split // _SPLITS_A_DOUBLING - 1, 0)
    return (split - doublings * _SPLITS_A_DOUBLING) * WIDTH << doublings


@triton.jit
def split_of(position: tl.tensor, WIDTH: tl.constexpr, WINDOW: tl.constexpr) -> tl.tensor:
    widths = tl.cast(position, tl.int32) // WIDTH
    doublings = _doublings(widths, WINDOW)
    return doublings * _SPLITS_A_DOUBLING + (widths >> doublings)


@triton.jit
def starts_split(position: tl.tensor, WIDTH: tl.constexpr, WINDOW: tl.constexpr) -> tl.tensor:
    position = tl.cast(position, tl.int32)
    return position & (WIDTH << _doublings(position // WIDTH, WINDOW)) - 1 == 0


@triton.jit
def softmax_step(scores: tl.tensor, scale: tl.tensor, m_i: tl.tensor, l_i: tl.tensor) -> tuple[tl.tensor, ...]:
    """A tile's weights, the factor of the output so far, and each row's largest score and softmax denominator.

    The weights are summed as whole multiples of 2**-23, since the layout decides a sum's order.
    """
    m_new = tl.maximum(m_i, tl.max(scores, 1) * scale)
    p, alpha = tl.exp2(tl.fma(scores, scale, -m_new[:, None])), tl.exp2(m_i - m_new)
    total = tl.sum((p + 1.0).to(tl.int32, bitcast=True) - _ONE, 1).to(tl.float32) * 2.0**-23
    return p, alpha, m_new, l_i * alpha + total


@triton.jit
def fold_factors(m_all: tl.tensor, l_all: tl.tensor, m_i: tl.tensor, l_i: tl.tensor) -> tuple[tl.tensor, ...]:
    """For the splits so far and one more: their largest score, their denominator, and the factors of both outputs."""
    m_new = tl.maximum(m_all, m_i)
    alpha, beta = tl.exp2(m_all - m_new), tl.exp2(m_i - m_new)
    return m_new, l_all * alpha + l_i * beta, alpha, beta


@triton.jit
def fold_outputs(acc_all: tl.tensor, alpha: tl.tensor, acc: tl.tensor, beta: tl.tensor) -> tl.tensor:
    return tl.fma(acc_all, alpha[:, None], acc * beta[:, None])


@triton.jit
def reciprocal(l_all: tl.tensor) -> tl.tensor:
    return tl.div_rn(l_all * 0.0 + 1.0, l_all)
