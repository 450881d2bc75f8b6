"""Where weights come from: a checkpoint's files, or a seeded generator."""

import pickle
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tokenloom.core.errors import ModelError, one_line
from tokenloom.core.slices import Slice
from tokenloom.loading.hub import WeightFiles
from tokenloom.quant.source import FLOATS, Header, TensorSource, unwrapped

_PIECE_BYTES = 2**25

LazyTensors = dict[str, Callable[[], Tensor]]


def map_safetensors(path: Path) -> LazyTensors:
    """The file is mapped, not read: only the slices that a rank copies ever leave the disk."""
    try:
        file = safe_open(path, "pt")
    except (SafetensorError, OSError) as error:
        raise ModelError(f"{path} is truncated or damaged ({error}). Download it again.") from None
    return {key: partial(file.get_tensor, key) for key in file.keys()}  # noqa: SIM118


def map_weight_files(files: WeightFiles) -> LazyTensors:
    """Where several files hold a tensor, the index says which one counts."""
    tensors: LazyTensors = {}
    holders: dict[str, list[Path]] = defaultdict(list)
    for path in files.paths:
        for name, tensor in map_safetensors(path).items():
            holders[name].append(path)
            if name not in tensors or files.assigned.get(name) == path:
                tensors[name] = tensor
    for name, paths in holders.items():
        if len(paths) > 1 and files.assigned.get(name) not in paths:
            raise ModelError(f"{paths[0]} and {paths[1].name} both hold {name}, and no index says which one counts.")
    if "embed_tokens.weight" in tensors:  # saved from the model without its head
        return {name if name.startswith("lm_head.") else f"model.{name}": tensor for name, tensor in tensors.items()}
    if {"model.embeddings.weight", "model.norm_f.weight"} <= tensors.keys():  # Nemotron-H, as transformers names it
        return {re.sub(r"^model\.", "backbone.", name): tensor for name, tensor in tensors.items()}
    return tensors


def unpickle_tensors(path: Path) -> LazyTensors:
    """A dict of tensors, and nothing else: no code runs."""
    try:
        tensors = torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise ModelError(f"{path} holds more than tensors, or is damaged. A checkpoint's code never runs.") from None
    except (OSError, RuntimeError, EOFError) as error:
        raise ModelError(f"{path} is truncated or damaged ({one_line(error)[:200]}).") from None
    if not isinstance(tensors, dict) or not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
        raise ModelError(f"{path} must hold a dict of tensors.")
    return {key: tensor.detach for key, tensor in tensors.items()}


class Checkpoint(TensorSource):
    """A model's tensors, under the names of its text model. Slices are read onto `device`."""

    def __init__(self, model: str, tensors: Mapping[str, Callable[[], Tensor]], device: torch.device) -> None:
        self._model, self._device = model, device
        self._tensors = {unwrapped(name): tensor for name, tensor in tensors.items()}
        self._mapped: dict[str, Tensor] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def header(self, name: str) -> Header:
        tensor = self._tensor(name)
        return Header(list(tensor.shape), tensor.dtype)

    def read(
        self,
        name: str,
        *dimensions: Slice | int,
        dtypes: Collection[torch.dtype] = FLOATS,
        mean: float = 0.0,
        std: float = 0.02,
    ) -> Tensor:
        self.check(name, *dimensions, dtypes=dtypes)
        return _move(self._tensor(name)[_shape_and_index(dimensions)[1]], self._device)

    def check(self, name: str, *dimensions: Slice | int, dtypes: Collection[torch.dtype] = FLOATS) -> None:
        """Raises unless `read` would find that tensor as it expects."""
        tensor, (shape, _) = self._tensor(name), _shape_and_index(dimensions)
        if tensor.dtype not in dtypes:
            wanted = "no quantisation for it" if dtypes is FLOATS else " or ".join(map(_dtype_name, dtypes))
            raise ModelError(f"{name} is stored as {_dtype_name(tensor.dtype)}, but the config names {wanted}.")
        if list(tensor.shape) != shape:
            raise ModelError(f"{name} has the shape {list(tensor.shape)}, and the config calls for {shape}.")

    def _tensor(self, name: str) -> Tensor:
        if name not in self:
            raise ModelError(f"{self._model} lacks the tensor {name}, which its config calls for.")
        if name not in self._mapped:
            self._mapped[name] = self._tensors[name]()
        return self._mapped[name]


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _shape_and_index(dimensions: Sequence[Slice | int]) -> tuple[list[int], tuple[slice, ...]]:
    slices = [Slice.whole(size) if isinstance(size, int) else size for size in dimensions]
    return [part.total for part in slices], tuple(part.index for part in slices)


def _move(mapped: Tensor, device: torch.device) -> Tensor:
    """All cores fill pinned memory with one piece while the one before travels. A plain copy uses one core."""
    if device.type != "cuda" or mapped.is_cuda or not mapped.ndim or not mapped.numel():
        return mapped.to(device)
    moved = torch.empty(mapped.shape, dtype=mapped.dtype, device=device)
    rows = max(1, _PIECE_BYTES // mapped[0].nbytes)
    for target, piece in zip(moved.split(rows), mapped.split(rows), strict=True):
        pinned = torch.empty(piece.shape, dtype=piece.dtype, pin_memory=True).copy_(piece)
        torch.cuda.current_stream(device).synchronize()  # or behind a slow link, pinned pieces would pile up
        target.copy_(pinned, non_blocking=True)
    return moved


class RandomWeights(TensorSource):
    """Dummy weights. A tensor depends only on its name, so every layout runs the same model."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._generator = torch.Generator(device)
        self._dtype = dtype

    def __contains__(self, name: str) -> bool:
        return False

    def __iter__(self) -> Iterator[str]:
        return iter(())

    def header(self, name: str) -> Header:
        raise KeyError(name)

    def read(
        self,
        name: str,
        *dimensions: Slice | int,
        dtypes: Collection[torch.dtype] = FLOATS,
        mean: float = 0.0,
        std: float = 0.02,
    ) -> Tensor:
        shape, index = _shape_and_index(dimensions)
        self._generator.manual_seed(zlib.crc32(name.encode()))
        whole = torch.empty(shape, dtype=self._dtype, device=self._generator.device)
        return whole.normal_(mean, std, generator=self._generator)[index]
