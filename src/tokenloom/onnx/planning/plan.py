"""The sharding plan, and its forward propagation from the nodes where sharding starts."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from tokenloom.onnx.analysis.attention import AttentionLayer
from tokenloom.onnx.analysis.fusion import Fusion
from tokenloom.onnx.analysis.placement import CannotShardError, NodeSharding, Shard, TracedModel
from tokenloom.onnx.analysis.propagation import from_input, reads_values
from tokenloom.onnx.formats.graphs import operands


@dataclass
class ShardingPlan:
    """Which nodes run sharded and how, and why the others do not."""

    shardings: dict[ir.Node, NodeSharding] = field(default_factory=dict)
    shards: dict[ir.Value, Shard] = field(default_factory=dict)  # of the tensors that a rank holds a part of
    scattered: dict[ir.Value, Shard] = field(default_factory=dict)  # the whole tensors that hints say to cut
    fusions: dict[ir.Node, Fusion] = field(default_factory=dict)  # by the layer's last node
    layers: list[AttentionLayer] = field(default_factory=list)  # the sharded ones
    mlps: int = 0
    stops: dict[ir.Node, str] = field(default_factory=dict)  # why a node takes gathered inputs
    left_whole: dict[AttentionLayer, str] = field(default_factory=dict)  # and why
    left_unfused: dict[AttentionLayer, str] = field(default_factory=dict)


def propagate(
    traced: TracedModel,
    starts: Mapping[ir.Node, NodeSharding],
    scattered: Mapping[ir.Value, Shard] | None = None,
    kept_whole: Collection[ir.Node] = (),
) -> ShardingPlan:
    """Shards every node downstream of a start, for as far as the rules allow."""
    plan = ShardingPlan(scattered=dict(scattered or {}), shards=dict(scattered or {}))
    for node in traced.graph:
        try:
            sharding = starts.get(node) or (None if node in kept_whole else infer_sharding(traced, node, plan.shards))
        except CannotShardError as blocked:
            if any(value in plan.shards and value not in plan.scattered for value in operands(node)):
                plan.stops[node] = str(blocked)
            continue
        if sharding:
            plan.shardings[node] = sharding
            for value, shard in zip(node.outputs, sharding.outputs, strict=True):
                plan.scattered.pop(value, None)
                plan.shards.pop(value, None)
                if shard:
                    plan.shards[value] = shard
    return plan


def infer_sharding(traced: TracedModel, node: ir.Node, shards: Mapping[ir.Value, Shard]) -> NodeSharding | None:
    """The sharding that keeps the node's largest sharded input where it is. None if no input is sharded."""
    sharded = [(i, v) for i, v in enumerate(node.inputs) if v is not None and v in shards and reads_values(node, i)]
    if not sharded and any(value in shards and value not in node.inputs for value in operands(node)):
        raise CannotShardError("its subgraph reads a sharded tensor")
    reasons = []
    for index, value in sorted(sharded, key=lambda item: -traced.size(item[1])[0]):
        try:
            return from_input(traced, node, index, shards[value])
        except CannotShardError as blocked:
            reasons.append(blocked)
    if reasons:
        raise reasons[0]
    return None


def sharded_inputs(node: ir.Node, sharding: NodeSharding) -> Iterator[tuple[ir.Value, Shard]]:
    return ((value, shard) for value, shard in zip(node.inputs, sharding.inputs, strict=True) if value and shard)
