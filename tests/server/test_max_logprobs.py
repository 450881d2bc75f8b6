"""Each API lists as many logprobs as --max-logprobs allows."""

import msgspec
import pytest

from tests.server.harness import BODIES, scripted_server
from tests.text.toy_model import VOCAB_SIZE, write_toy_model

CHAT, COMPLETIONS, RESPONSES, MESSAGES = BODIES


@pytest.fixture(scope="module")
def generous(tmp_path_factory):
    with scripted_server(write_toy_model(tmp_path_factory.mktemp("toy")), prompt_logprobs=4 * VOCAB_SIZE) as server:
        yield server


def allow(server, count):
    server.engine.info = msgspec.structs.replace(server.engine.info, max_logprobs=count)


def ask(server, path, count):
    server.engine.will_say(" sunny")
    fields = {CHAT: {"logprobs": True, "top_logprobs": count}, COMPLETIONS: {"logprobs": count}}
    return server.post(path, return_tokens_as_token_ids=True, **fields.get(path, {"top_logprobs": count}))


def listed(response, path):
    answer = response.json()
    if path == RESPONSES:
        return len(answer["output"][0]["content"][0]["logprobs"][0]["top_logprobs"])
    logprobs = answer["choices"][0]["logprobs"]
    return len(logprobs["content"][0]["top_logprobs"] if path == CHAT else logprobs["top_logprobs"][0])


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, RESPONSES])
def test_the_limit_follows_the_option(generous, path):
    allow(generous, 30)
    assert listed(ask(generous, path, 30), path) == 30
    for count in (31, -1):
        refused = ask(generous, path, count)
        assert refused.status_code == 400 and "--max-logprobs" in refused.json()["error"]["message"]
    allow(generous, VOCAB_SIZE)
    assert listed(ask(generous, path, -1), path) == VOCAB_SIZE


@pytest.mark.parametrize("fields", [{"prompt_logprobs": -1}, {"echo": True, "logprobs": -1}], ids=str)
def test_the_whole_vocabulary_counts_against_the_limit_for_prompts(generous, fields):
    allow(generous, VOCAB_SIZE)
    assert generous.post(COMPLETIONS, prompt=[5] * 3, max_tokens=1, **fields).is_success
    refused = generous.post(COMPLETIONS, prompt=[5] * 4, max_tokens=1, **fields)
    assert refused.status_code == 400 and refused.json()["error"]["param"] == "prompt_logprobs"
