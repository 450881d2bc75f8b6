"""Encodings: the tensors in which a checkpoint stores one quantised matrix, and how to read them.

Throughout, `name` is the one that the matrix would have if it were not quantised, such as `….q_proj.weight`.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenloom.core.errors import ModelError
from tokenloom.core.slices import Slice
from tokenloom.kernels.matrix import Format, Matrix
from tokenloom.quant.source import TensorSource


@dataclass(frozen=True)
class Encoding(ABC):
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

    def is_in(self, source: TensorSource, name: str) -> bool:
        values = self.tensor_names(name)[0]
        return values in source and source.header(values).dtype == self.values_dtype


class Bytes(Encoding):
    """e4m3 or int8 under the matrix's own name, with a scale for the tensor, each row or each block."""

    def tensor_names(self, name: str) -> list[str]:
        return [name, f"{name}_scale_inv", f"{name}_scale"]  # despite its name, weight_scale_inv multiplies too

    def read(self, source: TensorSource, name: str, *dimensions: Slice) -> Matrix:
        values = source.read(name, *dimensions, dtypes=[self.values_dtype])
        scales = next((key for key in self.tensor_names(name)[1:] if key in source), None)
        if scales is None:
            raise ModelError(f"{name} is quantised, but the checkpoint has neither {name}_scale nor {name}_scale_inv.")
        return Matrix(values, read_scales(source, scales, self.format, *dimensions).float(), self.format)


class GptOssBlocks(Encoding):
    """MXFP4 as gpt-oss has it: [..., rows, blocks, 16] bytes, and a byte for each block's scale."""

    def tensor_names(self, name: str) -> list[str]:
        return [f"{name}_blocks", f"{name}_scales"]

    def read(self, source: TensorSource, name: str, *dimensions: Slice) -> Matrix:
        *leading, columns = dimensions
        values = source.read(f"{name}_blocks", *leading, columns.blocks(32), 16, dtypes=[torch.uint8])
        scales = source.read(f"{name}_scales", *leading, columns.blocks(32), dtypes=[torch.uint8])
        return Matrix(values.flatten(-2), scales, self.format)


def values_names(name: str) -> list[str]:
    """Every name under which some encoding keeps the matrix's values."""
    return [name, f"{name}_blocks"]


def read_scales(source: TensorSource, name: str, format: Format, *dimensions: Slice) -> Tensor:
    """The scales of the blocks in those slices. One scale for a whole matrix is repeated for each block."""
    *stack, rows, columns = dimensions
    blocks = [*stack, rows.blocks(format.block_rows), columns.blocks(format.block_columns or columns.total)]
    shape, wanted = source.header(name).shape, [part.total for part in blocks]
    if math.prod(shape) == math.prod(wanted[:-2]):
        repeated = source.read(name, *shape).view(*wanted[:-2], 1, 1).expand(wanted)
        return repeated[tuple(part.index for part in blocks)]
    if shape == wanted:
        return source.read(name, *blocks)
    if [*shape, 1] == wanted:
        return source.read(name, *blocks[:-1])[..., None]
    raise ModelError(f"{name} has the shape {shape}, and {format} scales call for {wanted}.")
