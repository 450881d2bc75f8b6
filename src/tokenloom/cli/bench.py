"""`tokenloom bench`: workloads, as shares of the device's limit."""

from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple

import typer

from tokenloom.cli.engine_flags import EngineSettings, with_engine_flags
from tokenloom.cli.tables import JsonFile, PlotFile, check_result_files, number, print_table
from tokenloom.core.errors import ConfigError
from tokenloom.core.sampling_params import SamplingParams

if TYPE_CHECKING:
    from tokenloom.bench.benchmark import Results
    from tokenloom.bench.sweep import Sweep

app = typer.Typer(help="Measure workloads against the hardware's limit.", no_args_is_help=True)

Model = Annotated[str, typer.Argument(help="A Hugging Face name, a folder or, with --load-format dummy, a preset.")]


class _Size(NamedTuple):
    users: int
    input_len: int
    output_len: int
    turns: int = 1
    turn_len: int = 0


# For each workload: what it shows, its size on a GPU, and its size on a CPU.
_WORKLOADS = {
    "decode": ("One user's speed.", _Size(1, 128, 512), _Size(1, 32, 64)),
    "prefill": ("The time to read a long prompt.", _Size(1, 8192, 1), _Size(1, 512, 1)),
    "throughput": ("Many users at once.", _Size(128, 512, 256), _Size(16, 64, 32)),
    "agentic": ("Long conversations that grow.", _Size(4, 50_000, 500, 4, 800), _Size(2, 1000, 20, 3, 80)),
}


def _add_workload(name: str, summary: str, on_gpu: _Size, on_cpu: _Size) -> None:
    @app.command(name, help=f"{summary} On a GPU: {on_gpu.users} × ({on_gpu.input_len} in, {on_gpu.output_len} out).")
    @with_engine_flags()
    def command(
        model: Model,
        settings: EngineSettings,
        batch_size: Annotated[str | None, typer.Option(help="Users at once. A list such as 1,16,64 sweeps.")] = None,
        input_len: Annotated[int | None, typer.Option(min=1, help="Prompt tokens of the first turn.")] = None,
        output_len: Annotated[int | None, typer.Option(min=1, help="Tokens of each reply.")] = None,
        turns: Annotated[int | None, typer.Option(min=1, help="Turns of each conversation.")] = None,
        turn_len: Annotated[int | None, typer.Option(min=1, help="Prompt tokens that each later turn adds.")] = None,
        temperature: float = 0.0,
        top_p: float = 1.0,
        repeats: Annotated[int, typer.Option(min=1, help="The median repetition is reported.")] = 3,
        url: Annotated[str | None, typer.Option(help="Measure this OpenAI-compatible server instead.")] = None,
        api_key: Annotated[str | None, typer.Option(envvar="TOKENLOOM_API_KEY", help="For --url.")] = None,
        peer: Annotated[Literal["transformers"] | None, typer.Option(help="Also run this, side by side.")] = None,
        profile: Annotated[bool, typer.Option("--profile", help="Show one step's time by kernel.")] = False,
        trace: Annotated[Path, typer.Option(help="Where --profile writes its trace.")] = Path("trace.json"),
        json_file: JsonFile = None,
        plot: PlotFile = None,
    ) -> None:
        check_result_files(json_file, trace if profile else None, plot=plot)
        if profile and url:
            raise ConfigError("--profile needs the engine in this process, so it cannot go with --url.")
        if peer and settings.get("quantization"):
            raise ConfigError("--peer would run unquantised, against another limit. Leave out --quantization.")
        from tokenloom.bench.benchmark import Benchmark
        from tokenloom.bench.report import hardware, write_report
        from tokenloom.bench.workloads import Workload

        benchmark = Benchmark(model, settings, repeats)
        size = on_gpu if benchmark.device.type == "cuda" or url else on_cpu
        lengths = [input_len or size.input_len] + [turn_len or size.turn_len or 64] * ((turns or size.turns) - 1)
        workloads = [
            Workload(users, lengths, output_len or size.output_len, temperature, top_p)
            for users in _counts("--batch-size", batch_size or str(size.users))
        ]
        if url:
            benchmark.run_on_server(workloads, url, api_key)
        else:
            benchmark.run_in_process(workloads, trace if profile else None)
        if peer:
            benchmark.run_on_transformers(workloads)
        results = benchmark.results
        title = f"{model} on {hardware(benchmark.device)['device']}" if results.ceilings else model
        print(f"{title}: {results.ceilings}" if results.ceilings else title)
        print_results(results, trace)
        if json_file:
            measured = [vars(m) | {"share_of_limit": m.share_of_limit} for m in results.measurements]
            content = vars(results) | {"weight_format": benchmark.weight_format, "measurements": measured}
            write_report(json_file, f"bench {name}", benchmark.device, model=model, settings=settings, **content)
        if plot:
            from tokenloom.bench.plots import plot_workloads

            plot_workloads(plot, title, results.measurements, results.ceilings)


