"""The gated delta rule, a token at a time: convolution, recurrence and output gate in one kernel."""

import triton
import triton.language as tl
from torch import Tensor

from tokenloom.core import pages
from tokenloom.kernels.batch import StateIndices
from tokenloom.kernels.gpu.launch import only_if, pdl_kwargs, power_of_two, wait_for_inputs
from tokenloom.kernels.ops import delta_net
from tokenloom.kernels.ops.delta_net import DeltaWeights

NULL_PAGE = tl.constexpr(pages.NULL_PAGE)
UNIT_EPS = tl.constexpr(delta_net.UNIT_EPS)
_MOST_OVERLAPPED = 4  # requests; with more, dependent launch costs more than it gains (see launch.py)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    # log(1 + small) would round away the slow decays, which carry the long memory.
    series = small * (1.0 - small * (0.5 - small * (1 / 3 - small * 0.25)))
    return tl.maximum(x, 0.0) + tl.where(small < 0.03, series, tl.log(1.0 + small))


@triton.jit
def columns_of(
    head: tl.tensor, channel: tl.tensor, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr
) -> tl.tensor:
    """Where a value head's channels (its query, key and value) lie in a row of `mixed`."""
    key_head = head // (HEADS // KEY_HEADS)
    shift = tl.where(channel < K, key_head * K, (KEY_HEADS + key_head - 1) * K)
    return channel + tl.where(channel < 2 * K, shift, 2 * (KEY_HEADS - 1) * K + head * V)


@triton.jit
def _row(tile: tl.tensor, index: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, tile.shape[0])[:, None] == index, tile, 0.0), 0)


