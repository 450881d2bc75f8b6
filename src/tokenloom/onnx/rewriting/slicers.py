"""Emits the nodes that slice a rank's part out of a whole tensor, and that gather the parts again."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from tokenloom.onnx.analysis.placement import Range, Shard, TracedModel, is_static
from tokenloom.onnx.formats.graphs import fixed_dims, name_of
from tokenloom.onnx.rewriting.builder import END, Builder, Count


@dataclass(frozen=True)
class Extent:
    """The number of units in all, and on this rank, as the new graph knows them."""

    whole: Count
    local: Count


@dataclass(frozen=True)
class LocalTensor:
    """A rank's part of a tensor, in the new graph."""

    value: ir.Value
    shard: Shard
    extent: Extent


class Slicer(ABC):
    """Slices and gathers tensors. `source` is a tensor of the original graph, `whole` its counterpart in the new."""

    def __init__(self, traced: TracedModel, build: Builder) -> None:
        self._traced, self._build = traced, build

    @abstractmethod
    def extent(self, source: ir.Value, whole: Callable[[], ir.Value], shard: Shard) -> Extent: ...

    @abstractmethod
    def _take(self, x: ir.Value, axis: int, shard: Shard, extent: Extent) -> ir.Value:
        """This rank's units, along an axis that holds nothing else."""

    @abstractmethod
    def _join(self, x: ir.Value, piece: LocalTensor, is_bool: bool) -> ir.Value:
        """All ranks' units, along axis 0."""

    def cut(self, source: ir.Value, whole: ir.Value, shard: Shard, extent: Extent) -> ir.Value:
        return self._on_units(source, whole, shard, extent.whole, lambda x, _, axis: self._take(x, axis, shard, extent))

    def gather(self, source: ir.Value, piece: LocalTensor) -> ir.Value:
        def join(x: ir.Value, rank: int, axis: int) -> ir.Value:
            joined = self._join(self._build.swap_with_first(x, rank, axis), piece, self._traced.is_bool(source))
            return self._build.swap_with_first(joined, rank, axis)

        return self._on_units(source, piece.value, piece.shard, piece.extent.local, join)

    def _on_units(
        self,
        source: ir.Value,
        x: ir.Value,
        shard: Shard,
        units: Count,
        change: Callable[[ir.Value, int, int], ir.Value],
    ) -> ir.Value:
        """Applies `change(x, rank, axis)` with the units on an axis of their own."""
        build, axis, rank = self._build, shard.axis, self._traced.rank(source)
        if self._traced.holds_only_units(source, shard):
            return change(x, rank, axis)
        inner = self._traced.inner(source, shard)
        factors = (-1, units, int(inner[0])) if is_static(inner) else (shard.outer[0], units, -1)
        copied = [0] * axis
        unfolded = build.op("Reshape", x, build.vector(*copied, *factors, build.dims(x, axis + 1, END)))
        changed = change(unfolded, rank + 2, axis + 1)
        return build.op("Reshape", changed, build.vector(*copied, -1, build.dims(x, axis + 1, END)))


