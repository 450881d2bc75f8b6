"""Tiles of the GEMM kernels that all give a token the same bits.

The matrix instructions add 16 columns at a time to a float32 sum, alike in any tile. So it is enough that one program
sums all columns in order, that blocks of scales end their sums at the same columns, and that the compiler fuses no
product with a sum.
"""

import math

from tokenloom.kernels.matrix import MXFP4
from tokenloom.kernels.op import Platform
from tokenloom.kernels.tiles import gemm, hopper_gemm
from tokenloom.kernels.tiles.gemm import GemmShape, GemmTile, gemm_tiling
from tokenloom.kernels.tiles.hopper_gemm import HopperTile

_LEAST_SIDE = 32  # rows or tokens, below which a tile would read more activations than weights
_SCALED_COLUMNS = 128  # the most that are summed ahead of their block's scale


class UnsplitTile(GemmTile):
    """A tile whose program sums all of its columns, with every product rounded."""

    __slots__ = ()

    @property
    def can_split(self) -> bool:
        return False

    @property
    def fuses_arithmetic(self) -> bool:
        return False


def _unsplit(platform: Platform, shape: GemmShape, tile: GemmTile) -> UnsplitTile:
    """Where split-K would fill the chip, smaller tiles do."""
    tokens, rows, columns, warps, stages, splits = tile
    least = 2 * _LEAST_SIDE if shape.format and shape.format.in_blocks else _LEAST_SIDE  # those need four warps
    while splits > 1 and max(tokens, rows) > least:
        tokens, rows = (tokens // 2, rows) if tokens >= rows else (tokens, rows // 2)
        splits, warps = splits // 2, min(warps, max(2, rows // 16))
    is_widened = shape.format is not None and shape.format.values_per_byte == 1
    if is_widened and platform.capability[0] == 9 and (rows < 64 or warps < 4):
        # Only wgmma: the older instruction would meet these weights' columns in another order.
        rows, columns, warps = max(64, rows), max(32, columns * min(rows, 64) // 64), 4
    if is_widened and shape.format and (block := shape.format.block_columns):
        summed = math.gcd(block, _SCALED_COLUMNS, gemm.power_of_two(max(32, shape.columns)))
        if math.gcd(columns, block) != summed:
            # The dequantised weights take about as much shared memory as one more stage.
            columns, stages = summed, max(1, min(stages, (stages + 1) * columns // summed - 1))
    return UnsplitTile(tokens, rows, columns, warps, stages)


def _of_one_instruction(shape: GemmShape) -> GemmShape:
    """MXFP4's tiles of 64 tokens and more take an instruction that meets the columns in another order."""
    if shape.format != MXFP4:
        return shape
    return shape._replace(tokens=min(shape.tokens, 16 * shape.experts or 32))


def _rule(platform: Platform, shape: GemmShape) -> UnsplitTile:
    return _unsplit(platform, shape, gemm.rule(platform, _of_one_instruction(shape)))


def _candidates(platform: Platform, shape: GemmShape) -> list[UnsplitTile]:
    tiles = gemm.candidates(platform, _of_one_instruction(shape))
    return list(dict.fromkeys(_unsplit(platform, shape, tile) for tile in tiles))


class UnsplitHopperTile(HopperTile):
    __slots__ = ()

    @property
    def fuses_arithmetic(self) -> bool:
        return False


def _hopper_candidates(platform: Platform, shape: GemmShape) -> list[UnsplitHopperTile]:
    return [UnsplitHopperTile(*tile) for tile in hopper_gemm.candidates(platform, shape) if tile.splits == 1]


def _hopper_rule(platform: Platform, shape: GemmShape) -> HopperTile:
    return hopper_gemm.most_promising(platform, shape, _hopper_candidates(platform, shape))


UNSPLIT_TILING = gemm_tiling("unsplit_gemm", _rule, _candidates)
UNSPLIT_HOPPER_TILING = gemm_tiling("unsplit_hopper_gemm", _hopper_rule, _hopper_candidates, least_tokens=8)
