"""The workbench's commands and arithmetic. Nothing here depends on how fast anything is."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from typer.testing import CliRunner

from tests import plugins
from tests.server.served_process import DUMMY, served
from tests.text.toy_model import write_toy_model
from tokenloom import TokenloomError
from tokenloom.bench import benchmark, ceilings
from tokenloom.bench.ceilings import Ceilings
from tokenloom.bench.targets import Server
from tokenloom.bench.workloads import Workload, limit_of
from tokenloom.cli.main import app
from tokenloom.core.options import engine_options
from tokenloom.kernels.ops.attention import DECODE_ATTENTION, AttentionCase
from tokenloom.kernels.ops.linear import LINEAR, LinearCase
from tokenloom.loading.config_files import ConfigFiles
from tokenloom.loading.meta_model import MetaModel
from tokenloom.models.describe import describe_model

H100 = Ceilings(3202e9, 752e12)
SMALL = ["--input-len", "40", "--output-len", "20", "--repeats", "1"]
WRONG_KERNEL = """
from tokenloom.kernels import Kernel
from tokenloom.kernels.ops.norm import ADD_RMS_NORM
KERNEL = Kernel("off", lambda **inputs: ADD_RMS_NORM.reference(**inputs) * 1.1, needs_triton=False)
"""


@pytest.fixture
def run(tmp_path):
    def run(*arguments, code=0):
        report = tmp_path / "report.json"
        result = CliRunner().invoke(app, [*map(str, arguments), "--json", str(report)], catch_exceptions=False)
        assert result.exit_code == code, result.output
        content = json.loads(report.read_text())
        assert (content["format_version"], content["kind"]) == (1, " ".join(arguments[:2]))
        assert content["hardware"]["device"] and content["versions"]["torch"]
        return content, result.output

    return run


@pytest.fixture
def known_ceilings(monkeypatch):
    for module in (benchmark, ceilings):
        monkeypatch.setattr(module, "measure_ceilings", lambda *arguments: H100)


def test_costs_follow_the_stated_formulas():
    gemm = LINEAR.cost(LinearCase(tokens=3, rows=5, columns=7))
    assert (gemm.flops, gemm.stored_bytes + gemm.activation_bytes) == (2 * 3 * 5 * 7, 2 * (21 + 35 + 15))
    attention = DECODE_ATTENTION.cost(AttentionCase(tokens=4, requests=4, past=99, heads=8, kv_heads=2, head_size=16))
    assert attention.flops == 4 * 4 * 8 * 100 * 16
    assert attention.stored_bytes + attention.activation_bytes == 2 * (2 * 4 * 100 * 2 * 16 + 2 * 4 * 8 * 16)


def test_the_limit_of_the_8b_shape_is_its_weights_and_cache_over_the_bandwidth():
    options = engine_options("Qwen3-8B", load_format="dummy")
    cost = MetaModel(describe_model(ConfigFiles(options)), options, "cuda").cost
    matrices = 36 * 4096 * (6144 + 4096 + 3 * 12288)
    weights, cache = 2 * (matrices + 151936 * 4096), 36 * 2 * 8 * 128 * 2
    decoding = 255 * (weights + 128 * 640 * cache) / 3202e9
    prefill = 128 * (2 * 512 * matrices + 2 * 151936 * 4096 + 36 * 4 * 4096 * 512 * 513 / 2) / 752e12
    assert limit_of(Workload(128, [512], 256), cost, H100).seconds == pytest.approx(decoding + prefill, rel=2e-3)


def test_a_workload_runs_beside_transformers_with_a_profile_and_a_plot(run, tmp_path):
    model, trace, plot = write_toy_model(tmp_path / "model"), tmp_path / "trace.json", tmp_path / "plot.png"
    extras = ["--batch-size", "1,3", "--peer", "transformers", "--profile", "--trace", trace, "--plot", plot]
    report, output = run("bench", "decode", model, *DUMMY, *SMALL, *extras)
    measured = report["measurements"]
    assert [(m["target"], m["workload"]["users"]) for m in measured] == [
        (target, users) for target in ("tokenloom", "transformers") for users in (1, 3)
    ]
    for m in measured:
        assert m["output_tokens_per_second"] * m["seconds"] == pytest.approx(20 * m["workload"]["users"])
        assert m["share_of_limit"] == pytest.approx(m["limit"]["seconds"] / m["seconds"])
    assert "share of the limit" in " ".join(output.split())
    assert report["profile"] and json.loads(trace.read_text())["traceEvents"]
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.usefixtures("known_ceilings")
def test_conversations_hit_the_cache_alike_in_process_and_over_http(run, tmp_path):
    model = write_toy_model(tmp_path / "model")
    workload = ["bench", "agentic", model, *DUMMY, *SMALL, "--turns", "2", "--turn-len", "10"]
    with served(model, tmp_path, *DUMMY) as server:
        reports = [run(*workload)[0], run(*workload, "--url", server.http.base_url)[0]]
    assert [report["measurements"][0]["cached_share"] for report in reports] == [pytest.approx(48 / (40 + 70))] * 2


@pytest.mark.usefixtures("known_ceilings")
def test_prefill_throughput_and_accepted_drafts_are_reported(run, tmp_path):
    model = write_toy_model(tmp_path / "model")
    [prefill] = run("bench", "prefill", model, *DUMMY, "--repeats", "1")[0]["measurements"]
    assert prefill["prompt_tokens_per_second"] * prefill["seconds"] == pytest.approx(512)
    drafts = ["--speculative-config", '{"method": "ngram", "adaptive": false}', "--hf-overrides", '{"vocab_size": 4}']
    report, _ = run("bench", "throughput", model, *DUMMY, *SMALL, *drafts, "--skip-tokenizer-init")
    assert report["measurements"][0]["tokens_per_delivery"] > 1.2


@pytest.mark.parametrize(
    ("models", "stream"),
    [(b"<html>", b""), (b"{}", b""), (b'{"data": []}', b"data: nonsense\n"), (b'{"data": []}', b"data: {}\n")],
)
def test_a_server_that_answers_wrongly_gives_an_error_that_names_it(models, stream):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + (models if self.command == "GET" else stream))

        do_POST = do_GET

    with HTTPServer(("127.0.0.1", 0), Handler) as mock:
        threading.Thread(target=mock.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{mock.server_port}"
        try:
            with pytest.raises(TokenloomError, match=url):
                Server(url, "model", None).run_turn([[1]], Workload(1, [1], 2))
        finally:
            mock.shutdown()


def test_start_up_is_timed_cold_and_warm(run, tmp_path):
    report, _ = run("bench", "start", write_toy_model(tmp_path / "model"), *DUMMY)
    assert list(report["seconds"]) == ["cold", "warm"]
    assert list(report["phases"]["warm"]) == [
        "imports", "config", "device", "weights", "warm-up", "graphs", "first token"
    ]  # fmt: skip


@pytest.mark.usefixtures("known_ceilings")
def test_a_wrong_kernel_is_listed_fails_the_check_and_gets_no_time(run, tmp_path, monkeypatch):
    model = ["--model", write_toy_model(tmp_path / "model")]
    op = ["add_rms_norm", "--device", "cpu"]
    timings = run("kernels", "bench", *op, *model, "--plot", tmp_path / "plot.svg")[0]["timings"]
    assert timings and all(0 < t["p50_seconds"] <= t["p90_seconds"] <= t["p99_seconds"] for t in timings)
    assert all("width=32" in t["case"] for t in timings)

    entry_points = {"tokenloom.kernels": {"add_rms_norm": "wrong_norm:KERNEL"}}
    plugins.install(tmp_path / "site", monkeypatch, "wrong_norm", WRONG_KERNEL, entry_points)
    choice = run("kernels", "list", *op, "--plot", tmp_path / "list.svg")[0]["choices"][0]
    assert (choice["kernel"], choice["passed_over"]["torch"]) == ("off", "off has priority")
    report, output = run("kernels", "check", *op, "--plot", tmp_path / "check.svg", code=1)
    assert all("add_rms_norm: off" in (tmp_path / name).read_text() for name in ("list.svg", "check.svg"))
    assert {verdict["kernel"] for verdict in report["verdicts"] if not verdict["passed"]} == {"off"}
    assert "and the reference has" in output
    timings = run("kernels", "bench", *op, *model, code=1)[0]["timings"]
    assert {(t["kernel"], t["p50_seconds"]) for t in timings} == {("off", None)}
