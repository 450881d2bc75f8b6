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


@triton.jit
def _halves(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The even and the odd elements along the last of four dimensions."""
    return tl.split(tl.reshape(x, (x.shape[0], x.shape[1], x.shape[2], x.shape[3] // 2, 2)))


@triton.jit
def _float16_pair(x: tl.tensor) -> tl.tensor:
    low, high = _halves(x)
    return tl.inline_asm_elementwise("cvt.rn.f16x2.f32 $0, $2, $1;", "=r,f,f", [low, high], tl.int32, True, 1)


@triton.jit
def fp4_dot(words: tl.tensor, inputs: tl.tensor) -> tl.tensor:
    """The eight e2m1 values of each word [..., 1], times `inputs` [..., 8], in half the instructions of `fp4_of`.

    It works on pairs of float16, which is finer than bfloat16 once each eight inputs are scaled to its range.
    """
    largest = tl.max(tl.abs(inputs), 3, keep_dims=True).to(tl.int32, bitcast=True)
    exponent = tl.maximum(largest & 0x7F800000, 15 << 23)
    # In a float16's top byte, an e2m1 value is 2^14 times too small; the inputs make up for it.
    even, odd = _halves(inputs * (((254 + 14) << 23) - exponent.to(tl.uint32)).to(tl.float32, bitcast=True))
    x04, x26 = _halves(even)
    x15, x37 = _halves(odd)
    total = tl.inline_asm_elementwise(
        """{
        .reg .b32 size, sign, even, odd, pair, sum;
        .reg .b16 low, high;
        shl.b32 size, $1, 1; shl.b32 sign, $1, 4; and.b32 size, size, 0x0E0E0E0E;
        lop3.b32 even, size, sign, 0x80808080, 0xF8;
        shr.b32 size, $1, 3; and.b32 size, size, 0x0E0E0E0E;
        lop3.b32 odd, size, $1, 0x80808080, 0xF8;
        prmt.b32 pair, even, 0, 0x2404; mul.f16x2 sum, pair, $2;
        and.b32 pair, even, 0xFF00FF00; fma.rn.f16x2 sum, pair, $3, sum;
        prmt.b32 pair, odd, 0, 0x2404; fma.rn.f16x2 sum, pair, $4, sum;
        and.b32 pair, odd, 0xFF00FF00; fma.rn.f16x2 sum, pair, $5, sum;
        mov.b32 {low, high}, sum; add.f16 low, low, high; cvt.f32.f16 $0, low;
        }""",
        "=f,r,r,r,r,r",
        [words, _float16_pair(x04), _float16_pair(x26), _float16_pair(x15), _float16_pair(x37)],
        tl.float32, True, 1,
    )  # fmt: skip
    return total * exponent.to(tl.float32, bitcast=True)
