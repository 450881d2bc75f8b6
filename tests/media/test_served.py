"""Pictures all the way from the SDKs to a rank's process, on a tiny hybrid model."""

import pytest
from PIL import ExifTags, Image

from tests.media.samples import chat_part, messages_part, noise, saved, text_part
from tests.server.served_process import served
from tests.vision.checkpoints import ID, Reference

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ '<|vision_start|><img><|vision_end|>' if p.type == 'image' else p.text }}{% endfor %}{% endif %}"
    "<end_of_utterance>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return Reference.saved(tmp_path_factory.mktemp("model"), "qwen3_5")


@pytest.fixture(scope="module")
def server(reference, tmp_path_factory):
    flags = ["--device", "cpu", "--dtype", "float32", "--block-size", "4", "--chat-template", TEMPLATE]
    with served(reference.folder, tmp_path_factory.mktemp("log"), *flags) as server:
        yield server


def complete(server, messages, **fields):
    return server.openai.chat.completions.create(
        model="",
        messages=messages,
        max_tokens=4,
        temperature=0,
        logprobs=True,
        logit_bias=dict.fromkeys(ID.values(), -100),
        extra_body={"return_token_ids": True},
        **fields,
    )


def user(part, *files):
    return {"role": "user", "content": [*map(part, files), text_part("What?")]}


def assert_matches(reference, completion, text, *images):
    inputs = reference.inputs(reference.prompt(text, *images))
    assert completion.prompt_token_ids == inputs["input_ids"][0].tolist()
    for choice in completion.choices:
        rows = reference.logprobs(inputs, choice.token_ids)[len(completion.prompt_token_ids) - 1 : -1]
        expected = [row[token_id].item() for row, token_id in zip(rows, choice.token_ids, strict=True)]
        assert [entry.logprob for entry in choice.logprobs.content] == pytest.approx(expected, abs=2e-4)


def test_every_reply_of_each_request_sees_that_requests_pictures(server, reference):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for seed in (1, 2):
        wide, thin = noise(70, 30, seed), noise(1, 90, seed)
        files = saved(wide.transpose(Image.Transpose.ROTATE_90), exif=exif), saved(thin, "WEBP", lossless=True)
        completion = complete(server, [user(chat_part, *files)], n=3)
        assert_matches(reference, completion, "user:{}{}What?<end_of_utterance>assistant:", wide, thin)
    answer = server.anthropic.messages.create(model="", messages=[user(messages_part, *files)], max_tokens=1)
    assert answer.usage.input_tokens + answer.usage.cache_read_input_tokens == completion.usage.prompt_tokens
    assert answer.usage.cache_read_input_tokens > completion.prompt_token_ids.count(ID["<img>"])


def test_a_later_turn_resumes_behind_the_earlier_picture(server, reference):
    images = noise(40, 40, 3), noise(40, 40, 4)
    first, second = (user(chat_part, saved(image)) for image in images)
    earlier = complete(server, [first]).prompt_token_ids
    later = complete(server, [first, {"role": "assistant", "content": "Noise."}, second])
    turn = "user:{}What?<end_of_utterance>assistant:"
    assert_matches(reference, later, f"{turn}Noise.<end_of_utterance>{turn}", *images)
    assert later.usage.prompt_tokens_details.cached_tokens > earlier.index(ID["<|vision_end|>"])
