"""The tower in `tokenloom plan`."""

import json

from typer.testing import CliRunner

from tokenloom.cli.main import app


def plan(folder, *flags):
    result = CliRunner().invoke(app, ["plan", str(folder), *flags], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout) if "--json" in flags else result.stdout


def test_a_plan_counts_the_tower_unless_only_the_language_model_runs(qwen):
    tower = qwen.model.model.visual
    held = 2 * sum(parameter.numel() for parameter in tower.parameters()) + sum(x.nbytes for x in tower.buffers())
    flags = ("--gpus", "1", "--dtype", "bfloat16", "--json")
    seeing, reading = plan(qwen.folder, *flags), plan(qwen.folder, *flags, "--language-model-only")
    assert (seeing["vision_tower"]["weight_bytes"], reading["vision_tower"]) == (held, None)
    [with_tower], [without] = seeing["estimates"], reading["estimates"]
    assert with_tower["weight_bytes"] == without["weight_bytes"] + held
    assert with_tower["cache_tokens"] < without["cache_tokens"]
    assert reading["launch"].endswith(" --language-model-only")
    assert "The vision tower takes" in plan(qwen.folder)
