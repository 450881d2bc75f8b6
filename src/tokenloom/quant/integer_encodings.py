"""Encodings of 4- and 8-bit integers in int32 words: compressed-tensors', GPTQ's and AWQ's.

All store unsigned codes u, and a weight is (u - z) * scale. Without zero points, z is the middle code: 8 or 128.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from tokenloom.core.errors import ModelError
from tokenloom.core.slices import Slice
from tokenloom.kernels.matrix import Matrix
from tokenloom.kernels.packing import pack_blocks, unpack_nibbles
from tokenloom.quant.encodings import Bytes, Encoding, read_blocks
from tokenloom.quant.source import TensorSource

INSTEAD_OF_ACTIVATION_ORDER = "Take a release without it (desc_act false), or one in AWQ or compressed-tensors."


class _Words(Encoding):
    """What the three share."""

    @property
    def values_dtype(self) -> torch.dtype:
        return torch.int32

    @property
    def _per_word(self) -> int:
        return 4 * self.format.values_per_byte

    def _groups(self, columns: Slice) -> Slice:
        return columns.blocks(self.format.block_columns or columns.total)

    def _unpack(self, words: Tensor, part: Slice) -> Tensor:
        """The codes of `part`, from the words that it touches, which lie along the last dimension."""
        as_bytes = words.flatten().contiguous().view(torch.uint8).view(*words.shape[:-1], -1)
        codes = self._nibbles(as_bytes) if self.format.kind == "int4" else as_bytes
        return codes.narrow(-1, part.own.start % self._per_word, len(part))

    def _nibbles(self, as_bytes: Tensor) -> Tensor:
        return unpack_nibbles(as_bytes)

    def _matrix(self, codes: Tensor, scales: Tensor, zeros: Tensor | None) -> Matrix:
        if self.format.kind == "int4":
            return Matrix(pack_blocks(codes), scales, self.format, zeros=zeros)
        signed_zeros = None if zeros is None else _signed(zeros)
        return Matrix(_signed(codes), scales.float(), self.format, zeros=signed_zeros)

    def _check_order(self, source: TensorSource, name: str, columns: Slice) -> None:
        """A checkpoint with activation order lists each column's group, whatever its config says."""
        if name not in source:
            return
        groups = source.read(name, columns, dtypes=[torch.int32, torch.int64]).cpu()
        in_order = torch.arange(columns.own.start, columns.own.stop) // (self.format.block_columns or columns.total)
        if not (groups == in_order).all() and not (groups == -1).all():  # -1: not set
            raise ModelError(f"{name} shows activation order, which is not supported. {INSTEAD_OF_ACTIVATION_ORDER}")


class PackedIntegers(_Words):
    """compressed-tensors: `weight_packed` [N, K / 8], `weight_scale` [N, K / G] and `weight_zero_point` [N / 8, K / G].

    For 8 bits, read 4 in place of 8, here and below.
    """

    def tensor_names(self, name: str) -> list[str]:
        return [f"{name}_{part}" for part in ("packed", "scale", "zero_point", "g_idx", "shape")]

    def read(self, source: TensorSource, name: str, *dimensions: Slice) -> Matrix:
        *stack, rows, columns = dimensions
        self._check_order(source, f"{name}_g_idx", columns)
        words = source.read(f"{name}_packed", *stack, rows, columns.blocks(self._per_word), dtypes=[torch.int32])
        scales, zeros = read_blocks(source, f"{name}_scale", self.format, *dimensions), None
        key = f"{name}_zero_point"
        if self.format.zero_points and source.header(key).dtype == torch.int8:  # signed, as older versions left them
            middle = 8 if self.format.kind == "int4" else 128
            zeros = (read_blocks(source, key, self.format, *dimensions, dtypes=[torch.int8]).int() + middle).byte()
        elif self.format.zero_points:
            packed = source.read(key, *stack, rows.blocks(self._per_word), self._groups(columns), dtypes=[torch.int32])
            zeros = self._unpack(packed.mT, rows).mT
        elif key in source and source.header(key).dtype == torch.int32:
            raise ModelError(f"The checkpoint has {key}, but its config says that the weights are symmetric.")
        return self._matrix(self._unpack(words, columns), scales, zeros)


class UnpackedInt4(Bytes):
    """compressed-tensors' int4 for 8-bit activations (W4A8), which it stores as int8 values from -8 to 7."""

    @property
    def values_dtype(self) -> torch.dtype:
        return torch.int8

    def read(self, source: TensorSource, name: str, *dimensions: Slice) -> Matrix:
        matrix = super().read(source, name, *dimensions)
        codes = (matrix.values + 8).view(torch.uint8)
        if (codes > 15).any():
            raise ModelError(f"{name} has values of more than the 4 bits that the config gives it.")
        return matrix._replace(values=pack_blocks(codes))

    read_transposed = Encoding.read_transposed


@dataclass(frozen=True)
class Gptq(_Words):
    """GPTQ: `qweight` [K / 8, N], `scales` [K / G, N] and `qzeros` [K / G, N / 8]."""

    zeros_less_one: bool = False  # as in GPTQ's first version

    def tensor_names(self, name: str) -> list[str]:
        return [name.removesuffix("weight") + part for part in ("qweight", "scales", "qzeros", "g_idx", "bias")]

    def read(self, source: TensorSource, name: str, *dimensions: Slice) -> Matrix:
        *stack, rows, columns = dimensions
        values_name, scales_name, zeros_name, order_name, _ = self.tensor_names(name)
        self._check_order(source, order_name, columns)
        codes = self._read_codes(source, values_name, *dimensions)
        groups = self._groups(columns)
        scales = source.read(scales_name, *stack, groups, rows).mT
        if not self.format.zero_points and zeros_name not in source:
            return self._matrix(codes, scales, None)
        words = source.read(zeros_name, *stack, groups, rows.blocks(self._per_word), dtypes=[torch.int32])
        if not self.format.zero_points:
            middle, stored = 8 if self.format.kind == "int4" else 128, self._unpack(words, rows)
            if not ((stored == middle) | (stored == middle - 1)).all():  # writers disagree on which
                raise ModelError(f"{zeros_name} holds zero points, but the config says that the weights are symmetric.")
            return self._matrix(codes, scales, None)
        if self.zeros_less_one:  # by whole words, which undoes the borrow that a zero point of 0 took from the next
            words = words + (0x11111111 if self.format.kind == "int4" else 0x01010101)
        return self._matrix(codes, scales, self._unpack(words, rows).mT)

    def _read_codes(self, source: TensorSource, name: str, *dimensions: Slice) -> Tensor:
        *stack, rows, columns = dimensions
        words = source.read(name, *stack, columns.blocks(self._per_word), rows, dtypes=[torch.int32])
        return self._unpack(words.mT, columns)


class Awq(Gptq):
    """AWQ's GEMM layout: as GPTQ, but `qweight` is [K, N / 8], and a word's nibbles are rows 0, 2, 4, 6, 1, 3, 5, 7."""

    def _nibbles(self, as_bytes: Tensor) -> Tensor:
        return unpack_nibbles(as_bytes).unflatten(-1, (-1, 2, 4)).mT.flatten(-3)

    def _read_codes(self, source: TensorSource, name: str, *dimensions: Slice) -> Tensor:
        *stack, rows, columns = dimensions
        words = source.read(name, *stack, columns, rows.blocks(self._per_word), dtypes=[torch.int32])
        return self._unpack(words, rows).mT


def _signed(codes: Tensor) -> Tensor:
    return (codes ^ 128).view(torch.int8)
