"""Attention over a paged cache of shape [locations, 2, kv heads, head size]: each token's keys, then its values."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from tokenloom.kernels.batch import AttentionMetadata, DecodeMetadata, PrefillMetadata, query_tiles
from tokenloom.kernels.op import Case, Cost, Inputs, Kernel, Op, Platform, Random
from tokenloom.kernels.ops.masks import DenseBatch, dense_batches
from tokenloom.kernels.ops.norm import rms_norm
from tokenloom.kernels.paged import FP8, cache_refuses, random_cache, write_cache
from tokenloom.kernels.tiles.attention import DECODE_TILING, PREFILL_TILING
from tokenloom.kernels.tiles.hopper_attention import HOPPER_TILING, TILES
from tokenloom.kernels.tiles.token_attention import TOKEN_TILING, WARP_KEYS


class Rotation(NamedTuple):
    """The transform of queries and keys ahead of attention: an optional QK-norm, then the rotary embedding."""

    table: Tensor  # [positions, 2, rotary size] float32: cosines, and sines with the first half negated
    query_norm: Tensor | None = None
    key_norm: Tensor | None = None
    eps: float = 0.0


@dataclass(frozen=True, kw_only=True)
class AttentionCase(Case):
    heads: int
    kv_heads: int
    head_size: int
    rotary_size: int | None = None
    window: int | None = None
    qk_norm: bool = False
    sinks: bool = False
    cache_dtype: torch.dtype | None = None
    page_size: int = 16
    requests: int = 1  # `tokens` are shared out evenly
    past: int = 0  # cached tokens of the longest request
    ragged: bool = False  # each further request has a third of the past of the one before
    one_token_each: bool = False  # there are as many requests as tokens, whatever `requests` says

    @property
    def query_len(self) -> int:
        return 1 if self.one_token_each else self.tokens // self.requests

    @property
    def batch_size(self) -> int:
        return self.tokens if self.one_token_each else self.requests


def rotate_and_cache(qkv: Tensor, cache: Tensor, metadata: AttentionMetadata, rotation: Rotation) -> Tensor:
    """Splits qkv [tokens, heads + 2 * kv heads, head size], caches keys and values, and returns the queries."""
    kv_heads = cache.shape[2]
    heads = qkv.shape[1] - 2 * kv_heads
    qk = qkv[:, :-kv_heads]
    if rotation.query_norm is not None and rotation.key_norm is not None:
        weight = torch.cat([rotation.query_norm.expand(heads, -1), rotation.key_norm.expand(kv_heads, -1)])
        qk = rms_norm(qk.float(), weight, rotation.eps)
    cos, sin = rotation.table.index_select(0, metadata.rotary_rows).chunk(2, 1)
    size = cos.shape[-1]
    unrotated = qk if size == qk.shape[-1] else qk[..., :size]
    rotated = (unrotated * cos).addcmul_(unrotated.roll(size // 2, -1), sin)
    qk = (rotated if unrotated is qk else torch.cat([rotated, qk[..., size:]], -1)).to(qkv.dtype)
    write_cache(cache, metadata.slot_mapping, torch.stack([qk[:, heads:], qkv[:, -kv_heads:]], 1))
    return qk[:, :heads]


def prefill_attention(
    q: Tensor, cache: Tensor, metadata: PrefillMetadata | DecodeMetadata, scale: float, sinks: Tensor | None = None
) -> Tensor:
    """Causal attention of q [tokens, heads, head size] over the cache, which already holds these tokens."""
    batches = dense_batches(metadata)
    if len(batches) == 1:
        return _attend(q, cache, batches[0], scale, sinks)
    out = q.new_empty(q.shape)
    for dense in batches:
        out[dense.rows] = _attend(q[dense.rows], cache, dense, scale, sinks)
    return out


def decode_attention(
    qkv: Tensor, cache: Tensor, metadata: DecodeMetadata, rotation: Rotation, scale: float, sinks: Tensor | None = None
) -> Tensor:
    """`rotate_and_cache` and attention in one, for a few tokens a request."""
    return prefill_attention(rotate_and_cache(qkv, cache, metadata, rotation), cache, metadata, scale, sinks)


def _attend(q: Tensor, cache: Tensor, dense: DenseBatch, scale: float, sinks: Tensor | None) -> Tensor:
    requests, context = dense.locations.shape
    _, heads, size = q.shape
    kv = cache.index_select(0, dense.locations.view(-1)).to(q.dtype).view(requests, context, 2, -1, size)
    keys, values = kv.permute(2, 0, 3, 1, 4).unbind()
    mask = dense.mask
    if len(q) == requests and sinks is None:
        # A KV head's queries stand in for rows, so that its keys are read once.
        grouped = q.view(requests, keys.shape[1], -1, size)
        return F.scaled_dot_product_attention(grouped, keys, values, mask, scale=scale).reshape(q.shape)
    queries = q.view(requests, -1, heads, size).transpose(1, 2)
    if sinks is not None:
        # A sink is one more key, with a fixed score and a value of zero.
        keys, values = F.pad(keys, (0, 0, 0, 1)), F.pad(values, (0, 0, 0, 1))
        bias = q.new_zeros(*queries.shape[:3], context + 1)
        if mask is not None:
            bias[..., :-1].masked_fill_(~mask, -torch.inf)
        bias[..., -1] = sinks[:, None]
        mask = bias
    out = F.scaled_dot_product_attention(queries, keys, values, mask, scale=scale, enable_gqa=True)
    return out.transpose(1, 2).reshape(q.shape)


def _paged_inputs(case: AttentionCase, random: Random, decodes: bool, written: bool) -> Inputs:
    pasts = [case.past // 3**index if case.ragged else case.past for index in range(case.batch_size)]
    step, entry = case.query_len, (2, case.kv_heads, case.head_size)
    cache, metadata, spans = random_cache(
        random, pasts, step, case.page_size, entry, case.dtype, written=written, window=case.window
    )
    tiles = torch.tensor(query_tiles(spans), dtype=torch.int32, device=random.device)
    prefill = PrefillMetadata(
        metadata.positions, metadata.slots, metadata.block_table, metadata.page_size, metadata.window, spans, tiles
    )
    return {"cache": cache.to(case.cache_dtype or case.dtype), "metadata": metadata if decodes else prefill}


def _rotation_inputs(case: AttentionCase, random: Random) -> Inputs:
    half = (case.rotary_size or case.head_size) // 2
    angles = random.normal(case.past + case.tokens, half, dtype=torch.float32, std=2.0)
    norms = [random.normal(case.head_size, dtype=case.dtype, mean=1.0, std=0.3) for _ in range(2)]
    table = rotary_table(angles.cos(), angles.sin())
    return {
        "qkv": random.normal(case.tokens, case.heads + 2 * case.kv_heads, case.head_size, dtype=case.dtype),
        "rotation": Rotation(table, norms[0], norms[1], 1e-2) if case.qk_norm else Rotation(table),
    }


def rotary_table(cos: Tensor, sin: Tensor) -> Tensor:
    """`Rotation.table` from [positions, rotary size / 2] cosines and sines."""
    return torch.stack([torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)], 1)


def _score_inputs(case: AttentionCase, random: Random) -> Inputs:
    sinks = random.normal(case.heads, dtype=case.dtype, mean=2.0) if case.sinks else None
    return {"scale": 2 * case.head_size**-0.5, "sinks": sinks}


def _rotate_inputs(case: AttentionCase, random: Random) -> Inputs:
    return _rotation_inputs(case, random) | _paged_inputs(case, random, decodes=False, written=False)


def _prefill_inputs(case: AttentionCase, random: Random) -> Inputs:
    q = random.normal(case.tokens, case.heads, case.head_size, dtype=case.dtype)
    return {"q": q} | _paged_inputs(case, random, decodes=False, written=True) | _score_inputs(case, random)


def _decode_inputs(case: AttentionCase, random: Random) -> Inputs:
    paged = _paged_inputs(case, random, decodes=True, written=False)
    return _rotation_inputs(case, random) | paged | _score_inputs(case, random)


def _rotate_cost(case: AttentionCase) -> Cost:
    elements = case.tokens * (case.heads + 2 * case.kv_heads) * case.head_size
    return Cost(activation_bytes=2 * elements * case.dtype.itemsize)


def _attention_cost(case: AttentionCase) -> Cost:
    step = case.query_len
    reach = case.window or case.past + step

    def pairs_up_to(length: int) -> int:
        rising = min(length, reach)
        return rising * (rising + 1) // 2 + (length - rising) * reach

    pairs = case.batch_size * (pairs_up_to(case.past + step) - pairs_up_to(case.past))
    keys = case.batch_size * (min(case.past, reach - 1) + step)
    return Cost(
        4 * pairs * case.heads * case.head_size,
        2 * keys * case.kv_heads * case.head_size * (case.cache_dtype or case.dtype).itemsize,
        2 * case.tokens * case.heads * case.head_size * case.dtype.itemsize,
    )


def _peer(case: AttentionCase, random: Random) -> Callable[[], Tensor]:
    """PyTorch's attention on keys that lie in one piece, by cuDNN where it applies. No rotary, no cache write."""
    step = case.query_len
    context = min(case.past, case.window or case.past) + step
    q = random.normal(case.batch_size, case.heads, step, case.head_size, dtype=case.dtype)
    keys, values = random.normal(2, case.batch_size, case.kv_heads, context, case.head_size, dtype=case.dtype)
    order = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]

    def attend() -> Tensor:
        with sdpa_kernel(order, set_priority=True):
            return F.scaled_dot_product_attention(q, keys, values, is_causal=not case.past, enable_gqa=True)

    return attend


