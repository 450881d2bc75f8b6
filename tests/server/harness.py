"""A real server on loopback, in front of a scripted engine."""

import contextlib
import json
import socket
import threading
import time

import anthropic
import httpx
import openai

from tests.text.scripted_engine import ScriptedEngine
from tokenloom.core.errors import EngineDeadError
from tokenloom.core.options import engine_options
from tokenloom.server.exchange import ServedModel
from tokenloom.server.http_options import HttpOptions
from tokenloom.server.http_server import HttpServer
from tokenloom.server.limits import ServerLimits
from tokenloom.server.port import claim_port
from tokenloom.session.session import Session
from tokenloom.text.frontend import Frontend

HELLO = [{"role": "user", "content": "Hello"}]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
# The least that each dialect needs.
BODIES = {
    "/v1/chat/completions": {"messages": HELLO, "max_tokens": 2000},
    "/v1/completions": {"prompt": "Hello", "max_tokens": 2000},
    "/v1/responses": {"input": "Hello", "max_output_tokens": 2000},
    "/v1/messages": {"messages": HELLO, "max_tokens": 2000},
}


def says_call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def strict_json(text):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def stream_data(response):
    lines = [line.removeprefix("data: ") for line in response.text.split("\n") if line.startswith("data: ")]
    return [strict_json(line) for line in lines if line != "[DONE]"]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return result


class Clients:
    def __init__(self, url):
        self.url = url
        self.http = httpx.Client(base_url=url, timeout=60, trust_env=False, verify=False)
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key="key", max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=url, api_key="key", max_retries=0, timeout=120)

    def post(self, path, **fields):
        return self.http.post(path, content=json.dumps(BODIES.get(path, {}) | fields))

    def send_raw(self, path, body, missing_bytes=0):
        """A socket that has sent a request and read nothing."""
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(60)
        connection.connect(("127.0.0.1", self.http.base_url.port))
        data = json.dumps(body).encode()
        head = f"POST {path} HTTP/1.1\r\nHost: test\r\nContent-Length: {len(data) + missing_bytes}\r\n\r\n"
        connection.sendall(head.encode() + data)
        return connection

    def metric(self, name):
        lines = self.http.get("/metrics").text.splitlines()
        return next(float(line.rpartition(" ")[2]) for line in lines if line.startswith(f"tokenloom:{name} "))


@contextlib.contextmanager
def scripted_server(folder, api_keys=(), max_model_len=4096, options=None, shutdown_timeout=5, http=None, **limits):
    engine = ScriptedEngine(folder, max_model_len)
    frontend = Frontend(engine_options(folder, **options or {}))
    model = ServedModel(Session(frontend, engine), ["toy"], ServerLimits(**limits))
    server = HttpServer(model, HttpOptions(api_keys=api_keys, shutdown_timeout=shutdown_timeout, **http or {}))
    claimed = claim_port("127.0.0.1", 0)
    clients = Clients(f"http://127.0.0.1:{claimed.getsockname()[1]}")
    clients.engine, clients.frontend, clients.server = engine, frontend, server

    def serve():
        with contextlib.suppress(EngineDeadError):
            server.serve_on(claimed)

    clients.thread = threading.Thread(target=serve, daemon=True)
    clients.thread.start()
    wait_until(lambda: server.started)
    try:
        yield clients
    finally:
        server.should_exit = True
        clients.thread.join()