for _name, _workload in _WORKLOADS.items():
    _add_workload(_name, *_workload)


# A sweep's users, contexts and prompt lengths. Users between the powers of two find what a tile's edge costs.
_GPU_GRID = ([1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256], [256, 2048, 16384], [2**n for n in range(6, 15)])
_CPU_GRID = ([1, 2, 4, 8, 16], [64, 512], [32, 128, 512])


@app.command()
@with_engine_flags()
def sweep(
    model: Model,
    settings: EngineSettings,
    batch_size: Annotated[str | None, typer.Option(help="Users who decode at once, such as 1,16,64.")] = None,
    context: Annotated[str | None, typer.Option(help="Their contexts, such as 256,2048; or none.")] = None,
    input_len: Annotated[str | None, typer.Option(help="The lengths of the prefills; or none.")] = None,
    temperature: float = 0.0,
    top_p: float = 1.0,
    logprobs: Annotated[int | None, typer.Option(help="Ask for this many logprobs a decoded token.")] = None,
    repeats: Annotated[int, typer.Option(min=1, help="The median repetition is reported.")] = 3,
    json_file: JsonFile = None,
    plot: PlotFile = None,
) -> None:
    """Decode steps over users and contexts, and prefills. Marks any point that is slower than a larger one."""
    check_result_files(json_file, plot=plot)
    given = [_axis("--batch-size", batch_size), _axis("--context", context), _axis("--input-len", input_len)]
    if [] in given[:2] and given[2] == []:
        raise ConfigError("With no decode steps and no prefills, there is nothing to measure.")
    sampling = SamplingParams(
        temperature=temperature,
        top_p=top_p,
        top_k=0,
        repetition_penalty=1.0,
        logprobs=logprobs,
        max_tokens=None,
        ignore_eos=True,
    )
    from tokenloom.bench.benchmark import Benchmark
    from tokenloom.bench.report import hardware, write_report
    from tokenloom.bench.sweep import Grid

    benchmark = Benchmark(model, settings, repeats)
    defaults = _GPU_GRID if benchmark.device.type == "cuda" else _CPU_GRID
    grid = Grid(*(default if own is None else own for own, default in zip(given, defaults, strict=True)))
    swept = benchmark.run_sweep(grid, sampling)
    title = f"{model} in {benchmark.weight_format} on {hardware(benchmark.device)['device']}"
    print(f"{title}: {benchmark.results.ceilings}")
    _print_sweep(swept)
    if not swept.points:
        raise ConfigError("No point of the sweep fits this engine. Give smaller sizes.")
    if json_file:
        write_report(
            json_file,
            "bench sweep",
            benchmark.device,
            model=model,
            settings=settings,
            weight_format=benchmark.weight_format,
            sampling={"temperature": temperature, "top_p": top_p, "logprobs": logprobs},
            ceilings=benchmark.results.ceilings,
            points=[vars(point) | {"slower_than": swept.slower_than(point)} for point in swept.points],
            skipped=swept.skipped,
        )
    if plot:
        from tokenloom.bench.plots import plot_sweep

        plot_sweep(plot, title, swept)


