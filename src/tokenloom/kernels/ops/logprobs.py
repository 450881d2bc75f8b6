"""Logprobs of the chosen tokens and of the likeliest ones."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tokenloom.kernels.op import Case, Cost, Inputs, Kernel, Op, Random


class Logprobs(NamedTuple):
    """What `logprobs` gives for each row."""

    chosen: Tensor  # [rows, 1] float32
    ranks: Tensor  # [rows, 1] int32: one more than the number of tokens that are likelier than the chosen one
    top_ids: Tensor  # [rows, top] int32: the likeliest first, and among equals the lowest id
    top_logprobs: Tensor  # [rows, top] float32


@dataclass(frozen=True, kw_only=True)
class LogprobsCase(Case):
    vocabulary: int
    top: int = 5


def logprobs(logits: Tensor, token_ids: Tensor, top: int) -> Logprobs:
    """The log-softmax of logits [rows, vocabulary], at `token_ids` and at the `top` likeliest tokens.

    A row that `sample` refused may be among them: its results mean nothing, but its ids stay in the vocabulary.
    """
    token_ids = token_ids.long().clamp(min=0)[:, None]
    values = logits.log_softmax(-1, dtype=torch.float32)
    ranks = (logits > logits.gather(1, token_ids)).sum(-1, keepdim=True, dtype=torch.int32) + 1
    top_ids = _top_ids(logits, min(top, logits.shape[1]))
    return Logprobs(values.gather(1, token_ids), ranks, top_ids.int(), values.gather(1, top_ids))


def _top_ids(logits: Tensor, top: int) -> Tensor:
    """`topk` with ties going to the lowest id: 16-bit logits have many, and `topk` itself breaks them as it likes."""
    if top == 0:
        return logits.new_empty(len(logits), 0, dtype=torch.int64)
    cut = logits.topk(top).values[:, -1:]
    lowest_first = torch.arange(logits.shape[1], 0, -1, dtype=torch.int32, device=logits.device)
    priority = torch.where(logits == cut, lowest_first, 0).masked_fill_(logits > cut, logits.shape[1] + 1)
    ids = priority.topk(top).indices.sort().values
    return ids.gather(1, logits.gather(1, ids).argsort(descending=True, stable=True))


def _inputs(case: LogprobsCase, random: Random) -> Inputs:
    logits = random.normal(case.tokens, case.vocabulary, dtype=case.dtype, mean=-4.0, std=3.0)
    logits[1::2] = logits[1::2].round()  # many ties
    logits[:, : case.vocabulary // 5] = -torch.inf
    token_ids = random.integers(0, case.vocabulary, case.tokens)
    token_ids[2::3] = -1
    return {"logits": logits, "token_ids": token_ids, "top": case.top}


LOGPROBS = Op(
    name="logprobs",
    reference=logprobs,
    inputs=_inputs,
    cost=lambda case: Cost(activation_bytes=case.tokens * case.vocabulary * case.dtype.itemsize),
    kernels=[Kernel("triton", "tokenloom.kernels.gpu.logprobs:logprobs")],
    checks=[
        LogprobsCase(tokens=2, vocabulary=130, top=1),
        LogprobsCase(tokens=2, vocabulary=21, top=25),
        LogprobsCase(tokens=3, vocabulary=9001, top=12),
    ],
    benchmarks=[LogprobsCase(tokens=tokens, vocabulary=151936, top=top) for tokens in (1, 128) for top in (5, 20)],
)
