"""The compiler: turns a model's equations and a layout into a plan. Only here is it decided how ranks talk."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from tokenloom.core.errors import ModelError
from tokenloom.parallel.checker import check_plan
from tokenloom.parallel.equations import Branch, Chain, Stage, Sum, Term, captured_terms, stages_of, with_specs
from tokenloom.parallel.layout import Layout
from tokenloom.parallel.placement import Call, Fusion, Group
from tokenloom.parallel.plan import (
    Add,
    AddNorm,
    Begin,
    Capture,
    Collective,
    End,
    Merge,
    Move,
    Plan,
    Read,
    ResolvedPlacement,
    Run,
    Save,
    Scale,
    Step,
    Swap,
    Value,
)

_SHARD = ResolvedPlacement(1)


def compile_plan(equations: Chain, layout: Layout, captures: Collection[str] = ()) -> Plan:
    """The checked plan from token ids to logits. It also keeps the hidden state after each module in `captures`."""
    static = _compile(equations, layout, captures)
    exchanged = [spec.exchanged_rows for _, spec in stages_of(equations) if spec.exchanged_rows is not None]
    if not exchanged or layout.world_size == 1 or layout.dispatcher == "static":
        return static
    dynamic = _compile(with_specs(equations, lambda stage: stage.spec.exchanging()), layout, captures)
    sent_statically, sent_dynamically = (sum(move.shards_sent for move in plan.moves()) for plan in (static, dynamic))
    saved = (sent_statically - sent_dynamically - sum(exchanged)) / len(exchanged)
    is_of_use = saved > 1e-6 or layout.dispatcher == "dynamic"
    return replace(static, dynamic=dynamic, rows_saved=saved) if is_of_use else static


def _compile(equations: Chain, layout: Layout, captures: Collection[str]) -> Plan:
    if len(equations) < 2 or any(not isinstance(end, Stage) or end.is_norm for end in (equations[0], equations[-1])):
        raise ModelError("A model must begin with an embedding and end with a head.")
    *body, head = equations
    assert isinstance(head, Stage)
    final_norm = _as_norm(body[-1])
    if final_norm is not None and final_norm.spec.input_placement is None:
        body.pop()
    else:
        final_norm = None  # one that asks for a placement must see all tokens
    captured = captured_terms(equations, captures)
    if max(captured, default=0) >= len(body):
        raise ModelError("No hidden state can be captured after the final norm or the head.")

    compiler = _Compiler(layout)
    for index, term in enumerate(body):
        compiler.add_term(term, following=equations[index + 1], is_captured=index in captured)
    plan = Plan(layout, compiler.end_body(), compiler.head(final_norm, head))
    check_plan(plan, equations, captures)
    return plan


def _as_norm(term: Term) -> Stage | None:
    return term if isinstance(term, Stage) and term.is_norm else None


def _is_fused(term: Term | None) -> bool:
    return isinstance(term, Stage) and term.spec.call is Call.FUSED


def _route(value: Value, source: ResolvedPlacement, target: ResolvedPlacement) -> list[Move]:
    """The cheapest moves from one placement to another that is not partial."""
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


def _cheapest_meeting(
    hidden: ResolvedPlacement, other: ResolvedPlacement | None, wanted: ResolvedPlacement | None
) -> ResolvedPlacement:
    """Where to make hidden whole, and to add the other value if there is one, on the way to `wanted`."""

    def price(meeting: ResolvedPlacement) -> tuple[int, int, int]:
        moves = _route("hidden", hidden, meeting) + _route("hidden", meeting, wanted or meeting)
        return _price(moves + _route("hidden", other or meeting, meeting))

    return min((wanted or _SHARD, hidden.whole, (other or _SHARD).whole, _SHARD), key=price)


class _Compiler:
    """Follows the placements of hidden and the residual. A partial sum is left until something needs its value.

    Between two terms of the model, x is residual + hidden, still to be added; or hidden alone, while there is no
    residual.
    """

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._attention = ResolvedPlacement(layout.size(Group.ATTENTION))
        self._steps: list[Step] = []
        self._hidden = self._attention
        self._residual: ResolvedPlacement | None = None
        self._handed_norm: str | None = None  # for the next module to apply
        self._last_run_may_add = False
        self._capture_is_due = False

    def add_term(self, term: Term, following: Term, is_captured: bool) -> None:
        """One of the model's outermost terms."""
        if isinstance(term, Branch):
            self._branch(term)
        elif norm := _as_norm(term):
            self._join(norm, following)
            self._residual = None
        else:
            if self._residual is not None or self._capture_is_due:
                self._join(None, term)
                self._steps.append(End())
                self._residual = None
            self._chain((term,))
        self._capture_is_due = is_captured

    def end_body(self) -> tuple[Step, ...]:
        self._join(None, None)
        body = (*self._steps, *_route("residual", self._hidden, self._attention))
        self._steps, self._hidden, self._residual = [], self._attention, self._attention
        return body

    def head(self, final_norm: Stage | None, head: Stage) -> tuple[Step, ...]:
        if final_norm is None:
            self._steps.append(End())
        elif self._may_hand(final_norm, head, self._attention):
            self._handed_norm = final_norm.name
        else:
            self._steps.append(AddNorm(final_norm.name, adds=False))
        self._run(head, following=None)
        return (*self._steps, *_route("hidden", self._hidden, self._attention))

    def _branch(self, branch: Branch) -> None:
        pre_norm = _as_norm(branch.chain[0]) if len(branch.chain) > 1 else None
        rest = branch.chain if pre_norm is None else branch.chain[1:]
        self._join(pre_norm, rest[0])
        if pre_norm is None:
            self._steps.append(Read())
        self._chain(rest)
        if branch.scale != 1:
            self._steps.append(Scale(branch.scale))
        # With no norm, the module's input may be the very residual that it would write to.
        self._last_run_may_add = pre_norm is not None and branch.scale == 1 and _is_fused(rest[-1])

    def _join(self, norm: Stage | None, following: Term | None) -> None:
        """Brings all of x into the residual, and norms it for the following term; with none, for the head."""
        wanted = self._attention if following is None else self._wanted(following)
        meeting = self._wanted(norm) or _cheapest_meeting(self._hidden, self._residual, wanted)
        to_meeting = _route("hidden", self._hidden, meeting)
        adds, reduction = False, None
        if self._residual is None:
            self._steps += [*to_meeting, Begin()]
        elif self._last_run_may_add and not to_meeting and self._residual == meeting:
            last_run = self._steps.pop()
            assert isinstance(last_run, Run)
            self._steps.append(replace(last_run, adds=True))
        else:
            adds = True
            if norm and norm.spec.fusion is not Fusion.NONE and len(to_meeting) == 1 and self._hidden.is_partial:
                reduction = to_meeting.pop()
            self._steps += [*_route("residual", self._residual, meeting), *to_meeting]

        if norm and not adds and self._may_hand(norm, following, meeting):
            self._handed_norm = norm.name
        elif norm:
            self._steps.append(AddNorm(norm.name, adds, reduction))
        elif adds:
            self._steps.append(Add())
        if self._capture_is_due:
            self._steps += [Capture(), *_route("aux", meeting, self._attention)]
        self._hidden = self._residual = meeting

    def _may_hand(self, norm: Stage, following: Term | None, held: ResolvedPlacement) -> bool:
        """Whether the following module can apply the norm in its own first kernel."""
        return norm.spec.fusion is Fusion.RMS_NORM and _is_fused(following) and self._wanted(following) in (None, held)

    def _chain(self, chain: Chain) -> None:
        for term, following in zip(chain, [*chain[1:], None], strict=True):
            if isinstance(term, Sum):
                self._sum(term.chains)
            else:
                assert isinstance(term, Stage), "residual branches do not nest"
                self._run(term, following)

    def _run(self, stage: Stage, following: Term | None) -> None:
        wanted = self._wanted(stage)
        if wanted is None and stage.is_norm:
            wanted = _cheapest_meeting(self._hidden, None, self._wanted(following) or self._residual)
        self._move_hidden(wanted or self._hidden.whole)
        reduction = None
        if stage.spec.two_stages and self._hidden.ranks > 1:
            [reduction] = _route("statistic", replace(self._hidden, is_partial=True), self._hidden)
        self._steps.append(Run(stage.name, norm=self._handed_norm, reduction=reduction))
        self._handed_norm = None
        if stage.spec.output_placement is not None:
            self._hidden = ResolvedPlacement.of(stage.spec.output_placement, self._layout)

    def _sum(self, chains: Sequence[Chain]) -> None:
        """Partial sums over the same ranks are added as they are, so that one reduction serves all."""
        first, *others = chains
        if not others:
            self._chain(first)
            return
        self._move_hidden(self._hidden.whole)
        source = self._hidden
        self._steps.append(Save())
        self._chain(first)
        self._steps.append(Swap())
        saved, self._hidden = self._hidden, source
        self._sum(others)
        if saved != self._hidden:
            meeting = _cheapest_meeting(self._hidden, saved, self._residual)
            self._steps += _route("saved", saved, meeting)
            self._move_hidden(meeting)
        self._steps.append(Merge())

    def _move_hidden(self, target: ResolvedPlacement) -> None:
        self._steps += _route("hidden", self._hidden, target)
        self._hidden = target

    def _wanted(self, term: Term | None) -> ResolvedPlacement | None:
        """The placement that the term's first module asks for."""
        if term is None:
            return None
        name, spec = next(stages_of((term,)))
        wanted = None if spec.input_placement is None else ResolvedPlacement.of(spec.input_placement, self._layout)
        if wanted is not None and wanted != wanted.whole:
            raise ModelError(f"{name} asks for {wanted} as its input; only whole rows can be asked for.")
        return wanted
