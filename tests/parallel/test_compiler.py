from dataclasses import replace

import pytest

from tests.parallel.stages import (
    DENSE,
    EVERY_FORM,
    PLAIN_DENSE,
    decoder,
    experts,
    layouts,
    model_of,
    norm,
    parallel_block,
)
from tokenloom.core.errors import ConfigError, ModelError
from tokenloom.parallel.checker import check_plan
from tokenloom.parallel.compiler import compile_plan
from tokenloom.parallel.equations import Branch, Stage, stages_of, with_specs
from tokenloom.parallel.layout import Layout, cut, cut_heads
from tokenloom.parallel.placement import Group, ModuleSpec, Partial, Replicate
from tokenloom.parallel.plan import AddNorm, Capture, Collective, Move, Run


def collectives(plan):
    return [move.collective.value for move in plan.moves() if move.shards_sent]


@pytest.mark.parametrize("stages", [decoder(replace(DENSE, captures_aux=True), experts(), PLAIN_DENSE), EVERY_FORM])
def test_every_layout_up_to_64_ranks_compiles_and_passes_the_checker(stages):
    exchanging = with_specs(stages, lambda stage: stage.spec.exchanging())
    for layout in layouts(64):
        plan = compile_plan(stages, replace(layout, dispatcher="dynamic"))
        check_plan(plan, stages)
        if layout.world_size > 1:
            check_plan(plan.dynamic, exchanging)
            assert plan.dynamic.head == plan.head


@pytest.mark.parametrize("mlp", [DENSE, PLAIN_DENSE, experts(100.0)], ids=["fused", "plain", "experts"])
@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_plain_tp_has_two_reductions_a_layer_each_in_one_step_with_a_norm(mlp, ranks):
    plan = compile_plan(decoder(*[mlp] * 5), Layout(ranks))
    assert collectives(plan) == ["all-reduce"] * (1 + 2 * 5) + ["all-gather"]  # the embedding's, and the logits
    # The last one comes before the final norm, which is the head's.
    assert sum(isinstance(step, AddNorm) and step.reduction is not None for step in plan.body) == 2 * 5 - 1
    assert plan.dynamic is None


def test_parallel_branches_share_one_reduction_and_a_norm_after_a_branch_adds_none():
    parallel = model_of(parallel_block("0"), parallel_block("1"))
    post_norm = model_of(*(Branch((Stage(f"{at}.mlp", DENSE), norm(f"{at}.norm"))) for at in range(2)))
    for equations in (parallel, post_norm):
        assert collectives(compile_plan(equations, Layout(4))) == ["all-reduce"] * (1 + 2) + ["all-gather"]


def test_a_norm_after_experts_sends_no_more_than_one_before_them():
    layout, moe = Layout(1, 4, dispatcher="static"), Stage("moe", experts())
    for chain in ((norm("n"), moe), (moe, norm("n"))):
        plan = compile_plan(model_of(Branch((norm("first"), Stage("mlp", DENSE))), Branch(chain)), layout)
        assert collectives(plan) == ["all-gather", "reduce-scatter"]


@pytest.mark.parametrize("layout", [Layout(), Layout(1, 4)], ids=str)
def test_with_no_collective_between_them_modules_take_their_norm_and_their_add(layout):
    plan = compile_plan(decoder(DENSE, DENSE), layout)
    assert plan.body[2:4] == (Run("0.attention", "0.first_norm", adds=True), Run("0.mlp", "0.second_norm", adds=True))
    assert plan.head == (Run("head", "norm"),)
    assert not any(isinstance(step, AddNorm | Move) for step in plan.body)


@pytest.mark.parametrize(
    ("mlp", "layout", "is_deferred"),
    [
        (DENSE, Layout(), True),
        (PLAIN_DENSE, Layout(4), True),
        (DENSE, Layout(4, 1, 1), False),
        (DENSE, Layout(2, 2), False),
        (replace(experts(), piecewise_safe=True), Layout(2, dispatcher="static"), True),
        (replace(experts(), piecewise_safe=True), Layout(2, dispatcher="dynamic"), False),
        (experts(), Layout(), False),  # it may read anything of the batch
        (ModuleSpec(input_placement=Replicate(Group.ATTENTION)), Layout(), False),
        (replace(DENSE, captures_aux=True), Layout(), False),
    ],
)
def test_the_last_block_is_deferred_only_where_nothing_needs_its_other_rows(mlp, layout, is_deferred):
    equations = decoder(DENSE, mlp)
    plan = compile_plan(equations, layout)
    start = plan.last_block(dict(stages_of(equations)))
    assert (start and plan.body[start].module) == ("1.attention" if is_deferred else None)


