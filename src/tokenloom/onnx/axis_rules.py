"""The table of rules. Each says which axes of an op's tensors are the same axis, as an einsum equation does."""

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from tokenloom.onnx.graphs import input_at, is_causal, op_of, operand, opset_of
from tokenloom.onnx.placement import BlockedError, Facts

Labels = Sequence[Hashable | None]  # one for each axis; the op needs an axis without a label whole


@dataclass(frozen=True)
class Axes:
    """Inputs and outputs beyond those listed are whole. The op sums over the label `summed`."""

    inputs: Sequence[Labels]
    outputs: Sequence[Labels]
    summed: Hashable | None = None


def axes_of(facts: Facts, node: ir.Node) -> Axes:
    if op_of(node) not in _RULES:
        raise BlockedError("there is no rule for this op")
    return _RULES[op_of(node)](facts, node)


def listed_axes(facts: Facts, node: ir.Node, index: int) -> list[int] | None:
    """The axes that the op names: an attribute in old opsets, the input at `index` in new ones."""
    value = input_at(node, index)
    axes = facts.steady_integers(value) if value is not None else node.attributes.get_ints("axes")
    return None if axes is None else [axis % _rank(facts, node) for axis in axes]


def sliced_axes(facts: Facts, node: ir.Node) -> list[int]:
    return listed_axes(facts, node, 3) or list(range(len(facts.integers(operand(node, 1)))))


def axis_attribute(facts: Facts, node: ir.Node, default: int) -> int:
    return node.attributes.get_int("axis", default) % _rank(facts, node)


def _rank(facts: Facts, node: ir.Node, index: int = 0) -> int:
    value = input_at(node, index)
    return 0 if value is None else facts.rank(value)


def _all_but(rank: int, needed_whole: Collection[int] = ()) -> list[Hashable | None]:
    """Labels count from the last axis, which is how broadcasting lines axes up."""
    return [None if axis in needed_whole else axis - rank for axis in range(rank)]


def _last(labels: Labels, count: int) -> Labels:
    return labels[len(labels) - count :]


def _pointwise(facts: Facts, node: ir.Node) -> Axes:
    labels = _all_but(facts.rank(node.outputs[0]))
    return Axes([_last(labels, _rank(facts, node, i)) for i in range(len(node.inputs))], [labels] * len(node.outputs))


def _along(facts: Facts, node: ir.Node, needed_whole: Collection[int]) -> Axes:
    """For an op that works along some axes of its first input, and keeps the others."""
    labels = _all_but(_rank(facts, node), needed_whole)
    return Axes([labels], [labels] * len(node.outputs))


def _first_input(facts: Facts, node: ir.Node) -> Axes:
    return Axes([_all_but(_rank(facts, node))], [_all_but(facts.rank(node.outputs[0]))])


def _softmax(facts: Facts, node: ir.Node) -> Axes:
    if opset_of(facts.model) < 13:
        return _along(facts, node, range(axis_attribute(facts, node, 1), _rank(facts, node)))
    return _along(facts, node, [axis_attribute(facts, node, -1)])


def _norm(facts: Facts, node: ir.Node) -> Axes:
    rank = _rank(facts, node)
    labels = _all_but(rank, range(axis_attribute(facts, node, -1), rank))
    return Axes([_last(labels, _rank(facts, node, i)) for i in range(len(node.inputs))], [labels] * len(node.outputs))


def _reduce(facts: Facts, node: ir.Node) -> Axes:
    rank = _rank(facts, node)
    is_arg = node.op_type.startswith("Arg")
    reduced = [axis_attribute(facts, node, 0)] if is_arg else listed_axes(facts, node, 1) or range(rank)
    labels = _all_but(rank, reduced)
    keeps = facts.rank(node.outputs[0]) == rank
    return Axes([labels], [labels if keeps else [label for label in labels if label is not None]])


def _transpose(facts: Facts, node: ir.Node) -> Axes:
    labels = range(_rank(facts, node))
    return Axes([labels], [node.attributes.get_ints("perm") or labels[::-1]])


def _concat(facts: Facts, node: ir.Node) -> Axes:
    labels = _all_but(_rank(facts, node), [axis_attribute(facts, node, 0)])
    return Axes([labels] * len(node.inputs), [labels])


def _slice(facts: Facts, node: ir.Node) -> Axes:
    axes = sliced_axes(facts, node)
    bounds = [value for value in (node.inputs[1], node.inputs[2], input_at(node, 4)) if value is not None]
    if all(value in facts.constants for value in bounds):  # x[:, 0:] leaves its axis alone
        starts, ends, *steps = map(facts.steady_integers, bounds)
        unit_steps = all(step == 1 for listed in steps for step in listed)
        axes = [
            a for a, start, end in zip(axes, starts, ends, strict=True) if start or end < 2**31 - 1 or not unit_steps
        ]
    return _along(facts, node, axes)


def _pad(facts: Facts, node: ir.Node) -> Axes:
    pads = facts.steady_integers(operand(node, 1))
    axes = listed_axes(facts, node, 3) or range(_rank(facts, node))
    return _along(facts, node, [axis for i, axis in enumerate(axes) if pads[i] or pads[i + len(axes)]])


def _tile(facts: Facts, node: ir.Node) -> Axes:
    repeats = facts.integers(operand(node, 1))
    return _along(facts, node, [axis for axis, counts in enumerate(repeats) if (counts != 1).any()])


