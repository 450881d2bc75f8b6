"""Rounding to e4m3."""

import triton
import triton.language as tl

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def to_fp8(x: tl.tensor) -> tl.tensor:
    x = tl.clamp(x.to(tl.float32), -448.0, 448.0)
    if _INTERPRETED:  # its cast drops the carry when it rounds up to a power of two, so hand it exact values
        exponent = (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        shifter = tl.maximum(exponent, 2.0**-6) * (1.5 * 2.0**20)
        x = (x + shifter) - shifter
    return x.to(tl.float8e4nv)
