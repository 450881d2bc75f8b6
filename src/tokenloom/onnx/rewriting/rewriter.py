"""Writes the graph that a rank runs, with a collective wherever a node needs what its input is not."""

from contextlib import suppress
from functools import partial

import onnx_ir as ir
from onnx_ir.passes import common as passes

from tokenloom.onnx.analysis.fusion import Fusion
from tokenloom.onnx.analysis.placement import CannotShardError, NodeSharding, Shard, TracedModel
from tokenloom.onnx.analysis.propagation import RESHAPES, from_output, reads_values
from tokenloom.onnx.formats.graphs import is_causal, name_of, op_of, operand, operands
from tokenloom.onnx.formats.trt_ops import RankGroup
from tokenloom.onnx.planning.plan import ShardingPlan, sharded_inputs
from tokenloom.onnx.rewriting import local_ops
from tokenloom.onnx.rewriting.builder import Builder
from tokenloom.onnx.rewriting.local_ops import LocalNode
from tokenloom.onnx.rewriting.slicers import Extent, LocalTensor, RankSlicer, TokenSlicer
from tokenloom.onnx.runtime.sharded_model import FED_KEY, FIRST_RANK_ONLY, VERSION, VERSION_KEY

_CHEAP_TO_REPEAT = (*RESHAPES, "Expand", "Tile", "Transpose", "Identity", "Cast", "Mul")


def rewrite(traced: TracedModel, plan: ShardingPlan, group: RankGroup, rank: int | None) -> ir.Model:
    """One rank's model, or with no rank the model that all of them run."""
    return _Rewriter(traced, plan, group, rank).model()


