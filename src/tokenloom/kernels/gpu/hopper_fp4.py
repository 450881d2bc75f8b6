"""MXFP4 weights, dequantised straight into the registers that wgmma reads.

wgmma wants each thread to hold two of every eight columns, while a thread dequantises fastest a whole block of 32
under one scale. A product does not care in which order its columns come, so the weights stay as they are, and the
activations are put into the order in which the threads produce the weights.
"""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

_EIGHT_BFLOAT16 = gl.constexpr((gl.bfloat16,) * 8)

# An e2m1 value's bits, as a bfloat16's sign, low exponent bits and top mantissa bit, are 2^126 times too small. One
# product makes up for that and applies the scale, all but 2^HEADROOM, which keeps the factor finite.
HEADROOM = gl.constexpr(32)


@triton.jit
def permute_inputs(row: tl.tensor) -> tl.tensor:
    """Column 32t + 8j + 4e + p of each 128 goes to 32j + 8p + 2t + e; see `dequantize`."""
    return tl.ravel(tl.permute(tl.reshape(row, (row.shape[0] // 128, 4, 4, 2, 4)), (0, 2, 4, 1, 3)))


@gluon.constexpr_function
def words_layout(rows: int) -> gl.DistributedLinearLayout:
    """[rows, 4 blocks * 4 words]: a thread has the rows of its accumulators, and one block of each."""
    powers = [1 << bit for bit in range(4, rows.bit_length() - 1)]
    return gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [0, 2], [8, 0], *([row, 0] for row in powers if row >= 64)],
        lane_bases=[[0, 4], [0, 8], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[row, 0] for row in powers if row < 64],
        block_bases=[],
        shape=[rows, 16],
    )


@gluon.jit
def dequantize(words: gl.tensor, exponents: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    """wgmma's operand [rows, 128]. Nibbles p and p + 4 of thread t's word j become columns 32j + 8p + 2t and the next.

    The assembly is marked impure to keep it below the wait for the wgmma that still reads the registers that it writes.
    """
    factors = (gl.minimum(exponents.to(gl.int32), 128 + HEADROOM) + (126 - HEADROOM)) * 0x00800080
    x0, x4, x1, x5, x2, x6, x3, x7 = gl.inline_asm_elementwise(
        """{
        .reg .b32 high, zero, p<4>;
        mov.b32 zero, 0x80008000; shr.b32 high, $8, 8;
        and.b32 p0, $8, 0x000F000F; mul.lo.u32 p0, p0, 0x1040; and.b32 p0, p0, 0x81C081C0;
        and.b32 p1, $8, 0x00F000F0; mul.lo.u32 p1, p1, 0x0104; and.b32 p1, p1, 0x81C081C0;
        and.b32 p2, high, 0x000F000F; mul.lo.u32 p2, p2, 0x1040; and.b32 p2, p2, 0x81C081C0;
        and.b32 p3, high, 0x00F000F0; mul.lo.u32 p3, p3, 0x0104; and.b32 p3, p3, 0x81C081C0;
        fma.rn.bf16x2 p0, p0, $9, zero; mov.b32 {$0, $1}, p0;
        fma.rn.bf16x2 p1, p1, $9, zero; mov.b32 {$2, $3}, p1;
        fma.rn.bf16x2 p2, p2, $9, zero; mov.b32 {$4, $5}, p2;
        fma.rn.bf16x2 p3, p3, $9, zero; mov.b32 {$6, $7}, p3;
        }""",
        "=h,=h,=h,=h,=h,=h,=h,=h,r,r", [words, factors], _EIGHT_BFLOAT16, False, 1,
    )  # fmt: skip
    nibbles = gl.join(gl.join(gl.join(x0, x4), gl.join(x2, x6)), gl.join(gl.join(x1, x5), gl.join(x3, x7)))
    tile = gl.permute(gl.reshape(nibbles, (words.shape[0], 4, 4, 2, 4)), (0, 2, 4, 1, 3))
    return gl.convert_layout(gl.reshape(tile, (words.shape[0], 128)), LAYOUT, assert_trivial=True)
