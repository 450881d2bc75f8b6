"""The command line, and ranks as real processes."""

import subprocess
import sys

import numpy as np
import pytest
from onnx import TensorProto
from typer.testing import CliRunner

from tests.onnx import graphs
from tests.onnx.checks import attributes_of, nodes_of, reference
from tests.onnx.graphs import feeds_for, saved
from tokenloom.cli.onnx import app
from tokenloom.core.errors import ConfigError
from tokenloom.onnx import ShardingError, run, shard


def invoke(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def python(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=300)


def test_shard_prints_layers_collectives_and_each_ranks_share(tmp_path):
    original = saved(graphs.block(), tmp_path)
    printed = invoke("shard", original, "-o", tmp_path / "out.onnx", "--nb-rank", 2, "--parallelism", "tp")
    assert "Attention layers: 1 found, 1 sharded\nMLPs: 1 sharded\nCollectives: 2 all_reduce\n" in printed
    assert "Rank 1: 50.3% of the weights, 50.0% of the MatMul FLOPs" in printed
    assert "Verified on 2 ranks" in invoke("verify", original, tmp_path / "out.onnx")


def test_polygraphys_command_line_is_accepted(tmp_path):
    original, output = saved(graphs.plain(), tmp_path), tmp_path / "out.onnx"
    flags = """--nb-rank 2 --gpus 2 --root -1 --groups 1 3 --reduce-op min --cp-type fused --is-causal --i-idx 1
        --o-idx=1 --k-idx 3 --v-idx 2 --i-rank 3 --o-rank 3 --kv-rank 4 --q-shuffle --k-shuffle 0 1 3 2 --v-shuffle
        --no-suggest-io --attention-pattern 1 --shape-inference"""
    invoke("shard", *flags.split(), "--save-external-data", original, "--one-shot", "-o", output)
    scatter = attributes_of(nodes_of(output, "DistCollective")[0])
    assert (scatter["groups"], scatter["reduce_op"]) == ([1, 3], b"min")
    assert (tmp_path / "out.onnx.data").exists()
    invoke("hints", original, "-o", tmp_path / "hints.json", *flags.split(), "--external-data-dir", tmp_path)
    invoke("shard", original, "-s", tmp_path / "hints.json", "-o", output, "--save-external-data", "w.bin")
    assert len(nodes_of(output, "Attention")) == 1
    assert (tmp_path / "w.bin").exists()


def test_a_missing_extra_gives_one_line(tmp_path):
    script = "import sys; sys.modules['onnx_ir'] = None; from tokenloom.cli.main import main; main()"
    result = python("-c", script, "onnx", "shard", "a.onnx", "-o", tmp_path / "b.onnx")
    assert result.returncode == 1
    assert result.stderr == "error: `tokenloom onnx` needs onnx_ir. In Tokenloom's clone, run: pip install '.[onnx]'\n"


def test_run_starts_a_process_for_each_rank(tmp_path):
    model = graphs.positions_and_convolution()
    original, feeds = saved(model, tmp_path), feeds_for(model)
    shard(original, tmp_path / "out.onnx", 3, cp_type="fused", reduce_op="avg")
    np.savez(tmp_path / "in.npz", **feeds)
    invoke("run", tmp_path / "out.onnx", "--inputs", tmp_path / "in.npz", "-o", tmp_path / "out.npz")
    with np.load(tmp_path / "out.npz") as outputs:
        np.testing.assert_allclose(outputs[model.graph.output[0].name], reference(original, feeds)[0], atol=1e-4)


def test_run_joins_the_ranks_that_torchrun_started(tmp_path):
    model = graphs.causal_op_with_cache()
    original, feeds = saved(model, tmp_path), feeds_for(model)
    shard(original, tmp_path / "out.onnx", 2, parallelism="TP")
    np.savez(tmp_path / "in.npz", **feeds)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    files = [tmp_path / "out.onnx", "--inputs", tmp_path / "in.npz", "-o", tmp_path / "out.npz"]
    result = python(*torchrun, "-m", "tokenloom", "onnx", "run", *files)
    assert result.returncode == 0, result.stderr
    with np.load(tmp_path / "out.npz") as outputs:
        for value, expected in zip(model.graph.output, reference(original, feeds), strict=True):
            np.testing.assert_allclose(outputs[value.name], expected, atol=1e-4)


def test_run_returns_float16_for_a_float16_model(tmp_path):
    model = graphs.plain(dtype=TensorProto.FLOAT16)
    original, feeds = saved(model, tmp_path), feeds_for(model)
    [output] = run(shard(original, tmp_path / "out.onnx", 2, reduce_op="sum").files[0], feeds).values()
    np.testing.assert_allclose(output, reference(original, feeds)[0], atol=2e-2, strict=True)  # float16's rounding


def test_a_rank_that_fails_ends_the_run_with_its_reason(tmp_path):
    model = graphs.positions_and_convolution()
    [sharded] = shard(saved(model, tmp_path), tmp_path / "out.onnx", 2).files
    with pytest.raises(ShardingError, match=r"Rank \d failed: Gather 'n_gather3': .*out of data bounds"):
        run(sharded, feeds_for(model, tokens=65), tmp_path / "out.npz")
    assert not (tmp_path / "out.npz").exists()


def test_run_refuses_bad_files_before_it_starts_a_rank(tmp_path):
    [sharded] = shard(saved(graphs.plain(), tmp_path), tmp_path / "out.onnx", 2).files
    np.save(tmp_path / "in.npy", np.zeros(3))
    with pytest.raises(ConfigError, match=r"not an \.npz file"):
        run(sharded, tmp_path / "in.npy")
    with pytest.raises(ConfigError, match="would overwrite an input"):
        run(sharded, tmp_path / "in.npy", tmp_path / "in.npy")
