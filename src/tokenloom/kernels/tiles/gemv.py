"""Tiles of the one-token kernels in gpu/gemv.py."""

from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

from tokenloom.kernels.matrix import MXFP4, Format
from tokenloom.kernels.op import Platform, Tiling
from tokenloom.kernels.tiles.gemm import GemmShape, power_of_two

_MOST_PREFETCHED_BYTES = 2**24  # of a larger matrix, L2 would lose the first rows before they are read


class GemvTile(NamedTuple):
    """What one program computes, and how."""

    rows: int  # of the weight
    columns: int  # that are loaded at once
    warps: int
    prefetch: int = 0  # 1 to bring the rest of the rows into L2 while the kernel before still runs


def _four_bit_tile(rows: int, depth: int, most_columns: int, matrices: int = 1) -> GemvTile:
    """For int4 and NVFP4, where a thread has a block of 32 columns: the widest step of which little is idle."""
    steps = [columns for columns in (4096, 2048, 1024, 512, 256) if columns <= most_columns]
    columns = next((own for own in steps if -depth % own <= depth // 3), min(steps[-1], power_of_two(depth)))
    if matrices * columns < 1024:  # a narrower step would only leave more of a warp idle
        columns = 1024 // matrices
    return GemvTile(rows, columns, matrices * columns // 1024, prefetch=1)


def expert_rule(format: Format | None, rows: int, depth: int, matrices: int = 1) -> GemvTile:
    """For a router or an expert. `matrices` are those that one program sums over."""
    if format and format.in_blocks:
        return _four_bit_tile(8, depth, max(256, 8192 // matrices) if matrices > 1 else 2048, matrices)
    whole = max(8, power_of_two(depth))
    if matrices > 1:
        return GemvTile(4, min(whole, 512 if format == MXFP4 else 256), 4 if matrices <= 8 else 8, prefetch=1)
    if format == MXFP4:
        return GemvTile(16, 1024, 4, prefetch=1)
    if format and depth >= 4096 and rows < 16384 and not (format.block_columns and depth > 4096):
        # Few programs, so each takes more.
        return GemvTile(8, 4096, 8 if rows > depth or format.block_columns else 4, prefetch=1)
    columns = min(4096 if format else 2048, whole)
    return GemvTile(4 if format or rows > 512 else 2, columns, min(4, max(1, columns // 256)), prefetch=1)


def _plain_rule(rows: int, depth: int) -> GemvTile:
    if rows >= 16384:  # so many programs that their launches overlap: each takes whole rows at once
        elements, columns = 2 * min(4096, max(2048, power_of_two(depth))), 4096
    elif depth >= rows:  # few programs, so each keeps more in flight
        elements, columns = (16384, 4096) if rows <= 2048 and depth >= 4096 else (8192, 2048)
    else:
        elements, columns = 4096, 2048 if depth >= 4096 else 1024
    columns = min(columns, max(8, power_of_two(depth)))
    # A last step that is mostly empty, as with 5,120 columns by 4,096, would leave too few bytes in flight.
    if columns > 1024 and -depth % columns > columns // 8:
        return GemvTile(4 if depth < 4096 else 8, 1024, 4)
    return GemvTile(min(16, elements // columns), columns, 8 if elements >= 8192 else 4)


def rule(shape: GemmShape) -> GemvTile:
    rows, depth = shape.rows, shape.columns
    if shape.format is None:
        return _plain_rule(rows, depth)
    if shape.format.in_blocks:
        is_tall = rows >= 16384  # it has programs enough, so each thread sums more before the threads meet
        tile = _four_bit_tile(16 if is_tall and shape.format.kind == "int4" else 8, depth, 1024 if is_tall else 4096)
        return tile._replace(prefetch=int(rows * depth // 2 <= _MOST_PREFETCHED_BYTES or depth <= tile.columns))
    if shape.format == MXFP4 or depth <= 2048 or (depth == 4096 and (rows >= 16384 or not shape.format.block_columns)):
        return expert_rule(shape.format, rows, depth)
    return GemvTile(8, 1024, 4) if depth > 8192 else GemvTile(4, 2048, 4)


def candidates(platform: Platform, shape: GemmShape) -> list[GemvTile]:
    if shape.format and shape.format.in_blocks:
        tiles = [_four_bit_tile(rows, shape.columns, most) for rows in (4, 8, 16) for most in (1024, 2048, 4096)]
        return list(
            dict.fromkeys(tiles + [tile._replace(prefetch=0) for tile in tiles if tile.columns < shape.columns])
        )
    tiles = []
    for rows, columns in product((2, 4, 8, 16), (1024, 2048, 4096)):
        warps = 8 if rows * columns * shape.weight_bytes >= 16384 and columns >= 2048 else 4
        is_full = columns == 1024 or -shape.columns % columns <= columns // 2
        if 8192 <= rows * columns * shape.weight_bytes <= 16384 and is_full:
            tiles.append(GemvTile(rows, columns, warps))
    may_prefetch = [tile for tile in tiles if shape.format and tile.columns < shape.columns]
    return tiles + [tile._replace(prefetch=1) for tile in may_prefetch]


GEMV_TILING: Tiling[Any] = Tiling(
    name="gemv",
    rule=lambda platform, case: rule(case.gemm_shape),
    candidates=lambda platform, case: candidates(platform, case.gemm_shape),
    key=lambda case: str(case.gemm_shape),
    # A matrix that widens its input has the layer's norm folded in, whose arithmetic changes the best tile.
    workloads=lambda case: [replace(case, tokens=1, norm=case.rows > case.columns)],
)
