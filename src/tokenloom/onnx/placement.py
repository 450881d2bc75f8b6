"""Where a tensor lies. It is whole on every rank unless it has a `Shard`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import onnx_ir as ir

from tokenloom.onnx.graphs import constants_of, name_of, op_of
from tokenloom.onnx.samples import Sample

Size = tuple[int, ...]  # one number for each sample
Range = tuple[int, int]


class BlockedError(Exception):
    """A cut cannot pass through a node. The message says why."""


@dataclass(frozen=True)
class Cut:
    """How a run of units (tokens, heads or channels) is shared out.

    Tokens have no `ranges`: their number is known only at run time, and each rank takes an equal, padded part.
    """

    length: Size
    ranges: tuple[Range, ...] | None = None

    @classmethod
    def fixed(cls, parts: Sequence[range], samples: int) -> "Cut":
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
    """The axis is read as [outer, units, inner], and the units are cut.

    So [batch * tokens] has the batch as `outer`, and a fused [3 * heads * width] has 3, with the width as inner.
    """

    axis: int
    cut: Cut
    outer: Size

    def at(self, axis: int) -> "Shard":
        return replace(self, axis=axis)

    @property
    def units(self) -> np.ndarray:
        """How many there are along the axis, over all of `outer`."""
        return np.multiply(self.outer, self.cut.length)


@dataclass(frozen=True)
class Split:
    """How one node runs on a rank. With `partial`, its output is one term of a sum over the ranks."""

    inputs: tuple[Shard | None, ...]
    outputs: tuple[Shard | None, ...]
    partial: bool = False

    @property
    def cut(self) -> Cut:
        return next(shard.cut for shard in (*self.outputs, *self.inputs) if shard)


def is_steady(size: Size | np.ndarray) -> bool:
    return len(set(size)) == 1


class Facts:
    """A model, and what its samples showed of each tensor."""

    def __init__(self, model: ir.Model, samples: Sequence[Sample]) -> None:
        self.model, self.graph, self.samples = model, model.graph, samples
        self.constants = constants_of(model.graph)
        self.ones: Size = (1,) * len(samples)
        # torch's MultiheadAttention splits its packed weight at sizes that it reads from its input.
        self.weights = set(self.constants)
        for node in self.graph:
            if op_of(node) in ("Slice", "Split", "Transpose") and node.inputs[0] in self.weights:
                self.weights.update(value for value in node.outputs if all(map(is_steady, self.shape(value))))

    def has_shape(self, value: ir.Value) -> bool:
        shapes = [sample.shapes.get(name_of(value)) for sample in self.samples]
        return None not in shapes and len({len(shape or ()) for shape in shapes}) == 1

    def shape(self, value: ir.Value) -> np.ndarray:
        """[axes, samples]"""
        if not self.has_shape(value):
            raise BlockedError("it works on something other than a tensor of fixed rank")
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
            raise BlockedError("its axes or bounds are not known")
        return np.array(values, np.int64).T

    def steady_integers(self, value: ir.Value) -> list[int]:
        integers = self.integers(value)
        if not all(map(is_steady, integers)):
            raise BlockedError("its axes or bounds change with the input")
        return integers[:, 0].tolist()

    def tokens_along(self, value: ir.Value, axis: int) -> Shard:
        return Shard(axis, Cut(tuple(self.shape(value)[axis].tolist())), self.ones)

    def inner(self, value: ir.Value, shard: Shard) -> np.ndarray:
        return self.shape(value)[shard.axis] // shard.units

    def is_plain(self, value: ir.Value, shard: Shard) -> bool:
        """Whether the axis holds the units and nothing else."""
        return tuple(self.shape(value)[shard.axis]) == shard.cut.length

    def is_projection(self, node: ir.Node) -> bool:
        """A product of an activation and a weight."""
        is_product = op_of(node) in ("MatMul", "Gemm")
        return is_product and node.inputs[0] not in self.weights and node.inputs[1] in self.weights
