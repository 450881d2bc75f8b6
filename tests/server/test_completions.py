import pytest

from tests.server.harness import HELLO, scripted_server, stream_data
from tests.text.toy_model import END_OF_TEXT, write_toy_model

PATH = "/v1/completions"


def choices(server, stream, **fields):
    """By index, with a stream's chunks joined."""
    response = server.post(PATH, stream=stream, **fields)
    assert response.status_code == 200, response.text
    if not stream:
        return response.json()["choices"]
    joined = {}
    for choice in (choice for chunk in stream_data(response) for choice in chunk["choices"]):
        if (whole := joined.setdefault(choice["index"], choice)) is not choice:
            for name in {"text", "token_ids"} & choice.keys():
                whole[name] += choice[name]
            for name, values in (choice["logprobs"] or {}).items():
                whole["logprobs"][name] += values
            whole["finish_reason"] = choice["finish_reason"]
    return [joined[index] for index in sorted(joined)]


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param


def test_the_sdk_gets_sixteen_tokens_by_default(server):
    completion = server.openai.completions.create(model="toy", prompt="Hello", max_tokens=None)
    assert (completion.choices[0].text, completion.choices[0].finish_reason) == (" sunny" * 16, "length")
    assert completion.usage.completion_tokens == 16


def test_five_echoed_ids_give_five_logprobs_and_the_first_is_null(server, stream):
    ids = server.engine.encode("a.b,c")
    for choice in choices(server, stream, prompt=ids, echo=True, logprobs=1, max_tokens=0, n=2):
        assert choice["text"] == "a.b,c"
        assert choice["logprobs"] == {
            "tokens": list("a.b,c"),
            "token_logprobs": [None, *(-id_ / 1000 for id_ in ids[1:])],
            "top_logprobs": [None, *({token: -id_ / 1000} for token, id_ in zip(".b,c", ids[1:], strict=True))],
            "text_offset": [0, 1, 2, 3, 4],
        }


def test_offsets_point_into_the_echoed_text(server, stream):
    server.engine.will_say("é!")
    [choice] = choices(server, stream, prompt="a.", echo=True, logprobs=0)
    assert choice["text"] == "a.é!"
    assert choice["logprobs"]["tokens"] == ["<s>", "a", ".", "bytes:\\xc3", "bytes:\\xa9", "!", "<|im_end|>"]
    assert choice["logprobs"]["text_offset"] == [0, 0, 1, 2, 2, 3, 4]


def test_several_prompts_with_several_replies_come_in_order(server, stream):
    server.engine.will_say("1", "2", "3", "4")
    assert [c["text"] for c in choices(server, stream, prompt=["a", "b"], n=2, echo=True)] == ["a1", "a2", "b3", "b4"]


def test_the_second_end_id_stops_too_and_nothing_follows_it_in_a_step_of_six(server, stream):
    server.engine.tokens_per_step = 6
    said = server.engine.encode("a.")
    server.engine.will_say([*said, END_OF_TEXT, *server.engine.encode("b,c")])
    [choice] = choices(server, stream, logprobs=0, return_token_ids=True)
    assert (choice["text"], choice["token_ids"], choice["finish_reason"]) == ("a.", [*said, END_OF_TEXT], "stop")
    assert len(choice["logprobs"]["token_logprobs"]) == 3


def test_without_a_tokeniser_ids_work_and_text_is_refused(tmp_path, stream):
    with scripted_server(write_toy_model(tmp_path), options={"skip_tokenizer_init": True}) as server:
        server.engine.will_say([7, 8, 9])
        [choice] = choices(server, stream, prompt=[5, 6], max_tokens=3, logprobs=0)
        assert (choice["token_ids"], choice["logprobs"]["tokens"][0]) == ([7, 8, 9], "token_id:7")
        for refused in (server.post(PATH), server.post(PATH, prompt=[5], stop="x"), server.post("/v1/messages")):
            assert refused.status_code == 400 and "without a tokeniser" in refused.text


def test_tokenize_and_detokenize_agree_with_what_the_model_gets(server):
    for path, fields in [(PATH, {"prompt": "Hé"}), ("/v1/chat/completions", {"messages": HELLO})]:
        server.post(path, max_tokens=1, **fields)
        counted = server.post("/tokenize", **fields).json()
        assert counted["tokens"] == server.engine.requests[-1].prompt_token_ids
        assert server.post("/detokenize", tokens=counted["tokens"]).json() == {"prompt": server.engine.prompt()}
