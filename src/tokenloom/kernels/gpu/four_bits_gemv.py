"""One token times int4 or NVFP4 weights, in integers: nothing else keeps up with the fastest cards' memory.

A thread takes a block of 32 columns. It scales the block's inputs to 16-bit integers, which is finer than the 16-bit
floats that they come in, and multiplies two of them with two codes in one instruction. Those sums are exact.

Tiles are [blocks, matrices, runs of rows, rows, 4 words]. Triton deals threads out over blocks first, so the weights,
their scales and their inputs meet in the same registers, and each input serves all rows.
"""

import triton
import triton.language as tl

from tokenloom.kernels.gpu.launch import prefetch_to_l2, wait_for_inputs
from tokenloom.kernels.gpu.pairs import dot_pairs, halves_as_float32, in_a_register, permute_bytes

_ROUNDER = tl.constexpr(1.5 * 2.0**23)  # added to a float32, it leaves the nearest integer in the lowest bits
_E2M1_ZERO = tl.constexpr(12)  # twice an e2m1 value is an integer from -12 to 12
# As a float32's bits, an e4m3 scale is 2^120 times too small. The inputs' step makes up for all but this.
_NVFP4_GAIN = tl.constexpr(2.0**30)


@triton.jit
def _by_word(x: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1], x.shape[2], x.shape[3], 1, 2, 2)))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.abs(a), tl.abs(b), tl.PropagateNan.ALL)


