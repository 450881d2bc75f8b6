"""Graph queries and conversions that need no run of the model."""

from collections.abc import Iterable, Iterator

import onnx
import onnx_ir as ir

from tokenloom.core.errors import ModelError, one_line

# Up to this size an initializer may be a shape, an axis list or a scale, whose value tools need to see.
SMALL_BYTES = 1024
_RANDOM_OPS = ("Random", "Bernoulli", "Multinomial")


def name_of(value: ir.Value) -> str:
    return value.name or ""


def op_of(node: ir.Node) -> str:
    """The op's name, qualified outside the default domain so that no rule mistakes it for the standard op."""
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def label_of(node: ir.Node) -> str:
    """The node as an error message names it."""
    return f"{op_of(node)} '{node.name or name_of(node.outputs[0])}'"


def opset_of(model: ir.Model) -> int:
    return model.opset_imports.get("", 0)


def input_at(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def operand(node: ir.Node, index: int) -> ir.Value:
    """An input that the op requires."""
    value = node.inputs[index]
    assert value is not None
    return value


def is_causal(node: ir.Node) -> bool:
    return op_of(node) == "Attention" and node.attributes.get_int("is_causal") not in (None, 0)


def subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            yield attribute.as_graph()


def operands(node: ir.Node) -> list[ir.Value]:
    """The node's inputs, and the values from outside that its subgraphs read."""
    found = [value for value in node.inputs if value is not None]
    for graph in subgraphs(node):
        found += [value for inner in graph for value in operands(inner) if value.graph is not graph]
    return found


def constants_of(graph: ir.Graph) -> set[ir.Value]:
    """The initializers, and all that is computed from them alone."""
    constants = set(graph.initializers.values())
    for node in graph:
        if not node.op_type.startswith(_RANDOM_OPS) and all(value in constants for value in operands(node)):
            constants.update(node.outputs)
    return constants


def nodes_behind(values: Iterable[ir.Value]) -> set[ir.Node]:
    """The nodes that the values are computed from."""
    nodes: set[ir.Node] = set()
    pending = list(values)
    while pending:
        node = pending.pop().producer()
        if node is not None and node not in nodes:
            nodes.add(node)
            pending += operands(node)
    return nodes


def weight_bytes(graph: ir.Graph) -> int:
    """The size of all initializers."""
    return sum(value.const_value.nbytes for value in graph.initializers.values() if value.const_value is not None)


def fixed_dims(model: ir.Model) -> dict[str, list[int | None]]:
    """By tensor, the sizes that shape inference proves to be the same for every input."""
    return {
        name: [dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim]
        for name, tensor in _inferred_types(model).items()
    }


def element_types(model: ir.Model) -> dict[str, ir.DataType]:
    """By tensor, the type that it has in the file, where inference can tell. A run computes 16 bits in float32."""
    return {name: ir.DataType(tensor.elem_type) for name, tensor in _inferred_types(model).items() if tensor.elem_type}


def _inferred_types(model: ir.Model) -> dict[str, onnx.TypeProto.Tensor]:
    skeleton, _ = _without_weights(model)
    graph = onnx.shape_inference.infer_shapes(skeleton, data_prop=True).graph
    return {info.name: info.type.tensor_type for info in (*graph.input, *graph.value_info)}


def with_opset(model: ir.Model, opset: int) -> ir.Model:
    """The model in at least that opset."""
    if opset_of(model) >= opset:
        return model
    skeleton, weights = _without_weights(model)
    try:
        converted = ir.from_proto(onnx.version_converter.convert_version(skeleton, opset))
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise ModelError(
            f"The model's opset {opset_of(model)} cannot be raised to {opset}, which the sharded graph needs: "
            f"{one_line(error)}. Export it at opset {opset} or later."
        ) from None
    for value in list(converted.graph.inputs):
        if value.name in weights:
            converted.graph.inputs.remove(value)
            value.const_value = weights[name_of(value)]
            converted.graph.register_initializer(value)
    for output, declared in zip(converted.graph.outputs, model.graph.outputs, strict=True):
        output.shape = declared.shape  # the converter infers its own
    converted.ir_version = max(model.ir_version, _least_ir_version(converted))
    converted.metadata_props.update(model.metadata_props)
    return converted


def _without_weights(model: ir.Model) -> tuple[onnx.ModelProto, dict[str, ir.TensorProtocol]]:
    """The model with its large initializers as inputs, since onnx's C++ tools copy it and take at most 2 GB."""
    graph = model.graph
    tensors = {name: value.const_value for name, value in graph.initializers.items() if value.const_value is not None}
    weights = {name: tensor for name, tensor in tensors.items() if tensor.nbytes > SMALL_BYTES}
    inputs = [ir.serde.serialize_value(value) for value in graph.inputs]
    inputs += [onnx.helper.make_tensor_value_info(name, w.dtype, w.shape.numpy()) for name, w in weights.items()]
    proto = onnx.helper.make_graph(
        [ir.serde.serialize_node(node) for node in graph],
        graph.name or "main",
        inputs,
        [ir.serde.serialize_value(value) for value in graph.outputs],
        [named_proto(name, tensor) for name, tensor in tensors.items() if name not in weights],
    )
    return model_proto(proto, model), weights


def named_proto(name: str, tensor: ir.TensorProtocol) -> onnx.TensorProto:
    proto = ir.serde.serialize_tensor(tensor)
    proto.name = name
    return proto


def model_proto(graph: onnx.GraphProto, like: ir.Model) -> onnx.ModelProto:
    """A model around the graph, with the least IR version: onnx writes versions newer than ONNX Runtime reads."""
    return onnx.helper.make_model(graph, opset_imports=_opsets(like), ir_version=_least_ir_version(like))


def _opsets(model: ir.Model) -> list[onnx.OperatorSetIdProto]:
    return [onnx.helper.make_opsetid(domain, version) for domain, version in model.opset_imports.items()]


def _least_ir_version(model: ir.Model) -> int:
    return max(4, onnx.helper.find_min_ir_version_for(_opsets(model), ignore_unknown=True))
