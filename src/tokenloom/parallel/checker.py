"""The checker: replays a plan on symbols, and compares it with the model's equations.

It shares no logic with the compiler. It knows only what each step does, and what each equation means.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace

from tokenloom.core.errors import ModelError
from tokenloom.parallel.equations import Branch, Chain, Stage, Term, captured_terms, stages_of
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

_Terms = dict[str, float]  # a weighted sum of the outputs of stages, by their names
_TOKEN_IDS = {"the token ids": 1.0}


class PlanError(ModelError):
    """A plan would not compute the model."""


def check_plan(plan: Plan, equations: Chain, captures: Collection[str] = ()) -> None:
    """Raises unless each module runs once, on the value that the equations give it and in the placement it asks for."""
    replay = _Replay(plan, _Meaning(equations, captures))
    for index, step in enumerate(plan.body + plan.head):
        try:
            if index == len(plan.body):
                replay.end_body()
            replay.apply(step)
        except PlanError as error:
            raise PlanError(f"The plan is wrong at step {index}, {step}: {error}.") from None
    replay.finish()


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise PlanError(problem)


def _plus(first: _Terms, second: _Terms) -> _Terms:
    return first | {name: first.get(name, 0.0) + weight for name, weight in second.items()}


def _times(terms: _Terms, factor: float) -> _Terms:
    return {name: weight * factor for name, weight in terms.items()}


class _Meaning:
    """The equations evaluated on symbols: each stage's input, the captured states and the result."""

    def __init__(self, equations: Chain, captures: Collection[str]) -> None:
        self.stages = {stage.name: stage for stage in stages_of(equations)}
        self.inputs: dict[str, _Terms] = {}
        states = [_TOKEN_IDS]
        for term in equations:
            states.append(self._evaluate(term, states[-1]))
        self.captured = [states[index + 1] for index in sorted(captured_terms(equations, captures))]
        self.result = states[-1]

    def _evaluate(self, term: Term, x: _Terms) -> _Terms:
        if isinstance(term, Stage):
            self.inputs[term.name] = x
            return {term.name: 1.0}
        if isinstance(term, Branch):
            return _plus(x, _times(self._evaluate_chain(term.chain, x), term.scale))
        total: _Terms = {}
        for chain in term.chains:
            total = _plus(total, self._evaluate_chain(chain, x))
        return total

    def _evaluate_chain(self, chain: Chain, x: _Terms) -> _Terms:
        for term in chain:
            x = self._evaluate(term, x)
        return x


@dataclass(frozen=True)
class _Symbol:
    placement: ResolvedPlacement
    terms: _Terms

    @property
    def newest(self) -> str:
        return next(reversed(self.terms))


