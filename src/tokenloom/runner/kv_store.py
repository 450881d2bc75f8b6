"""The KV cache's tensors."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from tokenloom.core.pages import NULL_PAGE
from tokenloom.kernels.batch import Batch
from tokenloom.layers.caching import CachingLayer
from tokenloom.runner.kv_layout import KVLayout


class KVStore:
    """Owns the pages and the recurrent states, and gives each layer its view of them."""

    def __init__(self, layers: Sequence[CachingLayer], layout: KVLayout, device: torch.device) -> None:
        """It starts with only the null page and the null state, which is all that warm-up needs."""
        self.layout = layout
        self._layers = layers
        self._device = device
        # Each [planes, pages, bytes]. Planes of one size lie together, so that one kernel gathers a page from all.
        self.page_parts: list[Tensor] = []
        self.state_parts: list[Tensor] = []  # likewise, all layers' parts of the states
        self.allocate(0, 0)

    def allocate(self, pages: int, states: int) -> None:
        """Replaces the storage by that many pages and states, and the null one of each. Do it before graph capture."""
        self.num_pages, self.num_states = pages, states
        layout, size, device = self.layout, self.layout.paging.page_size, self._device
        stacks = {
            token_bytes: torch.empty(count, pages + 1, size * token_bytes, dtype=torch.uint8, device=device)
            for token_bytes, count in Counter(layout.plane_bytes).items()
        }
        self.page_parts = list(stacks.values())
        unused = {token_bytes: iter(stack) for token_bytes, stack in stacks.items()}
        planes = [next(unused[token_bytes]) for token_bytes in layout.plane_bytes]
        for plane in planes:
            plane[NULL_PAGE] = 0
        for number, group in enumerate(layout.groups):
            for at, index in enumerate(group.layers):
                declared, layer = layout.paged[index], self._layers[index]
                number_of_plane, place = divmod(at, group.layers_per_plane)
                # Its part of page p begins at row p * layers_per_plane * size, which the block table accounts for.
                rows = planes[number_of_plane].view(declared.dtype).view(-1, *declared.token_shape)
                layer.cache = rows[place * size :]
                layer.cache_group = number
        for index, cache in layout.stateful.items():
            layer = self._layers[index]
            layer.states = [torch.empty(states + 1, *shape, dtype=dtype, device=device) for shape, dtype in cache.parts]
            layer.cache_group = len(layout.groups)
        parts = [part for index in layout.stateful for part in self._layers[index].states]
        self.state_parts = [part.view(1, len(part), -1).view(torch.uint8) for part in parts if part.numel()]

    def commit_states(self, batch: Batch, num_accepted: Tensor) -> None:
        """After a step with drafts: advances each request's recurrent states over its accepted tokens."""
        for index in self.layout.stateful:
            self._layers[index].commit_state(batch, num_accepted)