class TokenSlicer(Slicer):
    """Slices tokens for CP, in the one graph that all ranks run.

    A length that does not divide is padded with copies of the last token, which cannot make a NaN or a bad index that
    the original would not. Every gather drops them again, so no query ever sees them.
    """

    def __init__(self, traced: TracedModel, build: Builder) -> None:
        super().__init__(traced, build)
        self._fixed_dims = fixed_dims(traced.model)
        self._nb_rank = build.group.nb_rank
        # A sum is a cut only of the inputs, which the other ranks are fed zeros for.
        self._pick = "max" if build.group.reduce_op == "sum" else build.group.reduce_op

    def extent(self, source: ir.Value, whole: Callable[[], ir.Value], shard: Shard) -> Extent:
        build, dims = self._build, self._fixed_dims.get(name_of(source))
        length = dims[shard.axis] if dims and len(dims) == self._traced.rank(source) else None
        if length is not None and set(shard.partition.length) == {length}:
            return Extent(length, -(-length // self._nb_rank))
        tokens = build.dims(whole(), shard.axis, shard.axis + 1)
        rounded_up = build.op("Add", tokens, build.vector(self._nb_rank - 1))
        return Extent(tokens, build.op("Div", rounded_up, build.vector(self._nb_rank)))

    def is_padded(self, extent: Extent) -> bool:
        return not isinstance(extent.whole, int) or extent.whole % self._nb_rank != 0

    def slots(self, extent: Extent) -> ir.Value:
        """This rank's places in the padded sequence. Scattering all ranks' equal lists needs no rank id."""
        build = self._build
        numbers = build.op("Cast", self._all_slots(extent), to=int(ir.DataType.INT32))
        return build.op("Cast", build.collective(numbers, "reduce_scatter", self._pick), to=int(ir.DataType.INT64))

    def rows(self, extent: Extent) -> ir.Value:
        """The position of each of this rank's tokens."""
        return self._clamped(self.slots(extent), extent)

    def scatter(self, source: ir.Value, whole: ir.Value, shard: Shard) -> LocalTensor:
        """Cuts a tensor by sending it through a `reduce_scatter` itself, as hints ask."""
        build, rank = self._build, self._traced.rank(source)
        extent = self.extent(source, lambda: whole, shard)
        x = build.swap_with_first(whole, rank, shard.axis)
        if self.is_padded(extent):
            x = build.op("Gather", x, self._clamped(self._all_slots(extent), extent), axis=0)
        reduce_op = build.group.reduce_op if source.is_graph_input() else self._pick
        x = build.collective(x, "reduce_scatter", reduce_op, self._traced.is_bool(source))
        return LocalTensor(build.swap_with_first(x, rank, shard.axis), shard, extent)

    def _all_slots(self, extent: Extent) -> ir.Value:
        build = self._build
        if isinstance(extent.local, int):
            return build.count_to(extent.local * self._nb_rank)
        return build.count_to(build.op("Mul", extent.local, build.vector(self._nb_rank)))

    def _clamped(self, slots: ir.Value, extent: Extent) -> ir.Value:
        if not self.is_padded(extent):
            return slots
        build, length = self._build, self._build.vector(extent.whole)
        # Min takes no integers in opset 11.
        return build.op("Where", build.op("Less", slots, length), slots, build.op("Sub", length, build.vector(1)))

    def _take(self, x: ir.Value, axis: int, shard: Shard, extent: Extent) -> ir.Value:
        return self._build.op("Gather", x, self.rows(extent), axis=axis)

    def _join(self, x: ir.Value, piece: LocalTensor, is_bool: bool) -> ir.Value:
        build, extent = self._build, piece.extent
        gathered = build.collective(x, "all_gather", is_bool=is_bool)
        # After a Slice with a dynamic end, shape inference would forget the sizes of the other axes.
        return (
            build.op("Gather", gathered, build.count_to(extent.whole), axis=0) if self.is_padded(extent) else gathered
        )


class RankSlicer(Slicer):
    """Slices heads and channels for TP, in one rank's own graph, where their ranges are constants."""

    def __init__(self, traced: TracedModel, build: Builder, rank: int) -> None:
        super().__init__(traced, build)
        self._rank = rank

    def _range(self, shard: Shard) -> Range:
        assert shard.partition.ranges is not None
        return shard.partition.ranges[self._rank]

    def extent(self, source: ir.Value, whole: Callable[[], ir.Value], shard: Shard) -> Extent:
        start, end = self._range(shard)
        return Extent(shard.partition.length[0], end - start)

    def cut(self, source: ir.Value, whole: ir.Value, shard: Shard, extent: Extent) -> ir.Value:
        weight = whole.const_value
        if weight is None:
            return super().cut(source, whole, shard, extent)
        (start, end), axis, units = self._range(shard), shard.axis, shard.partition.length[0]
        before, size, after = weight.shape.numpy()[:axis], weight.shape.numpy()[axis], weight.shape.numpy()[axis + 1 :]
        shape = (*before, size // units * (end - start), *after)

        def part() -> ir.TensorProtocol:
            by_unit = weight.numpy().reshape(int(np.prod(before)) * shard.outer[0], units, -1)
            return ir.Tensor(np.ascontiguousarray(by_unit[:, start:end]).reshape(shape), weight.dtype)

        # Read only when the file is written, one tensor at a time.
        name = self._build.fresh(f"{source.name}/rank{self._rank}")
        return self._build.initializer(name, ir.LazyTensor(part, weight.dtype, ir.Shape(shape), name=name))

    def narrowed(self, source: ir.Value, piece: LocalTensor, shard: Shard) -> ir.Value | None:
        """The finer shard, if every rank holds it already: its query heads' copies of a replicated KV head."""
        finer, rest = divmod(shard.partition.length[0], piece.shard.partition.length[0])
        pairs = zip(piece.shard.partition.ranges or (), shard.partition.ranges or (), strict=True)
        held = all(have[0] * finer <= want[0] and want[1] <= have[1] * finer for have, want in pairs)
        if rest or not held or replace(piece.shard, partition=shard.partition) != shard:
            return None
        (first, last), (start, end) = self._range(piece.shard), self._range(shard)

        def take(x: ir.Value, rank: int, axis: int) -> ir.Value:
            return self._build.slice(x, axis, start - first * finer, end - first * finer)

        return self._on_units(source, piece.value, shard, (last - first) * finer, take)

    def _take(self, x: ir.Value, axis: int, shard: Shard, extent: Extent) -> ir.Value:
        return self._build.slice(x, axis, *self._range(shard))

    def _join(self, x: ir.Value, piece: LocalTensor, is_bool: bool) -> ir.Value:
        """Ranks send equally many units, so those with fewer repeat their last. Each unit is then kept once."""
        build, ranges = self._build, piece.shard.partition.ranges or ()
        most = max(end - start for start, end in ranges)
        sent = [np.minimum(np.arange(start, start + most), end - 1) for start, end in ranges]
        if piece.extent.local != most:
            x = build.op("Gather", x, build.constant(sent[self._rank] - sent[self._rank][0]), axis=0)
        gathered = build.collective(x, "all_gather", is_bool=is_bool)
        _, kept = np.unique(np.concatenate(sent), return_index=True)
        return (
            gathered if len(kept) == most * len(ranges) else build.op("Gather", gathered, build.constant(kept), axis=0)
        )
