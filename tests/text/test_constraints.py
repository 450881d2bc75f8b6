import datetime
import decimal
import json
import pathlib
import random
import re
import typing
import uuid

import jsonschema
import numpy as np
import pydantic
import pytest
from msgspec.structs import replace

from tests.text.samples import CALLS, SAMPLES, TOOLS
from tests.text.scripted_engine import ScriptedEngine, admits, allowed_ids
from tests.text.toy_model import END_OF_TEXT, END_OF_TURN, TAGS, VOCAB_SIZE, write_toy_model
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
        messages = [Message("user", "Hi")]
        if "prefill" in chat:
            messages.append(Message("assistant", chat.pop("prefill")))
            chat["continue_final_message"] = True
        prompt = Chat(messages=messages, **chat) if chat else "Hi"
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


@pytest.fixture(scope="module")
def tagged_model(toy_folder):
    return Model(toy_folder, tool_call_parser="qwen3_coder")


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
@pytest.mark.parametrize("name", ["hermes", "qwen3_coder", "llama3_json", "openai"])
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


@pytest.mark.parametrize(
    ("name", "markup_is_tokens"),
    [(name, True) for name in dict(SAMPLES) if name != "openai"]
    + [(name, False) for name in ("hermes", "qwen3_coder", "glm45", "mistral")],
)
def test_strict_tools_allow_text_and_valid_calls_but_no_invalid_call(tmp_path, name, markup_is_tokens):
    model = model_for(name, tmp_path, markup_is_tokens)
    tools = [replace(tool, strict=True) for tool in TOOLS]
    lead = "" if name in ("llama3_json", "pythonic") else "One moment. "
    assert model.say("Just text.", tools=tools).finish_reason == "stop"
    for text in (text for sample, text in SAMPLES if sample == name):
        assert [(c.name, json.loads(c.text)) for c in model.say(lead + text, tools=tools).calls] == CALLS
        assert model.say(lead + text.replace("city", "town"), tools=tools).finish_reason == "error"


def test_tools_that_are_not_strict_cost_no_grammar(model):
    assert model.prepare(tools=TOOLS).request.constraint is None


@pytest.mark.parametrize("name", ["hermes", "llama3_json", "pythonic"])
def test_a_schema_and_tools_allow_an_answer_or_a_call(tmp_path, name):
    model = model_for(name, tmp_path, markup_is_tokens=True)
    calls = TOOL_FORMATS[name][0].write(CALLS)
    named = {"properties": {"name": {"type": "string"}, "age": {"type": "integer"}}}
    for schema, answers in [
        (FINITE, ['{"ok": true, "size": "M"}']),
        (named, ['{"name": "Nora", "age": 3}', '{"name":"weathers"}', '{"age": 3}']),  # they start as a call does
        ({"type": "array"}, ['["now"]', "[null]"]),
    ]:
        for answer in answers:
            assert model.say(answer, {"json": schema}, tools=TOOLS).joined("text") == answer
        assert len(model.say(calls, {"json": schema}, tools=TOOLS).calls) == 2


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


@pytest.mark.parametrize(
    ("prefill", "rest"),
    [
        ('{"ok":', ' true, "size": "S"}'),
        ('{\n  "ok": tr', 'ue, "size": "S"}'),
        ('<think>Hm.</think>\n\n{"ok": true', ', "size": "S"}'),
        ("<think>Hm", '.</think>{"ok": true, "size": "S"}'),
    ],
)
def test_a_grammar_continues_from_the_prefill(model, prefill, rest):
    assert model.say(rest, {"json": FINITE}, prefill=prefill).joined("text") == rest.rpartition("</think>")[2]
    assert model.say('{"ok": true, "size": "S"}', {"json": FINITE}, prefill='{"ok":').finish_reason == "error"


def test_a_prefill_that_does_not_fit_is_refused(model):
    for structure in ({"json": FINITE}, {"choice": ["Sure"]}):
        with pytest.raises(InvalidRequestError, match="cannot be continued"):
            model.prepare(structure, prefill="Sure:")


