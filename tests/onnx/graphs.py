"""Small graphs with random weights, each with one thing that a sharder can get wrong."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

WIDTH, HEAD_WIDTH = 32, 8
END = 2**63 - 1


class Net:
    """`net.MatMul(x, array)` appends a node and returns its output's name. Arrays and lists become initializers."""

    def __init__(self, opset=17, dtype=TensorProto.FLOAT):
        self.opset, self.dtype = opset, dtype
        self.nodes, self.inputs, self.initializers = [], [], []
        self.random = np.random.default_rng(0)

    def __getattr__(self, op):
        def append(*inputs, outputs=1, **attributes):
            names = [f"{op.lower()}{len(self.nodes)}" + (f"_{i}" if i else "") for i in range(outputs)]
            self.nodes.append(helper.make_node(op, list(map(self.name, inputs)), names, f"n_{names[0]}", **attributes))
            return names[0] if outputs == 1 else names

        return append

    def name(self, value):
        if isinstance(value, str):
            return value
        array = np.asarray(value)
        if array.dtype == np.float64:
            array = array.astype(helper.tensor_dtype_to_np_dtype(self.dtype))
        self.initializers.append(numpy_helper.from_array(array, f"w{len(self.initializers)}"))
        return self.initializers[-1].name

    def input(self, name="x", shape=("batch", "tokens", WIDTH), dtype=None):
        self.inputs.append(helper.make_tensor_value_info(name, dtype or self.dtype, shape))
        return name

    def weight(self, *shape):
        return self.random.standard_normal(shape) / np.sqrt(shape[0])

    def linear(self, x, rows=WIDTH, columns=WIDTH):
        return self.Add(self.MatMul(x, self.weight(rows, columns)), self.weight(columns))

    def split_heads(self, x, heads=4):
        return self.Transpose(self.Reshape(x, [0, 0, heads, HEAD_WIDTH]), perm=[0, 2, 1, 3])

    def heads(self, x, heads=4):
        return self.split_heads(self.linear(x, columns=heads * HEAD_WIDTH), heads)

    def merge_heads(self, x, heads=4):
        merged = self.Reshape(self.Transpose(x, perm=[0, 2, 1, 3]), [0, 0, heads * HEAD_WIDTH])
        return self.linear(merged, rows=heads * HEAD_WIDTH)

    def attend(self, q, k, v, on_scores=str, on_weights=str):
        scores = self.MatMul(q, self.Transpose(k, perm=[0, 1, 3, 2]))
        return self.MatMul(on_weights(self.Softmax(on_scores(scores), axis=3)), v)

    def attention(self, x, memory=None, heads=4, **hooks):
        q, k, v = self.heads(x, heads), self.heads(memory or x, heads), self.heads(memory or x, heads)
        return self.Add(x, self.merge_heads(self.attend(q, k, v, **hooks), heads))

    def mlp(self, x, channels=64):
        gate = self.linear(x, columns=channels)
        hidden = self.Mul(self.Mul(gate, self.Sigmoid(gate)), self.linear(x, columns=channels))
        return self.Add(x, self.linear(hidden, rows=channels))

    def length(self, x):
        return self.Gather(self.Shape(x), 1)

    def model(self, *outputs, ranks=None):
        infos = [
            helper.make_tensor_value_info(name, self.dtype, [None] * rank)
            for name, rank in zip(outputs, ranks or [3] * len(outputs), strict=True)
        ]
        graph = helper.make_graph(self.nodes, "test", self.inputs, infos, self.initializers)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=10)


def plain(**options):
    net = Net(**options)
    return net.model(net.attention(net.input()))


def block(**options):
    net = Net(**options)
    return net.model(net.mlp(net.attention(net.input())))


def only_mlp():
    net = Net()
    return net.model(net.mlp(net.input(), channels=50))


def six_heads():
    net = Net()
    return net.model(net.attention(net.input(), heads=6))


def opset_9():
    return block(opset=9)


def opset_11_with_unknown_ranks():
    """Where it does not know the rank, onnx's converter wraps an old Softmax in a Flatten and a Reshape."""
    net = Net(opset=11)
    x = net.input()
    return net.model(net.attention(net.Reshape(x, net.Shape(x))))


def fixed_odd_length():
    net = Net()
    return net.model(net.attention(net.input(shape=("batch", 7, WIDTH))))


def scaled_cast_and_guarded():
    net = Net()

    def guard(weights):
        return net.Cast(net.Where(net.IsNaN(weights), 0.0, weights), to=TensorProto.FLOAT)

    def scale(scores):
        return net.Cast(net.Div(scores, 3.0), to=TensorProto.FLOAT)

    return net.model(net.attention(net.input(), on_scores=scale, on_weights=guard))


def padding_mask():
    net = Net()
    x, mask = net.input(), net.input("mask", ("batch", "tokens"), TensorProto.BOOL)
    return net.model(net.attention(x, on_scores=lambda scores: net.Where(net.Unsqueeze(mask, [1, 2]), scores, -1e9)))


