"""The four commands, as functions."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import onnx_ir as ir

from tokenloom.core.errors import ConfigError, ModelError
from tokenloom.onnx.analysis.attention import find_attention
from tokenloom.onnx.analysis.fusion import FUSED_OPSET
from tokenloom.onnx.analysis.placement import TracedModel
from tokenloom.onnx.analysis.samples import Sample, take_samples, trace
from tokenloom.onnx.errors import ShardingError, VerificationError
from tokenloom.onnx.formats import files
from tokenloom.onnx.formats.files import Arrays, ModelFile, StrPath
from tokenloom.onnx.formats.graphs import weight_bytes, with_opset
from tokenloom.onnx.formats.hint_files import ShardHints, read_hints, write_hints
from tokenloom.onnx.formats.trt_ops import RankGroup, is_collective
from tokenloom.onnx.planning import hinting
from tokenloom.onnx.planning.context_parallel import plan_context
from tokenloom.onnx.planning.plan import ShardingPlan
from tokenloom.onnx.planning.tensor_parallel import plan_tensor
from tokenloom.onnx.report import ShardReport, count_collectives, flop_shares, fusion_notes, plan_notes
from tokenloom.onnx.rewriting.rewriter import rewrite
from tokenloom.onnx.runtime.processes import run_ranks
from tokenloom.onnx.runtime.program import Program
from tokenloom.onnx.runtime.sharded_model import ShardedModel
from tokenloom.onnx.verification import TOLERANCE, Verification, check_tolerance, compare

logger = logging.getLogger(__name__)

Inputs = StrPath | Mapping[str, np.ndarray]
Parallelism = Literal["CP", "TP"]
CpType = Literal["native", "fused"]

_OLDEST_OPSET = 11  # which has Range, and Slice with inputs


@dataclass(frozen=True)
class _Planned:
    traced: TracedModel
    plan: ShardingPlan
    attention_found: int
    samples: Sequence[Sample]  # of the original, whose opset may be older than that of `traced`


def shard(
    model: StrPath,
    output: StrPath,
    nb_rank: int | None = None,
    *,
    parallelism: Parallelism | None = None,
    cp_type: CpType = "native",
    hints: StrPath | None = None,
    inputs: Inputs | None = None,
    verify: bool = True,
    tolerance: float = TOLERANCE,
    group_size: int = 0,
    root: int = -1,
    groups: Sequence[int] = (),
    reduce_op: str = "max",
    external_data_dir: StrPath | None = None,
    save_external_data: bool | str = False,
) -> ShardReport:
    """Shards a model, by default with CP, into `output`; TP writes STEM_tpN_rankI.onnx beside it instead.

    Nothing is written unless the result verifies. `inputs` is an .npz file or a dict of arrays, for a model whose
    inputs cannot be invented. A `hints` file decides the parallelism, the fused layers and the collectives' attributes.
    """
    check_tolerance(tolerance)
    hinted = None if hints is None else read_hints(hints)
    if hinted is None:
        group = _group(nb_rank, group_size, root, groups, reduce_op)
    else:
        if parallelism not in (None, hinted.parallelism):
            raise ConfigError(f"The hints are for {hinted.parallelism}, and --parallelism is {parallelism}.")
        if (cp_type, root, tuple(groups), reduce_op) != ("native", -1, (), "max"):
            logger.warning("The hints decide --cp-type, --root, --groups and --reduce-op, so these are ignored.")
        group, parallelism = (
            hinting.group_of(hinted, (group_size or None) if nb_rank is None else nb_rank),
            hinted.parallelism,
        )
    parallelism = parallelism or "CP"
    source, output = _load_original(model, external_data_dir), Path(output)
    targets = files.output_paths(output, group.nb_rank, one_a_rank=parallelism != "CP")
    data_names = _data_names(source, targets, save_external_data)
    written = [*targets, *(output.parent / name for name in data_names if name)]
    files.check_writable(written, _files_read(source, hints, inputs))

    planned = _plan(source.model, group, parallelism, cp_type, hinted, inputs)
    traced, plan = planned.traced, planned.plan
    weights = []
    with files.staged(output.parent) as scratch:
        for rank, (target, data_name) in enumerate(zip(targets, data_names, strict=True)):
            sharded = rewrite(traced, plan, group, None if parallelism == "CP" else rank)
            files.save_model(sharded, scratch / target.name, data_name)
            weights.append(weight_bytes(sharded.graph) / (weight_bytes(traced.graph) or 1))
        verification = None
        if verify:
            verification = compare(source.model, planned.samples, ShardedModel(scratch / targets[0].name), tolerance)
    return ShardReport(
        files=tuple(targets),
        parallelism=parallelism,
        nb_rank=group.nb_rank,
        attention_found=planned.attention_found,
        attention_sharded=len(plan.layers),
        mlps_sharded=plan.mlps,
        collectives=count_collectives(sharded),
        weight_shares=tuple(weights * (group.nb_rank // len(weights))),
        flop_shares=flop_shares(traced, plan, sharded, group.nb_rank),
        notes=plan_notes(plan) + fusion_notes(traced, plan, sharded),
        verification=verification,
    )


def hints(
    model: StrPath,
    output: StrPath,
    nb_rank: int | None = None,
    *,
    parallelism: Parallelism = "CP",
    cp_type: CpType = "native",
    inputs: Inputs | None = None,
    suggest_io: bool = True,
    group_size: int = 0,
    root: int = -1,
    groups: Sequence[int] = (),
    reduce_op: str = "max",
    external_data_dir: StrPath | None = None,
) -> None:
    """Writes what `shard` would do as a hints file in Polygraphy's format, by default for 2 ranks."""
    group = _group(nb_rank if nb_rank is not None or group_size or groups else 2, group_size, root, groups, reduce_op)
    source, output = _load_original(model, external_data_dir), Path(output)
    files.check_writable([output], _files_read(source, inputs))
    planned = _plan(source.model, group, parallelism, cp_type, None, inputs)
    write_hints(hinting.hints_from_plan(planned.traced, planned.plan, group, parallelism == "CP", suggest_io), output)
    if parallelism == "CP" and not all(map(hinting.is_bare, planned.plan.layers)):
        logger.warning(
            "Polygraphy loads these hints, but its own `shard` skips attention with a scale, a mask or the Attention "
            "op. Use `tokenloom onnx shard -s`, or check its output with `tokenloom onnx verify`."
        )


