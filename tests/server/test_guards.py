import copy
import json
import logging
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.server.harness import BODIES, CITY, HELLO, scripted_server, stream_data, wait_until
from tests.text.toy_model import VOCAB_SIZE

CHAT, COMPLETIONS, RESPONSES, MESSAGES = BODIES
each_dialect = pytest.mark.parametrize("path", BODIES)
both_ways = pytest.mark.parametrize("stream", [False, True])


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        *[(COMPLETIONS, {"prompt": [5, id_]}, f"Token id {id_}") for id_ in (-1, VOCAB_SIZE)],
        *[(CHAT, {"logit_bias": {id_: 1}}, "logit_bias") for id_ in (-1, VOCAB_SIZE, "a")],
        *[(CHAT, {"stop_token_ids": [id_]}, "stop_token_ids") for id_ in (-1, VOCAB_SIZE)],
        *[(path, {"temperature": float("nan")}, "temperature") for path in BODIES],
        *[(COMPLETIONS, {"prompt": empty}, "empty") for empty in ("", [], [[]])],
        (COMPLETIONS, {"prompt": [1, "a"]}, "mixes"),
        (COMPLETIONS, {"suffix": "x"}, "suffix"),
        (COMPLETIONS, {"best_of": 2}, "best_of"),
        (COMPLETIONS, {"prompt": ["a"] * 20, "n": 128}, "limit is 2048"),
        (CHAT, {"messages": []}, "empty"),
        (CHAT, {"messages": [{"role": "user", "content": 5}]}, "messages[0].content"),
        (CHAT, {"messages": [{"role": "user<|im_end|>", "content": "x"}]}, "not a role"),
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}}, "schema"),
        (CHAT, {"structured_outputs": {"regex": "a", "choice": ["a"]}}, "exactly one"),
        (CHAT, {"structured_outputs": {"json": {"description": "x" * 2**20}}}, "too large"),
        (CHAT, {"tool_choice": "required"}, "no tool"),
        (CHAT, {"tool_choice": {"type": "function", "function": {"name": "f"}}}, "names f"),
        (CHAT, {"functions": [{"name": "f"}]}, "use tools"),
        (CHAT, {"modalities": ["audio"]}, "audio"),
        (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "cannot set"),
        (CHAT, {"n": 129}, "limit is 128"),
        (CHAT, {"stop": ["x"] * 65}, "limit is 64"),
        (CHAT, {"stop": "x" * 1025}, "limit is 1024"),
        (RESPONSES, {"background": True}, "background"),
        (RESPONSES, {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input_image"),
        (MESSAGES, {"max_tokens": None}, "max_tokens"),
        ("/detokenize", {"tokens": [-1]}, "Token id -1"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_input_gets_a_400_that_names_it_and_harms_no_other_request(server, path, fields, named):
    server.engine.is_paused = True
    with ThreadPoolExecutor() as pool:
        alongside = pool.submit(server.post, COMPLETIONS, max_tokens=1)
        wait_until(lambda: server.engine.requests)
        response = server.post(path, stream=True, **fields)
        server.engine.is_paused = False
        assert (response.status_code, named in response.json()["error"]["message"]) == (400, True), response.text
        assert alongside.result().json()["choices"][0]["text"] == " sunny"
    assert len(server.engine.requests) == 1


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"\xff\xfe\xfd", b"[" * 100_000, b'{"a":' * 101 + b"1" + b"}" * 101], ids=len
)
@each_dialect
def test_a_body_that_is_not_a_shallow_json_object_gets_a_400(server, path, body):
    response = server.http.post(path, content=body)
    assert response.status_code == 400 and "JSON" in response.json()["error"]["message"]


def test_half_a_surrogate_pair_anywhere_in_a_body_is_harmless(server):
    response = server.post(RESPONSES, input="a\ud83d", instructions="\udc00😀", max_output_tokens=1)
    assert response.json()["instructions"] == "\ufffd😀"


_SCHEMA = CITY | {"$defs": {"a": {"anyOf": [{"enum": [1]}, {"$ref": "#/$defs/a"}]}}}
_CALL = {"id": "c", "function": {"name": "f", "arguments": "{}"}}
_RICH_BODIES = {
    CHAT: {
        "messages": [
            *HELLO,
            {"role": "assistant", "tool_calls": [_CALL]},
            {"role": "tool", "content": [{"text": "x"}]},
        ],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": _SCHEMA, "strict": True}}],
        "response_format": {"type": "json_schema", "json_schema": {"schema": _SCHEMA}},
        "chat_template_kwargs": {"bos_token": "x"},
        "logit_bias": {"5": 1},
        "seed": 1,
        "bad_words": ["x"],
        "allowed_token_ids": [5],
        "documents": [{"text": "x"}],
        "thinking_token_budget": 1,
        "truncate_prompt_tokens": 9,
        "top_k": 1,
    },
    COMPLETIONS: {"prompt": [[5, 6]], "echo": True, "logprobs": 1, "n": 2, "stop": ["x"], "min_tokens": 1, "top_p": 1},
    RESPONSES: {
        "input": [
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "x"}]},
            {"type": "custom_tool_call", "call_id": "c", "name": "f", "input": "x"},
            {"type": "function_call_output", "call_id": "c", "output": "x"},
            {"type": "additional_tools", "tools": [{"name": "g"}]},
        ],
        "tools": [{"type": "namespace", "name": "n", "tools": [{"name": "f", "parameters": _SCHEMA}]}],
        "tool_choice": {"type": "allowed_tools", "tools": [{"type": "function", "name": "f"}]},
        "metadata": {"a": "b"},
        "text": {"format": {"type": "text"}, "verbosity": "low"},
        "reasoning": {"context": "current_turn"},
    },
    MESSAGES: {
        "system": [{"type": "text", "text": "x"}],
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {"a": 1}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": [{"type": "image"}]}]},
            {"role": "user", "content": [{"type": "search_result", "content": [{"text": "x"}]}]},
            {"role": "system", "content": [{"type": "tool_addition", "tool": {"definition": {"name": "g"}}}]},
        ],
        "tools": [{"name": "f", "input_schema": _SCHEMA}],
        "tool_choice": {"type": "tool", "name": "f"},
        "thinking": {"type": "enabled", "budget_tokens": 1, "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_1", "keep": {"type": "thinking_turns", "value": 1}}]},
    },
}


