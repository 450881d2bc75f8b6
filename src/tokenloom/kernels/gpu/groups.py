"""How the programs of a grouped GEMM share out the experts' tokens, whose counts only the device knows."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.gpu.launch import blocks, pdl_kwargs, power_of_two, wait_for_inputs


class Groups(NamedTuple):
    """The pairs of a token and an expert, listed by expert, and how many each expert has."""

    order: Tensor
    sizes: Tensor
    running_totals: bool = False

    def most_tiles(self, tile_tokens: int) -> int:
        """Enough tiles of tokens for any sizes."""
        pairs = self.order.shape[0]
        return min(pairs, pairs // tile_tokens + self.sizes.shape[0])


@triton.jit
def find_group(
    sizes: tl.tensor, groups: tl.tensor, tile: tl.tensor,
    PADDED_GROUPS: tl.constexpr, TOTALS: tl.constexpr, TOKENS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """For a tile of tokens: its group, its first pair, the end of the group, and how many tiles have any pair."""
    each = tl.arange(0, PADDED_GROUPS)
    counts = tl.load(sizes + each, each < groups, 0)
    if TOTALS:
        counts -= tl.load(sizes + each - 1, (each > 0) & (each < groups), 0)
    tiles = tl.cdiv(counts, TOKENS)
    tile_ends = tl.cumsum(tiles)
    is_before = tile_ends <= tile
    is_own = (tile_ends > tile) & (tile_ends - tiles <= tile)
    first = tl.sum(tl.where(is_before, counts, tl.where(is_own, (tile - tile_ends + tiles) * TOKENS, 0)))
    return tl.sum(is_before.to(tl.int32)), first, tl.sum(tl.where(is_before | is_own, counts, 0)), tl.sum(tiles)


@triton.jit
def _in_fp4_order(row: tl.tensor) -> tl.tensor:
    """Column 32t + 8j + 4e + p of each 128 goes to 32j + 8p + 2t + e; see hopper_gemm/four_bits.py."""
    return tl.ravel(tl.permute(tl.reshape(row, (row.shape[0] // 128, 4, 4, 2, 4)), (0, 2, 4, 1, 3)))


@triton.jit(do_not_specialize=["groups", "tiles", "pairs_a_row"])
def _sort_inputs(
    x: tl.tensor, order: tl.tensor, sizes: tl.tensor, out: tl.tensor, token_tiles: tl.tensor,
    groups: tl.tensor, tiles: tl.tensor, pairs_a_row: tl.tensor,
    DEPTH: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr, FOR_FP4: tl.constexpr,
    PADDED_GROUPS: tl.constexpr, TOTALS: tl.constexpr, TOKENS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The first programs list a tile each, and the others copy a row each."""
    program = tl.program_id(0)
    wait_for_inputs(PDL)
    if program < tiles:
        group, first, end, used = find_group(sizes, groups, program, PADDED_GROUPS, TOTALS, TOKENS)
        tl.store(token_tiles + 4 * program, group)
        tl.store(token_tiles + 4 * program + 1, first)
        tl.store(token_tiles + 4 * program + 2, end)
        tl.store(token_tiles + 4 * program + 3, used)
    else:
        pair, columns = (program - tiles).to(tl.int64), tl.arange(0, BLOCK)
        source = (tl.load(order + pair) // pairs_a_row).to(tl.int64)
        row = tl.load(x + source * DEPTH + columns, columns < DEPTH, 0.0)
        tl.store(out + pair * PADDED + columns, _in_fp4_order(row) if FOR_FP4 else row, columns < PADDED)


def sort_inputs(x: Tensor, groups: Groups, tile_tokens: int, for_fp4: bool) -> tuple[Tensor, Tensor]:
    """For a kernel that cannot gather: each pair's row of x, by expert, and each tile's results of `find_group`."""
    pairs, depth, count, tiles = len(groups.order), x.shape[1], len(groups.sizes), groups.most_tiles(tile_tokens)
    out = x.new_empty(pairs, blocks(depth, 128) * 128 if for_fp4 else depth)
    token_tiles, block = x.new_empty(tiles, 4, dtype=torch.int32), power_of_two(out.shape[1])
    _sort_inputs[(tiles + pairs,)](
        x, groups.order, groups.sizes, out, token_tiles, count, tiles, pairs // len(x),
        DEPTH=depth, PADDED=out.shape[1], BLOCK=block, FOR_FP4=for_fp4, PADDED_GROUPS=power_of_two(count),
        TOTALS=groups.running_totals, TOKENS=tile_tokens,
        num_warps=min(8, max(1, block * x.element_size() // 2048)), **pdl_kwargs(x.device),
    )  # fmt: skip
    return out, token_tiles
