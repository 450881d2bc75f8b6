"""Reading quantised weights in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.gpu.launch import Card
from tokenloom.kernels.matrix import Matrix

FP4_GAIN = tl.constexpr(2.0**126)


def kernel_values(matrix: Matrix, card: Card) -> Tensor:
    """Not every card before Hopper has e4m3, so there it goes in as bytes, which `widen` takes apart."""
    values = matrix.values
    return values.view(torch.uint8) if values.dtype == torch.float8_e4m3fn and not card.has_pdl else values


@triton.jit
def widen(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if values.dtype == tl.uint8:  # e4m3: in the place of a float16's sign and low exponent bits, 256 times too small
        bits = values.to(tl.uint16)
        values = (((bits & 0x80) << 8) | ((bits & 0x7F) << 7)).to(tl.float16, bitcast=True) * 256.0
    elif values.dtype == tl.float8e4nv:
        values = values.to(tl.float16)
    return values.to(DTYPE)


@triton.jit
def fp4_of(words: tl.tensor, index: tl.tensor) -> tl.tensor:
    """The e2m1 values at `index` of int32 words, over FP4_GAIN: their bits become a float32's sign, its two lowest
    exponent bits and its top mantissa bit, in three instructions."""
    return (((words << (28 - 4 * index)) >> 6) & -0x7E400000).to(tl.float32, bitcast=True)
