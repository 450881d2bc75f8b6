"""Where the layers' declared caches lie: one pool of equal pages, and one of recurrent states. It needs no tensors."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence

from tokenloom.core.errors import ModelError
from tokenloom.kernels.cache import PagedCache, StateCache
from tokenloom.scheduler.paging import Paging

_TOKENS_PER_SNAPSHOT_AND_DRAFT = 32  # no step accepts drafts across a snapshot point, so those must be far apart


class KVLayout:
    """Layers with the same window form cache groups of equally many layers.

    The n-th layers of all groups share one plane of storage, so a page is the same bytes whichever group takes it, and
    one budget serves all.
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
        by_window = defaultdict(list)
        for layer, cache in self.paged.items():
            by_window[cache.window].append(layer)
        planes = min(map(len, by_window.values()))
        self.groups = [
            layers[first : first + planes] for layers in by_window.values() for first in range(0, len(layers), planes)
        ]
        self.plane_bytes = [self.paged[layer].token_bytes for layer in self.groups[0]]
        for members in self.groups:
            if [self.paged[layer].token_bytes for layer in members] != self.plane_bytes[: len(members)]:
                raise ModelError("Where some layers have a window, all must cache equally many bytes a token.")
        self.page_bytes = page_size * sum(self.plane_bytes)
        self.state_bytes = sum(cache.state_bytes for cache in self.stateful.values())
        interval = page_size * max(1, -(-num_speculative_tokens * _TOKENS_PER_SNAPSHOT_AND_DRAFT // page_size))
        windows = [self.paged[members[0]].window for members in self.groups]
        self.paging = Paging(page_size, windows, interval if self.stateful else None, lookahead)

    def longest_context(self, pages: int, longest_step: int, limit: int) -> int:
        """The most tokens, up to `limit`, that one request can reach in a pool of that size."""
        lengths = range(1, limit + 1)
        return bisect_right(lengths, pages, key=lambda tokens: self.paging.most_held(tokens, longest_step))
