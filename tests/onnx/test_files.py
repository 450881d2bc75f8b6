import subprocess
import sys

import numpy as np
import onnx
import pytest

from tests.onnx import graphs
from tests.onnx.checks import assert_matches
from tests.onnx.graphs import Net, feeds_for, saved
from tokenloom.core.errors import ConfigError, ModelError
from tokenloom.onnx import hints, shard, verify


def saved_with_data(model, folder, location="weights.bin"):
    folder.mkdir(exist_ok=True)
    return saved(model, folder, save_as_external_data=True, location=location)


@pytest.mark.parametrize("options", [{}, {"cp_type": "fused"}, {"parallelism": "TP"}])
def test_an_output_with_external_data_needs_nothing_of_the_input(options, tmp_path):
    report = shard(saved_with_data(graphs.block(), tmp_path / "in"), tmp_path / "new" / "out.onnx", 2, **options)
    (tmp_path / "in" / "weights.bin").unlink()
    assert {file.name for file in (tmp_path / "new").iterdir()} == {
        file.name + suffix for file in report.files for suffix in ("", ".data")
    }
    assert_matches(saved(graphs.block(), tmp_path), report.files[0], feeds_for(graphs.block()))


def test_constant_nodes_may_be_external_too(tmp_path):
    model = graphs.block()
    constants = [onnx.helper.make_node("Constant", [], [w.name], value=w) for w in model.graph.initializer]
    model.graph.ClearField("initializer")
    model.graph.node.extend(constants)
    original = saved(model, tmp_path, save_as_external_data=True, size_threshold=0, convert_attribute=True)
    report = shard(original, tmp_path / "out.onnx", 2, parallelism="TP")
    assert_matches(saved(graphs.block(), tmp_path), report.files[0], feeds_for(model))


def test_a_model_in_a_hugging_face_cache_is_read_through_its_links(tmp_path):
    original = saved_with_data(graphs.block(), tmp_path / "blobs")
    (tmp_path / "snapshot").mkdir()
    for file, blob in ((original, "1a"), (original.with_name("weights.bin"), "2b")):
        (tmp_path / "snapshot" / file.name).symlink_to(file.rename(file.with_name(blob)))
    assert shard(tmp_path / "snapshot" / "model.onnx", tmp_path / "out.onnx", 2).attention_sharded == 1


def test_missing_moved_and_short_external_data_are_told_apart(tmp_path):
    original = saved_with_data(graphs.block(), tmp_path / "in")
    data = (tmp_path / "in" / "weights.bin").rename(tmp_path / "weights.bin")
    with pytest.raises(ModelError, match=r"weights\.bin, which is missing"):
        shard(original, tmp_path / "out.onnx", 2)
    assert shard(original, tmp_path / "out.onnx", 2, external_data_dir=tmp_path).attention_sharded == 1
    (tmp_path / "in" / "weights.bin").symlink_to(data)
    with pytest.raises(ModelError, match="outside its folder"):
        shard(original, tmp_path / "out.onnx", 2)
    data.write_bytes(data.read_bytes()[:-1])
    with pytest.raises(ModelError, match="cut short"):
        shard(original, tmp_path / "out.onnx", 2, external_data_dir=tmp_path)


@pytest.mark.parametrize(
    "content", [b"", b"version https://git-lfs", graphs.plain().SerializeToString()[:999]], ids=len
)
def test_a_file_that_is_not_onnx_is_called_so(content, tmp_path):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(ModelError, match="is not an ONNX model"):
        shard(tmp_path / "model.onnx", tmp_path / "out.onnx", 2)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda graph: graph.initializer[0].dims.append(2), "the data of 'w0' does not fit its shape"),
        (lambda graph: setattr(graph.output[0], "name", "lost"), "nothing makes 'lost' for the outputs"),
        (lambda graph: graph.node.pop(0), "nothing makes 'matmul0' for Add"),
        (lambda graph: graph.node.append(graph.node[0]), "matmul0"),
    ],
)
def test_a_damaged_graph_is_refused_with_the_cause(damage, cause, tmp_path):
    model = graphs.plain()
    damage(model.graph)
    with pytest.raises(ModelError, match=f"not a valid ONNX graph: .*{cause}"):
        shard(saved(model, tmp_path), tmp_path / "out.onnx", 2)


