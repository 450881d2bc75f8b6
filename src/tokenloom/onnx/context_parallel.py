"""Plans context parallelism: each rank takes a run of the tokens, and attention sees all ranks' keys and values."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress

import onnx_ir as ir

from tokenloom.onnx.attention import AttentionLayer
from tokenloom.onnx.fusion import fuse
from tokenloom.onnx.graphs import op_of, operand, operands
from tokenloom.onnx.placement import BlockedError, Facts, Shard, Split
from tokenloom.onnx.plan import Plan, carry, follow, sharded_inputs
from tokenloom.onnx.splits import from_input, from_output

# After these the axis still holds tokens, though other ones: a cache joined on, or text joined to an image.
_REGROUP_TOKENS = ("Concat", "Slice", "Split", "Pad")


def plan_context(
    facts: Facts,
    layers: Sequence[AttentionLayer],
    to_fuse: Collection[AttentionLayer],
    kept_whole: Collection[AttentionLayer] = (),
    scattered: Mapping[ir.Value, Shard] | None = None,
) -> Plan:
    starts: dict[ir.Node, Split] = {}
    sharded, left_whole = [], {}
    for layer in layers:
        try:
            if layer in kept_whole:
                raise BlockedError("the hints say so")
            starts |= _split_queries(facts, layer)
            sharded.append(layer)
        except BlockedError as blocked:
            left_whole[layer] = str(blocked)

    whole_nodes = {node for layer in left_whole for node in layer.nodes}
    token_axes = token_axes_upstream(facts, sharded, scattered or {})
    starts |= _projections(facts, token_axes, starts, whole_nodes)
    plan = carry(facts, starts, scattered, whole_nodes)
    if restarts := _projections_after_stops(facts, plan):
        plan = carry(facts, starts | restarts, scattered, whole_nodes)
    plan.layers, plan.left_whole = sharded, left_whole
    for layer in sharded:
        try:
            if layer in to_fuse:
                plan.fusions[layer.nodes[-1]] = fuse(facts, layer)
        except BlockedError as blocked:
            plan.left_unfused[layer] = str(blocked)
    return plan


def _split_queries(facts: Facts, layer: AttentionLayer) -> dict[ir.Node, Split]:
    axis = layer.q_axis if layer.is_op else facts.rank(layer.first_output) - 2
    shard = facts.tokens_along(layer.first_output, axis)
    if not _worth_cutting(shard):
        raise BlockedError("it has fewer than two queries")
    return layer.splits(facts, shard)


def _worth_cutting(shard: Shard) -> bool:
    return min(shard.cut.length) > 0 and max(shard.cut.length) > 1


def _same_axis(facts: Facts, values: Sequence[ir.Value | None], axis: int) -> Iterator[tuple[ir.Value, Shard]]:
    shards = ((value, facts.tokens_along(value, axis)) for value in values if value is not None)
    return ((value, shard) for value, shard in shards if _worth_cutting(shard))


def token_axes_upstream(
    facts: Facts, layers: Sequence[AttentionLayer], scattered: Mapping[ir.Value, Shard]
) -> dict[ir.Value, Shard]:
    """Follows the tokens of each Q, K and V back towards the inputs."""
    found = dict(scattered)
    pending = [
        pair
        for layer in layers
        for value, axis in ((layer.v, layer.v_axis), (layer.k, layer.k_axis), (layer.q, layer.q_axis))
        for pair in _same_axis(facts, [value], axis)
    ]
    while pending:
        value, shard = pending.pop()
        if value in found or value in facts.constants:
            continue
        found[value] = shard
        if node := value.producer():
            try:
                pending += sharded_inputs(node, from_output(facts, value, shard))
            except BlockedError:
                if op_of(node) in _REGROUP_TOKENS and facts.is_plain(value, shard):
                    pending += _same_axis(
                        facts, node.inputs if op_of(node) == "Concat" else node.inputs[:1], shard.axis
                    )
    return found


def _projections(
    facts: Facts, upstream: Mapping[ir.Value, Shard], attention: Mapping[ir.Node, Split], whole: Collection[ir.Node]
) -> dict[ir.Node, Split]:
    """The projections of tokens. Cuts start there and no sooner, so embeddings and positions see whole sequences."""
    token_axes, starts = dict(upstream), {}
    for node in facts.graph:
        split = attention.get(node)
        with suppress(BlockedError):
            split = split or (None if node in whole else follow(facts, node, token_axes))
        if split is None:
            for value in node.inputs if op_of(node) in _REGROUP_TOKENS else ():
                if value in token_axes and facts.is_plain(value, token_axes[value]):
                    token_axes = dict(_same_axis(facts, node.outputs, token_axes[value].axis)) | token_axes
            continue
        for value, shard in zip(node.outputs, split.outputs, strict=True):
            if shard:
                token_axes.setdefault(value, shard)
        # A rank learns the number of tokens from an axis that holds nothing else. So where a projection
        # takes [batch * tokens], the cut starts at the Reshape that merges them.
        result, shard = node.outputs[0], split.outputs[0]
        merges = shard is not None and not facts.is_plain(result, shard)
        projects = facts.is_projection(node) or (merges and any(map(facts.is_projection, result.consumers())))
        if projects and all(facts.is_plain(*pair) for pair in sharded_inputs(node, split)):
            starts[node] = split
    return starts


def _projections_after_stops(facts: Facts, plan: Plan) -> dict[ir.Node, Split]:
    """Where the tokens were lost from sight, as when windows are merged, any axis of a projection's rows will do."""
    gathered: set[ir.Value] = set()
    starts = {}
    for node in facts.graph:
        if node in plan.splits or not (node in plan.stops or gathered.intersection(operands(node))):
            continue
        gathered.update(() if op_of(node) == "Shape" else node.outputs)
        with suppress(BlockedError):
            if facts.is_projection(node) and facts.rank(rows := operand(node, 0)) > 2:
                shard = facts.tokens_along(rows, 1 + int(facts.shape(rows)[1:-1, 0].argmax()))
                if _worth_cutting(shard):
                    starts[node] = from_input(facts, node, 0, shard)
    return starts
