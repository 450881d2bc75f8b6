import numpy as np
import onnx
import pytest
from onnx import TensorProto

from tests.onnx import graphs
from tests.onnx.graphs import WIDTH, Net, feeds_for, saved
from tokenloom.core.errors import ConfigError, ModelError
from tokenloom.onnx import VerificationError, shard, verify


def collective(net, x, operation, axis):
    """As Polygraphy writes it: between Transposes, with no padding."""
    order = list(range(4 if axis > 1 else 3))
    order[0], order[axis] = axis, 0
    reduce_op = "none" if operation == "all_gather" else "max"
    moved = net.DistCollective(
        net.Transpose(x, perm=order), collective_operation=operation, reduce_op=reduce_op, nb_rank=2
    )
    return net.Transpose(moved, perm=order)


def cut_at_the_inputs(model, gather_kv=True):
    """Shards a graph in Polygraphy's way, which leaves the nodes unsorted and renames the output."""
    net = Net()
    net.nodes = list(model.graph.node)
    [softmax] = [index for index, node in enumerate(net.nodes) if node.op_type == "Softmax"]
    scores, mix = [node for node in net.nodes[softmax - 2 :] if node.op_type == "MatMul"][:2]
    originals = list(net.nodes)
    local = collective(net, "x", "reduce_scatter", 1)
    for node in originals:
        node.input[:] = [local if name == "x" else name for name in node.input]
    if gather_kv:
        scores.input[1] = collective(net, scores.input[1], "all_gather", 3)
        mix.input[1] = collective(net, mix.input[1], "all_gather", 2)
    model.graph.output[0].name = collective(net, model.graph.output[0].name, "all_gather", 1)
    model.graph.node.extend(net.nodes[len(originals) :])
    return model


def verify_cut_at_the_inputs(build, folder, **options):
    onnx.save(cut_at_the_inputs(build(), **options), folder / "out.onnx")
    return verify(saved(build(), folder), folder / "out.onnx")


def edit(path, change):
    model = onnx.load(path)
    change(model.graph)
    onnx.save(model, path)


def test_verification_tries_two_batches_and_a_length_that_does_not_divide(tmp_path):
    runs = shard(saved(graphs.plain(), tmp_path), tmp_path / "out.onnx", 4).verification.input_shapes
    assert [run["x"] for run in runs] == [(2, 8, WIDTH), (3, 12, WIDTH), (2, 9, WIDTH)]


def test_given_inputs_are_also_tried_at_other_sizes(tmp_path):
    model = graphs.plain()
    np.savez(tmp_path / "in.npz", x=feeds_for(model, batch=1, tokens=6)["x"].astype(np.float64))
    report = shard(saved(model, tmp_path), tmp_path / "out.onnx", 2, inputs=tmp_path / "in.npz")
    assert [run["x"][:2] for run in report.verification.input_shapes] == [(1, 6), (2, 8), (1, 7)]


def test_a_right_graph_in_polygraphys_form_passes_with_a_note_that_it_cannot_pad(tmp_path):
    verification = verify_cut_at_the_inputs(graphs.plain, tmp_path)
    assert len(verification.input_shapes) == 2
    assert "cannot cut 9 rows for 2 ranks" in verification.notes[-1]


def test_keys_that_are_not_gathered_fail_at_the_scores(tmp_path):
    scores = [node for node in graphs.plain().graph.node if node.op_type == "MatMul"][3]
    with pytest.raises(VerificationError, match=f"first tensor that differs is '{scores.output[0]}'"):
        verify_cut_at_the_inputs(graphs.plain, tmp_path, gather_kv=False)


def test_given_inputs_that_are_all_zeros_do_not_hide_a_fault(tmp_path):
    onnx.save(cut_at_the_inputs(graphs.plain(), gather_kv=False), tmp_path / "out.onnx")
    with pytest.raises(VerificationError, match="differs"):
        verify(saved(graphs.plain(), tmp_path), tmp_path / "out.onnx", inputs={"x": np.zeros((2, 8, WIDTH))})


def test_positions_that_restart_on_each_rank_fail_at_their_table(tmp_path):
    def with_positions():
        net = Net()
        x = net.input()
        return net.model(net.attention(net.Add(x, net.Gather(net.weight(64, WIDTH), net.Range(0, net.length(x), 1)))))

    with pytest.raises(VerificationError, match="first tensor that differs is 'gather3'"):
        verify_cut_at_the_inputs(with_positions, tmp_path)


def test_a_wrong_weight_on_one_rank_is_named(tmp_path):
    original = saved(graphs.block(), tmp_path)
    report = shard(original, tmp_path / "out.onnx", 2, parallelism="TP")

    def nudge_the_bias_of_v(graph):
        [bias] = [tensor for tensor in graph.initializer if tensor.name.startswith("w7/")]
        bias.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(bias) + 0.002, bias.name))

    edit(report.files[1], nudge_the_bias_of_v)
    with pytest.raises(VerificationError, match="first tensor that differs is 'add9'") as failure:
        verify(original, tmp_path / "out.onnx")
    assert "rounding" not in str(failure.value)


