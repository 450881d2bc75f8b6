"""Plans tensor parallelism: attention is cut by heads and MLPs by channels, each ending in a sum over the ranks."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from tokenloom.onnx.analysis.attention import AttentionLayer
from tokenloom.onnx.analysis.axis_rules import axes_of
from tokenloom.onnx.analysis.flops import flops
from tokenloom.onnx.analysis.placement import CannotShardError, NodeSharding, Partition, Shard, TracedModel, is_static
from tokenloom.onnx.analysis.propagation import RESHAPES, from_input, from_output
from tokenloom.onnx.formats.graphs import op_of, operand
from tokenloom.onnx.planning.plan import ShardingPlan, propagate, sharded_inputs
from tokenloom.parallel import layout

_NOT_ACTIVATIONS = {*RESHAPES, "Add", "Cast", "Div", "Identity", "Mul", "Transpose"}
_MOST_HEADS = 1024
_LARGEST_BLOCK = 128  # cuts fall on blocks of channels where they can, as quantised weights need
_SPARE_FLOPS = 0.25  # what a rank may do beyond its even share, before lone projections are cut too


@dataclass
class _Upstream:
    """What lies between a sharded tensor and the projections that make it."""

    columns: dict[ir.Node, NodeSharding] = field(default_factory=dict)
    ops: set[str] = field(default_factory=set)
    only_columns: bool = True


def plan_tensor(traced: TracedModel, layers: Sequence[AttentionLayer], nb_rank: int) -> ShardingPlan:
    """Shards the attention layers, then the MLPs, then as many other projections as balance the work."""
    starts: dict[ir.Node, NodeSharding] = {}
    sharded, left_whole = [], {}
    for layer in layers:
        try:
            starts = _shard_heads(traced, layer, nb_rank) | starts
            sharded.append(layer)
        except CannotShardError as blocked:
            left_whole[layer] = str(blocked)

    taken, mlps = set(propagate(traced, starts).shardings), 0
    for node in traced.graph:
        with suppress(CannotShardError):
            if traced.is_projection(node) and node not in taken:
                mlp = _shard_mlp(traced, node, nb_rank)
                if taken.isdisjoint(mlp):
                    starts |= mlp
                    taken |= set(mlp)
                    mlps += 1

    if starts:
        starts |= _shard_lone_projections(traced, propagate(traced, starts), nb_rank)
    plan = propagate(traced, starts)
    plan.layers, plan.mlps, plan.left_whole = sharded, mlps, left_whole
    return plan


def _upstream(traced: TracedModel, value: ir.Value, shard: Shard | None) -> _Upstream:
    found, seen = _Upstream(), set()
    pending = [(value, shard)] if shard else []
    while pending:
        value, shard = pending.pop()
        if value in seen or value in traced.weights:
            continue
        seen.add(value)
        try:
            sharding = from_output(traced, value, shard)
        except CannotShardError:
            found.only_columns = False
            continue
        node = value.producer()
        assert node is not None
        if not traced.is_projection(node):
            found.ops.add(op_of(node))
            pending += sharded_inputs(node, sharding)
        elif sharding.inputs[0] is None:
            found.columns[node] = sharding
        else:
            found.only_columns = False
    return found


def _shard_heads(traced: TracedModel, layer: AttentionLayer, nb_rank: int) -> dict[ir.Node, NodeSharding]:
    by_head, kv_heads = _heads_of_op(traced, layer) if layer.is_op else _heads_of_pattern(traced, layer)
    heads = by_head.partition.length[0]
    if heads < nb_rank:
        raise CannotShardError(f"it has fewer heads ({heads}) than there are ranks")
    # The op takes fewer K and V heads than Q heads as they are. Elsewhere, the graph repeats them first.
    grouped = layer.is_op and 1 < kv_heads < heads
    if not grouped:
        kv_heads = _heads_before_repeat(traced, layer, by_head)
    query_partition, kv_partition = (
        Partition.fixed(ranges, len(traced.samples)) for ranges in _head_ranges(heads, kv_heads, nb_rank)
    )

    if grouped:
        [(node, sharding)] = layer.shardings(traced, replace(by_head, partition=kv_partition)).items()
        inputs = [
            _repartitioned(shard, query_partition) if i in (0, 3) else shard for i, shard in enumerate(sharding.inputs)
        ]
        outputs = [
            _repartitioned(shard, query_partition) if i in (0, 3) else shard for i, shard in enumerate(sharding.outputs)
        ]
        shardings = {node: NodeSharding(tuple(inputs), tuple(outputs))}
    else:
        shardings = layer.shardings(traced, replace(by_head, partition=query_partition))
    q, k, v = layer.operand_shards(shardings)
    for value, shard in (
        (layer.v, _repartitioned(v, kv_partition)),
        (layer.k, _repartitioned(k, kv_partition)),
        (layer.q, q),
    ):
        shardings |= _upstream(traced, value, shard).columns
    return shardings


def _head_ranges(heads: int, kv_heads: int, nb_rank: int) -> tuple[list[range], list[range]]:
    """Each rank's query heads and KV heads. Ranks take whole groups until they outnumber them, then share one."""
    parts = layout.cut_heads(heads, kv_heads, nb_rank)
    queries, keys = [own for own, _ in parts], [own for _, own in parts]
    return keys if nb_rank <= kv_heads else queries, keys  # a whole group is one unit, of Q too


