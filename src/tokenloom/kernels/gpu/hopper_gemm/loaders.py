"""The two warps that fill the ring."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from tokenloom.kernels.gpu.gluon_compat import async_load, tma_load
from tokenloom.kernels.gpu.hopper_gemm import four_bits
from tokenloom.kernels.gpu.hopper_gemm.work import Operands, Ring, Run, advance, locate, source_rows


@gluon.jit
def load_weights(
    values: tma.tensor_descriptor, operands: Operands, run: Run, ring: Ring, in_flight: gl.tensor,
    FORMAT: gl.constexpr, BLOCK_COLUMNS: gl.constexpr, GATED: gl.constexpr,
) -> None:  # fmt: skip
    """Asks for no more than `in_flight` steps at a time. For a dense matrix it does not wait for the kernel before."""
    BANDS: gl.constexpr = values.block_type.shape[0]
    WARPGROUPS: gl.constexpr = ring.weights.shape[0] // ring.full.shape[0]
    width = operands.width
    oldest, oldest_phase = gl.to_tensor(0), gl.to_tensor(0)
    position, stage, phase = run.start, gl.to_tensor(0), gl.to_tensor(1)
    while position < run.end:
        part = locate(run, position, ring.inputs.shape[1])
        band = part.group * ((2 * width if GATED else width) // (8 if GATED else 16))
        band += part.row_tile * WARPGROUPS * BANDS
        for step in range(part.first_step, part.end_step):
            if in_flight > 0:
                in_flight -= 1
            else:
                mbarrier.wait(ring.weights_came.index(oldest), oldest_phase)
                oldest, oldest_phase = advance(ring, oldest, oldest_phase)
            came = ring.weights_came.index(stage)
            mbarrier.wait(ring.empty.index(stage), phase)
            mbarrier.expect(came, WARPGROUPS * values.block_type.nbytes)
            for own in gl.static_range(WARPGROUPS):
                at = [band + own * BANDS, 0, 0, step * values.block_type.shape[3]]
                tma_load(values, at, came, ring.weights.index(WARPGROUPS * stage + own))
            if FORMAT is not None and FORMAT != "fp8":
                ROWS: gl.constexpr = 16 * WARPGROUPS * BANDS
                four_bits.prefetch_scales(
                    operands, part, step, FORMAT, BLOCK_COLUMNS, GATED, ROWS, ring.inputs.shape[2]
                )
            stage, phase = advance(ring, stage, phase)
        position += part.end_step - part.first_step + run.skip


@gluon.jit
def load_inputs(x: tma.tensor_descriptor, operands: Operands, run: Run, ring: Ring, SCALED: gl.constexpr) -> None:
    TOKENS: gl.constexpr = x.block_type.shape[0]
    tl.extra.cuda.gdc_wait()
    position, stage, phase = run.start, gl.to_tensor(0), gl.to_tensor(1)
    while position < run.end:
        part = locate(run, position, TOKENS)
        if SCALED:
            pairs = part.first + gl.arange(0, TOKENS, gl.BlockedLayout([1], [32], [1], [0]))
            scales = operands.x_scales + source_rows(operands, pairs, part.end) * run.tile_steps
        for step in range(part.first_step, part.end_step):
            full = ring.full.index(stage)
            mbarrier.wait(ring.empty.index(stage), phase)
            mbarrier.expect(full, x.block_type.nbytes)
            tma_load(x, [part.first, step * x.block_type.shape[1]], full, ring.inputs.index(stage))
            if SCALED:
                async_load(ring.input_scales.index(stage), scales + step)
                async_copy.mbarrier_arrive(full, increment_count=False)
            stage, phase = advance(ring, stage, phase)
        position += part.end_step - part.first_step + run.skip
