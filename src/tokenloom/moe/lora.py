"""LoRA for experts. Each expert keeps the factors of all slots side by side, so that they are two more grouped products
on the experts' own kernels. Between the two, a pair keeps only the ranks of its token's adapter."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tokenloom.kernels.matrix import Matrix
from tokenloom.kernels.ops.activation import ACTIVATE, ActivationCase
from tokenloom.kernels.ops.experts import GROUPED_LINEAR, Experts, GroupedCase
from tokenloom.layers.base import Site
from tokenloom.layers.lora import AdapterSlots
from tokenloom.moe.bank import Bank
from tokenloom.moe.pipeline import Pipeline, Prepared, Routed

_LEAST_RANK = 16  # the matrix instructions' depth


class StackLora:
    """The factors of one of a bank's two stacks."""

    def __init__(self, site: Site, slots: AdapterSlots, product: GroupedCase, rank: int) -> None:
        # A power of two, so that products cut their depth alike in every slot, and its number changes no bit.
        self.rank, self._count = max(_LEAST_RANK, 1 << (rank - 1).bit_length()), slots.count
        depth = slots.count * self.rank
        self.a = torch.zeros(product.experts, depth, product.columns, dtype=site.dtype, device=site.device)
        self.b = self.a.new_zeros(product.experts, product.rows, depth)
        plain = replace(product, format=None, quantized_inputs=False, bias=False, gate=None)
        self._shrink = site.kernels.bind(GROUPED_LINEAR, replace(plain, rows=depth))
        self._expand = site.kernels.bind(GROUPED_LINEAR, replace(plain, columns=depth))

    def term(self, x: Tensor, is_other: Tensor, order: Tensor, counts: Tensor) -> Tensor:
        """[pairs, rows]. `is_other` is from `AdapterSlots.others_than`."""
        tokens = len(is_other)
        shrunk = self._shrink[tokens](Matrix(x), Matrix(self.a), None, order, counts, x.dtype)
        shrunk.view(tokens, -1, self._count, self.rank).masked_fill_(is_other, 0)
        return self._expand[tokens](Matrix(shrunk), Matrix(self.b), None, order, counts, x.dtype)

    def fill(self, slot: int, a: Tensor, b: Tensor) -> None:
        first, rank = (slot - 1) * self.rank, a.shape[1]
        for whole, given in ((self.a, a), (self.b.mT, b.mT)):
            whole[:, first : first + rank].copy_(given, non_blocking=True)
            whole[:, first + rank : first + self.rank].zero_()


@dataclass(frozen=True)
class _Tokens(Prepared):
    """Adapters take the tokens as they were before they were quantised."""

    plain: Tensor


class AdaptedPipeline(Pipeline):
    """A bank's pipeline with adapters, under static dispatch. The gate runs apart, after their term."""

    def __init__(self, site: Site, slots: AdapterSlots, bank: Bank) -> None:
        case = bank.pipeline.case
        super().__init__(site.kernels, case, bank.quantizes_activations)
        self._slots = slots
        up, down = case.products()
        # The gate and the up projection may each have the highest rank.
        self.stacks = (
            StackLora(site, slots, up, case.gate.halves * slots.rank),
            StackLora(site, slots, down, slots.rank),
        )
        self._ungated = {
            quantized: site.kernels.bind(GROUPED_LINEAR, replace(case.products(quantized)[0], gate=None))
            for quantized in self._products
        }
        self._gate = site.kernels.bind(ACTIVATE, ActivationCase(width=case.width, gate=case.gate, dtype=case.dtype))

    def prepare(self, x: Tensor, quantize_activations: bool = False) -> Prepared:
        return _Tokens(super().prepare(x, quantize_activations).rows, x)

    def run(
        self,
        tokens: Prepared,
        routes: Routed,
        experts: Experts,
        residual: Tensor | None = None,
        tally: Tensor | None = None,
    ) -> Tensor:
        assert isinstance(tokens, _Tokens)
        case, count, is_quantized = self.case, routes.ids.shape[0], tokens.rows.format is not None
        if not count * case.experts * case.width:
            return super().run(tokens, routes, experts, residual, tally)
        is_other = self._slots.others_than(self._slots.of_rows[:count])
        groups = self._sort[count](routes.ids, case.experts, tally)
        up = self._ungated[is_quantized][count](tokens.rows, experts.up, experts.up_bias, *groups, case.dtype)
        hidden = self._gate[count](up.add_(self.stacks[0].term(tokens.plain, is_other, *groups)), experts.gate)
        inputs = super().prepare(hidden, is_quantized).rows
        down = self._products[is_quantized][1][count](inputs, experts.down, experts.down_bias, *groups, case.dtype)
        down.add_(self.stacks[1].term(hidden, is_other, *groups))
        return self._combine[count](down, routes.weights, routes.ids, case.experts, residual)
