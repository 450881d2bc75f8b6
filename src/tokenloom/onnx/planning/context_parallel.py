"""Plans context parallelism: each rank takes a run of the tokens, and attention sees all ranks' keys and values."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress

import onnx_ir as ir

from tokenloom.onnx.analysis.attention import AttentionLayer
from tokenloom.onnx.analysis.fusion import fuse
from tokenloom.onnx.analysis.placement import CannotShardError, NodeSharding, Shard, TracedModel
from tokenloom.onnx.analysis.propagation import from_input, from_output
from tokenloom.onnx.formats.graphs import op_of, operand, operands
from tokenloom.onnx.planning.plan import ShardingPlan, infer_sharding, propagate, sharded_inputs

# After these the axis still holds tokens, though other ones: a cache joined on, or text joined to an image.
_REGROUP_TOKENS = ("Concat", "Slice", "Split", "Pad")


def plan_context(
    traced: TracedModel,
    layers: Sequence[AttentionLayer],
    to_fuse: Collection[AttentionLayer],
    kept_whole: Collection[AttentionLayer] = (),
    scattered: Mapping[ir.Value, Shard] | None = None,
) -> ShardingPlan:
    """Shards the queries of each attention layer by tokens, and the projections that lead to them and follow."""
    starts: dict[ir.Node, NodeSharding] = {}
    sharded, left_whole = [], {}
    for layer in layers:
        try:
            if layer in kept_whole:
                raise CannotShardError("the hints say so")
            starts |= _shard_queries(traced, layer)
            sharded.append(layer)
        except CannotShardError as blocked:
            left_whole[layer] = str(blocked)

    whole_nodes = {node for layer in left_whole for node in layer.nodes}
    token_axes = token_axes_upstream(traced, sharded, scattered or {})
    starts |= _projections(traced, token_axes, starts, whole_nodes)
    plan = propagate(traced, starts, scattered, whole_nodes)
    if restarts := _projections_after_stops(traced, plan):
        plan = propagate(traced, starts | restarts, scattered, whole_nodes)
    plan.layers, plan.left_whole = sharded, left_whole
    for layer in sharded:
        try:
            if layer in to_fuse:
                plan.fusions[layer.nodes[-1]] = fuse(traced, layer)
        except CannotShardError as blocked:
            plan.left_unfused[layer] = str(blocked)
    return plan


def _shard_queries(traced: TracedModel, layer: AttentionLayer) -> dict[ir.Node, NodeSharding]:
    axis = layer.q_axis if layer.is_op else traced.rank(layer.first_output) - 2
    shard = traced.tokens_along(layer.first_output, axis)
    if not _worth_cutting(shard):
        raise CannotShardError("it has fewer than two queries")
    return layer.shardings(traced, shard)


def _worth_cutting(shard: Shard) -> bool:
    return min(shard.partition.length) > 0 and max(shard.partition.length) > 1


def _same_axis(traced: TracedModel, values: Sequence[ir.Value | None], axis: int) -> Iterator[tuple[ir.Value, Shard]]:
    shards = ((value, traced.tokens_along(value, axis)) for value in values if value is not None)
    return ((value, shard) for value, shard in shards if _worth_cutting(shard))


def token_axes_upstream(
    traced: TracedModel, layers: Sequence[AttentionLayer], scattered: Mapping[ir.Value, Shard]
) -> dict[ir.Value, Shard]:
    """Follows the tokens of each Q, K and V back towards the inputs."""
    found = dict(scattered)
    pending = [
        pair
        for layer in layers
        for value, axis in ((layer.v, layer.v_axis), (layer.k, layer.k_axis), (layer.q, layer.q_axis))
        for pair in _same_axis(traced, [value], axis)
    ]
    while pending:
        value, shard = pending.pop()
        if value in found or value in traced.constants:
            continue
        found[value] = shard
        if node := value.producer():
            try:
                pending += sharded_inputs(node, from_output(traced, value, shard))
            except CannotShardError:
                if op_of(node) in _REGROUP_TOKENS and traced.holds_only_units(value, shard):
                    pending += _same_axis(
                        traced, node.inputs if op_of(node) == "Concat" else node.inputs[:1], shard.axis
                    )
    return found


def _projections(
    traced: TracedModel,
    upstream: Mapping[ir.Value, Shard],
    attention: Mapping[ir.Node, NodeSharding],
    whole: Collection[ir.Node],
) -> dict[ir.Node, NodeSharding]:
    """The projections of tokens. Sharding starts there, so embeddings and positions see whole sequences."""
    token_axes, starts = dict(upstream), {}
    for node in traced.graph:
        sharding = attention.get(node)
        with suppress(CannotShardError):
            sharding = sharding or (None if node in whole else infer_sharding(traced, node, token_axes))
        if sharding is None:
            for value in node.inputs if op_of(node) in _REGROUP_TOKENS else ():
                if value in token_axes and traced.holds_only_units(value, token_axes[value]):
                    token_axes = dict(_same_axis(traced, node.outputs, token_axes[value].axis)) | token_axes
            continue
        for value, shard in zip(node.outputs, sharding.outputs, strict=True):
            if shard:
                token_axes.setdefault(value, shard)
        # A rank learns the number of tokens from an axis that holds nothing else. So where a projection
        # takes [batch * tokens], the cut starts at the Reshape that merges them.
        result, shard = node.outputs[0], sharding.outputs[0]
        merges = shard is not None and not traced.holds_only_units(result, shard)
        projects = traced.is_projection(node) or (merges and any(map(traced.is_projection, result.consumers())))
        if projects and all(traced.holds_only_units(*pair) for pair in sharded_inputs(node, sharding)):
            starts[node] = sharding
    return starts


def _projections_after_stops(traced: TracedModel, plan: ShardingPlan) -> dict[ir.Node, NodeSharding]:
    """Projections at which sharding can resume where the token axis was lost, as when windows are merged.

    Any axis of their rows will do.
    """
    gathered: set[ir.Value] = set()
    starts = {}
    for node in traced.graph:
        if node in plan.shardings or not (node in plan.stops or gathered.intersection(operands(node))):
            continue
        gathered.update(() if op_of(node) == "Shape" else node.outputs)
        with suppress(CannotShardError):
            if traced.is_projection(node) and traced.rank(rows := operand(node, 0)) > 2:
                shard = traced.tokens_along(rows, 1 + int(traced.shape(rows)[1:-1, 0].argmax()))
                if _worth_cutting(shard):
                    starts[node] = from_input(traced, node, 0, shard)
    return starts