def _repartitioned(shard: Shard | None, partition: Partition) -> Shard | None:
    return shard and replace(shard, partition=partition)


def _one_unit_each(traced: TracedModel, units: int) -> Partition:
    return Partition.fixed(layout.cut(units, units), len(traced.samples))


def _divisors(number: int) -> Iterator[int]:
    """Those above 1, largest first."""
    return (count for count in range(min(number, _MOST_HEADS), 1, -1) if number % count == 0)


def _heads_of_op(traced: TracedModel, layer: AttentionLayer) -> tuple[Shard, int]:
    if traced.rank(layer.q) == 4:
        axis, heads, kv_heads = 1, int(traced.shape(layer.q)[1, 0]), int(traced.shape(layer.k)[1, 0])
    else:
        attributes = layer.nodes[0].attributes
        axis, heads, kv_heads = 2, attributes.get_int("q_num_heads", 1), attributes.get_int("kv_num_heads", 1)
    return Shard(axis, _one_unit_each(traced, heads), traced.ones), kv_heads


def _heads_of_pattern(traced: TracedModel, layer: AttentionLayer) -> tuple[Shard, int]:
    """The heads are the axis of the scores, or the part of [batch * heads], that comes from Q's weight's columns."""
    shape = traced.shape(layer.first_output)
    for axis, sizes in enumerate(shape[:-2]):
        for heads in _divisors(int(np.gcd.reduce(sizes))):
            shard = Shard(axis, _one_unit_each(traced, heads), tuple((sizes // heads).tolist()))
            with suppress(CannotShardError):
                if _upstream(traced, layer.q, layer.operand_shards(layer.shardings(traced, shard))[0]).columns:
                    return shard, heads
    if len(shape) == 4 and is_static(shape[1]):  # something in between, such as a norm, mixes the heads
        return Shard(1, _one_unit_each(traced, int(shape[1, 0])), traced.ones), int(shape[1, 0])
    raise CannotShardError("it has no axis of heads")


def _heads_before_repeat(traced: TracedModel, layer: AttentionLayer, by_head: Shard) -> int:
    """The most units into which V's projection can be cut: the KV heads, before any repeat."""
    heads = by_head.partition.length[0]
    v = layer.operand_shards(layer.shardings(traced, by_head))[2]
    for units in _divisors(heads):
        if _upstream(traced, layer.v, _repartitioned(v, _one_unit_each(traced, units))).columns:
            return units
    return heads


def _by_channel(traced: TracedModel, node: ir.Node, label: str, nb_rank: int) -> NodeSharding:
    """A projection with its weight cut along the "inner" axis or the "columns"."""
    axis = axes_of(traced, node).inputs[1].index(label)
    channels = int(traced.shape(operand(node, 1))[axis, 0])
    if channels < nb_rank:
        raise CannotShardError("it has fewer channels than there are ranks")
    block = int(np.gcd(channels // nb_rank, _LARGEST_BLOCK)) if channels % nb_rank == 0 else 1
    partition = Partition.fixed(layout.cut(channels // block, nb_rank), len(traced.samples))
    return from_input(traced, node, 1, Shard(axis, partition, traced.ones))


def _shard_mlp(traced: TracedModel, down: ir.Node, nb_rank: int) -> dict[ir.Node, NodeSharding]:
    """Shards the MLP that ends in `down`: a projection fed, channel by channel and through an activation, by others."""
    sharding = _by_channel(traced, down, "inner", nb_rank)
    upstream = _upstream(traced, operand(down, 0), sharding.inputs[0])
    if not (upstream.columns and upstream.only_columns and upstream.ops - _NOT_ACTIVATIONS):
        raise CannotShardError("not an MLP")
    return upstream.columns | {down: sharding}


def _shard_lone_projections(traced: TracedModel, plan: ShardingPlan, nb_rank: int) -> dict[ir.Node, NodeSharding]:
    """Cuts the largest of the other projections, such as a vocabulary's, at the price of a gather each."""
    costs = {node: flops(traced, node) for node in traced.graph}
    whole = [node for node in traced.graph if traced.is_projection(node) and node not in plan.shardings]
    excess = sum(costs[node] for node in whole) - sum(costs.values()) * _SPARE_FLOPS / (nb_rank - 1)
    shardings = {}
    for node in sorted(whole, key=lambda node: -costs[node]):
        with suppress(CannotShardError):
            if excess > 0:
                shardings[node] = _by_channel(traced, node, "columns", nb_rank)
                excess -= costs[node]
    return shardings
