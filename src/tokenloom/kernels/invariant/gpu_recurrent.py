"""Recurrent layers on a GPU. Prefill, decoding and drafts all run one kernel, a token at a time."""

import torch
from torch import Tensor

from tokenloom.core.pages import NULL_PAGE
from tokenloom.kernels.batch import Span, StateIndices
from tokenloom.kernels.gpu import mamba
from tokenloom.kernels.gpu.delta_decode import advance_runs
from tokenloom.kernels.gpu.output_gate import output_gate
from tokenloom.kernels.ops.delta_net import DeltaWeights
from tokenloom.kernels.ops.mamba import Runs, ScanWeights

_ALIGNMENT = 16  # bytes; Triton compiles another kernel for a pointer that is no multiple


def _spelled_out(runs: Runs, tokens: int) -> Runs:
    """With nothing left to a default, for which Triton would compile another kernel."""
    bounds, sources = runs.bounds, runs.state_indices.sources
    if bounds is None:
        bounds = torch.arange(0, tokens + 1, tokens // len(sources), dtype=torch.int32, device=sources.device)
    return runs._replace(bounds=bounds, counts=bounds.diff() if runs.counts is None else runs.counts)


def _aligned(x: Tensor) -> Tensor:
    """Rows that are aligned alike wherever in a step they begin."""
    return x.clone(memory_format=torch.contiguous_format) if x.stride(0) * x.element_size() % _ALIGNMENT else x


def _delta(mixed: Tensor, gates: Tensor, weights: DeltaWeights, history: Tensor, memory: Tensor, runs: Runs) -> Tensor:
    indices, keeps, bounds, _, counts = _spelled_out(runs, len(mixed))
    indices = indices if keeps else indices._replace(targets=torch.full_like(indices.targets, NULL_PAGE))
    assert bounds is not None and counts is not None
    return advance_runs(_aligned(mixed), _aligned(gates), weights, history, memory, indices, bounds, counts)


def delta_prefill(
    mixed: Tensor, gates: Tensor, weights: DeltaWeights, history: Tensor, memory: Tensor, state_indices: StateIndices,
    spans: list[Span], bounds: Tensor,
) -> Tensor:  # fmt: skip
    return _delta(mixed, gates, weights, history, memory, Runs(state_indices, keeps=True, bounds=bounds))


def delta_decode(
    mixed: Tensor, gates: Tensor, weights: DeltaWeights, history: Tensor, memory: Tensor, state_indices: StateIndices
) -> Tensor:
    runs = Runs(state_indices, keeps=len(mixed) == len(state_indices.sources))
    out = _delta(mixed, gates, weights, history, memory, runs)
    return output_gate(out, mixed[:, -out.shape[1] :], weights.norm, weights.eps)


def delta_commit(
    mixed: Tensor, gates: Tensor, weights: DeltaWeights, history: Tensor, memory: Tensor, state_indices: StateIndices,
    counts: Tensor,
) -> None:  # fmt: skip
    _delta(mixed, gates, weights, history, memory, Runs(state_indices, keeps=True, counts=counts))


def mamba_conv(xbc: Tensor, weight: Tensor, bias: Tensor, history: Tensor, runs: Runs) -> Tensor:
    return mamba.mamba_conv(_aligned(xbc), weight, bias, history, _spelled_out(runs, len(xbc)))


def mamba_scan(xbc: Tensor, step_logits: Tensor, weights: ScanWeights, memory: Tensor, runs: Runs) -> Tensor:
    return mamba.scan_by_token(xbc, _aligned(step_logits), weights, memory, _spelled_out(runs, len(xbc)))
