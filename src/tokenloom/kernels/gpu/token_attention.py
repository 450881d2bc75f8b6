"""Decode attention for one token a request, in Gluon, with QK-norm, rotary and the cache write folded in.

A program takes one split of one KV head. Each of its warps has a softmax of its own, and takes 16 keys at a time, from
the cache straight into the registers that the tensor cores read: the loop has no barrier and no shared memory. Keys are
the long side of both products, and the KV head's few queries the short one.

Softmaxes are triples of the largest score, the denominator and the unnormalised output. The warps' are merged at the
end, and the last of a request's programs to end merges the splits'.
"""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from tokenloom.kernels.batch import DecodeMetadata
from tokenloom.kernels.gpu.decode_splits import SPLIT_FIELDS, plan_splits
from tokenloom.kernels.gpu.gluon_compat import barrier
from tokenloom.kernels.gpu.launch import power_of_two
from tokenloom.kernels.gpu.pairs import halves
from tokenloom.kernels.gpu.rotary import partner_of
from tokenloom.kernels.gpu.softmax import INITIAL_MAX, LOG2_E
from tokenloom.kernels.ops.attention import Rotation
from tokenloom.kernels.tiles.token_attention import WARP_KEYS, TokenTile

_KEYS = gl.constexpr(WARP_KEYS)


class _Split(NamedTuple):
    key_cache: gl.tensor  # the KV head's keys at the first location
    value_cache: gl.tensor
    pages: gl.tensor  # the request's row of the block table
    start: gl.tensor  # `begin`, rounded down so that a warp's keys lie in one page
    begin: gl.tensor
    end: gl.tensor


@gluon.constexpr_function
def _words_layout(warps: int, words: int, of_values: bool) -> gl.DistributedLinearLayout:
    """For [warps, keys, pairs of columns]: a thread has the keys that its instruction wants of it, in runs of 16 bytes.

    Which columns those are does not matter to a product, so long as the other operand, or the result, agrees.
    """
    keys = [[0, 1 << bit, 0] for bit in range(4)]
    columns = [[0, 0, 1 << bit] for bit in range(words.bit_length() - 1)]
    if of_values:
        registers, lanes = columns[:2] + columns[5:] + [keys[0], keys[3]], keys[1:3] + columns[2:5]
    else:
        registers, lanes = columns[:2] + columns[4:] + [keys[3]], columns[2:4] + keys[:3]
    of_warps = [[1 << bit, 0, 0] for bit in range(warps.bit_length() - 1)]
    return gl.DistributedLinearLayout(registers, lanes, of_warps, [], [warps, WARP_KEYS, words])


@gluon.jit
def _arange(SIZE: gl.constexpr, AXIS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """Along one of three axes."""
    if AXIS == 0:
        return gl.arange(0, SIZE, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))[:, None, None]
    elif AXIS == 1:
        return gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :, None]
    else:
        return gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, None, :]


@gluon.jit
def _is_inside(positions: gl.tensor, split: _Split) -> gl.tensor:
    return (positions >= split.begin) & (positions < split.end)


