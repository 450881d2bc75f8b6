"""What a program's warps share: its run of steps, the ring, and where a tile lies."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

_BAND = gl.constexpr(8)  # tiles of tokens that pass over the same weights together, for L2


class Run(NamedTuple):
    """A program's steps, numbered through all tiles. After a tile it skips those of the other programs, if any."""

    start: gl.tensor
    end: gl.tensor
    skip: gl.tensor
    length: gl.tensor
    tile_steps: gl.tensor
    row_tiles: gl.tensor
    tokens: gl.tensor
    token_tiles: gl.tensor  # see `sort_inputs`; None if dense


class Ring(NamedTuple):
    weights: gl.shared_memory_descriptor  # for each stage, one for each warpgroup
    inputs: gl.shared_memory_descriptor
    input_scales: gl.shared_memory_descriptor
    weights_came: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor  # of inputs
    empty: gl.shared_memory_descriptor


class Operands(NamedTuple):
    """What is read and written without TMA."""

    x_scales: gl.tensor
    scales: gl.tensor
    zeros: gl.tensor
    row_scales: gl.tensor
    bias: gl.tensor
    out: gl.tensor
    order: gl.tensor
    partials: gl.tensor
    arrivals: gl.tensor
    pairs_a_row: gl.tensor
    width: gl.tensor
    depth: gl.tensor
    multiplier: gl.tensor
    adds: gl.tensor


class Part(NamedTuple):
    """The steps of one tile that fall to this program."""

    group: gl.tensor
    first: gl.tensor  # of its tokens, or pairs
    first_own: gl.tensor  # those before it belong to the tile before
    end: gl.tensor  # of the group's
    row_tile: gl.tensor
    first_step: gl.tensor
    end_step: gl.tensor


@gluon.jit
def locate(run: Run, position: gl.tensor, TOKENS: gl.constexpr) -> Part:
    tile, first_step = position // run.tile_steps, position % run.tile_steps
    end_step = gl.minimum(run.tile_steps, first_step + run.end - position)
    if run.token_tiles is None:
        first_tile, within = tile // (_BAND * run.row_tiles) * _BAND, tile % (_BAND * run.row_tiles)
        band = gl.minimum(gl.cdiv(run.tokens, TOKENS) - first_tile, _BAND)
        group, own, end, row_tile = gl.to_tensor(0), (first_tile + within % band) * TOKENS, run.tokens, within // band
        first = gl.minimum(own, gl.maximum(end - TOKENS, 0))  # TMA is slow to fill in rows past the end
    else:
        entry, row_tile = run.token_tiles + 4 * (tile // run.row_tiles), tile % run.row_tiles
        group, first, end = gl.load(entry), gl.load(entry + 1), gl.load(entry + 2)
        own = first
    return Part(group, first, own, end, row_tile, first_step, end_step)


@gluon.jit
def advance(ring: Ring, stage: gl.tensor, phase: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    wraps = stage == ring.full.shape[0] - 1
    return gl.where(wraps, 0, stage + 1), gl.where(wraps, phase ^ 1, phase)


@gluon.jit
def source_rows(operands: Operands, pairs: gl.tensor, end: gl.tensor) -> gl.tensor:
    """The rows of the unsorted activations."""
    rows = gl.minimum(pairs, end - 1)
    if operands.order is not None:
        rows = gl.load(operands.order + rows) // operands.pairs_a_row
    return rows


@gluon.jit
def weight_rows(index: gl.tensor, width: gl.tensor, GATED: gl.constexpr) -> gl.tensor:
    """Which rows of its matrix the tiles have at these places. Those past the end count as the last one."""
    if GATED:
        return gl.minimum(index // 16 * 8 + index % 8, width - 1) + index // 8 % 2 * width
    else:
        return gl.minimum(index, width - 1)
