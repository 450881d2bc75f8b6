"""int4 and NVFP4 weights, dequantised two at a time into the registers that the tensor cores read.

`pack_blocks` puts the pairs of columns that one thread multiplies into one word. Plane p of a word is its nibbles p
and p + 4, and the four planes of a block's four words are its 32 columns in order.
"""

import math

import triton
import triton.language as tl

from tokenloom.kernels.gpu.formats import load_columns
from tokenloom.kernels.gpu.pairs import both_halves, fma_pairs, halves, mask_and_set, permute_bytes

_MINUS_ZEROS = tl.constexpr(-0x7FFF8000)  # added to a product, it changes nothing


@triton.constexpr_function
def is_in_blocks(format: str | None) -> bool:
    return format in ("int4", "nvfp4")


@triton.constexpr_function
def gain_of(format: str | None, dtype: tl.dtype) -> float:
    """What the results of `load_weights` are too small by. That keeps its factors finite, and costs no bit."""
    if format in ("int4", "nvfp4") and dtype == tl.bfloat16:
        return 2.0**32
    return 2.0**7 if format == "nvfp4" and dtype == tl.float16 else 1.0


@triton.constexpr_function
def _powers(exponent: int, dtype: tl.dtype, negative: bool = False) -> int:
    """A pair of 2 ** exponent."""
    bits = (exponent + 127) << 7 if dtype == tl.bfloat16 else (exponent + 15) << 10
    return bits * 0x10001 + (_MINUS_ZEROS.value if negative else 0)


@triton.constexpr_function
def _gcd(a: int, b: int) -> int:
    return math.gcd(a, b)


@triton.constexpr_function
def _log2(n: int) -> int:
    return n.bit_length() - 1


