import json

import msgspec
import pytest
from typer.testing import CliRunner

from tests.oracle import save_random_model
from tests.workers.fault_plugin import install_fault
from tokenloom.bench import layout_check
from tokenloom.bench.link_times import FusedTimes, Machine
from tokenloom.cli.main import app
from tokenloom.core.errors import ConfigError, EngineDeadError, TokenloomError
from tokenloom.core.options import engine_options

CPUS = Machine(
    hardware={}, has_graphs=False, rounds_coarsely=False, header_seconds=0, collectives=[], fused_reductions=[]
)
STORED = {
    "format_version": 1,
    "kind": "check",
    "collectives": [{"ranks": 2, "latency_seconds": 1e-3, "bytes_per_second": 450e9}],
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_random_model(folder, "llama")
    return folder


def run(*arguments):
    return CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False).stdout


def seconds_by_layout(*flags):
    ranked = run("plan", "Llama-3.2-1B", "--hf-overrides", '{"num_hidden_layers": 2}', "--gpus", 2, "--json", *flags)
    return {estimate["flags"]: estimate["seconds_per_token"] for estimate in json.loads(ranked)["estimates"]}


def test_a_layout_is_compared_with_one_rank_and_plan_takes_its_times(folder, tmp_path):
    times = tmp_path / "times.json"
    printed = run("check", folder, "--device", "cpu", "-tp", 2, "--json", times)
    assert "right over 2 ranks" in printed and "Every stage that ran has passed" in printed
    stored = json.loads(times.read_text())
    alone, eager, *others = stored["stages"]
    assert (alone["stage"], eager["stage"], eager["compared_with"]) == ("one rank", "eager", "one rank")
    assert 0 < eager["difference"] < 1e-4  # the same model, summed in another order
    assert eager["seconds_per_token"] > 0
    assert [stage["stage"] for stage in others if stage["skipped"]] == [
        "decode graphs",
        "piecewise graphs",
        "fused reduction",
    ]
    [group] = stored["collectives"]
    assert seconds_by_layout("--times", times)["--tensor-parallel-size 2"] > 6 * group["latency_seconds"]


def test_a_rank_that_computes_something_else_fails_its_stage(folder, tmp_path, monkeypatch):
    install_fault(tmp_path, monkeypatch, "weights:1")
    stages = layout_check.stages(engine_options(folder, device="cpu", tensor_parallel_size=2), CPUS)
    with pytest.raises(TokenloomError, match=r'stage "eager" failed\. Its logprobs differ from those of "one rank"'):
        list(layout_check.run_stages(stages, CPUS, None))


def test_a_collective_that_is_wrong_is_found_before_any_weights_load(folder, tmp_path, monkeypatch):
    install_fault(tmp_path, monkeypatch, "sums:1")
    with pytest.raises(
        EngineDeadError, match=r'"collectives" failed\. The all-reduce over 2 ranks gave a wrong result'
    ):
        run("check", folder, "--device", "cpu", "-tp", 2)


def test_on_cards_each_stage_adds_one_feature():
    fused = FusedTimes(ranks=2, max_tokens=8, problem="", seconds={})
    cards = msgspec.structs.replace(CPUS, has_graphs=True, fused_reductions=[fused])
    stages = layout_check.stages(engine_options("model", tensor_parallel_size=2), cards)
    assert not any(stage.why_not for stage in stages)
    features = [
        (own.world_size > 1, not own.enforce_eager, own.piecewise_graphs and not own.enforce_eager, not own.kernels)
        for own in (stage.options for stage in stages)
    ]
    assert features == [tuple(feature < count for feature in range(4)) for count in range(5)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_measured_times_replace_the_guesses(tmp_path, encoding):
    (tmp_path / "times").write_text(json.dumps(STORED), encoding)
    guessed, measured = seconds_by_layout(), seconds_by_layout("--times", tmp_path / "times")
    assert measured["--data-parallel-size 2"] == guessed["--data-parallel-size 2"]
    # After the embedding, twice in each layer, and for the logits.
    assert measured["--tensor-parallel-size 2"] - guessed["--tensor-parallel-size 2"] == pytest.approx(6 * 988e-6)


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (None, "cannot be read"),
        ("{", "is not JSON"),
        ([], "does not hold the results of a check"),
        (STORED | {"format_version": 2}, "has format_version 2"),
        (STORED | {"collectives": []}, "no times of collectives"),
        (STORED | {"collectives": [STORED["collectives"][0] | {"bytes_per_second": 0}]}, "bytes_per_second"),
    ],
)
def test_a_bad_file_of_times_is_refused(tmp_path, content, problem):
    if content is not None:
        (tmp_path / "times").write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(ConfigError, match=problem):
        seconds_by_layout("--times", tmp_path / "times")
