"""A matrix product, with the small ops around it that a kernel may fold in."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenloom.kernels.op import Case, Cost, Inputs, Kernel, Op, Platform, Random
from tokenloom.kernels.ops.activation import silu_and_mul
from tokenloom.kernels.ops.norm import rms_norm
from tokenloom.kernels.tiles.gemm import GEMM_TILING, GemmShape
from tokenloom.kernels.tiles.gemv import GEMV_TILING
from tokenloom.kernels.tiles.hopper_gemm import HOPPER_TILING, hopper_refusal


@dataclass(frozen=True, kw_only=True)
class LinearCase(Case):
    rows: int  # of the weight: twice the output's width if gated
    columns: int
    bias: bool = False
    norm: bool = False
    gated: bool = False
    adds: bool = False

    @property
    def gemm_shape(self) -> GemmShape:
        return GemmShape(self.tokens, self.rows, self.columns, self.dtype.itemsize, gated=self.gated)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    norm_weight: Tensor | None = None,
    eps: float = 0.0,
    gated: bool = False,
    multiplier: float = 1.0,
    residual: Tensor | None = None,
) -> Tensor:
    """residual += multiplier * gate(norm(x) @ weight.T + bias), each part optional. Returns the sum, or the product."""
    if norm_weight is not None:
        x = rms_norm(x, norm_weight, eps)
    if residual is not None and bias is None and not gated:
        return residual.addmm_(x, weight.T, alpha=multiplier)
    return _finish(F.linear(x, weight, bias), gated, multiplier, residual)


def onednn_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    norm_weight: None = None,
    eps: float = 0.0,
    gated: bool = False,
    multiplier: float = 1.0,
    residual: Tensor | None = None,
) -> Tensor:
    """For float32, PyTorch calls MKL, which on AMD's processors takes one thread for a GEMV and narrow vectors."""
    y = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return _finish(y, gated, multiplier, residual)


def _finish(y: Tensor, gated: bool, multiplier: float, residual: Tensor | None) -> Tensor:
    return scale_and_add(silu_and_mul(y) if gated else y, multiplier, residual)


def scale_and_add(y: Tensor, multiplier: float, residual: Tensor | None) -> Tensor:
    if residual is not None:
        return residual.add_(y, alpha=multiplier)
    return y if multiplier == 1.0 else y.mul_(multiplier)


def _inputs(case: LinearCase, random: Random) -> Inputs:
    dtype = case.dtype
    width = case.rows // 2 if case.gated else case.rows
    return {
        "x": random.normal(case.tokens, case.columns, dtype=dtype, std=3.0 if case.norm else 1.0),
        "weight": random.normal(case.rows, case.columns, dtype=dtype, std=case.columns**-0.5),
        "bias": random.normal(case.rows, dtype=dtype) if case.bias else None,
        "norm_weight": random.normal(case.columns, dtype=dtype, mean=1.0, std=0.3) if case.norm else None,
        "eps": 1e-1,
        "gated": case.gated,
        "multiplier": 0.5 if case.adds else 1.0,
        "residual": random.normal(case.tokens, width, dtype=dtype) if case.adds else None,
    }


def _cost(case: LinearCase) -> Cost:
    m, n, k, size = case.tokens, case.rows, case.columns, case.dtype.itemsize
    return Cost(2 * m * n * k, k * n * size, (m * k + m * n) * size)


def _onednn_refuses(platform: Platform, case: LinearCase) -> str | None:
    if platform.device_type != "cpu" or not torch.backends.mkl.is_available():
        return "is for x86 processors"
    if case.dtype != torch.float32 or not torch.backends.mkldnn.is_available():
        return "is for float32, with oneDNN"
    return "the matrix is empty" if not case.rows * case.columns else "has no norm" if case.norm else None


def gemv_refuses(platform: Platform, case: LinearCase) -> str | None:
    if not case.rows * case.columns:
        return "the matrix is empty"
    return "takes one token" if case.tokens > 1 else None


def _skinny_refuses(platform: Platform, case: LinearCase) -> str | None:
    if not case.rows * case.columns:
        return "the matrix is empty"
    if case.norm:
        return "every program would repeat the norm"
    if case.dtype == torch.float32 and not platform.interprets_triton:
        return "float32 has no matrix instructions"
    return "cuBLAS is faster above 64 tokens" if case.tokens > 64 else None


def gluon_cannot(platform: Platform, case: LinearCase) -> str | None:
    return "every program would repeat the norm" if case.norm else hopper_refusal(platform, case.gemm_shape)


def _gluon_refuses(platform: Platform, case: LinearCase) -> str | None:
    """With more tokens it gains on cuBLAS only by folding in the gate, and then loses to cuBLAS's finer tile sizes."""
    most = 128 if case.gated else 64
    return gluon_cannot(platform, case) or (f"cuBLAS is as fast above {most} tokens" if case.tokens > most else None)


LINEAR = Op(
    name="linear",
    reference=linear,
    inputs=_inputs,
    cost=_cost,
    kernels=[
        Kernel("triton_gemv", "tokenloom.kernels.gpu.gemv:linear", 20, gemv_refuses, tiling=GEMV_TILING),
        Kernel("gluon", "tokenloom.kernels.gpu.hopper_gemm.launch:linear", 15, _gluon_refuses, tiling=HOPPER_TILING),
        Kernel("triton_skinny", "tokenloom.kernels.gpu.gemm:linear", refuses=_skinny_refuses, tiling=GEMM_TILING),
        Kernel("onednn", onednn_linear, refuses=_onednn_refuses, needs_triton=False),
    ],
    checks=[
        LinearCase(rows=7, columns=33),
        LinearCase(rows=18, columns=2880, norm=True, gated=True, bias=True),
        LinearCase(rows=16, columns=4096, adds=True),
        LinearCase(tokens=60, rows=224, columns=1040, gated=True, bias=True),
        LinearCase(tokens=5, rows=80, columns=2880, adds=True, bias=True),
        LinearCase(tokens=3, rows=70, columns=576, gated=True, bias=True),
        LinearCase(tokens=150, rows=288, columns=256, gated=True, adds=True),
        LinearCase(tokens=19, rows=65, columns=1000, adds=True, bias=True),
    ],
    benchmarks=[
        LinearCase(tokens=tokens, rows=rows, columns=columns)
        for tokens in (1, 16, 64, 128)
        for rows, columns in ((6144, 4096), (24576, 4096), (4096, 12288))
    ],
    mutates=["residual"],
)
