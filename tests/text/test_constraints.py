import json
import random
import re

import jsonschema
import numpy as np
import pytest
from msgspec.structs import replace

from tests.text.samples import CALLS, SAMPLES, TOOLS
from tests.text.scripted_engine import ScriptedEngine, allowed_ids
from tests.text.toy_model import END_OF_TURN, TAGS, VOCAB_SIZE, write_toy_model
from tokenloom import SamplingParams, StructuredOutputsParams
from tokenloom.core.errors import InvalidRequestError
from tokenloom.core.options import engine_options
from tokenloom.core.protocol import Constraint, Vocabulary
from tokenloom.engine.grammar import Grammars
from tokenloom.session.session import Request, Session
from tokenloom.text.conversation import Chat, Message, Tool
from tokenloom.text.formats import TOOL_FORMATS, detect_formats
from tokenloom.text.frontend import Frontend

FINITE = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "size": {"enum": ["S", "M"]}, "n": {"$ref": "#/$defs/digit"}},
    "required": ["ok", "size"],
    "$defs": {"digit": {"type": "integer", "minimum": 0, "maximum": 9}},
}


class Model:
    def __init__(self, folder, **options):
        self.engine = ScriptedEngine(folder)
        self.session = Session(Frontend(engine_options(folder, **options)), self.engine)
        self.grammars = Grammars(Vocabulary((folder / "tokenizer.json").read_text(), [END_OF_TURN]), VOCAB_SIZE)

    def prepare(self, structure=None, **chat):
        params = SamplingParams(max_tokens=None, structured_outputs=structure and StructuredOutputsParams(**structure))
        prompt = Chat(messages=[Message("user", "Hi")], **chat) if chat else "Hi"
        return self.session.prepare(Request([prompt], params))[0]

    def say(self, script, structure=None, **chat):
        reply = self.prepare(structure, **chat)
        self.engine.will_say(script)
        self.session.run([[reply]])
        return reply

    def wander(self, choose, structure=None, **chat):
        """The reply of a model that takes whatever `choose` picks from the allowed tokens."""
        matcher, ids = self.grammars.matcher(self.prepare(structure, **chat).request.constraint), []
        while ids[-1:] != [END_OF_TURN]:
            assert len(ids) < 5000
            ids.append(choose(allowed_ids(matcher)))
            matcher.accept(ids[-1])
        return self.say(ids, structure, **chat)


@pytest.fixture(scope="module")
def model(toy_folder):
    return Model(toy_folder)


def model_for(name, folder, markup_is_tokens):
    tags = {word for word in detect_formats("", (), name, None).markup if re.fullmatch(r"<.+>|\[.+\]", word)}
    write_toy_model(folder, tags=[], special=sorted(tags) if markup_is_tokens else ())
    return Model(folder, tool_call_parser=name, reasoning_parser="none")


def test_a_model_that_favours_whitespace_still_ends_with_valid_json(model):
    rng, tokenizer = random.Random(0), model.session.frontend.tokenizer

    def choose(allowed):
        return rng.choice([id_ for id_ in allowed if tokenizer.token_text(id_).isspace()] or allowed)

    for _ in range(20):
        jsonschema.validate(json.loads(model.wander(choose, {"json": FINITE}).joined("text")), FINITE)


@pytest.mark.parametrize(
    ("structure", "pattern"),
    [
        ({"regex": r"\d{2}/[a-c]"}, r"[0-9]{2}/[a-c]"),
        ({"choice": ["yes", 'n"o', "😀"]}, 'yes|n"o|😀'),
        ({"grammar": 'start: "(" ("x" | "y") ")"'}, r"\([xy]\)"),
        ({"grammar": 'root ::= "(" [xy] ")"'}, r"\([xy]\)"),
        ({"json": '{"type": "boolean"}'}, "true|false"),
    ],
)
def test_a_random_model_can_write_only_what_is_asked(model, structure, pattern):
    rng = random.Random(0)
    for _ in range(10):
        assert re.fullmatch(pattern, model.wander(rng.choice, structure).joined("text"))


@pytest.mark.parametrize("tags", [TAGS, []], ids=["tags are tokens", "tags are spelled"])
@pytest.mark.parametrize("opening", ["<think>\n", ""], ids=["model opens", "prompt opens"])
def test_reasoning_is_free_and_the_answer_is_constrained(tmp_path, tags, opening):
    model = Model(write_toy_model(tmp_path, tags=tags))
    options = {"structure": {"json": FINITE}, "template_kwargs": {"open_thinking": not opening}}
    reply = model.say(opening + 'Any {text}.\n</think>\n\n{"ok": true, "size": "S"}', **options)
    assert (reply.joined("reasoning"), reply.joined("text")) == ("Any {text}.", '{"ok": true, "size": "S"}')
    assert model.say(opening + "Any text.\n</think>\n\nMore text.", **options).finish_reason == "error"


