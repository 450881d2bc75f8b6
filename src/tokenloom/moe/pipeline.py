"""One rank's part of the pipeline: static dispatch, the experts, and the weighted sum. Nothing here waits for the
device or talks to another rank."""

from torch import Tensor

from tokenloom.kernels.matrix import Matrix
from tokenloom.kernels.ops.experts import COMBINE, GROUPED_LINEAR, TOKEN_EXPERTS, CombineCase, Experts, ExpertsCase
from tokenloom.kernels.ops.quantized import QUANTIZE_ROWS, RoundingCase
from tokenloom.kernels.ops.routing import SORT_BY_EXPERT, SortCase
from tokenloom.kernels.registry import Registry
from tokenloom.moe.stages import Computed, Dispatched, Prepared, Routed


class Pipeline:
    """The kernels for experts of one shape. With `may_round`, `prepare` can quantise activations (W8A8)."""

    def __init__(self, kernels: Registry, case: ExpertsCase, may_round: bool = False) -> None:
        dtype = case.dtype
        self.case = case
        self._sort = kernels.bind(SORT_BY_EXPERT, SortCase(experts=case.experts, choices=case.choices, dtype=dtype))
        self._products = [
            [kernels.bind(GROUPED_LINEAR, product) for product in case.products(rounded)]
            for rounded in (False, True)[: 1 + may_round]
        ]
        self._combine = kernels.bind(COMBINE, CombineCase(width=case.hidden_size, choices=case.choices, dtype=dtype))
        self._one_token = kernels.bind(TOKEN_EXPERTS, case)
        self._inputs_format = case.format.for_inputs if case.format and may_round else None
        if self._inputs_format is not None:
            self._round = {
                width: kernels.bind(QUANTIZE_ROWS, RoundingCase(width=width, format=self._inputs_format, dtype=dtype))
                for width in (case.hidden_size, case.width)
            }

    def prepare(self, x: Tensor, rounds: bool = False) -> Prepared:
        format = self._inputs_format
        if format is None or not rounds:
            return Prepared(Matrix(x))
        if not x.numel():
            return Prepared(Matrix(x.to(format.dtype), x.float().new_ones(format.scales_shape(*x.shape)), format))
        values, scales = self._round[x.shape[1]][x.shape[0]](x, format)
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
        dispatched = Dispatched(tokens, routes, *self._sort[count](routes.ids, case.experts, tally))
        computed = self._compute(dispatched, experts)
        return self._combine[count](computed.rows, computed.routes.weights, computed.routes.ids, case.experts, residual)

    def _compute(self, dispatched: Dispatched, experts: Experts) -> Computed:
        x, groups = dispatched.tokens.rows, (dispatched.order, dispatched.counts, self.case.dtype)
        rounds = x.format is not None
        up, down = (product[x.values.shape[0]] for product in self._products[rounds])
        hidden = self.prepare(up(x, experts.up, experts.up_bias, *groups, experts.gate), rounds)
        return Computed(dispatched.routes, down(hidden.rows, experts.down, experts.down_bias, *groups))
