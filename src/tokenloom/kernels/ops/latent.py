"""Multi-head latent attention (MLA) over a paged cache of [locations, kv_lora_rank + qk_rope_head_dim].

A location holds a token's latent, then its rotary key. `up` [heads, qk_nope_head_dim + v_head_dim, kv_lora_rank] turns
a latent into each head's key and value. Attention can run on those (expanded), or on the latents themselves, with `up`
applied to the queries and the results instead (weight absorption).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tokenloom.kernels.batch import AttentionMetadata, DecodeMetadata, Span, query_tiles
from tokenloom.kernels.op import Case, Cost, Inputs, Kernel, Op, Platform, Random
from tokenloom.kernels.ops.attention import rotary_table
from tokenloom.kernels.ops.masks import dense_batches
from tokenloom.kernels.ops.norm import rms_norm
from tokenloom.kernels.paged import FP8, cache_refuses, random_cache, write_cache
from tokenloom.kernels.tiles.attention import EXPANDED_TILING
from tokenloom.kernels.upload import upload

ABSORBED_ROWS = 32  # (token, head) pairs that share one read of the latents


class Contexts(NamedTuple):
    """The cached contexts of some spans, end to end. In `spans` and `tiles`, the slot is where a context starts."""

    spans: Sequence[Span]
    tiles: Tensor
    locations: Tensor  # each context is padded to whole pages, which may hold NaN
    at_once: int  # how many latents may be expanded at a time


@dataclass(frozen=True, kw_only=True)
class LatentCase(Case):
    heads: int
    kv_lora_rank: int = 512
    qk_rope_head_dim: int = 64
    qk_nope_head_dim: int = 128  # of a key, the part that is not rotated
    v_head_dim: int = 128
    interleaved: bool = True  # rotary pairs are neighbours, not half a key apart
    cache_dtype: torch.dtype | None = None
    page_size: int = 16
    requests: int = 1  # `tokens` are shared out evenly
    past: int = 0  # cached tokens of the longest request
    ragged: bool = False  # each further request has a seventh of the past of the one before

    # The names under which these sizes were released, for plug-ins' `refuses`.
    rank = property(lambda self: self.kv_lora_rank)
    rotary_size = property(lambda self: self.qk_rope_head_dim)
    plain_size = property(lambda self: self.qk_nope_head_dim)
    value_size = property(lambda self: self.v_head_dim)


def cache_latents(
    q: Tensor,
    latents: Tensor,
    cache: Tensor,
    metadata: AttentionMetadata,
    table: Tensor,
    norm_weight: Tensor,
    eps: float,
    interleaved: bool,
) -> Tensor:
    """Norms and rotates latents [tokens, kv_lora_rank + qk_rope_head_dim] into the cache.

    Returns the rotary part of the queries, q [tokens, heads, qk_rope_head_dim], rotated.
    """
    kv_lora_rank = len(norm_weight)
    unrotated = torch.cat([q, latents[:, None, kv_lora_rank:]], 1)
    if interleaved:
        unrotated = torch.cat([unrotated[..., 0::2], unrotated[..., 1::2]], -1)
    cos, sin = table.index_select(0, metadata.positions).chunk(2, 1)
    rotated = (unrotated * cos).addcmul_(unrotated.roll(q.shape[2] // 2, -1), sin).to(q.dtype)
    entries = torch.cat([rms_norm(latents[:, :kv_lora_rank], norm_weight, eps), rotated[:, -1]], 1)
    write_cache(cache, metadata.slot_mapping, entries)
    return rotated[:, :-1]


def absorbed_attention(q: Tensor, q_rotary: Tensor, cache: Tensor, metadata: DecodeMetadata, scale: float) -> Tensor:
    """MLA on the latents, for q [tokens, heads, kv_lora_rank]. The cache already holds these tokens."""
    queries, out = torch.cat([q, q_rotary], -1), q.new_empty(q.shape)
    for dense in dense_batches(metadata):
        entries = cache.index_select(0, dense.locations.view(-1)).to(q.dtype).unflatten(0, dense.locations.shape)
        scores = (queries[dense.rows].view(len(entries), -1, cache.shape[1]) @ entries.mT).float() * scale
        if dense.mask is not None:
            scores.unflatten(1, (metadata.query_len, -1)).masked_fill_(~dense.mask.transpose(1, 2), -torch.inf)
        out[dense.rows] = (scores.softmax(-1).to(q.dtype) @ entries[..., : q.shape[2]]).view(-1, *q.shape[1:])
    return out


def expanded_attention(
    q: Tensor, q_rotary: Tensor, cache: Tensor, up: Tensor, contexts: Contexts, scale: float
) -> Tensor:
    """MLA on expanded keys and values, for q [tokens, heads, qk_nope_head_dim]. Only the spans' rows are written."""
    (tokens, heads, nope_dim), kv_lora_rank = q.shape, up.shape[2]
    out = q.new_empty(tokens, heads, up.shape[1] - nope_dim)
    for start, first_row, past, length in contexts.spans:
        rows = slice(first_row, first_row + length)
        entries = cache.index_select(0, contexts.locations[start : start + past + length]).to(q.dtype)
        mask = torch.ones(length, past + length, dtype=torch.bool, device=q.device).tril(past)
        together = max(1, heads * contexts.at_once // len(entries))
        for group in (slice(first, first + together) for first in range(0, heads, together)):
            keys, values = (entries[:, :kv_lora_rank] @ up[group].mT).tensor_split([nope_dim], -1)
            keys = torch.cat([keys, entries[:, kv_lora_rank:].expand(len(keys), -1, -1)], -1)
            queries = torch.cat([q[rows, group], q_rotary[rows, group]], -1).transpose(0, 1)
            attn_output = F.scaled_dot_product_attention(queries[None], keys[None], values[None], mask, scale=scale)
            out[rows, group] = attn_output[0].transpose(0, 1)
    return out


def contexts_of(spans: Sequence[Span], metadata: AttentionMetadata, at_once: int) -> Contexts:
    size, device = metadata.page_size, metadata.block_table.device
    pages = [metadata.block_table[span.slot, : -(-(span.first_position + span.length) // size)] for span in spans]
    starts = accumulate((len(held) * size for held in pages), initial=0)
    spans = [span._replace(slot=start) for span, start in zip(spans, starts, strict=False)]
    locations = torch.cat(pages)[:, None].long() * size + torch.arange(size, device=device)
    return Contexts(spans, upload(query_tiles(spans), device, np.int32), locations.view(-1), at_once)


def _paged_inputs(case: LatentCase, random: Random, written: bool) -> tuple[Tensor, DecodeMetadata, list[Span]]:
    pasts = [case.past // 7**index if case.ragged else case.past for index in range(case.requests)]
    step, entry = case.tokens // case.requests, (case.kv_lora_rank + case.qk_rope_head_dim,)
    cache, metadata, spans = random_cache(random, pasts, step, case.page_size, entry, case.dtype, written=written)
    return cache.to(case.cache_dtype or case.dtype), metadata, spans


def _query_inputs(case: LatentCase, random: Random, size: int) -> Inputs:
    return {
        "q": random.normal(case.tokens, case.heads, size, dtype=case.dtype),
        "q_rotary": random.normal(case.tokens, case.heads, case.qk_rope_head_dim, dtype=case.dtype),
        "scale": 2 * (size + case.qk_rope_head_dim) ** -0.5,
    }


def _cache_inputs(case: LatentCase, random: Random) -> Inputs:
    cache, metadata, _ = _paged_inputs(case, random, written=False)
    angles = random.normal(case.past + case.tokens, case.qk_rope_head_dim // 2, dtype=torch.float32, std=2.0)
    q = random.normal(case.tokens, case.heads, case.qk_nope_head_dim + case.qk_rope_head_dim, dtype=case.dtype)
    return {
        "q": q[..., case.qk_nope_head_dim :],
        "latents": random.normal(case.tokens, 2 * cache.shape[1], dtype=case.dtype, std=2.0)[:, cache.shape[1] :],
        "cache": cache,
        "metadata": metadata,
        "table": rotary_table(angles.cos(), angles.sin()),
        "norm_weight": random.normal(case.kv_lora_rank, dtype=case.dtype, mean=1.0, std=0.3),
        "eps": 1e-1,
        "interleaved": case.interleaved,
    }


def _absorbed_inputs(case: LatentCase, random: Random) -> Inputs:
    cache, metadata, _ = _paged_inputs(case, random, written=True)
    return _query_inputs(case, random, case.kv_lora_rank) | {"cache": cache, "metadata": metadata}


def _expanded_inputs(case: LatentCase, random: Random) -> Inputs:
    cache, metadata, spans = _paged_inputs(case, random, written=True)
    up = random.normal(
        case.heads,
        case.qk_nope_head_dim + case.v_head_dim,
        case.kv_lora_rank,
        dtype=case.dtype,
        std=case.kv_lora_rank**-0.5,
    )
    contexts = contexts_of(spans, metadata, 100 if case.ragged else expanded_at_once(case))
    return _query_inputs(case, random, case.qk_nope_head_dim) | {"cache": cache, "up": up, "contexts": contexts}


def expanded_at_once(case: LatentCase) -> int:
    """How many latents to expand at a time: 128 MiB of keys and values, so that no context is too long for memory."""
    return max(1, 2**27 // (case.heads * (case.qk_nope_head_dim + case.v_head_dim) * case.dtype.itemsize))


def _cache_cost(case: LatentCase) -> Cost:
    return Cost(
        activation_bytes=2
        * case.tokens
        * (case.kv_lora_rank + (case.heads + 1) * case.qk_rope_head_dim)
        * case.dtype.itemsize
    )


def _attention_cost(case: LatentCase, row_size: int) -> Cost:
    """`row_size` is that of one head's query and result together."""
    step = case.tokens // case.requests
    pairs = case.tokens * (case.past + (step + 1) / 2)
    entry_bytes = (case.kv_lora_rank + case.qk_rope_head_dim) * (case.cache_dtype or case.dtype).itemsize
    return Cost(
        2 * pairs * case.heads * row_size,
        (case.requests * case.past + case.tokens) * entry_bytes,
        case.tokens * case.heads * row_size * case.dtype.itemsize,
    )


def _absorbed_cost(case: LatentCase) -> Cost:
    return _attention_cost(case, 2 * case.kv_lora_rank + case.qk_rope_head_dim)


def _expanded_cost(case: LatentCase) -> Cost:
    up = case.heads * (case.qk_nope_head_dim + case.v_head_dim) * case.kv_lora_rank
    expansion = Cost(2 * (case.requests * case.past + case.tokens) * up, up * case.dtype.itemsize)
    return expansion + _attention_cost(case, case.qk_nope_head_dim + case.qk_rope_head_dim + case.v_head_dim)


def _refuses(platform: Platform, case: LatentCase) -> str | None:
    if reason := cache_refuses(platform, case.cache_dtype):
        return reason
    if case.kv_lora_rank > 512 or case.qk_rope_head_dim > 128 or max(case.qk_nope_head_dim, case.v_head_dim) > 256:
        return "takes latents up to 512, rotary keys up to 128, and other parts of heads up to 256"
    return None


def _absorbed_refuses(platform: Platform, case: LatentCase) -> str | None:
    is_cramped = platform.device_type == "cuda" and platform.shared_memory < 128 * 1024
    if is_cramped and case.kv_lora_rank * case.dtype.itemsize > 1024:
        return "needs 128 KiB of shared memory for such latents in float32"
    return _refuses(platform, case)


def _awkward(*tokens: int) -> list[LatentCase]:
    return [
        LatentCase(
            tokens=3 * tokens[0], requests=3, past=150, ragged=True, heads=3, kv_lora_rank=40, qk_rope_head_dim=12,
            qk_nope_head_dim=20, v_head_dim=24, interleaved=False, page_size=4,
        ),
        LatentCase(
            tokens=tokens[1], past=70, heads=2, kv_lora_rank=64, qk_nope_head_dim=32, v_head_dim=32, cache_dtype=FP8
        ),
        LatentCase(tokens=tokens[2], past=130, heads=3),
    ]  # fmt: skip


def _like_moonlight(tokens: int, requests: int, past: int) -> LatentCase:
    return LatentCase(tokens=tokens, requests=requests, past=past, heads=16)


CACHE_LATENTS = Op(
    name="cache_latents",
    reference=cache_latents,
    inputs=_cache_inputs,
    cost=_cache_cost,
    kernels=[Kernel("triton", "tokenloom.kernels.gpu.cache_latents:cache_latents", refuses=_refuses)],
    checks=_awkward(2, 3, 1),
    benchmarks=[_like_moonlight(8192, 1, 0)],
    mutates=["cache"],
)
ABSORBED_ATTENTION = Op(
    name="absorbed_attention",
    reference=absorbed_attention,
    inputs=_absorbed_inputs,
    cost=_absorbed_cost,
    kernels=[
        Kernel("triton", "tokenloom.kernels.gpu.absorbed_attention:absorbed_attention", refuses=_absorbed_refuses)
    ],
    checks=[*_awkward(1, 2, 12), LatentCase(tokens=2, past=70, heads=40, cache_dtype=FP8, page_size=1)],
    benchmarks=[
        _like_moonlight(1, 1, 512),
        _like_moonlight(1, 1, 32768),
        _like_moonlight(32, 32, 8192),
        LatentCase(tokens=32, requests=32, past=8192, heads=128),
    ],
    reference_is_capturable=False,
)
EXPANDED_ATTENTION = Op(
    name="expanded_attention",
    reference=expanded_attention,
    inputs=_expanded_inputs,
    cost=_expanded_cost,
    kernels=[
        Kernel(
            "triton",
            "tokenloom.kernels.gpu.expanded_attention:expanded_attention",
            refuses=_refuses,
            tiling=EXPANDED_TILING,
        )
    ],
    checks=[
        LatentCase(tokens=20, past=70, heads=2, kv_lora_rank=32, qk_nope_head_dim=192, v_head_dim=256),
        *_awkward(7, 140, 1),
    ],
    benchmarks=[_like_moonlight(8192, 16, 0), _like_moonlight(8192, 1, 0), _like_moonlight(1024, 1, 32768)],
)
