"""Two hosts, played by network namespaces that a veth pair joins. It needs root and iproute2."""

import json
import os
import subprocess
import sys

import psutil
import pytest

from tests.oracle import reference_logprobs, save_random_model
from tests.server.harness import wait_until
from tests.server.served_process import is_gone
from tests.text.toy_model import write_toy_model

pytestmark = pytest.mark.opt_in

ADDRESSES = ["192.0.2.1", "192.0.2.2"]
CLIENT = """
import httpx, json, sys
print(httpx.post("http://127.0.0.1:8000/v1/completions", json=json.loads(sys.argv[1]), trust_env=False).text)
"""


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


@pytest.fixture
def hosts():
    names = [f"tokenloom-{os.getpid()}-{host}" for host in range(2)]
    try:
        for name in names:
            ip(f"netns add {name}")
        ip(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            for command in (f"address add {address}/24 dev wire", "link set wire up", "link set lo up"):
                ip(f"-n {name} {command}")
        yield [["ip", "netns", "exec", name, sys.executable] for name in names]
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


def test_two_torchrun_hosts_serve_a_request(hosts, tmp_path):
    model = save_random_model(write_toy_model(tmp_path), "llama", vocab_size=512)
    log = tmp_path / "log"
    launch = f"-m torch.distributed.run --nnodes 2 --nproc-per-node 1 --master-addr {ADDRESSES[0]}".split()
    serve = ["-m", "tokenloom", "serve", str(tmp_path), "--device", "cpu", "-tp", "2"]
    with log.open("w") as stream:
        settings = {"stdout": stream, "stderr": stream, "env": os.environ | {"GLOO_SOCKET_IFNAME": "wire"}}
        agents = [
            subprocess.Popen([*python, *launch, "--node-rank", str(rank), *serve], **settings)
            for rank, python in enumerate(hosts)
        ]
    try:
        wait_until(lambda: "Serving" in log.read_text() or any(a.poll() is not None for a in agents), seconds=300)
        assert "Serving" in log.read_text(), log.read_text()
        body = {"prompt": [5, 6, 7], "temperature": 0, "max_tokens": 6, "ignore_eos": True, "return_token_ids": True}
        answer = subprocess.run([*hosts[0], "-c", CLIENT, json.dumps(body)], capture_output=True, check=True)
        reply = json.loads(answer.stdout)["choices"][0]["token_ids"]
        assert reply == reference_logprobs(model, [5, 6, 7, *reply])[2:8].argmax(-1).tolist()

        started = [process for agent in agents for process in psutil.Process(agent.pid).children(recursive=True)]
        psutil.Process(agents[0].pid).children()[0].terminate()
        assert [agent.wait(120) for agent in agents] == [0, 0], log.read_text()
        assert all(map(is_gone, started))
    finally:
        for agent in agents:
            agent.terminate()
            agent.wait()
