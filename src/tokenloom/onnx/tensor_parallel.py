"""Plans tensor parallelism: attention is cut by heads and MLPs by channels, each ending in a sum over the ranks."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from tokenloom.onnx.attention import AttentionLayer
from tokenloom.onnx.axis_rules import axes_of
from tokenloom.onnx.costs import flops
from tokenloom.onnx.graphs import op_of, operand
from tokenloom.onnx.placement import BlockedError, Cut, Facts, Shard, Split, is_steady
from tokenloom.onnx.plan import Plan, carry, sharded_inputs
from tokenloom.onnx.splits import RESHAPES, from_input, from_output
from tokenloom.parallel import layout

_NOT_ACTIVATIONS = {*RESHAPES, "Add", "Cast", "Div", "Identity", "Mul", "Transpose"}
_MOST_HEADS = 1024
_LARGEST_BLOCK = 128  # cuts fall on blocks of channels where they can, as quantised weights need
_SPARE_FLOPS = 0.25  # what a rank may do beyond its even share, before lone projections are cut too


@dataclass
class _Upstream:
    """What lies between a sharded tensor and the projections that make it."""

    columns: dict[ir.Node, Split] = field(default_factory=dict)
    ops: set[str] = field(default_factory=set)
    only_columns: bool = True


def plan_tensor(facts: Facts, layers: Sequence[AttentionLayer], nb_rank: int) -> Plan:
    starts: dict[ir.Node, Split] = {}
    sharded, left_whole = [], {}
    for layer in layers:
        try:
            starts = _split_heads(facts, layer, nb_rank) | starts
            sharded.append(layer)
        except BlockedError as blocked:
            left_whole[layer] = str(blocked)

    taken, mlps = set(carry(facts, starts).splits), 0
    for node in facts.graph:
        with suppress(BlockedError):
            if facts.is_projection(node) and node not in taken:
                mlp = _split_mlp(facts, node, nb_rank)
                if taken.isdisjoint(mlp):
                    starts |= mlp
                    taken |= set(mlp)
                    mlps += 1

    if starts:
        starts |= _split_lone_projections(facts, carry(facts, starts), nb_rank)
    plan = carry(facts, starts)
    plan.layers, plan.mlps, plan.left_whole = sharded, mlps, left_whole
    return plan


def _upstream(facts: Facts, value: ir.Value, shard: Shard | None) -> _Upstream:
    found, seen = _Upstream(), set()
    pending = [(value, shard)] if shard else []
    while pending:
        value, shard = pending.pop()
        if value in seen or value in facts.weights:
            continue
        seen.add(value)
        try:
            split = from_output(facts, value, shard)
        except BlockedError:
            found.only_columns = False
            continue
        node = value.producer()
        assert node is not None
        if not facts.is_projection(node):
            found.ops.add(op_of(node))
            pending += sharded_inputs(node, split)
        elif split.inputs[0] is None:
            found.columns[node] = split
        else:
            found.only_columns = False
    return found


def _split_heads(facts: Facts, layer: AttentionLayer, nb_rank: int) -> dict[ir.Node, Split]:
    by_head, kv_heads = _heads_of_op(facts, layer) if layer.is_op else _heads_of_pattern(facts, layer)
    heads = by_head.cut.length[0]
    if heads < nb_rank:
        raise BlockedError(f"it has fewer heads ({heads}) than there are ranks")
    # The op takes fewer K and V heads than Q heads as they are. Elsewhere, the graph repeats them first.
    grouped = layer.is_op and 1 < kv_heads < heads
    if not grouped:
        kv_heads = _heads_before_repeat(facts, layer, by_head)
    query_cut, kv_cut = (Cut.fixed(ranges, len(facts.samples)) for ranges in _head_ranges(heads, kv_heads, nb_rank))

    if grouped:
        [(node, split)] = layer.splits(facts, replace(by_head, cut=kv_cut)).items()
        inputs = [_recut(shard, query_cut) if i in (0, 3) else shard for i, shard in enumerate(split.inputs)]
        outputs = [_recut(shard, query_cut) if i in (0, 3) else shard for i, shard in enumerate(split.outputs)]
        splits = {node: Split(tuple(inputs), tuple(outputs))}
    else:
        splits = layer.splits(facts, replace(by_head, cut=query_cut))
    q, k, v = layer.operand_shards(splits)
    for value, shard in ((layer.v, _recut(v, kv_cut)), (layer.k, _recut(k, kv_cut)), (layer.q, q)):
        splits |= _upstream(facts, value, shard).columns
    return splits


def _head_ranges(heads: int, kv_heads: int, nb_rank: int) -> tuple[list[range], list[range]]:
    """Those of Q, and of K and V. Ranks take whole groups until they outnumber them, and then share one."""
    parts = layout.cut_heads(heads, kv_heads, nb_rank)
    queries, keys = [own for own, _ in parts], [own for _, own in parts]
    return keys if nb_rank <= kv_heads else queries, keys  # a whole group is one unit, of Q too


def _recut(shard: Shard | None, cut: Cut) -> Shard | None:
    return shard and replace(shard, cut=cut)


def _trial_cut(facts: Facts, units: int) -> Cut:
    return Cut.fixed(layout.cut(units, units), len(facts.samples))


def _divisors(number: int) -> Iterator[int]:
    """Those above 1, largest first."""
    return (count for count in range(min(number, _MOST_HEADS), 1, -1) if number % count == 0)


def _heads_of_op(facts: Facts, layer: AttentionLayer) -> tuple[Shard, int]:
    if facts.rank(layer.q) == 4:
        axis, heads, kv_heads = 1, int(facts.shape(layer.q)[1, 0]), int(facts.shape(layer.k)[1, 0])
    else:
        attributes = layer.nodes[0].attributes
        axis, heads, kv_heads = 2, attributes.get_int("q_num_heads", 1), attributes.get_int("kv_num_heads", 1)
    return Shard(axis, _trial_cut(facts, heads), facts.ones), kv_heads


def _heads_of_pattern(facts: Facts, layer: AttentionLayer) -> tuple[Shard, int]:
    """The heads are the axis of the scores, or the part of [batch * heads], that comes from Q's weight's columns."""
    shape = facts.shape(layer.first_output)
    for axis, sizes in enumerate(shape[:-2]):
        for heads in _divisors(int(np.gcd.reduce(sizes))):
            shard = Shard(axis, _trial_cut(facts, heads), tuple((sizes // heads).tolist()))
            with suppress(BlockedError):
                if _upstream(facts, layer.q, layer.operand_shards(layer.splits(facts, shard))[0]).columns:
                    return shard, heads
    if len(shape) == 4 and is_steady(shape[1]):  # something in between, such as a norm, mixes the heads
        return Shard(1, _trial_cut(facts, int(shape[1, 0])), facts.ones), int(shape[1, 0])
    raise BlockedError("it has no axis of heads")


def _heads_before_repeat(facts: Facts, layer: AttentionLayer, by_head: Shard) -> int:
    """The most units into which V's projection can be cut: the KV heads, before any repeat."""
    heads = by_head.cut.length[0]
    v = layer.operand_shards(layer.splits(facts, by_head))[2]
    for units in _divisors(heads):
        if _upstream(facts, layer.v, _recut(v, _trial_cut(facts, units))).columns:
            return units
    return heads


