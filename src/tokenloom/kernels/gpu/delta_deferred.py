"""Decoding by the gated delta rule with deferred updates, in Gluon, for heads of 128.

A program holds one head's state in registers. Each warp has whole columns of it, so the warps meet only twice: to share
the token's query and key, and for the output's norm.
"""

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tokenloom.kernels.batch import StateIndices
from tokenloom.kernels.gpu.delta_decode import NULL_PAGE, UNIT_EPS, columns_of, head_constants, softplus
from tokenloom.kernels.gpu.gluon_compat import barrier
from tokenloom.kernels.gpu.launch import pdl_kwargs, wait_for_inputs
from tokenloom.kernels.ops import delta_deferred as op
from tokenloom.kernels.ops.delta_net import DeltaWeights

_SIZE = gl.constexpr(128)
_WAITING = gl.constexpr(op.PERIOD - 1)
_UPDATE = gl.constexpr(op.updates_shape(1, 128, 128)[2])
_QUERY, _KEY, _VALUE, _GATE = (gl.constexpr(part) for part in range(4))
_MOST_OVERLAPPED = 16  # requests; with more, dependent launch costs more than it gains (see launch.py)


@gluon.jit
def _share(vectors: gl.tensor) -> gl.shared_memory_descriptor:
    """From a vector for each warp to where all can read them."""
    flat = gl.reshape(vectors, [4 * _SIZE])
    return gl.allocate_shared_memory(gl.float32, [4 * _SIZE], gl.SwizzledSharedLayout(1, 1, 1, [0]), flat)


@gluon.jit
def _down(shared: gl.shared_memory_descriptor, INDEX: gl.constexpr, STATE: gl.constexpr) -> gl.tensor:
    """One of the shared vectors, along a state's rows."""
    return shared.slice(INDEX * _SIZE, _SIZE).load(gl.SliceLayout(1, STATE))[:, None]


@gluon.jit
def _across(shared: gl.shared_memory_descriptor, INDEX: gl.constexpr, STATE: gl.constexpr) -> gl.tensor:
    return shared.slice(INDEX * _SIZE, _SIZE).load(gl.SliceLayout(0, STATE))[None, :]


