"""Pictures through Python and the commands."""

import asyncio
import io
import json
import sys

import numpy as np
import pytest

from tests.cli.test_chat import Terminal
from tests.media.samples import PLACEHOLDER, SMALL, WIDE, abridged, chat_part, data_url, noise, text_part
from tests.text.scripted_engine import ScriptedEngine
from tokenloom import LLM, AsyncLLM, SamplingParams
from tokenloom.cli.main import app
from tokenloom.core.errors import InvalidRequestError
from tokenloom.media.files import decode

ONE = SamplingParams(max_tokens=1)
SMALLER = {"min_pixels": 1, "max_pixels": 28 * 28}


@pytest.fixture
def engine(seeing_folder, monkeypatch):
    scripted = ScriptedEngine(seeing_folder)
    monkeypatch.setattr("tokenloom.workers.start.start_engine", lambda options, separate_process: scripted)
    return scripted


@pytest.fixture
def llm(engine, seeing_folder):
    return LLM(seeing_folder)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "small.png").write_bytes(SMALL)
    return tmp_path / "small.png"


def shown(request):
    return [decode(picture.data) for picture in request.pictures]


def test_generate_takes_one_picture_or_several_in_any_form(llm, engine, path):
    image, prompt = noise(), f"A {PLACEHOLDER}"
    for form in (image, [image], np.array(image), np.array(image)[None], path, str(path), SMALL, data_url(SMALL)):
        [result] = llm.generate({"prompt": prompt, "multi_modal_data": {"image": form}}, ONE)
        assert shown(engine.requests[-1]) == [image] and abridged(engine.prompt()) == "<s>A [4]"
        assert (result.prompt, result.prompt_token_ids) == (prompt, engine.requests[-1].prompt_token_ids)
    two = {"prompt_token_ids": engine.encode(PLACEHOLDER * 2), "multi_modal_data": {"image": [WIDE, SMALL]}}
    none = {"prompt": "B", "multi_modal_data": {"image": [], "video": None}}
    llm.generate([two, none, two | {"mm_processor_kwargs": SMALLER}], ONE)
    llm.generate(two, ONE, mm_processor_kwargs=SMALLER)
    assert [abridged(engine.prompt(at)) for at in range(-4, 0)] == ["[6][4]", "<s>B", "[1][1]", "[1][1]"]


@pytest.mark.parametrize(
    ("text", "media", "cause"),
    [
        ("A", {"image": SMALL}, "0 placeholders"),
        (PLACEHOLDER * 2, {"image": SMALL}, "2 placeholders"),
        (PLACEHOLDER, {"video": np.zeros((2, 8, 8, 3))}, "video"),
        (PLACEHOLDER, {"audio": (np.zeros(8), 16000)}, "audio"),
        (PLACEHOLDER, {"image": "no such file.png"}, "No such file"),
        (PLACEHOLDER, [SMALL], "must be a dict"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_generate_refuses_what_it_cannot_show(llm, text, media, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        llm.generate({"prompt": text, "multi_modal_data": media})


def test_what_vllms_examples_send_beside_a_picture_has_no_effect_and_cannot_replace_it(llm, engine):
    prompt = {"prompt": PLACEHOLDER, "multi_modal_data": {"image": SMALL}}
    extras = {"multi_modal_uuids": {"image": "one"}, "mm_processor_kwargs": {"do_sample_frames": False, "fps": []}}
    llm.generate([prompt, prompt | extras], ONE)
    assert engine.requests[-1].pictures == engine.requests[-2].pictures != ()
    with pytest.raises(InvalidRequestError, match="multi_modal_uuids"):
        llm.generate(prompt | extras | {"multi_modal_data": {"image": None}}, ONE)


def test_chat_takes_urls_and_objects(llm, engine, path):
    image = noise()
    content = [chat_part(SMALL), {"type": "image_pil", "image_pil": image}, {"type": "image", "image": path}]
    llm.chat([{"role": "user", "content": content}], ONE, mm_processor_kwargs=SMALLER)
    assert shown(engine.requests[-1]) == [image] * 3 and "user\n[1][1][1]<" in abridged(engine.prompt())
    with pytest.raises(InvalidRequestError, match="needs a URL"):  # messages may be a stranger's
        llm.chat([{"role": "user", "content": [{"type": "image", "image": str(path)}]}])


def test_the_asynchronous_api_takes_pictures(engine, seeing_folder):
    async def run(llm):
        prompt = {"prompt": PLACEHOLDER, "multi_modal_data": {"image": noise()}}
        return [result.prompt async for result in llm.generate(prompt, ONE)]

    with AsyncLLM(seeing_folder) as llm:
        assert asyncio.run(run(llm)) == [PLACEHOLDER]
    assert shown(engine.requests[0]) == [noise()]


def test_a_batch_files_damaged_picture_fails_its_own_record(engine, seeing_folder, path, tmp_path):
    contents = [chat_part(WIDE), chat_part(WIDE[:-200]), {"type": "image_url", "image_url": {"url": path.as_uri()}}]
    records = [{"messages": [{"role": "user", "content": [part, text_part("What?")]}]} for part in contents]
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("\n".join(map(json.dumps, records)))
    flags = ["--input", source, "--output", target, "--max-tokens", 1, "--allowed-local-media-path", tmp_path]
    assert app(["generate", *map(str, [seeing_folder, *flags])], standalone_mode=False) == 1
    assert [request.pictures[0].data for request in engine.requests] == [WIDE, SMALL]
    errors = [json.loads(line)["error"] for line in target.read_text().splitlines()]
    assert errors[0] is errors[2] is None and "damaged" in errors[1]["message"]


def test_a_batch_holds_only_so_many_bytes_of_pictures(engine, seeing_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("tokenloom.cli.batch._WINDOW_PICTURE_BYTES", 3 * len(SMALL))
    held, poll = [], engine.poll
    monkeypatch.setattr(engine, "poll", lambda: held.append(len(engine.running)) or poll())
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text((json.dumps({"messages": [{"role": "user", "content": [chat_part(SMALL)]}]}) + "\n") * 10)
    flags = ["--input", source, "--output", target, "--max-tokens", 1]
    assert not app(["generate", *map(str, [seeing_folder, *flags])], standalone_mode=False)
    assert max(held) == 3 and len(target.read_text().splitlines()) == 10


def test_the_chat_command_shows_its_pictures_with_the_first_message(engine, seeing_folder, path, monkeypatch):
    def chat(stdin, *names):
        monkeypatch.setattr(sys, "stdin", stdin)
        flags = [f"--image={name}" for name in names]
        app(["chat", str(seeing_folder), "--max-tokens", "1", *flags], standalone_mode=False)

    chat(io.TextIOWrapper(io.BytesIO(b"What?")), path, data_url(WIDE))
    assert "user\n[4][6]What?<" in abridged(engine.prompt())
    chat(Terminal(io.BytesIO(b"one\ntwo\n/clear\nthree\n")), path)
    assert "[4]one" in abridged(engine.prompt(2)) and "user\ntwo" in engine.prompt(2)
    assert "user\n[4]three" in abridged(engine.prompt(3))
    with pytest.raises(InvalidRequestError, match="No such file"):
        chat(Terminal(io.BytesIO()), path.with_name("missing.png"))
