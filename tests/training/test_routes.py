"""The training routes, on a real server."""

import copy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.oracle import random_prompts, randomize, reference_logprobs
from tests.server.harness import scripted_server, stream_data, wait_until
from tests.server.served_process import served
from tests.text.toy_model import write_toy_model
from tokenloom.parallel.broadcast import BroadcastGroup

[PROMPT] = random_prompts(40)
GENERATE = "/inference/v1/generate"
POSTS = ["pause", "resume", "sleep", "wake_up", "reset_prefix_cache", "init_weight_transfer_engine", "update_weights"]
POSTS += ["start_weight_update", "finish_weight_update", "reset_encoder_cache"]
GETS = ["server_info", "get_world_size", "is_sleeping", "is_paused"]


@pytest.fixture(scope="module")
def newer(policy):
    return randomize(copy.deepcopy(policy[1]), seed=1)


def generate(server, max_tokens=4, **fields):
    params = {"max_tokens": max_tokens, "temperature": 0, "logprobs": 1, "ignore_eos": True, "output_kind": 2}
    return server.post(GENERATE, token_ids=PROMPT, sampling_params=params, **fields)


def assert_is_from(model, response, first=0):
    [choice] = response.raise_for_status().json()["choices"]
    token_ids, entries = choice["token_ids"], choice["logprobs"]["content"]
    expected = reference_logprobs(model, PROMPT + token_ids)[len(PROMPT) - 1 :][range(len(token_ids)), token_ids]
    assert [entry["token_id"] for entry in entries] == token_ids
    assert [entry["logprob"] for entry in entries][first:] == pytest.approx(expected.tolist()[first:], abs=2e-4)


def assert_refused(response, status, said):
    assert (response.status_code, said in response.text) == (status, True), response.text


def join(server, port):
    info = {"master_address": "127.0.0.1", "master_port": port, "rank_offset": 1, "world_size": 2}
    with ThreadPoolExecutor() as threads:
        joined = threads.submit(server.post, "/init_weight_transfer_engine", init_info=info)
        group = BroadcastGroup("gloo", "127.0.0.1", port, 0, 2, 60)
        joined.result().raise_for_status()
    return group


def update_info(pairs):
    names, tensors = zip(*pairs, strict=True)
    return {"names": names, "dtype_names": [str(x.dtype) for x in tensors], "shapes": [x.shape for x in tensors]}


def broadcast(server, group, pairs):
    with ThreadPoolExecutor() as threads:
        received = threads.submit(server.post, "/update_weights", update_info=update_info(pairs))
        for _, tensor in pairs:
            group.broadcast(tensor.detach())
        return received.result()


def test_the_routes_need_a_flag_and_the_key(server, tmp_path):
    requests = [("POST", name) for name in POSTS] + [("GET", name) for name in GETS]
    for method, name in requests:
        assert httpx.request(method, f"{server.url}/{name}", trust_env=False).status_code == 401
    with scripted_server(write_toy_model(tmp_path)) as plain:
        assert {plain.http.request(method, f"/{name}").status_code for method, name in requests} == {404}


def test_tokens_go_in_and_come_out(server, policy):
    whole = generate(server, request_id="mine")
    assert_is_from(policy[1], whole)
    assert "mine" in whole.json()["request_id"]
    chunks = [chunk for chunk in stream_data(generate(server, stream=True)) if isinstance(chunk, dict)]
    assert [id_ for chunk in chunks for id_ in chunk["choices"][0]["token_ids"]] == whole.json()["choices"][0][
        "token_ids"
    ]


def test_a_folder_replaces_the_weights_and_a_wrong_one_does_not(server, policy, newer, tmp_path):
    assert_is_from(policy[1], generate(server))
    (tmp_path / "pytorch_model.bin").write_bytes(b"a pickle")
    assert_refused(server.post("/update_weights", weight_dir=str(tmp_path)), 400, "Pickled")
    assert_refused(server.post("/update_weights", weight_dir="no/folder"), 400, "not a folder")
    assert_is_from(policy[1], generate(server))
    newer.save_pretrained(tmp_path, max_shard_size="40KB")
    server.post("/update_weights", weight_dir=str(tmp_path)).raise_for_status()
    assert_is_from(newer, generate(server))


def test_a_request_waits_for_the_buckets_of_an_update(server, newer, free_port):
    group, pairs = join(server, free_port), list(newer.named_parameters())
    server.post("/start_weight_update").raise_for_status()
    broadcast(server, group, pairs[:7]).raise_for_status()
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(generate, server)
        wait_until(lambda: server.metric("num_requests_waiting") == 1)
        broadcast(server, group, pairs[7:]).raise_for_status()
        server.post("/finish_weight_update").raise_for_status()
        assert_is_from(newer, waiting.result())


def test_an_update_that_is_cut_short_or_wrong_stops_serving(server, policy, newer, free_port):
    group, pairs = join(server, free_port), list(newer.named_parameters())
    assert_refused(broadcast(server, group, [("model.unknown", pairs[0][1]), *pairs]), 400, "no place for model.unk")
    assert_is_from(policy[1], generate(server))

    server.post("/start_weight_update").raise_for_status()
    broadcast(server, group, pairs[:7]).raise_for_status()
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(generate, server)
        wait_until(lambda: server.metric("num_requests_waiting") == 1)
        assert_refused(server.post("/finish_weight_update"), 400, "lacks")
        assert_refused(waiting.result(), 503, "broke off")
    assert_refused(generate(server), 503, "broke off")
    assert_refused(server.post("/finish_weight_update", partial=True), 400, "No update is open")
    assert server.http.get("/health").status_code == 200
    broadcast(server, group, pairs).raise_for_status()
    assert_is_from(newer, generate(server))


