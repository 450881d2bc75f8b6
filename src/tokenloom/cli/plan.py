"""`tokenloom plan`: a layout's steps and memory, or the best layout for some cards."""

import json
import shlex
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tokenloom.cli.engine_flags import EngineSettings, with_engine_flags
from tokenloom.cli.tables import number, print_table
from tokenloom.core.errors import ConfigError
from tokenloom.core.options import engine_options

if TYPE_CHECKING:
    from tokenloom.bench.link_times import GroupTimes
    from tokenloom.bench.planner import Estimate, GpuFigures, LayoutStudy

LAYOUT_FLAGS = (
    "tensor_parallel_size",
    "data_parallel_size",
    "dense_tp_size",
    "enable_expert_parallel",
    "expert_parallel_size",
    "moe_dispatcher",
)
MODEL_FLAGS = ("revision", "hf_overrides", "dtype", "quantization", "kv_cache_dtype", "gpu_memory_utilization")
_PICTURE_FLAGS = ("language_model_only", "mm_processor_kwargs")
_GIB = 2**-30


@with_engine_flags(LAYOUT_FLAGS + MODEL_FLAGS + _PICTURE_FLAGS)
def plan(
    model: Annotated[str, typer.Argument(help="A Hugging Face name, a folder or a preset. Only its config is read.")],
    settings: EngineSettings,
    gpus: Annotated[int | None, typer.Option(min=1, help="Rank every layout for this many cards.")] = None,
    gpu: Annotated[str, typer.Option(help="Their kind.")] = "h100",
    gpu_memory: Annotated[float | None, typer.Option(min=0.1, help="Your own figure: GiB.")] = None,
    gpu_bandwidth: Annotated[float | None, typer.Option(min=0.1, help="Your own figure: GB/s of memory.")] = None,
    gpu_tflops: Annotated[float | None, typer.Option(min=0.1, help="Your own figure: dense bf16 TFLOP/s.")] = None,
    gpu_link: Annotated[float | None, typer.Option(min=0.1, help="Your own figure: GB/s between cards.")] = None,
    times: Annotated[Path | None, typer.Option(help="Times of collectives, from `tokenloom check --json`.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show a layout's steps, traffic and memory, or find the best layout. Needs no GPU."""
    from tokenloom.bench import report
    from tokenloom.bench.link_times import read_times
    from tokenloom.bench.planner import CARDS, LayoutStudy, rank_layouts
    from tokenloom.loading.config_files import ConfigFiles
    from tokenloom.models.describe import describe_model
    from tokenloom.runner.vision import plan_tower

    if gpu.lower() not in CARDS:
        raise ConfigError(f"There are no figures for {gpu!r}, only for {', '.join(CARDS)}. Give your own with --gpu-*.")
    if gpus and settings.keys() & set(LAYOUT_FLAGS):
        raise ConfigError("--gpus tries every layout, so it cannot go with flags that name one.")
    if times is not None and not gpus:
        raise ConfigError("--times serves the ranking of layouts, so it needs --gpus.")
    measured = {} if times is None else read_times(times)
    options = engine_options(model, **settings)
    files = ConfigFiles(options, config_only=True)
    description = describe_model(files)
    tower, about_pictures = plan_tower(files, description)
    content: dict[str, Any]
    if gpus:
        own = {"memory_gib": gpu_memory, "bandwidth_gbs": gpu_bandwidth, "tflops": gpu_tflops, "link_gbs": gpu_link}
        card = replace(CARDS[gpu.lower()], **{name: value for name, value in own.items() if value})
        estimates = rank_layouts(description, options, gpus, card, measured, tower)
        launch = _launch_line(model, settings, estimates[0].flags) if estimates[0].fits else None
        content = {"card": card, "estimates": estimates, "launch": launch, "collectives": [*measured.values()]}
    else:
        content = _describe_layout(LayoutStudy(description, options))
    if as_json:
        content["vision_tower"] = tower and tower._asdict()
        print(report.as_json({"format_version": report.FORMAT_VERSION, "kind": "plan", "model": model} | content))
    elif gpus:
        _print_ranking(**content)
    else:
        _print_layout(**content)
    if about_pictures and not as_json:
        print(f"\n{about_pictures}")


def _launch_line(model: str, settings: EngineSettings, layout_flags: str) -> str:
    words = ["tokenloom", "serve", model, *layout_flags.split()]
    for name, value in settings.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words += [f"--{flag}"] if value else []
        else:
            words += [f"--{flag}", json.dumps(value) if isinstance(value, dict) else str(value)]
    return shlex.join(words)


def _describe_layout(study: "LayoutStudy") -> dict[str, Any]:
    steps, start = list(study.describe_steps(dynamic=study.layout.dispatcher == "dynamic")), study.dynamic_from
    sent_dynamically = sum(sent for *_, sent in study.describe_steps(dynamic=True))
    return {
        "steps": [step._asdict() for step in steps],
        "bytes_sent_per_token": sum(sent for *_, sent in steps),
        "dynamic_dispatch": start and {"from_tokens": start, "bytes_sent_per_token": sent_dynamically},
        "ranks": [
            dict(zip(("weight_bytes", "cache_bytes_per_token", "state_bytes"), held, strict=True))
            for held in study.memory()
        ],
    }


def _print_layout(
    steps: list[dict[str, Any]],
    bytes_sent_per_token: float,
    dynamic_dispatch: dict[str, float] | None,
    ranks: list[dict[str, int]],
) -> None:
    layers: dict[str, list[tuple[str, str, str]]] = {}
    for step in steps:
        layer = step["layer"]
        sent = number(step["bytes_sent_per_token"] or None, ",.0f")
        layers.setdefault(layer, []).append((step["step"].replace(f"{layer}.", ""), step["placements"], sent))
    rows = []
    for lines, alike in groupby(layers, key=layers.__getitem__):
        first, *others = (name.rpartition(".")[2] for name in alike)
        label = "" if not first.isdecimal() else f"{first}-{others[-1]}" if others else first
        rows += [(label if index == 0 else "", *line) for index, line in enumerate(lines)]
    print_table(["layers", "step", "placement", "bytes sent a token"], rows, left=3)
    print(f"\nEach rank sends {bytes_sent_per_token:,.0f} bytes a token.")
    if dynamic_dispatch:
        print(
            f"Prefill steps of {dynamic_dispatch['from_tokens']:,} or more tokens in some group reach their experts "
            f"by all-to-all and send {dynamic_dispatch['bytes_sent_per_token']:,.0f}; "
            "decode steps are dispatched statically."
        )
    print()
    memory = [
        (
            rank,
            number(held["weight_bytes"], ".2f", _GIB),
            number(held["cache_bytes_per_token"], ",.1f", 1 / 1024),
            number(held["state_bytes"] or None, ",.1f", 2**-20),
        )
        for rank, held in enumerate(ranks)
    ]
    print_table(["rank", "weights GiB", "cache KiB a token", "state MiB"], memory)


def _print_ranking(
    card: "GpuFigures", estimates: "list[Estimate]", launch: str | None, collectives: "list[GroupTimes]"
) -> None:
    from tokenloom.bench.planner import CONTEXT

    rows = [
        (
            e.flags or "(one rank)",
            "yes" if e.fits else "no",
            number(e.weight_bytes, ".1f", _GIB),
            *(
                (
                    f"{e.cache_tokens:,}",
                    number(e.seconds_per_token, ".2f", 1e3),
                    number(e.tokens_per_second, ",.0f"),
                    e.requests,
                )
                if e.fits
                else "----"
            ),
        )
        for e in estimates
    ]
    print_table(
        ["layout", "fits", "GiB a rank", "cache tokens", "ms a token alone", "tok/s in all", "at requests"], rows
    )
    print(
        f"\nThese are estimates, not measurements: decoding at a context of {CONTEXT}, on cards of "
        f"{card.memory_gib:g} GiB, {card.bandwidth_gbs:g} GB/s, {card.tflops:g} TFLOP/s "
        f"and {card.link_gbs:g} GB/s between them."
    )
    if collectives:
        sizes = ", ".join(str(group.ranks) for group in collectives)
        print(f"Collectives in groups of {sizes} ranks take the times that were measured.")
    print(
        f"The best by throughput over latency:\n\n  {launch}"
        if launch
        else "No layout fits. Try more cards or, for a 16-bit checkpoint, --quantization fp8."
    )