def constant_causal_mask():
    net = Net()
    x, mask = net.input(shape=("batch", 7, WIDTH)), np.triu(np.full((7, 7), -np.inf), 1)
    return net.model(net.attention(x, on_scores=lambda scores: net.Add(scores, mask)))


def long_sliding_window():
    """It looks causal at any length below 16."""
    net = Net()
    x = net.input()
    positions = net.Range(0, net.length(x), 1)
    distance = net.Sub(net.Unsqueeze(positions, [1]), positions)
    mask = net.Where(net.And(net.GreaterOrEqual(distance, 0), net.Less(distance, 16)), 0.0, -np.inf)
    return net.model(net.attention(x, on_scores=lambda scores: net.Add(scores, mask)))


def positions_and_convolution():
    net = Net()
    x = net.input()
    x = net.attention(net.Add(x, net.Gather(net.weight(64, WIDTH), net.Range(0, net.length(x), 1))))
    mixed = net.Conv(net.Transpose(x, perm=[0, 2, 1]), net.weight(WIDTH, 1, 3), group=WIDTH, pads=[1, 1])
    return net.model(net.attention(net.Transpose(mixed, perm=[0, 2, 1])))


def windows_then_mlp():
    """As Swin: attention within windows of 2 x 4 pixels, which no single axis holds once they are merged."""
    net = Net()
    rows = net.Reshape(net.input(shape=("batch", 16, WIDTH)), [-1, 2, 2, 2, 2 * WIDTH])
    windows = net.attention(net.Reshape(net.Transpose(rows, perm=[0, 2, 1, 3, 4]), [-1, 8, WIDTH]))
    merged = net.Transpose(net.Reshape(windows, [-1, 2, 2, 4, WIDTH]), perm=[0, 2, 1, 3, 4])
    return net.model(net.mlp(net.Reshape(merged, [-1, 16, WIDTH])))


def cross_attention():
    net = Net()
    return net.model(net.attention(net.input(), net.input("text", ("batch", "words", WIDTH))))


def conditioned():
    net = Net()
    x, condition = net.input(), net.input("condition", ("batch", WIDTH))
    return net.model(net.attention(net.Mul(x, net.Unsqueeze(net.linear(condition), [1]))))


def pooled():
    net = Net()
    tokens = net.attention(net.input())
    mean = net.Div(net.ReduceSum(tokens, [1], keepdims=0), net.Cast(net.length(tokens), to=TensorProto.FLOAT))
    return net.model(tokens, mean, net.Gather(tokens, -1, axis=1), ranks=[3, 2, 2])


def repeated_kv_heads():
    net = Net()
    x = net.input()

    def repeated():
        copies = net.Expand(net.Unsqueeze(net.heads(x, 2), [2]), [1, 1, 3, 1, 1])
        return net.Reshape(copies, [0, 6, -1, HEAD_WIDTH])

    return net.model(net.merge_heads(net.attend(net.heads(x, 6), repeated(), repeated()), 6))


def fused_qkv_gemm():
    """GPT-2's form: one Gemm over [batch * tokens] for Q, K and V, and one that takes the bias of the sum."""
    net = Net()
    x = net.input()
    qkv = net.Gemm(net.Reshape(x, [-1, WIDTH]), net.weight(3 * WIDTH, WIDTH), net.weight(3 * WIDTH), transB=1)
    qkv = net.Reshape(qkv, net.Concat(net.Shape(x, end=2), [3 * WIDTH], axis=0))
    mixed = net.attend(*map(net.split_heads, net.Split(qkv, [WIDTH] * 3, axis=2, outputs=3)))
    rows = net.Reshape(net.Transpose(mixed, perm=[0, 2, 1, 3]), [-1, WIDTH])
    rows = net.Gemm(rows, net.weight(WIDTH, WIDTH), net.weight(WIDTH))
    return net.model(net.Reshape(rows, net.Shape(x)), rows, ranks=[3, 2])


def packed_weight():
    """As torch's MultiheadAttention, which splits one weight at sizes that it reads from its input."""
    net = Net()
    x = net.input()
    weights = net.Split(net.weight(WIDTH, 3 * WIDTH), net.Tile(net.Shape(x, start=2), [3]), axis=1, outputs=3)
    return net.model(net.merge_heads(net.attend(*(net.split_heads(net.MatMul(x, weight)) for weight in weights))))


def heads_merged_with_batch():
    net = Net()
    x = net.input()
    shape = net.Concat([-1], net.Shape(x, start=1, end=2), [HEAD_WIDTH], axis=0)
    q, k, v = (net.Reshape(net.heads(x), shape) for _ in range(3))
    weights = net.Softmax(net.Einsum(q, k, equation="bid,bjd->bij"))
    mixed = net.Einsum(weights, v, equation="bij,bjd->bid")
    mixed = net.Reshape(mixed, net.Concat(net.Shape(x, end=1), [4, -1, HEAD_WIDTH], axis=0))
    return net.model(net.merge_heads(mixed), weights)


