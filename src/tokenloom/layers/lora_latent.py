"""LoRA for latent attention's kv_b_proj, whose result is never cached, and in the absorbed form never computed.

That form multiplies queries by the keys' half of the matrix, and attended latents by the values' half. An adapter adds
a term to each of the two products. The terms of all slots are computed apart, and a row keeps its own.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from tokenloom.core.slices import Slice
from tokenloom.kernels.ops.head_linear import HEAD_LINEAR, HeadLinearCase
from tokenloom.layers.base import Site
from tokenloom.layers.lora import AdapterSlots, Factors, take_factors


class LatentLora:
    def __init__(
        self, site: Site, slots: AdapterSlots, name: str, heads: Slice, key_size: int, value_size: int, latent_size: int
    ) -> None:
        self._slots, self._name, self._rows = slots, name, heads.times(key_size + value_size)
        self._a = torch.zeros(slots.count, slots.rank, latent_size, dtype=site.dtype, device=site.device)
        self._b = self._a.new_zeros(len(heads), slots.count, slots.rank, key_size + value_size)
        self._changing: set[int] = set()  # the slots whose adapters change this matrix
        # Each is a shrink for all slots at once, then an expand in which the slots count as heads.
        keys, values = self._b.split([key_size, value_size], 3)
        self._for_queries = keys.flatten(1, 2).mT, self._a
        self._for_values = self._a.flatten(0, 1).T.expand(len(heads), -1, -1), values.flatten(0, 1)
        self._kernels = {
            weight.shape: site.kernels.bind(
                HEAD_LINEAR,
                HeadLinearCase(heads=len(weight), inputs=weight.shape[1], outputs=weight.shape[2], dtype=site.dtype),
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
        factors = take_factors(adapter, [self._name], [self._rows.total, self._a.shape[2]], self._slots.rank)
        if factors is None:
            return []
        b = factors.b[self._rows.index].unflatten(0, (len(self._b), self._b.shape[3])).mT
        return [factor.to(self._a.dtype, copy=True).contiguous() for factor in (factors.a, b)]

    def fill(self, slot: int, slices: Sequence[Tensor]) -> None:
        own_a, own_b = self._a[slot - 1].zero_(), self._b[:, slot - 1].zero_()
        self._changing.discard(slot)
        if slices:
            a, b = slices
            own_a[: len(a)].copy_(a, non_blocking=True)
            own_b[:, : len(a)].copy_(b, non_blocking=True)
            self._changing.add(slot)

    def _term(self, x: Tensor, shrink: Tensor, expand: Tensor, request_slots: Tensor) -> Tensor:
        is_other = self._slots.others_than(self._slots.of_requests.index_select(0, request_slots))
        shrunk = self._kernels[shrink.shape][len(x)](x, shrink).view(-1, *expand.shape[:2])
        terms = self._kernels[expand.shape][len(shrunk)](shrunk, expand)
        return terms.view(*x.shape[:2], self._slots.count, expand.shape[2]).masked_fill_(is_other, 0).sum(2)
