"""Tiles of the Hopper GEMM in gpu/hopper_gemm/."""

import math
from collections.abc import Iterable
from itertools import product
from typing import NamedTuple

from tokenloom.kernels.matrix import MXFP4, Format
from tokenloom.kernels.op import Platform
from tokenloom.kernels.packing import BLOCK
from tokenloom.kernels.tiles.gemm import GemmShape, gemm_tiling, token_tile

EVENLY = 1024  # so many splits that every program gets the same number of steps (stream-K)
MOST_STORED_DIRECTLY = 64 * 32  # results of a warpgroup; more go through shared memory, for wide stores
_FP8_COLUMNS = 128  # of a step: the tensor cores sum no more by themselves
# By a weight's bits, and up to so many tokens: the most weights that a program has asked for and not yet got.
_PACED_WEIGHTS = {4: [(32, 64 * 1024)], 8: [(32, 96 * 1024), (64, 64 * 1024)], 16: [(32, 48 * 1024)]}
_MOST_REGISTERS = {1: 232, 2: 96}  # of a multiplying thread, by the programs on an SM; the loaders take the rest


class HopperTile(NamedTuple):
    """What a program computes at a time, and how."""

    tokens: int
    rows: int  # of the weight
    columns: int  # of a step
    stages: int
    splits: int = 1  # programs for each tile, as far as there are SMs
    residents: int = 1  # programs on each SM

    @property
    def warpgroups(self) -> int:
        """Those that multiply; each takes 64 or 128 rows."""
        return min(2, self.rows // 64)

    @property
    def fuses_arithmetic(self) -> bool:
        """Whether the compiler may join a product and a sum into one rounding, which it does tile by tile."""
        return True


def hopper_refusal(platform: Platform, shape: GemmShape) -> str | None:
    format = shape.format
    if platform.capability != (9, 0) or platform.interprets_triton:
        return "is for Hopper"
    if format and format.values_per_byte == 1 and not (shape.inputs and shape.inputs.kind == "fp8"):
        return "takes 8-bit weights only as fp8, with fp8 activations"
    if shape.inputs and shape.inputs.block_columns not in (None, _FP8_COLUMNS):
        return f"takes scales by rows or by {_FP8_COLUMNS} columns"
    if shape.itemsize != 2 and not shape.inputs:
        return "takes 16-bit activations"
    if format and format.kind == "int4" and (format.block_columns or BLOCK) % BLOCK:
        return f"a scale must cover a multiple of {BLOCK} columns"
    if format == MXFP4 and not shape.experts:
        return "takes MXFP4 only for experts, whose activations it reorders"
    rows = 32 if shape.gated else 16
    if not shape.rows * shape.columns or shape.rows % rows or shape.columns % 16:
        return f"takes multiples of {rows} rows and 16 columns"
    return None


def _registers_needed(format: Format | None, tile: HopperTile) -> int:
    rows = tile.rows // tile.warpgroups
    sums = rows * tile.tokens // 128
    if format is None:
        return sums + 40
    if format.kind == "fp8":
        return 2 * sums + (tile.tokens // 4 if format.block_columns else 0) + 40
    return sums + rows * tile.columns // 256 + 40


def registers(format: Format | None, tile: HopperTile) -> int:
    """For each multiplying thread, with some to spare. What is left lets the next kernel start on the same SM."""
    wanted = math.ceil(_registers_needed(format, tile) * 1.3 / 8) * 8
    return min(max(96, wanted), _MOST_REGISTERS[tile.residents])


def steps_in_flight(format: Format | None, tile: HopperTile) -> int:
    """Of weights. The inputs come later and queue behind them, and 4-bit products have no time to make up for that."""
    limits = _PACED_WEIGHTS[4 if format and format.values_per_byte == 2 else 8 if format else 16]
    weights = next((own for tokens, own in limits if tile.tokens <= tokens), None)
    return tile.stages if weights is None else min(tile.stages, max(1, weights // (tile.rows * tile.columns)))


def _fitted(platform: Platform, shape: GemmShape, tile: HopperTile) -> HopperTile | None:
    """With as many stages as fit."""
    stage = tile.columns * (tile.rows * shape.weight_bytes + tile.tokens * shape.input_bytes) + 24
    stage += 4 * tile.tokens if shape.inputs else 4
    results = tile.rows * tile.tokens // (2 if shape.gated else 1)
    transposing = min(2 * results, 32768) if results > MOST_STORED_DIRECTLY * tile.warpgroups else 0
    room = (platform.shared_memory + 1024) // tile.residents - 1024
    stages = min(12, int((room - transposing - 1024) // stage))
    fits = stages >= 3 and _registers_needed(shape.format, tile) <= _MOST_REGISTERS[tile.residents]
    return tile._replace(stages=stages) if fits else None


def _tiles(shape: GemmShape, tile: HopperTile) -> int:
    return math.ceil(shape.matrices) * math.ceil(shape.load / tile.tokens) * math.ceil(shape.rows / tile.rows)


def _outlines(shape: GemmShape) -> list[tuple[int, int, int]]:
    """Tokens, rows and columns."""
    most = token_tile(shape, 8, 128 if shape.format else 256)
    token_sizes = (most, most // 2) if most >= (16 if shape.experts else 64) else (most,)
    if shape.inputs:
        return list(product(token_sizes, (128, 256), [_FP8_COLUMNS]))
    is_tall = shape.rows >= 16384 and (shape.format is not None or shape.tokens > 64)
    row_sizes = (128, 256) if shape.experts or is_tall or shape.tokens > 512 else (64, 128, 256)
    outlines = product(token_sizes, row_sizes, (128, 256) if shape.format or most <= 32 else (64, 128))
    return [(tokens, rows, columns) for tokens, rows, columns in outlines if tokens <= 2 * rows]


def candidates(platform: Platform, shape: GemmShape) -> list[HopperTile]:
    tiles = []
    # Two programs of a dense matrix might land on one SM, and leave another idle.
    for outline, residents in product(_outlines(shape), (1, 2) if shape.experts else (1,)):
        if tile := _fitted(platform, shape, HopperTile(*outline, 0, residents=residents)):
            count, programs = _tiles(shape, tile), residents * platform.multiprocessors
            splits = [1, EVENLY] if count < 6 * programs else [1]
            splits += [own for own in (2, 3, 4) if own * count <= programs and not shape.experts]
            tiles += [tile._replace(splits=own) for own in splits]
    return tiles


def _step_microseconds(shape: GemmShape, tile: HopperTile) -> float:
    """For one SM to take in a step's operands, or to multiply them."""
    loaded = tile.columns * (tile.rows * shape.weight_bytes + tile.tokens * shape.input_bytes)
    if shape.inputs:
        return loaded / 100e3
    weights = tile.rows * tile.columns
    multiplying = weights * tile.tokens * shape.input_bytes / 12e6 + 0.16 / (tile.warpgroups * tile.residents)
    return max(loaded / 129e3, multiplying + (weights / 85e3 if shape.weight_bytes < 1 else 0))


def _microseconds(platform: Platform, shape: GemmShape, tile: HopperTile) -> float:
    """A model of a product, fitted on an H200: the time for all weights to leave memory, for the busiest SM to take its
    steps, and for its sums to meet and be stored."""
    tiles, tile_steps = _tiles(shape, tile), math.ceil(shape.columns / tile.columns)
    programs = min(platform.multiprocessors * tile.residents, tiles * tile.splits)
    steps = math.ceil(tiles * tile_steps / programs) if tile.splits > 1 else math.ceil(tiles / programs) * tile_steps
    busiest = steps * math.ceil(programs / platform.multiprocessors) * _step_microseconds(shape, tile)
    sums = tile.rows * tile.tokens
    ends = 0.0 if shape.inputs else math.ceil(steps / tile_steps) * sums / 33e3
    if steps % tile_steps:
        later_parts = math.ceil(tile_steps / steps) - (0 if tile_steps % steps else 1)
        ends += 1.0 + (later_parts * sums / 10e3 if shape.inputs else (later_parts + 0.7) * sums / 6.6e3)
    return math.hypot(busiest, shape.matrices * shape.rows * shape.columns * shape.weight_bytes / 4.4e6) + ends


def most_promising(platform: Platform, shape: GemmShape, tiles: Iterable[HopperTile]) -> HopperTile:
    return min(tiles, key=lambda tile: _microseconds(platform, shape, tile))


def rule(platform: Platform, shape: GemmShape) -> HopperTile:
    if not shape.experts:
        # For few tokens, 256 rows of 16 bits leave room for too few stages, which the model does not know.
        most_rows = 128 if shape.format is None and shape.tokens <= 128 else 256
        return most_promising(platform, shape, (own for own in candidates(platform, shape) if own.rows <= most_rows))
    tokens = token_tile(shape, 8, 128 if not shape.inputs and shape.load > 64 else 64)
    # Dequantising has long chains of instructions, which more warps hide.
    outlines = [(128, 2), (256, 1), (128, 1)] if not shape.inputs else [(256, 1), (128, 1)]
    options = (HopperTile(tokens, rows, 128, 0, residents=residents) for rows, residents in outlines)
    tile = next(own for option in options if (own := _fitted(platform, shape, option)))
    is_few = _tiles(shape, tile) < 1.5 * tile.residents * platform.multiprocessors
    return tile._replace(splits=EVENLY) if is_few else tile


HOPPER_TILING = gemm_tiling("hopper_gemm", rule, candidates)
