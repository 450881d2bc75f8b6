"""Instructions on the halves and bytes of 32-bit words, for which Triton has no operators.

Each is one line of PTX, with a plain twin for the interpreter, which can thus check all that is built on them.
"""

import triton
import triton.language as tl

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def opaque(x: tl.tensor) -> tl.tensor:
    """The same float32 values, of which Triton knows only that they are read. It costs no instruction."""
    if _INTERPRETED:
        return x
    else:
        return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def of_unknown_origin(x: tl.tensor) -> tl.tensor:
    """The same 16-bit floats. Where Triton sees that a product's operand was 8 bits wide, it reorders the columns."""
    if _INTERPRETED:
        return x
    else:
        return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, False, 2)


@triton.jit
def halves(pairs: tl.tensor, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The low and the high 16-bit float of each int32."""
    return pairs.to(tl.int16).to(DTYPE, bitcast=True), (pairs >> 16).to(tl.int16).to(DTYPE, bitcast=True)


@triton.jit
def _half_as_float32(bits: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if tl.bfloat16 == DTYPE:
        return (bits << 16).to(tl.float32, bitcast=True)
    else:
        return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def halves_as_float32(pairs: tl.tensor, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """One instruction each, where Triton's own conversion takes two for a bfloat16 in the high half."""
    high = (
        (pairs & -0x10000).to(tl.float32, bitcast=True)
        if tl.bfloat16 == DTYPE
        else _half_as_float32(pairs >> 16, DTYPE)
    )
    return _half_as_float32(pairs, DTYPE), high


@triton.jit
def in_a_register(CONSTANT: tl.constexpr) -> tl.tensor:
    """For an instruction's second constant, which ptxas would otherwise copy anew for every use."""
    if _INTERPRETED:
        return tl.full([], CONSTANT, tl.int32)
    else:
        CODE: tl.constexpr = "{ mov.u32 $0, %lanemask_eq; popc.b32 $0, $0; mul.lo.u32 $0, $0, $1; }"
        return tl.inline_asm_elementwise(CODE, "=&r,r", [tl.full([], CONSTANT, tl.int32)], tl.int32, True, 1)


@triton.jit
def _plain_fma(a: tl.tensor, b: tl.tensor, c: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Of the low halves."""
    exact = _half_as_float32(a, DTYPE) * _half_as_float32(b, DTYPE) + _half_as_float32(c, DTYPE)
    if tl.bfloat16 == DTYPE:
        bits = exact.to(tl.int32, bitcast=True)
        return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 & 0xFFFF
    else:
        return exact.to(tl.float16).to(tl.uint16, bitcast=True).to(tl.int32)


@triton.jit
def fma_pairs(a: tl.tensor, b: tl.tensor, c: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """a * b + c in each half, rounded once. Subnormal numbers are exact, and as fast as any."""
    if _INTERPRETED:
        b, c = tl.cast(b, tl.int32), tl.cast(c, tl.int32)
        return _plain_fma(a, b, c, DTYPE) | _plain_fma(a >> 16, b >> 16, c >> 16, DTYPE) << 16
    elif tl.bfloat16 == DTYPE:
        return tl.inline_asm_elementwise("fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.int32, True, 1)
    else:
        return tl.inline_asm_elementwise("fma.rn.f16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.int32, True, 1)


@triton.jit
def both_halves(pairs: tl.tensor, HIGH: tl.constexpr) -> tl.tensor:
    """The low or the high half, twice. An `fma_pairs` can read its operand so at no cost."""
    if _INTERPRETED:
        return (pairs >> 16 * HIGH & 0xFFFF) * 0x10001
    else:
        CODE: tl.constexpr = "{ .reg .b16 a, b; mov.b32 {a, b}, $1; mov.b32 $0, " + (
            "{b, b}; }" if HIGH else "{a, a}; }"
        )
        return tl.inline_asm_elementwise(CODE, "=r,r", [pairs], tl.int32, True, 1)


@triton.jit
def permute_bytes(low: tl.tensor, high: tl.tensor, selectors: tl.tensor) -> tl.tensor:
    """Each of the four lowest nibbles picks one of the eight bytes, or with its top bit that byte's sign, extended."""
    if _INTERPRETED:
        picked = 0
        for byte in tl.static_range(4):
            selector = selectors >> 4 * byte
            signed = tl.where(selector & 4 == 0, low, high) << 24 - 8 * (selector & 3) >> 24
            picked |= (tl.where(selector & 8 == 0, signed, signed >> 7) & 255) << 8 * byte
        return picked
    else:
        return tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selectors], tl.int32, True, 1
        )


@triton.jit
def mask_and_set(words: tl.tensor, mask: tl.tensor, bits: tl.tensor) -> tl.tensor:
    """words & mask | bits. Of two constants, the compiler would make two instructions."""
    if _INTERPRETED:
        return words & mask | bits
    else:
        CODE: tl.constexpr = "lop3.b32 $0, $1, $2, $3, 0xEA;"
        return tl.inline_asm_elementwise(CODE, "=r,r,r,r", [words, mask, bits], tl.int32, True, 1)


@triton.jit
def dot_pairs(pairs: tl.tensor, bytes: tl.tensor, total: tl.tensor, HIGH: tl.constexpr) -> tl.tensor:
    """total, plus two signed 16-bit integers times the two low or the two high unsigned bytes."""
    if _INTERPRETED:
        bytes = bytes >> 16 if HIGH else bytes
        return total + (pairs << 16 >> 16) * (bytes & 255) + (pairs >> 16) * (bytes >> 8 & 255)
    else:
        CODE: tl.constexpr = "dp2a.hi.s32.u32 $0, $1, $2, $3;" if HIGH else "dp2a.lo.s32.u32 $0, $1, $2, $3;"
        return tl.inline_asm_elementwise(CODE, "=r,r,r,r", [pairs, bytes, total], tl.int32, True, 1)
