"""Encodings: the tensors in which a checkpoint stores one quantised matrix, and how to read them.

Throughout, `name` is the one that the matrix would have if it were not quantised, such as `….q_proj.weight`. N is its
rows (outputs), K its columns (inputs), and G the columns that share a scale.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tokenloom.core.errors import ModelError
from tokenloom.core.slices import Slice
from tokenloom.kernels.matrix import Format, Matrix
from tokenloom.kernels.packing import pack_blocks, unpack_e8m0, unpack_nibbles
from tokenloom.quant.source import FLOATS, TensorSource

_E8M0 = (torch.uint8, torch.float8_e8m0fnu)


@dataclass(frozen=True)
class Encoding(ABC):
    """One way to store a matrix."""

    format: Format  # the device format that holds it without loss

    @property
    def values_dtype(self) -> torch.dtype:
        return self.format.dtype

    @abstractmethod
    def tensor_names(self, name: str) -> list[str]:
        """All that may belong to the matrix, the values first."""

    @abstractmethod
    def read(self, source: TensorSource, name: str, *dimensions: Slice) -> Matrix:
        """Part of a matrix or of a stack of them. Rows and columns begin and end on the format's block edges."""

    def read_transposed(self, source: TensorSource, name: str, *dimensions: Slice) -> Matrix:
        """As `read`, for a matrix that is [..., K, N] when it is not quantised."""
        raise ModelError(f"{name} is a transposed stack of experts, which cannot be read in {self.format.kind}.")

    def is_in(self, source: TensorSource, name: str) -> bool:
        values = self.tensor_names(name)[0]
        return values in source and source.header(values).dtype == self.values_dtype


class Bytes(Encoding):
    """e4m3 or int8 [N, K] under the matrix's own name, with a scale for the tensor, each row or each block.

    Scales that are bytes are powers of two: that is MXFP8.
    """

    def tensor_names(self, name: str) -> list[str]:
        # Despite its name, weight_scale_inv multiplies too.
        return [name, f"{name}_scale_inv", f"{name}_scale", f"{name}_zero_point"]

    def read(self, source: TensorSource, name: str, *dimensions: Slice) -> Matrix:
        values = source.read(name, *dimensions, dtypes=[self.values_dtype])
        return self._with_scales(source, name, values, *dimensions)

    def read_transposed(self, source: TensorSource, name: str, *dimensions: Slice) -> Matrix:
        *stack, rows, columns = dimensions
        if self.format.block_columns is None:
            values = source.read(name, *stack, columns, rows, dtypes=[self.values_dtype])
            return self._with_scales(source, name, values.mT, *dimensions)
        turned = replace(self.format, block_rows=self.format.block_columns, block_columns=self.format.block_rows)
        return Bytes(turned).read(source, name, *stack, columns, rows).map(lambda x: x.mT)._replace(format=self.format)

    def _with_scales(self, source: TensorSource, name: str, values: Tensor, *dimensions: Slice) -> Matrix:
        key = next((key for key in (f"{name}_scale_inv", f"{name}_scale") if key in source), None)
        if key is None:
            raise ModelError(f"{name} is quantised, but the checkpoint has neither {name}_scale nor {name}_scale_inv.")
        if source.header(key).dtype in _E8M0:
            scales = unpack_e8m0(read_blocks(source, key, self.format, *dimensions, dtypes=_E8M0).view(torch.uint8))
        else:
            scales = read_blocks(source, key, self.format, *dimensions).float()
        if not self.format.zero_points:
            return Matrix(values, scales, self.format)
        zeros = read_blocks(source, f"{name}_zero_point", self.format, *dimensions, dtypes=[torch.int8])
        return Matrix(values, scales, self.format, zeros=zeros)


class GptOssBlocks(Encoding):
    """MXFP4 as gpt-oss has it: bytes [..., N, K / 32, 16], and a byte for each block's scale."""

    def tensor_names(self, name: str) -> list[str]:
        return [f"{name}_blocks", f"{name}_scales"]

    def read(self, source: TensorSource, name: str, *dimensions: Slice) -> Matrix:
        *leading, columns = dimensions
        values = source.read(f"{name}_blocks", *leading, columns.blocks(32), 16, dtypes=[torch.uint8])
        scales = source.read(f"{name}_scales", *leading, columns.blocks(32), dtypes=[torch.uint8])
        return Matrix(values.flatten(-2), scales, self.format)

    read_transposed = read


class PackedFp4(Encoding):
    """compressed-tensors' MXFP4 and NVFP4: `weight_packed` [N, K / 2] and `weight_scale` [N, K / G].

    NVFP4's weights are also divided by `weight_global_scale`.
    """

    def tensor_names(self, name: str) -> list[str]:
        return [f"{name}_packed", f"{name}_scale", f"{name}_global_scale", f"{name}_shape"]

    def read(self, source: TensorSource, name: str, *dimensions: Slice) -> Matrix:
        *leading, columns = dimensions
        values_name, scales_name, tensor_scale_name, *_ = self.tensor_names(name)
        values = source.read(values_name, *leading, columns.blocks(2), dtypes=[torch.uint8])
        if self.format.kind == "mxfp4":
            scales = read_blocks(source, scales_name, self.format, *dimensions, dtypes=_E8M0)
            return Matrix(values, scales.view(torch.uint8), self.format)
        scales = read_blocks(source, scales_name, self.format, *dimensions, dtypes=[torch.float8_e4m3fn])
        of_tensor = read_blocks(source, tensor_scale_name, replace(self.format, block_columns=None), *dimensions)
        return Matrix(
            pack_blocks(unpack_nibbles(values)), scales, self.format, row_scales=self._multiplier(of_tensor.float())
        )

    def _multiplier(self, tensor_scale: Tensor) -> Tensor:
        return tensor_scale.reciprocal()


class ModelOptFp4(PackedFp4):
    """ModelOpt's NVFP4: the same under other names, and multiplied by `weight_scale_2`."""

    def tensor_names(self, name: str) -> list[str]:
        return [name, f"{name}_scale", f"{name}_scale_2"]

    def _multiplier(self, tensor_scale: Tensor) -> Tensor:
        return tensor_scale


def read_blocks(
    source: TensorSource, name: str, format: Format, *dimensions: Slice, dtypes: Collection[torch.dtype] = FLOATS
) -> Tensor:
    """The scales or zero points of the blocks in those slices. One for a whole matrix is repeated for each block."""
    *stack, rows, columns = dimensions
    blocks = [*stack, rows.blocks(format.block_rows), columns.blocks(format.block_columns or columns.total)]
    shape, wanted = source.header(name).shape, [part.total for part in blocks]
    if shape == wanted:
        return source.read(name, *blocks, dtypes=dtypes)
    if [size for size in shape if size != 1] == [size for size in wanted if size != 1]:
        whole = source.read(name, *shape, dtypes=dtypes).reshape(wanted)
    elif math.prod(shape) == math.prod(wanted[:-2]):
        whole = source.read(name, *shape, dtypes=dtypes).reshape(*wanted[:-2], 1, 1).expand(wanted)
    else:
        raise ModelError(f"{name} has the shape {shape}, and {format} scales call for {wanted}.")
    return whole[tuple(part.index for part in blocks)]
