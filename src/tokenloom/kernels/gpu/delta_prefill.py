"""The gated delta rule over prompts, in chunks."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.batch import Span, StateIndices
from tokenloom.kernels.gpu.delta_decode import NULL_PAGE, UNIT_EPS, columns_of, head_constants, softplus
from tokenloom.kernels.gpu.launch import blocks, card_of, only_if
from tokenloom.kernels.ops.delta_net import CHUNK, DeltaWeights
from tokenloom.kernels.tiles.attention import padded

# By the size of its operands: the value channels of a state that one program of the scan takes, and its warps.
# Products in float32 take three times the registers.
_SCAN_TILES = {2: (32, 4), 4: (16, 8)}


@triton.jit
def _product(a: tl.tensor, b: tl.tensor, DTYPE: tl.constexpr, acc: tl.tensor = None) -> tl.tensor:
    return tl.dot(a.to(DTYPE), b.to(DTYPE), acc, input_precision="tf32x3")


@triton.jit(do_not_specialize=["bounds"])
def _list_chunks(bounds: tl.tensor, chunks: tl.tensor, CHUNK: tl.constexpr, AT_ONCE: tl.constexpr) -> None:
    """Writes a span's rows of `chunks`: the span, the chunk's first row, the span's tokens before it and from it on."""
    span, at = tl.program_id(0), tl.arange(0, AT_ONCE)
    for start in range(0, span, AT_ONCE):
        is_before = start + at < span
        lengths = tl.load(bounds + start + at + 1, is_before, 0) - tl.load(bounds + start + at, is_before, 0)
        chunks += 4 * tl.sum(tl.cdiv(lengths, CHUNK))
    first = tl.load(bounds + span)
    length = tl.load(bounds + span + 1) - first
    for start in range(0, tl.cdiv(length, CHUNK), AT_ONCE):
        before = (start + at) * CHUNK
        fields = (span, first + before, before, length - before)
        for field in tl.static_range(4):
            tl.store(chunks + 4 * (start + at) + field, fields[field], before < length)