def verify(
    model: StrPath,
    sharded: StrPath,
    *,
    inputs: Inputs | None = None,
    tolerance: float = TOLERANCE,
    external_data_dir: StrPath | None = None,
) -> Verification:
    """Runs the ranks against the original, and raises `VerificationError` naming the first tensor that differs.

    For TP, `sharded` is any rank's file, or the name that was given as the output.
    """
    check_tolerance(tolerance)
    original = _load_original(model, external_data_dir).model
    try:
        ranks = ShardedModel(sharded)
    except ShardingError as error:
        raise VerificationError(str(error)) from None
    samples = take_samples(original, ranks.nb_rank, None if inputs is None else files.load_arrays(inputs))
    return compare(original, samples, ranks, tolerance)


def run(sharded: StrPath, inputs: Inputs, output: StrPath | None = None) -> Arrays:
    """Runs one process a rank, and returns the outputs by name. Under torchrun, this process is one of the ranks."""
    target = None if output is None else Path(output)
    ranks = ShardedModel(sharded)
    if target is not None:
        files.check_writable([target], [path for file in ranks.files for path in _files_read(file, inputs)])
    return run_ranks(ranks, files.load_arrays(inputs), target)


def _group(nb_rank: int | None, group_size: int, root: int, groups: Sequence[int], reduce_op: str) -> RankGroup:
    if nb_rank is None and not (group_size or groups):
        raise ConfigError("Give the number of ranks as --nb-rank, or a hints file as -s.")
    return RankGroup(
        (group_size or len(groups)) if nb_rank is None else nb_rank, group_size, root, tuple(groups), reduce_op
    )


def _load_original(model: StrPath, external_data_dir: StrPath | None) -> ModelFile:
    source = files.load_model(model, external_data_dir)
    if any(map(is_collective, source.model.graph)):
        raise ModelError(f"{model} is already sharded. Give the original model.")
    return source


def _files_read(source: ModelFile, *others: Inputs | None) -> list[StrPath]:
    paths = [other for other in others if other is not None and not isinstance(other, Mapping)]
    return [source.path, *source.data_paths, *paths]


def _data_names(source: ModelFile, targets: Sequence[Path], requested: bool | str) -> list[str | None]:
    """Each target's external data file, if it has one."""
    if isinstance(requested, str) and requested and len(targets) == 1:
        if Path(requested).name != requested or requested in (targets[0].name, ".."):
            raise ConfigError(f"The external data needs a file name of its own, with no folder, not '{requested}'.")
        return [requested]
    return [f"{target.name}.data" if requested or files.needs_external_data(source) else None for target in targets]


def _plan(
    original: ir.Model,
    group: RankGroup,
    parallelism: str,
    cp_type: str,
    hinted: ShardHints | None,
    inputs: Inputs | None,
) -> _Planned:
    if parallelism not in ("CP", "TP") or cp_type not in ("native", "fused"):
        raise ConfigError(f"The parallelism is CP or TP and the CP type native or fused, not {parallelism}, {cp_type}.")
    if parallelism == "CP" and group.reduce_op == "prod":
        raise VerificationError("the reduce op 'prod' would multiply the ranks' inputs. Use max, min, avg or sum.")
    if hinted:
        hinting.check_names(original.graph, hinted)
    samples = take_samples(original, group.nb_rank, None if inputs is None else files.load_arrays(inputs))

    def plan_in(opset: int) -> _Planned:
        model = with_opset(original, opset)
        traced = TracedModel(model, samples if model is original else [trace(Program(model), s.feeds) for s in samples])
        layers = find_attention(traced)
        if parallelism == "TP":
            plan = plan_tensor(traced, layers, group.nb_rank)
        elif hinted:
            plan = hinting.plan_from_hints(traced, layers, hinted)
        else:
            plan = plan_context(traced, layers, layers if cp_type == "fused" else ())
        return _Planned(traced, plan, len(layers), samples)

    planned = plan_in(_OLDEST_OPSET)
    if planned.plan.fusions:
        planned = plan_in(FUSED_OPSET)
    if not (planned.plan.layers or planned.plan.mlps):
        raise ShardingError(f"Nothing was sharded: {_why_nothing(planned, parallelism)}")
    return planned


def _why_nothing(planned: _Planned, parallelism: str) -> str:
    if planned.plan.left_whole:
        return plan_notes(planned.plan)[0]
    if parallelism == "CP":
        return "CP needs an attention layer, and none was found. For MLPs, try --parallelism TP."
    return "TP needs an attention layer or an MLP, and none was found."
