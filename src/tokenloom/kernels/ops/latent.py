"""Latent attention over a paged cache of shape [locations, rank + rotary size]: a token's latent, then its rotary key.

`up` [heads, plain size + value size, rank] turns a latent into each head's key and value. Attention can run on those
(expanded), or on the latents themselves, with `up` applied to the queries and the results instead (absorbed).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenloom.kernels.batch import AttentionMetadata, DecodeMetadata, Span, query_tiles
from tokenloom.kernels.op import Case, Cost, Inputs, Kernel, Op, Platform, Random
from tokenloom.kernels.ops.attention import rotary_table
from tokenloom.kernels.ops.norm import rms_norm
from tokenloom.kernels.paged import FP8, cache_refuses, random_cache, write_cache

ABSORBED_ROWS = 32  # (token, head) pairs that share one read of the latents


class Contexts(NamedTuple):
    """What some spans attend to, laid end to end. In `spans` and `tiles`, the slot is where a context starts."""

    spans: Sequence[Span]
    tiles: Tensor
    locations: Tensor  # each context is padded to whole pages, which may hold NaN
    at_once: int  # how many latents may be expanded at a time


@dataclass(frozen=True, kw_only=True)
class LatentCase(Case):
    heads: int
    rank: int = 512
    rotary_size: int = 64
    plain_size: int = 128  # of a key, the part that is not rotated
    value_size: int = 128
    interleaved: bool = True  # rotary pairs are neighbours, not half a key apart
    cache_dtype: torch.dtype | None = None
    page_size: int = 16
    requests: int = 1  # `tokens` are shared out evenly
    past: int = 0  # cached tokens of the longest request
    ragged: bool = False  # each further request has a seventh of the past of the one before


def cache_latents(
    q: Tensor, latents: Tensor, cache: Tensor, rows: AttentionMetadata, table: Tensor, norm_weight: Tensor, eps: float,
    interleaved: bool,
) -> Tensor:  # fmt: skip
    """Norms and rotates latents [tokens, rank + rotary size] into the cache.

    Returns the rotary part of the queries, q [tokens, heads, rotary size], rotated.
    """
    rank = len(norm_weight)
    turning = torch.cat([q, latents[:, None, rank:]], 1)
    if interleaved:
        turning = torch.cat([turning[..., 0::2], turning[..., 1::2]], -1)
    cos, sin = table.index_select(0, rows.positions).chunk(2, 1)
    turned = (turning * cos).addcmul_(turning.roll(q.shape[2] // 2, -1), sin).to(q.dtype)
    entries = torch.cat([rms_norm(latents[:, :rank], norm_weight, eps), turned[:, -1]], 1)
    write_cache(cache, rows.slot_mapping, entries)
    return turned[:, :-1]


def absorbed_attention(q: Tensor, q_rotary: Tensor, cache: Tensor, rows: DecodeMetadata, scale: float) -> Tensor:
    """For q [tokens, heads, rank], each head's weighted sum of latents. The cache already holds these tokens."""
    queries, out = torch.cat([q, q_rotary], -1), q.new_empty(q.shape)
    for read in rows.reads:
        entries = cache.index_select(0, read.locations.view(-1)).to(q.dtype).unflatten(0, read.locations.shape)
        scores = (queries[read.rows].view(len(entries), -1, cache.shape[1]) @ entries.mT).float() * scale
        if read.visible is not None:
            scores.unflatten(1, (rows.query_len, -1)).masked_fill_(~read.visible.transpose(1, 2), -torch.inf)
        out[read.rows] = (scores.softmax(-1).to(q.dtype) @ entries[..., : q.shape[2]]).view(-1, *q.shape[1:])
    return out


