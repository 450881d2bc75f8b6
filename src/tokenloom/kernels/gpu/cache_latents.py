"""The latent's norm, the rotary embedding and the cache write."""

import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.batch import AttentionMetadata
from tokenloom.kernels.gpu.launch import pdl_kwargs, power_of_two, wait_for_inputs
from tokenloom.kernels.gpu.rotary import as_cached, locate


@triton.jit(do_not_specialize=["positions", "slots", "block_table", "table_width"])
def _cache_latents(
    q: tl.tensor, latents: tl.tensor, cache: tl.tensor, out: tl.tensor,
    positions: tl.tensor, slots: tl.tensor, block_table: tl.tensor, table: tl.tensor, norm_weight: tl.tensor,
    eps: tl.tensor, table_width: tl.tensor, token_stride: tl.tensor, head_stride: tl.tensor, latents_stride: tl.tensor,
    HEADS: tl.constexpr, RANK: tl.constexpr, ROTARY: tl.constexpr, INTERLEAVED: tl.constexpr, PAGE: tl.constexpr,
    HEAD_BLOCK: tl.constexpr, RANK_BLOCK: tl.constexpr, ROTARY_BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + token)
    entry = cache + locate(block_table + tl.load(slots + token) * table_width, position, PAGE) * (RANK + ROTARY)
    c, d, head = tl.arange(0, RANK_BLOCK), tl.arange(0, ROTARY_BLOCK)[None, :], tl.arange(0, HEAD_BLOCK)[:, None]
    gain = tl.load(norm_weight + c, c < RANK, 0.0).to(tl.float32)
    angles = table + position.to(tl.int64) * (2 * ROTARY) + d
    cos, sin = tl.load(angles, d < ROTARY), tl.load(angles + ROTARY, d < ROTARY)
    if INTERLEAVED:
        own = d % (ROTARY // 2) * 2 + d // (ROTARY // 2)
        other = own ^ 1
    else:
        own, other = d, (d + ROTARY // 2) % ROTARY
    wait_for_inputs(PDL)

    latents += token * latents_stride
    latent = tl.load(latents + c, c < RANK, 0.0).to(tl.float32)
    key = tl.load(latents + RANK + own, d < ROTARY) * cos + tl.load(latents + RANK + other, d < ROTARY) * sin
    heads, is_query = q + token * token_stride + head * head_stride, (head < HEADS) & (d < ROTARY)
    queries = tl.load(heads + own, is_query) * cos + tl.load(heads + other, is_query) * sin
    latent *= tl.rsqrt(tl.sum(latent * latent) / RANK + eps) * gain
    tl.store(entry + c, as_cached(latent, cache), c < RANK)
    tl.store(entry + RANK + d, as_cached(key, cache), d < ROTARY)
    tl.store(out + (token * HEADS + head) * ROTARY + d, queries, is_query)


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
    """MLA's norm, rotary and cache write. A program takes one token, whose key and queries share the angles."""
    (tokens, heads, rope_dim), kv_lora_rank = q.shape, len(norm_weight)
    out = q.new_empty(q.shape)
    _cache_latents[(tokens,)](
        q, latents, cache, out, metadata.positions, metadata.slots, metadata.block_table, table, norm_weight, eps,
        metadata.block_table.stride(0), q.stride(0), q.stride(1), latents.stride(0),
        HEADS=heads, RANK=kv_lora_rank, ROTARY=rope_dim, INTERLEAVED=interleaved, PAGE=metadata.page_size,
        HEAD_BLOCK=power_of_two(heads), RANK_BLOCK=power_of_two(kv_lora_rank), ROTARY_BLOCK=power_of_two(rope_dim),
        **pdl_kwargs(q.device),
    )  # fmt: skip
    return out
