"""Mamba-2: a short causal convolution, then a selective state-space scan.

`xbc` [tokens, channels] holds all heads' inputs x, then all groups' B, then their C; a group serves consecutive heads.
A request's state has two parts: `history` [states, taps - 1, channels], the convolution's last inputs, and `memory`
[states, heads, head size, state size] in float32.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenloom.core.pages import NULL_PAGE
from tokenloom.kernels.batch import StateIndices
from tokenloom.kernels.op import Case, Cost, Function, Inputs, Kernel, Op, Platform, Random

_CHUNK = 64  # tokens that the reference takes together


class Runs(NamedTuple):
    """Whose the tokens are: each request has one run of consecutive rows. Without `bounds`, all are equally long."""

    state_indices: StateIndices
    keeps: bool  # whether the states advance
    bounds: Tensor | None = None  # [requests + 1] int32: each run's first row, then the end
    lengths: Sequence[int] = ()  # with `bounds`, the runs' lengths on the host
    counts: Tensor | None = None  # [requests] int32: only so many of a run's tokens count; later results mean nothing


class ScanWeights(NamedTuple):
    decay_rate: Tensor  # [heads] float32, negative: A. A token's log decay is decay_rate * its time step
    step_bias: Tensor  # [heads] float32; a token's time step is softplus(logit + step_bias)
    skip: Tensor  # [heads] float32: D
    min_step: float
    max_step: float


@dataclass(frozen=True, kw_only=True)
class MambaCase(Case):
    heads: int
    head_size: int
    groups: int
    state_size: int
    taps: int = 4
    requests: int = 1  # `tokens` are shared out evenly
    ragged: bool = False  # a prefill, in which all requests but the last have only their index + 1 tokens
    commits: bool = False  # the states advance over some of a step's drafts

    @property
    def channels(self) -> int:
        return self.heads * self.head_size + 2 * self.groups * self.state_size


def mamba_conv(xbc: Tensor, weight: Tensor, bias: Tensor, history: Tensor, runs: Runs) -> Tensor:
    """silu(causal convolution + bias). `weight` is [taps, channels], the oldest input's first."""
    inputs = earlier_rows(xbc, history, runs, range(len(weight) - 1, -1, -1))
    return F.silu((inputs * weight.float()).sum(1) + bias).to(xbc.dtype)


def earlier_rows(x: Tensor, history: Tensor, runs: Runs, distances: Sequence[int]) -> Tensor:
    """[tokens, distances, width]: for each row of x, its request's rows so far before it.

    `history` [states, the largest distance, width] holds a request's last rows, and advances with the runs.
    """
    kept, outputs = history.shape[1], []
    for rows, sources, targets in _equal_runs(runs):
        joined = torch.cat([_start_states(history, sources), x[rows].unflatten(0, (len(sources), -1))], 1)
        length = joined.shape[1] - kept
        outputs.append(torch.stack([joined.narrow(1, kept - back, length) for back in distances], 2).flatten(0, 1))
        if runs.keeps:
            last = torch.arange(kept, device=x.device)[:, None]
            last = last + (length if runs.counts is None else runs.counts[:, None, None])
            history[targets] = joined.gather(1, last.expand(len(sources), kept, x.shape[1]))
    return torch.cat(outputs)


def _scan_chunk(state: Tensor, writes: Tensor, b: Tensor, c: Tensor, decays: Tensor) -> tuple[Tensor, Tensor]:
    """The scan's closed form: a token reads the old state, and each earlier write as far as it has decayed since."""
    length = decays.shape[-1]
    # since[t, s] sums the log decays of the tokens after s up to t. A difference of running sums would lose digits.
    since = decays[..., None].expand(*decays.shape, length).tril(-1).cumsum(-2)
    left, of_state = since.exp().tril(), decays.cumsum(-1).exp()[..., None]
    y = ((c @ b.mT) * left) @ writes + of_state * (c @ state.mT)
    return y, state * of_state[..., -1:, :] + (writes * left[..., -1, :, None]).mT @ b


