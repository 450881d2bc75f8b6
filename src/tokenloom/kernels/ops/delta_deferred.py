"""Decoding by the gated delta rule, which writes a state back only for one token in `PERIOD`.

With many requests, a step's time is that of reading and writing their states. A token changes a state by little: a
decay, and one outer product. So these updates wait beside the state, and later tokens apply them as they read it.

`updates` [states, heads, PERIOD - 1, key size + value size + 4] is float32. The token at a position p leaves its key,
what it writes under that key, and its log decay in row p % PERIOD. Zeros change nothing, so a state that is up to date
has zeros there. The last token of a period brings it up to date, as does one that moves on to another state.
"""

from dataclasses import replace

import torch
from torch import Tensor

from tokenloom.core.pages import NULL_PAGE
from tokenloom.kernels.batch import StateIndices
from tokenloom.kernels.op import Cost, Inputs, Kernel, Op, Platform, Random
from tokenloom.kernels.ops.delta_net import DELTA_DECODE, DeltaCase, DeltaWeights, advance, size_refusal
from tokenloom.kernels.ops.output_gate import output_gate

PERIOD = 4  # the Gluon kernel is written for this one


def updates_shape(heads: int, key_size: int, value_size: int) -> tuple[int, int, int]:
    """Of one state's. The decay takes four places, which keeps the rows aligned."""
    return heads, PERIOD - 1, key_size + value_size + 4


def delta_deferred(
    mixed: Tensor, gates: Tensor, weights: DeltaWeights, history: Tensor, memory: Tensor, state_indices: StateIndices,
    updates: Tensor, positions: Tensor,
) -> Tensor:  # fmt: skip
    """The gated output for one token of each request, at these positions."""
    sources, targets = state_indices
    phase = (positions % PERIOD).masked_fill(sources == NULL_PAGE, 0)[:, None, None, None]
    defers = (sources == targets)[:, None, None, None] & (phase < PERIOD - 1)
    waiting, rows = updates[sources], torch.arange(PERIOD - 1, device=mixed.device)[:, None]

    def scan(stored: Tensor, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, decay: Tensor) -> tuple[Tensor, Tensor]:
        state = stored
        for update in torch.where(rows < phase, waiting, 0).split(1, 2):
            key, write, log_decay = update.split([k.shape[-1], v.shape[-1], 4], -1)
            state = log_decay[..., :1].exp() * state + key.mT * write
        state = decay.exp() * state
        write = beta * (v - k @ state)
        state = state + k.mT * write
        update = torch.cat([k, write, decay.expand(-1, -1, -1, 4)], -1)
        updates[targets] = torch.where(defers, torch.where(rows == phase, update, waiting), 0)
        return q @ state, torch.where(defers, stored, state)

    out = advance(mixed, gates, weights, history, memory, state_indices, scan, keeps=True)
    return output_gate(out, mixed[:, -out.shape[1] :], weights.norm, weights.eps)


def _inputs(case: DeltaCase, random: Random) -> Inputs:
    inputs = DELTA_DECODE.inputs(replace(case, requests=case.tokens), random)
    shape = updates_shape(case.heads, case.key_size, case.value_size)
    updates = random.normal(len(inputs["memory"]), *shape, dtype=torch.float32, std=0.1)
    return inputs | {
        "updates": updates,
        "positions": torch.arange(case.tokens, dtype=torch.int32, device=random.device),
    }


def _cost(case: DeltaCase) -> Cost:
    cost = DELTA_DECODE.cost(replace(case, requests=case.tokens))
    unwritten = case.tokens * 4 * case.heads * case.key_size * case.value_size * (1 - 1 / PERIOD)
    return replace(cost, activation_bytes=cost.activation_bytes - unwritten)


def _gluon_refuses(platform: Platform, case: DeltaCase) -> str | None:
    if platform.interprets_triton:
        return "Gluon has no interpreter"
    return size_refusal(platform, case) if case.key_size == case.value_size == 128 else "takes heads of 128"


DELTA_DEFERRED = Op(
    name="delta_deferred",
    reference=delta_deferred,
    inputs=_inputs,
    cost=_cost,
    kernels=[Kernel("gluon", "tokenloom.kernels.gpu.delta_deferred:delta_deferred", refuses=_gluon_refuses)],
    checks=[
        DeltaCase(tokens=12, heads=6, key_heads=2, key_size=128, value_size=128),
        DeltaCase(tokens=1, heads=1, key_heads=1, key_size=128, value_size=128),
    ],
    benchmarks=[case for case in DELTA_DECODE.benchmarks if case.tokens == case.requests],
    mutates=["history", "memory", "updates"],
    reference_is_capturable=False,
)