def test_a_damaged_archive_of_inputs_is_called_so(tmp_path):
    archive = tmp_path / "in.npz"
    np.savez_compressed(archive, **feeds_for(graphs.plain()))
    content = archive.read_bytes()
    archive.write_bytes(content[:60] + bytes([255] * 40) + content[100:])
    with pytest.raises(ConfigError, match="is damaged"):
        shard(saved(graphs.plain(), tmp_path), tmp_path / "out.onnx", 2, inputs=archive)


@pytest.mark.parametrize(
    ("name", "parallelism", "cause"),
    [("", "CP", "is a folder"), ("", "TP", "is a folder"), ("a_tp2_rank0.onnx", "CP", "one rank's file")],
)
def test_an_output_name_that_cannot_work_is_refused(name, parallelism, cause, tmp_path):
    with pytest.raises(ConfigError, match=cause):
        shard(saved(graphs.plain(), tmp_path), tmp_path / name, 2, parallelism=parallelism)


def test_no_input_is_ever_overwritten(tmp_path):
    original = saved_with_data(graphs.block(), tmp_path, location="out.onnx.data")
    (tmp_path / "link.onnx").symlink_to(original)
    (tmp_path / "a_tp2_rank1.onnx").hardlink_to(original)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    for name, options in [("model", {}), ("link", {}), ("out", {}), ("a", {"parallelism": "TP"})]:
        with pytest.raises(ConfigError, match="would overwrite an input"):
            shard(original, tmp_path / f"{name}.onnx", 2, **options)
    with pytest.raises(ConfigError, match="would overwrite an input"):
        hints(original, original)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_the_files_of_tp_are_found_from_any_of_their_names(tmp_path):
    original, output = saved(graphs.block(), tmp_path), tmp_path / "out[1].onnx"
    two = shard(original, output, 2, parallelism="TP").files
    assert verify(original, output).nb_rank == verify(original, two[1]).nb_rank == 2
    four = shard(original, output, 4, parallelism="TP").files
    with pytest.raises(ConfigError, match="several ways"):
        verify(original, output)
    four[2].unlink()
    with pytest.raises(ModelError, match=r"Cannot read .*rank2\.onnx"):
        verify(original, four[0])


def test_a_sharded_model_is_not_sharded_again(tmp_path):
    [once] = shard(saved(graphs.plain(), tmp_path), tmp_path / "once.onnx", 2).files
    with pytest.raises(ModelError, match="already sharded"):
        shard(once, tmp_path / "twice.onnx", 2)


@pytest.mark.opt_in
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
@pytest.mark.parametrize("parallelism", ["CP", "TP"])
def test_a_model_over_2_gb_is_sharded_in_a_fraction_of_its_size(parallelism, tmp_path):
    width, channels, data = 2048, 8192, tmp_path / "weights.bin"
    net = Net()

    def weight(rows, columns):
        array = net.random.standard_normal((rows, columns), np.float32) / np.float32(np.sqrt(rows))
        name = net.name(array)
        with data.open("ab") as file:
            onnx.external_data_helper.set_external_data(net.initializers[-1], data.name, file.tell(), array.nbytes)
            file.write(array.tobytes())
        net.initializers[-1].ClearField("raw_data")
        return name

    x = net.input(shape=("batch", "tokens", width))
    for _ in range(13):
        normed = net.LayerNormalization(x, np.full(width, 0.5))
        q, k, v = (net.split_heads(net.MatMul(normed, weight(width, width)), 256) for _ in range(3))
        mixed = net.Reshape(net.Transpose(net.attend(q, k, v), perm=[0, 2, 1, 3]), [0, 0, width])
        x = net.Add(x, net.MatMul(mixed, weight(width, width)))
        hidden = net.Relu(net.MatMul(net.LayerNormalization(x, np.full(width, 0.5)), weight(width, channels)))
        x = net.Add(x, net.MatMul(hidden, weight(channels, width)))
    original = saved(net.model(x), tmp_path)
    assert data.stat().st_size > 2**31

    script = (
        "import sys; from tokenloom.onnx import shard;"
        "print(shard(sys.argv[1], sys.argv[2], 4, parallelism=sys.argv[3]), open('/proc/self/status').read())"
    )
    command = [sys.executable, "-c", script, original, tmp_path / "out.onnx", parallelism]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    for file in tmp_path.iterdir():
        file.unlink()
    assert "13 found, 13 sharded" in printed
    assert "Verified on 4 ranks" in printed
    assert int(printed.partition("VmHWM:")[2].split()[0]) * 1024 < 2**30
