import numpy as np
import onnx
import pytest
from onnx import TensorProto

from tests.onnx import graphs
from tests.onnx.checks import (
    assert_matches,
    assert_well_formed,
    attributes_of,
    measured_flop_shares,
    nodes_of,
    reference,
)
from tests.onnx.graphs import WIDTH, Net, feeds_for, saved
from tokenloom.core.errors import ConfigError
from tokenloom.onnx import ShardingError, shard
from tokenloom.onnx.runtime.sharded_model import ShardedModel


def sharded(model, folder, nb_rank=2, **options):
    original = saved(model, folder)
    return original, shard(original, folder / "out.onnx", nb_rank, **options)


@pytest.mark.parametrize("nb_rank", [pytest.param(2, marks=pytest.mark.opt_in), 3, 4])
@pytest.mark.parametrize("parallelism", ["CP", "TP"])
@pytest.mark.parametrize("build", graphs.WITH_ATTENTION)
def test_every_attention_layer_is_sharded_and_right_at_lengths_never_tried(build, parallelism, nb_rank, tmp_path):
    model = build()
    original, report = sharded(model, tmp_path, nb_rank, parallelism=parallelism)
    layers = sum(node.op_type in ("Softmax", "Attention") for node in model.graph.node)
    assert report.attention_found == report.attention_sharded == layers
    if nb_rank != 3:  # where one rank has 2 of the 4 heads
        assert max(report.flop_shares) <= 1.5 / nb_rank
    for file in report.files:
        assert_well_formed(original, file)
    for sizes in ({"batch": 1, "tokens": 1, "words": 3}, {"batch": 5, "tokens": 23, "words": 1}):
        assert_matches(original, report.files[0], feeds_for(model, **sizes))


@pytest.mark.parametrize("parallelism", ["CP", "TP"])
def test_the_reported_flops_are_those_that_the_ranks_do(parallelism, tmp_path):
    model = graphs.repeated_kv_heads()
    feeds = feeds_for(model)
    original, report = sharded(model, tmp_path, 4, parallelism=parallelism, inputs=feeds)
    assert report.flop_shares == pytest.approx(measured_flop_shares(original, report.files[0], feeds))


def test_integer_products_that_run_whole_count_in_the_reported_flops(tmp_path):
    net = Net()
    x, _, zero = net.DynamicQuantizeLinear(net.attention(net.input()), outputs=3)
    product = net.MatMulInteger(x, net.random.integers(3, size=(WIDTH, 144), dtype=np.uint8), zero)
    _, report = sharded(net.model(net.Cast(product, to=TensorProto.FLOAT)), tmp_path)
    # At 8 tokens, attention too costs as much as 4 * 32 + 2 * 8 = 144 columns.
    assert report.flop_shares == (0.75, 0.75)


def test_an_op_with_no_rule_gets_gathered_inputs_and_is_reported(tmp_path):
    _, report = sharded(graphs.positions_and_convolution(), tmp_path)
    [note] = report.notes
    assert "sharding stops at Conv 'n_conv" in note
    assert "no rule" in note


def test_cp_gathers_only_keys_values_and_the_output(tmp_path):
    _, report = sharded(graphs.block(), tmp_path)
    assert report.collectives == {"reduce_scatter": 1, "all_gather": 3}
    assert report.notes == ()


def test_cp_gathers_kv_heads_before_they_are_repeated(tmp_path):
    model = graphs.repeated_kv_heads()
    _, report = sharded(model, tmp_path)
    shapes = {}
    ShardedModel(report.files[0]).simulate(feeds_for(model), [lambda name, x: shapes.update({name: x.shape}), None])
    _, keys, values, _ = (shapes[node.output[0]] for node in nodes_of(report.files[0], "DistCollective"))
    assert np.prod(keys) == np.prod(values) == 12 * 2 * 2 * graphs.HEAD_WIDTH


def test_two_lengths_that_were_equal_in_every_sample_stay_apart(tmp_path):
    model = graphs.joined_streams()
    original, report = sharded(model, tmp_path, inputs=feeds_for(model, tokens=8, words=8))
    assert all(run["x"] == run["text"] for run in report.verification.input_shapes)
    assert_matches(original, report.files[0], feeds_for(model, tokens=13, words=4))


