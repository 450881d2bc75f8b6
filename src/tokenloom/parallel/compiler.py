"""Turns the modules' specs and a layout into a plan. This is the only place that decides how ranks talk."""

from collections.abc import Sequence
from dataclasses import replace

from tokenloom.core.errors import ModelError
from tokenloom.parallel.checker import check_plan
from tokenloom.parallel.layout import Layout
from tokenloom.parallel.placement import Call, Fusion, Group, ModuleKind
from tokenloom.parallel.plan import (
    AddNorm,
    Begin,
    Capture,
    Collective,
    Move,
    Plan,
    ResolvedPlacement,
    Run,
    Stage,
    Step,
    Value,
)

_SHARD = ResolvedPlacement(1)


def compile_plan(stages: Sequence[Stage], layout: Layout) -> Plan:
    """The first stage takes token ids, and the last gives logits. The plan is checked before it is returned."""
    if len(stages) < 2 or ModuleKind.NORM in (stages[0].spec.kind, stages[-1].spec.kind):
        raise ModelError("A model must begin with an embedding and end with a head.")
    exchanged = [stage.spec.exchanged_rows for stage in stages if stage.spec.exchanged_rows is not None]
    if not exchanged or layout.world_size == 1 or layout.dispatcher == "static":
        return _compile(stages, layout)
    # The two plans must have one head, and perhaps only one of them could hand it the last norm.
    static = _compile(stages, layout, head_takes_norm=False)
    dynamic = _compile([Stage(name, spec.exchanging()) for name, spec in stages], layout, head_takes_norm=False)
    sent_statically, sent_dynamically = (sum(move.shards_sent for move in plan.moves()) for plan in (static, dynamic))
    saved = (sent_statically - sent_dynamically - sum(exchanged)) / len(exchanged)
    is_of_use = saved > 1e-6 or layout.dispatcher == "dynamic"
    return replace(static, dynamic=dynamic, rows_saved=saved) if is_of_use else static


def _compile(stages: Sequence[Stage], layout: Layout, head_takes_norm: bool = True) -> Plan:
    compiler = _Compiler(layout)
    for stage, following in zip(stages, [*stages[1:], None], strict=True):
        if stage.spec.kind is ModuleKind.NORM and following is not None:
            compiler.add_norm(stage, following, may_hand=head_takes_norm or following is not stages[-1])
        else:
            compiler.add_module(stage)
    body, last = compiler.steps[:-1], compiler.steps[-1]
    plan = Plan(layout, tuple(body), (last, *_route("hidden", compiler.hidden, compiler.attention)))
    check_plan(plan, stages)
    return plan


def _route(value: Value, source: ResolvedPlacement, target: ResolvedPlacement) -> list[Move]:
    """The cheapest moves from one spread to another that owes nothing."""
    if source == target:
        return []
    if source.cut_vocabulary:
        whole = ResolvedPlacement(source.ranks)
        return [Move(value, Collective.ALL_GATHER, source, whole), *_route(value, whole, target)]
    if source.is_partial and source.ranks == target.ranks:
        return [Move(value, Collective.ALL_REDUCE, source, target)]
    if source.is_partial:
        return [Move(value, Collective.REDUCE_SCATTER, source, _SHARD), *_route(value, _SHARD, target)]
    if source.ranks % target.ranks == 0:
        return [Move(value, Collective.SLICE, source, target)]
    return [*_route(value, source, _SHARD), Move(value, Collective.ALL_GATHER, _SHARD, target)]


def _price(moves: list[Move]) -> tuple[int, int, int]:
    """Bytes first, then launches that wait for other ranks, then steps."""
    return sum(move.shards_sent for move in moves), sum(move.shards_sent > 0 for move in moves), len(moves)


class _Compiler:
    """Follows the hidden state and the residual. A module's pending sum is left until something needs its value."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.attention = ResolvedPlacement(layout.size(Group.ATTENTION))
        self.steps: list[Step] = []
        self.hidden = self.attention
        self._residual: ResolvedPlacement | None = None
        self._handed_norm: str | None = None
        self._captures = False
        self._last: Stage | None = None

    def add_module(self, stage: Stage) -> None:
        spec = stage.spec
        wanted = self._wanted(stage) or ResolvedPlacement(self.hidden.ranks)
        self.steps += _route("hidden", self.hidden, wanted)
        self.steps.append(Run(stage.name, norm=self._handed_norm))
        self.hidden = (
            wanted if spec.output_placement is None else ResolvedPlacement.of(spec.output_placement, self._layout)
        )
        self._handed_norm = None
        self._captures |= spec.captures_aux
        self._last = stage

    def add_norm(self, norm: Stage, following: Stage, may_hand: bool) -> None:
        if self._last is None:
            raise ModelError(f"{norm.name} follows another norm, with no module between them.")
        wanted = self._wanted(following)
        meeting = self._wanted(norm) or self._cheapest_meeting(wanted)
        to_meeting = _route("hidden", self.hidden, meeting)
        may_fuse = norm.spec.fusion is Fusion.REDUCE_NORM
        adds, reduction = False, None
        if self._residual is None:
            self.steps += [*to_meeting, Begin()]
        elif not to_meeting and self._residual == meeting and self._last.spec.call is Call.FUSED:
            last_run = self.steps.pop()
            assert isinstance(last_run, Run)
            self.steps.append(replace(last_run, adds=True))
        else:
            adds = True
            if may_fuse and len(to_meeting) == 1 and self.hidden.is_partial:
                reduction = to_meeting.pop()
            self.steps += [*_route("residual", self._residual, meeting), *to_meeting]
        if may_fuse and may_hand and not adds and wanted in (None, meeting) and following.spec.call is Call.FUSED:
            self._handed_norm = norm.name
        else:
            self.steps.append(AddNorm(norm.name, adds, reduction))
        if self._captures:
            self.steps += [Capture(), *_route("aux", meeting, self.attention)]
        self.hidden = self._residual = meeting
        self._captures, self._last = norm.spec.captures_aux, None

    def _wanted(self, stage: Stage) -> ResolvedPlacement | None:
        placement = stage.spec.input_placement
        spread = None if placement is None else ResolvedPlacement.of(placement, self._layout)
        if spread is not None and spread != ResolvedPlacement(spread.ranks):
            raise ModelError(f"{stage.name} asks for {spread} as its input; only whole rows can be asked for.")
        return spread

    def _cheapest_meeting(self, wanted: ResolvedPlacement | None) -> ResolvedPlacement:
        """Where hidden and residual are added and normed, on the way to the next module."""
        residual = self._residual

        def price(meeting: ResolvedPlacement) -> tuple[int, int, int]:
            moves = _route("hidden", self.hidden, meeting) + _route("hidden", meeting, wanted or meeting)
            return _price(moves + _route("residual", residual or meeting, meeting))

        return min((wanted or _SHARD, ResolvedPlacement(self.hidden.ranks), residual or _SHARD, _SHARD), key=price)
