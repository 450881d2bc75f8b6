"""The sharding rules. Each says which axes of an op's tensors are the same axis, as an einsum equation does."""

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from tokenloom.onnx.analysis.placement import CannotShardError, TracedModel
from tokenloom.onnx.formats.graphs import input_at, is_causal, op_of, operand, opset_of

Labels = Sequence[Hashable | None]  # one for each axis; the op needs an axis without a label whole


@dataclass(frozen=True)
class Axes:
    """The labels of an op's axes. Tensors beyond those listed are whole. The op sums over the label `summed`."""

    inputs: Sequence[Labels]
    outputs: Sequence[Labels]
    summed: Hashable | None = None


def axes_of(traced: TracedModel, node: ir.Node) -> Axes:
    """The labels that the op's rule gives this node."""
    if op_of(node) not in _RULES:
        raise CannotShardError("there is no rule for this op")
    return _RULES[op_of(node)](traced, node)


def listed_axes(traced: TracedModel, node: ir.Node, index: int) -> list[int] | None:
    """The axes that the op names: an attribute in old opsets, the input at `index` in new ones."""
    value = input_at(node, index)
    axes = traced.static_integers(value) if value is not None else node.attributes.get_ints("axes")
    return None if axes is None else [axis % _rank(traced, node) for axis in axes]


def sliced_axes(traced: TracedModel, node: ir.Node) -> list[int]:
    return listed_axes(traced, node, 3) or list(range(len(traced.integers(operand(node, 1)))))


def axis_attribute(traced: TracedModel, node: ir.Node, default: int) -> int:
    return node.attributes.get_int("axis", default) % _rank(traced, node)


def _rank(traced: TracedModel, node: ir.Node, index: int = 0) -> int:
    value = input_at(node, index)
    return 0 if value is None else traced.rank(value)


def _all_but(rank: int, needed_whole: Collection[int] = ()) -> list[Hashable | None]:
    """A label for each axis but those needed whole. They count from the last axis, as broadcasting does."""
    return [None if axis in needed_whole else axis - rank for axis in range(rank)]


def _last(labels: Labels, count: int) -> Labels:
    return labels[len(labels) - count :]


def _pointwise(traced: TracedModel, node: ir.Node) -> Axes:
    labels = _all_but(traced.rank(node.outputs[0]))
    return Axes([_last(labels, _rank(traced, node, i)) for i in range(len(node.inputs))], [labels] * len(node.outputs))


def _along(traced: TracedModel, node: ir.Node, needed_whole: Collection[int]) -> Axes:
    """For an op that works along some axes of its first input, and keeps the others."""
    labels = _all_but(_rank(traced, node), needed_whole)
    return Axes([labels], [labels] * len(node.outputs))


def _first_input(traced: TracedModel, node: ir.Node) -> Axes:
    return Axes([_all_but(_rank(traced, node))], [_all_but(traced.rank(node.outputs[0]))])


def _softmax(traced: TracedModel, node: ir.Node) -> Axes:
    if opset_of(traced.model) < 13:
        return _along(traced, node, range(axis_attribute(traced, node, 1), _rank(traced, node)))
    return _along(traced, node, [axis_attribute(traced, node, -1)])


def _norm(traced: TracedModel, node: ir.Node) -> Axes:
    rank = _rank(traced, node)
    labels = _all_but(rank, range(axis_attribute(traced, node, -1), rank))
    return Axes([_last(labels, _rank(traced, node, i)) for i in range(len(node.inputs))], [labels] * len(node.outputs))


def _reduce(traced: TracedModel, node: ir.Node) -> Axes:
    rank = _rank(traced, node)
    is_arg = node.op_type.startswith("Arg")
    reduced = [axis_attribute(traced, node, 0)] if is_arg else listed_axes(traced, node, 1) or range(rank)
    labels = _all_but(rank, reduced)
    keeps = traced.rank(node.outputs[0]) == rank
    return Axes([labels], [labels if keeps else [label for label in labels if label is not None]])


def _transpose(traced: TracedModel, node: ir.Node) -> Axes:
    labels = range(_rank(traced, node))
    return Axes([labels], [node.attributes.get_ints("perm") or labels[::-1]])


def _concat(traced: TracedModel, node: ir.Node) -> Axes:
    labels = _all_but(_rank(traced, node), [axis_attribute(traced, node, 0)])
    return Axes([labels] * len(node.inputs), [labels])


def _slice(traced: TracedModel, node: ir.Node) -> Axes:
    axes = sliced_axes(traced, node)
    bounds = [value for value in (node.inputs[1], node.inputs[2], input_at(node, 4)) if value is not None]
    if all(value in traced.constants for value in bounds):  # x[:, 0:] leaves its axis alone
        starts, ends, *steps = map(traced.static_integers, bounds)
        unit_steps = all(step == 1 for listed in steps for step in listed)
        axes = [
            a for a, start, end in zip(axes, starts, ends, strict=True) if start or end < 2**31 - 1 or not unit_steps
        ]
    return _along(traced, node, axes)


def _pad(traced: TracedModel, node: ir.Node) -> Axes:
    pads = traced.static_integers(operand(node, 1))
    axes = listed_axes(traced, node, 3) or range(_rank(traced, node))
    return _along(traced, node, [axis for i, axis in enumerate(axes) if pads[i] or pads[i + len(axes)]])


def _tile(traced: TracedModel, node: ir.Node) -> Axes:
    repeats = traced.integers(operand(node, 1))
    return _along(traced, node, [axis for axis, counts in enumerate(repeats) if (counts != 1).any()])


def _cumsum(traced: TracedModel, node: ir.Node) -> Axes:
    return _along(traced, node, listed_axes(traced, node, 1) or ())


