"""Real checkpoints behind `tokenloom serve`."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import agents
import jsonschema
import pytest

from tests.server.harness import CITY
from tests.server.sdk_calls import complete, create_message, run_agent
from tests.server.served_process import served
from tokenloom.core.options import DEFAULT_MODEL

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SHORT = {"type": "string", "maxLength": 24}
SMALL = {"type": "integer", "minimum": 0, "maximum": 120}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def listing(item, **more):
    return {"type": "array", "items": item, "minItems": 1, "maxItems": 3, **more}


SCHEMAS = [
    record(name={"type": "string"}, age={"type": "integer"}),
    record(alive={"type": "boolean"}, nothing={"type": "null"}),
    record(colour={"enum": ["red", "green", None, 3]}),
    record(kind={"const": "person"}, height={"type": "number", "exclusiveMinimum": 0.5, "maximum": 2.5}),
    record(tags=listing(SHORT)),
    record(people=listing(record(name=SHORT, age=SMALL))),
    record(address=record(city=SHORT, place=record(floor=SMALL))),
    record(born={"type": "string", "format": "date"}, host={"type": "string", "format": "ipv4"}),
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{4}$"}),
    record(id={"type": "string", "format": "uuid"}),
    record(value={"anyOf": [SMALL, SHORT]}),
    record(pet={"oneOf": [record(kind={"const": "cat"}, lives=SMALL), record(kind={"const": "dog"})]}),
    {"allOf": [record(name=SHORT), record(age=SMALL)], "maxProperties": 2},
    record(owner={"$ref": "#/$defs/person"}) | {"$defs": {"person": record(name=SHORT)}},
    record(name=SHORT, nickname={"$ref": "#/properties/name"}, age=SMALL) | {"required": ["name"]},
    record(point={"type": "array", "prefixItems": [SMALL, {"type": "boolean"}], "items": False, "minItems": 2}),
    record(dozen={"type": "integer", "multipleOf": 12, "minimum": 13, "maximum": 999}),
    record(**{'größe "cm"': SMALL, "名前": {"type": ["string", "null"], "maxLength": 10}}),
    {"type": "object", "additionalProperties": SMALL, "minProperties": 1, "maxProperties": 2},
    listing({"type": "string", "minLength": 2, "maxLength": 8}),
]


@pytest.fixture(scope="module")
def smollm(tmp_path_factory):
    with served(DEFAULT_MODEL, tmp_path_factory.mktemp("smollm"), "--device", "cpu", "--seed", "0") as server:
        yield server


def test_smollm2_answers_through_the_openai_client_and_a_second_turn_hits_the_cache(smollm):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    fields = {"model": DEFAULT_MODEL, "messages": messages, "temperature": 0}
    first = smollm.openai.chat.completions.create(max_tokens=12, **fields)
    chunks = smollm.openai.chat.completions.create(max_tokens=12, stream=True, **fields)
    text = first.choices[0].message.content
    assert "Paris" in text and "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
    messages += [first.choices[0].message, {"role": "user", "content": "And of Italy?"}]
    second = smollm.openai.chat.completions.create(max_tokens=1, **fields)
    assert second.usage.prompt_tokens_details.cached_tokens == (first.usage.total_tokens - 1) // 16 * 16


def test_the_examples_on_the_clients_page_get_answers(smollm, capsys):
    page = (Path(__file__).parents[2] / "docs/clients.md").read_text().replace("http://127.0.0.1:8000", smollm.url)
    examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert len(examples) == 3
    for example in examples:
        exec(example, {})
        assert capsys.readouterr().out.strip()


def test_smollm2_returns_valid_json_for_twenty_schemas(smollm):
    def ask(schema):
        return smollm.openai.chat.completions.create(
            model=DEFAULT_MODEL,
            messages=[{"role": "user", "content": "Describe Ada, who is 36, in short JSON."}],
            response_format={"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}},
            temperature=0,
            max_tokens=200,
        )

    with ThreadPoolExecutor(len(SCHEMAS)) as pool:
        for schema, completion in zip(SCHEMAS, pool.map(ask, SCHEMAS), strict=True):
            [choice] = completion.choices
            assert choice.finish_reason == "stop", choice.message.content
            jsonschema.validate(json.loads(choice.message.content), schema, format_checker=jsonschema.FormatChecker())


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    with served(GRANITE, tmp_path_factory.mktemp("granite"), "--device", "cpu", "--max-model-len", "2048") as server:
        yield server


QUESTION = "What is the weather in Boston right now?"
ABOUT = "Get the current weather in a city."
FORECAST = "Light snow, 27 degrees"


@pytest.mark.opt_in
@pytest.mark.parametrize("stream", [False, True])
def test_granite_completes_a_tool_loop_with_the_openai_sdk(granite, stream):
    def ask():
        tools = [{"type": "function", "function": {"name": "get_weather", "description": ABOUT, "parameters": CITY}}]
        return complete(granite, stream, messages, GRANITE, tools=tools, temperature=0, max_tokens=80).choices[0]

    messages = [{"role": "user", "content": QUESTION}]
    first = ask()
    [call] = first.message.tool_calls
    assert (first.finish_reason, json.loads(call.function.arguments)) == ("tool_calls", {"city": "Boston"})
    messages += [first.message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": FORECAST}]
    assert "27" in ask().message.content


@pytest.mark.opt_in
@pytest.mark.parametrize("stream", [False, True])
def test_granite_completes_a_tool_loop_with_the_anthropic_sdk(granite, stream):
    def ask():
        tools = [{"name": "get_weather", "description": ABOUT, "input_schema": CITY}]
        return create_message(granite, stream, messages, 80, tools=tools, extra_body={"temperature": 0})

    messages = [{"role": "user", "content": QUESTION}]
    first = ask()
    use = first.content[-1]
    assert (first.stop_reason, use.input) == ("tool_use", {"city": "Boston"})
    result = {"type": "tool_result", "tool_use_id": use.id, "content": FORECAST}
    messages += [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    assert "27" in ask().content[0].text


@pytest.mark.opt_in
@pytest.mark.parametrize("stream", [False, True])
def test_granite_completes_a_tool_loop_with_the_agents_sdk(granite, stream):
    asked = []

    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        asked.append(city)
        return FORECAST

    answer = run_agent(granite, stream, agents.OpenAIResponsesModel, get_weather, QUESTION)
    assert asked == ["Boston"] and "27" in answer
