"""Turns hints into a plan, and a plan into hints.

Hints say which tensors are cut, which layers are sharded and which are fused. The rules fill in the rest, such as the
masks and positions that the format cannot speak of. A hint that would change the result fails verification here.
"""

import logging
from collections.abc import Sequence
from typing import NoReturn

import onnx_ir as ir

from tokenloom.core.errors import ConfigError
from tokenloom.onnx.analysis.attention import AttentionLayer
from tokenloom.onnx.analysis.fusion import fuse
from tokenloom.onnx.analysis.placement import CannotShardError, Shard, TracedModel
from tokenloom.onnx.analysis.propagation import reads_values
from tokenloom.onnx.errors import ShardingError, VerificationError
from tokenloom.onnx.formats.graphs import name_of, op_of, operand
from tokenloom.onnx.formats.hint_files import (
    AttentionLayerHint,
    DistCollective,
    FusedAttention,
    ShardHints,
    ShardTensor,
)
from tokenloom.onnx.formats.trt_ops import RankGroup
from tokenloom.onnx.planning.context_parallel import plan_context, token_axes_upstream
from tokenloom.onnx.planning.plan import ShardingPlan, sharded_inputs

logger = logging.getLogger(__name__)


def group_of(hints: ShardHints, nb_rank: int | None) -> RankGroup:
    """The collectives' attributes in the hints. `nb_rank` overrides their number of ranks."""
    given = hints.dist_collectives
    hinted = given.nb_rank if (given.nb_rank or 1) > 1 else None  # Polygraphy writes 1 when it is told nothing
    ranks = (hinted or given.group_size or len(given.groups or ()) or None) if nb_rank is None else nb_rank
    if ranks is None:
        raise ConfigError("The hints do not say how many ranks there are. Give --nb-rank.")
    if hinted not in (None, ranks):
        logger.warning("The hints are for %d ranks; sharding for the %d of --nb-rank.", hinted, ranks)
    root = -1 if given.root is None else given.root
    return RankGroup(ranks, given.group_size or 0, root, tuple(given.groups or ()), given.reduce_op or "max")


def check_names(graph: ir.Graph, hints: ShardHints) -> None:
    known = ir.convenience.create_value_mapping(graph, include_subgraphs=False)
    for name in (*(layer.q for layer in hints.attention_layers), *(t.name for t in (*hints.inputs, *hints.outputs))):
        if name not in known:
            raise ConfigError(f"The hints name '{name}', and the model has no such tensor.")


def plan_from_hints(traced: TracedModel, layers: Sequence[AttentionLayer], hints: ShardHints) -> ShardingPlan:
    if layers and not hints.attention_layers:
        raise ShardingError(
            f"Nothing was sharded: the hints list no attention layer, and the model has {len(layers)}. "
            "Leave out -s, or write the hints with `tokenloom onnx hints`."
        )
    values = ir.convenience.create_value_mapping(traced.graph, include_subgraphs=False)
    listed: dict[AttentionLayer, AttentionLayerHint] = {}
    for hint in hints.attention_layers:
        matches = [layer for layer in layers if hint.q in _names_of_q(layer)]
        if not matches:
            raise ConfigError(f"The hints name '{hint.q}' as a Q, and no attention layer takes it as one.")
        listed |= dict.fromkeys(matches, hint)
    sharded = {layer: hint for layer, hint in listed.items() if not hint.gather_q}

    lengths = {shard.partition for shard in token_axes_upstream(traced, layers, {}).values()}
    scattered = {}
    for tensor in hints.inputs:
        shard = _hinted_shard(traced, values[tensor.name], tensor)
        if shard.partition not in lengths:
            _unsound(f"they cut '{tensor.name}' along axis {shard.axis}, which does not hold any attention's tokens")
        scattered[values[tensor.name]] = shard
    for layer, hint in listed.items():
        if hint.replace:
            _check_fused(traced, layer, hint)
        elif not hint.gather_kv:
            _unsound(f"without gather_kv, the queries '{hint.q}' would see only their own rank's keys")
    native = [layer for layer, hint in listed.items() if not hint.replace]
    for key, given, axes in (
        ("k_seq_len_idx", hints.k_seq_len_idx, [(layer.k, layer.k_axis) for layer in native]),
        ("v_seq_len_idx", hints.v_seq_len_idx, [(layer.v, layer.v_axis) for layer in native]),
    ):
        # The format has one index for all layers, so it can be right for only some of them.
        if axes and given is not None and not any(given in (axis, axis - traced.rank(value)) for value, axis in axes):
            _unsound(f"{key} is {given}, and '{axes[0][0].name}' has its tokens on axis {axes[0][1]}")

    to_fuse = [layer for layer, hint in sharded.items() if hint.replace]
    plan = plan_context(traced, layers, to_fuse, [layer for layer in layers if layer not in sharded], scattered)
    for tensor in hints.outputs:
        held, axis = plan.shards.get(values[tensor.name]), _hinted_shard(traced, values[tensor.name], tensor).axis
        if held and held.axis != axis:
            _unsound(f"they gather '{tensor.name}' along axis {axis}, and its tokens are on axis {held.axis}")
    return plan


