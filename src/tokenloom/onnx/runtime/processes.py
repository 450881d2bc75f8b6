"""Runs a sharded model with one process a rank."""

import os
import time
from pathlib import Path

import numpy as np
import onnx_ir as ir

from tokenloom.core.errors import ConfigError
from tokenloom.onnx.errors import ShardingError
from tokenloom.onnx.formats.files import Arrays, load_arrays, save_arrays
from tokenloom.onnx.formats.graphs import name_of
from tokenloom.onnx.runtime.feeds import conform
from tokenloom.onnx.runtime.sharded_model import ShardedModel
from tokenloom.parallel.launch import RankProcesses, describe_exit, torchrun_rank_info


def run_ranks(sharded: ShardedModel, inputs: Arrays, output: Path | None) -> Arrays:
    """Starts the ranks, or under torchrun is one of them. Only rank 0 writes `output`."""
    feeds = conform(sharded.graph, inputs)
    if others := [value.name for value in sharded.graph.outputs if isinstance(value.type, ir.SequenceType)]:
        raise ConfigError(f"The outputs {others} are sequences, and only tensors can be returned.")
    rank_info = torchrun_rank_info(os.environ)
    if rank_info is None:
        outputs = _run_in_children(sharded, feeds)
    elif rank_info.world_size != sharded.nb_rank:
        raise ConfigError(
            f"The model is sharded for {sharded.nb_rank} ranks, and torchrun started {rank_info.world_size}."
        )
    else:
        from tokenloom.onnx.runtime.rank_process import run_rank  # only a rank needs torch

        outputs = run_rank(sharded, feeds, rank_info)
    for value in sharded.graph.outputs:
        if value.dtype == ir.DataType.FLOAT16:  # bfloat16 stays float32: .npz has no such type
            outputs[name_of(value)] = outputs[name_of(value)].astype(np.float16)
    if output is not None and (rank_info is None or rank_info.rank == 0):
        save_arrays(outputs, output)
    return outputs


def _run_in_children(sharded: ShardedModel, feeds: Arrays) -> Arrays:
    processes = RankProcesses()
    try:
        inputs, outputs, errors = (processes.folder / name for name in ("inputs.npz", "outputs.npz", "errors"))
        errors.mkdir()
        save_arrays(feeds, inputs)
        arguments = [str(path) for path in (sharded.files[0].path.absolute(), inputs, outputs, errors)]
        processes.start("tokenloom.onnx.runtime.rank_process", arguments, processes.local_rank_infos(sharded.nb_rank))
        while len(codes := processes.exit_codes()) < sharded.nb_rank and not any(codes.values()):
            time.sleep(0.05)
        for report in sorted(errors.iterdir()):
            raise ShardingError(f"Rank {report.stem} failed: {report.read_text(encoding='utf-8')}")
        # A rank that was killed is the cause; the others then lose their connection to it.
        for rank, code in sorted(codes.items(), key=lambda item: item[1]):
            if code:
                raise ShardingError(f"{describe_exit(rank, code)}.")
        return load_arrays(outputs)
    finally:
        processes.stop()
