"""Where the layers' declared caches lie: one pool of equal pages, and one of recurrent states. It needs no tensors."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tokenloom.core.errors import ModelError
from tokenloom.kernels.cache import PagedCache, StateCache
from tokenloom.scheduler.paging import Paging

_TOKENS_PER_SNAPSHOT_AND_DRAFT = 32  # no step accepts drafts across a snapshot point, so those must be far apart
_TYPICAL_CONTEXT = 8192  # at which the waste of groups with a window is weighed against that of the others
_GROUP_COST = 0.01  # each group has a block table to keep, which is priced as this share of the cache


class CacheGroup(NamedTuple):
    """Layers that share a block table. They lie side by side in a page, `layers_per_plane` in each plane."""

    window: int | None
    layers: list[int]
    layers_per_plane: int = 1


class KVLayout:
    """Packs layers into cache groups, by bytes.

    Storage is a few planes, and a page is the same stretch of each. So a page is the same bytes whichever group takes
    it, and one budget serves all. Layers that all have one window are one group, with a plane each.
    """

    def __init__(
        self,
        declared: Sequence[PagedCache | StateCache],
        page_size: int,
        num_speculative_tokens: int = 0,
        lookahead: int = 0,
    ) -> None:
        self.paged = {layer: cache for layer, cache in enumerate(declared) if isinstance(cache, PagedCache)}
        self.stateful = {layer: cache for layer, cache in enumerate(declared) if isinstance(cache, StateCache)}
        if not self.paged:
            raise ModelError("A model needs at least one attention layer that caches its tokens.")
        self.plane_bytes, self.groups = _pack(self.paged)  # each plane's bytes for a token
        self.page_bytes = page_size * sum(self.plane_bytes)
        self.state_bytes = sum(cache.state_bytes for cache in self.stateful.values())
        interval = page_size * max(1, -(-num_speculative_tokens * _TOKENS_PER_SNAPSHOT_AND_DRAFT // page_size))
        windows = [group.window for group in self.groups]
        self.paging = Paging(page_size, windows, interval if self.stateful else None, lookahead)

    def longest_context(self, pages: int, longest_step: int, limit: int) -> int:
        """The most tokens, up to `limit`, that one request can reach in a pool of that size."""
        lengths = range(1, limit + 1)
        return bisect_right(lengths, pages, key=lambda tokens: self.paging.most_held(tokens, longest_step))


def _pack(paged: Mapping[int, PagedCache]) -> tuple[list[int], list[CacheGroup]]:
    """The planes and the groups that waste the least."""
    windows = {cache.window for cache in paged.values()}
    if len(windows) == 1:
        return [cache.token_bytes for cache in paged.values()], [CacheGroup(windows.pop(), list(paged))]
    alike = defaultdict(list)
    for layer, cache in paged.items():
        alike[cache.window, cache.token_bytes].append(layer)
    plane_bytes = math.lcm(*(token_bytes for _, token_bytes in alike))

    def groups_in(planes: int) -> list[CacheGroup]:
        groups = []
        for (window, token_bytes), layers in alike.items():
            per_plane = plane_bytes // token_bytes
            starts = range(0, len(layers), planes * per_plane)
            groups += [CacheGroup(window, layers[at : at + planes * per_plane], per_plane) for at in starts]
        return groups

    def cost(planes: int) -> float:
        held = [min(group.window or _TYPICAL_CONTEXT, _TYPICAL_CONTEXT) for group in groups_in(planes)]
        return planes * sum(held) * (1 + _GROUP_COST * len(held))

    planes = min(range(1, len(paged) + 1), key=cost)
    return [plane_bytes] * planes, groups_in(planes)
