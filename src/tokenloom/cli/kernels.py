"""`tokenloom kernels`: which kernels this machine gets, whether they are right, how fast they are, and their tiles."""

from collections.abc import Container
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tokenloom.cli.engine_flags import EngineSettings, with_engine_flags
from tokenloom.cli.tables import JsonFile, PlotFile, check_result_files, number, print_table
from tokenloom.core.errors import ConfigError, TokenloomError
from tokenloom.core.options import engine_options

if TYPE_CHECKING:
    from tokenloom.kernels.op import Case, Op, Tile

app = typer.Typer(help="List, check, time and tune the kernels.", no_args_is_help=True)

OpName = Annotated[str | None, typer.Argument(metavar="[OP]", help="Default: every op.")]
Model = Annotated[str | None, typer.Option(help="Take the shapes that this model runs.")]
_MODEL_FLAGS = ("quantization", "kv_cache_dtype", "tensor_parallel_size")
_FLAGS = ("device", "dtype", "kernels", "batch_invariant", *_MODEL_FLAGS)


class _Bench:
    """The device, its registry, and the cases to go through."""

    def __init__(self, op: str | None, model: str | None, settings: EngineSettings) -> None:
        from tokenloom.bench.kernel_bench import model_cases
        from tokenloom.kernels.catalog import OPS
        from tokenloom.kernels.ops.logprobs import LOGPROBS, LogprobsCase
        from tokenloom.kernels.ops.sampling import PENALIZE, SAMPLE, PenaltyCase, SampleCase
        from tokenloom.kernels.registry import Registry, bucket_index, detect_platform
        from tokenloom.loading.config_files import ConfigFiles
        from tokenloom.loading.description import choose_dtype
        from tokenloom.loading.meta_model import MetaModel
        from tokenloom.models.describe import describe_model
        from tokenloom.parallel.launch import RankInfo
        from tokenloom.runner.devices import choose_device

        if op is not None and op not in OPS:
            raise ConfigError(f"There is no op {op!r}. The ops are {', '.join(OPS)}.")
        options = engine_options(model or "", **settings)
        self.device = choose_device(options.device, RankInfo())
        self.registry = Registry(detect_platform(self.device), options.kernels, options.batch_invariant)
        self.dtype = choose_dtype(options.dtype, self.device.type)
        ops = [OPS[op]] if op else list(OPS.values())
        self.cases: dict[Op[Any], list[Case]] = {
            op: [replace(c, dtype=self.dtype) for c in op.benchmarks] for op in ops
        }
        # Each shape with the token buckets at which it runs.
        self.shapes: list[tuple[Op[Any], Case, Container[int]]] = [
            (op, case, {bucket_index(case.tokens)}) for op, cases in self.cases.items() for case in cases
        ]
        if model:
            description = describe_model(ConfigFiles(options, config_only=True))
            site = MetaModel(description, options, self.device.type, kernels=self.registry).site
            vocabulary = description.config.vocab_size
            site.kernels.bind(PENALIZE, PenaltyCase(vocabulary=vocabulary, dtype=site.dtype))
            site.kernels.bind(SAMPLE, SampleCase(vocabulary=vocabulary, dtype=site.dtype))
            site.kernels.bind(LOGPROBS, LogprobsCase(vocabulary=vocabulary, dtype=site.dtype))
            self.dtype, self.cases = site.dtype, {op: model_cases(op, site.kernels) for op in ops}
            self.shapes = [(op, case, chosen.used) for (op, case), chosen in site.kernels.bound.items() if op in ops]
            if not any(self.cases.values()):
                raise ConfigError(f"{model} does not use the op {op}.")
        elif shaping := [name for name in _MODEL_FLAGS if getattr(options, name) != getattr(engine_options(""), name)]:
            raise ConfigError(f"--{shaping[0].replace('_', '-')} changes a model's shapes, so it needs --model.")


def _tile_text(tile: "Tile | None") -> str:
    return "" if tile is None else " ".join(f"{name}={value}" for name, value in tile._asdict().items())


