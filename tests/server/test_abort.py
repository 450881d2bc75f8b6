"""A reply that the engine ends early is reported as unfinished, in each API's own words."""

import pytest

from tests.server.harness import BODIES, stream_data
from tests.text.scripted_engine import ABORT

CHAT, COMPLETIONS, RESPONSES, MESSAGES = BODIES


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("said", ["", " sunny", '<tool_call>\n{"name": "f", "arguments": {"x": '])
def test_an_aborted_reply_says_so(server, path, stream, said):
    server.engine.will_say([*server.engine.encode(said), ABORT])
    response = server.post(path, stream=stream)
    last = stream_data(response)[-2 if path == MESSAGES else -1] if stream else response.json()
    if path == RESPONSES:
        answer = last.get("response", last)
        assert (answer["status"], answer["incomplete_details"]) == ("incomplete", {"reason": "abort"})
    elif path == MESSAGES:
        assert last.get("delta", last)["stop_reason"] == "pause_turn"
    else:
        assert last["choices"][0]["finish_reason"] == "abort"
