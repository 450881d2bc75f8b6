"""Files that release 0.1.0 wrote still open."""

import json
import shutil

import numpy as np
import pytest

from tests.onnx.checks import reference
from tests.released.surface import RELEASE, assert_kept, released, shape_of
from tests.text.toy_model import write_toy_model
from tokenloom import onnx
from tokenloom.cli.main import app

# A result's fingerprint covers the model's name, so that is a relative path.
MODEL = ["model", "--load-format", "dummy", "--device", "cpu", "--seed", "0"]
BATCH = ["generate", *MODEL, "--max-tokens", 2, "--temperature", 0, "--stop", "END"]
BENCH = ["bench", "decode", *MODEL, "--input-len", 8, "--output-len", 4, "--repeats", 1]


def run(*arguments):
    assert not app(list(map(str, arguments)), standalone_mode=False)


@pytest.fixture
def resume(tmp_path, monkeypatch):
    """Runs the release's batch again onto a copy of one of its output files. Gives that file's lines."""
    monkeypatch.chdir(tmp_path)

    def run_onto(name):
        shutil.copy(RELEASE / name, "out.jsonl")
        run(*BATCH, "--input", RELEASE / "batch_input.jsonl", "--output", "out.jsonl")
        return (tmp_path / "out.jsonl").read_bytes().splitlines()

    return run_onto


def test_a_whole_batch_is_left_as_it_is_and_needs_no_model(resume):
    assert resume("batch_results.jsonl") == (RELEASE / "batch_results.jsonl").read_bytes().splitlines()


def test_a_half_done_batch_keeps_its_results_and_gets_the_rest_in_the_same_form(resume, tmp_path):
    write_toy_model(tmp_path / "model")
    whole, lines = (RELEASE / "batch_results.jsonl").read_bytes().splitlines(), resume("batch_half_done.jsonl")
    assert [line == old for line, old in zip(lines, whole, strict=True)] == [True, False, True, True, False, False]
    for old, new in zip(map(json.loads, whole), map(json.loads, lines), strict=True):
        assert old.keys() <= new.keys()
        for key in ("version", "id", "custom_id", "fingerprint", "error"):
            assert new.get(key) == old.get(key)


def test_a_reader_of_the_benchmark_report_finds_every_field_in_todays(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_toy_model(tmp_path / "model")
    run(*BENCH, "--json", "report.json")
    then, now = released("bench_report"), json.loads((tmp_path / "report.json").read_text())
    assert (now["format_version"], now["kind"]) == (then["format_version"], then["kind"])
    then["versions"] = dict.fromkeys(then["versions"])  # null where a package is not installed
    assert_kept({"a report": shape_of(then)}, {"a report": shape_of(now)})


@pytest.mark.parametrize("name", ["cp.onnx", "tp.onnx"])
def test_sharded_onnx_files_verify(name):
    assert onnx.verify(RELEASE / "model.onnx", RELEASE / name).nb_rank == 2


@pytest.mark.opt_in  # `run` reads the file as `verify` does, and takes two more processes
def test_a_sharded_onnx_file_runs():
    feeds = {"x": np.random.default_rng(0).standard_normal((2, 7, 32), np.float32)}
    [expected], [got] = reference(RELEASE / "model.onnx", feeds), onnx.run(RELEASE / "cp.onnx", feeds).values()
    np.testing.assert_allclose(got, expected, rtol=0, atol=1e-4)


def test_hints_are_obeyed(tmp_path):
    report = onnx.shard(RELEASE / "model.onnx", tmp_path / "out.onnx", hints=RELEASE / "hints.json")
    assert (report.nb_rank, report.attention_sharded) == (2, 1)
