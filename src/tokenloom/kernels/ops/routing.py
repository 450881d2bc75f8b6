"""Which experts a token goes to, and the sort that brings each expert's tokens together."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenloom.kernels.op import Case, Cost, Inputs, Kernel, Op, Platform, Random
from tokenloom.kernels.ops.norm import rms_norm
from tokenloom.kernels.tiles.gemm import GEMM_TILING, GemmShape
from tokenloom.kernels.tiles.hopper_gemm import HOPPER_TILING, hopper_refusal

NOWHERE = -1  # the id of a choice that this rank does not serve: another rank's expert, or padding


@dataclass(frozen=True, kw_only=True)
class Routing:
    """The experts form `group_count` runs, of which a token keeps `k_group`, and in those its `top_k` best experts."""

    experts: int
    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    renormalize: bool = False
    group_count: int = 1
    k_group: int = 1
    group_select_mode: int = 0  # a group is scored by its best expert (0), or by the sum of its two best (1)
    scale: float = 1.0  # on the chosen experts' weights
    shared: int = 0  # further experts, numbered after the others, that every token takes with a weight of one
    shared_gate: bool = False  # or with the sigmoid of one more logit, the last

    @property
    def choices(self) -> int:
        return self.top_k + self.shared

    def problem(self) -> str | None:
        """Why no token could be routed like this, if so."""
        if not 1 <= self.top_k <= self.experts:
            return f"top_k must be from 1 to the {self.experts} experts, not {self.top_k}"
        if self.group_count < 1 or self.experts % self.group_count:
            return f"group_count must divide the {self.experts} experts, and {self.group_count} does not"
        if not 1 <= self.k_group <= self.group_count:
            return f"k_group must be from 1 to group_count ({self.group_count}), not {self.k_group}"
        size = self.experts // self.group_count
        if self.top_k > self.k_group * size:
            return f"top_k is {self.top_k}, but k_group keeps only {self.k_group * size} experts"
        if self.group_select_mode not in (0, 1):
            return f"group_select_mode must be 0 or 1, not {self.group_select_mode}"
        if self.group_select_mode == 1 and size < 2:
            return "group_select_mode 1 needs two experts in a group"
        return None


@dataclass(frozen=True)
class Held:
    """The experts of one of `sets` sets of ranks. Every set also has the shared ones, and they take turns by token."""

    experts: range
    index: int = 0
    sets: int = 1
    takes_turns: bool = True  # or else the first set serves the shared experts for every token

    @property
    def turns(self) -> int:
        return self.sets if self.takes_turns else 1


def localize(ids: Tensor, routing: Routing, held: Held) -> Tensor:
    """From the model's numbering of experts to this rank's."""
    own = held.experts
    if held.sets == 1:
        return ids
    routed = torch.where((ids >= own.start) & (ids < own.stop), ids - own.start, NOWHERE)
    in_turn = torch.arange(len(ids), device=ids.device)[:, None] % held.turns == held.index
    return torch.where((ids >= routing.experts) & in_turn, ids - routing.experts + len(own), routed)


@dataclass(frozen=True, kw_only=True)
class RouterCase(Case):
    rows: int
    columns: int
    bias: bool = False
    norm: bool = False

    @property
    def gemm_shape(self) -> GemmShape:
        return GemmShape(self.tokens, self.rows, self.columns, self.dtype.itemsize)


def router_logits(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, norm_weight: Tensor | None = None, eps: float = 0.0
) -> tuple[Tensor, Tensor]:
    """norm(x) @ weight.T + bias in float32, since in 16 bits close experts would tie; and norm(x), for the experts."""
    wide = x.float() if norm_weight is None else rms_norm(x.float(), norm_weight, eps)
    return F.linear(wide, weight.float(), None if bias is None else bias.float()), wide.to(x.dtype)


def _router_inputs(case: RouterCase, random: Random) -> Inputs:
    return {
        "x": random.normal(case.tokens, case.columns, dtype=case.dtype, std=3.0),
        "weight": random.normal(case.rows, case.columns, dtype=case.dtype, std=case.columns**-0.5),
        "bias": random.normal(case.rows, dtype=case.dtype) if case.bias else None,
        "norm_weight": random.normal(case.columns, dtype=case.dtype, mean=1.0, std=0.3) if case.norm else None,
        "eps": 1e-1,
    }


def _router_cost(case: RouterCase) -> Cost:
    m, n, k, size = case.tokens, case.rows, case.columns, case.dtype.itemsize
    return Cost(2 * m * n * k, k * n * size, m * k * size + 4 * m * n)


def _one_token_only(platform: Platform, case: RouterCase) -> str | None:
    return "takes one token" if case.tokens > 1 else None


def _no_norm(platform: Platform, case: RouterCase) -> str | None:
    return "every program would repeat the norm" if case.norm else None


def gluon_cannot(platform: Platform, case: RouterCase) -> str | None:
    return _no_norm(platform, case) or hopper_refusal(platform, case.gemm_shape)


ROUTER_LOGITS = Op(
    name="router_logits",
    reference=router_logits,
    inputs=_router_inputs,
    cost=_router_cost,
    kernels=[
        Kernel("triton_gemv", "tokenloom.kernels.gpu.gemv:router_logits", priority=20, refuses=_one_token_only),
        Kernel(
            "gluon", "tokenloom.kernels.gpu.hopper_gemm.launch:router_logits", 5, gluon_cannot, tiling=HOPPER_TILING
        ),
        Kernel("triton_tiles", "tokenloom.kernels.gpu.gemm:router_logits", refuses=_no_norm, tiling=GEMM_TILING),
    ],
    checks=[
        RouterCase(rows=5, columns=2880, bias=True, norm=True),
        RouterCase(tokens=70, rows=32, columns=208, bias=True),
        RouterCase(tokens=19, rows=33, columns=200),
    ],
    benchmarks=[RouterCase(tokens=tokens, rows=128, columns=2048) for tokens in (1, 256, 8192)],
)


@dataclass(frozen=True, kw_only=True)
class RouteCase(Case):
    routing: Routing
    held: Held | None = None  # by default, all experts
    corrected: bool = False
    padded: bool = False
    scaled: bool = False


def route(
    logits: Tensor,
    routing: Routing,
    held: Held,
    correction: Tensor | None = None,
    token_mask: Tensor | None = None,
    expert_scales: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Each token's float32 weights and int32 local ids, [tokens, choices], the best expert first.

    `correction` [experts] is added to the scores for the choice only, and `expert_scales` multiply the weights last.
    Tokens that are not `token_mask` go nowhere.
    """
    tokens, wide = len(logits), logits.float()
    routed = wide[:, : routing.experts]
    scores = routed.softmax(-1) if routing.scoring == "softmax" else routed.sigmoid()
    merit = scores if correction is None else scores + correction
    if routing.k_group < routing.group_count:
        groups = merit.unflatten(1, (routing.group_count, -1))
        kept = _best(groups.topk(1 + routing.group_select_mode).values.sum(-1), routing.k_group)
        dropped = torch.ones_like(groups[..., 0], dtype=torch.bool).scatter_(1, kept, False)
        merit = groups.masked_fill(dropped[..., None], -torch.inf).flatten(1)
    ids = _best(merit, routing.top_k)
    weights = scores.gather(1, ids)
    if routing.renormalize:
        weights /= weights.sum(-1, keepdim=True) + 1e-20
    weights *= routing.scale if expert_scales is None else routing.scale * expert_scales[ids]
    if routing.shared:
        gate = wide[:, -1:].sigmoid() if routing.shared_gate else wide.new_ones(tokens, 1)
        weights = torch.cat([weights, gate.expand(-1, routing.shared)], 1)
        shared = torch.arange(routing.experts, routing.experts + routing.shared, device=ids.device)
        ids = torch.cat([ids, shared.expand(tokens, -1)], 1)
    ids = localize(ids.int(), routing, held)
    return weights, ids if token_mask is None else ids.masked_fill(~token_mask[:, None], NOWHERE)


