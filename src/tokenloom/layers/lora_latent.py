"""LoRA for latent attention's kv_b_proj, whose result is never cached, and in the absorbed form never computed.

That form multiplies queries by the keys' half of the matrix, and attended latents by the values' half. An adapter adds
a term to each of the two products. The factors of all slots lie side by side, and a row keeps the ranks of its own.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from tokenloom.core.slices import Slice
from tokenloom.kernels.ops.head_linear import HEAD_LINEAR, HeadLinearCase
from tokenloom.layers.base import Site
from tokenloom.layers.lora import AdapterSlots, Factors, padded_rank, take_factors


class LatentLora:
    def __init__(
        self, site: Site, slots: AdapterSlots, name: str, heads: Slice, key_size: int, value_size: int, latent_size: int
    ) -> None:
        self._slots, self._name, self._rank = slots, name, padded_rank(slots.rank)
        self._rows = heads.times(key_size + value_size)
        depth = slots.count * self._rank
        self._a = torch.zeros(depth, latent_size, dtype=site.dtype, device=site.device)
        self._b = self._a.new_zeros(len(heads), key_size + value_size, depth)
        self._changing: set[int] = set()  # the slots whose adapters change this matrix
        a = self._a.expand(len(heads), -1, -1)
        self._for_queries, self._for_values = (self._b[:, :key_size], a), (a.mT, self._b[:, key_size:].mT)
        self._kernels = {
            weight.shape: site.kernels.bind(
                HEAD_LINEAR,
                HeadLinearCase(heads=len(heads), inputs=weight.shape[1], outputs=weight.shape[2], dtype=site.dtype),
            )
            for weight in (*self._for_queries, *self._for_values)
        }

    @property
    def device_tensors(self) -> list[Tensor]:
        return [self._a, self._b]

    def changes(self, request_slot: int) -> bool:
        """Whether that request's prompt must take the absorbed form."""
        return self._slots.of_requests_on_host[request_slot] in self._changing

    def add_to_queries(self, q: Tensor, absorbed: Tensor, request_slots: Tensor) -> None:
        absorbed.add_(self._term(q, *self._for_queries, request_slots))

    def add_to_values(self, attended: Tensor, values: Tensor, request_slots: Tensor) -> None:
        values.add_(self._term(attended, *self._for_values, request_slots))

    def cut(self, adapter: dict[str, Factors]) -> list[Tensor]:
        factors = take_factors(adapter, [self._name], [self._rows.total, self._a.shape[1]], self._slots.rank)
        if factors is None:
            return []
        b = factors.b[self._rows.index].unflatten(0, self._b.shape[:2])
        return [factor.to(self._a.dtype, copy=True) for factor in (factors.a, b)]

    def fill(self, slot: int, slices: Sequence[Tensor]) -> None:
        own = slice((slot - 1) * self._rank, slot * self._rank)
        own_a, own_b = self._a[own].zero_(), self._b[..., own].zero_()
        self._changing.discard(slot)
        if slices:
            a, b = slices
            own_a[: len(a)].copy_(a, non_blocking=True)
            own_b[..., : len(a)].copy_(b, non_blocking=True)
            self._changing.add(slot)

    def _term(self, x: Tensor, first: Tensor, second: Tensor, request_slots: Tensor) -> Tensor:
        tokens, heads, _ = x.shape
        is_other = self._slots.others_than(self._slots.of_requests.index_select(0, request_slots))
        shrunk = self._kernels[first.shape][tokens](x, first)
        shrunk.view(tokens, heads, self._slots.count, self._rank).masked_fill_(is_other, 0)
        return self._kernels[second.shape][tokens](shrunk, second)
