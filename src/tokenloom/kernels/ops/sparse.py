"""Sparse attention: an indexer scores a request's cached tokens, and a query attends to only the best of them."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenloom.kernels.batch import AttentionMetadata
from tokenloom.kernels.op import Case, Cost, Inputs, Kernel, Op, Platform, Random
from tokenloom.kernels.paged import FP8, cache_refuses, random_cache


@dataclass(frozen=True, kw_only=True)
class IndexCase(Case):
    heads: int
    head_size: int
    block: int = 1  # tokens that are chosen together
    page_size: int = 16
    requests: int = 1  # `tokens` are shared out evenly
    past: int = 0  # cached tokens of the longest request; each further one has a third of the one before


@dataclass(frozen=True, kw_only=True)
class SparseCase(Case):
    heads: int
    kv_heads: int
    head_size: int
    chosen: int  # keys for each query
    cache_dtype: torch.dtype | None = None


def index_scores(
    q: Tensor, weights: Tensor | None, keys: Tensor, metadata: AttentionMetadata, blocks: int, block: int
) -> Tensor:
    """[tokens, blocks] float32: the sum over heads of weight * relu(q . key), or -inf for a block that ends later.

    q is [tokens, heads, size], and `weights` [tokens, heads] or all ones. In the cache `keys` [locations, size], whose
    rows may lie apart, a block of `block` tokens has its key at its last token.
    """
    scores = q.new_full((len(q), blocks), -torch.inf, dtype=torch.float32)
    for slot in metadata.slots.unique():
        rows = (metadata.slots == slot).nonzero()[:, 0]
        positions = metadata.positions[rows]
        ends = torch.arange(min(blocks, (int(positions.max()) + 1) // block), device=q.device) * block + block - 1
        by_head = (q[rows].float() @ keys[metadata.locate(slot, ends)].float().T).relu_()
        summed = (by_head if weights is None else by_head.mul_(weights[rows, :, None])).sum(1)
        scores[rows, : len(ends)] = summed.masked_fill_(ends > positions[:, None], -torch.inf)
    return scores


def sparse_attention(q: Tensor, cache: Tensor, locations: Tensor, scale: float) -> Tensor:
    """Attention of q [tokens, heads, size] over each token's own cache `locations` [tokens, chosen], int32.

    A negative location stands for no key. Each token has at least one key.
    """
    is_key = locations >= 0
    entries = cache[locations.clamp(min=0)].to(q.dtype).masked_fill_(~is_key[..., None, None, None], 0)
    keys, values = entries.permute(2, 0, 3, 1, 4).unbind()
    grouped = q.unflatten(1, (cache.shape[2], -1))
    return F.scaled_dot_product_attention(grouped, keys, values, is_key[:, None, None], scale=scale).reshape(q.shape)


def _index_inputs(case: IndexCase, random: Random) -> Inputs:
    pasts, step = [case.past // 3**index for index in range(case.requests)], case.tokens // case.requests
    cache, metadata, _ = random_cache(
        random, pasts, step, case.page_size, (2, case.head_size), case.dtype, written=True
    )
    weights = random.normal(case.tokens, case.heads, dtype=case.dtype) if case.block == 1 else None
    return {
        "q": random.normal(case.tokens, case.heads, case.head_size, dtype=case.dtype),
        "weights": weights,
        "keys": cache[:, 1],
        "metadata": metadata,
        "blocks": metadata.block_table.shape[1] * case.page_size // case.block,
        "block": case.block,
    }


def _sparse_inputs(case: SparseCase, random: Random) -> Inputs:
    cache = random.normal(2 * case.chosen, 2, case.kv_heads, case.head_size, dtype=case.dtype)
    cache[0] = torch.nan
    locations = random.integers(1, len(cache), case.tokens, case.chosen)
    locations[0, :-1] = -1
    return {
        "q": random.normal(case.tokens, case.heads, case.head_size, dtype=case.dtype),
        "cache": cache.to(case.cache_dtype or case.dtype),
        "locations": locations,
        "scale": 2 * case.head_size**-0.5,
    }


def _index_cost(case: IndexCase) -> Cost:
    blocks = (case.past + case.tokens // case.requests) // case.block
    key_bytes = case.requests * blocks * case.head_size * case.dtype.itemsize
    return Cost(2 * case.tokens * blocks * case.heads * case.head_size, key_bytes, 4 * case.tokens * blocks)


def _sparse_cost(case: SparseCase) -> Cost:
    entry_bytes = 2 * case.kv_heads * case.head_size * (case.cache_dtype or case.dtype).itemsize
    pairs = case.tokens * case.chosen
    return Cost(4 * pairs * case.heads * case.head_size, pairs * entry_bytes)


def _index_refuses(platform: Platform, case: IndexCase) -> str | None:
    return "takes up to 64 heads of up to 128" if case.heads > 64 or case.head_size > 128 else None


def _sparse_refuses(platform: Platform, case: SparseCase) -> str | None:
    if case.head_size > 256 or case.heads > 32 * case.kv_heads:
        return "takes heads of up to 256, and up to 32 for each KV head"
    return cache_refuses(platform, case.cache_dtype)


INDEX_SCORES = Op(
    name="index_scores",
    reference=index_scores,
    inputs=_index_inputs,
    cost=_index_cost,
    kernels=[Kernel("triton", "tokenloom.kernels.gpu.sparse:index_scores", refuses=_index_refuses)],
    checks=[
        IndexCase(tokens=4, requests=2, past=140, heads=20, head_size=24, page_size=4),
        IndexCase(tokens=3, past=290, heads=4, head_size=128, block=4),
    ],
    benchmarks=[
        IndexCase(past=32768, heads=64, head_size=128),
        IndexCase(tokens=256, past=8192, heads=64, head_size=128),
    ],
    reference_is_capturable=False,
)
SPARSE_ATTENTION = Op(
    name="sparse_attention",
    reference=sparse_attention,
    inputs=_sparse_inputs,
    cost=_sparse_cost,
    kernels=[Kernel("triton", "tokenloom.kernels.gpu.sparse:sparse_attention", refuses=_sparse_refuses)],
    checks=[
        SparseCase(tokens=2, heads=6, kv_heads=2, head_size=40, chosen=75),
        SparseCase(tokens=2, heads=2, kv_heads=1, head_size=256, chosen=11, cache_dtype=FP8),
    ],
    benchmarks=[SparseCase(tokens=tokens, heads=16, kv_heads=2, head_size=256, chosen=2051) for tokens in (1, 128)],
)
