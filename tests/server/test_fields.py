"""Every request field of the SDKs and of vLLM works, is refused by name, or cannot change a result."""

import anthropic.types.beta.message_create_params as messages_params
import openai.types.chat.completion_create_params as chat_params
import openai.types.completion_create_params as completions_params
import openai.types.responses.response_create_params as responses_params
import pytest

from tests.server.harness import BODIES, CITY, HELLO, says_call, scripted_server, stream_data
from tests.server.sdk_calls import create_message
from tokenloom.core.protocol import NAN_LOGITS
from tokenloom.server.dialects import DIALECTS

CHAT, COMPLETIONS, RESPONSES, MESSAGES = BODIES
CONVERSATIONS = [CHAT, RESPONSES, MESSAGES]
THOUGHT = "<think>\nHm.\n</think>\n\n"
each_dialect = pytest.mark.parametrize("path", BODIES)
both_ways = pytest.mark.parametrize("stream", [False, True])

# Labels, billing, routing, and hints for caches and speed.
_HARMLESS = """
    user metadata store safety_identifier service_tier prediction prompt_cache_key prompt_cache_options
    prompt_cache_retention stream_options access_programs background_options image storage_routing betas billing_policy
    cache_control diagnostics fallbacks fallback_credit_token inference_geo server_timeout_minutes speed user_profile_id
    workspace_id
"""
_CHAT_CALL = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}
_JSON = {"type": "json_object"}
_SDK_TYPES = {
    CHAT: chat_params.CompletionCreateParamsBase,
    COMPLETIONS: completions_params.CompletionCreateParamsBase,
    RESPONSES: responses_params.ResponseCreateParamsBase,
    MESSAGES: messages_params.MessageCreateParamsBase,
}


@pytest.fixture(scope="module")
def switch_server(toy_folder):
    with scripted_server(toy_folder, options={"chat_template": "{{ enable_thinking }}/{{ thinking }}"}) as server:
        yield server


def ask(server, path, **fields):
    """The request that the engine got."""
    response = server.post(path, **{"max_output_tokens" if path == RESPONSES else "max_tokens": 1} | fields)
    assert response.status_code == 200, response.text
    return server.engine.requests[-1]


