"""Runs a graph with ONNX Runtime, one short segment at a time.

A segment ends at each collective, which ONNX Runtime does not know. Weights are fed to a segment as inputs, so only one
segment's are in memory. Half-precision tensors are computed in float32: the CPU has few kernels for them, and their
rounding would hide small faults.
"""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

from tokenloom.core.errors import one_line
from tokenloom.onnx.errors import ShardingError
from tokenloom.onnx.formats.graphs import SMALL_BYTES, model_proto, name_of, named_proto, nodes_behind, operands
from tokenloom.onnx.formats.trt_ops import is_collective

Tensors = dict[str, Any]  # arrays, or lists of them for ONNX sequences
Observer = Callable[[str, Any], None]

HALF_TYPES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_MOST_NODES = 100
_MOST_WEIGHT_BYTES = 256 << 20


class UnloadableError(ShardingError):
    """ONNX Runtime refuses the nodes, whatever their inputs."""


@dataclass(frozen=True)
class Segment:
    """Nodes that one ONNX Runtime session runs, followed by at most one collective."""

    nodes: Sequence[ir.Node]
    collective: ir.Node | None
    needed_later: frozenset[str]


class Program:
    """A graph as the segments that compute `results`, by default the graph's outputs."""

    def __init__(self, model: ir.Model, results: Iterable[ir.Value] | None = None) -> None:
        self.model = model
        self._results = list(model.graph.outputs if results is None else results)
        wanted = nodes_behind(self._results)
        needed = {name_of(value) for value in self._results}
        self.segments: list[Segment] = []
        for nodes, collective in reversed(_split_into_segments(node for node in model.graph if node in wanted)):
            needed |= {name_of(value) for value in operands(collective)} if collective else set()
            self.segments.insert(0, Segment(nodes, collective, frozenset(needed)))
            needed -= {name_of(value) for node in nodes for value in node.outputs}
            needed |= {name_of(value) for node in nodes for value in operands(node) if not value.is_initializer()}

    def run(self, feeds: Tensors, observe: Observer | None = None) -> list[Any]:
        """Runs a graph that has no collectives."""
        tensors = dict(feeds)
        for segment in self.segments:
            self.run_segment(segment, [tensors], [observe])
        return self.results(tensors)

    def results(self, tensors: Tensors) -> list[Any]:
        return [read(value, tensors) for value in self._results]

    def run_segment(self, segment: Segment, ranks: Sequence[Tensors], observers: Sequence[Observer | None]) -> None:
        """Runs the segment's nodes on each rank's tensors, and drops those that nothing will read again."""
        if not segment.nodes:
            return
        made = dict.fromkeys(name_of(value) for node in segment.nodes for value in node.outputs if value.name)
        fetched = [name for name in made if any(observers) or name in segment.needed_later]
        taken = dict.fromkeys(value for node in segment.nodes for value in operands(node) if value.name not in made)
        embedded = [value for value in taken if value.is_initializer() and not _is_fed(value)]
        fed = [value for value in taken if value not in embedded]
        weights = {name_of(value): read(value, {}) for value in fed if value.is_initializer()}
        session = None
        for tensors, observe in zip(ranks, observers, strict=True):
            feeds = {name_of(value): tensors[name_of(value)] for value in fed if not value.is_initializer()} | weights
            session = session or self._session(segment.nodes, feeds, embedded, fetched)
            try:
                outputs = session.run(fetched, feeds)
            except Exception as error:  # ONNX Runtime's errors share no narrower base
                raise ShardingError(_plain_message(error)) from None
            for name, output in zip(fetched, outputs, strict=True):
                tensors[name] = output
                if observe:
                    observe(name, output)
            for name in tensors.keys() - segment.needed_later:
                del tensors[name]

    def _session(
        self, nodes: Sequence[ir.Node], feeds: Tensors, embedded: Sequence[ir.Value], fetched: Sequence[str]
    ) -> onnxruntime.InferenceSession:
        graph = onnx.helper.make_graph(
            [ir.serde.serialize_node(node) for node in nodes],
            "segment",
            [_describe(name, feed) for name, feed in feeds.items()],
            [onnx.ValueInfoProto(name=name) for name in fetched],
            [named_proto(name_of(value), value.const_value) for value in embedded if value.const_value is not None],
        )
        _upcast_graph(graph)
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_cpu_mem_arena = False  # an output would keep its whole arena alive
        options.log_severity_level = 4
        threads = os.environ.get("OMP_NUM_THREADS", "")  # torchrun sets it; ONNX Runtime does not read it
        options.intra_op_num_threads = int(threads) if threads.isdigit() else 0
        serialized = model_proto(graph, self.model).SerializeToString()
        try:
            return onnxruntime.InferenceSession(serialized, options, providers=["CPUExecutionProvider"])
        except Exception as error:
            raise UnloadableError(_plain_message(error)) from None