def test_a_required_call_continues_from_the_prefill(model):
    text = SAMPLES[0][1]
    reply = model.say(text[40:], tools=TOOLS, tool_choice="required", prefill="Wait. " + text[:40])
    assert [(call.name, json.loads(call.text)) for call in reply.calls] == CALLS


def test_calls_inside_reasoning_are_held_to_the_grammar_too(model):
    chat, text = {"tools": TOOLS, "tool_choice": "required", "template_kwargs": {"open_thinking": True}}, SAMPLES[0][1]
    for reply in (f"Look.\n{text}", f"A <tool_call> tag, as in {text}, and </tool_call>.</think>{text}"):
        assert [(call.name, json.loads(call.text)) for call in model.say(reply, **chat).calls] == CALLS
    for reply in ("Look.", "Look.\n" + text.replace("city", "town")):
        assert model.say(reply, **chat).finish_reason == "error"


def test_a_reply_may_end_with_the_tokenisers_end_token_though_the_config_names_another(toy_folder):
    model = Model(toy_folder)
    model.engine.info = replace(model.engine.info, eos_token_ids=[END_OF_TEXT])
    assert model.say("Paris", {"regex": "[A-Za-z]+"}, thinking=False).finish_reason == "stop"


def test_harmony_may_name_the_recipient_before_or_after_the_channel(tmp_path):
    model = model_for("openai", tmp_path, markup_is_tokens=True)
    for header in (" to=functions.now<|channel|>commentary json", "<|channel|>commentary to=functions.now"):
        assert model.say(header + "<|message|>{}", tools=TOOLS, tool_choice="required").awaits_tools


@pytest.mark.parametrize(
    "bounds",
    [
        {"minimum": 0.01, "maximum": 0.99},
        {"minimum": -1.25, "maximum": 1.255},
        {"exclusiveMinimum": 1, "exclusiveMaximum": 1.55},
        {"exclusiveMinimum": -1.55, "exclusiveMaximum": -1},
        {"exclusiveMinimum": 0, "exclusiveMaximum": 0.0001},
        {"minimum": 0, "maximum": 0.05},
        {"exclusiveMaximum": 0.99},
        {"minimum": -1.55},
        {"maximum": 1.75, "multipleOf": 0.5},
    ],
    ids=str,
)
def test_just_the_numbers_in_a_range_can_be_written(model, bounds):
    schema = {"type": "number", **bounds}
    first = model.grammars.matcher(model.prepare({"json": schema}).request.constraint)
    for text in [f"{hundredths / 100:g}" for hundredths in (*range(-160, 180, 5), -156, 1, 99, 126)]:
        matcher = first.copy()
        is_admitted = admits(matcher, [*model.engine.encode(text), END_OF_TURN])
        assert is_admitted == jsonschema.Draft202012Validator(schema).is_valid(json.loads(text)), text


@pytest.mark.parametrize(
    ("kind", "bound"), [("integer", 2**63), ("number", 3.4e38), ("number", 1.7976931348623157e308)]
)
def test_a_range_may_be_that_of_a_machine_type(model, kind, bound):
    for low, wrong in [(-bound, "true"), (0, "-5")]:
        structure = {"json": {"type": kind, "minimum": low, "maximum": bound}}
        for right in ["5", "1234567890123456789", *(["-5"] if low else []), *(["2.5"] if kind == "number" else [])]:
            assert model.say(right, structure).finish_reason == "stop"
        assert model.say(wrong, structure).finish_reason == "error"