def _gather(traced: TracedModel, node: ir.Node) -> Axes:
    axis = axis_attribute(traced, node, 0)
    data, indices = _all_but(_rank(traced, node), [axis]), range(_rank(traced, node, 1))
    return Axes([data, indices], [[*data[:axis], *indices, *data[axis + 1 :]]])


def _gather_elements(traced: TracedModel, node: ir.Node) -> Axes:
    unequal = (traced.shape(operand(node, 0)) != traced.shape(operand(node, 1))).any(axis=1)  # nothing is broadcast
    labels = _all_but(len(unequal), [axis_attribute(traced, node, 0), *unequal.nonzero()[0]])
    return Axes([labels, labels], [labels])


def _quantize(traced: TracedModel, node: ir.Node) -> Axes:
    """The scale is one number, one for each index of an axis, or one for each block."""
    labels, scale_rank = _all_but(_rank(traced, node)), _rank(traced, node, 1)
    if node.attributes.get_int("block_size", 0):
        scale = labels
    else:
        scale = (
            [labels[axis_attribute(traced, node, 1)]] if scale_rank == 1 and len(labels) > 1 else labels[:scale_rank]
        )
    return Axes([labels, scale, scale], [labels])


def _matmul(traced: TracedModel, node: ir.Node) -> Axes:
    left, right = _rank(traced, node), _rank(traced, node, 1)
    if min(left, right) < 2:
        raise CannotShardError("one side is a vector")
    batch = _all_but(max(left, right) - 2)
    inputs = [[*_last(batch, left - 2), "rows", "inner"], [*_last(batch, right - 2), "inner", "columns"]]
    return Axes(inputs, [[*batch, "rows", "columns"]], "inner")


def _gemm(traced: TracedModel, node: ir.Node) -> Axes:
    left = ["inner", "rows"] if node.attributes.get_int("transA", 0) else ["rows", "inner"]
    right = ["columns", "inner"] if node.attributes.get_int("transB", 0) else ["inner", "columns"]
    output = ["rows", "columns"]
    return Axes([left, right, _last(output, _rank(traced, node, 2))], [output], "inner")


def _einsum(traced: TracedModel, node: ir.Node) -> Axes:
    given, arrow, result = node.attributes.get_string("equation", "").replace(" ", "").partition("->")

    def labels(term: str, value: ir.Value) -> Labels:
        before, _, after = term.partition("...")
        if len(set(before + after)) < len(before + after):
            raise CannotShardError("its equation takes a diagonal")
        return [*before, *_all_but(traced.rank(value) - len(before + after)), *after]

    if not arrow:
        raise CannotShardError("its equation has no '->'")
    inputs = [labels(term, operand(node, index)) for index, term in enumerate(given.split(","))]
    return Axes(inputs, [labels(result, node.outputs[0])])


def _rotary(traced: TracedModel, node: ir.Node) -> Axes:
    x = ["batch", "heads", "tokens", None] if _rank(traced, node) == 4 else ["batch", "tokens", "heads"]
    if input_at(node, 3) is not None:
        return Axes([x, [], [], ["batch", "tokens"]], [x])
    return Axes([x, ["batch", "tokens", None], ["batch", "tokens", None]], [x])


def _attention(traced: TracedModel, node: ir.Node) -> Axes:
    attributes = node.attributes
    windowed = any(attributes.get_int(side, -1) >= 0 for side in ("left_window_size", "right_window_size"))
    # These take a query's position from its index, in ways that no mask is written for.
    queries = None if windowed or (is_causal(node) and input_at(node, 6) is not None) else "queries"
    scores, cache = ["batch", "heads", queries, None], ["batch", "heads", None, None]
    q, kv = scores, cache
    if _rank(traced, node) == 3:
        q, kv = (
            ["batch", queries, "heads"],
            ["batch", None, "heads" if attributes.get_int("kv_num_heads") != 1 else None],
        )
    return Axes([q, kv, kv, _last(scores, _rank(traced, node, 3)), cache, cache, ["batch"]], [q, cache, cache, scores])


POINTWISE = frozenset(
    """Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast Ceil Celu
    Clip Cos Cosh Div Dropout Elu Equal Erf Exp Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish Identity IsInf
    IsNaN LeakyRelu Less LessOrEqual Log Max Mean Min Mish Mod Mul Neg Not Or Pow PRelu Reciprocal Relu Round Selu
    Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Sum Swish Tan Tanh ThresholdedRelu Where Xor""".split()  # noqa: SIM905
)
_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")

_RULES: dict[str, Callable[[TracedModel, ir.Node], Axes]] = {
    **dict.fromkeys(POINTWISE, _pointwise),
    **dict.fromkeys([*(f"Reduce{kind}" for kind in _REDUCTIONS), "ArgMax", "ArgMin"], _reduce),
    **dict.fromkeys(["Softmax", "LogSoftmax"], _softmax),
    **dict.fromkeys(["LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"], _norm),
    **dict.fromkeys(["QuantizeLinear", "DequantizeLinear"], _quantize),
    **dict.fromkeys(["CastLike", "Expand"], _first_input),
    "LpNormalization": lambda traced, node: _along(traced, node, [axis_attribute(traced, node, -1)]),
    "Split": lambda traced, node: _along(traced, node, [axis_attribute(traced, node, 0)]),
    "Trilu": lambda traced, node: _along(traced, node, [_rank(traced, node) - 2, _rank(traced, node) - 1]),
    "Attention": _attention,
    "Concat": _concat,
    "CumSum": _cumsum,
    "Einsum": _einsum,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "Gemm": _gemm,
    "MatMul": _matmul,
    "Pad": _pad,
    "RotaryEmbedding": _rotary,
    "Slice": _slice,
    "Tile": _tile,
    "Transpose": _transpose,
}
