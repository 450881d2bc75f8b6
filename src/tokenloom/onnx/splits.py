"""Given the shard of one of a node's tensors, works out those of the others, or raises `BlockedError`."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from tokenloom.onnx.axis_rules import Labels, axes_of, axis_attribute, listed_axes, sliced_axes
from tokenloom.onnx.graphs import input_at, op_of, operand
from tokenloom.onnx.placement import BlockedError, Facts, Shard, Split, is_steady

RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
HEAD_COUNTS = ("num_heads", "q_num_heads", "kv_num_heads")


def reads_values(node: ir.Node, index: int) -> bool:
    """False where the op looks only at the input's shape or type, which needs no gather."""
    return (op_of(node), index) not in (("Shape", 0), ("CastLike", 1))


def from_input(facts: Facts, node: ir.Node, index: int, shard: Shard) -> Split:
    return _split(facts, node, index, shard)


def from_output(facts: Facts, value: ir.Value, shard: Shard) -> Split:
    node = value.producer()
    if node is None:
        raise BlockedError("it is an input")
    return _split(facts, node, len(node.inputs) + node.outputs.index(value), shard)


def _split(facts: Facts, node: ir.Node, port: int, shard: Shard) -> Split:
    """Ports number the inputs, then the outputs."""
    op = op_of(node)
    if op in RESHAPES:
        return _reshape(facts, node, port, shard)
    if shard.cut.ranges and op == "Split" and axis_attribute(facts, node, 0) == shard.axis:
        return _chunks(facts, node, port, shard)
    if shard.cut.ranges and op == "Slice" and sliced_axes(facts, node) == [shard.axis]:
        return _chunks(facts, node, port, shard)
    return _by_labels(facts, node, port, shard)


def _by_labels(facts: Facts, node: ir.Node, port: int, shard: Shard) -> Split:
    axes = axes_of(facts, node)
    table = [*_filled(axes.inputs, len(node.inputs)), *_filled(axes.outputs, len(node.outputs))]
    label = table[port][shard.axis] if table[port] else None
    partial = label is not None and not any(label in labels for labels in axes.outputs)
    # Padded tokens and replicated heads would be counted in a sum.
    if label is None or (partial and (label != axes.summed or not shard.cut.ranges or shard.cut.overlaps)):
        raise BlockedError("it works across the cut axis")
    if label == "heads" and facts.rank(operand(node, 0)) == 3:
        counts = [count for name in HEAD_COUNTS if (count := node.attributes.get_int(name, 1)) > 1]
        if not counts or max(shard.outer) > 1 or any(count % shard.cut.length[0] for count in counts):
            raise BlockedError("the cut does not fall between its heads")

    shards: list[Shard | None] = []
    for value, labels in zip((*node.inputs, *node.outputs), table, strict=True):
        axis = labels.index(label) if value is not None and value.name and label in labels else None
        if value is None or axis is None or (facts.shape(value)[axis] == 1).all():  # an axis of 1 is broadcast
            shards.append(None)
        elif (facts.shape(value)[axis] % shard.units).any():
            raise BlockedError("the cut does not fall between its blocks or heads")
        else:
            shards.append(shard.at(axis))
    if shards[port] is None:
        raise BlockedError("the axis has just one entry")
    return Split(tuple(shards[: len(node.inputs)]), tuple(shards[len(node.inputs) :]), partial)


def _filled(labels: Sequence[Labels], count: int) -> list[Labels]:
    return [*labels, *[()] * count][:count]


def _reshape(facts: Facts, node: ir.Node, port: int, shard: Shard) -> Split:
    source, result = operand(node, 0), node.outputs[0]
    if 0 < port < len(node.inputs) or (op_of(node) == "Squeeze" and not listed_axes(facts, node, 1)):
        raise BlockedError("its axes depend on a rank's part")
    before = shard if port == 0 else _regrouped(facts, result, shard, source)
    after = _regrouped(facts, source, shard, result) if port == 0 else shard
    if op_of(node) == "Reshape":
        target = facts.integers(operand(node, 1))
        copied = [axis for axis, sizes in enumerate(target) if not sizes.all()]  # 0 copies the input's size
        moves = before.axis != after.axis
        if not is_steady(np.sign(target[after.axis])) or (moves and {before.axis, after.axis} & set(copied)):
            raise BlockedError("its shape copies the size of the cut axis to another")
    return Split((before, *[None] * (len(node.inputs) - 1)), (after,))


def _regrouped(facts: Facts, value: ir.Value, shard: Shard, other: ir.Value) -> Shard:
    """The same elements' shard in another shape: the one axis there that holds each run of units in full."""
    runs = facts.shape(value)[: shard.axis].prod(axis=0) * shard.outer
    shape = facts.shape(other)
    for axis in range(len(shape)) if shape.all() else ():
        outer, rest = np.divmod(runs, shape[:axis].prod(axis=0))
        if not rest.any() and not (shape[axis] % (outer * shard.cut.length)).any():
            regrouped = Shard(axis, shard.cut, tuple(outer.tolist()))
            # Gathering reshapes the axis with one -1, so its other factor must be known.
            if is_steady(outer) or is_steady(facts.inner(other, regrouped)):
                return regrouped
    raise BlockedError("it spreads the cut axis over several")


def _chunks(facts: Facts, node: ir.Node, port: int, shard: Shard) -> Split:
    """A Split or Slice of the cut axis itself, which must take whole runs of units: Q out of a fused Q, K and V."""
    values = (*node.inputs, *node.outputs)
    known = values[port]
    assert known is not None
    sizes = [facts.shape(value)[shard.axis] for value in (operand(node, 0), *node.outputs)]
    run = facts.shape(known)[shard.axis] // shard.outer
    aligned = all(is_steady(size) and size.all() and not (size % run).any() for size in sizes) and is_steady(run)
    if aligned and op_of(node) == "Slice":
        steps = input_at(node, 4)
        aligned = slice_start(facts, node) % run[0] == 0 and (steps is None or facts.steady_integers(steps) == [1])
    if not aligned or 0 < port < len(node.inputs):
        raise BlockedError("it takes a part of the cut axis")
    source, *results = (Shard(shard.axis, shard.cut, tuple((size // run).tolist())) for size in sizes)
    return Split((source, *[None] * (len(node.inputs) - 1)), tuple(results))


def slice_start(facts: Facts, node: ir.Node) -> int:
    """Of a Slice along one axis of fixed size."""
    [axis], [start] = sliced_axes(facts, node), facts.steady_integers(operand(node, 1))
    return max(0, start + int(facts.shape(operand(node, 0))[axis, 0])) if start < 0 else start
