"""Room on the device for LoRA adapters, beside a linear layer or an embedding, and the terms that they add."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from tokenloom.core.errors import ModelError
from tokenloom.core.slices import Slice
from tokenloom.kernels.ops.activation import silu_and_mul
from tokenloom.kernels.ops.lora import LORA, LoraCase
from tokenloom.layers.base import Site


class AdapterSlots:
    """What all adapted layers of a model share. A slot holds one adapter; slot 0 is the base model."""

    def __init__(self, count: int, rank: int, requests: int, rows: int, device: torch.device) -> None:
        self.count = count
        self.rank = rank  # the highest
        # The runner writes these: the slot of each request's adapter, and of each row of the pass under way.
        self.of_requests_on_host = [0] * requests
        self.of_requests = torch.zeros(requests, dtype=torch.int32, device=device)
        self.of_rows = self.of_requests.new_zeros(rows)
        self._numbers = torch.arange(1, 1 + count, dtype=torch.int32, device=device)

    def others_than(self, own: Tensor) -> Tensor:
        """[rows, 1, count, 1]: marks the slots that are not a row's own."""
        return (own[:, None] != self._numbers)[:, None, :, None]


class Factors(NamedTuple):
    """One module's change to its weight, b @ a, uncut and on the host. A stack of experts has a leading dimension."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank], with the adapter's scale in it
    peft_version: tuple[int, ...] = ()  # of a stack: the one that saved it, which decides its orientation

    @property
    def rank(self) -> int:
        return self.a.shape[-2]

    @property
    def shape(self) -> list[int]:
        return [*self.b.shape[:-1], self.a.shape[-1]]

    def check(self, name: str, shape: list[int], highest_rank: int) -> None:
        if self.shape != shape:
            raise ModelError(f"it is for another model: its {name} is {self.shape}, and this model's is {shape}.")
        if self.rank > highest_rank:
            raise ModelError(
                f"its {name} has rank {self.rank}, and at most {highest_rank} fits. Raise --max-lora-rank."
            )


class LoraTarget(Protocol):
    """A layer that has room for adapters."""

    @property
    def device_tensors(self) -> list[Tensor]:
        """Its slots. Filled with zeros, they are all empty."""

    def cut(self, adapter: dict[str, Factors]) -> list[Tensor]:
        """Takes its own modules out of `adapter`, and gives this rank's slices of them, or none, on the host."""

    def fill(self, slot: int, slices: Sequence[Tensor]) -> None:
        """Copies what `cut` gave into a slot."""


class Part(NamedTuple):
    """One of the matrices that a layer stacks."""

    names: Sequence[str]  # that an adapter may know it by
    rows: Sequence[Slice]


def take_factors(adapter: dict[str, Factors], names: Sequence[str], shape: list[int], rank: int) -> Factors | None:
    """Removes a module from the adapter, if it is there under one of these names."""
    for name in names:
        if name in adapter:
            adapter[name].check(name, shape, rank)
            return adapter.pop(name)
    return None


