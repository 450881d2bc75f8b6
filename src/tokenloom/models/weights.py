"""Where weights come from: safetensors files, or a seeded generator."""

import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tokenloom.core.errors import ModelError
from tokenloom.layers.base import Header, Slice, Weights
from tokenloom.layers.quantization import TEXT_MODEL

_PIECE_BYTES = 2**25
_PLAIN_DTYPES = ("F64", "F32", "F16", "BF16")
_QUANTIZED_DTYPES = {torch.float8_e4m3fn: "F8_E4M3", torch.int8: "I8", torch.uint8: "U8"}


def shape_and_index(dimensions: Sequence[Slice | int]) -> tuple[list[int], tuple[slice, ...]]:
    slices = [Slice.whole(size) if isinstance(size, int) else size for size in dimensions]
    return [part.total for part in slices], tuple(slice(part.own.start, part.own.stop) for part in slices)


class Checkpoint(Weights):
    """The files are mapped, not read: only the slices that a rank copies ever leave the disk."""

    def __init__(self, model: str, files: Sequence[Path], device: torch.device) -> None:
        self._model = model
        self._device = device
        self._files: dict[str, tuple[Any, str]] = {}
        for path in files:
            try:
                file = safe_open(path, "pt")
            except (SafetensorError, OSError) as error:
                raise ModelError(f"{path} is truncated or damaged ({error}). Download it again.") from None
            self._files |= {key.replace(TEXT_MODEL, "model.", 1): (file, key) for key in file.keys()}  # noqa: SIM118
        self.unread = set(self._files)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def read(self, name: str, *dimensions: Slice | int, mean: float = 0.0, std: float = 0.02) -> Tensor:
        return self._read(name, dimensions, _PLAIN_DTYPES)

    def header(self, name: str) -> Header:
        file, key = self._files[name]
        stored = file.get_slice(key)
        return Header(stored.get_shape(), stored.get_dtype() not in _PLAIN_DTYPES)

    def read_quantized(self, name: str, dtype: torch.dtype, *dimensions: Slice | int) -> Tensor:
        return self._read(name, dimensions, [_QUANTIZED_DTYPES[dtype]])

    def _read(self, name: str, dimensions: Sequence[Slice | int], dtypes: Sequence[str]) -> Tensor:
        if name not in self:
            raise ModelError(f"{self._model} lacks the tensor {name}, which its config calls for.")
        shape, index = shape_and_index(dimensions)
        file, key = self._files[name]
        stored = file.get_slice(key)
        if stored.get_shape() != shape:
            raise ModelError(f"{name} has the shape {stored.get_shape()}, and the config calls for {shape}.")
        if stored.get_dtype() not in dtypes:
            wanted = "no quantisation for it" if dtypes is _PLAIN_DTYPES else dtypes[0]
            raise ModelError(f"{name} is stored as {stored.get_dtype()}, but the config names {wanted}.")
        self.unread.discard(name)
        return _move(file.get_tensor(key)[index], self._device)


def _move(mapped: Tensor, device: torch.device) -> Tensor:
    """All cores fill pinned memory with one piece while the one before travels. A plain copy uses one core."""
    if device.type != "cuda" or not mapped.ndim or not mapped.numel():
        return mapped.to(device)
    moved = torch.empty(mapped.shape, dtype=mapped.dtype, device=device)
    rows = max(1, _PIECE_BYTES // mapped[0].nbytes)
    for target, piece in zip(moved.split(rows), mapped.split(rows), strict=True):
        pinned = torch.empty(piece.shape, dtype=piece.dtype, pin_memory=True).copy_(piece)
        torch.cuda.current_stream(device).synchronize()  # or behind a slow link, pinned pieces would pile up
        target.copy_(pinned, non_blocking=True)
    return moved


class RandomWeights(Weights):
    """A tensor depends only on its name, so every layout runs the same model."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._generator = torch.Generator(device)
        self._dtype = dtype

    def __contains__(self, name: str) -> bool:
        return False

    def read(self, name: str, *dimensions: Slice | int, mean: float = 0.0, std: float = 0.02) -> Tensor:
        shape, index = shape_and_index(dimensions)
        self._generator.manual_seed(zlib.crc32(name.encode()))
        whole = torch.empty(shape, dtype=self._dtype, device=self._generator.device)
        return whole.normal_(mean, std, generator=self._generator)[index]
