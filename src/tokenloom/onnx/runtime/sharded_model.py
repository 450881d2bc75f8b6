"""Loads a sharded model, and simulates all of its ranks in this process."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from tokenloom.onnx.errors import ShardingError
from tokenloom.onnx.formats import trt_ops
from tokenloom.onnx.formats.files import Arrays, StrPath, find_sharded, load_model
from tokenloom.onnx.formats.graphs import label_of, name_of, nodes_behind, operands
from tokenloom.onnx.runtime.program import Observer, Program, Tensors, read

# The metadata of a file that Tokenloom wrote.
VERSION_KEY, VERSION = "tokenloom.format_version", "1"
FED_KEY, FIRST_RANK_ONLY = "tokenloom.fed_ranks", "first"

_REDUCTIONS: dict[str, Any] = {"sum": np.sum, "prod": np.prod, "min": np.min, "max": np.max, "avg": np.mean}


class ShardedModel:
    """A sharded model: one file that every rank runs (CP), or one file a rank (TP)."""

    def __init__(self, sharded: StrPath) -> None:
        self.files = [load_model(path) for path in find_sharded(sharded)]
        self.programs = [Program(file.model) for file in self.files]
        model, path = self.files[0].model, self.files[0].path
        self.graph = model.graph
        self.is_ours = VERSION_KEY in model.metadata_props
        if model.metadata_props.get(VERSION_KEY, VERSION) != VERSION:
            raise ShardingError(f"{path} was written by a newer Tokenloom. Upgrade to run it.")

        collectives = [
            [segment.collective for segment in program.segments if segment.collective] for program in self.programs
        ]
        if not collectives[0]:
            raise ShardingError(f"{path} is not sharded: it has no collective.")
        self.nb_rank = len(self.files) if len(self.files) > 1 else max(map(trt_ops.ranks_of, collectives[0]))
        if self.nb_rank < 2:
            raise ShardingError(f"{path} is not sharded: none of its collectives has an nb_rank above 1.")
        for file, nodes in zip(self.files, collectives, strict=True):
            for node in nodes:
                trt_ops.check_runnable(node, self.nb_rank)
            if list(map(_signature, nodes)) != list(map(_signature, collectives[0])):
                raise ShardingError(f"{file.path} has other collectives than {path}, so the ranks would hang.")
            if [value.name for value in file.model.graph.inputs] != [value.name for value in self.graph.inputs]:
                raise ShardingError(f"{file.path} has other inputs than {path}.")
        self._first_rank_only = model.metadata_props.get(FED_KEY) == FIRST_RANK_ONLY or any(
            _signature(node) == ("reduce_scatter", "sum") and not any(map(trt_ops.is_collective, _before(node)))
            for node in (collectives[0] if len(self.files) == 1 else [])
        )

    def program_of(self, rank: int) -> Program:
        return self.programs[rank % len(self.programs)]

    def feeds_of(self, rank: int, feeds: Arrays) -> Tensors:
        """A rank's inputs. Where a sum scatters them, all ranks but the first are fed zeros."""
        if rank and self._first_rank_only:
            return {name: np.zeros_like(array) for name, array in feeds.items()}
        return dict(feeds)

    def simulate(self, feeds: Arrays, observers: Sequence[Observer | None] = ()) -> list[list[Any]]:
        """Runs the ranks in turn between collectives, and returns each rank's outputs."""
        ranks = range(self.nb_rank)
        observers = observers or [None] * self.nb_rank
        tensors = [self.feeds_of(rank, feeds) for rank in ranks]
        remaining = [iter(program.segments) for program in self.programs]
        while True:
            nodes = []
            for first, (program, segments) in enumerate(zip(self.programs, remaining, strict=True)):
                for segment in segments:
                    program.run_segment(segment, tensors[first :: len(remaining)], observers[first :: len(remaining)])
                    if segment.collective:
                        nodes.append(segment.collective)
                        break
            if not nodes:
                return [self.program_of(rank).results(tensors[rank]) for rank in ranks]
            nodes *= self.nb_rank // len(nodes)
            sent = [[read(value, tensors[rank]) for value in operands(nodes[rank])] for rank in ranks]
            for rank, received in enumerate(_run_collective(nodes[0], sent)):
                name = name_of(nodes[rank].outputs[0])
                tensors[rank][name] = received
                if observe := observers[rank]:
                    observe(name, received)


def _signature(node: ir.Node) -> tuple[str, str]:
    return trt_ops.operation_of(node), trt_ops.reduce_op_of(node)


def _before(node: ir.Node) -> set[ir.Node]:
    return nodes_behind(operands(node))


def check_same_shapes(node: ir.Node, shapes: Sequence[Sequence[int]]) -> None:
    if any(list(shape) != list(shapes[0]) for shape in shapes):
        raise ShardingError(f"{label_of(node)} got different shapes from the ranks: {[list(s) for s in shapes]}.")


def _run_collective(node: ir.Node, sent: Sequence[Sequence[np.ndarray]]) -> list[np.ndarray]:
    """What each rank receives, given each rank's operands."""
    by_operand = list(zip(*sent, strict=True))
    for pieces in by_operand:
        check_same_shapes(node, [piece.shape for piece in pieces])
        trt_ops.check_operand(node, pieces[0], len(sent))
    pieces = by_operand[0]
    if trt_ops.is_fused_attention(node):
        k, v = (np.concatenate(parts, axis=2) for parts in by_operand[1:])
        return [trt_ops.fused_attention(node, rank, q, k, v) for rank, q in enumerate(pieces)]
    operation, reduce_op = _signature(node)
    if operation == "all_gather":
        return [np.concatenate(pieces)] * len(sent)
    reduced = np.asarray(_REDUCTIONS[reduce_op](np.stack(pieces), axis=0), pieces[0].dtype)
    return [reduced] * len(sent) if operation == "all_reduce" else np.split(reduced, len(sent))
