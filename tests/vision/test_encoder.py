"""The encoder cache, the budget of a step, and pictures that fail."""

import threading

import msgspec
import pytest

from tests.vision.checkpoints import Reference, noise
from tests.vision.engines import SMALL, TALL, WIDE, encoder_of, engine_of, engine_request, generate, last_events, start
from tokenloom.core.control import ResetEncoderCache
from tokenloom.media import files
from tokenloom.runner import picture_encoder
from tokenloom.scheduler import chunking


@pytest.fixture
def within_steps(monkeypatch):
    """The tower runs as it does on a GPU."""
    make = picture_encoder.PictureEncoder.__init__
    monkeypatch.setattr(
        picture_encoder.PictureEncoder, "__init__", lambda *own, encodes_ahead: make(*own, encodes_ahead=False)
    )


def counting(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(arguments) or function(*arguments))
    return calls


@pytest.mark.parametrize(
    ("family", "prefix_caching"),
    [("qwen3_5", True), pytest.param("qwen3_vl", False, marks=pytest.mark.opt_in), ("gemma3", True)],
)
def test_the_last_of_20_screenshots_costs_what_the_first_did(tmp_path, monkeypatch, family, prefix_caching):
    reference, screenshots = Reference.saved(tmp_path, family), [noise(32, 18, seed) for seed in range(20)]
    with start(reference, enable_prefix_caching=prefix_caching) as llm:
        decoded, encoded = (
            counting(monkeypatch, files, "decode"),
            counting(monkeypatch, encoder_of(llm).tower, "encode"),
        )
        for turn in range(1, 21):
            prompt = reference.prompt("{} ok." * turn, *screenshots[:turn])
            [result] = generate(llm, [prompt], max_tokens=1)
            assert len(decoded) == len(encoded) == turn
            length = len(result.prompt_token_ids)
            assert not prefix_caching or length - result.num_cached_tokens < 2 * length / turn + 8
        reference.assert_matches([prompt], [result])


def test_a_picture_that_has_left_the_encoder_cache_is_encoded_again(qwen, monkeypatch, within_steps):
    monkeypatch.setattr(picture_encoder, "CACHE_BYTES", 1)
    with start(qwen, max_num_batched_tokens=5) as llm:
        for text, image in [("a{}", WIDE), ("b{}", TALL), ("a{} again", WIDE)]:
            generate(llm, [qwen.prompt(text, image)])
        assert encoder_of(llm).encoded == 2  # once each, in however many chunks; then the prefix cache has it
        prompts = [qwen.prompt("c{}", WIDE)]
        qwen.assert_matches(prompts, generate(llm, prompts))
        assert encoder_of(llm).encoded == 3
        llm.session.engine.control(ResetEncoderCache())
        generate(llm, [qwen.prompt("d{}", WIDE)])
        assert encoder_of(llm).encoded == 4


def test_beside_a_stream_each_step_encodes_only_its_budget(qwen, monkeypatch, within_steps):
    monkeypatch.setattr(chunking, "_PICTURE_TOKENS_BESIDE_DECODES", 9)
    with start(qwen) as llm:
        engine, encoder = engine_of(llm), encoder_of(llm)
        engine.add(engine_request(llm, "stream", qwen.prompt("Hello"), max_tokens=400))
        engine.step()
        album = engine_request(llm, "album", qwen.prompt("{}" * 6, *(noise(16, 16, seed) for seed in range(6))))
        assert {picture.end - picture.start for picture in album.pictures} == {4}
        engine.add(album)
        by_step = []
        while encoder.encoded < 6:
            before = encoder.encoded
            assert [event.request_id for event in engine.step()] == ["stream"]
            by_step.append(encoder.encoded - before)
        assert [count for count in by_step if count] == [2, 2, 2]


def test_on_a_cpu_streams_flow_while_the_tower_runs(qwen, monkeypatch):
    with start(qwen) as llm:
        engine, tower, may_end = engine_of(llm), encoder_of(llm).tower, threading.Event()
        encode = tower.encode
        monkeypatch.setattr(tower, "encode", lambda inputs: may_end.wait(60) and encode(inputs))
        engine.add(engine_request(llm, "slow", qwen.prompt("{}?", WIDE)))
        engine.add(engine_request(llm, "stream", qwen.prompt("Hello")))
        events = [event for _ in range(6) for event in engine.step()]
        assert [event.request_id for event in events] == ["stream"] * 4
        assert engine.stats().waiting == 1
        may_end.set()
        assert last_events(engine)["slow"].finish_reason == "length"


def test_prepared_pictures_are_bounded_and_go_with_their_requests(qwen, monkeypatch, within_steps):
    monkeypatch.setattr(picture_encoder, "_PREPARED_TOKENS", 8)
    with start(qwen, max_num_seqs=1) as llm:
        engine, encoder = engine_of(llm), encoder_of(llm)
        prepared = counting(monkeypatch, files, "decode")
        engine.add(engine_request(llm, "stream", qwen.prompt("Hello"), max_tokens=400))
        for seed in range(6):
            engine.add(engine_request(llm, str(seed), qwen.prompt("{}?", noise(16, 16, seed))))
        while len(engine.pictures.held) > 4:
            engine.step()
        engine.step()
        assert len(prepared) == 2
        for name in ("0", "1", "5", "stream"):
            engine.cancel(name)
        assert encoder.can_prepare_more
        assert last_events(engine).keys() == {"2", "3", "4"}
        assert encoder.encoded == 3


def test_a_picture_that_cannot_be_read_ends_only_its_request(qwen):
    with start(qwen) as llm:
        engine, good = engine_of(llm), engine_request(llm, "good", qwen.prompt("{}?", SMALL))
        broken = msgspec.structs.replace(good.pictures[0], key=b"other", data=good.pictures[0].data[:40])
        engine.add(msgspec.structs.replace(good, id="bad", pictures=(broken,)))
        engine.add(good)
        events = last_events(engine)
        assert (events["bad"].finish_reason, events["good"].finish_reason) == ("error", "length")
        assert events["bad"].error.startswith("A picture cannot be read: ")


def test_a_tower_that_fails_once_ends_one_request_and_poisons_no_later_one(qwen, monkeypatch, within_steps):
    with start(qwen) as llm:
        engine, prompts = engine_of(llm), [qwen.prompt("{} and some pages more", WIDE)]
        with monkeypatch.context() as patch:
            patch.setattr(encoder_of(llm).tower, "encode", lambda inputs: 1 / 0)
            engine.add(engine_request(llm, "bad", prompts[0]))
            engine.add(engine_request(llm, "text", qwen.prompt("Hello"), max_tokens=30))
            events = last_events(engine)
        assert events["bad"].error.startswith("The vision tower failed on a picture: ")
        assert events["text"].finish_reason == "length"
        qwen.assert_matches(prompts, generate(llm, prompts))
