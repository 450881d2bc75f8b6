"""The FLOPs of a graph's matrix products, at the sizes of the first sample."""

from math import prod

import onnx_ir as ir

from tokenloom.onnx.analysis.axis_rules import axes_of
from tokenloom.onnx.analysis.placement import CannotShardError, TracedModel
from tokenloom.onnx.formats.graphs import input_at, op_of, operand

# These have no rule and run whole. Left uncounted, they would make a rank's share look smaller than it is.
_OTHER_PRODUCTS = ("MatMulInteger", "QLinearMatMul", "com.microsoft.MatMulNBits", "com.microsoft.MatMulIntegerToFloat")


def flops(traced: TracedModel, node: ir.Node) -> int:
    if op_of(node) == "Attention":
        return _attention_flops(traced, node)
    if op_of(node) in _OTHER_PRODUCTS:
        return int(2 * traced.size(node.outputs[0])[0] * traced.shape(operand(node, 0))[-1, 0])
    if op_of(node) not in ("MatMul", "Gemm", "Einsum"):
        return 0
    try:
        table = axes_of(traced, node).inputs[:2]
    except CannotShardError:  # a vector or a diagonal, which cost next to nothing
        return 0
    sizes: dict[object, int] = {}
    for index, labels in enumerate(table):
        for label, size in zip(labels, traced.shape(operand(node, index))[:, 0].tolist(), strict=True):
            sizes[label] = max(size, sizes.get(label, 0))
    return 2 * prod(sizes.values())


def _attention_flops(traced: TracedModel, node: ir.Node) -> int:
    q, k, past = operand(node, 0), operand(node, 1), input_at(node, 4)
    keys = traced.shape(k)[-2, 0] + (0 if past is None else traced.shape(past)[-2, 0])
    return int(2 * keys * (traced.size(q)[0] + traced.size(node.outputs[0])[0]))
