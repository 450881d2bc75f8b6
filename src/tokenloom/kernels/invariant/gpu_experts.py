"""One token's experts in two launches, with the bits that the sort, the grouped GEMMs and `combine` would give it.

The products take the GEMM's matrix instructions, in the order of their columns, and are rounded where its are.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.gpu.epilogue import apply_gate, gate_constants
from tokenloom.kernels.gpu.formats import load_columns
from tokenloom.kernels.gpu.launch import blocks, card_of, pdl_kwargs, power_of_two, prefetch_to_l2, wait_for_inputs
from tokenloom.kernels.ops.experts import Experts

_LEAST_VECTORS = tl.constexpr(8)  # that a matrix instruction takes
_PREFETCHED_BYTES = 24 * 2**20  # of the down projections, into L2, while the up projections run


class _Tile(NamedTuple):
    rows: int  # of each matrix
    step_bytes: int  # of a row
    warps: int
    stages: int


@triton.jit
def _products(
    rows: tl.tensor, vectors: tl.tensor, is_vector: tl.tensor,
    DEPTH: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[rows, vectors], given where each begins."""
    y = tl.zeros([rows.shape[0], vectors.shape[0]], tl.float32)
    for start in tl.range(0, DEPTH, COLUMNS, num_stages=STAGES):
        columns = start + tl.arange(0, COLUMNS)[None, :]
        inputs = tl.load(vectors[:, None] + columns, is_vector[:, None] & (columns < DEPTH), 0.0)
        weights = load_columns(rows, start, 1, DEPTH, COLUMNS, DEPTH % COLUMNS == 0, "evict_first")
        y = tl.dot(weights, tl.trans(inputs), y, input_precision="ieee")
    return y