def _refuses(platform: Platform, case: AttentionCase) -> str | None:
    if reason := cache_refuses(platform, case.cache_dtype):
        return reason
    largest = 512 if case.dtype.itemsize == 2 else 256
    return f"takes head sizes up to {largest}" if case.head_size > largest else None


def _hopper_refuses(platform: Platform, case: AttentionCase) -> str | None:
    if platform.capability != (9, 0):
        return "needs compute capability 9.0"
    if case.dtype.itemsize != 2 or (case.cache_dtype or case.dtype) != case.dtype:
        return "takes 16-bit queries and caches"
    return None if case.head_size in TILES else f"takes the head sizes {', '.join(map(str, TILES))}"


def _token_refuses(platform: Platform, case: AttentionCase) -> str | None:
    if case.query_len > 1:
        return "takes one token a request"
    if case.page_size % WARP_KEYS:
        return f"takes pages of a multiple of {WARP_KEYS} tokens"
    if case.head_size > 256 or case.heads // case.kv_heads > (16 if case.head_size <= 128 else 8):
        return "a KV head's queries would not fit into registers"
    return _hopper_refuses(platform, case)


def _awkward(tokens: tuple[int, int, int, int]) -> list[AttentionCase]:
    return [
        AttentionCase(tokens=3 * tokens[0], requests=3, past=300, ragged=True, heads=6, kv_heads=2, head_size=64),
        AttentionCase(
            tokens=2 * tokens[1], requests=2, past=200, ragged=True, heads=2, kv_heads=2, head_size=32, window=70,
            sinks=True, page_size=4,
        ),
        AttentionCase(tokens=tokens[2], heads=5, kv_heads=1, head_size=80, rotary_size=40, qk_norm=True, window=4),
        AttentionCase(tokens=tokens[3], past=130, heads=4, kv_heads=1, head_size=128, qk_norm=True, cache_dtype=FP8),
    ]  # fmt: skip


