"""Weight matrices as the kernels take them, and the quantised formats' arithmetic."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenloom.kernels.op import Platform, Random

LEAST_ABSMAX = 1e-10  # keeps the scale of a block of zeros above zero
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclass(frozen=True)
class Format:
    """A quantised format: 8- or 4-bit values, with a scale for each block. Blocks at the edges may be short.

    fp8 (e4m3) and int8 have float32 scales. mxfp4 packs two e2m1 values into a byte, the first in the low half, and
    its scales are bytes: powers of two, biased by 127.
    """

    kind: Literal["fp8", "int8", "mxfp4"]
    block_rows: int = 1
    block_columns: int | None = None  # None: the whole row

    @property
    def dtype(self) -> torch.dtype:
        return {"fp8": torch.float8_e4m3fn, "int8": torch.int8, "mxfp4": torch.uint8}[self.kind]

    @property
    def scale_dtype(self) -> torch.dtype:
        return torch.uint8 if self.kind == "mxfp4" else torch.float32

    @property
    def values_per_byte(self) -> int:
        return 2 if self.kind == "mxfp4" else 1

    @property
    def for_inputs(self) -> "Format | None":
        """The format that activations are quantised to for these weights (W8A8), if there is one."""
        return None if self.kind == "mxfp4" else Format(self.kind, 1, self.block_columns)

    def scales_shape(self, rows: int, columns: int) -> tuple[int, int]:
        return -(-rows // self.block_rows), -(-columns // self.block_columns) if self.block_columns else 1

    def __str__(self) -> str:
        return f"{self.kind}/{self.block_rows}x{self.block_columns or 'row'}"


MXFP4 = Format("mxfp4", 1, 32)


class Matrix(NamedTuple):
    """[rows, columns], or a stack of them: weights, or the activations of tokens. Without a format it is plain."""

    values: Tensor
    scales: Tensor | None = None
    format: Format | None = None

    @property
    def columns(self) -> int:
        return self.values.shape[-1] * (self.format.values_per_byte if self.format else 1)

    def select(self, index: int | slice | Tensor) -> "Matrix":
        """Some matrices of a stack, or some rows where each has its own scales."""
        return Matrix(self.values[index], None if self.scales is None else self.scales[index], self.format)


def needs_e4m3(platform: Platform) -> str | None:
    """The refusal of a Triton kernel that computes in fp8."""
    return (
        "fp8 needs compute capability 8.9" if platform.device_type == "cuda" and platform.capability < (8, 9) else None
    )


def gemv_format_refusal(format: Format | None) -> str | None:
    """Why the GEMV kernels cannot read this format."""
    return "a scale must cover a multiple of 8 columns" if format and (format.block_columns or 8) % 8 else None


def gemm_format_refusal(
    platform: Platform, format: Format | None, dtype: torch.dtype, quantized_inputs: bool
) -> str | None:
    """Why the GEMM kernel cannot read this format."""
    least = 32 if quantized_inputs else 16
    if format and (format.block_columns or least) % least:
        return f"a scale must cover a multiple of {least} columns"
    if format and format.kind == "fp8" and quantized_inputs and platform.device_type == "cuda":
        return "fp8 sums are too coarse for float32" if dtype == torch.float32 else needs_e4m3(platform)
    return None


def stored_bytes(rows: int, columns: int, format: Format | None, dtype: torch.dtype) -> int:
    if format is None:
        return rows * columns * dtype.itemsize
    down, across = format.scales_shape(rows, columns)
    return rows * columns // format.values_per_byte + down * across * format.scale_dtype.itemsize


def quantize(x: Tensor, format: Format | None) -> Matrix:
    """Rounds to nearest, with each block's largest value at the end of the format's range."""
    if format is None:
        return Matrix(x)
    *stack, rows, columns = x.shape
    down, across = format.scales_shape(rows, columns)
    width = format.block_columns or max(1, columns)
    padded = F.pad(x.float(), (0, across * width - columns, 0, down * format.block_rows - rows))
    blocks = padded.reshape(*stack, down, format.block_rows, across, width)
    absmax = blocks.abs().amax((-3, -1), keepdim=True).clamp_(min=LEAST_ABSMAX)
    if format.kind == "mxfp4":
        scales = (absmax / _E2M1[-1]).log2_().ceil_().exp2_()
    else:
        # By a tensor: on a GPU, PyTorch turns a division by a number into a product, which rounds differently.
        scales = absmax / absmax.new_full((), 448.0 if format.kind == "fp8" else 127.0)
    scaled = (blocks / scales).reshape(padded.shape)[..., :rows, :columns]
    scales = scales.reshape(*stack, down, across)
    if format.kind == "mxfp4":
        levels = scaled.new_tensor(_E2M1)
        codes = torch.bucketize(scaled.abs().contiguous(), (levels[1:] + levels[:-1]) / 2) + 8 * (scaled < 0)
        packed = codes[..., ::2] + 16 * codes[..., 1::2]
        return Matrix(packed.to(torch.uint8), (scales.log2() + 127).round().to(torch.uint8), format)
    rounded = scaled.round() if format.kind == "int8" else scaled.clamp(-448.0, 448.0)
    return Matrix(rounded.to(format.dtype).contiguous(), scales, format)


def dequantize(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    values, scales, format = matrix
    if format is None or scales is None:
        return values.to(dtype)
    if format.kind == "mxfp4":
        codes = torch.stack([values & 15, values >> 4], -1).flatten(-2).to(torch.int16)
        # Moved to float16's sign, low exponent bits and top mantissa bit, an e2m1 value is 2^14 times too small.
        wide = ((codes & 8) << 12 | (codes & 7) << 9).view(torch.float16).float().mul_(2.0**14)
        scales = (scales.float() - 127).exp2_()
    else:
        wide = values.float()
    if format.block_rows > 1:
        scales = scales.repeat_interleave(format.block_rows, -2)[..., : wide.shape[-2], :]
    if format.block_columns:
        scales = scales.repeat_interleave(format.block_columns, -1)[..., : wide.shape[-1]]
    return wide.mul_(scales).to(dtype)


def random_matrix(random: Random, *shape: int, dtype: torch.dtype, format: Format | None) -> Matrix:
    """Weights that keep activations near one. Every block has a size of its own, so that a misplaced scale shows."""
    matrix = quantize(random.normal(*shape, dtype=dtype, std=shape[-1] ** -0.5), format)
    if matrix.scales is not None:
        halvings = random.integers(0, 3, *matrix.scales.shape, dtype=torch.uint8)
        matrix.scales.copy_(matrix.scales - halvings if format == MXFP4 else matrix.scales * 0.5**halvings)
    return matrix
