import json

import pytest

from tests.onnx import graphs
from tests.onnx.checks import assert_matches, assert_well_formed, attributes_of, nodes_of
from tests.onnx.graphs import feeds_for, saved
from tokenloom.core.errors import ConfigError
from tokenloom.onnx import ShardingError, VerificationError, hints, shard


def tensor(name, axis, rank=3):
    return {"name": name, "seq_len_idx": axis, "rank": rank, "polygraphy_class": "ShardTensor"}


def fused(**fields):
    shuffles = {"q_shuffle": None, "k_shuffle": [0, 1, 3, 2], "v_shuffle": None}
    return {"is_causal": False, **shuffles, "nb_rank": 2, "polygraphy_class": "FusedAttention"} | fields


def polygraphy_hints(model, layer=(), collective=(), **fields):
    """What Polygraphy writes for the first attention layer of a graph."""
    producers = {node.output[0]: node for node in model.graph.node}
    softmax = next(node for node in model.graph.node if node.op_type == "Softmax")
    q = {"q": producers[softmax.input[0]].input[0], "gather_kv": True, "gather_q": False, "replace": None}
    group = {"group_size": 0, "root": -1, "nb_rank": 2, "reduce_op": "max", "groups": []}
    return {
        "parallelism": "CP",
        "attention_layers": [q | {"polygraphy_class": "AttentionLayerHint"} | dict(layer)],
        "dist_collectives": group | {"polygraphy_class": "DistCollective"} | dict(collective),
        "inputs": [tensor("x", 1)],
        "outputs": [tensor(model.graph.output[0].name, 1)],
        "k_seq_len_idx": 3,
        "v_seq_len_idx": 2,
        "kv_rank": 4,
        "polygraphy_class": "ShardHints",
    } | fields


def obey(model, fields, folder, nb_rank=None, encoding="utf-8"):
    (folder / "hints.json").write_text(json.dumps(fields, indent=4), encoding=encoding, newline="\r\n")
    return shard(saved(model, folder), folder / "out.onnx", nb_rank, hints=folder / "hints.json")


@pytest.mark.parametrize("cp_type", ["native", "fused"])
def test_hints_are_written_in_polygraphys_format(cp_type, tmp_path):
    model = graphs.plain()
    hints(saved(model, tmp_path), tmp_path / "hints.json", cp_type=cp_type)
    layer = {"gather_kv": False, "replace": fused()} if cp_type == "fused" else {}
    assert json.loads((tmp_path / "hints.json").read_text()) == polygraphy_hints(model, layer)


def test_hints_cut_after_positions_and_leave_conditioning_whole(tmp_path):
    hints(saved(graphs.conditioned(), tmp_path), tmp_path / "hints.json")
    assert json.loads((tmp_path / "hints.json").read_text())["inputs"] == [tensor("mul3", 1)]


@pytest.mark.parametrize("options", [{"cp_type": "fused"}, {"parallelism": "TP"}])
@pytest.mark.parametrize("build", graphs.WITH_ATTENTION)
def test_our_own_hints_shard_as_much_as_none(build, options, tmp_path):
    original = saved(build(), tmp_path)
    hints(original, tmp_path / "hints.json", 3, **options)
    hinted = shard(original, tmp_path / "out.onnx", hints=tmp_path / "hints.json")
    assert hinted.flop_shares == shard(original, tmp_path / "out.onnx", 3, verify=False, **options).flop_shares


@pytest.mark.parametrize("reduce_op", ["max", "sum"])
def test_a_hinted_input_itself_goes_through_the_reduce_scatter(reduce_op, tmp_path):
    model = graphs.plain()
    report = obey(model, polygraphy_hints(model, collective={"reduce_op": reduce_op}), tmp_path)
    scatter = nodes_of(report.files[0], "DistCollective")[0]
    assert attributes_of(scatter)["reduce_op"] == reduce_op.encode()
    assert report.collectives == {"reduce_scatter": 1, "all_gather": 3}
    assert_well_formed(tmp_path / "model.onnx", report.files[0])
    assert_matches(tmp_path / "model.onnx", report.files[0], feeds_for(model))


