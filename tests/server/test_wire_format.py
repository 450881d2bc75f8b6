"""Answers and events hold every field that their specs require, in a form that any line reader takes."""

import json

import anthropic.types
import openai.types
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from tests.server.harness import BODIES, CITY, says_call, stream_data

CHAT, COMPLETIONS, RESPONSES, MESSAGES = BODIES
REPLY = f"<think>\nHm.\n</think>\n\nYes é.\n{says_call('weather', city='Rome')}"
# The Open Responses spec's ResponseResource. OpenAI's SDK has most of them as optional.
_RESPONSE_FIELDS = """
    id object created_at completed_at status incomplete_details model previous_response_id instructions output error
    tools tool_choice truncation parallel_tool_calls text top_p presence_penalty frequency_penalty top_logprobs
    temperature reasoning usage max_output_tokens max_tool_calls store background service_tier metadata
    safety_identifier prompt_cache_key
"""


def strictly(shape, data):
    return TypeAdapter(shape).validate_json(json.dumps(data), strict=True)


def unset_fields(value):
    """Anthropic's spec requires the fields that its SDK types as optional, with null where they have no value."""
    if isinstance(value, list):
        return {name for item in value for name in unset_fields(item)}
    if not isinstance(value, BaseModel):
        return set()
    return (type(value).model_fields.keys() - value.model_fields_set) | unset_fields([*vars(value).values()])


def answers(server, path, **fields):
    server.engine.will_say(REPLY, REPLY)
    return server.post(path, **fields).json(), stream_data(server.post(path, stream=True, **fields))


@pytest.mark.parametrize("max_tokens", [12, 200])
def test_messages_and_their_events_have_every_field_of_the_sdks_types(server, max_tokens):
    whole, events = answers(server, MESSAGES, max_tokens=max_tokens, tools=[{"name": "weather", "input_schema": CITY}])
    read = [strictly(anthropic.types.Message, whole), *strictly(list[anthropic.types.RawMessageStreamEvent], events)]
    assert unset_fields(read) <= {"toolset_name"}  # only for a tool of a toolset
    assert unset_fields(strictly(anthropic.types.ErrorResponse, server.post(MESSAGES, messages=[]).json())) == set()


@pytest.mark.parametrize("max_tokens", [12, 200])
def test_responses_and_their_events_have_every_field_of_the_spec(server, max_tokens):
    fields = {"tools": [{"name": "weather"}], "reasoning": {"effort": "low"}, "top_logprobs": 1}
    whole, events = answers(server, RESPONSES, max_output_tokens=max_tokens, **fields)
    strictly(Response, whole)
    strictly(list[ResponseStreamEvent], events)
    for response in [whole, *(event["response"] for event in events if "response" in event)]:
        assert set(_RESPONSE_FIELDS.split()) <= response.keys()
        assert {"effort", "summary"} <= response["reasoning"].keys() and "format" in response["text"]
        assert response["tools"][0].keys() == {"type", "name", "description", "parameters", "strict"}
        assert (response["completed_at"] is None) == (response["status"] != "completed")


def test_chat_completions_completions_and_models_fit_the_sdks_types(server):
    tools = [{"type": "function", "function": {"name": "weather"}}]
    whole, chunks = answers(server, CHAT, tools=tools, logprobs=True, stream_options={"include_usage": True})
    strictly(ChatCompletion, whole)
    strictly(list[ChatCompletionChunk], chunks)
    strictly(openai.types.Completion, answers(server, COMPLETIONS, logprobs=1)[0])
    [entry] = server.http.get("/v1/models").json()["data"]
    strictly(openai.types.Model, entry)
    assert unset_fields(strictly(anthropic.types.ModelInfo, entry)) == set()


@pytest.mark.parametrize("tokens_per_step", [1, 1000])
def test_in_responses_a_parts_logprobs_spell_its_text(server, tokens_per_step):
    def spelled(entries):
        return bytes(byte for entry in entries for byte in entry["bytes"]).decode()

    server.engine.tokens_per_step = tokens_per_step
    whole, events = answers(server, RESPONSES, tools=[{"name": "weather"}], include=["message.output_text.logprobs"])
    for response in (whole, events[-1]["response"]):
        [part] = response["output"][1]["content"]
        assert spelled(part["logprobs"]) == part["text"] == "Yes é."
    deltas = [event for event in events if event["type"] == "response.output_text.delta"]
    assert spelled(entry for event in deltas for entry in event["logprobs"]) == "Yes é."


@pytest.mark.parametrize("path", BODIES)
def test_no_line_reader_splits_an_event(server, path):
    text = "a\u2028b\u2029c\x85d\x0be\x1cf\rg"
    server.engine.tokens_per_step = 1000
    server.engine.will_say(text)
    response = server.post(path, stream=True)
    assert response.text.splitlines() == response.text.split("\n")[:-1]
    assert json.dumps(text) in json.dumps(stream_data(response))