def test_tp_gives_each_rank_a_file_with_its_part_of_the_weights(tmp_path):
    original, report = sharded(graphs.block(), tmp_path, 4, parallelism="TP")
    assert [file.name for file in report.files] == [f"out_tp4_rank{rank}.onnx" for rank in range(4)]
    assert (report.collectives, report.mlps_sharded) == ({"all_reduce": 2}, 1)
    assert all(0.25 <= share < 0.27 for share in report.weight_shares)
    assert all(file.stat().st_size < 0.35 * original.stat().st_size for file in report.files)


def test_tp_cuts_quantised_weights_before_they_are_dequantised(tmp_path):
    _, report = sharded(graphs.quantised_weights(), tmp_path, 4, parallelism="TP")
    assert max(report.weight_shares) < 0.27


def test_a_long_run_of_float8_quantisation_is_carried_through(tmp_path):
    net = Net(opset=21)
    x = net.attention(net.input())
    zero = np.zeros((), onnx.helper.tensor_dtype_to_np_dtype(TensorProto.FLOAT8E4M3FN))
    for _ in range(100):  # so that some pair meets the end of a segment
        x = net.Neg(net.DequantizeLinear(net.QuantizeLinear(x, 0.05, zero), 0.05, zero))
    _, report = sharded(net.model(x), tmp_path)
    assert report.collectives == {"reduce_scatter": 1, "all_gather": 3}
    assert report.notes == ()


def test_tp_cuts_an_mlp_whose_channels_do_not_divide(tmp_path):
    model = graphs.only_mlp()
    original, report = sharded(model, tmp_path, 4, parallelism="TP")
    assert report.flop_shares == pytest.approx([13 / 50, 13 / 50, 12 / 50, 12 / 50])
    assert_matches(original, report.files[0], feeds_for(model))


def test_tp_cuts_a_large_vocabulary_that_does_not_divide(tmp_path):
    net = Net()
    model = net.model(net.linear(net.mlp(net.input()), columns=1001))
    original, report = sharded(model, tmp_path, 4, parallelism="TP")
    assert max(report.flop_shares) < 0.26
    assert_matches(original, report.files[0], feeds_for(model))


def test_tp_says_why_attention_with_too_few_heads_runs_whole(tmp_path):
    _, report = sharded(graphs.block(), tmp_path, 8, parallelism="TP")
    assert (report.attention_found, report.attention_sharded, report.mlps_sharded) == (1, 0, 1)
    assert "fewer heads (4) than there are ranks" in report.notes[0]


@pytest.mark.parametrize(
    ("build", "is_causal"),
    [
        (graphs.plain, 0),
        (graphs.opset_11_with_unknown_ranks, 0),
        (graphs.fixed_odd_length, 0),
        (graphs.scaled_cast_and_guarded, 0),
        (graphs.cross_attention, 0),
        (graphs.repeated_kv_heads, 0),
        (graphs.joined_streams, 0),
        (graphs.constant_causal_mask, 1),
        (graphs.causal_op_with_rotary, 1),
    ],
)
def test_fused_cp_writes_tensorrts_node_and_hides_the_padding_from_it(build, is_causal, tmp_path):
    model = build()
    original, report = sharded(model, tmp_path, 4, cp_type="fused")
    [node] = nodes_of(report.files[0], "Attention")
    assert attributes_of(node) == {"is_causal": is_causal, "scale": 1.0, "TRT_decomposable": 0, "nb_rank": 4}
    assert nodes_of(report.files[0], "Softmax") == []
    assert_well_formed(original, report.files[0])
    for tokens in (1, 21):
        assert_matches(original, report.files[0], feeds_for(model, tokens=tokens))


@pytest.mark.parametrize("build", [graphs.padding_mask, graphs.long_sliding_window, graphs.causal_op_with_cache])
def test_attention_that_the_fused_node_cannot_express_stays_native(build, tmp_path):
    model = build()
    original, report = sharded(model, tmp_path, cp_type="fused")
    assert "fused Attention" not in report.collectives
    assert "is not fused" in report.notes[0]
    assert_matches(original, report.files[0], feeds_for(model, tokens=21))


@pytest.mark.parametrize(
    ("dtype", "length", "said"),
    [
        (onnx.TensorProto.FLOAT16, 8, ["Blackwell"]),
        (onnx.TensorProto.FLOAT, 8, ["Blackwell", "is in float32"]),
        (onnx.TensorProto.BFLOAT16, "tokens", ["Blackwell", "from 8 to 16 channels"]),
    ],
)
def test_the_report_says_what_tensorrt_asks_of_the_fused_node(dtype, length, said, tmp_path):
    net = graphs.Net(dtype=dtype)
    _, report = sharded(net.model(net.attention(net.input(shape=("batch", length, 32)))), tmp_path, cp_type="fused")
    assert all(words in note for words, note in zip(said, report.notes, strict=True))