def expanded_attention(
    q: Tensor, q_rotary: Tensor, cache: Tensor, up: Tensor, contexts: Contexts, scale: float
) -> Tensor:
    """For q [tokens, heads, plain size], each head's weighted sum of values. Only the spans' rows are written."""
    (tokens, heads, plain), rank = q.shape, up.shape[2]
    out = q.new_empty(tokens, heads, up.shape[1] - plain)
    for start, first_row, past, length in contexts.spans:
        rows = slice(first_row, first_row + length)
        entries = cache.index_select(0, contexts.locations[start : start + past + length]).to(q.dtype)
        visible = torch.ones(length, past + length, dtype=torch.bool, device=q.device).tril(past)
        together = max(1, heads * contexts.at_once // len(entries))
        for group in (slice(first, first + together) for first in range(0, heads, together)):
            keys, values = (entries[:, :rank] @ up[group].mT).tensor_split([plain], -1)
            keys = torch.cat([keys, entries[:, rank:].expand(len(keys), -1, -1)], -1)
            queries = torch.cat([q[rows, group], q_rotary[rows, group]], -1).transpose(0, 1)
            mixed = F.scaled_dot_product_attention(queries[None], keys[None], values[None], visible, scale=scale)
            out[rows, group] = mixed[0].transpose(0, 1)
    return out


def upload(values: Sequence[object], device: torch.device) -> Tensor:
    """As int32, without waiting for the device."""
    return torch.tensor(values, dtype=torch.int32, pin_memory=device.type == "cuda").to(device, non_blocking=True)


def contexts_of(spans: Sequence[Span], rows: AttentionMetadata, at_once: int) -> Contexts:
    size, device = rows.page_size, rows.block_table.device
    pages = [rows.block_table[span.slot, : -(-(span.first_position + span.length) // size)] for span in spans]
    starts = accumulate((len(held) * size for held in pages), initial=0)
    spans = [span._replace(slot=start) for span, start in zip(spans, starts, strict=False)]
    locations = torch.cat(pages)[:, None].long() * size + torch.arange(size, device=device)
    return Contexts(spans, upload(query_tiles(spans), device), locations.view(-1), at_once)


def _paged_inputs(case: LatentCase, random: Random, written: bool) -> tuple[Tensor, DecodeMetadata, list[Span]]:
    pasts = [case.past // 7**index if case.ragged else case.past for index in range(case.requests)]
    step, entry = case.tokens // case.requests, (case.rank + case.rotary_size,)
    cache, rows, spans = random_cache(random, pasts, step, case.page_size, entry, case.dtype, written=written)
    return cache.to(case.cache_dtype or case.dtype), rows, spans


def _query_inputs(case: LatentCase, random: Random, size: int) -> Inputs:
    return {
        "q": random.normal(case.tokens, case.heads, size, dtype=case.dtype),
        "q_rotary": random.normal(case.tokens, case.heads, case.rotary_size, dtype=case.dtype),
        "scale": 2 * (size + case.rotary_size) ** -0.5,
    }


def _cache_inputs(case: LatentCase, random: Random) -> Inputs:
    cache, rows, _ = _paged_inputs(case, random, written=False)
    angles = random.normal(case.past + case.tokens, case.rotary_size // 2, dtype=torch.float32, std=2.0)
    q = random.normal(case.tokens, case.heads, case.plain_size + case.rotary_size, dtype=case.dtype)
    return {
        "q": q[..., case.plain_size :],
        "latents": random.normal(case.tokens, 2 * cache.shape[1], dtype=case.dtype, std=2.0)[:, cache.shape[1] :],
        "cache": cache,
        "rows": rows,
        "table": rotary_table(angles.cos(), angles.sin()),
        "norm_weight": random.normal(case.rank, dtype=case.dtype, mean=1.0, std=0.3),
        "eps": 1e-1,
        "interleaved": case.interleaved,
    }


def _absorbed_inputs(case: LatentCase, random: Random) -> Inputs:
    cache, rows, _ = _paged_inputs(case, random, written=True)
    return _query_inputs(case, random, case.rank) | {"cache": cache, "rows": rows}


def _expanded_inputs(case: LatentCase, random: Random) -> Inputs:
    cache, rows, spans = _paged_inputs(case, random, written=True)
    up = random.normal(case.heads, case.plain_size + case.value_size, case.rank, dtype=case.dtype, std=case.rank**-0.5)
    contexts = contexts_of(spans, rows, 100 if case.ragged else expanded_at_once(case))
    return _query_inputs(case, random, case.plain_size) | {"cache": cache, "up": up, "contexts": contexts}


def expanded_at_once(case: LatentCase) -> int:
    """Latents whose keys and values take 128 MiB, so that no context is too long for memory."""
    return max(1, 2**27 // (case.heads * (case.plain_size + case.value_size) * case.dtype.itemsize))


def _cache_cost(case: LatentCase) -> Cost:
    return Cost(
        activation_bytes=2 * case.tokens * (case.rank + (case.heads + 1) * case.rotary_size) * case.dtype.itemsize
    )


def _attention_cost(case: LatentCase, row_size: int) -> Cost:
    """`row_size` is that of one head's query and result together."""
    step = case.tokens // case.requests
    pairs = case.tokens * (case.past + (step + 1) / 2)
    entry_bytes = (case.rank + case.rotary_size) * (case.cache_dtype or case.dtype).itemsize
    return Cost(
        2 * pairs * case.heads * row_size,
        (case.requests * case.past + case.tokens) * entry_bytes,
        case.tokens * case.heads * row_size * case.dtype.itemsize,
    )


def _absorbed_cost(case: LatentCase) -> Cost:
    return _attention_cost(case, 2 * case.rank + case.rotary_size)


def _expanded_cost(case: LatentCase) -> Cost:
    up = case.heads * (case.plain_size + case.value_size) * case.rank
    expansion = Cost(2 * (case.requests * case.past + case.tokens) * up, up * case.dtype.itemsize)
    return expansion + _attention_cost(case, case.plain_size + case.rotary_size + case.value_size)


def _refuses(platform: Platform, case: LatentCase) -> str | None:
    if reason := cache_refuses(platform, case.cache_dtype):
        return reason
    if case.rank > 512 or max(case.rotary_size, case.plain_size, case.value_size) > 128:
        return "takes latents up to 512, and parts of heads up to 128"
    return None


def _awkward(*tokens: int) -> list[LatentCase]:
    return [
        LatentCase(
            tokens=3 * tokens[0], requests=3, past=150, ragged=True, heads=3, rank=40, rotary_size=12, plain_size=20,
            value_size=24, interleaved=False, page_size=4,
        ),
        LatentCase(tokens=tokens[1], past=70, heads=2, rank=64, plain_size=32, value_size=32, cache_dtype=FP8),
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
    kernels=[Kernel("triton", "tokenloom.kernels.gpu.absorbed_attention:absorbed_attention", refuses=_refuses)],
    checks=[*_awkward(1, 2, 12), LatentCase(tokens=2, past=70, heads=40, cache_dtype=FP8)],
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
    kernels=[Kernel("triton", "tokenloom.kernels.gpu.expanded_attention:expanded_attention", refuses=_refuses)],
    checks=_awkward(7, 140, 1),
    benchmarks=[_like_moonlight(8192, 16, 0), _like_moonlight(8192, 1, 0), _like_moonlight(1024, 1, 32768)],
)