@triton.jit
def _load_pairs(x: tl.tensor, pairs: tl.tensor, inside: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return halves_as_float32(tl.load(x.to(tl.pointer_type(tl.int32)) + pairs, inside, 0), x.dtype.element_ty)


@triton.jit
def _load_inputs(
    x: tl.tensor, norm_weight: tl.tensor, squares: tl.tensor, blocks: tl.tensor, DEPTH: tl.constexpr
) -> tuple[tuple[tl.tensor, ...], tl.tensor]:
    """Each plane's even and odd columns, one for each word; and the sum of squares with theirs."""
    inputs, inside = (), blocks < DEPTH // 32  # type: tuple[tl.tensor, ...], tl.tensor
    for plane in tl.static_range(4):
        pairs = blocks * 16 + plane * 4 + tl.arange(0, 4)
        even, odd = _load_pairs(x, pairs, inside)
        if norm_weight is not None:
            squares = tl.fma(even, even, tl.fma(odd, odd, squares))
            even_gain, odd_gain = _load_pairs(norm_weight, pairs, inside)
            even, odd = even * even_gain, odd * odd_gain
        inputs += (even, odd)
    return inputs, squares


@triton.jit
def _step_of(inputs: tl.tuple) -> tl.tensor:
    """What one of a block's integers is worth. `tl.max` would pass over a NaN."""
    largest = inputs[0]
    for at in tl.static_range(1, len(inputs)):
        largest = _larger(largest, inputs[at])
    words = _by_word(largest)
    return _larger(_larger(_larger(words[0], words[1]), _larger(words[2], words[3])), 1e-30) * (1 / 32767)


@triton.jit
def _integer_pairs(
    inputs: tl.tuple, gain: tl.tensor, FIRST: tl.constexpr, SECOND: tl.constexpr
) -> tuple[tuple[tl.tensor, ...], tuple[tl.tensor, ...], tl.tensor]:
    """Two planes side by side, as integers: their even columns and their odd columns by word, and the sum of all."""
    sides, total = (), 0  # type: tuple[tuple[tl.tensor, ...], ...], tl.tensor
    for odd in tl.static_range(2):
        first = (inputs[2 * FIRST + odd] * gain + _ROUNDER).to(tl.int32, bitcast=True)
        second = (inputs[2 * SECOND + odd] * gain + _ROUNDER).to(tl.int32, bitcast=True)
        sides += (_by_word(permute_bytes(first, second, 0x5410)),)
        for word in tl.static_range(4):
            total = dot_pairs(sides[odd][word], 0x0101, total, HIGH=False)
    return sides[0], sides[1], total


@triton.jit
def _int4_sums(words: tl.tensor, scales: tl.tensor, zeros: tl.tensor, inputs: tl.tuple) -> tl.tensor:
    """Each block's scaled weights times its inputs."""
    step = _step_of(inputs)
    even02, odd02, total02 = _integer_pairs(inputs, 1 / step, 0, 2)
    even13, odd13, total13 = _integer_pairs(inputs, 1 / step, 1, 3)
    sums, own = -zeros.to(tl.int32) * (total02 + total13), _by_word(words)
    for word in tl.static_range(4):
        low, high = own[word] & 0x0F0F0F0F, own[word] >> 4 & 0x0F0F0F0F
        sums = dot_pairs(odd02[word], low, dot_pairs(even02[word], low, sums, HIGH=False), HIGH=True)
        sums = dot_pairs(odd13[word], high, dot_pairs(even13[word], high, sums, HIGH=False), HIGH=True)
    return sums.to(tl.float32) * scales.to(tl.float32) * step


@triton.jit
def _e2m1_bytes(codes: tl.tensor, negated: tl.tensor, lowest: tl.tensor) -> tl.tensor:
    """Twice the values of the four lowest nibbles, plus _E2M1_ZERO. A negative code looks up a zero."""
    positive, negative = permute_bytes(lowest, 0x0C080604, codes), permute_bytes(lowest, 0x0C080604, negated)
    return 0x01010101 * _E2M1_ZERO + positive - negative


@triton.jit
def _nvfp4_sums(words: tl.tensor, scales: tl.tensor, inputs: tl.tuple) -> tl.tensor:
    """As `_int4_sums`, over _NVFP4_GAIN."""
    step, lowest = _step_of(inputs), in_a_register(0x03020100)
    even01, odd01, total01 = _integer_pairs(inputs, 1 / step, 0, 1)
    even23, odd23, total23 = _integer_pairs(inputs, 1 / step, 2, 3)
    first, second, own = -_E2M1_ZERO * total01, -_E2M1_ZERO * total23, _by_word(words)
    for word in tl.static_range(4):
        negated = own[word] ^ -0x77777778
        of_even, of_odd = _e2m1_bytes(own[word], negated, lowest), _e2m1_bytes(own[word] >> 16, negated >> 16, lowest)
        first = dot_pairs(odd01[word], of_odd, dot_pairs(even01[word], of_even, first, HIGH=False), HIGH=False)
        second = dot_pairs(odd23[word], of_odd, dot_pairs(even23[word], of_even, second, HIGH=True), HIGH=True)
    first_scale = (scales.to(tl.int32) << 24 >> 4 & -0x78100000).to(tl.float32, bitcast=True)
    second_scale = (scales.to(tl.int32) << 12 & -0x78100000).to(tl.float32, bitcast=True)
    return (first.to(tl.float32) * first_scale + second.to(tl.float32) * second_scale) * (
        step * (2.0**119 / _NVFP4_GAIN)
    )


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
    squares = tl.zeros([COLUMNS // 32, COUNT, 1, 1, 4], tl.float32)
    for start in tl.static_range(0, DEPTH, COLUMNS):
        at = start // 32 + blocks
        if start > 0:
            words, scale, zero = _load_blocks(
                values, scales, zeros, matrices, rows, at, HEIGHT, DEPTH, FORMAT, BLOCK_COLUMNS, COLUMNS
            )
        inputs, squares = _load_inputs(x, norm_weight, squares, at, DEPTH)
        sums += _int4_sums(words, scale, zero, inputs) if FORMAT == "int4" else _nvfp4_sums(words, scale, inputs)
    y = tl.sum(tl.sum(sums, 4), 0)
    if FORMAT == "nvfp4":
        y *= _NVFP4_GAIN
    if row_scales is not None:
        y *= factors
    if norm_weight is not None:
        y *= tl.rsqrt(tl.sum(tl.sum(squares, 4), 0) / DEPTH + eps)
    return tl.reshape(tl.permute(y, (0, 2, 1)) if GATED else y, (COUNT, ROWS))
