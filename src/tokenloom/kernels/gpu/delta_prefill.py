"""The gated delta rule over prompts, in chunks."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.batch import Span, StateIndices
from tokenloom.kernels.gpu.delta_decode import NULL_PAGE, UNIT_EPS, columns_of, head_constants, softplus
from tokenloom.kernels.gpu.launch import blocks, card_of, only_if, power_of_two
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
    return tl.load(at, inside & (token >= 0) | only_if(has_earlier, inside), 0.0)


@triton.jit
def _find_chunk(
    chunk: tl.tensor, bounds: tl.tensor, spans: tl.tensor, SPANS: tl.constexpr, CHUNK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The span that holds the step's n-th chunk, that span's first row and length, and the chunk's tokens in it."""
    index = tl.arange(0, SPANS)
    lengths = tl.load(bounds + index + 1, index < spans, 0) - tl.load(bounds + index, index < spans, 0)
    is_before = tl.cumsum(tl.cdiv(lengths, CHUNK)) <= chunk
    span = tl.sum(is_before.to(tl.int32))
    token = (chunk - tl.sum(tl.where(is_before, tl.cdiv(lengths, CHUNK), 0))) * CHUNK + tl.arange(0, CHUNK)
    first = tl.load(bounds + span)
    return span, first.to(tl.int64), tl.load(bounds + span + 1) - first, token


