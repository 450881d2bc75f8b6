"""Products with quantised weights, and the quantisation of activations for 8-bit tensor cores (W8A8)."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tokenloom.kernels.matrix import (
    Format,
    Matrix,
    dequantize,
    gemm_format_refusal,
    gemv_format_refusal,
    needs_e4m3,
    quantize,
    random_matrix,
    stored_bytes,
)
from tokenloom.kernels.op import Case, Cost, Inputs, Kernel, Op, Platform, Random
from tokenloom.kernels.ops.linear import LINEAR, LinearCase, gemv_refuses, linear

_FP8, _FP8_BLOCKS, _INT8 = Format("fp8"), Format("fp8", 128, 128), Format("int8")


@dataclass(frozen=True, kw_only=True)
class QuantizeRowsCase(Case):
    width: int
    format: Format


def quantize_rows(x: Tensor, format: Format) -> tuple[Tensor, Tensor | None]:
    """The values and scales of x [tokens, width], in a format whose blocks are one row high."""
    return quantize(x, format)[:2]


def _quantize_refuses(platform: Platform, case: QuantizeRowsCase) -> str | None:
    return needs_e4m3(platform) if case.format.kind == "fp8" else None


QUANTIZE_ROWS = Op(
    name="quantize_rows",
    reference=quantize_rows,
    inputs=lambda case, random: {"x": random.normal(case.tokens, case.width, dtype=case.dtype), "format": case.format},
    cost=lambda case: Cost(activation_bytes=case.tokens * case.width * (case.dtype.itemsize + 1)),
    kernels=[Kernel("triton", "tokenloom.kernels.gpu.quantize:quantize_rows", refuses=_quantize_refuses)],
    checks=[
        QuantizeRowsCase(tokens=3, width=7, format=_FP8),
        QuantizeRowsCase(tokens=2, width=576, format=_INT8),
        QuantizeRowsCase(tokens=5, width=2880, format=Format("fp8", 1, 128)),
    ],
    benchmarks=[QuantizeRowsCase(tokens=8192, width=4096, format=format) for format in (_FP8, Format("fp8", 1, 128))],
)


@dataclass(frozen=True, kw_only=True)
class QuantizedCase(LinearCase):
    format: Format


def quantized_linear(
    x: Tensor,
    weight: Matrix,
    bias: Tensor | None = None,
    norm_weight: Tensor | None = None,
    eps: float = 0.0,
    gated: bool = False,
    multiplier: float = 1.0,
    residual: Tensor | None = None,
) -> Tensor:
    """The op `linear`, on weights that are dequantised on the way. The activations keep their precision."""
    return linear(x, dequantize(weight, x.dtype), bias, norm_weight, eps, gated, multiplier, residual)


def scaled_linear(
    x: Matrix,
    weight: Matrix,
    bias: Tensor | None,
    dtype: torch.dtype,
    gated: bool = False,
    multiplier: float = 1.0,
    residual: Tensor | None = None,
) -> Tensor:
    """The op `linear`, with activations and weights both in 8 bits (W8A8)."""
    wide_bias = None if bias is None else bias.float()
    y = quantized_linear(dequantize(x, torch.float32), weight, wide_bias, None, 0.0, gated, multiplier)
    return y.to(dtype) if residual is None else residual.add_(y)


def _inputs(case: QuantizedCase, random: Random) -> Inputs:
    weight = random_matrix(random, case.rows, case.columns, dtype=case.dtype, format=case.format)
    return LINEAR.inputs(case, random) | {"weight": weight}


def _scaled_inputs(case: QuantizedCase, random: Random) -> Inputs:
    inputs = {name: value for name, value in _inputs(case, random).items() if name not in ("norm_weight", "eps")}
    return inputs | {"x": quantize(inputs["x"], case.format.for_inputs), "dtype": case.dtype}


def _cost(case: QuantizedCase) -> Cost:
    cost, stored = LINEAR.cost(case), stored_bytes(case.rows, case.columns, case.format, case.dtype)
    return replace(cost, stored_bytes=stored, narrow_flops=cost.flops)


def _gemv_refuses(platform: Platform, case: QuantizedCase) -> str | None:
    return gemv_refuses(platform, case) or gemv_format_refusal(case.format)


def _tiles_refuse(platform: Platform, case: QuantizedCase) -> str | None:
    if not case.rows * case.columns:
        return "the matrix is empty"
    if case.norm:
        return "every program would repeat the norm"
    return gemm_format_refusal(platform, case.format, case.dtype, quantized_inputs=False)


def _scaled_refuses(platform: Platform, case: QuantizedCase) -> str | None:
    if case.tokens <= 64:
        return "up to 64 tokens the time is that of reading the weights"
    return gemm_format_refusal(platform, case.format, case.dtype, quantized_inputs=True)


def _cublas_refuses(platform: Platform, case: QuantizedCase) -> str | None:
    cuda = tuple(map(int, (torch.version.cuda or "0").split(".")))
    if platform.capability != (9, 0) or cuda < (12, 9) or not platform.has_triton:
        return "is for Hopper, with CUDA 12.9 and Triton"
    if case.format not in (_FP8, _FP8_BLOCKS) or case.dtype != torch.bfloat16:
        return "takes fp8 scaled by rows or by blocks of 128, and gives bfloat16"
    rows, columns = (128, 512) if case.format == _FP8_BLOCKS else (16, 16)
    if not case.rows * case.columns or case.rows % rows or case.columns % columns:
        return f"takes multiples of {rows} rows and {columns} columns"
    return _scaled_refuses(platform, case)


def _real_shapes(*token_counts: int) -> list[QuantizedCase]:
    return [
        QuantizedCase(tokens=tokens, rows=rows, columns=columns, format=format, gated=gated)
        for tokens in token_counts
        for format in (_FP8, _FP8_BLOCKS, _INT8)
        for rows, columns, gated in ((24576, 4096, True), (4096, 12288, False))
    ]


QUANTIZED_LINEAR = Op(
    name="quantized_linear",
    reference=quantized_linear,
    inputs=_inputs,
    cost=_cost,
    kernels=[
        Kernel("triton_gemv", "tokenloom.kernels.gpu.gemv:quantized_linear", priority=20, refuses=_gemv_refuses),
        Kernel(
            "triton_tiles", "tokenloom.kernels.gpu.gemm:quantized_linear", refuses=_tiles_refuse, tiles_by_tokens=True
        ),
    ],
    checks=[
        QuantizedCase(rows=7, columns=33, format=_INT8, bias=True),
        QuantizedCase(tokens=3, rows=70, columns=200, format=_INT8, gated=True, bias=True),
        QuantizedCase(rows=16, columns=4096, format=_FP8, adds=True),
        QuantizedCase(rows=24, columns=2880, format=Format("fp8", 4, 128), norm=True, gated=True),
        QuantizedCase(tokens=19, rows=130, columns=576, format=_FP8_BLOCKS, adds=True),
    ],
    benchmarks=_real_shapes(1, 16, 64),
    mutates=["residual"],
)

SCALED_LINEAR = Op(
    name="scaled_linear",
    reference=scaled_linear,
    inputs=_scaled_inputs,
    cost=_cost,
    kernels=[
        Kernel("cublas", "tokenloom.kernels.gpu.scaled_mm:scaled_linear", 20, _cublas_refuses, needs_triton=False),
        Kernel("triton", "tokenloom.kernels.gpu.gemm:scaled_linear", refuses=_scaled_refuses, tiles_by_tokens=True),
    ],
    checks=[
        QuantizedCase(tokens=67, rows=48, columns=80, format=_FP8, adds=True),
        QuantizedCase(tokens=67, rows=128, columns=512, format=_FP8_BLOCKS, gated=True, bias=True),
        QuantizedCase(tokens=70, rows=70, columns=200, format=_FP8, gated=True, bias=True),
        QuantizedCase(tokens=130, rows=33, columns=100, format=_INT8, adds=True, bias=True),
        QuantizedCase(tokens=65, rows=130, columns=320, format=_FP8_BLOCKS),
    ],
    benchmarks=_real_shapes(8192),
    mutates=["residual"],
)