def _best(merit: Tensor, count: int) -> Tensor:
    """Of equals the first wins, which `topk` does not promise."""
    return merit.sort(dim=-1, descending=True, stable=True).indices[:, :count]


def _route_inputs(case: RouteCase, random: Random) -> Inputs:
    routing = case.routing
    return {
        "logits": random.normal(case.tokens, routing.experts + routing.shared_gate, dtype=torch.float32, std=2.0),
        "routing": routing,
        "held": case.held or Held(range(routing.experts)),
        "correction": random.normal(routing.experts, dtype=torch.float32, std=0.3) if case.corrected else None,
        "token_mask": random.integers(0, 3, case.tokens) > 0 if case.padded else None,
    } | ({"expert_scales": random.normal(routing.experts, dtype=torch.float32, mean=1.0)} if case.scaled else {})


_GROUPED = Routing(
    experts=30, top_k=5, scoring="sigmoid", renormalize=True, group_count=6, k_group=2, group_select_mode=1, shared=2
)
ROUTE = Op(
    name="route",
    reference=route,
    inputs=_route_inputs,
    cost=lambda case: Cost(activation_bytes=case.tokens * (4 * case.routing.experts + 8 * case.routing.choices)),
    kernels=[Kernel("triton", "tokenloom.kernels.gpu.routing:route")],
    checks=[
        RouteCase(routing=Routing(experts=128, top_k=8, renormalize=True)),
        RouteCase(tokens=2, routing=Routing(experts=6, top_k=2, renormalize=True), scaled=True),
        RouteCase(tokens=4, routing=Routing(experts=12, top_k=3, group_count=4, k_group=2, scale=2.5), corrected=True),
        RouteCase(tokens=5, routing=Routing(experts=7, top_k=7, shared=1, shared_gate=True), padded=True),
        RouteCase(tokens=6, routing=_GROUPED, held=Held(range(10, 20), 1, 3), corrected=True, padded=True),
    ],
    benchmarks=[
        RouteCase(tokens=tokens, routing=Routing(experts=128, top_k=8, renormalize=True)) for tokens in (1, 8192)
    ],
)


