"""`tokenloom onnx`: shard an ONNX model, and verify the result. Polygraphy's sharding flags are accepted."""

import importlib.util
import logging
import os
import re
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, Literal

import typer
from typer.core import TyperCommand

from tokenloom.core.errors import ConfigError
from tokenloom.parallel.launch import torchrun_rank_info

logger = logging.getLogger(__name__)
app = typer.Typer(help="Shard an ONNX model over several devices.", no_args_is_help=True)

# Polygraphy must be told what Tokenloom reads from the graph.
_NEEDLESS_FLAGS = re.compile(
    r"--([iokv]-idx|(i|o|kv)-rank|[qkv]-shuffle|attention-pattern|is-causal|(do-|no-onnxruntime-)?shape-inference)"
)
_INTEGER = re.compile(r"-?\d+")
_NEEDLESS_HELP = (
    "Polygraphy's --{i,o,k,v}-idx, --{i,o,kv}-rank, --{q,k,v}-shuffle, --is-causal, --attention-pattern and "
    "--shape-inference are accepted and not needed: all that they say is read from the graph."
)


class _PolygraphyCommand(TyperCommand):
    """Reads argparse's forms: `--groups 0 1`, and `--save-external-data` with or without a name."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        pending, kept, needless = list(args), [], []
        while pending:
            argument = pending.pop(0)
            flag, equals, _ = argument.partition("=")
            if argument == "--groups" or _NEEDLESS_FLAGS.fullmatch(flag):
                numbers = []
                while not equals and pending and _INTEGER.fullmatch(pending[0]):
                    numbers.append(pending.pop(0))
                if flag == "--groups":
                    kept += [f"--groups={number}" for number in numbers]
                else:
                    needless.append(flag)
            elif argument in ("--save-external-data", "--external-data-path"):
                is_named = pending and not pending[0].startswith("-") and not pending[0].endswith(".onnx")
                kept.append(f"{argument}={pending.pop(0) if is_named else ''}")
            else:
                kept.append(argument)
        if needless:
            logger.warning("Not needed, since the graph shows it: %s.", ", ".join(needless))
        return super().parse_args(ctx, kept)


def _library() -> ModuleType:
    for name in ("onnx", "onnx_ir", "onnxruntime"):
        if importlib.util.find_spec(name) is None:
            raise ConfigError(f"`tokenloom onnx` needs {name}. In Tokenloom's clone, run: pip install '.[onnx]'")
    return importlib.import_module("tokenloom.onnx")


Model = Annotated[Path, typer.Argument(help="The original .onnx file.")]
Sharded = Annotated[Path, typer.Argument(help="The sharded file. For TP, any rank's, or the name given as -o.")]
NbRank = Annotated[int | None, typer.Option(help="The number of ranks.")]
CpType = Annotated[
    Literal["native", "fused"],
    typer.Option(case_sensitive=False, help="`fused` writes TensorRT's Attention node: 16 bits, Blackwell."),
]
Inputs = Annotated[Path | None, typer.Option(help="An .npz file of inputs, where they cannot be invented.")]
Tolerance = Annotated[float, typer.Option(help="The largest difference allowed between outputs of ordinary size.")]
Gpus = Annotated[int, typer.Option(help="The collectives' group_size; 0 is every rank.")]
Root = Annotated[int, typer.Option(help="The collectives' root.")]
Groups = Annotated[list[int] | None, typer.Option(help="The ids of the ranks, as in --groups 2 3.")]
ReduceOp = Annotated[
    Literal["sum", "prod", "min", "max", "avg"],
    typer.Option(help="How CP's reduce_scatter cuts. With `sum`, all ranks but the first are fed zeros."),
]
DataDir = Annotated[
    Path | None,
    typer.Option("--external-data-dir", "--load-external-data", "--ext", help="Where the model's weight files are."),
]
_PARALLELISM = typer.Option(case_sensitive=False, help="CP (the default) cuts the tokens, TP the heads and channels.")


@app.command(cls=_PolygraphyCommand, epilog=_NEEDLESS_HELP)
def shard(
    model: Model,
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write; TP adds _tpN_rankI to it.")],
    nb_rank: NbRank = None,
    parallelism: Annotated[Literal["CP", "TP"] | None, _PARALLELISM] = None,
    hints: Annotated[Path | None, typer.Option("--hints", "--hint", "-s", help="A hints file to obey.")] = None,
    cp_type: CpType = "native",
    inputs: Inputs = None,
    verify: Annotated[bool, typer.Option(help="Keep the output only if it matches the original.")] = True,
    tolerance: Tolerance = 1e-4,
    gpus: Gpus = 0,
    root: Root = -1,
    groups: Groups = None,
    reduce_op: ReduceOp = "max",
    external_data_dir: DataDir = None,
    save_external_data: Annotated[
        str | None,
        typer.Option(
            "--save-external-data",
            "--external-data-path",
            metavar="[NAME]",
            help="Put the weights in a file of their own, as is done anyway for a model that has one.",
        ),
    ] = None,
    one_shot: Annotated[bool, typer.Option("--one-shot", help="Use no hints file, which is the default.")] = False,
    no_suggest_io: Annotated[bool, typer.Option("--no-suggest-io", hidden=True)] = False,
) -> None:
    """Shard a model, verify the result, and report what each rank holds."""
    if one_shot and hints:
        raise ConfigError("--one-shot means no hints file. Give it or -s, not both.")
    if no_suggest_io:
        logger.warning("--no-suggest-io changes only `hints`: a sharded model takes and returns whole tensors.")
    report = _library().shard(
        model,
        output,
        nb_rank,
        parallelism=parallelism,
        cp_type=cp_type,
        hints=hints,
        inputs=inputs,
        verify=verify,
        tolerance=tolerance,
        group_size=gpus,
        root=root,
        groups=groups or (),
        reduce_op=reduce_op,
        external_data_dir=external_data_dir,
        save_external_data=save_external_data or save_external_data is not None,
    )
    print(report)


@app.command(cls=_PolygraphyCommand, epilog=_NEEDLESS_HELP)
def hints(
    model: Model,
    output: Annotated[Path, typer.Option("--output", "-o", help="The JSON file to write.")],
    nb_rank: Annotated[int | None, typer.Option(help="The number of ranks; 2 if not given.")] = None,
    parallelism: Annotated[Literal["CP", "TP"], _PARALLELISM] = "CP",
    cp_type: CpType = "native",
    inputs: Inputs = None,
    suggest_io: Annotated[bool, typer.Option(help="List the tensors to cut and to gather.")] = True,
    gpus: Gpus = 0,
    root: Root = -1,
    groups: Groups = None,
    reduce_op: ReduceOp = "max",
    external_data_dir: DataDir = None,
) -> None:
    """Write a hints file in Polygraphy's format."""
    _library().hints(
        model,
        output,
        nb_rank,
        parallelism=parallelism,
        cp_type=cp_type,
        inputs=inputs,
        suggest_io=suggest_io,
        group_size=gpus,
        root=root,
        groups=groups or (),
        reduce_op=reduce_op,
        external_data_dir=external_data_dir,
    )
    print(f"Wrote {output}")


@app.command()
def verify(
    model: Model,
    sharded: Sharded,
    inputs: Inputs = None,
    tolerance: Tolerance = 1e-4,
    external_data_dir: DataDir = None,
) -> None:
    """Run the ranks against the original, and name the first tensor that differs."""
    print(_library().verify(model, sharded, inputs=inputs, tolerance=tolerance, external_data_dir=external_data_dir))


@app.command()
def run(
    sharded: Sharded,
    inputs: Annotated[Path, typer.Option(help="An .npz file with an array for each input.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The .npz file to write.")],
) -> None:
    """Run a sharded model with one process a rank, or as one of torchrun's."""
    _library().run(sharded, inputs, output)
    rank_info = torchrun_rank_info(os.environ)
    if rank_info is None or rank_info.rank == 0:
        print(f"Wrote {output}")
