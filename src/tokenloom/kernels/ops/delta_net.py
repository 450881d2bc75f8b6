"""The gated delta rule, behind a short causal convolution.

`mixed` [tokens, width] holds all query heads, all key heads, all value heads and the output gate; a key head serves
consecutive value heads. `gates` [tokens, 2 * heads] holds the logits of beta (the write strength), then of the decay.

A request's state has two parts. `memory` [states, heads, key size, value size] is float32. `history` [states, heads,
taps - 1, 2 * key size + value size] keeps the convolution's last inputs. Each value head has its own copy of its
query's and key's, so no head reads what another writes.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenloom.core.pages import NULL_PAGE
from tokenloom.kernels.batch import Span, StateIndices
from tokenloom.kernels.op import Case, Cost, Function, Inputs, Kernel, Op, Platform, Random
from tokenloom.kernels.ops.output_gate import output_gate

CHUNK = 64  # tokens whose writes are solved for together
UNIT_EPS = 1e-6  # under the root that scales queries and keys to length one


class DeltaWeights(NamedTuple):
    convolution: Tensor  # [heads, taps, 2 * key size + value size], the oldest input's first
    decay_rate: Tensor  # [heads] float32; a token's log decay is decay_rate * softplus(logit + decay_bias)
    decay_bias: Tensor  # [heads] float32
    norm: Tensor  # [value size]
    eps: float


@dataclass(frozen=True, kw_only=True)
class DeltaCase(Case):
    heads: int
    key_heads: int
    key_size: int
    value_size: int
    taps: int = 4
    requests: int = 1  # `tokens` are shared out evenly
    ragged: bool = False  # in prefill, all requests but the last have only their index + 1 tokens


def _advance_chunk(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, decay: Tensor
) -> tuple[Tensor, Tensor]:
    """A token decays the state, then writes beta * (v - k @ state) under its key.

    Each write depends linearly on the earlier ones, so a chunk's writes solve one triangular system.
    """
    # In float64: differences of long sums would lose the small terms, which are the ones that matter.
    so_far = decay.double().cumsum(2)
    between = (so_far - so_far.mT).float().tril().exp().tril()
    decay_factor = so_far.float().exp()
    surprise = beta * (v - decay_factor * (k @ state))
    writes = torch.linalg.solve_triangular(beta * between * (k @ k.mT), surprise, upper=False, unitriangular=True)
    out = decay_factor * (q @ state) + (between * (q @ k.mT)) @ writes
    return out, decay_factor[:, :, -1:] * state + (k.mT * between[:, :, -1:]) @ writes


def delta_prefill(
    mixed: Tensor, gates: Tensor, weights: DeltaWeights, history: Tensor, memory: Tensor, state_indices: StateIndices,
    spans: list[Span], bounds: Tensor, *, scan: Function = _advance_chunk,
) -> Tensor:  # fmt: skip
    """Advances each span's state over its tokens. Returns [tokens, heads * value size], ahead of the output gate."""
    outputs = []
    for index, span in enumerate(spans):
        rows = slice(span.first_row, span.first_row + span.length)
        own = StateIndices(*(states[index : index + 1] for states in state_indices))
        outputs.append(advance(mixed[rows], gates[rows], weights, history, memory, own, scan, keeps=True))
    return torch.cat(outputs)


def delta_decode(
    mixed: Tensor, gates: Tensor, weights: DeltaWeights, history: Tensor, memory: Tensor, state_indices: StateIndices,
    *, scan: Function = _advance_chunk,
) -> Tensor:  # fmt: skip
    """The gated output, for equally many tokens of each request. The states advance only if that is one."""
    out = advance(
        mixed, gates, weights, history, memory, state_indices, scan, keeps=len(mixed) == len(state_indices.sources)
    )
    return output_gate(out, mixed[:, -out.shape[1] :], weights.norm, weights.eps)


def delta_commit(
    mixed: Tensor, gates: Tensor, weights: DeltaWeights, history: Tensor, memory: Tensor, state_indices: StateIndices,
    counts: Tensor, *, scan: Function = _advance_chunk,
) -> None:  # fmt: skip
    """Advances each request's state over the first `counts` of its tokens."""
    advance(mixed, gates, weights, history, memory, state_indices, scan, keeps=True, counts=counts)


