"""The gated delta rule over prompts, in chunks."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom.core.batch import Handover, Span
from tokenloom.kernels.gpu.delta_decode import NULL_PAGE, UNIT_EPS, columns_of, head_counts, softplus
from tokenloom.kernels.gpu.launch import blocks, power_of_two
from tokenloom.kernels.ops.delta_net import CHUNK, DeltaWeights

_VALUES = 32  # columns of a state that one program of the scan takes


@triton.jit
def _product(a: tl.tensor, b: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.dot(a.to(DTYPE), b.to(DTYPE), input_precision="tf32x3")


@triton.jit
def _inputs_at(
    token: tl.tensor, first_row: tl.tensor, stride: tl.tensor, earlier: tl.tensor, has_earlier: tl.tensor,
    inside: tl.tensor, CHANNELS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The convolution's inputs for a span's tokens, of which -3 to -1 lie in its history."""
    at = tl.where(token < 0, earlier + (token + 3) * CHANNELS, first_row + token.to(tl.int64) * stride)
    return tl.load(at, inside & ((token >= 0) | has_earlier), 0.0)


@triton.jit
def _convolve(
    token: tl.tensor, first_row: tl.tensor, stride: tl.tensor, earlier: tl.tensor, has_earlier: tl.tensor,
    taps: tl.tensor, SIZE: tl.constexpr, CHANNELS: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """SIZE channels, from the one at which the three pointers stand."""
    d = tl.arange(0, BLOCK)[None, :]
    y = tl.zeros([token.shape[0], BLOCK], tl.float32)
    for tap in tl.static_range(4):
        x = _inputs_at(token[:, None] + tap - 3, first_row + d, stride, earlier + d, has_earlier, d < SIZE, CHANNELS)
        y += x.to(tl.float32) * tl.load(taps + tap * CHANNELS + d, d < SIZE, 0.0).to(tl.float32)
    return y * tl.sigmoid(y)


@triton.jit
def _invert(lower: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The inverse of identity + the part of `lower` below its diagonal, by joining diagonal blocks in pairs."""
    i, j = tl.arange(0, lower.shape[0])[:, None], tl.arange(0, lower.shape[0])[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i == j + 1) & (i % 2 == 1), -lower, 0.0))
    size = 2
    while size < lower.shape[0]:
        link = tl.where((i > j) & ((i ^ j) >= size) & ((i ^ j) < 2 * size), lower, 0.0)
        inverse -= _product(_product(inverse, link, DTYPE), inverse, DTYPE)
        size *= 2
    return inverse


@triton.jit(do_not_specialize=["bounds", "sources", "spans"])
def _solve_chunk(
    mixed: tl.tensor, gates: tl.tensor, history: tl.tensor, sources: tl.tensor, bounds: tl.tensor,
    convolution: tl.tensor, decay_rate: tl.tensor, decay_bias: tl.tensor,
    queries: tl.tensor, keys: tl.tensor, erasers: tl.tensor, values: tl.tensor, scores: tl.tensor, fades: tl.tensor,
    spans: tl.tensor, mixed_stride: tl.tensor, gates_stride: tl.tensor, history_stride: tl.tensor,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    SPANS: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """All that does not depend on the state at the chunk's start. With it, the writes are values - erasers @ state."""
    head, chunk = tl.program_id(0), tl.program_id(1)
    index = tl.arange(0, SPANS)
    lengths = tl.load(bounds + index + 1, index < spans, 0) - tl.load(bounds + index, index < spans, 0)
    is_before = tl.cumsum(tl.cdiv(lengths, CHUNK)) <= chunk
    span = tl.sum(is_before.to(tl.int32))
    first = tl.load(bounds + span).to(tl.int64)
    length = tl.load(bounds + span + 1) - tl.load(bounds + span)
    i = tl.arange(0, CHUNK)
    token = (chunk - tl.sum(tl.where(is_before, tl.cdiv(lengths, CHUNK), 0))) * CHUNK + i
    is_token = token < length
    token = tl.minimum(token, length - 1)

    # Rows past the end neither decay the state nor write to it.
    logits = gates + (first + token) * gates_stride + head
    strength = tl.where(is_token, tl.sigmoid(tl.load(logits).to(tl.float32)), 0.0)[:, None]
    decay = tl.load(decay_rate + head) * softplus(tl.load(logits + HEADS).to(tl.float32) + tl.load(decay_bias + head))
    so_far = tl.cumsum(tl.where(is_token, decay, 0.0).to(tl.float64))
    # Differences of these sums need more digits than one float32 has.
    high = so_far.to(tl.float32)
    low = (so_far - high).to(tl.float32)
    between = (high[:, None] - high[None, :]) + (low[:, None] - low[None, :])
    between = tl.exp(tl.where(i[:, None] >= i[None, :], between, -float("inf")))
    whole = tl.min(so_far)

    CHANNELS: tl.constexpr = 2 * K + V
    DTYPE: tl.constexpr = keys.dtype.element_ty
    source = tl.load(sources + span).to(tl.int64)
    earlier = history + source * history_stride + head * 3 * CHANNELS
    taps, resumes = convolution + head * 4 * CHANNELS, source != NULL_PAGE
    mixed += first * mixed_stride
    key_head = head // (HEADS // KEY_HEADS)
    row = ((first + token) * HEADS + head)[:, None]
    d = tl.arange(0, BLOCK)[None, :]
    is_key, is_value = is_token[:, None] & (d < K), is_token[:, None] & (d < V)
    tl.store(fades + (first + token) * HEADS + head, tl.exp(high), is_token)

    k = _convolve(
        token, mixed + (KEY_HEADS + key_head) * K, mixed_stride, earlier + K, resumes, taps + K, K, CHANNELS, BLOCK
    )
    k *= tl.rsqrt(tl.sum(k * k, 1) + UNIT_EPS)[:, None]
    tl.store(keys + row * K + d, k * tl.exp((whole - so_far).to(tl.float32))[:, None], is_key)
    k = k.to(DTYPE)
    q = _convolve(token, mixed + key_head * K, mixed_stride, earlier, resumes, taps, K, CHANNELS, BLOCK)
    q *= tl.rsqrt(tl.sum(q * q, 1) + UNIT_EPS)[:, None]
    tl.store(queries + row * K + d, q * tl.exp(high)[:, None], is_key)
    tl.store(scores + row * CHUNK + i[None, :], _product(q, tl.trans(k), DTYPE) * between, is_token[:, None])

    solver = _invert(_product(k, tl.trans(k), DTYPE) * between * strength, DTYPE) * tl.trans(strength)
    tl.store(erasers + row * K + d, _product(solver * tl.exp(high)[None, :], k, DTYPE), is_key)
    v = _convolve(
        token, mixed + 2 * KEY_HEADS * K + head * V, mixed_stride, earlier + 2 * K, resumes, taps + 2 * K,
        V, CHANNELS, BLOCK,
    )  # fmt: skip
    tl.store(values + row * V + d, _product(solver, v, DTYPE), is_value)


@triton.jit(do_not_specialize=["bounds", "sources", "targets"])
def _scan(
    mixed: tl.tensor, history: tl.tensor, memory: tl.tensor, sources: tl.tensor, targets: tl.tensor, bounds: tl.tensor,
    queries: tl.tensor, keys: tl.tensor, erasers: tl.tensor, values: tl.tensor, scores: tl.tensor, fades: tl.tensor,
    out: tl.tensor, mixed_stride: tl.tensor, history_stride: tl.tensor, memory_stride: tl.tensor,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    VALUES: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Carries some columns of a state through a span's chunks."""
    head, span = tl.program_id(1), tl.program_id(2)
    first, end = tl.load(bounds + span), tl.load(bounds + span + 1)
    source, target = tl.load(sources + span).to(tl.int64), tl.load(targets + span).to(tl.int64)
    DTYPE: tl.constexpr = keys.dtype.element_ty
    i, d = tl.arange(0, CHUNK), tl.arange(0, BLOCK)
    column = tl.program_id(0) * VALUES + tl.arange(0, VALUES)[None, :]
    cells = memory + (head * K + d[:, None]) * V + column
    is_cell = (d < K)[:, None] & (column < V)
    state = tl.load(cells + source * memory_stride, is_cell & (source != NULL_PAGE), 0.0)
    for start in range(first, end, CHUNK):
        row = ((start + i).to(tl.int64) * HEADS + head)[:, None]
        is_token = (start + i < end)[:, None]
        at, is_key, is_value = row * K + d[None, :], is_token & (d < K)[None, :], is_token & (column < V)
        writes = tl.load(values + row * V + column, is_value, 0.0).to(tl.float32)
        writes -= _product(tl.load(erasers + at, is_key, 0.0), state, DTYPE)
        read_out = _product(tl.load(queries + at, is_key, 0.0), state, DTYPE)
        read_out += _product(tl.load(scores + row * CHUNK + i[None, :], is_token, 0.0), writes, DTYPE)
        state *= tl.load(fades + (tl.minimum(start + CHUNK, end) - 1) * HEADS + head)
        state += _product(tl.trans(tl.load(keys + at, is_key, 0.0)), writes, DTYPE)
        tl.store(out + row * V + column, read_out * K**-0.5, is_value)
    tl.store(cells + target * memory_stride, state, is_cell)

    if tl.program_id(0) == 0:
        CHANNELS: tl.constexpr = 2 * K + V
        tap, channel = tl.arange(0, 4)[:, None], tl.arange(0, 4 * BLOCK)[None, :]
        inside = (tap < 3) & (channel < CHANNELS)
        first_row = mixed + first.to(tl.int64) * mixed_stride + columns_of(head, channel, HEADS, KEY_HEADS, K, V)
        earlier = history + head * 3 * CHANNELS + channel
        last = _inputs_at(
            end - first - 3 + tap, first_row, mixed_stride, earlier + source * history_stride, source != NULL_PAGE,
            inside, CHANNELS,
        )  # fmt: skip
        tl.debug_barrier()  # a short span shifts its history in place
        tl.store(earlier + target * history_stride + tap * CHANNELS, last, inside)


def delta_prefill(
    mixed: Tensor, gates: Tensor, weights: DeltaWeights, history: Tensor, memory: Tensor, handover: Handover,
    spans: list[Span], bounds: Tensor,
) -> Tensor:  # fmt: skip
    """All chunks are solved side by side, which leaves four small products a chunk to run in sequence."""
    heads, _, key_size, value_size = sizes = head_counts(mixed, memory)
    tokens, block = len(mixed), max(16, power_of_two(max(key_size, value_size)))
    # Roundings pile up over the products, so these are finer than the model's dtype. Keys have length one, which
    # keeps everything within float16's range.
    finer = torch.float16 if mixed.dtype == torch.bfloat16 else torch.float32
    widths = (key_size, key_size, key_size, value_size, CHUNK)
    solved = [mixed.new_empty(tokens, heads, width, dtype=finer) for width in widths]
    solved.append(mixed.new_empty(tokens, heads, dtype=torch.float32))
    out = mixed.new_empty(tokens, heads * value_size)
    _solve_chunk[(heads, sum(blocks(span.length, CHUNK) for span in spans))](
        mixed, gates, history, handover.sources, bounds, weights.convolution, weights.decay_rate, weights.decay_bias,
        *solved, len(spans), mixed.stride(0), gates.stride(0), history.stride(0),
        *sizes, max(256, power_of_two(len(spans))), CHUNK, block, num_warps=4, num_stages=1,
    )  # fmt: skip
    _scan[(blocks(value_size, _VALUES), heads, len(spans))](
        mixed, history, memory, *handover, bounds, *solved, out, mixed.stride(0), history.stride(0), memory.stride(0),
        *sizes, _VALUES, CHUNK, block, num_warps=4, num_stages=2 if finer == torch.float16 else 1,
    )  # fmt: skip
    return out