@gluon.jit
def _pages_of(split: _Split, start: gl.tensor, SIZE: gl.constexpr, PAGE: gl.constexpr) -> gl.tuple:
    """Each warp's page from `start` on, laid out for its keys and for its values."""
    pages = ()  # type: tuple[gl.tensor, ...]
    for of_values in gl.static_range(2):
        first = start + _KEYS * _arange(gl.num_warps(), 0, _words_layout(gl.num_warps(), SIZE // 2, of_values))
        pages += (gl.load(split.pages + first.to(gl.uint32) // PAGE, first < split.end, 0),)
    return pages


@gluon.jit
def _load_words(
    cache: gl.tensor, page: gl.tensor, start: gl.tensor, split: _Split,
    KV_HEADS: gl.constexpr, SIZE: gl.constexpr, PAGE: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Each warp's keys or values, with zeros for those outside the split, which may be NaN in the cache.

    They are pairs in int32, since 16-bit values that a loop carries would be unpacked, and so waited for, at once.
    """
    LAYOUT: gl.constexpr = page.type.layout
    first, key = start + _KEYS * _arange(gl.num_warps(), 0, LAYOUT), _arange(_KEYS, 1, LAYOUT)
    location = page.to(gl.int64) * PAGE + first.to(gl.uint32) % PAGE
    within = key * (KV_HEADS * SIZE) + _arange(SIZE // 2, 2, LAYOUT)
    pointers = cache.to(gl.pointer_type(gl.int32)) + location * (KV_HEADS * SIZE) + within
    return gl.load(pointers, _is_inside(first + key, split), 0, eviction_policy="evict_first")


@gluon.jit
def _unpack(words: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    low, high = halves(words, DTYPE)
    return gl.reshape(gl.join(low, high), (words.shape[0], _KEYS, 2 * words.shape[2]))


@gluon.jit
def _swap_eights(x: gl.tensor) -> gl.tensor:
    """Transposes each 64 of the last axis as 8 by 8: a thread's run of columns becomes its rows of an operand."""
    squares = gl.reshape(x, (x.shape[0], x.shape[1], x.shape[2] // 64, 8, 8))
    return gl.reshape(gl.permute(squares, (0, 1, 2, 4, 3)), x.shape)


@gluon.jit
def _rotation_factors(
    table: gl.tensor, norm: gl.tensor, d: gl.tensor, ROTARY: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    own, other = gl.load(table + d, d < ROTARY, 1.0), gl.load(table + ROTARY + d, d < ROTARY, 0.0)
    if norm is not None:
        own *= gl.load(norm + d).to(gl.float32)
        other *= gl.load(norm + _partner(d, ROTARY)).to(gl.float32)
    return own, other


@gluon.jit
def _partner(d: gl.tensor, ROTARY: gl.constexpr) -> gl.tensor:
    """`partner_of`, with the runs in which it can be loaded."""
    RUN: gl.constexpr = min(8, ROTARY // 2 & -(ROTARY // 2))
    return gl.max_contiguous(gl.multiple_of(partner_of(d, ROTARY), [1, 1, RUN]), [1, 1, RUN])


@gluon.jit
def _rotate(x: gl.tensor, partners: gl.tensor, factors: gl.tuple, eps: gl.tensor, NORMS: gl.constexpr) -> gl.tensor:
    wide = x.to(gl.float32)
    y = wide * factors[0] + partners.to(gl.float32) * factors[1]
    if NORMS:
        y *= gl.rsqrt(gl.sum(wide * wide, 2, keep_dims=True) / x.shape[2] + eps)
    return y.to(x.dtype)


@gluon.jit
def _merge(own: gl.tuple, others: gl.tuple) -> gl.tuple:
    """One softmax [1, queries, ...] with several [softmaxes, queries, ...]."""
    top = gl.maximum(own[0], gl.max(others[0], 0, keep_dims=True))
    alpha, p = gl.exp2(own[0] - top), gl.exp2(others[0] - top)
    denominator = own[1] * alpha + gl.sum(others[1] * p, 0, keep_dims=True)
    return top, denominator, own[2] * alpha + gl.sum(others[2] * p, 0, keep_dims=True)


@gluon.jit
def _attend_by_warps(
    q: gl.tensor, keys: gl.tensor, values: gl.tensor, key_page: gl.tensor, value_page: gl.tensor,
    split: _Split, scale: gl.tensor, KV_HEADS: gl.constexpr, PAGE: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Each warp's softmax, laid out like q [1, queries, size]. It takes the first keys and values, and next pages."""
    WARPS: gl.constexpr = gl.num_warps()
    QUERIES: gl.constexpr = q.shape[1]
    SIZE: gl.constexpr = q.shape[2]
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    QUERY: gl.constexpr = gl.DotOperandLayout(1, SUMS, 8)
    columns = gl.convert_layout(gl.permute(gl.reshape(q, (QUERIES, SIZE)), (1, 0)), gl.SliceLayout(0, QUERY))
    columns, _ = gl.broadcast(columns[None, :, :], _arange(WARPS, 0, QUERY))
    m_i = gl.full([WARPS, 1, QUERIES], INITIAL_MAX, gl.float32, SUMS)
    l_i = gl.zeros([WARPS, _KEYS, QUERIES], gl.float32, SUMS)
    acc = gl.zeros([WARPS, SIZE, QUERIES], gl.float32, SUMS)
    place = _KEYS * _arange(WARPS, 0, SUMS) + _arange(_KEYS, 1, SUMS)
    for start in range(split.start, split.end, WARPS * _KEYS):
        later = start + WARPS * _KEYS
        rows = gl.convert_layout(_unpack(keys, q.dtype), gl.DotOperandLayout(0, SUMS, 8), assert_trivial=True)
        scores = mma_v2(rows, columns, gl.zeros_like(l_i))
        keys = _load_words(split.key_cache, key_page, later, split, KV_HEADS, SIZE, PAGE)
        scores = gl.where(_is_inside(start + place, split), scores * scale, -float("inf"))
        m_new = gl.maximum(m_i, gl.max(scores, 1, keep_dims=True))
        p, alpha = gl.exp2(scores - m_new), gl.exp2(m_i - m_new)
        m_i, l_i = m_new, l_i * alpha + p
        rows = gl.permute(_swap_eights(_unpack(values, q.dtype)), (0, 2, 1))
        rows = gl.convert_layout(rows, gl.DotOperandLayout(0, SUMS, 2), assert_trivial=True)
        acc = mma_v2(rows, gl.convert_layout(p.to(q.dtype), gl.DotOperandLayout(1, SUMS, 2)), acc * alpha)
        values = _load_words(split.value_cache, value_page, later, split, KV_HEADS, SIZE, PAGE)
        key_page, value_page = _pages_of(split, later + WARPS * _KEYS, SIZE, PAGE)
    HEADS: gl.constexpr = q.type.layout
    return (
        gl.convert_layout(gl.permute(m_i, (0, 2, 1)), HEADS),
        gl.convert_layout(gl.permute(gl.sum(l_i, 1, keep_dims=True), (0, 2, 1)), HEADS),
        gl.convert_layout(_swap_eights(gl.permute(acc, (0, 2, 1))), HEADS),
    )


@gluon.jit
def _merge_stored(
    outputs: gl.tensor, lse: gl.tensor, is_query: gl.tensor, splits: gl.tensor, HEADS: gl.constexpr
) -> gl.tuple:
    """The softmax of all splits, given where the first one's outputs [1, queries, size] and log-sum-exps lie."""
    LAYOUT: gl.constexpr = outputs.type.layout
    SIZE: gl.constexpr = outputs.shape[2]
    AT_ONCE: gl.constexpr = 2048 * gl.num_warps() // (outputs.shape[1] * max(128, SIZE))  # they fill 64 registers
    nothing, index = gl.zeros(lse.shape, gl.float32, LAYOUT), _arange(AT_ONCE, 0, LAYOUT)
    softmax = (nothing + INITIAL_MAX, nothing, gl.zeros(outputs.shape, gl.float32, LAYOUT))
    for first in range(0, splits, AT_ONCE):
        exists = (index < splits - first) & is_query
        tops = gl.load(lse + first * HEADS + index * HEADS, exists, -float("inf"), cache_modifier=".cg")
        sums = gl.load(outputs + first * (HEADS * SIZE) + index * (HEADS * SIZE), exists, 0.0, cache_modifier=".cg")
        softmax = _merge(softmax, (tops, 1.0, sums))
    return softmax


@gluon.jit(do_not_specialize=["table_width", "block_table", "rotary_positions", "arrivals"])
def _attend_token(
    qkv: gl.tensor, cache: gl.tensor, out: gl.tensor, split_out: gl.tensor, split_lse: gl.tensor,
    plan: gl.tensor, arrivals: gl.tensor, block_table: gl.tensor, sinks: gl.tensor, rotary_positions: gl.tensor,
    table: gl.tensor, query_norm: gl.tensor, key_norm: gl.tensor, eps: gl.tensor,
    scale: gl.tensor, table_width: gl.tensor,
    GROUP: gl.constexpr, KV_HEADS: gl.constexpr, SIZE: gl.constexpr, ROTARY: gl.constexpr, PAGE: gl.constexpr,
    QUERIES: gl.constexpr,
) -> None:  # fmt: skip
    HEADS: gl.constexpr = GROUP * KV_HEADS
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1, SIZE // 32], [1, 1, 32], [1, gl.num_warps(), 1], [2, 1, 0])
    tl.extra.cuda.gdc_launch_dependents()
    kv_head, row = gl.program_id(0), gl.program_id(1)
    plan += row * SPLIT_FIELDS
    splits, request, slot, past = gl.load(plan), gl.load(plan + 1), gl.load(plan + 2), gl.load(plan + 3)
    begin, end, first_row = gl.load(plan + 4), gl.load(plan + 5), gl.load(plan + 6)
    if splits == 0:
        tl.extra.cuda.gdc_wait()
        return
    cache += kv_head * SIZE
    pages = block_table + slot.to(gl.int64) * table_width
    split = _Split(cache, cache + KV_HEADS * SIZE, pages, begin - begin % _KEYS, begin, end)
    key_page, value_page = _pages_of(split, split.start, SIZE, PAGE)
    new_entry = (gl.load(pages + past // PAGE).to(gl.int64) * PAGE + past % PAGE) * (2 * KV_HEADS * SIZE)
    query, d = _arange(QUERIES, 1, LAYOUT), _arange(SIZE, 2, LAYOUT)
    head, is_query = kv_head * GROUP + gl.minimum(query, GROUP - 1), query < GROUP
    # Behind a picture, rotary positions lag behind those in the cache.
    table += (past if rotary_positions is None else gl.load(rotary_positions + request)).to(gl.int64) * (2 * ROTARY)
    query_factors = _rotation_factors(table, query_norm, d, ROTARY)
    key_factors = _rotation_factors(table, key_norm, d, ROTARY)
    sink = None if sinks is None else gl.load(sinks + head).to(gl.float32) * LOG2_E
    keys = _load_words(split.key_cache, key_page, split.start, split, KV_HEADS, SIZE, PAGE)
    values = _load_words(split.value_cache, value_page, split.start, split, KV_HEADS, SIZE, PAGE)
    key_page, value_page = _pages_of(split, split.start + gl.num_warps() * _KEYS, SIZE, PAGE)
    tl.extra.cuda.gdc_wait()

    qkv += request.to(gl.int64) * ((HEADS + 2 * KV_HEADS) * SIZE)
    source = qkv + (HEADS + kv_head) * SIZE
    q, q_partners = gl.load(qkv + head * SIZE + d), gl.load(qkv + head * SIZE + _partner(d, ROTARY))
    key, key_partners = gl.load(source + d), gl.load(source + _partner(d, ROTARY))
    value = gl.load(source + KV_HEADS * SIZE + d)
    q = _rotate(q, q_partners, query_factors, eps, query_norm is not None)
    key = _rotate(key, key_partners, key_factors, eps, key_norm is not None)
    scale *= LOG2_E
    score = gl.sum(q.to(gl.float32) * key.to(gl.float32), 2, keep_dims=True) * scale
    is_last = end == past  # the last split also takes the new token, straight from registers
    if is_last:
        gl.store(split.key_cache + new_entry + d, key)
        gl.store(split.value_cache + new_entry + d, value)
    of_warps = _attend_by_warps(q, keys, values, key_page, value_page, split, scale, KV_HEADS, PAGE)

    count = gl.where(is_last, gl.full(score.shape, 1.0, gl.float32, LAYOUT), 0.0)
    softmax = _merge((gl.where(is_last, score, INITIAL_MAX), count, count * value.to(gl.float32)), of_warps)
    if sinks is not None:
        softmax = _merge(softmax, (gl.where(is_last, sink, INITIAL_MAX), count, 0.0))
    if splits > 1:
        outputs, lse = split_out + head * SIZE + d, split_lse + head
        gl.store(outputs + row * (HEADS * SIZE), softmax[2] * (1 / softmax[1]), is_query)
        gl.store(lse + row * HEADS, softmax[0] + gl.log2(softmax[1]), is_query)
        barrier()
        arrivals += first_row * KV_HEADS + kv_head
        if gl.atomic_add(arrivals, 1, sem="acq_rel") != splits - 1:
            return
        gl.store(arrivals, 0)
        softmax = _merge_stored(outputs + first_row * (HEADS * SIZE), lse + first_row * HEADS, is_query, splits, HEADS)
    gl.store(out + (request * HEADS + head) * SIZE + d, softmax[2] * (1 / softmax[1]), is_query)


def decode_attention(
    qkv: Tensor,
    cache: Tensor,
    metadata: DecodeMetadata,
    rotation: Rotation,
    scale: float,
    sinks: Tensor | None = None,
    *,
    tile: TokenTile,
) -> Tensor:
    """A lone request loads its first keys while the projection runs. Several follow a GEMM: see launch.py."""
    assert metadata.query_len == 1
    (requests, all_heads, size), kv_heads = qkv.shape, cache.shape[2]
    heads, plan = all_heads - 2 * kv_heads, plan_splits(metadata, kv_heads, tile)
    out = qkv.new_empty(requests, heads, size)
    split_out, split_lse = plan.new_results(heads, size)
    _attend_token[(kv_heads, len(plan.splits))](
        qkv, cache, out, split_out, split_lse, plan.splits, plan.arrivals, metadata.block_table, sinks,
        metadata.rotary_positions, *rotation, scale, metadata.block_table.stride(0),
        GROUP=heads // kv_heads, KV_HEADS=kv_heads, SIZE=size, ROTARY=rotation.table.shape[2], PAGE=metadata.page_size,
        QUERIES=max(8, power_of_two(heads // kv_heads)),
        num_warps=tile.warps, maxnreg=tile.registers, launch_pdl=requests == 1,
    )  # fmt: skip
    return out