def read(value: ir.Value, tensors: Tensors) -> Any:
    """A value's array, from the computed tensors or the weights."""
    if value.const_value is None:
        return tensors[name_of(value)]
    array = value.const_value.numpy()
    return array.astype(np.float32) if value.const_value.dtype in HALF_TYPES else array


def _plain_message(error: Exception) -> str:
    """ONNX Runtime's message, without its status code and the C++ function that raised it."""
    message = one_line(error).split(" : ", 3)[-1]
    message = re.sub(
        r"Non-zero status code returned while running (\w+) node. Name:(.*?) Status Message", r"\1 \2", message
    )
    return re.sub(r"\S+\.(h|cc):\d+ .*?(was false\. |\) )(?!.*was false)", "", message)


def _is_fed(weight: ir.Value) -> bool:
    """Whether a weight is fed as an input. Shapes and axes are embedded, as are 4-bit and 8-bit floats."""
    tensor = weight.const_value
    assert tensor is not None
    return tensor.nbytes > SMALL_BYTES and (tensor.dtype in HALF_TYPES or tensor.dtype.numpy().isbuiltin == 1)


def _split_into_segments(nodes: Iterable[ir.Node]) -> list[tuple[list[ir.Node], ir.Node | None]]:
    segments: list[tuple[list[ir.Node], ir.Node | None]] = []
    current: list[ir.Node] = []
    weights = 0
    awaited: set[ir.Node] = set()
    for node in nodes:
        awaited.discard(node)
        if node.op_type == "QuantizeLinear":  # float8 would leave a segment as uint8
            awaited.update(node.outputs[0].consumers())
        collective = node if is_collective(node) else None
        if collective is None:
            current.append(node)
            weights += sum(value.const_value.nbytes for value in operands(node) if value.const_value is not None)
        if collective or (not awaited and (len(current) >= _MOST_NODES or weights >= _MOST_WEIGHT_BYTES)):
            segments.append((current, collective))
            current, weights, awaited = [], 0, set()
    return [*segments, (current, None)]


def _describe(name: str, feed: Any) -> onnx.ValueInfoProto:
    if isinstance(feed, list):
        element = onnx.helper.np_dtype_to_tensor_dtype(feed[0].dtype) if feed else onnx.TensorProto.FLOAT
        return onnx.helper.make_tensor_sequence_value_info(name, element, None)
    return onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(feed.dtype), None)


def _upcast_graph(graph: onnx.GraphProto) -> None:
    for tensor in graph.initializer:
        _upcast_tensor(tensor)
    for info in (*graph.input, *graph.output, *graph.value_info):
        if info.type.tensor_type.elem_type in HALF_TYPES:
            info.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                _upcast_graph(attribute.g)
            elif attribute.type == onnx.AttributeProto.TENSOR:
                _upcast_tensor(attribute.t)
            elif attribute.name in ("to", "dtype", "output_dtype", "softmax_precision") and attribute.i in HALF_TYPES:
                attribute.i = onnx.TensorProto.FLOAT


def _upcast_tensor(tensor: onnx.TensorProto) -> None:
    if tensor.data_type in HALF_TYPES:
        widened = onnx.numpy_helper.to_array(tensor).astype(np.float32)
        tensor.CopyFrom(onnx.numpy_helper.from_array(widened, tensor.name))
