"""What a layer declares of the cache that it needs."""

import math
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class PagedCache:
    """`token_shape` values for every token, or for the last `window` of them. Stored as [locations, *token_shape]."""

    token_shape: tuple[int, ...]
    dtype: torch.dtype
    window: int | None = None

    @property
    def token_bytes(self) -> int:
        return math.prod(self.token_shape) * self.dtype.itemsize


@dataclass(frozen=True)
class StateCache:
    """A fixed size for each request, in parts of a shape and a dtype. Each part is stored as [states, *shape]."""

    parts: tuple[tuple[tuple[int, ...], torch.dtype], ...]

    @property
    def state_bytes(self) -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.parts)
