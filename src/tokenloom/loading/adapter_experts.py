"""The layouts in which adapters store the factors of a mixture of experts, and a rank's slices of them."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from tokenloom.core.errors import ModelError
from tokenloom.core.slices import Slice
from tokenloom.layers.base import Site
from tokenloom.layers.lora import AdapterSlots, Factors, LinearLora, Part, take_factors
from tokenloom.moe.bank import Bank
from tokenloom.moe.layer import MoE
from tokenloom.moe.lora import AdaptedPipeline, StackLora
from tokenloom.moe.shape import Names

# One expert's factors: those of its first stack, whose ranks lie side by side, and of its second.
_Expert = tuple[list[Factors], list[Factors]]


def _blocks(layer: MoE, name: str) -> list[str]:
    """The block's name in transformers' model, and in the family's checkpoints."""
    block = layer.shape.names.block
    return [name] if block is None else [name, f"{name.rpartition('.')[0]}.{block}".rstrip(".")]


def router_parts(layer: MoE, name: str) -> list[Part]:
    names, routing = layer.shape.names, layer.shape.routing
    routers = [f"{block}.{router}" for block in _blocks(layer, name) for router in (names.router, "gate", "router")]
    shared_gates = [f"{block}.{names.shared_gate}" for block in _blocks(layer, name)]
    parts = [Part(routers, [Slice.whole(routing.experts)])]
    return [*parts, Part(shared_gates, [Slice.whole(1)])] if routing.shared_gate else parts


def adapt_router(site: Site, slots: AdapterSlots, layer: MoE, name: str) -> LinearLora:
    layer.router_lora = LinearLora(site, slots, router_parts(layer, name), Slice.whole(layer.router.shape[1]))
    return layer.router_lora


def expert_modules(layer: MoE, name: str) -> list[str]:
    """The modules that hold its experts, and the matrices in them, by the names that they may have."""
    names = layer.shape.names
    matrices = [f"experts.{part}" for part in ("gate_up_proj", *Names.one_by_one, *names.one_by_one)]
    modules = ["experts", *matrices, *((names.shared, Names.shared) if layer.shape.shared_width else ())]
    return [f"{block}.{module}" for block in _blocks(layer, name) for module in modules]


