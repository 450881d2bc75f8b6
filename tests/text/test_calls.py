"""Properties of tool calls, over schemas and formats: valid ones round-trip, and damaged ones are mended or shown."""

import functools
import json
import random
import re

import jsonschema
import pytest

from tests.text.random_schemas import RandomSchema
from tests.text.scripted_engine import allowed_ids
from tests.text.test_parser import both_ways, calls_in, parse, random_chunks
from tests.text.toy_model import END_OF_TURN, VOCAB_SIZE, write_toy_model
from tokenloom.core.errors import InvalidRequestError
from tokenloom.core.protocol import Vocabulary
from tokenloom.engine.grammar import Grammars
from tokenloom.text.constraints import GrammarRequest
from tokenloom.text.conversation import Tool
from tokenloom.text.formats import TOOL_FORMATS, detect_formats
from tokenloom.text.grammar_check import GrammarCheck
from tokenloom.text.parser import ReplySyntax
from tokenloom.text.tokenizer import Tokenizer

SEEDS = range(6)


_OPENINGS = {
    "muse_glimmer": " to={}<|message|>",
    "kimi_k3": "<|open|>response<|sep|><|close|>response<|sep|>",
}


def written(name, calls):
    """A whole reply with these calls."""
    return _OPENINGS.get(name, "").format(calls[0][0]) + TOOL_FORMATS[name][0].write(calls)


class Format:
    """One format's grammars, written in this process. Its tags are tokens, as in real tokenisers."""

    def __init__(self, name, folder):
        self.name, self.formats = name, detect_formats("", (), name, "none")
        tags = sorted(word for word in self.formats.markup if re.fullmatch(r"<.+>|\[.+\]", word))
        if "DSML" in self.formats.calls[0].call_open:
            tags = ["｜DSML｜"]
        self.tokenizer = Tokenizer(write_toy_model(folder, tags=[], special=[t for t in tags if "param" not in t]))
        vocabulary = Vocabulary(self.tokenizer.to_json(), [END_OF_TURN])
        self._check = GrammarCheck(vocabulary, VOCAB_SIZE, self.tokenizer.added_ids)
        self._grammars = Grammars(vocabulary, VOCAB_SIZE)

    def write(self, arguments):
        return written(self.name, [("f", arguments)])

    def matcher(self, schema, strict=True):
        """A function that gives a fresh matcher for one required call."""
        syntax = ReplySyntax(self.formats, tools=[Tool("f", None, schema, strict)], parallel_calls=False)
        return functools.partial(self._grammars.matcher, self._check(GrammarRequest(None, syntax, require_call=True)))

    def admits(self, new_matcher, arguments):
        matcher = new_matcher()
        try:
            for token_id in self.tokenizer.encode(self.write(arguments), add_special_tokens=False):
                matcher.accept(token_id)
        except InvalidRequestError:
            return False
        return END_OF_TURN in allowed_ids(matcher)


@pytest.fixture(
    scope="module", params=[name for name in TOOL_FORMATS if name not in ("deepseek_v32", "nemotron_json", "olmo3")]
)
def form(request, tmp_path_factory):
    return Format(request.param, tmp_path_factory.mktemp("format"))


def exactly(value):
    """For comparing with types: 1 is not True."""
    return json.dumps(value, sort_keys=True)


def test_a_valid_call_keeps_its_types_in_any_chunking_and_the_grammar_admits_it(form):
    for seed in SEEDS:
        drawn = RandomSchema(f"{form.name}{seed}")
        matcher, tools = form.matcher(drawn.schema), [Tool("f", parameters=drawn.schema)]
        for _ in range(3):
            arguments = drawn.draw()
            jsonschema.Draft202012Validator(drawn.standard()).validate(arguments)
            pieces = parse(form.name, random_chunks(drawn.rng, form.write(arguments)), tools=tools)
            assert exactly(calls_in(pieces)) == exactly([("f", arguments)]), (drawn.schema, pieces)
            assert form.admits(matcher, arguments), (drawn.schema, arguments)
            assert not form.admits(matcher, arguments | {"foreign": 1}), (drawn.schema, arguments)


