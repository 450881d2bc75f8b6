"""Sharding propagation through one node: from the shard of one of its tensors to those of the others.

Where that cannot be done, `CannotShardError` is raised.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from tokenloom.onnx.analysis.axis_rules import Labels, axes_of, axis_attribute, listed_axes, sliced_axes
from tokenloom.onnx.analysis.placement import CannotShardError, NodeSharding, Shard, TracedModel, is_static
from tokenloom.onnx.formats.graphs import input_at, op_of, operand

RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
HEAD_COUNTS = ("num_heads", "q_num_heads", "kv_num_heads")


def reads_values(node: ir.Node, index: int) -> bool:
    """Whether the op reads the input's values. Its shape or type alone needs no gather."""
    return (op_of(node), index) not in (("Shape", 0), ("CastLike", 1))


def from_input(traced: TracedModel, node: ir.Node, index: int, shard: Shard) -> NodeSharding:
    """The node's sharding, given that of one input."""
    return _from_port(traced, node, index, shard)


def from_output(traced: TracedModel, value: ir.Value, shard: Shard) -> NodeSharding:
    """The sharding of the value's producer, given that of the value."""
    node = value.producer()
    if node is None:
        raise CannotShardError("it is an input")
    return _from_port(traced, node, len(node.inputs) + node.outputs.index(value), shard)


def _from_port(traced: TracedModel, node: ir.Node, port: int, shard: Shard) -> NodeSharding:
    """The node's sharding, given that at one port. Ports number the inputs, then the outputs."""
    op = op_of(node)
    if op in RESHAPES:
        return _reshape(traced, node, port, shard)
    if shard.partition.ranges and op == "Split" and axis_attribute(traced, node, 0) == shard.axis:
        return _chunks(traced, node, port, shard)
    if shard.partition.ranges and op == "Slice" and sliced_axes(traced, node) == [shard.axis]:
        return _chunks(traced, node, port, shard)
    return _by_labels(traced, node, port, shard)


def _by_labels(traced: TracedModel, node: ir.Node, port: int, shard: Shard) -> NodeSharding:
    axes = axes_of(traced, node)
    table = [*_filled(axes.inputs, len(node.inputs)), *_filled(axes.outputs, len(node.outputs))]
    label = table[port][shard.axis] if table[port] else None
    partial = label is not None and not any(label in labels for labels in axes.outputs)
    # Padded tokens and replicated heads would be counted in a sum.
    if label is None or (partial and (label != axes.summed or not shard.partition.ranges or shard.partition.overlaps)):
        raise CannotShardError("it works across the cut axis")
    if label == "heads" and traced.rank(operand(node, 0)) == 3:
        counts = [count for name in HEAD_COUNTS if (count := node.attributes.get_int(name, 1)) > 1]
        if not counts or max(shard.outer) > 1 or any(count % shard.partition.length[0] for count in counts):
            raise CannotShardError("the cut does not fall between its heads")

    shards: list[Shard | None] = []
    for value, labels in zip((*node.inputs, *node.outputs), table, strict=True):
        axis = labels.index(label) if value is not None and value.name and label in labels else None
        if value is None or axis is None or (traced.shape(value)[axis] == 1).all():  # an axis of 1 is broadcast
            shards.append(None)
        elif (traced.shape(value)[axis] % shard.units).any():
            raise CannotShardError("the cut does not fall between its blocks or heads")
        else:
            shards.append(shard.at(axis))
    if shards[port] is None:
        raise CannotShardError("the axis has just one entry")
    return NodeSharding(tuple(shards[: len(node.inputs)]), tuple(shards[len(node.inputs) :]), partial)


def _filled(labels: Sequence[Labels], count: int) -> list[Labels]:
    return [*labels, *[()] * count][:count]


def _reshape(traced: TracedModel, node: ir.Node, port: int, shard: Shard) -> NodeSharding:
    source, result = operand(node, 0), node.outputs[0]
    if 0 < port < len(node.inputs) or (op_of(node) == "Squeeze" and not listed_axes(traced, node, 1)):
        raise CannotShardError("its axes depend on a rank's part")
    before = shard if port == 0 else _regrouped(traced, result, shard, source)
    after = _regrouped(traced, source, shard, result) if port == 0 else shard
    if op_of(node) == "Reshape":
        target = traced.integers(operand(node, 1))
        copied = [axis for axis, sizes in enumerate(target) if not sizes.all()]  # 0 copies the input's size
        moves = before.axis != after.axis
        if not is_static(np.sign(target[after.axis])) or (moves and {before.axis, after.axis} & set(copied)):
            raise CannotShardError("its shape copies the size of the cut axis to another")
    return NodeSharding((before, *[None] * (len(node.inputs) - 1)), (after,))


def _regrouped(traced: TracedModel, value: ir.Value, shard: Shard, other: ir.Value) -> Shard:
    """The same elements' shard in another shape: the one axis there that holds each run of units in full."""
    runs = traced.shape(value)[: shard.axis].prod(axis=0) * shard.outer
    shape = traced.shape(other)
    for axis in range(len(shape)) if shape.all() else ():
        outer, rest = np.divmod(runs, shape[:axis].prod(axis=0))
        if not rest.any() and not (shape[axis] % (outer * shard.partition.length)).any():
            regrouped = Shard(axis, shard.partition, tuple(outer.tolist()))
            # Gathering reshapes the axis with one -1, so its other factor must be known.
            if is_static(outer) or is_static(traced.inner(other, regrouped)):
                return regrouped
    raise CannotShardError("it spreads the cut axis over several")


def _chunks(traced: TracedModel, node: ir.Node, port: int, shard: Shard) -> NodeSharding:
    """A Split or Slice of the cut axis itself, which must take whole runs of units: Q out of a fused Q, K and V."""
    values = (*node.inputs, *node.outputs)
    known = values[port]
    assert known is not None
    sizes = [traced.shape(value)[shard.axis] for value in (operand(node, 0), *node.outputs)]
    run = traced.shape(known)[shard.axis] // shard.outer
    aligned = all(is_static(size) and size.all() and not (size % run).any() for size in sizes) and is_static(run)
    if aligned and op_of(node) == "Slice":
        steps = input_at(node, 4)
        aligned = slice_start(traced, node) % run[0] == 0 and (steps is None or traced.static_integers(steps) == [1])
    if not aligned or 0 < port < len(node.inputs):
        raise CannotShardError("it takes a part of the cut axis")
    source, *results = (Shard(shard.axis, shard.partition, tuple((size // run).tolist())) for size in sizes)
    return NodeSharding((source, *[None] * (len(node.inputs) - 1)), tuple(results))


def slice_start(traced: TracedModel, node: ir.Node) -> int:
    """The first index that a Slice along one axis of fixed size takes."""
    [axis], [start] = sliced_axes(traced, node), traced.static_integers(operand(node, 1))
    return max(0, start + int(traced.shape(operand(node, 0))[axis, 0])) if start < 0 else start
