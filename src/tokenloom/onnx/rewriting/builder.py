"""Builds the sharded graph."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from tokenloom.onnx.formats.graphs import name_of
from tokenloom.onnx.formats.trt_ops import COLLECTIVE, RankGroup

Count = int | ir.Value  # known now, or at run time as a tensor of one int64
END = 2**63 - 1


class Builder:
    """Appends nodes to a new graph: unique names, no node twice, and size arithmetic folded where it is constant."""

    def __init__(self, original: ir.Model, group: RankGroup) -> None:
        source = original.graph
        self.graph = ir.Graph([], [], nodes=[], name=source.name, opset_imports=dict(source.opset_imports))
        self.group = group
        self._taken = {
            name_of(value)
            for graph in original.graphs()
            for value in (*graph.inputs, *graph.initializers.values(), *(v for node in graph for v in node.outputs))
        }
        self._node_names: set[str] = set()
        self._made: dict[Hashable, ir.Value] = {}

    def fresh(self, name: str) -> str:
        """A tensor name that neither graph has."""
        return _claim(name, self._taken)

    def append(self, node: ir.Node) -> ir.Node:
        node.name = _claim(node.name or name_of(node.outputs[0]) or node.op_type, self._node_names)
        self.graph.append(node)
        return node

    def op(self, op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        key = (op_type, inputs, repr(attributes))
        if key not in self._made:
            self._made[key] = self._new(op_type, inputs, ir.convenience.convert_attributes(attributes))
        return self._made[key]

    def _new(self, op_type: str, inputs: Sequence[ir.Value], attributes: Iterable[ir.Attr]) -> ir.Value:
        output = ir.Value(name=self.fresh(f"tokenloom/{op_type}"))
        self.append(ir.Node("", op_type, inputs, attributes, outputs=[output]))
        return output

    def initializer(self, name: str, tensor: ir.TensorProtocol) -> ir.Value:
        value = ir.Value(
            name=name, const_value=tensor, type=ir.TensorType(tensor.dtype), shape=ir.Shape(tensor.shape.numpy())
        )
        self.graph.register_initializer(value)
        return value

    def constant(self, values: Any, dtype: type = np.int64) -> ir.Value:
        array: np.ndarray = np.asarray(values, dtype)
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._made:
            name = self.fresh("tokenloom/constant")
            self._made[key] = self.initializer(name, ir.tensor(array, name=name))
        return self._made[key]

    def number_like(self, number: float, like: ir.Value) -> ir.Value:
        return self.op("CastLike", self.constant(number, np.float32), like)

    def vector(self, *parts: Count) -> ir.Value:
        if all(isinstance(part, int) for part in parts):
            return self.constant(parts)
        values = [self.constant([part]) if isinstance(part, int) else part for part in parts]
        return values[0] if len(values) == 1 else self.op("Concat", *values, axis=0)

    def slice(self, x: ir.Value, axis: int, start: Count, end: Count) -> ir.Value:
        return self.op("Slice", x, self.vector(start), self.vector(end), self.vector(axis))

    def dims(self, x: ir.Value, start: int, end: int) -> ir.Value:
        return self.slice(self.op("Shape", x), 0, start, end)

    def count_to(self, count: Count) -> ir.Value:
        return self.op(
            "Range", self.constant(0), self.op("Reshape", self.vector(count), self.constant([])), self.constant(1)
        )

    def rescaled(self, sizes: ir.Value, entries: int, index: int, old: Count, new: Count) -> ir.Value:
        """`sizes` with one entry, a multiple of `old`, as the same multiple of `new`."""
        if sizes.const_value is not None and isinstance(old, int) and isinstance(new, int):
            folded = sizes.const_value.numpy().copy()
            folded[index] = folded[index] // old * new
            return self.constant(folded)
        before, after = [1] * index, [1] * (entries - index - 1)
        return self.op(
            "Mul", self.op("Div", sizes, self.vector(*before, old, *after)), self.vector(*before, new, *after)
        )

    def swap_with_first(self, x: ir.Value, rank: int, axis: int) -> ir.Value:
        """Transposes `axis` with axis 0, the only one that a collective works on."""
        order = list(range(rank))
        order[0], order[axis] = axis, 0
        return self.op("Transpose", x, perm=order) if axis else x

    def collective(self, x: ir.Value, operation: str, reduce_op: str = "none", is_bool: bool = False) -> ir.Value:
        if is_bool:  # NCCL has no such type
            numbers = self.collective(self.op("Cast", x, to=int(ir.DataType.INT32)), operation, reduce_op)
            return self.op("Cast", numbers, to=int(ir.DataType.BOOL))
        key = (COLLECTIVE, x, operation, reduce_op)
        if key not in self._made:
            self._made[key] = self._new(COLLECTIVE, [x], self.group.attributes(operation, reduce_op))
        return self._made[key]


def _claim(name: str, taken: set[str]) -> str:
    while name in taken:
        name = f"{name}_{len(taken)}"
    taken.add(name)
    return name