@pytest.mark.parametrize(("pattern", "right"), [("(^a$)|(^b$)", "b"), ("(?i)^ab$", "AB"), ("(?:^$|^b+)", "bbz")])
def test_a_pattern_of_a_tagged_argument_may_have_its_anchors_in_groups_or_after_flags(tagged_model, pattern, right):
    tools = [Tool("f", parameters={"properties": {"x": {"type": "string", "pattern": pattern}}}, strict=True)]
    write = TOOL_FORMATS["qwen3_coder"][0].write
    assert tagged_model.say(write([("f", {"x": right})]), tools=tools).finish_reason == "stop"
    assert tagged_model.say(write([("f", {"x": "z" + right})]), tools=tools).finish_reason == "error"


class Cat(pydantic.BaseModel):
    kind: typing.Literal["cat"]
    kittens: list["Cat"] = []


class Dog(pydantic.BaseModel):
    kind: typing.Literal["dog"]


class Order(pydantic.BaseModel):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")
    price: decimal.Decimal
    id: pydantic.UUID4
    day: datetime.date | None
    file: pathlib.Path
    place: tuple[int, str]
    counts: dict[typing.Literal["a", "b"], pydantic.PositiveInt]


def test_what_pydantic_writes_is_enforced(model):
    order = Order(
        pet=Cat(kind="cat", kittens=[Cat(kind="cat")]),
        price=1,
        id=uuid.UUID(int=7, version=4),
        day=None,
        file="a",
        place=(1, "x"),
        counts={"b": 2},
    )
    text, structure = order.model_dump_json().replace('"price":"1"', '"price":1'), {"json": Order.model_json_schema()}
    assert model.say(text, structure).finish_reason == "stop"
    for right, wrong in [
        ('"cat"', '"dog"'),
        ('"b":2', '"c":2'),
        ('"b":2', '"b":0'),
        ("0007", "000z"),
        ("[1,", '["1",'),
    ]:
        assert model.say(text.replace(right, wrong, 1), structure).finish_reason == "error"


@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        ({"type": "integer", "format": "int64", "nullable": True}, "null", '"1"'),
        ({"type": "integer", "minimum": 1, "exclusiveMinimum": True}, "2", "1"),
        ({"items": [{"type": "null"}], "additionalItems": False}, "[null]", "[null, null]"),
        ({"properties": {"a/b": {"type": "null"}, "c": {"$ref": "#/properties/a~1b"}}}, '{"c": null}', '{"c": 1}'),
        ({"$defs": {"n": {"$anchor": "n", "type": "null"}}, "$ref": "#n"}, "null", "1"),
        ({"$id": "Node", "type": "array", "items": {"$ref": "Node"}}, "[[], [[]]]", "[1]"),
        ({"anyOf": [{"not": {}}, {"type": "null"}]}, "null", "1"),
        ({"type": "string", "format": "email", "pattern": r"^(?!\.)[a-z.@]+$"}, '"a@b.cd"', '"a"'),
        ({"allOf": [{"properties": {"a": {}}}, {"properties": {"b": {}}}]}, '{"a": 1, "b": 1}', '{"c": 1}'),
    ],
    ids=lambda value: str(value)[:30],
)
def test_the_dialects_of_zod_and_openapi_are_enforced(model, schema, right, wrong):
    assert [model.say(text, {"json": schema}).finish_reason for text in (right, wrong)] == ["stop", "error"]


def test_thousands_of_choices_and_optional_fields_work(model):
    assert model.say("item-4999", {"choice": [f"item-{index}" for index in range(5000)]}).finish_reason == "stop"
    fields = {"properties": {f"f{index}": {"type": "integer"} for index in range(1000)}}
    assert model.say('{"f3": 1, "f999": 2}', {"json": fields}).finish_reason == "stop"


def test_a_grammar_is_made_once_for_all_requests_that_share_it(model):
    one, other = (model.prepare({"json": json.loads(json.dumps(FINITE))}).request.constraint for _ in range(2))
    assert one is other