@gluon.jit(do_not_specialize=["sources", "targets", "positions"])
def _recur_deferred(
    mixed: gl.tensor, gates: gl.tensor, history: gl.tensor, memory: gl.tensor, updates: gl.tensor, out: gl.tensor,
    sources: gl.tensor, targets: gl.tensor, positions: gl.tensor,
    convolution: gl.tensor, decay_rate: gl.tensor, decay_bias: gl.tensor, norm: gl.tensor, eps: gl.tensor,
    mixed_stride: gl.tensor, gates_stride: gl.tensor, HEADS: gl.constexpr, KEY_HEADS: gl.constexpr, PDL: gl.constexpr,
) -> None:  # fmt: skip
    STATE: gl.constexpr = gl.BlockedLayout([4, 4], [4, 8], [1, 4], [1, 0])
    VECTORS: gl.constexpr = gl.BlockedLayout([1, 4], [1, 32], [4, 1], [1, 0])
    head, request = gl.program_id(0), gl.program_id(1).to(gl.int64)
    source, target = gl.load(sources + request).to(gl.int64), gl.load(targets + request).to(gl.int64)
    has_state = source != NULL_PAGE
    phase = gl.where(has_state, gl.load(positions + request) % (_WAITING + 1), 0)
    defers = (source == target) & (phase < _WAITING)
    source, target = source * HEADS + head, target * HEADS + head

    part, d = gl.arange(0, 4, gl.SliceLayout(1, VECTORS))[:, None], gl.arange(0, _SIZE, gl.SliceLayout(0, VECTORS))
    channel, is_convolved = part * _SIZE + d[None, :], part < _GATE
    taps, inputs = (), ()  # type: tuple[gl.tensor, ...], tuple[gl.tensor, ...]
    for tap in gl.static_range(4):
        taps += (gl.load(convolution + (head * 4 + tap) * 3 * _SIZE + channel, is_convolved, 0.0),)
    for tap in gl.static_range(3):
        inputs += (gl.load(history + (source * 3 + tap) * 3 * _SIZE + channel, is_convolved & has_state, 0.0),)
    waiting, in_updates = updates + source * _WAITING * _UPDATE, part * _UPDATE + d[None, :]
    keys = gl.load(waiting + in_updates, part < phase, 0.0)
    writes = gl.load(waiting + _SIZE + in_updates, part < phase, 0.0)
    log_decays = ()  # type: tuple[gl.tensor, ...]
    for row in gl.static_range(_WAITING):
        log_decays += (gl.load(waiting + row * _UPDATE + 2 * _SIZE, row < phase, 0.0),)
    rate, bias = gl.load(decay_rate + head), gl.load(decay_bias + head)
    column = gl.arange(0, _SIZE, gl.SliceLayout(0, STATE))[None, :]
    gain = gl.load(norm + column)
    cells = gl.arange(0, _SIZE, gl.SliceLayout(1, STATE))[:, None] * _SIZE + column
    state = gl.load(memory + source * _SIZE * _SIZE + cells, has_state, 0.0, eviction_policy="evict_first")
    wait_for_inputs(PDL)

    at = columns_of(head, channel - (part == _GATE) * _SIZE, HEADS, KEY_HEADS, _SIZE, _SIZE)
    inputs += (gl.load(mixed + request * mixed_stride + at + (part == _GATE) * (HEADS * _SIZE)),)
    gates += request * gates_stride + head
    beta = tl.sigmoid(gl.load(gates).to(gl.float32))
    log_decay = rate * softplus(gl.load(gates + HEADS).to(gl.float32) + bias)
    y = gl.where(is_convolved, 0.0, inputs[3].to(gl.float32))
    for tap in gl.static_range(4):
        y += inputs[tap].to(gl.float32) * taps[tap].to(gl.float32)
    y *= tl.sigmoid(y)
    y *= gl.where(part < _VALUE, gl.rsqrt(gl.sum(y * y, 1, keep_dims=True) + UNIT_EPS), 1.0)
    token, keys, writes = _share(y), _share(keys), _share(writes)
    barrier()  # a state that advances in place has now been read, but for each thread's own cells
    for tap in gl.static_range(3):
        gl.store(history + (target * 3 + tap) * 3 * _SIZE + channel, inputs[tap + 1], is_convolved)
    updates += target * _WAITING * _UPDATE
    if defers:
        gl.store(updates + (phase - _KEY) * _UPDATE + in_updates, y, part == _KEY)

    state *= gl.exp(log_decays[0] + log_decays[1] + log_decays[2] + log_decay)
    since = log_decay
    for row in gl.static_range(_WAITING - 1, -1, -1):
        if row < phase:
            state += _down(keys, row, STATE) * (_across(writes, row, STATE) * gl.exp(since))
        since += log_decays[row]
    query, key = _down(token, _QUERY, STATE), _down(token, _KEY, STATE)
    write = beta * (_across(token, _VALUE, STATE) - gl.sum(state * key, 0, keep_dims=True))
    read_out = (gl.sum(state * query, 0, keep_dims=True) + gl.sum(query * key, 0, keep_dims=True) * write) * _SIZE**-0.5
    read_out *= gl.rsqrt(gl.sum(read_out * read_out, 1, keep_dims=True) / _SIZE + eps) * gain.to(gl.float32)
    gl.store(out + (request * HEADS + head) * _SIZE + column, read_out * _across(token, _GATE, STATE))

    if defers:
        gl.store(updates + phase * _UPDATE + _SIZE + column, write)
        gl.store(updates + phase * _UPDATE + 2 * _SIZE + column, log_decay, column < _UPDATE - 2 * _SIZE)
    else:
        gl.store(memory + target * _SIZE * _SIZE + cells, state + _down(token, _KEY, STATE) * write)
        for start in gl.static_range(0, _WAITING * _UPDATE, 4 * _SIZE):
            gl.store(updates + start + channel, 0.0, start + channel < _WAITING * _UPDATE)


def delta_deferred(
    mixed: Tensor, gates: Tensor, weights: DeltaWeights, history: Tensor, memory: Tensor, state_indices: StateIndices,
    updates: Tensor, positions: Tensor,
) -> Tensor:  # fmt: skip
    heads, key_heads, _, size = head_constants(mixed, memory).values()
    out = mixed.new_empty(len(mixed), heads * size)
    pdl = pdl_kwargs(mixed.device, overlaps=len(mixed) <= _MOST_OVERLAPPED)
    _recur_deferred[(heads, len(mixed))](
        mixed, gates, history, memory, updates, out, *state_indices, positions, *weights,
        mixed.stride(0), gates.stride(0), HEADS=heads, KEY_HEADS=key_heads, num_warps=4, **pdl,
    )  # fmt: skip
    return out