@triton.jit
def _times(pairs: tl.tensor, factors: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return fma_pairs(pairs, factors, _MINUS_ZEROS, DTYPE)


@triton.jit
def int4_plane(words: tl.tensor, scales: tl.tensor, zeros: tl.tensor, PLANE: tl.constexpr) -> tl.tensor:
    """Pairs of (code - zero) * scale, rounded once. Odd planes stay where they are, and so are 16 times too large."""
    DTYPE: tl.constexpr = scales.dtype
    UP: tl.constexpr = PLANE % 2 * 4
    words, mask = words >> PLANE // 2 * 8, 0x000F000F << UP
    scales = both_halves(scales.to(tl.uint16, bitcast=True).to(tl.int32), HIGH=False)
    if tl.float16 == DTYPE:  # from 1024 on, a float16's lowest bits count whole numbers
        offsets = _powers(10 - UP, DTYPE, negative=True) + (8 if zeros is None else zeros.to(tl.int32)) * (
            0x10001 << UP
        )
        codes = mask_and_set(words, mask, _powers(10, DTYPE))
        return _times(fma_pairs(codes, _powers(-UP, DTYPE), offsets, DTYPE), scales, DTYPE)
    else:  # a bfloat16's lowest byte counts steps of 2^-133
        codes, factors = words & mask, _times(scales, _powers(133 - 32 - UP, DTYPE), DTYPE)
        if zeros is None:  # eight times a scale is exact, so one instruction does it all
            return fma_pairs(codes, factors, _times(scales, _powers(3 - 32, DTYPE, negative=True), DTYPE), DTYPE)
        else:
            offsets = zeros.to(tl.int32) * (0x10001 << UP) + _MINUS_ZEROS
            return _times(fma_pairs(codes, _powers(0, DTYPE), offsets, DTYPE), factors, DTYPE)


@triton.jit
def nvfp4_factors(scales: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """For `e2m1_plane`, the pair of a block's two e4m3 scales, which come as an int16.

    Both kinds of small float become a wider one's sign, lowest exponent bits and top mantissa bits.
    """
    extended = permute_bytes(scales.to(tl.int32), 0, 0x9180)
    if tl.float16 == DTYPE:  # the scales are then 2^8 times too small, and the values 2^14
        return _times(extended << 7 & -0x407F4080, _powers(8 + 14 - 7, DTYPE), DTYPE)
    else:  # 2^120 and 2^126
        return _times(_times(extended << 4 & -0x780F7810, _powers(120, DTYPE), DTYPE), _powers(126 - 32, DTYPE), DTYPE)


@triton.jit
def e2m1_plane(words: tl.tensor, factors: tl.tensor, PLANE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Pairs of value * factor, which are exact."""
    if tl.float16 == DTYPE:
        top = words << 12 - 4 * PLANE
        values = top & _MINUS_ZEROS | top >> 3 & 0x0E000E00
    else:
        UP: tl.constexpr = PLANE % 2 * 4
        values = (words >> PLANE // 2 * 8 & 0x000F000F << UP) * (0x1040 >> UP) & -0x7E3F7E40
    return _times(values, factors, DTYPE)


@triton.jit
def e4m3_of(scales: tl.tensor, HIGH: tl.constexpr) -> tl.tensor:
    """The low or the high byte of each int16, as float32."""
    byte = scales.to(tl.int32) << (16 if HIGH else 24) >> 24
    return (byte << 20 & -0x78100000).to(tl.float32, bitcast=True) * 2.0**120


@triton.jit
def _float32_values(
    codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor, FORMAT: tl.constexpr, PLANE: tl.constexpr
) -> tl.tensor:
    """Of the lowest nibbles."""
    if FORMAT == "int4":
        return ((codes & 15) - (8 if zeros is None else zeros.to(tl.int32))).to(tl.float32) * scales
    else:
        return (codes << 28 >> 6 & -0x7E400000).to(tl.float32, bitcast=True) * 2.0**126 * e4m3_of(scales, PLANE >= 2)


@triton.jit
def _plane(
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    FORMAT: tl.constexpr,
    PLANE: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    if tl.float32 == DTYPE:
        low = _float32_values(words >> 4 * PLANE, scales, zeros, FORMAT, PLANE)
        high = _float32_values(words >> 4 * PLANE + 16, scales, zeros, FORMAT, PLANE)
    elif FORMAT == "int4":
        low, high = halves(int4_plane(words, scales, zeros, PLANE), DTYPE)
    else:
        factors = both_halves(nvfp4_factors(scales, DTYPE), HIGH=PLANE >= 2)
        low, high = halves(e2m1_plane(words, factors, PLANE, DTYPE), DTYPE)
    return tl.join(low, high)


@triton.jit
def _load_by_groups(
    rows: tl.tensor, is_row: tl.tensor, start: tl.tensor, height: tl.tensor, depth: tl.tensor,
    BLOCK_COLUMNS: tl.constexpr, COLUMNS: tl.constexpr, PARTS: tl.constexpr, WARPS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """int4's scales or zero points [rows, PARTS, 1], for equal parts of the columns from `start`.

    Triton loads ahead only what gives every thread four bytes, so fewer are loaded several times over. A kernel
    without a loop gives 0 as WARPS.
    """
    COPIES: tl.constexpr = max(1, 4 * 32 * WARPS // (rows.shape[0] * PARTS * rows.dtype.element_ty.itemsize))
    columns = start + tl.arange(0, PARTS * COPIES) // COPIES * (COLUMNS // PARTS)
    loaded = tl.load(
        rows[:, None] + (tl.minimum(columns, depth - 1) // BLOCK_COLUMNS * height)[None, :], is_row[:, None]
    )
    for _ in tl.static_range(_log2(COPIES)):
        loaded, _copy = tl.split(tl.reshape(loaded, (rows.shape[0], loaded.shape[1] // 2, 2)))
    return tl.reshape(loaded, (rows.shape[0], PARTS, 1))


@triton.jit
def load_weights(
    values: tl.tensor, scales: tl.tensor, zeros: tl.tensor, is_row: tl.tensor,
    start: tl.tensor, height: tl.tensor, depth: tl.tensor,
    FORMAT: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, DTYPE: tl.constexpr,
    COLUMNS: tl.constexpr, EVEN: tl.constexpr, EVICT: tl.constexpr, WARPS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[rows, COLUMNS] from column `start`, over `gain_of`, given where each row's tensors begin. Past the depth they
    are finite. Only loads and constants go into them, or Triton would pass them through shared memory."""
    ROWS: tl.constexpr = values.shape[0]
    PARTS: tl.constexpr = COLUMNS // max(32, _gcd(COLUMNS, BLOCK_COLUMNS))  # in which all blocks have the same scales
    words = load_columns(values, start // 8, 1, depth // 8, COLUMNS // 8, EVEN, EVICT)
    words = tl.reshape(words, (ROWS, PARTS, COLUMNS // PARTS // 8))
    for half in tl.static_range(2):
        if FORMAT == "nvfp4":
            if half == 0:
                scale = tl.reshape(load_columns(scales, start // 32, 1, depth // 32, PARTS, EVEN, ""), (ROWS, PARTS, 1))
                zero = None
        elif half == 0 or BLOCK_COLUMNS % 32 != 0:
            first = start + 16 * half
            scale = _load_by_groups(scales, is_row, first, height, depth, BLOCK_COLUMNS, COLUMNS, PARTS, WARPS)
            zero = (
                None
                if zeros is None
                else _load_by_groups(zeros, is_row, first, height, depth, BLOCK_COLUMNS, COLUMNS, PARTS, WARPS)
            )
        planes = tl.join(
            _plane(words, scale, zero, FORMAT, 2 * half, DTYPE), _plane(words, scale, zero, FORMAT, 2 * half + 1, DTYPE)
        )
        if half == 0:
            first_planes = planes
    planes = tl.reshape(tl.join(first_planes, planes), (ROWS, COLUMNS // 32, 8, 2, 2))
    return tl.reshape(tl.permute(planes, (0, 1, 4, 3, 2)), (ROWS, COLUMNS))
