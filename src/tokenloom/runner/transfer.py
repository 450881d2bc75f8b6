"""Copies between host and device that never make the host wait for the running step."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tokenloom.kernels.upload import upload


class Download:
    """A tensor on its way to the host."""

    def __init__(self, tensor: Tensor, stream: torch.cuda.Stream | None) -> None:
        self._source = tensor  # its memory must not be reused before the copy is done
        self._copy = tensor
        self._done = None
        if stream is not None:
            stream.wait_stream(torch.cuda.current_stream(tensor.device))
            with torch.cuda.stream(stream):
                self._copy = tensor.to("cpu", non_blocking=True)
            self._done = stream.record_event()

    def tolist(self) -> list[Any]:
        if self._done is not None:
            self._done.synchronize()
        return self._copy.tolist()


class Transfers:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        # On a stream of their own, results leave while the next step already runs.
        self._download_stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def upload(self, values: Sequence[Any] | np.ndarray, dtype: type[np.generic] = np.int64) -> Tensor:
        return upload(values, self.device, dtype)

    def download(self, tensor: Tensor) -> Download:
        return Download(tensor, self._download_stream)