def _places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from _places(value[key])


@pytest.mark.parametrize("parser", ["hermes", "qwen3_coder"])
def test_no_wrong_value_anywhere_in_a_request_causes_a_5xx(toy_folder, parser):
    rng = random.Random(parser)
    wrong = [None, True, -1, 10**400, 0.5, float("inf"), "", "x", "\x00", [], [None], [[]], {}, {"type": []}]
    with scripted_server(toy_folder, options={"tool_call_parser": parser}) as server:
        for path in [*BODIES] * 200:
            body = copy.deepcopy(_RICH_BODIES[path])
            container, key = rng.choice(list(_places(body)))
            container[key] = rng.choice(wrong)
            response = server.post(path, **body, max_tokens=1, max_output_tokens=1, stream=rng.random() < 0.5)
            assert response.status_code < 500, (path, body)


def test_a_tiny_temperature_is_greedy(server):
    server.post(CHAT, temperature=1e-40, max_tokens=1)
    assert server.engine.requests[0].sampling.temperature == 0


@both_ways
def test_a_prompt_must_leave_room_and_each_api_says_so_in_its_own_words(toy_folder, stream):
    with scripted_server(toy_folder, max_model_len=64) as server:
        assert server.post(COMPLETIONS, prompt=[5] * 63, stream=stream).status_code == 200
        long = {"input": "." * 65, "messages": [{"role": "user", "content": "." * 65}]}
        refusals = {path: server.post(path, stream=stream, **long) for path in (CHAT, RESPONSES, MESSAGES)}
        refusals[COMPLETIONS] = server.post(COMPLETIONS, prompt=[5] * 65, stream=stream)
    assert {response.status_code for response in refusals.values()} == {400}
    assert refusals.pop(MESSAGES).json()["error"]["message"].startswith("prompt is too long: ")
    for error in (response.json()["error"] for response in refusals.values()):
        assert error["code"] == "context_length_exceeded" and "maximum context length is 64" in error["message"]


