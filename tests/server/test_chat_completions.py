import json

import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.server.harness import CITY, HELLO, says_call, stream_data, strict_json
from tests.server.sdk_calls import complete

PATH = "/v1/chat/completions"
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "now"}},
]
ROME, NOW = says_call("weather", city="Rome"), says_call("now")
both_ways = pytest.mark.parametrize("stream", [False, True])


@both_ways
def test_the_sdk_completes_a_tool_loop_and_each_turn_computes_only_what_is_new(server, stream):
    server.engine.will_say(
        f"<think>\nHm.\n</think>\n\n{ROME}\n{NOW}", "Also:\n" + says_call("weather", city="Oslo"), "Sun."
    )
    messages, calls, computed = list(HELLO), [], 0
    while True:
        completion = complete(server, stream, messages, tools=TOOLS)
        assert completion.usage.prompt_tokens_details.cached_tokens == computed
        computed, [choice] = completion.usage.total_tokens, completion.choices
        if choice.finish_reason != "tool_calls":
            break
        messages.append(choice.message.model_dump())
        for call in choice.message.tool_calls:
            calls.append((call.function.name, json.loads(call.function.arguments)))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": f"result {len(calls)}"})
    assert calls == [("weather", {"city": "Rome"}), ("now", {}), ("weather", {"city": "Oslo"})]
    assert (choice.message.content, choice.finish_reason) == ("Sun.", "stop")
    assert messages[1]["reasoning"] == messages[1]["reasoning_content"] == "Hm."
    assert "result 3" in server.engine.prompt()


@pytest.mark.parametrize("tokens_per_step", [1, 1000])
def test_streamed_calls_have_indexes_0_and_1_and_one_id_each(server, tokens_per_step):
    server.engine.tokens_per_step = tokens_per_step
    server.engine.will_say(ROME + NOW)
    response = server.post(PATH, tools=TOOLS, stream=True, stream_options={"include_usage": True})
    chunks = [ChatCompletionChunk.model_validate(data) for data in stream_data(response)]
    assert response.text.endswith("data: [DONE]\n\n")
    assert chunks[0].choices[0].delta.role == "assistant"
    assert (chunks[-2].choices[0].finish_reason, chunks[-1].choices) == ("tool_calls", [])
    calls = [call for chunk in chunks[:-1] for call in chunk.choices[0].delta.tool_calls or ()]
    assert [(call.index, call.function.name) for call in calls if call.id] == [(0, "weather"), (1, "now")]
    arguments = [[call.function.arguments for call in calls if call.index == index] for index in (0, 1)]
    assert list(map("".join, arguments)) == ['{"city": "Rome"}', "{}"]
    assert (len(arguments[0]) > 5) == (tokens_per_step == 1)


@both_ways
def test_max_tokens_inside_the_arguments_finishes_with_length(server, stream):
    server.engine.will_say(ROME)
    limit = len(server.engine.encode(ROME[: ROME.index('me"}')]))
    [choice] = complete(server, stream, tools=TOOLS, max_tokens=limit).choices
    assert (choice.finish_reason, choice.message.tool_calls[0].function.arguments) == ("length", '{"city": "Ro')


@both_ways
def test_a_stop_string_ends_the_reply_and_the_engines_request(server, stream):
    server.engine.step_seconds = 0.001
    server.engine.will_say("a END b" + " sunny" * 900)
    [choice] = complete(server, stream, stop="END").choices
    assert (choice.message.content, choice.finish_reason) == ("a ", "stop")
    assert server.engine.cancelled == [server.engine.requests[0].id]


@both_ways
def test_n_replies_keep_their_indexes_and_share_the_prompt(server, stream):
    server.engine.will_say("one", "two two")
    completion = complete(server, stream, n=2)
    assert [choice.message.content for choice in completion.choices] == ["one", "two two"]
    assert completion.usage.prompt_tokens == len(server.engine.requests[0].prompt_token_ids)


def test_parallel_calls_can_be_switched_off(server):
    server.engine.will_say(ROME + NOW)
    [choice] = complete(server, False, tools=TOOLS, parallel_tool_calls=False).choices
    assert (len(choice.message.tool_calls), choice.finish_reason) == (1, "tool_calls")