def test_a_wider_mlp_group_is_reached_by_a_scatter_and_a_gather():
    plan = compile_plan(decoder(DENSE, DENSE), Layout(2, 2, 4))
    assert collectives(plan) == ["all-reduce", *["reduce-scatter", "all-gather"] * 4, "all-gather"]
    assert [move.ranks for move in plan.moves() if move.shards_sent][1:5] == [2, 4, 4, 2]


def test_an_mlp_on_each_rank_alone_sends_less_than_plain_tp():
    sent = [
        sum(move.shards_sent for move in compile_plan(decoder(DENSE, DENSE), Layout(4, 1, dense)).moves())
        for dense in (1, 4)
    ]
    assert sent == [6 + 2 * 6 + 3, 6 + 2 * 12 + 3]


def test_a_captured_hidden_state_is_gathered_for_its_attention_group():
    plan = compile_plan(decoder(DENSE, DENSE), Layout(2, 2, 4), captures=["0"])
    assert plan == compile_plan(decoder(replace(DENSE, captures_aux=True), DENSE), Layout(2, 2, 4))
    gather = plan.body[plan.body.index(Capture()) + 1]
    assert (gather.value, gather.collective, gather.target.ranks) == ("aux", Collective.ALL_GATHER, 2)


def test_dispatch_is_dynamic_where_it_saves_enough_traffic_or_is_named():
    layout, stages = Layout(1, 16, expert_parallel=16), decoder(experts(12.0), experts(12.0))
    plan = compile_plan(stages, layout)
    assert plan.rows_saved == 2 * 15 - 12
    assert collectives(plan.dynamic) == []
    assert [plan.dispatches_dynamically(tokens, 2**12) for tokens in (4, 2**14)] == [False, True]
    assert compile_plan(stages, replace(layout, dispatcher="dynamic")).dispatches_dynamically(1, 1)
    assert not compile_plan(stages, replace(layout, dispatcher="static")).dispatches_dynamically(2**18, 2**12)
    assert not compile_plan(decoder(experts(30.0)), layout).dispatches_dynamically(2**18, 2**12)


@pytest.mark.parametrize(
    ("stages", "problem"),
    [
        (decoder(DENSE)[1:], "begin with an embedding"),
        (decoder(DENSE)[:-1], "end with a head"),
        (decoder(ModuleSpec(input_placement=Partial(Group.DENSE))), "only whole rows"),
    ],
)
def test_a_model_that_cannot_be_planned_is_refused(stages, problem):
    with pytest.raises(ModelError, match=problem):
        compile_plan(stages, Layout(2))


@pytest.mark.parametrize(("name", "problem"), [("7", "no such module"), ("norm", "after the final norm")])
def test_a_capture_that_cannot_be_made_is_refused(name, problem):
    with pytest.raises(ModelError, match=problem):
        compile_plan(decoder(DENSE), Layout(), [name])


@pytest.mark.parametrize("flag", ["--dense-tp-size", "--expert-parallel-size"])
def test_a_group_must_divide_the_ranks(flag):
    with pytest.raises(ConfigError, match=f"{flag} 4 must divide"):
        Layout(3, 2, **{"dense_parallel" if "dense" in flag else "expert_parallel": 4})


def test_cuts_fall_on_blocks_and_may_be_empty():
    assert cut(384, 2, 128) == [range(256), range(256, 384)]
    assert [len(part) for part in cut(200, 4, 128)] == [128, 72, 0, 0]


@pytest.mark.parametrize(("heads", "kv_heads"), [(6, 2), (9, 3), (32, 8), (7, 1), (5, 5)])
def test_any_number_of_ranks_up_to_the_heads_gets_each_head_once_with_its_keys(heads, kv_heads):
    for ranks in range(1, heads + 1):
        cuts = cut_heads(heads, kv_heads, ranks)
        assert [head for queries, _ in cuts for head in queries] == list(range(heads))
        assert len(cuts) == ranks
        assert all({head * kv_heads // heads for head in queries} == set(keys) != set() for queries, keys in cuts)
    with pytest.raises(ConfigError, match=f"above the model's {heads} query heads"):
        cut_heads(heads, kv_heads, heads + 1)
