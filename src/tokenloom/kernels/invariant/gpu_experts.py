"""One token's experts in two launches, with the bits that the sort, the grouped GEMMs and `combine` would give it.

The products take the GEMM's matrix instructions, in the order of their columns, and are rounded where its are.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.gpu.epilogue import gate_bands, gate_constants
from tokenloom.kernels.gpu.formats import load_columns
from tokenloom.kernels.gpu.launch import Card, blocks, card_of, pdl_kwargs, power_of_two, wait_for_inputs
from tokenloom.kernels.ops.experts import Experts

_LEAST_VECTORS = tl.constexpr(8)  # that a matrix instruction takes
_HELD_STEPS = 8  # of the down projections, loaded while the up projections run; a prefetch to L2 was slower than none


class _Tile(NamedTuple):
    rows: int  # of each matrix
    columns: int
    warps: int
    stages: int


_UP_TILE = _Tile(32, 256, 2, 4)


@triton.jit
def _load_vectors(
    vectors: tl.tensor, is_vector: tl.tensor, start: tl.tensor, DEPTH: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    columns = start + tl.arange(0, COLUMNS)[None, :]
    return tl.trans(tl.load(vectors[:, None] + columns, is_vector[:, None] & (columns < DEPTH), 0.0))


@triton.jit
def _products(
    y: tl.tensor, rows: tl.tensor, vectors: tl.tensor, is_vector: tl.tensor, START: tl.constexpr,
    DEPTH: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """y [rows, vectors] plus the product over the columns from START, given where each row and vector begins."""
    for start in tl.range(START, DEPTH, COLUMNS, num_stages=STAGES):
        inputs = _load_vectors(vectors, is_vector, start, DEPTH, COLUMNS)
        weights = load_columns(rows, start, 1, DEPTH, COLUMNS, (DEPTH - START) % COLUMNS == 0, "evict_first")
        y = tl.dot(weights, inputs, y, input_precision="ieee")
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
        y = tl.zeros([ROWS, _LEAST_VECTORS], tl.float32)
        y = _products(y, values + rows * DEPTH, x + vector * 0, vector == 0, 0, DEPTH, COLUMNS, STAGES)
        if bias is not None:
            y += tl.load(bias + rows).to(tl.float32)[:, None]
        gated = gate_bands(y, GATE, ALPHA, LIMIT, SHIFT)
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
    ADDS: tl.constexpr, CHOICES: tl.constexpr, PADDED: tl.constexpr, HELD: tl.constexpr,
    EXPERTS: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Some rows of every choice's matrix meet all choices' vectors, and each keeps the product with its own."""
    index, vector = tl.arange(0, PADDED * ROWS), tl.arange(0, max(PADDED, _LEAST_VECTORS))
    # Choices past the end repeat the last one, and those of other ranks read the first expert.
    experts = tl.load(ids + tl.minimum(index // ROWS, CHOICES - 1))
    experts = tl.where((experts >= 0) & (experts < EXPERTS), experts, 0).to(tl.int64)
    rows = experts * WIDTH + tl.minimum(tl.program_id(0) * ROWS + index % ROWS, WIDTH - 1)
    held = load_columns(values + rows * DEPTH, 0, 1, DEPTH, HELD, HELD <= DEPTH, "evict_first")
    shares = ()  # type: tuple[tuple[tl.tensor, tl.tensor], ...]
    for choice in tl.static_range(CHOICES):
        expert = tl.load(ids + choice)
        shares += (((expert >= 0) & (expert < EXPERTS), tl.load(weights + choice)),)
    outputs = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    total = tl.load(out + outputs, outputs < WIDTH).to(tl.float32) if ADDS else tl.zeros([ROWS], tl.float32)
    wait_for_inputs(PDL)

    inputs = _load_vectors(x + vector * DEPTH, vector < CHOICES, 0, DEPTH, HELD)
    y = tl.dot(held, inputs, input_precision="ieee")
    y = _products(y, values + rows * DEPTH, x + vector * DEPTH, vector < CHOICES, HELD, DEPTH, COLUMNS, STAGES)
    y = tl.sum(tl.where((index // ROWS)[:, None] == vector[None, :], y, 0.0), 1)
    if bias is not None:
        y += tl.load(bias + rows).to(tl.float32)
    terms = _unstack(tl.trans(tl.reshape(y.to(out.dtype.element_ty).to(tl.float32), (PADDED, ROWS))))
    for choice in tl.static_range(CHOICES):
        served, share = shares[choice]
        total = tl.fma(tl.where(served, terms[choice], 0.0), tl.where(served, share, 0.0), total)
    tl.store(out + outputs, total, outputs < WIDTH)


def _down_tile(card: Card, hidden: int, choices: int) -> _Tile:
    rows = max(32 // choices, min(128 // choices, power_of_two(blocks(hidden, card.multiprocessors))), 1)
    return _Tile(rows, 64 if card.shared_memory > 200 * 1024 else 16, min(8, rows * choices // 16), 4)


def _constants(values: Tensor, tile: _Tile) -> dict[str, Any]:
    depth = values.shape[2]
    return {
        "EXPERTS": len(values),
        "DEPTH": depth,
        "ROWS": tile.rows,
        "COLUMNS": max(16, min(tile.columns, power_of_two(depth))),
        "STAGES": tile.stages,
        "num_warps": tile.warps,
        "enable_fp_fusion": False,
        **pdl_kwargs(values.device),
    }


def token_experts(x: Tensor, experts: Experts, weights: Tensor, ids: Tensor, residual: Tensor | None = None) -> Tensor:
    """For 16-bit weights."""
    up, down, choices = experts.up.values, experts.down.values, ids.shape[1]
    (_, hidden, width), ids, padded = down.shape, ids.contiguous(), power_of_two(choices)
    inner, out = x.new_empty(choices, width), x.new_empty(1, hidden) if residual is None else residual
    _ordered_up[(blocks(2 * width, _UP_TILE.rows), choices)](
        x.contiguous(), up, experts.up_bias, ids, inner,
        WIDTH=width, **gate_constants(experts.gate), **_constants(up, _UP_TILE),
    )  # fmt: skip
    tile = _down_tile(card_of(x.device), hidden, padded)
    held = max(16, min(_HELD_STEPS * tile.columns, power_of_two(width + 1) // 2))
    _ordered_down[(blocks(hidden, tile.rows),)](
        inner, down, experts.down_bias, weights, ids, out,
        ADDS=residual is not None, CHOICES=choices, PADDED=padded, HELD=held, WIDTH=hidden, **_constants(down, tile),
    )  # fmt: skip
    return out
