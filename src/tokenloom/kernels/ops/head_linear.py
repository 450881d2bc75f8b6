"""A matrix product for each head."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tokenloom.kernels.op import Case, Cost, Inputs, Kernel, Op, Platform, Random


@dataclass(frozen=True, kw_only=True)
class HeadLinearCase(Case):
    heads: int
    inputs: int
    outputs: int


def head_linear(x: Tensor, weight: Tensor) -> Tensor:
    """x [tokens, heads, inputs] @ weight [heads, inputs, outputs]. Both may be strided."""
    out = x.new_empty(*x.shape[:2], weight.shape[2])
    torch.bmm(x.transpose(0, 1), weight, out=out.transpose(0, 1))
    return out


def _inputs(case: HeadLinearCase, random: Random) -> Inputs:
    """The weight's longer side is the contiguous one, as in latent attention."""
    sides = sorted((case.inputs, case.outputs))
    weight = random.normal(case.heads, *sides, dtype=case.dtype, std=case.inputs**-0.5)
    x = random.normal(case.tokens, case.heads, case.inputs + 64, dtype=case.dtype)[..., : case.inputs]
    return {"x": x, "weight": weight if sides[0] == case.inputs else weight.mT}


def _cost(case: HeadLinearCase) -> Cost:
    elements, size = case.heads * case.inputs * case.outputs, case.dtype.itemsize
    return Cost(
        2 * case.tokens * elements, elements * size, case.tokens * case.heads * (case.inputs + case.outputs) * size
    )


def _refuses(platform: Platform, case: HeadLinearCase) -> str | None:
    if case.dtype == torch.float32 and not platform.interprets_triton:
        return "float32 has no matrix instructions"
    return "takes up to 512 inputs" if case.inputs > 512 else "takes up to 32 tokens" if case.tokens > 32 else None


HEAD_LINEAR = Op(
    name="head_linear",
    reference=head_linear,
    inputs=_inputs,
    cost=_cost,
    kernels=[Kernel("triton", "tokenloom.kernels.gpu.head_linear:head_linear", refuses=_refuses)],
    checks=[HeadLinearCase(tokens=19, heads=3, inputs=20, outputs=70), HeadLinearCase(heads=2, inputs=512, outputs=24)],
    benchmarks=[
        HeadLinearCase(tokens=tokens, heads=16, inputs=inputs, outputs=outputs)
        for tokens in (1, 32)
        for inputs, outputs in ((128, 512), (512, 128))
    ],
)
