"""Finds the attention layers: each `Attention` op, and each product → Softmax → product, whatever lies between."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from tokenloom.onnx.analysis.axis_rules import POINTWISE, axes_of
from tokenloom.onnx.analysis.placement import CannotShardError, NodeSharding, Shard, TracedModel
from tokenloom.onnx.analysis.propagation import RESHAPES, from_input, from_output
from tokenloom.onnx.formats.graphs import op_of, operand

_PRODUCTS = ("MatMul", "Einsum")
_BETWEEN = POINTWISE | {*RESHAPES, "CastLike", "QuantizeLinear", "DequantizeLinear"}


@dataclass(frozen=True)
class AttentionLayer:
    """An attention layer. `nodes` lead from the scores to the output; `*_axis` is where a tensor has its tokens."""

    nodes: tuple[ir.Node, ...]
    q: ir.Value
    k: ir.Value
    v: ir.Value
    q_axis: int
    k_axis: int
    v_axis: int

    @property
    def is_op(self) -> bool:
        return len(self.nodes) == 1

    @property
    def first_output(self) -> ir.Value:
        """The scores, or the `Attention` op's result."""
        return self.nodes[0].outputs[0]

    def shardings(self, traced: TracedModel, shard: Shard) -> dict[ir.Node, NodeSharding]:
        """Each node's sharding when `first_output` has this shard."""
        shardings = {self.nodes[0]: from_output(traced, self.first_output, shard)}
        for before, node in zip(self.nodes, self.nodes[1:], strict=False):
            carried = shardings[before].outputs[0]
            if carried is None:
                raise CannotShardError("the cut does not reach its output")
            shardings[node] = from_input(traced, node, node.inputs.index(before.outputs[0]), carried)
        return shardings

    def operand_shards(self, shardings: dict[ir.Node, NodeSharding]) -> tuple[Shard | None, ...]:
        """The shards of Q, K and V."""
        if self.is_op:
            return shardings[self.nodes[0]].inputs[:3]
        users = ((self.nodes[0], self.q), (self.nodes[0], self.k), (self.nodes[-1], self.v))
        return tuple(shardings[node].inputs[node.inputs.index(value)] for node, value in users)


def find_attention(traced: TracedModel) -> list[AttentionLayer]:
    layers = []
    for node in traced.graph:
        if op_of(node) == "Attention":
            q, k, v = (operand(node, index) for index in range(3))
            axis = 2 if traced.rank(q) == 4 else 1
            layers.append(AttentionLayer((node,), q, k, v, axis, axis, axis))
        elif op_of(node) == "Softmax":
            try:
                layers += [_around(traced, node)]
            except CannotShardError:
                continue
    return layers


def _around(traced: TracedModel, softmax: ir.Node) -> AttentionLayer:
    before, after = _path(traced, softmax, backward=True), _path(traced, softmax, backward=False)
    nodes = (*reversed(before), *after[1:])
    scores, mix = axes_of(traced, nodes[0]), axes_of(traced, nodes[-1])
    *_, queries, keys = [None, None, *scores.outputs[0]]
    q_index = 0 if queries in scores.inputs[0] else 1
    weights_index = nodes[-1].inputs.index(nodes[-2].outputs[0])
    mixed = mix.inputs[weights_index][-1]
    q, k, v = operand(nodes[0], q_index), operand(nodes[0], 1 - q_index), operand(nodes[-1], 1 - weights_index)
    labelled = [
        (queries, scores.inputs[q_index]),
        (keys, scores.inputs[1 - q_index]),
        (mixed, mix.inputs[1 - weights_index]),
    ]
    if {k, v} & traced.constants or any(label not in labels for label, labels in labelled):
        raise CannotShardError("a classifier or a router, not attention")
    return AttentionLayer(nodes, q, k, v, *(labels.index(label) for label, labels in labelled))


def _path(traced: TracedModel, softmax: ir.Node, backward: bool) -> list[ir.Node]:
    """The shortest way from the Softmax to a product, over tensors as large as the scores."""
    size = traced.size(softmax.outputs[0])

    def neighbours(node: ir.Node) -> Iterator[ir.Node]:
        for value in node.inputs if backward else node.outputs[:1]:
            if value is not None and traced.has_shape(value) and (traced.size(value) == size).all():
                yield from filter(None, [value.producer()] if backward else value.consumers())

    paths, seen = deque([[softmax]]), {softmax}
    while paths:
        path = paths.popleft()
        for node in neighbours(path[-1]):
            if node.graph is not traced.graph:
                continue
            if op_of(node) in _PRODUCTS and len(node.inputs) == 2:
                return [*path, node]
            # A NaN guard reads the weights twice; the way through IsNaN is the longer one.
            if op_of(node) in _BETWEEN and node not in seen:
                seen.add(node)
                paths.append([*path, node])
    raise CannotShardError("no product is near")
