"""Dequantisation of weights in registers. A kernel's `FORMAT` is the kind of its weights' `Format`, or None."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.gpu.launch import card_of
from tokenloom.kernels.matrix import NVFP4, Format, Matrix, column_major

FP4_GAIN = tl.constexpr(2.0**126)
_EIGHT_BFLOAT16 = tl.constexpr((tl.bfloat16,) * 8)
_WHOLE_ROW = 2**30  # int4 is scaled before the product, so to its kernels a row is one long group


def format_constants(format: Format | None) -> dict[str, Any]:
    """Launch keywords for a kernel that reads weights of this format."""
    if format is None:
        return {"FORMAT": None, "BLOCK_ROWS": 1, "BLOCK_COLUMNS": None}
    columns = format.block_columns or (_WHOLE_ROW if format.kind == "int4" else None)
    return {"FORMAT": format.kind, "BLOCK_ROWS": format.block_rows, "BLOCK_COLUMNS": columns}


def kernel_values(matrix: Matrix) -> Tensor:
    """4-bit values go in as words of eight. Not every card before Hopper has e4m3, so there it goes in as bytes."""
    values = matrix.values
    if matrix.format and matrix.format.values_per_byte > 1:
        return values.view(torch.int32)
    as_bytes = values.dtype == torch.float8_e4m3fn and card_of(values.device).generation < 9
    return values.view(torch.uint8) if as_bytes else values


def kernel_scales(matrix: Matrix) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """The scales, the zero points and the rows' scales. NVFP4's go in as an int16 for the two of each block."""
    _, scales, format, zeros, row_scales = matrix
    if format is None or scales is None:
        return None, None, None
    if format.is_column_major("scales"):
        return column_major(scales), None if zeros is None else column_major(zeros), None
    return scales.view(torch.int16) if format == NVFP4 else scales, zeros, row_scales


@triton.jit
def load_columns(
    rows: tl.tensor, start: tl.tensor, stride: tl.tensor, end: tl.tensor,
    COLUMNS: tl.constexpr, EVEN: tl.constexpr, EVICT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    columns = start + tl.arange(0, COLUMNS)[None, :]
    if EVEN:
        return tl.load(rows[:, None] + columns * stride, eviction_policy=EVICT)
    else:
        return tl.load(rows[:, None] + columns * stride, columns < end, 0.0, eviction_policy=EVICT)


@triton.jit
def upcast(values: tl.tensor, FORMAT: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Plain, int8 or fp8 values as DTYPE, without their scales."""
    if FORMAT == "fp8":
        if values.dtype.is_int():  # see `kernel_values`; in the place of a float16's bits, they are 256 times too small
            bits = values.to(tl.uint16)
            values = (((bits & 0x80) << 8) | ((bits & 0x7F) << 7)).to(tl.float16, bitcast=True) * 256.0
        else:
            values = values.to(tl.float16)
    return values.to(DTYPE)


@triton.jit
def fp4_of(words: tl.tensor, index: tl.tensor) -> tl.tensor:
    """The e2m1 values at `index` of int32 words, over FP4_GAIN: their bits become a float32's sign, its two lowest
    exponent bits and its top mantissa bit, in three instructions."""
    return (((words << (28 - 4 * index)) >> 6) & -0x7E400000).to(tl.float32, bitcast=True)


@triton.jit
def dequantize_fp4(words: tl.tensor, exponents: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """[rows, columns], from blocks of words [rows, blocks, 4] and the blocks' scales [rows, blocks, 1].

    In bfloat16 it works on pairs: a product puts a value's bits where `fp4_of` has them, in both halves at once.
    """
    if tl.bfloat16 == DTYPE:
        x0, x1, x2, x3, x4, x5, x6, x7 = tl.inline_asm_elementwise(
            """{
            .reg .b32 even, odd, gain, zero, p<4>;
            mov.b32 gain, 0x7E807E80; mov.b32 zero, 0x80008000;
            and.b32 even, $8, 0x0F0F0F0F; shr.b32 odd, $8, 4; and.b32 odd, odd, 0x0F0F0F0F;
            prmt.b32 p0, even, odd, 0x8480; mul.lo.u32 p0, p0, 0x1040; and.b32 p0, p0, 0x81C081C0;
            prmt.b32 p1, even, odd, 0x8581; mul.lo.u32 p1, p1, 0x1040; and.b32 p1, p1, 0x81C081C0;
            prmt.b32 p2, even, odd, 0x8682; mul.lo.u32 p2, p2, 0x1040; and.b32 p2, p2, 0x81C081C0;
            prmt.b32 p3, even, odd, 0x8783; mul.lo.u32 p3, p3, 0x1040; and.b32 p3, p3, 0x81C081C0;
            fma.rn.bf16x2 p0, p0, gain, zero; fma.rn.bf16x2 p0, p0, $9, zero; mov.b32 {$0, $1}, p0;
            fma.rn.bf16x2 p1, p1, gain, zero; fma.rn.bf16x2 p1, p1, $9, zero; mov.b32 {$2, $3}, p1;
            fma.rn.bf16x2 p2, p2, gain, zero; fma.rn.bf16x2 p2, p2, $9, zero; mov.b32 {$4, $5}, p2;
            fma.rn.bf16x2 p3, p3, gain, zero; fma.rn.bf16x2 p3, p3, $9, zero; mov.b32 {$6, $7}, p3;
            }""",
            "=h,=h,=h,=h,=h,=h,=h,=h,r,r", [words, exponents.to(tl.int32) * 0x00800080], _EIGHT_BFLOAT16, True, 1,
        )  # fmt: skip
        wide = tl.join(tl.join(tl.join(x0, x4), tl.join(x2, x6)), tl.join(tl.join(x1, x5), tl.join(x3, x7)))
    else:
        scales = (exponents.to(tl.int32) << 23).to(tl.float32, bitcast=True)
        wide = (fp4_of(words[:, :, :, None], tl.arange(0, 8)) * FP4_GAIN * scales[:, :, :, None]).to(DTYPE)
    return tl.reshape(wide, (words.shape[0], words.shape[1] * 32))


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