@triton.jit
def _ordered_up(
    x: tl.tensor, values: tl.tensor, bias: tl.tensor, ids: tl.tensor, out: tl.tensor,
    GATE: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr, SHIFT: tl.constexpr,
    EXPERTS: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    if PDL:  # in this order, so that the next kernel may read the ids before its own wait
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    expert = tl.load(ids + tl.program_id(1)).to(tl.int64)
    if (expert >= 0) & (expert < EXPERTS):
        first, index, vector = tl.program_id(0) * (ROWS // 2), tl.arange(0, ROWS), tl.arange(0, _LEAST_VECTORS)
        # Eight of the gate, then their eight of up: a thread's accumulators are eight rows apart.
        rows = (2 * expert + index // 8 % 2) * WIDTH + tl.minimum(first + index // 16 * 8 + index % 8, WIDTH - 1)
        y = _products(values + rows * DEPTH, x + vector * 0, vector == 0, DEPTH, COLUMNS, STAGES)
        if bias is not None:
            y += tl.load(bias + rows).to(tl.float32)[:, None]
        gate, up = tl.split(tl.permute(tl.reshape(y, (ROWS // 16, 2, 8, _LEAST_VECTORS)), (0, 2, 3, 1)))
        gated = tl.reshape(apply_gate(gate, up, GATE, ALPHA, LIMIT, SHIFT), (ROWS // 2, _LEAST_VECTORS))
        outputs = first + tl.arange(0, ROWS // 2)[:, None]
        tl.store(out + tl.program_id(1) * WIDTH + outputs + vector * 0, gated, (outputs < WIDTH) & (vector == 0))


@triton.jit
def _unstack(x: tl.tensor) -> tuple[tl.tensor, ...]:
    """[rows, n] as its n columns."""
    if x.shape[1] == 1:
        return (tl.reshape(x, (x.shape[0],)),)
    else:
        first, second = tl.split(tl.permute(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), (0, 2, 1)))
        return _unstack(first) + _unstack(second)


@triton.jit
def _ordered_down(
    x: tl.tensor, values: tl.tensor, bias: tl.tensor, weights: tl.tensor, ids: tl.tensor, out: tl.tensor,
    ADDS: tl.constexpr, CHOICES: tl.constexpr, PADDED: tl.constexpr, PREFETCHED: tl.constexpr,
    EXPERTS: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Some rows of every choice's matrix meet all choices' vectors, and each keeps the product with its own."""
    index, vector = tl.arange(0, PADDED * ROWS), tl.arange(0, max(PADDED, _LEAST_VECTORS))
    # Choices past the end repeat the last one, and those of other ranks read the first expert.
    experts = tl.load(ids + tl.minimum(index // ROWS, CHOICES - 1))
    experts = tl.where((experts >= 0) & (experts < EXPERTS), experts, 0).to(tl.int64)
    rows = experts * WIDTH + tl.minimum(tl.program_id(0) * ROWS + index % ROWS, WIDTH - 1)
    if PDL and PREFETCHED:
        prefetch_to_l2(values + rows * DEPTH, PREFETCHED, index < CHOICES * ROWS)
    shares = ()  # type: tuple[tuple[tl.tensor, tl.tensor], ...]
    for choice in tl.static_range(CHOICES):
        expert = tl.load(ids + choice)
        shares += (((expert >= 0) & (expert < EXPERTS), tl.load(weights + choice)),)
    outputs = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    total = tl.load(out + outputs, outputs < WIDTH).to(tl.float32) if ADDS else tl.zeros([ROWS], tl.float32)
    wait_for_inputs(PDL)

    y = _products(values + rows * DEPTH, x + vector * DEPTH, vector < CHOICES, DEPTH, COLUMNS, STAGES)
    y = tl.sum(tl.where((index // ROWS)[:, None] == vector[None, :], y, 0.0), 1)
    if bias is not None:
        y += tl.load(bias + rows).to(tl.float32)
    terms = _unstack(tl.trans(tl.reshape(y.to(out.dtype.element_ty).to(tl.float32), (PADDED, ROWS))))
    for choice in tl.static_range(CHOICES):
        served, share = shares[choice]
        total = tl.fma(tl.where(served, terms[choice], 0.0), tl.where(served, share, 0.0), total)
    tl.store(out + outputs, total, outputs < WIDTH)


def _tiles(multiprocessors: int, hidden: int, choices: int) -> tuple[_Tile, _Tile]:
    """Of the two launches, which fit on an SM together."""
    rows = max(32 // choices, min(128 // choices, power_of_two(blocks(hidden, multiprocessors))), 1)
    return _Tile(32, 256, 2, 4), _Tile(rows, 16384 // (rows * choices), min(4, rows * choices // 16), 5)


def _constants(values: Tensor, tile: _Tile) -> dict[str, Any]:
    depth = values.shape[2]
    return {
        "EXPERTS": len(values),
        "DEPTH": depth,
        "ROWS": tile.rows,
        "COLUMNS": max(16, min(tile.step_bytes // values.element_size(), power_of_two(depth))),
        "STAGES": tile.stages,
        "num_warps": tile.warps,
        "enable_fp_fusion": False,
        **pdl_kwargs(values.device),
    }


def token_experts(x: Tensor, experts: Experts, weights: Tensor, ids: Tensor, residual: Tensor | None = None) -> Tensor:
    up, down, choices = experts.up.values, experts.down.values, ids.shape[1]
    (_, hidden, width), ids, padded = down.shape, ids.contiguous(), power_of_two(choices)
    inner, out = x.new_empty(choices, width), x.new_empty(1, hidden) if residual is None else residual
    up_tile, down_tile = _tiles(card_of(x.device).multiprocessors, hidden, padded)
    _ordered_up[(blocks(2 * width, up_tile.rows), choices)](
        x.contiguous(), up, experts.up_bias, ids, inner,
        WIDTH=width, **gate_constants(experts.gate), **_constants(up, up_tile),
    )  # fmt: skip
    row_bytes = width * down.element_size()
    prefetched = 0 if row_bytes % 16 else min(row_bytes, _PREFETCHED_BYTES // (choices * hidden) // 128 * 128)
    _ordered_down[(blocks(hidden, down_tile.rows),)](
        inner, down, experts.down_bias, weights, ids, out,
        ADDS=residual is not None, CHOICES=choices, PADDED=padded, PREFETCHED=prefetched, WIDTH=hidden,
        **_constants(down, down_tile),
    )  # fmt: skip
    return out
