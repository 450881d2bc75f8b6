import json
import random

import agents
import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.server.harness import CITY, says_call, scripted_server, stream_data
from tests.server.sdk_calls import run_agent

PATH = "/v1/responses"
WEATHER = {"type": "function", "name": "weather", "parameters": CITY}
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
}
NAMESPACE = {"type": "namespace", "name": "maps", "description": "Maps.", "tools": [WEATHER, PATCH]}
ROME = says_call("weather", city="Rome")
THOUGHT = "<think>\nHm.\n</think>\n\n"
both_ways = pytest.mark.parametrize("stream", [False, True])


def create(server, stream, input="Hello", **fields):
    if not stream:
        return server.openai.responses.create(model="any-name", input=input, **fields)
    *_, last = server.openai.responses.create(model="any-name", input=input, stream=True, **fields)
    return last.response


@both_ways
@pytest.mark.parametrize("history", ["replayed", "replayed without ids", "referred to", "previous_response_id"])
def test_the_sdk_completes_a_tool_loop_and_each_turn_computes_only_what_is_new(server, stream, history):
    server.engine.will_say(f"{THOUGHT}One moment.\n{ROME}\n{ROME}", says_call("weather", city="Oslo"), "Sun.")
    items, cities, computed, previous = [{"role": "user", "content": "Hello"}], [], 0, None
    fields = {"tools": [WEATHER, {"type": "web_search"}], "instructions": "Be brief."}
    while True:
        response = create(server, stream, items, previous_response_id=previous, **fields)
        assert response.usage.input_tokens_details.cached_tokens == computed
        computed = response.usage.total_tokens
        if not (calls := [item for item in response.output if item.type == "function_call"]):
            break
        if history == "previous_response_id":
            items, previous = [], response.id
        elif history == "referred to":
            items += [{"type": "item_reference", "id": item.id} for item in response.output]
        else:
            items += [
                item.model_dump(exclude={"id", "status"} if "without" in history else None) for item in response.output
            ]
        cities += [json.loads(call.arguments)["city"] for call in calls]
        items += [{"type": "function_call_output", "call_id": call.call_id, "output": "Result"} for call in calls]
    assert (cities, response.output_text, response.status) == (["Rome", "Rome", "Oslo"], "Sun.", "completed")
    assert server.engine.prompt().count("Result") == 3 and "web_search" not in server.engine.prompt()


