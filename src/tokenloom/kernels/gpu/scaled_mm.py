"""fp8 products by cuBLAS, which on Hopper are about twice as fast as our own tiles."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenloom.kernels.gpu.activation import silu_and_mul
from tokenloom.kernels.matrix import Matrix
from tokenloom.kernels.ops.linear import scale_and_add


def scaled_linear(
    x: Matrix,
    weight: Matrix,
    bias: Tensor | None,
    dtype: torch.dtype,
    gated: bool = False,
    multiplier: float = 1.0,
    residual: Tensor | None = None,
) -> Tensor:
    """With blocks, cuBLAS wants a multiple of four tokens, and their scales column-major."""
    values, scales, format, tokens = x.values, x.scales, x.format, x.values.shape[0]
    assert format is not None and scales is not None and weight.scales is not None
    if format.block_columns:
        if spare := -tokens % 4:
            values = F.pad(values.view(torch.uint8), (0, 0, 0, spare)).view(values.dtype)
            scales = F.pad(scales, (0, 0, 0, spare))
        scales = scales.T.contiguous().T
    y = torch._scaled_mm(values, weight.values.T, scales, weight.scales.T, out_dtype=dtype)[:tokens]
    if bias is not None:
        y += bias
    result = silu_and_mul(y) if gated else y
    assert isinstance(result, Tensor)
    return scale_and_add(result, multiplier, residual)
