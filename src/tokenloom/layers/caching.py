"""Layers that keep something from step to step. They declare it, and the engine gives them the storage."""

from collections.abc import Sequence

from torch import Tensor

from tokenloom.core.cache import PagedCache, StateCache
from tokenloom.core.errors import ModelError
from tokenloom.layers.base import Layer


class CachingLayer(Layer):
    declared_cache: PagedCache | StateCache
    cache: Tensor  # for a PagedCache
    states: Sequence[Tensor]  # for a StateCache, one for each of its parts
    cache_group: int  # which of a batch's rows index that storage


def require_positive_sizes(shape: object, layer: str) -> None:
    for name, size in vars(shape).items():
        if type(size) is int and size < 1:
            raise ModelError(f"The config's {layer} is not valid: {name} is {size}.")
