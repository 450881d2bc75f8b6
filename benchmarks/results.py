"""results.json: every published figure. Reads and writes it, and takes in the reports of `tokenloom bench --json`."""

import json
import re
from pathlib import Path
from typing import Any, Literal

import msgspec

from tokenloom.bench.workloads import Workload

PATH = Path(__file__).with_name("results.json")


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
    device = report["hardware"]["device"]
    card = found[0] if (found := re.search(r"\b[A-Z]\d{2,3}S?\b", device)) else device
    if report["kind"] == "bench start":
        suffix = "" if report["settings"].get("load_format") == "dummy" else ", from files"
        for cache, phases in report["phases"].items():
            rounded = {phase: round(seconds, 1) for phase, seconds in phases.items()}
            seconds = round(report["seconds"][cache], 1)
            put(results.start_up, StartUp(cache=cache + suffix, card=card, phases=rounded, seconds=seconds))
        return
    names = {"model": Path(report["model"]).name, "format": _format_of(report), "card": card}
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


def _format_of(report: dict[str, Any]) -> str:
    settings = report["settings"]
    if "weight_block_size" in settings.get("hf_overrides", {}).get("quantization_config", {}):
        return "block fp8"
    return settings.get("quantization") or ("MXFP4" if "gpt-oss" in report["model"] else "bf16")
