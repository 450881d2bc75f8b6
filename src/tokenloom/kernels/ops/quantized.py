"""Products with quantised weights, and the quantisation of activations for 8-bit tensor cores (W8A8)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tokenloom.kernels.matrix import (
    INT4,
    MXFP4,
    NVFP4,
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
from tokenloom.kernels.ops.linear import LINEAR, LinearCase, gemv_refuses, gluon_cannot, linear
from tokenloom.kernels.ops.norm import rms_norm
from tokenloom.kernels.tiles.gemm import GEMM_TILING, GemmShape
from tokenloom.kernels.tiles.gemv import GEMV_TILING
from tokenloom.kernels.tiles.hopper_gemm import HOPPER_TILING, hopper_refusal

_FP8, _FP8_BLOCKS, _INT8 = Format("fp8"), Format("fp8", 128, 128), Format("int8")
_INT4_ZEROS = replace(INT4, zero_points=True)
_MOST_DEQUANTIZED_BYTES = 2**30  # a head is larger, and gets many tokens only for a prompt's logprobs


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


def rms_norm_quantize(x: Tensor, weight: Tensor, eps: float, format: Format) -> Matrix:
    """The RMS norm of x [tokens, width], quantised for the product that follows."""
    return quantize(rms_norm(x.float(), weight, eps), format)


def _norm_inputs(case: QuantizeRowsCase, random: Random) -> Inputs:
    weight = random.normal(case.width, dtype=case.dtype, mean=1.0, std=0.3)
    return QUANTIZE_ROWS.inputs(case, random) | {"weight": weight, "eps": 1e-1}


def _norm_refuses(platform: Platform, case: QuantizeRowsCase) -> str | None:
    block = case.format.block_columns or 1
    return "takes blocks that are a power of two" if block & (block - 1) else _quantize_refuses(platform, case)


RMS_NORM_QUANTIZE = Op(
    name="rms_norm_quantize",
    reference=rms_norm_quantize,
    inputs=_norm_inputs,
    cost=QUANTIZE_ROWS.cost,
    kernels=[Kernel("triton", "tokenloom.kernels.gpu.norm:rms_norm_quantize", refuses=_norm_refuses)],
    checks=QUANTIZE_ROWS.checks,
    benchmarks=QUANTIZE_ROWS.benchmarks,
)


@dataclass(frozen=True, kw_only=True)
class QuantizedCase(LinearCase):
    format: Format

    @property
    def gemm_shape(self) -> GemmShape:
        return super().gemm_shape._replace(format=self.format)


@dataclass(frozen=True, kw_only=True)
class ScaledCase(QuantizedCase):
    """A product with quantised activations (W8A8)."""

    @property
    def gemm_shape(self) -> GemmShape:
        return super().gemm_shape._replace(inputs=self.format.for_inputs)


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


def scaled_gate_up(x: Matrix, weight: Matrix, bias: Tensor | None, dtype: torch.dtype, format: Format) -> Matrix:
    """A gated `scaled_linear`, whose result is quantised to `format` for the down projection."""
    return quantize(scaled_linear(x, weight, bias, dtype, gated=True), format)


def _inputs(case: QuantizedCase, random: Random) -> Inputs:
    weight = random_matrix(random, case.rows, case.columns, dtype=case.dtype, format=case.format)
    return LINEAR.inputs(case, random) | {"weight": weight}


def _scaled_inputs(case: ScaledCase, random: Random) -> Inputs:
    inputs = {name: value for name, value in _inputs(case, random).items() if name not in ("norm_weight", "eps")}
    return inputs | {"x": quantize(inputs["x"], case.format.for_inputs), "dtype": case.dtype}


def _gate_up_inputs(case: ScaledCase, random: Random) -> Inputs:
    inputs = _scaled_inputs(case, random)
    return {name: inputs[name] for name in ("x", "weight", "bias", "dtype")} | {"format": case.format.for_inputs}


def _cost(case: QuantizedCase) -> Cost:
    cost, stored = LINEAR.cost(case), stored_bytes(case.rows, case.columns, case.format, case.dtype)
    return replace(cost, stored_bytes=stored, narrow_flops=cost.flops if case.format.for_inputs else 0.0)


def _gemv_refuses(platform: Platform, case: QuantizedCase) -> str | None:
    return gemv_refuses(platform, case) or gemv_format_refusal(case.format, case.dtype)


def _tiles_refuse(platform: Platform, case: QuantizedCase) -> str | None:
    if not case.rows * case.columns:
        return "the matrix is empty"
    if case.norm:
        return "every program would repeat the norm"
    return gemm_format_refusal(platform, case.format, case.dtype, quantized_inputs=False)


def _dequantizing_refuses(platform: Platform, case: QuantizedCase) -> str | None:
    if case.format == MXFP4 or case.format.for_inputs:
        return "takes int4, NVFP4, and 8-bit weights that are not for 8-bit activations"
    if case.tokens <= 256:
        return "up to 256 tokens, writing the weights out costs more than it saves"
    if case.tokens <= 2048 and gluon_cannot(platform, case) is None:
        return "up to 2,048 tokens, Gluon is faster"
    if case.rows * case.columns * case.dtype.itemsize > _MOST_DEQUANTIZED_BYTES:
        return "the matrix would take more than 1 GiB"
    return _tiles_refuse(platform, case)


def _scaled_refuses(platform: Platform, case: ScaledCase) -> str | None:
    """For few tokens, quantising the activations pays only where dequantising the weights is slower than memory."""
    most = 64
    # The cards with the fastest memory. Whoever asks for float32 wants precision more than this gain.
    if (9, 0) <= platform.capability < (12, 0) and case.dtype != torch.float32:
        most = 1 if case.format.kind == "fp8" else 16
    if case.tokens <= most:
        return f"up to {most} tokens the time is that of reading the weights"
    return gemm_format_refusal(platform, case.format, case.dtype, quantized_inputs=True)


def _gluon_refuses(platform: Platform, case: ScaledCase) -> str | None:
    if case.tokens <= 64 and not case.format.block_columns:
        return "up to 64 tokens, Triton is as fast with scales by rows"
    return hopper_refusal(platform, case.gemm_shape) or _scaled_refuses(platform, case)


def _cublas_refuses(platform: Platform, case: ScaledCase) -> str | None:
    cuda = tuple(map(int, (torch.version.cuda or "0").split(".")))
    if platform.capability != (9, 0) or cuda < (12, 9) or not platform.has_triton:
        return "is for Hopper, with CUDA 12.9 and Triton"
    if case.format not in (_FP8, _FP8_BLOCKS) or case.dtype != torch.bfloat16:
        return "takes fp8 scaled by rows or by blocks of 128, and gives bfloat16"
    rows, columns = (128, 512) if case.format == _FP8_BLOCKS else (16, 16)
    if not case.rows * case.columns or case.rows % rows or case.columns % columns:
        return f"takes multiples of {rows} rows and {columns} columns"
    return "is slower up to 128 tokens" if case.tokens <= 128 else None


def _scaled_kernels(function: str) -> list[Kernel[ScaledCase]]:
    return [
        Kernel("cublas", f"tokenloom.kernels.gpu.scaled_mm:{function}", 20, _cublas_refuses, needs_triton=False),
        Kernel(
            "gluon", f"tokenloom.kernels.gpu.hopper_gemm.launch:{function}", 15, _gluon_refuses, tiling=HOPPER_TILING
        ),
        Kernel("triton", f"tokenloom.kernels.gpu.gemm:{function}", 10, _scaled_refuses, tiling=GEMM_TILING),
    ]


def _real_shapes(
    kind: type[QuantizedCase], *token_counts: int, formats: Sequence[Format] = (_FP8, _FP8_BLOCKS, _INT8)
) -> list[Any]:
    return [
        kind(tokens=tokens, rows=rows, columns=columns, format=format, gated=gated)
        for tokens in token_counts
        for format in formats
        for rows, columns, gated in ((24576, 4096, True), (4096, 12288, False))
    ]


QUANTIZED_LINEAR = Op(
    name="quantized_linear",
    reference=quantized_linear,
    inputs=_inputs,
    cost=_cost,
    kernels=[
        Kernel("triton_gemv", "tokenloom.kernels.gpu.gemv:linear", 20, _gemv_refuses, tiling=GEMV_TILING),
        Kernel("cublas", "tokenloom.kernels.gpu.dequantize:linear", 15, _dequantizing_refuses),
        Kernel("gluon", "tokenloom.kernels.gpu.hopper_gemm.launch:linear", 12, gluon_cannot, tiling=HOPPER_TILING),
        Kernel("triton_tiles", "tokenloom.kernels.gpu.gemm:linear", refuses=_tiles_refuse, tiling=GEMM_TILING),
    ],
    checks=[
        QuantizedCase(rows=7, columns=33, format=_INT8, bias=True),
        QuantizedCase(tokens=3, rows=70, columns=200, format=_INT8, gated=True, bias=True),
        QuantizedCase(rows=16, columns=4096, format=_FP8, adds=True),
        QuantizedCase(rows=24, columns=2880, format=Format("fp8", 4, 128), norm=True, gated=True),
        QuantizedCase(rows=6, columns=160, format=MXFP4, norm=True, gated=True),
        QuantizedCase(tokens=5, rows=40, columns=160, format=MXFP4, adds=True),
        QuantizedCase(rows=5, columns=384, format=Format("int8", 1, 128, weights_only=True)),
        QuantizedCase(rows=10, columns=1056, format=_INT4_ZEROS, norm=True, gated=True),
        QuantizedCase(rows=7, columns=96, format=Format("int4"), bias=True, adds=True),
        QuantizedCase(rows=12, columns=160, format=NVFP4, gated=True, bias=True),
        QuantizedCase(rows=5, columns=200, format=Format("int8", 1, 64, zero_points=True)),
        QuantizedCase(tokens=5, rows=70, columns=608, format=Format("int4", 1, 48, zero_points=True), gated=True),
        QuantizedCase(tokens=5, rows=96, columns=608, format=Format("int4", 1, 96, zero_points=True), gated=True),
        QuantizedCase(tokens=40, rows=80, columns=1152, format=INT4, adds=True, bias=True),
        QuantizedCase(tokens=150, rows=80, columns=256, format=INT4, adds=True),
        QuantizedCase(tokens=3, rows=160, columns=672, format=NVFP4, gated=True, bias=True),
        QuantizedCase(tokens=257, rows=70, columns=96, format=Format("int8", zero_points=True), gated=True, bias=True),
        QuantizedCase(tokens=257, rows=5, columns=96, format=Format("fp8", 1, 32, weights_only=True)),
        QuantizedCase(tokens=257, rows=33, columns=96, format=NVFP4, adds=True),
        QuantizedCase(tokens=257, rows=9, columns=96, format=Format("int4", 1, 32), bias=True),
        QuantizedCase(tokens=19, rows=130, columns=576, format=_FP8_BLOCKS, adds=True),
    ],
    benchmarks=_real_shapes(QuantizedCase, 1, 16, 64)
    + _real_shapes(QuantizedCase, 1, 16, 64, 256, 512, 8192, formats=(INT4, _INT4_ZEROS, NVFP4)),
    mutates=["residual"],
)

SCALED_LINEAR = Op(
    name="scaled_linear",
    reference=scaled_linear,
    inputs=_scaled_inputs,
    cost=_cost,
    kernels=_scaled_kernels("scaled_linear"),
    checks=[
        ScaledCase(tokens=131, rows=48, columns=80, format=_FP8, adds=True),
        ScaledCase(tokens=131, rows=128, columns=512, format=_FP8_BLOCKS, gated=True, bias=True),
        ScaledCase(tokens=70, rows=70, columns=200, format=_FP8, gated=True, bias=True),
        ScaledCase(tokens=130, rows=33, columns=100, format=_INT8, adds=True, bias=True),
        ScaledCase(tokens=65, rows=20, columns=160, format=Format("fp8", 1, 32)),
        ScaledCase(tokens=65, rows=130, columns=320, format=_FP8_BLOCKS),
        ScaledCase(tokens=3, rows=144, columns=2880, format=Format("fp8", 16, 128), adds=True, bias=True),
    ],
    benchmarks=_real_shapes(ScaledCase, 16, 128, 8192),
    mutates=["residual"],
)

SCALED_GATE_UP = Op(
    name="scaled_gate_up",
    reference=scaled_gate_up,
    inputs=_gate_up_inputs,
    cost=_cost,
    kernels=_scaled_kernels("scaled_gate_up"),
    checks=[
        ScaledCase(tokens=70, rows=70, columns=200, format=_INT8, gated=True, bias=True),
        ScaledCase(tokens=131, rows=96, columns=96, format=_FP8, gated=True, bias=True),
        ScaledCase(tokens=131, rows=384, columns=512, format=_FP8_BLOCKS, gated=True),
    ],
    benchmarks=[case for case in SCALED_LINEAR.benchmarks if case.gated],
)