@each_dialect
def test_each_field_of_the_sdks_is_read_refused_or_known_to_be_harmless(path):
    body = DIALECTS[path].body_type
    assert (
        set(_SDK_TYPES[path].__annotations__) - {*body.__struct_fields__, *body.refusals, *_HARMLESS.split()} == set()
    )


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        *[(path, {"logprob_token_ids": [5]}, "logprob_token_ids") for path in BODIES],
        (CHAT, {"repetition_detection": {"max_pattern_size": 4, "min_count": 2}}, "repetition_detection"),
        (CHAT, {"structured_outputs": {"json": CITY, "whitespace_pattern": " *"}}, "whitespace_pattern"),
        (CHAT, {"response_format": {"type": "json_object", "schema": CITY}}, "response_format.schema"),
        (CHAT, {"response_format": {"type": "json_object", "json_schema": {"schema": CITY}}}, "type json_schema"),
        (RESPONSES, {"text": {"format": {"type": "json_object", "schema": CITY}}}, "type json_schema"),
        (CHAT, {"messages": [{"role": "user", "text": "Hello"}]}, "needs content"),
        (MESSAGES, {"messages": [{"role": "user", "text": "Hello"}]}, "needs content"),
        (CHAT, {"system": "Be brief."}, "system"),
        (RESPONSES, {"thinking": {"type": "disabled"}}, "reasoning.effort"),
        (CHAT, {"tools": [{"function": {"name": "f", "input_schema": CITY}}]}, "tools[0].function.input_schema"),
        (COMPLETIONS, {"messages": HELLO}, "messages"),
        (RESPONSES, {"tools": [{"name": "f", "input_schema": CITY}]}, "tools[0].input_schema"),
        (RESPONSES, {"input": [*HELLO, _CHAT_CALL]}, "input[1].tool_calls"),
        (MESSAGES, {"tools": [{"name": "f", "input_schema": CITY}, {"name": "g", "parameters": CITY}]}, "tools[1]"),
        (MESSAGES, {"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools[0].function"),
        (MESSAGES, {"messages": [*HELLO, _CHAT_CALL, *HELLO]}, "messages[1].tool_calls"),
        (MESSAGES, {"tools": [{"name": "f"}], "tool_choice": {"type": "tool"}}, "needs a name"),
        (CHAT, {"web_search_options": {}}, "web_search_options"),
        (CHAT, {"function_call": {"name": "f"}}, "function_call"),
        (CHAT, {"add_special_tokens": True}, "add_special_tokens"),
        (CHAT, {"best_of": 3}, "best_of"),
        (CHAT, {"prompt_logprobs": 1, "stream": True}, "prompt_logprobs"),
        (CHAT, {"allowed_token_ids": []}, "allowed_token_ids"),
        (CHAT, {"allowed_token_ids": [9999]}, "allowed_token_ids"),
        (CHAT, {"bad_words": [" "]}, "bad_words"),
        (CHAT, {"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        (COMPLETIONS, {"truncate_prompt_tokens": -1, "max_tokens": 4096}, "max_tokens fills"),
        (COMPLETIONS, {"documents": [{"text": "x"}]}, "documents"),
        (RESPONSES, {"prompt_logprobs": 0}, "prompt_logprobs"),
        (RESPONSES, {"max_tokens": 5, "max_output_tokens": None}, "max_output_tokens"),
        (RESPONSES, {"reasoning": {"mode": "pro"}}, "reasoning.mode"),
        (RESPONSES, {"context_management": [{"type": "compaction"}]}, "context_management"),
        (RESPONSES, {"tools": [{"name": "f", "allowed_callers": ["programmatic"]}]}, "allowed_callers"),
        (MESSAGES, {"n": 2}, "n is not supported"),
        (MESSAGES, {"thread": {"type": "continue", "previous_message_id": "msg_1"}}, "thread"),
        (MESSAGES, {"compaction": {"type": "summarize"}}, "compaction"),
        (MESSAGES, {"context_management": {"edits": [{"type": "compact_20260112"}]}}, "compact_20260112"),
        (MESSAGES, {"messages": [{"role": "assistant", "content": [{"type": "compaction"}]}, *HELLO]}, "compaction"),
        ("/v1/messages/count_tokens", {"messages": HELLO, "thread": {"type": "continue"}}, "thread"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_field_that_cannot_work_is_refused_by_name(server, path, fields, named):
    response = server.post(path, **fields)
    assert (response.status_code, named in response.json()["error"]["message"]) == (400, True), response.text


@pytest.mark.parametrize("path", CONVERSATIONS)
@pytest.mark.parametrize(
    "spellings",
    [
        [{"max_completion_tokens": 1}, {"max_output_tokens": 1}, {"max_tokens": 1}],
        [{"stop": "."}, {"stop": "."}, {"stop_sequences": ["."]}],
        [{"response_format": _JSON}, {"text": {"format": _JSON}}, {"output_config": {"format": _JSON}}],
        [{"reasoning_effort": "low"}, {"reasoning": {"effort": "low"}}, {"output_config": {"effort": "low"}}],
    ],
    ids=lambda spellings: next(iter(spellings[0])),
)
def test_another_dialects_name_for_a_field_is_refused_unless_the_own_one_comes_too(server, path, spellings):
    own, read = spellings[CONVERSATIONS.index(path)], set(DIALECTS[path].body_type.__struct_fields__)
    for other in (other for other in spellings if not other.keys() <= read):
        refusal = server.post(path, **{"max_tokens": None, "max_output_tokens": None} | other).json()["error"]
        assert refusal["message"].startswith(next(iter(other))) and "this API calls it" in refusal["message"]
        server.engine.will_say("{}")
        ask(server, path, **own | other)


@pytest.mark.parametrize(
    ("path", "fields", "shown"),
    [
        (CHAT, {}, "/"),
        (CHAT, {"reasoning_effort": "high"}, "True/True"),
        (CHAT, {"reasoning": {"effort": "none"}}, "False/False"),
        (CHAT, {"reasoning": {"enabled": True}}, "True/True"),
        (CHAT, {"thinking": {"type": "enabled"}}, "True/True"),
        (CHAT, {"thinking": {"type": "disabled"}, "reasoning_effort": "high"}, "False/False"),
        (RESPONSES, {"reasoning": {"effort": "low"}}, "True/True"),
        (RESPONSES, {"reasoning": {"effort": "none"}}, "False/False"),
        (CHAT, {"reasoning_effort": "high", "chat_template_kwargs": {"thinking": False}}, "False/False"),
        (MESSAGES, {"chat_template_kwargs": {"enable_thinking": True}}, "True/True"),
    ],
)
def test_an_effort_switches_thinking_on_unless_the_template_is_told_otherwise(switch_server, path, fields, shown):
    ask(switch_server, path, **fields)
    assert switch_server.engine.prompt() == shown


def test_an_empty_final_turn_of_the_assistant_is_no_prefill(server):
    """A template may write more to open a reply than it does before an earlier one's text."""
    turns = [*HELLO, {"role": "assistant", "content": []}]
    ask(server, MESSAGES, messages=turns, chat_template_kwargs={"open_thinking": True})
    assert server.engine.prompt().endswith("Hello<|im_end|>\n<|im_start|>assistant\n<think>\n")


@each_dialect
def test_neutral_values_of_refused_fields_are_accepted(server, path):
    neutral = {"n": 1, "use_beam_search": False, "vllm_xargs": {}, "logits_processors": [], "function_call": "auto"}
    ask(server, path, repetition_detection={"max_pattern_size": 0}, priority=0, length_penalty=1.0, **neutral)


@each_dialect
def test_vllms_sampling_fields_reach_the_engine_in_every_dialect(server, path):
    plain = ask(server, path, seed=-1)
    assert (plain.sampling.seed, plain.bad_words, plain.allowed_token_ids) == (None, [], None)
    request = ask(server, path, bad_words=["weather"], allowed_token_ids=[9, 7], logit_bias={"7": 2})
    assert server.engine.encode("weather") in request.bad_words
    assert (request.allowed_token_ids, request.sampling.logit_bias) == ([7, 9], {7: 2})
    assert ask(server, path, truncate_prompt_tokens=3).prompt_token_ids == plain.prompt_token_ids[-3:]
    right = ask(server, path, truncate_prompt_tokens=3, truncation_side="right")
    assert right.prompt_token_ids == plain.prompt_token_ids[:3]
    assert ask(server, path, truncate_prompt_tokens=4000).prompt_token_ids == plain.prompt_token_ids
    budget = ask(server, path, thinking_token_budget=7).thinking_budget
    assert (budget.max_tokens, budget.start_token_ids, budget.is_open) == (7, server.engine.encode("<think>"), False)
    assert server.engine.encode("</think>")[0] in budget.end_token_ids
    assert ask(server, path, thinking_token_budget=-1).thinking_budget is None
    server.engine.will_say("one END two")
    assert "two" not in server.post(path, stop="END").text


def test_truncation_makes_a_prompt_that_is_too_long_fit(server):
    assert len(ask(server, COMPLETIONS, prompt="." * 5000, truncate_prompt_tokens=-1).prompt_token_ids) == 4095
    answer = server.post(COMPLETIONS, prompt="a.b,c", truncate_prompt_tokens=2, echo=True, max_tokens=1).json()
    assert (answer["choices"][0]["text"], answer["usage"]["prompt_tokens"]) == (",c sunny", 2)
    assert server.post("/tokenize", messages=HELLO, truncate_prompt_tokens=3).json()["count"] == 3


def test_a_thinking_budget_knows_that_the_prompt_has_opened_the_reasoning(server):
    thinking = {"type": "enabled", "budget_tokens": 1024}
    budget = ask(server, MESSAGES, thinking=thinking, chat_template_kwargs={"open_thinking": True}).thinking_budget
    assert (budget.max_tokens, budget.is_open) == (1024, True)
    assert ask(server, COMPLETIONS, prompt="Hi<think>\n", thinking_token_budget=0).thinking_budget.is_open


def test_a_chat_takes_the_fields_for_reasoning_that_other_servers_have(server):
    assert ask(server, CHAT, thinking={"type": "enabled", "budget_tokens": 5}).thinking_budget.max_tokens == 5
    assert ask(server, CHAT, reasoning={"max_tokens": 0}).thinking_budget.max_tokens == 0
    assert ask(server, CHAT, reasoning={"max_tokens": 5}, thinking_token_budget=7).thinking_budget.max_tokens == 7
    server.engine.will_say(*["<think>Hm.</think>Yes"] * 2)
    answers = [server.post(CHAT, reasoning={"exclude": exclude}).json() for exclude in (False, True)]
    assert [answer["choices"][0]["message"].get("reasoning") for answer in answers] == ["Hm.", None]


@pytest.mark.parametrize("path", CONVERSATIONS)
def test_documents_reach_the_prompt(server, path):
    ask(server, path, documents=[{"title": "Gate", "text": "The code is 5521."}])
    assert "The code is 5521." in server.engine.prompt()


@pytest.mark.parametrize(
    ("path", "fields"), [(CHAT, {"verbosity": "low"}), (RESPONSES, {"text": {"verbosity": "low"}})]
)
def test_verbosity_becomes_an_instruction(server, path, fields):
    ask(server, path, **fields)
    assert "system\nKeep your answers brief." in server.engine.prompt()


def test_prompt_logprobs_are_listed_as_in_vllm(server):
    first, second = server.engine.encode("a.")
    entry = {"logprob": -second / 1000, "rank": 1, "decoded_token": "."}
    fields = {"prompt": [[first, second], [second]], "n": 2, "max_tokens": 1}
    choices = server.post(COMPLETIONS, prompt_logprobs=0, echo=True, logprobs=3, **fields).json()["choices"]
    assert [choice["prompt_logprobs"] for choice in choices] == [[None, {str(second): entry}]] * 2 + [[None]] * 2
    assert len(choices[0]["logprobs"]["top_logprobs"][1]) == 3
    answer = server.post(CHAT, prompt_logprobs=2, max_tokens=1, return_token_ids=True, return_prompt_text=True).json()
    ranked = [[(int(id_), value["rank"]) for id_, value in place.items()] for place in answer["prompt_logprobs"][1:]]
    assert ranked == [[(id_, 1), (100, 2)] for id_ in answer["prompt_token_ids"][1:]]
    assert answer["prompt_text"] == server.engine.prompt()


def test_tokens_can_be_named_by_their_ids(server):
    [sunny], by_id = server.engine.encode(" sunny"), {"return_tokens_as_token_ids": True}
    logprobs = server.post(COMPLETIONS, max_tokens=1, logprobs=2, **by_id).json()["choices"][0]["logprobs"]
    names = [f"token_id:{sunny}", "token_id:100"]
    assert (logprobs["tokens"], list(logprobs["top_logprobs"][0])) == (names[:1], names)
    answer = server.post(CHAT, max_tokens=1, logprobs=True, top_logprobs=2, request_id="mine", **by_id).json()
    [entry] = answer["choices"][0]["logprobs"]["content"]
    assert ([top["token"] for top in entry["top_logprobs"]], bytes(entry["bytes"])) == (names, b" sunny")
    assert answer["id"] == "chatcmpl-mine"


@both_ways
@pytest.mark.parametrize("path", CONVERSATIONS)
def test_reasoning_can_be_left_out_of_the_answer(server, path, stream):
    server.engine.tokens_per_step = 1000
    server.engine.will_say(*[THOUGHT + "Yes."] * 2)
    shown, hidden = (server.post(path, stream=stream, include_reasoning=flag).text for flag in (True, False))
    assert "Hm." in shown and "Hm." not in hidden and "Yes." in hidden


@both_ways
def test_omitted_thinking_comes_back_in_its_signature(server, stream):
    server.engine.will_say(THOUGHT + "Yes.")
    first = create_message(server, stream, thinking={"type": "adaptive", "display": "omitted"})
    assert first.content[0].thinking == ""
    create_message(server, stream, [*HELLO, {"role": "assistant", "content": first.content}, *HELLO], max_tokens=1)
    assert THOUGHT + "Yes." in server.engine.prompt()


@pytest.mark.parametrize(
    ("keep", "kept"), [("all", "123"), (None, "3"), ({"type": "thinking_turns", "value": 2}, "23")], ids=str
)
def test_a_context_edit_clears_older_thinking(server, keep, kept):
    turns = list(HELLO)
    for number in "123":
        blocks = [{"type": "thinking", "thinking": number}, {"type": "text", "text": "Yes."}]
        turns += [{"role": "assistant", "content": blocks}, *HELLO]
    edits = [{"type": "clear_thinking_20251015", "keep": keep}]
    ask(server, MESSAGES, messages=turns, context_management={"edits": edits})
    assert "".join(filter(str.isdigit, server.engine.prompt())) == kept


def test_nested_fields_of_messages_and_tools_shape_the_prompt(server):
    note = {"role": "system", "content": "Old note.", "clear_at": "next_user_message"}
    turns = [*HELLO, note, {"role": "assistant", "content": "Hi."}, *HELLO, note | {"content": "New note."}]
    tool = {"name": "weather", "input_schema": CITY, "input_examples": [{"city": "Oslo"}]}
    ask(server, MESSAGES, messages=turns, tools=[tool])
    assert [text in server.engine.prompt() for text in ("Old note.", "New note.", "Oslo")] == [False, True, True]
    thought = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Earlier."}]}
    items = [*HELLO, thought, {"role": "assistant", "content": "Hi."}, *HELLO]
    namespace = {"type": "namespace", "name": "maps", "description": "Of Norway.", "tools": [{"name": "find"}]}
    ask(server, RESPONSES, input=items, tools=[namespace], reasoning={"context": "current_turn"})
    assert "Of Norway." in server.engine.prompt() and "Earlier." not in server.engine.prompt()


def test_responses_takes_a_reference_without_a_type_and_a_result_without_a_call_id(server):
    server.engine.will_say(says_call("weather", city="Rome"))
    tools = [{"name": "weather", "parameters": CITY}]
    [call] = server.post(RESPONSES, tools=tools).json()["output"]
    items = [*HELLO, {"id": call["id"]}, {"type": "function_call_output", "output": "Sun."}]
    ask(server, RESPONSES, input=items, tools=tools)
    assert "Rome" in server.engine.prompt() and "tool\nSun." in server.engine.prompt()


def test_automatic_truncation_drops_the_oldest_turns_and_keeps_the_instructions_and_the_question(server):
    def question(number):
        return [{"role": "user", "content": f"<{number}>" + "." * 1000}, {"role": "assistant", "content": "Yes."}]

    def call(number):
        result = {"type": "function_call_output", "call_id": str(number), "output": f"<{number}>" + "." * 1000}
        return [{"type": "function_call", "call_id": str(number), "name": "f", "arguments": "{}"}, result]

    for items, expected in [
        ([item for number in range(6) for item in question(number)], [3, 4, 5]),
        ([*question(0), *(item for number in range(1, 6) for item in call(number))], [0, 4, 5]),
    ]:
        fields = {"input": items, "instructions": "Be brief.", "max_output_tokens": 200}
        assert server.post(RESPONSES, **fields).json()["error"]["code"] == "context_length_exceeded"
        assert ask(server, RESPONSES, truncation="auto", **fields).max_tokens == 200
        prompt = server.engine.prompt()
        assert [number for number in range(6) if f"<{number}>" in prompt] == expected and "Be brief." in prompt


@both_ways
def test_a_full_context_has_its_own_stop_reason(toy_folder, stream):
    cap = {"override_generation_config": {"max_new_tokens": 20}}
    with scripted_server(toy_folder, max_model_len=64, options=cap) as server:
        reasons = [create_message(server, stream, max_tokens=count).stop_reason for count in (2, 100)]
        long = create_message(server, stream, [{"role": "user", "content": "." * 45}], max_tokens=100)
    assert [*reasons, long.stop_reason] == ["max_tokens", "max_tokens", "model_context_window_exceeded"]


@both_ways
@each_dialect
def test_nan_logits_are_a_server_error_that_names_them(server, path, stream):
    server.engine.will_say([*server.engine.encode("Hi"), NAN_LOGITS])
    response = server.post(path, stream=stream)
    assert response.status_code == (200 if stream else 500)
    last = stream_data(response)[-1] if stream else response.json()
    error = last.get("response", last)["error"]
    assert error["message"] == NAN_LOGITS and {"server_error", "api_error"} & set(error.values())