@pytest.mark.parametrize("given", [False, True])
def test_a_fault_that_shows_only_with_padding_is_found(given, tmp_path):
    model = graphs.padding_mask()
    original = saved(model, tmp_path)
    shard(original, tmp_path / "out.onnx", 2)

    def ignore_the_mask(graph):
        [where] = [node for node in graph.node if node.name.startswith("n_where")]
        where.input[2] = where.input[1]

    edit(tmp_path / "out.onnx", ignore_the_mask)
    unpadded = feeds_for(model) | {"mask": np.ones((2, 11), bool)}
    with pytest.raises(VerificationError, match="differs is 'where"):
        verify(original, tmp_path / "out.onnx", inputs=unpadded if given else None)


@pytest.mark.parametrize("factor", [1e-6, 1e3])
def test_a_fault_is_found_in_outputs_of_any_size(factor, tmp_path):
    def scaled():
        net = Net()
        return net.model(net.Mul(net.attention(net.input()), factor))

    assert shard(saved(scaled(), tmp_path), tmp_path / "tp.onnx", 2, parallelism="TP").verification
    with pytest.raises(VerificationError, match="differs"):
        verify_cut_at_the_inputs(scaled, tmp_path, gather_kv=False)


def test_a_graph_that_was_left_unsharded_fails(tmp_path):
    original = saved(graphs.plain(), tmp_path)
    with pytest.raises(VerificationError, match="is not sharded"):
        verify(original, original)


def test_an_output_that_fails_is_not_kept_and_the_old_one_stays(tmp_path):
    output = tmp_path / "out_tp2_rank0.onnx"
    output.write_text("before")
    with pytest.raises(VerificationError, match="differs"):  # sums in another order round differently
        shard(saved(graphs.block(), tmp_path), tmp_path / "out.onnx", 2, parallelism="TP", tolerance=0)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["model.onnx", output.name]
    assert output.read_text() == "before"


def test_a_length_that_only_a_constant_shows_is_found(tmp_path):
    net = Net()
    model = net.model(net.attention(net.Reshape(net.input(), [0, 13, WIDTH])))
    runs = shard(saved(model, tmp_path), tmp_path / "out.onnx", 2).verification.input_shapes
    assert [run["x"] for run in runs] == [(2, 13, WIDTH), (3, 13, WIDTH)]


def test_a_strided_front_end_gets_inputs_that_give_every_rank_tokens_at_two_lengths(tmp_path):
    net = Net()
    frames = net.Conv(net.input(shape=("batch", 1, "samples")), net.weight(WIDTH, 1, 200) / 4, strides=[200])
    model = net.model(net.attention(net.Transpose(frames, perm=[0, 2, 1])))
    report = shard(saved(model, tmp_path), tmp_path / "out.onnx", 4)
    assert {run["x"][2] // 200 for run in report.verification.input_shapes} == {8, 4}
    assert report.flop_shares == (0.25,) * 4


def test_tokens_on_an_unnamed_leading_axis_are_not_kept_as_few_as_a_batch(tmp_path):
    net = Net()
    model = net.model(net.attention(net.Transpose(net.input(shape=("s0", "s1", WIDTH)), perm=[1, 0, 2])))
    assert shard(saved(model, tmp_path), tmp_path / "out.onnx", 4).flop_shares == (0.25,) * 4


def test_a_difference_as_small_as_the_originals_own_rounding_still_fails_and_says_so(tmp_path):
    with pytest.raises(
        VerificationError, match=r"may be rounding: the original itself moves by \S+e-0[67] .*tolerance"
    ):
        shard(saved(graphs.block(), tmp_path), tmp_path / "out.onnx", 2, parallelism="TP", tolerance=0)


def test_an_op_that_onnx_runtime_lacks_is_named(tmp_path):
    net = Net()
    model = net.model(net.attention(net.SomePlugin(net.input())))
    with pytest.raises(ModelError, match=r"cannot load the original model.*SomePlugin"):
        shard(saved(model, tmp_path), tmp_path / "out.onnx", 2)


def test_inputs_that_cannot_be_invented_are_asked_for(tmp_path):
    net = Net()
    x, shape = net.input(shape=(320,)), net.input("shape", (3,), TensorProto.INT64)
    original = saved(net.model(net.attention(net.Reshape(x, shape))), tmp_path)
    with pytest.raises(ModelError, match=r"--inputs FILE.npz\): Reshape 'n_reshape0': "):
        shard(original, tmp_path / "out.onnx", 2)
    inputs = {"x": np.linspace(-1, 1, 320), "shape": np.array([2, 5, WIDTH])}
    assert shard(original, tmp_path / "out.onnx", 2, inputs=inputs).attention_sharded == 1


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({"x": np.zeros((2, 8, WIDTH))}, r"lack \['mask'\]"),
        ({"x": np.zeros((2, 8, 31)), "mask": np.ones((2, 8))}, r"'x' has the shape \[2, 8, 31\]"),
        ({"x": np.zeros((2, 8, WIDTH)), "mask": np.full((2, 8), 0.5)}, "'mask' holds float64 values"),
    ],
)
def test_wrong_inputs_are_named(inputs, cause, tmp_path):
    with pytest.raises(ConfigError, match=cause):
        shard(saved(graphs.padding_mask(), tmp_path), tmp_path / "out.onnx", 2, inputs=inputs)
