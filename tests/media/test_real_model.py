"""SmolVLM with its real weights, through the SDKs and against transformers."""

import pytest
import torch
from PIL import Image, ImageDraw, ImageFont

from tests.media.samples import chat_part, messages_part, responses_part, saved, text_part
from tests.server.served_process import served
from tokenloom import LLM, SamplingParams

pytestmark = pytest.mark.opt_in  # it downloads 0.5 GB, and a tile takes a CPU seconds

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
ONE_TILE = {"size": {"longest_edge": 512}}
QUESTION = "What is written here?"
TOKENS = 16


def sign(word, size=(400, 300)):
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).text((size[0] / 2, size[1] / 2), word, "black", ImageFont.load_default(90), anchor="mm")
    return image


@pytest.fixture(scope="module")
def greedy():
    """transformers' prompt, reply and text for one message of pictures and texts."""
    from transformers import AutoModelForImageTextToText, AutoProcessor

    processor = AutoProcessor.from_pretrained(MODEL, backend="pil")
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)

    def generate(items, settings):
        content = [text_part(item) if isinstance(item, str) else {"type": "image"} for item in items]
        text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        images = [item for item in items if not isinstance(item, str)]
        inputs = processor(text=text, images=images, return_tensors="pt", **settings)
        [prompt] = inputs["input_ids"].tolist()
        reply = model.generate(**inputs, do_sample=False, max_new_tokens=TOKENS)[0, len(prompt) :].tolist()
        return prompt, reply, processor.decode(reply, skip_special_tokens=True)

    return generate


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with served(MODEL, tmp_path_factory.mktemp("smolvlm"), "--device", "cpu", "--dtype", "float32") as server:
        yield server


def message(part, items):
    return [{"role": "user", "content": [text_part(i) if isinstance(i, str) else part(saved(i)) for i in items]}]


def complete(server, items, settings=ONE_TILE, **fields):
    return server.openai.chat.completions.create(
        model=MODEL,
        messages=message(chat_part, items),
        max_tokens=TOKENS,
        temperature=0,
        extra_body={"mm_processor_kwargs": settings, "return_token_ids": True},
        **fields,
    )


@pytest.mark.parametrize(
    ("items", "settings"),
    [
        ([sign("OPEN DAILY", (1200, 280)), QUESTION], {}),
        (["Compare", sign("LEFT"), "with", sign("UP", (240, 420)), "What do they say?"], ONE_TILE),
    ],
    ids=["in tiles", "two of unequal size"],
)
def test_each_sdk_gets_transformers_greedy_tokens(server, greedy, items, settings):
    prompt, reply, text = greedy(items, settings)
    completion = complete(server, items, settings, n=2)
    assert completion.prompt_token_ids == prompt and completion.usage.prompt_tokens == len(prompt)
    assert [choice.token_ids for choice in completion.choices] == [reply] * 2

    request = {"model": MODEL, "messages": message(messages_part, items)}
    extra = {"mm_processor_kwargs": settings, "cache_salt": "anthropic", "temperature": 0}
    answer = server.anthropic.messages.create(**request, max_tokens=TOKENS, extra_body=extra)
    assert answer.content[0].text.strip() == text.strip()
    assert (answer.usage.input_tokens, answer.usage.output_tokens) == (len(prompt), len(reply))
    assert server.anthropic.messages.count_tokens(**request, extra_body=extra).input_tokens == len(prompt)

    response = server.openai.responses.create(
        model=MODEL, input=message(responses_part, items), max_output_tokens=TOKENS, extra_body=extra
    )
    assert (response.output_text.strip(), response.usage.input_tokens) == (text.strip(), len(prompt))


def test_two_pictures_of_one_size_get_their_own_answers_and_the_same_one_hits_the_cache(server):
    words = ["STOP", "HELLO", "STOP"]
    first, other, again = answers = [complete(server, [sign(word), QUESTION]) for word in words]
    assert first.prompt_token_ids == other.prompt_token_ids
    for word, answer in zip(words, answers, strict=True):
        assert word in answer.choices[0].message.content.upper()
    assert again.choices[0].token_ids == first.choices[0].token_ids
    cached = [answer.usage.prompt_tokens_details.cached_tokens for answer in answers]
    assert cached[:2] == [0, 0] and cached[2] >= 64


def test_each_turn_of_a_conversation_spends_only_on_its_own_screenshot(decodings):
    messages, costs = [], []
    with LLM(MODEL, device="cpu", dtype="float32", mm_processor_kwargs=ONE_TILE) as llm:
        encoder = llm.session.engine.engine.runner.pictures.encoder
        for turn in range(20):
            messages += message(chat_part, [sign(f"Step {turn}", (1280, 720)), QUESTION])
            decoded, encoded = len(decodings), encoder.encoded
            [result] = llm.chat(messages, SamplingParams(temperature=0, max_tokens=4))
            computed = len(result.prompt_token_ids) - result.num_cached_tokens
            costs.append((len(decodings) - decoded, encoder.encoded - encoded, computed))
            messages.append({"role": "assistant", "content": result.outputs[0].text.strip()})
    assert {cost[:2] for cost in costs} == {(2, 1)}  # it is decoded to be checked, and for the tower
    assert max(cost[2] for cost in costs) < costs[0][2] + 32  # the cache holds whole pages
