import anthropic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from pydantic import TypeAdapter

from tests.server.harness import CITY, HELLO, says_call, stream_data
from tests.server.sdk_calls import create_message

PATH = "/v1/messages"
TOOLS = [
    {"name": "weather", "description": "The sky.", "input_schema": CITY},
    {"name": "now", "input_schema": {"type": "object"}},
    {"type": "web_search_20250305", "name": "web_search"},
]
ROME = says_call("weather", city="Rome")
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
both_ways = pytest.mark.parametrize("stream", [False, True])


def prompt_tokens(usage):
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


@both_ways
def test_the_sdk_completes_a_tool_loop_and_each_turn_computes_only_what_is_new(server, stream):
    first = f"<think>\nHm.\n</think>\n\nOne moment.\n{ROME}\n{says_call('now')}"
    server.engine.will_say(first, says_call("weather", city="Oslo"), "Sun.")
    messages, calls, computed = list(HELLO), [], 0
    while True:
        message = create_message(
            server, stream, messages, tools=TOOLS, thinking={"type": "enabled", "budget_tokens": 1024}
        )
        assert message.usage.cache_read_input_tokens == computed
        computed = prompt_tokens(message.usage) + message.usage.output_tokens
        if message.stop_reason != "tool_use":
            break
        uses = [block for block in message.content if block.type == "tool_use"]
        calls += [(use.name, use.input) for use in uses]
        results = [{"type": "tool_result", "tool_use_id": use.id, "content": f"{use.name} result"} for use in uses]
        messages += [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
    assert calls == [("weather", {"city": "Rome"}), ("now", {}), ("weather", {"city": "Oslo"})]
    assert [block.type for block in messages[1]["content"]] == ["thinking", "text", "tool_use", "tool_use"]
    assert (message.content[0].text, message.stop_reason, message.model) == ("Sun.", "end_turn", "any-name")
    assert "now result" in server.engine.prompt() and "web_search" not in server.engine.prompt()


def test_events_have_the_specified_order_and_fields(server):
    server.engine.tokens_per_step = 1000
    server.engine.will_say(*[f"<think>Hm.</think>Yes.{ROME}"] * 2)
    response = server.post(PATH, tools=TOOLS, stream=True)
    events = [TypeAdapter(RawMessageStreamEvent).validate_python(data) for data in stream_data(response)]
    block = ["content_block_start", "content_block_delta", "content_block_stop"]
    thinking = [*block[:2], *block[1:]]  # its second delta is the signature
    assert [e.type for e in events] == ["message_start", *thinking, *block, *block, "message_delta", "message_stop"]
    assert [e.index for e in events if e.type == "content_block_stop"] == [0, 1, 2]
    assert [line[7:] for line in response.text.splitlines() if line.startswith("event: ")] == [e.type for e in events]
    Message.model_validate(server.post(PATH, tools=TOOLS).json())


@both_ways
def test_the_counts_of_a_repeated_request_add_up_to_the_prompt(server, stream):
    counted = server.anthropic.messages.count_tokens(model="any", messages=HELLO, tools=TOOLS).input_tokens
    first, second = (create_message(server, stream, max_tokens=2, tools=TOOLS).usage for _ in range(2))
    assert prompt_tokens(first) == prompt_tokens(second) == counted == len(server.engine.requests[0].prompt_token_ids)
    assert (first.cache_read_input_tokens, second.cache_read_input_tokens) == (0, counted - 1)


@pytest.mark.parametrize("as_blocks", [False, True])
def test_a_changing_billing_line_and_a_late_system_message_keep_the_cache(server, as_blocks):
    def system(nonce):
        lines = [f"x-anthropic-billing-header: cc_version=2.1; cch={nonce};", "Be brief."]
        return [{"type": "text", "text": line} for line in lines] if as_blocks else "\n".join(lines)

    server.engine.will_say("Hi.", "Bye.")
    first = create_message(server, False, system=system("aaaaa")).usage
    longer = [*HELLO, {"role": "assistant", "content": "Hi."}, {"role": "system", "content": "Be kind."}, *HELLO]
    second = create_message(server, False, longer, system=system("bbbbb")).usage
    assert second.cache_read_input_tokens == first.input_tokens + first.output_tokens
    assert "system\nBe brief." in server.engine.prompt() and "system\nBe kind." in server.engine.prompt()


@both_ways
def test_stop_reasons(server, stream):
    server.engine.will_say("a END b", ROME)
    stopped = create_message(server, stream, stop_sequences=["END"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("a ", "stop_sequence", "END")
    cut = create_message(server, stream, tools=TOOLS, max_tokens=len(server.engine.encode(ROME)) - 6)
    assert (cut.stop_reason, cut.content[0].name, cut.content[0].input) == ("max_tokens", "weather", {})


def test_a_final_assistant_message_is_continued(server):
    server.engine.will_say(" sunny")
    assert (
        create_message(server, False, [*HELLO, {"role": "assistant", "content": "It is"}]).content[0].text == " sunny"
    )
    assert server.engine.prompt().endswith("assistant\nIt is")


@pytest.mark.parametrize(
    ("fields", "allowed", "forbidden"),
    [
        ({"tools": TOOLS, "tool_choice": {"type": "any"}}, ROME, "Text."),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "now"}}, says_call("now"), ROME),
        ({"output_config": {"format": {"type": "json_schema", "schema": CITY}}}, '{"city": "Rome"}', "{}"),
    ],
)
def test_tool_choice_and_the_output_format_constrain_the_reply(server, fields, allowed, forbidden):
    server.engine.will_say(allowed, forbidden)
    create_message(server, True, **fields)
    with pytest.raises(anthropic.APIStatusError, match="grammar forbids"):
        create_message(server, True, **fields)