@pytest.mark.parametrize("digit", "09")
def test_a_model_that_favours_one_digit_still_ends_a_number_in_a_range(model, digit):
    liked = [id_ for text in (digit, ".", "1", "5") for id_ in model.engine.encode(text)]
    schema = {"type": "number", "exclusiveMinimum": 0.5, "exclusiveMaximum": 2}
    reply = model.wander(lambda allowed: next((id_ for id_ in liked if id_ in allowed), allowed[0]), {"json": schema})
    assert reply.joined("text") == {"0": "0.500000001", "9": "1.999999999"}[digit]


def test_a_reasoning_model_that_does_not_reason_is_constrained_at_once(model):
    assert model.say("Text.", {"json": FINITE}, thinking=True).finish_reason == "error"


@pytest.mark.parametrize("markup_is_tokens", [True, False])
@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_a_random_model_makes_a_valid_call_when_one_is_required(tmp_path, name, markup_is_tokens):
    model, rng = model_for(name, tmp_path, markup_is_tokens), random.Random(0)
    tools = [Tool("pick", parameters=FINITE), Tool("pick_none"), Tool("other")]
    chat = {"tools": tools, "tool_choice": "required", "allowed_tools": ["pick", "pick_none"]}
    seen = set()
    for _ in range(12):
        reply = model.wander(no_reasoning(model, rng), **chat)
        assert reply.awaits_tools and not reply.joined("text")
        for call in reply.calls:
            seen.add(call.name)
            jsonschema.validate(json.loads(call.text), FINITE if call.name == "pick" else {"const": {}})
    assert seen == {"pick", "pick_none"}


def no_reasoning(model, rng):
    """Random, but it never enters Harmony's analysis channel, which it would not leave again."""
    tokenizer, said = model.session.frontend.tokenizer, []

    def choose(allowed):
        said.append(rng.choice([i for i in allowed if "|>a" not in tokenizer.decode([*said[-3:], i])[-5:]] or allowed))
        return said[-1]

    return choose


@pytest.mark.parametrize("markup_is_tokens", [True, False])
@pytest.mark.parametrize(("name", "text"), [sample for sample in SAMPLES if sample[0] != "openai"])
def test_strict_tools_allow_text_and_valid_calls_but_no_invalid_call(tmp_path, name, text, markup_is_tokens):
    model = model_for(name, tmp_path, markup_is_tokens)
    tools = [replace(tool, strict=True) for tool in TOOLS]
    lead = "" if name == "llama3_json" else "One moment. "
    assert [(c.name, json.loads(c.text)) for c in model.say(lead + text, tools=tools).calls] == CALLS
    assert model.say("Just text.", tools=tools).finish_reason == "stop"
    assert model.say(lead + text.replace("city", "town"), tools=tools).finish_reason == "error"


def test_tools_that_are_not_strict_cost_no_grammar(model):
    assert model.prepare(tools=TOOLS).request.constraint is None


def test_a_schema_and_tools_allow_an_answer_or_a_call(model):
    assert model.say('{"ok": true, "size": "M"}', {"json": FINITE}, tools=TOOLS).finish_reason == "stop"
    assert len(model.say(SAMPLES[0][1], {"json": FINITE}, tools=TOOLS).calls) == 2


@pytest.mark.parametrize(
    "structure",
    [
        {"json": {"type": "nothing"}},
        {"json": "{"},
        {"json": {"$ref": "#/$defs/missing"}},
        {"json": {"type": "array", "uniqueItems": True}},
        {"json": {"type": "integer", "minimum": 2, "maximum": 1}},
        {"json": {"enum": [f"value {index}" * 20 for index in range(9000)]}},
        {"regex": "(a"},
        {"choice": []},
        {"grammar": "start: missing"},
    ],
)
def test_a_bad_constraint_is_refused_before_the_engine_sees_it(model, structure):
    with pytest.raises(InvalidRequestError, match=r"schema|grammar"):
        model.prepare(structure)


@pytest.mark.parametrize("vocab_size", [70, 1000])
def test_a_mask_allows_only_ids_that_both_the_model_and_the_tokeniser_have(toy_folder, model, vocab_size):
    grammars = Grammars(Vocabulary((toy_folder / "tokenizer.json").read_text(), [END_OF_TURN]), vocab_size)
    matcher = grammars.matcher(Constraint("start: /(?s:.*)/"))
    assert 60 < max(allowed_ids(matcher, vocab_size)) < min(vocab_size, model.engine.tokenizer.get_vocab_size())


def test_a_matcher_is_free_until_its_awaited_token_and_refuses_a_wrong_token_after_it(model):
    matcher, row = model.grammars.matcher(Constraint('start: "x"', [7])), np.zeros(16, np.int32)
    matcher.accept(9)
    matcher.fill_mask(row)
    assert (row == -1).all()
    matcher.accept(7)
    assert allowed_ids(matcher) == model.engine.encode("x")
    with pytest.raises(InvalidRequestError, match="grammar failed"):
        matcher.accept(9)


def test_a_schema_may_refer_to_itself(model):
    chain = {"json": {"type": "object", "properties": {"next": {"$ref": "#"}}}}
    assert model.say('{"next": {"next": {}}}', chain).finish_reason == "stop"
    assert model.say('{"next": {"next": 1}}', chain).finish_reason == "error"