@app.command("list")
@with_engine_flags(_FLAGS)
def list_kernels(
    settings: EngineSettings, op: OpName = None, model: Model = None, json_file: JsonFile = None, plot: PlotFile = None
) -> None:
    """Each op's kernels, which one this machine gets, and why."""
    check_result_files(json_file, plot=plot)
    from tokenloom.bench.report import hardware, write_report

    bench = _Bench(op, model, settings)
    chosen = [(op, case, bench.registry.choose(op, case)) for op, cases in bench.cases.items() for case in cases]
    choices = [(op.name, str(case), choice) for op, case, choice in chosen]
    rows = [
        (op, case, c.kernel.name, _tile_text(c.kernel.tile), "; ".join(map(": ".join, c.passed_over.items())))
        for op, case, c in choices
    ]
    print_table(["op", "shape", "kernel", "tile", "passed over"], rows, left=5)
    if json_file:
        listed = [
            {"op": op, "case": case, "kernel": c.kernel.name, "passed_over": c.passed_over} for op, case, c in choices
        ]
        write_report(json_file, "kernels list", bench.device, choices=listed)
    if plot:
        from tokenloom.bench.ceilings import measure_ceilings
        from tokenloom.bench.plots import plot_choices

        costs = [(f"{op.name}: {choice.kernel.name}", op.cost(case)) for op, case, choice in chosen]
        plot_choices(plot, hardware(bench.device)["device"], costs, measure_ceilings(bench.device, bench.dtype))


@app.command()
@with_engine_flags(["device"])
def check(settings: EngineSettings, op: OpName = None, json_file: JsonFile = None, plot: PlotFile = None) -> None:
    """Every kernel against its reference. Without a GPU, Triton's interpreter runs them."""
    check_result_files(json_file, plot=plot)
    from tokenloom.bench.kernel_check import check_op, interpret_without_gpu
    from tokenloom.bench.report import hardware, write_report

    interpret_without_gpu(settings.get("device", "auto"))
    bench = _Bench(op, None, settings)
    verdicts = [verdict for op in bench.cases for verdict in check_op(op, bench.registry, bench.device)]
    if not verdicts:
        raise TokenloomError("No kernel can run here, so nothing was checked. `tokenloom kernels list` says why.")
    rows, errors = [], {}
    for op_name, kernel in dict.fromkeys((verdict.op, verdict.kernel) for verdict in verdicts):
        own = [verdict for verdict in verdicts if (verdict.op, verdict.kernel) == (op_name, kernel)]
        worst = errors[f"{op_name}: {kernel}"] = max(verdict.worst[0].excess for verdict in own)
        rows.append((op_name, kernel, len(own), sum(not verdict.passed for verdict in own), f"{worst:.0%}"))
    print_table(["op", "kernel", "cases", "failed", "worst error, of the allowed"], rows, left=2)
    if not bench.registry.platform.has_triton:
        print("Triton is not installed, so its kernels were not checked.")
    failed = [verdict for verdict in verdicts if not verdict.passed]
    for verdict in failed:
        print(f"\n{verdict.op} {verdict.kernel} is wrong for {verdict.case}")
        for miss in verdict.worst:
            print(f"  {miss.result} at {list(miss.index)}: {miss.got:.6g}, and the reference has {miss.expected:.6g}")
    if json_file:
        listed = [vars(verdict) | {"case": str(verdict.case), "passed": verdict.passed} for verdict in verdicts]
        write_report(json_file, "kernels check", bench.device, verdicts=listed)
    if plot:
        from tokenloom.bench.plots import plot_errors

        plot_errors(plot, hardware(bench.device)["device"], errors)
    raise typer.Exit(1 if failed else 0)