class _Rewriter:
    """Copies the graph, making a tensor's whole or sharded form when it is first asked for."""

    def __init__(self, traced: TracedModel, plan: ShardingPlan, group: RankGroup, rank: int | None) -> None:
        self._traced, self._plan, self._rank = traced, plan, rank or 0
        self._build = build = Builder(traced.model, group)
        self._slicer = TokenSlicer(traced, build) if rank is None else RankSlicer(traced, build, rank)
        self._first_rank_only = rank is None and group.reduce_op == "sum"
        self._wholes: dict[ir.Value, ir.Value] = {}
        self._pieces: dict[ir.Value, LocalTensor] = {}  # as the plan has them
        self._cuts: dict[tuple[ir.Value, Shard, Extent], ir.Value] = {}

    def model(self) -> ir.Model:
        original, build = self._traced.model, self._build
        for source in original.graph.inputs:
            fed = ir.Value(name=source.name, type=source.type, shape=source.shape, doc_string=source.doc_string)
            build.graph.inputs.append(fed)
            is_bool = source.dtype == ir.DataType.BOOL
            self._wholes[source] = build.collective(fed, "all_reduce", "sum", is_bool) if self._first_rank_only else fed
            self._scatter(source, fed)
        for source in original.graph.initializers.values():
            assert source.const_value is not None
            self._wholes[source] = build.initializer(name_of(source), source.const_value)
            self._scatter(source, self._wholes[source])
        for node in original.graph:
            self._emit(node)
        for source in original.graph.outputs:
            build.graph.outputs.append(self._output(source))

        metadata = {**original.metadata_props, VERSION_KEY: VERSION}
        metadata |= {FED_KEY: FIRST_RANK_ONLY} if self._first_rank_only else {}
        model = ir.Model(
            build.graph,
            ir_version=original.ir_version,
            producer_name="tokenloom",
            domain=original.domain,
            model_version=original.model_version,
            doc_string=original.doc_string,
            metadata_props=metadata,
        )
        passes.RemoveUnusedNodesPass()(model)
        return model

    def _emit(self, node: ir.Node) -> None:
        if fusion := self._plan.fusions.get(node):
            self._emit_fused(fusion)
        elif sharding := self._plan.shardings.get(node):
            self._emit_sharded(node, sharding)
        elif op_of(node) == "Shape" and operand(node, 0) not in self._wholes:
            piece = self._pieces[operand(node, 0)]
            self._wholes[node.outputs[0]] = local_ops.whole_shape(self._traced, self._build, node, piece)
        else:
            self._wholes.update(zip(node.outputs, self._copy_whole(node, renamed=False), strict=True))
        for source in node.outputs:
            if source in self._wholes:
                self._scatter(source, self._wholes[source])

    def _scatter(self, source: ir.Value, whole: ir.Value) -> None:
        if shard := self._plan.scattered.get(source):
            assert isinstance(self._slicer, TokenSlicer)
            self._pieces[source] = self._slicer.scatter(source, whole, shard)

    def _emit_sharded(self, node: ir.Node, sharding: NodeSharding) -> None:
        wanted = list(sharded_inputs(node, sharding))
        # The span passes from tensor to tensor. Equal lengths in the samples would not prove two spans the same.
        held = [self._pieces[value].extent for value, shard in wanted if self._plan.shards.get(value) == shard]
        extent = held[0] if held else self._new_extent(*wanted[0])
        outputs = self._copy_sharded(node, sharding, extent, renamed=sharding.partial)
        for source, output, shard in zip(node.outputs, outputs, sharding.outputs, strict=True):
            if shard:
                same_extent = shard.partition.ranges is None
                self._pieces[source] = LocalTensor(
                    output, shard, extent if same_extent else self._new_extent(source, shard)
                )
            elif sharding.partial:
                self._wholes[source] = self._build.collective(output, "all_reduce", "sum")
                self._wholes[source].name = source.name
            else:
                self._wholes[source] = output

    def _emit_fused(self, fusion: Fusion) -> None:
        assert isinstance(self._slicer, TokenSlicer)
        layer, pieces = fusion.layer, []
        for source, axis in ((layer.q, layer.q_axis), (layer.k, layer.k_axis), (layer.v, layer.v_axis)):
            shard = self._traced.tokens_along(source, axis)
            extent = (
                self._pieces[source].extent
                if self._plan.shards.get(source) == shard
                else self._new_extent(source, shard)
            )
            pieces.append(LocalTensor(self._part(source, shard, extent), shard, extent))
        scalars = [self._whole(scalar) for _, scalar in fusion.scalings]
        output = local_ops.fused_attention(self._build, self._slicer, fusion, pieces, scalars)
        result = layer.nodes[-1].outputs[0]
        output.name = result.name
        self._pieces[result] = LocalTensor(output, self._plan.shards[result], pieces[0].extent)

    def _new_extent(self, source: ir.Value, shard: Shard) -> Extent:
        return self._slicer.extent(source, partial(self._whole, source), shard)

    def _whole(self, source: ir.Value) -> ir.Value:
        if source not in self._wholes:
            node = source.producer()
            if node is not None and self._was_repeated(node):
                [self._wholes[source]] = self._copy_whole(node, renamed=True)
            else:
                self._wholes[source] = self._slicer.gather(source, self._pieces[source])
        return self._wholes[source]

    def _was_repeated(self, node: ir.Node | None) -> bool:
        """Whether the output is copies of a smaller tensor, which is cheaper to gather: repeated KV heads."""
        if node is None or node not in self._plan.shardings or op_of(node) not in _CHEAP_TO_REPEAT:
            return False
        source = operand(node, 0)
        if [value for value in operands(node) if value in self._pieces] != [source]:
            return False
        grows = self._traced.size(node.outputs[0])[0] > self._traced.size(source)[0]
        return grows or self._was_repeated(source.producer())

    def _part(self, source: ir.Value, shard: Shard, extent: Extent) -> ir.Value:
        piece = self._pieces.get(source)
        if piece and piece.shard == shard:
            return piece.value
        if (source, shard, extent) not in self._cuts:
            self._cuts[source, shard, extent] = self._cut(source, shard, extent)
        return self._cuts[source, shard, extent]

    def _cut(self, source: ir.Value, shard: Shard, extent: Extent) -> ir.Value:
        if isinstance(self._slicer, RankSlicer):
            extent, node = self._new_extent(source, shard), source.producer()
            if source in self._pieces and (part := self._slicer.narrowed(source, self._pieces[source], shard)):
                return part
            # A weight that is transposed, cast or dequantised is cut first, so that the file holds only its part.
            if node is not None and source in self._traced.constants:
                with suppress(CannotShardError):
                    sharding = from_output(self._traced, source, shard)
                    return self._copy_sharded(node, sharding, extent, renamed=True)[node.outputs.index(source)]
        return self._slicer.cut(source, self._whole(source), shard, extent)

    def _input(self, node: ir.Node, index: int) -> ir.Value | None:
        source = node.inputs[index]
        if (
            source is not None
            and op_of(node) == "CastLike"
            and not reads_values(node, index)
            and source in self._pieces
        ):
            return self._pieces[source].value
        return source and self._whole(source)

    def _copy_whole(self, node: ir.Node, renamed: bool) -> list[ir.Value]:
        inputs = [self._input(node, index) for index in range(len(node.inputs))]
        attributes = {name: self._attribute(attribute) for name, attribute in node.attributes.items()}
        return self._copy(node, LocalNode(inputs, attributes), renamed)

    def _copy_sharded(self, node: ir.Node, sharding: NodeSharding, extent: Extent, renamed: bool) -> list[ir.Value]:
        inputs = [
            self._part(operand(node, index), shard, extent) if shard else self._input(node, index)
            for index, shard in enumerate(sharding.inputs)
        ]
        local = LocalNode(inputs, dict(node.attributes))
        local_ops.resize(self._traced, self._build, node, sharding, extent, self._rank, local)
        if is_causal(node) and isinstance(self._slicer, TokenSlicer) and sharding.inputs[1] is None:
            local_ops.spell_out_causal_mask(self._traced, self._build, node, self._slicer.rows(extent), local)
        return self._copy(node, local, renamed)

    def _copy(self, node: ir.Node, local: LocalNode, renamed: bool) -> list[ir.Value]:
        """Appends the node. A tensor's first form keeps its name, by which `verify` compares it with the original."""
        names = [name_of(value) for value in node.outputs]
        outputs = [ir.Value(name=self._build.fresh(name) if renamed and name else name) for name in names]
        copy = ir.Node(node.domain, node.op_type, local.inputs, local.attributes, outputs=outputs, name=node.name)
        self._build.append(copy)
        return outputs

    def _attribute(self, attribute: ir.Attr) -> ir.Attr:
        """A subgraph is copied, to read the new graph's tensors."""
        if attribute.type != ir.AttributeType.GRAPH:
            return attribute
        graph = attribute.as_graph().clone(allow_outer_scope_values=True)
        for node in ir.traversal.RecursiveGraphIterator(graph):
            for index, source in enumerate(node.inputs):
                if source is not None and source.graph is self._traced.graph:
                    node.replace_input_with(index, self._whole(source))
        return ir.AttrGraph(attribute.name, graph)

    def _output(self, source: ir.Value) -> ir.Value:
        if source.is_graph_input():
            return self._build.graph.inputs[self._traced.graph.inputs.index(source)]
        output = self._whole(source)
        if output.name != source.name:
            if source in self._pieces:
                self._pieces[source].value.name = self._build.fresh(name_of(source))
            if output.is_graph_output():  # two outputs of one value
                output = self._build.op("Identity", output)
            output.name = source.name
        output.type, output.shape, output.doc_string = source.type, source.shape, source.doc_string
        return output
