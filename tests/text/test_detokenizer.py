import collections
import json
import random

import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from tests.text.samples import TOOLS
from tests.text.scripted_engine import logprobs_of
from tests.text.toy_model import END_OF_TURN, VOCAB_SIZE, write_toy_model
from tokenloom.core.protocol import RequestEvent
from tokenloom.core.sampling_params import SamplingParams
from tokenloom.text.detokenizer import Detokenizer
from tokenloom.text.formats import detect_formats
from tokenloom.text.parser import ReplySyntax
from tokenloom.text.tokenizer import Tokenizer


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return Tokenizer(write_toy_model(tmp_path_factory.mktemp("pieces"), tags=["a E", "D b"]))


def ids_of(tokenizer, *pieces):
    return [id_ for piece in pieces for id_ in tokenizer.encode(piece, add_special_tokens=False)]


def deltas(tokenizer, ids, step, finish="stop", syntax=None, **params):
    detokenizer = Detokenizer(tokenizer, SamplingParams(**params), syntax=syntax)
    for start in range(0, len(ids), step):
        chunk, is_last = ids[start : start + step], start + step >= len(ids)
        event = RequestEvent("r", chunk, 0, finish if is_last else None, [logprobs_of(id_, 0) for id_ in chunk])
        yield (delta := detokenizer.feed(event))
        if delta.finish_reason:
            return


def text_of(*arguments, **options):
    return "".join(delta.text for delta in deltas(*arguments, **options))


@pytest.mark.parametrize("step", [1, 2, 3, 9])
def test_a_stop_string_across_tokens_ends_the_text_the_ids_and_the_logprobs(tokenizer, step):
    ids = ids_of(tokenizer, "a E", "N", "D b", "x", "y", "z")
    got = list(deltas(tokenizer, ids, step, "length", stop="END"))
    assert "".join(delta.text for delta in got) == "a "
    assert [id_ for delta in got for id_ in delta.token_ids] == ids[:3]
    assert sum(len(delta.logprobs) for delta in got) == 3
    assert (got[-1].finish_reason, got[-1].stop_reason) == ("stop", "END")


@pytest.mark.parametrize("step", [1, 2, 3])
def test_the_start_of_a_stop_string_is_released_at_the_end(tokenizer, step):
    assert text_of(tokenizer, [*ids_of(tokenizer, "a E", "N"), END_OF_TURN], step, stop="END") == "a EN"


def test_a_stop_string_can_be_kept(tokenizer):
    ids = ids_of(tokenizer, "a E", "N", "D b")
    assert text_of(tokenizer, ids, 1, "length", stop="END", include_stop_str_in_output=True) == "a END"


def test_stop_strings_wait_for_min_tokens(tokenizer):
    assert text_of(tokenizer, ids_of(tokenizer, *"x.y.z."), 1, "length", stop=".", min_tokens=3) == "x.y"


def test_a_users_stop_id_is_named_and_not_printed(tokenizer):
    ids = ids_of(tokenizer, "x", "y")
    [delta] = deltas(tokenizer, ids, 2, stop_token_ids=ids[1:])
    assert (delta.text, delta.stop_reason) == ("x", ids[1])


@pytest.mark.parametrize("step", [1, 2, 7])
def test_characters_that_take_a_token_a_byte_come_out_whole(tokenizer, step):
    ids = ids_of(tokenizer, "€😀")
    assert len(ids) == 7
    assert text_of(tokenizer, ids, step, "length") == "€😀"


def test_any_ids_stream_to_what_the_tokeniser_decodes(tokenizer):
    reference = tokenizers.Tokenizer.from_file(str(tokenizer.folder / "tokenizer.json"))
    rng = random.Random(0)
    for _ in range(300):
        ids = [rng.randrange(VOCAB_SIZE) for _ in range(20)]  # some lie beyond the tokeniser
        skip = rng.random() < 0.5
        text = text_of(tokenizer, ids, rng.randint(1, 5), "length", skip_special_tokens=skip)
        assert text == reference.decode(ids, skip_special_tokens=skip)


def test_the_first_stop_string_to_be_complete_wins_whatever_the_tokens(tokenizer):
    rng = random.Random(1)
    for _ in range(500):
        text = "".join(rng.choices(["a", " ", "E", "a E"], k=12))
        stops = ["".join(rng.choices("a E", k=rng.randint(2, 5))) for _ in range(3)]
        hits = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
        expected = text[: min(hits)[1]] if hits else text
        assert text_of(tokenizer, ids_of(tokenizer, text), 1, "length", stop=stops) == expected


def test_sentencepiece_keeps_its_spaces_and_byte_tokens(tmp_path):
    pieces = ["<unk>", "▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = tokenizers.Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, [("▁", "a")], byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    backend.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"unk_token": {"content": "<unk>"}}))
    tokenizer = Tokenizer(tmp_path)
    ids = [*tokenizer.encode("a  b€ a"), 0]
    assert text_of(tokenizer, ids, 1, "length", syntax=ReplySyntax(detect_formats("", (), None, None))) == "a  b€ a"
    assert text_of(tokenizer, ids, 1, "length") == " a  b€ a"


def parsed(tokenizer, text, step, **params):
    """A chat reply's deltas, and its parts."""
    syntax = ReplySyntax(detect_formats("</think>", (), None, None), tools=TOOLS)
    got = list(deltas(tokenizer, [*ids_of(tokenizer, text), END_OF_TURN], step, syntax=syntax, **params))
    parts = collections.defaultdict(str)
    for kind, piece in (piece for delta in got for piece in delta.pieces):
        parts[kind] += piece
    return got, parts


_CALL = '<tool_call>{"name": "weather", "arguments": {"city": "x;y"}}</tool_call>'


@pytest.mark.parametrize("step", [1, 3, 999])
def test_a_stop_string_ends_only_the_answer(tokenizer, step):
    got, parts = parsed(tokenizer, f"<think>x;y</think>One.{_CALL}Two;y three", step, stop=";y")
    assert parts == {"reasoning": "x;y", "text": "One.Two", "call": "weather", "arguments": '{"city": "x;y"}'}
    assert tokenizer.decode([id_ for delta in got for id_ in delta.token_ids]).endswith("Two;y")
    assert got[-1].stop_reason == ";y"


@pytest.mark.parametrize("step", [1, 3, 999])
def test_a_stop_string_that_holds_a_tag_is_looked_for_in_the_raw_text(tokenizer, step):
    got, parts = parsed(tokenizer, "<think>x</think>One.", step, stop="</think>")
    assert (parts, got[-1].stop_reason) == ({"reasoning": "x"}, "</think>")


@pytest.mark.parametrize("step", [1, 3, 999])
def test_the_tokens_of_the_answer_spell_it(tokenizer, step):
    got, parts = parsed(tokenizer, f"<think>\nno\n</think>\n\né < \n😀\n{_CALL}\nYes", step)
    spelled = b"".join(tokenizer.token_bytes(id_) for delta in got for id_ in delta.text_token_ids)
    assert spelled.decode() == parts["text"] == "é < \n😀Yes"
    assert all(delta.text_logprobs == [logprobs_of(id_, 0) for id_ in delta.text_token_ids] for delta in got)
