"""Pictures through the three APIs."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.media.samples import (
    SMALL,
    TALL,
    WIDE,
    abridged,
    chat_part,
    data_url,
    messages_part,
    noise,
    responses_part,
    saved,
    text_part,
)
from tests.server.harness import BODIES, scripted_server

CHAT, COMPLETIONS, RESPONSES, MESSAGES = BODIES
PARTS = {CHAT: chat_part, RESPONSES: responses_part, MESSAGES: messages_part}
each_dialect = pytest.mark.parametrize("path", PARTS)


@pytest.fixture(scope="module")
def shared_server(seeing_folder):
    limits = {"body_bytes": 50_000, "picture_bytes": 500_000, "stored_bytes": 400_000}
    with scripted_server(seeing_folder, options={"limit_mm_per_prompt": {"image": 20}}, **limits) as server:
        yield server


@pytest.fixture
def server(shared_server):
    yield shared_server
    shared_server.engine.reset()


def parts(path, *items):
    read = {bytes: PARTS[path], str: text_part, dict: dict}
    return [read[type(item)](item) for item in items]


def post(server, path, messages, **fields):
    names = ("input", "max_output_tokens") if path == RESPONSES else ("messages", "max_tokens")
    return server.post(path, **dict(zip(names, (messages, 1), strict=True)), **fields)


def ask(server, path, *items, **fields):
    return post(server, path, [{"role": "user", "content": parts(path, *items)}], **fields)


def tool_round(path, *items):
    """A call, and its result."""
    content = parts(path, *items)
    if path == RESPONSES:
        call = {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"}
        return [call, {"type": "function_call_output", "call_id": "c", "output": content}]
    if path == MESSAGES:
        call = {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "look", "input": {}}]}
        return [call, {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": content}]}]
    call = {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "look", "arguments": "{}"}}]}
    return [call, {"role": "tool", "tool_call_id": "c", "content": content}]


def sent(server):
    """The files that the engine got last, each of which must lie on its own tokens."""
    request = server.engine.requests[-1]
    token_id = server.engine.info.pictures.token_id
    places = [at for picture in request.pictures for at in range(picture.start, picture.end)]
    assert places == [at for at, id_ in enumerate(request.prompt_token_ids) if id_ == token_id]
    return [picture.data for picture in request.pictures]


def refusal(response, status=400):
    assert response.status_code == status, response.text
    return response.json()["error"]["message"]


@each_dialect
def test_pictures_of_the_user_and_of_tools_reach_the_engine_and_count_as_tokens(server, path):
    question = {"role": "user", "content": parts(path, "Compare", SMALL, "with", WIDE)}
    messages = [question, *tool_round(path, "Shot:", TALL)]
    usage = post(server, path, messages).json()["usage"]
    prompt = abridged(server.engine.prompt())
    assert "user\nCompare[4]with[6]<|im_end|>" in prompt and "tool\nShot:[8]<|im_end|>" in prompt
    assert sent(server) == [SMALL, WIDE, TALL]
    token_ids = server.engine.requests[-1].prompt_token_ids
    assert usage["prompt_tokens" if path == CHAT else "input_tokens"] == len(token_ids)
    if path == CHAT:
        assert server.post("/tokenize", messages=messages).json()["tokens"] == token_ids
    if path == MESSAGES:
        assert server.post(f"{path}/count_tokens", messages=messages).json() == {"input_tokens": len(token_ids)}


def test_the_other_spellings_of_a_part(server):
    url = data_url(SMALL)
    spellings = [
        {"type": "image_url", "image_url": url},
        {"image_url": {"url": url, "detail": "high"}, "uuid": "a"},
        {"type": "image", "url": url},
        {"type": "image", "source": {"type": "url", "url": url}},
        {"type": "image", "data": url.partition(",")[2], "mimeType": "image/png"},
        {"type": "document", "source": {"type": "content", "content": [messages_part(SMALL)]}},
    ]
    assert ask(server, CHAT, *spellings).status_code == 200
    assert sent(server) == [SMALL] * len(spellings)


@each_dialect
def test_processor_settings_change_a_pictures_tokens_and_its_key(server, path):
    ask(server, path, TALL)
    ask(server, path, TALL, mm_processor_kwargs={"min_pixels": 1, "max_pixels": 28 * 56})
    assert "[2]" in abridged(server.engine.prompt())
    assert len({request.pictures[0].key for request in server.engine.requests}) == 2
    assert "no_such" in refusal(ask(server, path, TALL, mm_processor_kwargs={"no_such": 1}))


@each_dialect
@pytest.mark.parametrize(
    ("items", "cause"),
    [
        ([SMALL, WIDE[:-200]], "Picture 2 of 2: The picture is damaged"),
        ([SMALL] * 21, "At most 20 image(s)"),
        ([{"type": "input_image", "file_id": "file-1"}], "file_id"),
        ([{"type": "image", "source": {"type": "file", "file_id": "file-1"}}], "file_id"),
        ([{"type": "image_url", "image_url": {}}], "needs a URL"),
        ([{"type": "image_url", "image_url": {"url": [1]}}], "not list"),
        ([{"type": "image_pil", "image_pil": "picture.png"}], "needs a URL"),
        *[([{"type": kind}], kind) for kind in ("input_audio", "audio_url", "video_url", "video", "image_embeds")],
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_shown_is_refused_by_name(server, path, items, cause):
    assert cause in refusal(ask(server, path, *items))
    assert not server.engine.requests


def test_a_plain_prompt_takes_no_pictures_over_http(server):
    assert "multi_modal_data" in refusal(server.post(COMPLETIONS, multi_modal_data={"image": data_url(SMALL)}))


def test_an_answer_with_a_picture_is_echoed_without_it_and_cannot_be_continued(server):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": parts(CHAT, "See", SMALL)}]
    server.engine.will_say("")
    assert post(server, CHAT, messages, echo=True).json()["choices"][0]["message"]["content"] == "See\n"
    assert "continues" in refusal(post(server, CHAT, messages, continue_final_message=True))


@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation_keeps_a_picture_whole_drops_it_or_says_why_not(server, side):
    ask(server, CHAT, SMALL, "and", WIDE)
    length, outcomes = len(server.engine.requests[-1].prompt_token_ids), []
    for kept in range(1, length + 1):
        response = ask(server, CHAT, SMALL, "and", WIDE, truncate_prompt_tokens=kept, truncation_side=side)
        outcomes.append(sent(server) if response.is_success else "cut through picture" in refusal(response))
    assert outcomes.count(True) == 3 + 5
    assert {tuple(files) for files in outcomes if files is not True} == {
        (),
        (WIDE if side == "left" else SMALL,),
        (SMALL, WIDE),
    }


def test_pictures_fill_the_context_and_automatic_truncation_drops_whole_turns(server):
    large = saved(noise(1, 1).resize((980, 980)))
    turn = [{"role": "user", "content": parts(RESPONSES, large)}, {"role": "assistant", "content": "Seen."}]
    messages = [*turn * 4, {"role": "user", "content": parts(RESPONSES, SMALL)}]
    assert "maximum context length" in refusal(post(server, RESPONSES, messages))
    assert post(server, RESPONSES, messages, truncation="auto").is_success
    assert sent(server) == [large] * 3 + [SMALL]


@each_dialect
def test_only_pictures_may_take_a_body_past_the_limit_for_text(server, path):
    large = saved(noise(300, 300))
    assert post(server, path, tool_round(path, large)).is_success
    assert "50000 bytes" in refusal(ask(server, path, SMALL, "a" * 60_000), 413)
    assert "550000 bytes" in refusal(ask(server, path, large, large), 413)


@each_dialect
def test_each_turn_of_a_conversation_decodes_only_its_own_screenshot(server, path, decodings):
    shots = [saved(noise(seed=[len(path), turn])) for turn in range(20)]
    messages = [{"role": "user", "content": "Watch the screen."}]
    for turn, shot in enumerate(shots, 1):
        messages += tool_round(path, shot)
        assert post(server, path, messages).is_success
        assert len(decodings) == turn
    assert sent(server) == shots


def test_stored_responses_share_their_pictures(server):
    """Each with its own copies, these would need six times the store's room."""
    shots, ids = [saved(noise(seed=turn)) for turn in range(20)], [None]
    for shot in shots:
        content = parts(RESPONSES, shot)
        messages = [{"role": "user", "content": content}]
        response = server.openai.responses.create(input=messages, previous_response_id=ids[-1], max_output_tokens=1)
        ids.append(response.id)
    assert sent(server) == shots
    for response_id in ids[2:]:
        server.openai.responses.delete(response_id)
    server.openai.responses.create(input="Again?", previous_response_id=ids[1], max_output_tokens=1)
    assert sent(server) == shots[:1]


def test_requests_that_wait_for_a_pictures_host_hold_up_no_other(seeing_folder):
    with socket.create_server(("127.0.0.1", 0)) as mute, ThreadPoolExecutor(12) as clients:
        mute.settimeout(10)  # less than a fetch may take, so none gives its thread to the next
        host = f"127.0.0.1:{mute.getsockname()[1]}"
        with scripted_server(seeing_folder, options={"allowed_media_domains": [host]}) as server:
            part = {"type": "image_url", "image_url": {"url": f"http://{host}/picture"}}
            waiting = [clients.submit(ask, server, CHAT, part) for _ in range(12)]
            fetches = [mute.accept()[0] for _ in waiting]
            assert server.post(COMPLETIONS, max_tokens=200, n=4, logprobs=5).status_code == 200
            assert not any(request.done() for request in waiting)
            for fetch in fetches:
                fetch.close()
            assert [request.result().status_code for request in waiting] == [400] * 12
