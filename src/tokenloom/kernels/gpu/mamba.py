"""Mamba-2's convolution and scan. A program keeps its part of one request's state in registers."""

import triton
import triton.language as tl
from torch import Tensor

from tokenloom.core.pages import NULL_PAGE
from tokenloom.kernels.gpu.launch import blocks, only_if, pdl_kwargs, wait_for_inputs
from tokenloom.kernels.ops.mamba import Runs, ScanWeights
from tokenloom.kernels.tiles.attention import padded

_CHANNELS = 128  # of the convolution, for one program
_LEAST_PIECE = tl.constexpr(32)  # tokens of the convolution
_MOST_PIECES = 1024  # of all requests
_HEAD_CHANNELS = 16  # of the scan by token
_CHUNK, _CHUNK_CHANNELS = 64, 32  # of the scan in chunks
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


@triton.jit
def _input_at(token: tl.tensor, inputs: tl.tensor, earlier: tl.tensor, inside: tl.tensor, has_history: tl.tensor,
              STRIDE: tl.constexpr, CHANNELS: tl.constexpr) -> tl.tensor:  # fmt: skip
    """The three before a run's first are in its history."""
    own = tl.load(inputs + token.to(tl.int64) * STRIDE, only_if(token >= 0, inside), 0.0)
    older = tl.load(earlier + (token + 3) * CHANNELS, only_if((token < 0) & has_history, inside), 0.0)
    return tl.where(token >= 0, own, older).to(tl.float32)


@triton.jit(do_not_specialize=_BY_REQUEST)
def _conv(
    xbc: tl.tensor, weight: tl.tensor, bias: tl.tensor, history: tl.tensor, out: tl.tensor,
    sources: tl.tensor, targets: tl.tensor, bounds: tl.tensor, counts: tl.tensor, length: tl.tensor,
    STRIDE: tl.constexpr, CHANNELS: tl.constexpr, KEEPS: tl.constexpr, NULL: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The grid's last dimension cuts a run into pieces. Only the first reads the history, so it also writes it."""
    request, channel = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = channel < CHANNELS
    tap0 = tl.load(weight + channel, inside, 0.0).to(tl.float32)
    tap1 = tl.load(weight + CHANNELS + channel, inside, 0.0).to(tl.float32)
    tap2 = tl.load(weight + 2 * CHANNELS + channel, inside, 0.0).to(tl.float32)
    tap3 = tl.load(weight + 3 * CHANNELS + channel, inside, 0.0).to(tl.float32)
    offset = tl.load(bias + channel, inside, 0.0).to(tl.float32)
    wait_for_inputs(PDL)

    first, rows, counted = _run_of(request, bounds, counts, length)
    piece = tl.maximum(tl.cdiv(rows, tl.num_programs(2)), _LEAST_PIECE)
    begin = tl.program_id(2) * piece
    if begin > 0 and begin >= rows:
        return
    source = tl.load(sources + request).to(tl.int64)
    inputs, earlier = xbc + first * STRIDE + channel, history + source * (3 * CHANNELS) + channel
    x0 = _input_at(begin - 3, inputs, earlier, inside, source != NULL, STRIDE, CHANNELS)
    x1 = _input_at(begin - 2, inputs, earlier, inside, source != NULL, STRIDE, CHANNELS)
    x2 = _input_at(begin - 1, inputs, earlier, inside, source != NULL, STRIDE, CHANNELS)
    kept = ()  # type: tuple[tl.tensor, ...]
    for back in tl.static_range(3):
        kept += (_input_at(counted - 3 + back, inputs, earlier, inside, source != NULL, STRIDE, CHANNELS),)
    for token in tl.range(begin, tl.minimum(begin + piece, rows), num_stages=4):
        x3 = tl.load(xbc + (first + token) * STRIDE + channel, inside, 0.0).to(tl.float32)
        total = offset + tap0 * x0 + tap1 * x1 + tap2 * x2 + tap3 * x3
        tl.store(out + (first + token) * CHANNELS + channel, total * tl.sigmoid(total), inside)
        x0, x1, x2 = x1, x2, x3
    if KEEPS and begin == 0:
        later = history + tl.load(targets + request).to(tl.int64) * (3 * CHANNELS) + channel
        for back in tl.static_range(3):
            tl.store(later + back * CHANNELS, kept[back], inside)


@triton.jit
def _time_step(logit: tl.tensor, min_step: tl.tensor, max_step: tl.tensor) -> tl.tensor:
    step = tl.maximum(logit, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(logit)))
    return tl.minimum(tl.maximum(step, min_step), max_step)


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
        step = tl.where(token < counted, _time_step(logit, min_step, max_step), 0.0)
        state = state * tl.exp(rate * step) + (step * x)[:, None] * b[None, :]
        y = tl.sum(state * c[None, :], 1) + skip_gain * x
        tl.store(out + ((first + token) * HEADS + head) * SIZE + channel, y, channel < SIZE)
    if KEEPS:
        tl.store(memory + tl.load(targets + request).to(tl.int64) * (HEADS * SIZE * STATE) + cells, state, inside)


