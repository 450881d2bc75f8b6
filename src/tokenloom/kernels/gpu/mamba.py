"""Mamba-2's convolution and scan. A program keeps its part of one request's state in registers, token by token."""

import triton
import triton.language as tl
from torch import Tensor

from tokenloom.core.pages import NULL_PAGE
from tokenloom.kernels.gpu.launch import blocks, pdl_kwargs, power_of_two, wait_for_inputs
from tokenloom.kernels.ops.mamba import Runs, ScanWeights

_CHANNELS = 128  # of the convolution, for one program
_HEAD_CHANNELS = 16  # of the scan
_BY_REQUEST = ["sources", "targets", "bounds", "counts", "length"]


@triton.jit
def _run_of(request: tl.tensor, bounds: tl.tensor, counts: tl.tensor, length: tl.tensor) -> tuple[tl.tensor, ...]:
    """The request's first row, its rows, and how many of them count."""
    first, rows = request * length, length
    if bounds is not None:
        first = tl.load(bounds + request)
        rows = tl.load(bounds + request + 1) - first
    counted = rows
    if counts is not None:
        counted = tl.load(counts + request)
    return first.to(tl.int64), rows, counted


@triton.jit(do_not_specialize=_BY_REQUEST)
def _conv(
    xbc: tl.tensor, weight: tl.tensor, bias: tl.tensor, history: tl.tensor, out: tl.tensor,
    sources: tl.tensor, targets: tl.tensor, bounds: tl.tensor, counts: tl.tensor, length: tl.tensor,
    STRIDE: tl.constexpr, CHANNELS: tl.constexpr, KEEPS: tl.constexpr, NULL: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    request, channel = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = channel < CHANNELS
    tap0 = tl.load(weight + channel, inside, 0.0).to(tl.float32)
    tap1 = tl.load(weight + CHANNELS + channel, inside, 0.0).to(tl.float32)
    tap2 = tl.load(weight + 2 * CHANNELS + channel, inside, 0.0).to(tl.float32)
    tap3 = tl.load(weight + 3 * CHANNELS + channel, inside, 0.0).to(tl.float32)
    offset = tl.load(bias + channel, inside, 0.0).to(tl.float32)
    wait_for_inputs(PDL)

    first, rows, counted = _run_of(request, bounds, counts, length)
    source = tl.load(sources + request).to(tl.int64)
    earlier = history + source * (3 * CHANNELS) + channel
    x0 = tl.where(source == NULL, 0.0, tl.load(earlier, inside, 0.0).to(tl.float32))
    x1 = tl.where(source == NULL, 0.0, tl.load(earlier + CHANNELS, inside, 0.0).to(tl.float32))
    x2 = tl.where(source == NULL, 0.0, tl.load(earlier + 2 * CHANNELS, inside, 0.0).to(tl.float32))
    kept0, kept1, kept2 = x0, x1, x2
    for token in tl.range(0, rows, num_stages=4):
        x3 = tl.load(xbc + (first + token) * STRIDE + channel, inside, 0.0).to(tl.float32)
        total = offset + tap0 * x0 + tap1 * x1 + tap2 * x2 + tap3 * x3
        tl.store(out + (first + token) * CHANNELS + channel, total * tl.sigmoid(total), inside)
        x0, x1, x2 = x1, x2, x3
        kept0 = tl.where(token < counted, x0, kept0)
        kept1 = tl.where(token < counted, x1, kept1)
        kept2 = tl.where(token < counted, x2, kept2)
    if KEEPS:
        later = history + tl.load(targets + request).to(tl.int64) * (3 * CHANNELS) + channel
        tl.store(later, kept0, inside)
        tl.store(later + CHANNELS, kept1, inside)
        tl.store(later + 2 * CHANNELS, kept2, inside)


@triton.jit(do_not_specialize=_BY_REQUEST)
def _scan(
    xbc: tl.tensor, step_logits: tl.tensor, decay_rate: tl.tensor, step_bias: tl.tensor, skip: tl.tensor,
    min_step: tl.tensor, max_step: tl.tensor, memory: tl.tensor, out: tl.tensor,
    sources: tl.tensor, targets: tl.tensor, bounds: tl.tensor, counts: tl.tensor, length: tl.tensor,
    STEP_STRIDE: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, GROUPS: tl.constexpr, STATE: tl.constexpr,
    KEEPS: tl.constexpr, NULL: tl.constexpr, BLOCK: tl.constexpr, STATE_BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    request, head = tl.program_id(0), tl.program_id(1)
    channel, cell = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, STATE_BLOCK)
    inside = (channel < SIZE)[:, None] & (cell < STATE)[None, :]
    rate, bias, skip_gain = tl.load(decay_rate + head), tl.load(step_bias + head), tl.load(skip + head)
    wait_for_inputs(PDL)

    first, rows, counted = _run_of(request, bounds, counts, length)
    source = tl.load(sources + request).to(tl.int64)
    cells = (head * SIZE + channel[:, None]) * STATE + cell[None, :]
    state = tl.where(source == NULL, 0.0, tl.load(memory + source * (HEADS * SIZE * STATE) + cells, inside, 0.0))
    b_at = HEADS * SIZE + head // (HEADS // GROUPS) * STATE + cell
    for token in tl.range(0, rows, num_stages=4):
        row = xbc + (first + token) * (HEADS * SIZE + 2 * GROUPS * STATE)
        x = tl.load(row + head * SIZE + channel, channel < SIZE, 0.0).to(tl.float32)
        b = tl.load(row + b_at, cell < STATE, 0.0).to(tl.float32)
        c = tl.load(row + b_at + GROUPS * STATE, cell < STATE, 0.0).to(tl.float32)
        logit = tl.load(step_logits + (first + token) * STEP_STRIDE + head).to(tl.float32) + bias
        step = tl.maximum(logit, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(logit)))
        step = tl.where(token < counted, tl.minimum(tl.maximum(step, min_step), max_step), 0.0)
        state = state * tl.exp(rate * step) + (step * x)[:, None] * b[None, :]
        y = tl.sum(state * c[None, :], 1) + skip_gain * x
        tl.store(out + ((first + token) * HEADS + head) * SIZE + channel, y, channel < SIZE)
    if KEEPS:
        tl.store(memory + tl.load(targets + request).to(tl.int64) * (HEADS * SIZE * STATE) + cells, state, inside)


