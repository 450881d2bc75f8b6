"""Layers whose recurrent state advances over runs of tokens, in the same way for prefill, decoding and drafts."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tokenloom.kernels.batch import Batch, DecodeMetadata
from tokenloom.kernels.cache import StateCache
from tokenloom.kernels.ops.mamba import Runs, earlier_rows
from tokenloom.layers.caching import CachingLayer, phases_of


class RecurrentLayer(CachingLayer):
    """A subclass declares a `StateCache`, and says in `_advance` what runs of tokens do with it."""

    def _attend(self, batch: Batch, *projected: Tensor) -> list[Tensor]:
        outputs = []
        for rows, groups in phases_of(batch):
            metadata, own = groups[self.cache_group], [x[rows] for x in projected]
            if isinstance(metadata, DecodeMetadata):
                runs = Runs(metadata.state_indices, keeps=metadata.query_len == 1)
                if not runs.keeps:
                    metadata.derived[self] = own
            else:
                runs = Runs(metadata.state_indices, True, metadata.bounds, [span.length for span in metadata.spans])
            outputs.append(self._advance(runs, *own))
        return outputs

    def commit_state(self, batch: Batch, num_accepted: Tensor) -> None:
        metadata = batch.decode[self.cache_group]
        self._advance(Runs(metadata.state_indices, keeps=True, counts=num_accepted), *metadata.derived[self])

    def _advance(self, runs: Runs, *projected: Tensor) -> Tensor:
        raise NotImplementedError


class History(RecurrentLayer):
    """Gives each row the rows at some distances before it, [tokens, distances, width]; zeros before position 0."""

    def __init__(self, width: int, dtype: torch.dtype, distances: Sequence[int]) -> None:
        super().__init__()
        self._distances = distances
        self.declared_cache = StateCache((((max(distances), width), dtype),))
        self.attn_output_shape = (len(distances), width)

    def _advance(self, runs: Runs, *projected: Tensor) -> Tensor:
        return earlier_rows(projected[0], self.states[0], runs, self._distances)