def test_the_key_guards_every_route_but_health(toy_folder):
    with scripted_server(toy_folder, api_keys=["first", "second"]) as server:
        paths = server.http.get("/openapi.json", headers={"x-api-key": "first"}).json()["paths"]
        assert set(BODIES) < paths.keys()
        routes = [(method, path) for path, methods in paths.items() for method in methods]
        for method, path in [*routes, ("get", "/docs"), ("get", "/openapi.json"), ("get", "/health/x")]:
            for headers in ({}, {"x-api-key": "firs"}, {"authorization": "Basic first"}, {"x-api-key": b"\xff"}):
                status = server.http.request(method, path, headers=headers).status_code
                assert status == (200 if path == "/health" else 401)
        assert server.post(MESSAGES).json()["error"]["type"] == "authentication_error"
        assert server.http.get("/docs", headers={"authorization": "bearer second"}).status_code == 200


def test_a_body_that_is_too_large_or_too_slow_is_refused(toy_folder):
    with scripted_server(toy_folder, body_bytes=1000, stall_seconds=0.5) as server:
        assert server.post(CHAT, user="x" * 1000).status_code == 413
        assert server.http.post(CHAT, content=iter([b" " * 600] * 2)).status_code == 413
        with server.send_raw(CHAT, BODIES[CHAT], missing_bytes=1) as connection:
            assert connection.recv(12) == b"HTTP/1.1 408"


def test_a_full_queue_answers_429_and_then_recovers(toy_folder):
    with scripted_server(toy_folder, queue=2) as server, ThreadPoolExecutor() as pool:
        server.engine.is_paused = True
        waiting = pool.submit(server.post, CHAT, n=2, max_tokens=1)
        wait_until(lambda: len(server.engine.requests) == 2)
        refused = server.post(MESSAGES, stream=True)
        server.engine.is_paused = False
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert refused.json()["error"]["type"] == "rate_limit_error"
        assert waiting.result().status_code == server.post(CHAT, max_tokens=1).status_code == 200


@both_ways
@each_dialect
def test_generation_ends_when_the_client_closes_its_socket(server, path, stream):
    server.engine.is_paused = True
    with server.send_raw(path, BODIES[path] | {"stream": stream}):
        wait_until(lambda: server.engine.running)
    wait_until(lambda: server.engine.cancelled == [server.engine.requests[0].id])


def test_a_client_that_stops_reading_holds_up_nobody_and_is_dropped(toy_folder, capfd):
    with scripted_server(toy_folder, max_model_len=10**6, stall_seconds=1, keep_alive_seconds=0.2) as server:
        server.engine.tokens_per_step, server.engine.step_seconds = 50, 0.005
        body = {"messages": HELLO, "stream": True, "logprobs": True, "top_logprobs": 20}
        with server.send_raw(CHAT, body):
            wait_until(lambda: server.engine.running)
            while not server.engine.cancelled:
                assert server.post(COMPLETIONS, max_tokens=2).json()["choices"][0]["text"] == " sunny sunny"
                assert server.engine.stats.generated_tokens < 900_000
        assert server.engine.cancelled == [server.engine.requests[0].id]
    assert "ASGI" not in capfd.readouterr().err


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, MESSAGES])
def test_a_waiting_stream_sends_keep_alives(toy_folder, path):
    with scripted_server(toy_folder, keep_alive_seconds=0.05) as server:
        server.engine.is_paused = True
        server.engine.will_say("Hi")
        with server.http.stream("POST", path, json=BODIES[path] | {"stream": True}) as response:
            lines = response.iter_lines()
            before = list(iter(lines.__next__, "event: ping" if path == MESSAGES else ": keep-alive"))
            server.engine.is_paused = False
            assert path != MESSAGES or before[0] == "event: message_start"
            assert '"H"' in "".join(lines)


