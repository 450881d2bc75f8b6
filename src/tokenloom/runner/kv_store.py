"""Lays the layers' declared caches out: one pool of equal pages, and one of recurrent states."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence

import torch

from tokenloom.core.errors import ModelError
from tokenloom.core.pages import NULL_PAGE
from tokenloom.kernels.cache import PagedCache, StateCache
from tokenloom.layers.caching import CachingLayer
from tokenloom.scheduler.paging import Paging

_TOKENS_PER_CHECKPOINT_AND_DRAFT = 32  # no step keeps drafts across a checkpoint, so those must be far apart


class CacheLayout:
    """Layers with the same window form cache groups of equally many layers. The n-th layers of all groups share one
    plane of storage, so a page is the same bytes whichever group takes it, and one budget serves all."""

    def __init__(
        self, declared: Sequence[PagedCache | StateCache], page_size: int, drafts: int = 0, lookahead: int = 0
    ) -> None:
        self._paged = {layer: cache for layer, cache in enumerate(declared) if isinstance(cache, PagedCache)}
        self._stateful = {layer: cache for layer, cache in enumerate(declared) if isinstance(cache, StateCache)}
        if not self._paged:
            raise ModelError("A model needs at least one attention layer that caches its tokens.")
        by_window = defaultdict(list)
        for layer, cache in self._paged.items():
            by_window[cache.window].append(layer)
        planes = min(map(len, by_window.values()))
        self._groups = [
            layers[first : first + planes] for layers in by_window.values() for first in range(0, len(layers), planes)
        ]
        self._plane_bytes = [self._paged[layer].token_bytes for layer in self._groups[0]]
        for members in self._groups:
            if [self._paged[layer].token_bytes for layer in members] != self._plane_bytes[: len(members)]:
                raise ModelError("Where some layers have a window, all must cache equally many bytes a token.")
        self.page_bytes = page_size * sum(self._plane_bytes)
        self.state_bytes = sum(cache.state_bytes for cache in self._stateful.values())
        interval = page_size * max(1, -(-drafts * _TOKENS_PER_CHECKPOINT_AND_DRAFT // page_size))
        windows = [self._paged[members[0]].window for members in self._groups]
        self.paging = Paging(page_size, windows, interval if self._stateful else None, lookahead)

    def allocate(self, layers: Sequence[CachingLayer], pages: int, states: int, device: torch.device) -> None:
        """Give the layers storage for that many pages and states, and the null one of each."""
        size = self.paging.page_size
        planes = [torch.empty((pages + 1) * size, row, dtype=torch.uint8, device=device) for row in self._plane_bytes]
        for plane in planes:
            plane[NULL_PAGE * size : (NULL_PAGE + 1) * size] = 0
        for group, members in enumerate(self._groups):
            for plane, index in zip(planes, members, strict=False):
                declared = self._paged[index]
                layers[index].cache = plane.view(declared.dtype).view(-1, *declared.token_shape)
                layers[index].cache_group = group
        for index, cache in self._stateful.items():
            layers[index].states = [
                torch.empty(states + 1, *shape, dtype=of, device=device) for shape, of in cache.parts
            ]
            layers[index].cache_group = len(self._groups)

    def longest_context(self, pages: int, longest_step: int, limit: int) -> int:
        """The most tokens, up to `limit`, that one request can reach in a pool of that size."""
        lengths = range(1, limit + 1)
        return bisect_right(lengths, pages, key=lambda tokens: self.paging.most_held(tokens, longest_step))