def test_what_a_random_model_writes_under_the_grammar_fits_the_schema(form):
    finished = 0
    closing = {id_ for id_ in range(VOCAB_SIZE) if form.tokenizer.token_text(id_)[:1] in tuple('"]},<)')}
    tags = form.formats.calls[0].tagged
    value_end = form.tokenizer.encode(tags.value_close.rstrip(), add_special_tokens=False) if tags else []
    for seed in SEEDS[:4]:
        drawn = RandomSchema(f"{form.name}{seed}")
        matcher, ids, rng = form.matcher(drawn.schema)(), [], drawn.rng
        start = {"openai": " to=", "muse_glimmer": " to=f", "kimi_k3": "<|open|>r"}.get(form.name, "")  # no reasoning
        waiting = form.tokenizer.encode(start, add_special_tokens=False)
        while ids[-1:] != [END_OF_TURN] and len(ids) < 600:
            allowed = allowed_ids(matcher)
            if not waiting and len(allowed) > 150 and rng.random() < 0.3:
                waiting = list(value_end)  # it would never spell the closing tag by chance
            if waiting and waiting[0] in allowed:
                ids.append(waiting.pop(0))
            else:
                waiting = []
                ids.append(rng.choice((rng.random() < 0.4 and sorted(closing.intersection(allowed))) or allowed))
            matcher.accept(ids[-1])
        text = form.tokenizer.decode(ids[:-1])
        calls = calls_in(parse(form.name, [text], tools=[Tool("f", parameters=drawn.schema)]))
        if ids[-1] == END_OF_TURN:
            finished += 1
            assert len(calls) == 1, text
            jsonschema.Draft202012Validator(drawn.standard()).validate(calls[0][1])
    assert finished


_SAVE = {
    "type": "object",
    "properties": {"path": {"type": "string"}, "mode": {"type": "string"}, "size": {"type": "integer"}},
    "required": ["path", "mode", "size"],
}
_SAVED = {"path": "notes.txt", "mode": "append", "size": 12}


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_a_call_that_loses_markup_is_mended_or_is_no_call(name):
    """Every tag, bracket and quote is dropped in turn, and pairs of them; and the reply ends at every character."""
    rng, tools = random.Random(name), [Tool("save", parameters=_SAVE)]
    text = written(name, [("save", _SAVED)])
    marks = [match.span() for match in re.finditer(r'<[^<>]*>|\[[A-Z_]+\]|[{}\[\]()",:]', text)]
    marks += [match.span() for match in re.finditer("[<>/]", text)]
    single = [text[:start] + text[end:] for start, end in marks] + [text[:end] for end in range(len(text))]
    damaged = list(single)
    for _ in range(40):
        (a, b), (c, d) = sorted(rng.sample(marks, 2))
        damaged.append(text[:a] + text[b:c] + text[max(b, d) :])
    mended = 0
    for reply in damaged:
        pieces = parse(name, [reply], tools=tools)
        assert parse(name, random_chunks(rng, reply), tools=tools, stream=len(reply) < 200) == pieces, reply
        calls = calls_in(pieces)
        if calls == [("save", _SAVED)]:
            mended += 1
        elif calls:  # two slips can leave a flawless call with other arguments, which no reader could tell
            assert reply not in single and not re.search("[<>|]", str(calls)), reply
        if (
            not calls and "notes.txt" in reply and name not in ("openai", "muse_glimmer")
        ):  # a broken header hides its message
            assert "notes.txt" in "".join(text for kind, text in pieces if kind == "text"), reply
    assert mended or name in ("pythonic", "llama3_json")


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_a_reply_that_is_cut_off_anywhere_in_a_call_has_no_markup_as_text(name):
    syntax = TOOL_FORMATS[name][0]
    text = written(name, [("save", _SAVED)] * 2)
    first = text.index(syntax.trigger) + len(syntax.trigger) if syntax.trigger else text.index("notes")
    for end in range(first, len(text)):
        pieces = parse(name, [text[:end]], tools=[Tool("save", parameters=_SAVE)], cut=True)
        assert "text" not in dict(pieces), text[:end]


@pytest.mark.parametrize("name", ["qwen3_coder", "glm45", "minimax_m2", "deepseek_v4"])
@pytest.mark.parametrize("key", _SAVED)
def test_a_dropped_closing_tag_is_mended(name, key):
    syntax = TOOL_FORMATS[name][0]
    text = syntax.write([("save", _SAVED)] * 2)
    text = text.replace(f"{_SAVED[key]}{syntax.tagged.value_close}", f"{_SAVED[key]}\n")
    assert calls_in(both_ways(name, text, tools=[Tool("save", parameters=_SAVE)])) == [("save", _SAVED)] * 2


