from dataclasses import replace
from itertools import permutations

import pytest

from tests.parallel.stages import DENSE, EVERY_FORM, PLAIN_DENSE, decoder, experts, model_of, norm
from tokenloom.layers.attention import Attention
from tokenloom.parallel.checker import PlanError, check_plan
from tokenloom.parallel.compiler import compile_plan
from tokenloom.parallel.equations import Branch, Stage, Sum
from tokenloom.parallel.layout import Layout
from tokenloom.parallel.plan import AddNorm, Collective, Move, ResolvedPlacement, Run, Scale

STAGES = decoder(replace(DENSE, captures_aux=True), experts(), PLAIN_DENSE)
LAYOUTS = [Layout(), Layout(4), Layout(1, 2), Layout(2, 2, 4), Layout(4, 1, 2), Layout(2, 3, 3)]


def wrong_versions(step):
    """Lists of steps that could stand in its place by mistake."""
    yield []
    yield [step, step]
    if isinstance(step, Run | AddNorm):
        yield [replace(step, adds=not step.adds)]
    if isinstance(step, Run) and step.norm:
        yield [replace(step, norm=None)]
    if isinstance(step, Run | AddNorm) and step.reduction:
        yield [replace(step, reduction=None)]
        yield [step.reduction, step]
    if isinstance(step, Scale):
        yield [Scale(step.factor / 2)]
    if isinstance(step, Move):
        yield from ([replace(step, collective=other)] for other in Collective if other is not step.collective)
        yield [replace(step, target=ResolvedPlacement(step.target.ranks + 1))]


@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: layout.flags() or "one rank")
@pytest.mark.parametrize("equations", [STAGES, EVERY_FORM], ids=["pre-norm", "every form"])
def test_a_step_that_is_dropped_repeated_or_changed_is_caught(equations, layout):
    plan = compile_plan(equations, layout, ["0"])
    check_plan(plan, equations, ["0"])
    for part in ("body", "head"):
        steps = getattr(plan, part)
        for at, step in enumerate(steps):
            for wrong in wrong_versions(step):
                with pytest.raises(PlanError):
                    check_plan(replace(plan, **{part: (*steps[:at], *wrong, *steps[at + 1 :])}), equations, ["0"])
                    pytest.fail(f"{wrong} passed for {step}")


def test_a_plan_is_wrong_for_other_equations_over_the_same_modules():
    first, attention, second, mlp = norm("a"), Stage("attention", Attention.spec), norm("b"), Stage("mlp", DENSE)
    models = [
        model_of(Branch((first, attention)), Branch((second, mlp))),
        model_of(Branch((first, attention)), Branch((second, mlp), scale=2.0)),
        model_of(Branch((first, attention, second)), Branch((mlp,))),
        model_of(Branch((first, attention, second, mlp))),
        model_of(Branch((Sum(((first, attention), (second, mlp))),))),
        model_of(Branch((first, attention)), second, Branch((mlp,))),
    ]
    for compiled, stated in permutations(models, 2):
        with pytest.raises(PlanError, match=r"gets [\d.]+ times \S+, not"):
            check_plan(compile_plan(compiled, Layout(2)), stated)


def broken(layout, is_target, change):
    plan = compile_plan(STAGES, layout)
    at = next(at for at, step in enumerate(plan.body) if is_target(step))
    return replace(plan, body=(*plan.body[:at], *change(plan.body[at]), *plan.body[at + 1 :]))


def reduces(step):
    return isinstance(step, AddNorm) and step.reduction is not None


def test_a_dropped_partial_sum_is_named():
    with pytest.raises(PlanError, match=r"the partial sum of 0\.attention is dropped"):
        check_plan(broken(Layout(4), reduces, lambda step: [replace(step, reduction=None)]), STAGES)


def test_a_sum_taken_twice_is_named():
    def twice(step):
        return [step.reduction, replace(step, reduction=replace(step.reduction, source=ResolvedPlacement(4)))]

    with pytest.raises(PlanError, match="is no partial sum, so it would be added 4 times"):
        check_plan(broken(Layout(4), reduces, twice), STAGES)


def test_a_placement_that_a_module_did_not_ask_for_is_named():
    plan = broken(
        Layout(2, 2, 4), lambda step: isinstance(step, Move) and step.target == ResolvedPlacement(4), lambda step: []
    )
    with pytest.raises(PlanError, match=r"0\.mlp asks for Replicate\(4\) and gets Shard"):
        check_plan(plan, STAGES)


def test_a_dynamic_plan_is_wrong_for_static_modules():
    with pytest.raises(PlanError, match=r"1\.mlp asks for Replicate\(2\) and gets Shard"):
        check_plan(compile_plan(STAGES, Layout(1, 2, dispatcher="dynamic")).dynamic, STAGES)
