"""One rank's process: ONNX Runtime for the segments, and the engine's communicator for the collectives."""

import os
import sys
from pathlib import Path
from typing import cast

import msgspec
import numpy as np
import onnx_ir as ir
import torch

from tokenloom.core.errors import TokenloomError
from tokenloom.onnx.formats import trt_ops
from tokenloom.onnx.formats.files import Arrays, load_arrays, save_arrays
from tokenloom.onnx.formats.graphs import name_of, operands
from tokenloom.onnx.runtime.program import read
from tokenloom.onnx.runtime.sharded_model import ShardedModel, check_same_shapes
from tokenloom.parallel.collectives import Communicator, Reduction
from tokenloom.parallel.launch import RankInfo, enter_rank
from tokenloom.parallel.world import World, share_cores


def run_rank(sharded: ShardedModel, feeds: Arrays, rank_info: RankInfo) -> Arrays:
    """Runs this rank, and returns the outputs by name."""
    world = World(rank_info)
    program = sharded.program_of(rank_info.rank)
    tensors = sharded.feeds_of(rank_info.rank, feeds)
    for segment in program.segments:
        program.run_segment(segment, [tensors], [None])
        if node := segment.collective:
            sent = [read(value, tensors) for value in operands(node)]
            tensors[name_of(node.outputs[0])] = _run_collective(node, sent, world.control)
    world.leave()
    return dict(zip(map(name_of, program.model.graph.outputs), program.results(tensors), strict=True))


def _run_collective(node: ir.Node, sent: list[np.ndarray], ranks: Communicator) -> np.ndarray:
    for array in sent:
        # Gloo aborts or hangs on unequal shapes.
        check_same_shapes(node, list(map(msgspec.json.decode, ranks.exchange(msgspec.json.encode(array.shape)))))
        trt_ops.check_operand(node, array, ranks.size)
    tensors = [torch.from_numpy(array.copy()) for array in sent]
    if trt_ops.is_fused_attention(node):
        k, v = (ranks.all_gather(tensor.transpose(0, 2)).transpose(0, 2).numpy() for tensor in tensors[1:])
        return trt_ops.fused_attention(node, ranks.rank, sent[0], k, v)
    operation, reduce_op = trt_ops.operation_of(node), trt_ops.reduce_op_of(node)
    if operation == "all_gather":
        return ranks.all_gather(tensors[0]).numpy()
    reduction = cast(Reduction, "sum" if reduce_op == "avg" else reduce_op)
    if operation == "all_reduce":
        reduced = ranks.all_reduce(tensors[0], reduction).numpy()
    else:
        reduced = ranks.reduce_scatter(tensors[0], reduction=reduction).numpy()
    return np.asarray(reduced / ranks.size, reduced.dtype) if reduce_op == "avg" else reduced


def main(sharded: Path, inputs: Path, output: Path, errors: Path) -> None:
    """Rank 0 writes `output`. A rank that fails leaves its message in the folder `errors`."""
    rank_info = enter_rank()
    share_cores(rank_info)
    os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())
    try:
        outputs = run_rank(ShardedModel(sharded), load_arrays(inputs), rank_info)
    except TokenloomError as error:
        draft = errors.with_name(f"{rank_info.rank}.draft")  # the parent must never read half a report
        draft.write_text(str(error), encoding="utf-8")
        draft.replace(errors / str(rank_info.rank))
        os._exit(1)
    if rank_info.rank == 0:
        save_arrays(outputs, output)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