@app.command("bench")
@with_engine_flags(_FLAGS)
def bench_kernels(
    settings: EngineSettings, op: OpName = None, model: Model = None, json_file: JsonFile = None, plot: PlotFile = None
) -> None:
    """Time each kernel, against the device's limit and PyTorch's best."""
    check_result_files(json_file, plot=plot)
    from tokenloom.bench.ceilings import measure_ceilings
    from tokenloom.bench.kernel_bench import bench_op
    from tokenloom.bench.report import hardware, write_report

    bench = _Bench(op, model, settings)
    ceilings = measure_ceilings(bench.device, bench.dtype)
    title = hardware(bench.device)["device"]
    print(f"{title}: {ceilings}" + (". Shapes too large for a CPU are left out." if bench.device.type == "cpu" else ""))
    timings = [
        t for op, cases in bench.cases.items() for t in bench_op(op, cases, bench.registry, bench.device, ceilings)
    ]
    rows = [
        (
            t.op,
            t.kernel if t.is_right else f"{t.kernel} (WRONG)",
            t.case,
            *(number(seconds, scale=1e6) for seconds in (t.p50_seconds, t.p90_seconds, t.p99_seconds)),
            number(t.flops / t.p50_seconds if t.p50_seconds and t.flops else None, ".3g", 1e-12),
            number(t.bytes / t.p50_seconds if t.p50_seconds else None, ",.0f", 1e-9),
            number(t.share_of_limit, ".0%"),
            number(t.speed_over_torch, ".2f"),
        )
        for t in timings
    ]
    print_table(
        ["op", "kernel", "shape", "p50 µs", "p90", "p99", "TFLOP/s", "GB/s", "of limit", "× torch"], rows, left=3
    )
    if json_file:
        write_report(json_file, "kernels bench", bench.device, model=model, ceilings=ceilings, timings=timings)
    if plot:
        from tokenloom.bench.plots import plot_kernels

        plot_kernels(plot, title, timings, ceilings)
    raise typer.Exit(0 if all(t.is_right for t in timings) else 1)


@app.command()
@with_engine_flags(_FLAGS)
def tune(
    settings: EngineSettings,
    op: OpName = None,
    model: Model = None,
    seconds: Annotated[float, typer.Option(min=1, max=86400, help="No new shape is begun after this long.")] = 120,
    output: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="For the table. Default: where the engine looks for it.")
    ] = None,
    json_file: JsonFile = None,
) -> None:
    """Search for the fastest tiles on this GPU, and store them for the engine."""
    check_result_files(json_file, plot=None)
    from tokenloom.bench.kernel_tune import plan_searches, tune_into_table
    from tokenloom.bench.report import write_report
    from tokenloom.kernels.tiles.table import table_path, user_folder

    bench = _Bench(op, model, settings)
    platform = bench.registry.platform
    if platform.device_type != "cuda" or not platform.has_triton or platform.interprets_triton:
        raise ConfigError(
            "Tuning times Triton's kernels, so it needs a CUDA device and Triton without its interpreter."
        )
    searches = plan_searches(bench.shapes, bench.registry)
    if not searches:
        raise ConfigError(f"No kernel that {op or model} runs here has tiles to tune.")
    path = table_path(output or user_folder(), platform.card)
    print(
        f"{platform.card}: {sum(len(s.tiles) for s in searches):,} tiles for {len(searches)} shapes, in {seconds:g} s."
    )
    results = tune_into_table(searches, bench.device, seconds, path)
    rows = [
        (
            t.search.op.table_name(t.search.kernel),
            t.search.key,
            "none is right" if t.best is None else _tile_text(t.best),
            number(t.seconds.get(t.search.tiles[0]), scale=1e6),
            number(t.seconds.get(t.best), scale=1e6),
            len(t.failures),
        )
        for t in results
    ]
    print_table(["kernel", "shape", "tile", "µs before", "now", "tiles that failed"], rows, left=3)
    print(f"Tuned {len(results)} of {len(searches)} shapes, into {path}.")
    if len(results) < len(searches):
        print(
            "The others keep their tiles. Give more --seconds; what was compiled is kept, so a second run gets further."
        )
    if json_file:
        write_report(json_file, "kernels tune", bench.device, model=model, searches=[t.as_json() for t in results])
    raise typer.Exit(1 if any(t.best is None for t in results) else 0)