@triton.jit(do_not_specialize=["sources"])
def _convolve(
    mixed: tl.tensor, history: tl.tensor, sources: tl.tensor, chunks: tl.tensor, convolution: tl.tensor, qkv: tl.tensor,
    mixed_stride: tl.tensor, history_stride: tl.tensor,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    CHUNK: tl.constexpr, RUN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One query, key or value head of one chunk. A row of the tile walks along RUN tokens, so it loads each once."""
    part, chunk = tl.program_id(0), chunks + 4 * tl.program_id(1)
    first, before, left = tl.load(chunk + 1).to(tl.int64), tl.load(chunk + 2), tl.load(chunk + 3)
    source = tl.load(sources + tl.load(chunk), before == 0, NULL_PAGE).to(tl.int64)
    CHANNELS: tl.constexpr = 2 * K + V
    WIDTH: tl.constexpr = 2 * KEY_HEADS * K + HEADS * V
    is_value = part >= 2 * KEY_HEADS
    head = tl.where(is_value, part - 2 * KEY_HEADS, part % KEY_HEADS * (HEADS // KEY_HEADS))
    d = tl.arange(0, BLOCK)[None, :]
    channel = tl.minimum(part // KEY_HEADS, 2) * K + d
    column = tl.minimum(part, 2 * KEY_HEADS) * K + tl.maximum(part - 2 * KEY_HEADS, 0) * V + d
    is_channel = d < (K if K == V else tl.where(is_value, V, K))
    token = tl.arange(0, CHUNK // RUN)[:, None] * RUN
    # Every row loads the taps, or the compiler would move the whole tile to the layout of a single row.
    taps = convolution + head * 4 * CHANNELS + tl.broadcast_to(channel, [CHUNK // RUN, BLOCK])
    inputs = ()  # type: tuple[tl.tensor, ...]
    for at in tl.static_range(-3, RUN):
        is_input = is_channel & (token + at < left) & (token + at >= -before)
        x = tl.load(mixed + (first + token + at) * mixed_stride + column, is_input, 0.0)
        if at < 0:  # a span's first tokens reach into its history
            earlier = history + source * history_stride + (head * 3 + 3 + at + token) * CHANNELS + channel
            x = tl.where(is_input, x, tl.load(earlier, only_if(source != NULL_PAGE, is_channel & (token == 0)), 0.0))
        inputs += (x,)
    factors = ()  # type: tuple[tl.tensor, ...]
    for tap in tl.static_range(4):
        factors += (tl.load(taps + tap * CHANNELS, is_channel, 0.0).to(tl.float32),)
    for at in tl.static_range(RUN):
        y = inputs[at].to(tl.float32) * factors[0]
        for tap in tl.static_range(1, 4):
            y += inputs[at + tap].to(tl.float32) * factors[tap]
        y *= tl.sigmoid(y)
        y *= tl.where(is_value, 1.0, tl.rsqrt(tl.sum(y * y, 1) + UNIT_EPS))[:, None]
        tl.store(qkv + (first + token + at) * WIDTH + column, y, is_channel & (token + at < left))


@triton.jit
def _invert(lower: tl.tensor, DTYPE: tl.constexpr, LEVELS: tl.constexpr) -> tl.tensor:
    """The inverse of identity + the part of `lower` below its diagonal, by joining diagonal blocks in pairs.

    `lower` has 2**LEVELS rows.
    """
    i, j = tl.arange(0, lower.shape[0])[:, None], tl.arange(0, lower.shape[0])[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i == j + 1) & (i % 2 == 1), -lower, 0.0))
    negated, apart = tl.where(i > j, -lower, 0.0).to(DTYPE), i ^ j
    for level in tl.static_range(1, LEVELS):
        # The inverse is block diagonal so far, so masking the product is masking `negated`, which can stay put.
        link = tl.where(apart >> level == 1, _product(inverse, negated, DTYPE), 0.0)
        inverse = _product(link, inverse, DTYPE, inverse)
    return inverse


@triton.jit(do_not_specialize=["sources", "targets"])
def _solve_chunk(
    mixed: tl.tensor, gates: tl.tensor, history: tl.tensor, sources: tl.tensor, targets: tl.tensor, chunks: tl.tensor,
    decay_rate: tl.tensor, decay_bias: tl.tensor, qkv: tl.tensor, solvers: tl.tensor, scores: tl.tensor,
    decays: tl.tensor, mixed_stride: tl.tensor, gates_stride: tl.tensor, history_stride: tl.tensor,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    CHUNK: tl.constexpr, LEVELS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """All of a chunk that does not depend on the state at its start.

    `solvers` turn the errors that this state makes on the chunk's values into the chunk's writes, and `scores` turn
    the writes into outputs. `decays` takes each token's decay since the chunk's start, and from there to its end.
    """
    head, chunk = tl.program_id(0), chunks + 4 * tl.program_id(1)
    first, left = tl.load(chunk + 1).to(tl.int64), tl.load(chunk + 3)
    i, d = tl.arange(0, CHUNK), tl.arange(0, BLOCK)[None, :]
    token, is_token = first + i, i < left
    row = token * HEADS + head
    DTYPE: tl.constexpr = qkv.dtype.element_ty
    queries = qkv + token[:, None] * (2 * KEY_HEADS * K + HEADS * V) + head // (HEADS // KEY_HEADS) * K + d
    q = tl.load(queries, is_token[:, None] & (d < K), 0.0)
    k = tl.load(queries + KEY_HEADS * K, is_token[:, None] & (d < K), 0.0)

    # Rows past the end neither decay the state nor write to it.
    logits = gates + token * gates_stride + head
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

    pairs = row[:, None] * CHUNK + i[None, :]
    tl.store(scores + pairs, _product(q, tl.trans(k), DTYPE) * between, is_token[:, None])
    solver = _invert(_product(k, tl.trans(k), DTYPE) * between * beta[:, None], DTYPE, LEVELS) * beta[None, :]
    tl.store(solvers + pairs, solver, is_token[:, None])

    if left <= CHUNK:  # a span's last chunk leaves its last three inputs as the history
        CHANNELS: tl.constexpr = 2 * K + V
        span, before = tl.load(chunk), tl.load(chunk + 2)
        source, target = tl.load(sources + span).to(tl.int64), tl.load(targets + span).to(tl.int64)
        tap, channel = tl.arange(0, 4)[:, None], tl.arange(0, 4 * BLOCK)[None, :]
        inside, last = (tap < 3) & (channel < CHANNELS), left - 3 + tap
        own = mixed + (first + last) * mixed_stride + columns_of(head, channel, HEADS, KEY_HEADS, K, V)
        earlier = history + head * 3 * CHANNELS + channel
        at = tl.where(last < -before, earlier + source * history_stride + (last + 3) * CHANNELS, own)
        inputs = tl.load(at, inside & (last >= -before) | only_if(source != NULL_PAGE, inside), 0.0)
        tl.debug_barrier()  # a short span shifts its history in place
        tl.store(earlier + target * history_stride + tap * CHANNELS, inputs, inside)


@triton.jit(do_not_specialize=["bounds", "sources", "targets"])
def _scan(
    memory: tl.tensor, sources: tl.tensor, targets: tl.tensor, bounds: tl.tensor,
    qkv: tl.tensor, solvers: tl.tensor, scores: tl.tensor, decays: tl.tensor, out: tl.tensor, memory_stride: tl.tensor,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    VALUES: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Carries some of a state's value channels through a span's chunks.

    Everything is held transposed, a value channel to a row. Then what depends on the state is the left operand of
    every product, and so stays in registers.
    """
    head, span = tl.program_id(1), tl.program_id(2)
    first, end = tl.load(bounds + span), tl.load(bounds + span + 1)
    source, target = tl.load(sources + span).to(tl.int64), tl.load(targets + span).to(tl.int64)
    DTYPE: tl.constexpr = qkv.dtype.element_ty
    WIDTH: tl.constexpr = 2 * KEY_HEADS * K + HEADS * V
    i, d = tl.arange(0, CHUNK), tl.arange(0, BLOCK)[None, :]
    column = tl.program_id(0) * VALUES + tl.arange(0, VALUES)[:, None]
    cells, is_cell = memory + (head * K + d) * V + column, (d < K) & (column < V)
    state = tl.load(cells + source * memory_stride, only_if(source != NULL_PAGE, is_cell), 0.0)
    for start in range(first, end, CHUNK):
        is_token, row = i < end - start, tl.cast(start, tl.int64) * HEADS + head
        is_key, is_value = is_token[:, None] & (d < K), is_token[None, :] & (column < V)
        tokens = qkv + tl.cast(start, tl.int64) * WIDTH
        queries = tokens + head // (HEADS // KEY_HEADS) * K + i[:, None] * WIDTH + d
        values = tokens + 2 * KEY_HEADS * K + head * V + i[None, :] * WIDTH + column
        pairs, channels = i[:, None] * (HEADS * CHUNK) + i[None, :], i[None, :] * (HEADS * V) + column
        since_start = tl.load(decays + 2 * row + 2 * HEADS * i, is_token, 0.0)[None, :]
        until_end = tl.load(decays + 2 * row + 2 * HEADS * i + 1, is_token, 0.0)[None, :]
        whole_decay = tl.load(decays + 2 * (row + (tl.minimum(end - start, CHUNK) - 1) * HEADS))
        k = tl.load(queries + KEY_HEADS * K, is_key, 0.0)

        recalled = _product(state, tl.trans(k), DTYPE)
        read_out = _product(state, tl.trans(tl.load(queries, is_key, 0.0)), DTYPE) * since_start
        errors = tl.load(values, is_value, 0.0).to(tl.float32) - recalled * since_start
        writes = _product(errors, tl.trans(tl.load(solvers + row * CHUNK + pairs, is_token[:, None], 0.0)), DTYPE)
        score = tl.load(scores + row * CHUNK + pairs, is_token[:, None], 0.0)
        read_out = _product(writes, tl.trans(score), DTYPE, read_out)
        state = _product(writes * until_end, k, DTYPE, state * whole_decay)
        tl.store(out + row * V + channels, read_out * K**-0.5, is_value)
    tl.store(cells + target * memory_stride, state, is_cell)


class SolvedChunks(NamedTuple):
    """What the scan needs, a row for each token. See `_solve_chunk`."""

    qkv: Tensor  # [tokens, width]: queries, keys and values after the convolution, laid out as in `mixed`
    solvers: Tensor  # [tokens, heads, CHUNK]
    scores: Tensor  # [tokens, heads, CHUNK]
    decays: Tensor  # [tokens, heads, 2] float32


def solve_chunks(
    mixed: Tensor, gates: Tensor, weights: DeltaWeights, history: Tensor, state_indices: StateIndices,
    spans: list[Span], bounds: Tensor, sizes: dict[str, int],
) -> SolvedChunks:  # fmt: skip
    """The part of the work in which all chunks run side by side. It also advances the histories."""
    heads, key_heads, key_size, value_size = sizes.values()
    tokens, block = len(mixed), padded(max(key_size, value_size))
    # Roundings pile up over the products, so these are finer than the model's dtype. Keys have length one, which
    # keeps everything within float16's range.
    finer = torch.float16 if mixed.dtype == torch.bfloat16 else torch.float32
    solved = SolvedChunks(
        qkv=mixed.new_empty(tokens, 2 * key_heads * key_size + heads * value_size, dtype=finer),
        solvers=mixed.new_empty(tokens, heads, CHUNK, dtype=finer),
        scores=mixed.new_empty(tokens, heads, CHUNK, dtype=finer),
        decays=mixed.new_empty(tokens, heads, 2, dtype=torch.float32),
    )
    chunks = bounds.new_empty(sum(blocks(span.length, CHUNK) for span in spans), 4)
    _list_chunks[(len(spans),)](bounds, chunks, CHUNK=CHUNK, AT_ONCE=128)
    _convolve[(2 * key_heads + heads, len(chunks))](
        mixed, history, state_indices.sources, chunks, weights.convolution, solved.qkv,
        mixed.stride(0), history.stride(0), **sizes, CHUNK=CHUNK, RUN=4, BLOCK=block, num_warps=8,
    )  # fmt: skip
    _solve_chunk[(heads, len(chunks))](
        mixed, gates, history, *state_indices, chunks, weights.decay_rate, weights.decay_bias, *solved,
        mixed.stride(0), gates.stride(0), history.stride(0),
        **sizes, CHUNK=CHUNK, LEVELS=CHUNK.bit_length() - 1, BLOCK=block, num_warps=4, num_stages=1,
    )  # fmt: skip
    return solved


def delta_prefill(
    mixed: Tensor, gates: Tensor, weights: DeltaWeights, history: Tensor, memory: Tensor, state_indices: StateIndices,
    spans: list[Span], bounds: Tensor,
) -> Tensor:  # fmt: skip
    """The chunked form. All chunks are solved side by side, which leaves five small products a chunk in sequence."""
    sizes = head_constants(mixed, memory)
    _, heads, key_size, value_size = memory.shape
    solved = solve_chunks(mixed, gates, weights, history, state_indices, spans, bounds, sizes)
    out = mixed.new_empty(len(mixed), heads * value_size)
    is_pipelined = solved.qkv.element_size() == 2 and card_of(mixed.device).shared_memory > 160 * 1024
    values, warps = _SCAN_TILES[solved.qkv.element_size()]
    _scan[(blocks(value_size, values), heads, len(spans))](
        memory, *state_indices, bounds, *solved, out, memory.stride(0),
        **sizes, VALUES=values, CHUNK=CHUNK, BLOCK=padded(key_size),
        num_warps=warps, num_stages=3 if is_pipelined else 1,
    )  # fmt: skip
    return out
