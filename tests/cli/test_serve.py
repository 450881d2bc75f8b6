import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from tests.server.harness import stream_data, wait_until
from tests.server.served_process import DUMMY, TOKENLOOM, is_gone, served
from tests.text.conftest import toy_folder  # noqa: F401
from tokenloom.core.errors import ConfigError
from tokenloom.server.port import claim_port

PATH = "/v1/completions"
LONG = {"prompt": [5, 6], "max_tokens": 4000, "ignore_eos": True}


@pytest.fixture
def model(toy_folder):  # noqa: F811
    return toy_folder


def test_a_real_engine_serves_frees_pages_and_drains_on_sigterm(model, tmp_path):
    flags = [*DUMMY, "--served-model-name", "toy", "--num-gpu-blocks-override", "128"]
    with served(model, tmp_path, *flags, TOKENLOOM_API_KEY="key") as server, ThreadPoolExecutor() as pool:
        assert server.post(PATH).status_code == 401
        assert not any("libtorch" in region.path for region in psutil.Process(server.process.pid).memory_maps())
        server.http.headers["x-api-key"] = "key"

        def complete(**fields):
            return server.post(PATH, **{"prompt": [5] * 40, "max_tokens": 4, "return_token_ids": True} | fields).json()

        assert complete(temperature=1e-40)["choices"] == complete(temperature=0)["choices"]
        cold, warm = (complete(temperature=t, logprobs=3, max_tokens=1, seed=0)["choices"][0] for t in (0.5, 1))
        assert max(cold["logprobs"]["top_logprobs"][0].values()) == max(warm["logprobs"]["top_logprobs"][0].values())
        [scored] = complete(prompt=[5, 6, 7, 8, 9], echo=True, logprobs=1, max_tokens=0)["choices"]
        assert [value is None for value in scored["logprobs"]["token_logprobs"]] == [True, False, False, False, False]
        cached = [complete(cache_salt=salt)["usage"]["prompt_tokens_details"]["cached_tokens"] for salt in "aab"]
        assert cached == [0, 32, 0]
        assert complete(prompt=[5] * 3000)["error"]["code"] == "context_length_exceeded"  # the pool holds 2048

        with server.http.stream("POST", PATH, json=LONG | {"stream": True, "n": 16}):
            wait_until(lambda: server.metric("kv_cache_used_pages") > 0)
        wait_until(lambda: server.metric("kv_cache_used_pages") == server.metric("num_requests_running") == 0)
        assert server.metric('request_success_total{finished_reason="abort"}') == 16

        running = pool.submit(server.post, PATH, **LONG | {"max_tokens": 1000})
        wait_until(lambda: server.metric("num_requests_running") == 1)
        server.process.terminate()
        assert running.result().json()["usage"]["completion_tokens"] == 1000
        assert server.process.wait(60) == 0
        assert all(map(is_gone, server.workers))
        assert "Traceback" not in server.log.read_text()


@pytest.mark.parametrize(
    ("fault", "flags"),
    [(signal.SIGKILL, ["-tp", "2"]), (signal.SIGSTOP, ["--step-timeout", "8"])],
    ids=["the second of two dies", "the only one hangs"],
)
def test_when_a_worker_fails_so_do_requests_health_and_the_exit_code(model, tmp_path, fault, flags):
    with served(model, tmp_path, *DUMMY, *flags) as server, ThreadPoolExecutor() as pool:
        whole, streamed = (pool.submit(server.post, PATH, stream=stream, **LONG) for stream in (False, True))
        wait_until(lambda: server.metric("num_requests_running") == 2)
        max(server.ranks, key=psutil.Process.create_time).send_signal(fault)
        assert whole.result().status_code == 503
        assert stream_data(streamed.result())[-1]["error"]["code"] == "engine_dead"
        with pytest.raises(httpx.HTTPError):
            server.http.get("/health").raise_for_status()
        assert server.process.wait(60) == 1
        assert all(map(is_gone, server.workers))
        log = server.log.read_text()
        assert log.splitlines()[-1].startswith("error: ") and "Traceback" not in log


def test_when_the_server_is_killed_requests_and_health_fail_and_no_worker_is_left(model, tmp_path):
    with served(model, tmp_path, *DUMMY, "-tp", "2") as server, ThreadPoolExecutor() as pool:
        assert len(server.ranks) == 2
        running = pool.submit(server.post, PATH, **LONG)
        wait_until(lambda: server.metric("num_requests_running") == 1)
        server.process.kill()
        assert server.process.wait(60) != 0
        assert isinstance(running.exception(), httpx.TransportError)
        with pytest.raises(httpx.ConnectError):
            server.http.get("/health")
        wait_until(lambda: all(map(is_gone, server.workers)))


def test_a_port_in_use_is_one_line_before_any_load():
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = str(other.getsockname()[1])
        result = subprocess.run([*TOKENLOOM, "serve", "./no-model", "--port", port], capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr == f"error: Port {port} on 127.0.0.1 is already in use. Choose another with --port.\n"


def test_a_port_is_taken_from_the_moment_that_a_server_starts_loading():
    with claim_port("127.0.0.1", 0) as loading, pytest.raises(ConfigError, match="already in use"):
        claim_port("127.0.0.1", loading.getsockname()[1])
