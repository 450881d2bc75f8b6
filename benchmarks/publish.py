"""Writes the figures of results.json into README.md and docs/performance.md, and draws their plots.

    python -m benchmarks.publish [REPORT.json ...]

Reports of `tokenloom bench --json` first replace the figures that they measured anew.
"""

import json
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from matplotlib.figure import Figure

from benchmarks.results import Figures, RaceRun, Results, Run, WorkloadRun, add_report, read, write

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "docs" / "performance.md"]
BLOCK = re.compile(r"(<!-- results: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def markdown_table(rows: Sequence[Sequence[str]]) -> str:
    header, *body = (f"| {' | '.join(row)} |".replace("|  ", "| ") for row in rows)
    return "\n".join([header, "|---" * len(rows[0]) + "|", *body])


def _unique(values: Iterable[Any]) -> list[Any]:
    return list(dict.fromkeys(values))


def _mark(own: Figures, beside: Sequence[Figures]) -> str:
    """A dagger on an earlier release's figure, where it stands among newer ones."""
    return " †" if own.release and not all(other.release for other in beside) else ""


def _provenance(figures: Sequence[Figures]) -> str:
    releases = " or ".join(_unique(own.release for own in figures if own.release))
    if not releases:
        return ""
    return f"\n\n{'' if all(own.release for own in figures) else '† '}Measured with release {releases}."


def _pivot(runs: Sequence[Any], by: str, headers: Sequence[str], cells: Callable[[Any], list[str]]) -> str:
    """A table with a group of columns for each value of the field `by`, and a row for each value of the others."""
    fields = [field for field in ("model", "format", "card", "workload") if field != by]
    groups = _unique(getattr(run, by) for run in runs)
    rows: dict[tuple[str, ...], dict[str, list[str]]] = {}
    for run in runs:
        *first, last = cells(run)
        row = rows.setdefault(tuple(getattr(run, field) for field in fields), {})
        row[getattr(run, by)] = [*first, last + _mark(run, runs)]
    header = [*map(str.capitalize, fields), *(text.format(group) for group in groups for text in headers)]
    absent = [""] * len(headers)
    body = [[*names, *(cell for group in groups for cell in row.get(group, absent))] for names, row in rows.items()]
    return markdown_table([header, *body]) + _provenance(runs)


def _loses(run: RaceRun) -> bool:
    return round(run.speed, 2) < 1


def _race_cells(run: RaceRun) -> list[str]:
    seconds = f"{run.peer_seconds:.3f}" if run.peer_seconds else ""
    return [seconds, f"**{run.speed:.2f}**" if _loses(run) else f"{run.speed:.2f}"]


def _workload_cells(run: WorkloadRun) -> list[str]:
    return [f"{run.milliseconds:,} ms" if run.milliseconds else f"{run.tokens_per_second:,}", f"{run.share:.1%}"]


def _sweeps(results: Results) -> str:
    runs = results.sweeps
    if not runs:
        return ""
    users = sorted({step.users for run in runs for step in run.steps})
    rows = []
    for run in runs:
        cells = {s.users: f"**{s.milliseconds:.2f}**" if s.is_marked else f"{s.milliseconds:.2f}" for s in run.steps}
        rows.append([", ".join(run.key) + _mark(run, runs), *(cells.get(count, "") for count in users)])
    table = markdown_table([["ms a step, by users", *map(str, users)], *rows])
    legend = "**Bold** marks a step that is over 5% slower than a larger one."
    return f"{table}{_provenance(runs)}\n\n{legend}\n\n![Shares of the limit, by users](sweeps.png)"


def _start_up(results: Results) -> str:
    runs = results.start_up
    phases = _unique(phase for run in runs for phase in run.phases)
    rows = [
        [
            run.cache.capitalize(),
            run.card,
            *(str(run.phases.get(p, "")) for p in phases),
            f"{run.seconds}{_mark(run, runs)}",
        ]
        for run in runs
    ]
    return markdown_table([["Kernel cache", "Card", *map(str.capitalize, phases), "In all"], *rows]) + _provenance(runs)


def _cpu_speed(results: Results) -> float:
    return results.cpu.tokens_per_second / results.cpu.transformers_tokens_per_second


def _headline(results: Results) -> str:
    def newest(workload: str) -> WorkloadRun:
        runs = [run for run in results.workloads if run.key[:3] == ("Qwen3-8B", "bf16", workload)]
        return min(runs, key=lambda run: run.release is not None)

    one, many = newest("1 × (128 in, 512 out)"), newest("128 × (512 in, 256 out)")
    starts = [run for run in results.start_up if run.cache in ("cold", "warm")]
    start = {run.cache: run.seconds for run in starts}
    speeds, lost = [run.speed for run in results.race], list(filter(_loses, results.race))
    verdict = f"and slower in {len(lost)}" if lost else "and slower in none"
    lines = [
        f"In a [race with {results.peer}](docs/performance.md#beside-vllm), Tokenloom is {min(speeds):.2f} to "
        f"{max(speeds):.2f} times as fast over {len(speeds)} workloads, {verdict}.",
        f"Qwen3-8B's shape decodes at {one.tokens_per_second:,} tokens a second for one user on an {one.card}, "
        f"{one.share:.0%} of the hardware's limit, and at {many.tokens_per_second:,} for 128"
        + ("." if many.card == one.card else f" on an {many.card}."),
        f"From launch to the first token takes {start['warm']:.0f} seconds, or {start['cold']:.0f} the first time. "
        "All of this is with dummy weights.",
        f"On two CPU cores, SmolLM2 decodes {_cpu_speed(results):.2f} times as fast as in transformers.",
    ]
    sources: list[Sequence[Figures]] = [results.race, [one, many], starts, [results.cpu]]
    return "\n".join(f"- {line}{_source(figures)}" for line, figures in zip(lines, sources, strict=True))


def _source(figures: Sequence[Figures]) -> str:
    releases = [own.release for own in figures if own.release]
    if not releases:
        return ""
    return f" ({'From' if len(releases) == len(figures) else 'In part from'} release {releases[0]}.)"


def blocks(results: Results) -> dict[str, str]:
    """The text between each pair of markers in the pages, by its name."""
    cpu = results.cpu
    speeds = [str(cpu.tokens_per_second), str(cpu.transformers_tokens_per_second), f"{_cpu_speed(results):.2f}×"]
    return {name: markdown_table(table.rows) + _provenance([table]) for name, table in results.tables.items()} | {
        "headline": _headline(results),
        "race": _pivot(results.race, "format", [f"{{}}: {results.peer}, s", "{}: our speed"], _race_cells),
        "workloads": _pivot(results.workloads, "card", ["{}", "{}: share"], _workload_cells),
        "sweeps": _sweeps(results),
        "start_up": _start_up(results),
        "cpu": markdown_table([["Tokens a second", "transformers'", "Ratio"], speeds]) + _provenance([cpu]),
    }


def filled(page: str, results: Results) -> str:
    texts = blocks(results)
    return BLOCK.sub(lambda match: f"{match[1]}{texts[match[2]]}\n{match[3]}", page)


def _bars(runs: Sequence[Run], values: Sequence[float], by: str, label: str, number_format: str) -> Figure:
    """Horizontal bars, with a colour for each value of the field `by`."""
    fields = [f for f in ("model", "format", "card", "workload") if f != by and len({getattr(r, f) for r in runs}) > 1]
    names = [", ".join(getattr(run, field) for field in fields) for run in runs]
    rows, groups = _unique(names), _unique(getattr(run, by) for run in runs)
    figure = Figure((8, 1 + 0.17 * len(rows) * len(groups)), layout="constrained")
    axes, height = figure.subplots(), 0.85 / len(groups)
    for index, group in enumerate(groups):
        own = [at for at, run in enumerate(runs) if getattr(run, by) == group]
        places = np.array([rows.index(names[at]) for at in own]) + (index - (len(groups) - 1) / 2) * height
        bars = axes.barh(places, [values[at] for at in own], height, label=group)
        axes.bar_label(bars, fmt=number_format, label_type="center", color="white", fontsize=8)
    axes.axvline(1, color="black", linestyle="--", linewidth=1)
    axes.set_yticks(range(len(rows)), rows, fontsize=9)
    axes.set(ylim=(len(rows) - 0.5, -0.5), xlabel=label)
    figure.legend(loc="outside upper right", ncols=len(groups))
    return figure


def _race_plot(results: Results) -> Figure:
    cards = " and ".join(_unique(run.card for run in results.race))
    label = f"speed over that of {results.peer}, on one {cards}: requests × in × out"
    return _bars(results.race, [run.speed for run in results.race], "format", label, "{:.2f}")


def _shares_plot(results: Results) -> Figure:
    shares = [run.share for run in results.workloads]
    return _bars(results.workloads, shares, "card", "share of the hardware's limit", "{:.0%}")


def _sweeps_plot(results: Results) -> Figure:
    figure = Figure((10, 4.5), layout="constrained")
    axes = figure.subplots()
    for index, run in enumerate(results.sweeps):
        users, shares = [step.users for step in run.steps], [step.share for step in run.steps]
        axes.plot(users, shares, marker="os^D"[index // 10 % 4], markersize=4, label=", ".join(run.key))
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_major_formatter("{x:.0%}")
    axes.set(xlabel="users", ylabel="a decode step's share of the limit", ylim=(0, 1))
    figure.legend(loc="outside right upper", fontsize=8)
    return figure


# Each plot's file, the field of the results that it shows, and what draws it.
PLOTS = {
    "race.png": ("race", _race_plot),
    "shares.png": ("workloads", _shares_plot),
    "sweeps.png": ("sweeps", _sweeps_plot),
}


def plotted(results: Results, field: str) -> str:
    """A plot carries its figures in its metadata, so that a stale one can be told."""
    return msgspec.json.encode(getattr(results, field)).decode()


def main(reports: Sequence[str]) -> None:
    results = read()
    for path in reports:
        try:
            add_report(results, json.loads(Path(path).read_bytes()))
        except (OSError, ValueError) as error:
            sys.exit(f"{path} cannot be added: {error}.")
    write(results)
    for page in PAGES:
        page.write_text(filled(page.read_text(encoding="utf-8"), results), encoding="utf-8")
    for name, (field, draw) in PLOTS.items():
        if getattr(results, field):
            draw(results).savefig(ROOT / "docs" / name, dpi=100, metadata={"Description": plotted(results, field)})


if __name__ == "__main__":
    main(sys.argv[1:])
