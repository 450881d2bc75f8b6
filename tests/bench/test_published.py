"""The README and docs/performance.md show what benchmarks/results.json holds."""

import json

import pytest
from PIL import Image

from benchmarks import publish, results
from tests.released.surface import RELEASE


def test_the_pages_show_every_table_as_the_results_have_it():
    figures, shown = results.read(), []
    for page in publish.PAGES:
        text = page.read_text()
        assert publish.filled(text, figures) == text, "run `python -m benchmarks.publish`"
        shown += [name for _, name, _ in publish.BLOCK.findall(text)]
    assert sorted(shown) == sorted(publish.blocks(figures))


@pytest.mark.parametrize("name", [name for name, (field, _) in publish.PLOTS.items() if getattr(results.read(), field)])
def test_a_plot_was_drawn_from_the_results(name):
    with Image.open(publish.ROOT / "docs" / name) as plot:
        assert plot.info["Description"] == publish.plotted(results.read(), publish.PLOTS[name][0])


def test_a_report_of_the_release_replaces_the_figure_that_it_measured():
    figures, report = results.read(), json.loads((RELEASE / "bench_report.json").read_text())
    count = len(figures.workloads)
    report["model"], report["hardware"]["device"] = "Qwen3-8B", "NVIDIA H100 80GB HBM3"
    [measured] = report["measurements"]
    measured["workload"] |= {"turns": [128], "output_tokens": 512}
    measured |= {"seconds": 2 * measured["limit"]["seconds"], "output_tokens_per_second": 1234.4}
    results.add_report(figures, report)
    assert len(figures.workloads) == count
    assert "| Qwen3-8B | bf16 | 1 × (128 in, 512 out) | 1,234 | 50.0% |" in publish.blocks(figures)["workloads"]
    assert "1,234 tokens a second for one user on an H100, 50%" in publish.blocks(figures)["headline"]
    with pytest.raises(ValueError, match="not a report"):
        results.add_report(figures, report | {"format_version": 2})
