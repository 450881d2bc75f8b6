"""An indexer's scores, and attention over the tokens that it chose."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.batch import AttentionMetadata
from tokenloom.kernels.gpu import launch
from tokenloom.kernels.gpu.launch import pdl_kwargs, power_of_two, wait_for_inputs
from tokenloom.kernels.gpu.rotary import locate
from tokenloom.kernels.gpu.softmax import online_softmax_step

_DOT_SIZE = 16  # the least side of a matrix product
_SCORED_KEYS = 128
_TILE_BYTES = 2**14  # of the keys that attention reads at a time


@triton.jit(do_not_specialize=["weights", "positions", "slots", "block_table", "blocks", "table_width"])
def _index_scores(
    q: tl.tensor, weights: tl.tensor, keys: tl.tensor, out: tl.tensor,
    positions: tl.tensor, slots: tl.tensor, block_table: tl.tensor, blocks: tl.tensor, table_width: tl.tensor,
    HEADS: tl.constexpr, SIZE: tl.constexpr, KEY_STRIDE: tl.constexpr, BLOCK: tl.constexpr, PAGE: tl.constexpr,
    HEAD_TILE: tl.constexpr, SIZE_TILE: tl.constexpr, KEYS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    token, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * KEYS
    head, d, candidate = tl.arange(0, HEAD_TILE), tl.arange(0, SIZE_TILE)[None, :], first + tl.arange(0, KEYS)
    wait_for_inputs(PDL)
    complete = (tl.load(positions + token) + 1) // BLOCK
    scores = tl.full([KEYS], -float("inf"), tl.float32)
    if first < complete:
        ends = tl.minimum(candidate, complete - 1) * BLOCK + (BLOCK - 1)
        locations = locate(block_table + tl.load(slots + token).to(tl.int64) * table_width, ends, PAGE)
        tile = tl.load(keys + locations[:, None] * KEY_STRIDE + d, d < SIZE, 0.0)
        queries = tl.load(q + (token * HEADS + head[:, None]) * SIZE + d, (head[:, None] < HEADS) & (d < SIZE), 0.0)
        by_head = tl.maximum(tl.dot(queries, tl.trans(tile), input_precision="ieee"), 0.0)
        if weights is not None:
            by_head *= tl.load(weights + token * HEADS + head, head < HEADS, 0.0).to(tl.float32)[:, None]
        scores = tl.where(candidate < complete, tl.sum(by_head, 0), scores)
    tl.store(out + token * blocks + candidate, scores, candidate < blocks)


@triton.jit(do_not_specialize=["chosen"])
def _sparse_attention(
    q: tl.tensor, cache: tl.tensor, locations: tl.tensor, out: tl.tensor, scale: tl.tensor, chosen: tl.tensor,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr,
    GROUP_TILE: tl.constexpr, SIZE_TILE: tl.constexpr, KEYS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    token, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    member, d = tl.arange(0, GROUP_TILE)[:, None], tl.arange(0, SIZE_TILE)[None, :]
    own, inside = ((token * KV_HEADS + kv_head) * GROUP + member) * SIZE + d, (member < GROUP) & (d < SIZE)
    wait_for_inputs(PDL)
    queries = tl.load(q + own, inside, 0.0)
    m_i = tl.full([GROUP_TILE], -1e30, tl.float32)  # finite, since a tile may have no key
    l_i, acc = tl.zeros([GROUP_TILE], tl.float32), tl.zeros([GROUP_TILE, SIZE_TILE], tl.float32)
    for first in range(0, chosen, KEYS):
        at = first + tl.arange(0, KEYS)
        location = tl.load(locations + token * chosen + at, at < chosen, -1).to(tl.int64)
        entry, is_there = cache + (location[:, None] * 2 * KV_HEADS + kv_head) * SIZE + d, location[:, None] >= 0
        keys = tl.load(entry, is_there & (d < SIZE), 0.0)
        values = tl.load(entry + KV_HEADS * SIZE, is_there & (d < SIZE), 0.0)
        m_i, l_i, acc = online_softmax_step(queries, keys, values, location[None, :] >= 0, scale, m_i, l_i, acc)
    tl.store(out + own, acc / l_i[:, None], inside)


def index_scores(
    q: Tensor, weights: Tensor | None, keys: Tensor, metadata: AttentionMetadata, blocks: int, block: int
) -> Tensor:
    """A program scores a tile of one token's candidates. Those past the context cost only their store."""
    tokens, heads, size = q.shape
    out = q.new_empty(tokens, blocks, dtype=torch.float32)
    _index_scores[(tokens, launch.blocks(blocks, _SCORED_KEYS))](
        q.contiguous(), None if weights is None else weights.contiguous(), keys, out,
        metadata.positions, metadata.slots, metadata.block_table, blocks, metadata.block_table.stride(0),
        HEADS=heads, SIZE=size, KEY_STRIDE=keys.stride(0), BLOCK=block, PAGE=metadata.page_size,
        HEAD_TILE=_tile(heads), SIZE_TILE=_tile(size), KEYS=_SCORED_KEYS, **pdl_kwargs(q.device),
    )  # fmt: skip
    return out


def sparse_attention(q: Tensor, cache: Tensor, locations: Tensor, scale: float) -> Tensor:
    """A program takes one token's queries of one KV head, and gathers their keys."""
    (tokens, heads, size), kv_heads = q.shape, cache.shape[2]
    out = q.new_empty(q.shape)
    _sparse_attention[(tokens, kv_heads)](
        q.contiguous(), cache, locations.contiguous(), out, scale * math.log2(math.e), locations.shape[1],
        GROUP=heads // kv_heads, KV_HEADS=kv_heads, SIZE=size, SIZE_TILE=_tile(size),
        GROUP_TILE=_tile(heads // kv_heads), KEYS=min(64, _TILE_BYTES // (_tile(size) * q.element_size())),
        num_stages=2, **pdl_kwargs(q.device),
    )  # fmt: skip
    return out


def _tile(size: int) -> int:
    return max(_DOT_SIZE, power_of_two(size))
