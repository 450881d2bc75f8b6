import json
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from tests.server.harness import BODIES, stream_data, wait_until
from tests.server.served_process import DUMMY, served

CHAT, COMPLETIONS, RESPONSES, MESSAGES = BODIES
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
TOOLS = {
    CHAT: {"tools": [{"function": {"name": "f", "parameters": SCHEMA}}], "tool_choice": "required"},
    COMPLETIONS: {"structured_outputs": {"json": SCHEMA}},
    RESPONSES: {"tools": [{"name": "f", "parameters": SCHEMA, "strict": True}]},
    MESSAGES: {"tools": [{"name": "f", "input_schema": SCHEMA}], "tool_choice": {"type": "any"}},
}
FAULTS = [{"temperature": -1}, {"stop_token_ids": [10**6]}, {"stream": "yes"}, {"cache_salt": []}]


def one_request(server, seed):
    """What became of it."""
    rng = random.Random(seed)
    path = rng.choice(list(BODIES))
    # A new text, but of known words: the tokeniser caches 10,000 in each thread, which would take hours to fill.
    text = "the weather is " * rng.randrange(30) + " ".join(str(rng.randrange(10**9)))
    limit = rng.randint(1, 40)
    body = {"prompt": text} if path == COMPLETIONS else {"input": text, "messages": [{"role": "user", "content": text}]}
    body |= {"max_tokens": limit, "max_output_tokens": limit, "stream": rng.random() < 0.5, "seed": seed}
    many = {"n": 3} if path in (CHAT, COMPLETIONS) else {}
    body |= rng.choice([{}, {}, TOOLS[path], many, {"stop": ["e"], "stop_sequences": ["e"]}, {"cache_salt": "t"}])
    fate = rng.random()
    if fate < 0.1:
        with server.send_raw(path, body | {"max_tokens": 500, "max_output_tokens": 500}, rng.choice([0, 0, 0, 5])):
            time.sleep(rng.random())
        return "left"
    if fate < 0.2:
        content = rng.choice([json.dumps(body)[:-1], json.dumps(body | rng.choice(FAULTS))])
        return f"malformed {server.http.post(path, content=content).status_code}"
    response = server.http.post(path, json=body)
    last = stream_data(response)[-1] if body["stream"] else response.json()
    assert not last.get("response", last).get("error"), last
    return f"good {response.status_code}"


def resident_mib(server):
    return [process.memory_info().rss / 2**20 for process in (psutil.Process(server.process.pid), *server.workers)]


def soak(folder, log_folder, thousands):
    """Each process's memory after every thousand requests. The pool is small, so that pages are reused."""
    outcomes, memory = Counter(), []
    with served(folder, log_folder, *DUMMY, "--num-gpu-blocks-override", "128") as server:
        for first in range(0, 1000 * thousands, 1000):
            with ThreadPoolExecutor(64) as pool:
                outcomes.update(pool.map(lambda seed: one_request(server, seed), range(first, first + 1000)))
            busy = ("kv_cache_used_pages", "num_requests_running", "num_requests_waiting")
            wait_until(lambda names=busy: not any(map(server.metric, names)))
            memory.append(resident_mib(server))
        print(outcomes, np.round(memory, 1).T)
        assert outcomes.keys() == {"good 200", "malformed 400", "left"}
        assert "Traceback" not in server.log.read_text()
    return np.array(memory)


def test_a_soak_of_mixed_requests_leaves_no_5xx_no_page_and_no_growth(toy_folder, tmp_path):
    middle, end = soak(toy_folder, tmp_path, 2)
    assert (end - middle < 16).all()


@pytest.mark.opt_in  # eight minutes
def test_a_long_soak_leaks_less_than_100_bytes_a_request(toy_folder, tmp_path):
    """Bounded stores fill in the first 20,000 requests. Medians hide the allocator's ups and downs."""
    memory = soak(toy_folder, tmp_path, 60)
    growth = np.median(memory[50:], 0) - np.median(memory[20:30], 0)
    assert (growth * 2**20 / 30_000 < 100).all(), growth