@pytest.mark.parametrize(("options", "groups"), [({}, []), ({"groups": [2, 3]}, [2, 3]), ({"group_size": 2}, [0, 1])])
def test_group_size_is_always_the_length_of_groups(options, groups, tmp_path):
    _, report = sharded(graphs.plain(), tmp_path, **options)
    written = [attributes_of(node) for node in nodes_of(report.files[0], "DistCollective")]
    assert {(node["group_size"], *node["groups"]) for node in written} == {(len(groups), *groups)}


@pytest.mark.parametrize("options", [{}, {"cp_type": "fused"}, {"parallelism": "TP"}])
@pytest.mark.parametrize("dtype", [TensorProto.FLOAT16, TensorProto.BFLOAT16])
def test_half_precision_models_keep_their_types(dtype, options, tmp_path):
    original, report = sharded(graphs.block(dtype=dtype), tmp_path, **options)
    assert report.verification.max_error < 1e-4
    assert_well_formed(original, report.files[0])


@pytest.mark.parametrize("reduce_op", ["min", "avg", "sum"])
def test_other_reduce_ops_cut_the_same_tokens(reduce_op, tmp_path):
    model = graphs.padding_mask()
    original, report = sharded(model, tmp_path, 3, reduce_op=reduce_op)
    feeds = feeds_for(model)
    assert ShardedModel(report.files[0]).feeds_of(1, feeds)["x"].any() == (reduce_op != "sum")
    assert_matches(original, report.files[0], feeds)


def test_the_group_is_written_through_to_every_collective(tmp_path):
    _, report = sharded(graphs.plain(), tmp_path, groups=[2, 3], group_size=2, root=0)
    scatter, *gathers = map(attributes_of, nodes_of(report.files[0], "DistCollective"))
    group = {"nb_rank": 2, "root": 0, "group_size": 2, "groups": [2, 3]}
    assert scatter == {"collective_operation": b"reduce_scatter", "reduce_op": b"max", **group}
    assert gathers == [{"collective_operation": b"all_gather", "reduce_op": b"none", **group}] * 3


def test_functions_unsorted_nodes_and_weights_listed_as_inputs_are_read(tmp_path):
    model = graphs.block()
    feeds = feeds_for(model)
    [expected] = reference(saved(model, tmp_path), feeds)
    body = [onnx.helper.make_node("Sigmoid", ["a"], ["b"])]
    model.functions.append(onnx.helper.make_function("local", "Sigmoid", ["a"], ["b"], body, model.opset_import))
    model.opset_import.append(onnx.helper.make_opsetid("local", 1))
    next(node for node in model.graph.node if node.op_type == "Sigmoid").domain = "local"
    model.graph.node.reverse()
    model.graph.input.extend(
        onnx.helper.make_tensor_value_info(w.name, w.data_type, w.dims) for w in model.graph.initializer
    )
    _, report = sharded(model, tmp_path, parallelism="TP")
    assert report.mlps_sharded == 1
    np.testing.assert_allclose(ShardedModel(report.files[0]).simulate(feeds)[1][0], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("parallelism", "remedy"), [("CP", "try --parallelism TP"), ("TP", "attention layer or an MLP")]
)
def test_sharding_nothing_is_an_error(parallelism, remedy, tmp_path):
    net = Net()
    classifier = net.model(net.MatMul(net.Softmax(net.linear(net.input())), net.weight(WIDTH, WIDTH)))
    with pytest.raises(ShardingError, match=f"Nothing was sharded.*{remedy}"):
        sharded(classifier, tmp_path, parallelism=parallelism)
    assert [file.name for file in tmp_path.iterdir()] == ["model.onnx"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"nb_rank": None}, "--nb-rank"),
        ({"nb_rank": 1}, "at least 2 ranks"),
        ({"groups": [0, 0]}, "2 different ranks"),
        ({"group_size": 4}, "group size"),
        ({"parallelism": "DP"}, "CP or TP"),
        ({"tolerance": float("nan")}, "tolerance"),
    ],
)
def test_options_that_cannot_work_are_refused(options, cause, tmp_path):
    with pytest.raises(ConfigError, match=cause):
        sharded(graphs.plain(), tmp_path, **options)
