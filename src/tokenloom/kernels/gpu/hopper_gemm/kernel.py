"""The kernel, and what its warpgroups do with their sums."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from tokenloom.kernels.gpu.epilogue import gate_bands, store_result
from tokenloom.kernels.gpu.gluon_compat import barrier
from tokenloom.kernels.gpu.hopper_gemm.loaders import load_inputs, load_weights
from tokenloom.kernels.gpu.hopper_gemm.products import four_bit_sums, fp8_sums, plain_sums
from tokenloom.kernels.gpu.hopper_gemm.work import Operands, Part, Ring, Run, locate, weight_rows
from tokenloom.kernels.gpu.split_k import add_partials
from tokenloom.kernels.tiles.hopper_gemm import MOST_STORED_DIRECTLY

LOADER_REGISTERS = gl.constexpr(40)
_MOST_STORED_DIRECTLY = gl.constexpr(MOST_STORED_DIRECTLY)


@gluon.jit
def _multiply(
    operands: Operands, run: Run, ring: Ring, OWN: gl.constexpr,
    FORMAT: gl.constexpr, BLOCK_ROWS: gl.constexpr, BLOCK_COLUMNS: gl.constexpr,
    GATE: gl.constexpr, ALPHA: gl.constexpr, LIMIT: gl.constexpr, SHIFT: gl.constexpr,
) -> None:  # fmt: skip
    """One warpgroup's share of each tile's rows."""
    GATED: gl.constexpr = GATE is not None
    WARPGROUPS: gl.constexpr = ring.weights.shape[0] // ring.full.shape[0]
    ROWS: gl.constexpr = 16 * ring.weights.shape[1]
    TOKENS: gl.constexpr = ring.inputs.shape[1]
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, TOKENS, 32 if FORMAT == "fp8" else 16])
    position, stage, phase = run.start, gl.to_tensor(0), gl.to_tensor(0)
    while position < run.end:
        part = locate(run, position, TOKENS)
        place = (WARPGROUPS * part.row_tile + OWN) * ROWS
        y = gl.zeros([ROWS, TOKENS], gl.float32, SUMS)
        if FORMAT is None:
            y, stage, phase = plain_sums(y, part, ring, stage, phase, OWN)
        elif FORMAT == "fp8":
            y, stage, phase = fp8_sums(
                y, operands, part, place, ring, stage, phase, OWN, BLOCK_ROWS, BLOCK_COLUMNS, GATED
            )
        else:
            y, stage, phase = four_bit_sums(
                y, operands, part, place, ring, stage, phase, OWN, FORMAT, BLOCK_COLUMNS, GATED
            )
        tl.extra.cuda.gdc_wait()
        if operands.partials is not None:
            y = _join_parts(y, operands, run, position, part, OWN, WARPGROUPS)
        if part.first_step == 0:
            if operands.bias is not None:
                rows = weight_rows(place + gl.arange(0, ROWS, gl.SliceLayout(1, SUMS)), operands.width, GATED)
                first = part.group * operands.width * (2 if GATED else 1)
                y += gl.load(operands.bias + first + rows).to(gl.float32)[:, None]
            if GATED:
                _store(gate_bands(y, GATE, ALPHA, LIMIT, SHIFT), operands, place // 2, part)
            else:
                _store(y, operands, place, part)
        position += part.end_step - part.first_step + run.skip


@gluon.jit
def _join_parts(
    y: gl.tensor, operands: Operands, run: Run, position: gl.tensor, part: Part,
    OWN: gl.constexpr, WARPGROUPS: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Hands on a tile's later part, or adds the later parts to its first. Those are their programs' first work."""
    SIZE: gl.constexpr = y.shape[0] * y.shape[1]
    at = gl.arange(0, y.shape[0], gl.SliceLayout(1, y.type.layout))[:, None] * y.shape[1]
    at += gl.arange(0, y.shape[1], gl.SliceLayout(0, y.type.layout))[None, :]
    own = operands.partials + (WARPGROUPS * gl.program_id(0) + OWN) * SIZE
    arrivals = operands.arrivals + WARPGROUPS * ((position - part.first_step) // run.length) + OWN
    if part.first_step > 0:
        gl.store(own + at, y)
        barrier()
        gl.atomic_add(arrivals, 1, sem="release")
    elif part.end_step < run.tile_steps:
        parts = gl.cdiv(run.tile_steps - part.end_step, run.length)
        while gl.atomic_cas(arrivals, parts, 0, sem="acquire") != parts:
            pass
        AT_ONCE: gl.constexpr = max(1, min(4, 64 * 128 // SIZE))
        y = add_partials(y, own + WARPGROUPS * SIZE, at, parts, WARPGROUPS * SIZE, AT_ONCE)
    return y


@gluon.jit
def _store(y: gl.tensor, operands: Operands, output: gl.tensor, part: Part) -> None:
    """y [outputs, tokens] goes to its pairs' rows."""
    rounded = y.to(operands.out.dtype.element_ty)
    if y.shape[0] * y.shape[1] > _MOST_STORED_DIRECTLY:
        LANES: gl.constexpr = y.shape[0] // 8
        rounded = gl.convert_layout(rounded, gl.BlockedLayout([8, 1], [LANES, 32 // LANES], [1, 4], [0, 1]))
    columns = output + gl.arange(0, y.shape[0], gl.SliceLayout(1, rounded.type.layout))[:, None]
    pairs = part.first + gl.arange(0, y.shape[1], gl.SliceLayout(0, rounded.type.layout))[None, :]
    targets = pairs if operands.order is None else gl.load(operands.order + pairs, pairs < part.end, 0)
    pointers = operands.out + targets.to(gl.int64) * operands.width + columns
    inside = (pairs >= part.first_own) & (pairs < part.end) & (columns < operands.width)
    store_result(pointers, rounded.to(gl.float32), inside, operands.multiplier, operands.adds)


@gluon.jit(do_not_specialize=["tokens", "pairs_a_row", "adds", "in_flight"])
def hopper_gemm(
    x: tma.tensor_descriptor, values: tma.tensor_descriptor,
    x_scales: gl.tensor, scales: gl.tensor, zeros: gl.tensor, row_scales: gl.tensor, bias: gl.tensor,
    out: gl.tensor, order: gl.tensor, token_tiles: gl.tensor, partials: gl.tensor, arrivals: gl.tensor,
    tokens: gl.tensor, pairs_a_row: gl.tensor, width: gl.tensor, depth: gl.tensor, multiplier: gl.tensor,
    adds: gl.tensor, in_flight: gl.tensor,
    FORMAT: gl.constexpr, BLOCK_ROWS: gl.constexpr, BLOCK_COLUMNS: gl.constexpr,
    GATE: gl.constexpr, ALPHA: gl.constexpr, LIMIT: gl.constexpr, SHIFT: gl.constexpr,
    WARPGROUPS: gl.constexpr, STAGES: gl.constexpr, REGISTERS: gl.constexpr,
) -> None:  # fmt: skip
    TOKENS: gl.constexpr = x.block_type.shape[0]
    GATED: gl.constexpr = GATE is not None
    SCALED: gl.constexpr = FORMAT == "fp8" and BLOCK_COLUMNS is not None  # the inputs have scales for each step
    BOX: gl.constexpr = values.block_type.shape
    tl.extra.cuda.gdc_launch_dependents()
    ring = Ring(
        gl.allocate_shared_memory(values.dtype, [WARPGROUPS * STAGES, BOX[0], 2, 8, BOX[3]], values.layout),
        gl.allocate_shared_memory(x.dtype, [STAGES, TOKENS, x.block_type.shape[1]], x.layout),
        gl.allocate_shared_memory(gl.float32, [STAGES, TOKENS if SCALED else 1], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
    )
    for stage in gl.static_range(STAGES):
        mbarrier.init(ring.weights_came.index(stage), count=1)
        mbarrier.init(ring.full.index(stage), count=1 + 32 if SCALED else 1)  # each lane, for its scales
        mbarrier.init(ring.empty.index(stage), count=WARPGROUPS)
    hopper.fence_async_shared()

    tile_steps = gl.cdiv(depth, x.block_type.shape[1])
    row_tiles = gl.cdiv(width, WARPGROUPS * BOX[0] * (8 if GATED else 16))
    if token_tiles is None:
        steps = gl.cdiv(tokens, TOKENS) * row_tiles * tile_steps
    else:
        tl.extra.cuda.gdc_wait()
        steps = gl.load(token_tiles + 3) * row_tiles * tile_steps
    program, programs = gl.program_id(0), gl.num_programs(0)
    if partials is None:
        length, end, skip = tile_steps, steps, (programs - 1) * tile_steps
    else:
        length = gl.cdiv(steps, programs)
        end, skip = gl.minimum((program + 1) * length, steps), gl.to_tensor(0)
    run = Run(program * length, end, skip, length, tile_steps, row_tiles, tokens, token_tiles)
    operands = Operands(
        x_scales, scales, zeros, row_scales, bias, out, order, partials, arrivals,
        pairs_a_row, width, depth, multiplier, adds,
    )  # fmt: skip
    if WARPGROUPS == 1:
        gl.warp_specialize(
            [
                (_multiply, (operands, run, ring, 0, FORMAT, BLOCK_ROWS, BLOCK_COLUMNS, GATE, ALPHA, LIMIT, SHIFT)),
                (load_weights, (values, operands, run, ring, in_flight, FORMAT, BLOCK_COLUMNS, GATED)),
                (load_inputs, (x, operands, run, ring, SCALED)),
            ],
            [1, 1],
            [LOADER_REGISTERS, LOADER_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (_multiply, (operands, run, ring, 0, FORMAT, BLOCK_ROWS, BLOCK_COLUMNS, GATE, ALPHA, LIMIT, SHIFT)),
                (_multiply, (operands, run, ring, 1, FORMAT, BLOCK_ROWS, BLOCK_COLUMNS, GATE, ALPHA, LIMIT, SHIFT)),
                (load_weights, (values, operands, run, ring, in_flight, FORMAT, BLOCK_COLUMNS, GATED)),
                (load_inputs, (x, operands, run, ring, SCALED)),
            ],
            [4, 1, 1],
            [REGISTERS, LOADER_REGISTERS, LOADER_REGISTERS],
        )
    tl.extra.cuda.gdc_wait()  # also with no steps: the next kernel must not overtake the one before
