"""Penalties, and sampling without a sort."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.gpu.launch import blocks, power_of_two
from tokenloom.kernels.ops import sampling
from tokenloom.kernels.ops.sampling import Penalties, SamplingTensors

_STOPS = tl.constexpr(sampling.STOPS)
_IN_PROMPT = tl.constexpr(sampling.IN_PROMPT)
_GENERATED = tl.constexpr(sampling.GENERATED)
_FORBIDDEN = tl.constexpr(sampling.FORBIDDEN)
_INVALID_TOKEN = tl.constexpr(sampling.INVALID_TOKEN)
_MIX_FIRST = tl.constexpr(sampling.MIX_FIRST)
_MIX_SECOND = tl.constexpr(sampling.MIX_SECOND)
_RUN = tl.constexpr(128)  # tokens that one summary stands for
_SUMMARIZED_AT_ONCE = tl.constexpr(16)
_SWEPT_AT_ONCE = tl.constexpr(64)
_NO_TOKEN = tl.constexpr(2**31 - 1)


@triton.jit(do_not_specialize=["slots", "positions"])
def _penalize(
    logits: tl.tensor, slots: tl.tensor, positions: tl.tensor, strengths: tl.tensor, counts: tl.tensor,
    bias: tl.tensor, stop_from: tl.tensor, allowed: tl.tensor, out: tl.tensor,
    VOCABULARY: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(1).to(tl.int64)
    slot = tl.load(slots + row).to(tl.int64)
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = token < VOCABULARY
    x = tl.load(logits + row * VOCABULARY + token, inside).to(tl.float32)
    strengths += slot * 4
    if tl.load(strengths) > 0:
        count = tl.load(counts + slot * VOCABULARY + token, inside)
        repetition = tl.load(strengths + 1)
        x += tl.load(bias + slot * VOCABULARY + token, inside)
        x = tl.where(count >= _IN_PROMPT, tl.where(x > 0, x / repetition, x * repetition), x)
        x = tl.where((count & _STOPS != 0) & (tl.load(positions + row) < tl.load(stop_from + slot)), _FORBIDDEN, x)
        x -= tl.load(strengths + 3) * (count // _GENERATED) + tl.where(count >= _GENERATED, tl.load(strengths + 2), 0.0)
    if allowed is not None:
        words = tl.load(allowed + row * tl.cdiv(VOCABULARY, 32) + token // 32, inside)
        x = tl.where((words >> (token % 32)) & 1 == 1, x, -float("inf"))
    tl.store(out + row * VOCABULARY + token, x, inside)


def penalize(
    logits: Tensor, slots: Tensor, positions: Tensor, penalties: Penalties, allowed: Tensor | None = None
) -> Tensor:
    """Bias, penalties and the grammar mask in one pass; rows without penalties read neither counts nor bias."""
    rows, vocabulary = logits.shape
    out = logits.new_empty(rows, vocabulary, dtype=torch.float32)
    _penalize[(blocks(vocabulary, 2048), rows)](
        logits, slots, positions, *penalties, allowed, out, VOCABULARY=vocabulary, BLOCK=2048
    )
    return out


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * _MIX_FIRST
    x = (x ^ (x >> 13)) * _MIX_SECOND
    return x ^ (x >> 16)


@triton.jit
def _gumbel_noise(seed: tl.tensor, position: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    position = position.to(tl.uint32)
    first = _mix(seed.to(tl.uint32) ^ _mix(position))
    second = _mix((seed >> 32).to(tl.uint32) + _mix(first) + position)
    bits = _mix(_mix(tokens.to(tl.uint32) ^ first) ^ second)
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    return -tl.log(tl.where(u < 0.02, u * (1 + u * (1 / 2 + u * (1 / 3 + u / 4))), -tl.log(1 - u)))  # log1p


@triton.jit
def _load_runs(logits: tl.tensor, runs: tl.tensor, VOCABULARY: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    tokens = runs[:, None] * _RUN + tl.arange(0, _RUN)[None, :]
    x = tl.load(logits + tokens, tokens < VOCABULARY, -float("inf")).to(tl.float32)
    return tokens, tl.where(x == x, x, float("inf"))  # a maximum would drop a NaN


@triton.jit(do_not_specialize=["slots", "positions"])
def _summarize(
    logits: tl.tensor, slots: tl.tensor, positions: tl.tensor, filters: tl.tensor, seeds: tl.tensor,
    summaries: tl.tensor, winners: tl.tensor, VOCABULARY: tl.constexpr, RUNS: tl.constexpr,
) -> None:  # fmt: skip
    """For each run of tokens: its top logit, its mass and best noisy score relative to that, and who scored it."""
    row = tl.program_id(1).to(tl.int64)
    slot = tl.load(slots + row)
    runs = tl.program_id(0) * _SUMMARIZED_AT_ONCE + tl.arange(0, _SUMMARIZED_AT_ONCE)
    tokens, x = _load_runs(logits + row * VOCABULARY, runs, VOCABULARY)
    summaries += row * 3 * RUNS + runs
    top = tl.max(x, 1)
    tl.store(summaries, top)
    temperature = tl.load(filters + slot * 4)
    if temperature > 0:
        x = (x - tl.maximum(top, -3e38)[:, None]) / temperature
        tl.store(summaries + RUNS, tl.sum(tl.exp(x), 1))
        x += _gumbel_noise(tl.load(seeds + slot), tl.load(positions + row), tokens)
        top = tl.max(x, 1)
        tl.store(summaries + 2 * RUNS, top)
    tl.store(winners + row * RUNS + runs, tl.min(tl.where(x == top[:, None], tokens, _NO_TOKEN), 1))


@triton.jit
def ordered(x: tl.tensor) -> tl.tensor:
    """Swaps a float's bits and an int32 that sorts as the float does."""
    return x ^ ((x >> 31) & 0x7FFFFFFF)


