"""QK-norm, rotary embedding and the cache write."""

import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.batch import AttentionMetadata
from tokenloom.kernels.gpu.fp8 import to_fp8
from tokenloom.kernels.gpu.launch import blocks, pdl_kwargs, power_of_two, wait_for_inputs
from tokenloom.kernels.ops.attention import Rotation

_TOKENS = 8
_ELEMENTS_AT_ONCE = tl.constexpr(1024)  # of a token's queries


@triton.jit
def rotation_factors(
    table: tl.tensor, norm: tl.tensor, positions: tl.tensor,
    SIZE: tl.constexpr, ROTARY: tl.constexpr, BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """What each element, and its partner in the other half, is multiplied by: [rows, BLOCK] each."""
    d = tl.arange(0, BLOCK)[None, :]
    at = table + positions[:, None].to(tl.int64) * (2 * ROTARY) + d
    own = tl.load(at, d < ROTARY, 1.0)
    other = tl.load(at + ROTARY, d < ROTARY, 0.0)
    if norm is not None:
        own *= tl.load(norm + d, d < SIZE, 0.0).to(tl.float32)
        other *= tl.load(norm + partner_of(d, ROTARY), d < ROTARY, 0.0).to(tl.float32)
    return own, other


@triton.jit
def partner_of(d: tl.tensor, ROTARY: tl.constexpr) -> tl.tensor:
    return (d + ROTARY // 2) % ROTARY


@triton.jit
def _sums_in_any_order(squares: tl.tensor) -> tl.tensor:
    """Each row's sum, in whole multiples of a share of its largest term, since the layout decides a sum's order."""
    STEPS: tl.constexpr = 2.0**30 / squares.shape[1]
    unit = tl.maximum(tl.max(squares, 1), 2.0**-64).to(tl.int32, bitcast=True) & 0x7F800000  # a power of two
    gain = (0x7F000000 - unit).to(tl.float32, bitcast=True) * STEPS
    total = tl.sum((squares * gain[:, None]).to(tl.int32), 1)
    return total.to(tl.float32) * (unit.to(tl.float32, bitcast=True) * (1 / STEPS))


@triton.jit
def rotate(
    heads: tl.tensor, own: tl.tensor, other: tl.tensor, eps: tl.tensor,
    SIZE: tl.constexpr, ROTARY: tl.constexpr, NORMS: tl.constexpr, INVARIANT: tl.constexpr = False,
) -> tl.tensor:  # fmt: skip
    """Loads the heads that start at `heads` [rows], normed and rotated, in their own dtype."""
    d = tl.arange(0, own.shape[1])[None, :]
    x = tl.load(heads[:, None] + d, d < SIZE, 0.0).to(tl.float32)
    y = x * own + tl.load(heads[:, None] + partner_of(d, ROTARY), d < ROTARY, 0.0).to(tl.float32) * other
    if NORMS:
        y *= tl.rsqrt((_sums_in_any_order(x * x) if INVARIANT else tl.sum(x * x, 1)) / SIZE + eps)[:, None]
    return y.to(heads.dtype.element_ty)


@triton.jit
def as_cached(x: tl.tensor, cache: tl.tensor) -> tl.tensor:
    if cache.dtype.element_ty.is_fp8():
        x = to_fp8(x)
    return x


@triton.jit
def locate(pages: tl.tensor, positions: tl.tensor, PAGE: tl.constexpr) -> tl.tensor:
    """Cache locations, given a request's row of the block table. In int64: offsets pass 2**31."""
    return tl.load(pages + positions // PAGE).to(tl.int64) * PAGE + positions % PAGE


@triton.jit(do_not_specialize=["tokens", "table_width", "positions", "slots", "block_table", "rotary_positions"])
def _rotate_and_cache(
    qkv: tl.tensor, cache: tl.tensor, out: tl.tensor, positions: tl.tensor, slots: tl.tensor, block_table: tl.tensor,
    rotary_positions: tl.tensor, table: tl.tensor, query_norm: tl.tensor, key_norm: tl.tensor, eps: tl.tensor,
    tokens: tl.tensor, table_width: tl.tensor,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, ROTARY: tl.constexpr, PAGE: tl.constexpr,
    TOKENS: tl.constexpr, BLOCK: tl.constexpr, INVARIANT: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    kv_head = tl.program_id(0) % KV_HEADS
    # Rows past the end repeat the last token, and store the same values again.
    token = tl.minimum(tl.program_id(0) // KV_HEADS * TOKENS + tl.arange(0, TOKENS), tokens - 1).to(tl.int64)
    d = tl.arange(0, BLOCK)[None, :]
    position = tl.load(positions + token)
    location = locate(block_table + tl.load(slots + token) * table_width, position, PAGE)
    row = qkv + token * ((GROUP + 2) * KV_HEADS * SIZE)
    if rotary_positions is not None:
        wait_for_inputs(PDL)
        position = tl.load(rotary_positions + token)
    key_own, key_other = rotation_factors(table, key_norm, position, SIZE, ROTARY, BLOCK)
    own, other = rotation_factors(table, query_norm, position, SIZE, ROTARY, BLOCK)
    wait_for_inputs(PDL and rotary_positions is None)

    new_keys = row + (GROUP * KV_HEADS + kv_head) * SIZE
    keys = rotate(new_keys, key_own, key_other, eps, SIZE, ROTARY, key_norm is not None, INVARIANT)
    values = tl.load(new_keys[:, None] + KV_HEADS * SIZE + d, d < SIZE)
    # No load may pass a store, so some heads are loaded before any is stored.
    AT_ONCE: tl.constexpr = max(1, _ELEMENTS_AT_ONCE // BLOCK)
    for first in tl.static_range(0, GROUP, AT_ONCE):
        queries = ()  # type: tuple[tl.tensor, ...]
        for member in tl.static_range(first, min(first + AT_ONCE, GROUP)):
            head = row + (kv_head * GROUP + member) * SIZE
            queries += (rotate(head, own, other, eps, SIZE, ROTARY, query_norm is not None, INVARIANT),)
        for member in tl.static_range(len(queries)):
            at = (token[:, None] * KV_HEADS + kv_head) * GROUP + first + member
            tl.store(out + at * SIZE + d, queries[member], d < SIZE)
    entry = cache + (location[:, None] * 2 * KV_HEADS + kv_head) * SIZE + d
    tl.store(entry, as_cached(keys, cache), d < SIZE)
    tl.store(entry + KV_HEADS * SIZE, as_cached(values, cache), d < SIZE)


def rotate_and_cache(
    qkv: Tensor, cache: Tensor, metadata: AttentionMetadata, rotation: Rotation, *, invariant: bool = False
) -> Tensor:
    """QK-norm, rotary and the cache write. A program takes a few tokens of one KV head and of its query heads.

    If `invariant`, another kernel can `rotate` a head to the same bits.
    """
    tokens, _, size = qkv.shape
    kv_heads = cache.shape[2]
    heads = qkv.shape[1] - 2 * kv_heads
    out = qkv.new_empty(tokens, heads, size)
    _rotate_and_cache[(blocks(tokens, _TOKENS) * kv_heads,)](
        qkv, cache, out, metadata.positions, metadata.slots, metadata.block_table, metadata.rotary_positions, *rotation,
        tokens, metadata.block_table.stride(0),
        GROUP=heads // kv_heads, KV_HEADS=kv_heads, SIZE=size, ROTARY=rotation.table.shape[2], PAGE=metadata.page_size,
        TOKENS=_TOKENS, BLOCK=power_of_two(size), INVARIANT=invariant, enable_fp_fusion=not invariant,
        **pdl_kwargs(qkv.device),
    )  # fmt: skip
    return out
