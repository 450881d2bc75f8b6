"""Weight matrices as the kernels take them, and the quantised formats' arithmetic."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenloom.kernels.op import Platform, Random
from tokenloom.kernels.packing import (
    BLOCK,
    E2M1,
    from_e2m1,
    pack_blocks,
    pack_nibbles,
    to_e2m1,
    unpack_blocks,
    unpack_e8m0,
    unpack_nibbles,
)

LEAST_ABSMAX = 1e-10  # keeps the scale of a block of zeros above zero
_VALUE_DTYPES = {"fp8": torch.float8_e4m3fn, "int8": torch.int8}  # 4-bit values are packed into uint8


@dataclass(frozen=True)
class Format:
    """A quantised format: 8- or 4-bit values, with a scale for each block. Blocks at the edges may be short.

    kind   values                    scales                weight
    fp8    e4m3                      float32               value * scale
    int8   int8                      float32               (value - zero) * scale; without zero points, zero is 0
    int4   0 to 15, as `pack_blocks` the model's dtype     (value - zero) * scale; without zero points, zero is 8
    mxfp4  e2m1, as `pack_nibbles`   uint8, for each 32    value * 2 ** (scale - 127)
    nvfp4  e2m1, as `pack_blocks`    e4m3, for each 16     value * scale * the row's scale
    """

    kind: Literal["fp8", "int8", "int4", "mxfp4", "nvfp4"]
    block_rows: int = 1
    block_columns: int | None = None  # None: the whole row
    zero_points: bool = False
    weights_only: bool = False  # 8-bit values that always meet 16-bit activations

    @property
    def dtype(self) -> torch.dtype:
        return _VALUE_DTYPES.get(self.kind, torch.uint8)

    @property
    def values_per_byte(self) -> int:
        return 1 if self.kind in _VALUE_DTYPES else 2

    @property
    def in_blocks(self) -> bool:
        """Whether its values are packed by `pack_blocks`."""
        return self.kind in ("int4", "nvfp4")

    @property
    def column_step(self) -> int:
        """Packed rows can be cut only at multiples of this."""
        return BLOCK if self.values_per_byte > 1 else 1

    def is_column_major(self, field: str) -> bool:
        """Of a Matrix's tensors, int4's scales and zero points are: in a tile, a row has too few for a wide load."""
        return self.kind == "int4" and field != "values"

    @property
    def for_inputs(self) -> "Format | None":
        """The format that activations are quantised to for these weights (W8A8), if there is one."""
        if self.values_per_byte > 1 or self.zero_points or self.weights_only:
            return None
        return Format(self.kind, 1, self.block_columns)

    def scales_shape(self, rows: int, columns: int) -> tuple[int, int]:
        return -(-rows // self.block_rows), -(-columns // self.block_columns) if self.block_columns else 1

    def storage(self, rows: int, columns: int, dtype: torch.dtype) -> dict[str, tuple[tuple[int, int], torch.dtype]]:
        """The shape and dtype of each tensor of a Matrix, in a model of that dtype."""
        blocks = self.scales_shape(rows, columns)
        scale_dtype = {"int4": dtype, "mxfp4": torch.uint8, "nvfp4": torch.float8_e4m3fn}.get(self.kind, torch.float32)
        tensors = {"values": ((rows, columns // self.values_per_byte), self.dtype), "scales": (blocks, scale_dtype)}
        if self.zero_points:
            tensors["zeros"] = blocks, self.dtype
        if self.kind == "nvfp4":
            tensors["row_scales"] = (rows, 1), torch.float32
        return tensors

    def __str__(self) -> str:
        return f"{self.kind}/{self.block_rows}x{self.block_columns or 'row'}{'+zeros' if self.zero_points else ''}"


MXFP4 = Format("mxfp4", 1, 32)
NVFP4 = Format("nvfp4", 1, 16)
INT4 = Format("int4", 1, 128)  # as most releases have it


class Matrix(NamedTuple):
    """[rows, columns], or a stack of them: weights, or the activations of tokens. Without a format it is plain."""

    values: Tensor
    scales: Tensor | None = None
    format: Format | None = None
    zeros: Tensor | None = None  # a zero point for each scale, unpacked
    row_scales: Tensor | None = (
        None  # [rows, 1]: NVFP4's tensor scale, which each part of a fused matrix has its own of
    )

    @property
    def columns(self) -> int:
        return self.values.shape[-1] * (self.format.values_per_byte if self.format else 1)

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {field: part for field, part in zip(self._fields, self, strict=True) if isinstance(part, Tensor)}

    def map(self, function: Callable[[Tensor], Tensor]) -> "Matrix":
        """With the function applied to each of its tensors."""
        fields: list[Any] = [function(part) if isinstance(part, Tensor) else part for part in self]
        return Matrix(*fields)

    def select(self, index: int | slice | Tensor) -> "Matrix":
        """Some matrices of a stack, or some rows where each has its own scales."""
        return self.map(lambda part: part[index])


def needs_e4m3(platform: Platform) -> str | None:
    """The refusal of a Triton kernel that computes in fp8."""
    return (
        "fp8 needs compute capability 8.9" if platform.device_type == "cuda" and platform.capability < (8, 9) else None
    )


def gemv_format_refusal(format: Format | None, dtype: torch.dtype) -> str | None:
    """Why the GEMV kernels cannot read this format."""
    if format and format.in_blocks and dtype == torch.float32:
        return "takes activations as 16-bit integers, which are too coarse for float32"
    least = BLOCK if format and format.kind == "int4" else 8
    if format and (format.block_columns or least) % least:
        return f"a scale must cover a multiple of {least} columns"
    return None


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


def column_major(x: Tensor) -> Tensor:
    """No copy, if it already is."""
    return x.mT.contiguous().mT


def stored_bytes(rows: int, columns: int, format: Format | None, dtype: torch.dtype) -> int:
    if format is None:
        return rows * columns * dtype.itemsize
    return sum(math.prod(shape) * kind.itemsize for shape, kind in format.storage(rows, columns, dtype).values())


def quantize(x: Tensor, format: Format | None) -> Matrix:
    """Rounds to nearest, with each block's largest value at the end of the format's range."""
    if format is None:
        return Matrix(x)
    *stack, rows, columns = x.shape
    down, across = format.scales_shape(rows, columns)
    width = format.block_columns or max(1, columns)
    padded = F.pad(x.float(), (0, across * width - columns, 0, down * format.block_rows - rows))
    blocks = padded.reshape(*stack, down, format.block_rows, across, width)
    scaled, scales, zeros, row_scales = _scale_blocks(blocks, format, x.dtype)
    scaled = scaled.reshape(padded.shape)[..., :rows, :columns]
    if format.values_per_byte > 1:
        codes = scaled.round().clamp_(0, 15).to(torch.uint8) if format.kind == "int4" else to_e2m1(scaled)
        values = pack_blocks(codes) if format.in_blocks else pack_nibbles(codes)
    else:
        rounded = scaled.round().clamp_(-128, 127) if format.kind == "int8" else scaled.clamp(-448.0, 448.0)
        values = rounded.to(format.dtype).contiguous()
    return Matrix(
        values,
        scales.reshape(*stack, down, across),
        format,
        None if zeros is None else zeros.reshape(*stack, down, across).to(format.dtype),
        None if row_scales is None else row_scales.reshape(*stack, rows, 1),
    )


def _scale_blocks(
    blocks: Tensor, format: Format, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """Blocks [..., down, rows, across, columns] in the format's range; their scales, zero points and rows' scales."""

    def over(x: Tensor, divisor: float) -> Tensor:
        # By a tensor: on a GPU, PyTorch turns a division by a number into a product, which rounds differently.
        return x.clamp(min=LEAST_ABSMAX) / x.new_full((), divisor)

    def as_stored(scales: Tensor) -> Tensor:
        return scales.clamp(min=torch.finfo(dtype).tiny).to(dtype) if format.kind == "int4" else scales

    if format.zero_points:
        least, steps = (0, 15) if format.kind == "int4" else (-128, 255)
        low, high = blocks.amin((-3, -1), keepdim=True).clamp_(max=0), blocks.amax((-3, -1), keepdim=True).clamp_(min=0)
        scales = as_stored(over(high - low, steps))
        zeros = (-low / scales).round_().clamp_(max=steps) + least
        return (blocks / scales).round_() + zeros, scales, zeros, None
    absmax = blocks.abs().amax((-3, -1), keepdim=True)
    if format.kind == "mxfp4":
        exponents = over(absmax, E2M1[-1]).log2_().ceil_()
        return blocks / exponents.exp2(), (exponents + 127).to(torch.uint8), None, None
    if format.kind == "nvfp4":
        row_scales = over(absmax.amax(-2, keepdim=True), E2M1[-1] * 448.0)
        scales = (over(absmax, E2M1[-1]) / row_scales).clamp_(2.0**-9, 448.0).to(torch.float8_e4m3fn)
        return blocks / (scales.float() * row_scales), scales, None, row_scales
    scales = as_stored(over(absmax, {"fp8": 448.0, "int8": 127.0, "int4": 7.5}[format.kind]))
    return blocks / scales + 8 if format.kind == "int4" else blocks / scales, scales, None, None


def dequantize(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    values, scales, format, zeros, row_scales = matrix
    if format is None or scales is None:
        return values.to(dtype)
    if format.values_per_byte > 1:
        values = unpack_blocks(values) if format.in_blocks else unpack_nibbles(values)
    wide = from_e2m1(values) if format.kind in ("mxfp4", "nvfp4") else values.float()
    if format.block_columns:  # the padding of a short block may have no scale
        wide = wide[..., : scales.shape[-1] * format.block_columns]

    def spread(of_blocks: Tensor) -> Tensor:
        if format.block_rows > 1:
            of_blocks = of_blocks.repeat_interleave(format.block_rows, -2)[..., : wide.shape[-2], :]
        if format.block_columns:
            of_blocks = of_blocks.repeat_interleave(format.block_columns, -1)[..., : wide.shape[-1]]
        return of_blocks

    if zeros is not None:
        wide.sub_(spread(zeros))
    elif format.kind == "int4":
        wide.sub_(8)
    scales = unpack_e8m0(scales) if format.kind == "mxfp4" else scales.float()
    return wide.mul_(spread(scales if row_scales is None else scales * row_scales)).to(dtype)


def random_matrix(random: Random, *shape: int, dtype: torch.dtype, format: Format | None) -> Matrix:
    """Weights that keep activations near one. Every block has a size of its own, so that a misplaced scale shows."""
    matrix = quantize(random.normal(*shape, dtype=dtype, std=shape[-1] ** -0.5), format)
    if matrix.scales is not None:
        halvings = random.integers(0, 3, *matrix.scales.shape, dtype=torch.uint8)
        matrix.scales.copy_(matrix.scales - halvings if format == MXFP4 else matrix.scales.float() * 0.5**halvings)
    tensors = {
        name: column_major(x) if format and format.is_column_major(name) else x for name, x in matrix.tensors.items()
    }
    return Matrix(format=format, **tensors)
