"""TensorRT's two multi-device nodes: `DistCollective`, and `Attention` with `nb_rank`."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tokenloom.core.errors import ConfigError
from tokenloom.onnx.errors import ShardingError
from tokenloom.onnx.formats.graphs import is_causal, label_of, op_of

COLLECTIVE = "DistCollective"
REDUCE_OPS = ("sum", "prod", "min", "max", "avg")


class UnevenScatterError(ShardingError):
    """A `reduce_scatter` met rows that the ranks cannot share equally."""


@dataclass(frozen=True)
class RankGroup:
    """The attributes that every collective carries. `reduce_op` is that of the scatter that shards the tokens."""

    nb_rank: int
    group_size: int = 0
    root: int = -1
    groups: tuple[int, ...] = ()
    reduce_op: str = "max"

    def __post_init__(self) -> None:
        if self.nb_rank < 2:
            raise ConfigError(f"Sharding needs at least 2 ranks, not {self.nb_rank}. Give --nb-rank.")
        if self.reduce_op not in REDUCE_OPS:
            raise ConfigError(f"The reduce op is '{self.reduce_op}', which is none of {', '.join(REDUCE_OPS)}.")
        if self.groups and not (len(set(self.groups)) == len(self.groups) == self.nb_rank and min(self.groups) >= 0):
            raise ConfigError(f"The group {list(self.groups)} must list {self.nb_rank} different ranks.")
        if self.group_size not in (0, self.nb_rank):
            raise ConfigError(f"The group size (--gpus) is {self.group_size}, but there are {self.nb_rank} ranks.")

    def attributes(self, operation: str, reduce_op: str) -> list[ir.Attr]:
        # TensorRT takes group_size for the length of groups, so either of them implies the other.
        groups = self.groups or tuple(range(self.group_size))
        return [
            ir.AttrString("collective_operation", operation),
            ir.AttrString("reduce_op", reduce_op),
            ir.AttrInt64("nb_rank", self.nb_rank),
            ir.AttrInt64("root", self.root),
            ir.AttrInt64("group_size", len(groups)),
            ir.AttrInt64s("groups", groups),
        ]


def is_fused_attention(node: ir.Node) -> bool:
    return op_of(node) == "Attention" and node.attributes.get_int("nb_rank", 1) > 1


def is_collective(node: ir.Node) -> bool:
    """Whether the node communicates: a `DistCollective`, or a fused `Attention`."""
    return op_of(node) == COLLECTIVE or is_fused_attention(node)


def operation_of(node: ir.Node) -> str:
    return "fused Attention" if is_fused_attention(node) else node.attributes.get_string("collective_operation", "")


def reduce_op_of(node: ir.Node) -> str:
    return node.attributes.get_string("reduce_op", "none")


def ranks_of(node: ir.Node) -> int:
    """The node's number of ranks, or 0 if it does not say. Those of Polygraphy 0.49.27 have no `nb_rank`."""
    attributes = node.attributes
    return attributes.get_int("nb_rank") or attributes.get_int("group_size") or len(attributes.get_ints("groups", []))


def check_runnable(node: ir.Node, nb_rank: int) -> None:
    """Refuses a collective that this runtime cannot compute."""
    operation, reduce_op = operation_of(node), reduce_op_of(node)
    groups = node.attributes.get_ints("groups", [])
    if ranks_of(node) not in (0, nb_rank) or len(groups) not in (0, nb_rank):
        raise ShardingError(f"{label_of(node)} does not join all {nb_rank} ranks.")
    if is_fused_attention(node):
        if len(node.inputs) != 3 or len(node.outputs) != 1:
            raise ShardingError(f"{label_of(node)} is fused, and so must take just Q, K and V.")
    elif operation not in ("all_gather", "all_reduce", "reduce_scatter"):
        raise ShardingError(f"{label_of(node)} is '{operation}'; only all_gather, all_reduce and reduce_scatter run.")
    elif reduce_op not in (("none",) if operation == "all_gather" else REDUCE_OPS):
        raise ShardingError(f"{label_of(node)} is {operation}, and cannot have the reduce op '{reduce_op}'.")


def check_operand(node: ir.Node, array: np.ndarray, nb_rank: int) -> None:
    """Refuses an array whose shape the collective cannot take."""
    operation = operation_of(node)
    if array.ndim == 0 and operation != "all_reduce":
        raise ShardingError(f"{label_of(node)} cannot {operation} a scalar.")
    if is_fused_attention(node) and array.ndim != 4:
        raise ShardingError(f"{label_of(node)} is fused, and needs 4 axes where it got {array.ndim}.")
    if operation == "reduce_scatter" and len(array) % nb_rank:
        raise UnevenScatterError(f"{label_of(node)} cannot cut {len(array)} rows for {nb_rank} ranks.")


def fused_attention(node: ir.Node, rank: int, q: np.ndarray, k: np.ndarray, v: np.ndarray) -> np.ndarray:
    """One rank's queries against all ranks' keys and values, each [batch, heads, tokens, width]."""
    try:
        k, v = (np.repeat(array, q.shape[1] // array.shape[1], axis=1) for array in (k, v))
        scores = q @ k.swapaxes(2, 3) * node.attributes.get_float("scale", q.shape[3] ** -0.5)
        if is_causal(node):
            positions = rank * q.shape[2] + np.arange(q.shape[2])
            scores = np.where(np.arange(k.shape[2]) <= positions[:, None], scores, -np.inf)
        weights = np.exp(scores - scores.max(axis=3, keepdims=True))
        return (weights / weights.sum(axis=3, keepdims=True) @ v).astype(q.dtype)
    except ValueError:
        shapes = ", ".join(str(list(array.shape)) for array in (q, k, v))
        raise ShardingError(f"{label_of(node)} got Q, K and V that do not fit together: {shapes}.") from None
