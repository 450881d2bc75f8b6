"""Decides whether an attention layer computes what TensorRT's fused node does: no mask, or a causal one."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tokenloom.onnx.analysis.attention import AttentionLayer
from tokenloom.onnx.analysis.placement import CannotShardError, TracedModel
from tokenloom.onnx.formats.graphs import input_at, is_causal, op_of, operand
from tokenloom.onnx.runtime.program import Program

FUSED_OPSET = 23
SWAP_LAST = (0, 1, 3, 2)
_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.DOUBLE)
_MASKED_OUT = -1e4


@dataclass(frozen=True)
class Fusion:
    """A layer as TensorRT's fused node. That has a scale of 1, so Q takes `scale` and each (op, scalar) first."""

    layer: AttentionLayer
    is_causal: bool
    scale: float = 1.0
    scalings: tuple[tuple[str, ir.Value], ...] = ()

    @property
    def k_shuffle(self) -> tuple[int, ...] | None:
        return None if self.layer.is_op else SWAP_LAST


def fuse(traced: TracedModel, layer: AttentionLayer) -> Fusion:
    """The layer as a fused node. Raises `CannotShardError` where that would compute something else."""
    shapes = [traced.shape(value) for value in (layer.q, layer.k, layer.v)]
    if any(len(shape) != 4 for shape in shapes):
        raise CannotShardError("Q, K and V do not have 4 axes")
    q, k, v = shapes
    if (q[0] != k[0]).any() or (k[:2] != v[:2]).any() or (q[1] % k[1]).any():
        raise CannotShardError("its Q, K and V are broadcast against each other")
    fusion = _of_op(traced, layer) if layer.is_op else _of_pattern(traced, layer)
    if fusion.is_causal and (q[2] != v[2]).any():
        raise CannotShardError("it is causal, with unequal numbers of queries and keys")
    return fusion


def _of_op(traced: TracedModel, layer: AttentionLayer) -> Fusion:
    [node] = layer.nodes
    if any(value is not None for value in node.inputs[4:]) or any(value.name for value in node.outputs[1:]):
        raise CannotShardError("it has a cache, or returns its scores")
    if node.attributes.get_float("softcap", 0.0):
        raise CannotShardError("it caps its scores")
    mask = input_at(node, 3)
    causal = (mask is not None and _mask_is_causal(traced, mask)) or is_causal(node)
    return Fusion(layer, causal, node.attributes.get_float("scale", float(traced.shape(layer.q)[3, 0]) ** -0.5))


def _of_pattern(traced: TracedModel, layer: AttentionLayer) -> Fusion:
    if {op_of(layer.nodes[0]), op_of(layer.nodes[-1])} != {"MatMul"} or layer.v is not layer.nodes[-1].inputs[1]:
        raise CannotShardError("its products are not plain MatMuls")
    causal, scalings, normalised = False, [], False
    for before, node in zip(layer.nodes, layer.nodes[1:], strict=False):
        carried, op = before.outputs[0], op_of(node)
        if carried.is_graph_output() or any(op_of(user) != "IsNaN" for user in carried.consumers() if user is not node):
            raise CannotShardError("its scores or weights are used elsewhere")
        other = next((value for value in node.inputs if value is not None and value is not carried), carried)
        scales = op == "Mul" or (op == "Div" and node.inputs[0] is carried)
        if op == "Softmax" and node.attributes.get_int("axis", -1) in (-1, 3):
            normalised = True
        elif scales and not (normalised or causal) and (traced.size(other) == 1).all():
            scalings.append((op, other))
        elif op == "Add" and not normalised:
            causal |= _mask_is_causal(traced, other)
        elif not (node is layer.nodes[-1] or _keeps_values(node, carried)):
            raise CannotShardError(f"it applies {op} to its scores or weights")
    return Fusion(layer, causal, scalings=tuple(scalings))


def _keeps_values(node: ir.Node, carried: ir.Value) -> bool:
    if op_of(node) == "Where":  # a NaN guard, which is idle where no row is fully masked
        test = operand(node, 0).producer()
        return test is not None and op_of(test) == "IsNaN" and test.inputs[0] is node.inputs[2] is carried
    return op_of(node) in ("Identity", "Dropout") or (
        op_of(node) == "Cast" and node.attributes.get_int("to") in _FLOATS
    )


def _mask_is_causal(traced: TracedModel, mask: ir.Value) -> bool:
    """True for a causal mask, and False for one that hides nothing; any other cannot be fused.

    Only a constant can be judged: a sliding window looks causal on a short input.
    """
    while mask not in traced.constants and (node := mask.producer()) and op_of(node) == "Expand":
        mask = operand(node, 0)
    if mask not in traced.constants:
        raise CannotShardError("its mask depends on the input")
    [values] = Program(traced.model, [mask]).run({})
    seen, hidden = (values, ~values) if values.dtype == bool else (values == 0, values <= _MASKED_OUT)
    if seen.all():
        return False
    if values.ndim >= 2 and values.shape[-1] == values.shape[-2] > 1:
        lower = np.tri(values.shape[-1], dtype=bool)
        if np.where(lower, seen, hidden).all():
            return True
    raise CannotShardError("its mask is not a causal one")