def test_tool_choice_none_keeps_the_prompt_and_parses_no_call(server):
    server.engine.will_say(ROME, ROME)
    complete(server, False, tools=TOOLS)
    assert complete(server, False, tools=TOOLS, tool_choice="none").choices[0].message.tool_calls is None
    assert server.engine.prompt(0) == server.engine.prompt(1)


@pytest.mark.parametrize(
    ("choice", "allowed", "forbidden"),
    [
        ("required", ROME, "Text."),
        (TOOLS[1], NOW, ROME),
        ({"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[1:]}}, "Text.", ROME),
    ],
)
def test_tool_choice_constrains_the_reply(server, choice, allowed, forbidden):
    server.engine.will_say(allowed, forbidden)
    complete(server, False, tools=TOOLS, tool_choice=choice)
    with pytest.raises(openai.BadRequestError, match="grammar forbids"):
        complete(server, False, tools=TOOLS, tool_choice=choice)


def test_a_schema_on_a_reasoning_model_leaves_the_reasoning_free(server):
    server.engine.will_say('Anything.\n</think>\n\n{"city": "Rome"}', "Anything.\n</think>\n\nRome")
    form = {"type": "json_schema", "json_schema": {"name": "place", "schema": CITY}}
    fields = {"response_format": form, "chat_template_kwargs": {"open_thinking": True}}
    message = server.post(PATH, **fields).json()["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == ("Anything.", '{"city": "Rome"}')
    assert "grammar forbids" in stream_data(server.post(PATH, stream=True, **fields))[-1]["error"]["message"]


def test_logprobs_hold_each_tokens_bytes_and_minus_infinity_is_valid_json(server):
    server.engine.will_say("é", "é")
    whole = strict_json(server.post(PATH, logprobs=True, top_logprobs=2).text)
    entries = ChatCompletion.model_validate(whole).choices[0].logprobs.content
    assert bytes(entries[0].bytes + entries[1].bytes).decode() == "é"
    assert [top.logprob for top in entries[0].top_logprobs] == [-server.engine.encode("é")[0] / 1000, -9999]
    chunks = stream_data(server.post(PATH, logprobs=True, top_logprobs=2, stream=True))
    streamed = [entry for chunk in chunks[1:] for entry in chunk["choices"][0]["logprobs"]["content"]]
    assert streamed == whole["choices"][0]["logprobs"]["content"]


@pytest.mark.parametrize("max_tokens", [None, 10**9])
def test_a_null_or_huge_max_tokens_becomes_the_room_that_is_left(server, max_tokens):
    server.engine.will_say("Hi")
    assert server.post(PATH, max_tokens=max_tokens, some_new_field=1).status_code == 200
    [request] = server.engine.requests
    assert request.max_tokens == 4096 - len(request.prompt_token_ids)


def test_vllms_own_fields_reach_the_engine_and_ids_come_back(server):
    fields = {"top_k": 5, "min_p": 0.1, "ignore_eos": True, "seed": 3, "logit_bias": {"7": -100}, "cache_salt": "t"}
    answer = server.post(PATH, max_completion_tokens=2, return_token_ids=True, **fields).json()
    [request] = server.engine.requests
    sampling = request.sampling
    assert (sampling.top_k, sampling.min_p, sampling.seed, sampling.logit_bias) == (5, 0.1, 3, {7: -100})
    assert (request.stop_token_ids, request.cache_salt) == ([], "t")
    assert answer["prompt_token_ids"] == request.prompt_token_ids
    assert answer["choices"][0]["token_ids"] == server.engine.encode(" sunny sunny")


def test_an_image_from_the_user_is_refused_and_one_from_a_tool_becomes_a_notice(server):
    image = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]
    with pytest.raises(openai.BadRequestError, match="image_url"):
        complete(server, False, [{"role": "user", "content": image}])
    complete(server, False, [*HELLO, {"role": "tool", "tool_call_id": "c", "content": image}], max_tokens=1)
    assert "[image left out" in server.engine.prompt()


def test_a_wrong_model_name_is_not_found_and_the_right_one_is_listed(server):
    with pytest.raises(openai.NotFoundError, match="This server has toy"):
        server.openai.chat.completions.create(model="other", messages=HELLO)
    assert [model.id for model in server.openai.models.list()] == ["toy"]
    assert [model.id for model in server.anthropic.models.list()] == ["toy"]