TRAINER = """
import os, sys, torch, torch.distributed as dist
dist.init_process_group("gloo", f"tcp://127.0.0.1:{sys.argv[1]}", rank=0, world_size=2)
dist.broadcast(torch.full([48], 0.5), 0)
sys.stdin.read()
os._exit(0)
"""


def test_a_trainer_may_use_plain_torch_distributed_and_may_die(server, policy, free_port):
    halved = copy.deepcopy(policy[1])
    info = update_info([("model.norm.weight", halved.model.norm.weight.data.fill_(0.5))])
    with subprocess.Popen([sys.executable, "-c", TRAINER, str(free_port)], stdin=subprocess.PIPE):
        where = {"master_address": "127.0.0.1", "master_port": free_port, "rank_offset": 1, "world_size": 2}
        server.post("/init_weight_transfer_engine", init_info=where).raise_for_status()
        server.post("/start_weight_update").raise_for_status()
        server.post("/update_weights", update_info=info).raise_for_status()
        server.post("/finish_weight_update", partial=True).raise_for_status()
    assert_refused(server.post("/update_weights", update_info=info), 400, "broke off")
    assert_refused(server.post("/update_weights", update_info=info), 400, "No trainer is joined")
    assert_is_from(halved, generate(server))


@pytest.mark.parametrize("mode", ["abort", "wait", "keep"])
def test_a_pause_ends_drains_or_keeps_requests(server, newer, policy, tmp_path, mode):
    newer.save_pretrained(tmp_path)
    before, length = server.metric("generation_tokens_total"), 4000 if mode == "abort" else 300
    with ThreadPoolExecutor() as threads:
        running = threads.submit(generate, server, length)
        wait_until(lambda: server.metric("generation_tokens_total") > before)
        server.post(f"/pause?mode={mode}&clear_cache=false").raise_for_status()
        assert server.http.get("/is_paused").json() == {"is_paused": True}
        if mode != "keep":
            assert_is_from(policy[1], running.result())
            assert running.result().json()["choices"][0]["finish_reason"] == {"abort": "abort", "wait": "length"}[mode]
        later = threads.submit(generate, server)
        server.post("/update_weights", weight_dir=str(tmp_path)).raise_for_status()
        wait_until(lambda: server.metric("num_requests_waiting") == 1 + (mode == "keep"))
        so_far = int(server.metric("generation_tokens_total") - before)
        server.post("/resume").raise_for_status()
        assert_is_from(newer, later.result())
        if mode == "keep":
            assert so_far < length
            assert_is_from(newer, running.result(), first=so_far)


def test_sleep_and_waking(server, policy):
    server.post("/sleep?level=1").raise_for_status()
    assert_refused(generate(server), 503, "sleeps")
    server.post("/wake_up?tags=weights").raise_for_status()
    assert server.http.get("/is_sleeping").json() == {"is_sleeping": True}
    server.post("/wake_up?tags=kv_cache").raise_for_status()
    assert server.http.get("/is_sleeping").json() == {"is_sleeping": False}
    assert_is_from(policy[1], generate(server))
    assert generate(server).json()["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
    assert server.post("/reset_prefix_cache").json() == {"success": True}
    assert generate(server).json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 0


ONE = {"names": ["model.norm.weight"], "dtype_names": ["float32"], "shapes": [[48]]}


@pytest.mark.parametrize(
    ("path", "body", "said"),
    [
        ("/sleep?level=3", {}, "level must be"),
        ("/sleep?level=x", {}, "Bad value for level"),
        ("/sleep", {"level": 2}, "level"),
        ("/pause?modus=keep", {}, "modus"),
        ("/wake_up?tags=all", {}, "'all'"),
        ("/update_weights", {}, "either"),
        ("/update_weights", {"update_info": ONE | {"packed": True}}, "packed"),
        ("/update_weights", {"update_info": ONE | {"shapes": []}}, "differ in length"),
        ("/update_weights", {"update_info": ONE | {"dtype_names": ["load"]}}, "dtype load"),
        ("/update_weights", {"update_info": ONE | {"dtype_names": ["qint8"]}}, "dtype qint8"),
        ("/update_weights", {"update_info": ONE | {"shapes": [[2**40] * 3]}}, "no model's tensor"),
        ("/update_weights", {"update_info": ONE | {"ipc_handles_pickled": "gA=="}}, "ipc_handles_pickled"),
    ],
)
def test_a_bad_call_names_its_fault_and_changes_nothing(server, policy, path, body, said):
    assert_refused(server.post(path, **body), 400, said)
    assert_is_from(policy[1], generate(server))


def test_a_shutdown_does_not_wait_for_requests_that_a_pause_holds(policy, tmp_path):
    flags = ["--enable-training-routes", "--device", "cpu", "--shutdown-timeout", "3600"]
    with served(policy[0], tmp_path, *flags) as server, ThreadPoolExecutor() as threads:
        server.post("/pause").raise_for_status()
        held = threads.submit(generate, server)
        wait_until(lambda: server.metric("num_requests_waiting") == 1)
        server.process.terminate()
        assert_refused(held.result(), 503, "shutting down")
        assert server.process.wait(60) == 0
