"""From what a caller gives as new weights to the commands that carry them."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from pathlib import Path
from typing import Any

from tokenloom.core.control import BUCKET_BYTES, ExpectWeights, TensorHeader, UpdateCommand, WriteFolder, WriteTensors
from tokenloom.core.errors import InvalidRequestError, ModelError

WeightSource = str | os.PathLike[str] | Mapping[str, Any] | Iterable[tuple[str, Any]]


def is_folder(source: WeightSource) -> bool:
    return isinstance(source, str | os.PathLike)


def commands_for(source: WeightSource) -> Iterator[UpdateCommand]:
    """A collection is checked whole before any of it is written. An iterator is read a bucket at a time."""
    if isinstance(source, str | os.PathLike):
        if not os.path.isdir(folder := os.path.expanduser(source)):  # noqa: PTH111, PTH112  (Path's raise on odd names)
            raise ModelError(f"{os.fspath(source):.300} is not a folder.")
        yield WriteFolder(str(Path(folder).absolute()))
        return
    if not isinstance(source, Iterable):
        raise InvalidRequestError(
            f"New weights are a folder, or (name, tensor) pairs such as model.named_parameters(), not "
            f"{type(source).__name__}."
        )
    pairs: Iterable[tuple[str, Any]] = map(_checked, source.items() if isinstance(source, Mapping) else source)
    if isinstance(source, Sized):
        pairs = list(pairs)
        yield ExpectWeights([header_of(name, tensor) for name, tensor in pairs])
    bucket, size = {}, 0
    for name, tensor in pairs:
        if name in bucket:
            raise ModelError(f"{name} came twice in one update.")
        size += tensor.nbytes
        # An iterator may free or refill a tensor once it is asked for the next.
        bucket[name] = tensor if isinstance(source, Sized) or size >= BUCKET_BYTES else tensor.clone()
        if size >= BUCKET_BYTES:
            yield WriteTensors(bucket)
            bucket, size = {}, 0
    if bucket:
        yield WriteTensors(bucket)


def header_of(name: str, tensor: Any) -> TensorHeader:
    return TensorHeader(name, str(tensor.dtype).removeprefix("torch."), list(tensor.shape))


def _checked(pair: Any) -> tuple[str, Any]:
    import torch

    match pair:
        case (str() as name, torch.Tensor() as tensor):
            if hasattr(tensor, "full_tensor"):
                raise InvalidRequestError(f"{name} is cut over a trainer's ranks. Send its full_tensor().")
            if tensor.is_meta or tensor.layout != torch.strided:
                raise InvalidRequestError(f"{name} is sparse, or on the meta device.")
            return name, tensor.detach()
    raise InvalidRequestError(f"New weights come as (name, tensor) pairs, and one is a {type(pair).__name__}.")