class _Replay:
    """The plan's values as symbols. A step uses hidden up, so that none can be added twice or be left out."""

    def __init__(self, plan: Plan, meaning: _Meaning) -> None:
        self._plan = plan
        self._meaning = meaning
        self._waiting = dict(meaning.stages)
        self._attention = ResolvedPlacement(plan.layout.size(Group.ATTENTION))
        self._values: dict[Value, list[_Symbol]] = defaultdict(list)
        self._set_hidden(_Symbol(self._attention, _TOKEN_IDS))

    def apply(self, step: Step) -> None:
        match step:
            case Move():
                self._move(step)
            case Run():
                self._run(step)
            case Begin():
                self._values["residual"] = [self._take("hidden")]
            case End():
                self._set_hidden(self._take("residual"))
            case Read():
                self._set_hidden(self._read("residual"))
            case Add():
                self._add()
            case AddNorm(norm, adds, reduction):
                if reduction is not None:
                    self._move(reduction)
                if adds:
                    self._add()
                self._norm(norm)
            case Scale(factor):
                hidden = self._take("hidden")
                self._set_hidden(replace(hidden, terms=_times(hidden.terms, factor)))
            case Save():
                self._values["saved"].append(self._read("hidden"))
            case Swap():
                hidden, saved = self._take("hidden"), self._take("saved")
                self._values["saved"].append(hidden)
                self._set_hidden(saved)
            case Merge():
                self._set_hidden(self._sum(self._take("saved"), self._take("hidden")))
            case Capture():
                self._values["aux"].append(self._read("residual"))

    def end_body(self) -> None:
        _require(not self._values["hidden"] and not self._values["saved"], "the body leaves a branch unadded")
        _require(self._read("residual").placement == self._attention, "the body must leave whole rows for the head")

    def finish(self) -> None:
        _require(not self._waiting, f"The plan never runs {next(iter(self._waiting), '')}.")
        logits = _Symbol(self._attention, self._meaning.result)
        _require(self._values["hidden"] == [logits], "The plan does not end with whole logits on each attention group.")
        own_rows = all(step.ranks == self._attention.ranks for step in self._plan.head if isinstance(step, Move))
        _require(own_rows, "The head must not involve other attention groups.")
        wanted = [_Symbol(self._attention, terms) for terms in self._meaning.captured]
        _require(self._values["aux"] == wanted, "The plan does not capture the hidden states that were asked for.")

    def _move(self, move: Move) -> None:
        value = self._take(move.value)
        held, target = value.placement, move.target
        _require(held == move.source, f"the {move.value} is {held}, not {move.source}")
        _require(self._plan.layout.world_size % move.ranks == 0, f"there is no group of {move.ranks} ranks")
        _require(target == target.whole, "a collective gives whole rows")
        if move.collective in (Collective.ALL_REDUCE, Collective.REDUCE_SCATTER):
            _require(held.is_partial, f"the {move.value} is no partial sum, so it would be added {held.ranks} times")
            _require(target.ranks == (held.ranks if move.collective is Collective.ALL_REDUCE else 1), "wrong rows")
        else:
            _require(not held.is_partial, f"the partial sum of {value.newest} is dropped")
            if move.collective is Collective.SLICE:
                _require(held.ranks % target.ranks == 0 and not held.cut_vocabulary, "a rank lacks those rows")
            else:
                _require(held.ranks == (target.ranks if held.cut_vocabulary else 1), "rows would be gathered twice")
        self._values[move.value].append(replace(value, placement=target))

    def _run(self, run: Run) -> None:
        if run.norm is not None:
            _require(self._norm(run.norm).spec.fusion is Fusion.RMS_NORM, f"no other module can apply {run.norm}")
        stage = self._call(run.module, self._take("hidden"))
        _require(stage.spec.call is Call.FUSED or not (run.norm or run.adds), "the module takes no norm or residual")
        ranks = self._read("hidden").placement.ranks
        partial, whole = ResolvedPlacement(ranks, is_partial=True), ResolvedPlacement(ranks)
        needed = (
            Move("statistic", Collective.ALL_REDUCE, partial, whole) if stage.spec.two_stages and ranks > 1 else None
        )
        _require(run.reduction == needed, f"between its stages {run.module} needs {needed or 'no reduction'}")
        if run.adds:
            self._add()

    def _norm(self, name: str) -> Stage:
        stage = self._call(name, self._read("residual"))
        _require(stage.is_norm, f"{name} is no norm")
        return stage

    def _call(self, name: str, given: _Symbol) -> Stage:
        _require(name in self._waiting, f"{name} has run already, or is not in the model")
        stage, layout, held = self._waiting.pop(name), self._plan.layout, given.placement
        takes, gives = stage.spec.input_placement, stage.spec.output_placement
        asked = held.whole if takes is None else ResolvedPlacement.of(takes, layout)
        _require(held == asked, f"{name} asks for {asked} and gets {held}")
        stated = self._meaning.inputs[name]
        if given.terms != stated:
            wrong = next(term for term in stated | given.terms if stated.get(term) != given.terms.get(term))
            raise PlanError(f"{name} gets {given.terms.get(wrong, 0):g} times {wrong}, not {stated.get(wrong, 0):g}")
        output = held if gives is None else ResolvedPlacement.of(gives, layout)
        _require(output.ranks == held.ranks, "a module cannot change which rows a rank holds")
        self._set_hidden(_Symbol(output, {name: 1.0}))
        return stage

    def _add(self) -> None:
        hidden = self._take("hidden")
        _require(not hidden.placement.is_partial, f"the partial sum of {hidden.newest} is dropped")
        self._values["residual"] = [self._sum(self._read("residual"), hidden)]

    def _sum(self, first: _Symbol, second: _Symbol) -> _Symbol:
        _require(first.placement == second.placement, f"{second.placement} is added to {first.placement}")
        return _Symbol(first.placement, _plus(first.terms, second.terms))

    def _read(self, name: Value) -> _Symbol:
        _require(bool(self._values[name]), f"there is no {name} value: it was never made, or is used twice")
        return self._values[name][-1]

    def _take(self, name: Value) -> _Symbol:
        self._read(name)
        return self._values[name].pop()

    def _set_hidden(self, symbol: _Symbol) -> None:
        _require(not self._values["hidden"], "the hidden value is overwritten before it is used")
        self._values["hidden"] = [symbol]
