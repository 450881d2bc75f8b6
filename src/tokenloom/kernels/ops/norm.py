"""Residual add and RMS norm."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tokenloom.kernels.op import Case, Cost, Inputs, Kernel, Op, Random


@dataclass(frozen=True, kw_only=True)
class NormCase(Case):
    width: int
    adds: bool = False


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    scale = (wide * wide).sum(-1, keepdim=True).div_(x.shape[-1]).add_(eps).rsqrt_()
    return (wide * scale).mul_(weight).to(x.dtype)


def add_rms_norm(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> Tensor:
    """The norm of x [tokens, width]. With `residual`, x is first added to it in place, and the sum is normed."""
    return rms_norm(x if residual is None else residual.add_(x), weight, eps)


def _inputs(case: NormCase, random: Random) -> Inputs:
    shape = (case.tokens, case.width)
    return {
        "x": random.normal(*shape, dtype=case.dtype),
        "weight": random.normal(case.width, dtype=case.dtype, mean=1.0, std=0.3),
        "eps": 1e-2,
        "residual": random.normal(*shape, dtype=case.dtype, std=3.0) if case.adds else None,
    }


def _cost(case: NormCase) -> Cost:
    row_bytes = case.width * case.dtype.itemsize
    return Cost(0, row_bytes, case.tokens * row_bytes * (4 if case.adds else 2))


ADD_RMS_NORM = Op(
    name="add_rms_norm",
    reference=add_rms_norm,
    inputs=_inputs,
    cost=_cost,
    kernels=[Kernel("triton", "tokenloom.kernels.gpu.norm:add_rms_norm")],
    checks=[NormCase(tokens=3, width=576), NormCase(tokens=5, width=2880, adds=True), NormCase(width=7, adds=True)],
    benchmarks=[NormCase(tokens=tokens, width=4096, adds=True, dtype=torch.bfloat16) for tokens in (1, 128, 8192)],
    mutates=["residual"],
)


def rms_norm_add(x: Tensor, weight: Tensor, eps: float, residual: Tensor) -> Tensor:
    """Adds the norm of x [tokens, width] to `residual`, in place: for a norm that ends a branch."""
    return residual.add_(rms_norm(x, weight, eps))


RMS_NORM_ADD = Op(
    name="rms_norm_add",
    reference=rms_norm_add,
    inputs=_inputs,
    cost=_cost,
    kernels=[Kernel("triton", "tokenloom.kernels.gpu.norm:rms_norm_add")],
    checks=[case for case in ADD_RMS_NORM.checks if case.adds],
    benchmarks=ADD_RMS_NORM.benchmarks,
    mutates=["residual"],
)
