"""What weights are read from, and the names that they go by."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from tokenloom.core.slices import Slice

FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)

# A checkpoint that also holds a vision tower keeps its text model under one of these prefixes.
_WRAPPED = (
    ("model.language_model.", "model."),
    ("model.text_model.", "model."),
    ("language_model.model.blocks.", "model.layers."),  # as transformers saves Kimi-K2.5
    ("language_model.", ""),
)


def unwrapped(name: str) -> str:
    """A tensor's name as the text model alone would have it."""
    return next((own + name.removeprefix(outer) for outer, own in _WRAPPED if name.startswith(outer)), name)


def spellings(name: str) -> list[str]:
    """Every name that a config may give to a module of the text model: wrapped, or as transformers' module."""
    prefixes = (*_WRAPPED, ("model.", "backbone."))
    return [name, *(other + name.removeprefix(own) for other, own in prefixes if name.startswith(own))]


class Header(NamedTuple):
    shape: list[int]
    dtype: torch.dtype


class TensorSource(ABC):
    """Named tensors: a checkpoint's, or random stand-ins, which make up whatever is read and list nothing."""

    @abstractmethod
    def __contains__(self, name: str) -> bool: ...

    @abstractmethod
    def __iter__(self) -> Iterator[str]: ...

    @abstractmethod
    def header(self, name: str) -> Header: ...

    @abstractmethod
    def read(
        self,
        name: str,
        *dimensions: Slice | int,
        dtypes: Collection[torch.dtype] = FLOATS,
        mean: float = 0.0,
        std: float = 0.02,
    ) -> Tensor:
        """A slice of a tensor, whose whole shape and dtype are checked first. `mean` and `std` shape a stand-in."""

    def is_plain(self, name: str) -> bool:
        """Whether it has that tensor unquantised."""
        return name in self and self.header(name).dtype in FLOATS

    def holds(self, name: str) -> bool:
        """Whether it has that matrix, plain or in any encoding."""
        return any(
            key in self for key in (name, f"{name}_blocks", f"{name}_packed", name.removesuffix("weight") + "qweight")
        )