@triton.jit
def _in_two_parts(x: tl.tensor, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """x rounded, and what that leaves. Rounded once, a slowly decaying head would be off by more than others' size."""
    high = x.to(DTYPE)
    return high, (x - high.to(tl.float32)).to(DTYPE)


@triton.jit(do_not_specialize=["sources", "targets", "bounds"])
def _scan_chunks(
    xbc: tl.tensor, step_logits: tl.tensor, decay_rate: tl.tensor, step_bias: tl.tensor, skip: tl.tensor,
    min_step: tl.tensor, max_step: tl.tensor, memory: tl.tensor, out: tl.tensor,
    sources: tl.tensor, targets: tl.tensor, bounds: tl.tensor,
    STEP_STRIDE: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, GROUPS: tl.constexpr, STATE: tl.constexpr,
    KEEPS: tl.constexpr, NULL: tl.constexpr, BLOCK: tl.constexpr, STATE_BLOCK: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """The scan's closed form, on the tensor cores. The state is [cells, channels], and stays in float32."""
    DTYPE: tl.constexpr = xbc.dtype.element_ty
    head, request = tl.program_id(1), tl.program_id(2)
    channel, cell = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, STATE_BLOCK)
    is_channel, is_cell = (channel < SIZE)[None, :], (cell < STATE)[None, :]
    rate, bias, skip_gain = tl.load(decay_rate + head), tl.load(step_bias + head), tl.load(skip + head)
    first, rows, _ = _run_of(request, bounds, None, 0)
    source = tl.load(sources + request).to(tl.int64)
    cells, inside = (head * SIZE + channel[None, :]) * STATE + cell[:, None], (cell < STATE)[:, None] & is_channel
    state = tl.load(memory + source * (HEADS * SIZE * STATE) + cells, only_if(source != NULL, inside), 0.0)
    b_at, place = HEADS * SIZE + head // (HEADS // GROUPS) * STATE + cell[None, :], tl.arange(0, CHUNK)
    step_logits += first * STEP_STRIDE + head
    logits = tl.load(step_logits + place.to(tl.int64) * STEP_STRIDE, place < rows, 0.0)
    for start in range(0, rows, CHUNK):
        # Tokens past the end repeat the last one, with a step of zero.
        token, is_token = first + tl.minimum(start + place, rows - 1), start + place < rows
        row = xbc + token[:, None] * (HEADS * SIZE + 2 * GROUPS * STATE)
        x = tl.load(row + head * SIZE + channel[None, :], is_channel, 0.0)
        b, c = tl.load(row + b_at, is_cell, 0.0), tl.load(row + b_at + GROUPS * STATE, is_cell, 0.0)
        step = tl.where(is_token, _time_step(logits.to(tl.float32) + bias, min_step, max_step), 0.0)
        ahead = start + CHUNK + place  # too narrow a load for Triton to issue it early by itself
        logits = tl.load(step_logits + ahead.to(tl.int64) * STEP_STRIDE, ahead < rows, 0.0)
        decay = tl.cumsum(rate * step, 0)
        whole = tl.min(decay, 0)
        left = tl.where(place[:, None] >= place[None, :], tl.exp(decay[:, None] - decay[None, :]) * step[None, :], 0.0)
        high, low = _in_two_parts(state, DTYPE)
        y = tl.dot(c, high, tl.dot(c, low)) * tl.exp(decay)[:, None] + skip_gain * x.to(tl.float32)
        near, rest = _in_two_parts(tl.dot(c, tl.trans(b)) * left, DTYPE)
        y = tl.dot(near, x, tl.dot(rest, x, y))
        tl.store(out + (token[:, None] * HEADS + head) * SIZE + channel[None, :], y, is_token[:, None] & is_channel)
        high, low = _in_two_parts(x.to(tl.float32) * (step * tl.exp(whole - decay))[:, None], DTYPE)
        state = tl.dot(tl.trans(b), high, tl.dot(tl.trans(b), low, state * tl.exp(whole)))
    if KEEPS:
        tl.store(memory + tl.load(targets + request).to(tl.int64) * (HEADS * SIZE * STATE) + cells, state, inside)


def mamba_conv(xbc: Tensor, weight: Tensor, bias: Tensor, history: Tensor, runs: Runs) -> Tensor:
    """A program takes some channels of a piece of one request."""
    (tokens, channels), (sources, targets) = xbc.shape, runs.state_indices
    out = xbc.new_empty(tokens, channels)
    pieces = min(blocks(max(runs.lengths, default=1), _LEAST_PIECE.value), blocks(_MOST_PIECES, len(sources)))
    _conv[(len(sources), blocks(channels, _CHANNELS), pieces)](
        xbc, weight, bias, history, out, sources, targets, runs.bounds, runs.counts, tokens // len(sources),
        STRIDE=xbc.stride(0), CHANNELS=channels, KEEPS=runs.keeps, NULL=NULL_PAGE, BLOCK=_CHANNELS,
        num_warps=1, **pdl_kwargs(xbc.device),
    )  # fmt: skip
    return out


def _scan_constants(xbc: Tensor, step_logits: Tensor, memory: Tensor, runs: Runs) -> dict[str, int]:
    _, heads, size, state_size = memory.shape
    groups = (xbc.shape[1] - heads * size) // (2 * state_size)
    sizes = {"HEADS": heads, "SIZE": size, "GROUPS": groups, "STATE": state_size, "STATE_BLOCK": padded(state_size)}
    return sizes | {"STEP_STRIDE": step_logits.stride(0), "KEEPS": runs.keeps, "NULL": NULL_PAGE}


def scan_by_token(xbc: Tensor, step_logits: Tensor, weights: ScanWeights, memory: Tensor, runs: Runs) -> Tensor:
    """A program takes some channels of one head of one request."""
    (_, heads, size, _), (sources, targets) = memory.shape, runs.state_indices
    out = xbc.new_empty(len(xbc), heads * size)
    _scan[(len(sources), heads, blocks(size, _HEAD_CHANNELS))](
        xbc, step_logits, *weights, memory, out, sources, targets, runs.bounds, runs.counts, len(xbc) // len(sources),
        BLOCK=_HEAD_CHANNELS, **_scan_constants(xbc, step_logits, memory, runs), num_warps=2, **pdl_kwargs(xbc.device),
    )  # fmt: skip
    return out


def mamba_scan(xbc: Tensor, step_logits: Tensor, weights: ScanWeights, memory: Tensor, runs: Runs) -> Tensor:
    """Prompts in 16 bits go in chunks."""
    if runs.bounds is None or runs.counts is not None or xbc.element_size() > 2:
        return scan_by_token(xbc, step_logits, weights, memory, runs)
    (_, heads, size, state_size), (sources, targets) = memory.shape, runs.state_indices
    out = xbc.new_empty(len(xbc), heads * size)
    _scan_chunks[(blocks(size, _CHUNK_CHANNELS), heads, len(sources))](
        xbc, step_logits, *weights, memory, out, sources, targets, runs.bounds,
        BLOCK=_CHUNK_CHANNELS, CHUNK=_CHUNK, **_scan_constants(xbc, step_logits, memory, runs),
        num_warps=4, num_stages=2 if state_size <= 128 else 1,
    )  # fmt: skip
    return out
