"""One request's cost is its own: the limits on sizes and connections, and answers built beside the streams."""

import contextlib
import json
import logging
import random
import resource
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.server.harness import BODIES, HELLO, scripted_server, stream_data, wait_until
from tokenloom.core.errors import InvalidRequestError
from tokenloom.server.connections import raise_open_file_limit
from tokenloom.server.logprobs import LogprobWriter
from tokenloom.text import json_input

CHAT, COMPLETIONS, RESPONSES, MESSAGES = BODIES
MANY = {"prompt": [[5] * 2000] * 16, "n": 128}
HEALTH = b"GET /health HTTP/1.1\r\nHost: test\r\n\r\n"


def connect(server):
    return socket.create_connection(("127.0.0.1", server.http.base_url.port), timeout=60)


def is_closed(connection):
    with contextlib.suppress(ConnectionResetError):
        while connection.recv(2**16):
            pass
    return True


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        (MESSAGES, {"cache_salt": "s" * 1025}, "cache_salt"),
        (RESPONSES, {"model": "m" * 1025}, "model"),
        (CHAT, {"messages": HELLO * (2**15 + 1)}, "messages"),
        (CHAT, {"request_id": "r" * 1025}, "request_id"),
        (CHAT, {"bad_words": ["a"] * 4097}, "bad_words"),
        (CHAT, {"bad_words": ["a" * 257]}, "bad_words"),
        (COMPLETIONS, MANY | {"bad_words": ["." * 200 + str(number) for number in range(9)]}, "bad_words"),
        (COMPLETIONS, MANY | {"stop_token_ids": [5] * 1025}, "stop_token_ids"),
        (COMPLETIONS, MANY | {"allowed_token_ids": [5] * 1025}, "allowed_token_ids"),
        (COMPLETIONS, MANY | {"echo": True, "logprobs": 1}, "logprobs"),
        (COMPLETIONS, {"prompt": [[]] * (2**19 + 1)}, "values"),
        ("/detokenize", {"tokens": [5] * (2**20 + 1)}, "tokens"),
        ("/v1/messages/count_tokens", {"messages": HELLO, "tools": [{"name": "f"}] * 1025}, "tools"),
        ("/tokenize", {"messages": HELLO, "tools": [{"function": {"name": "f"}}] * 1025}, "tools"),
        (RESPONSES, {"tools": [{"type": "namespace", "name": "n", "tools": [{"name": "f"}] * 1025}]}, "tools"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_request_past_a_limit_is_refused_in_the_users_terms(server, path, fields, named):
    response = server.post(path, **fields)
    message = response.json()["error"]["message"]
    assert response.status_code == 400 and named in message and "the limit is" in message, message
    assert server.engine.requests == []


def test_totals_over_prompts_references_and_waiting_bodies_are_limited(toy_folder):
    with scripted_server(toy_folder, prompt_tokens=100, body_bytes=2000, unread_body_bytes=2000) as server:
        assert "prompt tokens times n is 102" in server.post(COMPLETIONS, prompt=[[5] * 17] * 3, n=2).text
        [item] = server.post(RESPONSES, max_output_tokens=100).json()["output"]
        assert "stored history" in server.post(RESPONSES, input=[{"id": item["id"]}] * 5).text
        padded = {"user": "x" * 1200, "max_tokens": 1}

        def is_refused_beside_a_waiting_body():
            """Where the second body overtakes the first, it is the first that is refused."""
            with server.send_raw(CHAT, padded, missing_bytes=1):
                return server.post(CHAT, **padded).status_code == 429

        wait_until(is_refused_beside_a_waiting_body)
        wait_until(lambda: server.post(CHAT, **padded).status_code == 200)


def test_values_are_counted_outside_strings_only_wherever_a_slice_ends(monkeypatch):
    rng = random.Random(0)
    monkeypatch.setattr(json_input, "_SLICE", 7)
    for _ in range(300):
        texts = ["".join(rng.choices('\\"[{,a', k=rng.randrange(3, 12))) for _ in range(rng.randrange(2, 6))]
        monkeypatch.setattr(json_input, "MAX_COMPOUND_VALUES", len(texts) + 1)
        assert json_input.read_json(json.dumps(texts)) == texts
        with pytest.raises(InvalidRequestError, match="too many values"):
            json_input.read_json(json.dumps([*texts, []]))


def test_json_is_read_as_python_reads_it_but_for_halves_of_surrogate_pairs():
    rng = random.Random(0)
    for _ in range(300):
        text = "".join(rng.choices(["\\", "ud83d", "\ud83d", "\ude00", "é", '"'], k=6))
        number = rng.choice([1, 10**30, 0.1, float("inf")])
        mended = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        assert json_input.read_json(json.dumps([text, number])) == [mended, number]


def test_a_requests_salt_and_lists_are_shared_by_its_replies(server):
    server.post(COMPLETIONS, prompt=["a", "b"], n=2, max_tokens=1, cache_salt="é" * 9, allowed_token_ids=[5], seed=1)
    assert len(server.engine.requests) == 4
    assert len({(id(request.cache_salt), id(request.allowed_token_ids)) for request in server.engine.requests}) == 1


@pytest.mark.parametrize("stream", [False, True])
def test_streams_flow_while_a_large_answer_is_built(server, monkeypatch, stream):
    is_building, may_finish = threading.Event(), threading.Event()
    entries = LogprobWriter.entries

    def slow_entries(*arguments):
        is_building.set()
        assert may_finish.wait(20)
        return entries(*arguments)

    monkeypatch.setattr(LogprobWriter, "entries", slow_entries)
    server.engine.tokens_per_step = 1000
    with ThreadPoolExecutor() as pool:
        large = pool.submit(server.post, CHAT, stream=stream, max_tokens=1000, logprobs=True, top_logprobs=20)
        assert is_building.wait(60)
        assert stream_data(server.post(COMPLETIONS, stream=True, max_tokens=5))[-1]["choices"][0]["text"]
        may_finish.set()
        answer = stream_data(large.result())[-1] if stream else large.result().json()
    assert len(answer["choices"][0]["logprobs"]["content"]) == 1000


def test_a_connection_that_sends_no_whole_request_is_closed_and_a_slow_reply_is_not(toy_folder):
    with scripted_server(toy_folder, silent_seconds=1, idle_seconds=1) as server:
        server.engine.is_paused = True
        with (
            server.send_raw(CHAT, BODIES[CHAT] | {"max_tokens": 1}) as waiting,
            connect(server) as silent,
            connect(server) as halfway,
            connect(server) as reused,
        ):
            halfway.sendall(HEALTH[:20])
            reused.sendall(HEALTH)
            assert reused.recv(12) == b"HTTP/1.1 200"
            reused.sendall(HEALTH[:20])
            assert all(map(is_closed, [silent, halfway, reused]))
            server.engine.is_paused = False
            assert waiting.recv(12) == b"HTTP/1.1 200"


def test_a_full_server_replaces_idle_connections_keeps_busy_ones_and_warns_once(toy_folder, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("tokenloom"), "propagate", True)
    with scripted_server(toy_folder, connections=4, silent_seconds=600) as server, contextlib.ExitStack() as stack:
        server.engine.is_paused = True
        busy = stack.enter_context(server.send_raw(CHAT, BODIES[CHAT] | {"max_tokens": 1}))
        wait_until(lambda: server.engine.running)
        silent = [stack.enter_context(connect(server)) for _ in range(5)]
        assert server.http.get("/health").status_code == 200
        assert all(map(is_closed, silent[:3]))
        server.engine.is_paused = False
        assert busy.recv(12) == b"HTTP/1.1 200"
    assert caplog.text.count("connections are open") == 1


def test_the_soft_limit_of_open_files_is_raised_as_far_as_needed():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (512, before[1]))
        assert raise_open_file_limit(700) == 700
        assert 700 < resource.getrlimit(resource.RLIMIT_NOFILE)[0] < 1000
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


def test_an_offer_to_upgrade_to_http2_is_declined_and_the_request_is_answered(server):
    headers = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMAAABk"}
    response = server.http.post(CHAT, json=BODIES[CHAT] | {"max_tokens": 1}, headers=headers)
    assert response.json()["choices"][0]["message"]["content"] == " sunny"