def test_an_image_from_the_user_is_refused_and_one_from_a_tool_becomes_a_notice(server):
    with pytest.raises(anthropic.BadRequestError, match="image") as raised:
        create_message(server, False, [{"role": "user", "content": [IMAGE]}])
    assert (raised.value.body["type"], raised.value.body["error"]["type"]) == ("error", "invalid_request_error")
    result = {"type": "tool_result", "tool_use_id": "t", "content": [IMAGE], "is_error": True}
    create_message(server, False, [{"role": "user", "content": [result]}], max_tokens=1)
    assert "tool\nError: [image left out" in server.engine.prompt()


def test_a_search_result_from_a_tool_keeps_its_text(server):
    found = {"type": "search_result", "title": "Sky", "source": "notes", "content": [{"type": "text", "text": "Blue."}]}
    result = {"type": "tool_result", "tool_use_id": "t", "content": [found]}
    create_message(server, False, [{"role": "user", "content": [result]}], max_tokens=1)
    assert "tool\nSky (notes)\nBlue." in server.engine.prompt()


@pytest.mark.parametrize("how", ["found by a tool", "added by name", "added by definition"])
def test_a_deferred_tool_is_shown_where_it_is_loaded_and_keeps_the_cache(server, how):
    weather, now = TOOLS[0] | {"defer_loading": True}, TOOLS[1]
    server.engine.will_say(says_call("now"), ROME)
    first = create_message(server, False, tools=[weather, now])
    assert "The sky." not in server.engine.prompt()
    result = {"type": "tool_result", "tool_use_id": first.content[0].id, "content": "Noon."}
    messages = [*HELLO, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    tools, added = [weather, now], {"type": "tool_reference", "name": "weather"}
    if how == "added by definition":
        tools, added = [now], {"type": "tool_definition", "definition": weather}
    if how == "found by a tool":
        result["content"] = [{"type": "tool_reference", "tool_name": "weather"}]
    else:
        messages.append({"role": "system", "content": [{"type": "tool_addition", "tool": added}]})
    second = create_message(server, False, messages, tools=tools, tool_choice={"type": "tool", "name": "weather"})
    assert second.content[0].input == {"city": "Rome"}
    assert second.usage.cache_read_input_tokens == first.usage.input_tokens + first.usage.output_tokens
    assert "The sky." in server.engine.prompt().rpartition("</tool_call>")[2]


def test_deferred_tools_that_only_a_hosted_search_could_load_are_listed_at_once(server):
    search = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    create_message(server, False, max_tokens=1, tools=[search, TOOLS[0] | {"defer_loading": True}, TOOLS[1]])
    assert "The sky." in server.engine.prompt()


def test_the_model_is_told_of_a_tool_that_was_removed(server):
    removal = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "now"}}
    create_message(server, False, [*HELLO, {"role": "system", "content": [removal]}], max_tokens=1, tools=TOOLS)
    assert "system\nThe tool now is not available." in server.engine.prompt()