def by_head(x: Tensor, heads: int, key_size: int, value_size: int) -> Tensor:
    """[rows, all queries + all keys + all values] to [rows, heads, each value head's query + key + value]."""
    keys = (x.shape[1] - heads * value_size) // 2
    qk = x[:, : 2 * keys].unflatten(1, (2, -1, key_size)).repeat_interleave(heads * key_size // keys, 2)
    return torch.cat([*qk.unbind(1), x[:, 2 * keys :].unflatten(1, (heads, value_size))], -1)


def advance(
    mixed: Tensor, gates: Tensor, weights: DeltaWeights, history: Tensor, memory: Tensor, state_indices: StateIndices,
    scan: Function, keeps: bool, counts: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """In here, tensors are [requests, heads, tokens, ...]."""
    _, heads, key_size, value_size = memory.shape
    requests, taps = len(state_indices.sources), weights.convolution.shape[1]
    length = len(mixed) // requests
    is_blank = (state_indices.sources == NULL_PAGE)[:, None, None, None]
    earlier, state = (
        part.index_select(0, state_indices.sources).masked_fill_(is_blank, 0) for part in (history, memory)
    )

    new = by_head(mixed[:, : -heads * value_size], heads, key_size, value_size)
    inputs = torch.cat([earlier, new.unflatten(0, (requests, length)).transpose(1, 2)], 2)
    terms = [inputs[:, :, tap : tap + length] * weights.convolution[:, tap, None].float() for tap in range(taps)]
    convolved = F.silu(sum(terms[1:], terms[0])).to(mixed.dtype).float()
    q, k, v = convolved.split([key_size, key_size, value_size], -1)
    q, k = (x * (x.square().sum(-1, keepdim=True) + UNIT_EPS).rsqrt() for x in (q, k))
    beta, decay = gates.float().reshape(requests, length, 2, heads).permute(2, 0, 3, 1).unbind()
    beta, decay = beta.sigmoid(), weights.decay_rate[:, None] * F.softplus(decay + weights.decay_bias[:, None])
    if counts is not None:
        is_kept = torch.arange(length, device=mixed.device) < counts[:, None, None]
        beta, decay = beta * is_kept, decay * is_kept

    outputs = []
    for chunk in zip(*(x.split(CHUNK, 2) for x in (q, k, v, beta[..., None], decay[..., None])), strict=True):
        out, state = scan(state, *chunk)
        outputs.append(out)
    if keeps:
        last = torch.arange(taps - 1, device=mixed.device)[:, None]
        last = last + (length if counts is None else counts[:, None, None, None])
        history[state_indices.targets] = inputs.gather(2, last.expand(earlier.shape))
        memory[state_indices.targets] = state
    return (torch.cat(outputs, 2) * key_size**-0.5).transpose(1, 2).reshape(len(mixed), -1).to(mixed.dtype)


def _inputs(case: DeltaCase, random: Random) -> Inputs:
    """Requests take turns to advance in place, to start from a cached state, and to start from nothing."""
    heads, dtype = case.heads, case.dtype
    width = 2 * (case.key_heads * case.key_size + heads * case.value_size)

    def channels(rows: int, std: float) -> Tensor:
        shared = random.normal(rows, width - heads * case.value_size, dtype=dtype, std=std)
        return by_head(shared, heads, case.key_size, case.value_size)

    targets, cached = (random.permutation(2 * case.requests) + 1).view(2, -1)
    turn = torch.arange(case.requests, device=random.device) % 3
    sources = torch.where(turn == 0, targets, cached).masked_fill_(turn == 2, NULL_PAGE)
    states = 2 * case.requests + 1
    history = channels(states * (case.taps - 1), 1.0).unflatten(0, (states, -1)).transpose(1, 2).contiguous()
    memory = random.normal(states, heads, case.key_size, case.value_size, dtype=torch.float32, std=0.3)
    is_unused = ~torch.isin(torch.arange(states, device=random.device), sources[turn != 2])
    history[is_unused], memory[is_unused] = torch.nan, torch.nan
    weights = DeltaWeights(
        channels(case.taps, 0.5).transpose(0, 1).contiguous(),
        -torch.logspace(-2.5, 0.5, heads, device=random.device),
        random.normal(heads, dtype=torch.float32),
        random.normal(case.value_size, dtype=dtype, mean=1.0, std=0.3),
        1e-4,
    )
    mixed, gates = random.normal(case.tokens, width + 2 * heads, dtype=dtype).split([width, 2 * heads], 1)
    state_indices = StateIndices(sources, targets)
    return {
        "mixed": mixed,
        "gates": gates,
        "weights": weights,
        "history": history,
        "memory": memory,
        "state_indices": state_indices,
    }


def _prefill_inputs(case: DeltaCase, random: Random) -> Inputs:
    starts = [at * (at + 1) // 2 if case.ragged else at * case.tokens // case.requests for at in range(case.requests)]
    ends = [*starts[1:], case.tokens]
    spans = [Span(0, start, 0, end - start) for start, end in zip(starts, ends, strict=True)]
    bounds = torch.tensor([0, *ends], dtype=torch.int32, device=random.device)
    return _inputs(case, random) | {"spans": spans, "bounds": bounds}


def _commit_inputs(case: DeltaCase, random: Random) -> Inputs:
    return _inputs(case, random) | {"counts": random.permutation(case.requests) % (case.tokens // case.requests) + 1}


def _cost(case: DeltaCase) -> Cost:
    """The recurrence's own arithmetic. The state counts as stored when read, and as an activation when written."""
    cells, size = case.heads * case.key_size * case.value_size, case.dtype.itemsize
    convolved = 2 * case.key_heads * case.key_size + case.heads * case.value_size
    states = case.requests * (4 * cells + (case.taps - 1) * convolved * size)
    rows = case.tokens * (convolved + case.heads * case.value_size) * size
    return Cost(6 * case.tokens * cells, states + case.taps * convolved * size, states + rows)


def size_refusal(platform: Platform, case: DeltaCase) -> str | None:
    if case.taps != 4:
        return "takes convolutions over 4 tokens"
    return "takes head sizes up to 128" if max(case.key_size, case.value_size) > 128 else None


def _hopper_refuses(platform: Platform, case: DeltaCase) -> str | None:
    if platform.capability != (9, 0):
        return "needs compute capability 9.0"
    if (case.dtype, case.key_size, case.value_size) != (torch.bfloat16, 128, 128):
        return "takes heads of 128 in bfloat16"
    return size_refusal(platform, case)


def _uneven(tokens: int) -> DeltaCase:
    return DeltaCase(tokens=tokens, requests=4, ragged=True, heads=4, key_heads=2, key_size=24, value_size=40)


def _wide(tokens: int) -> DeltaCase:
    return DeltaCase(tokens=tokens, requests=3, heads=2, key_heads=1, key_size=128, value_size=128)


def _like_35b(tokens: int, requests: int) -> DeltaCase:
    return DeltaCase(tokens=tokens, requests=requests, heads=32, key_heads=16, key_size=128, value_size=128)


DELTA_PREFILL = Op(
    name="delta_prefill",
    reference=delta_prefill,
    inputs=_prefill_inputs,
    cost=_cost,
    kernels=[
        Kernel("triton", "tokenloom.kernels.gpu.delta_prefill:delta_prefill", refuses=size_refusal),
        Kernel("gluon", "tokenloom.kernels.gpu.hopper_delta:delta_prefill", priority=20, refuses=_hopper_refuses),
    ],
    checks=[
        _uneven(80),
        DeltaCase(tokens=64, heads=1, key_heads=1, key_size=128, value_size=64),
        replace(_wide(200), ragged=True),
    ],
    benchmarks=[_like_35b(8192, 1), _like_35b(8192, 16)],
    mutates=["history", "memory"],
    reference_is_capturable=False,
)
DELTA_DECODE = Op(
    name="delta_decode",
    reference=delta_decode,
    inputs=_inputs,
    cost=_cost,
    kernels=[Kernel("triton", "tokenloom.kernels.gpu.delta_decode:delta_decode", refuses=size_refusal)],
    checks=[_uneven(12), _wide(3)],
    benchmarks=[_like_35b(1, 1), _like_35b(5, 1), _like_35b(128, 128)],
    mutates=["history", "memory"],
    reference_is_capturable=False,
)
DELTA_COMMIT = Op(
    name="delta_settle",  # its released name, which `--kernels` and plug-ins use
    reference=delta_commit,
    inputs=_commit_inputs,
    cost=_cost,
    kernels=[Kernel("triton", "tokenloom.kernels.gpu.delta_decode:delta_commit", refuses=size_refusal)],
    checks=[_uneven(20), _wide(6)],
    benchmarks=[_like_35b(5, 1), _like_35b(160, 32)],
    mutates=["history", "memory"],
    reference_is_capturable=False,
)