@both_ways
@pytest.mark.parametrize("api", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
def test_the_agents_sdk_completes_a_tool_loop(server, stream, api):
    server.engine.will_say(THOUGHT + ROME, says_call("weather", city="Oslo"), "Sun in both.")
    asked = []

    def weather(city: str) -> str:
        """The sky over a city."""
        asked.append(city)
        return f"Sun in {city}"

    assert (run_agent(server, stream, api, weather, "Weather?"), asked) == ("Sun in both.", ["Rome", "Oslo"])
    assert "Sun in Oslo" in server.engine.prompt()


def test_events_have_the_specified_order_and_fields_and_one_call_id(server):
    server.engine.tokens_per_step = 1000
    server.engine.will_say(*[f"{THOUGHT}Yes.\n{ROME}"] * 2)
    stream = stream_data(server.post(PATH, tools=[WEATHER], stream=True))
    events = [TypeAdapter(ResponseStreamEvent).validate_python(data) for data in stream]

    def item(stream):
        steps = [f"{stream}.delta", f"{stream}.done"]
        steps = ["content_part.added", *steps, "content_part.done"] if stream.endswith("text") else steps
        return ["output_item.added", *steps, "output_item.done"]

    items = [*item("reasoning_text"), *item("output_text"), *item("function_call_arguments")]
    assert [e.type.removeprefix("response.") for e in events] == ["created", "in_progress", *items, "completed"]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    added, delta, done, finished, completed = events[-5:]
    call = completed.response.output[2]
    assert added.item.call_id == finished.item.call_id == call.call_id
    assert added.item.id == delta.item_id == done.item_id == call.id
    assert (added.item.arguments, delta.delta, call.arguments) == ("", done.arguments, '{"city": "Rome"}')
    whole = Response.model_validate(server.post(PATH, tools=[WEATHER]).json())
    assert [item.type for item in whole.output] == ["reasoning", "message", "function_call"]
    assert whole.usage.output_tokens_details.reasoning_tokens > 0


@both_ways
def test_custom_and_namespace_tools_are_callable_and_replay_as_the_model_wrote_them(server, stream):
    said = [
        says_call("patch", input="a\n+b"),
        says_call("maps__weather", city="Rome"),
        says_call("maps__patch", input=""),
    ]
    server.engine.will_say("\n".join(said), "Done.")
    first = create(server, stream, tools=[PATCH, NAMESPACE])
    assert [(item.type, item.namespace, item.name) for item in first.output] == [
        ("custom_tool_call", None, "patch"),
        ("function_call", "maps", "weather"),
        ("custom_tool_call", "maps", "patch"),
    ]
    assert first.output[0].input == "a\n+b" and "start: /.+/" in server.engine.prompt()
    image = [{"type": "input_image", "image_url": "data:image/png;base64,AAAA"}]
    results = [{"type": f"{item.type}_output", "call_id": item.call_id, "output": image} for item in first.output]
    second = create(
        server, stream, [{"role": "user", "content": "Hello"}, *first.output, *results], tools=[PATCH, NAMESPACE]
    )
    assert second.usage.input_tokens_details.cached_tokens == first.usage.total_tokens
    assert server.engine.prompt().count("[image left out") == 3


def test_a_custom_tools_input_streams_and_joins_to_the_whole(server):
    rng = random.Random(0)
    for _ in range(10):
        text = "".join(rng.choices(['"', "\\", "\n", "é", "😀", "u", "d83d", "x"], k=20))
        server.engine.will_say(says_call("patch", input=text))
        events = stream_data(server.post(PATH, tools=[PATCH], stream=True))
        deltas = [event["delta"] for event in events if event["type"] == "response.custom_tool_call_input.delta"]
        assert len(deltas) > 5 and "".join(deltas) == events[-1]["response"]["output"][0]["input"] == text


@both_ways
def test_max_output_tokens_leaves_the_response_and_its_call_incomplete(server, stream):
    server.engine.will_say(ROME)
    response = create(server, stream, tools=[WEATHER], max_output_tokens=len(server.engine.encode(ROME)) - 6)
    assert response.status == response.output[0].status == "incomplete"
    assert response.incomplete_details.reason == "max_output_tokens"


@pytest.mark.parametrize(
    ("fields", "allowed", "forbidden"),
    [
        ({"text": {"format": {"type": "json_schema", "name": "place", "schema": CITY}}}, '{"city": "Rome"}', "{}"),
        ({"tools": [WEATHER, PATCH], "tool_choice": {"type": "function", "name": "weather"}}, ROME, "Text."),
    ],
)
def test_the_text_format_and_tool_choice_constrain_the_reply(server, fields, allowed, forbidden):
    server.engine.will_say(allowed, forbidden)
    assert [create(server, True, **fields).status for _ in range(2)] == ["completed", "failed"]


@pytest.mark.parametrize("bound", [{"stored_responses": 2}, {"stored_bytes": 25_000}])
def test_the_store_forgets_its_oldest_responses(toy_folder, bound):
    with scripted_server(toy_folder, **bound) as server:
        fields = {"max_output_tokens": 1, "metadata": {"padding": "x" * 10_000}}
        oldest, deleted, kept = (create(server, False, **fields) for _ in range(3))
        unstored = create(server, False, store=False, **fields)
        server.openai.responses.delete(deleted.id)
        assert server.openai.responses.retrieve(kept.id) == kept
        for response in (oldest, deleted, unstored):
            with pytest.raises(openai.NotFoundError, match=response.id):
                create(server, False, previous_response_id=response.id)


def test_tools_that_come_as_items_are_callable_and_later_ones_keep_the_cache(server):
    def offer(*tools):
        return {"type": "additional_tools", "role": "developer", "tools": tools}

    server.engine.will_say(ROME, says_call("maps__patch", input="x"))
    first = create(server, False, [offer(WEATHER), {"role": "user", "content": "Hello"}])
    assert first.output[0].name == "weather" and server.engine.prompt().startswith("<s><|im_start|>tools\n")
    result = {"type": "function_call_output", "call_id": first.output[0].call_id, "output": "Sun."}
    second = create(server, False, [result, offer(NAMESPACE)], previous_response_id=first.id, tool_choice="required")
    assert (second.output[0].namespace, second.output[0].input) == ("maps", "x")
    assert second.usage.input_tokens_details.cached_tokens == first.usage.total_tokens
    assert "maps__patch" in server.engine.prompt().rpartition("Sun.")[2]


def test_a_waiting_stream_sends_events_that_add_nothing_before_and_inside_an_item(toy_folder):
    with scripted_server(toy_folder, keep_alive_seconds=0.05) as server:
        server.engine.is_paused = True
        with server.openai.responses.stream(model="any", input="Hello", max_output_tokens=2) as stream:
            events = iter(stream)
            assert [next(events).type for _ in range(4)][1:] == ["response.in_progress"] * 3
            server.engine.steps_before_pause, server.engine.is_paused = 1, False
            deltas = (event.delta for event in events if event.type == "response.output_text.delta")
            assert [next(deltas) for _ in range(3)] == [" sunny", "", ""]
            server.engine.is_paused = False
            assert "".join(deltas) == " sunny"
