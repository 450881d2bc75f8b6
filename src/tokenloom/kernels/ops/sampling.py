"""From logits to tokens. Each row's settings are looked up by its slot, so they stay on the device."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tokenloom.kernels.op import Case, Cost, Inputs, Kernel, Op, Random

# The multipliers of MurmurHash3's 32-bit finaliser.
MIX_FIRST = 0x85EBCA6B
MIX_SECOND = 0xC2B2AE35
_LOW_32 = 0xFFFFFFFF

STOPS, IN_PROMPT, GENERATED = 1, 2, 4
FORBIDDEN = -1e30  # finite, so that a grammar which allows only the end still gets it
INVALID_TOKEN = -1  # what `sample` gives for logits that are no distribution


class Penalties(NamedTuple):
    strengths: Tensor  # [slots, 4] float32: whether the rest applies (0 or 1), repetition, presence, frequency
    counts: Tensor  # [slots, vocabulary] int32: GENERATED for each time it was, plus IN_PROMPT and STOPS as they apply
    bias: Tensor  # [slots, vocabulary] float32
    stop_from: Tensor  # [slots] int32: the first position whose logits may choose a token that stops


class SamplingTensors(NamedTuple):
    filters: Tensor  # [slots, 4] float32: temperature (0 is greedy), top-k (0 is off), top-p, min-p
    seeds: Tensor  # [slots] int64


@dataclass(frozen=True, kw_only=True)
class PenaltyCase(Case):
    vocabulary: int
    masked: bool = False


@dataclass(frozen=True, kw_only=True)
class SampleCase(Case):
    vocabulary: int
    filters: tuple[tuple[float, int, float, float], ...] = ((0.0, 0, 1.0, 0.0),)  # rows take them in turn
    invalid: bool = False  # three rows in four have a NaN, a +inf or no finite logit


def penalize(
    logits: Tensor, slots: Tensor, positions: Tensor, penalties: Penalties, allowed: Tensor | None = None
) -> Tensor:
    """Float32 logits after bias and penalties. `allowed` [rows, vocabulary / 32] int32 has a bit for each token."""
    applies, repetition, presence, frequency = penalties.strengths[slots].T[:, :, None]
    counts = penalties.counts[slots]
    generated = counts // GENERATED
    x = logits.float() + penalties.bias[slots]
    x = torch.where(counts >= IN_PROMPT, torch.where(x > 0, x / repetition, x * repetition), x)
    x.masked_fill_((counts & STOPS > 0) & (positions < penalties.stop_from[slots])[:, None], FORBIDDEN)
    x = torch.where(applies > 0, x - frequency * generated - presence * (generated > 0), logits)
    if allowed is not None:
        bits = allowed[:, :, None] >> torch.arange(32, device=logits.device, dtype=torch.int32) & 1
        x.masked_fill_(bits.flatten(1)[:, : x.shape[1]] == 0, -torch.inf)
    return x


def sample(logits: Tensor, slots: Tensor, positions: Tensor, draws: SamplingTensors) -> Tensor:
    """One token a row, as int32: the best of logit / temperature + Gumbel noise among those that the filters keep.

    The noise is a hash of seed, position and token id, so a request's draws depend on nothing else. Filters apply in
    transformers' order (top-k, top-p, min-p), and keep ties. A row with a NaN, with +inf or with no finite logit gets
    INVALID_TOKEN.
    """
    top, tokens = logits.max(-1)
    is_valid = top.isfinite()
    filters = draws.filters[slots]
    [rows] = ((filters[:, 0] > 0) & is_valid).nonzero(as_tuple=True)
    if len(rows):
        temperature, top_k, top_p, min_p = filters[rows].T[:, :, None]
        x = (logits[rows].float() - top[rows, None]) / temperature
        floor = min_p.log()
        if (top_k > 0).any() or (top_p < 1).any():
            floor = torch.maximum(floor, _least_kept(x, top_k.long(), top_p))
        noise = _gumbel_noise(draws.seeds[slots[rows]], positions[rows], x.shape[1])
        tokens[rows] = (x + noise).masked_fill_(x < floor, -torch.inf).argmax(-1)
    return tokens.int().masked_fill_(~is_valid, INVALID_TOKEN)


def _least_kept(x: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    descending = x.topk(int(top_k.max()) if (top_k > 0).all() else x.shape[1]).values
    kth = descending.gather(1, torch.where(top_k > 0, top_k, x.shape[1]) - 1)
    total = (x.exp() * (x >= kth)).sum(-1, keepdim=True)
    mass = descending.exp()
    kept = ((mass.cumsum(-1) - mass < top_p * total) | (top_p >= 1)).sum(-1, keepdim=True)
    return torch.maximum(kth, descending.gather(1, kept.clamp(min=1) - 1))


def _mix(x: Tensor) -> Tensor:
    x = (x ^ x >> 16) * MIX_FIRST & _LOW_32
    x = (x ^ x >> 13) * MIX_SECOND & _LOW_32
    return x ^ x >> 16


def _gumbel_noise(seeds: Tensor, positions: Tensor, vocabulary: int) -> Tensor:
    first = _mix(seeds & _LOW_32 ^ _mix(positions.long()))
    second = _mix((seeds >> 32) + _mix(first) + positions & _LOW_32)
    bits = _mix(_mix(torch.arange(vocabulary, device=seeds.device) ^ first[:, None]) ^ second[:, None])
    # Small values become large noise, so it is there that floats' fine steps are spent.
    uniform = ((bits.float() + 0.5) * 2.0**-32).clamp_(max=1 - 2.0**-24)
    return -(-torch.log1p(-uniform)).log()


def _penalty_inputs(case: PenaltyCase, random: Random) -> Inputs:
    rows, vocabulary = case.tokens, case.vocabulary
    strengths = random.normal(rows, 4, dtype=torch.float32, mean=1.0, std=0.2)
    strengths[:, 0] = torch.arange(rows) % 3 != 1
    counts = random.integers(-16, 16, rows, vocabulary).clamp(min=0)
    counts[:, 5:] &= ~STOPS
    bias = random.normal(rows, vocabulary, dtype=torch.float32)
    return {
        "logits": random.normal(rows, vocabulary, dtype=case.dtype, std=3.0),
        "slots": random.permutation(rows),
        "positions": random.permutation(rows),
        "penalties": Penalties(strengths, counts, bias, random.permutation(rows) + 1),
        "allowed": random.integers(-(2**31), 2**31 - 1, rows, -(-vocabulary // 32)) if case.masked else None,
    }


def _sample_inputs(case: SampleCase, random: Random) -> Inputs:
    rows = case.tokens
    filters = torch.tensor([case.filters[row % len(case.filters)] for row in range(rows)], device=random.device)
    logits = random.normal(rows, case.vocabulary, dtype=case.dtype, std=2.0)
    logits[:, : case.vocabulary // 5] = -torch.inf  # as a grammar leaves them
    if case.invalid:
        logits[0::4, -1], logits[1::4, case.vocabulary // 2], logits[2::4] = torch.nan, torch.inf, -torch.inf
    return {
        "logits": logits,
        "slots": random.permutation(rows),
        "positions": random.integers(0, 100_000, rows),
        "draws": SamplingTensors(filters, random.integers(0, 2**63 - 1, rows, dtype=torch.int64)),
    }


_EVERY_FILTER = (
    (0.0, 0, 1.0, 0.0),
    (1.0, 0, 1.0, 0.0),
    (2.0, 0, 0.3, 0.0),
    (3.0, 5, 1.0, 0.0),
    (1.5, 0, 1.0, 0.2),
    (2.5, 20, 0.6, 0.05),
    (4.0, 90, 0.9, 0.0),
    (1e-5, 0, 1e-9, 0.0),
)

PENALIZE = Op(
    name="penalize",
    reference=penalize,
    inputs=_penalty_inputs,
    cost=lambda case: Cost(activation_bytes=case.tokens * case.vocabulary * (case.dtype.itemsize + 12)),
    kernels=[Kernel("triton", "tokenloom.kernels.gpu.sampling:penalize")],
    checks=[PenaltyCase(tokens=4, vocabulary=3001), PenaltyCase(tokens=3, vocabulary=77, masked=True)],
    benchmarks=[PenaltyCase(tokens=128, vocabulary=151936)],
)
SAMPLE = Op(
    name="sample",
    reference=sample,
    inputs=_sample_inputs,
    cost=lambda case: Cost(activation_bytes=case.tokens * case.vocabulary * case.dtype.itemsize),
    kernels=[Kernel("triton", "tokenloom.kernels.gpu.sampling:sample")],
    checks=[
        SampleCase(tokens=8, vocabulary=300, filters=_EVERY_FILTER[::3], invalid=True),
        *(SampleCase(tokens=8, vocabulary=vocabulary, filters=_EVERY_FILTER) for vocabulary in (101, 9001)),
    ],
    benchmarks=[
        SampleCase(tokens=tokens, vocabulary=151936, filters=(filters,))
        for tokens in (1, 128)
        for filters in ((0.0, 0, 1.0, 0.0), (0.7, 0, 0.9, 0.0), (0.6, 20, 0.95, 0.0))
    ],
    reference_is_capturable=False,
)