def _like_8b(tokens: int, requests: int, past: int) -> AttentionCase:
    return AttentionCase(tokens=tokens, requests=requests, past=past, heads=32, kv_heads=8, head_size=128)


def _like_27b(tokens: int, requests: int, past: int) -> AttentionCase:
    return AttentionCase(tokens=tokens, requests=requests, past=past, heads=24, kv_heads=4, head_size=256)


def _like_gpt_oss(tokens: int, requests: int, past: int, window: int | None = None) -> AttentionCase:
    return AttentionCase(
        tokens=tokens, requests=requests, past=past, heads=64, kv_heads=8, head_size=64, sinks=True, window=window
    )


ROTATE_AND_CACHE = Op(
    name="rotate_and_cache",
    reference=rotate_and_cache,
    inputs=_rotate_inputs,
    cost=_rotate_cost,
    kernels=[Kernel("triton", "tokenloom.kernels.gpu.rotary:rotate_and_cache", refuses=_refuses)],
    checks=_awkward((1, 5, 12, 3)),
    benchmarks=[_like_8b(8192, 1, 0)],
    mutates=["cache"],
)
PREFILL_ATTENTION = Op(
    name="prefill_attention",
    reference=prefill_attention,
    inputs=_prefill_inputs,
    cost=_attention_cost,
    peer=_peer,
    kernels=[
        Kernel(
            "gluon",
            "tokenloom.kernels.gpu.hopper_attention:prefill_attention",
            priority=20,
            refuses=_hopper_refuses,
            tiling=HOPPER_TILING,
        ),
        Kernel(
            "triton",
            "tokenloom.kernels.gpu.prefill_attention:prefill_attention",
            refuses=_refuses,
            tiling=PREFILL_TILING,
        ),
    ],
    checks=[
        *_awkward((7, 150, 12, 1)),
        AttentionCase(
            tokens=40,
            requests=2,
            past=200,
            ragged=True,
            heads=7,
            kv_heads=1,
            head_size=128,
            window=70,
            sinks=True,
            page_size=4,
        ),
        AttentionCase(
            tokens=6, requests=2, past=2100, ragged=True, heads=1, kv_heads=1, head_size=256, sinks=True, page_size=256
        ),
        AttentionCase(tokens=40, past=50, heads=2, kv_heads=1, head_size=512),
        AttentionCase(tokens=10, requests=2, past=1600, ragged=True, heads=1, kv_heads=1, head_size=48, sinks=True),
    ],
    benchmarks=[
        _like_8b(8192, 16, 0),
        _like_8b(8192, 1, 0),
        _like_8b(1024, 1, 32768),
        _like_8b(100, 1, 50_000),
        _like_27b(8192, 1, 0),
        _like_gpt_oss(8192, 4, 0, window=128),
    ],
    reference_is_capturable=False,
)
DECODE_ATTENTION = Op(
    name="decode_attention",
    reference=decode_attention,
    inputs=_decode_inputs,
    cost=_attention_cost,
    peer=_peer,
    kernels=[
        Kernel(
            "gluon", "tokenloom.kernels.gpu.token_attention:decode_attention", 20, _token_refuses, tiling=TOKEN_TILING
        ),
        Kernel(
            "triton", "tokenloom.kernels.gpu.decode_attention:decode_attention", refuses=_refuses, tiling=DECODE_TILING
        ),
    ],
    checks=[
        # More requests than the interpreter's chip runs at once, then more queries than one program takes.
        AttentionCase(tokens=9, requests=9, past=300, heads=1, kv_heads=1, head_size=32),
        AttentionCase(tokens=5, past=40, heads=8, kv_heads=1, head_size=512, rotary_size=16, qk_norm=True),
        *_awkward((1, 3, 6, 1)),
        AttentionCase(heads=12, kv_heads=1, head_size=128, rotary_size=40, qk_norm=True, page_size=32),
        AttentionCase(
            tokens=2, requests=2, past=400, ragged=True, heads=6, kv_heads=1, head_size=256, window=300, sinks=True
        ),
    ],
    benchmarks=[
        _like_8b(1, 1, 512),
        _like_8b(1, 1, 32768),
        _like_8b(16, 16, 8192),
        _like_8b(80, 80, 2000),
        _like_8b(128, 128, 2048),
        _like_27b(64, 64, 1150),
        _like_gpt_oss(128, 128, 640),
    ],
    mutates=["cache"],
    reference_is_capturable=False,
)
