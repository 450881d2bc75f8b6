"""The one way from host values to a device tensor."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


def upload(values: Sequence[Any] | np.ndarray, device: torch.device, dtype: type[np.generic] = np.int64) -> Tensor:
    """Copies through pinned memory, so that the host never waits for the running step."""
    host = torch.from_numpy(np.asarray(values, dtype))
    return host if device.type == "cpu" else host.pin_memory().to(device, non_blocking=True)
