"""Tiles of the GEMM kernel in gpu/gemm.py."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from itertools import product
from typing import Any, NamedTuple

from tokenloom.kernels.matrix import MXFP4, Format
from tokenloom.kernels.op import Platform, Tile, Tiling, every_bucket

COUNTERS = 1024  # of arrivals, for each matrix: no more tiles than this can be split


class GemmTile(NamedTuple):
    """What one program computes, and how."""

    tokens: int
    rows: int  # of the weight; gated, half as many outputs
    columns: int
    warps: int
    stages: int
    splits: int = 1  # programs that share a tile's columns (split-K)

    @property
    def can_split(self) -> bool:
        """Only a tile of at most 64 sums a thread has the registers to add up partial sums."""
        return self.tokens * self.rows <= 64 * 32 * self.warps

    def dequantized_columns(self, wgmma: bool) -> int:
        """Of int4 or NVFP4, those that one product takes: as many as fill 64 registers of each thread. With the older
        instruction a step has two at least, or Triton would have several warps dequantise the same rows."""
        return min(self.columns if wgmma else max(32, self.columns // 2), 128 * 32 * self.warps // self.rows)

    @property
    def fuses_arithmetic(self) -> bool:
        """Whether the compiler may join a product and a sum into one rounding, which it does tile by tile."""
        return True


class GemmShape(NamedTuple):
    """All that the best tile depends on. Every op that runs on the GEMM kernel has a `gemm_shape` of its cases."""

    tokens: int  # with experts, the pairs that this rank expects
    rows: int
    columns: int
    itemsize: int  # of the model's dtype
    format: Format | None = None
    inputs: Format | None = None
    gated: bool = False
    experts: int = 0

    @property
    def input_bytes(self) -> int:
        return 1 if self.inputs else self.itemsize

    @property
    def weight_bytes(self) -> float:
        return 1 / self.format.values_per_byte if self.format else self.itemsize

    @property
    def sums_by_steps(self) -> bool:
        """Whether each step's product is scaled or widened apart, which takes a second set of registers."""
        has_blocks = self.format is not None and self.format.values_per_byte == 1 and bool(self.format.block_columns)
        return has_blocks or (self.inputs is not None and self.inputs.kind == "fp8")

    @property
    def load(self) -> float:
        """The mean tokens of a matrix that gets any."""
        return self.tokens / self.matrices

    @property
    def matrices(self) -> float:
        """How many are expected to get any token."""
        return self.experts * (1 - (1 - 1 / self.experts) ** self.tokens) if self.experts else 1

    def bucketed(self, least: int) -> "GemmShape":
        """With the token count of all the shapes that share its tile. A dense product's are padded to `least`."""
        most = 512 * self.experts if self.experts else 8192
        return self._replace(tokens=power_of_two(min(self.tokens if self.experts else max(self.tokens, least), most)))

    def __str__(self) -> str:
        sizes = "x".join(str(size) for size in (self.experts, self.rows, self.columns) if size)
        plain = f"{8 * self.itemsize}-bit"
        return f"{sizes}{' gated' if self.gated else ''} {self.format or plain} by {self.tokens} {self.inputs or plain}"


def power_of_two(n: float) -> int:
    return 1 << (math.ceil(n) - 1).bit_length()


def token_tile(shape: GemmShape, least: int, most: int) -> int:
    """Groups are uneven: nearly twice the mean lets most of them fit one tile."""
    return min(max(least, power_of_two(1.9 * shape.load if shape.experts else shape.load)), most)


def gemm_tiling(
    name: str,
    rule: Callable[[Platform, GemmShape], Tile],
    candidates: Callable[[Platform, GemmShape], Sequence[Tile]],
    least_tokens: int = 16,
) -> Tiling[Any]:
    """For a kernel whose ops' cases all have a `gemm_shape`."""
    rule, candidates = functools.cache(rule), functools.cache(candidates)
    return Tiling(
        name=name,
        rule=lambda platform, case: rule(platform, case.gemm_shape.bucketed(least_tokens)),
        candidates=lambda platform, case: candidates(platform, case.gemm_shape.bucketed(least_tokens)),
        key=lambda case: str(case.gemm_shape.bucketed(least_tokens)),
        workloads=lambda case: [
            own for own in every_bucket(case) if own.gemm_shape.experts or own.tokens >= least_tokens
        ],
    )