def _cumsum(facts: Facts, node: ir.Node) -> Axes:
    return _along(facts, node, listed_axes(facts, node, 1) or ())


def _gather(facts: Facts, node: ir.Node) -> Axes:
    axis = axis_attribute(facts, node, 0)
    data, indices = _all_but(_rank(facts, node), [axis]), range(_rank(facts, node, 1))
    return Axes([data, indices], [[*data[:axis], *indices, *data[axis + 1 :]]])


def _gather_elements(facts: Facts, node: ir.Node) -> Axes:
    unequal = (facts.shape(operand(node, 0)) != facts.shape(operand(node, 1))).any(axis=1)  # nothing is broadcast
    labels = _all_but(len(unequal), [axis_attribute(facts, node, 0), *unequal.nonzero()[0]])
    return Axes([labels, labels], [labels])


def _quantize(facts: Facts, node: ir.Node) -> Axes:
    """The scale is one number, one for each index of an axis, or one for each block."""
    labels, scale_rank = _all_but(_rank(facts, node)), _rank(facts, node, 1)
    if node.attributes.get_int("block_size", 0):
        scale = labels
    else:
        scale = [labels[axis_attribute(facts, node, 1)]] if scale_rank == 1 and len(labels) > 1 else labels[:scale_rank]
    return Axes([labels, scale, scale], [labels])


def _matmul(facts: Facts, node: ir.Node) -> Axes:
    left, right = _rank(facts, node), _rank(facts, node, 1)
    if min(left, right) < 2:
        raise BlockedError("one side is a vector")
    batch = _all_but(max(left, right) - 2)
    inputs = [[*_last(batch, left - 2), "rows", "inner"], [*_last(batch, right - 2), "inner", "columns"]]
    return Axes(inputs, [[*batch, "rows", "columns"]], "inner")


def _gemm(facts: Facts, node: ir.Node) -> Axes:
    left = ["inner", "rows"] if node.attributes.get_int("transA", 0) else ["rows", "inner"]
    right = ["columns", "inner"] if node.attributes.get_int("transB", 0) else ["inner", "columns"]
    output = ["rows", "columns"]
    return Axes([left, right, _last(output, _rank(facts, node, 2))], [output], "inner")


def _einsum(facts: Facts, node: ir.Node) -> Axes:
    given, arrow, result = node.attributes.get_string("equation", "").replace(" ", "").partition("->")

    def labels(term: str, value: ir.Value) -> Labels:
        before, _, after = term.partition("...")
        if len(set(before + after)) < len(before + after):
            raise BlockedError("its equation takes a diagonal")
        return [*before, *_all_but(facts.rank(value) - len(before + after)), *after]

    if not arrow:
        raise BlockedError("its equation has no '->'")
    inputs = [labels(term, operand(node, index)) for index, term in enumerate(given.split(","))]
    return Axes(inputs, [labels(result, node.outputs[0])])


def _rotary(facts: Facts, node: ir.Node) -> Axes:
    x = ["batch", "heads", "tokens", None] if _rank(facts, node) == 4 else ["batch", "tokens", "heads"]
    if input_at(node, 3) is not None:
        return Axes([x, [], [], ["batch", "tokens"]], [x])
    return Axes([x, ["batch", "tokens", None], ["batch", "tokens", None]], [x])


def _attention(facts: Facts, node: ir.Node) -> Axes:
    attributes = node.attributes
    windowed = any(attributes.get_int(side, -1) >= 0 for side in ("left_window_size", "right_window_size"))
    # These take a query's position from its index, in ways that no mask is written for.
    queries = None if windowed or (is_causal(node) and input_at(node, 6) is not None) else "queries"
    scores, cache = ["batch", "heads", queries, None], ["batch", "heads", None, None]
    q, kv = scores, cache
    if _rank(facts, node) == 3:
        q, kv = (
            ["batch", queries, "heads"],
            ["batch", None, "heads" if attributes.get_int("kv_num_heads") != 1 else None],
        )
    return Axes([q, kv, kv, _last(scores, _rank(facts, node, 3)), cache, cache, ["batch"]], [q, cache, cache, scores])


POINTWISE = frozenset(
    """Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast Ceil Celu
    Clip Cos Cosh Div Dropout Elu Equal Erf Exp Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish Identity IsInf
    IsNaN LeakyRelu Less LessOrEqual Log Max Mean Min Mish Mod Mul Neg Not Or Pow PRelu Reciprocal Relu Round Selu
    Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Sum Swish Tan Tanh ThresholdedRelu Where Xor""".split()  # noqa: SIM905
)
_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")

_RULES: dict[str, Callable[[Facts, ir.Node], Axes]] = {
    **dict.fromkeys(POINTWISE, _pointwise),
    **dict.fromkeys([*(f"Reduce{kind}" for kind in _REDUCTIONS), "ArgMax", "ArgMin"], _reduce),
    **dict.fromkeys(["Softmax", "LogSoftmax"], _softmax),
    **dict.fromkeys(["LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"], _norm),
    **dict.fromkeys(["QuantizeLinear", "DequantizeLinear"], _quantize),
    **dict.fromkeys(["CastLike", "Expand"], _first_input),
    "LpNormalization": lambda facts, node: _along(facts, node, [axis_attribute(facts, node, -1)]),
    "Split": lambda facts, node: _along(facts, node, [axis_attribute(facts, node, 0)]),
    "Trilu": lambda facts, node: _along(facts, node, [_rank(facts, node) - 2, _rank(facts, node) - 1]),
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