def _by_channel(facts: Facts, node: ir.Node, label: str, nb_rank: int) -> Split:
    """A projection with its weight cut along the "inner" axis or the "columns"."""
    axis = axes_of(facts, node).inputs[1].index(label)
    channels = int(facts.shape(operand(node, 1))[axis, 0])
    if channels < nb_rank:
        raise BlockedError("it has fewer channels than there are ranks")
    block = int(np.gcd(channels // nb_rank, _LARGEST_BLOCK)) if channels % nb_rank == 0 else 1
    cut = Cut.fixed(layout.cut(channels // block, nb_rank), len(facts.samples))
    return from_input(facts, node, 1, Shard(axis, cut, facts.ones))


def _split_mlp(facts: Facts, down: ir.Node, nb_rank: int) -> dict[ir.Node, Split]:
    """An MLP is a projection whose input comes, channel by channel and through an activation, from others."""
    split = _by_channel(facts, down, "inner", nb_rank)
    upstream = _upstream(facts, operand(down, 0), split.inputs[0])
    if not (upstream.columns and upstream.only_columns and upstream.ops - _NOT_ACTIVATIONS):
        raise BlockedError("not an MLP")
    return upstream.columns | {down: split}


def _split_lone_projections(facts: Facts, plan: Plan, nb_rank: int) -> dict[ir.Node, Split]:
    """Cuts the largest of the other projections, such as a vocabulary's, at the price of a gather each."""
    costs = {node: flops(facts, node) for node in facts.graph}
    whole = [node for node in facts.graph if facts.is_projection(node) and node not in plan.splits]
    excess = sum(costs[node] for node in whole) - sum(costs.values()) * _SPARE_FLOPS / (nb_rank - 1)
    splits = {}
    for node in sorted(whole, key=lambda node: -costs[node]):
        with suppress(BlockedError):
            if excess > 0:
                splits[node] = _by_channel(facts, node, "columns", nb_rank)
                excess -= costs[node]
    return splits