def _axis(flag: str, text: str | None) -> list[int] | None:
    """A sweep's sizes, ascending; None if the flag was left out."""
    if text is None:
        return None
    return [] if text == "none" else sorted(set(_counts(flag, text)))


def _print_sweep(swept: "Sweep") -> None:
    rows = []
    for point in swept.points:
        larger = swept.slower_than(point)
        rows.append(
            (
                point.phase,
                point.users,
                f"{point.context:,}",
                f"{point.mean_context:,}" if point.phase == "decode" else "-",
                number(point.seconds, ",.2f", 1e3),
                number(point.tokens_per_second, ",.0f"),
                number(point.share_of_limit, ".1%"),
                f"! slower than {larger}" if larger else "",
            )
        )
    print_table(["", "users", "context", "as timed", "ms", "tok/s in all", "share of the limit", ""], rows)
    marked = sum(1 for point in swept.points if swept.slower_than(point))
    print(f"\nOver 5% slower than a larger point: {marked or 'none'} of {len(rows)}.")
    for (phase, reason), alike in groupby(swept.skipped, key=lambda skipped: (skipped.phase, skipped.reason)):
        print(f"Skipped {phase} at {'; '.join(map(str, alike))}: {reason}.")


@app.command()
@with_engine_flags()
def start(model: Model, settings: EngineSettings, json_file: JsonFile = None, plot: PlotFile = None) -> None:
    """Seconds from launch to the first token, with a cold kernel cache and a warm one."""
    check_result_files(json_file, plot=plot)
    from tokenloom.bench.start_up import time_start

    phases = time_start(model, settings)
    seconds = {state: sum(times.values()) for state, times in phases.items()}
    rows = [(state, *map(number, [seconds[state], *times.values()])) for state, times in phases.items()]
    print_table(["kernel cache", "seconds in all", *phases["cold"]], rows)
    if json_file:
        from tokenloom.bench.report import write_report
        from tokenloom.parallel.launch import RankInfo
        from tokenloom.runner.devices import choose_device

        device = choose_device(settings.get("device", "auto"), RankInfo())
        write_report(json_file, "bench start", device, model=model, settings=settings, seconds=seconds, phases=phases)
    if plot:
        from tokenloom.bench.plots import plot_start

        plot_start(plot, model, seconds)


def _counts(flag: str, text: str) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() and int(part) for part in parts):
        raise ConfigError(f"{flag} takes numbers above 0, separated by commas, not {text!r}.")
    return [int(part) for part in parts]


def print_results(results: "Results", trace: Path) -> None:
    columns = ["", "workload", "first token ms", "ms/token", "longest wait ms", "tokens/step", "tok/s a user"]
    rows = [
        (
            m.target,
            m.workload,
            number(m.first_token_seconds, scale=1e3),
            number(m.seconds_per_token, ".3f", 1e3),
            number(m.longest_wait_seconds, scale=1e3),
            number(m.tokens_per_delivery, ".2f"),
            number(1 / m.seconds_per_token if m.seconds_per_token else None),
            number(m.output_tokens_per_second),
            number(m.prompt_tokens_per_second, ",.0f"),
            number(m.cached_share, ".0%"),
            number(m.share_of_limit, ".1%"),
        )
        for m in results.measurements
    ]
    print_table([*columns, "tok/s in all", "prompt tok/s", "cache hits", "share of the limit"], rows, left=2)
    if results.profile:
        total = sum(kernel.seconds for kernel in results.profile)
        print(f"\nOne step takes {total * 1e3:.3f} ms. The trace is in {trace}.")
        shares = [
            (k.name[:70], number(k.calls), number(k.seconds, scale=1e6), number(k.seconds / total, ".1%"))
            for k in results.profile[:16]
        ]
        print_table(["kernel", "calls", "µs", "share"], shares)
