"""The FLOPs of a graph's matrix products, at the sizes of the first sample."""

from math import prod

import onnx_ir as ir

from tokenloom.onnx.axis_rules import axes_of
from tokenloom.onnx.graphs import input_at, op_of, operand
from tokenloom.onnx.placement import BlockedError, Facts

# These have no rule and run whole. Left uncounted, they would make a rank's share look smaller than it is.
_OTHER_PRODUCTS = ("MatMulInteger", "QLinearMatMul", "com.microsoft.MatMulNBits", "com.microsoft.MatMulIntegerToFloat")


def flops(facts: Facts, node: ir.Node) -> int:
    if op_of(node) == "Attention":
        return _attention_flops(facts, node)
    if op_of(node) in _OTHER_PRODUCTS:
        return int(2 * facts.size(node.outputs[0])[0] * facts.shape(operand(node, 0))[-1, 0])
    if op_of(node) not in ("MatMul", "Gemm", "Einsum"):
        return 0
    try:
        table = axes_of(facts, node).inputs[:2]
    except BlockedError:  # a vector or a diagonal, which cost next to nothing
        return 0
    sizes: dict[object, int] = {}
    for index, labels in enumerate(table):
        for label, size in zip(labels, facts.shape(operand(node, index))[:, 0].tolist(), strict=True):
            sizes[label] = max(size, sizes.get(label, 0))
    return 2 * prod(sizes.values())


def _attention_flops(facts: Facts, node: ir.Node) -> int:
    q, k, past = operand(node, 0), operand(node, 1), input_at(node, 4)
    keys = facts.shape(k)[-2, 0] + (0 if past is None else facts.shape(past)[-2, 0])
    return int(2 * keys * (facts.size(q)[0] + facts.size(node.outputs[0])[0]))
