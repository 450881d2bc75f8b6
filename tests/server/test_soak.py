import json
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil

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
    text = "the weather is " * rng.randrange(30) + str(rng.random())
    limit = rng.randint(1, 40)
    body = {"prompt": text} if path == COMPLETIONS else {"input": text, "messages": [{"role": "user", "content": text}]}
    body |= {"max_tokens": limit, "max_output_tokens": limit, "stream": rng.random() < 0.5, "seed": seed}
    body |= rng.choice([{}, {}, TOOLS[path], {"n": 3}, {"stop": ["e"], "stop_sequences": ["e"]}, {"cache_salt": "t"}])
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


def test_a_soak_of_mixed_requests_leaves_no_5xx_no_page_and_no_growth(toy_folder, tmp_path):
    """The pool is small, so that pages are reused. Memory is compared between the middle and the end."""
    outcomes, memory = Counter(), []
    with served(toy_folder, tmp_path, *DUMMY, "--num-gpu-blocks-override", "128") as server:
        for seeds in (range(1000), range(1000, 2000)):
            with ThreadPoolExecutor(64) as pool:
                outcomes.update(pool.map(lambda seed: one_request(server, seed), seeds))
            busy = ("kv_cache_used_pages", "num_requests_running", "num_requests_waiting")
            wait_until(lambda names=busy: not any(map(server.metric, names)))
            memory.append(resident_mib(server))
        print(outcomes, memory)
        assert outcomes.keys() == {"good 200", "malformed 400", "left"}
        assert all(after - before < 16 for before, after in zip(*memory, strict=True)), memory
        assert "Traceback" not in server.log.read_text()
