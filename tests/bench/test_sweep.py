"""`tokenloom bench sweep`. Nothing here depends on how fast anything is."""

import json
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from benchmarks import publish, results
from tests.bench.test_workbench import H100, known_ceilings, run  # noqa: F401
from tests.models.tiny import FAMILIES
from tests.oracle import TINY
from tests.server.served_process import DUMMY
from tests.text.toy_model import write_toy_model
from tokenloom import TokenloomError
from tokenloom.bench import sweep
from tokenloom.bench.sweep import Point, Size, Sweep
from tokenloom.cli.main import app
from tokenloom.workers.local import LocalEngine

pytestmark = pytest.mark.usefixtures("known_ceilings")


@pytest.fixture
def swept(run, tmp_path):  # noqa: F811
    model = write_toy_model(tmp_path / "model")
    return lambda *flags: run("bench", "sweep", model, *DUMMY, "--repeats", 1, *flags)


def sizes(points):
    return [(point["phase"], point["users"], point["context"]) for point in points]


def test_a_point_is_marked_only_by_a_larger_one_of_its_phase_that_is_over_five_percent_faster():
    times = {(1, 100): 1.04, (2, 100): 1.2, (4, 100): 1.1, (1, 200): 1.0, (2, 200): 1.12, (4, 200): 3.0}
    points = [Point("decode", *size, seconds, 0, 0, 0) for size, seconds in times.items()]
    whole = Sweep([*points, Point("prefill", 1, 300, 0.1, 0, 0, 0)])
    marks = {(point.users, point.context): whole.slower_than(point) for point in whole.points}
    assert {size: larger for size, larger in marks.items() if larger} == {(2, 100): Size("decode", 4, 100)}


def test_only_steady_steps_are_timed_and_each_prompt_is_prefilled_once(swept, monkeypatch, tmp_path):
    """On a clock that charges 1 ms for each user of a step, 9 ms for two, and a second for a prompt."""
    clock, poll = SimpleNamespace(now=0.0, prompt_tokens=0), LocalEngine.poll

    def charged_poll(engine):
        events = poll(engine)
        clock.now += 9e-3 if len(events) == 2 else 1e-3 * len(events)
        clock.now += 1.0 if engine.stats.prompt_tokens > clock.prompt_tokens else 0.0
        clock.prompt_tokens = engine.stats.prompt_tokens
        return events

    monkeypatch.setattr(LocalEngine, "poll", charged_poll)
    monkeypatch.setattr(sweep, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    flags = ["--batch-size", "5,1,2,2", "--context", "40,600", "--input-len", "none", "--plot", tmp_path / "sweep.png"]
    report, output = swept(*flags)
    points = report["points"]
    assert sizes(points) == [("decode", users, context) for context in (40, 600) for users in (1, 2, 5)]
    assert [point["seconds"] for point in points] == pytest.approx([1e-3, 9e-3, 5e-3] * 2)
    assert [point["slower_than"] and point["slower_than"]["users"] for point in points] == [None, 5, None] * 2
    assert output.count("! slower than 5 ×") == 2
    assert clock.prompt_tokens == 5 * (40 + 600)
    weights = 4 * (4 * 32 * 32 + 3 * 32 * 64 + 512 * 32)
    for point in points:
        assert 0 < point["mean_context"] - point["context"] < 30
        assert point["tokens_per_second"] == pytest.approx(point["users"] / point["seconds"])
        limit = (weights + point["users"] * point["mean_context"] * 2 * 32 * 4) / H100.read_bytes_per_second
        assert point["share_of_limit"] == pytest.approx(limit / point["seconds"], rel=0.02)
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")

    figures = results.read()
    results.add_report(figures, report)
    [row] = [row for row in publish.blocks(figures)["sweeps"].splitlines() if "float32, context 600" in row]
    assert [cell.strip() for cell in row.split("|")[2:] if cell.strip()] == ["1.00", "**9.00**", "5.00"]
    with pytest.raises(ValueError, match="it sets logprobs"):
        results.add_report(figures, report | {"sampling": {"logprobs": 5}})


@pytest.mark.parametrize(
    ("flags", "measured", "reason"),
    [
        (["--max-num-seqs", 3], [1, 2], "only 3 run at once"),
        (["--num-gpu-blocks-override", 20], [1, 2], "the KV cache is too small"),  # foreseen
        (
            ["--num-gpu-blocks-override", 32, "--repeats", 20],
            [1],
            "the KV cache is too small",
        ),  # found as the replies grow
        (["--max-model-len", 120], [1], "context ends at 120"),
    ],
)
def test_points_that_do_not_fit_are_named_and_the_sweep_goes_on(swept, flags, measured, reason):
    report, output = swept("--batch-size", "1,2,4,8", "--context", "100,5000", "--input-len", "16,5000", *flags)
    assert sizes(report["points"]) == [("prefill", 1, 16), *(("decode", users, 100) for users in measured)]
    assert len(report["points"]) + len(report["skipped"]) == 2 + 8
    assert reason in report["skipped"][1]["reason"] and reason in output
    assert all("context ends" in skipped["reason"] for skipped in report["skipped"] if skipped["context"] == 5000)


def test_a_hybrid_with_experts_and_drafts_counts_the_tokens_of_a_step(swept, tmp_path):
    model_type, settings = FAMILIES["qwen3_next"]
    config = {"model_type": model_type} | TINY | settings | {"vocab_size": 4}
    (tmp_path / "model" / "config.json").write_text(json.dumps(config))
    drafts = ["--speculative-config", '{"method": "ngram", "adaptive": false}', "--skip-tokenizer-init"]
    report, _ = swept("--batch-size", "1,3", "--context", "20,30", "--input-len", "none", "--logprobs", 2, *drafts)
    assert (len(report["points"]), report["skipped"]) == (4, [])
    assert max(point["tokens_per_second"] * point["seconds"] / point["users"] for point in report["points"]) > 1.1


@pytest.mark.opt_in
def test_ranks_in_other_processes_are_swept_too(swept):
    report, _ = swept("--batch-size", "1,4,8", "--context", "30,60", "--input-len", 16, "-dp", 2, "--max-num-seqs", 3)
    assert sizes(report["points"])[1:] == [("decode", users, context) for context in (30, 60) for users in (1, 4)]
    assert sizes(report["skipped"]) == [("decode", 8, 30), ("decode", 8, 60)]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--context", "1,x"], "--context takes numbers above 0"),
        (["--context", "none", "--input-len", "none"], "nothing to measure"),
        (["--logprobs", "99"], "logprobs must be between"),
        (["--context", "5000", "--input-len", "none"], "No point of the sweep fits"),
    ],
)
def test_a_sweep_that_cannot_run_is_refused_by_its_cause(tmp_path, flags, cause):
    with pytest.raises(TokenloomError, match=cause):
        CliRunner().invoke(
            app, ["bench", "sweep", str(write_toy_model(tmp_path)), *DUMMY, *flags], catch_exceptions=False
        )