class LinearLora:
    """A and B are cut as the layer's inputs and outputs are. Where the inputs are cut, the term is a partial sum."""

    def __init__(
        self, site: Site, slots: AdapterSlots, parts: Sequence[Part], inputs: Slice, gated: bool = False
    ) -> None:
        self._slots, self._parts, self._inputs, self._gated = slots, parts, inputs, gated
        widths = tuple(sum(map(len, part.rows)) for part in parts)
        self._edges = tuple(accumulate(widths, initial=0))
        self._a = torch.zeros(slots.count, len(parts), slots.rank, len(inputs), dtype=site.dtype, device=site.device)
        self._b = self._a.new_zeros(slots.count, slots.rank, sum(widths))
        self._ranks = self._a.new_zeros(1 + slots.count, len(parts), dtype=torch.int32)
        case = LoraCase(
            adapters=slots.count, rank=slots.rank, parts=widths, columns=len(inputs), gated=gated, dtype=site.dtype
        )
        self._kernel = site.kernels.bind(LORA, case)

    @property
    def device_tensors(self) -> list[Tensor]:
        return [self._a, self._b, self._ranks]

    def add(self, x: Tensor, y: Tensor, multiplier: float = 1.0) -> Tensor:
        """Adds each row's term to y, the layer's product with x. If the layer is gated, it returns the gated sum."""
        tokens = x.shape[0]
        if not x.numel() or not y.numel():
            return silu_and_mul(y) if self._gated else y
        weights, slots = (self._a, self._b, self._ranks), self._slots.of_rows[:tokens]
        return self._kernel[tokens](x, *weights, slots, self._edges, y, multiplier, self._gated)

    def cut(self, adapter: dict[str, Factors]) -> list[Tensor]:
        found = [
            take_factors(adapter, part.names, [part.rows[0].total, self._inputs.total], self._slots.rank)
            for part in self._parts
        ]
        ranks = [0 if factors is None else factors.rank for factors in found]
        if not any(ranks):
            return []
        a = torch.zeros(len(found), max(ranks), len(self._inputs), dtype=self._a.dtype)
        b = a.new_zeros(max(ranks), self._edges[-1])
        for at, (part, factors, (start, end)) in enumerate(zip(self._parts, found, pairwise(self._edges), strict=True)):
            if factors is not None:
                a[at, : factors.rank] = factors.a[:, self._inputs.index]
                b[: factors.rank, start:end] = torch.cat([factors.b[rows.index] for rows in part.rows]).T
        return [a, b, torch.tensor(ranks, dtype=torch.int32)]

    def fill(self, slot: int, slices: Sequence[Tensor]) -> None:
        if not slices:
            self._ranks[slot].zero_()
            return
        a, b, ranks = slices
        self._a[slot - 1, :, : len(b)].copy_(a, non_blocking=True)
        self._b[slot - 1, : len(b)].copy_(b, non_blocking=True)
        self._ranks[slot].copy_(ranks, non_blocking=True)


class EmbeddingLora:
    """An embedding's A is a table. A token's row of it goes through a `LinearLora` whose own A is the identity.

    The table is cut as the vocabulary is, and a rank adds nothing for the tokens that others hold.
    """

    def __init__(self, site: Site, slots: AdapterSlots, name: str, vocabulary: Slice, hidden_size: int) -> None:
        self._slots, self._name, self._vocabulary, self._hidden_size = slots, name, vocabulary, hidden_size
        # A last row of zeros stands for the tokens of other ranks.
        self._tables = torch.zeros(
            1 + slots.count, len(vocabulary) + 1, slots.rank, dtype=site.dtype, device=site.device
        )
        self._expand = LinearLora(site, slots, [Part([name], [Slice.whole(hidden_size)])], Slice.whole(slots.rank))

    @property
    def device_tensors(self) -> list[Tensor]:
        return [self._tables, *self._expand.device_tensors]

    def add(self, token_ids: Tensor, rows: Tensor) -> None:
        own = self._vocabulary.own
        if len(own) < self._vocabulary.total:
            token_ids = (token_ids - own.start).clamp_(-1, len(own))
        self._expand.add(self._tables[self._slots.of_rows[: len(token_ids)], token_ids], rows)

    def cut(self, adapter: dict[str, Factors]) -> list[Tensor]:
        rank = self._slots.rank
        factors = take_factors(adapter, [self._name], [self._hidden_size, self._vocabulary.total], rank)
        if factors is None:
            return []
        table = factors.a[:, self._vocabulary.index].T.to(self._tables.dtype, copy=True).contiguous()
        return [table, *self._expand.cut({self._name: Factors(torch.eye(factors.rank, rank), factors.b)})]

    def fill(self, slot: int, slices: Sequence[Tensor]) -> None:
        if slices:
            self._tables[slot, :-1, : slices[0].shape[1]].copy_(slices[0], non_blocking=True)
        self._expand.fill(slot, slices[1:])