def mamba_scan(
    xbc: Tensor, step_logits: Tensor, weights: ScanWeights, memory: Tensor, runs: Runs, *, scan: Function = _scan_chunk
) -> Tensor:
    """For each token and head: memory = exp(A * step) * memory + step * outer(x, B), and y = memory @ C + D * x.

    `step_logits` is [tokens, heads]. Returns y, [tokens, heads * head size].
    """
    _, heads, head_size, state_size = memory.shape
    outputs = []
    for rows, sources, targets in _equal_runs(runs):
        # From here on, tensors are [requests, heads, tokens, ...].
        x, bc = xbc[rows].float().unflatten(0, (len(sources), -1)).tensor_split([heads * head_size], 2)
        x, bc = x.unflatten(2, (heads, head_size)).transpose(1, 2), bc.unflatten(2, (2, -1, state_size))
        b, c = bc.repeat_interleave(heads // bc.shape[3], 3).permute(2, 0, 3, 1, 4).unbind()
        steps = F.softplus(step_logits[rows].float() + weights.step_bias).clamp(weights.min_step, weights.max_step)
        steps = steps.unflatten(0, (len(sources), -1)).transpose(1, 2)
        if runs.counts is not None:
            steps = steps.masked_fill(torch.arange(x.shape[2], device=x.device) >= runs.counts[:, None, None], 0)
        decays, writes = steps * weights.decay_rate[:, None], x * steps[..., None]

        state, parts = _start_states(memory, sources), []
        for chunk in zip(*(tensor.split(_CHUNK, 2) for tensor in (writes, b, c, decays)), strict=True):
            part, state = scan(state, *chunk)
            parts.append(part)
        if runs.keeps:
            memory[targets] = state
        y = torch.cat(parts, 2) + weights.skip[:, None, None] * x
        outputs.append(y.transpose(1, 2).reshape(-1, heads * head_size))
    return torch.cat(outputs).to(xbc.dtype)


def _equal_runs(runs: Runs) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """The rows, source states and target states of requests whose runs are equally long."""
    sources, targets = runs.state_indices
    if runs.bounds is None:
        yield slice(None), sources, targets
        return
    for index, (end, length) in enumerate(zip(accumulate(runs.lengths), runs.lengths, strict=True)):
        yield slice(end - length, end), sources[index : index + 1], targets[index : index + 1]


def _start_states(states: Tensor, sources: Tensor) -> Tensor:
    is_blank = (sources == NULL_PAGE).view(-1, *[1] * (states.ndim - 1))
    return states.index_select(0, sources).masked_fill_(is_blank, 0)


def _runs(case: MambaCase, random: Random) -> Runs:
    """The first request starts from nothing, the second from a snapshot that must stay, the others in place."""
    requests, length = case.requests, case.tokens // case.requests
    targets = torch.arange(2, requests + 2, dtype=torch.int32, device=random.device)
    sources = targets.clone()
    if requests > 1:
        sources[0], sources[1] = NULL_PAGE, 1
    indices = StateIndices(sources, targets)
    if case.ragged:
        lengths = [*range(1, requests), case.tokens - sum(range(requests))]
        bounds = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=random.device)
        return Runs(indices, True, bounds, lengths)
    if case.commits:
        return Runs(indices, True, counts=torch.arange(requests, dtype=torch.int32, device=random.device) % length + 1)
    return Runs(indices, keeps=length == 1)


def _conv_inputs(case: MambaCase, random: Random) -> Inputs:
    channels = case.channels
    return {
        "xbc": random.normal(case.tokens, channels + 16, dtype=case.dtype)[:, 8:-8],
        "weight": random.normal(case.taps, channels, dtype=case.dtype, std=0.5),
        "bias": random.normal(channels, dtype=case.dtype),
        "history": random.normal(case.requests + 2, case.taps - 1, channels, dtype=case.dtype),
        "runs": _runs(case, random),
    }


def _scan_inputs(case: MambaCase, random: Random) -> Inputs:
    rates, step_bias, skip = random.normal(3, case.heads, dtype=torch.float32)
    return {
        "xbc": random.normal(case.tokens, case.channels, dtype=case.dtype, std=0.5),
        "step_logits": random.normal(case.tokens, case.heads + 8, dtype=case.dtype)[:, 8:],
        "weights": ScanWeights(-(rates - 2).exp(), step_bias, skip, 0.2, 2.0),
        "memory": random.normal(case.requests + 2, case.heads, case.head_size, case.state_size, dtype=torch.float32),
        "runs": _runs(case, random),
    }


def _conv_cost(case: MambaCase) -> Cost:
    row_bytes = case.channels * case.dtype.itemsize
    return Cost(0, (case.taps + 1 + 2 * case.requests * (case.taps - 1)) * row_bytes, 2 * case.tokens * row_bytes)


def _scan_cost(case: MambaCase) -> Cost:
    cells, inner = case.heads * case.head_size * case.state_size, case.heads * case.head_size
    return Cost(
        4 * case.tokens * cells, 8 * case.requests * cells, case.tokens * (case.channels + inner) * case.dtype.itemsize
    )


def _conv_refuses(platform: Platform, case: MambaCase) -> str | None:
    return None if case.taps == 4 else "takes a convolution over 4 tokens"


def _scan_refuses(platform: Platform, case: MambaCase) -> str | None:
    return None if case.state_size <= 256 else "takes states of up to 256 values a channel"


_CHECKS = [
    MambaCase(tokens=3, requests=3, heads=4, head_size=24, groups=2, state_size=20),
    MambaCase(tokens=6, requests=2, heads=2, head_size=8, groups=1, state_size=128),
    MambaCase(tokens=9, requests=3, heads=2, head_size=8, groups=2, state_size=16, commits=True),
    MambaCase(tokens=70, requests=3, heads=1, head_size=8, groups=1, state_size=16, ragged=True),
    MambaCase(tokens=140, requests=3, heads=2, head_size=40, groups=1, state_size=20, ragged=True),
]
_BENCHMARKS = [
    MambaCase(tokens=tokens, requests=requests, heads=64, head_size=64, groups=8, state_size=128, ragged=tokens > 64)
    for tokens, requests in ((1, 1), (64, 64), (8192, 1))
]
MAMBA_CONV = Op(
    name="mamba_conv",
    reference=mamba_conv,
    inputs=_conv_inputs,
    cost=_conv_cost,
    kernels=[Kernel("triton", "tokenloom.kernels.gpu.mamba:mamba_conv", refuses=_conv_refuses)],
    checks=_CHECKS,
    benchmarks=_BENCHMARKS,
    mutates=["history"],
)
MAMBA_SCAN = Op(
    name="mamba_scan",
    reference=mamba_scan,
    inputs=_scan_inputs,
    cost=_scan_cost,
    kernels=[Kernel("triton", "tokenloom.kernels.gpu.mamba:mamba_scan", refuses=_scan_refuses)],
    checks=_CHECKS,
    benchmarks=_BENCHMARKS,
    mutates=["memory"],
)
