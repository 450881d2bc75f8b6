"""fp8 products by cuBLAS, which on Hopper is faster than our own GEMM for many tokens."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenloom.kernels.gpu.activation import silu_and_mul
from tokenloom.kernels.gpu.quantize import quantize_rows
from tokenloom.kernels.matrix import Format, Matrix
from tokenloom.kernels.ops.linear import scale_and_add


def _product(x: Matrix, weight: Matrix, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """With blocks, cuBLAS wants a multiple of four tokens, and their scales column-major."""
    values, scales, tokens = x.values, x.scales, x.values.shape[0]
    assert x.format is not None and scales is not None and weight.scales is not None
    if x.format.block_columns:
        if spare := -tokens % 4:
            values = F.pad(values.view(torch.uint8), (0, 0, 0, spare)).view(values.dtype)
            scales = F.pad(scales, (0, 0, 0, spare))
        scales = scales.T.contiguous().T
    y = torch._scaled_mm(values, weight.values.T, scales, weight.scales.T, out_dtype=dtype)[:tokens]
    return y if bias is None else y.add_(bias)


def scaled_linear(
    x: Matrix,
    weight: Matrix,
    bias: Tensor | None,
    dtype: torch.dtype,
    gated: bool = False,
    multiplier: float = 1.0,
    residual: Tensor | None = None,
) -> Tensor:
    y = _product(x, weight, bias, dtype)
    result = silu_and_mul(y) if gated else y
    assert isinstance(result, Tensor)
    return scale_and_add(result, multiplier, residual)


def scaled_gate_up(x: Matrix, weight: Matrix, bias: Tensor | None, dtype: torch.dtype, format: Format) -> Matrix:
    return Matrix(*quantize_rows(_product(x, weight, bias, dtype), format, gated=True), format)
