"""Many tokens times weights that no matrix unit reads: they are dequantised once, and then go to cuBLAS."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.gpu.activation import silu_and_mul
from tokenloom.kernels.gpu.formats import format_constants, kernel_scales, kernel_values, upcast
from tokenloom.kernels.gpu.four_bits import gain_of, is_in_blocks, load_weights
from tokenloom.kernels.gpu.launch import blocks
from tokenloom.kernels.matrix import Matrix
from tokenloom.kernels.ops.linear import linear as plain_linear
from tokenloom.kernels.ops.linear import scale_and_add

_ROWS, _COLUMNS, _WARPS = 32, 256, 4


@triton.jit
def _dequantize(
    values: tl.tensor, scales: tl.tensor, zeros: tl.tensor, row_scales: tl.tensor, out: tl.tensor,
    HEIGHT: tl.constexpr, DEPTH: tl.constexpr,
    FORMAT: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    DTYPE: tl.constexpr = out.dtype.element_ty
    STEPS: tl.constexpr = (DEPTH + COLUMNS - 1) // COLUMNS
    wanted, start = tl.program_id(0) // STEPS * ROWS + tl.arange(0, ROWS), tl.program_id(0) % STEPS * COLUMNS
    rows, columns = tl.minimum(wanted, HEIGHT - 1), start + tl.arange(0, COLUMNS)[None, :]
    if is_in_blocks(FORMAT):
        first_scales = rows if FORMAT == "int4" else rows * (DEPTH // 32)
        tile = load_weights(
            values + rows * (DEPTH // 8), scales + first_scales, None if zeros is None else zeros + first_scales,
            wanted < HEIGHT, start, HEIGHT, DEPTH, FORMAT, BLOCK_COLUMNS, DTYPE, COLUMNS,
            EVEN=DEPTH % COLUMNS == 0, EVICT="evict_first", WARPS=0,
        ).to(tl.float32) * gain_of(FORMAT, DTYPE)  # fmt: skip
        if row_scales is not None:
            tile *= tl.load(row_scales + rows)[:, None]
    else:  # 8 bits, in runs of eight that share a scale
        BLOCK: tl.constexpr = DEPTH if BLOCK_COLUMNS is None else BLOCK_COLUMNS
        runs = tl.minimum(start + 8 * tl.arange(0, COLUMNS // 8), DEPTH - 1)
        at = (rows[:, None] // BLOCK_ROWS * ((DEPTH + BLOCK - 1) // BLOCK) + runs[None, :] // BLOCK)[:, :, None]
        codes = tl.load(values + rows[:, None] * DEPTH + columns, columns < DEPTH, eviction_policy="evict_first")
        codes = upcast(tl.reshape(codes, (ROWS, COLUMNS // 8, 8)), FORMAT, tl.float32)
        if zeros is not None:
            codes -= tl.load(zeros + at)
        tile = tl.reshape(codes * tl.load(scales + at), (ROWS, COLUMNS))
    tl.store(out + wanted[:, None] * DEPTH + columns, tile, (wanted[:, None] < HEIGHT) & (columns < DEPTH))


def linear(
    x: Tensor,
    weight: Matrix,
    bias: Tensor | None = None,
    norm_weight: None = None,
    eps: float = 0.0,
    gated: bool = False,
    multiplier: float = 1.0,
    residual: Tensor | None = None,
) -> Tensor:
    """For the op `quantized_linear`."""
    height, depth = weight.values.shape[0], weight.columns
    wide = x.new_empty(height, depth)
    _dequantize[(blocks(height, _ROWS) * blocks(depth, _COLUMNS),)](
        kernel_values(weight), *kernel_scales(weight), wide, HEIGHT=height, DEPTH=depth,
        ROWS=_ROWS, COLUMNS=_COLUMNS, **format_constants(weight.format), num_warps=_WARPS,
    )  # fmt: skip
    if not gated:
        return plain_linear(x, wide, bias, None, 0.0, False, multiplier, residual)
    result = silu_and_mul(torch.nn.functional.linear(x, wide, bias))
    assert isinstance(result, Tensor)
    return scale_and_add(result, multiplier, residual)