def test_streams_flow_while_another_request_is_being_tokenised(server, monkeypatch):
    is_tokenising, may_finish = threading.Event(), threading.Event()
    encode = server.frontend.encode

    def slow_encode(text, *rest, **named):
        if "long" in text:
            is_tokenising.set()
            assert may_finish.wait(60)
        return encode(text, *rest, **named)

    monkeypatch.setattr(server.frontend, "encode", slow_encode)
    with ThreadPoolExecutor() as pool:
        long = pool.submit(server.post, RESPONSES, input="long", max_output_tokens=1)
        assert is_tokenising.wait(60)
        assert len(stream_data(server.post(COMPLETIONS, stream=True, max_tokens=5))) == 5
        may_finish.set()
        assert long.result().status_code == 200


def test_when_the_engine_dies_every_request_and_health_fail(toy_folder):
    with scripted_server(toy_folder) as server, ThreadPoolExecutor(8) as pool:
        server.engine.is_paused = True
        server.server._bridge._on_death = lambda: None  # so that /health can still be asked
        answers = {(p, s): pool.submit(server.post, p, stream=s) for p in BODIES for s in (False, True)}
        wait_until(lambda: len(server.engine.running) == 8)
        assert server.http.get("/health").status_code == 200
        server.engine.death = "Rank 0 hung."
        for (_, stream), answer in answers.items():
            response = answer.result()
            assert response.status_code == (200 if stream else 503)
            assert "Rank 0 hung." in json.dumps(stream_data(response)[-1] if stream else response.json())
        assert server.http.get("/health").status_code == server.post(CHAT).status_code == 503


@pytest.mark.parametrize(("timeout", "signals"), [(0, 1), (3600, 2)], ids=["the timeout", "a second signal"])
def test_requests_that_a_shutdown_cuts_off_get_their_apis_error(toy_folder, timeout, signals):
    with scripted_server(toy_folder, shutdown_timeout=timeout) as server, ThreadPoolExecutor(8) as pool:
        server.engine.is_paused = True
        answers = {(p, s): pool.submit(server.post, p, stream=s) for p in BODIES for s in (False, True)}
        wait_until(lambda: len(server.engine.running) == 8)
        for _ in range(signals):
            server.server.handle_exit(signal.SIGTERM, None)
        for (_, stream), answer in answers.items():
            response = answer.result()
            assert response.status_code == (200 if stream else 503)
            assert "shutting down" in json.dumps(stream_data(response)[-1] if stream else response.json())
        wait_until(lambda: not server.thread.is_alive())


def test_a_client_that_never_sends_its_body_cannot_hold_up_a_shutdown(toy_folder, monkeypatch):
    monkeypatch.setattr("tokenloom.server.http_server._SECONDS_TO_READ_AN_ERROR", 0)
    with (
        scripted_server(toy_folder, shutdown_timeout=0, stall_seconds=3600) as server,
        server.send_raw(CHAT, BODIES[CHAT], missing_bytes=1),
    ):
        wait_until(lambda: server.server.server_state.tasks)
        server.server.handle_exit(signal.SIGTERM, None)
        wait_until(lambda: not server.thread.is_alive())


def test_metrics_count_replies_and_their_timings(toy_folder):
    with scripted_server(toy_folder) as server:
        server.post(CHAT, n=2, max_tokens=3)
        assert server.metric("generation_tokens_total") == 6
        assert server.metric("time_to_first_token_seconds_count") == 2
        assert server.metric("request_time_per_output_token_seconds_count") == 2
        assert server.metric('request_success_total{finished_reason="length"}') == 2


def test_metrics_count_drafts(toy_folder):
    with scripted_server(toy_folder) as server:
        server.engine.tokens_per_step, stats = 4, server.engine.stats
        stats.draft_steps, stats.drafted_tokens, stats.accepted_tokens = 2, 8, 6
        assert server.post(CHAT, max_tokens=8).json()["usage"]["completion_tokens"] == 8
        names = ["drafts", "draft_tokens", "accepted_tokens"]
        assert [server.metric(f"spec_decode_num_{name}_total") for name in names] == [2, 8, 6]


def test_prompts_and_replies_stay_out_of_the_log(server, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("tokenloom"), "propagate", True)
    caplog.set_level(logging.DEBUG, "tokenloom")
    server.engine.will_say("secret")
    server.post(CHAT, messages=[{"role": "user", "content": "secret"}])
    server.post(CHAT, messages=[{"role": "secret"}])
    assert "generated" in caplog.text and "refused" in caplog.text and "secret" not in caplog.text