@triton.jit
def _with_bit(found: tl.tensor, bit: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The next trial of a search over floats, bit by bit from the sign down, and its value."""
    trial = found ^ (tl.full([], 1, tl.int32) << (31 - bit))
    return trial, ordered(trial).to(tl.float32, bitcast=True)


@triton.jit
def _list_runs(run_list: tl.tensor, keep: tl.tensor) -> tl.tensor:
    tl.debug_barrier()
    tl.store(run_list + tl.cumsum(keep.to(tl.int32)) - 1, tl.arange(0, keep.shape[0]), keep)
    tl.debug_barrier()
    return tl.sum(keep.to(tl.int32))


@triton.jit
def _load_listed(
    logits: tl.tensor, run_list: tl.tensor, start: tl.tensor, listed: tl.tensor, VOCABULARY: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    index = start + tl.arange(0, _SWEPT_AT_ONCE)
    return _load_runs(logits, tl.load(run_list + index, index < listed, VOCABULARY // _RUN + 1), VOCABULARY)


@triton.jit
def _kth_largest(
    logits: tl.tensor, run_list: tl.tensor, tops: tl.tensor, k: tl.tensor, VOCABULARY: tl.constexpr
) -> tl.tensor:
    """The k best tokens lie in the k runs with the highest tops, so only those runs are searched."""
    found = tl.full([], -(2**31), tl.int32)
    bound = tl.full([], -float("inf"), tl.float32)
    for bit in range(16):  # a lower bound needs no more bits
        trial, value = _with_bit(found, bit)
        if tl.sum((tops >= value).to(tl.int32)) >= k:
            found, bound = trial, value
    listed = _list_runs(run_list, (tops >= bound) & (tops > -float("inf")))
    _, first = _load_listed(logits, run_list, 0, listed, VOCABULARY)
    found = tl.full([], -(2**31), tl.int32)
    for bit in range(32):
        trial, value = _with_bit(found, bit)
        reach = (first >= value).to(tl.int32)
        for start in range(_SWEPT_AT_ONCE, listed, _SWEPT_AT_ONCE):
            _tokens, x = _load_listed(logits, run_list, start, listed, VOCABULARY)
            reach += (x >= value).to(tl.int32)
        if tl.sum(reach) >= k:
            found, bound = trial, value
    return bound


@triton.jit
def _mass_above(
    logits: tl.tensor, run_list: tl.tensor, tops: tl.tensor, least: tl.tensor, temperature: tl.tensor,
    INCLUSIVE: tl.constexpr, VOCABULARY: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    top = tl.max(tops)
    listed = _list_runs(run_list, (tops >= least) & (tops > -float("inf")))
    mass = tl.zeros([_SWEPT_AT_ONCE, _RUN], tl.float32)
    for start in tl.range(0, listed, _SWEPT_AT_ONCE):
        _tokens, x = _load_listed(logits, run_list, start, listed, VOCABULARY)
        mass += tl.where(x >= least if INCLUSIVE else x > least, tl.exp((x - top) * (1 / temperature)), 0.0)
    return tl.sum(mass)


@triton.jit(do_not_specialize=["slots", "positions"])
def _choose(
    logits: tl.tensor, slots: tl.tensor, positions: tl.tensor, filters: tl.tensor, seeds: tl.tensor,
    summaries: tl.tensor, winners: tl.tensor, out: tl.tensor, VOCABULARY: tl.constexpr, RUNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row)
    logits += row * VOCABULARY
    runs = tl.arange(0, RUNS)
    is_run = runs < tl.cdiv(VOCABULARY, _RUN)
    summaries += row * 3 * RUNS + runs
    run_list = winners + row * RUNS  # once the winners are read, their place holds the list of runs to sweep
    candidates = tl.load(run_list + runs, is_run, _NO_TOKEN)
    tops = tl.load(summaries, is_run, -float("inf"))
    top = tl.max(tops)
    temperature = tl.load(filters + slot * 4)
    if tl.abs(top) == float("inf"):
        tl.store(out + row, _INVALID_TOKEN)
        return
    if temperature == 0:
        tl.store(out + row, tl.min(tl.where(tops == top, candidates, _NO_TOKEN)))
        return

    offsets = (tops - top) / temperature
    scores = offsets + tl.load(summaries + 2 * RUNS, is_run, 0.0)
    token = tl.min(tl.where(scores == tl.max(scores), candidates, _NO_TOKEN))
    total = tl.sum(tl.exp(offsets) * tl.load(summaries + RUNS, is_run, 0.0))
    top_k, top_p = tl.load(filters + slot * 4 + 1).to(tl.int32), tl.load(filters + slot * 4 + 2)
    floor = top + temperature * tl.log(tl.load(filters + slot * 4 + 3))
    if top_k > 0:
        kth = _kth_largest(logits, run_list, tops, top_k, VOCABULARY)
        floor = tl.maximum(floor, kth)
        if top_p < 1:
            total = _mass_above(logits, run_list, tops, kth, temperature, True, VOCABULARY)

    logit = tl.load(logits + token).to(tl.float32)
    accepted = logit >= top
    while not accepted:
        accepted = logit >= floor
        if accepted & (top_p < 1):
            accepted = _mass_above(logits, run_list, tops, logit, temperature, False, VOCABULARY) < top_p * total
        if not accepted:
            # Whatever is no likelier than a rejected token is rejected too: draw again among the rest, same noise.
            listed = _list_runs(run_list, (tops > logit) & (tops >= floor))
            best = tl.full([_SWEPT_AT_ONCE, _RUN], -float("inf"), tl.float32)
            holders = tl.zeros([_SWEPT_AT_ONCE, _RUN], tl.int32)
            for start in range(0, listed, _SWEPT_AT_ONCE):
                tokens, x = _load_listed(logits, run_list, start, listed, VOCABULARY)
                noisy = (x - top) / temperature + _gumbel_noise(tl.load(seeds + slot), tl.load(positions + row), tokens)
                better = (x > logit) & (x >= floor) & (noisy > best)
                best, holders = tl.where(better, noisy, best), tl.where(better, tokens, holders)
            token = tl.min(tl.where(best == tl.max(best), holders, _NO_TOKEN))
            logit = tl.load(logits + token).to(tl.float32)
            accepted = logit >= top
    tl.store(out + row, token)


def sample(logits: Tensor, slots: Tensor, positions: Tensor, draws: SamplingTensors) -> Tensor:
    """Gumbel-max sampling, with top-k, top-p and min-p by rejection.

    The whole chip draws from the unfiltered distribution; then one program a row checks that the filters keep that
    token, which they mostly do, and otherwise draws again among likelier ones.
    """
    rows, vocabulary = logits.shape
    runs = max(_SUMMARIZED_AT_ONCE.value, power_of_two(blocks(vocabulary, _RUN.value)))
    summaries = logits.new_empty(rows, 3, runs, dtype=torch.float32)
    winners = logits.new_empty(rows, runs, dtype=torch.int32)
    out = logits.new_empty(rows, dtype=torch.int32)
    shared = (logits, slots, positions, *draws, summaries, winners)
    _summarize[(blocks(vocabulary, _RUN.value * _SUMMARIZED_AT_ONCE.value), rows)](
        *shared, VOCABULARY=vocabulary, RUNS=runs
    )
    _choose[(rows,)](*shared, out, VOCABULARY=vocabulary, RUNS=runs, num_warps=16)
    return out