@pytest.mark.parametrize("name", ["qwen3_coder", "glm45", "minimax_m2"])
def test_a_string_may_hold_xml_with_the_same_tags_and_even_a_whole_call(name):
    syntax = TOOL_FORMATS[name][0]
    example = syntax.write([("other", {"x": "1"})])
    for content in ['<parameter id="a">1</parameter>\n<b/>', f"Write this:\n{example}\nand stop.", "</tool_call>"]:
        call = ("save", _SAVED | {"mode": content})
        assert calls_in(both_ways(name, syntax.write([call]), tools=[Tool("save", parameters=_SAVE)])) == [call]


@pytest.mark.parametrize("name", ["hermes", "kimi_k2", "mistral", "openai", "deepseek_v3", "granite", "llama3_json"])
@pytest.mark.parametrize(
    ("written", "value"),
    [
        ('{"a": "x\ny\tz"}', {"a": "x\ny\tz"}),
        (r'{"a": "\d+\.tmp\n"}', {"a": "\\d+\\.tmp\n"}),
        (r'{"a": "C:\Users\tom"}', {"a": r"C:\Users\tom"}),
        (r"{'a': 'C:\x64\bin'}", {"a": r"C:\x64\bin"}),
        (r'{"a": "it\'s \ud83d"}', {"a": "it's \ufffd"}),
        ("{'a': 'say \"hi\"', b: [True, None,],}", {"a": 'say "hi"', "b": [True, None]}),
        ('{"a": 1\n"b": 2}', {"a": 1, "b": 2}),
        (r'"{\"a\": 1}"', {"a": 1}),
        (r'{"a": "\bword\d"}', None),
        ('{"a": "say "hi" now"}', None),
        ('{"a": NaN}', None),
        ('{"a": 1e999}', None),
        ('{"a": }', None),
        ('{"a": 1}, "b": 2}', None),
        ("[1, 2]", None),
        ('{"a": ' + "[" * 5000, None),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_json_is_mended_where_its_meaning_is_plain_and_is_otherwise_shown_as_text(name, written, value):
    text = TOOL_FORMATS[name][0].write([("f", {"@": 0})]).replace('{"@": 0}', written)
    pieces = both_ways(name, text, tools=[Tool("f", parameters={"properties": {"a": {}, "b": {}}})])
    assert calls_in(pieces) == ([] if value is None else [("f", value)])
    assert value is not None or (written in dict(pieces)["text"] and "<|" not in dict(pieces)["text"])


def test_a_tool_may_have_very_many_fields(form):
    count = 1000 if form.name in ("hermes", "qwen3_coder") else 70
    properties = {f"field_{index}": {"type": "integer"} for index in range(count)}
    some = {f"field_{index}": index for index in (count - 1, 3, 66)}
    matcher = form.matcher({"properties": properties, "required": ["field_66"]})
    assert form.admits(matcher, some) and not form.admits(matcher, {"field_3": 3})
    matcher = form.matcher({"properties": properties, "required": list(properties)})
    assert form.admits(matcher, dict.fromkeys(properties, 1)) and not form.admits(matcher, some)


@pytest.mark.parametrize(
    "field",
    [
        {"type": "string", "pattern": "^(?!root$)[a-z]+$"},
        {"type": "string", "pattern": r"\bkim\b"},
        {"type": "string", "pattern": "("},
        {"type": "string", "minLength": 5, "maxLength": 4},
        {"type": "string", "format": "login"},
        {"type": "string", "not": {"const": "root"}},
        {"type": "text"},
        {"$ref": "#/$defs/missing"},
        {"$ref": "other.json"},
        "string",
    ],
    ids=str,
)
def test_what_cannot_be_enforced_is_refused_if_strict_and_otherwise_is_all_that_is_skipped(form, field):
    schema = {"properties": {"user": field, "age": {"type": "integer"}}, "required": ["user"]}
    matcher = form.matcher(schema, strict=False)
    assert form.admits(matcher, {"user": "kim", "age": 3}) and not form.admits(matcher, {"user": "kim", "age": "x"})
    with pytest.raises(InvalidRequestError, match="Tool f: The schema"):
        form.matcher(schema)
