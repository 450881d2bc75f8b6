"""Which nodes run on a rank's part of their tensors, found by carrying cuts forward from where they start."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from tokenloom.onnx.attention import AttentionLayer
from tokenloom.onnx.fusion import Fusion
from tokenloom.onnx.graphs import operands
from tokenloom.onnx.placement import BlockedError, Facts, Shard, Split
from tokenloom.onnx.splits import from_input, reads_values


@dataclass
class Plan:
    splits: dict[ir.Node, Split] = field(default_factory=dict)
    shards: dict[ir.Value, Shard] = field(default_factory=dict)  # of the tensors that a rank holds a part of
    scattered: dict[ir.Value, Shard] = field(default_factory=dict)  # the whole tensors that hints say to cut
    fusions: dict[ir.Node, Fusion] = field(default_factory=dict)  # by the layer's last node
    layers: list[AttentionLayer] = field(default_factory=list)  # the sharded ones
    mlps: int = 0
    stops: dict[ir.Node, str] = field(default_factory=dict)  # why a node takes gathered inputs
    left_whole: dict[AttentionLayer, str] = field(default_factory=dict)  # and why
    left_unfused: dict[AttentionLayer, str] = field(default_factory=dict)


def carry(
    facts: Facts,
    starts: Mapping[ir.Node, Split],
    scattered: Mapping[ir.Value, Shard] | None = None,
    kept_whole: Collection[ir.Node] = (),
) -> Plan:
    """Every node downstream of a start is split too, for as far as the rules allow."""
    plan = Plan(scattered=dict(scattered or {}), shards=dict(scattered or {}))
    for node in facts.graph:
        try:
            split = starts.get(node) or (None if node in kept_whole else follow(facts, node, plan.shards))
        except BlockedError as blocked:
            if any(value in plan.shards and value not in plan.scattered for value in operands(node)):
                plan.stops[node] = str(blocked)
            continue
        if split:
            plan.splits[node] = split
            for value, shard in zip(node.outputs, split.outputs, strict=True):
                plan.scattered.pop(value, None)
                plan.shards.pop(value, None)
                if shard:
                    plan.shards[value] = shard
    return plan


def follow(facts: Facts, node: ir.Node, shards: Mapping[ir.Value, Shard]) -> Split | None:
    """The split that keeps the node's largest sharded input where it is. None if no input is sharded."""
    sharded = [(i, v) for i, v in enumerate(node.inputs) if v is not None and v in shards and reads_values(node, i)]
    if not sharded and any(value in shards and value not in node.inputs for value in operands(node)):
        raise BlockedError("its subgraph reads a sharded tensor")
    reasons = []
    for index, value in sorted(sharded, key=lambda item: -facts.size(item[1])[0]):
        try:
            return from_input(facts, node, index, shards[value])
        except BlockedError as blocked:
            reasons.append(blocked)
    if reasons:
        raise reasons[0]
    return None


def sharded_inputs(node: ir.Node, split: Split) -> Iterator[tuple[ir.Value, Shard]]:
    return ((value, shard) for value, shard in zip(node.inputs, split.inputs, strict=True) if value and shard)