def test_a_layer_that_the_hints_leave_out_runs_whole(tmp_path):
    model = graphs.positions_and_convolution()
    report = obey(model, polygraphy_hints(model), tmp_path)
    assert (report.attention_found, report.attention_sharded) == (2, 1)
    assert_matches(tmp_path / "model.onnx", report.files[0], feeds_for(model))


def test_hints_in_which_polygraphy_found_no_attention_name_the_remedy(tmp_path):
    model = graphs.plain()
    with pytest.raises(ShardingError, match="list no attention layer, and the model has 1"):
        obey(model, polygraphy_hints(model, attention_layers=[], inputs=[], outputs=[]), tmp_path)


def test_the_number_of_ranks_on_the_command_line_wins_over_the_hints(tmp_path):
    model = graphs.plain()
    report = obey(model, polygraphy_hints(model, {"gather_kv": False, "replace": fused()}), tmp_path, nb_rank=4)
    assert attributes_of(nodes_of(report.files[0], "Attention")[0])["nb_rank"] == 4


def test_the_form_of_0_49_27_is_read(tmp_path):
    model = graphs.plain()
    fields = polygraphy_hints(model, group_size=0, root=-1, groups=[], reduce_scatter_reduce_op="min")
    del fields["dist_collectives"], fields["attention_layers"][0]["replace"]
    with pytest.raises(ConfigError, match="Give --nb-rank"):
        obey(model, fields, tmp_path)
    assert obey(model, fields, tmp_path, nb_rank=3).nb_rank == 3
    report = obey(model, fields | {"group_size": 2, "groups": [1, 3]}, tmp_path)
    scatter = attributes_of(nodes_of(report.files[0], "DistCollective")[0])
    assert (scatter["nb_rank"], scatter["groups"], scatter["reduce_op"]) == (2, [1, 3], b"min")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_hints_saved_on_windows_are_read(encoding, tmp_path):
    model = graphs.plain()
    assert obey(model, polygraphy_hints(model, collective={"nb_rank": 4}), tmp_path, encoding=encoding).nb_rank == 4


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"inputs": [tensor("x", 1), tensor("condition", 0, 2)]}, "cut 'condition' along axis 0"),
        ({"k_seq_len_idx": 0}, "k_seq_len_idx is 0, .* on axis 3"),
        ({"outputs": [tensor("add24", 0)]}, "gather 'add24' along axis 0"),
        ({"layer": {"gather_kv": False}}, "only their own rank's keys"),
        ({"layer": {"replace": fused(is_causal=True)}}, "is_causal must be false"),
        ({"layer": {"replace": fused(k_shuffle=None)}}, r"k_shuffle must be \[0, 1, 3, 2\]"),
        ({"collective": {"reduce_op": "prod"}}, "would multiply"),
    ],
)
def test_unsound_hints_fail_verification_with_the_reason(fields, reason, tmp_path):
    model = graphs.conditioned()
    with pytest.raises(VerificationError, match=reason):
        obey(model, polygraphy_hints(model, **fields), tmp_path)
    assert not (tmp_path / "out.onnx").exists()


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"inputs": [tensor("nowhere", 1)]}, "'nowhere', and the model has no such tensor"),
        ({"layer": {"q": "x"}}, "no attention layer takes it"),
        ({"inputs": [tensor("x", 5)]}, "axis 5 of 'x'"),
        ({"inputs": [{"name": "x"}]}, "not a hints file.*seq_len_idx"),
        ({"collective": {"nb_rank": 4, "groups": [0, 1, 2, 3]}}, "must list 2 different ranks"),
    ],
)
def test_hints_that_do_not_fit_are_refused(fields, cause, tmp_path):
    model = graphs.plain()
    with pytest.raises(ConfigError, match=cause):
        obey(model, polygraphy_hints(model, **fields), tmp_path, nb_rank=2)