def _fitted(shape: GemmShape, tokens: int, rows: int, step_bytes: int, warps: int, room: int) -> GemmTile:
    """With as many stages as fit into `room` bytes of shared memory, by an upper bound on what they take."""
    blocks = [format.block_columns for format in (shape.format, shape.inputs) if format and format.block_columns]
    columns = min(int(step_bytes / shape.weight_bytes), power_of_two(max(32, shape.columns)))
    if blocks and shape.format != MXFP4:
        columns = min(columns, 4 * math.gcd(columns, *blocks))  # a step is unrolled over its blocks
    stage = columns * (rows * shape.weight_bytes + tokens * shape.input_bytes)
    stage += 4 * (rows + tokens) * math.ceil(columns / math.gcd(columns, *blocks)) if blocks else 0
    is_dequantized = shape.format is not None and shape.inputs is None
    dequantized = rows * columns * shape.itemsize if is_dequantized else 0
    return GemmTile(tokens, rows, columns, warps, min(8, int((room - dequantized) // stage)))


def _room(platform: Platform, residents: int) -> int:
    """The shared memory of each of that many programs on one SM; the driver keeps 1 KiB for each."""
    return (platform.shared_memory + 1024) // residents - 1024


def _programs(shape: GemmShape, tile: GemmTile) -> int:
    token_tiles = math.ceil(shape.matrices) * math.ceil(shape.load / tile.tokens)
    return token_tiles * math.ceil(shape.rows / tile.rows) * tile.splits


def _splits(platform: Platform, shape: GemmShape, tile: GemmTile) -> list[GemmTile]:
    """The tile, and those of its splits that make no more than two programs for each SM."""
    counts = (2, 3, 4, 6, 8) if tile.can_split and not shape.experts else ()
    split = [tile._replace(splits=count) for count in counts if shape.columns >= 2 * count * tile.columns]
    return [tile, *(own for own in split if _programs(shape, own) <= min(2 * platform.multiprocessors, COUNTERS))]


def _microseconds(platform: Platform, shape: GemmShape, tile: GemmTile) -> float:
    """A model of a dense product of few tokens, fitted on an H200: the time for all weights to leave memory, for the
    busiest SM to take in its share with the activations, and for the partial sums to meet."""
    programs_an_sm = math.ceil(_programs(shape, tile) / platform.multiprocessors)
    column_bytes = tile.rows * shape.weight_bytes + tile.tokens * shape.input_bytes
    busiest = programs_an_sm * shape.columns / tile.splits * column_bytes / 80e3
    memory = shape.rows * shape.columns * shape.weight_bytes / 4.4e6
    joining = 1.5 + tile.splits * tile.rows * tile.tokens / 20e3 if tile.splits > 1 else 0.0
    return math.hypot(busiest, memory) + joining


def _outline(shape: GemmShape, tokens: int) -> tuple[int, int, int]:
    """The rows, bytes of a row in each step, and warps that suit the kind of product."""
    if shape.itemsize == 4 and not shape.inputs:
        return 64, int(32 * shape.weight_bytes), 4
    if shape.format == MXFP4:  # two warps keep to the older matrix instruction, whose operands need no shared memory
        return (64, 64, 2) if tokens < 64 else (128, 32, 4)
    if shape.format and not shape.inputs:
        return (32, 256, 2) if tokens <= 32 else (128, 64, 4 if tokens == 64 else 8)
    if shape.experts and tokens <= 32 and not shape.inputs:
        return 128, 256, 8
    if shape.experts and shape.gated and shape.load < 2:
        return 128, 128, 8
    if shape.experts or shape.tokens > 256:
        return 256, 128, 8
    return (64, 256, 4) if tokens <= 32 else (128, 128, 8)


def _four_bit_tiles(platform: Platform, shape: GemmShape, outlines: Iterable[tuple[int, int, int]]) -> list[GemmTile]:
    """For int4 and NVFP4: those tokens, rows and columns, with each split that the card has room for.

    A warp waits for its product before it dequantises the next, so an SM needs several programs to keep busy.
    """
    assert shape.format is not None
    wgmma, sms, tiles = platform.capability[0] == 9, platform.multiprocessors, []
    for tokens, rows, columns in outlines:
        whole = GemmTile(tokens, rows, min(columns, power_of_two(max(32, shape.columns))), max(4, rows // 32), 0)
        chunk = whole.dequantized_columns(wgmma)
        # Of scales and zero points, each load takes four bytes a thread at least.
        loads = 2 if (shape.format.block_columns or 32) % 32 else 1
        scales = loads * (rows * chunk // 32 * (shape.itemsize + 1) + 2 * 4 * 32 * whole.warps)
        stage = whole.columns * (rows // 2 + tokens * shape.itemsize) + whole.columns // chunk * scales
        # Only for wgmma does every version of Triton keep the dequantised weights out of shared memory.
        dequantized = 0 if wgmma and shape.itemsize == 2 else rows * chunk * shape.itemsize
        counts = (2, 3, 4, 6, 8) if whole.can_split and not shape.experts else ()
        split = [whole._replace(splits=count) for count in counts if shape.columns >= 2 * count * whole.columns]
        for tile in (whole, *(own for own in split if _programs(shape, own) <= 4 * sms)):
            residents = range(min(4, math.ceil(_programs(shape, tile) / sms)), 0, -1)
            depths = [(_room(platform, count) - dequantized) // stage for count in residents]
            tiles += [tile._replace(stages=min(6, depth)) for depth in depths if depth >= 3][:1]
    return tiles


def _four_bit_microseconds(platform: Platform, shape: GemmShape, tile: GemmTile) -> float:
    """As `_microseconds`, with the time to dequantise and to multiply: counted from instructions, and not fitted."""
    programs_an_sm = max(2, math.ceil(_programs(shape, tile) / platform.multiprocessors))
    column = (tile.rows / 2 + 2 * tile.tokens) / 160e3 + tile.rows * (1 / 150e3 + tile.tokens / 7e6)
    joining = 1.5 + tile.splits * tile.rows * tile.tokens / 20e3 if tile.splits > 1 else 0.0
    return programs_an_sm * shape.columns / tile.splits * column + joining


def _four_bit_outlines(shape: GemmShape) -> list[tuple[int, int, int]]:
    """The last one fits every card."""
    if shape.itemsize == 4:
        return [(token_tile(shape, 16, 32), 64, 32)]
    tokens, wide = token_tile(shape, 16, 128), 128 if shape.columns % 256 else 256
    if tokens <= 32:
        return [(tokens, 128, 128), (tokens, 64, wide if tokens == 16 else 128)]
    return [(tokens, 128, 8192 // tokens), (64, 128, 64), (64, 64, 128)]


def rule(platform: Platform, shape: GemmShape) -> GemmTile:
    if shape.format and shape.format.in_blocks:
        options = _four_bit_tiles(platform, shape, _four_bit_outlines(shape))
        return min(options, key=lambda option: _four_bit_microseconds(platform, shape, option))
    sms = platform.multiprocessors
    tokens = token_tile(shape, 16, 64 if shape.sums_by_steps else 128)
    rows, step_bytes, warps = _outline(shape, tokens)
    # Smaller tiles where large ones would leave SMs idle, or leave too little shared memory for a pipeline.
    while (tile := _fitted(shape, tokens, rows, step_bytes, warps, _room(platform, 1))).stages < 3 or (
        rows > 64 and _programs(shape, tile) < 0.7 * sms
    ):
        rows, tokens = (rows // 2, tokens) if rows > 64 or tokens == 16 else (rows, tokens // 2)
        warps = min(warps, max(2, rows // 16))
    if not shape.experts:
        halved = [_fitted(shape, tokens // 2, rows, 2 * step_bytes, warps, _room(platform, 1))] if tokens >= 64 else []
        options = [split for own in (tile, *halved) if own.stages >= 3 for split in _splits(platform, shape, own)]
        tile = min(options, key=lambda option: _microseconds(platform, shape, option))
    # Programs that share an SM hide each other's start and end.
    for residents in range(min(3, math.ceil(_programs(shape, tile) / sms)), 1, -1):
        step_bytes = int(tile.columns * shape.weight_bytes)
        if (stages := _fitted(shape, tile.tokens, rows, step_bytes, warps, _room(platform, residents)).stages) >= 3:
            return tile._replace(stages=stages)
    return tile


def candidates(platform: Platform, shape: GemmShape) -> list[GemmTile]:
    if shape.format and shape.format.in_blocks:
        outlines = _four_bit_outlines(shape)
        if shape.itemsize == 2:
            tokens = outlines[0][0]
            outlines += product([tokens], (64, 128, 256), (128, 256) if tokens <= 32 else (64, 128))
        options = _four_bit_tiles(platform, shape, dict.fromkeys(outlines))
        return sorted(options, key=lambda option: _four_bit_microseconds(platform, shape, option))[:16]
    usual = rule(platform, shape)
    most = token_tile(shape, 16, 64 if shape.sums_by_steps else 128)
    _, usual_bytes, usual_warps = _outline(shape, most)
    tiles = []
    for tokens, rows, step_bytes, residents in product(
        (most, most // 2) if most >= (32 if shape.experts else 64) else (most,),
        (usual.rows // 2, usual.rows, usual.rows * 2),
        (usual_bytes, usual_bytes // 2 if usual_bytes == 256 else usual_bytes * 2),
        (1, 2, 3),
    ):
        warps = usual_warps if shape.format and not shape.inputs else min(8, rows // 16)
        tile = _fitted(shape, tokens, rows, step_bytes, warps, _room(platform, residents))
        sums = rows * tokens * (2 if shape.sums_by_steps else 1) // (32 * warps)
        if tile.stages >= 3 and min(64, usual.rows) <= rows <= 256 and sums <= 128:
            least = (residents - 1) * platform.multiprocessors
            tiles += [own for own in _splits(platform, shape, tile) if _programs(shape, own) > least]
    return list(dict.fromkeys(tiles))


GEMM_TILING = gemm_tiling("gemm", rule, candidates)
