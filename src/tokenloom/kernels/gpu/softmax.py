"""The running softmax that the attention kernels share. Scores are in base 2."""

import triton
import triton.language as tl

from tokenloom.kernels.gpu.rotary import locate

LOG2_E = tl.constexpr(1.4426950408889634)
NOTHING_SEEN = tl.constexpr(-1e30)  # finite, so that a row with no visible key yet makes no NaN


@triton.jit
def load_keys_and_values(
    cache: tl.tensor, pages: tl.tensor, positions: tl.tensor,
    KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr, BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """`cache` points at one KV head. Callers clamp `positions` to written ones, so no load meets a NaN."""
    d = tl.arange(0, BLOCK)[None, :]
    entry = cache + locate(pages, positions, PAGE)[:, None] * (2 * KV_HEADS * SIZE) + d
    if SIZE == BLOCK:
        keys, values = tl.load(entry), tl.load(entry + KV_HEADS * SIZE)
    else:
        keys, values = tl.load(entry, d < SIZE, 0.0), tl.load(entry + KV_HEADS * SIZE, d < SIZE, 0.0)
    return keys, values


@triton.jit
def sees(query_positions: tl.tensor, key_positions: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    distance = query_positions[:, None] - key_positions[None, :]
    visible = distance >= 0
    if WINDOW:
        visible &= distance < WINDOW
    return visible


@triton.jit
def absorb(
    q: tl.tensor, keys: tl.tensor, values: tl.tensor, visible: tl.tensor, scale: tl.tensor,
    top: tl.tensor, total: tl.tensor, mixed: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Folds one tile of keys into each row's top score, total weight and weighted sum of values."""
    scores = tl.dot(q, tl.trans(keys.to(q.dtype)), input_precision="ieee")
    if visible is not None:
        scores = tl.where(visible, scores, -float("inf"))
    new_top = tl.maximum(top, tl.max(scores, 1) * scale)
    weights = tl.exp2(scores * scale - new_top[:, None])
    fade = tl.exp2(top - new_top)
    mixed = tl.dot(weights.to(q.dtype), values.to(q.dtype), mixed * fade[:, None], input_precision="ieee")
    return new_top, total * fade + tl.sum(weights, 1), mixed


@triton.jit
def absorb_parts(
    scores: tl.tensor, values: tl.tensor, top: tl.tensor, total: tl.tensor, mixed: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`absorb` for one row's results from parts of its context: the logarithms of their weights, and their values."""
    new_top = tl.maximum(top, tl.max(scores))
    weights, fade = tl.exp2(scores - new_top), tl.exp2(top - new_top)
    mixed = mixed * fade + tl.sum(values * weights[:, None], 0)
    return new_top, total * fade + tl.sum(weights), mixed
