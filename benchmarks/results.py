"""results.json: every published figure. Reads and writes it, and takes in the reports of `tokenloom bench --json`."""

import json
import re
from itertools import groupby
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec

from tokenloom.bench.workloads import Workload

PATH = Path(__file__).with_name("results.json")
_USUAL_FLAGS = {"load_format", "quantization", "hf_overrides", "device", "seed", "skip_tokenizer_init", "max_model_len"}
_GREEDY = {"temperature": 0, "top_p": 1, "logprobs": None}


class Figures(msgspec.Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    release: str | None = None  # set on figures that an earlier release gave, and that have not been measured since


class Run(Figures, kw_only=True):
    """Figures for a model on a card. A later run with the same `key` replaces this one."""

    model: str
    format: str
    workload: str
    card: str

    @property
    def key(self) -> tuple[str, ...]:
        return self.model, self.format, self.workload, self.card


class RaceRun(Run, kw_only=True):
    peer_seconds: float | None = None
    speed: float  # the peer's time over ours


class WorkloadRun(Run, kw_only=True):
    tokens_per_second: int | None = None
    milliseconds: int | None = None  # in their place, for a prefill
    share: float


class Step(NamedTuple):
    users: int
    milliseconds: float
    share: float
    is_marked: bool  # as over 5% slower than a larger point


class SweepRun(Run, kw_only=True):
    steps: list[Step]


class StartUp(Figures, kw_only=True):
    cache: str
    card: str
    phases: dict[str, float]
    seconds: float

    @property
    def key(self) -> str:
        return self.cache


class Cpu(Figures, kw_only=True):
    tokens_per_second: float
    transformers_tokens_per_second: float


class Table(Figures, kw_only=True):
    """Figures from a script that writes no report. The first row is the header."""

    rows: list[list[str]]


class Results(msgspec.Struct, forbid_unknown_fields=True):
    format_version: Literal[1]
    peer: str
    race: list[RaceRun]
    workloads: list[WorkloadRun]
    sweeps: list[SweepRun]
    start_up: list[StartUp]
    cpu: Cpu
    tables: dict[str, Table]


def read(path: Path = PATH) -> Results:
    return msgspec.json.decode(path.read_bytes(), type=Results)


def write(results: Results, path: Path = PATH) -> None:
    path.write_text(_one_row_a_line(msgspec.to_builtins(results)) + "\n", encoding="utf-8")


def _one_row_a_line(value: Any, indent: str = "", is_row: bool = False) -> str:
    if is_row or not value or not isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False)
    inner = indent + "  "
    if isinstance(value, list):
        return "[\n" + ",\n".join(inner + _one_row_a_line(row, is_row=True) for row in value) + f"\n{indent}]"
    entries = (f'{inner}"{key}": {_one_row_a_line(entry, inner)}' for key, entry in value.items())
    return "{\n" + ",\n".join(entries) + f"\n{indent}}}"


def put(rows: list[Any], row: Any) -> None:
    """Replaces the row with the same key, or else appends."""
    index = next((index for index, old in enumerate(rows) if old.key == row.key), len(rows))
    rows[index : index + 1] = [row]


def add_report(results: Results, report: dict[str, Any]) -> None:
    if report.get("format_version") != 1 or not report.get("kind", "").startswith("bench"):
        raise ValueError("it is not a report of `tokenloom bench --json`, version 1")
    sampling = {name for name, value in report.get("sampling", {}).items() if value != _GREEDY[name]}
    if unusual := sorted(sampling | report["settings"].keys() - _USUAL_FLAGS):
        raise ValueError(f"the published figures are for default flags, and it sets {', '.join(unusual)}")
    device = report["hardware"]["device"]
    card = found[0] if (found := re.search(r"\b[A-Z]\d{2,3}S?\b", device)) else device
    weight_format = report.get("weight_format") or report["settings"].get("quantization", "bf16")
    names = {"model": Path(report["model"]).name.rpartition("--")[2], "format": weight_format, "card": card}
    if report["kind"] == "bench start":
        _add_start_up(results, report, card)
    elif report["kind"] == "bench sweep":
        _add_sweep(results, report, names)
    else:
        _add_workloads(results, report, names)


def _add_start_up(results: Results, report: dict[str, Any], card: str) -> None:
    suffix = "" if report["settings"].get("load_format") == "dummy" else ", from files"
    for cache, phases in report["phases"].items():
        rounded = {phase: round(seconds, 1) for phase, seconds in phases.items()}
        seconds = round(report["seconds"][cache], 1)
        put(results.start_up, StartUp(cache=cache + suffix, card=card, phases=rounded, seconds=seconds))


def _add_sweep(results: Results, report: dict[str, Any], names: dict[str, str]) -> None:
    """Its decode steps: one row for each context."""
    decodes = (point for point in report["points"] if point["phase"] == "decode")
    for context, points in groupby(decodes, key=lambda point: point["context"]):
        steps = [
            Step(p["users"], round(p["seconds"] * 1e3, 2), round(p["share_of_limit"], 3), p["slower_than"] is not None)
            for p in points
        ]
        put(results.sweeps, SweepRun(**names, workload=f"context {context:,}", steps=steps))


def _add_workloads(results: Results, report: dict[str, Any], names: dict[str, str]) -> None:
    for measured in report["measurements"]:
        workload = msgspec.convert(measured["workload"], Workload)
        is_prefill = workload.output_tokens == 1
        # The table is of greedy runs in process, and a prefill's time is that of one prompt.
        if measured["target"] != "tokenloom" or workload.temperature or (is_prefill and len(workload.turns) > 1):
            continue
        share = round(measured["limit"]["seconds"] / measured["seconds"], 3)
        run = WorkloadRun(**names, workload=str(workload), share=share)
        if is_prefill:
            run.milliseconds = round(measured["seconds"] * 1e3)
        else:
            run.tokens_per_second = round(measured["output_tokens_per_second"])
        put(results.workloads, run)
