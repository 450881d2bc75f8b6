"""How tensors and nodes are sharded, and the traced model that the sharding rules ask for shapes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import onnx_ir as ir

from tokenloom.onnx.analysis.samples import Sample
from tokenloom.onnx.formats.graphs import constants_of, name_of, op_of

Size = tuple[int, ...]  # one number for each sample
Range = tuple[int, int]


class CannotShardError(Exception):
    """A sharded axis cannot pass through a node. The message says why."""


@dataclass(frozen=True)
class Partition:
    """How a dimension of units (tokens, heads or channels) is divided among the ranks.

    Tokens have no `ranges`: their number is known only at run time, and each rank takes an equal, padded part.
    """

    length: Size
    ranges: tuple[Range, ...] | None = None

    @classmethod
    def fixed(cls, parts: Sequence[range], samples: int) -> "Partition":
        return cls((parts[-1].stop,) * samples, tuple((part.start, part.stop) for part in parts))

    @property
    def overlaps(self) -> bool:
        return any(start < end for (_, end), (start, _) in pairwise(self.ranges or ()))

    def share(self, rank: int, nb_rank: int) -> float:
        """The part of the units that the rank holds, in the first sample."""
        start, end = self.ranges[rank] if self.ranges else (0, -(-self.length[0] // nb_rank))
        return (end - start) / self.length[0]


@dataclass(frozen=True)
class Shard:
    """A tensor's sharding: `axis` is read as [outer, units, inner], and the units are partitioned.

    So [batch * tokens] has the batch as `outer`, and a fused [3 * heads * width] has 3, with the width as inner.
    A tensor with no Shard is whole on every rank.
    """

    axis: int
    partition: Partition
    outer: Size

    def at(self, axis: int) -> "Shard":
        return replace(self, axis=axis)

    @property
    def units(self) -> np.ndarray:
        """The number of units along the axis, over all of `outer`."""
        return np.multiply(self.outer, self.partition.length)


@dataclass(frozen=True)
class NodeSharding:
    """The shards of a node's inputs and outputs. With `partial`, its output is one term of a sum over the ranks."""

    inputs: tuple[Shard | None, ...]
    outputs: tuple[Shard | None, ...]
    partial: bool = False

    @property
    def partition(self) -> Partition:
        return next(shard.partition for shard in (*self.outputs, *self.inputs) if shard)


def is_static(size: Size | np.ndarray) -> bool:
    """Whether a size is the same in every sample."""
    return len(set(size)) == 1


class TracedModel:
    """A model, with the shapes and small integer values that each tensor had in its samples."""

    def __init__(self, model: ir.Model, samples: Sequence[Sample]) -> None:
        self.model, self.graph, self.samples = model, model.graph, samples
        self.constants = constants_of(model.graph)
        self.ones: Size = (1,) * len(samples)
        # torch's MultiheadAttention splits its packed weight at sizes that it reads from its input.
        self.weights = set(self.constants)
        for node in self.graph:
            if op_of(node) in ("Slice", "Split", "Transpose") and node.inputs[0] in self.weights:
                self.weights.update(value for value in node.outputs if all(map(is_static, self.shape(value))))

    def has_shape(self, value: ir.Value) -> bool:
        shapes = [sample.shapes.get(name_of(value)) for sample in self.samples]
        return None not in shapes and len({len(shape or ()) for shape in shapes}) == 1

    def shape(self, value: ir.Value) -> np.ndarray:
        """The tensor's sizes, as [axes, samples]."""
        if not self.has_shape(value):
            raise CannotShardError("it works on something other than a tensor of fixed rank")
        return np.array([sample.shapes[name_of(value)] for sample in self.samples], np.int64).T

    def rank(self, value: ir.Value) -> int:
        return len(self.shape(value))

    def size(self, value: ir.Value) -> np.ndarray:
        return self.shape(value).prod(axis=0)

    def is_bool(self, value: ir.Value) -> bool:
        return self.samples[0].dtypes[name_of(value)].kind == "b"

    def integers(self, value: ir.Value) -> np.ndarray:
        """The values of a small integer tensor, as [entries, samples]."""
        values = [sample.integers.get(name_of(value)) for sample in self.samples]
        if None in values or len({len(entries or ()) for entries in values}) > 1:
            raise CannotShardError("its axes or bounds are not known")
        return np.array(values, np.int64).T

    def static_integers(self, value: ir.Value) -> list[int]:
        integers = self.integers(value)
        if not all(map(is_static, integers)):
            raise CannotShardError("its axes or bounds change with the input")
        return integers[:, 0].tolist()

    def tokens_along(self, value: ir.Value, axis: int) -> Shard:
        """The shard that takes the axis for tokens."""
        return Shard(axis, Partition(tuple(self.shape(value)[axis].tolist())), self.ones)

    def inner(self, value: ir.Value, shard: Shard) -> np.ndarray:
        return self.shape(value)[shard.axis] // shard.units

    def holds_only_units(self, value: ir.Value, shard: Shard) -> bool:
        """Whether the axis holds the units and nothing else."""
        return tuple(self.shape(value)[shard.axis]) == shard.partition.length

    def is_projection(self, node: ir.Node) -> bool:
        """Whether the node is a product of an activation and a weight."""
        is_product = op_of(node) in ("MatMul", "Gemm")
        return is_product and node.inputs[0] not in self.weights and node.inputs[1] in self.weights
