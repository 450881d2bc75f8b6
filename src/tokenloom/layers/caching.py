"""Layers that keep something from step to step. They declare it, and the engine gives them the storage."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tokenloom.core.errors import ModelError
from tokenloom.kernels.batch import Batch
from tokenloom.kernels.cache import PagedCache, StateCache
from tokenloom.layers.base import Layer


class CachingLayer(Layer):
    declared_cache: PagedCache | StateCache
    cache: Tensor  # for a PagedCache
    states: Sequence[Tensor]  # for a StateCache, one for each of its parts
    cache_group: int  # which of a batch's rows index that storage
    mixed_shape: tuple[int, ...]  # of one token's result

    def mix(self, batch: Batch, *projected: Tensor) -> Tensor:
        """[tokens, *mixed_shape]: the part of the layer in which tokens meet each other and the cache.

        Its launches depend on the prompts' lengths, so it is what a graph of a step with prompts leaves out.
        """
        if batch.gap is None:
            outputs = self._mix(batch, *projected)
            return outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        out = projected[0].new_zeros(len(projected[0]), *self.mixed_shape)
        batch.gap(self._mix_unpadded, (out, *projected))
        return out

    def _mix_unpadded(self, batch: Batch, out: Tensor, *projected: Tensor) -> None:
        tokens = batch.token_ids.shape[0]
        out[:tokens] = self.mix(batch, *(x[:tokens] for x in projected))

    def _mix(self, batch: Batch, *projected: Tensor) -> list[Tensor]:
        """The results of the rows that decode, then of the prompts' chunks; either may be missing."""
        raise NotImplementedError


def require_positive_sizes(shape: object, layer: str) -> None:
    for name, size in vars(shape).items():
        if type(size) is int and size < 1:
            raise ModelError(f"The config's {layer} is not valid: {name} is {size}.")