@triton.jit(do_not_specialize=["sources", "targets", "counts", "firsts"])
def _recur(
    mixed: tl.tensor, gates: tl.tensor, history: tl.tensor, memory: tl.tensor, out: tl.tensor,
    sources: tl.tensor, targets: tl.tensor, counts: tl.tensor, firsts: tl.tensor,
    convolution: tl.tensor, decay_rate: tl.tensor, decay_bias: tl.tensor, norm: tl.tensor, eps: tl.tensor,
    mixed_stride: tl.tensor, gates_stride: tl.tensor, history_stride: tl.tensor, memory_stride: tl.tensor,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    QUERY_LEN: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A request's rows start at `firsts`, if given. Without a `norm`, `out` is what the output gate takes."""
    head, request = tl.program_id(0), tl.program_id(1).to(tl.int64)
    source = tl.load(sources + request).to(tl.int64)
    d = tl.arange(0, BLOCK)
    cells = memory + (head * K + d[:, None]) * V + d[None, :]
    is_cell = (d < K)[:, None] & (d < V)[None, :]
    state = tl.load(cells + source * memory_stride, only_if(source != NULL_PAGE, is_cell), 0.0)

    # One tile holds a token's query, key, value and output gate, a row each. The gate skips the convolution.
    CHANNELS: tl.constexpr = 2 * K + V
    part = tl.arange(0, 4)[:, None]
    channel = tl.minimum(part, 2) * K + d[None, :]
    is_input = d[None, :] < tl.where(part < 2, K, V)
    is_convolved = is_input & (part < 3)
    column = columns_of(head, channel, HEADS, KEY_HEADS, K, V) + tl.where(part == 3, HEADS * V, 0)
    taps = convolution + head * 4 * CHANNELS + channel
    tap0, tap1 = tl.load(taps, is_convolved, 0.0), tl.load(taps + CHANNELS, is_convolved, 0.0)
    tap2, tap3 = tl.load(taps + 2 * CHANNELS, is_convolved, 0.0), tl.load(taps + 3 * CHANNELS, is_convolved, 0.0)
    earlier = history + head * 3 * CHANNELS + channel
    read, is_read = earlier + source * history_stride, only_if(source != NULL_PAGE, is_convolved)
    x0, x1 = tl.load(read, is_read, 0.0), tl.load(read + CHANNELS, is_read, 0.0)
    x2 = tl.load(read + 2 * CHANNELS, is_read, 0.0)
    rate, bias = tl.load(decay_rate + head), tl.load(decay_bias + head)
    if norm is not None:
        gain = tl.load(norm + d, d < V, 0.0).to(tl.float32)
    if targets is not None:
        target = tl.load(targets + request).to(tl.int64)
    wait_for_inputs(PDL)

    for token in range(QUERY_LEN if counts is None else tl.load(counts + request)):
        row = (request * QUERY_LEN if firsts is None else tl.load(firsts + request).to(tl.int64)) + token
        x3 = tl.load(mixed + row * mixed_stride + column, is_input, 0.0)
        beta = tl.sigmoid(tl.load(gates + row * gates_stride + head).to(tl.float32))
        decay_factor = tl.exp(rate * softplus(tl.load(gates + row * gates_stride + HEADS + head).to(tl.float32) + bias))
        y = x0.to(tl.float32) * tap0 + x1.to(tl.float32) * tap1 + x2.to(tl.float32) * tap2 + x3.to(tl.float32) * tap3
        y = tl.where(part == 3, x3.to(tl.float32), y)
        y *= tl.sigmoid(y)
        y *= tl.where(part < 2, tl.rsqrt(tl.sum(y * y, 1) + UNIT_EPS)[:, None], 1.0)
        x0, x1, x2 = x1, x2, x3

        key = _row(y, 1)[:, None]
        state *= decay_factor
        state += key * (beta * (_row(y, 2) - tl.sum(state * key, 0)))[None, :]
        if out is not None:
            read_out = tl.sum(state * _row(y, 0)[:, None], 0) * K**-0.5
            if norm is not None:
                read_out *= tl.rsqrt(tl.sum(read_out * read_out) / V + eps) * gain
                read_out *= _row(y, 3)
            tl.store(out + (row * HEADS + head) * V + d, read_out, d < V)

    if targets is not None:
        if firsts is not None:
            is_cell, is_convolved = only_if(target != NULL_PAGE, is_cell), only_if(target != NULL_PAGE, is_convolved)
        tl.store(cells + target * memory_stride, state, is_cell)
        written = earlier + target * history_stride
        tl.store(written, x0, is_convolved)
        tl.store(written + CHANNELS, x1, is_convolved)
        tl.store(written + 2 * CHANNELS, x2, is_convolved)


def head_constants(mixed: Tensor, memory: Tensor) -> dict[str, int]:
    """The kernels' constants for value heads, key heads, key size and value size."""
    _, heads, key_size, value_size = memory.shape
    key_heads = (mixed.shape[1] // 2 - heads * value_size) // key_size
    return {"HEADS": heads, "KEY_HEADS": key_heads, "K": key_size, "V": value_size}


def _launch(
    mixed: Tensor, gates: Tensor, weights: DeltaWeights, history: Tensor, memory: Tensor,
    sources: Tensor, targets: Tensor | None, counts: Tensor | None, out: Tensor | None,
) -> None:  # fmt: skip
    requests, block = len(sources), power_of_two(max(memory.shape[2:]))
    pdl = pdl_kwargs(mixed.device, overlaps=requests <= _MOST_OVERLAPPED)
    _recur[(memory.shape[1], requests)](
        mixed, gates, history, memory, out, sources, targets, counts, None, *weights,
        mixed.stride(0), gates.stride(0), history.stride(0), memory.stride(0), **head_constants(mixed, memory),
        QUERY_LEN=len(mixed) // requests, BLOCK=block, num_warps=4, num_stages=1, **pdl,
    )  # fmt: skip


def advance_runs(
    mixed: Tensor, gates: Tensor, weights: DeltaWeights, history: Tensor, memory: Tensor, state_indices: StateIndices,
    firsts: Tensor, counts: Tensor,
) -> Tensor:  # fmt: skip
    """Advances each state over `counts` rows from `firsts`, and keeps it unless its target is NULL_PAGE.

    Returns the rows' outputs, ahead of the output gate.
    """
    out = mixed.new_empty(len(mixed), memory.shape[1] * memory.shape[3])
    _recur[(memory.shape[1], len(counts))](
        mixed, gates, history, memory, out, *state_indices, counts, firsts, *weights[:3], None, 0.0,
        mixed.stride(0), gates.stride(0), history.stride(0), memory.stride(0), **head_constants(mixed, memory),
        QUERY_LEN=0, BLOCK=power_of_two(max(memory.shape[2:])), num_warps=4, num_stages=1, **pdl_kwargs(mixed.device),
    )  # fmt: skip
    return out


def delta_decode(
    mixed: Tensor, gates: Tensor, weights: DeltaWeights, history: Tensor, memory: Tensor, state_indices: StateIndices
) -> Tensor:
    """The recurrent form. A program holds a head's state in registers; for few requests, it loads that ahead."""
    out = mixed.new_empty(len(mixed), memory.shape[1] * memory.shape[3])
    targets = state_indices.targets if len(mixed) == len(state_indices.targets) else None
    _launch(mixed, gates, weights, history, memory, state_indices.sources, targets, None, out)
    return out


def delta_commit(
    mixed: Tensor, gates: Tensor, weights: DeltaWeights, history: Tensor, memory: Tensor, state_indices: StateIndices,
    counts: Tensor,
) -> None:  # fmt: skip
    """Replays the accepted tokens: one more read of the state costs less than saving a state for each draft."""
    _launch(mixed, gates, weights, history, memory, *state_indices, counts, None)
