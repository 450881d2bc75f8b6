"""Tiles of the Hopper GEMM in gpu/hopper_gemm.py."""

import math
from itertools import product
from typing import NamedTuple

from tokenloom.kernels.matrix import MXFP4, Format
from tokenloom.kernels.op import Platform
from tokenloom.kernels.tiles.gemm import GemmShape, gemm_tiling, token_tile

STEP_COLUMNS = 128
EVENLY = 1024  # so many splits that every program gets the same number of steps (stream-K)
_MOST_REGISTERS = {1: 232, 2: 96}  # of a multiplying thread, by the programs on an SM; the loaders take the rest


class HopperTile(NamedTuple):
    """What a program computes at a time, and how."""

    tokens: int
    rows: int  # of the weight: 64 or 128 for each of two warpgroups
    stages: int
    splits: int = 1  # programs for each tile, as far as there are SMs
    residents: int = 1  # programs on each SM


def hopper_refusal(platform: Platform, shape: GemmShape) -> str | None:
    if platform.capability != (9, 0) or platform.interprets_triton:
        return "is for Hopper"
    if shape.format != MXFP4 and not (shape.inputs and shape.inputs.kind == "fp8"):
        return "takes MXFP4, and fp8 with fp8 activations"
    if shape.inputs and shape.inputs.block_columns not in (None, STEP_COLUMNS):
        return f"takes scales by rows or by {STEP_COLUMNS} columns"
    rows = 32 if shape.gated else 16
    if not shape.rows * shape.columns or shape.rows % rows or shape.columns % 16:
        return f"takes multiples of {rows} rows and 16 columns"
    return None


def _registers_needed(format: Format | None, tokens: int, rows: int) -> int:
    sums = rows * tokens // 256
    if format == MXFP4:
        return sums + rows // 4 + 40
    return 2 * sums + (tokens // 4 if format and format.block_columns else 0) + 40


def registers(format: Format | None, tile: HopperTile) -> int:
    """For each multiplying thread, with some to spare. What is left lets the next kernel start on the same SM."""
    wanted = math.ceil(_registers_needed(format, tile.tokens, tile.rows) * 1.3 / 8) * 8
    return min(max(96, wanted), _MOST_REGISTERS[tile.residents])


def _fitted(platform: Platform, shape: GemmShape, tokens: int, rows: int, residents: int) -> HopperTile | None:
    """With as many stages as fit."""
    stage = STEP_COLUMNS * (rows * shape.weight_bytes + tokens * shape.input_bytes) + 4 * tokens + 16
    transposing = min(rows * tokens * (1 if shape.gated else 2), 32768) + 1024  # the results pass through here
    room = (platform.shared_memory + 1024) // residents - 1024
    stages = min(12, int((room - transposing) // stage))
    fits = stages >= 3 and _registers_needed(shape.format, tokens, rows) <= _MOST_REGISTERS[residents]
    return HopperTile(tokens, rows, stages, residents=residents) if fits else None


def _tiles(shape: GemmShape, tile: HopperTile) -> int:
    return math.ceil(shape.matrices) * math.ceil(shape.load / tile.tokens) * math.ceil(shape.rows / tile.rows)


def candidates(platform: Platform, shape: GemmShape) -> list[HopperTile]:
    most = token_tile(shape, 8 if shape.experts else 16, 128)
    token_sizes = (most, most // 2) if most >= (16 if shape.experts else 64) else (most,)
    tiles = []
    for tokens, rows, residents in product(token_sizes, (128, 256), (1, 2) if shape.experts else (1,)):
        if tile := _fitted(platform, shape, tokens, rows, residents):
            count, programs = _tiles(shape, tile), residents * platform.multiprocessors
            splits = [1, EVENLY] if count < 6 * programs else [1]
            splits += [own for own in (2, 3, 4) if own * count <= programs and not shape.experts]
            tiles += [tile._replace(splits=own) for own in splits]
    return tiles


def _microseconds(platform: Platform, shape: GemmShape, tile: HopperTile) -> float:
    """A model of a dense product, fitted on an H200: the time for all weights to leave memory, for the busiest SM to
    take in its steps, and for the partial sums to meet."""
    tiles, tile_steps = _tiles(shape, tile), math.ceil(shape.columns / STEP_COLUMNS)
    programs = min(platform.multiprocessors, tiles * tile.splits)
    steps = math.ceil(tiles * tile_steps / programs) if tile.splits > 1 else math.ceil(tiles / programs) * tile_steps
    busiest = steps * STEP_COLUMNS * (tile.rows + tile.tokens) / 100e3
    joining = 0.0
    if steps % tile_steps:
        later_parts = math.ceil(tile_steps / steps) - (0 if tile_steps % steps else 1)
        joining = 1.0 + later_parts * tile.rows * tile.tokens / 10e3
    return math.hypot(busiest, shape.rows * shape.columns / 4.4e6) + joining


def rule(platform: Platform, shape: GemmShape) -> HopperTile:
    if not shape.experts:
        return min(candidates(platform, shape), key=lambda tile: _microseconds(platform, shape, tile))
    tokens = token_tile(shape, 8, 128 if shape.format == MXFP4 and shape.load > 64 else 64)
    # Dequantising has long chains of instructions, which more warps hide.
    outlines = [(128, 2), (256, 1), (128, 1)] if shape.format == MXFP4 else [(256, 1), (128, 1)]
    tile = next(own for rows, residents in outlines if (own := _fitted(platform, shape, tokens, rows, residents)))
    is_few = _tiles(shape, tile) < 1.5 * tile.residents * platform.multiprocessors
    return tile._replace(splits=EVENLY) if is_few else tile


HOPPER_TILING = gemm_tiling("hopper_gemm", rule, candidates)