_CHAIN = {f"d{i}": {"type": "array", "items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(5000)} | {"d5000": {}}
_SLOW = {"allOf": [{"anyOf": [{"required": [f"a{i}"]}, {"required": [f"b{i}"]}]} for i in range(40)]}


@pytest.mark.parametrize(
    "structure",
    [
        {"json": {"$ref": "#/$defs/d0", "$defs": _CHAIN}},
        {"grammar": "start: A0\n" + "".join(f"A{i}: A{i + 1}\n" for i in range(20000)) + 'A20000: "x"'},
        {"json": _SLOW},
    ],
    ids=["deep schema", "deep grammar", "exponential"],
)
def test_a_grammar_that_crashes_or_never_ends_fails_only_its_request(model, structure):
    with pytest.raises(InvalidRequestError, match=r"too much time or memory to enforce the (schema|grammar)"):
        model.prepare(structure)
    assert model.say("b", {"regex": f"b|{len(str(structure))}"}).finish_reason == "stop"


def test_a_tool_that_is_not_strict_never_fails_the_request(model):
    tools = [Tool("weather", parameters=_SLOW), Tool("now", strict=True)]
    assert len(model.say(SAMPLES[0][1], tools=tools, tool_choice="required").calls) == 2


@pytest.mark.parametrize("text", ["a<think>b", "a<|im_end|>b", "a\x7f\x00b"])
def test_fixed_text_may_hold_what_is_also_an_added_token(model, text):
    reply = model.wander(random.Random(0).choice, {"choice": [text]})
    assert reply.joined("text") == text


_K3_CALL = (
    '<|open|>tools<|sep|><|open|>call tool="weather" index="1"<|sep|>'
    '<|open|>argument key="days" type="number"<|sep|>2<|close|>argument<|sep|>'
    '<|open|>argument key="city" type="string"<|sep|>Zürich<|close|>argument<|sep|><|close|>call<|sep|>'
    '<|open|>call tool="now" index="2"<|sep|><|close|>call<|sep|><|close|>tools<|sep|>'
)
_MUSE_CALL = (
    ' to=weather<|message|><atem:function_calls>\n<atem:invoke name="weather">\n'
    '<atem:parameter name="city">Zürich</atem:parameter>\n<atem:parameter name="days">2</atem:parameter>\n'
    "</atem:invoke>\n</atem:function_calls><|eom|><|start|>assistant to=now<|message|>"
    '<atem:function_calls>\n<atem:invoke name="now">\n</atem:invoke>\n</atem:function_calls>'
)


@pytest.mark.parametrize(
    ("name", "thought", "answer", "calls"),
    [
        (
            "kimi_k3",
            "<|open|>think<|sep|>Hm.<|close|>think<|sep|>",
            "<|open|>response<|sep|>@<|close|>response<|sep|><|close|>message<|sep|>",
            f"<|open|>response<|sep|><|close|>response<|sep|>{_K3_CALL}<|close|>message<|sep|>",
        ),
        ("muse_glimmer", " to=self<|message|>Hm.<|eom|><|start|>assistant", " to=user<|message|>@", _MUSE_CALL),
    ],
)
def test_a_format_that_frames_its_answer_is_read_and_constrained(tmp_path, name, thought, answer, calls):
    model, strict = model_for(name, tmp_path, markup_is_tokens=True), [replace(tool, strict=True) for tool in TOOLS]
    for structure, chat in [
        (None, {"thinking": True}),
        (None, {"tools": strict}),
        ({"regex": "Yes"}, {"tools": TOOLS}),
    ]:
        reply = model.say(thought + answer.replace("@", "Yes"), structure, **chat)
        assert (reply.joined("reasoning"), reply.joined("text"), reply.finish_reason) == ("Hm.", "Yes", "stop")
    assert model.say(thought + answer.replace("@", "No"), {"regex": "Yes"}, thinking=True).finish_reason == "error"
    for chat in [{"tools": TOOLS}, {"tools": strict}, {"tools": TOOLS, "tool_choice": "required"}]:
        reply = model.say(thought + calls, **chat)
        assert [(call.name, json.loads(call.text)) for call in reply.calls] == CALLS
        assert reply.awaits_tools and not reply.joined("text")