def mamba_conv(xbc: Tensor, weight: Tensor, bias: Tensor, history: Tensor, runs: Runs) -> Tensor:
    """A program takes some channels of one request."""
    (tokens, channels), (sources, targets) = xbc.shape, runs.state_indices
    out = xbc.new_empty(tokens, channels)
    _conv[(len(sources), blocks(channels, _CHANNELS))](
        xbc, weight, bias, history, out, sources, targets, runs.bounds, runs.counts, tokens // len(sources),
        STRIDE=xbc.stride(0), CHANNELS=channels, KEEPS=runs.keeps, NULL=NULL_PAGE, BLOCK=_CHANNELS,
        num_warps=1, **pdl_kwargs(xbc.device),
    )  # fmt: skip
    return out


def mamba_scan(xbc: Tensor, step_logits: Tensor, weights: ScanWeights, memory: Tensor, runs: Runs) -> Tensor:
    """A program takes some channels of one head of one request."""
    (tokens, channels), (sources, targets) = xbc.shape, runs.state_indices
    _, heads, size, state_size = memory.shape
    out = xbc.new_empty(tokens, heads * size)
    _scan[(len(sources), heads, blocks(size, _HEAD_CHANNELS))](
        xbc, step_logits, *weights, memory, out, sources, targets, runs.bounds, runs.counts, tokens // len(sources),
        STEP_STRIDE=step_logits.stride(0), HEADS=heads, SIZE=size, GROUPS=(channels - heads * size) // (2 * state_size),
        STATE=state_size, KEEPS=runs.keeps, NULL=NULL_PAGE, BLOCK=_HEAD_CHANNELS, STATE_BLOCK=power_of_two(state_size),
        num_warps=2, **pdl_kwargs(xbc.device),
    )  # fmt: skip
    return out
