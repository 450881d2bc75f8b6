"""The report of what `shard` did."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from tokenloom.onnx.analysis.attention import AttentionLayer
from tokenloom.onnx.analysis.flops import flops
from tokenloom.onnx.analysis.placement import TracedModel
from tokenloom.onnx.formats.graphs import element_types, label_of, name_of, op_of
from tokenloom.onnx.formats.trt_ops import is_collective, is_fused_attention, operation_of
from tokenloom.onnx.planning.plan import ShardingPlan
from tokenloom.onnx.rewriting.local_ops import MASK_CHANNELS
from tokenloom.onnx.runtime.program import HALF_TYPES
from tokenloom.onnx.verification import Verification


@dataclass(frozen=True, kw_only=True)
class ShardReport:
    """What `shard` did. The shares are each rank's part of the original's weight bytes and MatMul FLOPs."""

    files: tuple[Path, ...]
    parallelism: str
    nb_rank: int
    attention_found: int
    attention_sharded: int
    mlps_sharded: int
    collectives: dict[str, int]
    weight_shares: tuple[float, ...]
    flop_shares: tuple[float, ...]
    notes: tuple[str, ...]
    verification: Verification | None

    def __str__(self) -> str:
        lines = [
            f"{self.parallelism} on {self.nb_rank} ranks",
            f"Attention layers: {self.attention_found} found, {self.attention_sharded} sharded",
            *([f"MLPs: {self.mlps_sharded} sharded"] if self.parallelism == "TP" else []),
            f"Collectives: {', '.join(f'{count} {kind}' for kind, count in self.collectives.items())}",
            *(
                f"Rank {rank}: {weights:.1%} of the weights, {work:.1%} of the MatMul FLOPs"
                for rank, (weights, work) in enumerate(zip(self.weight_shares, self.flop_shares, strict=True))
            ),
            *(f"Note: {note}" for note in self.notes),
            str(self.verification or "Not verified."),
            *(f"Wrote {file}" for file in self.files),
        ]
        return "\n".join(lines)


def count_collectives(model: ir.Model) -> dict[str, int]:
    return dict(Counter(operation_of(node) for node in model.graph if is_collective(node)))


def flop_shares(traced: TracedModel, plan: ShardingPlan, model: ir.Model, nb_rank: int) -> tuple[float, ...]:
    """Each rank's share of the original's MatMul FLOPs."""
    costs: dict[ir.Node, float] = {node: flops(traced, node) for node in traced.graph}
    total = sum(costs.values()) or 1
    for layer in _widened_layers(plan, model):
        for node in layer.nodes:
            costs[node] *= 1 + MASK_CHANNELS / traced.shape(layer.q)[3, 0]

    def share(node: ir.Node, rank: int) -> float:
        return plan.shardings[node].partition.share(rank, nb_rank) if node in plan.shardings else 1.0

    return tuple(
        float(sum(cost * share(node, rank) for node, cost in costs.items()) / total) for rank in range(nb_rank)
    )


def _widened_layers(plan: ShardingPlan, model: ir.Model) -> list[AttentionLayer]:
    """The fused layers whose heads got channels that mask the padding. A Slice then makes their output."""
    unwidened = {node.outputs[0].name for node in model.graph if is_fused_attention(node)}
    return [fusion.layer for last, fusion in plan.fusions.items() if last.outputs[0].name not in unwidened]


def fusion_notes(traced: TracedModel, plan: ShardingPlan, model: ir.Model) -> tuple[str, ...]:
    """What TensorRT asks of its fused node, which verification cannot check."""
    if not plan.fusions:
        return ()
    notes = ["TensorRT runs the fused node only on Blackwell (compute capability 10.0) and later cards."]
    types = element_types(traced.model)
    used = {types.get(name_of(fusion.layer.q)) for fusion in plan.fusions.values()}
    if refused := sorted(dtype.numpy().name for dtype in used if dtype and dtype not in HALF_TYPES):
        notes.append(
            f"TensorRT's fused node takes only float16 and bfloat16, and this attention is in {' and '.join(refused)}. "
            "Export the model in 16 bits, or use --cp-type native."
        )
    if widths := sorted({int(traced.shape(layer.q)[3, 0]) for layer in _widened_layers(plan, model)}):
        grown = ", ".join(f"{width} to {width + MASK_CHANNELS}" for width in widths)
        notes.append(
            f"to mask padded tokens, the fused heads grow from {grown} channels, and TensorRT may have no such kernel. "
            "A fixed length that the ranks divide needs no padding."
        )
    return tuple(notes)


def plan_notes(plan: ShardingPlan) -> tuple[str, ...]:
    """Where sharding stopped and why: one line for each kind of stop, since a model repeats its layers."""
    kinds: dict[tuple[str, str, str], list[ir.Node]] = defaultdict(list)
    for outcome, reasons in (
        ("the attention at {} runs whole", {layer.nodes[0]: why for layer, why in plan.left_whole.items()}),
        ("the attention at {} is not fused", {layer.nodes[0]: why for layer, why in plan.left_unfused.items()}),
        ("sharding stops at {}, which gets gathered inputs", plan.stops),
    ):
        for node, reason in reasons.items():
            kinds[outcome, op_of(node), reason].append(node)
    lines = []
    for (outcome, _, reason), (first, *others) in kinds.items():
        where = label_of(first) + (f" (and {len(others)} more)" if others else "")
        lines.append(f"{outcome.format(where)}: {reason}.")
    return tuple(lines)
