"""The gate between a layer's heads and its output projection."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from tokenloom.kernels.op import Case, Cost, Inputs, Kernel, Op, Random
from tokenloom.kernels.ops.norm import rms_norm


@dataclass(frozen=True, kw_only=True)
class OutputGateCase(Case):
    heads: int
    head_size: int
    norm: bool = False


def output_gate(x: Tensor, gate: Tensor, norm_weight: Tensor | None = None, eps: float = 0.0) -> Tensor:
    """x * sigmoid(gate), both [tokens, heads * head size]. With a weight: each head's norm, times silu(gate)."""
    if norm_weight is None:
        return x * gate.sigmoid()
    normed = rms_norm(x.unflatten(1, (-1, len(norm_weight))), norm_weight, eps)
    return normed.flatten(1) * F.silu(gate)


def _inputs(case: OutputGateCase, random: Random) -> Inputs:
    width = case.heads * case.head_size
    return {
        "x": random.normal(case.tokens, width, dtype=case.dtype),
        "gate": random.normal(case.tokens, 2 * width, dtype=case.dtype, std=2.0)[:, width:],
        "norm_weight": random.normal(case.head_size, dtype=case.dtype, mean=1.0, std=0.3) if case.norm else None,
        "eps": 1e-1,
    }


def _cost(case: OutputGateCase) -> Cost:
    return Cost(activation_bytes=3 * case.tokens * case.heads * case.head_size * case.dtype.itemsize)


OUTPUT_GATE = Op(
    name="output_gate",
    reference=output_gate,
    inputs=_inputs,
    cost=_cost,
    kernels=[Kernel("triton", "tokenloom.kernels.gpu.output_gate:output_gate")],
    checks=[
        OutputGateCase(tokens=3, heads=5, head_size=256),
        OutputGateCase(tokens=2, heads=3, head_size=24, norm=True),
    ],
    benchmarks=[OutputGateCase(tokens=8192, heads=32, head_size=128, norm=True)],
)