class ExpertsLora:
    """The adapters of an MoE layer's routed and shared experts. They come one by one, or stacked as in transformers."""

    def __init__(self, site: Site, slots: AdapterSlots, layer: MoE, name: str) -> None:
        self._shape, self._rank, self._dtype = layer.shape, slots.rank, site.dtype
        self._blocks = _blocks(layer, name)
        self._banks = list(filter(None, (layer.bank, layer.shared_bank)))
        self._stacks: list[StackLora] = []
        for bank in self._banks:
            bank.pipeline = pipeline = AdaptedPipeline(site, slots, bank)
            self._stacks += pipeline.stacks

    @property
    def device_tensors(self) -> list[Tensor]:
        return [tensor for stack in self._stacks for tensor in (stack.a, stack.b)]

    def cut(self, adapter: dict[str, Factors]) -> list[Tensor]:
        shape, names = self._shape, self._shape.names
        routed = [
            self._take_mlp(adapter, [f"experts.{expert}"], shape.width) for expert in range(shape.routing.experts)
        ]
        for stack, stacked in enumerate(self._take_stacks(adapter)):
            if stacked is None:
                continue
            if any(own[stack] for own in routed):
                raise ModelError(f"it has the experts of {self._blocks[0]} both one by one and stacked.")
            for expert, own in enumerate(routed):
                own[stack].append(Factors(stacked.a[expert], stacked.b[expert]))
        shared = self._take_mlp(adapter, [names.shared, Names.shared] if shape.shared_width else [], shape.shared_width)
        if not any(any(expert) for expert in (*routed, shared)):
            return []
        return [tensor for bank in self._banks for tensor in self._cut_bank(bank, routed, shared)]

    def fill(self, slot: int, slices: Sequence[Tensor]) -> None:
        for at, stack in enumerate(self._stacks):
            stack.fill(slot, *(slices[2 * at : 2 * at + 2] or (stack.a[:, :0], stack.b[..., :0])))

    def _take_mlp(self, adapter: dict[str, Factors], modules: list[str], width: int) -> _Expert:
        """The gate's and the up projection's B each get rows of zeros where the other's are."""
        hidden, halves = self._shape.hidden_size, self._shape.gate.halves
        spellings = list(zip(self._shape.names.one_by_one, Names.one_by_one, strict=True))[2 - halves :]
        *ups, down = (
            take_factors(
                adapter,
                [f"{block}.{module}.{part}" for block in self._blocks for module in modules for part in parts],
                [width, hidden] if at < halves else [hidden, width],
                self._rank,
            )
            for at, parts in enumerate(spellings)
        )
        padded = [
            Factors(up.a, torch.nn.functional.pad(up.b, (0, 0, half * width, (halves - 1 - half) * width)))
            for half, up in enumerate(ups)
            if up is not None
        ]
        return padded, [] if down is None else [down]

    def _take_stacks(self, adapter: dict[str, Factors]) -> tuple[Factors | None, Factors | None]:
        shape, halves = self._shape, self._shape.gate.halves
        experts, hidden = shape.routing.experts, shape.hidden_size

        def take(parameters: list[str], outputs: int, inputs: int, rank: int) -> Factors | None:
            names = [f"{block}.experts.{parameter}" for block in self._blocks for parameter in parameters]
            for name in adapter.keys() & names:
                saved = adapter[name]
                if saved.shape == [experts, inputs, outputs] and (inputs != outputs or self._is_transposed(saved)):
                    adapter[name] = Factors(saved.b.mT, saved.a.mT)
            return take_factors(adapter, names, [experts, outputs, inputs], rank)

        up = take(["gate_up_proj", "up_proj"], halves * shape.width, hidden, halves * self._rank)
        if up is not None and shape.names.interleaved:
            up = Factors(up.a, torch.cat([up.b[:, ::2], up.b[:, 1::2]], 1))
        return up, take(["down_proj"], hidden, shape.width, self._rank)

    def _is_transposed(self, square: Factors) -> bool:
        """Before 0.19.1, PEFT took a stack's outputs for its inputs. Only gpt-oss's was right, and not in 0.19.0."""
        if self._shape.names.interleaved:
            return square.peft_version == (0, 19, 0)
        return square.peft_version < (0, 19, 1)

    def _cut_bank(self, bank: Bank, routed: list[_Expert], shared: _Expert) -> Iterator[Tensor]:
        """A and B of its first stack, then of its second. Shared experts are cut from one MLP, as its weights are."""
        shape, width, halves = self._shape, len(bank.channels), self._shape.gate.halves
        held = [(routed[expert], bank.channels) for expert in bank.routed.own]
        held += [(shared, bank.channels.shifted(at * shape.width, shape.shared_width)) for at in range(bank.shared)]
        for stack, (rows, columns) in enumerate([(halves * width, shape.hidden_size), (shape.hidden_size, width)]):
            rank = max((sum(factors.rank for factors in expert[stack]) for expert, _ in held), default=0)
            a = torch.zeros(len(held), rank, columns, dtype=self._dtype)
            b = a.new_zeros(len(held), rows, rank)
            for at, (expert, channels) in enumerate(held):
                if not expert[stack]:
                    continue
                own_a, own_b = torch.cat([f.a for f in expert[stack]]), torch.cat([f.b for f in expert[stack]], 1)
                if stack == 0:
                    a[at, : len(own_a)] = own_a
                    by_half = own_b.unflatten(0, (halves, -1))[:, channels.index]
                    b[at].unflatten(0, (halves, width))[:, : len(channels), : len(own_a)] = by_half
                else:
                    a[at, : len(own_a), : len(channels)], b[at, :, : len(own_a)] = own_a[:, channels.index], own_b
            yield from (a, b)
