"""Logprobs, ranks and the likeliest tokens, in one pass over the logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.gpu.launch import blocks, power_of_two
from tokenloom.kernels.gpu.sampling import ordered
from tokenloom.kernels.ops.logprobs import Logprobs

_RUN = 128  # tokens that one summary stands for
_RUNS_AT_ONCE = 32
_NO_KEY = tl.constexpr(-(2**63))


@triton.jit
def _load_logits(logits: tl.tensor, tokens: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tensor:
    x = tl.load(logits + tokens, tokens < VOCABULARY, -float("inf")).to(tl.float32)
    return tl.where(x == x, x, float("inf"))  # a NaN has no place in an order


@triton.jit
def _sort_key(x: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """An int64 that is larger for the likelier token, and among equals for the lower id."""
    bits = tl.where(x == 0, 0, x.to(tl.int32, bitcast=True))  # -0 equals 0
    return ordered(bits).to(tl.int64) << 32 | (tokens ^ 0x7FFFFFFF)


@triton.jit(do_not_specialize=["token_ids"])
def _summarize_runs(
    logits: tl.tensor, token_ids: tl.tensor, summaries: tl.tensor, logits_stride: tl.tensor,
    VOCABULARY: tl.constexpr, RUN: tl.constexpr, RUNS: tl.constexpr, AT_ONCE: tl.constexpr,
) -> None:  # fmt: skip
    """For each run of tokens: its top logit, its mass relative to that, and how many beat the chosen token."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * logits_stride
    runs = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)
    x = _load_logits(logits, runs[:, None] * RUN + tl.arange(0, RUN)[None, :], VOCABULARY)
    chosen = tl.load(logits + tl.maximum(tl.load(token_ids + row), 0)).to(tl.float32)
    tops = tl.max(x, 1)
    summaries += row * 3 * RUNS + runs
    tl.store(summaries, tops)
    tl.store(summaries + RUNS, tl.sum(tl.exp(x - tl.maximum(tops, -3e38)[:, None]), 1))
    tl.store(summaries + 2 * RUNS, tl.sum(tl.where(x > chosen, 1.0, 0.0), 1))


@triton.jit(do_not_specialize=["token_ids", "top"])
def _select_top(
    logits: tl.tensor, token_ids: tl.tensor, summaries: tl.tensor,
    chosen: tl.tensor, ranks: tl.tensor, top_ids: tl.tensor, top_logprobs: tl.tensor,
    top: tl.tensor, logits_stride: tl.tensor, VOCABULARY: tl.constexpr, RUN: tl.constexpr, RUNS: tl.constexpr,
) -> None:  # fmt: skip
    """Each of a row's top tokens comes from the run with the best key, which then gets the key of its next token."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * logits_stride
    runs = tl.arange(0, RUNS)
    is_run = runs < tl.cdiv(VOCABULARY, RUN)
    summaries += row * 3 * RUNS + runs
    tops = tl.load(summaries, is_run, -float("inf"))
    largest = tl.max(tops)
    log_total = tl.log(tl.sum(tl.exp(tops - largest) * tl.load(summaries + RUNS, is_run, 0.0)))
    logit = tl.load(logits + tl.maximum(tl.load(token_ids + row), 0)).to(tl.float32)
    tl.store(chosen + row, logit - largest - log_total)
    tl.store(ranks + row, tl.sum(tl.load(summaries + 2 * RUNS, is_run, 0.0).to(tl.int32)) + 1)

    run_keys = tl.where(is_run, _sort_key(tops, runs * RUN), _NO_KEY)
    for at in range(top):
        bound = tl.max(run_keys)
        run = (bound.to(tl.int32) ^ 0x7FFFFFFF) // RUN
        tokens = run * RUN + tl.arange(0, RUN)
        keys = _sort_key(_load_logits(logits, tokens, VOCABULARY), tokens)
        keys = tl.where((tokens < VOCABULARY) & (keys <= bound), keys, _NO_KEY)
        best = tl.max(keys)
        run_keys = tl.where(runs == run, tl.max(tl.where(keys < best, keys, _NO_KEY)), run_keys)
        logit = ordered((best >> 32).to(tl.int32)).to(tl.float32, bitcast=True)
        tl.store(top_ids + row * top + at, best.to(tl.int32) ^ 0x7FFFFFFF)
        tl.store(top_logprobs + row * top + at, logit - largest - log_total)


def logprobs(logits: Tensor, token_ids: Tensor, top: int) -> Logprobs:
    """The whole chip sums up the logits in short runs. One program a row then reads only the runs of its top tokens."""
    rows, vocabulary = logits.shape
    top, runs = min(top, vocabulary), max(_RUNS_AT_ONCE, power_of_two(blocks(vocabulary, _RUN)))
    summaries = logits.new_empty(rows, 3, runs, dtype=torch.float32)
    out = Logprobs(
        chosen=summaries.new_empty(rows, 1),
        ranks=summaries.new_empty(rows, 1, dtype=torch.int32),
        top_ids=summaries.new_empty(rows, top, dtype=torch.int32),
        top_logprobs=summaries.new_empty(rows, top),
    )
    sizes = {"VOCABULARY": vocabulary, "RUN": _RUN, "RUNS": runs}
    _summarize_runs[(rows, blocks(vocabulary, _RUN * _RUNS_AT_ONCE))](
        logits, token_ids, summaries, logits.stride(0), **sizes, AT_ONCE=_RUNS_AT_ONCE
    )
    _select_top[(rows,)](logits, token_ids, summaries, *out, top, logits.stride(0), **sizes)
    return out
