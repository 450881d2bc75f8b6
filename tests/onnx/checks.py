"""The oracle is ONNX Runtime on the untouched original."""

from math import prod

import numpy as np
import onnx
import onnxruntime

from tokenloom.onnx.formats.files import load_model
from tokenloom.onnx.runtime.program import Program
from tokenloom.onnx.runtime.sharded_model import ShardedModel


def reference(path, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    # Optimising would quantise the activations of a MatMul that has quantised weights.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(path, options).run(None, feeds)


def assert_matches(original, sharded, feeds):
    expected = reference(original, feeds)
    for outputs in ShardedModel(sharded).simulate(feeds):
        for want, got in zip(expected, outputs, strict=True):
            np.testing.assert_allclose(got, want, rtol=0, atol=1e-4, strict=True)


def nodes_of(path, op_type):
    return [node for node in onnx.load(path, load_external_data=False).graph.node if node.op_type == op_type]


def attributes_of(node):
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}


def assert_well_formed(original, sharded):
    before, model = onnx.load(original), onnx.load(sharded)
    graph = model.graph
    assert [(v.name, v.type) for v in graph.input] == [(v.name, v.type) for v in before.graph.input]
    assert [(v.name, v.type) for v in graph.output] == [(v.name, v.type) for v in before.graph.output]
    inner = [node for outer in graph.node for attribute in outer.attribute for node in attribute.g.node]
    used = {name for node in (*graph.node, *inner) for name in node.input} | {value.name for value in graph.output}
    assert [node.name for node in graph.node if not used & set(node.output)] == []
    assert [tensor.name for tensor in graph.initializer if tensor.name not in used] == []
    assert len({node.name for node in graph.node}) == len(graph.node)

    for node in graph.node:
        if node.op_type == "DistCollective":  # a stand-in that keeps the type and changes the size of axis 0
            node.op_type = "Gather"
            node.input.append("rows kept")
            node.ClearField("attribute")
        for attribute in [a for a in node.attribute if a.name in ("nb_rank", "TRT_decomposable")]:
            node.attribute.remove(attribute)
    graph.input.append(onnx.helper.make_tensor_value_info("rows kept", onnx.TensorProto.INT64, [None]))
    onnx.checker.check_model(model, full_check=True)


def measured_flop_shares(original, sharded, feeds):
    """Each rank's part of the MatMul FLOPs, from the shapes that its nodes really get."""
    ranks, whole = ShardedModel(sharded), Program(load_model(original).model)
    shapes = [{name: array.shape for name, array in feeds.items()} for _ in range(ranks.nb_rank + 1)]
    observers = [lambda name, array, seen=seen: seen.update({name: np.shape(array)}) for seen in shapes]
    ranks.simulate(feeds, observers[:-1])
    whole.run(feeds, observers[-1])
    total = _flops(whole.model.graph, shapes[-1])
    return [_flops(ranks.program_of(rank).model.graph, shapes[rank]) / total for rank in range(ranks.nb_rank)]


def _flops(graph, shapes):
    total = 0
    for node in graph:
        if node.op_type in ("MatMul", "Gemm", "Attention"):
            left, right, output = (shapes.get(v.name) or v.shape.numpy() for v in (*node.inputs[:2], node.outputs[0]))
            total += right[-2] * (prod(left) + prod(output)) if node.op_type == "Attention" else prod(output) * left[-1]
    return total
