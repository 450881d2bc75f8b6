"""What changes in a node when it runs on a rank's part: sizes and head counts shrink, and causal masks shift."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tokenloom.onnx.analysis.axis_rules import axis_attribute, sliced_axes
from tokenloom.onnx.analysis.fusion import Fusion
from tokenloom.onnx.analysis.placement import NodeSharding, Shard, TracedModel
from tokenloom.onnx.analysis.propagation import slice_start
from tokenloom.onnx.formats.graphs import input_at, op_of, operand
from tokenloom.onnx.rewriting.builder import END, Builder
from tokenloom.onnx.rewriting.slicers import Extent, LocalTensor, TokenSlicer

# The fused node takes no mask, so padded keys are hidden in extra channels. Fused kernels want multiples of 8.
MASK_CHANNELS = 8
_HIDDEN_SCORE = -60000.0 / MASK_CHANNELS  # their sum is still finite in float16


@dataclass
class LocalNode:
    """A node's inputs in the new graph, and its attributes."""

    inputs: list[ir.Value | None]
    attributes: dict[str, ir.Attr]

    def at(self, index: int) -> ir.Value:
        value = self.inputs[index]
        assert value is not None
        return value


def resize(
    traced: TracedModel,
    build: Builder,
    node: ir.Node,
    sharding: NodeSharding,
    extent: Extent,
    rank: int,
    local: LocalNode,
) -> None:
    """Scales the sizes among a sharded node's inputs and attributes down to this rank's part."""
    op, result = op_of(node), sharding.outputs[0]
    if result is None:
        if op == "Gemm" and rank:  # the sum over the ranks must hold the bias once
            del local.inputs[2:]
    elif op in ("Reshape", "Expand"):
        target = traced.integers(operand(node, 1))
        index = result.axis - (traced.rank(node.outputs[0]) - len(target))
        # 0 and -1 in a Reshape, and 1 in an Expand, follow the input by themselves.
        if index >= 0 and target[index].max() > (1 if op == "Expand" else 0):
            local.inputs[1] = build.rescaled(local.at(1), len(target), index, extent.whole, extent.local)
    elif result.partition.ranges:
        _resize_constants(traced, build, node, sharding, rank, local)


def _resize_constants(
    traced: TracedModel, build: Builder, node: ir.Node, sharding: NodeSharding, rank: int, local: LocalNode
) -> None:
    op, result = op_of(node), sharding.outputs[0]
    assert result is not None

    def part(size: int, shard: Shard = result) -> int:
        start, end = (shard.partition.ranges or ())[rank]
        return int(size) // shard.partition.length[0] * (end - start)

    if op == "Slice" and sliced_axes(traced, node) == [result.axis]:
        start = slice_start(traced, node)
        end = start + traced.shape(node.outputs[0])[result.axis, 0]
        local.inputs[1:] = [build.vector(part(start)), build.vector(part(end)), build.vector(result.axis)]
    elif op == "Split" and axis_attribute(traced, node, 0) == result.axis:
        sizes = [part(traced.shape(value)[result.axis, 0]) for value in node.outputs]
        if "split" in local.attributes:
            local.attributes["split"] = ir.AttrInt64s("split", sizes)
        elif input_at(node, 1) is not None or "num_outputs" in local.attributes:
            local.attributes.pop("num_outputs", None)
            local.inputs[1:] = [build.constant(sizes)]
    elif op in ("Attention", "RotaryEmbedding") and result.axis == (1 if traced.rank(node.outputs[0]) == 4 else 2):
        for name, index in (("num_heads", 0), ("q_num_heads", 0), ("kv_num_heads", 1)):
            if name in local.attributes and (shard := sharding.inputs[index]):
                local.attributes[name] = ir.AttrInt64(name, part(local.attributes[name].as_int(), shard))


def spell_out_causal_mask(traced: TracedModel, build: Builder, node: ir.Node, rows: ir.Value, local: LocalNode) -> None:
    """Replaces `is_causal` by a mask: it counts queries from 0, which holds only on the first rank."""
    keys = build.dims(local.at(1), -2, -1)
    if input_at(node, 4) is not None:
        past = build.dims(local.at(4), -2, -1)
        keys, rows = build.op("Add", keys, past), build.op("Add", rows, past)
    seen = build.op("LessOrEqual", build.count_to(keys), build.op("Reshape", rows, build.vector(-1, 1)))
    if (mask := input_at(node, 3)) is None:
        local.inputs[3:4] = [seen]
    elif traced.is_bool(mask):
        local.inputs[3] = build.op("And", local.at(3), seen)
    else:
        local.inputs[3] = build.op("Where", seen, local.at(3), build.number_like(-np.inf, local.at(3)))
    local.attributes["is_causal"] = ir.AttrInt64("is_causal", 0)


def fused_attention(
    build: Builder, slicer: TokenSlicer, fusion: Fusion, operands: list[LocalTensor], scalars: list[ir.Value]
) -> ir.Value:
    """Emits TensorRT's fused node for the layer."""
    q, k, v = (piece.value for piece in operands)
    if fusion.scale != 1:
        q = build.op("Mul", q, build.number_like(fusion.scale, q))
    for (op, _), scalar in zip(fusion.scalings, scalars, strict=True):
        q = build.op(op, q, build.op("CastLike", scalar, q))
    if fusion.k_shuffle:
        k = build.op("Transpose", k, perm=list(fusion.k_shuffle))

    def attend(*inputs: ir.Value) -> ir.Value:
        attributes = {"is_causal": int(fusion.is_causal), "scale": 1.0, "TRT_decomposable": 0}
        return build.op("Attention", *inputs, **attributes, nb_rank=build.group.nb_rank)

    keys = operands[1].extent
    if fusion.is_causal or not slicer.is_padded(keys):  # padding comes last, where a causal query does not look
        return attend(q, k, v)

    def widened(x: ir.Value, fill: ir.Value) -> ir.Value:
        channels = build.op("Expand", fill, build.vector(build.dims(x, 0, 3), MASK_CHANNELS))
        return build.op("Concat", x, channels, axis=3)

    is_token = build.op("Reshape", build.op("Less", slicer.slots(keys), build.vector(keys.whole)), build.vector(-1, 1))
    bias = build.op("Where", is_token, build.number_like(0, k), build.number_like(_HIDDEN_SCORE, k))
    wide = attend(widened(q, build.number_like(1, q)), widened(k, bias), widened(v, build.number_like(0, v)))
    return build.slice(wide, 3, 0, -MASK_CHANNELS)


def whole_shape(traced: TracedModel, build: Builder, node: ir.Node, piece: LocalTensor) -> ir.Value:
    """What a Shape node gives for the whole tensor. So positions, masks and scales come out as in the original."""
    rank = traced.rank(operand(node, 0))
    shape = build.rescaled(
        build.op("Shape", piece.value), rank, piece.shard.axis, piece.extent.local, piece.extent.whole
    )
    start, end = node.attributes.get_int("start", 0), node.attributes.get_int("end", END)
    return shape if (start, end) == (0, END) else build.slice(shape, 0, start, end)
