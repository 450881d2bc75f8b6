"""TLS, CORS, the log, and metrics under vLLM's names."""

import json
import logging
import re
import socket
import ssl
import subprocess
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.server.harness import BODIES, scripted_server, wait_until
from tests.server.served_process import DUMMY, served
from tokenloom import TokenloomError, __version__
from tokenloom.server.http_options import Cors, tls_context

CHAT = "/v1/chat/completions"
DASHBOARD = Path(__file__).parents[2] / "deploy" / "grafana.json"


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    """A self-signed certificate for loopback, and its key."""
    files = [str(tmp_path_factory.mktemp("tls") / name) for name in ("cert.pem", "key.pem")]
    command = "openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-out", files[0], "-keyout", files[1]], check=True, capture_output=True)
    return files


def test_a_real_server_speaks_tls_logs_json_and_has_every_metric_of_the_dashboard(toy_folder, tmp_path, certificate):
    flags = ["--ssl-certfile", certificate[0], "--ssl_keyfile", certificate[1], "--log-format", "json"]
    flags += ["--served-model-name", "toy", "alias", "--public-metrics", "--allowed-origins", '["https://a.test"]']
    with served(toy_folder, tmp_path, *DUMMY, *flags, "--async-scheduling", VLLM_API_KEY="key") as server:
        http = httpx.Client(
            base_url=server.url, verify=ssl.create_default_context(cafile=certificate[0]), trust_env=False
        )
        assert http.get("/version").status_code == 401
        headers = {"authorization": "Bearer key", "x-request-id": "mine", "origin": "https://a.test"}
        assert http.get("/version", headers=headers).json() == {"version": __version__}
        body = BODIES[CHAT] | {"max_tokens": 3, "ignore_eos": True, "model": "alias"}
        answer = http.post(CHAT, json=body, headers=headers)
        assert (answer.headers["x-request-id"], answer.headers["access-control-allow-origin"]) == (
            "mine",
            "https://a.test",
        )
        refused = http.post(CHAT, json=body | {"temperature": -1}, headers={"x-api-key": "key"})
        samples = [s for family in text_string_to_metric_families(http.get("/metrics").text) for s in family.samples]
        lines = [json.loads(line) for line in server.log.read_text().splitlines()]
    by_id = {line["request_id"]: (line["level"], line["message"]) for line in lines}
    assert by_id[refused.headers["x-request-id"]] == ("WARNING", f"'{CHAT}': refused with 400: a bad temperature")
    assert "3 generated" in by_id["mine"][1] and any("on cpu" in line["message"] for line in lines)  # the rank's too
    values = {sample.name: sample.value for sample in samples if sample.labels.get("model_name") == "toy"}
    assert set(re.findall(r"vllm:\w+", DASHBOARD.read_text())) <= values.keys()
    counts = ["inter_token_latency_seconds_count", "request_generation_tokens_sum", "request_queue_time_seconds_count"]
    assert [values[f"vllm:{name}"] for name in counts] == [2, 3, 1]
    assert 0 < values["vllm:request_prefill_time_seconds_sum"] < values["vllm:time_to_first_token_seconds_sum"]


def test_failed_and_silent_tls_handshakes_give_their_places_back(toy_folder, certificate):
    tls = tls_context(*certificate, ca_certs=certificate[0], cert_reqs=2, ciphers=None)
    client = ssl.create_default_context(cafile=certificate[0])
    with scripted_server(toy_folder, http={"tls": tls}, connections=1, silent_seconds=1) as server:
        url = server.url.replace("http", "https") + "/health"
        for bad in (lambda: server.http.get("/health"), lambda: httpx.get(url, verify=client, trust_env=False)):
            with pytest.raises(httpx.TransportError):
                bad()
        client.load_cert_chain(*certificate)
        with socket.create_connection(("127.0.0.1", server.http.base_url.port)):
            assert httpx.get(url, verify=client, trust_env=False, timeout=60).status_code == 200
    with pytest.raises(TokenloomError, match="--ssl-certfile"):
        tls_context(certificate[1], None, None, 0, None)


def test_only_allowed_pages_pass_a_preflight_which_needs_no_key(toy_folder, server):
    def preflight(server, origin):
        headers = {
            "origin": origin,
            "access-control-request-method": "POST",
            "access-control-request-headers": "x-api-key",
        }
        return server.http.options(CHAT, headers=headers).headers.get("access-control-allow-origin")

    assert preflight(server, "https://a.test") is None
    with scripted_server(toy_folder, ["key"], http={"cors": Cors(["https://a.test"])}) as guarded:
        assert [preflight(guarded, f"https://{name}.test") for name in "ab"] == ["https://a.test", None]


def test_routes_answer_with_and_without_the_root_path_and_stay_guarded(toy_folder):
    with scripted_server(toy_folder, ["key"], http={"root_path": "/llm"}) as server:
        for root in ("", "/llm"):
            assert [server.http.get(root + path).status_code for path in ("/health", "/v1/models")] == [200, 401]
            assert server.http.get(f"{root}/v1/models", headers={"x-api-key": "key"}).status_code == 200


def test_the_load_is_logged_while_there_is_some(toy_folder, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("tokenloom"), "propagate", True)
    caplog.set_level(logging.INFO, "tokenloom")
    with scripted_server(toy_folder, http={"load_seconds": 0.01}) as server:

        def own_log():  # the server that other tests share logs its load too
            return "\n".join(record.getMessage() for record in caplog.records if record.thread == server.thread.ident)

        server.http.get("/health")
        assert "Load:" not in own_log()
        server.engine.is_paused = True
        with server.send_raw(CHAT, BODIES[CHAT]):
            wait_until(lambda: "Load: 1 running, 0 waiting" in own_log())
            assert server.http.get("/load").json()["server_load"] == 1


def test_the_metrics_tell_hits_in_host_memory_apart(toy_folder, tmp_path):
    flags = ["--kv-offloading-size", "0.01", "--block-size", "4", "--num-gpu-blocks-override", "60"]
    with served(toy_folder, tmp_path, *DUMMY, *flags, "--max-model-len", "200") as server:
        answers = [server.post("/v1/completions", prompt=[token] * 161, max_tokens=1) for token in (5, 6, 7, 5, 5)]
        cached = [answer.json()["usage"]["prompt_tokens_details"]["cached_tokens"] for answer in answers]
        assert cached == [0, 0, 0, 160, 160]
        wait_until(lambda: server.metric("prefix_cache_queries_total") == 5 * 161)
        assert server.metric("external_prefix_cache_hits_total") == 160
        assert server.metric("external_prefix_cache_queries_total") == 4 * 161 + 1
        assert 0 < server.metric("host_cache_used_pages") <= server.metric("host_cache_pages")