@dataclass(frozen=True, kw_only=True)
class SortCase(Case):
    experts: int
    choices: int


def sort_by_expert(ids: Tensor, experts: int, tally: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The flat indexes of `ids` in stable order of expert, with all other ids last; and each expert's count. int32.

    `tally` [experts + 1] counts the calls that hit each expert, and in its last place all calls.
    """
    keys = ids.flatten().long()
    keys = torch.where((keys >= 0) & (keys < experts), keys, experts)
    counts = ids.new_zeros(experts + 1).index_add_(0, keys, ids.new_ones(len(keys)))[:experts]
    if tally is not None:
        tally += F.pad(counts > 0, (0, 1), value=True)
    return keys.argsort(stable=True).int(), counts


def _sort_inputs(case: SortCase, random: Random) -> Inputs:
    return {
        "ids": random.integers(NOWHERE, case.experts + 1, case.tokens, case.choices),
        "experts": case.experts,
        "tally": random.integers(0, 9, case.experts + 1, dtype=torch.int64),
    }


SORT_BY_EXPERT = Op(
    name="sort_by_expert",
    reference=sort_by_expert,
    inputs=_sort_inputs,
    cost=lambda case: Cost(activation_bytes=8 * case.tokens * case.choices),
    kernels=[Kernel("triton", "tokenloom.kernels.gpu.routing:sort_by_expert")],
    checks=[SortCase(tokens=2, experts=9, choices=3), SortCase(tokens=1700, experts=3, choices=5)],
    benchmarks=[SortCase(tokens=tokens, experts=128, choices=8) for tokens in (32, 8192)],
    mutates=["tally"],
)
