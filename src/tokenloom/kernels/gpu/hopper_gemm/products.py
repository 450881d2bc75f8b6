"""A warpgroup's sums over its steps of a tile, for each kind of weights.

Each takes the ring's stage and phase, and returns them with the sums [rows, tokens]. `place` is the warpgroup's first
row, counted through the tiles.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait

from tokenloom.kernels.gpu.four_bits import gain_of
from tokenloom.kernels.gpu.hopper_gemm import four_bits
from tokenloom.kernels.gpu.hopper_gemm.work import Operands, Part, Ring, advance, source_rows, weight_rows


@gluon.jit
def _wait_for_stage(
    ring: Ring, stage: gl.tensor, phase: gl.tensor, OWN: gl.constexpr
) -> tuple[gl.shared_memory_descriptor, gl.shared_memory_descriptor]:
    """The warpgroup's weights [rows, columns or words], and the inputs [tokens, columns]."""
    mbarrier.wait(ring.weights_came.index(stage), phase)
    mbarrier.wait(ring.full.index(stage), phase)
    weights = ring.weights.index(ring.weights.shape[0] // ring.full.shape[0] * stage + OWN)
    return weights.reshape([16 * ring.weights.shape[1], ring.weights.shape[4]]), ring.inputs.index(stage)


@gluon.jit
def plain_sums(y: gl.tensor, part: Part, ring: Ring, stage: gl.tensor, phase: gl.tensor, OWN: gl.constexpr) -> gl.tuple:
    for _ in range(part.first_step, part.end_step):
        weights, inputs = _wait_for_stage(ring, stage, phase, OWN)
        y = warpgroup_mma_wait(0, deps=[warpgroup_mma(weights, inputs.permute((1, 0)), y, is_async=True)])
        mbarrier.arrive(ring.empty.index(stage))
        stage, phase = advance(ring, stage, phase)
    return y, stage, phase


@gluon.jit
def fp8_sums(
    y: gl.tensor, operands: Operands, part: Part, place: gl.tensor, ring: Ring, stage: gl.tensor, phase: gl.tensor,
    OWN: gl.constexpr, BLOCK_ROWS: gl.constexpr, BLOCK_COLUMNS: gl.constexpr, GATED: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """The tensor cores keep only some 14 bits of a running sum, so each step starts anew. One warpgroup scales its
    product while the other has the tensor cores."""
    SUMS: gl.constexpr = y.type.layout
    rows = weight_rows(place + gl.arange(0, y.shape[0], gl.SliceLayout(1, SUMS))[:, None], operands.width, GATED)
    across = 1 if BLOCK_COLUMNS is None else gl.cdiv(operands.depth, BLOCK_COLUMNS)
    height = operands.width * (2 if GATED else 1)
    scales, at = operands.scales + part.group.to(gl.int64) * gl.cdiv(height, BLOCK_ROWS) * across, rows // BLOCK_ROWS
    scale = gl.load(scales + (at * across + (0 if BLOCK_COLUMNS is None else part.first_step)))
    for step in range(part.first_step, part.end_step):
        if BLOCK_COLUMNS is not None:
            next_scale = gl.load(scales + (at * across + gl.minimum(step + 1, across - 1)))
        weights, inputs = _wait_for_stage(ring, stage, phase, OWN)
        pending = warpgroup_mma(weights, inputs.permute((1, 0)), gl.zeros_like(y), use_acc=False, is_async=True)
        factor = scale
        if BLOCK_COLUMNS is not None:
            factor = scale * ring.input_scales.index(stage).load(gl.SliceLayout(0, SUMS))[None, :]
        product = warpgroup_mma_wait(0, deps=[pending])
        mbarrier.arrive(ring.empty.index(stage))
        y += product * factor
        if BLOCK_COLUMNS is not None:
            scale = next_scale
        stage, phase = advance(ring, stage, phase)
    if BLOCK_COLUMNS is None:
        tl.extra.cuda.gdc_wait()
        pairs = part.first + gl.arange(0, y.shape[1], gl.SliceLayout(0, SUMS))
        y *= gl.load(operands.x_scales + source_rows(operands, pairs, part.end))[None, :]
    return y, stage, phase


@gluon.jit
def four_bit_sums(
    y: gl.tensor, operands: Operands, part: Part, place: gl.tensor, ring: Ring, stage: gl.tensor, phase: gl.tensor,
    OWN: gl.constexpr, FORMAT: gl.constexpr, BLOCK_COLUMNS: gl.constexpr, GATED: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """64 columns are dequantised while the tensor cores take those before. A step ends with a wait for all of its
    products, since the next one writes the registers that they read."""
    ROWS: gl.constexpr = y.shape[0]
    COLUMNS: gl.constexpr = ring.inputs.shape[2]
    DTYPE: gl.constexpr = ring.inputs.dtype
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, y.type.layout, 2)
    gain = 2.0**four_bits.HEADROOM if FORMAT == "mxfp4" else gain_of(FORMAT, DTYPE)
    if operands.row_scales is not None:
        places = place + gl.arange(0, ROWS, gl.SliceLayout(1, y.type.layout))[:, None]
        first = part.group * operands.width * (2 if GATED else 1)
        row_scales = gl.load(operands.row_scales + first + weight_rows(places, operands.width, GATED))
    scales = four_bits.load_scales(operands, part, place, part.first_step, FORMAT, BLOCK_COLUMNS, GATED, ROWS, COLUMNS)
    for step in range(part.first_step, part.end_step):
        ahead = gl.minimum(step + 1, part.end_step - 1)
        next_scales = four_bits.load_scales(operands, part, place, ahead, FORMAT, BLOCK_COLUMNS, GATED, ROWS, COLUMNS)
        weights, inputs = _wait_for_stage(ring, stage, phase, OWN)
        words = four_bits.load_words(weights, FORMAT)
        pending = y
        for start in gl.static_range(0, COLUMNS, 64):
            tile = four_bits.dequantize(
                words, scales, start, operands.zeros is not None, FORMAT, BLOCK_COLUMNS, DTYPE, OPERAND
            )
            pending = warpgroup_mma(tile, inputs.slice(start, 64, dim=1).permute((1, 0)), pending, is_async=True)
        y = warpgroup_mma_wait(0, deps=[pending])
        mbarrier.arrive(ring.empty.index(stage))
        scales = next_scales
        stage, phase = advance(ring, stage, phase)
    y *= gain
    if operands.row_scales is not None:
        y *= row_scales
    return y, stage, phase
