"""Lays the layers' declared caches out in one pool of equal pages."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence

import torch

from tokenloom.core.cache import NULL_PAGE, PagedCache
from tokenloom.engine.sequence import Paging
from tokenloom.layers.caching import CachingLayer


class CacheLayout:
    """Layers with the same window form cache groups of equally many layers. The n-th layers of all groups share one
    plane of storage, so a page is the same bytes whichever group takes it, and one budget serves all."""

    def __init__(self, declared: Sequence[PagedCache], page_size: int) -> None:
        by_kind = defaultdict(list)
        for layer, cache in enumerate(declared):
            by_kind[cache].append(layer)
        self._planes = min(map(len, by_kind.values()))
        self._groups = [
            layers[first : first + self._planes]
            for layers in by_kind.values()
            for first in range(0, len(layers), self._planes)
        ]
        self._token_bytes = max(cache.token_bytes for cache in declared)
        assert all(cache.token_bytes == self._token_bytes for cache in declared), "layers differ in bytes a token"
        self.paging = Paging(page_size, [declared[layers[0]].window for layers in self._groups])
        self.page_bytes = self._planes * page_size * self._token_bytes

    def allocate(self, layers: Sequence[CachingLayer], pages: int, device: torch.device) -> None:
        """Give the layers storage for that many pages, and the null page."""
        size = self.paging.page_size
        storage = torch.empty(self._planes, (pages + 1) * size, self._token_bytes, dtype=torch.uint8, device=device)
        storage[:, NULL_PAGE * size : (NULL_PAGE + 1) * size] = 0
        for group, members in enumerate(self._groups):
            for plane, layer in zip(storage, (layers[index] for index in members), strict=False):
                declared = layer.declared_cache
                layer.cache = plane.view(declared.dtype).view(-1, *declared.token_shape)
                layer.cache_group = group

    def longest_context(self, pages: int, longest_step: int, limit: int) -> int:
        """The most tokens, up to `limit`, that one request can reach in a pool of that size."""
        lengths = range(1, limit + 1)
        return bisect_right(lengths, pages, key=lambda tokens: self.paging.most_held(tokens, longest_step))
