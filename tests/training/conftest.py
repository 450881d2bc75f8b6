import socket

import pytest

from tests.oracle import save_random_model
from tests.server.served_process import served
from tests.vision.checkpoints import VOCAB_SIZE, toy_tokenizer

KEY = "trainer's key"


@pytest.fixture(scope="package")
def policy(tmp_path_factory):
    """A tiny Llama with a tokeniser: its folder, and transformers' model."""
    folder = tmp_path_factory.mktemp("policy")
    tokenizer = toy_tokenizer()
    tokenizer.eos_token = "<end_of_utterance>"
    tokenizer.save_pretrained(folder)
    return folder, save_random_model(folder, "llama", vocab_size=VOCAB_SIZE, max_position_embeddings=4096)


@pytest.fixture(scope="package")
def shared_server(policy, tmp_path_factory):
    flags = ["--weight-transfer-config", '{"backend": "gloo"}', "--enable-sleep-mode", "--api-key", KEY]
    flags += ["--logprobs-mode", "processed_logprobs", "--device", "cpu", "--dtype", "float32"]
    with served(policy[0], tmp_path_factory.mktemp("log"), *flags) as clients:
        clients.http.headers["Authorization"] = f"Bearer {KEY}"
        yield clients


@pytest.fixture
def server(shared_server, policy):
    """Awake, running, and with the policy's weights."""
    for path, body in [
        ("/wake_up", {}),
        ("/start_weight_update", {}),
        ("/update_weights", {"weight_dir": str(policy[0])}),
    ]:
        shared_server.post(path, **body).raise_for_status()
    for path in ("/finish_weight_update", "/resume"):
        shared_server.post(path).raise_for_status()
    return shared_server


@pytest.fixture
def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
