"""`tokenloom check`: brings a layout up one feature at a time."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from tokenloom.cli.engine_flags import EngineSettings, with_engine_flags
from tokenloom.cli.plan import LAYOUT_FLAGS, MODEL_FLAGS
from tokenloom.cli.tables import JsonFile, check_result_files
from tokenloom.core.options import engine_options

if TYPE_CHECKING:
    from tokenloom.bench.layout_check import StageResult
    from tokenloom.bench.link_times import Machine

_OTHER_FLAGS = (
    *("load_format", "device", "kernels", "speculative_config", "batch_invariant", "step_timeout", "startup_timeout"),
    *("max_model_len", "max_num_seqs", "max_num_batched_tokens", "language_model_only"),
)


@with_engine_flags(LAYOUT_FLAGS + MODEL_FLAGS + _OTHER_FLAGS)
def check(
    model: Annotated[str, typer.Argument(help="A Hugging Face name or a folder; with --load-format dummy, a preset.")],
    settings: EngineSettings,
    json_file: JsonFile = None,
) -> None:
    """Bring a layout up in stages: collectives, eager, decode graphs, piecewise graphs. Compare and time each."""
    from tokenloom.bench import layout_check
    from tokenloom.workers.start import own_rank_info

    options = engine_options(model, **settings)
    rank_info = own_rank_info(options)
    is_first = rank_info is None or rank_info.rank == 0
    check_result_files(json_file if is_first else None)
    machine = layout_check.check_machine(options, rank_info)
    if is_first:
        _print_machine(machine)
    results = []
    try:
        for result in layout_check.run_stages(layout_check.stages(options, machine), machine, rank_info):
            results.append(result)
            _print_stage(result)
    finally:
        if is_first and json_file is not None:
            _write(json_file, model, settings, machine, results)
    if is_first:
        print("\nEvery stage that ran has passed.")
        if json_file is not None and machine.collectives:
            print(
                f"To rank layouts by these times: tokenloom plan MODEL --gpus {options.world_size} --times {json_file}"
            )


def _line(stage: str, text: str) -> None:
    print(f"{stage:<18}{text}", flush=True)


def _print_machine(machine: "Machine") -> None:
    _line("ranks", f"{machine.hardware['ranks']} on {machine.hardware['device']}")
    for group in machine.collectives:
        times = f"{group.latency_seconds * 1e6:,.1f} µs a token, {group.bytes_per_second / 1e9:,.3g} GB/s"
        _line("collectives", f"right over {group.ranks} ranks; an all-reduce: {times}")
    if machine.collectives:
        _line("step header", f"{machine.header_seconds * 1e6:,.0f} µs")
    for fused in machine.fused_reductions:
        outcome = f"taken up to {fused.max_tokens} tokens" if fused.max_tokens else f"not taken: {fused.problem}"
        if fused.seconds:
            outcome += "; {:.1f} µs for a token, against {:.1f}".format(*(1e6 * own for own in fused.seconds[1]))
        _line("fused kernel", f"over {fused.ranks} ranks, {outcome}")


def _print_stage(result: "StageResult") -> None:
    if result.first_token_seconds is None or result.seconds_per_token is None:
        return _line(result.stage, f"skipped: {result.skipped}")
    text = f"{result.seconds_per_token * 1e3:,.2f} ms a token, the first after {result.first_token_seconds * 1e3:,.1f}"
    if result.compared_with is not None:
        text += f'; logprobs are {result.difference:.1e} from "{result.compared_with}"'
    _line(result.stage, text)


def _write(path: Path, model: str, settings: EngineSettings, machine: "Machine", results: "list[StageResult]") -> None:
    import torch

    from tokenloom.bench import link_times
    from tokenloom.bench.report import write_report

    content = {"format_version": link_times.FORMAT_VERSION, "model": model, "settings": settings, "stages": results}
    write_report(path, link_times.KIND, torch.device("cpu"), **content, **msgspec.structs.asdict(machine))
