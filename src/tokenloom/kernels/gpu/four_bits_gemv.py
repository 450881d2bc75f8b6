"""One token times int4 or NVFP4 weights, in integers: nothing else keeps up with the fastest cards' memory.

A thread takes a block of 32 columns. It scales the block's inputs to 16-bit integers, which is finer than the 16-bit
floats that they come in, and multiplies two of them with two codes in one instruction. Those sums are exact.

Tiles are [blocks, matrices, runs of rows, rows, 4 words]. Triton deals threads out over blocks first, so the weights,
their scales and their inputs meet in the same registers, and each input serves all rows.
"""

import triton
import triton.language as tl

from tokenloom.kernels.gpu.four_bits import e4m3_of
from tokenloom.kernels.gpu.launch import prefetch_to_l2, wait_for_inputs
from tokenloom.kernels.gpu.pairs import dot_pairs, permute_bytes

_ROUNDER = tl.constexpr(1.5 * 2.0**23)  # added to a float32, it leaves the nearest integer in the lowest bits
_E2M1_ZERO = tl.constexpr(12)  # twice an e2m1 value is an integer from -12 to 12


@triton.jit
def _even_and_odd(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.split(tl.reshape(x, (x.shape[0], x.shape[1], 1, 1, x.shape[4] // 2, 2)))


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.abs(a), tl.abs(b), tl.PropagateNan.ALL)


@triton.jit
def _load_plane(
    x: tl.tensor,
    norm_weight: tl.tensor,
    squares: tl.tensor,
    blocks: tl.tensor,
    PLANE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Eight inputs of each block, and the sum of squares with theirs."""
    columns, inside = blocks * 32 + PLANE * 8 + tl.arange(0, 8), blocks < DEPTH // 32
    inputs = tl.load(x + columns, inside, 0.0).to(tl.float32)
    if norm_weight is not None:
        squares += tl.sum(inputs * inputs, 4, keep_dims=True)
        inputs *= tl.load(norm_weight + columns, inside, 0.0).to(tl.float32)
    return inputs, squares


@triton.jit
def _integer_pairs(first: tl.tensor, second: tl.tensor, gain: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Two planes side by side, as integers: their even columns, their odd columns, and the sum of all."""
    first, second = (
        (first * gain + _ROUNDER).to(tl.int32, bitcast=True),
        (second * gain + _ROUNDER).to(tl.int32, bitcast=True),
    )
    even, odd = _even_and_odd(permute_bytes(first, second, 0x5410))
    total = dot_pairs(odd, 0x0101, dot_pairs(even, 0x0101, 0, HIGH=False), HIGH=False)
    return even, odd, tl.sum(total, 4, keep_dims=True)


@triton.jit
def _e2m1_bytes(codes: tl.tensor, negated: tl.tensor) -> tl.tensor:
    """Twice the values of the four lowest nibbles, plus _E2M1_ZERO. A negative code looks up a zero."""
    return (
        0x01010101 * _E2M1_ZERO
        + permute_bytes(0x03020100, 0x0C080604, codes)
        - permute_bytes(0x03020100, 0x0C080604, negated)
    )


@triton.jit
def _block_sums(
    words: tl.tensor, scales: tl.tensor, zeros: tl.tensor,
    x0: tl.tensor, x1: tl.tensor, x2: tl.tensor, x3: tl.tensor, FORMAT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Each block's scaled weights times the four planes of its inputs."""
    largest = _larger(_larger(x0, x1), _larger(x2, x3))
    for _ in tl.static_range(3):  # `tl.max` would pass over a NaN
        even, odd = _even_and_odd(largest)
        largest = _larger(even, odd)
    step = _larger(largest, 1e-30) * (1 / 32767)
    gain = 1 / step
    if FORMAT == "int4":
        even02, odd02, total02 = _integer_pairs(x0, x2, gain)
        even13, odd13, total13 = _integer_pairs(x1, x3, gain)
        low, high = words & 0x0F0F0F0F, words >> 4 & 0x0F0F0F0F
        sums = dot_pairs(odd02, low, dot_pairs(even02, low, 0, HIGH=False), HIGH=True)
        sums = dot_pairs(odd13, high, dot_pairs(even13, high, sums, HIGH=False), HIGH=True)
        sums = tl.sum(sums, 4, keep_dims=True) - zeros.to(tl.int32) * (total02 + total13)
        return sums.to(tl.float32) * scales.to(tl.float32) * step
    else:
        even01, odd01, total01 = _integer_pairs(x0, x1, gain)
        even23, odd23, total23 = _integer_pairs(x2, x3, gain)
        negated = words ^ -0x77777778
        of_even, of_odd = _e2m1_bytes(words, negated), _e2m1_bytes(words >> 16, negated >> 16)
        first = dot_pairs(odd01, of_odd, dot_pairs(even01, of_even, 0, HIGH=False), HIGH=False)
        second = dot_pairs(odd23, of_odd, dot_pairs(even23, of_even, 0, HIGH=True), HIGH=True)
        first = (tl.sum(first, 4, keep_dims=True) - _E2M1_ZERO * total01).to(tl.float32)
        second = (tl.sum(second, 4, keep_dims=True) - _E2M1_ZERO * total23).to(tl.float32)
        return (first * e4m3_of(scales, HIGH=False) + second * e4m3_of(scales, HIGH=True)) * (0.5 * step)


@triton.jit
def _load_blocks(
    values: tl.tensor, scales: tl.tensor, zeros: tl.tensor, matrices: tl.tensor, rows: tl.tensor, blocks: tl.tensor,
    HEIGHT: tl.constexpr, DEPTH: tl.constexpr, FORMAT: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Blocks past the end repeat the last one, which spares every load a mask; their inputs are zeros."""
    BLOCKS: tl.constexpr = DEPTH // 32
    blocks = blocks if DEPTH % COLUMNS == 0 else tl.minimum(blocks, BLOCKS - 1)
    # Weights must not push x, which every program reads, out of the caches.
    words = tl.load(values + blocks * 4 + tl.arange(0, 4), eviction_policy="evict_first")
    if FORMAT == "int4":
        GROUPS: tl.constexpr = (DEPTH + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS
        at = (matrices * GROUPS + blocks // (BLOCK_COLUMNS // 32)) * HEIGHT + rows
    else:
        at = (matrices * HEIGHT + rows) * BLOCKS + blocks
    return words, tl.load(scales + at), tl.full([], 8, tl.int32) if zeros is None else tl.load(zeros + at)


@triton.jit
def four_bit_products(
    x: tl.tensor, norm_weight: tl.tensor, eps: tl.tensor,
    values: tl.tensor, scales: tl.tensor, zeros: tl.tensor, row_scales: tl.tensor, matrices: tl.tensor,
    WIDTH: tl.constexpr, GATED: tl.constexpr, DEPTH: tl.constexpr, FORMAT: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, PREFETCH: tl.constexpr, PDL: tl.constexpr, WAITS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`_products` of gemv.py. A run of rows has its int4 scales side by side, and at most as many as one load takes."""
    HALVES: tl.constexpr = 2 if GATED else 1
    OUTPUTS: tl.constexpr = ROWS // HALVES
    RUNS: tl.constexpr = max(HALVES, ROWS // 8)
    HEIGHT: tl.constexpr = HALVES * WIDTH
    COUNT: tl.constexpr = matrices.shape[0]
    tl.static_assert(RUNS <= 2)
    run, within = tl.arange(0, RUNS)[None, None, :, None, None], tl.arange(0, ROWS // RUNS)[None, None, None, :, None]
    first = tl.program_id(0) * OUTPUTS
    below = within if GATED else run * (ROWS // RUNS) + within
    below = below if WIDTH % OUTPUTS == 0 else tl.minimum(below, WIDTH - 1 - first)
    below = (below + run * WIDTH if GATED else below).to(tl.int64)
    x, matrices = x[None, :, None, None, None], matrices[None, :, None, None, None].to(tl.int64)
    values += (matrices * HEIGHT + first) * (DEPTH // 8) + below * (DEPTH // 8)
    rows = first + below
    # Without the hint, a thread would load the NVFP4 scales of several blocks, which would then be dealt out again.
    blocks = tl.max_contiguous(tl.arange(0, COLUMNS // 32), 1)[:, None, None, None, None]
    words, scale, zero = _load_blocks(
        values, scales, zeros, matrices, rows, blocks, HEIGHT, DEPTH, FORMAT, BLOCK_COLUMNS, COLUMNS
    )
    if row_scales is not None:
        factors = tl.reshape(tl.load(row_scales + matrices * HEIGHT + rows), (COUNT, RUNS, ROWS // RUNS))
    if PDL and PREFETCH and DEPTH > COLUMNS:
        prefetch_to_l2(values + COLUMNS // 8, (DEPTH - COLUMNS) // 2, blocks == 0)
    wait_for_inputs(PDL and WAITS)

    sums = tl.zeros([COLUMNS // 32, COUNT, RUNS, ROWS // RUNS, 1], tl.float32)
    squares = tl.zeros([COLUMNS // 32, COUNT, 1, 1, 1], tl.float32)
    for start in tl.static_range(0, DEPTH, COLUMNS):
        at = start // 32 + blocks
        if start > 0:
            words, scale, zero = _load_blocks(
                values, scales, zeros, matrices, rows, at, HEIGHT, DEPTH, FORMAT, BLOCK_COLUMNS, COLUMNS
            )
        x0, squares = _load_plane(x, norm_weight, squares, at, 0, DEPTH)
        x1, squares = _load_plane(x, norm_weight, squares, at, 1, DEPTH)
        x2, squares = _load_plane(x, norm_weight, squares, at, 2, DEPTH)
        x3, squares = _load_plane(x, norm_weight, squares, at, 3, DEPTH)
        sums += _block_sums(words, scale, zero, x0, x1, x2, x3, FORMAT)
    y = tl.sum(tl.sum(sums, 4), 0)
    if row_scales is not None:
        y *= factors
    if norm_weight is not None:
        y *= tl.rsqrt(tl.sum(tl.sum(squares, 4), 0) / DEPTH + eps)
    return tl.reshape(tl.permute(y, (0, 2, 1)) if GATED else y, (COUNT, ROWS))