def joined_streams():
    net = Net()
    x, text = net.input(), net.input("text", ("batch", "words", WIDTH))
    q, k, v = (net.Concat(net.heads(text), net.heads(x), axis=2) for _ in range(3))
    image = net.Slice(net.attend(q, k, v), net.Shape(text, start=1, end=2), [END], [2])
    return net.model(net.mlp(net.merge_heads(image)))


def causal_op_with_rotary():
    net = Net(opset=23)
    x = net.input()
    positions = net.Expand(net.Range(0, net.length(x), 1), net.Shape(x, end=2))
    angles = np.outer(np.arange(64), [1, 0.3, 0.1, 0.03])
    q, k = (net.RotaryEmbedding(net.heads(x, n), np.cos(angles), np.sin(angles), positions) for n in (4, 2))
    return net.model(net.merge_heads(net.Attention(q, k, net.heads(x, 2), is_causal=1)))


def causal_op_with_mask_in_3d():
    net = Net(opset=23)
    x, bias = net.input(), net.input("bias", ("batch", 4, "tokens", "tokens"))
    k, v = (net.linear(x, columns=2 * HEAD_WIDTH) for _ in range(2))
    mixed = net.Attention(net.linear(x), k, v, bias, is_causal=1, q_num_heads=4, kv_num_heads=2, softcap=5.0)
    return net.model(net.linear(mixed))


def causal_op_with_cache():
    net = Net(opset=23)
    x = net.input()
    past = [net.input(name, ("batch", 2, "words", HEAD_WIDTH)) for name in ("past_k", "past_v")]
    mixed, *present = net.Attention(net.heads(x), net.heads(x, 2), net.heads(x, 2), "", *past, is_causal=1, outputs=3)
    return net.model(net.merge_heads(mixed), *present, ranks=[3, 4, 4])


def quantised_weights():
    net = Net(opset=21)

    def weight(rows, columns, scale_shape, **attributes):
        integers = net.random.integers(-100, 100, (rows, columns)).astype(np.int8)
        return net.DequantizeLinear(integers, net.random.uniform(1e-3, 4e-3, scale_shape), **attributes)

    hidden = net.Relu(net.MatMul(net.attention(net.input()), net.Transpose(weight(256, WIDTH, 256, axis=0))))
    return net.model(net.MatMul(hidden, weight(256, WIDTH, (8, WIDTH), axis=0, block_size=32)))


def branch_and_sequence():
    net = Net()
    tokens = net.attention(net.input())

    def branch(op):
        result = helper.make_tensor_value_info(op, TensorProto.FLOAT, None)
        return helper.make_graph([helper.make_node(op, [tokens], [op])], op, [], [result])

    chosen = net.If(net.Greater(net.length(tokens), 8), then_branch=branch("Neg"), else_branch=branch("Abs"))
    halves = net.SplitToSequence(chosen, [16, 16], axis=2)
    later = net.attention(chosen)
    return net.model(net.Concat(later, net.SequenceAt(halves, 1), axis=2))


def many_small_ops():
    net = Net(opset=18)
    x = net.attention(net.input())
    x = net.LayerNormalization(x, net.weight(WIDTH), net.weight(WIDTH))
    x = net.Slice(net.Pad(x, [0, 0, 1, 0, 0, 1]), [0, 1], [END, 17], [1, 2])
    x = net.Tile(net.LpNormalization(net.CumSum(x, 2)), [1, 1, 2])
    x = net.Sub(x, net.GatherElements(x, net.ArgMax(x, axis=2), axis=2))
    return net.model(net.CumSum(net.Mul(x, net.CastLike(2, x)), 1))


WITH_ATTENTION = [
    plain,
    block,
    six_heads,
    opset_9,
    fixed_odd_length,
    scaled_cast_and_guarded,
    padding_mask,
    constant_causal_mask,
    long_sliding_window,
    positions_and_convolution,
    windows_then_mlp,
    cross_attention,
    conditioned,
    pooled,
    repeated_kv_heads,
    fused_qkv_gemm,
    packed_weight,
    heads_merged_with_batch,
    joined_streams,
    causal_op_with_rotary,
    causal_op_with_mask_in_3d,
    causal_op_with_cache,
    quantised_weights,
    branch_and_sequence,
    many_small_ops,
]


def saved(model, folder, **options):
    path = folder / "model.onnx"
    onnx.save(model, path, **options)
    return path


def feeds_for(model, **sizes):
    random = np.random.default_rng(1)
    sizes = {"batch": 2, "tokens": 11, "words": 5} | sizes
    feeds = {}
    for info in model.graph.input:
        shape = [sizes.get(dim.dim_param, dim.dim_value) for dim in info.type.tensor_type.shape.dim]
        dtype = helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type)
        feeds[info.name] = random.random(shape) < 0.7 if dtype.kind == "b" else random.normal(size=shape).astype(dtype)
    return feeds
