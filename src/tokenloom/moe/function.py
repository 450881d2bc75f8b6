"""The pipeline as one function, for people who bring their own model."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tokenloom.kernels.matrix import Matrix
from tokenloom.kernels.ops.experts import Experts, ExpertsCase
from tokenloom.kernels.ops.routing import ROUTE, Held, RouteCase, Routing, localize
from tokenloom.kernels.public import on_device_of, registry_for
from tokenloom.moe.arguments import checked_experts, checked_routes, checked_routing, checked_tokens
from tokenloom.moe.exchange import exchange, rows_sent
from tokenloom.moe.pipeline import Pipeline, Prepared, Routed
from tokenloom.parallel.collectives import Communicator
from tokenloom.parallel.layout import cut
from tokenloom.parallel.plan import exchange_pays


@torch.no_grad()
def fused_moe(
    hidden_states: Tensor,
    router_logits: Tensor,
    num_experts: int,
    top_k: int,
    w13_weight: Tensor,
    w2_weight: Tensor,
    *,
    w13_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    w13_weight_scale: Tensor | None = None,
    w2_weight_scale: Tensor | None = None,
    tp_group: Any = None,
    ep_group: Any = None,
    dispatcher_type: str | None = None,
    tokens_full: bool = True,
    k_group: int = 1,
    group_count: int = 1,
    group_select_mode: int = 0,
    routing_method: str = "softmax",
    renormalize: bool = False,
    routed_scaling_factor: float = 1.0,
    e_score_correction_bias: Tensor | None = None,
    custom_routing_function: Callable[..., tuple[Tensor, Tensor]] | None = None,
    reduce_results: bool = True,
) -> Tensor:
    """The routed experts' weighted sum for hidden_states [..., H], in that shape. For inference only.

    w13_weight is [E_local, H, 2I] with the gate first, and w2_weight [E_local, I, H]. int8 or e4m3 weights come with
    a scale for each output channel, and activations are then quantised for each token.

    `ep_group`'s ranks hold consecutive runs of the experts, the longer runs first; `tp_group`'s hold slices of I of
    the same experts, and all of w2_bias. With `tokens_full` every rank passes all tokens and gets all results;
    otherwise each passes and gets its own, however many. `reduce_results=False` returns this rank's term of the sum;
    it applies only to static dispatch with `tokens_full`.
    """
    routing = checked_routing(
        Routing(
            experts=num_experts,
            top_k=top_k,
            scoring=routing_method,  # type: ignore[arg-type]
            renormalize=bool(renormalize) or routing_method == "sigmoid",
            group_count=group_count,
            k_group=k_group,
            group_select_mode=group_select_mode,
            scale=float(routed_scaling_factor),
        )
    )
    if dispatcher_type not in (None, "static", "dynamic"):
        raise ValueError(f"dispatcher_type must be 'static', 'dynamic' or None, not {dispatcher_type!r}.")
    x, logits = checked_tokens(hidden_states, router_logits, e_score_correction_bias, num_experts)
    tp, ep = Communicator(tp_group), Communicator(ep_group)
    holdings = [Held(own, index, ep.size) for index, own in enumerate(cut(num_experts, ep.size))]
    up, down = (w13_weight, w13_weight_scale, w13_bias), (w2_weight, w2_weight_scale, w2_bias)
    experts = checked_experts(x, len(holdings[ep.rank].experts), up, down)
    block = _Block(routing, experts._replace(down_bias=None) if tp.rank else experts, holdings, tp, ep, x)

    with on_device_of(x):
        if custom_routing_function is None:
            routes = _route(logits, routing, e_score_correction_bias)
        else:
            chosen = custom_routing_function(hidden_states=x, gating_output=logits, topk=top_k, renormalize=renormalize)
            routes = checked_routes(chosen, len(x), routing)
        if tokens_full:
            y = block.on_all_tokens(
                x, routes, dispatcher_type or (None if reduce_results else "static"), reduce_results
            )
        else:
            y = block.on_own_tokens(x, routes, dispatcher_type)
    return y.view(hidden_states.shape)


def _route(logits: Tensor, routing: Routing, correction: Tensor | None) -> Routed:
    case = RouteCase(routing=routing, corrected=correction is not None, dtype=logits.dtype)
    route = registry_for(logits.device).bind(ROUTE, case)[len(logits)] if len(logits) else ROUTE.reference
    correction = None if correction is None else correction.contiguous()
    return Routed(*route(logits, routing, Held(range(routing.experts)), correction))


@functools.cache
def _pipeline(device: torch.device, case: ExpertsCase) -> Pipeline:
    return Pipeline(registry_for(device), case, quantizes=lambda tokens: case.format is not None)


@dataclass(frozen=True)
class _Block:
    """The collectives around a rank's experts. In a model, the placement compiler writes them."""

    routing: Routing
    experts: Experts
    holdings: list[Held]
    tp: Communicator
    ep: Communicator
    like: Tensor

    @functools.cached_property
    def pipeline(self) -> Pipeline:
        up, down = self.experts.up, self.experts.down
        case = ExpertsCase(
            experts=len(up.values),
            choices=self.routing.top_k,
            hidden_size=up.columns,
            width=down.columns,
            format=up.format,
            bias=self.experts.up_bias is not None,
            transposed=not (up.values.is_contiguous() and down.values.is_contiguous()),
            local_share=len(up.values) / self.routing.experts,
            dtype=self.like.dtype,
        )
        return _pipeline(self.like.device, case)

    def on_all_tokens(self, x: Tensor, routes: Routed, dispatcher: str | None, reduces: bool) -> Tensor:
        # An all-reduce against an exchange and an all-gather.
        if not self._is_dynamic(dispatcher, -(-len(x) // self.ep.size), rows_spared=self.ep.size - 1):
            y = self._static(self.pipeline.prepare(x, quantize_activations=True), routes)
            return self.ep.all_reduce(self.tp.all_reduce(y)) if reduces else y
        shards = cut(len(x), self.ep.size)
        own = slice(shards[self.ep.rank].start, shards[self.ep.rank].stop)
        y = self._dynamic(
            self.pipeline.prepare(x[own], quantize_activations=True), Routed(routes.weights[own], routes.ids[own])
        )
        return self.ep.all_gather(self.tp.all_reduce(y), [len(shard) for shard in shards])

    def on_own_tokens(self, x: Tensor, routes: Routed, dispatcher: str | None) -> Tensor:
        tp_counts = _counts(self.tp, len(x), x.device)
        ep_counts = _counts(self.ep, sum(tp_counts), x.device)
        tokens, routes = _gather(self.tp, tp_counts, self.pipeline.prepare(x, quantize_activations=True), routes)
        if self._is_dynamic(dispatcher, max(ep_counts), rows_spared=2 * (self.ep.size - 1)):
            y = self._dynamic(tokens, routes)
        else:
            y = self.ep.reduce_scatter(self._static(*_gather(self.ep, ep_counts, tokens, routes)), ep_counts)
        return self.tp.reduce_scatter(y, tp_counts)

    def _is_dynamic(self, dispatcher: str | None, longest_shard: int, rows_spared: int) -> bool:
        if dispatcher is not None:
            return dispatcher == "dynamic"
        if self.like.is_cuda and torch.cuda.is_current_stream_capturing():
            return False
        rows_saved = rows_spared - rows_sent(self.routing, self.ep.size, self.ep.size)
        return exchange_pays(rows_saved * longest_shard * self.like.shape[1] * self.like.element_size())

    def _static(self, tokens: Prepared, routes: Routed) -> Tensor:
        return self._serve(
            tokens, Routed(routes.weights, localize(routes.ids, self.routing, self.holdings[self.ep.rank]))
        )

    def _dynamic(self, tokens: Prepared, routes: Routed) -> Tensor:
        return exchange(tokens, routes, self.routing, self.holdings, self.ep, self._serve)

    def _serve(self, tokens: Prepared, routes: Routed) -> Tensor:
        return self.pipeline.run(tokens, routes, self.experts)


def _counts(group: Communicator, own: int, device: torch.device) -> list[int]:
    return group.all_gather(torch.tensor([own], device=device)).tolist() if group.size > 1 else [own]


def _gather(group: Communicator, counts: list[int], tokens: Prepared, routes: Routed) -> tuple[Prepared, Routed]:
    values, scales, format, *_ = tokens.rows
    if format is None or scales is None:
        rows = Matrix(group.all_gather(values, counts))
    else:  # as bytes, since Gloo has no fp8
        gathered = group.all_gather(values.view(torch.uint8), counts).view(values.dtype)
        rows = Matrix(gathered, group.all_gather(scales, counts), format)
    return Prepared(rows), Routed(group.all_gather(routes.weights, counts), group.all_gather(routes.ids, counts))
