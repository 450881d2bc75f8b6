"""One rank's part of the pipeline: static dispatch, the experts, and the weighted sum. Nothing here waits for the
device or talks to another rank. A pair is one of a token's choices of expert."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from tokenloom.kernels.matrix import Matrix
from tokenloom.kernels.ops.activation import ACTIVATE, ActivationCase
from tokenloom.kernels.ops.experts import (
    COMBINE,
    GROUPED_GATE_UP,
    GROUPED_LINEAR,
    TOKEN_EXPERTS,
    CombineCase,
    Experts,
    ExpertsCase,
)
from tokenloom.kernels.ops.quantized import QUANTIZE_ROWS, QuantizeRowsCase
from tokenloom.kernels.ops.routing import SORT_BY_EXPERT, SortCase
from tokenloom.kernels.registry import TOKEN_BUCKETS, Registry


@dataclass(frozen=True)
class Prepared:
    """Tokens as flat rows; if they are quantised, each with its scales."""

    rows: Matrix


@dataclass(frozen=True)
class Routed:
    """Each token's experts and their weights."""

    weights: Tensor  # [tokens, choices] float32
    ids: Tensor  # [tokens, choices] int32; this rank computes those that are among its experts
    # Under dynamic dispatch, all of these tokens have an expert here. They load it as this many of all tokens would.
    chosen_from: int | None = None


class Pipeline:
    """The kernels for experts of one shape. `quantizes` says at which token counts the caller means to have `prepare`
    quantise the activations (W8A8)."""

    def __init__(self, kernels: Registry, case: ExpertsCase, quantizes: Callable[[int], bool]) -> None:
        dtype, may_quantize = case.dtype, any(map(quantizes, TOKEN_BUCKETS))
        self.case = case
        self._sort = kernels.bind(SORT_BY_EXPERT, SortCase(experts=case.experts, choices=case.choices, dtype=dtype))
        self._gate_up = self._activate = None
        if case.gate.halves == 1:
            self._activate = kernels.bind(ACTIVATE, ActivationCase(width=case.width, gate=case.gate, dtype=dtype))
        elif may_quantize:
            self._gate_up = kernels.bind(GROUPED_GATE_UP, case.products(quantized_inputs=True)[0], optional=True)
        self._products = {
            is_quantized: [kernels.bind(GROUPED_LINEAR, own, optional=True) for own in case.products(is_quantized)]
            for is_quantized in ([False, True] if may_quantize else [False])
        }
        for tokens in TOKEN_BUCKETS[1:]:
            for chosen in self._products[quantizes(tokens)]:
                chosen.use(tokens)
            if self._gate_up is not None and quantizes(tokens):
                self._gate_up.use(tokens)
        self._combine = kernels.bind(COMBINE, CombineCase(width=case.hidden_size, choices=case.choices, dtype=dtype))
        self._one_token = kernels.bind(TOKEN_EXPERTS, case)
        self._inputs_format = case.format.for_inputs if case.format and may_quantize else None
        if self._inputs_format is not None:
            self._quantize_rows = {
                width: kernels.bind(
                    QUANTIZE_ROWS, QuantizeRowsCase(width=width, format=self._inputs_format, dtype=dtype)
                )
                for width in (case.hidden_size, case.width)
            }

    def prepare(self, x: Tensor, quantize_activations: bool = False) -> Prepared:
        format = self._inputs_format
        if format is None or not quantize_activations:
            return Prepared(Matrix(x))
        if not x.numel():
            return Prepared(Matrix(x.to(format.dtype), x.float().new_ones(format.scales_shape(*x.shape)), format))
        values, scales = self._quantize_rows[x.shape[1]][x.shape[0]](x, format)
        return Prepared(Matrix(values, scales, format))

    def run(
        self,
        tokens: Prepared,
        routes: Routed,
        experts: Experts,
        residual: Tensor | None = None,
        tally: Tensor | None = None,
    ) -> Tensor:
        """This rank's term of each token's sum, added to the residual if there is one."""
        case, count = self.case, routes.ids.shape[0]
        if not count * case.experts * case.width:
            return routes.weights.new_zeros(count, case.hidden_size, dtype=case.dtype) if residual is None else residual
        if count == 1 and tokens.rows.format is None and self._one_token.is_wanted(count):
            return self._one_token[count](tokens.rows.values, experts, routes.weights, routes.ids, residual)
        order, counts = self._sort[count](routes.ids, case.experts, tally)
        rows = self._compute(tokens.rows, order, counts, experts, routes.chosen_from or count)
        return self._combine[count](rows, routes.weights, routes.ids, case.experts, residual)

    def _compute(self, x: Matrix, order: Tensor, counts: Tensor, experts: Experts, load: int) -> Tensor:
        """[pairs, hidden], with tiles for `load` tokens. Rows of other ranks' experts are never written or read."""
        groups, is_quantized, tokens = (order, counts, self.case.dtype), x.format is not None, x.values.shape[0]
        up, down = self._products[is_quantized]
        if is_quantized and self._gate_up is not None and self._gate_up.stands_in_for(up, load):
            hidden = self._gate_up[load](x, experts.up, experts.up_bias, *groups, experts.gate, x.format)
        elif self._activate is not None:
            rows = self._activate[tokens](up[load](x, experts.up, experts.up_bias, *groups), experts.gate)
            hidden = self.prepare(rows, is_quantized).rows
        else:
            hidden = self.prepare(up[load](x, experts.up, experts.up_bias, *groups, experts.gate), is_quantized).rows
        return down[load](hidden, experts.down, experts.down_bias, *groups)