def _unsound(reason: str) -> NoReturn:
    raise VerificationError(f"the hints are unsound: {reason}.")


def _names_of_q(layer: AttentionLayer) -> list[str]:
    """The names that hints may give Q. Polygraphy's attention pattern 1 names it before its scale."""
    node = layer.q.producer()
    return [name_of(layer.q), *([name_of(operand(node, 0))] if node and op_of(node) == "Mul" else [])]


def _hinted_shard(traced: TracedModel, value: ir.Value, tensor: ShardTensor) -> Shard:
    rank = traced.rank(value) if traced.has_shape(value) else 0
    if not -rank <= tensor.seq_len_idx < rank:
        raise ConfigError(f"The hints name axis {tensor.seq_len_idx} of '{tensor.name}', which has {rank} axes.")
    return traced.tokens_along(value, tensor.seq_len_idx % rank)


def _check_fused(traced: TracedModel, layer: AttentionLayer, hint: AttentionLayerHint) -> None:
    assert hint.replace is not None
    try:
        fusion = fuse(traced, layer)
    except CannotShardError as blocked:
        _unsound(f"the attention of '{hint.q}' cannot be fused, since {blocked}")
    if hint.replace.is_causal != fusion.is_causal:
        _unsound(f"is_causal must be {str(fusion.is_causal).lower()} for the attention of '{hint.q}'")
    unshuffled = (0, 1, 2, 3)
    for key, needed in (("q_shuffle", None), ("k_shuffle", fusion.k_shuffle), ("v_shuffle", None)):
        if tuple(getattr(hint.replace, key) or unshuffled) != (needed or unshuffled):
            _unsound(f"{key} must be {list(needed) if needed else 'null'} for the attention of '{hint.q}'")


def hints_from_plan(
    traced: TracedModel, plan: ShardingPlan, group: RankGroup, is_context: bool, suggest_io: bool
) -> ShardHints:
    collectives = DistCollective(group.group_size, group.root, group.nb_rank, group.reduce_op, list(group.groups))
    if not is_context:
        return ShardHints("TP", [], collectives, [], [], 0, 0)
    layers = []
    for layer in plan.layers:
        replace = None
        if fusion := plan.fusions.get(layer.nodes[-1]):
            k_shuffle = list(fusion.k_shuffle) if fusion.k_shuffle else None
            replace = FusedAttention(fusion.is_causal, k_shuffle=k_shuffle, nb_rank=group.nb_rank)
        layers.append(AttentionLayerHint(name_of(layer.q), replace is None, False, replace))
    inputs, outputs = (
        [ShardTensor(name_of(value), shard.axis, traced.rank(value)) for value, shard in shards.items() if suggest_io]
        for shards in (_first_cuts(traced, plan), _last_gathers(traced, plan))
    )
    first = next((layer for layer in plan.layers if layer.nodes[-1] not in plan.fusions), plan.layers[0])
    return ShardHints("CP", layers, collectives, inputs, outputs, first.k_axis, first.v_axis, traced.rank(first.k))


def _first_cuts(traced: TracedModel, plan: ShardingPlan) -> dict[ir.Value, Shard]:
    """The earliest whole tensors that are cut on the way to a projection: one for each stream of tokens."""
    partition: dict[ir.Value, Shard] = {}
    pending = []
    for node, sharding in plan.shardings.items():
        for value, shard in sharded_inputs(node, sharding):
            if value not in plan.shards and value not in traced.constants and traced.holds_only_units(value, shard):
                partition.setdefault(value, shard)
                starts = traced.is_projection(node) or any(map(traced.is_projection, node.outputs[0].consumers()))
                pending += [value] if starts and not set(node.inputs) & plan.shards.keys() else []
    pending += [value for layer in plan.layers for value in (layer.q, layer.k, layer.v) if value in partition]
    first = {}
    for value in dict.fromkeys(pending):
        earlier = [behind for behind in _data_behind(value) if behind in partition or behind in plan.shards]
        if not any(behind in plan.shards for behind in earlier):
            first[earlier[-1]] = partition[earlier[-1]]
    return first


def _data_behind(value: ir.Value) -> list[ir.Value]:
    """The value and those that it is computed from, nearest first."""
    found, seen = [value], {value}
    for current in found:
        node = current.producer()
        for index, source in enumerate(node.inputs if node else ()):
            if node and source is not None and source not in seen and reads_values(node, index):
                seen.add(source)
                found.append(source)
    return found


def _last_gathers(traced: TracedModel, plan: ShardingPlan) -> dict[ir.Value, Shard]:
    return {
        value: shard
        for value, shard in plan.shards.items()
        if value.is_graph_output() or any(node in plan.stops for node in value.consumers())
    }


def is_bare(layer: AttentionLayer) -> bool:
    """Whether Polygraphy's own `shard` would find the layer."""
    return [op_of(node) for node in layer.nodes] == ["MatMul", "Softmax", "MatMul"]