@triton.jit(do_not_specialize=["bounds", "sources", "spans"])
def _convolve(
    mixed: tl.tensor, history: tl.tensor, sources: tl.tensor, bounds: tl.tensor, convolution: tl.tensor, out: tl.tensor,
    spans: tl.tensor, mixed_stride: tl.tensor, history_stride: tl.tensor,
    PARTS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, COLUMN: tl.constexpr, CHANNEL: tl.constexpr,
    CHANNELS: tl.constexpr, HEADS: tl.constexpr, UNIT: tl.constexpr,
    SPANS: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One of PARTS vectors, which start at COLUMN of `mixed`, and at CHANNEL of every GROUP-th head's history."""
    part = tl.program_id(0)
    span, first, length, token = _find_chunk(tl.program_id(1), bounds, spans, SPANS, CHUNK)
    source = tl.load(sources + span).to(tl.int64)
    d = tl.arange(0, BLOCK)[None, :]
    head, channel = part * GROUP % HEADS, CHANNEL + part * GROUP // HEADS * SIZE + d
    earlier = history + source * history_stride + head * 3 * CHANNELS + channel
    first_row = mixed + first * mixed_stride + COLUMN + part * SIZE + d
    inside = (token < length)[:, None] & (d < SIZE)
    y = tl.zeros([CHUNK, BLOCK], tl.float32)
    for tap in tl.static_range(4):
        x = _inputs_at(
            token[:, None] + tap - 3, first_row, mixed_stride, earlier, source != NULL_PAGE, inside, CHANNELS
        )
        y += x.to(tl.float32) * tl.load(convolution + (head * 4 + tap) * CHANNELS + channel, d < SIZE, 0.0)
    y *= tl.sigmoid(y)
    if UNIT:
        y *= tl.rsqrt(tl.sum(y * y, 1) + UNIT_EPS)[:, None]
    tl.store(out + ((first + token)[:, None] * PARTS + part) * SIZE + d, y, inside)


@triton.jit
def _invert(lower: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The inverse of identity + the part of `lower` below its diagonal, by joining diagonal blocks in pairs."""
    i, j = tl.arange(0, lower.shape[0])[:, None], tl.arange(0, lower.shape[0])[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i == j + 1) & (i % 2 == 1), -lower, 0.0))
    lower, apart = tl.where(i > j, lower, 0.0).to(DTYPE), i ^ j
    size = 2
    while size < lower.shape[0]:
        link = tl.where((apart & -size) == size, lower, 0.0)
        inverse -= _product(_product(inverse, link, DTYPE), inverse, DTYPE)
        size *= 2
    return inverse


@triton.jit(do_not_specialize=["bounds", "spans"])
def _solve_chunk(
    gates: tl.tensor, bounds: tl.tensor, decay_rate: tl.tensor, decay_bias: tl.tensor,
    qk: tl.tensor, values: tl.tensor, erasers: tl.tensor, scores: tl.tensor, decays: tl.tensor,
    spans: tl.tensor, gates_stride: tl.tensor,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    SPANS: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """All that does not depend on the state at the chunk's start. With it, the writes are values - erasers @ state.

    `decays` takes each token's decay since the chunk's start, and from the token to the chunk's end.
    """
    head = tl.program_id(0)
    _, first, length, token = _find_chunk(tl.program_id(1), bounds, spans, SPANS, CHUNK)
    is_token, i, d = token < length, tl.arange(0, CHUNK), tl.arange(0, BLOCK)[None, :]
    row = (first + token) * HEADS + head

    # Rows past the end neither decay the state nor write to it.
    logits = gates + (first + token) * gates_stride + head
    beta = tl.sigmoid(tl.load(logits, is_token, -float("inf")).to(tl.float32))
    decay = softplus(tl.load(logits + HEADS, is_token, -float("inf")).to(tl.float32) + tl.load(decay_bias + head))
    # Differences of these sums need more digits than one float32 has.
    so_far = tl.cumsum((decay * tl.load(decay_rate + head)).to(tl.float64))
    high = so_far.to(tl.float32)
    low = (so_far - high).to(tl.float32)
    between = (high[:, None] - high[None, :]) + (low[:, None] - low[None, :])
    between = tl.exp(tl.where(i[:, None] >= i[None, :], between, -float("inf")))
    tl.store(decays + 2 * row, tl.exp(high), is_token)
    tl.store(decays + 2 * row + 1, tl.exp((tl.min(so_far) - so_far).to(tl.float32)), is_token)

    DTYPE: tl.constexpr = qk.dtype.element_ty
    is_key, is_value = is_token[:, None] & (d < K), is_token[:, None] & (d < V)
    queries = qk + ((first + token)[:, None] * 2 * KEY_HEADS + head // (HEADS // KEY_HEADS)) * K + d
    k = tl.load(queries + KEY_HEADS * K, is_key, 0.0)
    overlap = _product(tl.load(queries, is_key, 0.0), tl.trans(k), DTYPE)
    tl.store(scores + row[:, None] * CHUNK + i[None, :], overlap * between, is_token[:, None])
    solver = _invert(_product(k, tl.trans(k), DTYPE) * between * beta[:, None], DTYPE) * beta[None, :]
    tl.store(erasers + row[:, None] * K + d, _product(solver * tl.exp(high)[None, :], k, DTYPE), is_key)
    values += row[:, None] * V + d
    tl.store(values, _product(solver, tl.load(values, is_value, 0.0), DTYPE), is_value)


@triton.jit(do_not_specialize=["bounds", "sources", "targets"])
def _scan(
    mixed: tl.tensor, history: tl.tensor, memory: tl.tensor, sources: tl.tensor, targets: tl.tensor, bounds: tl.tensor,
    qk: tl.tensor, values: tl.tensor, erasers: tl.tensor, scores: tl.tensor, decays: tl.tensor, out: tl.tensor,
    mixed_stride: tl.tensor, history_stride: tl.tensor, memory_stride: tl.tensor,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    VALUES: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Carries some columns of a state through a span's chunks."""
    head, span = tl.program_id(1), tl.program_id(2)
    first, end = tl.load(bounds + span), tl.load(bounds + span + 1)
    source, target = tl.load(sources + span).to(tl.int64), tl.load(targets + span).to(tl.int64)
    DTYPE: tl.constexpr = qk.dtype.element_ty
    i, d = tl.arange(0, CHUNK), tl.arange(0, BLOCK)
    column = tl.program_id(0) * VALUES + tl.arange(0, VALUES)[None, :]
    cells = memory + (head * K + d[:, None]) * V + column
    is_cell = (d < K)[:, None] & (column < V)
    state = tl.load(cells + source * memory_stride, only_if(source != NULL_PAGE, is_cell), 0.0)
    for start in range(first, end, CHUNK):
        token = (start + i).to(tl.int64)[:, None]
        row, is_token = token * HEADS + head, token < end
        is_key, is_value = is_token & (d < K)[None, :], is_token & (column < V)
        queries = qk + (token * 2 * KEY_HEADS + head // (HEADS // KEY_HEADS)) * K + d[None, :]
        writes = tl.load(values + row * V + column, is_value, 0.0).to(tl.float32)
        writes -= _product(tl.load(erasers + row * K + d[None, :], is_key, 0.0), state, DTYPE)
        read_out = _product(tl.load(queries, is_key, 0.0), state, DTYPE) * tl.load(decays + 2 * row, is_token, 0.0)
        read_out += _product(tl.load(scores + row * CHUNK + i[None, :], is_token, 0.0), writes, DTYPE)
        state *= tl.load(decays + 2 * ((tl.minimum(start + CHUNK, end) - 1) * HEADS + head))
        writes *= tl.load(decays + 2 * row + 1, is_token, 0.0)
        state += _product(tl.trans(tl.load(queries + KEY_HEADS * K, is_key, 0.0)), writes, DTYPE)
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
    mixed: Tensor, gates: Tensor, weights: DeltaWeights, history: Tensor, memory: Tensor, state_indices: StateIndices,
    spans: list[Span], bounds: Tensor,
) -> Tensor:  # fmt: skip
    """The chunked form. All chunks are solved side by side, which leaves four products a chunk in sequence."""
    sizes = head_constants(mixed, memory)
    heads, key_heads, key_size, value_size = sizes.values()
    tokens, block = len(mixed), max(16, power_of_two(max(key_size, value_size)))
    chunks = sum(blocks(span.length, CHUNK) for span in spans)
    tiling = {"SPANS": max(256, power_of_two(len(spans))), "CHUNK": CHUNK, "BLOCK": block}
    # Roundings pile up over the products, so these are finer than the model's dtype. Keys have length one, which
    # keeps everything within float16's range.
    finer = torch.float16 if mixed.dtype == torch.bfloat16 else torch.float32
    shapes = ((2 * key_heads, key_size), (heads, value_size), (heads, key_size), (heads, CHUNK))
    qk, values, erasers, scores = (mixed.new_empty(tokens, *shape, dtype=finer) for shape in shapes)
    solved = (qk, values, erasers, scores, mixed.new_empty(tokens, heads, 2, dtype=torch.float32))
    out = mixed.new_empty(tokens, heads * value_size)
    for into, group, column, channel in ((qk, heads // key_heads, 0, 0), (values, 1, qk.stride(0), 2 * key_size)):
        _, parts, size = into.shape
        _convolve[(parts, chunks)](
            mixed, history, state_indices.sources, bounds, weights.convolution, into, len(spans), mixed.stride(0),
            history.stride(0), PARTS=parts, GROUP=group, SIZE=size, COLUMN=column, CHANNEL=channel,
            CHANNELS=history.shape[3], HEADS=heads, UNIT=into is qk, **tiling, num_warps=8,
        )  # fmt: skip
    _solve_chunk[(heads, chunks)](
        gates, bounds, weights.decay_rate, weights.decay_bias, *solved, len(spans), gates.stride(0),
        **sizes, **tiling, num_warps=4, num_stages=1,
    )  # fmt: skip
    stages = 3 if finer == torch.float16 and card_of(mixed.device).shared_memory > 200 * 1024 else 1
    _scan[(blocks(value_size, _VALUES), heads, len(spans))](
        mixed, history, memory, *state_indices, bounds, *solved, out,
        mixed.stride(0), history.stride(0), memory.stride(0),
        **sizes, VALUES=_VALUES, CHUNK=CHUNK, BLOCK=block, num_warps=4, num_stages=stages,
    )  # fmt: skip
    return out
