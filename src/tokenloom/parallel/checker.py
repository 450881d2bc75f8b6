"""Replays a plan on symbols. It shares no logic with the compiler, and knows only what each step does."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tokenloom.core.errors import ModelError
from tokenloom.parallel.placement import Call, Group, ModuleKind
from tokenloom.parallel.plan import AddNorm, Begin, Capture, Collective, Move, Plan, ResolvedPlacement, Run, Stage


class PlanError(ModelError):
    """A plan would not compute the model."""


@dataclass(frozen=True)
class _Symbol:
    spread: ResolvedPlacement
    terms: tuple[str, ...]  # the value is the sum of these stages' outputs


def check_plan(plan: Plan, stages: Sequence[Stage]) -> None:
    replay = _Replay(plan, stages)
    for index, step in enumerate(plan.body + plan.head):
        try:
            match step:
                case Move():
                    replay.move(step)
                case Run():
                    replay.run(step)
                case Begin():
                    replay.begin()
                case AddNorm():
                    replay.add_norm(step)
                case Capture():
                    replay.capture()
        except PlanError as error:
            raise PlanError(f"The plan is wrong at step {index}, {step}: {error}.") from None
    replay.finish()


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise PlanError(problem)


class _Replay:
    def __init__(self, plan: Plan, stages: Sequence[Stage]) -> None:
        self._plan = plan
        self._stages = stages
        self._next = 0
        self._attention = ResolvedPlacement(plan.layout.size(Group.ATTENTION))
        self._values = {"hidden": _Symbol(self._attention, ("token ids",))}
        self._aux: list[_Symbol] = []

    def move(self, move: Move) -> None:
        value = self._read(move.value)
        held, target = value.spread, move.target
        _require(held == move.source, f"the {move.value} is {held}, not {move.source}")
        _require(self._plan.layout.world_size % move.ranks == 0, f"there is no group of {move.ranks} ranks")
        _require(target == ResolvedPlacement(target.ranks), "a collective gives whole rows")
        if move.collective in (Collective.ALL_REDUCE, Collective.REDUCE_SCATTER):
            _require(held.is_partial, f"the {move.value} owes no sum, so it would be added {held.ranks} times")
            _require(target.ranks == (held.ranks if move.collective is Collective.ALL_REDUCE else 1), "wrong rows")
        else:
            _require(not held.is_partial, f"the partial sum of {value.terms[-1]} is dropped")
            if move.collective is Collective.SLICE:
                _require(held.ranks % target.ranks == 0 and not held.cut_vocabulary, "a rank lacks those rows")
            else:
                _require(held.ranks == (target.ranks if held.cut_vocabulary else 1), "rows would be gathered twice")
        self._values[move.value] = replace(value, spread=target)
        if move.value == "aux":
            self._aux[-1] = self._values["aux"]

    def run(self, run: Run) -> None:
        if run.norm is not None:
            self._norm(run.norm)
        before = self._stages[self._next - 1].name if self._next else "token ids"
        spec = self._take_stage(run.module, is_norm=False).spec
        _require(spec.call is Call.FUSED or not (run.norm or run.adds), "the module takes no norm or residual")
        hidden = self._read("hidden")
        _require(hidden.terms == (before,), f"it gets {hidden.terms[-1]}, not {before}")
        self._check_input(self._stages[self._next - 1], hidden.spread)
        placement = spec.output_placement
        gives = hidden.spread if placement is None else ResolvedPlacement.of(placement, self._plan.layout)
        _require(gives.ranks == hidden.spread.ranks, "a module cannot change which rows a rank holds")
        self._values["hidden"] = _Symbol(gives, (run.module,))
        if run.adds:
            self._add()

    def begin(self) -> None:
        _require("residual" not in self._values, "the residual is overwritten")
        self._values["residual"] = self._read("hidden")
        del self._values["hidden"]

    def add_norm(self, step: AddNorm) -> None:
        if step.reduction is not None:
            self.move(step.reduction)
        if step.adds:
            self._add()
        self._norm(step.norm)

    def capture(self) -> None:
        self._values["aux"] = self._read("residual")
        self._aux.append(self._values["aux"])

    def finish(self) -> None:
        plan, stages = self._plan, self._stages
        _require(self._next == len(stages), f"The plan stops after {self._next} of {len(stages)} modules.")
        whole = self._values.get("hidden") == _Symbol(self._attention, (stages[-1].name,))
        _require(whole, "The plan does not end with whole logits on each attention group.")
        own_rows = all(step.ranks == self._attention.ranks for step in plan.head if isinstance(step, Move))
        _require(own_rows, "The head must not involve other attention groups.")
        norms = [index for index, stage in enumerate(stages) if stage.spec.kind is ModuleKind.NORM]
        wanted = [
            _Symbol(self._attention, self._branches(stop))
            for start, stop in zip([0, *norms], norms, strict=False)
            if any(stage.spec.captures_aux for stage in stages[start:stop])
        ]
        _require(self._aux == wanted, "The plan does not capture the hidden states that the specs ask for.")

    def _read(self, name: str) -> _Symbol:
        _require(name in self._values, f"there is no {name} value: it was never made, or is added twice")
        return self._values[name]

    def _add(self) -> None:
        hidden, residual = self._read("hidden"), self._read("residual")
        _require(not hidden.spread.is_partial, f"the partial sum of {hidden.terms[-1]} is dropped")
        _require(hidden.spread == residual.spread, f"hidden is {hidden.spread}, and the residual {residual.spread}")
        self._values["residual"] = replace(residual, terms=residual.terms + hidden.terms)
        del self._values["hidden"]

    def _norm(self, name: str) -> None:
        wanted = self._branches(self._next)
        stage = self._take_stage(name, is_norm=True)
        residual = self._read("residual")
        self._check_input(stage, residual.spread)
        _require(residual.terms == wanted, f"the residual lacks or repeats a branch, at {wanted[-1]}")
        self._values["hidden"] = _Symbol(residual.spread, (name,))

    def _branches(self, norm_index: int) -> tuple[str, ...]:
        """What the residual must hold at that norm: the output of each stage that stands just before a norm."""
        pairs = zip(self._stages[:norm_index], self._stages[1:], strict=False)
        return tuple(stage.name for stage, following in pairs if following.spec.kind is ModuleKind.NORM)

    def _take_stage(self, name: str, is_norm: bool) -> Stage:
        _require(self._next < len(self._stages), "the model has ended")
        stage = self._stages[self._next]
        _require(stage.name == name and is_norm == (stage.spec.kind is ModuleKind.NORM), f"{stage.name} is next")
        self._next += 1
        return stage

    def _check_input(self, stage: Stage, held: ResolvedPlacement) -> None:
        placement = stage.spec.input_placement
        asked = (
            ResolvedPlacement(held.ranks) if placement is None else ResolvedPlacement.of(placement, self._plan.layout)
        )
        _require(held == asked, f"{stage.name} asks for {asked} and gets {held}")
