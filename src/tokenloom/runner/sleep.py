"""Frees the memory under tensors and gives it back, so that all their views stay valid."""

from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage

_PIECE_BYTES = 2**25  # torch rounds each pinned allocation up to a power of two


class SleepingTensors:
    """They come back at other addresses, so a graph that reads them must be captured again."""

    def __init__(self, kept: Iterable[Tensor], dropped: Iterable[Tensor]) -> None:
        """The content of `kept` moves to host memory. `dropped` come back as zeros, and so does what shares theirs."""
        zeroed = _storages(dropped)
        self._sleepers: list[tuple[UntypedStorage, int, list[Tensor]]] = []
        for address, storage in (_storages(kept) | zeroed).items():
            self._sleepers.append((storage, storage.nbytes(), [] if address in zeroed else _copy_to_host(storage)))
        if any(storage.device.type == "cuda" for storage, _, _ in self._sleepers):
            torch.cuda.synchronize()
        self.free()

    def free(self) -> None:
        for storage, _, _ in self._sleepers:
            storage.resize_(0)

    @torch.inference_mode()
    def restore(self) -> None:
        """If memory runs out, it may be called again later."""
        for storage, size, pieces in self._sleepers:
            storage.resize_(size)
            if not pieces:
                _as_bytes(storage).zero_()
            for target, piece in zip(_as_bytes(storage).split(_PIECE_BYTES), pieces, strict=False):
                target.copy_(piece, non_blocking=True)


def _storages(tensors: Iterable[Tensor]) -> dict[int, UntypedStorage]:
    """One that is mapped from a file cannot be resized, and takes no memory of its own."""
    storages = (tensor.untyped_storage() for tensor in tensors)
    return {storage.data_ptr(): storage for storage in storages if storage.nbytes() and storage.resizable()}


def _as_bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _copy_to_host(storage: UntypedStorage) -> list[Tensor]:
    return [
        torch.empty_like(piece, device="cpu", pin_memory=piece.is_cuda).copy_(piece, non_blocking=True)
        for piece in _as_bytes(storage).split(_PIECE_BYTES)
    ]
