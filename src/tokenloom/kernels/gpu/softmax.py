"""The online softmax that the attention kernels share. Scores are in base 2."""

import triton
import triton.language as tl

from tokenloom.kernels.gpu.rotary import locate

LOG2_E = tl.constexpr(1.4426950408889634)
INITIAL_MAX = tl.constexpr(-1e30)  # finite, so that a row with no visible key yet makes no NaN


@triton.jit
def load_keys_and_values(
    cache: tl.tensor, pages: tl.tensor, positions: tl.tensor,
    KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr, BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """A tile of the KV head that `cache` points at. Callers clamp `positions` to written ones: others may be NaN."""
    d = tl.arange(0, BLOCK)[None, :]
    entry = cache + locate(pages, positions, PAGE)[:, None] * (2 * KV_HEADS * SIZE) + d
    if SIZE == BLOCK:
        keys, values = tl.load(entry), tl.load(entry + KV_HEADS * SIZE)
    else:
        keys, values = tl.load(entry, d < SIZE, 0.0), tl.load(entry + KV_HEADS * SIZE, d < SIZE, 0.0)
    return keys, values


@triton.jit
def causal_mask(query_positions: tl.tensor, key_positions: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    distance = query_positions[:, None] - key_positions[None, :]
    mask = distance >= 0
    if WINDOW:
        mask &= distance < WINDOW
    return mask


@triton.jit
def online_softmax_step(
    q: tl.tensor, keys: tl.tensor, values: tl.tensor, mask: tl.tensor, scale: tl.tensor,
    m_i: tl.tensor, l_i: tl.tensor, acc: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Folds a tile of keys into each row's largest score m_i, softmax denominator l_i and unnormalised output."""
    scores = tl.dot(q, tl.trans(keys.to(q.dtype)), input_precision="ieee")
    if mask is not None:
        scores = tl.where(mask, scores, -float("inf"))
    m_new = tl.maximum(m_i, tl.max(scores, 1) * scale)
    p = tl.exp2(scores * scale - m_new[:, None])
    alpha = tl.exp2(m_i - m_new)
    acc = tl.dot(p.to(q.dtype), values.to(q.dtype), acc * alpha[:, None], input_precision="ieee")
    return m_new, l_i * alpha + tl.sum(p, 1), acc


@triton.jit
def merge_splits_step(
    lse: tl.tensor, outputs: tl.tensor, m_i: tl.tensor, l_i: tl.tensor, acc: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`online_softmax_step` over results from splits of a context: lse [..., splits], outputs [..., splits, size]."""
    m_new = tl.maximum(m_i, tl.max(lse, -1))
    p, alpha = tl.exp2(lse - tl.expand_dims(m_new, -1)), tl.exp2(m_i - m_new)
    acc = acc * tl.expand_dims(alpha, -1) + tl.sum(outputs * tl.expand_dims(p, -1), -2)
    return m_new, l_i * alpha + tl.sum(p, -1), acc


@triton.jit
def merged_splits(
    split_out: tl.tensor, split_lse: tl.tensor, firsts: tl.tensor, stride: tl.tensor, count: tl.tensor,
    SIZE: tl.constexpr, SPLITS: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Some rows' outputs, from `count` splits each. Those of a row start at `firsts`, and lie `stride` apart."""
    m_i = tl.full(firsts.shape, INITIAL_MAX, tl.float32)
    l_i = tl.zeros(firsts.shape, tl.float32)
    acc = tl.zeros([firsts.shape[0], BLOCK], tl.float32)
    d = tl.arange(0, BLOCK)[None, None, :]
    for start in range(0, count, SPLITS):
        split = start + tl.arange(0, SPLITS)[None, :]
        at = firsts[:, None] + split * stride
        lse = tl.load(split_lse + at, split < count, -float("inf"))
        outputs = tl.load(split_out + at[:, :, None] * SIZE + d, (split < count)[:, :, None] & (d < SIZE), 0.0)
        m_i, l_i, acc = merge_splits_step(lse, outputs, m_i, l_i, acc)
    return acc / l_i[:, None]
