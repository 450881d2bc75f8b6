import json
import shlex

import pytest
from typer.testing import CliRunner

from tokenloom.cli.main import app
from tokenloom.core.errors import ConfigError

TWO_LAYERS = ("--hf-overrides", '{"num_hidden_layers": 2}')


def run(*arguments):
    result = CliRunner().invoke(app, ["plan", *arguments], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def report(*arguments):
    return json.loads(run(*arguments, "--json"))


def test_a_layout_shows_its_steps_its_traffic_and_each_ranks_memory():
    shown = report("Qwen3-8B", "-tp", "3")
    reductions = [step for step in shown["steps"] if step["step"].startswith("all-reduce")]
    assert len(reductions) == 1 + 2 * 36
    assert {step["placements"] for step in reductions} == {"Partial(3) → Replicate(3)"}
    assert shown["bytes_sent_per_token"] == pytest.approx(2 / 3 * (len(reductions) * 2 * 4096 + 151936) * 2)
    # Eight KV heads of 128, keys and values, in 36 layers of bf16.
    assert [rank["cache_bytes_per_token"] for rank in shown["ranks"]] == [n * 128 * 2 * 36 * 2 for n in (3, 3, 2)]
    assert sum(rank["weight_bytes"] for rank in shown["ranks"]) == pytest.approx(2 * 8.19e9, rel=0.01)
    assert shown["dynamic_dispatch"] is None


def test_the_table_folds_layers_that_are_alike():
    text = run("Qwen3-8B", "-tp", "2")
    assert "1-35" in text
    assert text.count("self_attn") == 2


@pytest.mark.parametrize(
    ("arguments", "gigabytes"),
    [(["Qwen3-30B-A3B"], 61.1), (["gpt-oss-20b"], 13.8), (["Qwen3-8B", "--quantization", "fp8"], 9.4)],
)
def test_weights_count_as_they_are_stored(arguments, gigabytes):
    assert report(*arguments)["ranks"][0]["weight_bytes"] == pytest.approx(gigabytes * 1e9, rel=0.01)


def test_expert_parallel_shows_where_dynamic_dispatch_begins_and_what_it_saves():
    layout = ("Qwen3-30B-A3B", "-dp", "16", "--enable-expert-parallel", *TWO_LAYERS)
    static, dynamic = report(*layout), report(*layout, "--moe-dispatcher", "dynamic")
    assert static["bytes_sent_per_token"] == 2 * (2 * 15 * 2048 * 2)
    assert static["dynamic_dispatch"]["bytes_sent_per_token"] == dynamic["bytes_sent_per_token"]
    assert 0 < dynamic["bytes_sent_per_token"] < 2 * (2 * 8 * 2048 * 2)
    assert static["dynamic_dispatch"]["from_tokens"] > dynamic["dynamic_dispatch"]["from_tokens"] == 1
    assert sum("all-to-all" in step["step"] for step in dynamic["steps"]) == 2
    assert "all-to-all" in run(*layout)


def test_one_long_prompt_among_idle_groups_is_dispatched_dynamically():
    shown = report("Qwen3-30B-A3B", "-dp", "8", "--enable-expert-parallel", *TWO_LAYERS)
    assert shown["dynamic_dispatch"]["from_tokens"] == 1703  # by the mean shard it would be eight times as many


def test_recurrent_states_are_counted():
    one, two = (report("Qwen3.5-35B-A3B", "-tp", ranks)["ranks"][0]["state_bytes"] for ranks in "12")
    assert one == 2 * two > 30 * 32 * 128 * 128 * 2


def test_the_ranking_tries_every_layout_and_each_estimate_is_of_its_own_launch_line():
    model = ("Qwen3-30B-A3B", "--hf-overrides", '{"num_hidden_layers": 2, "mlp_only_layers": [0]}')
    ranked = report(*model, "--gpus", "3")
    assert len({estimate["flags"] for estimate in ranked["estimates"]}) == 2 * 2 * 2
    for estimate in ranked["estimates"]:
        fullest = max(rank["weight_bytes"] for rank in report(*model, *estimate["flags"].split())["ranks"])
        assert estimate["weight_bytes"] == pytest.approx(fullest, rel=1e-3)
    assert shlex.split(ranked["launch"])[:-1] == [
        *("tokenloom", "serve", model[0]),
        *ranked["estimates"][0]["flags"].split(),
        "--hf-overrides",
    ]


def test_layouts_that_fit_come_first_and_tp_is_the_faster_for_one_request():
    small = report("Qwen3-8B", "--gpus", "2", "--gpu-memory", "16")["estimates"]
    assert [estimate["fits"] for estimate in small] == [True, True, False, False]
    seconds = {e["flags"]: e["seconds_per_token"] for e in report("Qwen3-8B", "--gpus", "2")["estimates"]}
    assert 15.1e9 / 3350e9 < seconds["--data-parallel-size 2"] > seconds["--tensor-parallel-size 2"]


def test_the_ranking_says_that_it_estimates_and_when_nothing_fits():
    text = run("Qwen3-30B-A3B", "--gpus", "1", "--gpu", "rtx4090")
    assert "estimates, not measurements" in text
    assert "No layout fits" in text


def test_layouts_with_more_ranks_than_heads_are_left_out():
    estimates = report("Llama-3.2-1B", "--gpus", "37", *TWO_LAYERS)["estimates"]
    assert len(estimates) == 2
    assert not any("--tensor-parallel-size" in estimate["flags"] for estimate in estimates)


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (["--gpus", "2", "--gpu", "abacus"], "no figures for 'abacus'"),
        (["--gpus", "2", "-tp", "2"], "cannot go with"),
        (["-tp", "33"], "above the model's 32 query heads"),
        (["-tp", "4", "--expert-parallel-size", "3"], "must divide"),
    ],
)
def test_what_cannot_work_is_refused(arguments, problem):
    with pytest.raises(ConfigError, match=problem):
        run("Qwen3-8B", *arguments)
