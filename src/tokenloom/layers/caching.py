"""Layers that keep something from step to step. They declare it, and the runner's `KVStore` gives them the storage."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from tokenloom.core.errors import ModelError
from tokenloom.kernels.batch import Batch, DecodeMetadata, PrefillMetadata
from tokenloom.kernels.cache import PagedCache, StateCache
from tokenloom.layers.base import Layer


class CachingLayer(Layer):
    """Attention in the wide sense: a layer in which a token meets those before it, through a KV cache or a state."""

    declared_cache: PagedCache | StateCache
    cache: Tensor  # for a PagedCache
    states: Sequence[Tensor]  # for a StateCache, one for each of its parts
    cache_group: int  # which of a batch's metadata indexes that storage
    attn_output_shape: tuple[int, ...]  # of one token

    def attend(self, batch: Batch, *projected: Tensor) -> Tensor:
        """[tokens, *attn_output_shape]: the part of the layer that reads and writes the cache.

        Its launches depend on the prompts' lengths, so it is where piecewise graphs are split.
        """
        if batch.split_point is None:
            outputs = self._attend(batch, *projected)
            return outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        attn_output = projected[0].new_zeros(len(projected[0]), *self.attn_output_shape)
        batch.split_point(self._attend_unpadded, (attn_output, *projected))
        return attn_output

    def commit_state(self, batch: Batch, num_accepted: Tensor) -> None:
        """For a StateCache. A step with drafts leaves the states alone; this advances each over its accepted tokens.

        `num_accepted` is [requests] int32, from 1 on. What the layer needs for it, it has left in `derived` of its
        decode metadata.
        """
        raise NotImplementedError

    def _attend_unpadded(self, batch: Batch, attn_output: Tensor, *projected: Tensor) -> None:
        if tokens := batch.token_ids.shape[0]:  # an idle data-parallel group has none
            attn_output[:tokens] = self.attend(batch, *(x[:tokens] for x in projected))

    def _attend(self, batch: Batch, *projected: Tensor) -> list[Tensor]:
        """The results of the tokens that decode, then of the prefill chunks; either may be missing."""
        raise NotImplementedError


def phases_of(batch: Batch) -> Iterator[tuple[slice, Sequence[DecodeMetadata] | Sequence[PrefillMetadata]]]:
    """The rows that decode, then those of the prefill chunks, each with every cache group's metadata."""
    if batch.decode:
        yield slice(len(batch.decode[0].positions)), batch.decode
    if batch.prefill:
        yield slice(-len(batch.prefill[0].positions), None), batch.prefill


def require_positive_sizes(shape: object, layer: str) -> None:
    for name, size in vars(shape).items():
        if type(size) is int and size < 1:
            raise ModelError(f"The config's {layer} is not valid: {name} is {size}.")
