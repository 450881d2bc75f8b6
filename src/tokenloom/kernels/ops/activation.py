"""Gated activations."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from tokenloom.kernels.op import Case, Cost, Inputs, Kernel, Op, Random


@dataclass(frozen=True)
class Gate:
    """g * sigmoid(alpha * g) * (u + shift), where g = min(gate, limit) and u = clamp(up, -limit, limit)."""

    alpha: float = 1.0
    limit: float | None = None
    shift: float = 0.0

    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:
        if self.limit is not None:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        opened = F.silu(gate) if self.alpha == 1.0 else gate * (gate * self.alpha).sigmoid()
        return opened * (up + self.shift if self.shift else up)


SILU = Gate()


@dataclass(frozen=True, kw_only=True)
class GateCase(Case):
    width: int  # of the output


def silu_and_mul(x: Tensor) -> Tensor:
    """[tokens, 2 * width] to [tokens, width]: SiLU of the first half, times the second."""
    width = x.shape[-1] // 2
    return F.silu(x[..., :width]).mul_(x[..., width:])


def _inputs(case: GateCase, random: Random) -> Inputs:
    return {"x": random.normal(case.tokens, 2 * case.width, dtype=case.dtype, std=3.0)}


def _cost(case: GateCase) -> Cost:
    return Cost(activation_bytes=3 * case.tokens * case.width * case.dtype.itemsize)


SILU_AND_MUL = Op(
    name="silu_and_mul",
    reference=silu_and_mul,
    inputs=_inputs,
    cost=_cost,
    kernels=[Kernel("triton", "tokenloom.kernels.gpu.activation:silu_and_mul")],
    checks=[GateCase(tokens=3, width=2880), GateCase(width=5)],
    benchmarks=[GateCase(tokens=tokens, width=12288) for tokens in (128, 8192)],
)
